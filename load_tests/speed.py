"""Speech through the server, beside bare ONNX Runtime and beside text. It starts its own servers."""

import argparse
import asyncio
import contextlib
import math
import os
import time
import warnings
from dataclasses import dataclass, field
from pathlib import Path

import transformers
from safetensors import safe_open

from load_tests import front, growth, hardware
from load_tests.cluster import Served, served, small_config
from load_tests.report import conclude, processor, show
from load_tests.text.serving import SMALL, checkpoint, replying
from parley.bench import speech
from parley.bench.recordings import Recording, read_recordings, word_error_rate
from parley.engines.kernels import formats
from parley.engines.types import Precision

ASR = "nvidia/parakeet-tdt-0.6b-v3"
PARTS = "speech", "accuracy", "live", "growth", "front"
SPEECH_ROUNDS = 2
SPEECH_TARGET = 1.2
QUANTIZATIONS = "none", "int8"
ONNX_KINDS = {"none": "float32", "int8": "int8"}
ENCODER_FRAMES_PER_SECOND = 12.5


@dataclass
class Run:
    parts: list[str]
    sets: dict[str, list[Recording]]
    threads: int = field(default_factory=lambda: len(os.sched_getaffinity(0)))
    multiples: dict[str, float] = field(default_factory=dict)  # of real time, by engine
    errors: dict[str, list[float]] = field(default_factory=dict)  # by set: for `none`, and then for int8
    targets: dict[str, bool] = field(default_factory=dict)

    @property
    def clean(self) -> list[Recording]:
        return next(iter(self.sets.values()))

    def compare(self, what: str, ours: float, theirs: float, peer: str, target: float) -> None:
        show(what, ours, theirs, peer)
        self.targets[f"{what}, at least {target:.2f} times {peer}"] = ours >= target * theirs


def sizes(source: str) -> dict[str, int]:
    with safe_open(checkpoint(source) / "model.safetensors", "pt") as file:
        return {name: math.prod(file.get_slice(name).get_shape()) for name in file.offset_keys()}


def time_peer(run: Run, work: Path) -> None:
    """While no server runs, so that it has the machine to itself."""
    from load_tests.peers.onnx import OnnxEncoder

    work.mkdir(parents=True, exist_ok=True)
    lengths = [recording.seconds for recording in run.clean]
    for kind in ONNX_KINDS.values():
        encoder = OnnxEncoder(checkpoint(ASR), work, kind, run.threads)
        run.multiples[kind] = sum(lengths) / min(encoder.seconds(lengths) for _ in range(SPEECH_ROUNDS))


async def time_speech(run: Run, url: str, quantization: str) -> None:
    name = f"Parley {quantization}"
    times = []
    for _ in range(SPEECH_ROUNDS):
        began = time.perf_counter()
        await speech.transcribe(url, run.clean)
        times.append(time.perf_counter() - began)
    multiple = sum(each.seconds for each in run.clean) / min(times)
    run.multiples[name] = multiple
    peer = ONNX_KINDS[quantization]
    if peer in run.multiples:
        run.compare(f"{name}, times real time", multiple, run.multiples[peer], f"ONNX Runtime {peer}", SPEECH_TARGET)


async def accuracy(run: Run, url: str, quantization: str) -> None:
    for name, recordings in run.sets.items():
        transcripts = await speech.transcribe(url, recordings)
        errors = run.errors.setdefault(name, [])
        errors.append(word_error_rate((each.text for each in recordings), (each.text for each in transcripts)))
        print(f"Word error rate on {name}: {errors[-1]:.2f}%", flush=True)
        if quantization == "int8":
            run.targets[f"int8 within 0.3 points on {name}"] = errors[1] <= errors[0] + 0.3


async def live(run: Run, url: str, quantization: str) -> None:
    name = f"Parley {quantization}"
    rates = []
    for beside in (asyncio.sleep(10), speech.live_streams(url, run.clean, 1, 15)):
        async with replying(url, "llm", 256) as times:
            await beside
        rates.append(len(times) / (times[-1] - times[0]))
    run.compare(f"{name}, tokens a second beside one caller", rates[1], rates[0], "alone", 0.5)

    def report(trial: speech.Live) -> None:
        print(f"{trial.streams} live streams: a median {trial.median:.2f} s after the pause, 95th {trial.p95:.2f} s")

    multiple = run.multiples[name]
    held = await speech.max_streams(url, run.clean, math.ceil(multiple / 3), 25, report=report)
    run.compare(f"{name}, live streams held", held, multiple, "its multiple of real time", 1 / 3)


async def on_server(run: Run, server: Served, quantization: str) -> None:
    if {"speech", "live"} & set(run.parts):
        await time_speech(run, server.url, quantization)
    if "accuracy" in run.parts:
        await accuracy(run, server.url, quantization)
    if "live" in run.parts:
        await live(run, server.url, quantization)


def serving(quantization: str) -> contextlib.AbstractContextManager[Served]:
    llm = {"task": "generate", "source": SMALL, "speculation": {"lookup": False}}
    asr = {"task": "transcribe", "source": ASR}
    models = {name: model | {"quantization": quantization} for name, model in (("llm", llm), ("asr", asr))}
    return served(small_config(models=models))


def show_limits(run: Run) -> None:
    """Only the products with weights count as work. Pauses that the detector skips count as if they were heard."""
    asr = sizes(ASR)
    encoder = sum(size for name, size in asr.items() if name.startswith("encoder.layers") and "relative_k" not in name)
    for name, int8 in (("Parley none", False), ("Parley int8", True)):
        if name in run.multiples:
            form = formats.fastest(Precision.INT8 if int8 else Precision.FLOAT)
            peak = hardware.operations_per_second(form, run.threads) / 1e9
            work = 2 * encoder * ENCODER_FRAMES_PER_SECOND * run.multiples[name]
            show(f"{name}, GFLOP a second of speech", work / 1e9, peak, "its format's peak")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--parts", nargs="+", choices=PARTS, default=list(PARTS))
    parser.add_argument("--recordings", type=Path, default=Path("tests/clips"), help="a folder with transcripts.tsv")
    parser.add_argument("--sets", nargs="+", default=[None], help="of its sets.tsv; the first is timed")
    parser.add_argument("--work", type=Path, default=Path.home() / ".cache/parley/peers", help="for the peers' files")
    arguments = parser.parse_args()
    warnings.filterwarnings("ignore")
    transformers.logging.disable_progress_bar()

    run = Run(arguments.parts, {name or "all": read_recordings(arguments.recordings, name) for name in arguments.sets})
    print(processor(), flush=True)
    if "speech" in run.parts:
        time_peer(run, arguments.work)
    if set(run.parts) - {"growth", "front"}:
        for quantization in QUANTIZATIONS:
            with serving(quantization) as server:
                asyncio.run(on_server(run, server, quantization))
    if run.multiples:
        show_limits(run)
    if "growth" in run.parts:
        with serving("int8") as server:
            asyncio.run(growth.measure(server, run.clean))
    if "front" in run.parts:
        run.targets |= front.measure()
    conclude(run.targets)


if __name__ == "__main__":
    main()
