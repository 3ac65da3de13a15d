"""Symmetric matrices whose diagonal blocks meet only in a border, in time linear in the blocks.

They are the Hessians of many subjects who each have their own parameters and share the last few.
Row k is stored as its own block's columns and then the border's. Wherever a function takes
`arrow`, None stands for a full matrix.
"""

import math
from typing import NamedTuple

import numpy as np

from simstudy.core import Floats, Ints
from simstudy.numerics.compiled import helper_in_place
from simstudy.numerics.linalg.dense import solve_cholesky
from simstudy.numerics.linalg.lapack import factor_large, invert_large_factor
from simstudy.numerics.simd.lanes import SHIFT, WIDTH, multiply_add, read_from, write_from


class Arrow(NamedTuple):
    columns: Ints  # (q, width), the full matrix's column of each stored entry
    copies: Floats  # (q, width), how often it stands there: 2 in the border, 0 if it is unused
    diagonal: Ints  # (q,), where each row holds its diagonal entry

    @classmethod
    def of(cls, blocks: int, size: int, shared: int) -> "Arrow":
        own, rows = blocks * size, np.arange(blocks * size + shared)
        in_block = rows < own
        diagonal = np.where(in_block, rows % max(size, 1), size + rows - own)
        first = np.where(in_block, rows - diagonal, 0)
        columns = np.hstack([first[:, None] + np.arange(size), np.tile(rows[own:], (len(rows), 1))])
        copies = np.ones(columns.shape)
        copies[:own, size:], copies[own:, :size] = 2.0, 0.0
        return cls(columns, copies, diagonal)


def full_inverse(arrow: Arrow, stored: Floats) -> Floats:
    """Return whole inverses (R, q, q) from their stored entries.

    Two blocks covary only through the border, so theirs is the covariance of their regressions
    on it.
    """
    q, border = stored.shape[1], np.flatnonzero(arrow.copies[0] == 2)
    sides = np.nan_to_num(stored[..., border])
    corner = sides[:, q - len(border) :]
    scale = np.sqrt(np.diagonal(corner, axis1=1, axis2=2))[:, None].clip(1e-150)
    out = sides / scale @ np.linalg.pinv(corner / scale / scale.mT) @ (sides / scale).mT
    rows, places = np.nonzero(arrow.copies)
    columns = arrow.columns[rows, places]
    out[:, rows, columns] = out[:, columns, rows] = stored[:, rows, places]
    return out


@helper_in_place
def column(arrow: Arrow | None, k: int, m: int) -> int:
    if arrow is None:
        return m
    return arrow.columns[k, m]


@helper_in_place
def copies(arrow: Arrow | None, k: int, m: int) -> float:
    if arrow is None:
        return 1.0
    return arrow.copies[k, m]


@helper_in_place
def diagonal(arrow: Arrow | None, k: int) -> int:
    if arrow is None:
        return k
    return arrow.diagonal[k]


@helper_in_place
def block_count(arrow: Arrow | None) -> int:
    if arrow is None:
        return 1
    count = 0
    for j in arrow.diagonal:
        count += j == 0
    return count


@helper_in_place
def scale(
    arrow: Arrow | None, a: Floats, units: Floats, v: Floats, out: Floats, whole: bool | np.bool_
) -> None:
    """Write diag(units) A diag(units) + v v' to `out`, without v v' outside the diagonal blocks.

    Unless the `whole` of a full matrix is wanted, only its lower triangle is sure to be written.
    """
    q, width = a.shape
    for k in range(q):
        if arrow is None and q >= WIDTH:
            unit, along = units[k], v[k]
            for cell in range(((q - 1 if whole else k) >> SHIFT) + 1):
                m = min(cell * WIDTH, q - WIDTH)  # the last numbers may be written twice
                scaled = read_from(a, k * q + m) * unit * read_from(units, m)
                write_from(out, k * q + m, multiply_add(along, read_from(v, m), scaled))
            continue
        for m in range(width):
            i = column(arrow, k, m)
            out[k, m] = a[k, m] * units[k] * units[i] + (copies(arrow, k, m) == 1) * v[k] * v[i]


@helper_in_place
def scaled_row(
    arrow: Arrow | None, a: Floats, units: Floats, v: Floats, k: int, x: Floats
) -> float:
    """Return row k of the matrix that `scale` writes, times x."""
    total = 0.0
    for m in range(a.shape[1]):
        i, times = column(arrow, k, m), copies(arrow, k, m)
        total += (a[k, m] * units[k] * units[i] * (times > 0) + (times == 1) * v[k] * v[i]) * x[i]
    if arrow is not None:
        m = arrow.diagonal[k]
        is_shared = arrow.copies[0, m] == 2  # and so is stored by the other rows
        for i in range(len(a) if is_shared else 0):
            total += (arrow.copies[i, m] == 2) * a[i, m] * units[k] * units[i] * x[i]
    return total


@helper_in_place
def hold(arrow: Arrow | None, a: Floats, b: Floats, given: Floats) -> None:
    """Change the system A x = b so that x is as `given`, wherever that is finite."""
    if arrow is None:
        for k in range(len(b)):
            if given[k] < np.inf:
                for m in range(len(b)):
                    entry = a[max(k, m), min(k, m)]
                    b[m] = given[m] if given[m] < np.inf else b[m] - entry * given[k]
                    a[k, m] = a[m, k] = 1.0 * (k == m)
        return
    for k in range(len(b)):
        for m in range(a.shape[1]):
            i = arrow.columns[k, m]
            if arrow.copies[k, m] and min(given[k], given[i]) < np.inf:
                if given[k] == np.inf:
                    b[k] -= a[k, m] * given[i]
                elif given[i] == np.inf and arrow.copies[k, m] == 2:
                    b[i] -= a[k, m] * given[k]
                a[k, m] = 1.0 * (k == i)
        if given[k] < np.inf:
            b[k] = given[k]


@helper_in_place
def factor(arrow: Arrow | None, a: Floats) -> bool:
    """Overwrite `a` with its Cholesky factor; say whether it is positive definite."""
    if arrow is None:
        return factor_large(a)
    q, width = a.shape
    for k in range(q):
        j = arrow.diagonal[k]
        if not a[k, j] > 0:
            return False
        inverse = 1 / math.sqrt(a[k, j])
        for m in range(j, width):
            a[k, m] *= inverse
        for m in range(j + 1, width):
            i, weight = arrow.columns[k, m], a[k, m]
            for n in range(np.uint64(m), np.uint64(width)):
                a[i, n] -= weight * a[k, n]
    return True


@helper_in_place
def solve(arrow: Arrow | None, root: Floats, b: Floats) -> None:
    """Overwrite `b` with x, where A x = b and `root` is the factor of A."""
    if arrow is None:
        solve_cholesky(root, b)
        return
    q, width = root.shape
    for k in range(q):
        b[k] /= root[k, arrow.diagonal[k]]
        for m in range(arrow.diagonal[k] + 1, width):
            b[arrow.columns[k, m]] -= root[k, m] * b[k]
    for k in range(q - 1, -1, -1):
        for m in range(arrow.diagonal[k] + 1, width):
            b[k] -= root[k, m] * b[arrow.columns[k, m]]
        b[k] /= root[k, arrow.diagonal[k]]


@helper_in_place
def invert(arrow: Arrow | None, root: Floats, out: Floats) -> None:
    """Write the stored entries of A's inverse, from the factor of A (Takahashi's recurrence)."""
    if arrow is None:
        invert_large_factor(root, out)
        return
    q, width = root.shape
    for k in range(q - 1, -1, -1):
        j = arrow.diagonal[k]
        for m in range(width - 1, j - 1, -1):
            i, total = arrow.columns[k, m], (m == j) / root[k, j]
            for n in range(j + 1, width):
                total -= root[k, n] * (out[i, n] if n >= m else out[arrow.columns[k, n], m])
            out[k, m] = total / root[k, j]
            if arrow.copies[k, m] == 1:
                out[i, j] = out[k, m]
