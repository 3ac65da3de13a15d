"""The EM algorithm, whose complete data are each cluster's effect and each row's deviation."""

from functools import lru_cache

import numpy as np

from simstudy.core import Floats, InputError, Ints
from simstudy.engines.sem.fitting.problem import Problem
from simstudy.engines.sem.fitting.reference import as_theta, saturated_structure
from simstudy.engines.sem.model.directions import Model, compiled
from simstudy.engines.sem.model.moments import Moments
from simstudy.engines.sem.model.structure import Structure
from simstudy.engines.sem.objectives.normal import BEGUN, evaluate
from simstudy.engines.sem.objectives.objective import reset
from simstudy.engines.sem.observed.classes import Classes, one_level_classes
from simstudy.engines.sem.settings import Search
from simstudy.models.lavaan.ram import COVARIANCE, MEAN, from_cells
from simstudy.numerics.linalg.batched import is_definite
from simstudy.numerics.optimise.query import End, Minimum, Query


def check_movable(structure: Structure) -> None:
    """Refuse a model with a singular level, out of whose span no M step can move."""
    theta = np.random.default_rng(0).uniform(0.05, 0.1, (1, structure.size)) / len(structure.items)
    free = [row.is_variance and row.value is None for row in structure.table.rows]
    theta[:, structure.numbers[free]] = 1e3
    layout = structure.layout
    matrices = [
        own.covariances[k - 1][:, layout.places(k)][..., layout.places(k)]
        for own in structure.moments(theta)
        for k in layout.numbers[1:]
    ]
    if not all(is_definite(matrix)[0] for matrix in matrices):
        raise InputError(
            "EM cannot fit a model whose between matrix is singular, as with zero between "
            'residuals. Fix those at a small value such as 0.0001, or use algorithm = "newton".'
        )


@lru_cache(maxsize=64)
def _level_models(structure: Structure) -> list[Model]:
    """Return each level of each group as a single-level model."""
    p, levels = len(structure.items), structure.layout.levels
    nothing = from_cells([], p)
    return [
        compiled((ram, nothing), p, structure.free)
        for own in structure.levels
        for ram in own[:levels]
    ]


class _Completed(Problem):
    """The expected deviance of the complete data, which the M step minimises."""

    def __init__(self, problem: Problem, sets: Ints, classes: list[Classes]) -> None:
        self.structure, self.classes, self.rows = problem.structure, classes, problem.rows[sets]
        self.constants, self.offsets = problem.constants[sets], 0 * problem.offsets[sets]

    def answer(self, sets: Ints, query: Query) -> None:
        reset(query, 0 * self.rows, sets)
        for model, classes in zip(_level_models(self.structure), self.classes, strict=True):
            evaluate(model, classes, self.constants, self.offsets, sets, query.active, query, BEGUN)


def _expect(problem: Problem, sets: Ints, theta: Floats) -> tuple[Floats, list[Classes]]:
    """Return the deviance, and each level's expected statistics.

    By Fisher's identity they follow from the gradient G and g over a level's covariances V and
    means m: c vectors have the scatter c V - V G V about m, and the mean m - V g / 2c.
    """
    structure, p = problem.structure, len(problem.structure.items)
    full, deviance, classes = saturated_structure(structure.layout), np.zeros(len(sets)), []
    implied = structure.implied(problem.whole(sets, theta))
    for sample, levels in zip(problem.samples, implied, strict=True):
        mean, covariances = Moments.of(levels, p)
        at = as_theta(full, Moments(mean + problem.offsets[sets], covariances))
        answer = Problem(full, [sample]).derivatives(sets, at)
        deviance += answer.value
        by_mean = np.zeros((len(sets), p, 1))
        by_covariance = np.zeros((len(levels), len(sets), p, p))
        for level, ram in enumerate(full.levels[0]):
            cells = ram.cells[ram.cells["kind"] == MEAN]
            by_mean[:, cells["a"], 0] = answer.gradient[:, cells["parameter"]]
            cells = ram.cells[ram.cells["kind"] == COVARIANCE]
            by_covariance[level][:, cells["a"], cells["b"]] = (
                answer.gradient[:, cells["parameter"]] / 2
            )
        counts = sample.counts[: structure.layout.levels]
        for count, v, half, own in zip(counts, covariances, by_covariance, levels, strict=False):
            c = count[sets, None, None]
            shift = -v @ by_mean / (2 * c)
            scatter = c * (v - shift * shift.swapaxes(1, 2)) - v @ (half + half.swapaxes(1, 2)) @ v
            classes.append(one_level_classes(count[sets], own.mean[:, :p] + shift[..., 0], scatter))
    return deviance, classes


def maximise_by_em(
    problem: Problem, sets: Ints, search: Search, start: Floats
) -> tuple[Minimum, Floats]:
    """Return the fits, and how far short of them the log-likelihood was where EM stopped.

    A small rise is no proof of a maximum, so Newton steps finish and verify what EM has ended.
    """
    theta, going = start.copy(), np.arange(len(sets))
    value, iterations = np.full(len(sets), np.inf), np.zeros(len(sets), np.int64)
    for iteration in range(search.max_iterations + 1):
        with np.errstate(all="ignore"):
            deviance, classes = _expect(problem, sets[going], theta[going])
            rising = np.flatnonzero(np.abs(value[going] - deviance) > 2 * search.tolerance)
        completed = _Completed(problem, sets[going], classes)
        value[going], iterations[going], going = deviance, iteration, going[rising]
        if iteration == search.max_iterations or not len(going):
            break
        theta[going] = completed.newton(rising, Search(True, 10, 1e-3), theta[going]).theta
    found = problem.maximise(sets, Search(bounded=True), theta)
    found.theta[going], found.value[going] = theta[going], value[going]
    found.end[going], found.covariance[going] = End.limit, np.nan
    return found._replace(start=start, iterations=iterations), (value - found.value) / 2
