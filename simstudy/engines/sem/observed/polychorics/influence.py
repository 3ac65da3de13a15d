"""What each unit adds to the error of an estimate, from the scores of the likelihood that gave it.

With A the outer product of the own scores g with those of all the likelihood's parameters, a unit
adds A_own^-1 (g - A_given z), where z is what it added to the parameters that were held fixed. The
covariance of all statistics is the sum over units of the products of these.
Derivation: docs/methods/ordinal.md, "The covariance of the statistics".
"""

from typing import NamedTuple

import numpy as np

from simstudy.core import Floats, Ints
from simstudy.numerics.compiled import helper, helper_in_place
from simstudy.numerics.linalg.dense import cholesky, invert_cholesky
from simstudy.numerics.linalg.vectors import add, fill


class UnitScores(NamedTuple):
    """The scores of each kind of unit. A last kind, of weight 0, is for units without any."""

    values: Floats  # (parameters, kinds + 1)
    weights: Floats  # (kinds + 1,), the number of units


@helper
def blank_scores(parameters: int, kinds: int) -> UnitScores:
    weights = np.zeros(kinds + 1)
    fill(weights[:kinds], 1.0)
    return UnitScores(np.empty((parameters, kinds + 1)), weights)


@helper_in_place
def product(scores: UnitScores, k: int, m: int) -> float:
    out = 0.0
    for t in range(len(scores.weights)):
        out += scores.weights[t] * scores.values[k, t] * scores.values[m, t]
    return out


@helper
def write_influence(
    scores: UnitScores, own: int, kind_of_unit: Ints, given: tuple[Floats, Floats], out: Floats
) -> bool:
    """Fill `out` (n, units) for the n parameters from `own` on. Say whether A_own is definite.

    `given` has the influences on the two items' parameters, whose scores come last. A parameter
    whose scores are all zero gets none.
    """
    n = len(out)
    root = np.empty((n, n))
    inverse = np.empty((n, n))
    sizes = np.empty(n)
    for k in range(n):
        sizes[k] = np.sqrt(product(scores, own + k, own + k)) or 1.0
        root[k, k] = 1.0
        for m in range(k):
            root[k, m] = product(scores, own + k, own + m) / sizes[k] / sizes[m]
    if not cholesky(root) > 1e-10:
        return False
    invert_cholesky(root, inverse)
    solved = np.empty(len(scores.weights))
    for k in range(n):
        fill(solved, 0.0)
        for m in range(n):
            add(solved, inverse[k, m] / sizes[k] / sizes[m], scores.values[own + m])
        for unit in range(len(kind_of_unit)):
            out[k, unit] = solved[np.uint64(kind_of_unit[unit])]
        column = len(scores.values) - len(given[0]) - len(given[1])
        for item in given:
            for m in range(len(item)):
                slope = 0.0
                for t in range(len(solved)):
                    slope += scores.weights[t] * solved[t] * scores.values[column, t]
                add(out[k], -slope, item[m])
                column += 1
    return True
