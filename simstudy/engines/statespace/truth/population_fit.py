"""Fit a model to exact moments: does it reproduce them, and at which values?

A stationary normal process is its means and autocovariances, so least squares on those decides.
"""

from collections.abc import Iterator
from functools import partial
from typing import NamedTuple

import numpy as np

from simstudy.core import Floats, Ints
from simstudy.engines.statespace.fitting.start import CAUTIONS, start_values
from simstudy.engines.statespace.model.structure import Structure
from simstudy.engines.statespace.objectives.objective import descend
from simstudy.engines.statespace.observed.covariates import covariate_values
from simstudy.engines.statespace.truth.moment_gaps import Squares, squared_gaps
from simstudy.models.lavaan.truth.solutions import SOLVED, Misfit, equivalents, polished
from simstudy.models.timeseries.stationary_moments import Moments
from simstudy.numerics.optimise.query import End, Query

WEIGHT = 1000.0  # of a squared standardised gap, as if from so many days
EXACT = 1e-7  # the weighted sum below which the moments are reproduced
FINE = 1e16  # the weight at which the optimiser stops only at rounding
ZERO = 1e-10  # in a parameter's unit, which moves the moments by one SD
ITERATIONS = 40
MOST_DENSE = 1000  # parameters, among which the identified ones are sought if not all are


class ExactFit(NamedTuple):
    reproduces: bool
    regular: bool  # whether the model is identified at its solution
    theta: Floats  # (1, q)
    gaps: "Gaps"


def telling_lags(*structures: Structure) -> int:
    """Return how many autocovariances tell these processes apart."""
    return sum(structure.lags for structure in structures) + 2


class Gaps:
    """The standardised differences between a structure's moments and each subject's `target`."""

    def __init__(self, structure: Structure, target: Moments) -> None:
        self.structure, self.target = structure, target
        k = len(structure.covariates)
        now, before = (target.lagged[:, lag, :k, :k] for lag in (0, 1))
        carry = before.diagonal(0, 1, 2) / target.variance[:, :k]
        fresh = np.sqrt(1 - carry**2)
        shocks = now * (1 - carry[:, None] * carry[..., None]) / (fresh[:, None] * fresh[..., None])
        self.known = covariate_values(target.mean[:, :k], shocks, carry)

    def by_subject(self, theta: Floats) -> Iterator[tuple[Ints, Squares]]:
        """Yield each subject's places in theta (1, q), and the squares with derivatives by them."""
        structure, by_lane = self.structure, self.structure.parameters.by_lane
        for g, values in enumerate(structure.values(theta, self.known)[0]):
            lanes = by_lane[g] >= 0
            target = Moments(self.target.mean[g], self.target.lagged[g])
            found = squared_gaps(structure.system, values, structure.free[lanes], target)
            yield by_lane[g, lanes], found

    def squares(self, query: Query, weight: float = WEIGHT) -> None:
        padding, arrow = self.structure.parameters[3:]
        query.value[0], query.gradient[0], query.hessian[0] = 0.0, 0.0, 0.0
        query.hessian[0, padding, arrow.diagonal[padding]] = 1.0
        for own, found in self.by_subject(query.point):
            places = own[:, None], arrow.diagonal[own]
            curvature = 2 * weight * found.information * (arrow.copies[places] > 0)
            query.value[0] += weight * found.total
            np.add.at(query.gradient[0], own, 2 * weight * found.gradient)
            np.add.at(query.hessian[0], places, curvature)

    def misfit(self, unit: Floats, points: Floats) -> Misfit:
        """Measure the points (K, q), which are in the parameters' units `unit`."""
        (count, q), padding = points.shape, self.structure.parameters.padding
        squares, gradient, information = (np.zeros((count, *[q] * axes)) for axes in range(3))
        information[:, padding, padding] = 1.0
        for k, point in enumerate(points):
            for own, found in self.by_subject((point * unit)[None]):
                scale = np.outer(unit[own], unit[own])
                squares[k] += found.total
                np.add.at(gradient[k], own, found.gradient * unit[own])
                np.add.at(information[k], (own[:, None], own), found.information * scale)
        return Misfit(np.sqrt(squares), gradient, information)


def fit_to_moments(structure: Structure, target: Moments, hint: Floats) -> ExactFit:
    """Fit each subject's moments, from what `hint` (1, q) knows and from the usual start."""
    if len(structure.labels) == 1 < len(target.mean):
        first = Moments(target.mean[:1], target.lagged[:1])
        alike = all(
            np.allclose(a, b, rtol=1e-10, atol=1e-14) for a, b in zip(target, first, strict=True)
        )
        fit = fit_to_moments(structure, first, hint)
        return fit._replace(reproduces=alike and fit.reproduces)
    gaps = Gaps(structure, target)

    def search(start: Floats) -> tuple[float, End, Floats]:
        with np.errstate(all="ignore"):
            found = descend(structure, gaps.squares, start, np.array([WEIGHT]), ITERATIONS)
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
    return ExactFit(value < EXACT, regular, theta, gaps)


def solutions(structure: Structure, fit: ExactFit) -> tuple[Floats, Floats]:
    """Return the points (K, q) that reproduce the moments as `fit` does, and each one's unit.

    They are solved to rounding, and their zeros are exact. K is 1 if the model is identified.
    """
    points, arrow = fit.theta.copy(), structure.parameters.arrow
    query = Query.at(points, arrow)
    with np.errstate(all="ignore"):
        fit.gaps.squares(query, 0.5)
        curvature = query.hessian[0, np.arange(structure.size), arrow.diagonal]
        unit = np.where(curvature > 1e-20, curvature**-0.5, 1.0)
        if fit.regular and query.value[0] > (10 * SOLVED) ** 2:
            squares = partial(fit.gaps.squares, weight=FINE)
            points = descend(structure, squares, points, np.array([FINE]), ITERATIONS).theta
        elif not fit.regular and structure.size > MOST_DENSE:
            points = np.full_like(points, np.nan)
        elif not fit.regular:
            measure = partial(fit.gaps.misfit, unit)
            points, there = polished(measure, points / unit)
            points = equivalents(measure, points[0], there.information[0]) * unit
    return np.where(np.abs(points) < ZERO * unit, 0.0, points), unit
