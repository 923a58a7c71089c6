"""Remedies for what Parakeet makes of speech that starts or stops abruptly. They depend on the segment alone.

It writes nothing for such speech, or it makes up an end for the sentence. So a cut edge is faded into faint noise,
and speech that still got no words is transcribed again by itself.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np

from parley.engines.runtime.compute import Pass
from parley.engines.speech.decoding.halving import quietest_place
from parley.engines.speech.recogniser import Hints, Hypothesis, Wrapper, confidence, first_words, within
from parley.engines.speech.types import MAX_CLIP, RATE, Word

# A clip stops abruptly if this many last samples have more than this share of its level.
EDGE = RATE // 40
LOUD_ABOVE = 0.18
FADE = RATE // 10
PADDING = 2 * RATE // 5  # of noise, at each cut edge
NOISE = np.random.RandomState(0).normal(0, 0.01, PADDING).astype(np.float32)  # beside speech at a level of 1
MIN_MISSED = RATE  # of speech without a word, to be worth a retry
MAX_RETRIES = 2
GUESS_BELOW = 0.5  # a word at the cut with less confidence is made up
UNSURE_BELOW = 0.6  # words with less mean confidence count as none
SURE_FROM = 0.75  # the mean confidence that a retry needs to be believed
CUT_WORD_SECONDS = 0.4  # a word that starts this near a cut may be only the start of one


@dataclass(frozen=True, slots=True)
class _Piece:
    """A stretch of a clip. Its positions and its words' times count from the clip's start."""

    clip: np.ndarray
    hints: Hints
    start: int
    end: int
    cut_start: bool = True  # and so to be softened
    cut_end: bool = True

    @classmethod
    def whole(cls, clip: np.ndarray, hints: Hints) -> "_Piece":
        """A turn that is merely trimmed close dies away by itself. That, and a cut start alone, are best left as is."""
        cut_end = hints.cut_end and bool(clip[-EDGE:].std() > LOUD_ABOVE * clip.std())
        return cls(clip, hints, 0, len(clip), cut_start=cut_end and hints.cut_start, cut_end=cut_end)

    @property
    def padding(self) -> int:
        return min(PADDING, (MAX_CLIP - (self.end - self.start)) // 2)

    def softened(self) -> np.ndarray:
        """Its samples, with each cut edge faded into noise."""
        samples = self.clip[self.start : self.end]
        if not self.cut_end:
            return samples
        noise = NOISE[: self.padding] * samples.std()
        fade = min(FADE, len(samples) // 8)
        ramp = np.linspace(0, 1, fade, dtype=np.float32)
        if self.cut_start:
            samples = np.concatenate([noise, samples[:fade] * ramp, samples[fade:]])
        return np.concatenate([samples[:-fade], samples[-fade:] * ramp[::-1], noise])

    def words(self, hypothesis: Hypothesis) -> list[Word]:
        """The softened piece's words, timed within the clip, without those that the model only guessed."""
        if not self.cut_end:
            return hypothesis.words
        first = self.start / RATE
        last = self.end / RATE
        leading_noise = self.padding if self.cut_start else 0
        moved = hypothesis.shifted(first - leading_noise / RATE).words
        words = self._before_guesses(within(moved, first, last))
        # Softened, even babble gets words.
        return [] if self._is_unsure(words) and self._has_speech(self.start, self.end) else words

    def missed(self, words: list[Word]) -> list["_Piece"]:
        """The parts to retry: gaps between sure words, or else all of it softened, or else its halves."""
        is_cut = self.hints.cut_start or self.hints.cut_end
        if words and not (is_cut and self._is_unsure(words)):
            starts = [self.start, *(round(word.end * RATE) for word in words)]
            ends = [*(round(word.start * RATE) for word in words), self.end]
            gaps = [(start, end) for start, end in zip(starts, ends, strict=True) if self._has_speech(start, end)]
            return [_Piece(self.clip, self.hints, start, end) for start, end in gaps]
        if not self._has_speech(self.start, self.end):
            return []
        if not self.cut_start:
            return [replace(self, cut_start=True, cut_end=True)]
        middle = self.start + quietest_place(self.clip[self.start : self.end])
        return [replace(self, end=middle), replace(self, start=middle)]

    def _has_speech(self, start: int, end: int) -> bool:
        if end - start < MIN_MISSED:
            return False
        overlaps = (min(end, last) - max(start, first) for first, last in self.hints.voiced)
        return sum(max(0, overlap) for overlap in overlaps) >= MIN_MISSED

    def _before_guesses(self, words: list[Word]) -> list[Word]:
        hotwords = self._hotwords_among(words)
        near_cut = self.end / RATE - CUT_WORD_SECONDS
        for number, word in enumerate(words[1:], 1):
            if word.start >= near_cut and word.confidence < GUESS_BELOW and word.bare not in hotwords:
                return first_words(words, number)
        return words

    def _is_unsure(self, words: list[Word]) -> bool:
        return confidence(words) < UNSURE_BELOW and not self._hotwords_among(words)

    def _hotwords_among(self, words: list[Word]) -> set[str]:
        """Those that spell a hotword. One that won by its bonus has a low confidence, and yet is no guess."""
        text = f" {' '.join(word.bare for word in words)} "
        phrases = (phrase.casefold() for phrase, _ in self.hints.hotwords)
        return {part for phrase in phrases if f" {phrase} " in text for part in phrase.split()}


class CutSpeech(Wrapper):
    def transcribe(self, clips: list[np.ndarray], hints: Sequence[Hints]) -> Pass[list[Hypothesis]]:
        pieces = [_Piece.whole(clip, clip_hints) for clip, clip_hints in zip(clips, hints, strict=True)]
        results = yield from self._transcribe_pieces(pieces, MAX_RETRIES)
        return [Hypothesis(words) for words in results]

    def _transcribe_pieces(self, pieces: list[_Piece], retries: int) -> Pass[list[list[Word]]]:
        clips = [piece.softened() for piece in pieces]
        hypotheses = yield from self.plain.transcribe(clips, [piece.hints for piece in pieces])
        results = [piece.words(hypothesis) for piece, hypothesis in zip(pieces, hypotheses, strict=True)]
        missed = [(number, part) for number, piece in enumerate(pieces) for part in piece.missed(results[number])]
        if missed and retries:
            retried = yield from self._transcribe_pieces([part for _, part in missed], retries - 1)
            for (number, part), words in zip(missed, retried, strict=True):
                if len(words) > 1 and confidence(words) >= SURE_FROM:  # of a mere noise it makes a "Yeah" or an "Mm"
                    results[number] = _spliced(results[number], words, part)
        return results


def _spliced(words: list[Word], found: list[Word], part: _Piece) -> list[Word]:
    """`found` in place of whatever `words` has in that part."""
    start = part.start / RATE
    end = part.end / RATE
    before = first_words(words, sum((word.start + word.end) / 2 <= start for word in words))
    after = [word for word in words[len(before) :] if (word.start + word.end) / 2 >= end]
    # Times are loose, so the part may have held some of a neighbouring word.
    if before and before[-1].bare == found[0].bare:
        found = found[1:]
    if after and after[0].bare == found[-1].bare:
        found = first_words(found, len(found) - 1)
    return [*within(before, 0, start), *found, *within(after, end, math.inf)]
