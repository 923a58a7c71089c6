"""Each width through the server, beside llama.cpp's bare engine. The two take turns, and never run together."""

import argparse
import asyncio
import contextlib
import itertools
import os
import statistics
from collections import defaultdict
from dataclasses import dataclass, field
from pathlib import Path
from typing import NamedTuple

from load_tests.peers.llama import KINDS, Llama
from load_tests.report import conclude, processor
from load_tests.text.serving import (
    LARGE,
    NEW_TOKENS,
    NO_SPECULATION,
    PROMPT_TOKENS,
    SMALL,
    WIDTHS,
    checkpoint,
    replying,
    serving,
    with_spread,
)
from parley.bench import plot, text

MAX_STALL_SECONDS = 0.25


class Load(NamedTuple):
    clients: int
    prompt_tokens: int = PROMPT_TOKENS
    new_tokens: int = NEW_TOKENS

    def rate(self, seconds: float) -> float:
        """Tokens made in a second, or for a long prompt, tokens read."""
        return self.clients * max(self.prompt_tokens, self.new_tokens) / seconds


CHATS = Load(1), Load(4), Load(16)
LONG_PROMPT = Load(1, prompt_tokens=2000, new_tokens=1)
LOADS = (*CHATS, LONG_PROMPT)

# The best of our widths on the left is compared with the best of llama.cpp's kinds on the right.
CONTESTS = {
    ("none", "bfloat16"): ("F16", "BF16"),
    ("int8",): ("F16", "BF16", "Q8_0"),
    ("int4",): ("Q4_0", "Q4_K_M"),
}


@dataclass
class Run:
    source: str
    work: Path
    rates: dict[tuple[str, Load], list[float]] = field(default_factory=lambda: defaultdict(list))  # one for each round
    stalls: dict[str, float] = field(default_factory=dict)
    flash_attention: dict[tuple[str, Load], bool] = field(default_factory=dict)  # whichever won the first round

    def median(self, engine: str, load: Load) -> float:
        return statistics.median(self.rates[engine, load])


def peer_takes_turn(run: Run) -> None:
    for kind in KINDS:
        with contextlib.closing(Llama(checkpoint(run.source), run.work, kind, len(os.sched_getaffinity(0)))) as llama:
            llama.seconds(1, 8, 2, flash_attention=False)  # which brings its weights into memory
            for load in LOADS:
                settings = [run.flash_attention[kind, load]] if (kind, load) in run.flash_attention else [False, True]
                seconds, run.flash_attention[kind, load] = min((llama.seconds(*load, each), each) for each in settings)
                run.rates[kind, load].append(load.rate(seconds))


async def parley_takes_turn(run: Run, url: str) -> None:
    async with text.client(url) as http:
        for width in WIDTHS:
            await text.under_load(http, width, 1, 8, 2, rounds=1)
            for load in LOADS:
                result = await text.under_load(http, width, *load, rounds=1)
                seconds = load.clients * load.new_tokens / result.tokens_per_second
                run.rates[width, load].append(load.rate(seconds))
            if width not in run.stalls:
                run.stalls[width] = await longest_stall(url, width)


async def longest_stall(url: str, model: str) -> float:
    """Of a running reply, while a long prompt is read."""
    async with replying(url, model, 2000) as times, text.client(url) as http:
        await asyncio.sleep(0.3)
        await text.generate_stream(http, model, text_input=text.Prompts()(LONG_PROMPT.prompt_tokens), max_tokens=1)
        await asyncio.sleep(0.3)
    return max(later - earlier for earlier, later in itertools.pairwise(times))


def target(source: str, widths: tuple[str, ...], load: Load) -> float:
    if load is LONG_PROMPT:
        return 1.0
    is_bound_by_memory = source == LARGE and load.clients == 1
    return 1.5 if widths == ("int8",) and not is_bound_by_memory else 1.2


def report(run: Run) -> dict[str, bool]:
    print(f"\n{run.source}: tokens a second at 1, 4 and 16 clients, and reading a prompt of 2,000 tokens")
    for engine in (*WIDTHS, *KINDS):
        print(engine, *(with_spread(run.rates[engine, load]) for load in LOADS), sep=" | ")
    checks = {}
    for (widths, kinds), load in itertools.product(CONTESTS.items(), LOADS):
        ours, theirs = (max(engines, key=lambda engine: run.median(engine, load)) for engines in (widths, kinds))
        ratios = [own / peer for own, peer in zip(run.rates[ours, load], run.rates[theirs, load], strict=True)]
        goal = target(run.source, widths, load)
        what = f"{run.source}, {load}: {ours} is {with_spread(ratios, 2)} times {theirs}; the goal is {goal}"
        checks[what] = statistics.median(ratios) >= goal
    for width, seconds in run.stalls.items():
        what = f"{run.source}, {width}: a long prompt stalls a reply for {1000 * seconds:.0f} ms"
        checks[what] = seconds <= MAX_STALL_SECONDS
    return checks


def draw(run: Run, path: Path) -> None:
    series = {}
    for engine in (*WIDTHS, *KINDS):
        rates = {load.clients: run.median(engine, load) for load in CHATS}
        name = f"Parley {engine}" if engine in WIDTHS else f"llama.cpp {engine}"
        series[name] = [(rate, clients * NEW_TOKENS / rate, clients) for clients, rate in rates.items()]
    plot.draw(path, f"{Path(run.source).name}, {PROMPT_TOKENS} + {NEW_TOKENS} tokens. {processor()}", series)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--sources", nargs="+", default=[SMALL, LARGE], help="Llamas with a byte-level tokenizer")
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--plot", type=Path, default=Path("speed.png"), help="of the last source")
    parser.add_argument("--work", type=Path, default=Path.home() / ".cache/parley/peers", help="for the peer's files")
    arguments = parser.parse_args()

    print(processor(), flush=True)
    checks: dict[str, bool] = {}
    models = {width: {"quantization": width, "prefix_cache": False} | NO_SPECULATION for width in WIDTHS}
    for source in arguments.sources:
        run = Run(source, arguments.work / Path(source).name)
        for _ in range(arguments.rounds):
            with serving(source, models) as server:
                asyncio.run(parley_takes_turn(run, server.url))
            peer_takes_turn(run)
        checks |= report(run)
        draw(run, arguments.plot)
    conclude(checks)


if __name__ == "__main__":
    main()
