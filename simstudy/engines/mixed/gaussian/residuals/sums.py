"""The sums behind the derivatives, to which each pattern adds.

With U = V^-1 C and the derivative V_a of V, they are t_a = tr(V^-1 V_a), A_a = U'V_a U,
T_ab = tr(V^-1 V_a V^-1 V_b) and B_ab = U'V_a V^-1 V_b U. All rows are whitened.
Derivation: docs/methods/trials.md, "Residual structures".
"""

from typing import NamedTuple

import numpy as np

from simstudy.core import Floats
from simstudy.numerics.compiled import helper, helper_in_place, helper_inlined
from simstudy.numerics.linalg.vectors import add
from simstudy.numerics.simd.padded import dot

TRACES, FIXED, OUTCOME = 0, 1, 2  # T, and B's trace over the fixed columns, and its last entry


class Sums(NamedTuple):
    """Of one fit. Its A parameters are the entries of P, and from `first` on R's coordinates."""

    first: int
    site_effects: int  # q; within a site, its Y and V^-1 Z come before U's columns, and count in m
    trace: Floats  # (A,)
    quadratics: Floats  # (A, m, m)
    pairwise: Floats  # (3, A, A); what stands above the diagonal is owed to its mirror image
    weights: Floats  # (A, A); there are none unless `weighted` is wanted
    weighted: Floats  # (m, m), the sum of weights[a, b] B_ab, but for its asymmetry


@helper
def by_column(rows: Floats, m: int) -> Floats:
    """View (..., J m) as (any, m)."""
    return rows.reshape(rows.size // m, m)


@helper
def add_over_blocks(left: Floats, right: Floats, weight: float, out: Floats) -> None:
    """Add left'right, summed over the blocks that stand side by side, to `out` (m, m)."""
    products = np.dot(by_column(left, len(out)).T, by_column(right, len(out)))
    add(out.reshape(out.size), weight, products.reshape(out.size))


@helper_inlined
def column_products(left: Floats, right: Floats, m: int, q: int) -> tuple[float, float, float]:
    """Return what the products of two rows of blocks give to TRACES, FIXED and OUTCOME."""
    by_y = by_site = outcome = 0.0
    for first in range(0, len(left), m):
        outcome += left[first + m - 1] * right[first + m - 1]
        for c in range(first, first + q):
            by_y += left[c] * right[c]
            by_site += left[c + q] * right[c + q]
    return -2 * by_y, dot(left, right) - by_y - by_site - outcome, outcome


@helper_in_place
def _add_traces_of_b(
    left: Floats, right: Floats, weight: float, a: int, b: int, across: bool, sums: Sums
) -> None:
    m = sums.quadratics.shape[1]
    for i in range(len(left)):
        for k in range(len(right) if across else i + 1):
            for which, total in enumerate(column_products(left[i], right[k], m, sums.site_effects)):
                sums.pairwise[which, a + i, b + k] += weight * total


@helper
def add_to_b(
    left: Floats, right: Floats, weight: float, a: int, b: int, across: bool, sums: Sums
) -> None:
    """Add weight left[i]'right[k] to B of the parameters a + i and b + k.

    Each row holds one parameter's matrix (any, J m). The terms go `across` two sets of parameters,
    or else are symmetric in one.
    """
    _add_traces_of_b(left, right, weight, a, b, across, sums)
    if len(sums.weights):
        weights = sums.weights[a : a + len(left), b : b + len(right)].copy()
        add_over_blocks(left, np.dot(weights, right), weight * (1 + across), sums.weighted)


@helper_in_place
def fold_below(pairwise: Floats) -> None:
    """Complete the lower triangles."""
    for which in range(len(pairwise)):
        for a in range(pairwise.shape[1]):
            for b in range(a):
                pairwise[which, a, b] += pairwise[which, b, a]
