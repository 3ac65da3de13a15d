"""With missing values, approach the maximum by imputed statistics, and then verify it.

They give the deviance and its gradient at a small part of the exact Hessian's cost. Their own
Hessian counts the holes as known, which the changes of the gradient correct. The exact one is
needed once, at the end, and with few holes it is theirs less a term of low rank.
Derivation: docs/methods/sem.md, "Imputed statistics" and "Few holes".
"""

from collections.abc import Sequence
from functools import partial

import numpy as np

from simstudy.core import Bools, Floats, Ints, spread
from simstudy.engines.sem.model.directions import Model
from simstudy.engines.sem.model.moments import Levels, Moments
from simstudy.engines.sem.model.structure import Structure
from simstudy.engines.sem.objectives.densities import Complete
from simstudy.engines.sem.objectives.missing.few_holes import Expansion, has_few_holes
from simstudy.engines.sem.objectives.missing.imputation import imputed
from simstudy.engines.sem.objectives.normal import BEGUN, evaluate
from simstudy.engines.sem.objectives.objective import Objective, minimise_within, reset
from simstudy.engines.sem.observed.holes import imputable
from simstudy.engines.sem.observed.sample import Sample
from simstudy.engines.sem.settings import Search
from simstudy.models.lavaan import ram
from simstudy.numerics.optimise.query import End, Minimum, Query

MAX_PARAMETERS = 400  # with more, the steps' own algebra costs more than the exact Hessians
APPROACH, FINISH = 40, 3  # iterations
CLOSER = 0.03  # of the tolerance, since the approach overrates the curvature


def suits(structure: Structure, samples: Sequence[Sample]) -> Bools:
    """Say where some group's data have holes, and all of them can be imputed."""
    some = np.logical_or.reduce([imputable(sample) for sample in samples])
    if not some.any() or structure.free > MAX_PARAMETERS:
        return np.zeros_like(some)
    return some & np.logical_and.reduce([imputable(own) | own.complete for own in samples])


def have_few_holes(samples: Sequence[Sample]) -> Bools:
    return np.logical_and.reduce([has_few_holes(own) | own.complete for own in samples])


class Approachable(Objective):
    """A normal likelihood whose search begins on imputed statistics, where the data suit."""

    samples: Sequence[Sample]
    base: Floats
    offsets: Floats
    constants: Floats

    def descend(self, sets: Ints, search: Search, start: Floats) -> Minimum:
        if not (quick := suits(self.structure, self.samples)[sets]).any():
            return self.newton(sets, search, start)
        found = search_by_imputing(self, sets[quick], search, start[quick])
        if not quick.all():
            found = Minimum(*(spread(own, np.flatnonzero(quick), len(sets)) for own in found))
        if (left := found.end != End.minimum).any():
            found.put(left, self.newton(sets[left], search, start[left]))
        return found


class Approach:
    """A problem's deviance, with a stand-in for its Hessian unless it is `verifying`."""

    def __init__(self, problem: Approachable, sets: Ints, verifying: bool = False) -> None:
        q = problem.structure.free
        self.verifying = verifying  # only for data with few holes
        self.problem = problem
        self.sets = sets
        self.learning = ~have_few_holes(problem.samples)[sets]  # few hardly change the Hessian
        self.point = np.full((len(sets), q), np.nan)  # of the last query
        self.gradient = np.full((len(sets), q), np.nan)
        self.correction = np.zeros((len(sets), q, q))

    def __call__(self, query: Query) -> None:
        problem, fits = self.problem, query.active
        sets = self.sets[fits]
        theta = problem.whole(sets, query.point[fits])
        constants, offsets = problem.constants[sets], problem.offsets[sets]
        places = np.zeros(len(self.sets), np.int64)
        places[fits] = np.arange(len(fits))
        reset(query, problem.base, self.sets)
        for model, sample in zip(problem.structure.models, problem.samples, strict=True):
            if sample.complete.all():
                density = Complete(model, sample, problem.offsets)
                density.add(problem.constants, self.sets, fits, query)
                continue
            levels = tuple(ram.implied(level, theta) for level in model.levels)
            mean, covariances = Moments.of(levels, offsets.shape[1])
            moments = Moments(mean + offsets, covariances)
            classes, rest = imputed(sample, sets, moments)
            evaluate(model, classes, constants, offsets, places, fits, query, BEGUN)
            query.value[fits] += rest
            if self.verifying:
                _take_lost(model, sample, levels, moments, sets, query)
        if len(learning := fits[(query.exact & self.learning)[fits]]):
            self._learn(query, learning)
        self.point[fits] = query.point[fits]
        self.gradient[fits] = query.gradient[fits]

    def _learn(self, query: Query, fits: Ints) -> None:
        """Make the Hessians of `fits` agree with their last step, by the BFGS update."""
        step = query.point[fits] - self.point[fits]
        change = query.gradient[fits] - self.gradient[fits]
        foreseen = ((query.hessian[fits] + self.correction[fits]) @ step[..., None])[..., 0]
        curvature = (step * change).sum(axis=1, keepdims=True)
        supposed = (step * foreseen).sum(axis=1, keepdims=True)
        near = ((0.1 * supposed < curvature) & (curvature < 2 * supposed))[:, 0]
        gained = (change / np.sqrt(curvature))[near]
        lost = (foreseen / np.sqrt(supposed))[near]
        self.correction[fits[near]] += np.stack([gained, -lost], 2) @ np.stack([gained, lost], 1)
        query.hessian[fits] += self.correction[fits]


def _take_lost(
    model: Model, sample: Sample, levels: Levels, moments: Moments, sets: Ints, query: Query
) -> None:
    """Make the Hessians of imputed statistics exact. All else is given for the active fits."""
    for i, (f, r) in enumerate(zip(query.active.tolist(), sets.tolist(), strict=True)):
        if not (query.exact[f] and np.isfinite(query.value[f])) or sample.complete[r]:
            continue
        if (at := Expansion.at(sample, r, moments.take(i))) is None:
            query.value[f] = np.nan
            continue
        lost = at.lost() @ at.jacobian(model, levels, i).T
        query.hessian[f][np.ix_(model.places, model.places)] -= lost.T @ lost


def search_by_imputing(problem: Approachable, sets: Ints, search: Search, start: Floats) -> Minimum:
    """Return the fits. Only their minima count: any other end may be the approach's own."""
    brief = Search(search.bounded, min(search.max_iterations, APPROACH), CLOSER * search.tolerance)
    space = problem.structure.space(search.bounded)
    found = minimise_within(space, Approach(problem, sets), start, problem.rows[sets], brief)
    finish, arrived = search._replace(max_iterations=FINISH), found.end == End.minimum
    few = have_few_holes(problem.samples)
    for by_rank in (True, False):
        if not len(near := np.flatnonzero(arrived & (few[sets] == by_rank))):
            continue
        own = sets[near]
        answer = Approach(problem, own, True) if by_rank else partial(problem.answer, own)
        verified = minimise_within(
            space, answer, found.theta[near], problem.rows[own], finish, arrived=True
        )
        verified.iterations[:] += found.iterations[near]
        found.put(near, verified._replace(start=found.start[near]))
    if blocks := problem.blocks:
        return found._replace(covariance=blocks.as_arrow(blocks.parts(found.covariance)))
    return found
