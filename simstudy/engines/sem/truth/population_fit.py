"""Fit a model to exact moments: does it reproduce them, and at which values?"""

from abc import ABC, abstractmethod
from collections.abc import Mapping, Sequence
from typing import NamedTuple

import numpy as np

from simstudy.core import Floats
from simstudy.engines.sem.fitting.fitted import factor_signs
from simstudy.engines.sem.fitting.poles import cross_poles
from simstudy.engines.sem.fitting.problem import Problem
from simstudy.engines.sem.model.jacobian import jacobians
from simstudy.engines.sem.model.means import centred_items, uncentred
from simstudy.engines.sem.model.moments import Moments
from simstudy.engines.sem.model.packing import pack
from simstudy.engines.sem.model.structure import Structure
from simstudy.engines.sem.observed.reduction import exact_samples
from simstudy.engines.sem.settings import Search
from simstudy.models.lavaan.scaling import row_units
from simstudy.models.lavaan.truth.solutions import Misfit, agreed, equivalents, polished
from simstudy.numerics.optimise.query import End, Minimum

EXACT = 1e-6  # the likelihood ratio on exact samples below which the moments are reproduced
STARTS = 12
ZERO = 1e-9  # a standardised value that is 0 but for rounding


class Gaps(ABC):
    """Measures the misfit of points: the parameters that equalities leave, over their units."""

    def __init__(self, structure: Structure, near: Floats, units: Floats) -> None:
        """`near` is a theta that gives the held rows, and `units` are those of the table's rows."""
        self.structure = structure
        self.space = structure.space(False)
        self.held = near[structure.free :]
        self.units = np.ones(structure.size)
        self.units[structure.numbers[structure.numbers >= 0]] = units[structure.numbers >= 0]

    @abstractmethod
    def __call__(self, points: Floats) -> Misfit: ...

    @property
    def steps(self) -> Floats:
        return self.units[self.space.kept]

    def point(self, theta: Floats) -> Floats:
        return theta[None, self.space.kept] / self.steps

    def theta(self, points: Floats) -> Floats:
        free = self.space.expand(points * self.steps)
        return np.hstack([free, np.tile(self.held, (len(points), 1))])

    def is_allowed(self, theta: Floats, bounded: bool, rounding: float = ZERO) -> bool:
        space, free = self.structure.space(bounded), self.structure.free
        own, slack = theta[:free], rounding * self.units[:free]
        return bool(((own >= space.lower - slack) & (own <= space.upper + slack)).all())

    def equivalents(self, point: Floats, at: Misfit, rounding: float = ZERO) -> Floats:
        """Return the thetas that fit as well as a solution, with exact zeros."""
        points = self.theta(equivalents(self, point[0], at.information[0]))
        return np.where(np.abs(points) < rounding * self.units, 0.0, points)


class MomentGaps(Gaps):
    """The gaps between a model's moments and given ones, in standardised units."""

    def __init__(
        self, structure: Structure, moments: Sequence[Moments], near: Floats, singletons: bool
    ) -> None:
        """`near` is a theta that gives the factors' sizes, and the held rows."""
        self.moments = moments
        self.singletons = singletons
        sd = np.sqrt(sum(np.diag(own.total[0]) for own in moments) / len(moments))
        far = max(1.0, *(np.abs(own.mean / sd).max() for own in moments))  # of means from zero
        pairs = pack(np.outer(sd, sd))
        self.weights = 1 / np.concatenate([*[pairs] * len(structure.layout.named), far * sd])
        sds = dict(zip(structure.items, sd, strict=True))
        units = row_units(structure.table, structure.values(near[None])[0], sds)
        super().__init__(structure, near, units)
        self.units[structure.intercepts] *= far

    def _seen(self, packed: Floats) -> Floats:
        packed, p = packed * self.weights, len(self.structure.items)
        if self.singletons:
            pairs = p * (p + 1) // 2
            packed[..., pairs : 2 * pairs] += packed[..., :pairs]
            packed[..., :pairs] = 0
        return packed

    def __call__(self, points: Floats) -> Misfit:
        structure, count, q = self.structure, len(points), self.structure.free
        squares = np.zeros(count)
        gradient = np.zeros((count, q))
        information = np.zeros((count, q, q))
        implied = structure.implied(self.theta(points))
        for model, levels, wanted in zip(structure.models, implied, self.moments, strict=True):
            own = Moments.of(levels, len(structure.items))
            gaps = self._seen(own.packed() - wanted.packed())
            slopes = self._seen(jacobians(model, levels))
            squares += (gaps * gaps).sum(axis=1)
            gradient[:, model.places] += (slopes @ gaps[..., None])[..., 0]
            information[:, model.places[:, None], model.places] += slopes @ slopes.swapaxes(1, 2)
        if self.space.basis is not None:
            gradient, information = gradient @ self.space.basis, self.space.narrow(information)
        return Misfit(
            np.sqrt(squares), gradient * self.steps, information * np.outer(self.steps, self.steps)
        )


class Solution(NamedTuple):
    """Where a model has given moments."""

    theta: Floats  # NaN for what the moments leave open
    points: Floats  # (K, theta), which all have those moments; none if the model cannot
    nonregular: bool

    @classmethod
    def at(cls, points: Floats, units: Floats) -> "Solution":
        return cls(agreed(points, units), points, len(points) > 1)

    @classmethod
    def none(cls, structure: Structure, nonregular: bool) -> "Solution":
        return cls(np.full(structure.size, np.nan), np.empty((0, structure.size)), nonregular)

    @property
    def reproduces(self) -> bool:
        return len(self.points) > 0


class Found(NamedTuple):
    theta: Floats
    reproduces: bool
    end: End


def solution_of(
    structure: Structure,
    moments: Sequence[Moments],
    hint: Mapping[str, float],
    bounded: bool = False,
    singletons: bool = False,
) -> Solution:
    """Find where a model has each group's moments: at `hint` if it does, else by a search.

    `hint` also gives the factors their signs. Clusters that are `singletons` show only W + B.
    """
    theta = np.r_[structure.in_order(hint), structure.read_moments(structure.held, moments)[0]]

    with np.errstate(all="ignore"):
        if at_hint := bool(np.isfinite(theta).all()):
            gaps = MomentGaps(structure, moments, theta, singletons)
            point = gaps.point(theta)
            at = gaps(point)
            at_hint = at.length[0] < 1e-13 and gaps.is_allowed(theta, bounded)
        for with_bounds in () if at_hint else (False, True):
            theta, reproduces, end = search(structure, moments, hint, with_bounds, singletons)
            if not reproduces:
                return Solution.none(structure, end != End.minimum and not with_bounds)
            gaps = MomentGaps(structure, moments, theta, singletons)
            point, at = polished(gaps, gaps.point(theta))
            if not bounded or gaps.is_allowed(gaps.theta(point)[0], bounded):
                break
        return Solution.at(gaps.equivalents(point, at), gaps.units)


def search(
    structure: Structure,
    moments: Sequence[Moments],
    hint: Mapping[str, float],
    bounded: bool = False,
    singletons: bool = False,
) -> Found:
    """Fit each group's moments. If the usual start misses them, try `hint` and scattered starts."""
    samples = exact_samples(structure.layout, moments, singletons)
    problem = Problem(structure, samples, structure.read_moments(structure.held, moments))
    least = sum(sample.least_deviance[0] for sample in samples)
    slack, rules = EXACT + 1e-13 * abs(least), Search(bounded)

    sets = np.zeros(STARTS, np.int64)
    found = problem.maximise(sets[:1], rules)
    if not found.value[0] - least < slack:
        cross_poles(problem, sets[:1], found, rules)
    if not found.value[0] - least < slack:
        usual = problem.start(sets)
        starts = usual * np.random.default_rng(0).lognormal(0, 0.5, usual.shape)
        starts[:, structure.intercepts] = usual[:, structure.intercepts]
        starts[0] = problem.start(sets[:1], structure.in_order(hint))
        found = best_of(found, problem.maximise(sets, rules, starts), slack)
    signs = factor_signs(structure, found.theta, hint)
    theta, reproduces = problem.whole(sets[:1], found.theta * signs), found.value[0] - least < slack
    if reproduces and centred_items(structure).any():
        theta = uncentred(structure, theta, problem.offsets, problem.units)[0]
    return Found(theta[0], bool(reproduces), End(found.end[0]))


def best_of(first: Minimum, others: Minimum, slack: float) -> Minimum:
    """Return the first fit, unless one of the others is better by `slack`."""
    best = np.argmin(np.nan_to_num(others.value, nan=np.inf), keepdims=True)
    return first if others.value[best[0]] > first.value[0] - slack else others.take(best)
