"""What lies between the matrix products: norms, activations and softmax, as loops that LLVM vectorises.

Only sums and maxima may be reordered, and each runs over one row, so its order depends on that row's length alone.
"""

from typing import Any

import numpy as np
from llvmlite import ir
from numba import float32, int32, types
from numba.extending import intrinsic

from parley.engines.kernels.pointers import F32, I32, from_bits, to_bits
from parley.engines.kernels.target import kernel

ANY_ORDER = {"reassoc", "nsz"}
ROUNDER = 1.5 * 2**23  # adding it leaves a float32's nearest integer in the low bits


@intrinsic
def _two_to_the(_: Any, rounded: Any) -> Any:
    """2 ** n, given n + ROUNDER."""

    def build(_context: Any, builder: Any, _signature: Any, args: Any) -> Any:
        exponent = builder.add(builder.bitcast(args[0], I32), I32(127))
        return builder.bitcast(builder.shl(exponent, I32(23)), F32)

    return types.float32(types.float32), build


@intrinsic
def _larger(_: Any, a: Any, b: Any) -> Any:
    """`max`, in a form that lets its loop vectorise."""

    def build(_context: Any, builder: Any, _signature: Any, args: Any) -> Any:
        maxnum = builder.module.declare_intrinsic("llvm.maxnum", [F32], ir.FunctionType(F32, [F32] * 2))
        return builder.call(maxnum, args, fastmath=("nnan", "nsz"))

    return types.float32(types.float32, types.float32), build


@kernel(forceinline=True)
def exp(x: Any) -> Any:
    """e ** x in float32, to two units in the last place. A call to libm would stop its loop from vectorising."""
    x = float32(-87) if x < float32(-87) else x
    x = float32(87) if x > float32(87) else x
    # e ** x = 2 ** n * e ** r, where n is a whole number and r is small enough for a short Taylor series.
    rounded = x * float32(1.4426950408889634) + float32(ROUNDER)
    n = rounded - float32(ROUNDER)
    r = x - n * float32(0.693145751953125) - n * float32(1.4286068203094173e-06)  # ln 2, in two parts
    series = float32(1 / 120) + r * (float32(1 / 720) + r * float32(1 / 5040))
    series = float32(1 / 2) + r * (float32(1 / 6) + r * (float32(1 / 24) + r * series))
    return (float32(1) + (r + r * r * series)) * _two_to_the(rounded)


@kernel(forceinline=True)
def sigmoid(x: Any) -> Any:
    return float32(1) / (float32(1) + exp(-x))


@kernel(fastmath=ANY_ORDER)
def _sum(row: np.ndarray) -> Any:
    total = float32(0)
    for i in range(len(row)):
        total += row[i]
    return total


@kernel(fastmath=ANY_ORDER)
def _sum_of_squares(row: np.ndarray) -> Any:
    total = float32(0)
    for i in range(len(row)):
        total += row[i] * row[i]
    return total


@kernel(fastmath=ANY_ORDER)
def sum_of_magnitudes(row: np.ndarray) -> Any:
    total = float32(0)
    for i in range(len(row)):
        total += abs(row[i])
    return total


@kernel()
def largest(row: np.ndarray) -> Any:
    top = row[0]
    for i in range(len(row)):
        top = _larger(top, row[i])
    return top


@kernel()
def largest_magnitude(row: np.ndarray) -> Any:
    """Magnitudes are compared as bits, so that a NaN wins."""
    peak = int32(0)
    for i in range(len(row)):
        peak = max(peak, int32(to_bits(row[i]) & 0x7FFFFFFF))
    return from_bits(peak)


@kernel()
def soft_cap(row: np.ndarray, cap: Any) -> None:
    """In place: cap * tanh(row / cap)."""
    for i in range(len(row)):
        row[i] = cap * _tanh(row[i] / cap)


@kernel()
def softmax(row: np.ndarray) -> None:
    """In place."""
    top = largest(row)
    for i in range(len(row)):
        row[i] = exp(row[i] - top)
    scale = float32(1) / _sum(row)
    for i in range(len(row)):
        row[i] *= scale


@kernel()
def copy(row: np.ndarray, out: np.ndarray) -> None:
    """Into the start of `out`. Assigning to a slice does the same, and takes seconds to compile."""
    for i in range(len(row)):
        out[i] = row[i]


@kernel()
def rms_norm(row: np.ndarray, weight: np.ndarray, epsilon: float) -> None:
    """In place, of the first `len(weight)` numbers."""
    scale = float32(1 / np.sqrt(_sum_of_squares(row[: len(weight)]) / len(weight) + epsilon))
    for i in range(len(weight)):
        row[i] = row[i] * scale * weight[i]


@kernel()
def layer_norm(row: np.ndarray, weight: np.ndarray, bias: np.ndarray, epsilon: float) -> None:
    """In place."""
    mean = _sum(row) / float32(len(row))
    for i in range(len(row)):
        row[i] -= mean
    scale = float32(1 / np.sqrt(_sum_of_squares(row) / len(row) + epsilon))
    for i in range(len(row)):
        row[i] = row[i] * scale * weight[i] + bias[i]


@kernel()
def silu(row: np.ndarray) -> None:
    """In place."""
    for i in range(len(row)):
        row[i] *= sigmoid(row[i])


@kernel()
def lstm_cell(gates: np.ndarray, cell: np.ndarray, hidden: np.ndarray) -> None:
    """Update a state in place, from its gates in torch's order: input, forget, candidate, output."""
    size = len(cell)
    input_gate = gates[:size]
    forget_gate = gates[size:]
    candidate = gates[2 * size :]
    output_gate = gates[3 * size :]
    for i in range(size):
        cell[i] = sigmoid(forget_gate[i]) * cell[i] + sigmoid(input_gate[i]) * _tanh(candidate[i])
    for i in range(size):
        hidden[i] = sigmoid(output_gate[i]) * _tanh(cell[i])


@kernel(forceinline=True)
def _tanh(x: Any) -> Any:
    return float32(2) * sigmoid(x + x) - float32(1)
