"""Remedies for what a model makes of short turns on a telephone line. They depend on the clip alone."""

import wave
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

import numpy as np

from parley.engines.runtime.compute import Pass
from parley.engines.speech.models import cut_speech
from parley.engines.speech.recogniser import Hints, Hypothesis, Recogniser, Wrapper, confidence
from parley.engines.speech.types import MAX_CLIP, RATE

TELEPHONE_HERTZ = 3800
# A clip is narrowband if less than this share of its energy lies above this frequency.
EMPTY_BELOW = 3e-6
EMPTY_FROM_HERTZ = 4400
MIRROR_GAIN = 0.2  # a fainter mirror suits English, but lets Latin letters into Russian
DEAD_BELOW = 1e-5  # the difference between neighbouring samples on a gated line
SHORT_SECONDS = 5
UNSURE_BELOW = 0.8  # a short turn with less confidence is tried again after the primer
SURE_FROM = 0.85  # and that result replaces the first if it has this much
GAP = RATE // 4  # between the primer and the turn

_MIRROR = np.tile(np.array([1 - MIRROR_GAIN, 1 + MIRROR_GAIN], np.float32), MAX_CLIP // 2)


class ShortTurns(Wrapper):
    """It widens narrowband audio, and retries a doubtful turn after a sentence of English."""

    def __init__(self, recogniser: Recogniser) -> None:
        super().__init__(recogniser)
        self._primer = _read_primer()
        self._telephone_primer = _as_on_a_telephone(self._primer)

    def transcribe(self, clips: list[np.ndarray], hints: Sequence[Hints]) -> Pass[list[Hypothesis]]:
        narrow = [hints[i].narrowband or is_narrowband(clip) for i, clip in enumerate(clips)]
        spans = [_sounding(clip) if narrow[i] else (0, len(clip)) for i, clip in enumerate(clips)]
        clips = [clip[start:end] for clip, (start, end) in zip(clips, spans, strict=True)]
        hints = [clip_hints.moved(-start) for clip_hints, (start, _) in zip(hints, spans, strict=True)]
        widened = [_widened(clip, narrow[i]) for i, clip in enumerate(clips)]
        results = yield from self.plain.transcribe(widened, hints)

        doubtful = [i for i, clip in enumerate(clips) if self._is_doubtful(clip, hints[i], results[i])]
        if doubtful:
            for i in sorted(set(range(len(clips))).difference(doubtful)):
                hints[i].deliver(results[i].shifted(spans[i][0] / RATE))
            # After a sentence of English, a turn is no longer taken for noise or for another language.
            primed = [_widened(self._primed(clips[i], narrow[i]), narrow[i]) for i in doubtful]
            primed_hints = [replace(hints[i], voiced=(), cut_start=False) for i in doubtful]
            retried = yield from self.plain.transcribe(primed, primed_hints)
            for i, with_primer in zip(doubtful, retried, strict=True):
                hypothesis = self._without_primer(with_primer)
                if confidence(hypothesis.words) >= SURE_FROM:
                    results[i] = hypothesis
        return [hypothesis.shifted(start / RATE) for hypothesis, (start, _) in zip(results, spans, strict=True)]

    def _is_doubtful(self, clip: np.ndarray, hints: Hints, hypothesis: Hypothesis) -> bool:
        may_be_english = "en" in self.languages and hints.language in (None, "en") and hints.script in (None, "LATIN")
        is_short = len(clip) <= SHORT_SECONDS * RATE
        return hints.final and may_be_english and is_short and _is_unsure(hypothesis, hints)

    def _primed(self, clip: np.ndarray, narrow: bool) -> np.ndarray:
        primer = self._telephone_primer if narrow else self._primer
        return np.concatenate([primer * clip.std(), np.zeros(GAP, np.float32), clip])

    def _without_primer(self, hypothesis: Hypothesis) -> Hypothesis:
        end = len(self._primer) / RATE
        words = [word for word in hypothesis.words if word.start >= end - 0.1]  # a first word comes early, in the gap
        return Hypothesis(words).shifted(-end - GAP / RATE)


def _is_unsure(hypothesis: Hypothesis, hints: Hints) -> bool:
    # Softening a cut end makes the model surer of most words, and their mean then hides a wrong one.
    if hints.cut_end and any(word.confidence < cut_speech.UNSURE_BELOW for word in hypothesis.words):
        return True
    return confidence(hypothesis.words) < UNSURE_BELOW


def _read_primer() -> np.ndarray:
    """A synthetic English sentence, at a level of 1."""
    with wave.open(str(Path(__file__).with_name("primer.wav"))) as file:
        samples = np.frombuffer(file.readframes(file.getnframes()), "<i2").astype(np.float32)
    return samples / samples.std()


def _as_on_a_telephone(samples: np.ndarray) -> np.ndarray:
    spectrum = np.fft.rfft(samples)
    spectrum[len(spectrum) * TELEPHONE_HERTZ // (RATE // 2) :] = 0
    return np.fft.irfft(spectrum, len(samples)).astype(np.float32)


def is_narrowband(clip: np.ndarray) -> bool:
    frames = clip[: len(clip) // 512 * 512].reshape(-1, 512) * np.hanning(512).astype(np.float32)
    energy = np.square(np.abs(np.fft.rfft(frames))).sum(0)
    return bool(energy[512 * EMPTY_FROM_HERTZ // RATE :].sum() < EMPTY_BELOW * energy.sum())


def _sounding(clip: np.ndarray) -> tuple[int, int]:
    """Without the dead silence of a gated line at its ends, which would skew the normalisation of its features."""
    moving = np.abs(clip[1:] - clip[:-1]) > DEAD_BELOW
    if np.count_nonzero(moving) <= GAP:
        return 0, len(clip)
    return int(moving.argmax()), moving.tobytes().rindex(1) + 2


def _widened(clip: np.ndarray, narrow: bool) -> np.ndarray:
    """Mirror the lower band into the empty upper one, whose noise the features would scale up like speech."""
    if not narrow:
        return clip
    return clip * _MIRROR[: len(clip)]
