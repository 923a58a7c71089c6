"""A client for the text routes, prompts of a known length, and throughput against latency."""

import random
import statistics
import time
from dataclasses import dataclass
from typing import Any

import httpx

from parley.client import errors
from parley.client.address import Address, model_path
from parley.client.events import EventParser
from parley.engines.runtime.concurrency import together

# One token each in any vocabulary that has English in it.
COMMON_WORDS = "the of and to in is that it for on with as was at by this from or one had not but what all we when"


@dataclass(frozen=True)
class Streamed:
    events: list[dict[str, Any]]
    first_seconds: float
    seconds: float


def client(url: str, key: str | None = None) -> httpx.AsyncClient:
    headers = Address(url, key).headers
    limits = httpx.Limits(max_connections=None)
    return httpx.AsyncClient(base_url=url, headers=headers, timeout=600, limits=limits, trust_env=False)


async def generate_stream(http: httpx.AsyncClient, model: str = "llm", **body: Any) -> Streamed:
    began = time.perf_counter()
    first = 0.0
    events = []
    parser = EventParser()
    async with http.stream("POST", f"{model_path(model)}/generate_stream", json=body) as response:
        if not response.is_success:
            raise errors.refusal(str(http.base_url), response.status_code, await response.aread())
        async for part in response.aiter_bytes():
            for event in parser.read(part):
                first = first or time.perf_counter() - began
                events.append(event)
    return Streamed(events, first, time.perf_counter() - began)


class Prompts:
    """Random words of one token each, new on every call and in every run, so that no prefix cache helps by accident."""

    def __init__(self, tokenizer: Any = None) -> None:
        if tokenizer is None:
            self._words = [f" {word}" for word in COMMON_WORDS.split()]
            return
        texts = (tokenizer.decode([token]) for token in range(300, min(20000, len(tokenizer))))
        words = (text for text in texts if text.startswith(" ") and text[1:].isalpha() and text.isascii())
        self._words = [word for word in words if len(tokenizer.tokenize(word)) == 1]

    def __call__(self, tokens: int) -> str:
        return "".join(random.choices(self._words, k=tokens))


@dataclass(frozen=True)
class Load:
    clients: int
    tokens_per_second: float
    first_seconds: float  # the median, to the first token
    seconds: float  # the median, to the last


async def under_load(
    http: httpx.AsyncClient,
    model: str,
    clients: int,
    prompt_tokens: int,
    new_tokens: int,
    rounds: int = 2,
    **options: Any,
) -> Load:
    """Each client sends its next request when it has the last one's reply."""
    prompts = Prompts()
    options |= {"max_tokens": new_tokens, "ignore_eos": True, "return_num_output_tokens": True}

    async def ask() -> list[Streamed]:
        return [await generate_stream(http, model, text_input=prompts(prompt_tokens), **options) for _ in range(rounds)]

    began = time.perf_counter()
    replies = [reply for each in await together(ask() for _ in range(clients)) for reply in each]
    return Load(
        clients,
        sum(reply.events[-1]["num_output_tokens"] for reply in replies) / (time.perf_counter() - began),
        statistics.median(reply.first_seconds for reply in replies),
        statistics.median(reply.seconds for reply in replies),
    )
