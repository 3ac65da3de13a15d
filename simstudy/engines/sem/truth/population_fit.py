"""Fit a model to exact moments: does it reproduce them, and at which values?"""

from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from simstudy.core import Bools, Floats, Ints
from simstudy.engines.sem.fitting.fitted import factor_reflections, factor_signs
from simstudy.engines.sem.fitting.poles import cross_poles
from simstudy.engines.sem.fitting.problem import Problem
from simstudy.engines.sem.model.means import centred_items, uncentred
from simstudy.engines.sem.model.moments import Moments
from simstudy.engines.sem.model.structure import Structure
from simstudy.engines.sem.observed.reduction import exact_samples
from simstudy.engines.sem.settings import Search
from simstudy.engines.sem.truth.gaps import MomentGaps
from simstudy.models.lavaan.truth.solutions import Misfit, agreed, equivalents_each, polished
from simstudy.models.lavaan.truth.together import alike
from simstudy.numerics.optimise.query import End, Minimum

EXACT = 1e-6  # the likelihood ratio on exact samples below which the moments are reproduced
STARTS = 12


class Solution(NamedTuple):
    """Where a model has given moments."""

    theta: Floats  # NaN for what the moments leave open
    points: Floats  # (K, theta), which all have those moments; none if the model cannot
    nonregular: bool

    @classmethod
    def at(cls, points: Floats, units: Floats) -> "Solution":
        several = len(points) > 1
        return cls(agreed(points, units) if several else points[0], points, several)

    @classmethod
    def none(cls, structure: Structure, nonregular: bool) -> "Solution":
        return cls(np.full(structure.size, np.nan), np.empty((0, structure.size)), nonregular)

    @property
    def reproduces(self) -> bool:
        return len(self.points) > 0


class Found(NamedTuple):
    """Where the searches in P populations ended."""

    theta: Floats
    reproduces: Bools
    end: Ints


def solutions_of(
    structure: Structure,
    moments: Sequence[Sequence[Moments]],
    hints: Sequence[Mapping[str, float]],
    bounded: bool = False,
    singletons: bool = False,
) -> list[Solution]:
    """Find where a model has each population's moments: at its hint if it does, else by a search.

    A hint also gives the factors their signs. Clusters that are `singletons` show only W + B.
    """
    groups = [Moments.joined(own) for own in zip(*moments, strict=True)]
    hinted = np.array([structure.in_order(hint) for hint in hints])
    solutions: dict[int, Solution] = {}
    left = np.arange(len(hints))

    with np.errstate(all="ignore"):
        theta = np.hstack([hinted, structure.read_moments(structure.held, groups)])
        if alike(np.isfinite(theta)).all():
            gaps = MomentGaps(structure, groups, theta, singletons)
            points = gaps.point(theta)
            at = gaps(points)
            exact = (at.length < 1e-13) & gaps.is_allowed(theta, bounded)
            solutions.update(zip(left[exact], _solutions(gaps, points, at, exact), strict=True))
            left = left[~exact]
        for with_bounds in (False, True):
            if not len(left):
                break
            some = [own.take(left) for own in groups]
            own_hints = [hints[i] for i in left.tolist()]
            theta, reproduces, end = search(structure, some, own_hints, with_bounds, singletons)
            for i, ending in zip(left[~reproduces], end[~reproduces].tolist(), strict=True):
                solutions[i] = Solution.none(structure, ending != End.minimum and not with_bounds)
            if not len(left := left[reproduces]):
                break
            theta = theta[reproduces]
            gaps = MomentGaps(structure, [own.take(left) for own in groups], theta, singletons)
            points, at = polished(gaps.of_owners, gaps.point(theta), np.arange(len(left)))
            done = gaps.is_allowed(gaps.theta(points), bounded) | (with_bounds or not bounded)
            solutions.update(zip(left[done], _solutions(gaps, points, at, done), strict=True))
            left = left[~done]
    return [solutions[i] for i in range(len(hints))]


def _solutions(gaps: MomentGaps, points: Floats, at: Misfit, chosen: Bools) -> list[Solution]:
    """Return the `chosen` populations' solutions, each with the points that fit as well."""
    if not chosen.any():
        return []
    gaps = gaps.take(np.flatnonzero(chosen))
    points, owners = equivalents_each(gaps.of_owners, points[chosen], at.information[chosen])
    each = np.split(gaps.take(owners).exact_theta(points), np.flatnonzero(np.diff(owners)) + 1)
    return list(map(Solution.at, each, gaps.units))


def search(
    structure: Structure,
    moments: Sequence[Moments],
    hints: Sequence[Mapping[str, float]],
    bounded: bool = False,
    singletons: bool = False,
) -> Found:
    """Fit each group's moments in P populations.

    If the usual start misses them, try their `hints` and scattered starts.
    """
    samples = exact_samples(structure.layout, moments, singletons)
    problem = Problem(structure, samples, structure.read_moments(structure.held, moments))
    least = np.sum([sample.least_deviance for sample in samples], axis=0)
    slack, rules = EXACT + 1e-13 * np.abs(least), Search(bounded)

    every = np.arange(len(hints))
    found = problem.maximise(every, rules)
    if len(sets := every[~(found.value - least < slack)]):
        missed = found.take(sets)
        cross_poles(problem, sets, missed, rules)
        found.put(sets, missed)
    if len(sets := every[~(found.value - least < slack)]):
        scatter = np.random.default_rng(0).lognormal(0, 0.5, (STARTS, structure.free))
        scatter[:, structure.intercepts] = 1.0
        starts = problem.start(sets)[:, None] * scatter
        starts[:, 0] = problem.start(sets, np.array([structure.in_order(hints[i]) for i in sets]))
        others = problem.maximise(np.repeat(sets, STARTS), rules, np.concatenate(starts))
        found.put(sets, best_of(found.take(sets), others, slack[sets]))
    names = (name for own in factor_reflections(structure) for name in own.loadings)
    loadings: dict[str, Any] = {name: [hint.get(name, 0.0) for hint in hints] for name in names}
    signs = factor_signs(structure, found.theta, loadings)
    theta, reproduces = problem.whole(every, found.theta * signs), found.value - least < slack
    if len(sets := every[reproduces]) and centred_items(structure).any():
        offsets, units = problem.offsets[sets], problem.units[sets]
        theta[sets] = uncentred(structure, theta[sets], offsets, units)[0]
    return Found(theta, reproduces, found.end)


def best_of(first: Minimum, others: Minimum, slack: Floats | float) -> Minimum:
    """Return the first fits, each replaced if one of its STARTS others is better by `slack`."""
    values = np.nan_to_num(others.value, nan=np.inf).reshape(-1, STARTS)
    best = others.take(STARTS * np.arange(len(values)) + values.argmin(axis=1))
    kept = best.value > first.value - slack
    best.put(kept, first.take(kept))
    return best
