"""How long a model's step takes on this machine, by its number of rows."""

import timeit
from dataclasses import dataclass

from parley.engines.runtime.compute import finish
from parley.engines.text.blocks import BLOCK_TOKENS
from parley.engines.text.builtin.groups import Chunk, Group
from parley.engines.text.builtin.model import Model

TIMINGS = 3  # of which the shortest counts
OVERLAP = 1.5  # the two times add up as a norm of this order: 1 would be their sum, and infinity the longer one


@dataclass(frozen=True, slots=True)
class StepCost:
    """Reading the weights and multiplying by them overlap, so the first few rows are cheap."""

    reading_seconds: float
    row_seconds: float

    def seconds(self, rows: int) -> float:
        return (self.reading_seconds**OVERLAP + (rows * self.row_seconds) ** OVERLAP) ** (1 / OVERLAP)

    @classmethod
    def measure(cls, model: Model, context_length: int) -> "StepCost":
        """It writes to the cache's first block, so it comes before any request."""
        many = max(2, min(BLOCK_TOKENS, context_length))
        one_row = _time(model, 1)
        many_rows = max(_time(model, many), 1.5 * one_row)  # so that noise never makes rows look free
        row_seconds = ((many_rows**OVERLAP - one_row**OVERLAP) / (many**OVERLAP - 1)) ** (1 / OVERLAP)
        return cls(one_row, row_seconds)


def _time(model: Model, rows: int) -> float:
    chunk = Chunk(Group(None, [], rows), 0, tokens=[0] * rows, start=0, blocks=[0], logits=rows)
    return min(timeit.repeat(lambda: finish(model.forward([chunk])), repeat=TIMINGS, number=1))
