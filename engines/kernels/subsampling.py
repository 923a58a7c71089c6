"""A FastConformer's first layers: depthwise 3 x 3 convolutions of stride 2, over [time, band, channel]."""

import numba
import numpy as np

from parley.engines.kernels.rowwise import copy
from parley.engines.kernels.target import kernel

Convolution = tuple[np.ndarray, np.ndarray]  # weights as [3, 3, channel], and biases


@kernel()
def _halve_frame(
    x: np.ndarray, centre: int, weight: np.ndarray, bias: np.ndarray, frame: np.ndarray, padding: int = 1
) -> None:
    """One frame of output, from the three around `x[centre]`. An input of one channel feeds every output channel.

    `padding` is how many bands of zeros lie below the first.
    """
    times, bands, input_channels = x.shape
    for band in range(len(frame)):
        out = frame[band]
        lowest = 2 * band - padding
        copy(bias, out)
        for i in range(max(0, centre - 1), min(times, centre + 2)):
            for j in range(max(0, lowest), min(bands, lowest + 3)):
                source = x[i, j]
                taps = weight[i - centre + 1, j - lowest]
                if input_channels == 1:
                    value = source[0]
                    for c in range(len(out)):
                        out[c] += value * taps[c]
                else:
                    for c in range(len(out)):
                        out[c] += source[c] * taps[c]


@kernel()
def _quarter_frame(
    x: np.ndarray, t: int, first: Convolution, second: Convolution, between: np.ndarray, out: np.ndarray
) -> None:
    """Frame `t` after two convolutions. `between` has room for the three frames that it needs from the first."""
    start = max(0, 2 * t - 1)
    end = min((len(x) + 1) // 2, 2 * t + 2)
    for i in range(start, end):
        frame = between[i - start]
        _halve_frame(x, 2 * i, first[0], first[1], frame)
        for band in range(len(frame)):
            row = frame[band]
            for c in range(len(row)):
                row[c] = np.float32(0) if row[c] < 0 else row[c]
    _halve_frame(between[: end - start], 2 * t - start, second[0], second[1], out)


@kernel(allocates=True)
def halve(x: np.ndarray, weight: np.ndarray, bias: np.ndarray) -> np.ndarray:
    """One convolution, which halves both time and bands."""
    y = np.empty(((len(x) + 1) // 2, (x.shape[1] + 1) // 2, len(bias)), np.float32)
    for t in range(len(y)):
        _halve_frame(x, 2 * t, weight, bias, y[t])
    return y


@kernel(allocates=True)
def halve_causally(x: np.ndarray, weight: np.ndarray, bias: np.ndarray) -> np.ndarray:
    """As a cache-aware model does: `x` begins with the past that it needs, and two bands are padded below."""
    y = np.empty((len(x) // 2, x.shape[1] // 2 + 1, len(bias)), np.float32)
    for t in range(len(y)):
        _halve_frame(x, 2 * t + 1, weight, bias, y[t], np.int64(2))
    return y


@kernel(parallel=True)
def _quarter_together(
    x: np.ndarray,
    weight: np.ndarray,
    bias: np.ndarray,
    weight2: np.ndarray,
    bias2: np.ndarray,
    between: np.ndarray,
    y: np.ndarray,
) -> None:
    threads = len(between)
    for number in numba.prange(threads):
        thread = np.int64(number)
        for t in range(len(y) * thread // threads, len(y) * (thread + 1) // threads):
            _quarter_frame(x, t, (weight, bias), (weight2, bias2), between[thread], y[t])


def quarter(x: np.ndarray, weight: np.ndarray, bias: np.ndarray, weight2: np.ndarray, bias2: np.ndarray) -> np.ndarray:
    """Two convolutions with a ReLU between. The first one's output is 3 MB a second, so it is never kept whole."""
    y = np.empty(((len(x) + 3) // 4, (x.shape[1] + 3) // 4, len(bias)), np.float32)
    # Allocated here, since an error on one of the pool's threads would not reach the caller.
    between = np.empty((numba.get_num_threads(), 3, (x.shape[1] + 1) // 2, len(bias)), np.float32)
    _quarter_together(x, weight, bias, weight2, bias2, between, y)
    return y
