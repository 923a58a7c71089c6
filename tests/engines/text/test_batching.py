"""The scheduler and the batcher under random traffic, on the real kernels and a cache of a few blocks."""

import random
from unittest import mock

import pytest

from parley.engines.text import sampling
from parley.engines.text.blocks import BlockPool
from parley.engines.text.builtin import step_size
from parley.engines.text.builtin.on_kernels import picker
from parley.engines.text.builtin.speculation import Speculator
from parley.engines.text.types import Options, TextRequest
from parley.engines.types import Code, ParleyError, Precision
from tests.support import tiny
from tests.support.batching import COST, GIVES_NAN, RAISES, Rig, drafting, random_request
from tests.support.driver import Result, is_ending

pytestmark = pytest.mark.usefixtures("one_thread")


@pytest.fixture
def unpaced(monkeypatch):
    """Only `step_tokens` cuts a prompt, and not the time that steps take."""
    monkeypatch.setattr(step_size, "MIN_TOKENS", 512)


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    return tiny.save_decoder(tmp_path_factory.mktemp("model"), "mistral", sliding_window=70)


@pytest.mark.parametrize(
    ("seed", "precision", "speculates"),
    [
        *((seed, Precision.FLOAT, False) for seed in range(12)),
        *((seed, precision, seed % 3 > 0) for seed, precision in enumerate(3 * list(Precision), 12)),
    ],
)
def test_random_traffic_changes_no_result_and_loses_no_block(model, seed, precision, speculates, caplog):
    rng = random.Random(seed)
    blocks, step_tokens = rng.choice([6, 10, 14]), rng.choice([16, 50, 256])
    speculator = Speculator(COST, lookup=True, draft=drafting(model, blocks)) if speculates else None
    rig = Rig(model, blocks, step_tokens, seed % 4 > 0, precision, speculator)
    requests, cancelled = {}, set()
    while len(requests) < 60 or (not rig.scheduler.preemptions and len(requests) < 200):
        try:
            rig.start(job := f"job-{len(requests)}", request := random_request(rng, "abc"[: seed % 3 + 1]))
        except ParleyError as error:
            assert error.failure.code == Code.CONTEXT_LENGTH_EXCEEDED
            continue
        requests[job] = request
        if rng.random() < 0.2:
            cancelled.add(victim := rng.choice(list(requests)))
            rig.batcher.inbox.append((victim, None))
        for _ in range(rng.choice([0, 0, 3, 30])):
            rig.batcher.advance()
    rig.drain()
    assert rig.scheduler.preemptions, "the cache was meant to be too small"
    assert rig.scheduler.pool.in_use == 0
    assert "Speculation failed" not in caplog.text
    usages = [
        Result(events).usage for events in rig.events.values() if is_ending(events[-1]) and not Result(events).failure
    ]
    assert (
        0 < sum(each.accepted_guesses for each in usages) < sum(each.guessed_tokens for each in usages)
    ) == speculates

    alone = Rig(model, blocks=100, step_tokens=512, prefix_cache=False, precision=precision)
    for job, request in requests.items():
        endings = [is_ending(event) for event in rig.events[job]]
        assert not any(endings[:-1])
        if job in cancelled and not any(endings):
            continue
        assert endings[-1]
        result, expected = Result(rig.events[job]), alone.solo(request)
        assert bool(result.failure) == (request.prompt[:1] in ([RAISES], [GIVES_NAN]))
        assert result.failure == expected.failure
        assert result.failure or result.deltas == expected.deltas  # tokens, text and log-probs, bit for bit

    full = rig.scheduler.pool.size
    for index in range(full):
        rig.start(f"after-{index}", TextRequest("llm", [9], Options(max_tokens=2, ignore_eos=True)))
    rig.drain()
    assert rig.model.batches[-1] == [1] * full


def test_a_long_prompt_goes_in_chunks_beside_a_running_reply(model):
    rig = Rig(model, blocks=30, step_tokens=64)
    rig.start("running", TextRequest("llm", [5], Options(max_tokens=5, ignore_eos=True)))
    rig.start("long", TextRequest("llm", [7] * 150, Options(max_tokens=1)))
    rig.drain()
    assert rig.model.batches == [[1, 63], [1, 63], [1, 24], [1], [1]]


@pytest.mark.parametrize("blocks", [3, 30])
def test_an_urgent_request_goes_first_even_if_the_cache_is_full(model, blocks):
    rig = Rig(model, blocks, step_tokens=32)
    for job in ("first", "second"):
        rig.start(job, TextRequest("llm", [7] * 80, Options(max_tokens=5, ignore_eos=True)))
    while len(rig.model.batches) < 2:
        rig.batcher.advance()
    rig.start("urgent", TextRequest("llm", [8] * 80, Options(max_tokens=2, ignore_eos=True, priority=1)))
    rig.drain()
    assert list(rig.events) == ["urgent", "first", "second"]


def test_an_urgent_prompt_leaves_a_running_reply_its_tokens(model):
    rig = Rig(model, blocks=30, step_tokens=32)
    rig.start("reply", TextRequest("llm", [7], Options(max_tokens=4, ignore_eos=True), stream=True))
    while not rig.events:
        rig.batcher.advance()
    rig.start("urgent", TextRequest("llm", [8] * 70, Options(max_tokens=1, priority=1)))
    rig.drain()
    assert rig.model.batches == [[1], [31, 1], [31, 1], [8, 1]]


def test_beams_share_their_prompt_and_their_steps_with_other_requests(model, unpaced):
    rig = Rig(model, blocks=30, step_tokens=512)
    rig.start("beams", TextRequest("llm", [7] * 200, Options(max_tokens=3, ignore_eos=True, beam_width=8)))
    rig.start("greedy", TextRequest("llm", [5], Options(max_tokens=3, ignore_eos=True)))
    rig.drain()
    assert rig.model.batches == [[200, 1], [1] * 9, [1] * 9]


def test_one_key_with_many_choices_does_not_hold_the_cache_against_another(model):
    rig = Rig(model, blocks=8, step_tokens=64)
    many = Options(max_tokens=200, ignore_eos=True, n=32, priority=-1000)
    rig.start("many", TextRequest("llm", [7], many, tenant="one"))
    while len(rig.model.batches) < 3:
        rig.batcher.advance()
    assert rig.scheduler.pool.available == 0
    rig.start("small", TextRequest("llm", [8], Options(max_tokens=2, ignore_eos=True), tenant="other"))
    while len(rig.model.batches) < 8:
        rig.batcher.advance()
    assert len(Result(rig.events["small"]).tokens) == 2


@pytest.mark.parametrize("slow_part", ["mask", "pick"])
def test_choosing_many_tokens_pauses_for_more_urgent_work(model, monkeypatch, slow_part):
    rig, rows_in_slices, for_one_row = Rig(model, blocks=40, step_tokens=64), [], getattr(sampling, slow_part)
    rig.batcher._picker = sampling.Picker()

    def counted(*arguments):
        rows_in_slices[-1] += 1
        return for_one_row(*arguments)

    monkeypatch.setattr(sampling, slow_part, counted)
    rig.start("many", TextRequest("llm", [7], Options(max_tokens=1, n=32)))
    while not rig.events:
        rows_in_slices.append(0)
        rig.batcher.advance()
    assert sum(rows_in_slices) == 32 and max(rows_in_slices) == sampling.SLICE_ROWS


def test_the_kernels_pause_between_many_rows_too(model, monkeypatch):
    request = TextRequest("llm", [7], Options(max_tokens=1, n=8, temperature=1.0))
    rig, slices = Rig(model, blocks=40, step_tokens=64), 0
    expected = rig.solo(request).deltas
    monkeypatch.setattr(picker, "SLICE_LOGITS", 2 * 258)
    rig.start("many", request)
    while not rig.events:
        rig.batcher.advance()
        slices += 1
    assert slices >= 4 and Result(rig.events["many"]).deltas == expected


def test_a_failure_of_the_whole_sampler_ends_its_step_and_not_the_engine(model):
    rig = Rig(model, blocks=40, step_tokens=64)
    request = TextRequest("llm", [7], Options(max_tokens=3, ignore_eos=True))
    with mock.patch.object(picker.kernels, "pick_tokens", side_effect=MemoryError):
        assert rig.solo(request).failure.code == Code.INTERNAL
    assert len(rig.solo(request).tokens) == 3 and rig.scheduler.pool.in_use == 0


def test_all_rows_of_a_step_are_sampled_in_one_call(model, monkeypatch):
    rig = Rig(model, blocks=30, step_tokens=64)
    sample = mock.Mock(wraps=sampling.sample)
    monkeypatch.setattr(sampling, "sample", sample)
    for job, options in enumerate([{"beam_width": 4}, {"n": 10, "temperature": 1.0}, {"score_prompt": True}]):
        rig.start(job, TextRequest("llm", [7, 8, 9], Options(max_tokens=2, ignore_eos=True, **options)))
    rig.drain()
    assert [len(call.args[0]) for call in sample.call_args_list] == [1 + 10 + 3, 4 + 10 + 1]


def test_a_cached_prefix_is_not_computed_again(model, unpaced):
    rig = Rig(model, blocks=30, step_tokens=512)
    first, second = (rig.solo(TextRequest("llm", [7] * 100 + [last], Options(max_tokens=1))) for last in (8, 9))
    assert rig.model.batches == [[101], [5]]
    assert (first.usage.cached_tokens, second.usage.cached_tokens) == (0, 96)


def test_a_choice_that_finds_its_siblings_blocks_is_no_cache_hit(model):
    rig = Rig(model, blocks=30, step_tokens=64)
    assert rig.solo(TextRequest("llm", [7] * 200, Options(max_tokens=1, n=2))).usage.cached_tokens == 0


def test_the_pool_evicts_the_oldest_prefix_from_its_end():
    pool = BlockPool(3)
    blocks = [pool.allocate() for _ in range(3)]
    for block, name in zip(blocks, (b"a", b"ab", b"x"), strict=True):
        pool.publish(block, name)
    pool.release(blocks[:2])
    pool.release(blocks[2:])
    assert pool.in_use == 0
    assert pool.allocate() == blocks[1]
    assert [pool.find(name) for name in (b"a", b"ab", b"x")] == [blocks[0], None, blocks[2]]
