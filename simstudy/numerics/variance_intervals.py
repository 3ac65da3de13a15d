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
        df = np.maximum(2 * (mean_square / self.se) ** 2 * self.kept, 1)
        low, high = _quantiles(df)
        rest = mean_square - self.est
        return mean_square / (self.kept * high) - rest, mean_square / (self.kept * low) - rest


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
def limits_by_odds(share: Floats, se: Floats, df: Floats, kept: Floats) -> tuple[Floats, Floats]:
    """Return limits for one variance's share, below 1, of a total. They can hold zero.

    The share's odds are that variance in units of the rest, and get a variance's limits. Negative
    odds have a pole at -1, so below zero a limit goes no further than the symmetric one.
    """
    rest = 1 - share
    low, high = Variances(share / rest, se / rest**2, df, kept).limits()
    least = np.minimum(share - Z_95 * se, 0)
    return np.where(low > least / (1 - least), low / (1 + low), least), high / (1 + high)
