"""Search over the parameters of many groups, with steps that take time in proportion to them."""

from collections.abc import Callable

import numpy as np

from simstudy.core import Floats
from simstudy.engines.sem.settings import Search
from simstudy.models.lavaan.constraints import Space
from simstudy.numerics.linalg.blocks import Blocks
from simstudy.numerics.optimise.newton import minimise
from simstudy.numerics.optimise.query import Minimum, Query


def minimise_by_blocks(
    blocks: Blocks,
    space: Space,
    answer: Callable[[Query], None],
    start: Floats,
    rows: Floats,
    search: Search,
) -> Minimum:
    """Minimise between a space's bounds. The optimiser sees the parameters in an arrow's order."""
    order = blocks.order
    real = order >= 0
    places = np.argsort(order)[-blocks.size :]  # of the parameters in that order
    whole = Query.at(start)

    def in_order(query: Query) -> None:
        fits = query.active
        whole.point[fits] = query.point[fits][:, places]
        answer(query._replace(point=whole.point, gradient=whole.gradient, hessian=whole.hessian))
        query.gradient[fits] = np.where(real, whole.gradient[fits][:, order], 0.0)
        query.hessian[fits] = blocks.as_arrow(whole.hessian, fits)

    lower = np.where(real, space.lower[order], -np.inf)
    upper = np.where(real, space.upper[order], np.inf)
    point = np.where(real, start[:, order], 0.0)
    limits = search.max_iterations, search.tolerance
    with np.errstate(all="ignore"):
        found = minimise(in_order, point, lower, rows, *limits, blocks.arrow, upper)
        return found._replace(
            start=found.start.take(places, axis=1),
            theta=found.theta.take(places, axis=1),
            culprit=np.maximum(order[found.culprit], 0),
            unit=found.unit.take(places, axis=1),
            covariance=blocks.from_arrow(found.covariance, whole.hessian),
        )
