"""Fit an ordinal model to exact statistics: does it reproduce them, and at which values?"""

from collections.abc import Mapping, Sequence
from functools import lru_cache
from typing import NamedTuple

import numpy as np

from simstudy.core import Floats
from simstudy.engines.sem.fitting.fitted import factor_signs
from simstudy.engines.sem.fitting.ordinal_problem import OrdinalProblem
from simstudy.engines.sem.model.moments import Moments
from simstudy.engines.sem.model.ordinal import OrdinalStructure
from simstudy.engines.sem.objectives.implied_statistics import by_all_parameters
from simstudy.engines.sem.settings import Search
from simstudy.engines.sem.truth.gaps import Gaps
from simstudy.engines.sem.truth.population_fit import EXACT, STARTS, Found, Solution, best_of
from simstudy.models.lavaan.scaling import row_units
from simstudy.models.lavaan.syntax.ordinal import SCALE, THRESHOLD
from simstudy.models.lavaan.truth.solutions import Misfit, polished
from simstudy.numerics.optimise.query import End

ROWS = 1000.0  # of the data set that has the exact statistics
Cuts = Mapping[str, Floats]  # by item, in the population's units


class Exact(NamedTuple):
    """One group's statistics without error."""

    values: Floats
    sizes: Floats  # what each would be as a standardised value of 1
    sds: Floats  # of the variables within clusters, given the covariates


def exact_statistics(structure: OrdinalStructure, moments: Moments, cuts: Cuts) -> Exact:
    """Return what the first two stages estimate from normal scores with these moments."""
    mean = moments.mean[0]
    matrices = [matrix[0].copy() for matrix in moments.covariances]
    slopes = np.zeros(matrices[0].shape)
    for matrix, given in zip(matrices, structure.layout.conditioned, strict=True):
        slopes[:, given] = matrix[:, given] @ np.linalg.pinv(matrix[np.ix_(given, given)])
        matrix -= slopes[:, given] @ matrix[given]
    intercepts = mean - slopes @ mean
    sds = np.sqrt(np.abs(np.diag(matrices[0])))
    units = np.ones(len(mean))
    units[structure.ordinal_places] = sds[structure.ordinal_places]
    spreads = np.sqrt(np.diag(moments.total[0])) / units

    kind, level, first, second = structure.statistics[:4]
    i, k = structure.item_places[first], structure.second_places
    cut = np.zeros(len(kind))
    count = structure.statistics.thresholds
    cut[:count] = [cuts[structure.items[i[n]]][second[n]] for n in range(count)]
    covariances = np.array(matrices)[level - 1, i, k] / units[k]
    values = np.choose(kind, [cut - intercepts[i], intercepts[i], slopes[i, k], covariances])
    of_means = np.maximum(spreads[i], np.abs(intercepts[i]))
    sizes = [np.ones(len(kind)), of_means, spreads[i] / spreads[k], spreads[i] * spreads[k]]
    return Exact(values / units[i], np.choose(kind, sizes), sds)


class StatisticGaps(Gaps):
    """The gaps between a model's statistics and exact ones, over their sizes."""

    def __init__(
        self, structure: OrdinalStructure, groups: Sequence[Exact], near: Floats, sds: Floats
    ) -> None:
        self.groups = groups
        self.given_covariates = structure.given_covariates
        self.implied = by_all_parameters(structure)
        values = structure.values(structure.given_covariates(near[None]))[0]
        units = row_units(structure.table, values, dict(zip(structure.items, sds, strict=True)))
        super().__init__(structure, near, units)

    def theta(self, points: Floats) -> Floats:
        return self.given_covariates(super().theta(points))

    def __call__(self, points: Floats) -> Misfit:
        theta = self.theta(points)
        squares = np.zeros(len(points))
        gradient = np.zeros(points.shape)
        information = np.zeros((*points.shape, points.shape[1]))
        for implied, wanted in zip(self.implied, self.groups, strict=True):
            point = implied.at(theta)
            gaps = (point.values - wanted.values) / wanted.sizes
            slopes = implied.slopes(point).jacobian / wanted.sizes
            slopes = slopes if self.space.basis is None else self.space.basis.T @ slopes
            slopes *= self.steps[:, None]
            squares += (gaps**2).sum(axis=1)
            gradient += (slopes @ gaps[..., None])[..., 0]
            information += slopes @ slopes.swapaxes(1, 2)
        return Misfit(np.sqrt(squares), gradient, information)


def _search(
    structure: OrdinalStructure, groups: Sequence[Exact], hint: Mapping[str, float], bounded: bool
) -> Found:
    """Fit the statistics from `hint`. If that misses them, try the usual and scattered starts."""
    values = [own.values[None] for own in groups]
    weights = [ROWS / own.sizes[None] ** 2 for own in groups]
    problem = OrdinalProblem(structure, values, weights, np.array([ROWS]))
    sets = np.zeros(STARTS, np.int64)
    hinted = problem.start(sets[:1], structure.in_order(hint))
    found = problem.maximise(sets[:1], Search(bounded), hinted)
    if not found.value[0] < EXACT:
        starts = problem.start(sets)
        starts[1:] *= np.random.default_rng(0).lognormal(0, 0.3, starts[1:].shape)
        found = best_of(found, problem.maximise(sets, Search(bounded), starts), EXACT)
    theta = found.theta * factor_signs(structure, found.theta, hint)
    return Found(theta, found.value < EXACT, found.end)


def solution_of(
    structure: OrdinalStructure,
    moments: Sequence[Moments],
    cuts: Cuts,
    hint: Mapping[str, float],
    bounded: bool,
) -> Solution:
    """Find where a model has the statistics that these moments of the scores give."""
    groups = [exact_statistics(structure, own, cuts) for own in moments]
    sds = np.sqrt(np.diag(moments[0].total[0]))
    sds[structure.ordinal_places] = 1.0
    with np.errstate(all="ignore"):
        (free,), (reproduces,), (end,) = _search(structure, groups, hint, bounded)
        if not reproduces:
            return Solution.none(structure, bool(end != End.minimum))
        gaps = StatisticGaps(structure, groups, free, sds)
        points = gaps.equivalents(*polished(gaps, gaps.point(free)))
    rows = structure.covariate_rows
    points[:, structure.numbers[rows]] = structure.read_moments(rows, moments)
    return Solution.at(structure.completed(points), gaps.units)


@lru_cache(maxsize=256)
def is_nested(restricted: OrdinalStructure, general: OrdinalStructure) -> bool:
    """Say whether `general` reproduces the statistics of `restricted` at arbitrary values."""
    typical = np.full(restricted.free, 0.5 / len(restricted.items))
    for k, row in restricted.rows_of.items():
        if row.op in ("=~", SCALE, THRESHOLD) or row.is_variance:
            typical[k] = 0.7
    space = restricted.space(False)
    for factors in np.random.default_rng(1).uniform(0.7, 1.3, (3, 1, restricted.free)):
        kept = space.nearest(typical * factors).clip(
            space.lower[space.kept], space.upper[space.kept]
        )
        with np.errstate(all="ignore"):
            theta = restricted.given_covariates(space.expand(kept))
            implied = (own.at(theta).values[0] for own in by_all_parameters(restricted))
            groups = [Exact(values, np.ones(len(values)), np.empty(0)) for values in implied]
            hint = dict(zip(restricted.table.names, restricted.values(theta)[0], strict=True))
            if _search(general, groups, hint, False).reproduces:
                return True
    return False
