"""A client for the text routes, and prompts of a known length."""

import json
import random
import time
from dataclasses import dataclass
from typing import Any

import httpx


@dataclass(frozen=True)
class Streamed:
    events: list[dict[str, Any]]
    first_seconds: float
    seconds: float


def client(url: str) -> httpx.AsyncClient:
    return httpx.AsyncClient(base_url=url, timeout=600, limits=httpx.Limits(max_connections=None), trust_env=False)


async def generate_stream(http: httpx.AsyncClient, model: str = "llm", **body: Any) -> Streamed:
    began, first, events = time.perf_counter(), 0.0, []
    async with http.stream("POST", f"/v2/models/{model}/generate_stream", json=body) as response:
        response.raise_for_status()
        async for line in response.aiter_lines():
            if line:
                first = first or time.perf_counter() - began
                events.append(json.loads(line.removeprefix("data: ")))
    if "error" in events[-1]:
        raise RuntimeError(events[-1]["error"])
    return Streamed(events, first, time.perf_counter() - began)


class Prompts:
    """Random words of one token each, new on every call and in every run, so that no prefix cache helps by accident."""

    def __init__(self, tokenizer: Any) -> None:
        texts = (tokenizer.decode([token]) for token in range(300, min(20000, len(tokenizer))))
        words = (text for text in texts if text.startswith(" ") and text[1:].isalpha() and text.isascii())
        self._words = [word for word in words if len(tokenizer.tokenize(word)) == 1]

    def __call__(self, tokens: int) -> str:
        return "".join(random.choices(self._words, k=tokens))
