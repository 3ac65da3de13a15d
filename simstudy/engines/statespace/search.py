"""Maximise the likelihood of each data set, and say how that ended."""

from collections.abc import Callable, Mapping

import numpy as np

from simstudy.core import Floats, InputError, Ints, Status, Texts
from simstudy.engines.statespace.kalman import empty_process, empty_tape
from simstudy.engines.statespace.likelihood import Days, evaluate
from simstudy.engines.statespace.moments import Moments
from simstudy.engines.statespace.sample import Sample
from simstudy.engines.statespace.start import start_values
from simstudy.engines.statespace.structure import Structure
from simstudy.engines.statespace.tangents import workspace
from simstudy.numerics.endings import FAILURES, endings, name_marked
from simstudy.numerics.newton import End, Minimum, Query, minimise
from simstudy.syntax.values import aligning_signs

MAX_TAPE = 2e9  # bytes
CAUTIONS = (0.3, 0.6, 1.0, 10.0, 1000.0)
INFEASIBLE = (
    "The start values imply an explosive process, or a covariance matrix that is not positive "
    "definite. Check the fixed values and start()."
)


def tape_bytes(structure: Structure, days: float) -> float:
    steps, m = len(structure.system.starts), structure.system.size
    return 8 * days * steps * (2 * m * m + 4 * m + 3)


def objective(
    structure: Structure, days: Days, sets: Ints, scores: Floats | None = None
) -> Callable[[Query], None]:
    """Return the deviance of the data sets `sets`. Exact queries fill `scores` (steps, 2, m)."""
    system, longest = structure.system, int(np.diff(days.bounds).max())
    if tape_bytes(structure, longest) > MAX_TAPE:
        raise InputError(
            f"a series that spans {longest:,} occasions needs over {MAX_TAPE / 1e9:g} GB for this "
            "model. Check that time counts occasions, or use fewer lags."
        )
    room = empty_process(system), empty_tape(system, longest), *workspace(system)
    out = np.empty((0, 2, system.size)) if scores is None else scores
    return lambda query: evaluate(system, structure.parameters, days, sets, query, *room, out)


def descend(
    structure: Structure, deviance: Callable[[Query], None], start: Floats, rows: Floats, limit: int
) -> Minimum:
    lower = np.full(structure.size, -np.inf)
    return minimise(deviance, start, lower, rows, limit, arrow=structure.parameters.arrow)


def maximise(
    structure: Structure, sample: Sample, limit: int, truth: Mapping[str, float]
) -> Minimum:
    """Fit every data set. One with a fault ends as infeasible."""

    def search(sets: Ints, caution: float) -> Minimum:
        start = start_values(structure, Moments(*(part[sets] for part in sample.moments)), caution)
        start[sample.faults.codes[sets] >= 0] = np.nan
        return descend(
            structure, objective(structure, sample.days, sets), start, sample.rows[sets], limit
        )

    found = search(np.arange(len(sample.rows)), 0.0)
    for caution in CAUTIONS:
        if len(again := np.flatnonzero((found.end == End.infeasible) & (sample.faults.codes < 0))):
            for old, new in zip(found, search(again, caution), strict=True):
                old[again] = new
    signs = aligning_signs(structure.reflections, found.theta, truth)
    turned = np.flatnonzero((signs < 0).any(axis=1))
    signs = signs[turned]
    found.theta[turned] *= signs
    found.covariance[turned] *= signs[:, :, None] * signs[:, structure.parameters.arrow.columns]
    return found


def classify(
    structure: Structure, sample: Sample, found: Minimum, limit: int
) -> tuple[Ints, Texts]:
    first = structure.first_rows
    names = [first[k].name if k in first else "" for k in range(structure.size)]
    status, message = endings(found, names, limit, FAILURES | {End.infeasible: INFEASIBLE})
    converged = status == Status.ok
    values = structure.values(np.where(converged[:, None], found.theta, 0.0))
    indefinite = converged & ~structure.is_proper(values).all(axis=1)
    message = message.put(
        indefinite,
        "The covariance matrix of the innovations and residuals is not positive semidefinite.",
    )
    variances = sorted(k for k, row in first.items() if row.is_variance)
    negative = converged[:, None] & (found.theta[:, variances] < 0)
    message = name_marked(
        message, negative, [names[k] for k in variances], "Negative variance: {}."
    )
    status[indefinite | negative.any(axis=1)] = Status.inadmissible
    for code, fault in enumerate(sample.faults.labels):
        message = message.put(sample.faults.codes == code, fault)
    status[sample.faults.codes >= 0] = Status.error
    return status, message
