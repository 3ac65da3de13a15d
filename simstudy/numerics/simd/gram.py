"""The products of a matrix's rows with each other, a vector of terms at a time.

The BLAS that numpy ships takes twice as long on processors that it does not know, and would need
the rows copied into order first. A vector holds eight numbers in double precision, or sixteen in
single. The functions here learn which from the type of their argument `one`.
"""

import math
from typing import Any

import numpy as np
from llvmlite import ir
from numba import types
from numba.core import cgutils
from numba.extending import intrinsic

from simstudy.core import Floats, Ints
from simstudy.numerics.compiled import helper_in_place, helper_inlined, kernel
from simstudy.numerics.simd.instructions import INDEX, LANES, VECTOR, call, shuffled, start_of
from simstudy.numerics.simd.lanes import WIDTH, Lanes, splat, unfilled

LONGEST_SINGLE = 1e18  # a row whose square single precision still holds
VECTORS = 64  # of a row at a time, so that four rows fit the fastest cache
PANEL = 40  # blocks of four rows that fit the next one
Four = tuple[Lanes, Lanes, Lanes, Lanes]


def _vector_of(context: Any, one: Any) -> Any:
    return ir.VectorType(context.get_value_type(one), WIDTH * 64 // one.bitwidth)


@intrinsic  # type: ignore[untyped-decorator]
def _as_numbers(_: Any, one: Any, array: Any) -> Any:
    """Return a pointer to an array's memory as numbers like `one`, and how many fill a vector."""

    def generate(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        kind = _vector_of(context, one)
        data = start_of(context, builder, array, arguments[1])
        both = builder.bitcast(data, kind.element.as_pointer()), ir.IntType(64)(kind.count)
        return context.make_tuple(builder, signature.return_type, both)

    return types.Tuple((types.CPointer(one), types.int64))(one, array), generate


@intrinsic  # type: ignore[untyped-decorator]
def _multiply_add(_: Any, one: Any, x: Any, y: Any, z: Any) -> Any:
    """Do as `lanes.multiply_add`, with the vectors' bits taken as numbers like `one`."""

    def generate(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        kind = _vector_of(context, one)
        vectors = [builder.bitcast(own, kind) for own in arguments[1:]]
        return builder.bitcast(call(builder, "fmuladd", *vectors, kind=kind), VECTOR)

    return LANES(one, x, y, z), generate


@intrinsic  # type: ignore[untyped-decorator]
def _totals(_: Any, one: Any, four: Any) -> Any:
    """Return the sum of each of four vectors. Two are halved into one at each step."""

    def generate(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        kind = _vector_of(context, one)

        def halved(x: Any, y: Any) -> Any:
            even, odd = (shuffled(builder, x, y, range(i, 2 * kind.count, 2)) for i in (0, 1))
            return builder.fadd(even, odd)

        a, b, c, d = (builder.bitcast(x, kind) for x in cgutils.unpack_tuple(builder, arguments[1]))
        sums = halved(halved(a, b), halved(c, d))
        for _ in range(kind.count // WIDTH):
            sums = halved(sums, sums)
        each = [builder.extract_element(sums, INDEX(i)) for i in range(4)]
        return context.make_tuple(builder, signature.return_type, each)

    return types.UniTuple(one, 4)(one, four), generate


@helper_in_place
def _add(one: Any, x: Lanes, others: Four, sums: Four) -> Four:
    return (
        _multiply_add(one, x, others[0], sums[0]),
        _multiply_add(one, x, others[1], sums[1]),
        _multiply_add(one, x, others[2], sums[2]),
        _multiply_add(one, x, others[3], sums[3]),
    )


@helper_inlined
def _products(one: Any, first: Lanes, second: Lanes, vectors: int) -> Any:
    """Return the products of a block's four rows with those of another."""
    a = b = c = d = splat(0.0), splat(0.0), splat(0.0), splat(0.0)
    for v in range(np.uint64(vectors)):
        others = second[v, 0], second[v, 1], second[v, 2], second[v, 3]
        a = _add(one, first[v, 0], others, a)
        b = _add(one, first[v, 1], others, b)
        c = _add(one, first[v, 2], others, c)
        d = _add(one, first[v, 3], others, d)
    return _totals(one, a), _totals(one, b), _totals(one, c), _totals(one, d)


@helper_inlined
def _write(products: Any, i: int, k: int, adding: bool, out: np.ndarray) -> None:
    """Put the products of the blocks i and k into both triangles, but for the diagonal."""
    inside = k < i and 4 * i + 4 <= len(out)
    for m in range(4):
        row = np.uint64(4 * i + m)
        for n in range(4):
            column = np.uint64(4 * k + n)
            if inside or column < row < np.uint64(len(out)):
                value = products[m][n]
                out[row, column] = out[column, row] = value + out[row, column] if adding else value


@helper_in_place
def _pack(one: Any, source: Floats, factor: float, vectors: int, i: int, packed: Lanes) -> None:
    """Write factor x source as row i, among the three others of its block, and fill up with 0."""
    numbers, width = _as_numbers(one, packed)
    place = ((i // 4) * 4 * packed.shape[1] + i % 4) * width
    for v in range(len(source) // width):
        for lane in range(width):
            numbers[place + 4 * width * v + lane] = factor * source[np.uint64(width * v + lane)]
    for n in range(len(source) // width * width, vectors * width):
        value = factor * source[n] if n < len(source) else 0.0
        numbers[place + 4 * width * (n // width) + n % width] = value


@helper_in_place
def _multiply(one: Any, packed: Lanes, vectors: int, adding: bool, out: np.ndarray) -> None:
    for panel in range(0, len(packed), PANEL):
        for i in range(panel, len(packed)):
            for k in range(panel, min(panel + PANEL, i + 1)):
                _write(_products(one, packed[i], packed[k], vectors), i, k, adding, out)


@kernel
def gram(matrix: Floats, rows: Ints, out: np.ndarray) -> None:
    """Write M M' to `out`, where M is matrix[rows]. A negative row stands for zeros.

    An `out` of single precision takes half the time, and is good to about 1e-7 of the rows'
    lengths. A row that is too long for it is shortened.
    """
    one = out.dtype.type(1)
    longest = LONGEST_SINGLE if out.itemsize == 4 else math.inf
    size = len(rows)
    blocks = (size + 3) // 4
    width = _as_numbers(one, out)[1]
    packed = unfilled(blocks, min(matrix.shape[1] // width + 2, VECTORS), 4)
    factors = np.zeros(4 * blocks)
    for start in range(0, max(matrix.shape[1], 1), VECTORS * width):
        count = min(VECTORS * width, matrix.shape[1] - start)
        vectors = (count + width - 1) // width
        for i in range(4 * blocks):
            row = matrix[rows[i]] if i < size and rows[i] >= 0 else matrix[0, :0]
            if start == 0 and i < size:
                squares = 0.0
                for n in range(len(row)):
                    squares += row[n] ** 2
                factors[i] = longest / math.sqrt(squares) if squares > longest**2 else 1.0
                out[i, i] = squares * factors[i] ** 2
            _pack(one, row[start : start + count], factors[i], vectors, i, packed)
        _multiply(one, packed, vectors, start > 0, out)
