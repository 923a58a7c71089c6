"""The processor's limits: memory's bandwidth, and the arithmetic of each format."""

import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor

import numba
import numpy as np
import torch

from parley.engines.kernels.formats import FLOAT32, Format
from parley.engines.kernels.linear import Linear
from parley.engines.kernels.packing import FACTOR_BYTES, MARGIN, pack, stretches_of
from parley.engines.kernels.pointers import at
from parley.engines.kernels.target import PANEL, ROWS, aligned_zeros
from parley.engines.kernels.tile import times_weights

DEPTH = 192
REPEATS = 100_000


def bytes_per_second(threads: int) -> float:
    """Reading a gigabyte, by the faster of a plain loop and a product with one row."""
    linear = Linear(torch.ones(1 << 16, 4096), form=FLOAT32)
    row = np.ones((1, 4096), np.float32)
    parts = np.array_split(linear.matrix.view(np.int32), threads)
    with ThreadPoolExecutor(threads) as pool:
        loop_seconds = _best(lambda: list(pool.map(np.max, parts)))
        product_seconds = _best(lambda: linear(row))
    return linear.matrix.nbytes / min(loop_seconds, product_seconds)


def operations_per_second(form: Format, threads: int) -> float:
    """Multiplications and additions in this format, with everything in each core's first cache."""
    matrix = pack(torch.ones(PANEL, DEPTH), None, form)
    with ThreadPoolExecutor(threads) as pool:
        buffers = [aligned_zeros((2, ROWS, MARGIN + DEPTH)) for _ in range(threads)]
        seconds = _best(lambda: list(pool.map(lambda pair: _spin(matrix, *pair), buffers)))
    return 2 * threads * REPEATS * ROWS * DEPTH * PANEL / seconds


@numba.njit(nogil=True)
def _spin(matrix: np.ndarray, x: np.ndarray, y: np.ndarray) -> None:
    depth, stretch_bytes = stretches_of(matrix)
    rows, stride = x.shape
    inputs = at(x, (0, MARGIN))
    panel = at(matrix, (0, FACTOR_BYTES // matrix.itemsize))
    out = at(y, (0, 0))
    for _ in range(REPEATS):
        times_weights(rows, inputs, stride, panel, stretch_bytes, out, stride, depth, np.bool_(True))


def _best(work: Callable[[], object]) -> float:
    times = []
    for _ in range(6):
        began = time.perf_counter()
        work()
        times.append(time.perf_counter() - began)
    return min(times)
