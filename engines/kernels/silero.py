"""Silero's voice detector for many streams at once, from their bytes to a score for each frame.

It has two stages. Blocks of frames are decoded, resampled and convolved into features. Groups of streams then step
through the LSTM together. Each product goes through the register tile, so a frame's bits depend on no other stream.
"""

from typing import Any, NamedTuple

import numba
import numpy as np
from numba import float32

from parley.engines.kernels.pointers import at
from parley.engines.kernels.resampling import Resampler, resample_chunk
from parley.engines.kernels.rowwise import ANY_ORDER, copy, lstm_cell, sigmoid
from parley.engines.kernels.target import PANEL, kernel
from parley.engines.kernels.team import Member, assemble, join, take, taken
from parley.engines.kernels.tile import ACCUMULATE, OVERWRITE, times_panel

FRAME = 512  # samples
CONTEXT = 64  # samples before a frame, and as many mirrored after it
WINDOW = 256  # of one spectrum
HOP = 128
STEPS = 4  # spectra in a frame
BINS = WINDOW // 2 + 1
SIZE = 128  # of the features, and of the LSTM

# A window's symmetries fold it into four parts of a quarter of its length, which saves 3/4 of the transform.
QUARTER = WINDOW // 4
EVEN_REAL, EVEN_IMAGINARY, ODD_REAL, ODD_IMAGINARY = range(4)  # of the bins that each part gives

BLOCK = 24  # frames or streams in a task: a whole number of tiles
ROW = 528  # floats for one frame's values in any layer

# The columns of the table of streams.
DATA_START, DATA_END, ORIGIN, POSITION, FRAMES = range(5)


class Layer(NamedTuple):
    panels: np.ndarray  # from `as_panels`
    bias: np.ndarray


class Network(NamedTuple):
    """A spectrum's bins are in the order: even, odd, and the last. A convolution's inputs are [tap, channel]."""

    window: np.ndarray  # one longer than WINDOW
    bases: np.ndarray  # [part, panel, QUARTER + 1, PANEL]
    last_basis: np.ndarray  # of the last bin, which fits no panel
    convolutions: tuple[Layer, ...]
    strides: np.ndarray
    gates: Layer  # from the features and the hidden state side by side
    output: np.ndarray
    output_bias: float
    comfort_noise: np.ndarray  # in place of a dead frame
    dead_below: float
    deaf_from: int  # the position from which frames are replaced


class Scratch(NamedTuple):
    """Each array has a part for each member of the team."""

    inputs: np.ndarray  # the resampler's
    samples: np.ndarray  # of one frame
    folded: np.ndarray  # [part, spectrum, QUARTER + 1 or more]
    parts: np.ndarray  # [part, spectrum, QUARTER]
    layers: np.ndarray  # [2, BLOCK, ROW]: a layer's inputs and its outputs


class Batch(NamedTuple):
    resampler: Resampler
    data: np.ndarray  # all streams' bytes
    streams: np.ndarray  # the table
    bounds: np.ndarray  # where each stream's frames start, and where the last one's end
    owners: np.ndarray  # each frame's stream
    before: np.ndarray  # [stream, hidden and cell]
    features: np.ndarray  # [frame, SIZE]
    after: np.ndarray  # [frame, hidden and cell]
    scores: np.ndarray  # [frame]


@kernel()
def _fold(samples: np.ndarray, window: np.ndarray, folded: np.ndarray, row: int) -> None:
    x = at(samples, (0,))
    w = at(window, (0,))
    even_real = at(folded, (EVEN_REAL, row, 0))
    even_imaginary = at(folded, (EVEN_IMAGINARY, row, 0))
    odd_real = at(folded, (ODD_REAL, row, 0))
    odd_imaginary = at(folded, (ODD_IMAGINARY, row, 0))
    for n in range(QUARTER + 1):
        first = x[n] * w[n]
        second = x[2 * QUARTER - n] * w[2 * QUARTER - n]
        third = x[2 * QUARTER + n] * w[2 * QUARTER + n]
        fourth = x[WINDOW - n] * w[WINDOW - n]
        even_real[n] = (first + third) + (second + fourth)
        even_imaginary[n] = (first + third) - (second + fourth)
        odd_real[n] = (first - third) - (second - fourth)
        odd_imaginary[n] = (first - third) + (second - fourth)


@kernel(fastmath=ANY_ORDER)
def _dot(row: np.ndarray, weights: np.ndarray) -> float:
    total = float32(0)
    for i in range(len(weights)):
        total += row[i] * weights[i]
    return total


@kernel()
def _magnitudes(real: np.ndarray, imaginary: np.ndarray, out: np.ndarray) -> None:
    for i in range(len(real)):
        out[i] = np.sqrt(real[i] * real[i] + imaginary[i] * imaginary[i])


@kernel()
def _rectify(row: np.ndarray) -> None:
    for i in range(len(row)):
        row[i] = row[i] if row[i] > 0 else float32(0)


@kernel()
def _is_dead(samples: np.ndarray, below: float) -> bool:
    i = 1
    while i < len(samples) and abs(samples[i] - samples[0]) < below:
        i += 1
    return i == len(samples)


@kernel()
def _read_frame(network: Network, batch: Batch, frame: int, inputs: np.ndarray, samples: np.ndarray) -> None:
    number = batch.owners[frame]
    stream = batch.streams[number]
    data = batch.data[stream[DATA_START] : stream[DATA_END]]
    start = stream[POSITION] + (frame - batch.bounds[number]) * FRAME - CONTEXT
    length = np.int64(CONTEXT + FRAME)
    resample_chunk(batch.resampler, data, stream[ORIGIN], start, length, inputs, samples)
    if start >= network.deaf_from and _is_dead(samples[:length], network.dead_below):
        copy(network.comfort_noise, samples)
    for i in range(CONTEXT + 1):
        samples[length + i] = samples[length - 2 - i]


@kernel()
def _transform(network: Network, count: int, folded: np.ndarray, parts: np.ndarray, spectra: np.ndarray) -> None:
    """The magnitudes of `count` frames' spectra."""
    depth = np.int64(QUARTER + 1)
    for part in range(len(parts)):
        x = at(folded, (part, 0, 0))
        for p in range(QUARTER // PANEL):
            basis = at(network.bases, (part, p, 0, 0))
            y = at(parts, (part, 0, p * PANEL))
            times_panel(count * STEPS, x, folded.shape[2], basis, np.int64(PANEL), y, parts.shape[2], depth, OVERWRITE)
    for row in range(count * STEPS):
        bins = spectra[row // STEPS, row % STEPS * BINS :]
        _magnitudes(parts[EVEN_REAL, row], parts[EVEN_IMAGINARY, row], bins)
        _magnitudes(parts[ODD_REAL, row], parts[ODD_IMAGINARY, row], bins[QUARTER:])
        bins[BINS - 1] = abs(_dot(folded[EVEN_REAL, row], network.last_basis))


@kernel()
def _convolve(layer: Layer, stride: int, steps: int, count: int, x: np.ndarray, y: np.ndarray) -> int:
    """Three taps over rows of [step, channel], without those that would meet padding. Returns the output's steps."""
    channels = layer.panels.shape[1] // 3
    outputs = len(layer.bias)
    new_steps = (steps + stride - 1) // stride
    for row in range(count):
        for step in range(new_steps):
            copy(layer.bias, y[row, step * outputs :])
    for p in range(len(layer.panels)):
        for step in range(new_steps):
            centre = step * stride
            first = max(0, centre - 1)
            depth = (min(steps, centre + 2) - first) * channels
            inputs = at(x, (0, first * channels))
            panel = at(layer.panels, (p, (first + 1 - centre) * channels, 0))
            out = at(y, (0, step * outputs + p * PANEL))
            times_panel(count, inputs, x.shape[1], panel, np.int64(PANEL), out, y.shape[1], depth, ACCUMULATE)
    for row in range(count):
        _rectify(y[row, : new_steps * outputs])
    return new_steps


@kernel()
def _find_features(network: Network, batch: Batch, first: int, scratch: Scratch, own: int) -> None:
    """Of the block of frames from `first` on."""
    count = min(BLOCK, len(batch.scores) - first)
    samples = scratch.samples[own]
    folded = scratch.folded[own]
    for row in range(count):
        _read_frame(network, batch, first + row, scratch.inputs[own], samples)
        for step in range(STEPS):
            _fold(samples[step * HOP :], network.window, folded, row * STEPS + step)
    x = scratch.layers[own, 0]
    y = scratch.layers[own, 1]
    _transform(network, count, folded, scratch.parts[own], x)
    steps = np.int64(STEPS)
    for number in range(len(network.strides)):
        steps = _convolve(network.convolutions[number], network.strides[number], steps, count, x, y)
        x, y = y, x
    for row in range(count):
        copy(x[row, :SIZE], batch.features[first + row])


@kernel()
def _step_lstm(network: Network, batch: Batch, first: int, step: int, x: np.ndarray, gates: np.ndarray) -> bool:
    """Score frame number `step` of the group of streams from `first` on. False if none of them has so many."""
    group = range(first, min(first + BLOCK, len(batch.streams)))
    count = np.int64(0)
    for stream in group:
        if step < batch.streams[stream, FRAMES]:
            frame = batch.bounds[stream] + step
            state = batch.after[frame]
            copy(batch.after[frame - 1] if step else batch.before[stream], state)
            copy(batch.features[frame], x[count])
            copy(state[:SIZE], x[count, SIZE:])
            copy(network.gates.bias, gates[count])
            count += 1

    panels = network.gates.panels
    depth = panels.shape[1]
    for p in range(len(panels)):
        panel = at(panels, (p, 0, 0))
        out = at(gates, (0, p * PANEL))
        times_panel(count, at(x, (0, 0)), x.shape[1], panel, np.int64(PANEL), out, gates.shape[1], depth, ACCUMULATE)

    row = 0
    for stream in group:
        if step < batch.streams[stream, FRAMES]:
            frame = batch.bounds[stream] + step
            hidden = batch.after[frame, :SIZE]
            lstm_cell(gates[row], batch.after[frame, SIZE:], hidden)
            copy(hidden, x[row])
            _rectify(x[row, :SIZE])
            batch.scores[frame] = sigmoid(_dot(x[row], network.output) + float32(network.output_bias))
            row += 1
    return bool(count)


@kernel()
def _score_as_member(team: np.ndarray, own: Any, network: Network, batch: Batch, scratch: Scratch) -> None:
    join(team, own)
    member = Member(team, own)
    while take(member, (len(batch.scores) + BLOCK - 1) // BLOCK, np.int64(1)):
        _find_features(network, batch, taken(member) * BLOCK, scratch, own)
    while take(member, (len(batch.streams) + BLOCK - 1) // BLOCK, np.int64(1)):
        step = np.int64(0)
        while _step_lstm(network, batch, taken(member) * BLOCK, step, scratch.layers[own, 0], scratch.layers[own, 1]):
            step += 1


@kernel()
def score_alone(team: np.ndarray, network: Network, batch: Batch, scratch: Scratch) -> None:
    """On the calling thread."""
    assemble(team)
    _score_as_member(team, np.int64(0), network, batch, scratch)


@kernel(parallel=True)
def score_together(team: np.ndarray, network: Network, batch: Batch, scratch: Scratch) -> None:
    """On all cores."""
    boxed = [(network, batch)]  # Numba cannot hand a tuple of tuples to its threads
    for number in numba.prange(assemble(team)):
        _score_as_member(team, np.int64(number), boxed[0][0], boxed[0][1], scratch)
