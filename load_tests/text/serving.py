"""What the benchmarks of text share."""

import asyncio
import contextlib
import statistics
import time
from collections.abc import AsyncIterator, Sequence
from pathlib import Path
from typing import Any

from load_tests.cluster import Served, served, small_config
from parley.bench import text
from parley.engines.runtime import sources
from parley.engines.types import ModelSpec

SMALL = "HuggingFaceTB/SmolLM2-135M-Instruct"
LARGE = "HuggingFaceTB/SmolLM2-1.7B-Instruct"
WIDTHS = "none", "bfloat16", "int8", "int4"
PROMPT_TOKENS = NEW_TOKENS = 64
SAMPLING: dict[str, Any] = {"temperature": 0.7, "top_p": 0.9}
NO_SPECULATION: dict[str, Any] = {"speculation": {"lookup": False}}


def checkpoint(source: str) -> Path:
    return sources.fetch(ModelSpec(name="peer", source=source))


def serving(
    source: str, models: dict[str, dict[str, Any]], **options: Any
) -> contextlib.AbstractContextManager[Served]:
    """One server that has `source` under each of these names, with those settings."""
    entries = {name: {"task": "generate", "source": source} | settings for name, settings in models.items()}
    return served(small_config(models=entries), **options)


def with_spread(values: Sequence[float], digits: int = 1) -> str:
    return f"{statistics.median(values):.{digits}f} ({min(values):.{digits}f} to {max(values):.{digits}f})"


@contextlib.asynccontextmanager
async def replying(url: str, model: str, tokens: int) -> AsyncIterator[list[float]]:
    """One client that asks again and again. Yields the list that gathers the times of its tokens."""
    times: list[float] = []

    async def ask() -> None:
        body = {"text_input": "Once", "max_tokens": tokens, "ignore_eos": True}
        async with text.client(url) as http:
            while True:
                async with http.stream("POST", f"/v2/models/{model}/generate_stream", json=body) as response:
                    async for line in response.raise_for_status().aiter_lines():
                        if line:
                            times.append(time.perf_counter())

    task = asyncio.create_task(ask())
    await asyncio.sleep(1)
    times.clear()
    yield times
    if not task.cancel():
        task.result()
