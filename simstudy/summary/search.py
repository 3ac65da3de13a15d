"""Find where a measure that is known only by simulation first reaches a target.

Rounds of growing precision narrow a bracket. A curve through the last bracket's points then gives
the crossing, and the curve's confidence band gives its interval.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
import pandas as pd
from scipy import special

from simstudy.core import Floats
from simstudy.summary.measures import Z

POINTS = 5  # in a round
PILOT = 100  # replications in the first round
CLEAR = 3.0  # standard errors from the target, beyond which a point bounds the bracket
ROUNDS = 12
LACK_OF_FIT = 0.01  # the p-value below which the curve is given up

# Given positions and replications, return `value`, `mcse` and `n` for all positions tried so far.
Probe = Callable[[Sequence[int], int], pd.DataFrame]


@dataclass(frozen=True)
class Goal:
    target: float
    is_share: bool  # a share must rise to the target, and anything else fall to it

    def margins(self, points: pd.DataFrame) -> tuple[pd.Series, pd.Series]:
        """Return how far each point is past the target, and its error, on a nearly linear scale."""
        value, n = points["value"], points["n"].where(points["n"] > 1)
        if not self.is_share:
            value = value.where(np.isfinite(value) & (value > 0) & n.notna())
            return np.log(self.target / value), np.maximum(points["mcse"] / value, 1e-9)
        p = value.clip(0.25 / n, 1 - 0.25 / n).where(n.notna())
        probit = special.ndtri(p)
        density = np.exp(-(probit**2) / 2) / np.sqrt(2 * np.pi)
        return probit - special.ndtri(self.target), np.sqrt(p * (1 - p) / n) / density

    def z(self, points: pd.DataFrame) -> pd.Series:
        """Return each point's test against the target. One without a result has not reached it."""
        if self.is_share:
            spread = np.sqrt(self.target * (1 - self.target) / points["n"].where(points["n"] > 1))
            return ((points["value"] - self.target) / spread).fillna(-np.inf)
        margin, error = self.margins(points)
        return (margin / error).fillna(-np.inf)


class Crossing(NamedTuple):
    """Positions of the smallest value that reaches the target and of its 95% limits, if any."""

    best: int | None
    low: int | None
    high: int | None


def _bracket(z: pd.Series) -> tuple[int, int]:
    """Return the positions around those that may be the first to reach the target."""
    tried, open_ = z.index, z.index[z >= -CLEAR]
    if open_.empty:
        return int(tried[-1]), int(tried[-1])
    below = max(tried[tried < open_[0]], default=tried[0])
    above = min([*tried[z > CLEAR], *tried[tried > open_[-1]], tried[-1]])
    return int(below), int(above)


def _spread(scale: Floats, below: int, above: int) -> list[int]:
    if above - below < POINTS:
        return list(range(below, above + 1))
    inner = np.searchsorted(scale, np.linspace(scale[below], scale[above], POINTS)[1:-1])
    return sorted({below, *inner.tolist(), above})


def _from_curve(points: pd.DataFrame, scale: Floats, goal: Goal) -> Crossing | None:
    """Invert a weighted parabola and its band, if the points lie on one and clearly rise."""
    margin, error = (part.dropna() for part in goal.margins(points))
    if len(margin) <= 3 or not margin.index.equals(error.index):
        return None
    places = np.arange(margin.index.min(), margin.index.max() + 1)
    x = (scale[places] - scale[places].mean()) / np.ptp(scale[places])
    powers = np.vander(x, 3)
    rows = powers[margin.index - places[0]] / error.to_numpy()[:, None]
    y = (margin / error).to_numpy()
    covariance = np.linalg.inv(rows.T @ rows)
    coefficients = covariance @ rows.T @ y
    misfit = np.sum((y - rows @ coefficients) ** 2)
    if (
        coefficients[1] < Z * covariance[1, 1] ** 0.5
        or special.chdtrc(len(y) - 3, misfit) < LACK_OF_FIT
    ):
        return None
    curve, band = powers @ coefficients, Z * np.sqrt(np.sum(powers @ covariance * powers, axis=1))
    best, low, high = (
        int(places[y >= 0][0]) if (y >= 0).any() else None
        for y in (curve, curve + band, curve - band)
    )
    if low == places[0] and low > points.index.min():  # no fit worked below, which bounds nothing
        low = int(points.index[points.index < low].max()) + 1
    return Crossing(best, low, high)


def _from_points(z: pd.Series) -> Crossing:
    """Read the crossing off the points alone, supposing only that the measure keeps improving."""
    high = min(z.index[z > Z], default=None)
    z = z.loc[: max(z.index[z >= 0], default=None) if high is None else high]
    best = min(z.index[z.index > max(z.index[z < 0], default=-1)], default=None)
    low = max(z.index[z < -Z], default=z.index.min() - 1) + 1
    return Crossing(best, low if low <= z.index.max() else None, high)


def search(probe: Probe, values: Floats, goal: Goal, replications: int) -> Crossing:
    """Search rising `values`. Near the crossing, each point gets `replications`."""
    scale = np.log(values) if values[0] > 0 else values.astype(float)
    below, above = 0, len(values) - 1
    size = min(PILOT, replications)
    for left in reversed(range(ROUNDS)):
        size = size if left else replications
        points = probe(_spread(scale, below, above), size).sort_index()
        lower, upper = _bracket(goal.z(points))
        inside = below <= lower and upper <= above
        narrowed = 2 * (upper - lower) < above - below
        if not left or (inside and size == replications and not narrowed):
            break
        below, above = lower, upper
        size = size if narrowed else min(4 * size, replications)
        if below == above:
            size = replications
    near = points.loc[min(below, lower) : max(above, upper)]
    fitted, plain = _from_curve(near, scale, goal), _from_points(goal.z(near))
    if fitted is None or (fitted.high is None and near.index[-1] < len(values) - 1):
        return plain
    return fitted
