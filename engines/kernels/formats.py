"""How weights are stored, and the one step that multiplies each kind.

A panel is PANEL outputs of a matrix. A line of it holds each output's weights for `group` neighbouring inputs, and
meets those inputs as one word of 32 bits. Numba has no 16-bit floats, so a format goes by its array's element type.
"""

from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np
import torch
from llvmlite import ir
from numba.np.numpy_support import as_dtype

from parley.engines.kernels.pointers import F32, I8, I16, I32, call
from parley.engines.kernels.target import ARM, FEATURES, LANES, PANEL
from parley.engines.types import Precision

# One vector register, seen as each type.
FLOATS = ir.VectorType(F32, LANES)
WORDS = ir.VectorType(I32, LANES)
SHORTS = ir.VectorType(I16, 2 * LANES)
BYTES = ir.VectorType(I8, 4 * LANES)

HAS_VNNI = ("avx512vnni" if LANES == 16 else "avxvnni") in FEATURES
HAS_SDOT = "dotprod" in FEATURES
HAS_BYTE_DOTS = HAS_VNNI or HAS_SDOT
HAS_BFLOAT16_DOTS = LANES == 16 and "avx512bf16" in FEATURES


# A format in blocks takes this many inputs together, with a scale of their own: see `blocks.py`.
BLOCK = 64
BLOCK_LINES = BLOCK // 4
# What the 16 codes of int4 stand for: Lloyd and Max's levels for a normal distribution, whose deviation is 23 here.
INT4_LEVELS = (-63, -48, -37, -29, -22, -15, -9, -3, 3, 9, 15, 22, 29, 37, 48, 63)
INT4_ZERO_POINT = 64  # so that a level has 7 bits, and two products cannot overflow 16
INT8_ZERO_POINT = 128 if HAS_VNNI else 0  # VNNI takes its weights unsigned, and Arm's sdot signed


class Format(NamedTuple):
    element: type  # of a packed matrix's array, which is how a kernel tells the format
    stored: torch.dtype
    group: int  # how many inputs one step multiplies
    widen: Callable[[Any, list[Any]], list[Any]]  # the two halves of a line, from memory's form to the step's
    step: Callable[[Any, Any, Any, Any], Any]  # from sums, weights and a word in every lane, to new sums
    zero_point: int = 0  # added to each weight that a step sees
    in_blocks: bool = False
    per_element: int = 1  # weights in one of `stored`

    @property
    def has_block_scales(self) -> bool:
        """Then each block starts with one more line, which holds a bfloat16 for each output."""
        return self.per_element > 1

    @property
    def line_bytes(self) -> int:
        return PANEL * self.group * self.stored.itemsize // self.per_element

    @property
    def stretch(self) -> "Stretch":
        if self.in_blocks:
            return Stretch(BLOCK, (BLOCK_LINES + self.has_block_scales) * self.line_bytes, BLOCK_LINES + 2)
        return Stretch(self.group, self.line_bytes, 1)


class Stretch(NamedTuple):
    """What a panel, and a row of encoded inputs, is a whole number of: a line, or a block of lines."""

    inputs: int
    panel_bytes: int
    input_words: int


def _as_stored(_builder: Any, halves: list[Any]) -> list[Any]:
    return halves


def _from_float16(builder: Any, halves: list[Any]) -> list[Any]:
    return [builder.fpext(builder.bitcast(half, ir.VectorType(ir.HalfType(), LANES)), FLOATS) for half in halves]


def from_bfloat16(builder: Any, halves: list[Any]) -> list[Any]:
    """Output j lies next to output j + LANES, so a shift and a mask widen them."""
    whole = builder.shuffle_vector(*halves, _indices(range(4 * LANES)))
    return _split_words(builder, builder.bitcast(whole, WORDS))


def _from_int8(builder: Any, halves: list[Any]) -> list[Any]:
    return [builder.sext(half, SHORTS) for half in halves]


def _from_int4(builder: Any, halves: list[Any]) -> list[Any]:
    """Output j has the low four bits of each byte, and output j + LANES the high four."""
    line = builder.shuffle_vector(*halves, _indices(range(4 * LANES)))
    shifted = builder.bitcast(builder.lshr(builder.bitcast(line, SHORTS), SHORTS([4] * 2 * LANES)), BYTES)
    return [_look_up_levels(builder, builder.and_(each, BYTES([15] * 4 * LANES))) for each in (line, shifted)]


def _look_up_levels(builder: Any, codes: Any) -> Any:
    levels = [level + INT4_ZERO_POINT for level in INT4_LEVELS]
    if ARM:
        return _call_neon(builder, "tbl1.v16i8", BYTES(levels * 2), codes)
    name = "llvm.x86.avx512.pshuf.b.512" if LANES == 16 else "llvm.x86.avx2.pshuf.b"
    return call(builder, name, BYTES, BYTES(levels * (LANES // 4)), codes)


def _multiply_floats(builder: Any, sums: Any, weights: Any, word: Any) -> Any:
    operands = (builder.bitcast(each, FLOATS) for each in (word, weights, sums))
    return call(builder, f"llvm.fma.v{LANES}f32", FLOATS, *operands)


def _dot_bfloat16(builder: Any, sums: Any, weights: Any, word: Any) -> Any:
    weights = builder.bitcast(weights, WORDS)
    if HAS_BFLOAT16_DOTS:
        return call(builder, "llvm.x86.avx512bf16.dpbf16ps.512", FLOATS, sums, weights, word)
    low_weights, high_weights = _split_words(builder, weights)
    low_inputs, high_inputs = _split_words(builder, word)
    sums = _multiply_floats(builder, sums, high_weights, high_inputs)
    return _multiply_floats(builder, sums, low_weights, low_inputs)


def _dot_shorts(builder: Any, sums: Any, weights: Any, word: Any) -> Any:
    shorts = builder.bitcast(word, SHORTS)
    if ARM:
        wide = ir.VectorType(I32, 2 * LANES)
        products = builder.mul(builder.sext(weights, wide), builder.sext(shorts, wide))
        return _add_neighbours(builder, sums, products)
    name = "llvm.x86.avx512.pmaddw.d.512" if LANES == 16 else "llvm.x86.avx2.pmadd.wd"
    return builder.add(sums, call(builder, name, WORDS, weights, shorts))  # one instruction, where there is VNNI


def _dot_bytes(builder: Any, sums: Any, weights: Any, word: Any) -> Any:
    if HAS_BYTE_DOTS or ARM:
        return _dot_small_bytes(builder, sums, weights, word)
    # The weights' signs move to the inputs, which leaves the weights 7 bits.
    inputs = builder.bitcast(word, BYTES)
    is_negative = builder.icmp_signed("<", weights, BYTES(None))
    magnitudes = builder.select(is_negative, builder.neg(weights), weights)
    if LANES == 8:
        signed = call(builder, "llvm.x86.avx2.psign.b", BYTES, inputs, weights)
    else:
        signed = builder.select(is_negative, builder.neg(inputs), inputs)
    return _dot_small_bytes(builder, sums, magnitudes, builder.bitcast(signed, WORDS))


def _dot_small_bytes(builder: Any, sums: Any, weights: Any, word: Any) -> Any:
    """Exact on every processor for weights from 0 to 127."""
    if HAS_VNNI:
        name = f"llvm.x86.avx512.vpdpbusd.{32 * LANES}"
        return call(builder, name, WORDS, sums, builder.bitcast(weights, WORDS), word)
    inputs = builder.bitcast(word, BYTES)
    if HAS_SDOT:
        return _call_neon(builder, "sdot.v4i32.v16i8", sums, weights, inputs)
    if ARM:
        wide = ir.VectorType(I32, 4 * LANES)
        return _add_neighbours(builder, sums, builder.mul(builder.sext(weights, wide), builder.sext(inputs, wide)))
    name = "llvm.x86.avx512.pmaddubs.w.512" if LANES == 16 else "llvm.x86.avx2.pmadd.ub.sw"
    pairs = call(builder, name, SHORTS, weights, inputs)
    return _dot_shorts(builder, sums, pairs, SHORTS([1] * 2 * LANES))


def _indices(numbers: range) -> Any:
    return ir.VectorType(I32, len(numbers))(list(numbers))


def _call_neon(builder: Any, name: str, *vectors: Any) -> Any:
    """A vector is two of NEON's registers, so the instruction runs on each half. It returns the first one's type."""
    results = []
    for half in (0, 1):
        operands = []
        for vector in vectors:
            count = vector.type.count // 2
            operands.append(builder.shuffle_vector(vector, vector, _indices(range(half * count, (half + 1) * count))))
        results.append(call(builder, f"llvm.aarch64.neon.{name}", operands[0].type, *operands))
    return builder.shuffle_vector(*results, _indices(range(vectors[0].type.count)))


def _split_words(builder: Any, words: Any) -> list[Any]:
    """The low and the high bfloat16 of each word, both as the bits of a float32."""
    low = builder.shl(words, WORDS([16] * LANES))
    high = builder.and_(words, WORDS([-0x10000] * LANES))
    return [low, high]


def _add_neighbours(builder: Any, sums: Any, products: Any) -> Any:
    """Add each group of neighbouring products to its lane of the sums."""
    count = products.type.count
    group = count // LANES
    for first in range(group):
        one_of_each_group = builder.shuffle_vector(products, products, _indices(range(first, count, group)))
        sums = builder.add(sums, one_of_each_group)
    return sums


# Inputs stay float32, so these three are exact for their weights.
FLOAT32 = Format(np.float32, torch.float32, 1, _as_stored, _multiply_floats)
FLOAT16 = Format(np.int16, torch.float16, 1, _from_float16, _multiply_floats)
BFLOAT16 = Format(np.uint16, torch.bfloat16, 1, from_bfloat16, _multiply_floats)
# Inputs are rounded to bfloat16 too.
BFLOAT16_PAIRS = Format(np.uint32, torch.bfloat16, 2, _as_stored, _dot_bfloat16)
# A scale for each output, and one for each row of inputs, which become int16 or int8. The sums are exact.
INT8_PAIRS = Format(np.int8, torch.int8, 2, _from_int8, _dot_shorts)
INT8_QUADS = Format(np.uint8, torch.uint8, 4, _as_stored, _dot_bytes, INT8_ZERO_POINT)
# For decoders, whose inputs have outliers that one scale and 8 bits cannot hold.
INT8_BLOCKS = Format(np.int32, torch.uint8, 4, _as_stored, _dot_bytes, INT8_ZERO_POINT, in_blocks=True)
INT4_BLOCKS = Format(
    np.int64, torch.uint8, 4, _from_int4, _dot_small_bytes, INT4_ZERO_POINT, in_blocks=True, per_element=2
)

FORMATS = FLOAT32, FLOAT16, BFLOAT16, BFLOAT16_PAIRS, INT8_PAIRS, INT8_QUADS, INT8_BLOCKS, INT4_BLOCKS


def exact(dtype: torch.dtype) -> Format:
    """The format that holds weights of this type as they are."""
    return next((each for each in FORMATS if each.stored == dtype), FLOAT32)


def of_element(numba_type: Any) -> Format:
    """The format of a packed matrix whose elements have this type."""
    return next(each for each in FORMATS if each.element == as_dtype(numba_type))


def fastest(precision: Precision) -> Format:
    """This processor's fastest format, for a model that stays accurate when its inputs are rounded."""
    if precision is Precision.INT8:
        return INT8_QUADS if HAS_BYTE_DOTS else INT8_PAIRS
    # bfloat16 dot products beat float32 multiplications only on AMD's processors, which are those with SSE4a.
    return BFLOAT16_PAIRS if HAS_BFLOAT16_DOTS and "sse4a" in FEATURES else BFLOAT16


def with_finer_inputs(form: Format) -> Format:
    """The same weights with finer inputs, for layers that are a small share of the work."""
    if form is BFLOAT16_PAIRS:
        return BFLOAT16
    if form is INT8_QUADS:
        return INT8_PAIRS
    return form
