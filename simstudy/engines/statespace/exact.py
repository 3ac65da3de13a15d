"""Fit a model to exact moments: does it reproduce a population, and is it nested in another?

A stationary normal process is its means and autocovariances, so least squares on those decides.
"""

from functools import lru_cache
from typing import NamedTuple

import numpy as np

from simstudy.core import Floats
from simstudy.engines.statespace.covariates import covariate_values
from simstudy.engines.statespace.moments import Moments, implied
from simstudy.engines.statespace.objective import descend
from simstudy.engines.statespace.start import CAUTIONS, start_values
from simstudy.engines.statespace.structure import Structure
from simstudy.numerics.query import End, Query

WEIGHT = 1000.0  # of a squared standardised gap, as if from so many days
EXACT = 1e-7  # the weighted sum below which the moments are reproduced
ITERATIONS = 40


class ExactFit(NamedTuple):
    reproduces: bool
    regular: bool  # whether the model is identified at its solution
    theta: Floats  # (1, q)


def telling_lags(*structures: Structure) -> int:
    """Return how many autocovariances tell these processes apart."""
    return sum(structure.lags for structure in structures) + 2


def _flat(moments: Moments, sd: Floats) -> Floats:
    lagged = moments.lagged / np.outer(sd, sd)
    return np.concatenate([moments.mean / sd, lagged.reshape(*lagged.shape[:-3], -1)], axis=-1)


def fit_to_moments(structure: Structure, target: Moments, hint: Floats) -> ExactFit:
    """Fit each subject's moments, from what `hint` (1, q) knows and from the usual start."""
    if len(structure.labels) == 1 < len(target.mean):
        first = Moments(target.mean[:1], target.lagged[:1])
        alike = all(
            np.allclose(a, b, rtol=1e-10, atol=1e-14) for a, b in zip(target, first, strict=True)
        )
        fit = fit_to_moments(structure, first, hint)
        return fit._replace(reproduces=alike and fit.reproduces)
    _, _, by_lane, padding, arrow = structure.parameters
    k = len(structure.covariates)
    known = covariate_values(target.mean[:, :k], target.lagged[:, 0, :k, :k])
    # Complex steps give derivatives without rounding error, which a verdict on rank needs.
    steps = 1e-30j * np.eye(len(structure.rows) + 2)[structure.free]

    def squares(query: Query) -> None:
        query.value[0], query.gradient[0], query.hessian[0] = 0.0, 0.0, 0.0
        query.hessian[0, padding, arrow.diagonal[padding]] = 1.0
        for g, values in enumerate(structure.values(query.point, known)[0]):
            sd, lanes = np.sqrt(target.variance[g]), by_lane[g] >= 0
            moments = implied(structure.system, values + steps, target.lagged.shape[1] - 1)
            flat, own = _flat(moments, sd), by_lane[g, lanes]
            gaps = flat[0].real - _flat(Moments(target.mean[g], target.lagged[g]), sd)
            slopes, places = flat[lanes].imag * 1e30, (own[:, None], arrow.diagonal[own])
            query.value[0] += WEIGHT * gaps @ gaps
            np.add.at(query.gradient[0], own, 2 * WEIGHT * slopes @ gaps)
            np.add.at(
                query.hessian[0],
                places,
                2 * WEIGHT * slopes @ slopes.T * (arrow.copies[places] > 0),
            )

    def search(start: Floats) -> tuple[float, End, Floats]:
        with np.errstate(all="ignore"):
            found = descend(structure, squares, start, np.array([WEIGHT]), ITERATIONS)
        return float(np.nan_to_num(found.value[0], nan=np.inf)), End(found.end[0]), found.theta

    moments, tried = Moments(target.mean[None], target.lagged[None]), []
    for caution in (0.0, *CAUTIONS):
        usual = start_values(structure, moments, caution)
        for start in (np.where(np.isnan(hint), usual, hint), usual)[int(np.isnan(hint).all()) :]:
            tried.append(search(start))
            if tried[-1][0] < EXACT:
                break
        value, end, theta = min(tried, key=lambda each: each[0])
        if value < np.inf:
            break
    regular = end == End.minimum if value < EXACT else end not in (End.flat, End.ridge)
    return ExactFit(value < EXACT, regular, theta)


@lru_cache(maxsize=256)
def is_nested(restricted: Structure, general: Structure) -> bool:
    """Say whether `general` reproduces the moments of `restricted` at arbitrary values."""
    rng, typical = np.random.default_rng(1), np.ones(restricted.size)
    crowd = max(restricted.system.size, 2)
    for k, row in restricted.first_rows.items():
        if row.op in ("~", "~~") and not row.is_variance:
            typical[k] = 0.5 / crowd
    k = len(restricted.covariates)
    known = covariate_values(np.full(k, 0.5), np.eye(k))
    for shrinkage in (1.0, 1.0, 1.0, 0.1):
        theta = np.where(typical < 1, shrinkage * typical, 1) * rng.uniform(
            0.5, 1.5, (1, len(typical))
        )
        values = restricted.values(theta, known)[0]
        values = np.resize(values, (max(len(values), len(general.labels)), values.shape[1]))
        target = implied(restricted.system, values, telling_lags(restricted, general))
        same = [restricted.place.get(row.key, -1) for row in general.rows]
        hint = general.theta(values[None, :, same])
        if (target.variance > 0).all() and fit_to_moments(general, target, hint).reproduces:
            return True
    return False
