"""Times `parley batch` against 16 clients, kills it halfway, and puts live work beside it. See docs/performance.md."""

import argparse
import asyncio
import json
import random
import statistics
import subprocess
import tempfile
import time
from contextlib import closing, suppress
from pathlib import Path
from typing import Any

import psutil

from load_tests.cluster import BIN, eventually, served, small_config
from load_tests.neighbours import FINAL_SECONDS, slowest_final
from load_tests.report import conclude, processor, show
from load_tests.text.prompts import CHATS
from parley import AsyncClient, Client

CLIENTS = 16
WORDS = " ".join(CHATS).split()


def chat(seed: int, max_tokens: int) -> dict[str, Any]:
    """Each is new to the prefix cache."""
    content = " ".join(random.Random(seed).choices(WORDS, k=24))
    return {"messages": [{"role": "user", "content": content}], "max_tokens": max_tokens, "ignore_eos": True}


def write_batch(path: Path, seeds: range, max_tokens: int) -> Path:
    with path.open("w") as file:
        for seed in seeds:
            body = chat(seed, max_tokens) | {"model": "llm"}
            print(json.dumps({"custom_id": str(seed), "url": "/v1/chat/completions", "body": body}), file=file)
    return path


def start(url: str, source: Path) -> subprocess.Popen[bytes]:
    return subprocess.Popen([BIN / "parley", "batch", source, source.with_suffix(".out"), "--url", url])


def lines_done(source: Path) -> int:
    target = source.with_suffix(".out")
    return target.read_bytes().count(b"\n") if target.exists() else 0


async def tokens_a_second_of_clients(url: str, seeds: range, max_tokens: int) -> float:
    async def ask(client: AsyncClient) -> None:
        for seed in waiting:
            request = chat(seed, max_tokens)
            await client.generate(request.pop("messages"), **request)

    waiting = iter(seeds)
    began = time.perf_counter()
    async with AsyncClient(url) as client:
        await asyncio.gather(*(ask(client) for _ in range(CLIENTS)))
    return len(seeds) * max_tokens / (time.perf_counter() - began)


def killed_and_rerun(url: str, source: Path, count: int) -> tuple[float, list[str]]:
    """Tokens a second over both runs, starts and lost work included, and the results' IDs."""
    began = time.perf_counter()
    with start(url, source) as first:
        while lines_done(source) < count // 2:
            time.sleep(0.5)
        first.kill()
    start(url, source).wait()
    seconds = time.perf_counter() - began
    results = [json.loads(line) for line in source.with_suffix(".out").read_bytes().splitlines()]
    tokens = sum(each["response"]["body"]["usage"]["completion_tokens"] for each in results)
    return tokens / seconds, [each["custom_id"] for each in results]


def live_delays(url: str) -> tuple[float, float]:
    """A caller's slowest final, and the median time to a chat's first token."""
    waits = []
    with Client(url) as client:
        for question in CHATS:
            began = time.perf_counter()
            with closing(client.stream([{"role": "user", "content": question}], model="llm")) as pieces:
                next(pieces)
            waits.append(time.perf_counter() - began)
    return slowest_final(url), statistics.median(waits)


def peak_memory(url: str, source: Path) -> float:
    """Of the command, in MiB."""
    peak = 0
    with start(url, source) as process:
        while process.poll() is None:
            with suppress(psutil.Error):
                peak = max(peak, psutil.Process(process.pid).memory_info().rss)
            time.sleep(0.2)
    assert process.returncode == 0
    return peak / 2**20


def short_lines(path: Path, count: int) -> Path:
    """They all have one prompt, which is cached, so that many pass quickly."""
    with path.open("w") as file:
        for number in range(count):
            body = {"model": "llm", "prompt": f"{CHATS[0]} " * 2 + "Answer:", "max_tokens": 1}
            print(json.dumps({"custom_id": str(number), "url": "/v1/completions", "body": body}), file=file)
    return path


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--count", type=int, default=1000)
    parser.add_argument("--max-tokens", type=int, default=32)
    asked = parser.parse_args()
    count, max_tokens = asked.count, asked.max_tokens
    print(processor())
    with served(small_config(), ("parley", "serve")) as server, tempfile.TemporaryDirectory() as name:
        url, folder = server.url, Path(name)
        alone = live_delays(url)
        before = asyncio.run(tokens_a_second_of_clients(url, range(-160, 0), max_tokens))
        ours, names = killed_and_rerun(url, write_batch(folder / "timed", range(count), max_tokens), count)
        after = asyncio.run(tokens_a_second_of_clients(url, range(-320, -160), max_tokens))
        theirs = (before + after) / 2
        show("Tokens a second", ours, theirs, f"{CLIENTS} clients")

        source = write_batch(folder / "beside", range(count, 11 * count), max_tokens)
        with start(url, source) as batch:
            eventually(lambda: lines_done(source))
            beside = live_delays(url)
            batch.kill()
        show("A live caller's slowest final beside a batch, s", beside[0], alone[0], "alone")
        show("A chat's first token beside a batch, s", beside[1], alone[1], "alone")

        few, many = (peak_memory(url, short_lines(folder / f"lines-{size}", size)) for size in (count, 10 * count))
        show(f"MiB at {10 * count} lines", many, few, f"at {count}")
    conclude(
        {
            "each result is there once": sorted(names) == sorted(map(str, range(count))),
            "0.9 times the clients' tokens a second": ours >= 0.9 * theirs,
            "the live caller was on time": beside[0] < FINAL_SECONDS,
            "memory is flat, within 10%": many <= 1.1 * few,
        }
    )


if __name__ == "__main__":
    main()
