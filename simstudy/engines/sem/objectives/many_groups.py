"""Search over the parameters of many groups, with steps that take time in proportion to them."""

from collections.abc import Callable

import numpy as np

from simstudy.core import Floats
from simstudy.engines.sem.settings import Search
from simstudy.models.lavaan.constraints import Space
from simstudy.numerics.linalg.blocks import Blocks, Parts
from simstudy.numerics.optimise.newton import minimise
from simstudy.numerics.optimise.query import Minimum, Query


def minimise_by_blocks(
    blocks: Blocks,
    space: Space,
    answer: Callable[[Query], Parts],
    start: Floats,
    rows: Floats,
    search: Search,
    arrived: bool,
) -> Minimum:
    """Minimise between a space's bounds. The optimiser sees the parameters in an arrow's order.

    `answer` returns the Hessians of the active fits. The covariances stay in the arrow's layout.
    """
    order = blocks.order
    real = order >= 0
    places = np.argsort(order)[-blocks.size :]  # of the parameters in that order
    whole = Query.at(start)  # whose Hessians take no memory unless they are written

    def in_order(query: Query) -> None:
        fits = query.active
        whole.point[fits] = query.point[fits][:, places]
        own = query._replace(point=whole.point, gradient=whole.gradient, hessian=whole.hessian)
        query.hessian[fits] = blocks.as_arrow(answer(own))
        query.gradient[fits] = np.where(real, whole.gradient[fits][:, order], 0.0)

    lower = np.where(real, space.lower[order], -np.inf)
    upper = np.where(real, space.upper[order], np.inf)
    point = np.where(real, start[:, order], 0.0)
    limits = search.max_iterations, search.tolerance
    with np.errstate(all="ignore"):
        found = minimise(in_order, point, lower, rows, *limits, blocks.arrow, upper, arrived)
        return found._replace(
            start=found.start.take(places, axis=1),
            theta=found.theta.take(places, axis=1),
            culprit=np.maximum(order[found.culprit], 0),
            unit=found.unit.take(places, axis=1),
        )
