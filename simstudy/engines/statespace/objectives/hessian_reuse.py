"""Keep the Hessian over a search's last short steps, for it is most of an evaluation's cost."""

import numpy as np

from simstudy.core import Floats, Ints
from simstudy.engines.statespace.model.structure import Structure
from simstudy.engines.statespace.objectives.objective import objective
from simstudy.engines.statespace.observed.sample import Days
from simstudy.numerics.optimise.query import Query

NEAR = 3e-3  # a step's fall of the deviance, for each group, that hardly changes the Hessian
LAST_NEW, LAST_KEPT = 5e-5, 1e-7  # falls that end a search, with a new Hessian and with a kept one
OLDEST = 3  # evaluations for which a Hessian is kept


class DevianceReusingHessian:
    """The deviance for one search.

    A kept Hessian is not passed off as exact, so convergence is always judged on a new one.
    """

    def __init__(self, structure: Structure, days: Days, sets: Ints) -> None:
        self.kept, self.age = np.zeros(len(sets), bool), np.full(len(sets), OLDEST)
        self.deviance = objective(structure, days, sets, kept=self.kept)
        self.near = NEAR * len(structure.labels)
        self.point: Floats = np.empty((len(sets), structure.size))  # of the last evaluation

    def __call__(self, query: Query) -> None:
        fits = query.active[(query.exact & (self.age < OLDEST))[query.active]]
        slopes = query.gradient[fits] * (self.point[fits] - query.point[fits])
        fall, last = slopes.cumsum(axis=1)[:, -1] / 2, np.where(self.age[fits], LAST_KEPT, LAST_NEW)
        self.kept[:] = False
        self.kept[fits] = (last < fall) & (fall < self.near)
        query.exact[self.kept] = False
        self.deviance(query)
        self.point[:] = query.point
        self.age = np.where(self.kept, self.age + 1, np.where(query.exact, 0, OLDEST))
        self.age[~np.isfinite(query.value)] = OLDEST
