"""Draw Poisson counts."""

from itertools import pairwise

import numpy as np

from simstudy.core import Floats, Ints, Streams
from simstudy.numerics.compiled import kernel
from simstudy.sampling import ziggurat

SMALL = 12.0  # a mean below this is inverted, from one uniform number
STEPS = 4  # of the inversion that every row takes, without a branch to mispredict


@kernel
def _inverted(means: Floats, zeros: Floats, uniform: Floats) -> Floats:
    """Return the counts at which the distribution functions pass `uniform`, from exp(-mean)."""
    counts = np.empty(len(means))
    for row in range(len(means)):
        chance = zeros[row]
        below = chance
        count = 0.0
        for k in range(1, STEPS + 1):
            count += uniform[row] > below
            chance *= means[row] * (1 / k)
            below += chance
        while uniform[row] > below and chance > 1e-20 and means[row] < SMALL:
            count += 1
            chance *= means[row] / count
            below += chance
        counts[row] = count
    return counts


def poisson_counts(streams: Streams, means: Floats, offsets: Ints) -> Floats:
    """Draw those of data set r, which has the rows offsets[r]:offsets[r + 1], from its stream."""
    uniform = ziggurat.uniform(streams, np.diff(offsets))
    counts = _inverted(means, np.exp(-np.minimum(means, SMALL)), uniform)
    large = np.flatnonzero(means >= SMALL)
    ends = np.searchsorted(large, offsets).tolist()
    for stream, (start, stop) in zip(streams, pairwise(ends), strict=True):
        if stop > start:
            counts[large[start:stop]] = stream.poisson(means[large[start:stop]])
    return counts
