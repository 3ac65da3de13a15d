"""Linear combinations of an array's rows, eight numbers at a time.

A row holds one quantity's derivatives by every parameter. Rows are too short for numba's own
vectorised loops, which spend longer on checking for overlap than on the arithmetic.
"""

from typing import Any

import numpy as np
from llvmlite import ir
from numba import types
from numba.core import cgutils
from numba.extending import intrinsic

from simstudy.core import Floats
from simstudy.numerics.compiled import helper

LANES = 8


def aligned_rows(count: int, least_width: int) -> Floats:
    """Return zeros in rows that each fill whole cache lines."""
    width = -(-least_width // LANES) * LANES
    memory = np.zeros(count * width + LANES)
    skip = -memory.ctypes.data // 8 % LANES
    return memory[skip : skip + count * width].reshape(count, width)


@helper
def lower(a: int, b: int) -> int:
    """Return the place of a symmetric matrix's entry, when only its lower triangle is kept."""
    row = max(a, b)
    return (row * (row + 1) >> 1) + min(a, b)


def _combination(adds: bool) -> Any:
    def typed(_: Any, rows: Any, target: Any, *terms: Any) -> Any:
        def generate(context: Any, builder: Any, signature: Any, arguments: Any) -> None:
            array = context.make_array(rows)(context, builder, arguments[0])
            width, vector = (
                builder.extract_value(array.shape, 1),
                ir.VectorType(ir.DoubleType(), LANES),
            )
            given = list(
                zip(cgutils.unpack_tuple(builder, arguments[2]), signature.args[2], strict=True)
            )

            def start_of(row: Any, kind: Any) -> Any:
                offset = builder.mul(context.cast(builder, row, kind, types.intp), width)
                return builder.bitcast(builder.gep(array.data, [offset]), vector.as_pointer())

            def spread(weight: Any, kind: Any) -> Any:
                one = context.cast(builder, weight, kind, types.float64)
                first = builder.insert_element(vector(None), one, ir.IntType(32)(0))
                return builder.shuffle_vector(
                    first, first, ir.VectorType(ir.IntType(32), LANES)(None)
                )

            out = start_of(arguments[1], target)
            pairs = [
                (spread(*w), start_of(*row)) for w, row in zip(given[::2], given[1::2], strict=True)
            ]
            with cgutils.for_range(builder, builder.udiv(width, width.type(LANES))) as loop:
                place = builder.gep(out, [loop.index])
                total = builder.load(place, align=8) if adds else None
                for weight, source in pairs:
                    term = builder.fmul(
                        weight, builder.load(builder.gep(source, [loop.index]), align=8)
                    )
                    total = term if total is None else builder.fadd(total, term)
                builder.store(total, place, align=8)

        return types.void(rows, target, types.StarArgTuple.from_types(terms)), generate

    return intrinsic(typed)


# put(w, i, a, j, b, k, ...) sets w[i] = a w[j] + b w[k] + ..., and add(...) adds that to w[i].
put, add = _combination(False), _combination(True)
