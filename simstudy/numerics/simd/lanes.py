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
from llvmlite import ir
from numba import types
from numba.core import cgutils
from numba.extending import intrinsic, lower_builtin, models, register_model, type_callable

from simstudy.core import Floats, Ints
from simstudy.numerics.compiled import helper, helper_in_place

WIDTH = 8
Lanes = Any  # in annotations: one such number, or an array of them

VECTOR = ir.VectorType(ir.DoubleType(), WIDTH)


class _LanesType(types.Type):  # type: ignore[misc]
    pass


_LANES = _LanesType("lanes")


@register_model(_LanesType)
class _LanesModel(models.PrimitiveModel):  # type: ignore[misc]
    def __init__(self, manager: Any, own_type: Any) -> None:
        super().__init__(manager, own_type, VECTOR)


def _in_every_lane(builder: Any, number: Any) -> Any:
    """Write the LLVM instructions that repeat a number."""
    index = ir.IntType(32)
    first = builder.insert_element(VECTOR(None), number, index(0))
    return builder.shuffle_vector(first, first, ir.VectorType(index, WIDTH)(None))


def _as_vector(context: Any, builder: Any, value: Any, given: Any) -> Any:
    return (
        value
        if given == _LANES
        else _in_every_lane(builder, context.cast(builder, value, given, types.f8))
    )


def _instruction(name: str) -> Callable[..., Any]:
    """Return what writes an LLVM instruction, or a call of a function such as llvm.sqrt."""

    def generate(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        pairs = zip(arguments, signature.args, strict=True)
        vectors = [_as_vector(context, builder, *pair) for pair in pairs]
        if hasattr(builder, name):
            return getattr(builder, name)(*vectors)
        kind = ir.FunctionType(VECTOR, [VECTOR] * len(vectors))
        function = cgutils.get_or_insert_function(builder.module, kind, f"{name}.v{WIDTH}f64")
        return builder.call(function, vectors)

    return generate


def _function(name: str) -> Any:
    return intrinsic(lambda _, x: (_LANES(x), _instruction(name)))


def _define(instruction: str, *operators: Callable[..., Any]) -> None:
    pairs = [(_LANES, _LANES)]
    for single in (types.Number, types.Boolean):
        pairs += [(_LANES, single), (single, _LANES)]
    for each in operators:
        type_callable(each)(lambda _: lambda x, y: _LANES if _LANES in (x, y) else None)
        for pair in pairs:
            lower_builtin(each, *pair)(_instruction(instruction))


_define("fadd", operator.add, operator.iadd)
_define("fsub", operator.sub, operator.isub)
_define("fmul", operator.mul, operator.imul)
_define("fdiv", operator.truediv, operator.itruediv)
sqrt, log, magnitude = map(_function, ("llvm.sqrt", "llvm.log", "llvm.fabs"))
multiply_add: Any = intrinsic(  # x y + z, rounded once where the processor can
    lambda _, x, y, z: (_LANES(x, y, z), _instruction("llvm.fmuladd"))
)
_dtype = intrinsic(lambda _: (types.DType(_LANES)(), lambda context, *_: context.get_dummy_value()))
splat = intrinsic(  # the same number in every lane
    lambda _, x: (_LANES(x), lambda c, b, sig, given: _as_vector(c, b, given[0], sig.args[0]))
)


@intrinsic  # type: ignore[untyped-decorator]
def _numbers(_: Any, array: Any) -> Any:
    """Return a pointer to the plain numbers of an array."""

    def generate(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        data = context.make_array(array)(context, builder, arguments[0]).data
        return builder.bitcast(data, ir.DoubleType().as_pointer())

    return types.CPointer(types.f8)(array), generate


def _access(kind: Any, strides: tuple[int, ...]) -> Callable[..., Any]:
    """Return what reads or writes a `kind` at some places, which count so many numbers each."""

    def generate(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        data = context.make_array(signature.args[0])(context, builder, arguments[0]).data
        address = builder.bitcast(data, ir.DoubleType().as_pointer())
        for place, stride in zip(arguments[1:], strides, strict=False):
            address = builder.gep(address, [builder.mul(place, place.type(stride))], inbounds=True)
        address = builder.bitcast(address, kind.as_pointer())
        if signature.return_type != types.void:
            return builder.load(address, align=8)
        builder.store(arguments[-1], address, align=8)
        return context.get_dummy_value()

    return generate


_CELL, _SPAN = _access(VECTOR, (WIDTH,)), _access(VECTOR, (1,))
_LANE = _access(ir.DoubleType(), (WIDTH, 1))
_PLACE = types.intp

# These take a contiguous array, of lanes or of plain numbers, as cells of WIDTH numbers, counted
# through all its dimensions. They check no bounds.
read: Any = intrinsic(lambda _, array, cell: (_LANES(array, _PLACE), _CELL))
write: Any = intrinsic(lambda _, array, cell, x: (types.void(array, _PLACE, _LANES), _CELL))
get: Any = intrinsic(lambda _, array, cell, lane: (types.f8(array, _PLACE, _PLACE), _LANE))
put: Any = intrinsic(
    lambda _, array, cell, lane, x: (types.void(array, _PLACE, _PLACE, types.f8), _LANE)
)
# Likewise for the WIDTH numbers from any place on.
read_from: Any = intrinsic(lambda _, array, place: (_LANES(array, _PLACE), _SPAN))
write_from: Any = intrinsic(lambda _, array, place, x: (types.void(array, _PLACE, _LANES), _SPAN))


@helper
def zeros(size: int) -> Lanes:
    """Return an array of `size` zeros, at an address that whole vectors can be read from."""
    memory = np.zeros((size + 1) * WIDTH)
    first = -np.int64(memory.ctypes.data) % (8 * WIDTH) // 8
    return memory[first : first + size * WIDTH].view(_dtype())


@helper
def matrix(rows: int, columns: int) -> Lanes:
    return zeros(rows * columns).reshape(rows, columns)


@helper_in_place
def clear(array: Lanes) -> None:
    for i in range(array.size * WIDTH):
        _numbers(array)[i] = 0.0


@helper_in_place
def load(source: Floats, rows: Ints, target: Lanes) -> None:
    """Fill each lane of the first cells of `target` from one of the `rows` of `source`."""
    for lane in range(WIDTH):
        row = np.uint64(rows[lane])
        for i in range(source.shape[1]):
            put(target, i, lane, source[row, i])


@helper_in_place
def store(source: Lanes, rows: Ints, target: Floats) -> None:
    """Write each lane of `source` to one of the `rows` of `target`."""
    for lane in range(WIDTH):
        row = np.uint64(rows[lane])
        for i in range(target.shape[1]):
            target[row, i] = get(source, i, lane)


@helper_in_place
def take(members: Ints, first: int, chosen: Ints) -> int:
    """Choose the next members for the lanes, the last for any left over; return how many."""
    for lane in range(WIDTH):
        chosen[lane] = members[min(first + lane, len(members) - 1)]
    return min(WIDTH, len(members) - first)


@helper_in_place
def invert(a: Lanes, n: int) -> Lanes:
    """Overwrite the first n rows and columns of the symmetric `a` with their inverse.

    Return the logarithm of their determinant, which is not finite unless they are positive
    definite. Each variable is swept in turn (Goodnight 1979), on the lower triangle.
    """
    log_det, row = splat(0.0), a.shape[1]
    for k in range(n):
        log_det += log(read(a, k * row + k))
        inverse = 1.0 / read(a, k * row + k)
        for i in range(k):
            write(a, i * row + k, read(a, k * row + i))
        for i in range(n):
            if i != k:
                gain = read(a, i * row + k) * inverse
                for j in range(i + 1):
                    if j != k:
                        write(a, i * row + j, read(a, i * row + j) - gain * read(a, j * row + k))
        for i in range(n):
            entry = read(a, i * row + k) * inverse
            write(a, i * row + k, entry)
            write(a, k * row + i, entry)
        write(a, k * row + k, 0.0 - inverse)
    for i in range(n):
        for j in range(i + 1):
            entry = 0.0 - read(a, i * row + j)
            write(a, i * row + j, entry)
            write(a, j * row + i, entry)
    return log_det


def aligned(*shape: int) -> Floats:
    """Return zeros (*shape, WIDTH), which a kernel can take as lanes by `cells_of`."""
    size = math.prod(shape) * WIDTH
    memory = np.zeros(size + WIDTH)
    first = -memory.ctypes.data % (8 * WIDTH) // 8
    return memory[first : first + size].reshape(*shape, WIDTH)


@helper
def cells_of(array: Floats) -> Lanes:
    """Return an `aligned` array (a, b, c, WIDTH) as lanes (a, b, c)."""
    return array.reshape(array.size).view(_dtype()).reshape(array.shape[:3])
