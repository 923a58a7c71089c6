"""What a recogniser is, and how its tokens become words."""

import functools
import itertools
import math
import re
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from statistics import fmean
from typing import NamedTuple, Protocol

import numpy as np
import transformers
from tokenizers import decoders
from transformers.convert_slow_tokenizer import bytes_to_unicode

from parley.engines.runtime.compute import Pass
from parley.engines.speech.chunked.slots import Hearing
from parley.engines.speech.decoding.hotwords import ClipScorer, Spotter, names_in
from parley.engines.speech.decoding.languages import Alphabet
from parley.engines.speech.decoding.loops import without_loops
from parley.engines.speech.decoding.paths import AlternativePath, Decoded, Emission
from parley.engines.speech.decoding.unspaced import word_starts
from parley.engines.speech.types import RATE, Alternative, Hotwords, Span, Word

# How much audio shares a pass. A CPU is at its full rate by then, and a longer pass would only delay its first results.
PASS_SECONDS = {"cpu": 12.0, "cuda": 300.0}
MAX_WORD_ALTERNATIVES = 6


def _ignore(_hypothesis: "Hypothesis") -> None:
    pass


@dataclass(frozen=True, slots=True)
class Hints:
    """What a recogniser is told about a clip, besides its samples."""

    language: str | None = None  # asked for, or else the last that the stream spoke
    strict: bool = False  # the language was asked for, so the words keep to its script
    script: str | None = None  # that the words keep to, whatever the language
    hotwords: Hotwords = ()
    prompt: str = ""
    alternatives: bool = False  # words come with their alternatives
    final: bool = True  # False for the window of a partial
    lead: int = 0  # samples at the clip's start that are only context
    joined: bool = False  # it shares a window with the clip before it
    narrowband: bool = False  # it was sent at the telephone's rate. Other clips may be narrowband too
    # What the detector made of a segment.
    voiced: tuple[Span, ...] = ()  # from the clip's start
    cut_start: bool = False  # it begins in running speech
    cut_end: bool = False  # it ends in running speech
    # For a recogniser that streams.
    hearing: Hearing | None = None  # what it has heard of the clip's segment
    live: bool = False  # a caller is waiting, so it shares its steps with others who are
    skipped: int | None = None  # for a partial: how many of the segment's first samples the clip lacks
    # For the clip's result, if the rest of the pass will take longer. Only the outermost recogniser may call it.
    deliver: Callable[["Hypothesis"], None] = field(default=_ignore, compare=False)

    def moved(self, samples: int) -> "Hints":
        """For the same speech, this much later in its clip."""
        if not (samples and self.voiced):
            return self
        return replace(self, voiced=tuple((start + samples, end + samples) for start, end in self.voiced))

    def undelivered(self) -> "Hints":
        """For a result that is not the clip's last, and so must not be delivered."""
        return replace(self, deliver=_ignore)


class Hypothesis(NamedTuple):
    """What a recogniser makes of a clip."""

    words: list[Word]  # timed from the clip's start
    language: str | None = None

    def shifted(self, seconds: float) -> "Hypothesis":
        """With every word this much later, and none before 0."""
        if not seconds:
            return self
        words = [word.timed(max(0, word.start + seconds), max(0, word.end + seconds)) for word in self.words]
        return Hypothesis(words, self.language)


class Recogniser(Protocol):
    path: str  # what it runs on, as the status reports it
    pass_seconds: float  # how much audio to give it in one call
    context_seconds: float  # how much of the audio before a segment it wants
    window_seconds: float  # how much of a recording's speech it hears as one
    languages: frozenset[str]
    detects_language: bool  # it reports the language, and should be given that with a stream's next clip

    def transcribe(self, clips: list[np.ndarray], hints: Sequence[Hints]) -> Pass[list[Hypothesis]]:
        """Each clip is samples at 16 kHz. Clips never affect each other, unless they are `joined`."""


class Wrapper:
    """The base of a recogniser that improves on another."""

    context_seconds = 0.0
    window_seconds = 0.0

    def __init__(self, recogniser: Recogniser) -> None:
        self.plain = recogniser
        self.path = recogniser.path
        self.pass_seconds = recogniser.pass_seconds
        self.languages = recogniser.languages
        self.detects_language = recogniser.detects_language


def confidence(words: list[Word]) -> float:
    return fmean(word.confidence for word in words) if words else 0.0


def within(words: list[Word], first: float, last: float) -> list[Word]:
    """With their times clamped to this range."""

    def clamped(time: float) -> float:
        return min(max(time, first), last)

    return [word.timed(clamped(word.start), clamped(word.end)) for word in words]


def first_words(words: list[Word], count: int) -> list[Word]:
    """The first `count` words, without the alternatives that reach past them."""
    kept = []
    for number, word in enumerate(words[:count]):
        alternatives = tuple(alternative for alternative in word.alternatives if number + alternative.replaces <= count)
        kept.append(replace(word, alternatives=alternatives))
    return kept


def with_alternatives(hints: Sequence[Hints]) -> set[int]:
    """The numbers of the clips that want them."""
    return {number for number, clip_hints in enumerate(hints) if clip_hints.alternatives}


class Speller:
    """Makes timed words of a model's tokens."""

    def __init__(self, pieces: list[bytes], frame_samples: int) -> None:
        """`pieces` is the text of each token. One that starts with a space starts a word."""
        self._pieces = pieces
        self._frame_seconds = frame_samples / RATE
        self.alphabet = Alphabet(pieces)

    @classmethod
    def load(cls, folder: Path, size: int, frame_samples: int) -> "Speller":
        """For the first `size` tokens of the tokenizer in `folder`."""
        tokenizer = transformers.AutoTokenizer.from_pretrained(folder)
        separator = getattr(tokenizer, "word_delimiter_token", None)
        backend = getattr(tokenizer, "backend_tokenizer", None)
        is_byte_level = isinstance(getattr(backend, "decoder", None), decoders.ByteLevel)
        byte_of = {character: byte for byte, character in bytes_to_unicode().items()}

        def piece(name: str | None) -> bytes:
            if not name:
                return b""
            if match := re.fullmatch(r"<0x([0-9A-F]{2})>", name):
                return bytes.fromhex(match[1])
            if re.fullmatch(r"<.+>|\[[A-Z]+\]", name):  # control tokens, which not all mark as special
                return b""
            if is_byte_level:
                return bytes(byte_of[character] for character in name)
            return b" " if name == separator else name.replace("▁", " ").encode()

        names = tokenizer.convert_ids_to_tokens(list(range(size)))
        return cls([piece(name) for name in names], frame_samples)

    @functools.cached_property
    def _spotter(self) -> Spotter:
        return Spotter(self._pieces)

    def biases(self, hints: Sequence[Hints]) -> np.ndarray:
        """[clip, token], to add to logits. They keep each clip to its script, or to its language's."""
        return np.stack([self.alphabet.bias(each.language if each.strict else None, each.script) for each in hints])

    def finish(
        self,
        decoded: list[Decoded],
        clips: list[np.ndarray],
        hints: Sequence[Hints],
        scorer_for: Callable[[int], ClipScorer],
    ) -> Pass[list[Hypothesis]]:
        """From greedy paths to words. A clip with hotwords is searched again, through the scorer for its number."""
        results = []
        for number, (path, clip) in enumerate(zip(decoded, clips, strict=True)):
            hotwords = hints[number].hotwords + names_in(hints[number].prompt)
            if hotwords:
                emissions = yield from self._spotter.search(scorer_for(number), hotwords)
                if _tokens(emissions) != _tokens(path.emissions):
                    path = path._replace(emissions=emissions)
            results.append(Hypothesis(self.words(path, len(clip), may_loop=True)))
        return results

    def text(self, emissions: list[Emission]) -> str:
        return self._bytes(_tokens(emissions)).decode(errors="replace")

    def words(self, decoded: Decoded, samples: int, may_loop: bool = False) -> list[Word]:
        """The words of a clip that has this many samples."""
        groups: list[list[Emission]] = [[]]
        for emission in decoded.emissions:
            piece = self._pieces[emission.token]
            if piece.startswith(b" ") and groups[-1]:
                groups.append([])
            if piece.strip():
                groups[-1].append(emission)
        spaced = [group for group in groups if group]
        groups = []
        attached: list[bool] = []
        for group in spaced:
            starts = word_starts([self._pieces[emission.token] for emission in group])
            groups += [group[start:end] for start, end in itertools.pairwise([*starts, len(group)])]
            attached += map(bool, starts)

        # No word lasts past the start of the next, or past the clip's end.
        limits = [group[0].frame * self._frame_seconds for group in groups[1:]]
        limits.append(samples / RATE)
        words = list(map(self._word, groups, limits, attached))
        if words and decoded.alternatives and not any(attached):  # alternatives are split at spaces
            words = self._with_alternatives(words, decoded.alternatives)
        return without_loops(words, self._frame_seconds) if may_loop else words

    def _bytes(self, tokens: list[int]) -> bytes:
        return b"".join(self._pieces[token] for token in tokens)

    def _word(self, group: list[Emission], limit: float, attached: bool) -> Word:
        text = self._bytes(_tokens(group)).decode(errors="ignore").strip()
        # Punctuation is written some time after its word, and is no evidence about it.
        spoken = [emission for emission in group if self._pieces[emission.token].strip(b" .,?!:;")] or group
        start = group[0].frame * self._frame_seconds
        end = (spoken[-1].frame + max(spoken[-1].frames, 1)) * self._frame_seconds
        confidence = math.exp(sum(emission.logprob for emission in spoken) / len(spoken))
        return Word(text, min(start, limit), min(end, limit), round(confidence, 4), attached=attached)

    def _with_alternatives(self, words: list[Word], paths: Sequence[AlternativePath]) -> list[Word]:
        """Attaches each path to the first word at which it differs from the best."""
        best = [word.word for word in words]
        costs: list[dict[tuple[int, tuple[str, ...]], float]] = [{} for _ in words]
        for path in sorted(paths, key=lambda path: path.cost):
            other = self._bytes(path.tokens).decode(errors="ignore").split()
            if other == best:
                continue
            # What differs, widened to one word of the best at least, so that an insertion has a word to belong to.
            prefix = _common_prefix(best[:-1], other)
            suffix = _common_prefix(best[prefix + 1 :][::-1], other[prefix:][::-1])
            replaces = len(best) - prefix - suffix
            replacement = tuple(other[prefix : len(other) - suffix])
            if len(costs[prefix]) < MAX_WORD_ALTERNATIVES:
                costs[prefix].setdefault((replaces, replacement), path.cost)

        results = []
        for word, word_costs in zip(words, costs, strict=True):
            alternatives = tuple(Alternative(*change, round(cost, 4)) for change, cost in word_costs.items())
            results.append(replace(word, alternatives=alternatives))
        return results


def _tokens(emissions: list[Emission]) -> list[int]:
    return [emission.token for emission in emissions]


def _common_prefix(one: list[str], other: list[str]) -> int:
    """How many words they begin with in common."""
    for index, (mine, theirs) in enumerate(zip(one, other, strict=False)):
        if mine != theirs:
            return index
    return min(len(one), len(other))
