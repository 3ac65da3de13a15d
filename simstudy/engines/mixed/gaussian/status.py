"""Each fit's status, and the message that names its cause."""

from collections import Counter
from collections.abc import Callable
from functools import partial

import numpy as np

from simstudy.core import Bools, Ints, Status, Texts
from simstudy.engines.mixed.gaussian.covariance_coordinates import FURTHEST
from simstudy.engines.mixed.gaussian.reduction import MAX_LINKED, Fault
from simstudy.engines.mixed.gaussian.residuals.layout import MAX_DENSE
from simstudy.engines.mixed.gaussian.search import Rounds, Search
from simstudy.engines.mixed.model.structure import Structure
from simstudy.models.formula.columns import column_name
from simstudy.numerics.optimise.endings import FAILURES, Statuses
from simstudy.numerics.optimise.query import End

Cause = Callable[[int, int], tuple[Status, str]]


def _too_few_rows(structure: Structure) -> str:
    terms = Counter(":".join(atom.name for atom, _ in column) for column in structure.fixed)
    widest = "".join(f", {n} of them for '{name}'" for name, n in terms.most_common(1) if n > 1)
    return (
        f"there are too few complete rows for the {len(structure.fixed)} fixed effects{widest}. "
        "Use more rows or fewer terms."
    )


def status_of_fault(structure: Structure, fault: int, culprit: int) -> tuple[Status, str]:
    if fault == Fault.few_rows:
        return Status.error, _too_few_rows(structure)
    if fault == Fault.one_unit:
        name = structure.level_names[culprit]
        return Status.error, f"the grouping '{name}' has only one level. Remove its random terms."
    if fault == Fault.too_large:
        return Status.error, (
            f"beside those of the largest grouping, over {MAX_LINKED:,} random effects are linked "
            "to each other, which is the limit. Use fewer units or random slopes."
        )
    if fault == Fault.too_dense:
        return Status.error, (
            "too many random effects are linked for dispersion or correlation: their number times "
            f"that of their rows is over {MAX_DENSE:,}. Use fewer units or random slopes."
        )
    if fault == Fault.dispersion:
        return Status.not_identified, (
            f"the term {structure.residual.coordinates[culprit - 1]} is constant, or collinear "
            "with the terms before it. Remove it from dispersion."
        )
    if fault == Fault.random:
        name, level = column_name(structure.slots[culprit]), structure.owners[culprit]
        return Status.not_identified, (
            f"the random effect '{name}' of '{structure.level_names[level]}' is zero, or collinear "
            "with those before it. Remove it."
        )
    if culprit == len(structure.fixed):
        return Status.error, (
            f"the outcome '{structure.formula.outcome.name}' is constant, or the fixed effects "
            "give it exactly, so no variance is left to estimate. Check the data."
        )
    remedy = "Remove it."
    if sum(level is not None for _, level in structure.fixed[culprit]) > 1:
        remedy = "Write crossed factors as f * g or 0 + f:g, and merge levels if a cell is empty."
    return Status.not_identified, (
        f"the term '{structure.fixed_names[culprit]}' is zero, or collinear with the terms before "
        f"it. {remedy}"
    )


def mark_each(statuses: Statuses, kinds: Ints, culprits: Ints, cause: Cause) -> None:
    """Mark the data sets of each kind above 0, by the `cause` of their kind and culprit."""
    for kind, culprit in sorted(set(zip(kinds[kinds > 0], culprits[kinds > 0], strict=True))):
        statuses.mark((kinds == kind) & (culprits == culprit), *cause(kind, culprit))


def _singularity(structure: Structure, block: slice) -> str:
    if block.stop - block.start == 1:
        return f"{structure.pair_name(block.start, block.start)} is zero"
    level = structure.level_names[structure.owners[block.start]]
    return f"the covariance matrix of {level} lacks full rank"


def mark_singular(
    statuses: Statuses, found: Rounds, sets: Ints, limited: Bools, causes: list[str]
) -> None:
    """Mark the fits with a singular block, or with a family's own parameters `limited`."""
    structure = found.structure
    empty = found.point.theta[:, found.of_pairs][:, structure.is_variance] == 0
    causes = [*(_singularity(structure, block) for block in structure.blocks), *causes]
    singular = np.zeros((len(statuses.status), len(causes)), bool)
    singular[sets] = np.column_stack([*(empty[:, b].any(1) for b in structure.blocks), limited])
    statuses.blame(singular, Status.boundary, causes, "The fit is singular: {}.")


def same_units(structure: Structure, k: int, n: int) -> str:
    return (
        f"The groupings '{structure.level_names[k]}' and '{structure.level_names[n]}' have the "
        "same units. Remove one; in a/b, put the outer grouping first."
    )


def _unreached(structure: Structure) -> str:
    if structure.residual.is_unstructured:
        return "The visits' covariance matrix may be singular. Use more subjects, or ar1."
    if not structure.residual.is_plain:
        return "A residual variance may be heading for zero, or the autocorrelation for 1."
    return (
        f"The random effects of {' and '.join(structure.level_names[:-1])} may leave no residual "
        f"variance in '{structure.formula.outcome.name}'."
    )


def _uninformed(structure: Structure, a: int) -> str:
    name = (*structure.variance_names[: len(structure.pairs)], *structure.residual.coordinates)[a]
    remedy = "Remove that random effect, or use more rows for each unit."
    if structure.residual.is_unstructured:
        remedy = (
            "Each two visits need subjects who have both, and unstructured leaves nothing for a "
            "subject's random intercept or slope on time."
        )
    elif a >= len(structure.pairs):
        remedy = "Remove it or a random effect, or use more rows for each unit."
    return f"These data cannot tell {name} from the other variances or the fixed effects. {remedy}"


def _mark_unidentified(found: Search, statuses: Statuses) -> None:
    structure = found.structure
    searched = found.objective.sets
    inside = found.objective.facts.inside[searched]
    for a in np.unique(found.culprit[found.culprit >= 0]):
        statuses.mark(
            searched[found.culprit == a], Status.not_identified, _uninformed(structure, a)
        )
    alike = np.triu(inside & inside.mT, 1) & (found.culprit >= 0)[:, None, None]
    for k, n in np.argwhere(alike.any(axis=0)):
        statuses.mark(searched[alike[:, k, n]], Status.not_identified, same_units(structure, k, n))


def classify(found: Search) -> tuple[Ints, Texts]:
    structure = found.structure
    facts = found.objective.facts
    searched = found.objective.sets
    converged = found.end == End.minimum
    statuses = Statuses(len(facts.fault))
    pairs = len(structure.pairs)
    sizes = found.point.theta[:, np.flatnonzero(structure.is_variance)]
    causes = ["a residual variance is zero"] * len(structure.residual.slopes)
    causes += ["the autocorrelation is perfect"] * structure.residual.is_serial
    mark_singular(statuses, found, searched, found.on_bound[:, pairs : pairs + len(causes)], causes)
    # A limit stands for infinity only if nothing is left to gain beyond it.
    gain = np.abs(found.point.gradient[:, pairs:]) * found.on_bound[:, pairs:]
    statuses.mark(
        searched[~converged | (gain > 0.01).any(axis=1)],
        Status.not_converged,
        f"No verified maximum was found. {_unreached(structure)}",
    )
    statuses.mark(
        searched[(found.end == End.limit) & (sizes < FURTHEST - 10).all(axis=1)],
        Status.not_converged,
        FAILURES[End.limit].format(limit=found.limit),
    )
    if (found.culprit >= 0).any():
        _mark_unidentified(found, statuses)
    mark_each(statuses, facts.fault, facts.culprit, partial(status_of_fault, structure))
    return statuses.status, statuses.message
