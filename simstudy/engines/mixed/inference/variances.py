"""The intervals of variances, and the levels' shares of them, in any family."""

from collections.abc import Callable

import numpy as np

from simstudy.core import Bools, Floats, Ints, spread
from simstudy.engines.mixed.inference.effects import Table
from simstudy.engines.mixed.model.sample import Matrices
from simstudy.numerics.statistics import Z_95
from simstudy.numerics.variance_intervals import Variances


def with_skewed_intervals(wald: Table, is_variance: Bools, df: Floats, kept: Floats) -> Table:
    """Give the variances those, and no test. `df` and `kept` are as in `Variances`."""
    lower, upper = Variances(wald.est, (wald.upper - wald.est) / Z_95, df, kept).limits()
    return wald._replace(
        lower=np.where(is_variance, np.maximum(lower, 0), wald.lower),
        upper=np.where(is_variance, upper, wald.upper),
        pvalue=np.where(is_variance, np.nan, wald.pvalue),
    )


def shares_of(levels: Floats, inside: Floats | Bools) -> tuple[Floats, Floats, Floats]:
    """Return the shares of the `levels` (R, K + 1) and the ICCs, their slopes, and their levels."""
    count = inside.shape[1]
    members = np.zeros((len(levels), 2 * count + 1, count + 1))
    members[:, : count + 1] = np.eye(count + 1)
    members[:, count + 1 :, :count] = inside
    total = levels[..., None].sum(axis=1, keepdims=True)
    est = members @ levels[..., None] / total
    return est[..., 0], (members - est) / total, members


def covariance_of_levels(
    data: Matrices, owners: list[int], inside: Bools, sets: Ints, effects: Callable[[], Floats]
) -> Floats | None:
    """Return what sampled predictors add to the covariance (sets, K, K) of the levels, if anything.

    A level's variance is the mean of z'Σz over the rows, where `effects` gives the sets' Σ. A
    slope's predictor may belong to the units of a crossed grouping, as a word's frequency does
    under slopes by subject. Its moments are then known no better than so many units tell.
    """
    crossed = ~(inside | inside.mT)
    if (data.random < 0).all() or not crossed[sets].any():
        return None
    data = data.in_full()
    sigma = spread(effects(), sets, len(inside))
    sizes = np.diff(data.offsets)
    count, levels = crossed.shape[:2]
    data_set = np.repeat(np.arange(count), sizes)
    columns = [data.values[place] if place >= 0 else 1.0 for place in data.random]
    parts = np.zeros((levels, len(data_set)))  # each row's part of each level's deviation
    for a, b in np.argwhere(np.triu(np.equal.outer(owners, owners))):
        parts[owners[a]] += (1 + (a != b)) * sigma[data_set, a, b] * columns[a] * columns[b]
    for own in parts:
        own /= sizes[data_set]
        own -= np.bincount(data_set, own, count)[data_set] / sizes[data_set]

    covariance = np.zeros(crossed.shape)
    for g, (units, counts) in enumerate(zip(data.units, data.counts, strict=True)):
        numbers = units + (counts.cumsum() - counts)[data_set]
        home = np.repeat(np.arange(count), counts)
        sums = np.stack([np.bincount(numbers, own, len(home)) for own in parts], axis=1)
        sums *= crossed[home, g]
        np.add.at(covariance, home, sums[:, :, None] * sums[:, None])
    return covariance[sets]
