"""The one piece of hand-written vector code: a few rows times one panel, with the sums held in registers.

A panel is `depth` lines of PANEL numbers. Numba has no 16-bit floats, so the element type says what they are:

    float32   as they stand
    int16     the bits of float16
    uint16    the bits of bfloat16, column j next to column j + LANES, so a shift and a mask widen them
"""

from typing import Any

from llvmlite import ir
from numba import types
from numba.core import cgutils
from numba.extending import intrinsic

from engines.kernels.target import LANES, ROWS, kernel

I8, I32, I64, F32 = ir.IntType(8), ir.IntType(32), ir.IntType(64), ir.FloatType()
FLOATS, WORDS, HALVES = (ir.VectorType(kind, LANES) for kind in (F32, I32, ir.HalfType()))
PREFETCH_BYTES = 4096


@intrinsic
def at(_: Any, array: Any, index: Any) -> Any:
    """A pointer to `array[index]`."""

    def build(context: Any, builder: Any, _signature: Any, args: Any) -> Any:
        data = context.make_array(array)(context, builder, args[0])
        parts = zip(cgutils.unpack_tuple(builder, args[1]), index, strict=True)
        indices = [context.cast(builder, value, kind, types.intp) for value, kind in parts]
        return cgutils.get_item_pointer(context, builder, array, data, indices)

    return types.CPointer(array.dtype)(array, index), build


def _vector_at(builder: Any, pointer: Any, offset: int, kind: Any) -> Any:
    return builder.bitcast(builder.gep(pointer, [I64(offset)]), kind.as_pointer())


def _load_line(builder: Any, line: Any, element: Any) -> list[Any]:
    """One line of a panel, as two vectors of float32."""
    if element == types.uint16:
        pairs = builder.load(_vector_at(builder, line, 0, WORDS), align=2)
        low, high = builder.shl(pairs, WORDS([16] * LANES)), builder.and_(pairs, WORDS([-0x10000] * LANES))
        return [builder.bitcast(low, FLOATS), builder.bitcast(high, FLOATS)]
    if element == types.int16:
        halves = [builder.load(_vector_at(builder, line, offset, HALVES), align=2) for offset in (0, LANES)]
        return [builder.fpext(half, FLOATS) for half in halves]
    return [builder.load(_vector_at(builder, line, offset, FLOATS), align=4) for offset in (0, LANES)]


def _emit_tile(builder: Any, rows: int, element: Any, args: Any) -> None:
    first, x, x_stride, panel, panel_stride, y, y_stride, depth, add = args
    fma = cgutils.get_or_insert_function(builder.module, ir.FunctionType(FLOATS, [FLOATS] * 3), f"llvm.fma.v{LANES}f32")
    prefetch = cgutils.get_or_insert_function(
        builder.module, ir.FunctionType(ir.VoidType(), [I8.as_pointer(), I32, I32, I32]), "llvm.prefetch.p0"
    )

    def row_starts(base: Any, stride: Any) -> list[Any]:
        return [builder.gep(base, [builder.mul(builder.add(first, I64(row)), stride)]) for row in range(rows)]

    inputs = row_starts(x, x_stride)
    sums = [[cgutils.alloca_once_value(builder, FLOATS(None)) for _ in range(2)] for _ in range(rows)]
    with cgutils.for_range(builder, depth) as loop:
        line = builder.gep(panel, [builder.mul(loop.index, panel_stride)])
        ahead = builder.gep(builder.bitcast(line, I8.as_pointer()), [I64(PREFETCH_BYTES)])
        builder.call(prefetch, [ahead, I32(0), I32(3), I32(1)])
        weights = _load_line(builder, line, element)
        for start, totals in zip(inputs, sums, strict=True):
            value = builder.insert_element(FLOATS(None), builder.load(builder.gep(start, [loop.index])), I32(0))
            spread = builder.shuffle_vector(value, FLOATS(None), WORDS(None))
            for total, weight in zip(totals, weights, strict=True):
                builder.store(builder.call(fma, [spread, weight, builder.load(total)]), total)

    outputs = [
        (total, _vector_at(builder, start, half * LANES, FLOATS))
        for start, totals in zip(row_starts(y, y_stride), sums, strict=True)
        for half, total in enumerate(totals)
    ]
    with builder.if_then(add):
        for total, output in outputs:
            builder.store(builder.fadd(builder.load(output, align=4), builder.load(total)), total)
    for total, output in outputs:
        builder.store(builder.load(total), output, align=4)


@intrinsic
def _tile(
    _: Any, rows: Any, first: Any, x: Any, xs: Any, panel: Any, ps: Any, y: Any, ys: Any, depth: Any, add: Any
) -> Any:
    def build(_context: Any, builder: Any, _signature: Any, args: Any) -> None:
        done = builder.append_basic_block()
        switch = builder.switch(args[0], done)
        for count in range(1, ROWS + 1):
            case = builder.append_basic_block()
            switch.add_case(I64(count), case)
            builder.position_at_end(case)
            _emit_tile(builder, count, panel.dtype, args[1:])
            builder.branch(done)
        builder.position_at_end(done)

    size = types.int64
    return types.void(size, size, x, size, panel, size, y, size, size, types.boolean), build


@kernel()
def times_panel(
    rows: int, x: Any, x_stride: int, panel: Any, panel_stride: int, y: Any, y_stride: int, depth: int, add: bool
) -> None:
    """y[:rows, :PANEL] = (or, with `add`, +=) x[:rows, :depth] @ panel. The arrays are pointers from `at`."""
    first = 0
    for tiles_left in range((rows + ROWS - 1) // ROWS, 0, -1):
        count = (rows - first) // tiles_left
        _tile(count, first, x, x_stride, panel, panel_stride, y, y_stride, depth, add)
        first += count
