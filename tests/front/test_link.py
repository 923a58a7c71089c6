"""Admission, and what happens when the link or a lease breaks."""

import asyncio
import json

import pytest
from websockets import InvalidStatus
from websockets.asyncio.client import connect

from deployments.link import server as link_server
from load_tests import text
from load_tests.speech import END, listen, open_stream, stream
from tests.support.local import assert_at_rest, counts, eventually

ENDLESS = {"text_input": "Once", "max_tokens": 8000, "ignore_eos": True}


async def test_the_link_takes_only_its_secret(server):
    for headers in ({}, {"Authorization": "Bearer guess"}):
        with pytest.raises(InvalidStatus, match="401"):
            await connect(server.link._grant.address, additional_headers=headers, proxy=None)


async def test_work_past_the_counts_is_refused_at_once(server, monkeypatch):
    monkeypatch.setattr(server.link, "_capacity", {"generate": 1, "transcribe": 1})
    async with text.client(server.url) as http, open_stream(server.url) as socket:
        await socket.recv()
        assert (await stream(server.url, [END])).ending["code"] == "overloaded"
        async with http.stream("POST", "/v2/models/llm/generate_stream", json=ENDLESS):
            refused = await http.post("/v2/models/llm/generate", json=ENDLESS)
    assert (refused.status_code, refused.headers["retry-after"]) == (429, "1")


async def test_a_broken_link_ends_all_its_work_once_and_is_then_opened_again(server):
    async def cut_links():
        for connection in server.link._server.connections:
            connection.transport.abort()

    async with text.client(server.url) as http, open_stream(server.url) as socket:
        await socket.recv()
        async with http.stream("POST", "/v2/models/llm/generate_stream", json=ENDLESS) as response:
            server.run(cut_links())
            events = [json.loads(line[6:]) async for line in response.aiter_lines() if line]
        assert [event for event in events if "error" in event] == [events[-1]]
        assert [message.get("code") for message in (await listen(socket)).messages] == ["unavailable"]
    await asyncio.to_thread(assert_at_rest, server.url)
    assert (await stream(server.url, [END])).text == ""


def test_a_lease_that_is_never_used_expires(server, monkeypatch):
    monkeypatch.setattr(link_server, "UNUSED_LEASE_SECONDS", 1)
    lease = server.link.lease("orphan", "transcribe")

    async def take():
        return await anext(lease, None)

    assert server.run(take()).secret
    eventually(lambda: counts(server.url) == (0, 0, 0))
    assert server.run(take()) is None
