"""From the true values of a model's parameters to those of all that it reports."""

from collections.abc import Sequence
from dataclasses import replace
from functools import partial

import numpy as np

from simstudy.core import Bools, Floats, Truth
from simstudy.engines.sem.inference.estimates import Outputs
from simstudy.engines.sem.inference.reliability import harmonic_mean, item_iccs
from simstudy.engines.sem.model.moments import Levels, Moments
from simstudy.engines.sem.model.standardised import lacks_variance
from simstudy.engines.sem.model.structure import Structure
from simstudy.engines.sem.population.source import SemPopulation
from simstudy.engines.sem.truth.gaps import ZERO
from simstudy.engines.sem.truth.population_fit import Solution
from simstudy.engines.sem.truth.recorded_moments import (
    ignores_clusters,
)
from simstudy.models.lavaan import ram
from simstudy.models.lavaan.constraints import gaps
from simstudy.models.lavaan.syntax.table import Table
from simstudy.models.lavaan.truth.completion import (
    Known,
    completed_each,
    inherited_reasons,
    named,
    true_definitions,
    with_stated,
)
from simstudy.models.lavaan.truth.generating import Generating
from simstudy.models.lavaan.truth.solutions import evaluated

UNIDENTIFIED = "the population's moments do not identify them"
UNDEFINED = "they are undefined there, or rest on parameters that have none"
NO_VARIANCE = "a variable whose true variance is zero cannot be standardised"
OTHER_UNITS = "Likert answers have other units"


def harmonic_sizes(outputs: Outputs, population: SemPopulation) -> Floats:
    if outputs.structure.layout.levels == 3 and population.levels == 3:
        return population.site_sizes
    if ignores_clusters(outputs.settings, population):
        return population.rows_in_sites
    return np.array([[harmonic_mean(own)] for own in population.sizes_by_group.values()])


def _standardised(table: Table, std: Floats) -> dict[str, float]:
    """Name the standardised values (K, rows), and the definitions in terms of them."""
    std = np.where(np.abs(std) < ZERO, 0.0, std)
    found = named(table.names, evaluated(np.copy, std)) | true_definitions(table, std)
    return {f"std({name})": value for name, value in found.items()}


def _without_variance(table: Table, lacking: Bools) -> dict[str, str]:
    return {f"std({table.names[i]})": NO_VARIANCE for i in np.flatnonzero(lacking)}


def of_solution(outputs: Outputs, solution: Solution, population: SemPopulation) -> Known:
    structure, points = outputs.structure, solution.points
    table, rows = structure.table, structure.values(points)
    agreed = structure.values(solution.theta[None]) if solution.nonregular else rows
    values = named(table.names, agreed[0])
    reasons = dict.fromkeys(outputs.names if solution.nonregular else (), UNIDENTIFIED)
    if outputs.settings.standardized:
        lacking = lacks_variance(table, structure.items, structure.implied(points), rows)
        std = np.where(lacking, np.nan, outputs.std(points)[:, : len(structure.numbers)])
        values |= _standardised(table, std)
        reasons |= _without_variance(table, lacking[0])
    if outputs.shares.names:
        shares = partial(outputs.shares.of_model, sizes=list(harmonic_sizes(outputs, population)))
        values |= named(outputs.shares.names, evaluated(shares, points))
    return Known(rows, values, reasons)


def of_generating(
    outputs: Outputs, given: Generating, population: SemPopulation, moments: list[Moments] | None
) -> Known:
    structure, table = outputs.structure, outputs.structure.table
    values = named(table.names, given.values)
    reasons = given.reasons | inherited_reasons(table, given.reasons)
    if outputs.settings.standardized:
        values |= _standardised(table, given.standardised[None])
        reasons |= {f"std({name})": reason for name, reason in reasons.items()}
        reasons |= _without_variance(table, given.lacks_variance)
    if outputs.shares.names and moments:
        implied = implied_beside(structure, given.values, moments)
        shares = outputs.shares.of_implied(implied, list(harmonic_sizes(outputs, population)))
        values |= named(outputs.shares.names, shares[0])
    return Known(given.values[None], values, reasons)


def implied_beside(structure: Structure, values: Floats, moments: list[Moments]) -> list[Levels]:
    """Return what generating values imply for the factors, beside the items' real covariances."""
    zero = [row.value == 0 for row in structure.table.rows]
    table = structure.table.with_values(np.where(zero, 0.0, values).tolist())
    found, p = [], len(structure.items)
    for group, real in zip(table.groups.values(), moments, strict=True):
        levels = [ram.implied(own, np.empty((1, 0))) for own in ram.build(group, structure.items)]
        for level, covariance in zip(levels, real.covariances, strict=True):
            level.covariance[:, :p, :p] = covariance
        found.append(tuple(levels))
    return found


def only_stated(outputs: Outputs, reason: str | None) -> Truth:
    """Return what is known where the population gives no value, if there is one for a `reason`."""
    rows = np.full((1, len(outputs.structure.table.rows)), np.nan)
    reasons = dict.fromkeys(outputs.names, reason) if reason else {}
    return _with_stated_truth(outputs, [Known(rows, {}, reasons)])[0]


def in_full(
    outputs: Outputs,
    knowns: Sequence[Known],
    moments: Sequence[Sequence[Moments] | None],
    coarsened: bool,
) -> list[Truth]:
    """Add the items' ICCs, a reason for each value that is lacking, and the model's own `truth`."""
    undefined, found = dict.fromkeys(outputs.names, UNDEFINED), []
    for (rows, values, reasons), own in zip(knowns, moments, strict=True):
        if own and "icc" in outputs.settings.diagnostics:
            iccs = item_iccs(outputs.structure, own)[0]
            values = values | named(outputs.shares.names[-len(iccs) :], iccs)
        known = Known(rows, values, undefined | reasons)
        found.append(_of_answers(outputs, known) if coarsened else known)
    return _with_stated_truth(outputs, found)


def _of_answers(outputs: Outputs, known: Known) -> Known:
    """Keep what holds for Likert answers that are fitted as numbers."""
    settings, table = outputs.settings, outputs.structure.table
    values = known.values | true_definitions(table, with_stated(table, known.rows, settings.truth))
    values = {k: v for k, v in values.items() if _has_no_unit(k, bool(settings.preset))}
    reasons = known.reasons | dict.fromkeys(set(outputs.names) - values.keys(), OTHER_UNITS)
    return Known(np.nan * known.rows[:1], values, reasons)


def _with_stated_truth(outputs: Outputs, knowns: Sequence[Known]) -> list[Truth]:
    """Add the model's own `truth`, and the definitions and hypotheses that follow."""
    stated, table = outputs.settings.truth, outputs.structure.table
    truths = completed_each(table, outputs.names, knowns, stated)
    for i, known in enumerate(knowns if outputs.hypotheses else ()):
        rows = with_stated(table, known.rows, stated)
        nulls: dict[str, bool | None] = {}
        for name, hypothesis in outputs.hypotheses.items():
            gap = evaluated(partial(gaps, table, hypothesis.lines), rows)
            nulls[name] = not gap.any() if np.isfinite(gap).all() else None
        truths[i] = replace(truths[i], nulls=nulls)
    return truths


def _has_no_unit(name: str, of_preset: bool) -> bool:
    """Say whether a parameter means the same for Likert answers as for the scores behind them."""
    if name.startswith("std("):
        return "~1" not in name and "|" not in name  # a covariate's origin moves thresholds
    name = name.removeprefix("site_")
    return name == "icc" or name.startswith(("icc_", "icc.", "icc(") if of_preset else "icc(")
