"""Products L W M for each fit, where the rows of L are mostly zeros and W is diagonal."""

import numpy as np

from simstudy.core import Floats, Ints
from simstudy.numerics.compiled import helper_in_place, kernel


@helper_in_place
def _gather(row: Floats, weights: Floats, places: Ints, factors: Floats) -> int:
    """List the places and values of row x weights that are not zero. Return how many there are."""
    count = 0
    for k in range(np.uint64(len(row))):
        if row[k] != 0 and weights[k] != 0:
            places[np.uint64(count)] = k
            factors[np.uint64(count)] = row[k] * weights[k]
            count += 1
    return count


@kernel
def sparse_product(left: Floats, weights: Floats, right: np.ndarray) -> Floats:
    """Return L W M. Four rows of M are added at a time, so that the sum is stored less often."""
    out = np.zeros((len(left), left.shape[1], right.shape[2]))
    places = np.empty(left.shape[2] + 3, np.int64)
    factors = np.empty(len(places))
    for r in range(len(left)):
        for i in range(left.shape[1]):
            count = _gather(left[r, i], weights[r], places, factors)
            for n in range(count, count + -count % 4):
                places[n] = places[0]
                factors[n] = 0.0
            for n in range(0, count, 4):
                a, b, c, d = places[n], places[n + 1], places[n + 2], places[n + 3]
                f, g, h, k = factors[n], factors[n + 1], factors[n + 2], factors[n + 3]
                for m in range(np.uint64(right.shape[2])):
                    out[r, i, m] += (f * right[r, a, m] + g * right[r, b, m]) + (
                        h * right[r, c, m] + k * right[r, d, m]
                    )
    return out


@kernel
def symmetric_product(left: Floats, weights: Floats, right: Floats) -> Floats:
    """Return L W M', which must be symmetric."""
    out = np.empty((len(left), left.shape[1], left.shape[1]))
    places = np.empty(left.shape[2], np.int64)
    factors = np.empty(len(places))
    for r in range(len(left)):
        for i in range(left.shape[1]):
            count = _gather(left[r, i], weights[r], places, factors)
            for j in range(i + 1):
                other = right[r, j]
                total = 0.0
                for n in range(np.uint64(count)):
                    total += factors[n] * other[np.uint64(places[n])]
                out[r, i, j] = out[r, j, i] = total
    return out
