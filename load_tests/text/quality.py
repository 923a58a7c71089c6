"""What each width costs in perplexity, beside llama.cpp's Q4_0, and whether `none` gives transformers' text."""

import argparse
import asyncio
import contextlib
import math
import os
import statistics
from pathlib import Path
from pydoc_data.topics import topics

import transformers

from load_tests.peers.llama import Llama
from load_tests.peers.plain import TransformersText
from load_tests.report import conclude
from load_tests.text.serving import LARGE, SMALL, WIDTHS, checkpoint, serving
from parley.bench import text

# The starts of topics of Python's reference manual, which every Python has.
PASSAGES = [" ".join(topics[topic].split()[:150]) for topic in sorted(topics)[::3]]
PROMPTS = [" ".join(topics[topic].split()[:20]) for topic in sorted(topics)[::20]]
NEW_TOKENS = 24
PEER_KINDS = "Q8_0", "Q4_0", "Q4_K_M"


def perplexity(logprobs: list[float]) -> float:
    return math.exp(-statistics.fmean(logprobs))


async def score(url: str, model: str, passages: list[list[int]]) -> float:
    logprobs = []
    async with text.client(url) as http:
        for tokens in passages:
            body = {"model": model, "prompt": tokens, "max_tokens": 0, "echo": True, "logprobs": 0}
            reply = (await http.post("/v1/completions", json=body)).raise_for_status()
            logprobs += reply.json()["choices"][0]["logprobs"]["token_logprobs"][1:]
    return perplexity(logprobs)


async def continuation(url: str, prompt: str) -> str:
    async with text.client(url) as http:
        reply = await text.generate_stream(http, "none", text_input=prompt, max_tokens=NEW_TOKENS, echo=False)
    return "".join(event["text_output"] for event in reply.events)


def check(source: str, work: Path) -> dict[str, bool]:
    passages = transformers.AutoTokenizer.from_pretrained(checkpoint(source))(PASSAGES).input_ids
    with serving(source, {width: {"quantization": width} for width in WIDTHS}) as server:
        scores = {width: asyncio.run(score(server.url, width, passages)) for width in WIDTHS}
        replies = [asyncio.run(continuation(server.url, prompt)) for prompt in PROMPTS]
    for kind in PEER_KINDS:
        with contextlib.closing(Llama(checkpoint(source), work, kind, len(os.sched_getaffinity(0)))) as llama:
            scores[kind] = perplexity([logprob for tokens in passages for logprob in llama.logprobs(tokens)])
    print(f"{source}: perplexity over {sum(map(len, passages)) - len(passages)} tokens")
    for name, value in scores.items():
        print(f"{name}: {value:.3f}, {value / scores['none'] - 1:+.2%}", flush=True)

    plain = TransformersText(source)
    return {
        f"{source}: `none` gives transformers' text": replies
        == [plain.continuation(each, NEW_TOKENS) for each in PROMPTS],
        f"{source}: int8 is within 1%": scores["int8"] <= 1.01 * scores["none"],
        f"{source}: int4 is no worse than Q4_0": scores["int4"] <= scores["Q4_0"],
    }


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--sources", nargs="+", default=[SMALL, LARGE], help="Llamas with a byte-level tokenizer")
    parser.add_argument("--work", type=Path, default=Path.home() / ".cache/parley/peers", help="for the peer's files")
    arguments = parser.parse_args()
    transformers.logging.disable_progress_bar()
    checks: dict[str, bool] = {}
    for source in arguments.sources:
        checks |= check(source, arguments.work / Path(source).name)
    conclude(checks)


if __name__ == "__main__":
    main()
