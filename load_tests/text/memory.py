"""A worker's peak memory at each width, from its start to the end of a load. It needs Linux."""

import argparse
import asyncio
import re
import tempfile
import time
from pathlib import Path

import transformers

from load_tests.report import conclude
from load_tests.text.serving import LARGE, NEW_TOKENS, PROMPT_TOKENS, WIDTHS, checkpoint, serving
from parley.bench import text
from parley.engines.kernels import cache, weight_cache

CACHE_MIB = 256
MAX_RATIO = 1.3


def save_empty_model(source: str, folder: str) -> None:
    """A server must have a model, so an empty one has this one's tokenizer and next to no weights."""
    config = transformers.AutoConfig.from_pretrained(checkpoint(source))
    one_head = {"num_attention_heads": 1, "num_key_value_heads": 1, "head_dim": 8}
    config.update({"hidden_size": 8, "intermediate_size": 8, "num_hidden_layers": 1} | one_head)
    transformers.AutoModelForCausalLM.from_config(config).save_pretrained(folder)
    transformers.AutoTokenizer.from_pretrained(checkpoint(source)).save_pretrained(folder)


def cache_tokens(source: str) -> int:
    """How many the cache holds, at two bytes a number."""
    config = transformers.AutoConfig.from_pretrained(checkpoint(source))
    return (CACHE_MIB << 20) // (4 * config.num_hidden_layers * config.num_key_value_heads * config.head_dim)


async def load(url: str, prompt_tokens: int) -> None:
    """The cache takes memory only as it fills, so the prompts are enough to fill it."""
    async with text.client(url) as http:
        await text.under_load(http, "llm", 16, PROMPT_TOKENS, NEW_TOKENS, rounds=1)
        await text.under_load(http, "llm", 1, 256, 1, rounds=1 + prompt_tokens // 256)


def measure(source: str, width: str, prompt_tokens: int, environment: dict[str, str]) -> tuple[float, float]:
    """The worker's peak in MiB, mapped files included, and the seconds until the server was ready."""
    began = time.monotonic()
    with serving(source, {"llm": {"quantization": width, "kv_cache_mb": CACHE_MIB}}, environment=environment) as server:
        seconds = time.monotonic() - began
        asyncio.run(load(server.url, prompt_tokens))
        (worker,) = server.processes(":Worker")
        (kib,) = re.findall(r"VmHWM:\s+(\d+)", Path(f"/proc/{worker.pid}/status").read_text())
    return int(kib) / 1024, seconds


def check(source: str, width: str, empty_mib: float) -> dict[str, bool]:
    """With the usual compiled kernels, and a folder for packed weights that starts empty."""
    checks = {}
    with tempfile.TemporaryDirectory(dir=weight_cache.FOLDER.parent) as folder:
        Path(folder, "kernels").symlink_to(cache.FOLDER.parent)
        for start in ("first", "second"):
            peak_mib, seconds = measure(source, width, cache_tokens(source), {"NUMBA_CACHE_DIR": folder})
            files = Path(folder).glob("packed-weights/*/*.npy")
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

    checks: dict[str, bool] = {}
    with tempfile.TemporaryDirectory() as folder:
        save_empty_model(arguments.source, folder)
        for width in arguments.widths:  # so that no later peak is the compiler's
            measure(folder, width, 0, {})
        empty_mib, seconds = measure(folder, "none", 0, {})
    print(f"With a model of next to no weights, the worker takes {empty_mib:.0f} MiB and is ready in {seconds:.0f} s")
    for width in arguments.widths:
        checks |= check(arguments.source, width, empty_mib)
    conclude(checks)


if __name__ == "__main__":
    main()
