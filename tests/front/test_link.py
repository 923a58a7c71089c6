"""Admission, at the link."""

import pytest
from websockets import InvalidStatus
from websockets.asyncio.client import connect

from app.backend import Terms
from app.settings import Limits
from deployments.link import server as link_server
from deployments.link.wire import Ask
from load_tests.cluster import eventually
from parley.bench import text
from parley.bench.speech import END, listen, open_stream, stream
from tests.support.local import counts

ENDLESS = {"text_input": "Once", "max_tokens": 8000, "ignore_eos": True}


async def test_the_link_takes_only_its_secret(server):
    for headers in ({}, {"Authorization": "Bearer guess"}):
        with pytest.raises(InvalidStatus, match="401"):
            await connect(server.link._grant.address, additional_headers=headers, proxy=None)


@pytest.mark.parametrize("where", ["worker", "ingress"])
async def test_work_past_the_counts_is_refused_at_once(server, monkeypatch, where):
    limits = {"requests": 1, "sequences": 1}
    if where == "worker":  # as when other ingresses have filled it
        monkeypatch.setattr(server.link, "_limits", Limits(**limits))
    with server.ingress(limits=limits if where == "ingress" else {}) as url:
        async with text.client(url) as http, open_stream(url) as socket:
            await socket.recv()
            assert (await stream(url, [END])).ending["code"] == "overloaded"
            async with http.stream("POST", "/v2/models/llm/generate_stream", json=ENDLESS):
                refused = await http.post("/v2/models/llm/generate", json=ENDLESS)
            await socket.send(END)
            await listen(socket)
            assert (await stream(url, [END])).text == ""
    assert (refused.status_code, refused.headers["retry-after"]) == (429, "1")


def test_a_lease_that_is_never_used_expires(server, monkeypatch):
    monkeypatch.setattr(link_server, "UNUSED_LEASE_SECONDS", 1)
    lease = server.link.lease(Ask("orphan", "asr", "transcribe", Terms.NEW))

    async def take():
        return await anext(lease, None)

    assert server.run(take()).secret
    eventually(lambda: counts(server.url) == (0, 0, 0))
    assert server.run(take()) is None
