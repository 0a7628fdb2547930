"""Two of the processor's instructions that Numba does not choose by itself. No index is checked."""

from typing import Any

from llvmlite import ir
from numba import types
from numba.extending import intrinsic


def _address(context: Any, builder: Any, signature: Any, given: Any, kind: ir.Type) -> Any:
    array = context.make_array(signature.args[0])(context, builder, given[0])
    return builder.bitcast(builder.gep(array.data, [given[1]]), kind.as_pointer())


@intrinsic
def add_pair(_: Any, cells: Any, place: Any, first: Any, second: Any) -> Any:
    """`cells[place : place + 2] += first, second`, as one vector of float64."""

    def emit(context: Any, builder: Any, signature: Any, given: Any) -> None:
        pair = ir.Constant(kind := ir.VectorType(ir.DoubleType(), 2), None)
        for lane in range(2):
            pair = builder.insert_element(pair, given[2 + lane], ir.IntType(32)(lane))
        address = _address(context, builder, signature, given, kind)
        builder.store(builder.fadd(builder.load(address, align=8), pair), address, align=8)

    return types.void(cells, types.uint64, types.float64, types.float64), emit


@intrinsic
def prefetch(_: Any, array: Any, place: Any) -> Any:
    """Start to load `array[place]` into the cache."""

    def emit(context: Any, builder: Any, signature: Any, given: Any) -> None:
        address = _address(context, builder, signature, given, ir.IntType(8))
        whole = ir.IntType(32)
        kind = ir.FunctionType(ir.VoidType(), [address.type, whole, whole, whole])
        call = builder.module.declare_intrinsic("llvm.prefetch", [address.type], kind)
        # For reading, into the nearest cache, of data.
        builder.call(call, [address, whole(0), whole(3), whole(1)])

    return types.void(array, types.uint64), emit
