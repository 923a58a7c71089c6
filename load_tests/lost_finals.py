"""Replays the load under which Triton lost its final lattices, as Kaldi's client sends it. See docs/triton.md."""

import argparse
import itertools
import queue
import time
from collections import Counter
from pathlib import Path
from typing import Any

import httpx
import numpy as np
import tritonclient.grpc as triton

from load_tests.report import conclude, footprint, processor
from load_tests.speech import read_recordings
from load_tests.triton import chunks, output

STREAMS, RATE = 10, 16000
SLOWER_AT_MOST, GROWTH_AT_MOST = 1.1, 1.05


def recordings_of(folder: Path, count: int, seconds: float) -> list[np.ndarray]:
    """Different stretches of the folder's speech, joined end to end."""
    joined = np.concatenate([each.samples for each in read_recordings(folder) if each.rate == RATE])
    length = int(seconds * RATE)
    looped = np.resize(joined, len(joined) + length)
    return [looped[start : start + length] for start in range(0, len(joined), len(joined) // count)][:count]


def replay(address: str, recordings: list[np.ndarray], patience: float = 600) -> dict[int, bytes]:
    """One round, without waiting for anything. Returns each ID's lattice, and raises on any error or repeat."""
    responses: queue.SimpleQueue[tuple[Any, Any]] = queue.SimpleQueue()
    clients = [triton.InferenceServerClient(address) for _ in range(STREAMS)]
    for client in clients:
        client.start_stream(lambda result, error: responses.put((result, error)))
    finals: dict[int, bytes] = {}

    def take(result: Any, error: Exception | None) -> None:
        if error:
            raise error
        if (request_id := result.get_response().id).endswith("1"):
            if (number := int(request_id.partition("_")[0])) in finals:
                raise RuntimeError(f"Recording {number} has a second final.")
            finals[number] = output(result, "RAW_LATTICE")

    try:
        scripts = [chunks(triton, each, number, ("RAW_LATTICE",), ()) for number, each in enumerate(recordings, 1)]
        for turn in itertools.zip_longest(*scripts):
            for request in filter(None, turn):
                client = clients[request["sequence_id"] % STREAMS]
                # Kaldi's client blocks on gRPC's flow control. The Python one would queue gigabytes instead.
                while client._stream._request_queue.qsize() > 64 and client._stream._active:
                    time.sleep(0.01)
                client.async_stream_infer(**request)
            while not responses.empty():
                take(*responses.get())
        while len(finals) < len(recordings):
            take(*responses.get(timeout=patience))
    finally:
        for client in clients:
            client.stop_stream(cancel_requests=len(finals) < len(recordings))
            client.close()
    while not responses.empty():
        take(*responses.get())
    return finals


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--url", default="http://127.0.0.1:8000")
    parser.add_argument("--grpc", default="127.0.0.1:8001")
    parser.add_argument("--pid", type=int, required=True, help="of `parley serve`, whose memory is watched")
    parser.add_argument("--recordings", type=Path, default=Path(__file__).parents[1] / "tests/clips")
    parser.add_argument("--count", type=int, default=20)
    parser.add_argument("--seconds", type=float, default=60)
    parser.add_argument("--rounds", type=int, default=4)
    arguments = parser.parse_args()
    recordings = recordings_of(arguments.recordings, arguments.count, arguments.seconds)

    print(processor())
    times, memory, results = [], [], Counter[tuple[int, bytes]]()
    for number in range(1, arguments.rounds + 1):
        began = time.perf_counter()
        results.update(replay(arguments.grpc, recordings).items())
        times.append(time.perf_counter() - began)
        memory.append(footprint(arguments.pid)[0])
        pace = arguments.count * arguments.seconds / times[-1]
        print(f"Round {number}: {times[-1]:.1f} s, {pace:.1f} times real time, {memory[-1]:.0f} MiB", flush=True)
    checks = {
        "every round gave the same lattices": len(results) == len(recordings),
        "the last round took within 10% of the first": times[-1] <= SLOWER_AT_MOST * times[0],
        "memory grew by under 5% after the first": memory[-1] <= GROWTH_AT_MOST * memory[0],
        "nothing is left": httpx.get(f"{arguments.url}/v2/status", trust_env=False).json()["sequences"] == 0,
    }
    conclude(checks)


if __name__ == "__main__":
    main()
