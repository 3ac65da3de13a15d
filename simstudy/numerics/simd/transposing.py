"""Move long rows of eight fits into lanes and back, in squares of eight by eight numbers."""

from typing import Any

import numpy as np
from numba import types
from numba.extending import intrinsic

from simstudy.core import Floats, Ints
from simstudy.numerics.compiled import helper_in_place, helper_inlined
from simstudy.numerics.simd.instructions import GAPS, INDEX, LANES, VECTOR, shuffled, start_of
from simstudy.numerics.simd.lanes import WIDTH, Lanes, get, put, read_from, write, write_from

_SQUARE = types.UniTuple(LANES, WIDTH)


def _transpose(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
    """Swap the off-diagonal blocks of 4 by 4 numbers, then those of 2 by 2 in each, and so on."""
    data = start_of(context, builder, signature.args[0], arguments[0])
    first = builder.gep(builder.bitcast(data, VECTOR.as_pointer()), [arguments[1]])
    cells = [builder.load(builder.gep(first, [INDEX(i)]), align=8) for i in range(WIDTH)]
    for gap in GAPS:
        upper = [WIDTH + m - gap if m & gap else m for m in range(WIDTH)]
        lower = [WIDTH + m if m & gap else m + gap for m in range(WIDTH)]
        cells = [
            shuffled(builder, cells[i & ~gap], cells[i | gap], lower if i & gap else upper)
            for i in range(WIDTH)
        ]
    return context.make_tuple(builder, _SQUARE, cells)


# transposed(array, cell) gives, for each lane, its numbers in WIDTH cells from that one on.
transposed: Any = intrinsic(lambda _, array, cell: (_SQUARE(array, types.intp), _transpose))


@helper_inlined
def _square_from_rows(source: Floats, rows: Ints, length: int, first: int, target: Lanes) -> None:
    for lane in range(WIDTH):
        write(target, first + lane, read_from(source, rows[lane] * length + first))
    square = transposed(target, first)
    for i in range(WIDTH):
        write(target, first + i, square[i])


@helper_in_place
def triangles_from_rows(source: Floats, rows: Ints, target: Lanes) -> None:
    """Fill the lanes with at least the lower triangles of WIDTH matrices, of WIDTH rows or more."""
    q = source.shape[1]
    for k in range(q):
        for cell in range(k // WIDTH + 1):
            _square_from_rows(source, rows, q * q, k * q + min(cell * WIDTH, q - WIDTH), target)


@helper_in_place
def from_rows(source: Floats, rows: Ints, length: int, target: Lanes) -> None:
    """Fill the lanes from WIDTH rows of a contiguous array, whose rows have this length."""
    whole = length - length % WIDTH
    for first in range(0, whole, WIDTH):
        _square_from_rows(source, rows, length, first, target)
    for lane in range(WIDTH):
        for i in range(whole, length):
            put(target, i, lane, get(source, 0, rows[lane] * length + i))


@helper_in_place
def to_rows(source: Lanes, rows: Ints, length: int, target: Floats, adds: bool | np.bool_) -> None:
    """Write the first lanes to as many rows of a contiguous array, or add them."""
    whole = length - length % WIDTH
    for first in range(0, whole, WIDTH):
        square = transposed(source, first)
        for lane in range(WIDTH):
            if lane < len(rows):
                place, own = rows[lane] * length + first, square[lane]
                write_from(target, place, own + read_from(target, place) if adds else own)
    for lane in range(len(rows)):
        for i in range(whole, length):
            place, number = rows[lane] * length + i, get(source, i, lane)
            put(target, 0, place, number + get(target, 0, place) if adds else number)
