"""Normal clusters by their means and scatters, at a cost that does not grow with their size."""

from typing import NamedTuple

import numpy as np

from simstudy.core import Floats, Ints
from simstudy.numerics.compiled import kernel
from simstudy.sampling.ziggurat import standard_normal


class Summary(NamedTuple):
    size: Ints  # (J,)
    mean: Floats  # (J, p)
    factor: Floats  # (J, p, p), lower triangular, F of the scatter F F' about that mean
    scatter: Floats  # (J, p (p + 1) / 2), its lower triangle by rows


def summary(stream: np.random.Generator, root: Floats, means: Floats, sizes: Ints) -> Summary:
    """Draw the scatters of clusters with the within covariances root root' (Bartlett 1933)."""
    p = len(root)
    squares = stream.chisquare(np.maximum(sizes[:, None] - 1 - np.arange(p), 1))
    normal = standard_normal(stream, (len(sizes), p * (p - 1) // 2))
    return Summary(sizes, means, *_bartlett(root, sizes, squares, normal))


@kernel
def _bartlett(root: Floats, sizes: Ints, squares: Floats, normal: Floats) -> tuple[Floats, Floats]:
    count, p = squares.shape
    factor, scatter = np.zeros((count, p, p)), np.zeros((count, p * (p + 1) // 2))
    for j in range(count):
        pair = 0
        for m in range(p):
            for k in range(min(m + 1, sizes[j] - 1)):  # n members span n - 1 directions
                entry = np.sqrt(squares[j, m]) if k == m else normal[j, m * (m - 1) // 2 + k]
                for i in range(m, p):
                    factor[j, i, k] += root[i, m] * entry
            for i in range(m + 1):
                for k in range(i + 1):
                    scatter[j, pair] += factor[j, m, k] * factor[j, i, k]
                pair += 1
    return factor, scatter


def rows_of(stream: np.random.Generator, clusters: Summary) -> Floats:
    """Draw rows (p, all members) given their statistics: F times a uniformly random frame."""
    p, ends = clusters.mean.shape[1], np.cumsum(clusters.size)
    out = standard_normal(stream, (p, int(ends[-1])))
    for n, end, mean, factor in zip(
        clusters.size, ends, clusters.mean, clusters.factor, strict=True
    ):
        frame = out[: min(p, n - 1), end - n : end]
        for _ in range(1 if n > 10 * p else 2):  # few members leave rounding errors the first time
            frame = frame - frame.mean(axis=1, keepdims=True)
            frame = np.linalg.inv(np.linalg.cholesky(frame @ frame.T)) @ frame
        out[:, end - n : end] = mean[:, None] + factor[:, : len(frame)] @ frame
    return out
