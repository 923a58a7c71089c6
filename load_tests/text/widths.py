"""Each width through the server, beside llama.cpp's bare engine. The two take turns, and never run together."""

import argparse
import asyncio
import contextlib
import itertools
import os
import statistics
import time
from collections import defaultdict
from collections.abc import Iterable
from dataclasses import dataclass, field
from pathlib import Path
from typing import NamedTuple

from load_tests import hardware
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
OUTCLASSED_BELOW = 2 / 3  # of the best setting. Timing those again would take most of the run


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


def _peer(kind: str, flash_attention: bool) -> str:
    return f"{kind}, flash attention {'on' if flash_attention else 'off'}"


def _settings(kinds: Iterable[str]) -> list[str]:
    return [_peer(kind, flash_attention) for kind in kinds for flash_attention in (False, True)]


@dataclass
class Run:
    source: str
    work: Path
    threads: int = field(default_factory=lambda: len(os.sched_getaffinity(0)))
    # Each list has an item for each round.
    rates: dict[tuple[str, Load], list[float]] = field(default_factory=lambda: defaultdict(list))
    stalls: dict[str, list[float]] = field(default_factory=lambda: defaultdict(list))
    bandwidths: list[float] = field(default_factory=list)
    outclassed: set[tuple[str, Load]] = field(default_factory=set)  # the peer's settings that are timed no more

    def median(self, engine: str, load: Load) -> float:
        return statistics.median(self.rates[engine, load])

    def best(self, engines: Iterable[str], load: Load) -> str:
        running = (engine for engine in engines if (engine, load) not in self.outclassed)
        return max(running, key=lambda engine: self.median(engine, load))


def peer_takes_turn(run: Run) -> None:
    for kind in KINDS:
        with contextlib.closing(Llama(checkpoint(run.source), run.work, kind, run.threads)) as llama:
            llama.seconds(1, 8, 2, flash_attention=False)  # which brings its weights into memory
            for load, flash_attention in itertools.product(LOADS, (False, True)):
                name = _peer(kind, flash_attention)
                if (name, load) not in run.outclassed:
                    run.rates[name, load].append(load.rate(llama.seconds(*load, flash_attention)))
    for load in LOADS:
        contenders = set()
        for settings in map(_settings, CONTESTS.values()):
            to_beat = OUTCLASSED_BELOW * run.median(run.best(settings, load), load)
            contenders |= {name for name in settings if max(run.rates[name, load]) > to_beat}
        run.outclassed |= {(name, load) for name in _settings(KINDS) if name not in contenders}


async def parley_takes_turn(run: Run, url: str) -> None:
    async with text.client(url) as http:
        for width in WIDTHS:
            await text.under_load(http, width, 1, 8, 2, rounds=1)
            for load in LOADS:
                result = await text.under_load(http, width, *load, rounds=1)
                seconds = load.clients * load.new_tokens / result.tokens_per_second
                run.rates[width, load].append(load.rate(seconds))
            run.stalls[width].append(await longest_stall(url, width))


async def longest_stall(url: str, model: str) -> float:
    """Of a running reply, while a long prompt is read."""
    async with replying(url, model, 2000) as times, text.client(url) as http:
        await asyncio.sleep(0.3)
        await text.generate_stream(http, model, text_input=text.Prompts()(LONG_PROMPT.prompt_tokens), max_tokens=1)
        await asyncio.sleep(0.3)
    return max(later - earlier for earlier, later in itertools.pairwise([*times, time.perf_counter()]))


def target(source: str, widths: tuple[str, ...], load: Load) -> float:
    if load is LONG_PROMPT:
        return 1.0
    is_bound_by_memory = source == LARGE and load.clients == 1
    return 1.5 if widths == ("int8",) and not is_bound_by_memory else 1.2


def report(run: Run) -> dict[str, bool]:
    print(f"\n{run.source}: tokens a second at 1, 4 and 16 clients, and reading a prompt of 2,000 tokens")
    for engine in (*WIDTHS, *_settings(KINDS)):
        print(engine, *(with_spread(run.rates[engine, load]) for load in LOADS), sep=" | ")
    print(f"Memory gives {with_spread(run.bandwidths)} GB a second", flush=True)
    checks = {}
    for (widths, kinds), load in itertools.product(CONTESTS.items(), LOADS):
        ours = run.best(widths, load)
        theirs = run.best(_settings(kinds), load)
        ratios = [own / peer for own, peer in zip(run.rates[ours, load], run.rates[theirs, load], strict=True)]
        goal = target(run.source, widths, load)
        what = f"{run.source}, {load}: {ours} is {with_spread(ratios, 2)} times {theirs}; the goal is {goal}"
        checks[what] = statistics.median(ratios) >= goal
    for width, seconds in run.stalls.items():
        what = f"{run.source}, {width}: a long prompt stalls a reply for {with_spread(seconds, 3)} s"
        checks[what] = max(seconds) <= MAX_STALL_SECONDS
    return checks


def draw(run: Run, path: Path) -> None:
    series = {}
    for engine in (*WIDTHS, *KINDS):
        settings = [engine] if engine in WIDTHS else _settings([engine])
        rates = {load.clients: max(run.median(each, load) for each in settings) for load in CHATS}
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
            run.bandwidths.append(hardware.bytes_per_second(run.threads) / 1e9)
            peer_takes_turn(run)
        checks |= report(run)
        draw(run, arguments.plot)
    conclude(checks)


if __name__ == "__main__":
    main()
