from collections import Counter
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from transformers import generation

from parley.engines.runtime.compute import finish
from parley.engines.text import sampling
from parley.engines.text.builtin.on_kernels.picker import KernelPicker
from parley.engines.text.plan import Planner
from parley.engines.text.reply import Reply
from parley.engines.text.types import Options, TextRequest
from parley.engines.text.vocabulary import Vocabulary
from parley.engines.types import Code
from tests.support import tiny

LOGITS = np.random.default_rng(0).normal(0, 2, 12).astype(np.float32)


@pytest.fixture(scope="module")
def planner(tmp_path_factory):
    return Planner(Vocabulary(tiny.save_decoder(tmp_path_factory.mktemp("model")), 258), 64)


@pytest.fixture(params=[sampling.Picker, KernelPicker])
def picker(request):
    return request.param()


def picked(picker, logits, options, draws):
    queries = [
        SimpleNamespace(plan=SimpleNamespace(options=own), draw=draw) for own, draw in zip(options, draws, strict=True)
    ]
    return finish(picker.pick(logits.copy(), dict(enumerate(queries))))


@pytest.mark.parametrize("size", [1, 5, 128, 129, 5000, 49152])
def test_the_kernels_pick_what_the_plain_way_does_and_the_same_in_any_batch(size):
    rng = np.random.default_rng(size)
    logits = (rng.normal(size=(300, size)) * rng.choice([0, 0.1, 3, 30], (300, 1))).astype(np.float32)
    logits[::3] = logits[::3].round()  # ties
    logits[rng.random(logits.shape) < rng.choice([0, 0, 0.5, 0.999, 1], (300, 1))] = -np.inf
    choices = {
        "temperature": [0, 1e-4, 0.7, 0.7, 1, 100],
        "top_k": [0, 0, 1, 2, 50, 4000, 10**12],
        "top_p": [1, 1e-9, 0.51, 0.9, 0.999],
        "min_p": [0, 0, 0.05, 1],
    }
    options = [Options(**{name: rng.choice(values).item() for name, values in choices.items()}) for _ in logits]
    draws = rng.random(300)
    kernels = KernelPicker()
    tokens = picked(kernels, logits, options, draws)
    plain = picked(sampling.Picker(), logits, options, draws)
    # The two round their weights differently, which can move a draw that is within a millionth of a token's edge.
    assert sum(ours != theirs for ours, theirs in zip(tokens, plain, strict=True)) <= 1
    for row, token in enumerate(tokens):
        assert np.isneginf(logits[row]).all() if token is None else np.isfinite(logits[row, token])
        assert picked(kernels, logits[[row]], [options[row]], [draws[row]]) == [token]


def test_the_lowest_and_the_highest_draw_hit_tokens_that_were_kept(picker):
    logits = np.random.default_rng(0).normal(0, 3, (50, 1000)).astype(np.float32)
    kept = np.sort(np.argsort(logits)[:, -5:])
    options = [Options(temperature=1.0, top_k=5)] * 50
    assert picked(picker, logits, options, [0.0] * 50) == kept[:, 0].tolist()
    assert all(
        token in own for token, own in zip(picked(picker, logits, options, [1 - 2**-53] * 50), kept, strict=True)
    )


@pytest.mark.parametrize(
    ("options", "warpers"),
    [
        ({}, []),
        ({"top_k": 4}, [generation.TopKLogitsWarper(4)]),
        ({"top_p": 0.7}, [generation.TopPLogitsWarper(0.7)]),
        ({"min_p": 0.2}, [generation.MinPLogitsWarper(0.2)]),
        ({"top_k": 5, "top_p": 0.8}, [generation.TopKLogitsWarper(5), generation.TopPLogitsWarper(0.8)]),
        ({"top_k": 10**6, "top_p": 1e-9}, [generation.TopKLogitsWarper(1)]),
    ],
)
def test_draws_follow_the_distribution_that_transformers_computes(options, warpers, picker):
    warp = generation.LogitsProcessorList([generation.TemperatureLogitsWarper(1.5), *warpers])
    expected = warp(torch.zeros(1, 0), torch.tensor(LOGITS)[None]).softmax(-1)[0].numpy()
    options = Options(temperature=1.5, seed=3, **options)
    draws = [sampling.uniform(options.seed, 0, position) for position in range(6000)]
    drawn = Counter(picked(picker, np.tile(LOGITS, (6000, 1)), [options] * 6000, draws))
    assert set(drawn) == set(np.flatnonzero(expected))
    np.testing.assert_allclose([drawn[token] / 6000 for token in range(12)], expected, atol=0.02)


@pytest.mark.parametrize(
    ("rule", "expected"),
    [
        # Token 3 is in the prompt, 4 there and twice in the reply, and 5 in neither.
        ("openai", [(4 + 1) / 2, -4 * 2 - 0.5 - 2 * 0.25, 4]),
        ("tensorrt", [(4 + 1) / 2 - 2 * (0.5 + 0.25), -4 * 2 - 2 * (0.5 + 3 * 0.25), 4]),
    ],
)
def test_penalties_follow_each_protocols_rule(rule, expected, planner):
    penalties = {"repetition_penalty": 2, "presence_penalty": 0.5, "frequency_penalty": 0.25}
    options = Options(temperature=2, logit_bias={3: 1}, penalty_rule=rule, **penalties)
    plan = planner.plan(TextRequest("llm", [3, 4], options))
    logits = np.array([0, 0, 0, 4, -4, 4], np.float32)
    sampling.adjust(logits, plan, [4, 4])
    assert logits[3:].tolist() == expected


def test_each_row_of_a_batch_gets_its_solo_answer_and_fails_alone(planner, picker):
    def query(kind, last, **options):
        plan = planner.plan(TextRequest("llm", [3, 4], Options(**options)))
        return kind(plan, last) if kind is sampling.PromptQuery else kind(plan, Reply(plan), last)

    good = [
        query(sampling.TokenQuery, 0),
        query(sampling.TokenQuery, 1, temperature=1.5, seed=3, top_p=0.9, logprobs=2),
        query(sampling.BeamQuery, 4, repetition_penalty=2.0),
        query(sampling.PromptQuery, 4, logprobs=1),
    ] * 3
    dead_end = query(sampling.TokenQuery, 0, bad_tokens=tuple((token,) for token in range(258)))
    queries = [dead_end, None, None, *good]
    logits = np.random.default_rng(1).normal(0, 2, (len(queries), 258)).astype(np.float32)
    logits[1, 7] = np.nan
    errors = {}

    answers = finish(sampling.sample(logits.copy(), queries, errors.__setitem__, picker))
    alone = [finish(sampling.sample(logits[[row]], [each], pytest.fail, picker))[0] for row, each in enumerate(good, 3)]
    assert answers == [None, None, None, *alone] and all(alone)
    assert {row: error.failure.code for row, error in errors.items()} == {0: Code.INVALID_REQUEST, 1: Code.INTERNAL}
