"""Which worker a prompt goes to."""

import asyncio
import random
from dataclasses import dataclass

import httpx

from parley.app.tasks.generate.prefixes import prefixes_of
from parley.deployments.link.affinity import SPARE_JOBS, Affinity
from parley.engines.text.types import Chat, Options, TextRequest
from tests.app.conftest import CHAT_TEMPLATE
from tests.support import tiny
from tests.support.local import LocalServer


@dataclass(eq=False)
class Link:
    load: int


def asking(*texts, tenant="", key=""):
    chat = Chat([{"role": "user", "content": text} for text in texts])
    return prefixes_of(TextRequest("llm", chat, Options(cache_key=key), tenant=tenant))


def test_a_history_or_a_key_stays_on_its_worker_unless_that_is_gone_or_much_busier():
    affinity, own, other = Affinity(), Link(SPARE_JOBS + 1), Link(1)
    affinity.remember(asking("rules", "a", key="mine"), own)
    for prefixes in (asking("rules", "a", "b"), asking("new", key="mine")):
        assert affinity.choose(prefixes, [other, own]) is own
        assert affinity.choose(prefixes, [other]) is other
        assert affinity.choose(prefixes, [idle := Link(0), own]) is idle
    for prefixes in (asking("rules", "b"), asking("rules", "a"), asking("rules", "a", "b", key="mine", tenant="t")):
        assert affinity.choose(prefixes, [other, own]) is other
    own.load += 1
    assert affinity.choose(asking("rules", "a", "b"), [other, own]) is other


def test_a_raw_prompt_goes_where_its_longest_prefix_is():
    affinity, links = Affinity(), [Link(0), Link(0)]
    for prompt in ("a" * 1000, [1] * 1000):
        affinity.remember(prefixes_of(TextRequest("llm", prompt[:300])), links[0])
        affinity.remember(prefixes_of(TextRequest("llm", prompt[:700])), links[1])
        assert affinity.choose(prefixes_of(TextRequest("llm", prompt)), links) is links[1]


def test_one_hot_prefix_or_key_leaves_no_worker_idle():
    for key, fewest in (("", 7), ("hot", 4)):
        affinity, links = Affinity(), [Link(0), Link(0)]
        for number in range(16):
            chosen = affinity.choose(prefixes := asking("rules", str(number), key=key), links)
            affinity.remember(prefixes, chosen)
            chosen.load += 1
        assert min(link.load for link in links) >= fewest


def test_two_workers_find_nearly_all_that_one_would_have_cached(tmp_path):
    async def converse(http, number, salt):
        rng = random.Random(number)
        messages = [{"role": "system", "content": "The same rules for everybody. " * 4}]
        cached = 0
        for _ in range(10):
            messages.append({"role": "user", "content": rng.randbytes(30).hex()})
            body = {"model": "llm", "messages": messages, "max_tokens": 8, "ignore_eos": True, "cache_salt": salt}
            reply = (await http.post("/v1/chat/completions", json=body)).json()
            cached += reply["usage"]["prompt_tokens_details"]["cached_tokens"]
            messages.append({"role": "assistant", "content": "Yes."})
        return cached

    async def cached_tokens(url, salt):
        async with httpx.AsyncClient(base_url=url, trust_env=False, timeout=60) as http:
            return sum(await asyncio.gather(*(converse(http, number, salt) for number in range(16))))

    source = tiny.save_decoder(tmp_path, max_position_embeddings=2048)
    llm = {"task": "generate", "source": str(source), "chat_template": CHAT_TEMPLATE, "kv_cache_mb": 64}
    with LocalServer({"models": {"llm": llm}}, threads=1) as server:
        alone = asyncio.run(cached_tokens(server.url, "one"))
        server.run(server.cluster.add())
        before = [link.status().busy_seconds for link in server.cluster.links]
        with server.ingress() as url:
            together = asyncio.run(cached_tokens(url, "two"))
        busy = [
            link.status().busy_seconds - earlier for link, earlier in zip(server.cluster.links, before, strict=True)
        ]
    print(f"{together} tokens were cached on two workers, and {alone} on one. They were busy for {busy} s")
    assert together >= 0.9 * alone > 50_000 and min(busy) > 0.1 * sum(busy)
