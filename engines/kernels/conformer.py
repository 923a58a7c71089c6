"""The parts of a FastConformer that look across frames. Segments lie end to end in the rows, and never mix."""

import numba
import numpy as np

from engines.kernels.linear import padded
from engines.kernels.rowwise import sigmoid, softmax
from engines.kernels.target import PANEL, ROWS, kernel
from engines.kernels.tile import at, times_panel


@kernel()
def halve(x: np.ndarray, weight: np.ndarray, bias: np.ndarray) -> np.ndarray:
    """A depthwise 3 x 3 convolution of stride 2 over [time, band, channel]. One channel in serves all of them."""
    times, bands, inputs = x.shape
    y = np.empty(((times + 1) // 2, (bands + 1) // 2, len(bias)), np.float32)
    for t in range(y.shape[0]):
        for b in range(y.shape[1]):
            out = y[t, b]
            for c in range(len(out)):
                out[c] = bias[c]
            for i in range(max(0, 2 * t - 1), min(times, 2 * t + 2)):
                for j in range(max(0, 2 * b - 1), min(bands, 2 * b + 2)):
                    source, taps = x[i, j], weight[i - 2 * t + 1, j - 2 * b + 1]
                    if inputs == 1:
                        value = source[0]
                        for c in range(len(out)):
                            out[c] += value * taps[c]
                    else:
                        for c in range(len(out)):
                            out[c] += source[c] * taps[c]
    return y


@kernel()
def gated_convolution(x: np.ndarray, weight: np.ndarray, bias: np.ndarray, bounds: np.ndarray) -> np.ndarray:
    """GLU, then a depthwise convolution over time with `weight` as [tap, channel]. Overwrites `x`."""
    taps, width = weight.shape
    for r in range(len(x)):
        value, gate = x[r], x[r, width:]
        for c in range(width):
            value[c] *= sigmoid(gate[c])
    y = np.empty((len(x), width), np.float32)
    for segment in range(len(bounds) - 1):
        start, stop = bounds[segment], bounds[segment + 1]
        for r in range(start, stop):
            out = y[r]
            for c in range(width):
                out[c] = bias[c]
            for other in range(max(start, r - taps // 2), min(stop, r + taps // 2 + 1)):
                source, tap = x[other], weight[other - r + taps // 2]
                for c in range(width):
                    out[c] += source[c] * tap[c]
    return y


@kernel()
def _attend_head(
    qkv: np.ndarray, head: int, content_bias: np.ndarray, place_bias: np.ndarray, places: np.ndarray, out: np.ndarray
) -> None:
    frames, width, size = len(qkv), out.shape[1], len(content_bias)
    span, scale, here = padded(frames), np.float32(size**-0.5), len(places) * PANEL // 2

    keys = np.zeros((span // PANEL, size, PANEL), np.float32)
    for frame in range(frames):
        key = qkv[frame, width + head * size :]
        for i in range(size):
            keys[frame // PANEL, i, frame % PANEL] = key[i]

    for_content, for_place = np.empty((ROWS, size), np.float32), np.empty((ROWS, size), np.float32)
    scores, by_place = np.empty((ROWS, span), np.float32), np.empty((ROWS, span + 2 * PANEL), np.float32)
    for first in range(0, frames, ROWS):
        count = min(ROWS, frames - first)
        for r in range(count):
            query = qkv[first + r, head * size :]
            for i in range(size):
                for_content[r, i] = (query[i] + content_bias[i]) * scale
                for_place[r, i] = (query[i] + place_bias[i]) * scale

        for p in range(len(keys)):
            target = at(scores, (0, p * PANEL))
            times_panel(count, at(for_content, (0, 0)), size, at(keys, (p, 0, 0)), PANEL, target, span, size, False)
        # Only the panels that hold the distances from these queries to the segment's frames.
        nearest = (here - (first + count - 1)) // PANEL
        for p in range(nearest, (here - first + frames - 1) // PANEL + 1):
            target, stride = at(by_place, (0, (p - nearest) * PANEL)), by_place.shape[1]
            times_panel(count, at(for_place, (0, 0)), size, at(places, (p, 0, 0)), PANEL, target, stride, size, False)

        for r in range(count):
            row, shifted = scores[r, :frames], by_place[r, here - (first + r) - nearest * PANEL :]
            for j in range(frames):
                row[j] += shifted[j]
            softmax(row)
        for column in range(head * size, (head + 1) * size, PANEL):
            values, target = at(qkv, (0, 2 * width + column)), at(out, (first, column))
            times_panel(count, at(scores, (0, 0)), span, values, qkv.shape[1], target, width, frames, False)


@kernel(parallel=True)
def relative_attention(
    qkv: np.ndarray,
    content_bias: np.ndarray,
    place_bias: np.ndarray,
    places: np.ndarray,
    bounds: np.ndarray,
    out: np.ndarray,
) -> None:
    """Transformer-XL attention. The head size is a multiple of PANEL.

    `places` holds, for each head, the projected position of every offset from query to key as panels, with
    offset 0 in the middle. No segment may be longer than half of them.
    """
    for head in numba.prange(len(places)):
        for segment in range(len(bounds) - 1):
            start, stop = bounds[segment], bounds[segment + 1]
            _attend_head(
                qkv[start:stop], np.int64(head), content_bias[head], place_bias[head], places[head], out[start:stop]
            )
