"""The deviance as the optimiser asks for it."""

from collections.abc import Callable

import numpy as np

from simstudy.core import Bools, Floats, InputError, Ints
from simstudy.engines.statespace.model.structure import Structure
from simstudy.engines.statespace.objectives.likelihood import evaluate
from simstudy.engines.statespace.observed.sample import Days
from simstudy.models.timeseries.item_blocks import item_blocks
from simstudy.models.timeseries.kalman import empty_process, empty_tape
from simstudy.models.timeseries.tangents import workspace
from simstudy.numerics.optimise.newton import minimise
from simstudy.numerics.optimise.query import Minimum, Query

MAX_TAPE = 2e9  # bytes


def objective(
    structure: Structure,
    days: Days,
    sets: Ints,
    scores: Floats | None = None,
    kept: Bools | None = None,
) -> Callable[[Query], None]:
    """Return the deviance of the data sets `sets`. Exact queries fill `scores` (steps, 2, m).

    Fits that are marked in `kept` at the time of a query keep the Hessian that it holds.
    """
    system, longest = structure.system, int(np.diff(days.bounds).max())
    if 8 * longest * len(system.starts) * (2 * system.size**2 + 4 * system.size + 3) > MAX_TAPE:
        raise InputError(
            f"a series that spans {longest:,} occasions needs over {MAX_TAPE / 1e9:g} GB for this "
            "model. Check that time counts occasions, or use fewer lags."
        )
    (w,), at = workspace(system, 1)
    room = empty_process(system), empty_tape(system, longest), w, at, item_blocks(system)
    out = np.empty((0, 2, system.size)) if scores is None else scores
    keep = np.zeros(len(sets), bool) if kept is None else kept
    return lambda query: evaluate(system, structure.parameters, days, sets, query, keep, *room, out)


def covariates_deviance(structure: Structure, days: Days, theta: Floats) -> Floats:
    """Return the part of the objective that is the covariates' own, and the same for any theta."""
    if not structure.covariates:
        return np.zeros(len(theta))
    alone, query = days.values.copy(), Query.at(theta, structure.parameters.arrow)
    alone[:, len(structure.covariates) :] = np.nan
    objective(structure, days._replace(values=alone), query.active)(query)
    return query.value


def descend(
    structure: Structure, deviance: Callable[[Query], None], start: Floats, rows: Floats, limit: int
) -> Minimum:
    lower = np.full(structure.size, -np.inf)
    return minimise(deviance, start, lower, rows, limit, arrow=structure.parameters.arrow)
