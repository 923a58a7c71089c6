"""Keeps a server under every kind of work, while clients vanish and workers are killed. See docs/operating.md."""

import argparse
import asyncio
import base64
import json
import random
import statistics
import time
from collections import Counter
from collections.abc import Awaitable, Callable
from contextlib import suppress
from typing import Any

import numpy as np
import psutil
from websockets.asyncio.client import connect

from load_tests.clients import RATE, Clients
from load_tests.cluster import ROOT, Served, eventually, served, small_config
from load_tests.faults import WORKER
from load_tests.report import conclude, processor
from parley import AsyncClient
from parley.bench.recordings import read_recordings

SAMPLES = 30
ENDING_SECONDS = 300  # after which an ending counts as missing
VOICE = {"task": "speak", "source": "rhasspy/piper-voices", "voices": ["en_US-ljspeech-medium"]}
CONVERSATION_RATE = 24000

Kind = Callable[[], Awaitable[Any]]


class Talkers:
    """The kinds of work that need a voice. As with `Clients`, each gives the same result on every run."""

    def __init__(self, url: str) -> None:
        self._url = url
        samples = read_recordings(ROOT / "tests/clips")[-1].samples
        places = np.arange(len(samples) * CONVERSATION_RATE // RATE) * RATE / CONVERSATION_RATE
        self._turn = np.interp(places, np.arange(len(samples)), samples).astype("<i2").tobytes()

    async def spoken_text(self) -> bytes:
        async with AsyncClient(self._url) as client:
            return await client.speak("Your train leaves at nine. Please have your ticket ready.")

    async def conversation(self) -> list[Any]:
        """Its words are sampled, so the result is what was heard, and that a spoken answer came to its end."""
        session = {"max_output_tokens": 16, "audio": {"input": {"transcription": {}}}}
        async with connect(f"{self._url.replace('http', 'ws')}/v1/realtime", proxy=None, max_size=None) as socket:
            await socket.send(json.dumps({"type": "session.update", "session": session}))
            audio = base64.b64encode(self._turn + bytes(4 * CONVERSATION_RATE)).decode()
            await socket.send(json.dumps({"type": "input_audio_buffer.append", "audio": audio}))
            heard = []
            async for frame in socket:
                event = json.loads(frame)
                assert event["type"] != "error", event
                if event["type"] == "conversation.item.input_audio_transcription.completed":
                    heard.append(event["transcript"])
                if event["type"] == "response.done" and event["response"]["status"] != "cancelled":
                    return [heard, event["response"]["status"] in ("completed", "incomplete")]
        raise ConnectionError("The conversation closed with no answer.")


def lasting_footprint(server: Served, survivor: psutil.Process) -> tuple[float, int]:
    """MiB of anonymous memory and open files, of all but the worker that is killed again and again.

    That one's size tells only how long ago it started, and the share of mapped files only who else has them open.
    """
    mortal = set(server.processes(WORKER)) - {survivor}
    memory = 0
    files = 0
    for process in {psutil.Process(server.process.pid), *server.processes()} - mortal:
        with suppress(psutil.NoSuchProcess):
            usage = process.memory_info()
            memory += usage.rss - usage.shared
            files += process.num_fds()
    return memory / 2**20, files


def medians(footprints: list[tuple[float, int]]) -> list[float]:
    return [statistics.median(column) for column in zip(*footprints, strict=True)]


async def outcome_of(kind: Kind, expected: Any) -> str:
    vanishes = random.random() < 1 / 3
    try:
        async with asyncio.timeout(random.uniform(0, 2) if vanishes else ENDING_SECONDS):
            return "right" if await kind() == expected else f"wrong: {kind.__name__}"
    except TimeoutError:
        return "vanished" if vanishes else f"no ending: {kind.__name__}"
    except Exception as error:
        return f"failed: {kind.__name__}: {error!r}"[:300]


async def soak(server: Served, seconds: float, kill_seconds: float, rest_seconds: float) -> dict[str, bool]:
    clients = Clients(server.url, server.grpc, pace=0.25)
    talkers = Talkers(server.url)
    kinds: list[Kind] = [*clients.kinds, talkers.spoken_text, talkers.conversation]
    outcomes = Counter[str]()
    expected = await asyncio.gather(*(kind() for kind in kinds))
    survivor = min(server.processes(WORKER), key=psutil.Process.create_time)
    end = time.monotonic() + seconds

    async def repeat(kind: Kind, right: Any) -> None:
        while time.monotonic() < end:
            outcomes[await outcome_of(kind, right)] += 1
            await asyncio.sleep(random.uniform(0, 2 * rest_seconds))

    async def kill_workers() -> None:
        """Always the younger one, so that a leak in the other would show."""
        while time.monotonic() + kill_seconds < end:
            await asyncio.sleep(kill_seconds)
            max(server.processes(WORKER), key=psutil.Process.create_time).kill()
            outcomes["workers killed"] += 1

    samples = []
    async with asyncio.TaskGroup() as load:
        load.create_task(kill_workers())
        for pair in zip(kinds, expected, strict=True):
            load.create_task(repeat(*pair))
        for _ in range(SAMPLES):
            await asyncio.sleep(seconds / SAMPLES)
            samples.append(await asyncio.to_thread(lasting_footprint, server, survivor))
            print(f"{samples[-1][0]:.0f} MiB, {samples[-1][1]} open files, {dict(outcomes)}", flush=True)
    memory, files = medians(samples[SAMPLES // 3 : -SAMPLES // 3])
    last_memory, last_files = medians(samples[-SAMPLES // 3 :])
    print(f"Middle third: {memory:.0f} MiB, {files:.0f} files. Last: {last_memory:.0f} MiB, {last_files:.0f} files")
    # A sequence over plain HTTP has no connection to lose, so it goes only once it is idle.
    eventually(lambda: not any(value for key, value in server.status().items() if key != "workers"), 90)
    return {
        "every result came, and was right": outcomes.keys() <= {"right", "vanished", "workers killed"},
        "no client had to resume": not clients.disruptions,
        "the other worker lived throughout": survivor.is_running(),
        "memory levelled off, within 2%": last_memory <= 1.02 * memory,
        "open files levelled off, within 5%": last_files <= 1.05 * files,
    }


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--minutes", type=float, default=120)
    parser.add_argument("--kill-minutes", type=float, default=10, help="between two kills of a worker")
    parser.add_argument("--rest-seconds", type=float, default=0, help="of each client between its requests, on average")
    asked = parser.parse_args()
    print(processor())
    config = small_config(workers={"replicas": 2})
    config["applications"][0]["args"]["models"]["tts"] = VOICE
    with served(config, ("parley", "serve")) as server:
        eventually(lambda: len(server.status()["workers"]) == 2, 600)
        conclude(asyncio.run(soak(server, 60 * asked.minutes, 60 * asked.kill_minutes, asked.rest_seconds)))


if __name__ == "__main__":
    main()
