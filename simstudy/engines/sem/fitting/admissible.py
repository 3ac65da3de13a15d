"""The maximum among admissible values, for fits whose free likelihood has none.

Bounds on the variances are mostly enough. But they let correlations pass 1, and a search can stick
at a variance of zero, where the paths from it have no pull. Then each level's whole matrix S is
kept definite, by adding -w ln|S| to the deviance for a weight w that falls to nearly zero.
"""

from collections.abc import Iterator
from functools import lru_cache
from typing import NamedTuple

import numpy as np

from simstudy.core import Bools, Floats, Ints
from simstudy.engines.sem.fitting.causes import dependent_means
from simstudy.engines.sem.model.structure import Structure
from simstudy.engines.sem.objectives.objective import Objective
from simstudy.engines.sem.settings import Search
from simstudy.models.lavaan import ram
from simstudy.numerics.optimise.query import End, Minimum, Query

WEIGHTS = (1.0, 0.1, 1e-2, 1e-3, 1e-4, 1e-5)  # the deviance ends about the last above its least


class Block(NamedTuple):
    """The cells of one level's S that belong to variables with a free variance or a covariance."""

    size: int
    a: Ints
    b: Ints
    fixed: Floats  # (cells,), their values if theta is zero
    places: Ints  # in theta, of the parameters that they have
    slopes: Floats  # (places, cells)


def _levels(structure: Structure) -> Iterator[ram.Ram]:
    return (level for group in structure.levels for level in group)


@lru_cache(maxsize=64)
def _blocks(structure: Structure) -> list[Block]:
    blocks = []
    for level in _levels(structure):
        cells = level.cells[level.cells["kind"] == ram.COVARIANCE]
        open_cells = cells[(cells["a"] != cells["b"]) | (cells["parameter"] >= 0)]
        if len(members := np.union1d(open_cells["a"], open_cells["b"])):
            cells = cells[np.isin(cells["a"], members)]
            a, b = (np.searchsorted(members, cells[side]) for side in "ab")
            places = np.unique(cells["parameter"][cells["parameter"] >= 0])
            slopes = (places[:, None] == cells["parameter"]) * cells["value"]
            fixed = cells["value"] * (cells["parameter"] < 0)
            blocks.append(Block(len(members), a, b, fixed, places, slopes))
    return blocks


class _Barrier(Objective):
    """The deviance less `weight` times the log-determinant of each block."""

    def __init__(self, inner: Objective, weight: float) -> None:
        self.inner = inner
        self.weight = weight
        self.structure = inner.structure
        self.rows = inner.rows
        self.constants = inner.constants
        self.blocks = inner.blocks

    def start(self, sets: Ints, given: Floats | None = None, covary: float = 1.0) -> Floats:
        return self.inner.start(sets, given, covary)

    def answer(self, sets: Ints, query: Query) -> None:
        self.inner.answer(sets, query)
        fits = query.active
        theta = self.whole(sets[fits], query.point[fits])
        for size, a, b, fixed, places, slopes in _blocks(self.structure):
            matrix = np.zeros((len(fits), size, size))
            matrix[:, a, b] = matrix[:, b, a] = (
                fixed + (theta.take(places, 1)[:, None] @ slopes)[:, 0]
            )
            variances = np.diagonal(matrix, axis1=1, axis2=2)
            scale = np.nan_to_num((variances[:, :, None] * variances[:, None]) ** -0.5, posinf=0)
            roots, axes = np.linalg.eigh(np.nan_to_num(matrix * scale))
            precision = (axes / roots[:, None]) @ axes.swapaxes(1, 2) * scale
            free = places[places < self.structure.free]
            by_cell = slopes[: len(free)] * np.where(a == b, 1.0, 2.0)
            curvature = precision[:, a[:, None], a] * precision[:, b[:, None], b]
            curvature += precision[:, a[:, None], b] * precision[:, b[:, None], a]
            query.value[fits] -= self.weight * (np.log(roots) + np.log(variances)).sum(axis=1)
            gradient = (by_cell @ precision[:, a, b, None])[..., 0]
            query.gradient[np.ix_(fits, free)] -= self.weight * gradient
            query.hessian[np.ix_(fits, free, free)] += (
                self.weight / 2 * (by_cell @ curvature @ by_cell.T)
            )


def _is_admissible(problem: Objective, sets: Ints, found: Minimum) -> Bools:
    return are_proper(problem, sets, found.theta) & (found.end == End.minimum)


def are_proper(problem: Objective, sets: Ints, free: Floats) -> Bools:
    """Say where the covariance matrix of every level's factors and residuals is semidefinite."""
    theta, proper = problem.whole(sets, free), np.ones(len(sets), bool)
    for level in _levels(problem.structure):
        proper &= ram.are_proper(level.cells, level.size, theta)
    return proper


def fall_back(problem: Objective, sets: Ints, found: Minimum, search: Search) -> Bools:
    """Put bounded fits into `found` where it is unbounded. Return which of them end on a bound."""
    on_bound, fits = np.zeros(len(sets), bool), np.flatnonzero(found.end == End.unbounded)
    if len(fits):  # cluster means that do not vary are a fault of the data or the model
        fits = fits[dependent_means(problem, sets[fits]).codes < 0]
    if len(fits):
        bounded, on_bound[fits] = maximise_admissible(problem, sets[fits], search)
        bounded.iterations[:] += found.iterations[fits]
        found.put(fits, bounded)
    return on_bound


def maximise_admissible(problem: Objective, sets: Ints, search: Search) -> tuple[Minimum, Bools]:
    """Return the fits, and which of them end on a variance of zero or on a singular block."""
    search = search._replace(bounded=True)
    found = problem.maximise(sets, search)
    problem.search_again(sets, found, search)
    singular = np.zeros(len(sets), bool)
    if len(fits := np.flatnonzero(~_is_admissible(problem, sets, found))):
        inside, singular[fits] = _from_inside(problem, sets[fits], search)
        found.put(fits, inside)
    at_zero = (found.theta[:, problem.structure.variances] == 0).any(axis=1)
    return found, (found.end == End.minimum) & (singular | at_zero)


def _from_inside(problem: Objective, sets: Ints, search: Search) -> tuple[Minimum, Bools]:
    theta, iterations = problem.start(sets, covary=0.0), np.zeros(len(sets), np.int64)
    for weight in WEIGHTS:
        problem.allow_rough(weight > WEIGHTS[-1])
        found = _Barrier(problem, weight).maximise(sets, search, theta)
        theta = found.theta
        iterations += found.iterations
    found.value[:] = problem.derivatives(sets, theta).value
    found.iterations[:] = iterations
    released = problem.maximise(sets, search, theta)
    # Bounds alone hold the fit; or they show that its maximum is not unique, which w had hidden.
    level = (released.end == End.flat) & (np.abs(released.value - found.value) < 100 * WEIGHTS[-1])
    plain = _is_admissible(problem, sets, released) | level
    found.put(plain, released.take(plain))
    return found, ~plain
