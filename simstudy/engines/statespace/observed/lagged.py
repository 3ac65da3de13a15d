"""Lagged cross-products of series with holes.

Starts are regressions on them: docs/methods/statespace.md, "The search".
"""

import numpy as np

from simstudy.core import Floats, Ints
from simstudy.numerics.compiled import kernel


@kernel
def lagged_sums(
    values: Floats, bounds: Ints, pools: Ints, lags: int
) -> tuple[Floats, Floats, Floats]:
    """Return the means, and the sums and numbers of lagged products of deviations from them.

    Pool i holds the subjects pools[i]:pools[i + 1].
    """
    count, p = len(pools) - 1, values.shape[1]
    mean, sums = np.empty((count, p)), np.zeros((count, lags + 1, p, p))
    pairs = np.zeros(sums.shape)
    for i in range(count):
        own = values[bounds[pools[i]] : bounds[pools[i + 1]]]
        # Empty days follow each subject, so that no lag spans two.
        length = len(own) + lags * (pools[i + 1] - pools[i])
        deviations, seen = np.zeros((length, p)), np.zeros((length, p))
        for a in range(p):
            origin, total, n = np.nan, 0.0, 0
            for t in range(len(own)):
                if not np.isnan(own[t, a]):
                    origin = own[t, a] if n == 0 else origin  # leaves a constant exactly 0
                    total, n = total + (own[t, a] - origin), n + 1
            mean[i, a] = origin + total / n
        row = 0
        for s in range(pools[i], pools[i + 1]):
            for t in range(bounds[s], bounds[s + 1]):
                for a in range(p):
                    if not np.isnan(values[t, a]):
                        deviations[row, a], seen[row, a] = values[t, a] - mean[i, a], 1.0
                row += 1
            row += lags
        for lag in range(lags + 1):
            np.dot(deviations[lag:].T, deviations[: length - lag], sums[i, lag])
            np.dot(seen[lag:].T, seen[: length - lag], pairs[i, lag])
    return mean, sums, pairs
