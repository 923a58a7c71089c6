"""Holds telephone calls on a GPU at the pace of speech, and times their finals: python -m load_tests.gpu_streams"""

import argparse
import contextlib
import heapq
import importlib.util
import itertools
import math
import random
import sys
import threading
import time
from collections import Counter
from collections.abc import Iterator
from pathlib import Path

import huggingface_hub
import numpy as np
import torch

from load_tests import random_models, random_transducers, telephone
from parley.engines import kernels
from parley.engines.interface import Event
from parley.engines.runtime.compute import ComputeThread
from parley.engines.runtime.devices import half_precision
from parley.engines.speech.chunked.geometry import FRAME_MS
from parley.engines.speech.chunked.on_torch import TorchNemotron
from parley.engines.speech.chunked.recogniser import StreamingRecogniser
from parley.engines.speech.engine import SpeechEngine
from parley.engines.speech.load import avoid_cudnn_attention, load_frontend, load_recogniser, with_remedies
from parley.engines.speech.models import short_turns
from parley.engines.speech.models.torch_recognisers import Parakeet
from parley.engines.speech.recogniser import Recogniser
from parley.engines.speech.streaming.audio import decode
from parley.engines.speech.streaming.detector import FRAME, Frontend, Scored
from parley.engines.speech.streaming.resampling import Excerpt, resample
from parley.engines.speech.types import RATE, TELEPHONE_RATE, Audio, Done, End, SpeechInput, SpeechRequest
from parley.engines.types import Failure

FRAMES_PER_TICK = 8  # as a busy ingress joins them
SENDING_SECONDS = 0.01  # between the sender's wake-ups, at least
CALL_SECONDS = (6.0, 12.0)
REHEARSED_CALL_SECONDS = (0.6, 1.0)
REHEARSED_DEFAULTS = {"streams": 3, "seconds": 1}
GOAL_STREAMS = 2000
GOAL_SECONDS = 0.14
TIMEOUT_SECONDS = 60  # after the last audio; a call that has not ended by then counts as infinitely late

Message = tuple[float, str, SpeechRequest | SpeechInput]  # when it is due, and for which call


class Loudness:
    """In place of Silero's detector, on a machine that lacks it. It costs less."""

    def score(self, excerpts: list[Excerpt], states: list[bytes]) -> list[Scored]:
        results = []
        for excerpt, state in zip(excerpts, states, strict=True):
            frames = (excerpt.end - excerpt.start) // FRAME
            is_loud = np.abs(decode(excerpt.data, excerpt.format.encoding)).max() > 0.02
            results.append(Scored([float(is_loud)] * frames, memoryview(state * frames)))
        return results


class Tally:
    """The engine's events, as they leave it."""

    def __init__(self) -> None:
        self.counts = Counter[str]()
        self.done: dict[str, float] = {}  # a call's last final leaves together with its `Done`
        self.endings = threading.Semaphore(0)

    def __call__(self, events: list[tuple[str, Event]]) -> None:
        for call, event in events:
            self.counts[type(event).__name__] += 1
            if isinstance(event, Done):
                self.done[call] = time.monotonic()
            if isinstance(event, Done | Failure):
                self.endings.release()


def sentence(frames_per_tick: int) -> list[Audio]:
    """Without the silence around it, so that it can be repeated with no pause that would end a segment early."""
    samples = random_transducers.sentence()
    first, *_, last = np.flatnonzero(np.abs(samples) > 0.03)
    frames = telephone.frames(telephone.encode(samples[first:last], RATE))
    ends = range(frames_per_tick, len(frames) + 1, frames_per_tick)
    return [Audio(b"".join(frames[end - frames_per_tick : end])) for end in ends]


def calls(
    line: int, speech: list[Audio], lengths: tuple[float, float], until: float, partials: bool
) -> Iterator[Message]:
    """One call after another. Lines open at random within the longest call, which spreads their frames and ends."""
    rng = random.Random(line)
    tick = len(speech[0].data) / TELEPHONE_RATE
    now = rng.uniform(0, lengths[1])
    while now < until:
        call = f"{line}/{now}"
        yield now, call, SpeechRequest(model="asr", correlation_id=call, partials=partials, **telephone.FORMAT)
        for frame in itertools.islice(itertools.cycle(speech), round(rng.uniform(*lengths) / tick)):
            now += tick
            yield now, call, frame
        yield now, call, End()


def send(engine: SpeechEngine, messages: Iterator[Message], began: float) -> dict[str, float]:
    """Returns when each call's audio was due to end, so that a sender that falls behind hides no delay."""
    ends = {}
    for due, call, message in messages:
        early = began + due - time.monotonic()
        if early > 0:
            time.sleep(max(early, SENDING_SECONDS))
        if isinstance(message, SpeechRequest):
            engine.start(call, message)
        else:
            engine.send(call, message)
        if isinstance(message, End):
            ends[call] = due
    return ends


def find_weights(source: str) -> Path | None:
    """In a folder or in the hub's cache. Nothing is downloaded."""
    if Path(source).is_dir():
        return Path(source)
    with contextlib.suppress(ValueError):  # not a hub name either
        cached = huggingface_hub.try_to_load_from_cache(source, "model.safetensors")
        if isinstance(cached, str):
            return Path(cached).parent
    return None


def build(options: argparse.Namespace, compute: ComputeThread, tally: Tally) -> SpeechEngine:
    """On the compute thread, set up as a worker's is."""
    torch.set_grad_enabled(False)
    device = torch.device("cpu" if options.rehearse else "cuda")
    dtype = torch.float32 if options.rehearse else half_precision(None)
    if device.type == "cuda":
        torch.cuda.set_stream(torch.cuda.Stream(priority=-1))
        avoid_cudnn_attention()
    recogniser: Recogniser
    folder = None if options.rehearse else find_weights(options.model)
    slots = max(options.streams, 4) if options.chunk_ms else None
    if folder:
        recogniser = load_recogniser(folder, device, use_kernels=False, chunk_ms=options.chunk_ms, slots=slots)
    elif slots:
        model = random_transducers.transducer("nemotron_asr_streaming", options.rehearse).to(device, dtype)
        recogniser = random_transducers.streaming_recogniser(model, options.chunk_ms // FRAME_MS, slots)
    else:
        model = random_models.speech_model("parakeet_tdt", options.rehearse)
        recogniser = random_models.recogniser(model.to(device, dtype))
    graphs = "none"
    network = recogniser.model if isinstance(recogniser, StreamingRecogniser) else recogniser
    if isinstance(network, Parakeet | TorchNemotron):
        if options.eager:
            network.graphs = None
        network.warm_up()
        graphs = str(len(network.graphs or ()))
    if isinstance(recogniser, Parakeet):
        # Random weights are never sure, so every call would be heard again in halves.
        recogniser = with_remedies(recogniser) if folder else short_turns.ShortTurns(recogniser)
    has_silero = importlib.util.find_spec("silero_vad") and not kernels.why_unavailable()
    frontend = load_frontend(use_kernels=True) if has_silero else Frontend(Loudness(), resample)
    print(f"{'A rehearsal' if options.rehearse else torch.cuda.get_device_name()}, torch {torch.__version__}")
    if not has_silero:
        print("Without Numba and silero-vad the host resamples in numpy, which holds far fewer calls.")
    detector = type(frontend.detector).__name__
    print(f"Weights: {options.model if folder else 'random'}. Detector: {detector}. Graphs: {graphs}.")
    return SpeechEngine(recogniser, frontend, compute, tally)


def hold(engine: SpeechEngine, tally: Tally, streams: int, options: argparse.Namespace) -> list[float]:
    """The delay of each call that ended while all the streams were open."""
    lengths = REHEARSED_CALL_SECONDS if options.rehearse else CALL_SECONDS
    speech = sentence(options.frames_per_tick)
    until = lengths[1] + options.seconds
    lines = [calls(line, speech, lengths, until, options.partials) for line in range(streams)]
    began = time.monotonic()
    ends = send(engine, heapq.merge(*lines, key=lambda message: message[0]), began)
    deadline = time.monotonic() + TIMEOUT_SECONDS
    for _ in ends:
        tally.endings.acquire(timeout=max(0, deadline - time.monotonic()))
    return [tally.done.get(call, math.inf) - began - end for call, end in ends.items() if lengths[1] <= end <= until]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--streams", type=int, default=GOAL_STREAMS, help="open at once (default: %(default)s)")
    parser.add_argument("--seconds", type=float, default=60, help="with all of them open (default: %(default)s)")
    parser.add_argument("--model", default="nvidia/parakeet-tdt-0.6b-v3", help="a folder, or a name in the hub's cache")
    parser.add_argument("--no-partials", dest="partials", action="store_false", help="ask for finals alone")
    parser.add_argument("--frames-per-tick", type=int, default=FRAMES_PER_TICK, help="of 20 ms (default: %(default)s)")
    parser.add_argument("--chunk-ms", type=int, choices=(80, 160, 560, 1120), help="with Nemotron, which streams")
    parser.add_argument("--eager", action="store_true", help="without CUDA graphs")
    parser.add_argument("--rehearse", action="store_true", help="a tiny model on the CPU: a check, not a measurement")
    if parser.parse_args().rehearse:
        parser.set_defaults(**REHEARSED_DEFAULTS)
    if parser.parse_args().chunk_ms:
        parser.set_defaults(model="nvidia/nemotron-speech-streaming-en-0.6b")
    options = parser.parse_args()
    if options.model != parser.get_default("model") and not find_weights(options.model):
        parser.error(f"--model {options.model} is neither a folder nor in the hub's cache")
    if not options.rehearse and not torch.cuda.is_available():
        print(f"Skipped: torch {torch.__version__} finds no GPU.")
        return
    compute = ComputeThread()
    tally = Tally()
    engine = compute.call(lambda: build(options, compute, tally)).result()
    began = time.monotonic()
    delays = hold(engine, tally, options.streams, options)
    busy = compute.busy_seconds / (time.monotonic() - began)
    compute.stop()
    if not delays:
        sys.exit("No call ended while all the streams were open: raise --seconds.")

    counts = tally.counts
    median, worst = np.percentile(delays, [50, 99], method="higher")
    print(f"{options.streams} streams, {len(delays)} calls timed; the compute thread was busy {busy:.0%} of the time.")
    print(f"In all: {counts['Final']} finals, {counts['Partial']} partials, {counts['Failure']} failures.")
    print(f"Final after the end of the audio: median {1000 * median:.0f} ms, 99th percentile {1000 * worst:.0f} ms.")
    print(f"The goal on one H100 is {GOAL_STREAMS} streams with a 99th percentile of {1000 * GOAL_SECONDS:.0f} ms.")
    if counts["Failure"] or math.inf in delays or counts["Final"] < len(delays):
        sys.exit("FAILED: some calls got no final.")


if __name__ == "__main__":
    main()
