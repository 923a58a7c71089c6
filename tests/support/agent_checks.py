"""What agents need of a server with SmolLM2, whichever engine runs it. Each check takes OpenAI's client."""

import decimal
import enum
import json
import pathlib

import httpx
import openai
import pydantic
import pytest
from openai.types.responses import Response, ResponseStreamEvent

from tests.support.models import SMOL, reference

QUESTION = [{"role": "user", "content": "What is the capital of France?"}]
CITY = {"type": "object", "properties": {"city": {"enum": ["Paris", "Rome"]}}, "required": ["city"]}
WEATHER = {"name": "weather", "parameters": CITY}
TOOLS = [{"type": "function", "function": WEATHER}]
EVENT = pydantic.TypeAdapter(ResponseStreamEvent)


def connect(url):
    return openai.OpenAI(base_url=f"{url}/v1", api_key="unused", max_retries=0, _strict_response_validation=True)


def chat(client, messages=QUESTION, **options):
    usual = {"model": "llm", "temperature": 0, "max_tokens": 40}
    return client.chat.completions.create(messages=messages, **usual | options)


def post(client, path, **body):
    return httpx.post(str(client.base_url.join(path)), json=body, trust_env=False, timeout=120)


def events(client, **body):
    """Each is checked against the `openai` package's types."""
    reply = post(client, "responses", **{"model": "llm", "stream": True, "temperature": 0} | body).raise_for_status()
    found = []
    for number, block in enumerate(reply.text.removesuffix("\n\n").split("\n\n")):
        name, data = block.split("\n")
        found.append(EVENT.validate_json(data.removeprefix("data: ")))
        assert (name, found[-1].sequence_number) == (f"event: {found[-1].type}", number)
    return found


def a_forced_call_and_its_result_make_a_round_trip(client):
    asked = chat(client, tools=TOOLS, tool_choice={"type": "function", "function": {"name": "weather"}})
    (call,) = asked.choices[0].message.tool_calls
    assert json.loads(call.function.arguments) == {"city": "Paris"}
    history = [
        *QUESTION,
        asked.choices[0].message.to_dict(),
        {"role": "tool", "tool_call_id": call.id, "content": "hail"},
    ]
    tokens = post(client, "/tokenize", messages=history, tools=TOOLS).json()["tokens"]
    prompt = post(client, "/detokenize", tokens=tokens).json()["prompt"]
    assert all(part in prompt for part in (json.dumps(TOOLS), '{"city": "Paris"}', "weather is: hail"))
    answered = chat(client, history, tools=TOOLS)
    assert answered.usage.prompt_tokens == len(tokens) and answered.usage.prompt_tokens_details.cached_tokens > 60
    assert answered.choices[0].message.content or answered.choices[0].message.tool_calls


def a_call_that_the_model_begins_fits_its_schema(client):
    for begun in ("<tool_call> I think that", '<tool_call>{"name": "weather", "arguments": {"town": "Lyon"}}'):
        reply = chat(
            client,
            [*QUESTION, {"role": "assistant", "content": begun, "prefix": True}],
            tools=TOOLS,
            max_tokens=80,
            parallel_tool_calls=False,
        )
        (call,) = reply.choices[0].message.tool_calls
        assert (call.function.name, json.loads(call.function.arguments)) == ("weather", {"city": "Paris"})


def a_call_that_is_cut_off_is_no_content(client):
    (choice,) = chat(client, tools=TOOLS, tool_choice="required", max_tokens=6).choices
    assert (choice.message.content, choice.message.tool_calls, choice.finish_reason) == ("", None, "length")


def a_begun_reply_goes_on(client):
    begun = {"role": "assistant", "content": "As everybody knows, it is"}
    prompt = reference(SMOL)[1].apply_chat_template([*QUESTION, begun], continue_final_message=True, tokenize=False)
    expected = client.completions.create(model="llm", prompt=prompt, temperature=0, max_tokens=4).choices[0].text
    continued = chat(client, [*QUESTION, begun], max_tokens=4, extra_body={"continue_final_message": True})
    prefixed = chat(client, [*QUESTION, begun | {"prefix": True}], max_tokens=4)
    assert [each.choices[0].message.content for each in (continued, prefixed)] == [
        expected,
        begun["content"] + expected,
    ]


class Colour(enum.Enum):
    RED = "red"


class Awkward(pydantic.BaseModel, extra="forbid"):
    id: pydantic.UUID4
    path: pathlib.Path = pydantic.Field(json_schema_extra={"maxLength": 4})
    data: bytes = pydantic.Field(max_length=4)
    tags: set[bool] = pydantic.Field(max_length=1)
    by_colour: dict[Colour, bool]
    price: decimal.Decimal = pydantic.Field(json_schema_extra={"enum": [1.5, "2"]})


def pydantics_schemas_are_served_or_refused_by_their_keyword(client):
    def ask(strict):
        schema = {"name": "awkward", "schema": Awkward.model_json_schema(), "strict": strict}
        return chat(client, response_format={"type": "json_schema", "json_schema": schema}, max_tokens=200)

    Awkward.model_validate_json(ask(False).choices[0].message.content)
    with pytest.raises(openai.BadRequestError, match=r"schema\.properties\.tags: .*`uniqueItems`"):
        ask(True)


def a_response_is_the_chats_reply(client):
    expected = chat(client, [{"role": "system", "content": "Be brief."}, *QUESTION], max_tokens=6)
    asked = {"instructions": "Be brief.", "input": QUESTION[0]["content"], "max_output_tokens": 6}
    whole = Response.model_validate(post(client, "responses", model="llm", temperature=0, **asked).json())
    *streamed, last = events(client, **asked)
    deltas = [event.delta for event in streamed if event.type == "response.output_text.delta"]
    assert whole.output_text == last.response.output_text == "".join(deltas) == expected.choices[0].message.content
    assert (last.type, whole.usage.total_tokens) == ("response.incomplete", expected.usage.total_tokens)

    tools = [{"type": "function"} | WEATHER]
    forced = {"tools": tools, "tool_choice": {"type": "function", "name": "weather"}}
    (call,) = events(client, input=QUESTION, **forced)[-1].response.output
    history = [*QUESTION, call.to_dict(), {"type": "function_call_output", "call_id": call.call_id, "output": "hail"}]
    format = {"type": "json_schema", "name": "city", "schema": CITY | {"additionalProperties": False}, "strict": True}
    typed = events(client, input=history, tools=tools, tool_choice="none", text={"format": format})[-1]
    assert typed.type == "response.completed" and json.loads(typed.response.output_text) == {"city": "Paris"}


def vllms_habits_work(client):
    tokenizer = reference(SMOL)[1]
    context = client.models.retrieve(SMOL).max_model_len
    text = "word " * context
    read = post(client, "/tokenize", model=SMOL, prompt=text, return_token_strs=True).json()
    assert (read["tokens"], read["token_strs"]) == (tokenizer.encode(text), tokenizer.tokenize(text))
    assert read["count"] > read["max_model_len"] == context
    assert post(client, "/detokenize", tokens=read["tokens"]).json() == {"prompt": text}
    with pytest.raises(openai.BadRequestError, match=f"maximum context length is {context} tokens"):
        chat(client, [{"role": "user", "content": text}], model=SMOL)


CHECKS = [
    a_forced_call_and_its_result_make_a_round_trip,
    a_call_that_the_model_begins_fits_its_schema,
    a_call_that_is_cut_off_is_no_content,
    a_begun_reply_goes_on,
    pydantics_schemas_are_served_or_refused_by_their_keyword,
    a_response_is_the_chats_reply,
    vllms_habits_work,
]
