"""The baseline fit of one group, which CFI and TLI measure every model of it against.

Derivation: docs/methods/sem.md, "Imputed statistics".
"""

from functools import lru_cache
from typing import NamedTuple

import numpy as np

from simstudy.core import Bools, Floats, Ints, spread
from simstudy.engines.sem.fitting.admissible import fall_back
from simstudy.engines.sem.fitting.problem import Problem
from simstudy.engines.sem.fitting.reference import as_theta
from simstudy.engines.sem.model.layout import Layout
from simstudy.engines.sem.model.moments import Moments
from simstudy.engines.sem.model.structure import Structure
from simstudy.engines.sem.observed.holes import items_apart
from simstudy.engines.sem.observed.sample import Sample
from simstudy.engines.sem.settings import Search
from simstudy.models.lavaan.syntax.table import Table
from simstudy.numerics.compiled import helper_inlined, kernel
from simstudy.numerics.linalg.batched import diagonal, inverse, trace_of
from simstudy.numerics.optimise.query import End

Predictors = tuple[tuple[str, ...], ...]  # by level


class Baseline(NamedTuple):
    """R baseline fits; NaN where there is no maximum."""

    deviance: Floats
    trace: Floats
    df: int


def _trace(problem: Problem, sets: Ints, free: Floats, bread: Floats) -> Floats:
    """Return tr(A^-1 B). As in a model's, the parameters on a bound count too."""
    structure, q = problem.structure, problem.structure.free
    theta = problem.whole(sets, free)
    implied = structure.implied(theta, True)
    meat = problem.scores(sets, implied, True, structure.size, only_meat=True).meat
    if (held := (diagonal(bread) == 0).any(axis=1)).any():
        bread[held] = 2 * inverse(problem.derivatives(sets[held], free[held]).hessian)
    return trace_of(bread, np.ascontiguousarray(meat[:, :q, :q]))


@lru_cache(maxsize=64)
def _baseline_structure(layout: Layout, predictors: Predictors) -> Structure:
    rows = tuple(row for k, own in enumerate(predictors, 1) for row in layout.rows(k, covary=own))
    return Structure.conditional(Table(rows), layout)


def baseline(sample: Sample, predictors: Predictors, variances: str, robust: bool) -> Baseline:
    """Fit the model in which only `predictors` covary. Its trace is taken only if `robust`."""
    structure = _baseline_structure(sample.layout, predictors)
    layout = sample.layout

    def fit() -> Baseline:
        deviance, trace = np.full((2, len(sample)), np.nan)
        # Independent items are fitted one by one, and an item's own values have no holes.
        sets = np.flatnonzero(sample.estimable & ~sample.complete & (not any(predictors)))
        if len(sets) and layout.levels == 1:
            deviance[sets], trace[sets] = _of_one_level(sample, sets, robust)
        elif len(sets) and layout.levels == 2 and len(layout.both) == len(layout.items):
            alone = "free" if variances == "auto" else variances
            each = _fit(items_apart(sample, sets), predictors, alone, robust, True)
            deviance[sets], trace[sets] = (sum(own.reshape(-1, len(sets))) for own in each)
        if (left := sample.estimable & np.isnan(deviance)).any():
            found = _fit(sample, predictors, variances, robust, left)
            deviance[left], trace[left] = (own[left] for own in found)
        return Baseline(deviance, trace, structure.df)

    return sample.once((structure, variances, robust), fit)


def _of_one_level(sample: Sample, sets: Ints, robust: bool) -> tuple[Floats, Floats]:
    """Return the deviances and the traces of independent items, which have a closed form."""
    assert sample.source
    values, columns, offsets, bounds = sample.source[:4]
    if not robust:
        bounds = offsets[:0]
    elif not sample.clusters:
        bounds = np.arange(offsets[-1] + 1)
    deviance, trace = _by_item(values, columns, offsets, sets, bounds, bounds.searchsorted(offsets))
    return deviance, trace * (sample.sandwich_factor[sets] if robust else np.nan)


@kernel
def _by_item(
    values: Floats, columns: Ints, offsets: Ints, sets: Ints, bounds: Ints, units: Ints
) -> tuple[Floats, Floats]:
    """Data set r has the units units[r]:units[r + 1], whose rows lie between `bounds`."""
    deviance, trace = np.zeros(len(sets)), np.zeros(len(sets))
    for f, r in enumerate(sets):
        for column in columns:
            item = values[column]
            count, total, _ = _sums(item, offsets[r], offsets[r + 1], 0.0)
            mean = total / count
            variance = _sums(item, offsets[r], offsets[r + 1], mean)[2] / count
            deviance[f] += count * (1 + np.log(2 * np.pi * variance))
            for j in range(units[r], units[r + 1]):
                seen, first, second = _sums(item, bounds[j], bounds[j + 1], mean)
                trace[f] += (first**2 / variance + (second / variance - seen) ** 2 / 2) / count
    return deviance, trace


@helper_inlined
def _sums(values: Floats, first: int, last: int, centre: float) -> tuple[float, float, float]:
    """Return the number of observed values, and the sums of their deviations and squares."""
    count = total = squares = 0.0
    for t in range(np.uint64(first), np.uint64(last)):
        if not np.isnan(values[t]):
            count += 1
            total += values[t] - centre
            squares += (values[t] - centre) ** 2
    return count, total, squares


def _fit(
    sample: Sample, predictors: Predictors, variances: str, robust: bool, wanted: Bools | bool
) -> tuple[Floats, Floats]:
    """Return the deviances and the traces."""
    structure = _baseline_structure(sample.layout, predictors)
    sets = np.flatnonzero(sample.estimable & wanted)
    mean, (within, *upper) = sample.moments
    size = sample.layout.population_size
    floor = within / size if size else 0
    covariances = within, *(np.maximum(matrix, floor) for matrix in upper)
    start = as_theta(structure, Moments(mean, covariances))[sets]
    latent = predictors != sample.layout.covariates  # their moment estimates may be improper
    problem = Problem(structure, [sample])
    found = problem.maximise(sets, Search(variances == "bounded"), None if latent else start)
    if variances == "auto":
        fall_back(problem, sets, found, Search())
    good = found.end == End.minimum
    sets = sets[good]
    trace = np.full(len(sets), np.nan)
    if robust:
        trace = _trace(problem, sets, found.theta[good], found.covariance[good])
    return spread(found.value[good], sets, len(sample)), spread(trace, sets, len(sample))
