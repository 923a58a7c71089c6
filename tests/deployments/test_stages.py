"""The stages for Ray Data and the handle's methods, on a server in this process."""

import asyncio
from types import SimpleNamespace

import pyarrow as pa
import pytest
from ray import serve
from ray.data.block import BlockAccessor

from parley import Client, ClientError
from parley.deployments import ray_compat
from parley.deployments.handle import HandleMethods
from parley.stages import Generate
from tests.app.conftest import ENDLESS_TOKENS, tiny_running, tiny_server  # noqa: F401

GREEDY = {"max_tokens": 4, "temperature": 0}


@pytest.fixture
def handle(tiny_server, monkeypatch):  # noqa: F811
    """Stands in for Serve's. It calls the ingress on the ingress's own event loop."""
    methods = HandleMethods()
    methods.answer_handles_with(tiny_server.front_of[tiny_server.url].http)

    def remote(*arguments, **options):
        call = methods.generate(*arguments, **options)
        return asyncio.wrap_future(asyncio.run_coroutine_threadsafe(call, tiny_server._loop))

    handle = SimpleNamespace(generate=SimpleNamespace(remote=remote))
    monkeypatch.setattr(serve, "get_app_handle", lambda _name: handle)
    return handle


def batch_of(prompts):
    return BlockAccessor.for_block(pa.table({"prompt": prompts})).to_batch_format("numpy")


async def test_chats_with_lists_inside_them_are_answered_as_by_the_client(handle, tiny_server):  # noqa: F811
    call = {"id": "1", "type": "function", "function": {"name": "clock", "arguments": "{}"}}
    question = {"role": "user", "content": [{"type": "text", "text": "When?"}]}
    result = {"role": "tool", "tool_call_id": "1", "content": [{"type": "text", "text": "Nine."}]}
    chats = [[question], [question, {"role": "assistant", "tool_calls": [call]}, result]]
    columns = await Generate(**GREEDY)(batch_of(chats))
    with Client(tiny_server.url) as client:
        expected = [client.generate(chat, **GREEDY) for chat in chats]
    assert columns["reply"].to_pylist() == [reply.text for reply in expected]
    assert columns["prompt_tokens"].to_pylist() == [reply.usage.prompt_tokens for reply in expected]


async def test_a_value_that_is_no_prompt_gets_an_error_and_a_wrong_model_raises(handle):
    columns = await Generate(**GREEDY)(batch_of([7]))
    assert "strings or lists" in columns["error"][0].as_py()
    with pytest.raises(ClientError, match="Did you mean"):
        await Generate(model="lml")(batch_of(["Once"]))


async def test_cancelling_a_call_frees_its_work(handle, tiny_server):  # noqa: F811
    call = handle.generate.remote("Once", max_tokens=ENDLESS_TOKENS, ignore_eos=True)
    with Client(tiny_server.url) as client:
        async with asyncio.timeout(30):
            while not client.status()["requests"]:  # noqa: ASYNC110
                await asyncio.sleep(0.01)
    call.cancel()
    await asyncio.to_thread(tiny_server.assert_at_rest)


async def test_a_call_is_answered_whatever_the_id_of_its_callers_request(handle, monkeypatch):
    monkeypatch.setattr(ray_compat, "request_id", lambda: "café")
    assert (await handle.generate.remote("Once", **GREEDY)).usage.prompt_tokens
