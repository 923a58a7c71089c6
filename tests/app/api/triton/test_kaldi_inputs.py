"""The scale of `WAV_DATA`, and a sequence's parameters."""

import itertools

import numpy as np
import pytest
import soxr
import tritonclient.grpc as grpc
from hypothesis import given, settings
from hypothesis import strategies as st

from load_tests.triton import chunks
from parley.app.api.triton.kaldi.scale import FULL_SCALE, Scale
from tests.app.api.triton.support import Stream, finals, is_error
from tests.support.models import CLIPS

TRAIN = CLIPS["train"].samples
SAID = "please tell me when the next train leaves "
RANDOM = np.random.default_rng(0)
DITHER = RANDOM.uniform(-0.9, 0.9, 80000)
RESAMPLED = soxr.resample(soxr.resample(TRAIN.astype(np.float32), 16000, 22050), 22050, 16000)
AS_KALDI_HAS_IT = {
    "speech": TRAIN,
    "the last bit flickers": RANDOM.integers(-1, 2, 80000) * (np.arange(80000) // 4000 % 2),
    "dither, then speech": np.concatenate([np.zeros(1000), DITHER, TRAIN]),
    "resampled": RESAMPLED,
    "resampled and very quiet": RESAMPLED / np.abs(RESAMPLED).max() * 10,
}
SCALED_TO_ONE = {
    "speech": TRAIN / FULL_SCALE,
    "after silence and hiss": np.concatenate([np.zeros(50000), DITHER / 1000, TRAIN / FULL_SCALE]),
    "overshooting": RESAMPLED / np.abs(RESAMPLED).max() * 1.3,
    "short": TRAIN[:16000] / FULL_SCALE,
}


def converted(samples, cuts=()):
    audio = samples.astype(np.float32) / np.float32(FULL_SCALE)
    scale, pieces = Scale(16000), np.split(audio, sorted(cuts))
    ready = [scale.convert(piece.tobytes(), last=piece is pieces[-1]) for piece in pieces]
    return np.frombuffer(b"".join(ready), np.float32)


@pytest.mark.parametrize("name", AS_KALDI_HAS_IT)
def test_quiet_audio_in_kaldis_range_is_not_amplified(name):
    samples = AS_KALDI_HAS_IT[name]
    assert np.array_equal(converted(samples) * FULL_SCALE, samples.astype(np.float32))


@pytest.mark.parametrize("name", SCALED_TO_ONE)
def test_audio_scaled_to_one_keeps_its_level(name):
    assert np.allclose(converted(SCALED_TO_ONE[name]), SCALED_TO_ONE[name], atol=0.001)


def test_a_loud_sample_corrects_a_wrong_guess():
    assert np.abs(converted(np.concatenate([TRAIN / FULL_SCALE, TRAIN[np.abs(TRAIN) > 16]]))).max() <= 1


@settings(max_examples=50)
@given(
    st.lists(st.sampled_from([*AS_KALDI_HAS_IT.values(), *SCALED_TO_ONE.values()]), min_size=1, max_size=2),
    st.lists(st.integers(0, 200_000), max_size=30),
)
def test_the_scale_does_not_depend_on_where_the_chunks_are_cut(parts, cuts):
    samples = np.concatenate(parts)
    whole = converted(samples)
    assert len(whole) == len(samples) and np.array_equal(converted(samples, cuts), whole)


def test_wav_data_scaled_to_one_gives_the_same_words(server):
    with Stream(server.grpc) as stream:
        stream.send(*chunks(grpc, TRAIN / FULL_SCALE, 1))
        assert finals(stream.finish()) == [("1", SAID)]


def test_parameters_work_or_are_refused_by_name(server):
    start, *rest = chunks(grpc, TRAIN, 1)
    hot = {"hotwords": "Oslo, next trane", "hotword_strength": 3.0, "redact": False, "caller": "own key"}
    with Stream(server.grpc) as stream:
        for refused in ({"redact": "names"}, {"sample_rate": 8000}, {"hotwords": 5}, {"language": "de"}):
            stream.send(start, parameters=refused)
            assert all(name in str(stream.next()) for name in refused)
        stream.send(start, parameters=hot)
        stream.send(rest[0], parameters={"hotwords": "Bergen"})
        for request, parameters in zip(rest, itertools.cycle([hot, None])):
            stream.send(request, parameters=parameters)
        responses = stream.finish()
    (error,) = filter(is_error, responses)
    assert "hotwords: it can be set only with the START flag" in str(error)
    assert finals([each for each in responses if each is not error]) == [("1", SAID.replace("train", "trane"))]
