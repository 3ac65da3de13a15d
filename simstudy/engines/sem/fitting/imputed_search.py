"""With missing values, approach the maximum by imputed statistics, and then verify it.

They give the deviance and its gradient at a small part of the exact Hessian's cost. Their own
Hessian counts the holes as known. With few holes, a term for each pair makes it exact. With many,
the changes of the gradient correct it, and the exact one is needed once, at the end.
Derivation: docs/methods/sem.md, "Imputed statistics" and "Few holes".
"""

from collections.abc import Sequence
from functools import partial

import numpy as np

from simstudy.core import Bools, Floats, Ints, spread
from simstudy.engines.sem.model.structure import Structure
from simstudy.engines.sem.objectives.densities import Complete
from simstudy.engines.sem.objectives.missing.few_holes import FewHoles
from simstudy.engines.sem.objectives.objective import Objective, minimise_within, reset
from simstudy.engines.sem.observed.holes import has_few_holes, imputable
from simstudy.engines.sem.observed.sample import Sample
from simstudy.engines.sem.settings import Search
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
    """A problem's deviance, with stand-ins for its Hessians, but for the exact one of few holes."""

    def __init__(self, problem: Approachable, sets: Ints) -> None:
        q = problem.structure.free
        self.problem = problem
        self.sets = sets
        self.learning = ~have_few_holes(problem.samples)[sets]
        self.point = np.full((len(sets), q), np.nan)  # of the last query
        self.gradient = np.full((len(sets), q), np.nan)
        self.correction = np.zeros((len(sets), q, q))

    def __call__(self, query: Query) -> None:
        problem, fits = self.problem, query.active
        given = problem.constants, self.sets, fits, query
        reset(query, problem.base, self.sets)
        for model, sample in zip(problem.structure.models, problem.samples, strict=True):
            if sample.complete.all():
                Complete(model, sample, problem.offsets).add(*given)
            else:
                density = FewHoles(model, sample, problem.offsets)
                density.add_imputed(density.impute(*given), *given, ~self.learning)
        if not self.learning.any():
            return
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


def search_by_imputing(problem: Approachable, sets: Ints, search: Search, start: Floats) -> Minimum:
    """Return the fits. Only their minima count: any other end may be the approach's own."""
    brief = Search(search.bounded, min(search.max_iterations, APPROACH), CLOSER * search.tolerance)
    space = problem.structure.space(search.bounded)
    approach = Approach(problem, sets)
    found = minimise_within(space, approach, start, problem.rows[sets], brief)
    if len(near := np.flatnonzero((found.end == End.minimum) & approach.learning)):
        answer, finish = partial(problem.answer, sets[near]), search._replace(max_iterations=FINISH)
        verified = minimise_within(
            space, answer, found.theta[near], problem.rows[sets[near]], finish, arrived=True
        )
        verified.iterations[:] += found.iterations[near]
        found.put(near, verified._replace(start=found.start[near]))
    if blocks := problem.blocks:
        return found._replace(covariance=blocks.as_arrow(blocks.parts(found.covariance)))
    return found
