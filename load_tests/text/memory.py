"""A worker's peak memory at each width, from its start to the end of a load, and the time of a second start. For Linux."""

import argparse
import asyncio
import re
import tempfile
import time
from pathlib import Path

from load_tests import random_models
from load_tests.report import conclude
from load_tests.text.serving import LARGE, NEW_TOKENS, PROMPT_TOKENS, WIDTHS, serving
from parley.bench import text
from parley.engines.kernels import cache, weight_cache

CACHE_MIB = 512
MAX_RATIO = 1.3


async def load(url: str) -> None:
    async with text.client(url) as http:
        await text.under_load(http, "llm", 16, PROMPT_TOKENS, NEW_TOKENS, rounds=1)
        await text.under_load(http, "llm", 1, 256, 1, rounds=1)


def measure(source: str, width: str, cache_mib: int, environment: dict[str, str]) -> tuple[float, float]:
    """The worker's peak in MiB, mapped files included, and the seconds until the server was ready."""
    began = time.monotonic()
    with serving(source, {"llm": {"quantization": width, "kv_cache_mb": cache_mib}}, environment=environment) as server:
        seconds = time.monotonic() - began
        asyncio.run(load(server.url))
        (worker,) = server.processes(":Worker")
        (kib,) = re.findall(r"VmHWM:\s+(\d+)", Path(f"/proc/{worker.pid}/status").read_text())
    return int(kib) / 1024, seconds


def check(source: str, width: str, empty_mib: float) -> dict[str, bool]:
    """With the usual compiled kernels, and a folder for packed weights that starts empty."""
    checks = {}
    with tempfile.TemporaryDirectory(dir=weight_cache.FOLDER.parent) as folder:
        Path(folder, "kernels").symlink_to(cache.FOLDER.parent)
        for start in ("first", "second"):
            peak_mib, seconds = measure(source, width, CACHE_MIB, {"NUMBA_CACHE_DIR": folder})
            files = Path(folder).glob("weights/*/*.npy")
            packed_mib = sum(path.stat().st_size for path in files if path.stem != "embeddings") / 2**20
            ratio = (peak_mib - empty_mib - CACHE_MIB) / packed_mib
            what = f"{width}, {start} start, ready in {seconds:.0f} s: {peak_mib - empty_mib:.0f} MiB above empty"
            checks[f"{what}, which is the cache and {ratio:.2f} times {packed_mib:.0f} MiB of weights"] = (
                ratio <= MAX_RATIO
            )
    return checks


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--source", default=LARGE)
    parser.add_argument("--widths", nargs="+", choices=WIDTHS, default=WIDTHS)
    arguments = parser.parse_args()

    checks = {}
    with tempfile.TemporaryDirectory() as folder:
        random_models.save_empty_decoder(Path(folder))
        for width in arguments.widths:  # so that no later peak is the compiler's
            measure(folder, width, 1, {})
        empty_mib, seconds = measure(folder, "none", 1, {})
    print(f"With a model of next to no weights, the worker takes {empty_mib:.0f} MiB and is ready in {seconds:.0f} s")
    for width in arguments.widths:
        checks |= check(arguments.source, width, empty_mib)
    conclude(checks)


if __name__ == "__main__":
    main()
