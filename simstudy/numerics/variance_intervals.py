"""Intervals for variances and their shares, with the skew of the chi-square laws behind them.

An estimated variance plus what the levels below add to a unit's mean is nearly a multiple of a
chi-square. Derivation: docs/methods/trials.md, "Intervals for variances".
"""

from functools import cache
from typing import NamedTuple

import numpy as np
from scipy import special

from simstudy.core import Floats
from simstudy.numerics.statistics import Z_95

NODES = 4096  # between which quantiles are interpolated, to six digits


@cache
def _roots() -> Floats:
    """Return the cube roots of the quantiles, which are nearly linear in 1 / sqrt(df)."""
    df = (np.arange(1, NODES + 2) / NODES) ** -2.0
    return np.c_[[1, 1], np.cbrt(special.chdtri(df, [[0.975], [0.025]]) / df)]


def _quantiles(df: Floats) -> Floats:
    """Return the 2.5% and 97.5% points of chi-square over its df, which are 1 or more."""
    places = NODES / np.sqrt(df)
    nodes = np.where(places > 0, places, 0).astype(np.int64)
    below = _roots()[:, nodes]
    roots = below + (places - nodes) * (_roots()[:, nodes + 1] - below)
    return np.asarray(roots * roots * roots)


class Variances(NamedTuple):
    """Some variances, each array (fits, variances)."""

    est: Floats
    se: Floats  # for one that is held at zero, as if it had no bound
    df: Floats  # the units that inform it, in effect; 0 for a residual variance
    kept: Floats  # the share of these that estimating the fixed effects leaves, or 1 under REML

    @np.errstate(all="ignore")
    def limits(self) -> tuple[Floats, Floats]:
        """Return 95% limits. The lower one is below zero if zero is plausible."""
        mean_square = np.maximum(self.se * np.sqrt(self.df / 2), self.est)
        return _limits(self.est, self.se, mean_square, self.kept)


def _limits(est: Floats, se: Floats, mean_square: Floats, kept: Floats) -> tuple[Floats, Floats]:
    """Return limits for an estimate that is a multiple of a chi-square, less a constant."""
    low, high = _quantiles(np.maximum(2 * (mean_square / se) ** 2 * kept, 1))
    rest = mean_square - est
    return mean_square / (kept * high) - rest, mean_square / (kept * low) - rest


def _with_heavy_tails(variances: Variances, normal: Floats | None) -> tuple[Floats, Floats]:
    """Return limits for variances. If their errors are sandwiches, `normal` has ML's own.

    With few units a sandwich is too small just where its estimate is, so the larger error counts.
    The two errors' ratio gives the units' excess kurtosis, here as Fisher's G2. For the upper limit
    the chi-square gets the third moment of the squares of a gamma variable with that kurtosis.
    """
    if normal is None:
        return variances.limits()
    est, sandwich, n, kept = variances
    low, high = variances._replace(se=np.fmax(sandwich, normal)).limits()
    excess = 2 * (sandwich / normal) ** 2 - 2
    excess = ((n + 1) * excess + 6) * (n - 1) / np.maximum((n - 2) * (n - 3), 1)
    excess = np.maximum(excess, 0)
    second = 2 + excess
    third = 8 + 56 / 3 * excess + 10 / 3 * excess**2
    mean_square = np.maximum(normal * np.sqrt(n / 2), est) * 2 * second**2 / third
    return low, np.fmax(high, _limits(est, normal * np.sqrt(second / 2), mean_square, kept)[1])


@np.errstate(all="ignore")
def share_limits(levels: Variances, members: Floats, se: Floats) -> tuple[Floats, Floats]:
    """Return limits for the shares of all levels' variance that `members` (R, k, levels) hold.

    Each level is moved to its own limits in turn, and the moves are added in squares (Zou and
    Donner 2008). They are scaled to the shares' errors `se`, which count the levels' correlations.
    """
    total = levels.est.sum(axis=1)[:, None, None]
    share = (members * levels.est[:, None]).sum(axis=2, keepdims=True) / total
    steps = (np.array(levels.limits()) - levels.est)[:, :, None]
    moves = (members - share) * steps / np.maximum(total + steps, 1e-3 * total)
    apart = np.sqrt((((members - share) * levels.se[:, None] / total) ** 2).sum(axis=2))
    scale = np.where(apart > 0, se / apart, 1)
    down = np.sqrt((moves.min(axis=0).clip(max=0) ** 2).sum(axis=2))
    up = np.sqrt((moves.max(axis=0).clip(min=0) ** 2).sum(axis=2))
    return (share[..., 0] - scale * down).clip(0, 1), (share[..., 0] + scale * up).clip(0, 1)


@np.errstate(all="ignore")
def limits_by_odds(
    share: Floats, se: Floats, df: Floats, kept: Floats, normal: Floats | None = None
) -> tuple[Floats, Floats]:
    """Return limits for one variance's share, below 1, of a total. They can hold zero.

    The share's odds are that variance in units of the rest, and get a variance's limits. Negative
    odds have a pole at -1, so below zero a limit goes no further than the symmetric one. If `se` is
    a sandwich, `normal` is the error that normal data would give.
    """
    rest = 1 - share
    odds = Variances(share / rest, se / rest**2, df, kept)
    low, high = _with_heavy_tails(odds, None if normal is None else normal / rest**2)
    least = np.minimum(share - Z_95 * (se if normal is None else np.fmax(se, normal)), 0)
    return np.where(low > least / (1 - least), low / (1 + low), least), high / (1 + high)


def _regressed(se: Floats) -> tuple[Floats, Floats]:
    """From the errors of a part, its whole and the rest, regress the part on the whole.

    Return the slope, and the residual's error.
    """
    part, whole, rest = se**2
    slope = (part + whole - rest) / (2 * whole)
    return slope, np.sqrt(np.maximum(part - slope**2 * whole, 0))


@np.errstate(all="ignore")
def limits_of_ratio(
    est: Floats, se: Floats, normal: Floats | None, df: Floats, contrasts: int, kept: Floats
) -> tuple[Floats, Floats]:
    """Return Fieller's limits, which may be infinite, for a part of a variance over the whole.

    `est`, `se` and for sandwiches `normal` are (3, fits): of the part, the whole and the rest.
    The whole has `df`, and what of the part is independent of it has `contrasts` times as many.
    """
    part, whole, _ = est
    slope, apart = _regressed(se)
    if normal is not None:
        apart = np.fmax(apart, _regressed(normal)[1])
    of_whole = None if normal is None else normal[1]
    low, high = _with_heavy_tails(Variances(whole, se[1], df, kept), of_whole)
    down, up = np.nan_to_num(Variances(0 * whole, apart, contrasts * df, kept).limits())

    def lowest(residual: Floats, reach: Floats) -> Floats:
        """Return the least x for which residual - x whole is within its limits of zero."""
        moved = np.where(residual > reach, high, low) - whole
        root = np.sqrt((residual * moved) ** 2 + reach**2 * (whole**2 - moved**2))
        by_sum = (residual**2 - reach**2) / (residual * whole + root)
        by_difference = (residual * whole - root) / (whole**2 - moved**2)
        x = np.where(residual > 0, by_sum, by_difference)
        return np.where((whole > 0) & ((residual > reach) | (low > 0)), x, -np.inf)

    residual = part - slope * whole
    return slope + lowest(residual, up), slope - lowest(-residual, -down)
