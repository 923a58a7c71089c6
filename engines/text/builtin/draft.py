"""Guessing with a small model that has the same tokenizer."""

from dataclasses import replace

import numpy as np

from parley.engines.runtime.compute import Pass
from parley.engines.text.blocks import BLOCK_TOKENS, blocks_for
from parley.engines.text.builtin.groups import Chunk
from parley.engines.text.builtin.model import Model
from parley.engines.text.builtin.step_cost import StepCost


class Draft:
    """Its cache has the same blocks as the large model's, so it shares that one's prefixes and needs no scheduler.

    It reads a sequence only when it is asked to guess, so it keeps count of how much of each block it has filled.
    """

    def __init__(self, model: Model, cost: StepCost, blocks: int, context_length: int, vocabulary_size: int) -> None:
        """`vocabulary_size` is how many tokens both models have: either may be padded beyond its tokenizer."""
        self.cost = cost
        self.context_length = context_length
        self._model = model
        self._vocabulary_size = vocabulary_size
        self._filled = [0] * blocks

    def forget(self, chunk: Chunk) -> None:
        """Call this for each chunk of the large model: what the blocks held from its start on is out of date."""
        index, slot = divmod(chunk.start, BLOCK_TOKENS)
        first, *later = chunk.blocks[index:]
        self._filled[first] = 0 if chunk.copy else min(self._filled[first], slot)
        for block in later:
            self._filled[block] = 0

    def tokens_read(self, blocks: list[int]) -> int:
        """How far it has come in the sequence that these blocks hold."""
        for index, block in enumerate(blocks):
            if self._filled[block] < BLOCK_TOKENS:
                return index * BLOCK_TOKENS + self._filled[block]
        return len(blocks) * BLOCK_TOKENS

    def read(self, chunks: list[Chunk]) -> Pass[list[tuple[int, float]]]:
        """For each chunk that asks for logits, the likeliest next token and its probability."""
        last_token = self._vocabulary_size - 1
        readable = [replace(chunk, tokens=[min(token, last_token) for token in chunk.tokens]) for chunk in chunks]
        logits = yield from self._model.forward(readable)
        for chunk in chunks:
            for index in range(chunk.start // BLOCK_TOKENS, blocks_for(chunk.end)):
                self._filled[chunk.blocks[index]] = min(BLOCK_TOKENS, chunk.end - index * BLOCK_TOKENS)
        return [_likeliest(row[: self._vocabulary_size]) for row in logits]


def _likeliest(logits: np.ndarray) -> tuple[int, float]:
    token = int(logits.argmax())
    if not np.isfinite(logits[token]):
        return token, 0.0
    return token, 1 / float(np.exp(logits - logits[token]).sum())
