"""The layers of a Llama-style decoder over a paged key-value cache, with no return to Python between them."""

from typing import NamedTuple

import numba
import numpy as np

from engines.kernels.linear import matmul, padded
from engines.kernels.rowwise import rms_norm, sigmoid, softmax
from engines.kernels.target import PANEL, kernel
from engines.kernels.tile import at, times_panel

RUN_ROWS = 8


class Layers(NamedTuple):
    """Weights, stacked over layers. A bias or head norm that the model lacks has width 0."""

    attention_norm: np.ndarray
    qkv: np.ndarray
    qkv_bias: np.ndarray
    query_norm: np.ndarray
    key_norm: np.ndarray
    output: np.ndarray
    output_bias: np.ndarray
    mlp_norm: np.ndarray
    gate_up: np.ndarray
    gate_up_bias: np.ndarray
    down: np.ndarray
    down_bias: np.ndarray
    windows: np.ndarray  # how many positions each layer looks at, its own included
    cos: np.ndarray  # [position, head size / 2]
    sin: np.ndarray
    heads: int
    scale: float
    epsilon: float


class Cache(NamedTuple):
    """Keys are stored transposed, so that a block of either kind is a row of panels."""

    keys: np.ndarray  # [block, layer, kv head, head size, slot]
    values: np.ndarray  # [block, layer, kv head, slot, head size padded to panels]


class Rows(NamedTuple):
    """Where each row of a step belongs."""

    positions: np.ndarray
    owners: np.ndarray  # the row's sequence, as an index into `tables`
    tables: np.ndarray  # [sequence, block number]
    runs: np.ndarray  # [run, 2]: first row and count of up to RUN_ROWS neighbours from one sequence


@kernel()
def _project(x: np.ndarray, panels: np.ndarray, bias: np.ndarray, y: np.ndarray, add: bool) -> None:
    matmul(x, panels, y, add)
    for r in range(len(y)):
        row = y[r]
        for i in range(len(bias)):
            row[i] += bias[i]


@kernel()
def _norm(x: np.ndarray, weight: np.ndarray, epsilon: float, y: np.ndarray) -> None:
    for r in range(len(x)):
        rms_norm(x[r], weight, epsilon, y[r])


@kernel()
def _rotate(head: np.ndarray, norm: np.ndarray, epsilon: float, cos: np.ndarray, sin: np.ndarray) -> None:
    if len(norm):
        rms_norm(head, norm, epsilon, head)
    upper = head[len(cos) :]
    for i in range(len(cos)):
        head[i], upper[i] = head[i] * cos[i] - upper[i] * sin[i], upper[i] * cos[i] + head[i] * sin[i]


@kernel()
def _rotate_and_store(qkv: np.ndarray, layers: Layers, layer: int, cache: Cache, rows: Rows) -> None:
    kv_heads, size, slots = cache.keys.shape[2:]
    for r in range(len(qkv)):
        position = rows.positions[r]
        cos, sin = layers.cos[position], layers.sin[position]
        block, slot = rows.tables[rows.owners[r], position // slots], position % slots
        for head in range(layers.heads):
            _rotate(qkv[r, head * size :], layers.query_norm[layer], layers.epsilon, cos, sin)
        for head in range(kv_heads):
            key, value = qkv[r, (layers.heads + head) * size :], qkv[r, (layers.heads + kv_heads + head) * size :]
            _rotate(key, layers.key_norm[layer], layers.epsilon, cos, sin)
            for i in range(size):
                cache.keys[block, layer, head, i, slot] = key[i]
                cache.values[block, layer, head, slot, i] = value[i]


@kernel()
def _attend_run(
    qkv: np.ndarray, layers: Layers, layer: int, cache: Cache, rows: Rows, run: int, kv_head: int, out: np.ndarray
) -> None:
    """Attention of one run of rows, for the query heads that share `kv_head`."""
    kv_heads, size, slots = cache.keys.shape[2:]
    wide, sharing, window = cache.values.shape[4], layers.heads // kv_heads, layers.windows[layer]
    first, count = rows.runs[run, 0], rows.runs[run, 1] * sharing
    table, start = rows.tables[rows.owners[first]], rows.positions[first]
    end = start + rows.runs[run, 1]
    origin = max(0, start + 1 - window) // slots * slots

    queries, scale = np.empty((count, size), np.float32), np.float32(layers.scale)
    for q in range(count):
        query = qkv[first + q // sharing, (kv_head * sharing + q % sharing) * size :]
        for i in range(size):
            queries[q, i] = query[i] * scale

    span = padded(end - origin)
    scores = np.empty((count, span), np.float32)
    for position in range(origin, end, PANEL):
        keys = at(cache.keys, (table[position // slots], layer, kv_head, 0, position % slots))
        times_panel(
            count, at(queries, (0, 0)), size, keys, slots, at(scores, (0, position - origin)), span, size, False
        )

    # What a row may not see weighs exactly 0, so sharing a run with its neighbours leaves its sums unchanged.
    for q in range(count):
        stop = start + q // sharing + 1 - origin
        begin = max(0, stop - window)
        softmax(scores[q, begin:stop])
        scores[q, :begin] = 0
        scores[q, stop:] = 0

    mixed = np.zeros((count, wide), np.float32)
    for position in range(origin, end, slots):
        weights, filled = at(scores, (0, position - origin)), min(slots, end - position)
        for column in range(0, wide, PANEL):
            values = at(cache.values, (table[position // slots], layer, kv_head, 0, column))
            times_panel(count, weights, span, values, wide, at(mixed, (0, column)), wide, filled, True)
    for q in range(count):
        result = out[first + q // sharing, (kv_head * sharing + q % sharing) * size :]
        for i in range(size):
            result[i] = mixed[q, i]


@kernel(parallel=True)
def _attend(qkv: np.ndarray, layers: Layers, layer: int, cache: Cache, rows: Rows, out: np.ndarray) -> None:
    runs = len(rows.runs)
    for index in numba.prange(runs * cache.keys.shape[2]):
        task = np.int64(index)
        _attend_run(qkv, layers, layer, cache, rows, task % runs, task // runs, out)


@kernel()
def _gate(gate_up: np.ndarray, y: np.ndarray) -> None:
    width = y.shape[1]
    for r in range(len(y)):
        gate, up, out = gate_up[r], gate_up[r, width:], y[r]
        for i in range(width):
            out[i] = gate[i] * sigmoid(gate[i]) * up[i]


@kernel()
def run_layers(hidden: np.ndarray, layers: Layers, first: int, last: int, cache: Cache, rows: Rows) -> None:
    """Take `hidden` (padded to panels) through layers `first` to `last` in place, and fill the cache."""
    count = len(hidden)
    normed = np.empty_like(hidden)
    qkv = np.empty((count, layers.qkv.shape[1] * PANEL), np.float32)
    attended = np.empty((count, layers.output.shape[2]), np.float32)
    gate_up = np.empty((count, layers.gate_up.shape[1] * PANEL), np.float32)
    gated = np.empty((count, layers.down.shape[2]), np.float32)
    for layer in range(first, last):
        _norm(hidden, layers.attention_norm[layer], layers.epsilon, normed)
        _project(normed, layers.qkv[layer], layers.qkv_bias[layer], qkv, np.bool_(False))
        _rotate_and_store(qkv, layers, layer, cache, rows)
        _attend(qkv, layers, layer, cache, rows, attended)
        _project(attended, layers.output[layer], layers.output_bias[layer], hidden, np.bool_(True))
        _norm(hidden, layers.mlp_norm[layer], layers.epsilon, normed)
        _project(normed, layers.gate_up[layer], layers.gate_up_bias[layer], gate_up, np.bool_(False))
        _gate(gate_up, gated)
        _project(gated, layers.down[layer], layers.down_bias[layer], hidden, np.bool_(True))


@kernel()
def final_norm(hidden: np.ndarray, weight: np.ndarray, epsilon: float) -> np.ndarray:
    normed = np.empty((len(hidden), len(weight)), np.float32)
    _norm(hidden, weight, epsilon, normed)
    return normed
