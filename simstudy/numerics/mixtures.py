"""The chi-bar-square distribution of a likelihood ratio that holds variances at their bound."""

from functools import lru_cache

import numpy as np
from scipy import special

from simstudy.core import Floats, Test
from simstudy.numerics.compiled import kernel
from simstudy.numerics.linalg.dense import cholesky
from simstudy.numerics.simd import lanes
from simstudy.numerics.simd.lanes import WIDTH

POINTS = 4096
SWEEPS = 25


@lru_cache(maxsize=8)
def _normal_points(k: int) -> Floats:
    """Return evenly spread normal vectors (POINTS, k), each beside its opposite."""
    from scipy.stats import qmc

    points = special.ndtri(qmc.Sobol(k, seed=0).random(POINTS // 2))
    return np.r_[points, -points]


@kernel
def _positive_counts(information: Floats, points: Floats) -> Floats:
    """Return the share of normal estimates that keep 0, 1, ... k positive entries under the bound.

    With information I = L L' and a score L z, the bounded estimate minimises x'Ix / 2 - x'Lz over
    x >= 0, which coordinate descent finds.
    """
    count, k, _ = information.shape
    shares, rows = np.zeros((count, k + 1)), np.empty(WIDTH, np.int64)
    z, score, x = lanes.zeros(k), lanes.zeros(k), lanes.zeros(k)
    for r in range(count):
        own, root = information[r], information[r].copy()
        cholesky(root)
        for first in range(0, len(points), WIDTH):
            lanes.take(first, len(points), rows)
            lanes.load(points, rows, z)
            for i in range(k):
                score[i] = x[i] = lanes.splat(0.0)
                for j in range(i + 1):
                    score[i] += root[i, j] * z[j]
            for _ in range(SWEEPS):
                for i in range(k):
                    best = score[i] + x[i]  # the diagonal is 1
                    for j in range(k):
                        best -= own[i, j] * x[j]
                    x[i] = 0.5 * (best + lanes.magnitude(best))
            for lane in range(WIDTH):
                positive = 0
                for i in range(k):
                    positive += lanes.get(x, i, lane) > 0
                shares[r, positive] += 1 / len(points)
    return shares


def mixture_weights(covariance: Floats) -> Floats:
    """Return the weights (R, k + 1) of 0 to k df, for k estimates with these covariances."""
    information = np.linalg.inv(covariance)
    root = np.sqrt(np.abs(np.diagonal(information, axis1=1, axis2=2)))
    unit = information / (root[:, :, None] * root[:, None])
    weights = _positive_counts(unit, _normal_points(covariance.shape[1]))
    for parity in (0, 1):  # the even weights sum to one half, as do the odd ones
        weights[:, parity::2] /= 2 * weights[:, parity::2].sum(axis=1, keepdims=True)
    return weights


def chi_bar_square(test: Test, covariance: Floats) -> Test:
    """Refer a test to its mixture, when k of its df hold variances with these covariances at 0."""
    k = covariance.shape[1]
    known = ~np.isnan(test.pvalue) & np.isfinite(covariance).all(axis=(1, 2))
    statistic, pvalue = test.statistic[known, None], np.full(len(known), np.nan)
    df = test.df[known, None] - k + np.arange(k + 1)
    tails = np.where(df > 0, special.chdtrc(np.maximum(df, 1), statistic), statistic <= 0)
    pvalue[known] = np.minimum((mixture_weights(covariance[known]) * tails).sum(axis=1), 1)
    return Test(test.statistic, test.df, pvalue, test.message)
