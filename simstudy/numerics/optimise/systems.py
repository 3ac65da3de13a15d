"""The symmetric linear systems of Newton steps: eight small ones at a time, or one large one."""

from typing import NamedTuple

import numpy as np

from simstudy.core import Bools, Floats, Ints
from simstudy.numerics.compiled import helper_in_place
from simstudy.numerics.linalg.arrow import Arrow, factor, invert, solve
from simstudy.numerics.simd import lanes
from simstudy.numerics.simd.cholesky import factor_lanes, invert_factored_lanes
from simstudy.numerics.simd.lanes import WIDTH, multiply_add, read, write
from simstudy.numerics.simd.transposing import from_rows, to_rows, triangles_from_rows

BY_LAPACK = 48  # rows of a full matrix, from which LAPACK is the faster


class Systems(NamedTuple):
    """Each slot has a system A x = b. The caller writes b, and A or its lower triangle."""

    matrices: Floats  # (slots, q, width)
    sides: Floats  # (slots, q)
    definite: Bools  # (slots,)
    inverses: Floats  # as `matrices`
    inverted: Bools  # (1,), whether `inverses` are those of the present matrices
    slots: Ints  # their numbers
    cells: Floats  # room for the small matrices in lanes, and for their sides as a last row

    @classmethod
    def of(cls, q: int, width: int, arrow: Arrow | None) -> "Systems":
        in_lanes = arrow is None and q < BY_LAPACK
        count = WIDTH if in_lanes else 1
        matrices, inverses = np.zeros((2, count, q, width))
        cells = lanes.aligned((q + 1) * in_lanes, q)
        sides = np.zeros((count, q))
        definite, inverted = np.zeros(count, bool), np.zeros(1, bool)
        return cls(matrices, sides, definite, inverses, inverted, np.arange(count), cells)


@helper_in_place
def _solve_in_lanes(systems: Systems) -> None:
    a, q = systems.cells, systems.sides.shape[1]
    if q >= WIDTH:
        triangles_from_rows(systems.matrices, systems.slots, a)
    else:
        from_rows(systems.matrices, systems.slots, q * q, a)
    from_rows(systems.sides, systems.slots, q, a[q])
    factor_lanes(a, q, q + 1)
    for i in range(q - 1, -1, -1):
        x = read(a, q * q + i) * read(a, i * q + i)
        write(a, q * q + i, x)
        for k in range(i):
            write(a, q * q + k, multiply_add(0.0 - x, read(a, i * q + k), read(a, q * q + k)))
    for slot in range(WIDTH):
        systems.definite[slot] = q == 0 or lanes.get(a, q * q - 1, slot) < np.inf
        for i in range(q):
            systems.sides[slot, i] = lanes.get(a, q * q + i, slot)


@helper_in_place
def solve_systems(systems: Systems, arrow: Arrow | None) -> None:
    """Overwrite each b with x, where A is positive definite."""
    systems.inverted[0] = False
    if arrow is None and len(systems.slots) > 1:
        _solve_in_lanes(systems)
        return
    systems.definite[0] = factor(arrow, systems.matrices[0])
    if systems.definite[0]:
        solve(arrow, systems.matrices[0], systems.sides[0])


@helper_in_place
def invert_systems(systems: Systems, arrow: Arrow | None) -> None:
    """Write the stored entries of the inverses of the matrices that were last solved with."""
    q = systems.sides.shape[1]
    if arrow is not None or len(systems.slots) == 1:
        invert(arrow, systems.matrices[0], systems.inverses[0])
    elif not systems.inverted[0]:
        invert_factored_lanes(systems.cells, q)
        to_rows(systems.cells, systems.slots, q * q, systems.inverses, np.bool_(False))
    systems.inverted[0] = True


@helper_in_place
def solve_again(systems: Systems, slot: int, b: Floats, arrow: Arrow | None) -> None:
    """Overwrite another `b` with x, once the matrix has been inverted. The slot's x is lost."""
    if arrow is not None:
        solve(arrow, systems.matrices[0], b)
        return
    side = systems.sides[slot]
    for k in range(len(b)):
        side[k] = b[k]
    for k in range(len(b)):
        b[k] = 0.0
        for m in range(len(b)):
            b[k] += systems.inverses[slot, k, m] * side[m]
