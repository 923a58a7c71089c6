"""Each family's own form of tool calls, into the prompt and out of the reply."""

import json
import time

import pytest
from transformers.cli.serving.utils import _RESPONSE_TEMPLATE_FALLBACKS
from transformers.utils.chat_parsing import parse_response

from parley.app.api.openai.answer import AnswerReader
from parley.app.api.openai.messages import chat_of
from parley.app.api.openai.requests import ChatRequest, read
from parley.app.api.openai.tools import ToolPolicy
from parley.engines.text.prompts import PromptReader
from parley.engines.text.tool_prompts import Places, adapted
from parley.engines.text.types import Chat
from tests.support.families import FAMILIES, MESSAGES, OSLO, ROME, TOOLS, call, vocabulary

BODY = read(ChatRequest, {"model": "", "messages": MESSAGES, "tools": TOOLS})
POLICY = ToolPolicy.of(BODY)


def answer(*pieces, finish="stop", policy=POLICY, begun=""):
    reader = AnswerReader(policy, thinking=False, guided=False)
    reader.skip(begun)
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


HERMES = f"<tool_call>{call(OSLO)}</tool_call>"


@pytest.mark.parametrize("finish", ["stop", "length"])
@pytest.mark.parametrize(
    "prose",
    [
        "Use the `<tool_call>` tag for that.",
        "In XML write <function=foo> and so on",
        "Mistral has [TOOL_CALLS] for this.\nYes.",
        "to=functions.foo is how it goes",
    ],
)
def test_prose_that_mentions_a_marker_is_content(prose, finish):
    assert answer(prose, finish=finish) == answer(*prose, finish=finish) == ("", prose, ())
    reply = HERMES + prose
    assert answer(reply, finish=finish) == answer(*reply, finish=finish) == ("", prose, (OSLO,))


@pytest.mark.parametrize(
    ("reply", "finish", "reasoning", "content"),
    [
        (f"See {HERMES}", "stop", "", "See"),
        (f"See <function=weather>{OSLO}</function>", "stop", "", "See"),
        (f"See[TOOL_CALLS]weather[ARGS]{OSLO}", "stop", "", "See"),
        (f"{HERMES}Done. <tool_ca", "length", "", "Done."),
        (f'[TOOL_CALLS][{call(OSLO)}, {{"name": "we', "length", "", ""),
        (f"<think>hm</think>\n{call(OSLO)}", "stop", "hm", ""),
        (f"<|channel|>commentary to=weather<|message|>{OSLO}", "stop", "", ""),
        (f" to=weather<|channel|>commentary<|message|>{OSLO}", "stop", "", ""),
    ],
)
def test_a_call_is_found_beside_other_text(reply, finish, reasoning, content):
    assert answer(reply, finish=finish) == answer(*reply, finish=finish) == (reasoning, content, (OSLO,))


@pytest.mark.parametrize(
    ("begun", "rest", "expected"),
    [
        (f"{HERMES} Said before.", " More.", ("", " More.", (OSLO,))),
        ("<think", ">hm</think>Hello there", ("hm", "Hello there", ())),
        ("a <to", "p> b", ("", "p> b", ())),
    ],
)
def test_a_continued_reply_has_only_the_models_text(begun, rest, expected):
    assert answer(rest, begun=begun) == answer(*rest, begun=begun) == expected


@pytest.mark.parametrize(
    "schema", [{"$ref": "#/$defs/Code"}, {"enum": ["12"]}, {"const": "12"}, {"oneOf": [{"type": "string"}]}]
)
def test_an_xml_value_is_a_string_however_its_schema_says_so(schema):
    parameters = {"properties": {"city": schema}, "$defs": {"Code": {"anyOf": [{"type": "string"}, schema]}}}
    tools = [{"type": "function", "function": {"name": "weather", "parameters": parameters}}]
    policy = ToolPolicy.of(read(ChatRequest, {"model": "", "messages": MESSAGES, "tools": tools}))
    for value in ("12", "a </function> b"):
        reply = f"<function=weather>\n<parameter=city>\n{value}\n</parameter>\n</function>"
        assert answer(reply, policy=policy)[2] == (json.dumps({"city": value}),)


def test_a_template_that_needs_a_description_gets_an_empty_one(tmp_path):
    template = "{% for t in tools %}{{ '// ' + t.function.description + t.function.name }}{% endfor %}"
    assert prompt(tmp_path, "", template)[0] == "// weather"


def test_mistrals_template_gets_ids_of_nine_characters(tmp_path):
    family = FAMILIES["mistral"]
    messages = json.loads(json.dumps(MESSAGES).replace("aaaaaaaaa", "call_1"))
    text = prompt(tmp_path, family.control, family.template, read(ChatRequest, {"model": "", "messages": messages}))[0]
    first_id = text.split('"id": "')[1][:9]
    assert first_id.isalnum() and text == family.prompt.replace("aaaaaaaaa", first_id)


@pytest.mark.parametrize(
    ("refused", "expected"),
    [
        ("false", "[system]A[system]B[user]C"),
        ("not loop.first", "[system]A\n\nB[user]C"),
        ("true", "[user]A\n\nB\n\nC"),
    ],
)
def test_leading_system_messages_take_a_shape_that_the_template_accepts(tmp_path, refused, expected):
    template = (
        "{% for m in messages %}{% if m.role == 'system' and " + refused + " %}{{ raise_exception('No') }}{% endif %}"
        "[{{ m.role }}]{{ m.content }}{% endfor %}"
    )
    messages = [{"role": role, "content": text} for role, text in (("system", "A"), ("developer", "B"), ("user", "C"))]
    chat = chat_of(read(ChatRequest, {"model": "", "messages": messages}), [])
    assert PromptReader(vocabulary(tmp_path, "", template), 4096).read(chat, frozenset())[1] == expected


def test_many_results_in_a_row_are_joined_in_linear_time():
    results = [{"role": "tool", "content": "x" * 4000}] * 4000
    places = Places.probe(lambda chat: "")
    began = time.thread_time()
    (turn,) = adapted(Chat(results), places, str).messages
    assert turn["content"].count("The result") == 4000 and time.thread_time() - began < 1
