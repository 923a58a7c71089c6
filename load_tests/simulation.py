"""Thousands of real calls on one worker, whose GPU is a stand-in. See docs/performance.md.

The worker has a process of its own. This one drives its link as ingresses would, with no sockets to callers.
"""

import argparse
import asyncio
import gc
import math
import multiprocessing
import random
import time
from collections import Counter, defaultdict
from collections.abc import Collection
from dataclasses import dataclass, field
from multiprocessing.connection import Connection
from pathlib import Path

import numpy as np
import psutil
import soundfile
import uvloop

from load_tests import telephone
from load_tests.report import conclude, processor
from parley.app.backend import Attempt, Event, Terms
from parley.app.settings import Settings
from parley.app.speech.ticks import MAX_SECONDS
from parley.deployments.link.client import LinkedWorkers
from parley.deployments.link.wire import Grant
from parley.engines.speech.types import RATE, Audio, Done, End, Final, Partial, Pausing, SpeechRequest
from parley.engines.types import Failure, ParleyError, WorkerStatus

GOAL_CALLS = 2000
GOAL_SECONDS = 0.14
CALLS_PER_INGRESS = 250
FRAMES_PER_TICK = round(MAX_SECONDS / telephone.FRAME_SECONDS)
RAMP_SECONDS = 10  # over which the lines open. Nothing is timed until a few seconds after
SETTLING_SECONDS = 3
ENDING_SECONDS = 60
SETTINGS = {"models": {"asr": {"task": "transcribe", "source": "stand-in"}}, "limits": {"sequences": 10_000}}


def run_worker(pipe: Connection, threads: int, chunk_ms: int | None) -> None:
    """It sends its grant, and then answers each message with the seconds for which its device has been busy."""
    # Imported here, so that only this process loads torch.
    from load_tests.stand_in import Device, StandIn, streaming_stand_in
    from parley.deployments.link.server import LinkServer
    from parley.engines.host import Host
    from parley.engines.kernels.team import use_threads
    from parley.engines.speech.engine import SpeechEngine
    from parley.engines.speech.load import load_frontend, with_remedies

    async def serve() -> None:
        host = Host("cpu", threads)
        device = Device()
        recogniser = streaming_stand_in(device, chunk_ms) if chunk_ms else with_remedies(StandIn(device))

        def build() -> SpeechEngine:
            use_threads(threads)
            return SpeechEngine(recogniser, load_frontend(use_kernels=True), host.compute, host.emit)

        host.engines["asr"] = await asyncio.wrap_future(host.compute.call(build))
        host.weights["asr"] = "none"
        link = LinkServer(host, Settings.read(SETTINGS), "worker")
        await link.listen("127.0.0.1")
        gc.freeze()
        pipe.send(link.grant)
        while await asyncio.to_thread(pipe.recv):
            pipe.send(device.busy_seconds)

    uvloop.run(serve())


class OneWorker:
    """In place of Serve."""

    def __init__(self, grant: Grant) -> None:
        self._grant = grant

    def workers(self, model: str) -> Collection[str]:
        return [self._grant.worker]

    async def grant(self, model: str, worker: str) -> Grant:
        return self._grant

    async def status(self, awaited: Collection[str] = ()) -> list[WorkerStatus]:
        return []

    async def kill(self, grant: Grant) -> None:
        """Its calls are lost, which fails the run."""

    async def is_removed(self, model: str) -> bool:
        return False

    def loading(self, model: str) -> list[str]:
        return []

    def serves(self, model: str) -> bool:
        return True


@dataclass
class Tally:
    """Of the time during which all lines are open, except for `endings`."""

    timed_from: float
    timed_until: float
    delays: list[float] = field(default_factory=list)  # from the end of a pause, as spoken, to its final
    partials: int = 0
    endings: Counter[str] = field(default_factory=Counter)


class Call:
    """Its audio is due by the clock, so falling behind hides no delay."""

    def __init__(self, request: SpeechRequest, attempt: Attempt, ingress: "Ingress", audio: memoryview) -> None:
        self.hung_up = asyncio.Event()
        self.ended = asyncio.Event()
        self._attempt = attempt
        self._ingress = ingress
        self._audio = audio
        self._sent = 0
        self._first_frame = ingress.frames
        attempt.begin(request, self._hear)

    def send(self) -> None:
        """All its frames that have arrived."""
        arrived = (self._ingress.frames - self._first_frame) * telephone.FRAME_BYTES
        if self.hung_up.is_set() or arrived == self._sent:
            return
        self._attempt.send(Audio(bytes(self._audio[self._sent : arrived])))
        self._sent = arrived
        if arrived >= len(self._audio):
            self._attempt.send(End())
            self.hung_up.set()

    def _hear(self, event: Event) -> None:
        tally = self._ingress.tally
        if isinstance(event, Pausing):
            for offset in event.offsets:
                if offset > self._sent:
                    self._ingress.hurry(self, self._first_frame + math.ceil(offset / telephone.FRAME_BYTES))
        elif isinstance(event, Partial):
            tally.partials += tally.timed_from <= time.monotonic() < tally.timed_until
        elif isinstance(event, Final) and event.ended_by == "pause":
            pause_end = self._ingress.time_of(self._first_frame) + event.checkpoint.position / RATE
            if tally.timed_from <= pause_end < tally.timed_until:
                tally.delays.append(time.monotonic() - pause_end)
        elif isinstance(event, Done | Failure):
            tally.endings["done" if isinstance(event, Done) else event.code] += 1
            self.ended.set()


class Ingress:
    """Sends what a busy ingress would: all calls' audio at each tick, and between ticks what the worker waits for."""

    def __init__(self, grant: Grant, recordings: list[bytes], tally: Tally, seed: int) -> None:
        self.tally = tally
        self.frames = 0  # that have arrived on each line
        self._rng = random.Random(seed)
        self._began = time.monotonic() + self._rng.uniform(0, MAX_SECONDS)
        self._workers = LinkedWorkers(OneWorker(grant))
        self._recordings = recordings
        self._calls: set[Call] = set()
        self._hurried: defaultdict[int, list[Call]] = defaultdict(list)  # by the count of frames

    async def run(self, lines: int) -> None:
        clock = asyncio.create_task(self._send_audio())
        await asyncio.gather(*(self._keep_line() for _ in range(lines)))
        clock.cancel()
        await self._workers.close()

    def time_of(self, frames: int) -> float:
        return self._began + frames * telephone.FRAME_SECONDS

    def hurry(self, call: Call, frames: int) -> None:
        if frames <= self.frames:
            call.send()
        else:
            self._hurried[frames].append(call)

    async def _keep_line(self) -> None:
        """One call after another, and the first from its middle."""
        await asyncio.sleep(self._rng.uniform(0, RAMP_SECONDS))
        audio = memoryview(self._rng.choice(self._recordings))
        audio = audio[self._rng.randrange(len(audio)) :]
        calls = []
        while (seconds_left := self.tally.timed_until - time.monotonic()) > 0:
            request = SpeechRequest(model="asr", correlation_id="call", **telephone.FORMAT)
            try:
                attempt = await self._workers.place("call", request, Terms.NEW, None, 1)
            except ParleyError as error:
                self.tally.endings[error.failure.code] += 1
                break
            call = Call(request, attempt, self, audio[: int((seconds_left + 1) * request.bytes_per_second)])
            calls.append(call)
            self._calls.add(call)
            await call.hung_up.wait()
            self._calls.remove(call)
            audio = memoryview(self._rng.choice(self._recordings))
        for call in calls:
            await asyncio.wait_for(call.ended.wait(), ENDING_SECONDS)

    async def _send_audio(self) -> None:
        while True:
            await asyncio.sleep(self.time_of(self.frames + 1) - time.monotonic())
            self.frames += 1
            hurried = self._hurried.pop(self.frames, [])
            for call in hurried if self.frames % FRAMES_PER_TICK else self._calls:
                call.send()


def read_calls(folder: Path, sides_apart: bool) -> list[bytes]:
    """Each FLAC file of a folder, with its channels mixed down or as calls of their own."""
    recordings = []
    for path in sorted(folder.glob("*.flac")):
        samples, rate = soundfile.read(path, always_2d=True)
        sides = samples.T if sides_apart else [samples.mean(axis=1)]
        recordings += [telephone.encode(side, rate) for side in sides]
    if not recordings:
        raise SystemExit(f"{folder} has no FLAC file.")
    return recordings


async def _hold(pipe: Connection, pid: int, recordings: list[bytes], count: int, seconds: float) -> Tally:
    def used() -> np.ndarray:
        pipe.send(True)
        return np.array([sum(psutil.Process(pid).cpu_times()[:2]), time.process_time(), pipe.recv()])

    async def watch() -> None:
        await asyncio.sleep(tally.timed_from - time.monotonic())
        before = await asyncio.to_thread(used)
        await asyncio.sleep(seconds)
        worker, callers, device = (await asyncio.to_thread(used) - before) / seconds
        print(f"  Cores: {worker:.2f} for the worker, and {callers:.2f} for its callers. Device: {device:.0%} busy.")

    grant = pipe.recv()
    timed_from = time.monotonic() + RAMP_SECONDS + SETTLING_SECONDS
    tally = Tally(timed_from, timed_from + seconds)
    shares = np.array_split(range(count), -(-count // CALLS_PER_INGRESS))
    ingresses = [Ingress(grant, recordings, tally, seed).run(len(share)) for seed, share in enumerate(shares)]
    gc.freeze()
    await asyncio.gather(watch(), *ingresses)
    return tally


def measure(
    recordings: list[bytes], count: int = GOAL_CALLS, seconds: float = 60, chunk_ms: int | None = None
) -> dict[str, bool]:
    print(f"A simulation of {count} calls on one worker", flush=True)
    processes = multiprocessing.get_context("spawn")
    ours, theirs = processes.Pipe()
    worker = processes.Process(target=run_worker, args=(theirs, psutil.cpu_count(), chunk_ms), daemon=True)
    worker.start()
    theirs.close()
    assert worker.pid
    try:
        tally = uvloop.run(_hold(ours, worker.pid, recordings, count, seconds))
    finally:
        worker.kill()
    median, slow, worst = 1000 * np.percentile(tally.delays, [50, 99, 100])
    print(
        f"  {len(tally.delays)} finals and {tally.partials} partials in {seconds:g} s. Endings: {dict(tally.endings)}."
    )
    print(f"  Final after the pause's end: median {median:.0f} ms, 99th percentile {slow:.0f}, slowest {worst:.0f}.")
    return {
        f"all of {count} simulated calls were admitted and ended well": tally.endings.keys() == {"done"},
        f"99% of their finals came within {1000 * GOAL_SECONDS:.0f} ms": slow <= 1000 * GOAL_SECONDS,
    }


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--calls", type=Path, required=True, help="a folder of whole calls, as FLAC")
    parser.add_argument("--sides-apart", action="store_true", help="each channel is a call of its own")
    parser.add_argument("--count", type=int, default=GOAL_CALLS)
    parser.add_argument("--seconds", type=float, default=60)
    parser.add_argument("--chunk-ms", type=int, help="with a recogniser that streams, in place of Parakeet")
    options = parser.parse_args()
    print(processor())
    conclude(measure(read_calls(options.calls, options.sides_apart), options.count, options.seconds, options.chunk_ms))


if __name__ == "__main__":
    main()
