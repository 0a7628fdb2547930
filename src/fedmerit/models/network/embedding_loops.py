"""The categories' part in a network's first layer, compiled on explicit SIMD vectors.

A batch repeats few categories many times. So each category in it is multiplied by the layer's
weights once, and rows only add up those products.

A loop that the compiler vectorises by itself spends longer starting than adding one such short row.
So these loops work on vectors of `WIDTH` float32 numbers, which LLVM splits to fit any processor.
`load` and `store` touch a whole vector, so models and gradients need that much slack at their end.
"""

from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np
from llvmlite import ir
from numba import types
from numba.extending import intrinsic, models, register_model

from fedmerit.core.runtime import vectorised

WIDTH = 32
_VECTOR, _INDEX = ir.VectorType(ir.FloatType(), WIDTH), ir.IntType(32)
_ZEROS = ir.Constant(_VECTOR, None)
_at = np.uint64
Typed = tuple[Any, Callable[..., Any]]


class _SimdType(types.Type):
    pass


_SIMD = _SimdType("Simd")
register_model(_SimdType)(lambda manager, kind: models.PrimitiveModel(manager, kind, _VECTOR))


@intrinsic
def zeros(_: Any) -> Typed:
    return _SIMD(), lambda *_: _ZEROS


@intrinsic
def load(_: Any, flat: Any, start: Any) -> Typed:
    def emit(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        return builder.load(_address(context, builder, signature, values), align=4)

    return _SIMD(flat, types.intp), emit


@intrinsic
def store(_: Any, flat: Any, start: Any, vector: Any) -> Typed:
    def emit(context: Any, builder: Any, signature: Any, values: Any) -> None:
        builder.store(values[2], _address(context, builder, signature, values), align=4)

    return types.void(flat, types.intp, _SIMD), emit


@intrinsic
def spliced(_: Any, head: Any, count: Any, tail: Any) -> Typed:
    """The first `count` numbers of `head`, and the rest of `tail`."""

    def emit(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        is_head = builder.icmp_signed("<", _indices(*range(WIDTH)), _spread(builder, values[1]))
        return builder.select(is_head, values[0], values[2])

    return _SIMD(_SIMD, types.int32, _SIMD), emit


@intrinsic
def plus(_: Any, one: Any, other: Any) -> Typed:
    return _SIMD(_SIMD, _SIMD), lambda _, builder, __, values: builder.fadd(*values)


@intrinsic
def plus_scaled(_: Any, total: Any, factor: Any, vector: Any) -> Typed:
    def emit(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        product = builder.fmul(_spread(builder, values[1]), values[2], flags=["contract"])
        return builder.fadd(values[0], product, flags=["contract"])

    return _SIMD(_SIMD, types.float32, _SIMD), emit


@intrinsic
def inner(_: Any, one: Any, other: Any) -> Typed:
    def emit(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        terms = builder.fmul(*values)
        while (half := terms.type.count // 2) > 0:
            low, high = (_indices(*range(start, start + half)) for start in (0, half))
            terms = builder.fadd(*(builder.shuffle_vector(terms, terms, i) for i in (low, high)))
        return builder.extract_element(terms, _INDEX(0))

    return types.float32(_SIMD, _SIMD), emit


def _address(context: Any, builder: Any, signature: Any, values: Any) -> Any:
    data = context.make_array(signature.args[0])(context, builder, values[0]).data
    return builder.bitcast(builder.gep(data, [values[1]]), _VECTOR.as_pointer())


def _indices(*numbers: int) -> Any:
    return ir.Constant(ir.VectorType(_INDEX, len(numbers)), list(numbers))


def _spread(builder: Any, value: Any) -> Any:
    empty = ir.Constant(ir.VectorType(value.type, WIDTH), None)
    first = builder.insert_element(empty, value, _INDEX(0))
    return builder.shuffle_vector(first, empty, _indices(*[0] * WIDTH))


class Seen(NamedTuple):
    """The categories in one batch, each in a slot. All models of a stack share this.

    Attributes:
        slots: `[rows, columns]`.
        places: Where each slot's embedding lies in a model.
        starts: Each column's first slot, and then their number.
        slot_at: The reverse of `places`, with stale entries.
        table: Scratch space, `WIDTH` for each slot.
    """

    slots: np.ndarray
    places: np.ndarray
    starts: np.ndarray
    slot_at: np.ndarray
    table: np.ndarray


@vectorised
def aligned(size: int) -> np.ndarray:
    """Zeros that start on a cache line, with slack."""
    whole = np.zeros(size + 2 * WIDTH, np.float32)
    return whole[(64 - np.int64(whole.ctypes.data % 64)) // 4 :][: size + WIDTH]


@vectorised
def room_for(rows: int, columns: int, size: int) -> Seen:
    """`size` counts all embeddings' entries."""
    most = min(rows * columns, size) + 1
    return Seen(
        np.empty((rows, columns), np.uint32),
        np.zeros(most, np.uint32),
        np.zeros(columns + 1, np.uint32),
        np.zeros(size, np.uint32),
        aligned(most * WIDTH),
    )


@vectorised
def locate(embeddings: np.ndarray, codes: np.ndarray, rows: np.ndarray, seen: Seen) -> None:
    slots, places, starts, slot_at, _ = seen
    used = 0
    for column in range(len(embeddings)):
        start, width = embeddings[column, 0], embeddings[column, 1]
        for row in range(len(rows)):
            place = _at(start + codes[_at(rows[row]), column] * width)
            slot = slot_at[place]
            if slot >= used or places[slot] != place:
                slot_at[place], places[used] = used, place
                used += 1
            slots[row, column] = slot_at[place]
        starts[column + 1] = used


@vectorised
def add_products(
    embeddings: np.ndarray,
    model: np.ndarray,
    weights: int,
    seen: Seen,
    rows: int,
    units: int,
    out: np.ndarray,
) -> None:
    """To the flat `[rows, units]`. The embedded inputs' weights start at `model[weights]`."""
    slots, places, starts, _, table = seen
    for unit in range(0, units, WIDTH):
        first = weights + unit
        for column in range(len(embeddings)):
            width = embeddings[column, 1]
            for slot in range(starts[column], starts[column + 1]):
                total, place = zeros(), places[slot]
                for entry in range(width):
                    own = load(model, first + entry * units)
                    total = plus_scaled(total, model[_at(place + entry)], own)
                store(table, slot * WIDTH, spliced(total, units - unit, zeros()))
            first += width * units
        for row in range(rows):
            total = zeros()
            for column in range(len(embeddings)):
                total = plus(total, load(table, slots[row, column] * WIDTH))
            store(out, row * units + unit, plus(total, load(out, row * units + unit)))


@vectorised
def add_gradients(
    embeddings: np.ndarray,
    model: np.ndarray,
    weights: int,
    seen: Seen,
    rows: int,
    units: int,
    slopes: np.ndarray,
    gradient: np.ndarray,
) -> None:
    """Of `add_products`. The weights' part is overwritten, and the embeddings' is added to."""
    slots, places, starts, _, table = seen
    for unit in range(0, units, WIDTH):
        for slot in range(starts[-1]):
            store(table, slot * WIDTH, zeros())
        for row in range(rows):
            own = spliced(load(slopes, row * units + unit), units - unit, zeros())
            for column in range(len(embeddings)):
                start = slots[row, column] * WIDTH
                store(table, start, plus(load(table, start), own))
        first = weights + unit
        for column in range(len(embeddings)):
            for entry in range(embeddings[column, 1]):
                total, own = zeros(), spliced(load(model, first), units - unit, zeros())
                for slot in range(starts[column], starts[column + 1]):
                    place, summed = _at(places[slot] + entry), load(table, slot * WIDTH)
                    total = plus_scaled(total, model[place], summed)
                    gradient[place] += inner(own, summed)
                store(gradient, first, spliced(total, units - unit, load(gradient, first)))
                first += units
