"""The stationary means and autocovariances that a system implies.

Derivation: docs/methods/statespace.md, "The stationary start".
"""

from functools import partial, reduce
from typing import NamedTuple

import numpy as np

from simstudy.core import Bools, Floats, Ints
from simstudy.models.timeseries.kalman import DOUBLINGS
from simstudy.models.timeseries.system import COVARIANCE, INTERCEPT, PATH, System


class Moments(NamedTuple):
    """Of the observed variables or of the state, after any leading axes."""

    mean: Floats  # (..., p)
    lagged: Floats  # (..., lags + 1, p, p), Cov(y_t, y_{t-lag})

    @property
    def variance(self) -> Floats:
        return np.diagonal(self.lagged[..., 0, :, :], axis1=-2, axis2=-1)


class Step(NamedTuple):
    """N maps x -> A x + c + e, with Cov(e) = Q."""

    matrix: Floats
    intercept: Floats  # (N, rows, 1)
    covariance: Floats

    def then(self, later: "Step") -> "Step":
        a = later.matrix
        return Step(
            a @ self.matrix,
            a @ self.intercept + later.intercept,
            a @ self.covariance @ a.mT + later.covariance,
        )

    def repeated(self, count: int) -> "Step":
        if count == 1:
            return self
        half = self.repeated(count // 2)
        return half.then(half).then(self) if count % 2 else half.then(half)


class Reading(NamedTuple):
    """N observations y = Z s + c + e, whose errors are independent."""

    matrix: Floats  # (N, p, m)
    intercept: Floats  # (N, p)
    variance: Floats  # (N, p)

    def of(self, state: Moments) -> Moments:
        z, items = self.matrix[:, None], np.arange(self.variance.shape[1])
        lagged = z @ state.lagged @ z.mT
        lagged[:, 0, items, items] += self.variance
        return Moments((self.matrix @ state.mean[..., None])[..., 0] + self.intercept, lagged)


def steps(system: System, values: Floats) -> tuple[Step, Reading]:
    """Return a day's move of the state, and its observation, for N rows of values."""
    cells, m = system.cells, system.size
    step = np.repeat(np.arange(len(system.starts) - 1), np.diff(system.starts))

    def filled(kind: int, chosen: Bools, rows: Ints, shape: tuple[int, int]) -> Floats:
        own = chosen & (cells["kind"] == kind)
        out = np.zeros((len(values), *shape), values.dtype)
        out[:, rows[own], cells["b"][own]] = values[:, cells["source"][own]]
        return out

    def stage(j: int) -> Step:
        part = partial(filled, chosen=step == j, rows=cells["a"])
        half = part(COVARIANCE, shape=(m, m))
        covariance = half + half.mT * (1 - np.eye(m))
        return Step(part(PATH, shape=(m, m)), part(INTERCEPT, shape=(m, 1)), covariance)

    p = len(system.starts) - 1 - system.stages
    part = partial(filled, chosen=step >= system.stages, rows=step - system.stages)
    intercept, variance = (part(kind, shape=(p, 1))[..., 0] for kind in (INTERCEPT, COVARIANCE))
    day = reduce(Step.then, map(stage, range(system.stages)))
    return day, Reading(part(PATH, shape=(p, m)), intercept, variance)


def stationary(day: Step) -> Step:
    """Return endlessly many days as one step, which is NaN if it does not forget its start."""
    with np.errstate(all="ignore"):
        for _ in range(DOUBLINGS):
            if np.abs(day.matrix).max(initial=0) < 1e-18:
                return day
            day = day.then(day)
    return Step(*(np.full_like(part, np.nan) for part in day))


def state_moments(day: Step, lags: int) -> Moments:
    state = stationary(day)
    lagged = [state.covariance]
    for _ in range(lags):
        lagged.append(day.matrix @ lagged[-1])
    return Moments(state.intercept[..., 0], np.stack(lagged, axis=1))


def implied(system: System, values: Floats, lags: int) -> Moments:
    day, reading = steps(system, values)
    return reading.of(state_moments(day, lags))
