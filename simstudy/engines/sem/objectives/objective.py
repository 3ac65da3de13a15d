"""What the search for a fit needs, whatever the estimator."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from functools import partial

import numpy as np

from simstudy.core import Bools, Floats, Ints
from simstudy.engines.sem.model.structure import Structure
from simstudy.engines.sem.observed.sample import Sample
from simstudy.engines.sem.settings import Search
from simstudy.models.lavaan.constraints import Space
from simstudy.numerics.compiled import helper_in_place, kernel
from simstudy.numerics.linalg.blocks import Blocks, Parts
from simstudy.numerics.optimise.newton import minimise
from simstudy.numerics.optimise.query import End, Minimum, Query
from simstudy.numerics.simd.lanes import WIDTH, put

MEMORY = 1_000_000  # Hessian entries to hold at once


class Objective(ABC):
    """A function of a structure's parameters, on the scale of a deviance, for each of R data sets.

    A query holds several fits: fit f is to the data set sets[f].
    """

    structure: Structure
    samples: Sequence[Sample]  # of each group, if it is a likelihood
    rows: Floats  # (R,), each data set's number of observations
    usable: Bools  # (R,), whether it can be fitted at all
    constants: Floats  # (R, held), the values of the structure's held rows
    # Of the Hessian, if it is a sum over many groups with no equalities among them. The fits'
    # covariances are then in the layout of their arrow.
    blocks: Blocks | None = None

    @abstractmethod
    def answer(self, sets: Ints, query: Query) -> None:
        """Write the value, gradient and Hessian of the query's active fits."""

    def answer_in(self, blocks: Blocks, sets: Ints, query: Query) -> Parts:
        """Do as `answer`, but return the Hessians. The query's own need not be written."""
        self.answer(sets, query)
        return blocks.parts(query.hessian, query.active)

    @abstractmethod
    def start(self, sets: Ints, given: Floats | None = None, covary: float = 1.0) -> Floats:
        """Return start values from the data, but for those `given` or stated in the syntax.

        Covariances start at `covary` times their usual values.
        """

    def search_again(self, sets: Ints, found: Minimum, search: Search) -> Bools:
        """Put better fits from other starts into `found`. Say where a better point is no fit."""
        return np.zeros(len(sets), bool)

    def allow_rough(self, rough: bool) -> None:  # noqa: B027
        """Say whether the next searches only lead to another, so that rough Hessians will do."""

    def space(self, bounded: bool) -> Space:
        """Return what is allowed of the parameters that queries are about."""
        return self.structure.space(bounded)

    def whole(self, sets: Ints, free: Floats) -> Floats:
        """Return theta with the held rows."""
        return np.hstack([free, self.constants[sets]]) if self.structure.held else free

    def derivatives(self, sets: Ints, theta: Floats, exact: bool = False) -> Query:
        query = Query.at(theta)
        query.exact[:] = exact
        self.answer(sets, query)
        return query

    def maximise(self, sets: Ints, search: Search, start: Floats | None = None) -> Minimum:
        """Search from `start`, or from the data, for the best fit: the function's minimum."""
        found = self.descend(sets, search, self.start(sets) if start is None else start)
        unstated = [k for k in self.structure.variances if np.isnan(self.structure.stated_start[k])]
        for inflation in (1.0, 10.0, 1000.0):  # for fixed values that do not suit the start
            if start is None and (again := found.end == End.infeasible).any():
                cautious = self.start(sets[again], covary=0.0)
                cautious[:, unstated] *= inflation
                found.put(again, self.descend(sets[again], search, cautious))
        return found

    def descend(self, sets: Ints, search: Search, start: Floats) -> Minimum:
        """Search from these points, in the way that costs least."""
        return self.newton(sets, search, start)

    def newton(self, sets: Ints, search: Search, start: Floats, arrived: bool = False) -> Minimum:
        """Search by the function's own Hessians, or verify where another search has `arrived`."""
        if self.blocks:
            return self._by_blocks(self.blocks, sets, search, start, arrived)
        space, rows = self.space(search.bounded), self.rows[sets]
        return minimise_within(space, partial(self.answer, sets), start, rows, search, arrived)

    @np.errstate(all="ignore")
    def _by_blocks(
        self, blocks: Blocks, sets: Ints, search: Search, start: Floats, arrived: bool
    ) -> Minimum:
        """Show the optimiser an arrow, whose steps take time in proportion to the groups."""
        space, rows = self.space(search.bounded), self.rows[sets]
        order = blocks.order
        real = order >= 0
        places = np.argsort(order)[-blocks.size :]  # of the parameters in that order
        whole = Query.at(start)  # whose Hessians take no memory unless they are written

        def in_order(query: Query) -> None:
            fits = query.active
            whole.point[fits] = query.point[fits][:, places]
            own = query._replace(point=whole.point, gradient=whole.gradient, hessian=whole.hessian)
            query.hessian[fits] = blocks.as_arrow(self.answer_in(blocks, sets, own))
            query.gradient[fits] = np.where(real, whole.gradient[fits][:, order], 0.0)

        lower = np.where(real, space.lower[order], -np.inf)
        upper = np.where(real, space.upper[order], np.inf)
        point = np.where(real, start[:, order], 0.0)
        limits = search.max_iterations, search.tolerance
        found = minimise(in_order, point, lower, rows, *limits, blocks.arrow, upper, arrived)
        return found._replace(
            start=found.start.take(places, axis=1),
            theta=found.theta.take(places, axis=1),
            culprit=np.maximum(order[found.culprit], 0),
            unit=found.unit.take(places, axis=1),
        )


def chunks(fits: Ints, size: int) -> list[Ints]:
    """Split fits into as many at a time as there is room for Hessians of this size."""
    step = max(1, MEMORY // size**2 // WIDTH) * WIDTH
    return [fits[i : i + step] for i in range(0, len(fits), step)]


def minimise_within(
    space: Space,
    answer: Callable[[Query], None],
    start: Floats,
    rows: Floats,
    search: Search,
    arrived: bool = False,
) -> Minimum:
    """Minimise over the parameters that a space's equalities leave, between its bounds."""
    basis = space.basis
    inner = None if basis is None else Query.at(start)

    def of_kept(query: Query) -> None:
        if inner is None or basis is None:
            return answer(query)
        fits = query.active
        inner.point[fits] = space.expand(query.point[fits])
        answer(query._replace(point=inner.point, gradient=inner.gradient, hessian=inner.hessian))
        query.gradient[fits] = (inner.gradient[fits, None] @ basis)[:, 0]
        query.hessian[fits] = space.narrow(inner.hessian[fits])

    lower, upper = space.lower[space.kept], space.upper[space.kept]
    limits = search.max_iterations, search.tolerance
    with np.errstate(all="ignore"):
        found = minimise(of_kept, space.nearest(start), lower, rows, *limits, None, upper, arrived)
    if basis is None:
        return found
    return found._replace(
        start=space.expand(found.start),
        theta=space.expand(found.theta),
        culprit=space.kept[found.culprit],
        unit=np.maximum((np.abs(basis) @ found.unit[..., None])[..., 0], 1e-6),
        covariance=space.widen(found.covariance),
    )


@helper_in_place
def clear_numbers(array: Floats) -> None:
    for place in range(array.size):
        put(array, 0, place, 0.0)


@kernel
def reset(query: Query, base: Floats, sets: Ints) -> None:
    """Begin the answers of the active fits, with F at its data set's `base`."""
    for f in query.active:
        query.value[f], query.doomed[f] = base[sets[f]], False
        clear_numbers(query.gradient[f])
        clear_numbers(query.hessian[f])
