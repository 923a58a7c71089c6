"""Putting both sides of a product into a format: weights once, at load, and each row of inputs as it is made.

A matrix is an array of [panel, element]. A panel starts with its outputs' scales and biases, and then has its lines.
"""

import math
from collections.abc import Callable
from typing import Any

import numpy as np
import torch
from numba import float32, int8, int16, int32, types
from numba.extending import intrinsic

from parley.engines.kernels import blocks, formats
from parley.engines.kernels.formats import Format
from parley.engines.kernels.pointers import I64, at, recast
from parley.engines.kernels.rowwise import ROUNDER, copy, largest_magnitude, sum_of_magnitudes
from parley.engines.kernels.target import LANES, PANEL, aligned_zeros, kernel
from parley.engines.kernels.tile import FIRST_SUM, SCALE

FACTOR_BYTES = 2 * 4 * PANEL  # a panel's scales and biases, as float32
MAX_SUM = 0.99 * 2**31  # of integer products, which are summed in int32
MARGIN = 16  # words before each row of inputs. It also keeps rows from falling on the same few cache sets


@kernel()
def padded(width: int) -> int:
    """Rounded up to whole panels."""
    return (width + PANEL - 1) // PANEL * PANEL


def empty_matrices(stack: tuple[int, ...], outputs: int, inputs: int, form: Format) -> np.ndarray:
    """Room for `pack` to fill, with the leading axes `stack`."""
    panels = math.ceil(outputs / PANEL)
    panel_bytes = FACTOR_BYTES + math.ceil(inputs / form.stretch.inputs) * form.stretch.panel_bytes
    return aligned_zeros((*stack, panels, panel_bytes), np.uint8).view(form.element)


def pack(weight: torch.Tensor, bias: torch.Tensor | None, form: Format, out: np.ndarray | None = None) -> np.ndarray:
    """A linear layer as a matrix in this format. `weight` is [outputs, inputs]."""
    outputs, inputs = weight.shape
    matrix = empty_matrices((), outputs, inputs, form) if out is None else out
    weight = torch.nn.functional.pad(weight.detach(), (0, -inputs % form.stretch.inputs, 0, -outputs % PANEL))
    raw = torch.from_numpy(matrix.view(np.uint8))

    factors = torch.zeros(2, len(weight))
    scales, biases = factors
    if bias is not None:
        biases[:outputs] = bias.detach()
    if form.in_blocks:
        weight = blocks.rotated(weight)
    if form.has_block_scales:
        scales[:] = 1
        raw[:, FACTOR_BYTES:] = blocks.as_int4_panels(weight)
    else:
        if not form.stored.is_floating_point:
            scales[:] = weight.abs().amax(1).float().clamp(min=1e-30) / 127
            weight = (weight / scales[:, None]).round_().add_(form.zero_point).short()
        _lay_out_lines(weight, form, raw[:, FACTOR_BYTES:])
    factors_by_panel = factors.view(2, -1, PANEL).transpose(0, 1).flatten(1)
    raw[:, :FACTOR_BYTES].view(torch.float32).copy_(factors_by_panel)
    return matrix


def _lay_out_lines(weight: torch.Tensor, form: Format, panels: torch.Tensor) -> None:
    # Each group of an output's weights moves as one integer.
    group_type = torch.int16 if form.group * form.stored.itemsize == 2 else torch.int32
    groups = weight.to(form.stored).contiguous().view(group_type)
    halves = groups.view(len(panels), 2, LANES, -1)  # [panel, half, lane, line]
    lines = halves.permute(0, 3, 2, 1) if form is formats.BFLOAT16 else halves.permute(0, 3, 1, 2)
    panels.view(lines.dtype).view(lines.shape).copy_(lines)


def as_panels(weight: torch.Tensor) -> np.ndarray:
    """Plain float32 as [panel, input, PANEL], for `times_panel`. The outputs are a multiple of PANEL."""
    panels = aligned_zeros((len(weight) // PANEL, weight.shape[1], PANEL))
    panels[:] = weight.unflatten(0, (-1, PANEL)).mT.numpy()
    return panels


def _constant(fact: Callable[[Format], int]) -> Any:
    """A function that gives a kernel this fact about a matrix's format, as a compile-time constant."""

    @intrinsic
    def read(_: Any, matrix: Any) -> Any:
        value = I64(int(fact(formats.of_element(matrix.dtype))))
        return types.int64(matrix), lambda *_: value

    return read


_group = _constant(lambda form: form.group)
_has_integers = _constant(lambda form: not form.stored.is_floating_point)
_zero_point = _constant(lambda form: form.zero_point)
_in_blocks = _constant(lambda form: form.in_blocks)
_stretch_bytes = _constant(lambda form: form.stretch.panel_bytes)
_stretch_words = _constant(lambda form: form.stretch.input_words)


@kernel()
def stretches_of(matrix: np.ndarray) -> tuple[int, int]:
    """How many stretches a panel has, and the bytes in each."""
    panel_bytes = matrix.shape[1] * matrix.itemsize
    return (panel_bytes - FACTOR_BYTES) // _stretch_bytes(matrix), _stretch_bytes(matrix)


@kernel()
def input_stride(matrix: np.ndarray) -> int:
    """The words from one row of encoded inputs to the next."""
    stretches, _ = stretches_of(matrix)
    return MARGIN + stretches * _stretch_words(matrix)


@kernel(allocates=True)
def allocate_inputs(rows: int, max_width: int) -> np.ndarray:
    """Room for `encode` to fill, in any format."""
    return np.empty(rows * (MARGIN + max(max_width, formats.BLOCK)), np.float32)


@kernel()
def encode(row: np.ndarray, matrix: np.ndarray, inputs: np.ndarray, number: int) -> None:
    """Write `row` into `inputs` as its row `number`, in the form that `matrix` multiplies."""
    stride = input_stride(matrix)
    start = number * stride + MARGIN
    inputs[(number + 1) * stride - 1] = 0  # the last word may have room to spare
    if _in_blocks(matrix):
        blocks.encode(row, _zero_point(matrix), inputs[start:])
    elif _has_integers(matrix):
        _to_integers(row, _group(matrix), _zero_point(matrix), at(inputs, (start,)))
    elif _group(matrix) == 2:
        _to_bfloat16(row, recast(at(inputs, (start,)), int16))
    else:
        copy(row, inputs[start:])


@kernel()
def _to_bfloat16(row: np.ndarray, out: Any) -> None:
    bits = recast(at(row, (0,)), int32)
    for i in range(len(row)):
        out[i] = (bits[i] + 0x7FFF + (bits[i] >> 16 & 1)) >> 16  # to the nearest, and then to even


@kernel()
def _to_integers(row: np.ndarray, group: int, zero_point: int, words: Any) -> None:
    """Quantise a row to int16 for pairs, or to int8 for quads. Its scale and first sum go just before `words`."""
    peak = largest_magnitude(row)
    if peak < blocks.MIN_PEAK:  # a NaN stays, and reaches the outputs
        peak = float32(blocks.MIN_PEAK)

    max_integer = 127 if group == 4 else 2**15 - 1
    if group == 2:
        # Give up bits until no weights can make the sum overflow.
        spread = sum_of_magnitudes(row) / peak
        while max_integer and 127 * (max_integer * spread + len(row)) > MAX_SUM:
            max_integer >>= 1
    words[SCALE] = peak / float32(max_integer)
    factor = float32(1) / words[SCALE]

    total = int32(0)
    if group == 2:
        for i in range(len(row)):
            recast(words, int16)[i] = np.float32(row[i] * factor + float32(ROUNDER)).view(np.int32)
    else:
        for i in range(len(row)):
            value = int8(np.float32(row[i] * factor + float32(ROUNDER)).view(np.int32))
            recast(words, int8)[i] = value
            total = int32(total + value)
    recast(words, int32)[FIRST_SUM] = -zero_point * total  # takes back what was added to each weight
