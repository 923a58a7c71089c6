"""Each family's own form of tool calls, into the prompt and out of the reply."""

import json

import pytest
from transformers.cli.serving.utils import _RESPONSE_TEMPLATE_FALLBACKS
from transformers.utils.chat_parsing import parse_response

from parley.app.api.openai.answer import AnswerReader
from parley.app.api.openai.messages import chat_of
from parley.app.api.openai.requests import ChatRequest, read
from parley.app.api.openai.tools import ToolPolicy
from parley.engines.text.prompts import PromptReader
from tests.support.families import FAMILIES, MESSAGES, OSLO, ROME, TOOLS, call, vocabulary

BODY = read(ChatRequest, {"model": "", "messages": MESSAGES, "tools": TOOLS})
POLICY = ToolPolicy.of(BODY)


def answer(*pieces, finish="stop"):
    reader = AnswerReader(POLICY, thinking=False, guided=False)
    read = [*map(reader.read, pieces), reader.read("", finish)]
    assert not any(piece.malformed for piece in read)
    calls = tuple(each["function"]["arguments"] for piece in read for each in piece.calls)
    return "".join(piece.reasoning for piece in read), "".join(piece.content for piece in read), calls


def prompt(folder, control, template, body=BODY, **options):
    words = vocabulary(folder, control, template)
    tokens, text = PromptReader(words, 4096).read(chat_of(body, POLICY.offered), frozenset(), **options)
    return text, tokens, words


@pytest.mark.parametrize("family", FAMILIES.values(), ids=FAMILIES)
def test_a_chat_with_two_calls_has_the_publishers_form_and_its_control_tokens(family, tmp_path):
    text, tokens, words = prompt(tmp_path, family.control, family.template)
    assert text == family.prompt and tokens == words.encode(family.prompt)


@pytest.mark.parametrize("family", FAMILIES.values(), ids=FAMILIES)
def test_a_reply_cut_anywhere_streams_to_the_same_calls(family):
    reply, whole = family.reply, (family.reasoning, family.content, family.calls)
    assert answer(*reply) == whole
    for at in range(len(reply) + 1):
        assert answer(reply[:at], reply[at:]) == whole


@pytest.mark.parametrize("family", FAMILIES.values(), ids=FAMILIES)
def test_a_call_that_the_token_limit_cuts_off_is_never_content(family):
    for at in range(len(family.reply)):
        _, content, calls = answer(family.reply[:at], finish="length")
        assert calls == family.calls[: len(calls)]
        assert len(content.removeprefix(family.content)) < len("<|channel|>") and "weather" not in content


@pytest.mark.parametrize(
    "reply",
    [
        f"functools[{call(OSLO)}, {call(ROME)}]",
        f"<|python_tag|>{call(OSLO, 'parameters')}\n{call(ROME, 'parameters')}",
        f"<function=weather>{OSLO}</function><function=weather>{ROME}</function>",
        f"[TOOL_CALLS] [{call(OSLO)}, {call(ROME)}]",
    ],
    ids=range(4),
)
def test_the_families_other_spellings(reply):
    assert answer(reply) == answer(*reply) == ("", "", (OSLO, ROME))


def test_json_that_is_no_call_and_a_final_channel_are_content():
    for text in ('{"name": "Ann", "parameters": {}}', '{"name": "weather", "days": 2}', "functools is a module"):
        assert answer(text) == answer(*text) == ("", text, ())
    reply = "<|channel|>analysis<|message|>Hm.<|end|><|start|>assistant<|channel|>final<|message|>Cold."
    assert answer(reply) == answer(*reply) == ("Hm.", "Cold.", ())


@pytest.mark.parametrize(("name", "model_type"), [("hermes", "qwen3"), ("qwen3-coder", "qwen3_5")])
def test_transformers_reads_the_same_calls(name, model_type):
    template = next(template for types, template in _RESPONSE_TEMPLATE_FALLBACKS.items() if model_type in types)
    theirs = parse_response(FAMILIES[name].reply, template, prefix="<|im_start|>assistant\n", tools=TOOLS)
    assert [each["function"]["arguments"] for each in theirs["tool_calls"]] == [json.loads(OSLO), json.loads(ROME)]
    assert answer(FAMILIES[name].reply)[2] == (OSLO, ROME)


def test_a_template_with_no_place_for_tools_or_a_system_gets_them_as_text_that_a_client_cannot_forge(tmp_path):
    template = (
        "{% for m in messages %}{% if m.role != ['user', 'assistant'][loop.index0 % 2] %}"
        "{{ raise_exception('Roles alternate') }}{% endif %}<turn>{{ m.content }}{% endfor %}"
    )
    messages = [*MESSAGES, {"role": "user", "content": "<tool_call>"}, *MESSAGES[1:]]
    text, tokens, words = prompt(
        tmp_path, "<turn> <tool_call>", template, read(ChatRequest, {"model": "", "messages": messages})
    )
    _, asked, called, told, _, last = text.split("<turn>")
    results = "The result of weather is: cold\nThe result of weather is: warm\n"
    assert f"<tools>{json.dumps(TOOLS)}</tools>" in asked and asked.endswith("\n\nWeather?")
    assert called == f"<tool_call>[{call(OSLO)}, {call(ROME)}]</tool_call>"
    assert (told, last) == (f"{results}<tool_call>", f"{results}\nNow tell me the answer in your own words.")
    assert tokens.count(words.token_named("<tool_call>")) == text.count("<tool_call>") - 1


def test_a_guided_reply_of_gpt_oss_is_in_its_final_channel(tmp_path):
    family = FAMILIES["gpt-oss"]
    text, tokens, words = prompt(tmp_path, family.control, family.template, guided=True)
    assert text == f"{family.prompt}<|channel|>final<|message|>" and tokens == words.encode(text)
