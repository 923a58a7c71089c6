"""Raw access to arrays, for the kernels' innermost loops."""

from typing import Any

from llvmlite import ir
from numba import types
from numba.core import cgutils
from numba.extending import intrinsic

I8 = ir.IntType(8)
I16 = ir.IntType(16)
I32 = ir.IntType(32)
I64 = ir.IntType(64)
F32 = ir.FloatType()


def call(builder: Any, name: str, returns: Any, *arguments: Any) -> Any:
    """Emit a call of one of LLVM's functions, or of the C library's."""
    kind = ir.FunctionType(returns, [argument.type for argument in arguments])
    return builder.call(cgutils.get_or_insert_function(builder.module, kind, name), arguments)


@intrinsic
def at(_: Any, array: Any, index: Any) -> Any:
    """A pointer to `array[index]`."""

    def build(context: Any, builder: Any, _signature: Any, args: Any) -> Any:
        data = context.make_array(array)(context, builder, args[0])
        parts = zip(cgutils.unpack_tuple(builder, args[1]), index, strict=True)
        indices = [context.cast(builder, value, kind, types.intp) for value, kind in parts]
        return cgutils.get_item_pointer(context, builder, array, data, indices)

    return types.CPointer(array.dtype)(array, index), build


@intrinsic
def recast(_: Any, pointer: Any, element: Any) -> Any:
    """The same address, as a pointer to another type of number."""

    def build(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        return builder.bitcast(args[0], context.get_value_type(signature.return_type))

    return types.CPointer(element.instance_type)(pointer, element), build


@intrinsic
def bytes_between(_: Any, start: Any, end: Any) -> Any:
    def build(_context: Any, builder: Any, _signature: Any, args: Any) -> Any:
        return builder.sub(builder.ptrtoint(args[1], I64), builder.ptrtoint(args[0], I64))

    return types.int64(start, end), build


@intrinsic
def to_bits(_: Any, value: Any) -> Any:
    """Of a float32. Positive floats are in the same order as their bits."""
    return types.int32(types.float32), lambda _context, builder, _signature, args: builder.bitcast(args[0], I32)


@intrinsic
def from_bits(_: Any, bits: Any) -> Any:
    return types.float32(types.int32), lambda _context, builder, _signature, args: builder.bitcast(args[0], F32)
