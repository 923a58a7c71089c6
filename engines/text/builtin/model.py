"""What the built-in engine needs of a model."""

from typing import Protocol

import numpy as np

from parley.engines.runtime.compute import Pass
from parley.engines.text.builtin.groups import Chunk


class Model(Protocol):
    path: str
    block_bytes: int
    mapped_bytes: int  # of its weights, that every step reads from a mapped file

    def allocate(self, blocks: int) -> None:
        """Make the key-value cache, once."""

    def copy_blocks(self, sources: list[int], targets: list[int]) -> None: ...

    def forward(self, chunks: list[Chunk]) -> Pass[np.ndarray]:
        """Write the chunks' keys and values, and return the float32 logits that they ask for. Safe to repeat."""
