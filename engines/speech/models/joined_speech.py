"""Hears the segments of a recording's window as one clip, so that each is the context of the others.

The silences between them are left out: given those too, Parakeet drops whole sentences.
"""

import bisect
import itertools
from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from parley.engines.runtime.compute import Pass
from parley.engines.speech.models.cut_speech import SURE_FROM
from parley.engines.speech.recogniser import Hints, Hypothesis, Wrapper, confidence, first_words, within
from parley.engines.speech.streaming.segmenter import MARGIN
from parley.engines.speech.types import MAX_SEGMENT_SAMPLES, RATE, Word

# A segment with less speech is mostly a noise. In a window it would be given the first words of the next one.
MIN_VOICED = RATE // 4


class JoinedSpeech(Wrapper):
    window_seconds = MAX_SEGMENT_SAMPLES / RATE  # 30 s measured no better, and would need larger graphs

    def transcribe(self, clips: list[np.ndarray], hints: Sequence[Hints]) -> Pass[list[Hypothesis]]:
        groups, noises = _grouped(hints)
        joined = [_joined([clips[i] for i in group], [hints[i] for i in group]) for group in groups]
        heard = yield from self.plain.transcribe([clip for clip, _ in joined], [each for _, each in joined])

        results: dict[int, Hypothesis] = {}
        missed = []
        for group, hypothesis in zip(groups, heard, strict=True):
            if len(group) == 1:
                results[group[0]] = hypothesis
                continue
            parts = _split(hypothesis.words, [len(clips[i]) for i in group], [hints[i] for i in group])
            results |= {i: Hypothesis(words) for i, words in zip(group, parts, strict=True)}
            missed += [i for i, words in zip(group, parts, strict=True) if not words]

        if alone := missed + noises:
            heard = yield from self.plain.transcribe([clips[i] for i in alone], [hints[i].undelivered() for i in alone])
            for i, hypothesis in zip(alone, heard, strict=True):
                is_believed = i in missed or confidence(hypothesis.words) >= SURE_FROM
                results[i] = hypothesis if is_believed else Hypothesis([])
        return [results[i] for i in range(len(clips))]


def _grouped(hints: Sequence[Hints]) -> tuple[list[list[int]], list[int]]:
    """By the clips' numbers: those that are heard together, and the likely noises among them."""
    starts = [i for i, each in enumerate(hints) if not (i and each.joined)]
    groups = []
    noises = []
    for start, end in itertools.pairwise([*starts, len(hints)]):
        window = range(start, end)
        speech = [i for i in window if sum(last - first for first, last in hints[i].voiced) >= MIN_VOICED]
        if speech:
            groups.append(speech)
            noises += [i for i in window if i not in speech]
        else:
            groups += [[i] for i in window]
    return groups, noises


def _joined(clips: list[np.ndarray], hints: list[Hints]) -> tuple[np.ndarray, Hints]:
    if len(clips) == 1:
        return clips[0], hints[0]
    starts = itertools.accumulate(map(len, clips), initial=0)
    voiced = tuple(span for each, start in zip(hints, starts, strict=False) for span in each.moved(start).voiced)
    return np.concatenate(clips), replace(hints[0].undelivered(), voiced=voiced, cut_end=hints[-1].cut_end)


def _split(words: list[Word], lengths: list[int], hints: list[Hints]) -> list[list[Word]]:
    """Each segment's words, timed from its own start."""
    bounds = [samples / RATE for samples in itertools.accumulate(lengths, initial=0)]
    starts = [word.start for word in words]
    cuts = [0]
    for end, each in zip(bounds[1:-1], hints, strict=False):
        # A first word is often written early, in the margin of the segment before it.
        early = 0 if each.cut_end else MARGIN / 2 / RATE
        cuts.append(max(cuts[-1], bisect.bisect_left(starts, end - early)))
    cuts.append(len(words))

    parts = []
    for (first, last), (start, end) in zip(itertools.pairwise(cuts), itertools.pairwise(bounds), strict=True):
        own = first_words(words[first:], last - first)
        parts.append(within(Hypothesis(own).shifted(-start).words, 0, end - start))
    return parts
