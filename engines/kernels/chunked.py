"""A layer of a cache-aware FastConformer, for one chunk of each of many streams. Each stream's past is in its slot.

A slot's arrays are rings with room for one chunk more than a chunk looks back. So a step spoils nothing that it needs,
and may be repeated with other audio.
"""

from typing import NamedTuple

import numba
import numpy as np

from parley.engines.kernels.conformer import (
    EPSILON,
    Layer,
    Scratch,
    bias_queries,
    feed_forward,
    gate,
    norm_and_multiply,
)
from parley.engines.kernels.linear import multiply, project
from parley.engines.kernels.packing import encode
from parley.engines.kernels.pointers import at
from parley.engines.kernels.rowwise import copy, layer_norm, silu, softmax
from parley.engines.kernels.target import PANEL, ROWS, kernel
from parley.engines.kernels.team import Member, assemble, join, take, take_row, taken
from parley.engines.kernels.tile import ACCUMULATE, OVERWRITE, times_panel


class Cache(NamedTuple):
    """Of one layer. The last slot is never used, since the keys are read a whole panel at a time."""

    keys: np.ndarray  # [slot, width, ring]
    values: np.ndarray  # [slot, ring, width]
    gated: np.ndarray  # [slot, a shorter ring, width]: what the convolution reads


class Chunks(NamedTuple):
    """Which chunks lie end to end in the rows."""

    slots: np.ndarray
    starts: np.ndarray  # the number of each one's first frame in its segment
    frames: int  # in each


@kernel()
def _attend(chunk: int, head: int, layer: Layer, cache: Cache, chunks: Chunks, scratch: Scratch, thread: int) -> None:
    """One head of Transformer-XL attention, from a chunk to all of its ring."""
    slot = chunks.slots[chunk]
    start = chunks.starts[chunk]
    first_row = chunk * chunks.frames
    _, width, ring = cache.keys.shape
    size = layer.query_biases.shape[2]
    positions = layer.positions[head]
    centre = len(positions) * PANEL // 2  # the column of distance 0
    stride = scratch.scores.shape[3]

    for frame in range(chunks.frames):
        qkv = scratch.wide[first_row + frame, head * size :]
        place = (start + frame) % ring
        for i in range(size):
            cache.keys[slot, head * size + i, place] = qkv[width + i]
            cache.values[slot, place, head * size + i] = qkv[2 * width + i]
    end = start + chunks.frames
    seen = min(end, ring)

    content_queries = scratch.queries[thread, 0]
    position_queries = scratch.queries[thread, 1]
    scores = scratch.scores[thread, 0]
    position_scores = scratch.scores[thread, 1]
    for first in range(0, chunks.frames, ROWS):
        count = min(ROWS, chunks.frames - first)
        bias_queries(scratch.wide[first_row + first : first_row + first + count], head, layer, scratch.queries[thread])

        queries = at(content_queries, (0, 0))
        for place in range(0, seen, PANEL):
            keys = at(cache.keys, (slot, head * size, place))
            times_panel(count, queries, size, keys, ring, at(scores, (0, place)), stride, size, OVERWRITE)

        first_panel = (centre - seen) // PANEL
        queries = at(position_queries, (0, 0))
        for p in range(first_panel, (centre + chunks.frames - 1) // PANEL + 1):
            target = at(position_scores, (0, (p - first_panel) * PANEL))
            times_panel(
                count, queries, size, at(positions, (p, 0, 0)), np.int64(PANEL), target, stride, size, OVERWRITE
            )

        for row in range(count):
            total = scores[row, :seen]
            oldest_distance = start + first + row - (end - seen)
            from_oldest = position_scores[row, centre - oldest_distance - first_panel * PANEL :]
            oldest_place = (end - seen) % ring
            for place in range(seen):
                total[place] += from_oldest[place - oldest_place + (ring if place < oldest_place else 0)]
            softmax(total)

        weights = at(scores, (0, 0))
        for column in range(head * size, (head + 1) * size, PANEL):
            values = at(cache.values, (slot, 0, column))
            target = at(scratch.attended, (first_row + first, column))
            times_panel(count, weights, stride, values, width, target, width, seen, OVERWRITE)


@kernel()
def _attention(member: Member, x: np.ndarray, layer: Layer, cache: Cache, chunks: Chunks, scratch: Scratch) -> None:
    heads = len(layer.positions)
    norm_and_multiply(member, x, layer.norms[1], layer.qkv, scratch)
    while take(member, len(chunks.slots) * heads, np.int64(1)):
        chunk, head = divmod(taken(member), heads)
        _attend(chunk, head, layer, cache, chunks, scratch, member.number)
    project(member, scratch.attended, scratch.inputs, layer.attention_output, x, ACCUMULATE)


@kernel()
def _convolution(member: Member, x: np.ndarray, layer: Layer, cache: Cache, chunks: Chunks, scratch: Scratch) -> None:
    """GLU, a depthwise convolution over the past alone, and a layer norm. Before a segment, its ring holds zeros."""
    taps, width = layer.taps.shape
    ring = cache.gated.shape[1]
    mixed = scratch.rows[member.number, :width]
    norm_and_multiply(member, x, layer.norms[2], layer.convolution_input, scratch)
    while take_row(member, len(x)):
        row = taken(member)
        chunk, frame = divmod(row, chunks.frames)
        gate(scratch.wide[row], width)
        copy(scratch.wide[row, :width], cache.gated[chunks.slots[chunk], (chunks.starts[chunk] + frame) % ring])
    while take_row(member, len(x)):
        row = taken(member)
        chunk, frame = divmod(row, chunks.frames)
        copy(layer.taps_bias, mixed)
        for number in range(taps):
            source = cache.gated[chunks.slots[chunk], (chunks.starts[chunk] + frame + 1 - taps + number) % ring]
            tap = layer.taps[number]
            for channel in range(width):
                mixed[channel] += source[channel] * tap[channel]
        layer_norm(mixed, layer.norms[5, 0], layer.norms[5, 1], EPSILON)
        silu(mixed)
        encode(mixed, layer.convolution_output, scratch.inputs, row)
    multiply(member, scratch.inputs, layer.convolution_output, x, ACCUMULATE)


@kernel()
def _layer(member: Member, x: np.ndarray, layer: Layer, cache: Cache, chunks: Chunks, scratch: Scratch) -> None:
    feed_forward(member, x, layer.norms[0], layer.up[0], layer.down[0], scratch)
    _attention(member, x, layer, cache, chunks, scratch)
    _convolution(member, x, layer, cache, chunks, scratch)
    feed_forward(member, x, layer.norms[3], layer.up[1], layer.down[1], scratch)
    while take_row(member, len(x)):
        layer_norm(x[taken(member)], layer.norms[4, 0], layer.norms[4, 1], EPSILON)


@kernel(parallel=True)
def run_layer(team: np.ndarray, x: np.ndarray, layer: Layer, cache: Cache, chunks: Chunks, scratch: Scratch) -> None:
    """Take `x` through one layer, in place. No two of its chunks may share a slot."""
    for number in numba.prange(assemble(team)):
        join(team, np.int64(number))
        _layer(Member(team, np.int64(number)), x, layer, cache, chunks, scratch)
