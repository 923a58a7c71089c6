"""What the kernels are compiled for."""

import platform
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import numba
import numpy as np
from numba.core.codegen import get_host_cpu_features

from parley.engines.kernels.cache import KernelCache

_flags = get_host_cpu_features() if numba.config.CPU_FEATURES is None else numba.config.CPU_FEATURES
FEATURES = {flag[1:] for flag in _flags.split(",") if flag.startswith("+")}

ARM = platform.machine().lower() in ("aarch64", "arm64")
SUPPORTED = ARM or {"avx2", "fma", "f16c"} <= FEATURES
AVX512 = {"avx512f", "avx512bw"} <= FEATURES

LANES = 16 if AVX512 else 8  # float32 numbers in a vector
PANEL = 2 * LANES  # outputs that a tile computes for each row
# The rows of a tile, whose 2 x ROWS vectors of sums must stay in registers. On NEON a vector takes two of its 32.
ROWS = 12 if AVX512 else 6


# Numba turns nested OpenMP on for the thread that starts its pool, and torch's attention is then twenty times slower
# on that thread. So a spare thread starts it.
with ThreadPoolExecutor(1) as _spare:
    _spare.submit(numba.get_num_threads).result()


def kernel(allocates: bool = False, **options: Any) -> Callable[[Callable[..., Any]], Any]:
    """Compile a function on first use, keep it on disk, and run it without the GIL.

    Unless it allocates, it counts no references: threads would fight over the counts of the arrays that they share.
    """
    # What is not stated, a kernel inherits from whichever caller compiles it first.
    options = {"fastmath": False, "_nrt": allocates or "parallel" in options, "no_cfunc_wrapper": True} | options

    def compile_lazily(function: Callable[..., Any]) -> Any:
        dispatcher = numba.njit(nogil=True, error_model="numpy", **options)(function)
        dispatcher._cache = KernelCache(function)
        return dispatcher

    return compile_lazily


def aligned_zeros(shape: tuple[int, ...], dtype: type = np.float32) -> np.ndarray:
    """An array that starts on a cache line. Its pages cost memory only once they are written."""
    size = int(np.prod(shape)) * np.dtype(dtype).itemsize
    raw = np.zeros(size + 64, np.uint8)
    start = -raw.ctypes.data % 64
    return raw[start : start + size].view(dtype).reshape(shape)
