"""Solve V = F V F' + Q for every person. Matrices are (n, n, persons).

Derivation: docs/methods/dsem.md, "The first occasions".
"""

import math

from simstudy.core import Floats
from simstudy.numerics.compiled import helper_in_place, helper_inlined, helper_making_arrays
from simstudy.numerics.simd import lanes
from simstudy.numerics.simd.lanes import WIDTH, Lanes, multiply_add, splat
from simstudy.numerics.simd.special import largest, maximum
from simstudy.numerics.simd.stacked import load, small_matrix, store

MAX_DOUBLINGS = 40
SETTLED = 1e-6  # a doubling that adds this share leaves about its square


@helper_in_place
def _solve_pair(f: Floats, v: Floats) -> None:
    """Solve for a state of two. Powers of F are a F + b I, where a follows an AR(2) process."""
    for i in range(f.shape[2]):
        f00, f01, f10, f11 = f[0, 0, i], f[0, 1, i], f[1, 0, i], f[1, 1, i]
        q00, q01, q11 = v[0, 0, i], v[0, 1, i], v[1, 1, i]
        trace, det = f00 + f11, f00 * f11 - f01 * f10
        stable = (det < 1) & (abs(trace) < 1 + det)
        unit = 1 / ((1 - det) * ((1 + det) ** 2 - trace**2)) if stable else math.nan
        aa, ab = (1 + det) * unit, -det * trace * unit
        bb = 1 + det * det * aa
        m00, m01 = f00 * q00 + f01 * q01, f00 * q01 + f01 * q11
        m10, m11 = f10 * q00 + f11 * q01, f10 * q01 + f11 * q11
        v[0, 0, i] = aa * (m00 * f00 + m01 * f01) + 2 * ab * m00 + bb * q00
        v[1, 1, i] = aa * (m10 * f10 + m11 * f11) + 2 * ab * m11 + bb * q11
        v[0, 1, i] = v[1, 0, i] = aa * (m00 * f10 + m01 * f11) + ab * (m01 + m10) + bb * q01


@helper_inlined
def _multiply(left: Lanes, right: Lanes, out: Lanes, n: int) -> None:
    for a in range(n):
        for b in range(n):
            total = splat(0.0)
            for c in range(n):
                total = multiply_add(left[a, c], right[c, b], total)
            out[a, b] = total


@helper_inlined
def _sum_by_doubling(f: Lanes, v: Lanes, spare: Lanes, n: int) -> None:
    """Sum F^t Q F^t' over 2, 4, 8, ... terms. An explosive person's sum overflows."""
    excess = splat(0.0)
    for _ in range(MAX_DOUBLINGS):
        _multiply(f, v, spare, n)
        excess = splat(0.0)
        for a in range(n):
            for b in range(a + 1):
                more = splat(0.0)
                for c in range(n):
                    more = multiply_add(spare[a, c], f[b, c], more)
                v[a, b] = v[b, a] = v[a, b] + more
                if a == b:
                    excess = maximum(more - SETTLED * v[a, a], excess)  # which ignores a NaN
        if largest(excess) == 0:
            return
        _multiply(f, f, spare, n)
        for a in range(n):
            for b in range(n):
                f[a, b] = spare[a, b]
    v[0, 0] += lanes.sqrt(0.0 - excess)  # NaN where it has not settled


@helper_inlined
def _solve_in(
    transitions: Floats, covariances: Floats, f: Lanes, v: Lanes, spare: Lanes, n: int
) -> None:
    for first in range(0, transitions.shape[2], WIDTH):
        load(transitions, first, f, n)
        load(covariances, first, v, n)
        _sum_by_doubling(f, v, spare, n)
        store(v, first, covariances, n)


@helper_making_arrays
def _solve_by_doubling(f: Floats, v: Floats) -> None:
    n = len(f)
    if n == 3:  # at a known size the loops are unrolled, and the matrices stay in registers
        _solve_in(f, v, small_matrix(), small_matrix(), small_matrix(), 3)
    elif n == 4:
        _solve_in(f, v, small_matrix(), small_matrix(), small_matrix(), 4)
    else:
        _solve_in(f, v, lanes.matrix(n, n), lanes.matrix(n, n), lanes.matrix(n, n), n)


@helper_in_place
def solve_each(f: Floats, v: Floats) -> None:
    """Turn Q, which `v` holds, into V. It is not finite for a person who has none."""
    if len(v) == 1:
        for i in range(v.shape[2]):
            rest = 1 - f[0, 0, i] * f[0, 0, i]
            v[0, 0, i] = v[0, 0, i] / rest if rest > 0 else math.nan
    elif len(v) == 2:
        _solve_pair(f, v)
    else:
        _solve_by_doubling(f, v)
