"""Loops over short vectors and small matrices, eight numbers at a time.

numba's own vectorised loops spend longer on getting ready than such arrays take, and may not
reorder a sum. Arrays here are contiguous, and are padded with zeros to a multiple of WIDTH, unless
a function says that any length will do.
"""

from typing import Any

import numpy as np
from llvmlite import ir
from numba import types
from numba.extending import intrinsic

from simstudy.core import Floats
from simstudy.numerics.compiled import helper, helper_in_place, helper_inlined
from simstudy.numerics.simd import lanes
from simstudy.numerics.simd.instructions import (
    INDEX,
    LANES,
    MANY_REGISTERS,
    VECTOR,
    call,
    repeated,
    start_of,
)
from simstudy.numerics.simd.lanes import SHIFT, WIDTH, get, multiply_add, read, splat, write
from simstudy.numerics.simd.special import total

ROWS = 8 if MANY_REGISTERS else 4  # how many rows of a matrix product are summed at a time


def _read_some(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
    array, place, count = arguments
    address = builder.gep(start_of(context, builder, signature.args[0], array), [place])
    places = ir.VectorType(count.type, WIDTH)(list(range(WIDTH)))
    wanted = builder.icmp_unsigned("<", places, repeated(builder, count))
    given = builder.bitcast(address, VECTOR.as_pointer()), INDEX(8), wanted, VECTOR(None)
    return call(builder, "masked.load", *given, suffix=".p0")


# read_some(array, place, count) reads a vector at `place`, with zeros for all but the first `count`
# numbers. It touches no others.
read_some: Any = intrinsic(
    lambda _, array, place, count: (LANES(array, types.intp, types.intp), _read_some)
)


@helper_in_place
def padded(length: int) -> int:
    return (length + WIDTH - 1) & -WIDTH


@helper
def zeros(rows: int, columns: int) -> Floats:
    """Return a matrix that starts a cache line. Its `columns` are padded."""
    out = lanes.unfilled_numbers(rows * columns).reshape(rows, columns)
    lanes.clear(out)
    return out


@helper_inlined
def assign(out: Floats, factor: float, a: Floats) -> None:
    for cell in range(out.size >> SHIFT):
        write(out, cell, factor * read(a, cell))


@helper_inlined
def add(out: Floats, factor: float, a: Floats) -> None:
    for cell in range(out.size >> SHIFT):
        write(out, cell, multiply_add(factor, read(a, cell), read(out, cell)))


@helper_inlined
def add_product(out: Floats, factor: float, a: Floats, b: Floats) -> None:
    for cell in range(out.size >> SHIFT):
        write(out, cell, multiply_add(factor * read(a, cell), read(b, cell), read(out, cell)))


@helper_inlined
def dot(a: Floats, b: Floats) -> float:
    """Return a'b, for any length."""
    sums = splat(0.0)
    for cell in range(a.size >> SHIFT):
        sums = multiply_add(read(a, cell), read(b, cell), sums)
    out = total(sums)
    for i in range(a.size & -WIDTH, a.size):
        out += get(a, 0, i) * get(b, 0, i)
    return float(out)


@helper_inlined
def sum_of(a: Floats) -> float:
    """Return the sum of a vector of any length."""
    sums = splat(0.0)
    for place in range(0, len(a), WIDTH):
        sums += read_some(a, place, len(a) - place)
    return float(total(sums))


@helper_inlined
def dot_from(a: Floats, i: int, b: Floats, j: int, length: int) -> float:
    """Return the product of the stretches, of any length, that start at a[i] and b[j]."""
    sums = read_some(a, i, length) * read_some(b, j, length)
    done = WIDTH
    while done < length:
        left = length - done
        sums = multiply_add(read_some(a, i + done, left), read_some(b, j + done, left), sums)
        done += WIDTH
    return float(total(sums))


@helper_in_place
def long_dot(a: Floats, b: Floats) -> float:
    """Return a'b, for any length, from four running sums that the processor advances at once."""
    s0 = s1 = s2 = s3 = splat(0.0)
    cells = (len(a) >> SHIFT) & -4
    for cell in range(0, cells, 4):
        s0 = multiply_add(read(a, cell), read(b, cell), s0)
        s1 = multiply_add(read(a, cell + 1), read(b, cell + 1), s1)
        s2 = multiply_add(read(a, cell + 2), read(b, cell + 2), s2)
        s3 = multiply_add(read(a, cell + 3), read(b, cell + 3), s3)
    done = cells * WIDTH
    return float(total((s0 + s1) + (s2 + s3)) + dot_from(a, done, b, done, len(a) - done))


@helper_in_place
def add_matrix_product(out: Floats, factor: float, a: Floats, b: Floats) -> None:
    """Add a multiple of A B to `out`. Only the rows of B and `out` need be padded.

    Rows go in blocks of ROWS, and the last fills a short block. The compiler drops unused sums.
    """
    width = out.shape[1] >> SHIFT
    last = np.uint64(len(out) - 1)
    for top in range(0, len(out), ROWS):
        i0, i1 = np.uint64(top), min(np.uint64(top + 1), last)
        i2, i3 = min(np.uint64(top + 2), last), min(np.uint64(top + 3), last)
        i4, i5 = min(np.uint64(top + 4), last), min(np.uint64(top + 5), last)
        i6, i7 = min(np.uint64(top + 6), last), min(np.uint64(top + 7), last)
        for cell in range(width):
            s0 = s1 = s2 = s3 = s4 = s5 = s6 = s7 = splat(0.0)
            for k in range(np.uint64(len(b))):
                x = read(b, np.int64(k) * width + cell)
                s0, s1 = multiply_add(a[i0, k], x, s0), multiply_add(a[i1, k], x, s1)
                s2, s3 = multiply_add(a[i2, k], x, s2), multiply_add(a[i3, k], x, s3)
                s4, s5 = multiply_add(a[i4, k], x, s4), multiply_add(a[i5, k], x, s5)
                s6, s7 = multiply_add(a[i6, k], x, s6), multiply_add(a[i7, k], x, s7)
            for i, sums in enumerate((s0, s1, s2, s3, s4, s5, s6, s7)[:ROWS]):
                if top + i < len(out):
                    place = (top + i) * width + cell
                    write(out, place, multiply_add(factor, sums, read(out, place)))
