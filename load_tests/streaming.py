"""A recogniser that streams, at its published size, beside transformers and Parakeet. See docs/performance.md.

It drives the speech engine without the server. The streaming model's weights are random.
"""

import argparse
import heapq
import random
import tempfile
import time
from collections.abc import Callable, Iterator
from pathlib import Path

import numpy as np
import psutil
import torch
import transformers

from load_tests import gpu_streams, random_models, random_transducers
from load_tests.peers import nemotron
from load_tests.report import conclude, processor, show
from parley.bench.recordings import read_recordings
from parley.engines.interface import Event
from parley.engines.kernels.team import use_threads
from parley.engines.runtime import sources
from parley.engines.runtime.compute import ComputeThread, finish
from parley.engines.speech.chunked.geometry import FRAME, FRAME_MS
from parley.engines.speech.load import load_speech_engine
from parley.engines.speech.recogniser import Hints
from parley.engines.speech.types import RATE, Audio, End, Final, Partial, SpeechRequest
from parley.engines.types import SpeechModelSpec

PARAKEET = "nvidia/parakeet-tdt-0.6b-v3"
STREAMS = 16
MORE_STREAMS = (32, 48, 64, 80, 96, 128)
SECONDS = 20  # of each stream
OPENING_SECONDS = 5
TICK = RATE // 25  # samples in a message
PAUSE = np.zeros(RATE * 4 // 5, np.int16)
HELD_WITHIN_SECONDS = 0.5  # for 95% of finals, after their pause's end
IN_STEP_SECONDS = 5.6


class Bench(gpu_streams.Tally):
    """One engine on its own compute thread, and when its finals left."""

    def __init__(self, spec: SpeechModelSpec) -> None:
        super().__init__()
        self.finals: list[tuple[str, Final, float]] = []
        self.compute = ComputeThread()
        self.compute.call(lambda: use_threads(psutil.cpu_count())).result()
        arguments = spec, sources.fetch(spec), torch.device("cpu"), True, self.compute, self
        self.engine = self.compute.call(lambda: load_speech_engine(*arguments)).result()

    def __call__(self, events: list[tuple[str, Event]]) -> None:
        self.finals += [(call, event, time.monotonic()) for call, event in events if isinstance(event, Final)]
        super().__call__(events)

    def hold(self, speech: list[np.ndarray], streams: int) -> tuple[float, float]:
        """Returns the seconds of computing for each second of one stream, and the 95th percentile of the delays."""
        self.finals.clear()
        self.counts.clear()
        opens = {str(line): OPENING_SECONDS * line / streams for line in range(streams)}
        lines = [_call(call, _talk(speech, int(call), SECONDS), opened) for call, opened in opens.items()]
        busy = self.compute.busy_seconds
        began = time.monotonic()
        gpu_streams.send(self.engine, heapq.merge(*lines, key=lambda message: message[0]), began)
        for _ in opens:
            self.endings.acquire()
        assert not self.counts["Failure"]
        cost = (self.compute.busy_seconds - busy) / (streams * SECONDS)
        delays = [
            left - began - opens[call] - final.checkpoint.position / RATE
            for call, final, left in self.finals
            if final.ended_by == "pause"
        ]
        median, slow = np.percentile(delays, [50, 95])
        words = sum(len(final.words) for _, final, _ in self.finals) / (streams * SECONDS)
        partials = self.counts[Partial.__name__] / (streams * SECONDS)
        print(f"  {streams} streams: finals after {median:.3f} s, 95% within {slow:.3f} s", end="; ")
        print(f"each second has {words:.1f} words and {partials:.1f} partials, and costs {cost:.4f} s", flush=True)
        return cost, slow

    def in_step(self, clips: list[np.ndarray]) -> float:
        """The same cost, for clips that begin together, with no detector to skip their pauses."""
        heard = [clip[: round(IN_STEP_SECONDS * RATE) - FRAME] for clip in clips]  # as many chunks as the peer hears
        began = time.monotonic()
        self.compute.call(lambda: finish(self.engine._recogniser.transcribe(heard, [Hints()] * len(heard)))).result()
        return (time.monotonic() - began) / (len(clips) * IN_STEP_SECONDS)

    def measure(self, speech: list[np.ndarray]) -> float:
        """Returns the cost with STREAMS."""
        cost, slow = self.hold(speech, STREAMS)
        for streams in MORE_STREAMS:
            if slow > HELD_WITHIN_SECONDS:
                break
            _, slow = self.hold(speech, streams)
        return cost

    def hear_an_hour(self, speech: list[np.ndarray]) -> bool:
        """The same minute sixty times, in one live stream. Each second is sent once the engine has fallen idle."""
        minute = _talk(speech, 0, 60)
        self.engine.start("hour", SpeechRequest(model="asr", correlation_id="hour"))
        costs = []
        sizes = []
        for _ in range(60):
            busy = self.compute.busy_seconds
            for second in minute.reshape(-1, RATE):
                self.engine.send("hour", Audio(second.tobytes()))
                while self.compute.call(self.engine.poll).result().value:
                    time.sleep(0.005)
            self.finals.clear()
            costs.append(self.compute.busy_seconds - busy)
            sizes.append(psutil.Process().memory_info().rss / 2**20)
        self.engine.cancel("hour")
        print(f"  Minute 1: {costs[0]:.2f} s, {sizes[0]:.0f} MiB. Minute 60: {costs[-1]:.2f} s, {sizes[-1]:.0f} MiB.")
        return costs[-1] < 1.2 * costs[0] and sizes[-1] < sizes[0] + 20


def _talk(speech: list[np.ndarray], seed: int, seconds: int) -> np.ndarray:
    """One utterance after another, with only a pause between."""
    rng = random.Random(seed)
    samples = PAUSE[:0]
    while len(samples) < seconds * RATE:
        samples = np.concatenate([samples, rng.choice(speech), PAUSE])
    return samples[: seconds * RATE]


def _call(call: str, samples: np.ndarray, opened: float) -> Iterator[gpu_streams.Message]:
    yield opened, call, SpeechRequest(model="asr", correlation_id=call)
    for end in range(TICK, len(samples) + 1, TICK):
        yield opened + end / RATE, call, Audio(samples[end - TICK : end].tobytes())
    yield opened + len(samples) / RATE, call, End()


def save_model(folder: Path, clips: list[np.ndarray], chunk_ms: int) -> Path:
    look_ahead = chunk_ms // FRAME_MS - 1
    model = random_transducers.transducer("nemotron_asr_streaming", False, np.stack(clips[:8]), look_ahead)
    return random_models.save_recogniser(model.bfloat16(), folder)


@torch.no_grad()
def peer_cost(run: Callable[..., object], folder: Path, clips: list[np.ndarray], chunk_ms: int) -> float:
    """For these clips in one batch, with their features made beforehand, in the quicker of two types."""
    times = []
    for dtype in torch.float32, torch.bfloat16:
        model = transformers.AutoModelForRNNT.from_pretrained(folder, dtype=dtype)
        features = nemotron.features_of(model, clips)
        run(model, features, chunk_ms // FRAME_MS, 2)
        began = time.monotonic()
        run(model, features, chunk_ms // FRAME_MS, round(1000 * IN_STEP_SECONDS / chunk_ms))
        times.append(time.monotonic() - began)
    return min(times) / (len(clips) * IN_STEP_SECONDS)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("speech", type=Path, help="recordings at 16 kHz, with a set named clean")
    parser.add_argument("--chunk-ms", type=int, nargs="+", default=[160, 1120])
    options = parser.parse_args()
    print(processor())
    speech = [recording.samples for recording in read_recordings(options.speech, "clean")]
    clips = [_talk(speech, line, 6) / np.float32(32768) for line in range(STREAMS)]
    checks = {}
    for chunk_ms in options.chunk_ms:
        print(f"Chunks of {chunk_ms} ms", flush=True)
        with tempfile.TemporaryDirectory() as name:
            folder = save_model(Path(name), clips, chunk_ms)
            # Its cache has one position for a whole batch, so streams that begin at different times cannot share one.
            theirs = peer_cost(nemotron.tokens_of, folder, clips[:1], chunk_ms)
            their_encoder = peer_cost(nemotron.frames_of, folder, clips, chunk_ms)
            bench = Bench(SpeechModelSpec(name="asr", source=name, chunk_ms=chunk_ms, slots=max(MORE_STREAMS)))
        in_step = min(bench.in_step(clips) for _ in range(2))
        show("  Computing for a second of a stream, all in step", in_step, their_encoder, "transformers' encoder")
        ours = bench.measure(speech)
        show(f"  Computing for a second of one of {STREAMS} live streams", ours, theirs)
        checks[f"with chunks of {chunk_ms} ms, live streams cost at most half of transformers'"] = ours <= theirs / 2
        if chunk_ms == options.chunk_ms[-1]:
            checks["the sixtieth minute costs what the first does"] = bench.hear_an_hour(speech)
        bench.compute.stop()
    print("Parakeet", flush=True)
    Bench(SpeechModelSpec(name="asr", source=PARAKEET)).measure(speech)
    conclude(checks)


if __name__ == "__main__":
    main()
