"""The layers of a Llama-style decoder, with no return to Python between them.

Each layer has two sublayers: number 2n is the attention of layer n, and 2n + 1 its MLP.
A function that takes a `Member` is run by every thread of a team: see `team.py`.
"""

from typing import Any, NamedTuple

import numba
import numpy as np
from numba import float32

from parley.engines.kernels.attention import RUN_ROWS, Attention, Cache, Rows, Workspace, attend
from parley.engines.kernels.linear import multiply
from parley.engines.kernels.packing import MARGIN, allocate_inputs, encode, padded
from parley.engines.kernels.rowwise import copy, rms_norm, sigmoid
from parley.engines.kernels.target import PANEL, kernel
from parley.engines.kernels.team import Member, assemble, join, size_of, take_row, taken
from parley.engines.kernels.tile import ACCUMULATE, OVERWRITE


class Layers(NamedTuple):
    """Weights, stacked over layers. A norm that the model lacks has width 0."""

    attention_norm: np.ndarray
    qkv: np.ndarray
    output: np.ndarray
    after_attention_norm: np.ndarray
    mlp_norm: np.ndarray
    gate_up: np.ndarray
    down: np.ndarray
    after_mlp_norm: np.ndarray
    inner: int  # the width between `gate_up` and `down`
    # The activation is x * sigmoid(linear * x + cubic * x**3).
    linear: float
    cubic: float
    epsilon: float


class Scratch(NamedTuple):
    """Working memory. It is flat, since Numba cannot hand nested tuples to its threads."""

    inputs: np.ndarray  # the encoded inputs of the next product
    gate_up: np.ndarray  # [row, gates and then ups]. The gates are replaced by the inputs of `down`
    update: np.ndarray  # [row, width]: a sublayer's result, where that has a norm to pass
    normed: np.ndarray  # [member, width]
    # The parts of attention's `Workspace`.
    qkv: np.ndarray
    attended: np.ndarray
    queries: np.ndarray
    scores: np.ndarray
    mixed: np.ndarray


@kernel()
def _norm_and_multiply(
    member: Member,
    hidden: np.ndarray,
    norm: np.ndarray,
    epsilon: float,
    matrix: np.ndarray,
    y: np.ndarray,
    scratch: Scratch,
) -> None:
    """y = rms_norm(hidden) @ matrix."""
    normed = scratch.normed[member.number, : len(norm)]
    while take_row(member, len(hidden)):
        row = taken(member)
        copy(hidden[row, : len(norm)], normed)
        rms_norm(normed, norm, epsilon)
        encode(normed, matrix, scratch.inputs, row)
    multiply(member, scratch.inputs, matrix, y[: len(hidden)], OVERWRITE)


@kernel()
def _multiply_and_add(
    member: Member, matrix: np.ndarray, norm: np.ndarray, epsilon: float, hidden: np.ndarray, scratch: Scratch
) -> None:
    """hidden += the encoded inputs @ matrix, by way of `norm` if the model has it."""
    if not len(norm):
        multiply(member, scratch.inputs, matrix, hidden, ACCUMULATE)
        return
    multiply(member, scratch.inputs, matrix, scratch.update[: len(hidden)], OVERWRITE)
    while take_row(member, len(hidden)):
        row = taken(member)
        update = scratch.update[row]
        rms_norm(update, norm, epsilon)
        for i in range(len(norm)):
            hidden[row, i] += update[i]


@kernel()
def _gate(gate: np.ndarray, up: np.ndarray, linear: Any, cubic: Any) -> None:
    """The result replaces `gate`."""
    for i in range(len(gate)):
        x = gate[i]
        gate[i] = x * sigmoid(x * (linear + cubic * x * x)) * up[i]


@kernel()
def _attention_sublayer(
    member: Member,
    hidden: np.ndarray,
    layers: Layers,
    attention: Attention,
    layer: int,
    cache: Cache,
    rows: Rows,
    scratch: Scratch,
) -> None:
    space = Workspace(scratch.qkv, scratch.attended, scratch.queries, scratch.scores, scratch.mixed)
    output = layers.output[layer]
    epsilon = layers.epsilon
    _norm_and_multiply(member, hidden, layers.attention_norm[layer], epsilon, layers.qkv[layer], space.qkv, scratch)
    attend(member, attention, layer, cache, rows, space)
    while take_row(member, len(hidden)):
        row = taken(member)
        encode(space.attended[row], output, scratch.inputs, row)
    _multiply_and_add(member, output, layers.after_attention_norm[layer], epsilon, hidden, scratch)


@kernel()
def _mlp_sublayer(member: Member, hidden: np.ndarray, layers: Layers, layer: int, scratch: Scratch) -> None:
    down = layers.down[layer]
    epsilon = layers.epsilon
    _norm_and_multiply(member, hidden, layers.mlp_norm[layer], epsilon, layers.gate_up[layer], scratch.gate_up, scratch)
    while take_row(member, len(hidden)):
        row = taken(member)
        gate = scratch.gate_up[row, : layers.inner]
        _gate(gate, scratch.gate_up[row, layers.inner :], float32(layers.linear), float32(layers.cubic))
        encode(gate, down, scratch.inputs, row)
    _multiply_and_add(member, down, layers.after_mlp_norm[layer], epsilon, hidden, scratch)


@kernel(parallel=True)
def run_sublayers(
    team: np.ndarray,
    hidden: np.ndarray,
    layers: Layers,
    attention: Attention,
    first: int,
    last: int,
    cache: Cache,
    rows: Rows,
    scratch: Scratch,
) -> None:
    """Take `hidden` (padded to panels) through the sublayers in `range(first, last)`, in place, and fill the cache."""
    for number in numba.prange(assemble(team)):
        join(team, np.int64(number))
        _run_as_member(Member(team, np.int64(number)), hidden, layers, attention, first, last, cache, rows, scratch)


@kernel()
def _run_as_member(
    member: Member,
    hidden: np.ndarray,
    layers: Layers,
    attention: Attention,
    first: int,
    last: int,
    cache: Cache,
    rows: Rows,
    scratch: Scratch,
) -> None:
    for sublayer in range(first, last):
        layer, is_mlp = divmod(sublayer, 2)
        if is_mlp:
            _mlp_sublayer(member, hidden, layers, layer, scratch)
        else:
            _attention_sublayer(member, hidden, layers, attention, layer, cache, rows, scratch)


@kernel(allocates=True)
def new_scratch(team: np.ndarray, hidden: np.ndarray, layers: Layers, heads: int, cache: Cache, rows: Rows) -> Scratch:
    count, width = hidden.shape
    kv_heads, size, slots = cache.keys.shape[2:]
    members = size_of(team)
    max_queries = min(count, RUN_ROWS) * heads // kv_heads
    max_positions = rows.tables.shape[1] * slots
    # Rows are a little longer than they need be, so that they do not fall on the same few cache sets.
    return Scratch(
        qkv=np.empty((count, (layers.qkv.shape[1] + 1) * PANEL), np.float32),
        attended=np.empty((count, heads * size), np.float32),
        queries=np.empty((members, max_queries, size), np.float32),
        scores=np.empty((members, max_queries, max_positions + MARGIN), np.float32),
        mixed=np.empty((members, max_queries, padded(size)), np.float32),
        inputs=allocate_inputs(count, max(width, layers.inner, heads * size)),
        gate_up=np.empty((count, (layers.gate_up.shape[1] + 1) * PANEL), np.float32),
        update=np.empty((count if layers.after_mlp_norm.size else 0, width), np.float32),
        normed=np.empty((members, width + MARGIN), np.float32),
    )
