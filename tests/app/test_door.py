"""While the server is full, a refusal needs neither a route nor the directory, and reads as it would from those."""

import asyncio
import contextlib
import json

import pytest
from websockets.asyncio.client import connect

from load_tests import burst
from load_tests.cluster import eventually
from parley.app.door import ENTRIES_PER_TURN
from parley.app.jobs import admission
from parley.bench import text
from parley.bench.speech import END, open_stream, stream
from tests.app.conftest import ENDLESS_TOKENS
from tests.support.models import CLIPS

ENDLESS = {"text_input": "Once", "max_tokens": ENDLESS_TOKENS, "ignore_eos": True}
SHORT = {"text_input": "Once", "max_tokens": 1}
POSTS = {
    "/v2/models/llm/generate": SHORT,
    "/v2/models/ensemble/versions/1/generate_stream": SHORT,
    "/v1/completions": {"model": "llm", "prompt": "Once"},
    "/v1/chat/completions": {"model": "llm", "messages": [{"role": "user", "content": "Once"}]},
}
PAGE = "https://app.example.com"


@pytest.fixture(autouse=True)
def stays_crowded(monkeypatch):
    monkeypatch.setattr(admission, "CROWDED_SECONDS", 3600)


def count_jobs(server, url):
    """A list that grows with each job that a route makes."""
    made = []
    jobs = server.front_of[url]._jobs
    new = jobs.new
    jobs.new = lambda request, *bill: (made.append(request), new(request, *bill))[1]
    return made


def refusals(server, url, model):
    return server.front_of[url]._jobs._metrics.refusals.labels(model, "overloaded")._value.get()


@contextlib.asynccontextmanager
async def holding_a_place(http, **options):
    async with http.stream("POST", "/v2/models/llm/generate_stream", json=ENDLESS, **options) as reply:
        yield reply.raise_for_status()


@pytest.mark.parametrize("path", POSTS)
async def test_a_request_gets_the_same_refusal_as_from_its_route(tiny_server, path):
    with tiny_server.ingress(limits={"requests": 1}, allowed_origins=[PAGE]) as url:
        async with text.client(url) as http, holding_a_place(http):
            made = count_jobs(tiny_server, url)
            headers = {"Origin": PAGE, "X-Request-Id": "late"}
            replies = [await http.post(path, json=POSTS[path], headers=headers) for _ in range(2)]
        by_route, by_door = [(each.status_code, each.text, dict(each.headers) | {"date": ""}) for each in replies]
        assert by_door == by_route and by_door[0] == 429 and by_door[2]["access-control-allow-origin"] == PAGE
        assert (len(made), refusals(tiny_server, url, "llm")) == (1, 2)


@pytest.mark.parametrize("path", ["/v2/models/asr/stream?correlation_id=late", "/v1/listen?model=asr"])
async def test_a_websocket_gets_the_same_refusal_as_from_its_route(tiny_server, path):
    async def refusal():
        async with connect(url.replace("http", "ws") + path, proxy=None) as socket:
            message = json.loads(await socket.recv())
            await socket.wait_closed()
            return message, socket.close_code

    with tiny_server.ingress(limits={"sequences": 1}) as url:
        async with open_stream(url) as call:
            await call.recv()
            made = count_jobs(tiny_server, url)
            by_route, by_door = await refusal(), await refusal()
        assert by_door == by_route and by_door[0]["code"] == "overloaded"
        assert (len(made), refusals(tiny_server, url, "asr")) == (1, 2)


async def test_the_door_checks_keys_and_keeps_their_shares(tiny_server):
    greedy, modest = ({"Authorization": f"Bearer {key}"} for key in ("greedy", "modest"))

    async def status(headers, model="llm"):
        return (await http.post(f"/v2/models/{model}/generate", json=SHORT, headers=headers)).status_code

    with tiny_server.ingress(limits={"requests": 2}, api_keys=["greedy", "modest"]) as url:
        async with text.client(url) as http, holding_a_place(http, headers=greedy):
            assert [await status(greedy), await status(greedy)] == [429, 429]
            assert await status({}) == 401
            assert await status(greedy | {"Origin": PAGE}) == 403
            assert await status(greedy, "unknown") == 404
            assert await status(modest) == 200


async def test_a_resume_gets_past_the_door_to_take_its_own_place(tiny_server):
    audio = CLIPS["harbour"].samples
    first, *_ = (await stream(tiny_server.url, [audio.tobytes(), END])).of("final")
    with tiny_server.ingress(limits={"sequences": 1}) as url:
        async with open_stream(url, correlation_id="call") as call:
            await call.recv()
            assert (await stream(url, [END])).ending["code"] == "overloaded"
            resumed = await stream(url, [END], correlation_id="call", resume=first["checkpoint"])
    assert resumed.ending["type"] == "done"


@pytest.mark.parametrize("kind", [burst.text(ENDLESS_TOKENS), burst.SPEECH], ids=["requests", "websockets"])
async def test_of_a_burst_all_past_the_limit_are_refused_and_few_reach_a_route(tiny_server, kind):
    count = 400
    with tiny_server.ingress(limits={"requests": 2, "sequences": 2}) as url:
        made = count_jobs(tiny_server, url)
        outcome = await asyncio.to_thread(burst.burst, url, kind, count, 2)
        await asyncio.to_thread(eventually, lambda: not tiny_server.link.open_jobs)
    assert len(outcome.refusals) == count - 2
    assert len(made) < 8 * ENTRIES_PER_TURN


async def test_a_burst_that_fits_loses_nothing_at_the_door(tiny_server):
    count = 160
    with tiny_server.ingress(limits={"sequences": count}) as url:
        outcome = await asyncio.to_thread(burst.burst, url, burst.SPEECH, count, 0)
        assert not tiny_server.front_of[url].door._waiting.total()
    assert (outcome.admitted, outcome.refusals) == (count, [])


async def test_those_that_wait_at_the_door_count_against_their_own_key_alone(tiny_server):
    def ask(key):
        headers = {"Authorization": f"Bearer {key}"}
        return asyncio.create_task(http.post("/v2/models/llm/generate", json=SHORT, headers=headers))

    with tiny_server.ingress(limits={"requests": 8}, api_keys=["greedy", "modest"]) as url:
        door = tiny_server.front_of[url].door
        door._entries = asyncio.Semaphore(0)
        async with text.client(url) as http:
            waiting = [ask("greedy") for _ in range(7)]
            await asyncio.to_thread(eventually, lambda: door._waiting.total() == 7)
            refused = await ask("greedy")
            waiting.append(ask("modest"))
            await asyncio.to_thread(eventually, lambda: door._waiting.total() == 8)
            tiny_server._loop.call_soon_threadsafe(door._entries.release)
            assert [reply.status_code for reply in await asyncio.gather(*waiting)] == [200] * 8
    assert refused.status_code == 429 and "whole share" in refused.text
