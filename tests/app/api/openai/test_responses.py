"""`/v1/responses`: its items, its events and its refusals."""

import re

import pytest

from parley.app.api.openai import chat
from parley.app.api.openai.responses.requests import read
from parley.engines.types import Code, ParleyError
from tests.app.api.openai.test_tools import call, says, server  # noqa: F401
from tests.support.agent_checks import QUESTION, WEATHER, connect, events, post

TOOLS = [{"type": "function"} | WEATHER]


@pytest.fixture
def client(server):  # noqa: F811
    with connect(server.url) as client:
        yield client


def test_reasoning_a_message_and_calls_stream_as_items_and_come_back_as_one_message(client, says):  # noqa: F811
    says(f"<think>Hm.</think>Wait.{call('weather', city='Rome')}{call('weather', city='Paris')}")
    asked = {"input": QUESTION, "tools": TOOLS, "max_output_tokens": 300, "include": ["message.output_text.logprobs"]}
    *streamed, last = events(client, **asked)
    output = last.response.output
    assert [item.type for item in output] == ["reasoning", "message", "function_call", "function_call"]
    assert [event.item for event in streamed if event.type == "response.output_item.done"] == output
    assert "".join(each.token for each in output[1].content[0].logprobs).endswith("Wait.")
    with client.responses.stream(model="llm", **asked) as stream:
        assert stream.get_final_response().output_text == "Wait."

    results = [{"type": "function_call_output", "call_id": item.call_id, "output": "hail"} for item in output[2:]]
    _, body = read({"model": "llm", "input": [*QUESTION, *(item.to_dict() for item in output), *results]})
    _, reply, *told = body.messages
    assert (reply["reasoning"], reply["content"]) == ("Hm.", "Wait.")
    assert [each["id"] for each in reply["tool_calls"]] == [each["tool_call_id"] for each in told] != []


def test_a_failure_in_mid_stream_is_the_last_event(client, says, monkeypatch):  # noqa: F811
    generate = chat.generate

    async def failing(jobs, request, bill):
        async for output in generate(jobs, request, bill):
            if output.usage:
                raise ParleyError(Code.UNAVAILABLE, "Gone.")
            yield output

    says("It is a long reply.")
    monkeypatch.setattr(chat, "generate", failing)
    last = events(client, input="Hi")[-1]
    assert (last.type, last.response.error.message) == ("response.failed", "Gone.")


@pytest.mark.parametrize("stream", [False, True])
@pytest.mark.parametrize(
    ("body", "cause"),
    [
        ({"previous_response_id": "resp_1"}, "previous_response_id"),
        ({"conversation": "conv_1"}, "conversation"),
        ({"background": True}, "background"),
        ({"truncation": "auto"}, "truncation"),
        ({"tools": [{"type": "web_search"}]}, "web_search"),
        ({"tool_choice": {"type": "file_search"}}, "file_search"),
        ({"input": [{"type": "item_reference", "id": "a"}]}, "item_reference"),
        ({"input": [{"role": "user", "content": [{"type": "input_image"}]}]}, "input.0.content.0.*input_image"),
        ({"input": [{"type": "function_call_output"}]}, "input.0.output"),
        ({"input": [{"type": "function_call"}]}, "name"),
        ({"input": []}, "input"),
        ({"instruction": "Be brief."}, "Did you mean 'instructions'"),
        ({"reasoning": {"efort": "low"}}, "Did you mean 'effort'"),
        ({"text": {"formatt": {"type": "text"}}}, "Did you mean 'format'"),
        ({"input": [{"role": "user", "content": "Hi", "prefix": True}]}, "prefix"),
        ({"max_output_tokens": 10**6}, "maximum context length"),
    ],
    ids=lambda value: str(value)[:30],
)
def test_a_refusal_names_its_cause(client, body, cause, stream):
    reply = post(client, "responses", **{"model": "llm", "input": "Hi", "stream": stream} | body)
    assert reply.status_code == 400 and re.search(cause, reply.json()["error"]["message"])


def test_a_prefix_and_logprobs_reach_the_chat():
    begun = {"role": "assistant", "content": "It is", "prefix": True}
    _, body = read({"model": "llm", "input": [*QUESTION, begun], "logprobs": True})
    assert body.continues and body.logprobs
