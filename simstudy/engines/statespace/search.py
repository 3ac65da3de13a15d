"""Maximise the likelihood of each data set, and say how that ended."""

from collections.abc import Callable, Mapping

import numpy as np

from simstudy.core import Bools, Floats, InputError, Ints, Status, Texts
from simstudy.engines.statespace.kalman import empty_process, empty_tape
from simstudy.engines.statespace.likelihood import Days, evaluate
from simstudy.engines.statespace.moments import Moments
from simstudy.engines.statespace.sample import Sample
from simstudy.engines.statespace.start import start_values, subjects_disagree
from simstudy.engines.statespace.structure import Structure
from simstudy.engines.statespace.tangents import workspace
from simstudy.numerics.endings import FAILURES, endings, name_marked
from simstudy.numerics.newton import End, Minimum, Query, minimise
from simstudy.syntax.values import aligning_signs

MAX_TAPE = 2e9  # bytes
CAUTIONS = (0.3, 0.6, 1.0, 10.0, 1000.0)
BETTER = 1e-4  # a difference of deviances that tells two maxima apart
OWN_FAILURES = {
    End.infeasible: "The start values imply an explosive process, or a covariance matrix that is "
    "not positive definite. Check the fixed values and start().",
    End.unbounded: "The likelihood has no maximum: it rises without limit as the innovations or "
    "residuals get an impossible covariance matrix. Use fewer lags, or more items or occasions.",
}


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


def maximise(
    structure: Structure, sample: Sample, limit: int, truth: Mapping[str, float]
) -> tuple[Minimum, Bools]:
    """Fit every data set; say too where another start led higher, but to no maximum.

    A data set with a fault ends as infeasible.
    """

    def search(sets: Ints, caution: float, follow: int | None = None) -> Minimum:
        moments = Moments(*(part[sets] for part in sample.moments))
        start = start_values(structure, moments, caution, follow)
        start[~usable[sets]] = np.nan
        deviance = objective(structure, sample.days, sets)
        return descend(structure, deviance, start, sample.rows[sets], limit)

    def search_again(wanted: Bools, caution: float, follow: int | None = None) -> None:
        if len(sets := np.flatnonzero(wanted & usable)):
            other = search(sets, caution, follow)
            least[sets] = np.fmin(least[sets], other.value)
            higher = (found.end[sets] != End.minimum) | (other.value < found.value[sets] - BETTER)
            better = (found.end[sets] == End.infeasible) | (higher & (other.end == End.minimum))
            for old, new in zip(found, other, strict=True):
                old[sets[better]] = new[better]

    usable = sample.faults.codes < 0
    found = search(np.arange(len(usable)), 0.0)
    least = found.value.copy()
    for caution in CAUTIONS:
        search_again(found.end == End.infeasible, caution)
    doubtful = subjects_disagree(structure, sample.moments)
    for follow in (0, -1):
        search_again(doubtful, 0.3, follow)
    search_again(~np.isin(found.end, (End.minimum, End.flat)), 1.0)
    surpassed = (found.end == End.minimum) & (least < found.value - BETTER)
    found.value[:] -= covariates_deviance(structure, sample.days, found.theta)
    signs = aligning_signs(structure.reflections, found.theta, truth)
    turned = np.flatnonzero((signs < 0).any(axis=1))
    signs = signs[turned]
    found.theta[turned] *= signs
    found.covariance[turned] *= signs[:, :, None] * signs[:, structure.parameters.arrow.columns]
    return found, surpassed


def classify(
    structure: Structure, sample: Sample, found: Minimum, limit: int
) -> tuple[Ints, Texts]:
    first = structure.first_rows
    names = [first[k].name if k in first else "" for k in range(structure.size)]
    status, message = endings(found, names, limit, FAILURES | OWN_FAILURES)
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
