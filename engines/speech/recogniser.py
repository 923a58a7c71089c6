"""What a recogniser is, and how its tokens become words."""

import math
import re
from collections.abc import Container, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Protocol

import numpy as np
import transformers

from engines.compute import Pass
from engines.speech.paths import Decoded, Detour, Emission
from engines.speech.types import RATE, Rival, Word

# How much audio shares a pass. A CPU is at its full rate by then, and a longer pass would only delay its first results.
PASS_SECONDS = {"cpu": 12.0, "cuda": 300.0}
MOST_RIVALS = 6  # of one word


class Recogniser(Protocol):
    path: str
    pass_seconds: float

    def transcribe(self, clips: list[np.ndarray], with_rivals: Container[int] = ()) -> Pass[list[list[Word]]]:
        """The words of each clip of 16 kHz samples, timed from its start. Clips never affect each other.

        `with_rivals` has the numbers of the clips whose words should come with their rivals.
        """


class Speller:
    def __init__(self, pieces: list[bytes], frame_samples: int) -> None:
        """A piece that starts with a space starts a word."""
        self._pieces, self._frame_seconds = pieces, frame_samples / RATE

    @classmethod
    def load(cls, folder: Path, size: int, frame_samples: int) -> "Speller":
        tokenizer = transformers.AutoTokenizer.from_pretrained(folder)
        separator = getattr(tokenizer, "word_delimiter_token", None)

        def piece(name: str | None) -> bytes:
            if name and (byte := re.fullmatch(r"<0x([0-9A-F]{2})>", name)):
                return bytes.fromhex(byte[1])
            if not name or re.fullmatch(r"<.+>|\[[A-Z]+\]", name):  # control tokens, which not all mark as special
                return b""
            return b" " if name == separator else name.replace("▁", " ").encode()

        return cls([piece(name) for name in tokenizer.convert_ids_to_tokens(list(range(size)))], frame_samples)

    def words(self, decoded: Decoded, samples: int) -> list[Word]:
        groups: list[list[Emission]] = [[]]
        for emission in decoded.emissions:
            piece = self._pieces[emission.token]
            if piece.startswith(b" ") and groups[-1]:
                groups.append([])
            if piece.strip():
                groups[-1].append(emission)
        groups = [group for group in groups if group]
        limits = [*(group[0].frame * self._frame_seconds for group in groups[1:]), samples / RATE]
        words = [self._word(group, limit) for group, limit in zip(groups, limits, strict=False)]
        return self._with_rivals(words, decoded.detours) if words and decoded.detours else words

    def _with_rivals(self, words: list[Word], detours: Sequence[Detour]) -> list[Word]:
        best = [word.word for word in words]
        rivals: list[dict[tuple[int, tuple[str, ...]], float]] = [{} for _ in words]
        for detour in sorted(detours, key=lambda detour: detour.cost):
            other = b"".join(self._pieces[token] for token in detour.tokens).decode(errors="ignore").split()
            if other == best:
                continue
            # What differs, widened to one word of the best at least, so that an insertion has a word to belong to.
            first = _shared(best[:-1], other)
            last = _shared(best[:first:-1], other[first:][::-1])
            if len(rivals[first]) < MOST_RIVALS:
                rivals[first].setdefault(
                    (len(best) - first - last, tuple(other[first : len(other) - last])), detour.cost
                )
        return [
            replace(word, rivals=tuple(Rival(*rival, round(cost, 4)) for rival, cost in own.items()))
            for word, own in zip(words, rivals, strict=True)
        ]

    def _word(self, group: list[Emission], limit: float) -> Word:
        text = b"".join(self._pieces[emission.token] for emission in group).decode(errors="ignore").strip()
        # Punctuation is written some time after its word, and is no evidence about it.
        spoken = [emission for emission in group if self._pieces[emission.token].strip(b" .,?!:;")] or group
        end = (spoken[-1].frame + max(spoken[-1].frames, 1)) * self._frame_seconds
        confidence = math.exp(sum(emission.logprob for emission in spoken) / len(spoken))
        return Word(text, min(group[0].frame * self._frame_seconds, limit), min(end, limit), round(confidence, 4))


def _shared(one: list[str], other: list[str]) -> int:
    """How many words they begin with in common."""
    pairs = enumerate(zip(one, other, strict=False))
    return next((index for index, (mine, theirs) in pairs if mine != theirs), min(len(one), len(other)))
