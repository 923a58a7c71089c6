"""What a streaming model is: a network that takes one chunk for each of many slots."""

from typing import Any, NamedTuple, Protocol

import numpy as np

from parley.engines.runtime.compute import Pass
from parley.engines.speech.chunked.geometry import Chunking
from parley.engines.speech.decoding.hotwords import ClipScorer
from parley.engines.speech.decoding.paths import Decoded, Path


class Row(NamedTuple):
    """One chunk of a step."""

    slot: int
    start: int  # the number of its first frame
    window: np.ndarray  # its samples
    prompt: int  # names the language, if the model takes that
    bias: np.ndarray  # to add to the tokens' logits
    is_whole: bool  # if not, it was filled up with silence, and the slot's next chunk starts where this one does


class ChunkModel(Protocol):
    path: str
    chunking: Chunking
    slots: int
    slot_bytes: int
    max_rows: int  # of a step

    def wipe(self, slot: int) -> None: ...

    def hear(self, rows: list[Row]) -> Pass[list[Path]]:
        """Each row's steps, with frames counted from its chunk's start. After a failure it may be called again."""

    def encoded(self, slot: int, frames: int) -> Any:
        """A copy of the slot's first frames, as the decoder takes them."""

    def decode(self, encoded: Any, bias: np.ndarray, alternatives: bool) -> Pass[tuple[Decoded, ClipScorer]]:
        """All of a segment again, for its alternatives and its hotwords. The encoder has no part in it."""


def ring_frames(config: Any, chunking: Chunking) -> int:
    """How many frames a chunk attends to: its own, and the whole chunks that fit the encoder's window."""
    return ((config.sliding_window - 1) // chunking.frames + 1) * chunking.frames
