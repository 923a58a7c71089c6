"""The clients as programs use them: from coroutines, in other processes, and against a full server."""

import asyncio
import inspect
import os
import pickle
import subprocess
import sys
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest

from parley import AsyncClient, Client, ClientError, Reply, Usage
from parley.client import waiting
from parley.client.connection import CALLS_PER_POOL
from tests.app.conftest import ENDLESS_TOKENS
from tests.command.support import TWO_SEGMENTS
from tests.support.local import LocalServer
from tests.support.models import CLIPS

HARBOUR = CLIPS["harbour"]
CHAT = [{"role": "user", "content": "Hi"}]


@pytest.fixture
def server(tiny_server):
    return tiny_server


def test_both_clients_have_the_same_methods_and_arguments():
    def methods(kind):
        public = (each for each in inspect.getmembers(kind, inspect.isfunction) if not each[0].startswith("_"))
        return {
            name: [(each.name, each.kind, each.default) for each in inspect.signature(method).parameters.values()]
            for name, method in public
        }

    assert methods(Client) == methods(AsyncClient)


async def test_the_async_client_gives_what_the_blocking_one_does(server):
    async def microphone():
        yield TWO_SEGMENTS

    async with AsyncClient(server.url) as client:
        with Client(server.url) as blocking:
            assert await client.generate("Once", max_tokens=5) == blocking.generate("Once", max_tokens=5)
            assert await client.speak("Hello.") == blocking.speak("Hello.")
            events = [event async for event in client.live(microphone(), partials=False)]
            assert len(events) == 3 and events == list(blocking.live(TWO_SEGMENTS, partials=False))
            reading, writing = os.pipe()
            with os.fdopen(reading, "rb") as pipe:
                with os.fdopen(writing, "wb") as source:
                    piped = asyncio.create_task(client.transcribe(pipe))
                    await asyncio.to_thread(source.write, HARBOUR.path.read_bytes())
                assert await piped == blocking.transcribe(HARBOUR.path)
            segments = [segment async for segment in client.transcribe_stream(HARBOUR.path)]
            assert len(segments) == 2 and segments == blocking.transcribe(HARBOUR.path).segments
            assert segments == list(blocking.transcribe_stream(HARBOUR.path))


@pytest.mark.parametrize(("prompt", "prompt_tokens"), [("Once", 4), (CHAT, len("user: Hi\nassistant:"))])
@pytest.mark.parametrize(("options", "choices"), [({}, 1), ({"n": 2, "temperature": 1}, 2), ({"beam_width": 3}, 3)])
def test_replies_carry_their_token_counts_whole_or_streamed(server, prompt, prompt_tokens, options, choices):
    options = {"max_tokens": 5, "ignore_eos": True, "seed": 1} | options
    with Client(server.url) as client:
        reply = client.generate(prompt, **options)
        *pieces, streamed = client.generate_stream(prompt, **options)
    assert reply.usage == Usage(prompt_tokens, 5 * choices)
    assert isinstance(streamed, Reply) and streamed == reply and "".join(pieces) == reply.text


def test_a_client_works_after_pickling_and_on_a_second_event_loop(server):
    with server.ingress(api_keys=["secret"]) as url, Client(url, "secret") as client:
        expected = client.generate("Once", max_tokens=3)
        with pickle.loads(pickle.dumps(client)) as copy:
            assert copy.generate("Once", max_tokens=3) == expected
        later = AsyncClient(url, "secret")
        for _ in range(2):
            assert asyncio.run(later.generate("Once", max_tokens=3)) == expected
        assert asyncio.run(pickle.loads(pickle.dumps(later)).generate("Once", max_tokens=3)) == expected


LEFT_IN_A_GENERATOR = """
def pieces():
    with Client(url) as client:
        yield from client.stream("Once", max_tokens=10000, ignore_eos=True)
unfinished = pieces()
print(bool(next(unfinished)))
"""
COLLECTED_ON_THE_CLIENTS_THREAD = """
from parley.client import portal
async def collect():
    Client(url).close()
portal.run(collect())
print(Client(url).ready())
"""
THREAD_THAT_OUTLIVES_MAIN = """
client = Client(url.replace("127.0.0.1", "localhost"))
def work():
    threading.main_thread().join()
    print(bool(client.transcribe(recording).text))
threading.Thread(target=work).start()
"""
FORK_IN_MID_STREAM = """
client = Client(url)
pieces = client.generate_stream("Once", max_tokens=300, ignore_eos=True)
next(pieces)
if not os.fork():
    signal.alarm(30)
    sys.exit(not client.ready() if serves_child else 0)
print(os.wait()[1] == 0 and list(pieces)[-1].usage.completion_tokens == 300)
"""
CTRL_C_WHILE_A_PIPE_IS_READ = """
os.dup2(os.pipe()[0], 0)
sys.stdin = open(0)
client = Client(url)
try:
    signal.signal(signal.SIGALRM, signal.default_int_handler)
    signal.alarm(1)
    client.transcribe(sys.stdin.buffer)
except KeyboardInterrupt:
    print(True)
"""
ENDINGS = {
    "left in a generator": LEFT_IN_A_GENERATOR,
    "collected on the client's thread": COLLECTED_ON_THE_CLIENTS_THREAD,
    "a thread outlives main": THREAD_THAT_OUTLIVES_MAIN,
    "a fork exits": "serves_child = False" + FORK_IN_MID_STREAM,
    "a fork calls": "serves_child = True" + FORK_IN_MID_STREAM,
    "Ctrl-C while a pipe is read": CTRL_C_WHILE_A_PIPE_IS_READ,
}


@pytest.mark.parametrize("name", ENDINGS)
def test_a_program_ends_cleanly(server, name):
    start = "import os, signal, sys, threading\nfrom parley import Client\nurl, recording = sys.argv[1:]\n"
    command = [sys.executable, "-W", "ignore::DeprecationWarning", "-c", start + ENDINGS[name]]
    result = subprocess.run([*command, server.url, HARBOUR.path], capture_output=True, text=True, timeout=60)
    assert (result.returncode, result.stdout, result.stderr) == (0, "True\n", "")


async def test_many_calls_at_once_are_spread_over_small_pools(server):
    async with AsyncClient(server.url) as client:
        await asyncio.gather(*(client.generate("Once", max_tokens=1, model="llm") for _ in range(100)))
        pools = list(client._connection._session().calls)
        assert len(pools) > 1 and all(len(pool._transport._pool.connections) <= CALLS_PER_POOL for pool in pools)
    assert all(pool.is_closed for pool in pools)


def test_300_prompts_from_32_threads_all_get_one_of_four_places(server):
    with server.ingress(limits={"requests": 4}) as url, Client(url) as client, ThreadPoolExecutor(32) as pool:
        replies = list(pool.map(lambda number: client.generate(str(number), max_tokens=4, echo=True), range(300)))
        assert 'code="overloaded"' in server.http.get("/metrics").text
    assert all(reply.text.startswith(str(number)) for number, reply in enumerate(replies))


def test_the_wait_for_room_has_a_limit_and_a_pipe_is_sent_whole_again(server):
    with server.ingress(api_keys=[{"key": "a", "max_concurrent": 1}]) as url, Client(url, "a") as client:
        expected = client.transcribe(HARBOUR.path)
        holder = client.stream("Once", max_tokens=ENDLESS_TOKENS, ignore_eos=True)
        next(holder)
        with Client(url, "a", max_wait=1.5) as impatient, pytest.raises(ClientError) as refused:
            impatient.generate("Once")
        assert refused.value.code == "overloaded"

        reading, writing = os.pipe()
        with ThreadPoolExecutor() as pool, os.fdopen(reading, "rb") as pipe:
            transcript = pool.submit(client.transcribe, pipe)
            with os.fdopen(writing, "wb") as source:
                source.write(HARBOUR.path.read_bytes())
            threading.Timer(0.5, holder.close).start()
            assert transcript.result() == expected


async def test_a_place_that_comes_free_goes_to_the_call_that_has_waited_longest(monkeypatch):
    monkeypatch.setattr(waiting, "FIRST_PAUSE_SECONDS", 1000)
    line, served, holders = waiting.WaitingLine(max_wait=10**6), [], []

    async def attempt():
        if holders:
            raise ClientError("overloaded", "Full.")
        holders.append(1)

    async def caller(name):
        for _ in range(3):
            async with line.admitted(attempt):
                served.append(name)
                await asyncio.sleep(0.01)
                holders.clear()

    tasks = [asyncio.create_task(caller(name)) for name in "abc"]
    async with asyncio.timeout(30):
        await asyncio.gather(*tasks)
    assert "".join(served) == "abcabcabc"


def test_flex_requests_leave_a_workers_last_places_to_others(server):
    endless = {"max_tokens": ENDLESS_TOKENS, "ignore_eos": True, "service_tier": "flex"}
    args = {"models": {"llm": server.args["models"]["llm"]}, "limits": {"requests": 4}}
    with LocalServer(args, threads=1) as small, Client(small.url, max_wait=0) as client:
        streams = [client.stream("Once", **endless) for _ in range(3)]
        assert all(map(next, streams))
        with pytest.raises(ClientError, match="not `flex`"):
            client.generate("Once", **endless)
        assert client.generate("Once", max_tokens=1)
        for stream in streams:
            stream.close()
