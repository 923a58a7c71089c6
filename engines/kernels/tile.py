"""The innermost loop of every product: a few rows times one panel, with the sums held in registers."""

from typing import Any, NamedTuple

import numpy as np
from llvmlite import ir
from numba import types
from numba.core import cgutils
from numba.extending import intrinsic

from parley.engines.kernels import formats
from parley.engines.kernels.formats import BLOCK_LINES, FLOATS, WORDS
from parley.engines.kernels.pointers import I8, I32, I64, call
from parley.engines.kernels.target import LANES, PANEL, ROWS, kernel

PREFETCH_BYTES = 4096
CACHE_LINE = 64

# The two words before a row of integer inputs, or before each of its blocks.
SCALE = -1
FIRST_SUM = -2  # what its sums start from

# Values of `accumulate`. They are NumPy's, because Numba compiles a kernel anew for each literal that it is given.
OVERWRITE = np.bool_(False)
ACCUMULATE = np.bool_(True)


class _Operands(NamedTuple):
    """What a tile is given at run time, as LLVM values."""

    first_row: Any
    x: Any
    x_stride: Any
    panel: Any
    stretch_bytes: Any
    y: Any
    y_stride: Any
    stretches: Any
    accumulate: Any
    prefetch_start: Any  # in bytes from `panel`
    prefetch_step: Any  # in bytes for each stretch


def _pointer(builder: Any, base: Any, offset: int, kind: Any) -> Any:
    return builder.bitcast(builder.gep(base, [I64(offset)]), kind.as_pointer())


def broadcast(builder: Any, row: Any, index: Any) -> Any:
    """The word `row[index]` in every lane."""
    value = builder.insert_element(FLOATS(None), builder.load(builder.gep(row, [index])), I32(0))
    return builder.bitcast(builder.shuffle_vector(value, FLOATS(None), WORDS(None)), WORDS)


def _keep_rolled(back_edge: Any) -> None:
    """Unrolled, a tile's loop runs out of registers and takes over twice as long."""
    option = back_edge.module.add_metadata(["llvm.loop.unroll.disable"])
    loop = ir.MDValue(back_edge.module, [], name=str(len(back_edge.module.metadata)))
    loop.operands = loop, option  # LLVM knows a loop's options by this reference to itself
    back_edge.set_metadata("llvm.loop", loop)


def _row_starts(builder: Any, base: Any, stride: Any, first_row: Any, rows: int) -> list[Any]:
    offsets = (builder.mul(builder.add(first_row, I64(row)), stride) for row in range(rows))
    return [builder.gep(base, [offset]) for offset in offsets]


class _Lines(NamedTuple):
    """Lines of a panel that are summed without a break, as LLVM values."""

    first: Any
    stride: Any
    number: Any
    prefetch_start: Any  # an address
    prefetch_step: Any


def _load_line(builder: Any, form: formats.Format, line: Any) -> list[Any]:
    half_line = ir.VectorType(I8, form.line_bytes // 2)
    return [builder.load(_pointer(builder, line, half * half_line.count, half_line), align=4) for half in (0, 1)]


def _prefetch(builder: Any, address: Any, size: int) -> None:
    for offset in range(0, size, CACHE_LINE):
        call(builder, "llvm.prefetch.p0", ir.VoidType(), builder.gep(address, [I64(offset)]), I32(0), I32(3), I32(1))


def _emit_sums(builder: Any, form: formats.Format, lines: _Lines, inputs: list[Any]) -> list[list[Any]]:
    """The loop over lines. Returns each row's two vectors of sums."""
    sums = []
    for row in inputs:
        initial = FLOATS(None) if form.stored.is_floating_point else broadcast(builder, row, I64(FIRST_SUM))
        sums.append([cgutils.alloca_once_value(builder, initial) for _ in range(2)])

    with cgutils.for_range(builder, lines.number) as loop:
        ahead = builder.gep(lines.prefetch_start, [builder.mul(loop.index, lines.prefetch_step)])
        _prefetch(builder, ahead, form.line_bytes)
        line = builder.gep(lines.first, [builder.mul(loop.index, lines.stride)])
        weights = form.widen(builder, _load_line(builder, form, line))
        for row, totals in zip(inputs, sums, strict=True):
            word = broadcast(builder, row, loop.index)
            for total, weight in zip(totals, weights, strict=True):
                builder.store(form.step(builder, builder.load(total), weight, word), total)
        last_block = builder.block
    _keep_rolled(last_block.terminator)
    return [[builder.load(total) for total in totals] for totals in sums]


def _input_scale(builder: Any, row: Any) -> Any:
    return builder.bitcast(broadcast(builder, row, I64(SCALE)), FLOATS)


def _emit_block_sums(builder: Any, form: formats.Format, blocks: _Lines, inputs: list[Any]) -> list[list[Any]]:
    """The loop over blocks. Each one's exact sums are scaled, and added up as floats."""
    totals = [[cgutils.alloca_once_value(builder, FLOATS(None)) for _ in range(2)] for _ in inputs]
    line_step = builder.sdiv(blocks.prefetch_step, I64(BLOCK_LINES + form.has_block_scales))
    with cgutils.for_range(builder, blocks.number) as loop:
        block = builder.gep(blocks.first, [builder.mul(loop.index, blocks.stride)])
        ahead = builder.gep(blocks.prefetch_start, [builder.mul(loop.index, blocks.prefetch_step)])
        if form.has_block_scales:
            _prefetch(builder, builder.gep(ahead, [I64(-form.line_bytes)]), form.line_bytes)
        first_line = builder.gep(block, [I64(form.has_block_scales * form.line_bytes)])
        lines = _Lines(first_line, I64(form.line_bytes), I64(BLOCK_LINES), ahead, line_step)
        first_word = builder.add(builder.mul(loop.index, I64(form.stretch.input_words)), I64(-FIRST_SUM))
        words = [builder.gep(row, [first_word]) for row in inputs]
        sums = _emit_sums(builder, form, lines, words)

        weight_scales = (
            formats.from_bfloat16(builder, _load_line(builder, form, block)) if form.has_block_scales else []
        )
        for row, row_sums, row_totals in zip(words, sums, totals, strict=True):
            for half, total in enumerate(row_totals):
                scale = _input_scale(builder, row)
                if weight_scales:
                    scale = builder.fmul(scale, builder.bitcast(weight_scales[half], FLOATS))
                exact = builder.sitofp(row_sums[half], FLOATS)
                builder.store(call(builder, f"llvm.fma.v{LANES}f32", FLOATS, exact, scale, builder.load(total)), total)
        last_block = builder.block
    _keep_rolled(last_block.terminator)
    return [[builder.load(total) for total in row_totals] for row_totals in totals]


def _emit_tile(builder: Any, rows: int, form: formats.Format, packed: bool, operands: _Operands) -> None:
    """The code for exactly `rows` rows. A `packed` panel has its scales and biases just before its lines."""
    inputs = _row_starts(builder, operands.x, operands.x_stride, operands.first_row, rows)
    panel = builder.bitcast(operands.panel, I8.as_pointer())
    stride = I64(form.stretch.panel_bytes) if packed else operands.stretch_bytes
    ahead = builder.gep(panel, [operands.prefetch_start])
    stretches = _Lines(panel, stride, operands.stretches, ahead, operands.prefetch_step)
    sums = (_emit_block_sums if form.in_blocks else _emit_sums)(builder, form, stretches, inputs)
    outputs = _row_starts(builder, operands.y, operands.y_stride, operands.first_row, rows)

    def floats_at(index: int) -> Any:
        return builder.load(_pointer(builder, panel, 4 * index, FLOATS), align=4)

    for row, output_row, results in zip(inputs, outputs, sums, strict=True):
        for half, result in enumerate(results):
            column = half * LANES
            output = _pointer(builder, output_row, column, FLOATS)
            if form.in_blocks:
                result = builder.fmul(result, floats_at(column - 2 * PANEL))
            elif not form.stored.is_floating_point:
                scales = builder.fmul(_input_scale(builder, row), floats_at(column - 2 * PANEL))
                result = builder.fmul(builder.sitofp(result, FLOATS), scales)
            if packed:
                biases = floats_at(column - PANEL)
                result = builder.fadd(result, biases)
            accumulated = builder.fadd(builder.load(output, align=4), result)
            builder.store(builder.select(operands.accumulate, accumulated, result), output, align=4)


def _tile(packed: bool) -> Any:
    """An intrinsic that takes a number of rows and a tuple of `_Operands`, and jumps to the code for that many."""

    @intrinsic
    def tile(_: Any, rows: Any, operand_types: Any) -> Any:
        def build(_context: Any, builder: Any, _signature: Any, args: Any) -> None:
            form = formats.of_element(_Operands(*operand_types).panel.dtype)
            operands = _Operands(*cgutils.unpack_tuple(builder, args[1]))
            done = builder.append_basic_block()
            switch = builder.switch(args[0], done)
            for count in range(1, ROWS + 1):
                case = builder.append_basic_block()
                switch.add_case(I64(count), case)
                builder.position_at_end(case)
                _emit_tile(builder, count, form, packed, operands)
                builder.branch(done)
            builder.position_at_end(done)

        return types.void(types.int64, operand_types), build

    return tile


_plain_tile = _tile(packed=False)
_packed_tile = _tile(packed=True)


@kernel()
def times_panel(
    rows: int, x: Any, x_stride: int, panel: Any, panel_stride: int, y: Any, y_stride: int, depth: int, accumulate: bool
) -> None:
    """y[:rows, :PANEL] = (or +=) x[:rows, :depth] @ panel. All three are pointers to float32, from `at`."""
    line_bytes = 4 * panel_stride
    times_lines(rows, x, x_stride, panel, line_bytes, y, y_stride, depth, accumulate, 16 * line_bytes)


@kernel()
def times_lines(
    rows: int,
    x: Any,
    x_stride: int,
    panel: Any,
    line_bytes: int,
    y: Any,
    y_stride: int,
    depth: int,
    accumulate: bool,
    prefetch_start: int,
) -> None:
    """`times_panel` for a panel of any floats. It fetches as many lines from `prefetch_start` bytes after `panel`."""
    first = 0
    for tiles_left in range((rows + ROWS - 1) // ROWS, 0, -1):
        count = (rows - first) // tiles_left
        operands = first, x, x_stride, panel, line_bytes, y, y_stride, depth, accumulate, prefetch_start, line_bytes
        _plain_tile(count, operands)
        first += count


@kernel()
def times_weights(
    rows: int, x: Any, x_stride: int, panel: Any, stride: int, y: Any, y_stride: int, depth: int, accumulate: bool
) -> None:
    """`times_panel` for encoded inputs, and a packed panel of `depth` stretches that are `stride` bytes long."""
    tiles = (rows + ROWS - 1) // ROWS
    # Each tile fetches its part of the next panel, so that memory is busy for as long as the arithmetic is.
    prefetch_step = (stride + tiles - 1) // tiles
    first = 0
    for tile in range(tiles):
        count = (rows - first) // (tiles - tile)
        prefetch_start = PREFETCH_BYTES if tiles == 1 else depth * (stride + tile * prefetch_step)
        operands = first, x, x_stride, panel, stride, y, y_stride, depth, accumulate, prefetch_start, prefetch_step
        _packed_tile(count, operands)
        first += count
