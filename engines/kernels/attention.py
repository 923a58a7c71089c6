"""A decoder's attention over a paged key-value cache. A task is one run of rows and one head of keys."""

from typing import Any, NamedTuple

import numpy as np
from llvmlite import ir
from numba import float32, types
from numba.extending import intrinsic

from parley.engines.kernels.pointers import I16, at, bytes_between
from parley.engines.kernels.rowwise import copy, rms_norm, soft_cap, softmax
from parley.engines.kernels.target import PANEL, ROWS, kernel
from parley.engines.kernels.team import Member, size_of, take, taken
from parley.engines.kernels.tile import OVERWRITE, times_lines

RUN_ROWS = ROWS  # a run is up to this many neighbouring rows of one sequence, which attend together
TASKS_PER_THREAD = 8
MAX_FLOAT16 = 65504.0


class Attention(NamedTuple):
    """All that attention needs to know of a model. A head norm that the model lacks has width 0."""

    query_norm: np.ndarray  # [layer, head size]
    key_norm: np.ndarray
    windows: np.ndarray  # how many positions each layer looks at, its own included
    rotations: np.ndarray  # which of the tables below each layer uses
    cos: np.ndarray  # [table, position, half the rotated part of a head]
    sin: np.ndarray
    heads: int
    scale: float
    score_cap: float  # 0 for none
    epsilon: float


class Cache(NamedTuple):
    """Keys are stored transposed, so that a block of either kind is a row of panels. int16 stands for float16."""

    keys: np.ndarray  # [block, layer, kv head, head size, slot]
    values: np.ndarray  # [block, layer, kv head, slot, head size padded to panels]


class Rows(NamedTuple):
    """Where each row of a step belongs."""

    tables: np.ndarray  # [sequence, block number]
    runs: np.ndarray  # [run, 4]: its sequence, its first row, how many rows it has, and the first one's position


class Workspace(NamedTuple):
    """The first two are shared by the team."""

    qkv: np.ndarray  # [row, queries, keys and values]
    attended: np.ndarray  # [row, heads x head size]
    queries: np.ndarray  # [member, query, head size]
    scores: np.ndarray  # [member, query, position]
    mixed: np.ndarray  # [member, query, head size padded to panels]: the weighted sums of values


@intrinsic
def _as_cached(_: Any, value: Any, cache: Any) -> Any:
    """A float32 as an element of this array."""

    def build(_context: Any, builder: Any, _signature: Any, args: Any) -> Any:
        value = args[0]
        if cache.dtype == types.float32:
            return value
        for beyond, limit in ((">", value.type(MAX_FLOAT16)), ("<", value.type(-MAX_FLOAT16))):
            value = builder.select(builder.fcmp_ordered(beyond, value, limit), limit, value)
        return builder.bitcast(builder.fptrunc(value, ir.HalfType()), I16)

    return cache.dtype(types.float32, cache), build


@kernel()
def _embed_position(head: np.ndarray, norm: np.ndarray, attention: Attention, layer: int, position: int) -> None:
    """The head norm, if the model has one, and the rotary embedding. In place."""
    if len(norm):
        rms_norm(head, norm, attention.epsilon)
    cos = attention.cos[attention.rotations[layer], position]
    sin = attention.sin[attention.rotations[layer], position]
    upper = head[len(cos) :]
    for i in range(len(cos)):
        real = head[i]
        imaginary = upper[i]
        rotated_real = real * cos[i] - imaginary * sin[i]
        rotated_imaginary = imaginary * cos[i] + real * sin[i]
        head[i] = rotated_real
        upper[i] = rotated_imaginary


@kernel()
def _store(attention: Attention, layer: int, cache: Cache, rows: Rows, run: int, kv_head: int, qkv: np.ndarray) -> None:
    """Put a run's keys and values in the cache."""
    kv_heads, size, slots = cache.keys.shape[2:]
    sequence, first_row, run_length, start = _run(rows, run)
    for offset in range(run_length):
        key = qkv[first_row + offset, (attention.heads + kv_head) * size :]
        value = key[kv_heads * size :]
        _embed_position(key, attention.key_norm[layer], attention, layer, start + offset)
        index, slot = divmod(start + offset, slots)
        block = rows.tables[sequence, index]
        keys = cache.keys[block, layer, kv_head]
        values = cache.values[block, layer, kv_head, slot]
        for i in range(size):
            values[i] = _as_cached(value[i], values)
        for i in range(size):
            keys[i, slot] = _as_cached(key[i], keys)


@kernel()
def _run(rows: Rows, run: int) -> tuple[int, int, int, int]:
    return rows.runs[run, 0], rows.runs[run, 1], rows.runs[run, 2], rows.runs[run, 3]


@kernel()
def _attend(
    attention: Attention, layer: int, cache: Cache, rows: Rows, run: int, kv_head: int, space: Workspace, thread: int
) -> None:
    """Attention of one run of rows, for the group of query heads that share `kv_head`."""
    kv_heads, size, slots = cache.keys.shape[2:]
    padded_size = cache.values.shape[4]
    group = attention.heads // kv_heads
    window = attention.windows[layer]

    sequence, first_row, run_length, start = _run(rows, run)
    count = run_length * group  # of queries: query q is row q // group of the run, and head q % group of the group
    table = rows.tables[sequence]
    end = start + run_length
    first_index = max(0, start + 1 - window) // slots  # of the first block that the run can see
    last_index = (end - 1) // slots
    origin = first_index * slots

    queries = space.queries[thread]
    scores = space.scores[thread]
    scores_stride = space.scores.shape[2]
    mixed = space.mixed[thread]

    for q in range(count):
        head = kv_head * group + q % group
        query = space.qkv[first_row + q // group, head * size :]
        _embed_position(query, attention.query_norm[layer], attention, layer, start + q // group)
        for i in range(size):
            queries[q, i] = query[i] * float32(attention.scale)

    # Blocks lie anywhere, so each product fetches what the next will read.
    first_values = at(cache.values, (table[first_index], layer, kv_head, 0, 0))
    line_bytes = slots * cache.keys.itemsize
    for position in range(origin, end, PANEL):
        index, slot = divmod(position, slots)
        keys = at(cache.keys, (table[index], layer, kv_head, 0, slot))
        following = at(cache.keys, (table[index + 1], layer, kv_head, 0, slot)) if index < last_index else first_values
        ahead = bytes_between(keys, following)
        target = at(scores, (0, position - origin))
        times_lines(count, at(queries, (0, 0)), size, keys, line_bytes, target, scores_stride, size, OVERWRITE, ahead)

    # What a row may not see weighs exactly 0, so sharing a run with its neighbours leaves its sums unchanged.
    for q in range(count):
        stop = start + q // group + 1 - origin
        begin = max(0, stop - window)
        if attention.score_cap:
            soft_cap(scores[q, begin:stop], float32(attention.score_cap))
        softmax(scores[q, begin:stop])
        scores[q, :begin] = 0
        scores[q, stop : end - origin] = 0

    line_bytes = padded_size * cache.values.itemsize
    for index in range(first_index, last_index + 1):
        weights = at(scores, (0, index * slots - origin))
        filled = min(slots, end - index * slots)
        adds = index > first_index
        ahead = (table[min(index + 1, last_index)] - table[index]) * cache.values.strides[0]
        for column in range(0, padded_size, PANEL):
            values = at(cache.values, (table[index], layer, kv_head, 0, column))
            target = at(mixed, (0, column))
            times_lines(count, weights, scores_stride, values, line_bytes, target, padded_size, filled, adds, ahead)
    for q in range(count):
        head = kv_head * group + q % group
        copy(mixed[q, :size], space.attended[first_row + q // group, head * size :])


@kernel()
def attend(member: Member, attention: Attention, layer: int, cache: Cache, rows: Rows, space: Workspace) -> None:
    """A team's stage: from `qkv` to `attended`, by way of the cache."""
    runs = len(rows.runs)
    count = runs * cache.keys.shape[2]
    grain = 1 + count // (TASKS_PER_THREAD * size_of(member.team))
    # A run that is its sequence's only one needs no other task's keys, which saves the team a stage.
    stand_alone = runs == len(rows.tables)
    while take(member, 0 if stand_alone else count, grain):
        kv_head, run = divmod(taken(member), runs)
        _store(attention, layer, cache, rows, run, kv_head, space.qkv)
    while take(member, count, grain):
        kv_head, run = divmod(taken(member), runs)
        if stand_alone:
            _store(attention, layer, cache, rows, run, kv_head, space.qkv)
        _attend(attention, layer, cache, rows, run, kv_head, space, member.number)
