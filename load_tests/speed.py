"""Parley through its server, beside llama.cpp and ONNX Runtime bare. It starts its own servers: docs/performance.md."""

import argparse
import asyncio
import contextlib
import itertools
import math
import os
import statistics
import time
import warnings
from collections.abc import AsyncIterator
from dataclasses import dataclass, field
from pathlib import Path
from pydoc_data.topics import topics

import transformers
from safetensors import safe_open

from engines import sources
from engines.kernels import formats
from engines.types import ModelSpec
from load_tests import front, growth, hardware
from load_tests.cluster import Served, served, small_config
from load_tests.report import processor, show
from parley.bench import plot, speech, text
from parley.bench.recordings import Recording, read_recordings, word_error_rate

LLM, ASR = "HuggingFaceTB/SmolLM2-135M-Instruct", "nvidia/parakeet-tdt-0.6b-v3"
PARTS = "text", "speech", "accuracy", "live", "growth", "front"
PROMPT_TOKENS = NEW_TOKENS = 64
CLIENTS, ROUNDS = (1, 4, 16), 3  # each side's best round counts
RIVALS = {"none": (("F16", "BF16"), "float32"), "int8": (("F16", "BF16", "Q8_0"), "int8")}
ENCODER_FRAMES_PER_SECOND = 12.5


@dataclass
class Run:
    parts: list[str]
    sets: dict[str, list[Recording]]
    threads: int = field(default_factory=lambda: len(os.sched_getaffinity(0)))
    seconds: dict[str, dict[int, float]] = field(default_factory=dict)  # for a round of text, by engine and clients
    multiples: dict[str, float] = field(default_factory=dict)  # of real time, by engine

    @property
    def clean(self) -> list[Recording]:
        return next(iter(self.sets.values()))

    def rate(self, engine: str, clients: int) -> float:
        return clients * NEW_TOKENS / self.seconds[engine][clients]


def checkpoint(source: str) -> Path:
    return sources.fetch(ModelSpec(name="peer", source=source))


def sizes(source: str) -> dict[str, int]:
    with safe_open(checkpoint(source) / "model.safetensors", "pt") as file:
        return {name: math.prod(file.get_slice(name).get_shape()) for name in file.offset_keys()}


def time_peers(run: Run, work: Path) -> None:
    """While no server runs, so that they have the machine to themselves."""
    from load_tests.peers.llama import Llama
    from load_tests.peers.onnx import OnnxEncoder

    work.mkdir(parents=True, exist_ok=True)
    for kind in RIVALS["int8"][0] if "text" in run.parts else ():
        with contextlib.closing(Llama(checkpoint(LLM), work, kind, run.threads)) as llama:
            run.seconds[f"llama.cpp {kind}"] = {
                n: min(llama.seconds(n, PROMPT_TOKENS, NEW_TOKENS, flash) for flash in [False, True] * ROUNDS)
                for n in CLIENTS
            }
        print(f"llama.cpp {kind}:", *(f"{run.rate(f'llama.cpp {kind}', n):.1f} at {n};" for n in CLIENTS), flush=True)
    lengths = [recording.seconds for recording in run.clean]
    for _, kind in RIVALS.values() if "speech" in run.parts else ():
        run.multiples[kind] = sum(lengths) / OnnxEncoder(checkpoint(ASR), work, kind, run.threads).seconds(lengths)


async def time_text(run: Run, url: str, quantization: str) -> None:
    own = run.seconds[name := f"Parley {quantization}"] = {}
    async with text.client(url) as http:
        for clients in CLIENTS:
            loads = [await text.under_load(http, "llm", clients, PROMPT_TOKENS, NEW_TOKENS, 1) for _ in range(ROUNDS)]
            own[clients] = clients * NEW_TOKENS / max(load.tokens_per_second for load in loads)
            rate, peer = max((run.rate(f"llama.cpp {kind}", clients), kind) for kind in RIVALS[quantization][0])
            show(f"Tokens a second at {clients}", run.rate(name, clients), rate, f"llama.cpp {peer}")


async def time_speech(run: Run, url: str, quantization: str) -> None:
    for name, recordings in run.sets.items():
        if recordings is not run.clean and "accuracy" not in run.parts:
            continue
        began = time.perf_counter()
        transcripts = await speech.transcribe(url, recordings)
        if recordings is run.clean:
            multiple = sum(each.seconds for each in recordings) / (time.perf_counter() - began)
            run.multiples[f"Parley {quantization}"] = multiple
            if (peer := RIVALS[quantization][1]) in run.multiples:
                show(f"Times real time on {name}", multiple, run.multiples[peer], f"ONNX Runtime {peer}")
        errors = word_error_rate((each.text for each in recordings), (each.text for each in transcripts))
        print(f"Word error rate on {name}: {errors:.2f}%", flush=True)


async def perplexity(url: str) -> None:
    """On the starts of topics of Python's reference manual, which every Python has."""
    logprobs = []
    async with text.client(url) as http:
        for topic in sorted(topics)[::3]:
            body = {"model": "llm", "prompt": " ".join(topics[topic].split()[:150]), "max_tokens": 0}
            reply = (await http.post("/v1/completions", json=body | {"echo": True, "logprobs": 0})).raise_for_status()
            logprobs += reply.json()["choices"][0]["logprobs"]["token_logprobs"][1:]
    print(f"Perplexity over {len(logprobs)} tokens: {math.exp(-statistics.fmean(logprobs)):.3f}", flush=True)


@contextlib.asynccontextmanager
async def replying(url: str) -> AsyncIterator[list[float]]:
    """One client that asks again and again. Yields the list that gathers the times of its tokens."""
    times: list[float] = []

    async def ask() -> None:
        body = {"text_input": "Once", "max_tokens": 256, "ignore_eos": True}
        async with text.client(url) as http:
            while True:
                async with http.stream("POST", "/v2/models/llm/generate_stream", json=body) as response:
                    async for line in response.raise_for_status().aiter_lines():
                        times.extend([time.perf_counter()] if line else [])

    task = asyncio.create_task(ask())
    await asyncio.sleep(1)
    times.clear()
    yield times
    if not task.cancel():
        task.result()


async def live(run: Run, url: str, quantization: str) -> None:
    rates = []
    for beside in (asyncio.sleep(10), speech.live_streams(url, run.clean, 1, 15)):
        async with replying(url) as times:
            await beside
        rates.append(len(times) / (times[-1] - times[0]))
    show("Tokens a second beside one caller", rates[1], rates[0], "alone")
    async with replying(url) as times, text.client(url) as http:
        await text.generate_stream(http, text_input=text.Prompts()(2000), max_tokens=1)
        await asyncio.sleep(0.2)
    longest = max(later - earlier for earlier, later in itertools.pairwise(times))
    print(f"While a prompt of 2,000 tokens is read, a running reply waits {1000 * longest:.0f} ms at most", flush=True)

    def report(trial: speech.Live) -> None:
        print(f"{trial.streams} live streams: a median {trial.median:.2f} s after the pause, 95th {trial.p95:.2f} s")

    multiple = run.multiples[f"Parley {quantization}"]
    held = await speech.most_streams(url, run.clean, math.ceil(multiple / 3), 25, report=report)
    show("Live streams held", held, multiple, "times real time")


async def on_server(run: Run, server: Served, quantization: str) -> None:
    if "text" in run.parts:
        await time_text(run, server.url, quantization)
    if {"speech", "accuracy", "live"} & set(run.parts):
        await time_speech(run, server.url, quantization)
    if "accuracy" in run.parts:
        await perplexity(server.url)
    if "live" in run.parts:
        await live(run, server.url, quantization)
    if "growth" in run.parts and quantization == "int8":
        await growth.measure(server, run.clean)


def show_limits(run: Run) -> None:
    """Only the products with weights count as work."""
    llm, asr = sizes(LLM), sizes(ASR)
    weights, head = sum(llm.values()), llm["model.embed_tokens.weight"]
    per_reply = 2 * ((weights - head) * (PROMPT_TOKENS + NEW_TOKENS - 1) + head * NEW_TOKENS)
    encoder = sum(size for name, size in asr.items() if name.startswith("encoder.layers") and "relative_k" not in name)
    bandwidth = hardware.bytes_per_second(run.threads) / 1e9
    for name, int8 in (("Parley none", False), ("Parley int8", True)):
        if name in run.seconds:
            peak = hardware.operations_per_second(formats.INT8_PAIRS if int8 else formats.BFLOAT16, run.threads) / 1e9
            read = weights * (1 if int8 else 2) * NEW_TOKENS / run.seconds[name][1]
            show(f"{name}, GB a second of weights at 1", read / 1e9, bandwidth, "memory")
            show(f"{name}, GFLOP a second at 16", 16 * per_reply / run.seconds[name][16] / 1e9, peak, "peak")
        if name in run.multiples:
            peak = hardware.operations_per_second(formats.fastest(int8), run.threads) / 1e9
            work = 2 * encoder * ENCODER_FRAMES_PER_SECOND * run.multiples[name]
            show(f"{name}, GFLOP a second of speech", work / 1e9, peak, "peak")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--parts", nargs="+", choices=PARTS, default=list(PARTS))
    parser.add_argument("--recordings", type=Path, default=Path("tests/clips"), help="a folder with transcripts.tsv")
    parser.add_argument("--sets", nargs="+", default=[None], help="of its sets.tsv; the first is timed")
    parser.add_argument("--plot", type=Path, default=Path("speed.png"))
    parser.add_argument("--work", type=Path, default=Path.home() / ".cache/parley/peers", help="for the peers' files")
    arguments = parser.parse_args()
    warnings.filterwarnings("ignore")
    transformers.logging.disable_progress_bar()

    run = Run(arguments.parts, {name or "all": read_recordings(arguments.recordings, name) for name in arguments.sets})
    print(processor(), flush=True)
    if {"text", "speech"} & set(run.parts):
        time_peers(run, arguments.work)
    for quantization in RIVALS if set(run.parts) - {"front"} else ():
        print(f"\nquantization: {quantization}", flush=True)
        llm, asr = {"task": "generate", "source": LLM}, {"task": "transcribe", "source": ASR}
        models = {name: model | {"quantization": quantization} for name, model in (("llm", llm), ("asr", asr))}
        with served(small_config(models=models)) as server:
            asyncio.run(on_server(run, server, quantization))
    print()
    show_limits(run)
    if "front" in run.parts:
        front.measure()
    if series := {name: [(run.rate(name, n), own[n], n) for n in CLIENTS] for name, own in run.seconds.items()}:
        plot.draw(arguments.plot, f"SmolLM2-135M, {PROMPT_TOKENS} + {NEW_TOKENS} tokens. {processor()}", series)


if __name__ == "__main__":
    main()
