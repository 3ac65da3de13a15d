"""Minimise the deviance over semidefinite matrices, for a batch of data sets.

Derivation: docs/methods/mixed.md, "The search".
"""

from functools import partial
from typing import NamedTuple

import numpy as np

from simstudy.core import Bools, Floats, Ints
from simstudy.engines.mixed.gaussian.covariance_coordinates import (
    centred_on,
    covers_cone,
    symmetric,
)
from simstudy.engines.mixed.gaussian.likelihood import Point
from simstudy.engines.mixed.gaussian.objectives import Objective
from simstudy.numerics.optimise.newton import minimise
from simstudy.numerics.optimise.query import End, Query

ROUND = 12  # steps, after which a fit gets new coordinates around where it is
UNINFORMED = 1e-9  # the share of a parameter's information that must be its own
# Several maxima arise where few units inform a variance, and are unequal or leave few rows over.
FEW_UNITS, UNEQUAL = 10, 0.85  # the effective units: their number, and their share of all
OTHER_STARTS = (0.0, 30.0)  # multiples of I


class Optimum(NamedTuple):
    """Where the fits of the data sets without a fault stopped."""

    objective: Objective
    point: Point
    value: Floats  # the deviance of the columns as they were reduced
    end: Ints
    iterations: Ints
    culprit: Ints  # a parameter that the design cannot tell from the rest, or -1
    covariance: Floats  # of theta

    @property
    def on_bound(self) -> Bools:
        """Mark the variances that are zero, and the residuals' coordinates at their limits."""
        is_variance = self.objective.structure.is_variance
        own, others = np.hsplit(self.point.theta, [len(is_variance)])
        return np.hstack([(own == 0) & is_variance, np.abs(others) >= self.objective.bound])


class Search:
    def __init__(self, objective: Objective, counts: Ints, modes: bool) -> None:
        self.objective = objective
        self.structure = structure = objective.structure
        self.pairs = len(structure.pairs)
        count, others = objective.origin.shape
        a = self.pairs + others
        units = modes * counts.max(initial=0)
        self.found = Optimum(
            objective,
            Point.blank(count, a, len(structure.slots), len(structure.fixed) + 1, units),
            value=np.full(count, np.nan),
            end=np.full(count, End.flat.value),
            iterations=np.zeros(count, np.int64),
            culprit=np.full(count, -1),
            covariance=np.full((count, a, a), np.nan),
        )
        self.diagonal = structure.is_variance
        self.units = counts.T[objective.sets][:, np.array(structure.owners, int)]  # of each slot

    def answer(self, fits: Ints, query: Query) -> None:
        self.objective.answer(fits, query, self.found.point)

    def start(self) -> tuple[Ints, Floats, Floats]:
        """Return the fits that are identified, their MINQUE estimates of P, and R's coordinates.

        These are one scoring step from P = I, and equal REML's if the design is balanced.
        """
        found, point = self.found, self.found.point
        point.basis[:] = np.eye(len(self.structure.slots))
        every = np.arange(len(found.value))
        origin = np.tile(np.log(2) * self.diagonal, (len(every), 1))
        self.answer(every, Query.at(np.hstack([origin, self.objective.origin])))
        unit = 1 / np.sqrt(np.maximum(point.unadjusted, 1e-300))
        information = point.expected * unit[:, :, None] * unit[:, None, :]
        # With a diagonal of at most 1, the other eigenvalues multiply to less than e.
        doubtful = np.flatnonzero(~(np.linalg.det(information) > np.e * UNINFORMED))
        if len(doubtful):
            values, vectors = np.linalg.eigh(information[doubtful])
            culprits = (np.abs(vectors[..., 0]) + 1e-9 * unit[doubtful].argsort()).argmax(axis=1)
            found.culprit[doubtful] = np.where(values[:, 0] > UNINFORMED, -1, culprits)
        fits = np.flatnonzero(found.culprit < 0)
        slope = (point.gradient * unit)[fits, :, None]
        step = -unit[fits, :, None] * np.linalg.solve(information[fits], slope)
        residual = 1 - (point.trace[fits, None] @ step)[:, 0] / self.objective.df[fits, None]
        residual = np.maximum(residual, 1e-3)
        own, others = np.hsplit(step[..., 0], [self.pairs])
        matrix = symmetric(self.structure, self.diagonal + own / residual)
        return fits, matrix, self.objective.start(fits, others, residual)

    def may_be_multimodal(self) -> Bools:
        """Say where the likelihood may have several maxima, from the traces at the start."""
        point = self.found.point
        trace = point.trace + self.objective.reml * point.fixed_trace
        effective = (trace**2 / np.maximum(point.unadjusted, 1e-300))[:, : self.pairs]
        effective = effective[:, self.diagonal]
        few_rows = self.objective.df - self.units.sum(axis=1) < FEW_UNITS
        uneven = (effective < UNEQUAL * self.units) | few_rows[:, None]
        return (uneven & (effective < FEW_UNITS)).any(axis=1)

    def try_again(self, fits: Ints, size: float, others: Floats, limit: int) -> None:
        """Minimise from P = size I and other coordinates of R, and keep the better minimum."""
        found = self.found
        arrays = found.value, found.end, found.iterations, found.covariance, *found.point
        before = [array[fits] for array in arrays]
        found.value[fits], found.iterations[fits] = np.nan, 0
        matrix = np.tile(size * np.eye(len(self.structure.slots)), (len(fits), 1, 1))
        self.descend(fits, matrix, others[fits], limit)
        margin = np.where(before[1] == End.minimum, -1e-6, 1e-6)
        worse = (found.end[fits] != End.minimum) | (found.value[fits] > before[0] + margin)
        for array, saved in zip(arrays, before, strict=True):
            array[fits[worse]] = saved[worse]

    def descend(self, fits: Ints, matrix: Floats, others: Floats, limit: int) -> None:
        """Minimise from the semidefinite matrices nearest to `matrix`."""
        found, point, structure = self.found, self.found.point, self.structure
        lower = np.r_[np.where(self.diagonal, 0, -np.inf), -self.objective.bound]
        upper = np.r_[np.full(self.pairs, np.inf), self.objective.bound]
        gradient = point.gradient[:, : self.pairs]
        for done in range(0, limit, ROUND):
            point.basis[fits], own = centred_on(
                structure, matrix, gradient[fits], 0.0 if done else 0.1
            )
            reached = minimise(
                partial(self.answer, fits),
                np.hstack([own, others]),
                lower,
                self.objective.df[fits],
                min(ROUND, limit - done),
                upper=upper,
            )
            if (moved := (point.theta[fits] != reached.theta).any(axis=1)).any():
                self.answer(fits[moved], Query.at(reached.theta[moved]))
            own = reached.theta[:, : self.pairs]
            whole = covers_cone(structure, own, point.basis[fits], gradient[fits])
            end = np.where((reached.end == End.minimum) & ~whole, End.limit, reached.end)
            before = found.value[fits]
            found.value[fits], found.end[fits] = reached.value, end
            found.covariance[fits] = reached.covariance
            found.iterations[fits] += reached.iterations
            stuck = (end == End.infeasible) | (end != End.limit) & (reached.value > before - 1e-9)
            if not len(fits := fits[(end != End.minimum) & ~stuck]):
                break
            matrix = point.factor[fits] @ point.factor[fits].mT
            others = point.theta[fits, self.pairs :]


def maximise(objective: Objective, counts: Ints, limit: int, modes: bool = False) -> Optimum:
    search = Search(objective, counts, modes)
    found = search.found
    if not found.covariance.size:  # least squares, or no data set at all
        search.answer(np.arange(len(found.value)), query := Query.at(found.point.theta))
        found.value[:], found.end[:] = query.value, End.minimum
        return found
    start = search.start()
    multimodal = search.may_be_multimodal()
    search.descend(*start, limit)
    doubtful = np.flatnonzero(multimodal & (found.end == End.minimum))
    for size in OTHER_STARTS if len(doubtful) else ():
        search.try_again(doubtful, size, objective.origin, limit)
    for marked, origin in objective.other_origins():
        if len(doubtful := np.flatnonzero(marked & (found.culprit < 0))):
            search.try_again(doubtful, 1.0, origin, limit)
    return found
