"""What speculation gains and what sampling costs, in int8. The settings take turns on one server."""

import argparse
import asyncio
import json
import statistics
import time
from typing import Any

import httpx
from prometheus_client.parser import text_string_to_metric_families

from load_tests.report import conclude, processor
from load_tests.text import prompts
from load_tests.text.serving import (
    LARGE,
    NEW_TOKENS,
    NO_SPECULATION,
    PROMPT_TOKENS,
    SAMPLING,
    SMALL,
    serving,
    with_spread,
)
from parley.bench import text
from parley.engines.runtime.concurrency import together

MAX_TOKENS = 128
MIN_RATIO = 0.95  # of the speed without speculation, and of the greedy speed
GREEDY = {"temperature": 0}
# Where guesses miss. The reply is close to random.
HOT = {"temperature": 2, "ignore_eos": True, "max_tokens": NEW_TOKENS}
# For each load: its groups of requests that are sent together, their options, and the goals above MIN_RATIO.
LOADS: dict[str, tuple[list[list[str]], dict[str, Any], dict[str, float]]] = {
    "chats": ([[chat] for chat in prompts.CHATS], GREEDY, {"draft": 1.5}),
    "chats, sampled": ([[chat] for chat in prompts.CHATS[::2]], SAMPLING, {}),
    "edits": ([[edit] for edit in prompts.EDITS], GREEDY, {"lookup": 2.5, "draft": 2.5}),
    "noise": ([[chat] for chat in prompts.CHATS[:2]], HOT, {}),
    "chats at 4 clients": ([prompts.CHATS[:4]], GREEDY, {}),
    "chats at 16 clients": ([2 * prompts.CHATS], GREEDY, {}),
}


async def ask(http: httpx.AsyncClient, model: str, prompt: str, options: dict[str, Any]) -> list[Any]:
    """The reply's choices as they are streamed, without the ids and times that differ between any two replies."""
    messages = [{"role": "user", "content": prompt}]
    body = {"model": model, "messages": messages, "max_tokens": MAX_TOKENS, "seed": 1, "stream": True} | options
    async with http.stream("POST", "/v1/chat/completions", json=body) as response:
        lines = [line async for line in response.raise_for_status().aiter_lines() if line.startswith("data: {")]
    pieces = [json.loads(line.removeprefix("data: "))["choices"][0] for line in lines]
    if len(pieces) < 3 or not pieces[-1]["finish_reason"]:
        raise RuntimeError(f"{model} gave no whole reply to {prompt!r}")
    return pieces


async def counts(http: httpx.AsyncClient, model: str) -> tuple[float, float]:
    """The tokens guessed so far, and those that were right."""
    families = text_string_to_metric_families((await http.get("/metrics")).text)
    own = {each.name: each.value for family in families for each in family.samples if each.labels.get("model") == model}
    return own.get("parley_guessed_tokens_total", 0), own.get("parley_accepted_guesses_total", 0)


async def speculation(url: str, source: str, models: list[str], rounds: int) -> dict[str, bool]:
    checks = {}
    async with text.client(url) as http:
        for name, (groups, options, goals) in LOADS.items():
            before = {model: await counts(http, model) for model in models}
            seconds = {model: [0.0] * rounds for model in models}
            replies: dict[str, list[Any]] = {model: [] for model in models}
            for number, group, model in ((n, g, m) for n in range(rounds) for g in groups for m in models):
                began = time.perf_counter()
                replies[model] += await together(ask(http, model, prompt, options) for prompt in group)
                seconds[model][number] += time.perf_counter() - began
            for model in models[1:]:
                guessed, right = (
                    now - then for now, then in zip(await counts(http, model), before[model], strict=True)
                )
                ratios = [plain / own for plain, own in zip(seconds["plain"], seconds[model], strict=True)]
                goal = goals.get(model, MIN_RATIO) if source == LARGE else MIN_RATIO
                what = f"{source}, {name}: {model} is {with_spread(ratios, 2)} times as fast; the goal is {goal}"
                print(f"{what}. {right:.0f} of {guessed:.0f} guesses were right", flush=True)
                checks[what] = statistics.median(ratios) >= goal
                checks[f"{source}, {name}: {model} streams the same pieces"] = replies[model] == replies["plain"]
    return checks


async def sampling(url: str, source: str, rounds: int) -> dict[str, bool]:
    ratios = []
    async with text.client(url) as http:
        for _ in range(rounds):
            greedy = await text.under_load(http, "plain", 16, PROMPT_TOKENS, NEW_TOKENS, rounds=1)
            sampled = await text.under_load(http, "plain", 16, PROMPT_TOKENS, NEW_TOKENS, rounds=1, **SAMPLING)
            ratios.append(sampled.tokens_per_second / greedy.tokens_per_second)
    what = f"{source}: sampling at 16 clients is {with_spread(ratios, 3)} times as fast as greedy"
    return {what: statistics.median(ratios) >= MIN_RATIO}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--sources", nargs="+", default=[SMALL, LARGE])
    parser.add_argument("--draft", default=SMALL)
    parser.add_argument("--rounds", type=int, default=3)
    arguments = parser.parse_args()

    print(processor(), flush=True)
    checks: dict[str, bool] = {}
    for source in arguments.sources:
        ways = {"plain": NO_SPECULATION, "lookup": {}}
        if source != arguments.draft:
            ways["draft"] = {"speculation": {"draft": arguments.draft}}
        rounds = arguments.rounds * (3 if source == SMALL else 1)  # its rounds are short, and so noisier
        models = {name: {"quantization": "int8", "prefix_cache": False} | way for name, way in ways.items()}
        with serving(source, models) as server:
            checks |= asyncio.run(speculation(server.url, source, list(ways), rounds))
            checks |= asyncio.run(sampling(server.url, source, rounds))
    conclude(checks)


if __name__ == "__main__":
    main()
