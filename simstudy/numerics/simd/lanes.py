"""A number type for kernels that holds one value of each of eight fits.

Small matrices waste most of a processor: their loops are too short to vectorise. With a `Lanes`
in each cell, the same formulas do eight fits with one instruction. Every operation is plain IEEE
arithmetic within a lane, so no fit depends on its neighbours. There are no comparisons: a failed
square root leaves NaN in its lane.
"""

import math
import operator
from collections.abc import Callable
from typing import Any

import numpy as np
from numba import types
from numba.extending import intrinsic, lower_builtin, type_callable

from simstudy.core import Floats, Ints
from simstudy.numerics.compiled import helper, helper_in_place, helper_inlined
from simstudy.numerics.simd import instructions
from simstudy.numerics.simd.instructions import LANES, VECTOR, call, on_vectors, start_of

WIDTH = instructions.WIDTH
SHIFT = WIDTH.bit_length() - 1  # divides by WIDTH, with no test of the sign
Lanes = Any  # in annotations: one such number, or an array of them


def _calling(name: str) -> Callable[..., Any]:
    return on_vectors(lambda builder, *vectors: call(builder, name, *vectors))


def _define(instruction: str, *operators: Callable[..., Any]) -> None:
    generate = on_vectors(lambda builder, x, y: getattr(builder, instruction)(x, y))
    pairs = [(LANES, LANES)]
    for single in (types.Number, types.Boolean):
        pairs += [(LANES, single), (single, LANES)]
    for each in operators:
        type_callable(each)(lambda _: lambda x, y: LANES if LANES in (x, y) else None)
        for pair in pairs:
            lower_builtin(each, *pair)(generate)


_define("fadd", operator.add, operator.iadd)
_define("fsub", operator.sub, operator.isub)
_define("fmul", operator.mul, operator.imul)
_define("fdiv", operator.truediv, operator.itruediv)
sqrt = intrinsic(lambda _, x: (LANES(x), _calling("sqrt")))
log = intrinsic(lambda _, x: (LANES(x), _calling("log")))
magnitude = intrinsic(lambda _, x: (LANES(x), _calling("fabs")))
# x y + z, rounded once where the processor can
multiply_add: Any = intrinsic(lambda _, x, y, z: (LANES(x, y, z), _calling("fmuladd")))
# The same number in every lane
splat = intrinsic(lambda _, x: (LANES(x), on_vectors(lambda _, vector: vector)))
_dtype = intrinsic(lambda _: (types.DType(LANES)(), lambda context, *_: context.get_dummy_value()))


def _access(kind: Any, strides: tuple[int, ...]) -> Callable[..., Any]:
    """Return what reads or writes a `kind` at some places, which count so many numbers each."""

    def generate(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        address = start_of(context, builder, signature.args[0], arguments[0])
        for place, stride in zip(arguments[1:], strides, strict=False):
            address = builder.gep(address, [builder.mul(place, place.type(stride))], inbounds=True)
        address = builder.bitcast(address, kind.as_pointer())
        if signature.return_type != types.void:
            return builder.load(address, align=8)
        builder.store(arguments[-1], address, align=8)
        return context.get_dummy_value()

    return generate


_CELL, _SPAN = _access(VECTOR, (WIDTH,)), _access(VECTOR, (1,))
_LANE = _access(VECTOR.element, (WIDTH, 1))
_PLACE = types.intp

# These take a contiguous array, of lanes or of plain numbers, as cells of WIDTH numbers, counted
# through all its dimensions. They check no bounds.
read: Any = intrinsic(lambda _, array, cell: (LANES(array, _PLACE), _CELL))
write: Any = intrinsic(lambda _, array, cell, x: (types.void(array, _PLACE, LANES), _CELL))
get: Any = intrinsic(lambda _, array, cell, lane: (types.f8(array, _PLACE, _PLACE), _LANE))
put: Any = intrinsic(
    lambda _, array, cell, lane, x: (types.void(array, _PLACE, _PLACE, types.f8), _LANE)
)
# Likewise for the WIDTH numbers from any place on.
read_from: Any = intrinsic(lambda _, array, place: (LANES(array, _PLACE), _SPAN))
write_from: Any = intrinsic(lambda _, array, place, x: (types.void(array, _PLACE, LANES), _SPAN))


@helper
def unfilled_numbers(size: int) -> Floats:
    """Return plain numbers that start a cache line, with whatever their memory held."""
    memory = np.empty(size + WIDTH)
    first = -np.int64(memory.ctypes.data) % (8 * WIDTH) // 8
    return memory[first : first + size]


@helper
def unfilled(*shape: int) -> Lanes:
    """Return an array of lanes, with whatever its memory held."""
    size = WIDTH
    for length in shape:
        size *= length
    return unfilled_numbers(size).view(_dtype()).reshape(shape)


@helper
def zeros(size: int) -> Lanes:
    out = unfilled_numbers(size * WIDTH).view(_dtype())
    clear(out)
    return out


@helper
def matrix(rows: int, columns: int) -> Lanes:
    return zeros(rows * columns).reshape(rows, columns)


def aligned(*shape: int) -> Floats:
    """Return zeros (*shape, WIDTH) in Python, which a kernel can take as lanes by `cells_of`."""
    out = unfilled_numbers(math.prod(shape) * WIDTH).reshape(*shape, WIDTH)
    out.fill(0.0)
    return out


@helper
def cells_of(array: Floats) -> Lanes:
    """Return an `aligned` array (a, b, c, WIDTH) as lanes (a, b, c)."""
    return array.reshape(array.size).view(_dtype()).reshape(array.shape[:3])


@helper_inlined
def clear(array: Lanes) -> None:
    """Fill a contiguous array with zeros: lanes, or plain numbers that fill whole cells."""
    for cell in range(array.nbytes // 8 >> SHIFT):
        write(array, cell, splat(0.0))


@helper_in_place
def load(source: Floats, rows: Ints, target: Lanes) -> None:
    """Fill each lane of the first cells of `target` from one of the `rows` of `source`."""
    for lane in range(WIDTH):
        row = np.uint64(rows[lane])
        for i in range(source.shape[1]):
            put(target, i, lane, source[row, i])


@helper_in_place
def take(first: int, count: int, chosen: Ints) -> int:
    """Choose the next of `count` rows for the lanes, the last for any left over; say how many."""
    for lane in range(WIDTH):
        chosen[lane] = min(first + lane, count - 1)
    return min(WIDTH, count - first)
