"""What the kernels are compiled for."""

import ctypes
import platform
import sys
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import numba
import numpy as np
from numba.core.codegen import get_host_cpu_features
from numba.core.registry import cpu_target

from parley.engines.kernels.cache import KernelCache

ARM = platform.machine().lower() in ("aarch64", "arm64")

# Linux's names for an Arm processor's list of features, and for the dot product's bit in it.
_AT_HWCAP = 16
_HWCAP_ASIMDDP = 1 << 20


def _has_arm_dot_product() -> bool:
    if ARM and sys.platform == "linux":
        return bool(ctypes.CDLL(None).getauxval(ctypes.c_ulong(_AT_HWCAP)) & _HWCAP_ASIMDDP)
    return ARM and sys.platform == "darwin"  # every Mac on Arm has it


# LLVM does not list this among the host's features, and cannot infer it for a processor whose name it does not know.
if numba.config.CPU_FEATURES is None and _has_arm_dot_product():
    numba.config.CPU_FEATURES = f"{get_host_cpu_features()},+dotprod".lstrip(",")

# The compiler is asked, since it keeps its features if Numba was used before. An instruction that it lacks aborts it.
_, _, _flags = cpu_target.target_context.codegen().magic_tuple()
FEATURES = {flag[1:] for flag in _flags.split(",") if flag.startswith("+")}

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
