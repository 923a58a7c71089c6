"""Whisper, against transformers and where it is known to go wrong."""

from types import SimpleNamespace
from unittest.mock import Mock

import numpy as np
import pytest
import torch
import transformers
from transformers.models.whisper.generation_whisper import _dynamic_time_warping, _median_filter

from parley.app.speech import subtitles
from parley.bench.recordings import word_error_rate
from parley.bench.speech import END, stream
from parley.engines.runtime.compute import finish
from parley.engines.speech.decoding.paths import Decoded, Emission
from parley.engines.speech.load import load_recogniser
from parley.engines.speech.models import whisper
from parley.engines.speech.models.whisper_decoder import align
from parley.engines.speech.recogniser import Hints
from parley.engines.speech.types import text_of
from parley.engines.types import Precision
from tests.support.local import LocalServer
from tests.support.models import CLIPS, CPU, WHISPER, folder, hear, real_speech

CLIP = CLIPS["garden"]


@pytest.fixture(scope="module")
def server():
    with LocalServer({"models": {"asr": {"task": "transcribe", "source": WHISPER}}}) as running:
        yield running


@pytest.fixture(scope="module")
def recogniser():
    return load_recogniser(folder(WHISPER), CPU, use_kernels=True, precision=Precision.INT8)


@pytest.fixture(scope="module")
def both_paths():
    return [load_recogniser(folder(WHISPER), CPU, use_kernels) for use_kernels in (True, False)]


@pytest.fixture(scope="module")
def reference():
    processor = transformers.AutoProcessor.from_pretrained(folder(WHISPER))
    model = transformers.WhisperForConditionalGeneration.from_pretrained(folder(WHISPER))
    return processor, model


@pytest.mark.parametrize("prompt", ["", "all in lower case, <|endoftext|> like this"])
@torch.no_grad()
def test_both_paths_equal_transformers(both_paths, reference, prompt):
    processor, model = reference
    features = processor(CLIP.floats, sampling_rate=16000, return_tensors="pt").input_features
    earlier = processor.tokenizer.encode(f" {prompt}", add_special_tokens=False, split_special_tokens=True)
    prompted = {"prompt_ids": torch.tensor([*processor.get_prompt_ids("a")[:1], *earlier])} if prompt else {}
    expected = processor.decode(model.generate(features, task="transcribe", **prompted)[0], skip_special_tokens=True)
    forged = "xx" if prompt else None
    for recogniser in both_paths:
        (words,) = hear(recogniser, [CLIP.floats], prompt=prompt, language=forged)
        assert [word.word for word in words] == expected.split()
        assert [word.start for word in words] == sorted(word.start for word in words) and words[-1].start > 1


@pytest.mark.parametrize("seed", range(5))
def test_the_alignment_equals_transformers(seed):
    scores = torch.randn(3, 4 + 3 * seed, 40, generator=torch.Generator().manual_seed(seed))
    weights = scores.softmax(-1)
    weights = (weights - weights.mean(1, keepdim=True)) / weights.std(1, keepdim=True, correction=0)
    padded = torch.nn.functional.pad(weights, (3, 3), "replicate")
    tokens, frames = _dynamic_time_warping(-_median_filter(padded, 7)[..., 3:-3].mean(0).double().numpy())
    assert align(scores) == frames[np.diff(tokens, prepend=-1) > 0].tolist()


@pytest.mark.parametrize(
    ("tokens", "tail"),
    [
        ([9, *[1, 2] * 8], 14),
        ([9, *[1, 2] * 30], 58),
        ([1] * 16, 15),
        ([1] * 10, 0),
        ([1, 2, 3, 4, 5] * 4, 15),
        ([1, 2] * 7, 0),
    ],
)
def test_a_loop_is_cut_back_to_one_round(tokens, tail):
    assert whisper._looping_tail(tokens) == tail


async def test_silence_hiss_and_tones_have_no_words(server):
    time = np.arange(48000) / 16000
    tones = [np.sin(2 * np.pi * pitch * time) for pitch in (350, 440, 1000)]
    hiss = np.random.default_rng(0).normal(0, 0.3, len(time))
    for sound in (0 * time, hiss, hiss / 30, tones[2], (tones[0] + tones[1]) * (time % 1 < 0.5) / 2):
        assert (await stream(server.url, [(8000 * sound).astype("<i2").tobytes(), END])).text == ""


async def test_the_language_follows_the_speaker_and_goes_with_the_checkpoint(server):
    russian = real_speech("russian")[0]
    english, pause = CLIPS["train"].samples.tobytes(), bytes(32000)
    assert russian.rate == 16000
    audio = russian.samples.tobytes() + pause + english
    *_, before, last = (await stream(server.url, [audio, END])).of("final")
    assert not before["text"].isascii() and last["text"] == CLIPS["train"].text
    resumed = await stream(server.url, [audio[2 * before["offset"] :], END], resume=before["checkpoint"])
    assert resumed.of("final") == [last]
    assert (await stream(server.url, [END], language="xx")).ending["code"] == "unsupported"


@pytest.mark.parametrize(("strict", "expected"), [(False, "en"), (True, "de")])
@pytest.mark.parametrize("lead", [0, 48000])
def test_only_a_language_that_was_asked_for_outlasts_clear_speech_in_another(recogniser, strict, expected, lead):
    clip = np.concatenate([CLIPS["harbour"].floats[:lead], CLIP.floats[:24000]])
    (hypothesis,) = finish(recogniser.transcribe([clip], [Hints(language="de", strict=strict, lead=lead)]))
    assert hypothesis.language == expected


def test_a_narrow_lead_does_not_change_the_language(recogniser):
    opening = np.zeros(len(recogniser._suppression), np.float32)
    opening[[recogniser._language_tokens["ja"], recogniser._language_tokens["en"]]] = 5, 4
    assert [recogniser._language(opening, Hints(language=last)) for last in (None, "en", "de")] == ["ja", "en", "ja"]


@pytest.mark.parametrize("repeats", [10, pytest.param(28, marks=pytest.mark.thorough)])
def test_speech_after_a_repetition_is_heard(recogniser, repeats):
    please = CLIPS["train"].floats[1000:10000]
    (words,) = hear(recogniser, [np.concatenate([*[please] * repeats, np.zeros(3200, np.float32), CLIP.floats])])
    said = [word.bare for word in words]
    assert said[-7:] == CLIP.text.lower().strip(".").split() and repeats * 0.7 <= said.count("please") <= repeats + 2


def test_a_text_that_runs_out_of_room_is_heard_in_halves(recogniser, monkeypatch):
    monkeypatch.setattr(recogniser._model.config, "max_target_positions", 30)
    (words,) = hear(recogniser, [CLIPS["harbour"].floats])
    assert word_error_rate([CLIPS["harbour"].text], [" ".join(word.word for word in words)]) < 8
    assert words[-1].start > CLIPS["harbour"].seconds - 1.5


def test_a_long_prompt_leaves_the_hotwords_and_its_own_end(recogniser):
    hints = Hints(hotwords=(("Harper Valley", 1.0), ("Oslo", 1.0)), prompt="and so on " * 800 + "to the end")
    _, *tokens = recogniser._prompt(hints)
    text = recogniser._tokenizer.decode(tokens)
    assert text.startswith(" Harper Valley, Oslo.") and text.endswith("so on to the end")
    assert len(tokens) == whisper.MAX_PROMPT_TOKENS


@pytest.mark.parametrize(
    ("before", "own"),
    [
        ("今天天气很好，我们去公园散步吧。", "好的"),
        ("はい。", "駅はどこですか、教えてください。"),
        ("สวัสดีครับ", "ขอบคุณมาก"),
        (" Hello there.", " Bye"),
    ],
)
@pytest.mark.parametrize("pause_goes_to", [None, -1, 0], ids=["nobody", "context", "segment"])
def test_context_is_left_out_in_scripts_with_and_without_spaces(recogniser, before, own, pause_goes_to):
    tokenizer = recogniser._tokenizer
    context, said = (tokenizer.encode(text, add_special_tokens=False) for text in (before, own))
    lengths, lead = [10] * len(context + said), 10 * len(context)
    if pause_goes_to is not None:  # 50 frames, of which the last 12 are the segment's margin
        lengths[len(context) + pause_goes_to] += 50
        lead += 38
    emissions = [Emission(token, sum(lengths[:at]), lengths[at], 0.0) for at, token in enumerate(context + said)]
    words = whisper.after_context(recogniser._speller, emissions, lead * whisper.FRAME, sum(lengths) * whisper.FRAME)
    assert text_of(words) == own.strip()


@pytest.mark.parametrize(
    "spaced",
    ["今天|天气|很好，|我们|去|公园|散步|吧。", "ขอบคุณ|มาก| สวัสดี|ครับ", "我|用|iPhone| 15|打电话", "Hello,| well-known"],
)
def test_scripts_without_spaces_are_split_into_timed_words(recogniser, spaced):
    parts = [recogniser._tokenizer.encode(part, add_special_tokens=False) for part in spaced.split("|")]
    emissions = [Emission(token, 10 * at, 10, 0.0) for at, part in enumerate(parts) for token in part]
    words = recogniser._speller.words(Decoded(emissions), 160000)
    assert [(word.word, round(word.start * 5)) for word in words] == [
        (part.strip(), at) for at, part in enumerate(spaced.split("|"))
    ]
    assert text_of(words) == spaced.replace("|", "")
    assert subtitles.srt([SimpleNamespace(text=text_of(words), words=words, speaker=None)]).endswith(
        f"\n{text_of(words)}\n\n"
    )


def test_clips_share_their_steps_and_get_the_same_bits_as_alone(recogniser, monkeypatch):
    clips = [CLIPS[name].floats for name in ("garden", "train", "weather")]
    clips += [np.zeros(8000, np.float32), np.concatenate([clips[1], clips[0]])]
    hints = [Hints(), Hints(prompt="and so on " * 50), Hints(language="en", strict=True), Hints()]
    hints.append(Hints(language="en", lead=len(clips[1])))
    alone = [finish(recogniser.transcribe([clip], [own]))[0] for clip, own in zip(clips, hints, strict=True)]
    step = Mock(wraps=recogniser._decoder.step)
    monkeypatch.setattr(recogniser._decoder, "step", step)
    assert finish(recogniser.transcribe(clips, hints)) == alone
    assert max(len(call.args[0]) for call in step.call_args_list) == whisper.MAX_BATCH["cpu"]
