"""Starts a server, and times a live caller and readiness beside each kind of greedy client. See docs/operating.md."""

import argparse
import asyncio
import json
import resource
import socket
import threading
import time
from collections import Counter
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack
from dataclasses import dataclass
from functools import partial
from typing import Any
from urllib.parse import urlsplit

import httpx
from websockets.sync.client import connect

from load_tests.clients import FRAME_SECONDS, RATE, speech
from load_tests.cluster import Served, served, small_config
from load_tests.report import conclude, processor
from parley.bench.recordings import cut
from parley.bench.speech import END, stream

FINAL_SECONDS = 1.5
READY_SECONDS = 0.5
SILENT_CONNECTIONS = 4200

Load = Callable[[str, threading.Event], Counter[str]]  # runs until the event is set, and gives its outcomes


def _post(route: str, body: dict[str, Any], clients: int, url: str, done: threading.Event) -> Counter[str]:
    data = json.dumps(body, separators=(",", ":")).encode()

    def repeat(_: int) -> Counter[str]:
        statuses = Counter[str]()
        with httpx.Client(timeout=300, trust_env=False) as http:
            while not statuses or not done.wait(1):
                statuses[str(http.post(url + route, content=data).status_code)] += 1
        return statuses

    with ThreadPoolExecutor(clients) as pool:
        return sum(pool.map(repeat, range(clients)), Counter[str]())


def _chat(messages: int, parts: int) -> dict[str, Any]:
    message = {"role": "user", "content": [{"type": "text", "text": "a"}] * parts}
    return {"model": "llm", "messages": [message] * messages, "max_tokens": 1}


def _wide_schema() -> dict[str, Any]:
    schema = {"type": "object", "properties": {f"field{number}": {"type": "string"} for number in range(4000)}}
    response_format = {"type": "json_schema", "json_schema": {"name": "wide", "schema": schema}}
    return {"model": "llm", "prompt": ["a"] * 32, "max_tokens": 1, "response_format": response_format}


def _silent_connections(url: str, done: threading.Event) -> Counter[str]:
    with ExitStack() as connections:
        for _ in range(SILENT_CONNECTIONS):
            connections.enter_context(socket.create_connection(("127.0.0.1", urlsplit(url).port or 80), timeout=30))
        done.wait()
    return Counter(opened=SILENT_CONNECTIONS)


def _compressed_silence(url: str, done: threading.Event) -> Counter[str]:
    """Three hours of it, as the `websockets` library sends by default."""
    with connect(f"{url.replace('http', 'ws')}/v2/models/asr/stream", proxy=None) as websocket:
        for _ in range(330):
            websocket.send(bytes(2**20))
        done.wait()
    return Counter(sent=1)


LOADS: dict[str, Load] = {
    "alone": lambda _url, _done: Counter(),
    "16 chats of 7 MB": partial(_post, "/v1/chat/completions", _chat(4096, 64), 16),
    "16 chats of 0.7 MB": partial(_post, "/v1/chat/completions", _chat(4096, 5), 16),
    "16 prompts too long": partial(_post, "/v1/completions", {"model": "llm", "prompt": "1,2;" * 130_000}, 16),
    "32 prompts, wide schema": partial(_post, "/v1/completions", _wide_schema(), 1),
    "4,200 silent connections": _silent_connections,
    "compressed silence": _compressed_silence,
}


@dataclass
class Worst:
    """In seconds, and MiB."""

    final: float = 0
    ready: float = 0
    text: float = 0
    memory: float = 0


def memory(server: Served, title: str = "ServeReplica") -> float:
    return sum(process.memory_info().rss for process in server.processes(title)) / 2**20


def _slowest(request: Callable[[], httpx.Response], every: float, done: threading.Event) -> float:
    slowest = 0.0
    while not done.wait(every):
        began = time.perf_counter()
        request().raise_for_status()
        slowest = max(slowest, time.perf_counter() - began)
    return slowest


def _peak_memory(server: Served, done: threading.Event) -> float:
    replicas = server.processes("ServeReplica")
    peak = 0
    while not done.wait(0.1):
        peak = max(peak, sum(process.memory_info().rss for process in replicas))
    return peak / 2**20


def slowest_final(url: str) -> float:
    frames = cut(speech().tobytes() + bytes(2 * RATE), round(2 * RATE * FRAME_SECONDS))
    heard = asyncio.run(stream(url, [*frames, END], every=FRAME_SECONDS))
    assert heard.text
    return max(arrived - final["end"] for final, arrived in heard.timed("final"))


def beside(server: Served, load: Load) -> tuple[Worst, Counter[str]]:
    done = threading.Event()
    new_connections = httpx.Limits(max_keepalive_connections=0)  # as a probe makes them
    with (
        httpx.Client(base_url=server.url, timeout=300, trust_env=False, limits=new_connections) as http,
        ThreadPoolExecutor(4) as pool,
    ):
        generate = partial(http.post, "/v2/models/llm/generate", json={"text_input": "Hello", "max_tokens": 2})
        outcomes = pool.submit(load, server.url, done)
        ready = pool.submit(_slowest, partial(http.get, "/v2/health/ready"), 0.1, done)
        text = pool.submit(_slowest, generate, 1, done)
        peak = pool.submit(_peak_memory, server, done)
        try:
            final = slowest_final(server.url)
        finally:
            done.set()
        return Worst(final, ready.result(), text.result(), peak.result()), outcomes.result()


def measure(server: Served, rounds: int, loads: dict[str, Load]) -> dict[str, bool]:
    results = []
    at_rest = []
    for _ in range(rounds):
        for name, load in loads.items():
            worst, outcomes = beside(server, load)
            results.append(worst)
            times = f"final {worst.final:.2f} s, readiness {worst.ready:.3f} s, two tokens {worst.text:.2f} s"
            print(f"{name}: {times}, peak {worst.memory:.0f} MiB, {dict(outcomes)}", flush=True)
        at_rest.append(memory(server))
        print(f"After the round: {at_rest[-1]:.0f} MiB, of which the worker has {memory(server, ':Worker'):.0f}")
    return {
        f"every final came within {FINAL_SECONDS} s": all(each.final <= FINAL_SECONDS for each in results),
        f"readiness always answered within {READY_SECONDS} s": all(each.ready <= READY_SECONDS for each in results),
        "memory levelled off, within 2% in the last round": at_rest[-1] <= 1.02 * at_rest[-2],
    }


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rounds", type=int, choices=range(2, 100), default=3, metavar="N")
    parser.add_argument("--only", choices=LOADS, nargs="+", default=LOADS)
    parser.add_argument("--asr", default="nvidia/parakeet-tdt-0.6b-v3")
    arguments = parser.parse_args()
    _, hard_limit = resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (hard_limit, hard_limit))
    print(processor())
    config = small_config()
    config["applications"][0]["args"]["models"]["asr"]["source"] = arguments.asr
    with served(config) as server:
        conclude(measure(server, arguments.rounds, {name: LOADS[name] for name in arguments.only}))


if __name__ == "__main__":
    main()
