"""What robust errors and tests take from each fit's bread and meat. Small ones go by eights.

Derivation: docs/methods/sem.md, "Scores".
"""

import numpy as np

from simstudy.core import Floats, Ints
from simstudy.numerics.compiled import compact_kernel, helper_in_place
from simstudy.numerics.linalg.batched import inverse, trace_of
from simstudy.numerics.simd import lanes
from simstudy.numerics.simd.cholesky import factor_lanes, invert_factored_lanes
from simstudy.numerics.simd.lanes import WIDTH, multiply_add, read, splat, write
from simstudy.numerics.simd.transposing import from_rows, to_rows

LARGE = 48  # rows, from which numpy is the faster


def sandwich(bread: Floats, meat: Floats) -> Floats:
    """Return each A B A, for symmetric matrices."""
    if bread.shape[1] >= LARGE:
        return bread @ meat @ bread
    out = np.empty(bread.shape)
    room = lanes.aligned(3, *bread.shape[1:])
    _fill_sandwiches(np.ascontiguousarray(bread), np.ascontiguousarray(meat), room, out)
    return out


def relative_trace(information: Floats, meat: Floats) -> Floats:
    """Return each tr(I^-1 B), for semidefinite I. What has no information adds next to nothing."""
    if information.shape[1] >= LARGE:
        return trace_of(inverse(information), meat)
    out = np.empty(len(meat) + WIDTH)
    room = lanes.aligned(2, *meat.shape[1:])
    _fill_traces(np.ascontiguousarray(information), np.ascontiguousarray(meat), room, out)
    return out[: len(meat)]


@helper_in_place
def _load_eight(left: Floats, right: Floats, first: int, fits: Ints, room: Floats) -> None:
    """Take the `fits` from `first` on, and load their two matrices."""
    lanes.take(first, len(left), fits)
    from_rows(left, fits, left[0].size, room[0])
    from_rows(right, fits, left[0].size, room[1])


@compact_kernel
def _fill_sandwiches(bread: Floats, meat: Floats, room: Floats, out: Floats) -> None:
    q, a, b, half = bread.shape[1], room[0], room[1], room[2]
    fits = np.empty(WIDTH, np.int64)
    for first in range(0, len(out), WIDTH):
        _load_eight(bread, meat, first, fits, room)
        for left, right, product, is_last in ((a, b, half, False), (half, a, b, True)):
            for top in range(0, q, 2):  # two rows at a time keep the processor busy
                other = min(top + 1, q - 1)
                for k in range(other + 1 if is_last else q):
                    upper = lower = splat(0.0)
                    for m in range(q):
                        entry = read(right, k * q + m)
                        upper = multiply_add(read(left, top * q + m), entry, upper)
                        lower = multiply_add(read(left, other * q + m), entry, lower)
                    write(product, top * q + k, upper)
                    write(product, other * q + k, lower)
        for i in range(q):
            for k in range(i):
                write(b, k * q + i, read(b, i * q + k))
        to_rows(b, fits[: len(out) - first], q * q, out, np.bool_(False))


@compact_kernel
def _fill_traces(information: Floats, meat: Floats, room: Floats, out: Floats) -> None:
    q, a, b = meat.shape[1], room[0], room[1]
    fits = np.empty(WIDTH, np.int64)
    for first in range(0, len(meat), WIDTH):
        _load_eight(information, meat, first, fits, room)
        for k in range(q):
            write(a, k * q + k, read(a, k * q + k) * (1 + 1e-12) + 1e-150)
        factor_lanes(a, q, q)
        invert_factored_lanes(a, q)
        trace = splat(0.0)
        for cell in range(q * q):
            trace = multiply_add(read(a, cell), read(b, cell), trace)
        write(out, first // WIDTH, trace)
