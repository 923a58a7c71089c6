"""Quantising in blocks of 64 inputs, for `INT8_BLOCKS` and `INT4_BLOCKS`.

Each block of the inputs and of the weights is first turned by the same Hadamard matrix. That leaves their product as
it was, spreads an outlier over its whole block, and gives the weights the normal distribution that int4's levels fit.
"""

from typing import Any

import numba
import numpy as np
import torch
from llvmlite import ir
from numba import float32, types
from numba.extending import intrinsic

from parley.engines.kernels.formats import BLOCK, BLOCK_LINES, INT4_LEVELS
from parley.engines.kernels.pointers import F32, I8, I32, I64, at, call
from parley.engines.kernels.rowwise import ANY_ORDER, ROUNDER
from parley.engines.kernels.target import LANES, kernel
from parley.engines.kernels.tile import FIRST_SUM, SCALE

MIN_PEAK = 2.0**-95  # so that a block of zeros has a scale too
BLOCK_WORDS = BLOCK_LINES - FIRST_SUM

_FLOATS = ir.VectorType(F32, BLOCK)
_WORDS = ir.VectorType(I32, BLOCK)
_BYTES = ir.VectorType(I8, BLOCK)

_MAGNITUDES = tuple(map(float, INT4_LEVELS[8:]))
_DEVIATION = 23.0  # of the levels
_TRIED_SCALES = (0.88, 0.94, 1.0, 1.06, 1.12, 1.2)  # as multiples of the one that a block's own deviation suggests


def _in_every_lane(builder: Any, value: Any) -> Any:
    vector = ir.VectorType(value.type, BLOCK)(None)
    return builder.shuffle_vector(builder.insert_element(vector, value, I32(0)), vector, _WORDS(None))


def _emit_rotation(builder: Any, block: Any) -> Any:
    """Six rounds of sums and differences. They make the block 8 times as long, which `rotated` takes back."""
    for distance in (1, 2, 4, 8, 16, 32):
        partners = builder.shuffle_vector(block, block, _WORDS([i ^ distance for i in range(BLOCK)]))
        signs = _FLOATS([-1.0 if i & distance else 1.0 for i in range(BLOCK)])
        block = call(builder, f"llvm.fma.v{BLOCK}f32", _FLOATS, block, signs, partners)
    return block


@intrinsic
def _rotate(_: Any, pointer: Any) -> Any:
    def build(_context: Any, builder: Any, _signature: Any, args: Any) -> None:
        block = builder.bitcast(args[0], _FLOATS.as_pointer())
        builder.store(_emit_rotation(builder, builder.load(block, align=4)), block, align=4)

    return types.void(pointer), build


@intrinsic
def _encode_block(_: Any, values: Any, count: Any, zero_point: Any, words: Any) -> Any:
    """Rotate up to `count` values, and write them to `words` as int8. Their scale and first sum go just before."""

    def build(_context: Any, builder: Any, _signature: Any, args: Any) -> None:
        values, count, zero_point, words = args
        present = builder.icmp_signed(
            "<", _WORDS(list(range(BLOCK))), _in_every_lane(builder, builder.trunc(count, I32))
        )
        block = call(builder, f"llvm.masked.load.v{BLOCK}f32.p0", _FLOATS, values, I32(4), present, _FLOATS(None))
        block = _emit_rotation(builder, block)

        # Magnitudes are compared as bits, so that a NaN wins and reaches the outputs.
        magnitudes = builder.and_(builder.bitcast(block, _WORDS), _WORDS([0x7FFFFFFF] * BLOCK))
        peak = call(builder, f"llvm.vector.reduce.smax.v{BLOCK}i32", I32, magnitudes)
        peak = call(builder, "llvm.smax.i32", I32, peak, builder.bitcast(F32(MIN_PEAK), I32))
        scale = builder.fdiv(builder.bitcast(peak, F32), F32(127))

        scaled = builder.fmul(block, _in_every_lane(builder, builder.fdiv(F32(1), scale)))
        rounded = builder.bitcast(builder.fadd(scaled, _FLOATS([ROUNDER] * BLOCK)), _WORDS)
        integers = builder.sub(rounded, builder.bitcast(_FLOATS([ROUNDER] * BLOCK), _WORDS))
        total = call(builder, f"llvm.vector.reduce.add.v{BLOCK}i32", I32, integers)
        first_sum = builder.neg(builder.mul(total, builder.trunc(zero_point, I32)))
        builder.store(builder.trunc(integers, _BYTES), builder.bitcast(words, _BYTES.as_pointer()), align=4)
        builder.store(scale, builder.gep(words, [I64(SCALE)]))
        builder.store(builder.bitcast(first_sum, F32), builder.gep(words, [I64(FIRST_SUM)]))

    return types.void(values, types.int64, types.int64, words), build


@kernel()
def encode(row: np.ndarray, zero_point: int, words: np.ndarray) -> None:
    for block in range((len(row) + BLOCK - 1) // BLOCK):
        first = block * BLOCK
        _encode_block(at(row, (first,)), len(row) - first, zero_point, at(words, (block * BLOCK_WORDS - FIRST_SUM,)))


def rotated(weight: torch.Tensor) -> torch.Tensor:
    """The weights that give the same products with rotated inputs. Their width is a multiple of BLOCK."""
    result = weight.float().contiguous() / BLOCK
    _rotate_all(result.numpy().reshape(-1, BLOCK))
    return result


@kernel()
def _rotate_all(blocks: np.ndarray) -> None:
    for block in range(len(blocks)):
        _rotate(at(blocks, (block, 0)))


def as_int4_panels(weight: torch.Tensor) -> torch.Tensor:
    """The bytes of each panel's blocks, for rotated weights whose outputs are a multiple of PANEL."""
    blocks = weight.view(-1, BLOCK)
    codes = torch.empty(blocks.shape, dtype=torch.uint8)
    scales = torch.empty(len(blocks))
    _quantise_all(blocks.numpy(), codes.numpy(), scales.numpy())

    count = weight.shape[1] // BLOCK
    low, high = codes.view(torch.int32).view(-1, 2, LANES, count, BLOCK_LINES).permute(1, 0, 3, 4, 2)
    lines = low | high << 4  # [panel, block, line, lane]
    scale_pairs = scales.bfloat16().view(-1, 2, LANES, count).permute(0, 3, 2, 1).contiguous()
    scale_lines = scale_pairs.view(torch.int32).view(-1, count, 1, LANES)
    return torch.cat([scale_lines, lines], dim=2).flatten(1).view(torch.uint8)


@kernel(parallel=True)
def _quantise_all(blocks: np.ndarray, codes: np.ndarray, scales: np.ndarray) -> None:
    for block in numba.prange(len(blocks)):
        scales[block] = _quantise(blocks[block], codes[block])


@kernel(fastmath=ANY_ORDER)
def _quantise(block: np.ndarray, codes: np.ndarray) -> Any:
    """Fill in the codes that come nearest to the block, and return their scale."""
    energy = float32(MIN_PEAK)
    for i in range(BLOCK):
        energy += block[i] * block[i]
    factor = float32(_DEVIATION) / np.sqrt(energy / float32(BLOCK))

    best_factor = factor
    best_scale = energy * float32(0)  # which is NaN if a weight is
    best_fit = float32(0)
    for multiple in _TRIED_SCALES:
        tried_factor = factor / float32(multiple)
        overlap = float32(0)
        level_energy = float32(0)
        for i in range(BLOCK):
            _, level = _nearest_level(abs(block[i]) * tried_factor)
            overlap += level * abs(block[i])
            level_energy += level * level
        scale = overlap / level_energy  # by least squares, which leaves an error of `energy - fit`
        fit = overlap * scale
        if fit > best_fit:
            best_factor = tried_factor
            best_scale = scale
            best_fit = fit

    for i in range(BLOCK):
        rank, _ = _nearest_level(abs(block[i]) * best_factor)
        codes[i] = np.int32(float32(7) - rank if block[i] < 0 else float32(8) + rank)
    return best_scale


@kernel(forceinline=True)
def _nearest_level(magnitude: Any) -> tuple[Any, Any]:
    """Its rank among the positive levels, and the level."""
    rank = float32(0)
    level = float32(_MAGNITUDES[0])
    for higher in range(1, len(_MAGNITUDES)):
        is_nearer = magnitude > float32((_MAGNITUDES[higher - 1] + _MAGNITUDES[higher]) / 2)
        rank = float32(higher) if is_nearer else rank
        level = float32(_MAGNITUDES[higher]) if is_nearer else level
    return rank, level
