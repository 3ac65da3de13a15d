"""Minimise the deviance over semidefinite matrices, for a batch of data sets.

Derivation: docs/methods/mixed.md, "The search".
"""

from abc import ABC, abstractmethod
from functools import partial
from typing import Any

import numpy as np

from simstudy.core import Bools, Floats, Ints
from simstudy.engines.mixed.gaussian.covariance_coordinates import (
    centred_on,
    covers_cone,
    symmetric,
)
from simstudy.engines.mixed.gaussian.likelihood import Point
from simstudy.engines.mixed.gaussian.objectives import Objective
from simstudy.engines.mixed.model.structure import Structure
from simstudy.numerics.optimise.newton import minimise
from simstudy.numerics.optimise.query import End, Query

UNINFORMED = 1e-9  # the share of a parameter's information that must be its own
# Several maxima arise where few units inform a variance, and are unequal or leave few rows over.
FEW_UNITS, UNEQUAL = 10, 0.85  # the effective units: their number, and their share of all
LEAST_START = 0.1  # in place of a variance of zero
OTHER_STARTS = (0.0, 30.0)  # multiples of I


class Rounds(ABC):
    """A batch of fits in any family, which get new coordinates of P after each round of steps."""

    steps: int  # of a round
    point: Any  # where each fit was last evaluated, with its `theta`, `basis` and `factor`
    slopes: Floats  # there, of the deviance by the entries of P

    def __init__(
        self, structure: Structure, theta: Floats, first: int, rows: Floats, limit: int
    ) -> None:
        """P's coordinates are those from `first` on. `limit` is that of the iterations."""
        count, size = theta.shape
        self.structure = structure
        self.theta = theta
        self.rows = rows
        self.limit = limit
        self.of_pairs = slice(first, first + len(structure.pairs))
        self.upper = np.full(size, np.inf)
        self.lower = -self.upper
        self.lower[self.of_pairs][structure.is_variance] = 0
        self.value = np.full(count, np.nan)  # the deviance, up to a constant of each data set
        self.end = np.full(count, End.flat.value)
        self.iterations = np.zeros(count, np.int64)
        self.flattest = np.zeros(count, np.int64)  # what a flat direction or a ridge moves most
        self.covariance = np.full((count, size, size), np.nan)  # of the coordinates

    @abstractmethod
    def answer(self, fits: Ints, query: Query, curved: bool = True) -> None:
        """Evaluate these fits. Unless `curved`, the Hessian may be left out."""

    def centre(self, fits: Ints, matrix: Floats, least: float = 0.0) -> None:
        self.point.basis[fits], self.theta[fits, self.of_pairs] = centred_on(
            self.structure, matrix, self.slopes[fits], least
        )

    def descend(self, fits: Ints) -> None:
        """Minimise the deviance from where these fits are."""
        self.value[fits] = np.nan
        for done in range(0, self.limit, self.steps):
            if not len(fits):
                break
            if done:
                self.centre(fits, self.point.factor[fits] @ self.point.factor[fits].mT)
            fits = self.run_round(fits, min(self.steps, self.limit - done))

    def run_round(self, fits: Ints, steps: int) -> Ints:
        """Take some steps; return the fits that may gain from another round."""
        objective = partial(self.answer, fits)
        reached = minimise(
            objective, self.theta[fits], self.lower, self.rows[fits], steps, upper=self.upper
        )
        if (moved := (self.point.theta[fits] != reached.theta).any(axis=1)).any():
            self.answer(fits[moved], Query.at(reached.theta[moved]), curved=False)
        own = reached.theta[:, self.of_pairs]
        whole = covers_cone(self.structure, own, self.point.basis[fits], self.slopes[fits])
        end = np.where((reached.end == End.minimum) & ~whole, End.limit, reached.end)
        stuck = (end != End.limit) & (reached.value > self.value[fits] - 1e-9)
        self.theta[fits] = reached.theta
        self.value[fits] = reached.value
        self.end[fits] = end
        self.iterations[fits] += reached.iterations
        self.flattest[fits] = reached.culprit
        self.covariance[fits] = reached.covariance
        return fits[(end != End.minimum) & (end != End.infeasible) & ~stuck]


class Search(Rounds):
    """The linear model's fits of the data sets without a fault."""

    steps = 12
    point: Point

    def __init__(self, objective: Objective, counts: Ints, limit: int, modes: bool) -> None:
        structure = objective.structure
        self.objective = objective
        self.pairs = len(structure.pairs)
        count = len(objective.sets)
        theta = np.hstack([np.zeros((count, self.pairs)), objective.origin])
        super().__init__(structure, theta, 0, objective.df, limit)
        self.lower[self.pairs :] = -objective.bound
        self.upper[self.pairs :] = objective.bound
        shape = theta.shape[1], len(structure.slots), len(structure.fixed) + 1
        self.point = Point.blank(count, *shape, modes * counts.max(initial=0))
        self.slopes = self.point.gradient[:, : self.pairs]
        self.culprit = np.full(count, -1)  # a parameter that the design cannot tell from the rest
        self.units = counts.T[objective.sets][:, np.array(structure.owners, int)]  # of each slot

    @property
    def on_bound(self) -> Bools:
        """Mark the variances that are zero, and the residuals' coordinates at their limits."""
        return (self.point.theta <= self.lower) | (self.point.theta >= self.upper)

    def answer(self, fits: Ints, query: Query, curved: bool = True) -> None:
        self.objective.answer(fits, query, self.point)

    def start(self) -> Ints:
        """Put the fits that are identified at their MINQUE estimates, and return them.

        These are one scoring step from P = I, and equal REML's if the design is balanced.
        """
        point = self.point
        point.basis[:] = np.eye(len(self.structure.slots))
        self.theta[:, : self.pairs] = np.log(2) * self.structure.is_variance
        self.answer(np.arange(len(self.theta)), Query.at(self.theta))
        unit = 1 / np.sqrt(np.maximum(point.unadjusted, 1e-300))
        information = point.expected * unit[:, :, None] * unit[:, None, :]
        # With a diagonal of at most 1, the other eigenvalues multiply to less than e.
        doubtful = np.flatnonzero(~(np.linalg.det(information) > np.e * UNINFORMED))
        if len(doubtful):
            values, vectors = np.linalg.eigh(information[doubtful])
            culprits = (np.abs(vectors[..., 0]) + 1e-9 * unit[doubtful].argsort()).argmax(axis=1)
            self.culprit[doubtful] = np.where(values[:, 0] > UNINFORMED, -1, culprits)
        fits = np.flatnonzero(self.culprit < 0)
        slope = (point.gradient * unit)[fits, :, None]
        step = -unit[fits, :, None] * np.linalg.solve(information[fits], slope)
        residual = 1 - (point.trace[fits, None] @ step)[:, 0] / self.objective.df[fits, None]
        residual = np.maximum(residual, 1e-3)
        own, others = np.hsplit(step[..., 0], [self.pairs])
        matrix = symmetric(self.structure, self.structure.is_variance + own / residual)
        self.centre(fits, matrix, LEAST_START)
        self.theta[fits, self.pairs :] = self.objective.start(fits, others, residual)
        return fits

    def may_be_multimodal(self) -> Bools:
        """Say where the likelihood may have several maxima, from the traces at the start."""
        point = self.point
        trace = point.trace + self.objective.reml * point.fixed_trace
        effective = (trace**2 / np.maximum(point.unadjusted, 1e-300))[:, : self.pairs]
        effective = effective[:, self.structure.is_variance]
        few_rows = self.objective.df - self.units.sum(axis=1) < FEW_UNITS
        uneven = (effective < UNEQUAL * self.units) | few_rows[:, None]
        return (uneven & (effective < FEW_UNITS)).any(axis=1)

    def try_again(self, fits: Ints, size: float, others: Floats) -> None:
        """Minimise from P = size I and other coordinates of R, and keep the better minimum."""
        arrays = self.value, self.end, self.iterations, self.covariance, *self.point
        before = [array[fits] for array in arrays]
        self.iterations[fits] = 0
        matrix = np.tile(size * np.eye(len(self.structure.slots)), (len(fits), 1, 1))
        self.centre(fits, matrix, LEAST_START)
        self.theta[fits, self.pairs :] = others[fits]
        self.descend(fits)
        margin = np.where(before[1] == End.minimum, -1e-6, 1e-6)
        worse = (self.end[fits] != End.minimum) | (self.value[fits] > before[0] + margin)
        for array, saved in zip(arrays, before, strict=True):
            array[fits[worse]] = saved[worse]


def maximise(objective: Objective, counts: Ints, limit: int, modes: bool = False) -> Search:
    search = Search(objective, counts, limit, modes)
    if not search.theta.size:  # least squares, or no data set at all
        search.answer(np.arange(len(search.theta)), query := Query.at(search.theta))
        search.value[:], search.end[:] = query.value, End.minimum
        return search
    identified = search.start()
    multimodal = search.may_be_multimodal()
    search.descend(identified)
    doubtful = np.flatnonzero(multimodal & (search.end == End.minimum))
    for size in OTHER_STARTS if len(doubtful) else ():
        search.try_again(doubtful, size, objective.origin)
    for marked, origin in objective.other_origins():
        if len(doubtful := np.flatnonzero(marked & (search.culprit < 0))):
            search.try_again(doubtful, 1.0, origin)
    return search
