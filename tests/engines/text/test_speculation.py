"""Guesses save steps and change nothing else. `test_batching.py` has them under random traffic."""

import itertools
import random
from dataclasses import replace
from types import SimpleNamespace

import pytest
import torch

from parley.engines.host import Host
from parley.engines.text.builtin import speculation, step_size
from parley.engines.text.builtin.lookup import MATCH_LENGTHS, Lookup
from parley.engines.text.builtin.speculation import MAX_GUESSES, Speculator
from parley.engines.text.loader import TextLoader
from parley.engines.text.types import Chat, Guide, Options, TextRequest
from parley.engines.types import Precision, SetupError, TextModelSpec
from tests.support import tiny
from tests.support.batching import COST, Rig, drafting
from tests.support.driver import Driver
from tests.support.models import GPT2, SMOL, folder

pytestmark = pytest.mark.usefixtures("one_thread")

PROMPT = random.Random(0).choices(range(2, 256), k=40)
LOOP = {"logit_bias": {7: 100.0}}  # the reply is one token, again and again


@pytest.fixture(autouse=True)
def unpaced(monkeypatch):
    monkeypatch.setattr(step_size, "MIN_TOKENS", 512)


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    return tiny.save_decoder(tmp_path_factory.mktemp("model"))


def asking(max_tokens, prompt=PROMPT, **options):
    return TextRequest("llm", prompt, Options(max_tokens=max_tokens, **{"ignore_eos": True} | options), stream=True)


def with_exact_draft(model, blocks=40, **options):
    """The draft is the model itself, so a greedy guess is wrong only if the draft's cache is."""
    draft = drafting(model, blocks, Precision.FLOAT, **options)
    return Rig(model, blocks, 256, speculator=Speculator(COST, lookup=False, draft=draft)), draft._model.batches


def plain_lookup(tokens):
    for length in reversed(MATCH_LENGTHS):
        for end in range(len(tokens) - 1, length - 1, -1):
            if tokens[end - length : end] == tokens[-length:]:
                return list(itertools.islice(itertools.cycle(tokens[end:]), 20))
    return []


@pytest.mark.parametrize("seed", range(6))
def test_lookup_goes_on_from_the_latest_of_the_longest_matches(seed):
    rng, lookup, tokens = random.Random(seed), Lookup(), []
    alphabet = [0, 0xD800, 0xDC00, 262_143, 10, 255, 256][: seed + 2]
    while len(tokens) < 300:
        tokens += rng.choice([rng.choices(alphabet, k=rng.randint(1, 3)), tokens[5:45] or [0]])
        assert [token for token, _ in itertools.islice(lookup.guesses(tokens), 20)] == plain_lookup(tokens)


@pytest.mark.parametrize(
    "options",
    [
        {},
        {"temperature": 0.3, "top_p": 0.9, "seed": 5, "logprobs": 2},
        {"frequency_penalty": 0.2, "bad_words": ("e",)},
        {"guide": Guide("regex", "[a-z]{70}"), "ignore_eos": False},
        LOOP | {"stop_tokens": ((7,) * 45,)},
    ],
)
def test_every_event_is_the_same_in_fewer_steps(model, options):
    plain, (guessing, _) = Rig(model, 40, 256), with_exact_draft(model)
    guessing.batcher._speculator._lookup = True
    expected, result = (rig.solo(asking(100, **options)) for rig in (plain, guessing))
    assert [event.deltas for event in result.events] == [event.deltas for event in expected.events]
    assert result.usage.new_blocks == expected.usage.new_blocks
    assert 0 < result.usage.accepted_guesses == len(plain.model.batches) - len(guessing.model.batches)
    assert guessing.scheduler.pool.in_use == 0


def test_guesses_stop_at_the_end_of_the_context_and_of_the_cache(model):
    rig = Rig(model, blocks=3, step_tokens=256, speculator=Speculator(COST, lookup=True))
    assert rig.solo(asking(None, **LOOP)).tokens == [7] * (96 - len(PROMPT))
    assert max(rows for (rows,) in rig.model.batches[1:]) == 1 + MAX_GUESSES
    assert not rig.scheduler.preemptions


def test_a_first_token_waits_for_no_guess(model):
    rig, draft_batches = with_exact_draft(model)
    rig.start("job", asking(50, prompt=[7]))
    while not rig.events:
        rig.batcher.advance()
    assert rig.model.batches == [[1]] and not draft_batches


def test_a_full_batch_goes_without_guesses(model):
    draft = drafting(model, 200)
    rig = Rig(model, 200, 256, speculator=Speculator(COST, lookup=True, draft=draft))
    rig.solo(asking(20, prompt=[9], n=64, temperature=1.0, logit_bias={7: 100.0, 8: 100.0}))
    assert rig.model.batches == [[1] * 64] * 20 and not draft._model.batches


def test_a_draft_that_misses_is_seldom_asked_and_never_given_up(model):
    rig, draft_batches = with_exact_draft(model)
    rig.start("job", asking(450, temperature=100.0, seed=1))
    while len(rig.model.batches) < 100:
        rig.batcher.advance()
    draft_batches.clear()
    rig.drain()
    assert 0 < len(draft_batches) < 0.2 * 350


def test_the_draft_reads_a_prefix_once_and_reused_blocks_anew(model):
    rig, draft_batches = with_exact_draft(model, blocks=8)
    for seed in range(4):
        prompt = random.Random(seed).choices(range(2, 256), k=170)
        for last, unread in ((3, [[speculation.CATCH_UP_TOKENS], [45]]), (4, [[12]])):
            draft_batches.clear()
            usage = rig.solo(asking(60, prompt=[*prompt, last])).usage
            assert usage.accepted_guesses == usage.guessed_tokens > 0
            assert draft_batches[: len(unread)] == unread


def test_a_short_reply_does_not_wait_for_the_draft_to_read_a_long_prompt(model):
    rig, draft_batches = with_exact_draft(model)
    rig.solo(asking(5, prompt=[7] * 400))
    assert not draft_batches
    rig.batcher._speculator._draft.cost = replace(COST, reading_seconds=0.08, row_seconds=0.02)
    rig.solo(asking(None, prompt=[7] * 400, stop_tokens=((7,) * 20,), **LOOP))
    assert not draft_batches
    rig.solo(asking(None, prompt=[7] * 400, **LOOP))
    assert draft_batches


def test_lookup_takes_over_from_a_draft_that_is_as_good(model):
    rig, draft_batches = with_exact_draft(model)
    rig.batcher._speculator._lookup = True
    rig.start("job", asking(400, **LOOP))
    while len(rig.events["job"]) < 100:
        rig.batcher.advance()
    draft_batches.clear()
    rig.drain()
    assert not draft_batches


def test_one_keys_guesses_hardly_slow_another_keys_reply(model):
    rows = {}
    for tenant in ("one", "other"):
        rig = Rig(model, 40, 256, speculator=Speculator(COST, lookup=True))
        rig.start("loops", replace(asking(200, n=3, **LOOP), tenant="one"))
        rig.start("plain", replace(asking(20, temperature=100.0), tenant=tenant))
        rig.drain()
        rows[tenant] = max(map(sum, rig.model.batches[1:19]))
    assert COST.seconds(4) < COST.seconds(rows["other"]) <= 1.1 * COST.seconds(4) < COST.seconds(rows["one"])


def test_a_draft_guesses_as_far_as_its_own_context_goes(model):
    rig, draft_batches = with_exact_draft(model, context_length=64)
    assert len(rig.solo(asking(100)).tokens) == 100
    assert 50 < sum(rows for (rows,) in draft_batches) <= 64


def test_a_draft_that_fails_costs_no_request(model, caplog):
    rig, _ = with_exact_draft(model)
    rig.batcher._speculator._draft._model.forward = lambda chunks: 1 / 0
    assert rig.solo(asking(30)).tokens == Rig(model, 40, 256).solo(asking(30)).tokens
    assert caplog.text.count("Speculation failed") == 1


@pytest.fixture
async def load():
    host = Host("cpu", threads=2)

    async def load(source, **spec):
        await host.load([TextModelSpec(name="llm", source=str(source), kv_cache_mb=64, **spec)])
        return Driver(host)

    yield load
    await host.close()


async def test_a_real_model_that_copies_its_prompt_guesses_by_default(load):
    text = "Your order 4471 left our warehouse in Leeds on Monday, and the courier will bring it to you by Friday noon."
    chat = Chat([{"role": "user", "content": f"Repeat this sentence exactly: {text}"}])
    plain = await (await load(SMOL, speculation={"lookup": False})).generate(chat, max_tokens=40, logprobs=1)
    guessed = await (await load(SMOL)).generate(chat, max_tokens=40, logprobs=1)
    assert guessed.deltas == plain.deltas
    assert plain.usage.guessed_tokens == 0 < guessed.usage.accepted_guesses


@pytest.mark.parametrize("kernels", [True, False])
@pytest.mark.parametrize("draft_size", [258, 300, 400])
async def test_either_vocabulary_may_be_padded_further_than_the_other(load, tmp_path, monkeypatch, kernels, draft_size):
    costs = itertools.cycle([replace(COST, reading_seconds=0.01, row_seconds=0.001), COST])
    monkeypatch.setattr(speculation.StepCost, "measure", lambda *_: next(costs))
    large = tiny.save_decoder(tmp_path / "large", vocab_size=300)
    small = tiny.save_decoder(tmp_path / "small", vocab_size=draft_size)
    options = {"max_tokens": 30, "ignore_eos": True}
    plain = await (await load(large, kernels=kernels, speculation={"lookup": False})).generate([299, 5], **options)
    guessed = await (await load(large, kernels=kernels, speculation={"draft": str(small), "lookup": False})).generate(
        [299, 5], **options
    )
    assert guessed.tokens == plain.tokens and guessed.usage.guessed_tokens


def test_the_built_in_engine_refuses_to_guess_on_a_gpu(model):
    spec = TextModelSpec(name="llm", source=str(model), engine="builtin", speculation={"lookup": True})
    with pytest.raises(SetupError, match="on a GPU, `speculation` needs vLLM"):
        TextLoader(spec, SimpleNamespace(device=torch.device("cuda"))).check_settings()


async def test_a_draft_that_cannot_serve_stops_the_start(load, model):
    with pytest.raises(SetupError, match="has another tokenizer"):
        await load(model, speculation={"draft": str(folder(GPT2))})
    with pytest.raises(SetupError, match=r"models\.llm\.speculation\.draft\.source: there is no folder"):
        await load(model, speculation={"draft": "/nowhere"})
