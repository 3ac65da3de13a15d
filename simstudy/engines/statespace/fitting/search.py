"""Maximise the likelihood of each data set, from further starts where one leaves doubt."""

from collections.abc import Mapping
from typing import NamedTuple

import numpy as np

from simstudy.core import Bools, Floats, Ints
from simstudy.engines.statespace.fitting.start import CAUTIONS, start_values, subjects_disagree
from simstudy.engines.statespace.model.structure import Structure
from simstudy.engines.statespace.objectives.barrier import WEIGHTS, Shocks
from simstudy.engines.statespace.objectives.hessian_reuse import DevianceReusingHessian
from simstudy.engines.statespace.objectives.objective import covariates_deviance, descend, objective
from simstudy.engines.statespace.observed.sample import Sample, by_subject
from simstudy.engines.statespace.settings import ModelSettings
from simstudy.models.lavaan.syntax.values import aligning_signs
from simstudy.models.timeseries.stationary_moments import Moments
from simstudy.numerics.optimise.query import End, Minimum, Query

BETTER = 1e-4  # a difference of deviances that tells two maxima apart


class Maxima(NamedTuple):
    found: Minimum  # a data set with a fault ends as infeasible
    on_boundary: Bools
    improper: Bools
    surpassed: Bools  # whether a search led higher, but to no maximum


class Search:
    """The best maximum so far of each data set."""

    def __init__(self, structure: Structure, sample: Sample, limit: int) -> None:
        self.structure, self.sample, self.limit = structure, sample, limit
        self.usable = sample.faults.codes < 0
        self.found = self._from(np.arange(len(self.usable)), 0.0)
        self.least, self.on_boundary = self.found.value.copy(), np.zeros(len(self.usable), bool)

    def _start(self, sets: Ints, caution: float, follow: int | None = None) -> Floats:
        moments = Moments(*(part[sets] for part in self.sample.moments))
        start = start_values(self.structure, moments, caution, follow)
        return np.where(self.usable[sets, None], start, np.nan)

    def _from(self, sets: Ints, caution: float, follow: int | None = None) -> Minimum:
        deviance = DevianceReusingHessian(self.structure, self.sample.days, sets)
        start, rows = self._start(sets, caution, follow), self.sample.rows[sets]
        return descend(self.structure, deviance, start, rows, self.limit)

    def _take(self, sets: Ints, other: Minimum, better: Bools) -> None:
        for old, new in zip(self.found, other, strict=True):
            old[sets[better]] = new[better]

    def again(self, wanted: Bools, caution: float, follow: int | None = None) -> None:
        """Search from another start, and keep a first or higher maximum."""
        if len(sets := np.flatnonzero(wanted & self.usable)):
            other, end = self._from(sets, caution, follow), self.found.end[sets]
            self.least[sets] = np.fmin(self.least[sets], other.value)
            higher = (end != End.minimum) | (other.value < self.found.value[sets] - BETTER)
            self._take(sets, other, (end == End.infeasible) | (higher & (other.end == End.minimum)))

    def within_bounds(self, wanted: Bools, always: bool) -> None:
        """Search among proper models. Keep the result `always`, or else if it is a maximum."""
        if not len(sets := np.flatnonzero(wanted & self.usable)):
            return
        structure, shocks = self.structure, Shocks(self.structure)
        deviance, start = objective(structure, self.sample.days, sets), self._start(sets, 1.0)
        for inflation in (10.0, 1000.0):  # for fixed covariances that do not suit the start
            outside = np.isnan(shocks.log_determinant(start))[:, None]
            start = np.where(outside, self._start(sets, inflation), start)
        path, iterations = [start], np.zeros(len(sets), np.int64)
        for weight in WEIGHTS:

            def barred(query: Query, weight: float = weight) -> None:
                deviance(query)
                shocks.add_barrier(query, weight)

            other = descend(structure, barred, path[-1], self.sample.rows[sets], self.limit)
            path.append(other.theta)
            iterations += other.iterations
        # What the barrier holds off the boundary shrinks with its weight, here to a tenth.
        before, after = (shocks.log_determinant(theta) for theta in path[-2:])
        variances = structure.variances
        other.theta[:, variances] *= path[-1][:, variances] > path[-2][:, variances] / 2
        other = other._replace(value=other.value + WEIGHTS[-1] * after, iterations=iterations)
        other.end[(other.end == End.minimum) & (iterations > self.limit)] = End.limit
        converged = other.end == End.minimum
        self._take(sets, other, converged | always)
        self.on_boundary[sets] = converged & (after < before - np.log(2))


def _together(structure: Structure, sample: Sample, settings: ModelSettings) -> Maxima:
    search = Search(structure, sample, settings.max_iterations)
    found = search.found
    for caution in CAUTIONS:
        search.again(found.end == End.infeasible, caution)
    doubtful = subjects_disagree(structure, sample.moments)
    for follow in (0, -1):
        search.again(doubtful, 0.3, follow)
    search.again(~np.isin(found.end, (End.minimum, End.flat)), 1.0)
    failed = ~np.isin(found.end, (End.minimum, End.flat, End.infeasible))
    if settings.variances == "bounded":
        improper = (found.end == End.minimum) & ~is_proper(structure, found)
        search.within_bounds(failed | improper, always=True)
    elif settings.variances == "auto":
        search.within_bounds(failed, always=False)
    surpassed = (found.end == End.minimum) & (search.least < found.value - BETTER)
    improper = (found.end == End.minimum) & ~search.on_boundary & ~is_proper(structure, found)
    surpassed &= settings.variances != "bounded"
    return Maxima(found, search.on_boundary, improper, surpassed)


def _one_by_one(alone: Structure, sample: Sample, settings: ModelSettings) -> Maxima:
    """Search for each subject apart, so that none takes the steps or the bounds of another."""
    found, *marks = _together(alone, by_subject(sample), settings)
    count, q = len(sample.rows), alone.size
    parts: list[np.ndarray] = [part.reshape(count, -1) for part in found]
    start, theta, value, end, iterations, culprit, unit, covariance = parts
    worst = np.arange(count), end.argmax(axis=1)
    joined = Minimum(
        start,
        theta,
        value.cumsum(axis=1)[:, -1],
        end[worst],
        iterations.max(axis=1),
        culprit[worst] + q * worst[1],
        unit,
        covariance.reshape(count, -1, q),
    )
    on_boundary, improper, surpassed = (
        mark.reshape(count, -1).any(axis=1) & (joined.end == End.minimum) for mark in marks
    )
    return Maxima(joined, on_boundary, improper, surpassed)


def maximise(
    structure: Structure, sample: Sample, settings: ModelSettings, truth: Mapping[str, float]
) -> Maxima:
    alone = structure.alone
    maxima = (
        _one_by_one(alone, sample, settings) if alone else _together(structure, sample, settings)
    )
    found = maxima.found
    found.value[:] -= covariates_deviance(structure, sample.days, found.theta)
    signs = aligning_signs(structure.reflections, found.theta, truth)
    turned = np.flatnonzero((signs < 0).any(axis=1))
    signs = signs[turned]
    found.theta[turned] *= signs
    found.covariance[turned] *= signs[:, :, None] * signs[:, structure.parameters.arrow.columns]
    return maxima


def is_proper(structure: Structure, found: Minimum) -> Bools:
    values = structure.values(np.where(found.end[:, None] == End.minimum, found.theta, 0.0))
    return np.logical_and.reduce(Shocks(structure).are_proper(values), axis=1)
