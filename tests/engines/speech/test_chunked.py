"""The recognisers that stream, against transformers. Their weights are random, and saved as published ones are."""

import functools
import json
import shutil

import numpy as np
import pytest
import torch
import transformers

from load_tests import random_models, random_transducers
from load_tests.peers import nemotron
from parley.engines.kernels import formats
from parley.engines.runtime.compute import finish
from parley.engines.speech.chunked.load import STREAMING_KINDS
from parley.engines.speech.load import load_recogniser
from parley.engines.speech.models.mel import LogMel
from parley.engines.speech.recogniser import Hints
from parley.engines.types import Precision, SetupError
from tests.support.models import CLIPS

CPU = torch.device("cpu")
ENGLISH, MULTILINGUAL = STREAMING_KINDS
# Longer than attention looks back, so that the rings wrap.
SPEECH = np.concatenate([CLIPS[name].samples for name in ("harbour", "train", "harbour")])[:150_000] / np.float32(32768)


@pytest.fixture(scope="session")
def saved(tmp_path_factory):
    @functools.cache
    def save(kind):
        model = random_transducers.transducer(kind, tiny=True)
        return random_models.save_recogniser(model, tmp_path_factory.mktemp(kind))

    return save


def hear(recogniser, clip=SPEECH, **hints):
    return finish(recogniser.transcribe([clip], [Hints(**hints)]))[0].words


def tokens(words):
    return [int(word.word[1:]) for word in words]


def frames_and_tokens(recogniser, **hints):
    """Every token, before any loop is removed."""
    emitted = []
    words = recogniser._speller.words
    recogniser._speller.words = lambda decoded, *_, **__: emitted.extend(decoded.emissions) or []
    hear(recogniser, **hints)
    recogniser._speller.words = words
    frames = (recogniser.chunking.whole(len(SPEECH)) + 1) * recogniser.chunking.frames
    return np.asarray(recogniser.model.encoded(0, frames)), [each.token for each in emitted]


@pytest.mark.parametrize("chunk_ms", [80, 160, 560, 1120])
@pytest.mark.parametrize("kind", STREAMING_KINDS)
@torch.no_grad()
def test_frames_and_tokens_are_those_of_transformers_streaming(saved, kind, chunk_ms, monkeypatch):
    model = transformers.AutoModelForRNNT.from_pretrained(saved(kind))
    prompt = {"prompt_ids": torch.tensor([9])} if kind == MULTILINGUAL else {}
    hints = {"language": "de"} if kind == MULTILINGUAL else {}
    load = functools.partial(load_recogniser, saved(kind), CPU, chunk_ms=chunk_ms)
    rounding = [load(use_kernels=True, precision=precision) for precision in (Precision.FLOAT, Precision.INT8)]
    monkeypatch.setattr(formats, "fastest", lambda _: formats.BFLOAT16)  # which never rounds its inputs
    on_torch, on_kernels = load(use_kernels=False), load(use_kernels=True)
    features = nemotron.features_of(model, [np.pad(SPEECH, (0, 40_000))])
    chunks = chunk_ms // 80, on_torch.chunking.whole(len(SPEECH)) + 1
    expected = nemotron.frames_of(model, features, *chunks, **prompt)[0].numpy()
    expected_tokens = nemotron.tokens_of(model, features, *chunks, **prompt)
    assert len(set(expected_tokens)) > 5

    for recogniser in on_torch, on_kernels:
        encoded, emitted = frames_and_tokens(recogniser, **hints)
        np.testing.assert_allclose(encoded, expected, atol=2e-3)
        assert emitted == expected_tokens
    for recogniser, tolerance in zip(rounding, (0.03, 0.1), strict=True):
        encoded, _ = frames_and_tokens(recogniser, **hints)
        assert np.std(encoded - expected) < tolerance * np.std(expected)


@pytest.mark.parametrize("kernels", [False, True])
def test_hotwords_alternatives_times_and_confidences(saved, kernels):
    recogniser = load_recogniser(saved(ENGLISH), CPU, kernels)
    plain = hear(recogniser)
    assert all(0 <= word.start <= word.end <= len(SPEECH) / 16000 and 0 < word.confidence <= 1 for word in plain)
    assert plain[-1].start > 5
    with_alternatives = hear(recogniser, alternatives=True)
    assert tokens(with_alternatives) == tokens(plain) and any(word.alternatives for word in with_alternatives)
    unsaid = next(token for token in range(10, 64) if token not in tokens(plain))
    assert unsaid in tokens(hear(recogniser, hotwords=((f"w{unsaid}", 10.0),)))
    assert recogniser.slots.in_use == 0


def test_the_language_is_the_models_prompt(saved):
    recogniser = load_recogniser(saved(MULTILINGUAL), CPU, True)
    assert {"en", "de", "ja", "zh"} <= recogniser.languages and "auto" not in recogniser.languages
    heard = [hear(recogniser, language=language) for language in (None, "de", "ja")]
    assert heard[0] != heard[1] != heard[2] != heard[0]
    assert load_recogniser(saved(ENGLISH), CPU, True).languages == {"en"}


def test_chunk_ms_is_one_that_the_checkpoint_was_trained_with(saved, tmp_path):
    folder = shutil.copytree(saved(ENGLISH), tmp_path / "model")
    processor = {"supported_num_lookahead_tokens": [3, 0], "default_num_lookahead_tokens": 0}
    (folder / "processor_config.json").write_text(json.dumps(processor))
    assert load_recogniser(folder, CPU, True).chunking.frames == 1
    assert load_recogniser(folder, CPU, True, chunk_ms=320).chunking.frames == 4
    with pytest.raises(SetupError, match=r"`chunk_ms` should be one that it was trained with: 80, 320$"):
        load_recogniser(folder, CPU, True, chunk_ms=560)
    for option in "chunk_ms", "slots":
        with pytest.raises(SetupError, match=f"`{option}` is only for nemotron"):
            load_recogniser(saved("parakeet_rnnt"), CPU, True, **{option: 80})


@pytest.mark.parametrize("kernels", [False, True])
@torch.no_grad()
def test_an_offline_rnnt_parakeet_says_what_transformers_says(saved, kernels, monkeypatch):
    monkeypatch.setattr(formats, "fastest", lambda _: formats.BFLOAT16)
    model = transformers.AutoModelForRNNT.from_pretrained(saved("parakeet_rnnt"))
    features, real = LogMel(128, CPU)([SPEECH])
    (sequence,) = model.generate(features, attention_mask=real.long()).sequences.tolist()
    expected = [token for token in sequence if token != model.config.blank_token_id]
    recogniser = load_recogniser(saved("parakeet_rnnt"), CPU, kernels)
    emitted = []
    recogniser._speller.words = lambda decoded, *_, **__: emitted.extend(decoded.emissions) or []
    hear(recogniser)
    assert [each.token for each in emitted] == expected and len(set(expected)) > 5
