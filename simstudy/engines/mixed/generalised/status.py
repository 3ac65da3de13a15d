"""Each fit's status, and the message that names its cause."""

from functools import partial
from itertools import combinations

import numpy as np

from simstudy.core import Floats, Ints, Status, Texts, spread
from simstudy.engines.mixed.gaussian.reduction import Fault
from simstudy.engines.mixed.gaussian.status import (
    mark_each,
    mark_singular,
    same_units,
    status_of_fault,
)
from simstudy.engines.mixed.generalised.likelihood.densities import Kind
from simstudy.engines.mixed.generalised.preparation import Obstacle, Responses
from simstudy.engines.mixed.generalised.search import Search
from simstudy.engines.mixed.model.links import SHAPE
from simstudy.engines.mixed.model.sample import Matrices
from simstudy.engines.mixed.model.structure import Structure
from simstudy.numerics.optimise.endings import FAILURES, Statuses
from simstudy.numerics.optimise.query import End

NEGLIGIBLE = 1e-4  # a part of the direction of a separation, relative to the largest


def _separation(found: Search, data: Matrices, responses: Responses, r: int) -> str:
    """Name the terms that run off, and say what the rows that they single out have in common."""
    structure = found.structure
    rows = slice(*data.offsets[r : r + 2])
    events = responses.events[rows]
    outcome = structure.formula.outcome.name
    trials = responses.trials[rows] if len(responses.trials) else 1
    is_binomial = responses.kind < Kind.poisson
    if not events.any() or (is_binomial and (events == trials).all()):
        kind = "only events" if events.any() else "no events"
        return f"The outcome '{outcome}' has {kind}, so no estimate is finite. Use more rows."

    is_ordinal = int(responses.kind >= Kind.ordered_logit)
    direction = np.r_[[0] * is_ordinal, found.findings.start[r, : len(structure.fixed)]]
    coefficients = np.linalg.solve(found.facts.fixed_root[r], direction)[is_ordinal:]
    places = data.fixed[:-1]
    columns = np.where(places[:, None] < 0, 1.0, data.values[places, rows])
    parts: Floats = coefficients[:, None] * columns
    sizes = np.ptp(parts, axis=1)
    terms = ", ".join(np.array(structure.fixed_names)[sizes > NEGLIGIBLE * sizes.max()])
    moves = parts.sum(axis=0)
    moves = moves[np.abs(moves) > NEGLIGIBLE * np.abs(moves).max()]
    cause = f"the outcomes of some rows are told exactly by {terms}"
    if not is_ordinal and (moves < 0).all():
        cause = f"an arm, or other rows singled out by {terms}, has no events"
    elif not is_ordinal and (moves > 0).all():
        cause = f"an arm, or other rows singled out by {terms}, has only events"
    return (
        f"Separation: {cause}, so no finite estimate exists. Merge levels, remove a term, or use "
        "more rows."
    )


def _obstacle(structure: Structure, obstacle: int, culprit: int) -> tuple[Status, str]:
    if obstacle == Obstacle.uniform_units:
        return Status.not_identified, (
            f"All rows of each {structure.level_names[culprit]} have the same outcome, so its "
            "variance has no finite estimate. Remove that random term, or use more rows for each "
            "unit."
        )
    return Status.not_identified, (
        f"These data cannot tell {structure.variance_names[culprit]} from the other variances. "
        "Remove that random effect, or use more rows for each unit."
    )


def _failure(found: Search, own: int, end: int, culprit: int) -> tuple[Status, str]:
    structure = found.structure
    if end == End.limit:
        return Status.not_converged, FAILURES[End.limit].format(limit=found.limit)
    if end == End.flat:
        family = structure.residual.names[:1] if own == 1 else ["a threshold"] * own
        name = (*structure.fixed_names, *family, *structure.variance_names)[culprit]
        return Status.not_identified, (
            f"These data cannot tell {name} from the other parameters. Remove a term, or use more "
            "rows."
        )
    return Status.not_converged, (
        "No verified maximum was found. A variance may have no finite estimate, as where the "
        "predictors split the outcomes within nearly every unit. Use more rows for each unit."
    )


def classify(found: Search, data: Matrices, responses: Responses) -> tuple[Ints, Texts]:
    structure = found.structure
    facts, sets, obstacles = found.facts, found.sets, found.findings.obstacle
    statuses = Statuses(len(obstacles))
    mark = statuses.mark
    is_poisson = np.asarray((found.point.theta <= found.lower)[:, : found.split].any(axis=1))
    cause = f"{SHAPE} is infinite, so the counts are Poisson"
    mark_singular(statuses, found, sets, is_poisson, [cause])

    failures = spread(found.end * (found.end != End.minimum), sets, len(obstacles))
    culprits = spread(found.flattest, sets, len(obstacles))
    mark_each(statuses, failures, culprits, partial(_failure, found, responses.own))

    for r in np.flatnonzero(obstacles == Obstacle.separation).tolist():
        text = _separation(found, data, responses, r)
        mark(np.array([r]), Status.not_identified, text)
    others = obstacles * (obstacles > Obstacle.separation)
    mark_each(statuses, others, facts.culprit, partial(_obstacle, structure))
    for k, n in combinations(range(len(structure.groupings)), 2):
        own, other = (structure.slots[slice(*structure.plan.bounds[g : g + 2])] for g in (k, n))
        alike = facts.inside[:, k, n] & facts.inside[:, n, k] & bool({*own} & {*other})
        mark(np.flatnonzero(alike), Status.not_identified, same_units(structure, k, n))
    shift = int(responses.kind >= Kind.ordered_logit)  # for the constant before the columns
    culprits = facts.culprit - shift * (facts.fault == Fault.fixed)
    mark_each(statuses, facts.fault, culprits, partial(status_of_fault, structure))
    return statuses.status, statuses.message
