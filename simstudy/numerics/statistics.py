"""Test statistics and intervals over a batch of fits."""

from collections.abc import Callable

import numpy as np
from scipy import special

from simstudy.core import Estimates, Floats, Test, Texts
from simstudy.numerics.compiled import kernel
from simstudy.numerics.linalg.batched import diagonal
from simstudy.numerics.linalg.blocks import Covariances, among

Z_95 = float(special.ndtri(0.975))
ROUNDING = 1e-7  # a difference of deviances below this is zero
LAST_DIGITS = 16 * np.finfo(float).eps  # the share of a value that is only its rounding
STACKED = 128  # points that a function is asked about at once


def chi_square(statistic: Floats, df: Floats | float, message: Texts) -> Test:
    """Refer a statistic to chi-square. `message` gives the reason wherever it is NaN."""
    degrees = np.full(statistic.shape, df, float)
    statistic = np.where(np.abs(statistic) < ROUNDING, 0.0, statistic)
    negative, untestable = statistic < 0, (degrees <= 0) & ~np.isnan(statistic)
    message = message.put(negative, "The statistic is negative: the more general model fits worse.")
    message = message.put(untestable, "There are no degrees of freedom to test.")
    pvalue = special.chdtrc(degrees, np.where(negative | untestable, np.nan, statistic))
    return Test(statistic, degrees, pvalue, message)


def scaling_factor(general_trace: Floats, restricted_trace: Floats | float, df: Floats) -> Floats:
    return (general_trace - restricted_trace) / np.where(df > 0, df, np.nan)


def scaled(test: Test, factor: Floats) -> Test:
    """Divide a statistic by its scaling factor."""
    usable = factor > 0
    unexplained = ~usable & (test.message.codes < 0)
    message = test.message.put(unexplained, "The scaling factor is not positive.")
    return chi_square(test.statistic / np.where(usable, factor, np.nan), test.df, message)


def wald(names: tuple[str, ...], est: Floats, se: Floats) -> Estimates:
    """Add normal 95% intervals and p-values. What cannot vary has neither."""
    spread = np.where(se > 0, se, np.nan)
    pvalue = 2 * special.ndtr(-np.abs(est / spread))
    return Estimates(names, est, se, est - Z_95 * spread, est + Z_95 * spread, pvalue)


def joined(first: Estimates, second: Estimates) -> Estimates:
    pairs = ([own.est, own.se, own.lower, own.upper, own.pvalue] for own in (first, second))
    return Estimates(first.names + second.names, *map(np.hstack, zip(*pairs, strict=True)))


def slopes_of(
    function: Callable[[Floats], Floats],
    theta: Floats,
    unit: Floats,
    used: list[int],
    by_row: bool = False,
) -> Floats:
    """Return central differences (R, k, used), with steps of a thousandth of `unit`.

    A change in the last digits alone is none, so that a constant such as v / v has no error.
    A function that goes `by_row`, whatever their number, takes many parameters' steps at once.
    """
    count, width = function(theta).shape
    slopes = np.empty((count, width, len(used)))
    together = max(1, STACKED // max(count, 1)) if by_row else 1
    with np.errstate(all="ignore"):
        for first in range(0, len(used), together):
            some = used[first : first + together]
            moved = np.s_[np.arange(len(some)), :, some]
            up, down = (np.tile(theta, (len(some), 1, 1)) for _ in range(2))
            up[moved] += 1e-3 * unit[:, some].T
            down[moved] -= 1e-3 * unit[:, some].T
            # A parameter that is NaN has no part in what does not depend on it.
            step = np.nan_to_num(up[moved] - down[moved], nan=1.0)[..., None]
            above = function(up.reshape(-1, theta.shape[1]))
            change = above - function(down.reshape(-1, theta.shape[1]))
            change[np.abs(change) < LAST_DIGITS * np.abs(above)] = 0.0
            change = change.reshape(len(some), count, width) / step
            slopes[..., first : first + together] = change.transpose(1, 2, 0)
    return slopes


def delta_method(
    function: Callable[[Floats], Floats],
    theta: Floats,
    covariance: Covariances,
    unit: Floats,
    used: list[int],
    by_row: bool = False,
) -> tuple[Floats, Floats]:
    """Return `function` (R, k), which depends on theta[:, used], and its standard errors."""
    block = among(covariance, used)
    with np.errstate(all="ignore"):
        return function(theta), errors_of(slopes_of(function, theta, unit, used, by_row), block)


def errors_of(slopes: Floats, covariance: Floats) -> Floats:
    """Return the standard errors of functions with these slopes (R, k, q).

    One that equality constraints hold has terms that cancel but for rounding, and the error 0.
    """
    variance = quadratic_forms(slopes, covariance)
    uncancelled = np.einsum("rkq,rq->rk", slopes**2, np.nan_to_num(diagonal(covariance)))
    return np.sqrt(np.where(np.abs(variance) < LAST_DIGITS * uncancelled, 0.0, variance))


@kernel
def quadratic_forms(vectors: Floats, matrices: Floats) -> Floats:
    """Return v' M v for each vector (R, k, q) and its replication's matrix (R, q, q)."""
    count, k, q = vectors.shape
    out = np.zeros((count, k))
    for r in range(count):
        for i in range(k):
            for a in range(q):
                if vectors[r, i, a] != 0:
                    for b in range(q):
                        out[r, i] += vectors[r, i, a] * matrices[r, a, b] * vectors[r, i, b]
    return out
