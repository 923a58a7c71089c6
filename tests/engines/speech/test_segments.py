"""The voice detector, the boundaries that come from it, and the joining of partials."""

import importlib.resources
import itertools
from dataclasses import replace

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from parley.engines.speech.load import load_frontend
from parley.engines.speech.streaming.detector import COMFORT_NOISE, CONTEXT, FRAME, FRESH_STATE, STATE_BYTES
from parley.engines.speech.streaming.resampling import Excerpt, format_of
from parley.engines.speech.streaming.segmenter import MARGIN, Segmenter
from parley.engines.speech.streaming.stitch import stitch
from parley.engines.speech.types import MAX_SEGMENT_SAMPLES, RATE, Word
from tests.support.models import CLIPS


def frames_of(clip, first=0, end=None, rate=RATE):
    """Its samples are taken to have this rate."""
    end = len(clip.samples) // FRAME if end is None else end
    return Excerpt(format_of(rate, "pcm_s16le"), bytearray(clip.samples), 0, first * FRAME - CONTEXT, end * FRAME)


@pytest.mark.filterwarnings("ignore:`torch.jit")
@pytest.mark.parametrize("use_kernels", [True, False])
def test_the_detector_equals_sileros_own_in_any_batch(use_kernels):
    threads = torch.get_num_threads()
    silero = torch.jit.load(importlib.resources.files("silero_vad") / "data/silero_vad.jit")
    torch.set_num_threads(threads)  # which importing the package has changed
    clip, detector = CLIPS["harbour"], load_frontend(use_kernels).detector
    clip = replace(clip, samples=clip.samples + np.random.default_rng(0).integers(-9, 9, len(clip.samples), "i2"))
    (whole,) = detector.score([frames_of(clip)], [FRESH_STATE])
    expected = [silero(frame, RATE).item() for frame in torch.tensor(clip.floats).unfold(0, FRAME, FRAME)]
    np.testing.assert_allclose(whole.scores, expected, atol=1e-4)
    assert min(whole.scores) < 0.1 and max(whole.scores) > 0.9

    # So many others that the kernels use all cores, and some of them in another format.
    others = [
        frames_of(CLIPS["train"], 0, 1 + n % 60, RATE if n % 9 else 8000) for n in range(40 if use_kernels else 2)
    ]
    for start, end in [(1, 2), (2, 40), (40, 99)]:
        states = [FRESH_STATE] * len(others) + [whole.state_after(start - 1)]
        *_, piece = detector.score([*others, frames_of(clip, start, end)], states)
        assert piece.scores == whole.scores[start:end]
        assert piece.states == whole.states[start * STATE_BYTES : end * STATE_BYTES]


def test_the_kernels_detect_in_every_format_what_the_plain_path_does():
    formats = itertools.product([8000, 16000, 44100, 192000], ["mulaw", "alaw", "pcm_s16le"])
    excerpts = [frames_of(CLIPS["train"], 0, 6)._replace(format=format_of(*each)) for each in formats]
    states = [FRESH_STATE] * len(excerpts)
    ours, plain = (load_frontend(use_kernels).detector.score(excerpts, states) for use_kernels in (True, False))
    np.testing.assert_allclose([each.scores for each in ours], [each.scores for each in plain], atol=1e-4)


@pytest.mark.parametrize("level", [0, 8])
def test_a_dead_line_is_heard_as_faint_noise_on_both_paths(level):
    dead = replace(CLIPS["train"], samples=np.full(30 * FRAME, level, "i2"))
    noise = Excerpt(format_of(RATE, "pcm_f32le"), bytearray(COMFORT_NOISE), 0, 0, len(COMFORT_NOISE))
    for use_kernels in (True, False):
        ours, expected = load_frontend(use_kernels).detector.score([frames_of(dead, 20, 21), noise], [FRESH_STATE] * 2)
        assert ours == expected


def segments_of(scores, pause=RATE // 2):
    segmenter = Segmenter(pause)
    return list(filter(None, [*map(segmenter.step, scores), segmenter.close(len(scores) * FRAME)]))


def spans_of(scores, pause=RATE // 2):
    return [segment.span for segment in segments_of(scores, pause)]


def test_a_segment_tells_where_it_is_voiced_and_which_of_its_ends_are_cut():
    segments = segments_of([0] + [1] * 30 + [0] * 10 + [1] * 9 + [0] * 40 + [1] * 1300)
    assert segments[0].voiced == ((FRAME, 31 * FRAME), (41 * FRAME, 50 * FRAME))
    cuts = [(segment.cut_start, segment.cut_end) for segment in segments]
    assert cuts == [(True, False), (False, True), (True, True), (True, True)]


def test_a_pause_ends_a_segment_and_a_breath_does_not():
    scores = [0] * 20 + [1] * 30 + [0] * 10 + [1] * 30 + [0] * 20 + [1] * 5
    assert spans_of(scores) == [(20 * FRAME - MARGIN, 90 * FRAME + MARGIN), (110 * FRAME - MARGIN, 115 * FRAME)]
    assert len(spans_of(scores, pause=RATE // 4)) == 3


def test_endless_speech_is_cut_where_it_is_quietest():
    scores = [1.0] * 1000
    scores[500:505] = [0.6] * 5
    assert spans_of(scores) == [(0, 503 * FRAME), (503 * FRAME, 1000 * FRAME)]


@given(
    runs=st.lists(st.tuples(st.sampled_from([0.0, 0.4, 0.9]), st.sampled_from([1, 3, 12, 40, 700])), max_size=12),
    pause=st.sampled_from([0, 4000, 8000, 20 * RATE]),
)
def test_segments_are_ordered_bounded_and_hold_all_speech(runs, pause):
    scores = [score for score, count in runs for _ in range(count)]
    spans = spans_of(scores, pause)
    assert all(FRAME <= end - start <= MAX_SEGMENT_SAMPLES for start, end in spans)
    assert all(earlier[1] <= later[0] for earlier, later in itertools.pairwise(spans))
    for frame in range(1, len(scores) - 1):
        if min(scores[frame - 1 : frame + 2]) > 0.5:
            assert any(start <= frame * FRAME < end for start, end in spans)


@pytest.mark.parametrize(
    ("later", "expected"),
    [
        ({"Stew": 2.3, "for": 2.5, "dinner": 3.0, "now": 4.0}, "there was stew for dinner now"),
        ({"supper": 3.1, "now": 4.0}, "there was stew for supper now"),
        ({}, "there was stew for din"),
    ],
)
def test_stitching_neither_repeats_nor_drops_words(later, expected):
    def words(starts):
        return [Word(word, start, start + 0.3, 1.0) for word, start in starts.items()]

    earlier = words({"there": 0.5, "was": 1.0, "stew": 1.9, "for": 2.4, "din": 3.0})
    assert " ".join(word.word for word in stitch(earlier, words(later), 2.0)) == expected
