"""What a recogniser is, and how its tokens become words."""

import math
import re
from collections.abc import Iterable
from pathlib import Path
from typing import NamedTuple, Protocol

import numpy as np
import transformers

from engines.compute import Pass
from engines.speech.audio import RATE
from engines.speech.types import Word

# How much audio shares a pass. A CPU is at its full rate by then, and a longer pass would only delay its first results.
PASS_SECONDS = {"cpu": 12.0, "cuda": 300.0}


class Recogniser(Protocol):
    path: str
    pass_seconds: float

    def transcribe(self, clips: list[np.ndarray]) -> Pass[list[list[Word]]]:
        """The words of each clip of 16 kHz samples, timed from its start. Clips never affect each other."""


class Emission(NamedTuple):
    token: int
    frame: int
    frames: int
    logprob: float


def collapse(tokens: np.ndarray, logprobs: np.ndarray, blank: int) -> list[Emission]:
    """CTC's rule, on each frame's best token: merge repeats and drop blanks."""
    starts = np.flatnonzero(np.diff(tokens, prepend=-1)).tolist()
    return [
        Emission(int(tokens[start]), start, end - start, float(logprobs[start:end].max()))
        for start, end in zip(starts, [*starts[1:], len(tokens)], strict=False)
        if tokens[start] != blank
    ]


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

    def words(self, emissions: Iterable[Emission], samples: int) -> list[Word]:
        groups: list[list[Emission]] = [[]]
        for emission in emissions:
            piece = self._pieces[emission.token]
            if piece.startswith(b" ") and groups[-1]:
                groups.append([])
            if piece.strip():
                groups[-1].append(emission)
        groups = [group for group in groups if group]
        limits = [*(group[0].frame * self._frame_seconds for group in groups[1:]), samples / RATE]
        return [self._word(group, limit) for group, limit in zip(groups, limits, strict=False)]

    def _word(self, group: list[Emission], limit: float) -> Word:
        text = b"".join(self._pieces[emission.token] for emission in group).decode(errors="ignore").strip()
        # Punctuation is written some time after its word, and is no evidence about it.
        spoken = [emission for emission in group if self._pieces[emission.token].strip(b" .,?!:;")] or group
        end = (spoken[-1].frame + max(spoken[-1].frames, 1)) * self._frame_seconds
        confidence = math.exp(sum(emission.logprob for emission in spoken) / len(spoken))
        return Word(text, min(group[0].frame * self._frame_seconds, limit), min(end, limit), round(confidence, 4))
