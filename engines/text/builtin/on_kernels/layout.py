"""The rows of a step, as the kernels take them."""

import numpy as np

from parley.engines.kernels.attention import RUN_ROWS, Rows
from parley.engines.text.builtin.groups import Chunk


def lay_out(chunks: list[Chunk]) -> tuple[Rows, list[int]]:
    """Where the rows belong, and those of them that need logits."""
    tables = np.zeros((len(chunks), max(len(chunk.blocks) for chunk in chunks)), np.int64)
    runs = []
    wanted: list[int] = []
    first_row = 0
    for sequence, chunk in enumerate(chunks):
        length = len(chunk.tokens)
        tables[sequence, : len(chunk.blocks)] = chunk.blocks
        for offset in range(0, length, RUN_ROWS):
            runs.append((sequence, first_row + offset, min(RUN_ROWS, length - offset), chunk.start + offset))
        first_row += length
        wanted += range(first_row - chunk.logits, first_row)
    return Rows(tables, np.array(runs)), wanted
