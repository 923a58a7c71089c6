"""Products of rows and a packed matrix."""

import numba
import numpy as np
import torch

from parley.engines.kernels import formats
from parley.engines.kernels.packing import (
    FACTOR_BYTES,
    MARGIN,
    allocate_inputs,
    encode,
    input_stride,
    pack,
    stretches_of,
)
from parley.engines.kernels.pointers import at
from parley.engines.kernels.target import PANEL, ROWS, kernel
from parley.engines.kernels.team import Member, assemble, join, new_team, size_of, take, take_row, taken
from parley.engines.kernels.tile import OVERWRITE, times_weights

BLOCK_WORDS = 64 << 10  # of inputs, which stay in a core's L2 cache while the panels stream past them
TASK_STEPS = 400_000  # rows times lines: about 0.1 ms
MAX_TASKS_PER_THREAD = 16


@kernel()
def multiply(member: Member, inputs: np.ndarray, matrix: np.ndarray, y: np.ndarray, accumulate: bool) -> None:
    """A team's stage: y = (or +=) encoded inputs @ matrix, with its bias. `y` is at least as wide as the panels."""
    rows = len(y)
    panels = len(matrix)
    depth, stretch_bytes = stretches_of(matrix)
    stride = input_stride(matrix)
    first_line = FACTOR_BYTES // matrix.itemsize

    # A task is a range of panels. It goes through the rows in blocks, each of which is a whole number of tiles.
    threads = size_of(member.team)
    steps = max(rows, ROWS) * (stride - MARGIN) * panels
    tasks = threads * min(MAX_TASKS_PER_THREAD, 1 + steps // (threads * TASK_STEPS))
    tiles = (rows + ROWS - 1) // ROWS
    blocks = min(tiles, 1 + rows * stride // BLOCK_WORDS)
    while take(member, tasks, np.int64(1)):
        task = taken(member)
        for block in range(blocks):
            first = tiles * block // blocks * ROWS
            end = min(rows, tiles * (block + 1) // blocks * ROWS)
            x = at(inputs, (first * stride + MARGIN,))
            for p in range(panels * task // tasks, panels * (task + 1) // tasks):
                panel = at(matrix, (p, first_line))
                out = at(y, (first, p * PANEL))
                times_weights(end - first, x, stride, panel, stretch_bytes, out, y.shape[1], depth, accumulate)


@kernel()
def project(
    member: Member, x: np.ndarray, inputs: np.ndarray, matrix: np.ndarray, y: np.ndarray, accumulate: bool
) -> None:
    """Encode the plain rows of `x` into `inputs`, and `multiply` them."""
    while take_row(member, len(x)):
        row = taken(member)
        encode(x[row], matrix, inputs, row)
    multiply(member, inputs, matrix, y, accumulate)


@kernel(parallel=True)
def _project_together(team: np.ndarray, x: np.ndarray, inputs: np.ndarray, matrix: np.ndarray, y: np.ndarray) -> None:
    for number in numba.prange(assemble(team)):
        join(team, np.int64(number))
        project(Member(team, np.int64(number)), x, inputs, matrix, y, OVERWRITE)


@kernel(allocates=True)
def product(team: np.ndarray, x: np.ndarray, matrix: np.ndarray) -> np.ndarray:
    """x @ matrix, with its bias, on all cores. The result is as wide as the panels."""
    y = np.empty((len(x), len(matrix) * PANEL), np.float32)
    _project_together(team, x, allocate_inputs(len(x), x.shape[1]), matrix, y)
    return y


class Linear:
    """A linear layer on float32 arrays. By default it keeps the weight's own precision."""

    def __init__(self, weight: torch.Tensor, bias: torch.Tensor | None = None, form: formats.Format | None = None):
        self.outputs, self.inputs = weight.flatten(1).shape
        self.matrix = pack(weight.flatten(1), bias, form or formats.exact(weight.dtype))

    def __call__(self, x: np.ndarray) -> np.ndarray:
        assert x.shape[1] == self.inputs
        x = np.require(x, np.float32, ("C", "W"))
        return product(new_team(), x, self.matrix)[:, : self.outputs]
