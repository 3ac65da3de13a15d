"""The sums behind the derivatives, to which each pattern adds.

With U = V^-1 C and the derivative V_a of V, they are t_a = tr(V^-1 V_a), A_a = U'V_a U,
T_ab = tr(V^-1 V_a V^-1 V_b) and B_ab = U'V_a V^-1 V_b U. All rows are whitened.
Derivation: docs/methods/trials.md, "Residual structures".
"""

from typing import NamedTuple

import numpy as np

from simstudy.core import Floats
from simstudy.numerics.compiled import helper, helper_in_place
from simstudy.numerics.linalg.vectors import add
from simstudy.numerics.simd.rows import inner_product

TRACES, FIXED, OUTCOME = 0, 1, 2  # T, and B's trace over the fixed columns, and its last entry


class Sums(NamedTuple):
    """Of one fit. Its A parameters are the entries of P, and from `first` on R's coordinates."""

    first: int
    trace: Floats  # (A,)
    quadratics: Floats  # (A, m, m)
    pairwise: Floats  # (3, A, A), the lower triangles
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


@helper_in_place
def _add_traces_of_b(
    left: Floats, right: Floats, weight: float, a: int, b: int, pairwise: Floats, m: int
) -> None:
    for i in range(len(left)):
        for k in range(min(len(right), a + i - b + 1)):
            outcome = 0.0
            for c in range(m - 1, left.shape[1], m):
                outcome += left[i, c] * right[k, c]
            pairwise[FIXED, a + i, b + k] += weight * (inner_product(left[i], right[k]) - outcome)
            pairwise[OUTCOME, a + i, b + k] += weight * outcome


@helper
def add_to_b(left: Floats, right: Floats, weight: float, a: int, b: int, sums: Sums) -> None:
    """Add weight left[i]'right[k] to B of the parameters a + i and b + k, where b is at most a.

    Each row holds one parameter's matrix (any, J m).
    """
    _add_traces_of_b(left, right, weight, a, b, sums.pairwise, sums.quadratics.shape[1])
    if len(sums.weights):
        weights = sums.weights[a : a + len(left), b : b + len(right)].copy()
        add_over_blocks(left, np.dot(weights, right), weight * (1 + (a != b)), sums.weighted)
