"""What passes between the optimiser and its callers."""

from enum import IntEnum
from typing import NamedTuple

import numpy as np

from simstudy.core import Bools, Floats, Ints
from simstudy.numerics.linalg.arrow import Arrow


class End(IntEnum):
    """Why a fit stopped. Only `minimum` is convergence."""

    running = 0
    minimum = 1  # no gradient, and a Hessian that stays definite over the remaining step
    flat = 2  # no gradient, and a singular Hessian
    ridge = 3  # far out and still descending, along a direction with hardly any curvature
    unbounded = 4  # at a point from which the objective knows that it falls without limit
    limit = 5
    stalled = 6
    infeasible = 7  # the start is outside the objective's domain


class Query(NamedTuple):
    """What the optimiser asks of an objective F, a deviance, for the fits in `active`.

    The objective writes `value`, NaN outside its domain, `gradient` and `hessian`: the exact one
    where `exact`, else its expectation or another semidefinite stand-in. It may set `doomed`
    where it has no minimum left to find.
    """

    active: Ints
    point: Floats  # (R, q)
    exact: Bools  # (R,)
    value: Floats  # (R,)
    gradient: Floats  # (R, q)
    hessian: Floats  # (R, q, q)
    doomed: Bools  # (R,)

    @classmethod
    def at(cls, point: Floats, arrow: Arrow | None = None) -> "Query":
        """Ask for the expected Hessian of every fit."""
        count, q = point.shape
        exact, doomed = np.zeros((2, count), bool)
        shape = (q, q) if arrow is None else arrow.columns.shape
        answers = np.empty(count), np.empty((count, q)), np.empty((count, *shape))
        return cls(np.arange(count), point.copy(), exact, *answers, doomed)


class Minimum(NamedTuple):
    """Where each fit stopped."""

    start: Floats  # (R, q)
    theta: Floats  # (R, q)
    value: Floats  # (R,)
    end: Ints  # (R,), an End
    iterations: Ints  # (R,)
    culprit: Ints  # (R,), the parameter that a flat direction or a ridge moves most
    unit: Floats  # (R, q), each parameter's standard error if the others were known, over sqrt(2)
    covariance: Floats  # (R, q, q), twice the inverse Hessian at a minimum; 0 for one on a bound

    def take(self, fits: Ints | Bools) -> "Minimum":
        return Minimum._make(array[fits] for array in self)

    def put(self, fits: Ints | Bools, others: "Minimum") -> None:
        """Replace some of the fits, in place."""
        for old, new in zip(self, others, strict=True):
            old[fits] = new
