"""A layer of a FastConformer. Segments lie end to end in the rows, and never mix.

A function that takes a `Member` is run by every thread of a team: see `team.py`.
"""

from typing import NamedTuple

import numba
import numpy as np

from parley.engines.kernels.linear import multiply, project
from parley.engines.kernels.packing import MARGIN, allocate_inputs, encode, padded
from parley.engines.kernels.pointers import at
from parley.engines.kernels.rowwise import copy, layer_norm, sigmoid, silu, softmax
from parley.engines.kernels.target import PANEL, ROWS, aligned_zeros, kernel
from parley.engines.kernels.team import Member, assemble, join, size_of, take, take_row, taken
from parley.engines.kernels.tile import ACCUMULATE, OVERWRITE, times_panel

EPSILON = 1e-5


class Layer(NamedTuple):
    """One layer's weights. Those with no shape given are packed matrices."""

    # [norm, weight and bias, width]: before each of the four blocks, after them, and in a causal convolution
    norms: np.ndarray
    up: np.ndarray  # two matrices, one for each feed-forward block
    down: np.ndarray  # likewise
    qkv: np.ndarray
    query_biases: np.ndarray  # [head, for content and for position, head size]
    positions: np.ndarray  # [head, panel, head size, PANEL]: a key for each distance from the query, 0 in the middle
    attention_output: np.ndarray
    convolution_input: np.ndarray
    taps: np.ndarray  # [tap, width]: the depthwise convolution
    taps_bias: np.ndarray  # [width]
    convolution_output: np.ndarray


class Scratch(NamedTuple):
    """Working memory. The first three are shared by the team. The others start with an axis for its members."""

    inputs: np.ndarray  # the encoded inputs of the next product
    wide: np.ndarray  # [row, column]: the output of a block's first product
    attended: np.ndarray  # [row, width]
    rows: np.ndarray  # [member, width]
    keys: np.ndarray  # [member, panel, head size, PANEL]
    queries: np.ndarray  # [member, for content and for position, ROWS, head size]
    scores: np.ndarray  # [member, by content and by position, ROWS, frame]


@kernel()
def norm_and_multiply(member: Member, x: np.ndarray, norm: np.ndarray, matrix: np.ndarray, scratch: Scratch) -> None:
    """How every block starts: scratch.wide = layer_norm(x) @ matrix."""
    normed = scratch.rows[member.number, : x.shape[1]]
    while take_row(member, len(x)):
        row = taken(member)
        copy(x[row], normed)
        layer_norm(normed, norm[0], norm[1], EPSILON)
        encode(normed, matrix, scratch.inputs, row)
    multiply(member, scratch.inputs, matrix, scratch.wide, OVERWRITE)


@kernel()
def feed_forward(
    member: Member, x: np.ndarray, norm: np.ndarray, up: np.ndarray, down: np.ndarray, scratch: Scratch
) -> None:
    norm_and_multiply(member, x, norm, up, scratch)
    while take_row(member, len(x)):
        row = taken(member)
        inner = scratch.wide[row, : len(up) * PANEL]
        silu(inner)
        encode(inner, down, scratch.inputs, row)
    multiply(member, scratch.inputs, down, x, ACCUMULATE)


@kernel()
def gate(row: np.ndarray, width: int) -> None:
    """GLU, in place."""
    gates = row[width:]
    for channel in range(width):
        row[channel] *= sigmoid(gates[channel])


@kernel()
def _convolution(member: Member, x: np.ndarray, layer: Layer, segments: np.ndarray, scratch: Scratch) -> None:
    """GLU, then a depthwise convolution over time."""
    taps, width = layer.taps.shape
    reach = taps // 2
    mixed = scratch.rows[member.number, : x.shape[1]]
    norm_and_multiply(member, x, layer.norms[2], layer.convolution_input, scratch)
    while take_row(member, len(x)):
        gate(scratch.wide[taken(member)], width)
    while take_row(member, len(x)):
        row = taken(member)
        copy(layer.taps_bias, mixed)
        for neighbour in range(max(0, row - reach), min(len(x), row + reach + 1)):
            if segments[neighbour] == segments[row]:
                source = scratch.wide[neighbour]
                tap = layer.taps[neighbour - row + reach]
                for channel in range(width):
                    mixed[channel] += source[channel] * tap[channel]
        silu(mixed)
        encode(mixed, layer.convolution_output, scratch.inputs, row)
    multiply(member, scratch.inputs, layer.convolution_output, x, ACCUMULATE)


@kernel()
def bias_queries(qkv: np.ndarray, head: int, layer: Layer, queries: np.ndarray) -> None:
    """One head's queries of these rows, scaled: as they ask for content, and as they ask for position."""
    biases = layer.query_biases[head]
    size = biases.shape[1]
    scale = np.float32(size**-0.5)
    for row in range(len(qkv)):
        query = qkv[row, head * size :]
        for i in range(size):
            queries[0, row, i] = (query[i] + biases[0, i]) * scale
            queries[1, row, i] = (query[i] + biases[1, i]) * scale


@kernel()
def _attend(qkv: np.ndarray, head: int, layer: Layer, out: np.ndarray, scratch: Scratch, thread: int) -> None:
    """One head of Transformer-XL attention over one segment, which is at most half as long as `layer.positions`."""
    frames = len(qkv)
    width = out.shape[1]
    size = layer.query_biases.shape[2]
    positions = layer.positions[head]
    centre = len(positions) * PANEL // 2  # the column of distance 0
    scores_stride = scratch.scores.shape[3]
    panel_stride = np.int64(PANEL)

    # Transpose the keys into panels. What is left past the last frame gives scores that nobody reads.
    keys = scratch.keys[thread, : padded(frames) // PANEL]
    for frame in range(frames):
        key = qkv[frame, width + head * size :]
        for i in range(size):
            keys[frame // PANEL, i, frame % PANEL] = key[i]

    content_queries = scratch.queries[thread, 0]
    position_queries = scratch.queries[thread, 1]
    scores = scratch.scores[thread, 0]
    position_scores = scratch.scores[thread, 1]
    for first in range(0, frames, ROWS):
        count = min(ROWS, frames - first)
        bias_queries(qkv[first : first + count], head, layer, scratch.queries[thread])

        queries = at(content_queries, (0, 0))
        for p in range(len(keys)):
            panel = at(keys, (p, 0, 0))
            target = at(scores, (0, p * PANEL))
            times_panel(count, queries, size, panel, panel_stride, target, scores_stride, size, OVERWRITE)

        # Only the panels that hold the distances from these queries to the segment's frames.
        first_panel = (centre - (first + count - 1)) // PANEL
        last_panel = (centre - first + frames - 1) // PANEL
        queries = at(position_queries, (0, 0))
        for p in range(first_panel, last_panel + 1):
            panel = at(positions, (p, 0, 0))
            target = at(position_scores, (0, (p - first_panel) * PANEL))
            times_panel(count, queries, size, panel, panel_stride, target, scores_stride, size, OVERWRITE)

        for row in range(count):
            total = scores[row, :frames]
            shifted = position_scores[row, centre - (first + row) - first_panel * PANEL :]
            for frame in range(frames):
                total[frame] += shifted[frame]
            softmax(total)

        weights = at(scores, (0, 0))
        for column in range(head * size, (head + 1) * size, PANEL):
            values = at(qkv, (0, 2 * width + column))
            target = at(out, (first, column))
            times_panel(count, weights, scores_stride, values, qkv.shape[1], target, width, frames, OVERWRITE)


@kernel()
def _attention(member: Member, x: np.ndarray, layer: Layer, bounds: np.ndarray, scratch: Scratch) -> None:
    heads = len(layer.positions)
    norm_and_multiply(member, x, layer.norms[1], layer.qkv, scratch)
    while take(member, (len(bounds) - 1) * heads, np.int64(1)):
        segment, head = divmod(taken(member), heads)
        start = bounds[segment]
        stop = bounds[segment + 1]
        _attend(scratch.wide[start:stop], head, layer, scratch.attended[start:stop], scratch, member.number)
    project(member, scratch.attended, scratch.inputs, layer.attention_output, x, ACCUMULATE)


@kernel()
def _layer(
    member: Member, x: np.ndarray, layer: Layer, bounds: np.ndarray, segments: np.ndarray, scratch: Scratch
) -> None:
    feed_forward(member, x, layer.norms[0], layer.up[0], layer.down[0], scratch)
    _attention(member, x, layer, bounds, scratch)
    _convolution(member, x, layer, segments, scratch)
    feed_forward(member, x, layer.norms[3], layer.up[1], layer.down[1], scratch)
    while take_row(member, len(x)):
        row = taken(member)
        layer_norm(x[row], layer.norms[4, 0], layer.norms[4, 1], EPSILON)


@kernel(parallel=True)
def run_layer(
    team: np.ndarray, x: np.ndarray, layer: Layer, bounds: np.ndarray, segments: np.ndarray, scratch: Scratch
) -> None:
    """Take `x` through one layer, in place. The head size and the inner width must be multiples of PANEL.

    Segment n is the rows from `bounds[n]` to `bounds[n + 1]`, and `segments` gives that n for each row.
    """
    for number in numba.prange(assemble(team)):
        join(team, np.int64(number))
        _layer(Member(team, np.int64(number)), x, layer, bounds, segments, scratch)


def scratch_for(team: np.ndarray, x: np.ndarray, layer: Layer) -> Scratch:
    """Working memory for `x`, which serves every layer of this one's shape."""
    max_width = PANEL * max(layer.up.shape[1], len(layer.qkv))
    members = size_of(team)
    head_size = layer.query_biases.shape[2]
    max_frames = padded(layer.positions.shape[1] * PANEL // 2)
    return Scratch(
        inputs=allocate_inputs(len(x), max_width),
        wide=aligned_zeros((len(x), max_width + MARGIN)),
        attended=np.empty_like(x),
        rows=aligned_zeros((members, x.shape[1] + MARGIN)),
        keys=aligned_zeros((members, max_frames // PANEL, head_size, PANEL)),
        queries=aligned_zeros((members, 2, ROWS, head_size)),
        scores=aligned_zeros((members, 2, ROWS, max_frames + 2 * PANEL + MARGIN)),
    )
