"""Sample statistics with their Monte Carlo errors.

Each takes an array (G, R) of G groups by R replications, with NaN for what is left out.
"""

from collections.abc import Callable, Mapping
from typing import NamedTuple

import numpy as np
import pandas as pd

from simstudy.core import Floats, Ints

Z = 1.959963984540054  # the normal distribution's 97.5% point
NORMAL_IQR = 1.3489795003921634
PARTS = ("", "_mcse", "_n")  # the endings of a measure's columns
BLOCK = 100_000  # values at a time, so that intermediate arrays stay in the cache


class Measure(NamedTuple):
    value: Floats
    mcse: Floats
    n: Ints

    @classmethod
    def of(cls, table: pd.DataFrame, name: str) -> "Measure":
        return cls._make(table[name + part].to_numpy() for part in PARTS)


Arrays = Mapping[str, Floats]
Measurer = Callable[[Arrays], Mapping[str, Measure]]


def _moments(x: Floats) -> tuple[Floats, Floats, Ints]:
    """Return the mean, the variance with divisor n - 1, and n."""
    present = ~np.isnan(x)
    n = np.count_nonzero(present, axis=1)
    centre = np.where(present, x, 0).sum(axis=1) / n
    deviations = np.where(present, x - centre[:, None], 0)
    return centre, np.einsum("gr,gr->g", deviations, deviations) / np.maximum(n - 1, 0), n


def mean(x: Floats) -> Measure:
    centre, variance, n = _moments(x)
    return Measure(centre, np.sqrt(variance / n), n)


def sd(x: Floats) -> Measure:
    """Return the standard deviation. Its error, s / sqrt(2 (n - 1)), supposes normality."""
    _, variance, n = _moments(x)
    spread = np.sqrt(np.where(n > 1, variance, np.nan))
    return Measure(spread, spread / np.sqrt(2 * (n - 1)), n)


def variance(x: Floats) -> Measure:
    """Return the variance, with an error that holds for skewed values too."""
    squares, mcse, n = mean((x - mean(x).value[:, None]) ** 2)
    return Measure(squares * n / (n - 1), mcse * n / (n - 1), n)


def root(square: Measure) -> Measure:
    """Return the square root of a measure, by the delta method."""
    value = np.sqrt(square.value)
    return Measure(value, square.mcse / np.where(value == 0, 1, 2 * value), square.n)


def share(events: Floats) -> Measure:
    """Return the share of ones among ones and zeros."""
    n = np.count_nonzero(~np.isnan(events), axis=1)
    rate = np.count_nonzero(events == 1, axis=1) / n
    return Measure(rate, np.sqrt(rate * (1 - rate) / n), n)


class Ordered:
    """Quantiles. The error of one comes from the order statistics that bound its 95% interval."""

    def __init__(self, x: Floats) -> None:
        self._sorted, self._n = np.sort(x, axis=1), np.count_nonzero(~np.isnan(x), axis=1)

    def _at(self, p: Floats | float) -> Floats:
        position, rows = p * np.maximum(self._n - 1, 0), np.arange(len(self._n))
        low = self._sorted[rows, np.floor(position).astype(int)]
        high = self._sorted[rows, np.ceil(position).astype(int)]
        return np.where(low == high, low, low + (high - low) * (position % 1))

    def quantile(self, p: float) -> Measure:
        spread = np.sqrt(p * (1 - p) / np.maximum(self._n, 1))
        low, high = np.maximum(p - Z * spread, 0), np.minimum(p + Z * spread, 1)
        mcse = spread * (self._at(high) - self._at(low)) / (high - low)
        return Measure(self._at(p), np.where(self._n > 1, mcse, np.nan), self._n)

    def robust_sd(self) -> Measure:
        """Return the interquartile range on the scale of an SD. The quartiles correlate by 1/3."""
        low, high = self.quantile(0.25), self.quantile(0.75)
        mcse = np.sqrt(low.mcse**2 + high.mcse**2 - 2 / 3 * low.mcse * high.mcse)
        return Measure((high.value - low.value) / NORMAL_IQR, mcse / NORMAL_IQR, self._n)


def median(x: Floats) -> Measure:
    return Ordered(x).quantile(0.5)


def measured(arrays: Arrays, measurer: Measurer) -> pd.DataFrame:
    """Return a row for each group, with the columns <name>, <name>_mcse and <name>_n."""
    groups, width = max(array.shape for array in arrays.values())
    step = max(1, BLOCK // width)
    with np.errstate(all="ignore"):
        blocks = [
            measurer({name: array[first : first + step] for name, array in arrays.items()})
            for first in range(0, max(groups, 1), step)
        ]
    return pd.DataFrame(
        {
            name + suffix: np.concatenate([block[name][part] for block in blocks])
            for name in blocks[0]
            for part, suffix in enumerate(PARTS)
        }
    )


def measure_names(table: pd.DataFrame) -> list[str]:
    """Return the columns of a summary that have a Monte Carlo error."""
    return [name for name in table.columns if mcse_column(name) in table]


def mcse_column(measure: str) -> str:
    return "mcse" if measure == "rate" else f"{measure}_mcse"


def counts(table: pd.DataFrame, measure: str) -> pd.Series | None:
    """Return the number of replications behind a measure, if the summary says."""
    return next((table[n] for n in (f"{measure}_n", "n", "replications") if n in table), None)
