"""What a population says about an ordinal model: its true values, and whether it is true.

The population cuts each item's score at fixed points. The model calls that score y*, and gives it
an origin and a unit of its own: its SD under delta, and its residual's under theta.
"""

import math
from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial

import numpy as np

from simstudy.core import Floats, Truth
from simstudy.engines.sem.inference.ordinal.estimates import OrdinalOutputs
from simstudy.engines.sem.model.moments import Moments
from simstudy.engines.sem.model.ordinal import OrdinalStructure
from simstudy.engines.sem.model.statistics import Kind
from simstudy.engines.sem.objectives.implied_statistics import by_all_parameters
from simstudy.engines.sem.observed.categories import numbered
from simstudy.engines.sem.population.source import SemPopulation
from simstudy.engines.sem.truth.gaps import ZERO
from simstudy.engines.sem.truth.ordinal_solution import Exact, exact_statistics, solution_of
from simstudy.engines.sem.truth.population_fit import Solution
from simstudy.engines.sem.truth.recorded_moments import ignores_clusters, is_selected, score_moments
from simstudy.engines.sem.truth.reported import (
    harmonic_sizes,
    implied_beside,
    in_full,
    of_generating,
    of_solution,
    only_stated,
)
from simstudy.models.lavaan.syntax.ordinal import SCALE, THRESHOLD
from simstudy.models.lavaan.syntax.table import Table
from simstudy.models.lavaan.truth.completion import Known, broken_ties, named
from simstudy.models.lavaan.truth.generating import MOVED, Generating, generating
from simstudy.models.lavaan.truth.solutions import agreed

SLOPES = "its scores have rv() or whole(), which an ordinal model does not describe"
OTHER_VARIABLES = "its variables, their levels or their categories are not the model's"
NO_UNIT = "the population does not fit what gives an ordinal item its unit"


def ordinal_truth(outputs: OrdinalOutputs, population: SemPopulation) -> Truth:
    structure, settings = outputs.structure, outputs.settings
    cuts = population.answers.thresholds
    drawn = {name: numbered(len(own) + 1) for name, own in cuts.items()}
    moments = score_moments(structure, population)
    others = any(drawn.get(name) != own for name, own in structure.ordinal.categories)
    others |= ignores_clusters(settings, population) and structure.layout.levels > 1
    if not moments or others or population.has_slopes:
        return only_stated(outputs, SLOPES if population.has_slopes else OTHER_VARIABLES)

    groups = [exact_statistics(structure, own, cuts) for own in moments]
    with np.errstate(all="ignore"):
        given, units = generating_values(structure, population, groups)
    bounded = settings.search.bounded
    solve = partial(solution_of, structure, cuts=cuts, hint=given.hint, bounded=bounded)
    solution = solve(moments)
    if solution.reproduces and not given.distorted:
        known = of_solution(outputs, solution, population)
    else:
        known = _of_generating(outputs, given, population, moments, units)
    as_numbers = population.answers.coarsened & set(structure.items) - {*structure.ordinal_names}
    truth = in_full(outputs, [known], [moments], bool(as_numbers))[0]
    null_true = _is_true_of_data(structure, population, solution, solve)
    return replace(truth, null_true=null_true, nonregular=solution.nonregular)


def _is_true_of_data(
    structure: OrdinalStructure,
    population: SemPopulation,
    solution: Solution,
    solve: Callable[[list[Moments]], Solution],
) -> bool | None:
    """Say whether the model is true of the statistics that large samples would have."""
    outcomes: set[bool | None] = set()
    for members in population.members:
        moments = score_moments(structure, population, members)
        outcomes.add((solve(moments) if members else solution).reproduces if moments else None)
    changed = population.answers.changed & set(structure.items) - {*structure.ordinal_names}
    bent = changed or not population.normal or is_selected(structure.layout, population, True)
    return outcomes.pop() if len(outcomes) == 1 and not (True in outcomes and bent) else None


def _of_generating(
    outputs: OrdinalOutputs,
    given: Generating,
    population: SemPopulation,
    moments: Sequence[Moments],
    units: Floats,
) -> Known:
    structure = outputs.structure
    scales = np.ones((len(units), len(structure.items)))
    scales[:, structure.ordinal_places] = units
    sds = np.sqrt([np.diag(own.total[0]) for own in moments])
    for i, row in enumerate(structure.table.rows):
        if row.op == THRESHOLD:
            cell = structure.labels.index(row.group), structure.items.index(row.lhs)
            given.standardised[i] = given.values[i] * scales[cell] / sds[cell]
    known = of_generating(outputs, given, population, None)
    if outputs.shares.names:
        owners = structure.threshold_items
        points = np.concatenate([population.answers.thresholds[n] for n in structure.ordinal_names])
        cuts = [(points - own.mean[:, owners]) / sds[g, owners] for g, own in enumerate(moments)]
        rescaled = [
            Moments(own.mean / unit, tuple(m / np.outer(unit, unit) for m in own.covariances))
            for own, unit in zip(moments, scales, strict=True)
        ]
        implied = implied_beside(structure, given.values, rescaled)
        shares = outputs.shares.of_cut(implied, cuts, list(harmonic_sizes(outputs, population)))
        known.values.update(named(outputs.shares.names, shares[0]))
    return known


def generating_values(
    structure: OrdinalStructure, population: SemPopulation, groups: Sequence[Exact]
) -> tuple[Generating, Floats]:
    """Return the values of all rows, and the unit of each y* (groups, ordinal items)."""
    table, names = structure.table, structure.ordinal_names
    ordinary = [i for i, row in enumerate(table.rows) if row.op not in (THRESHOLD, SCALE)]
    plain = table.with_rows(table.rows[i] for i in ordinary)
    sources = {label: own.table for label, own in population.groups.items()}

    def widened(values: Floats) -> Floats:
        out = np.full(len(table.rows), np.nan)
        out[ordinary] = values
        return out

    untied = Table(tuple(r._replace(label=None) if r.is_variance else r for r in plain.rows))
    residuals = widened(generating(untied, sources, structure.items, False).values)
    units = _units(structure, residuals, groups)
    by_item = {
        (label, name): float(units[g, i])
        for g, label in enumerate(structure.labels)
        for i, name in enumerate(names)
    }
    given = generating(plain, sources, structure.items, False, by_item)
    values, std, reasons = widened(given.values), widened(given.standardised), dict(given.reasons)
    for i, row in enumerate(table.rows):
        if row.op == SCALE:
            sd = groups[structure.labels.index(row.group)].sds[structure.items.index(row.lhs)]
            values[i] = by_item[row.group, row.lhs] / sd

    locating = [i for i in structure.free_rows if table.rows[i].op in (THRESHOLD, "~1")]
    values[locating] = _locations(structure, values, groups, units)[structure.numbers[locating]]
    std[locating] = np.nan
    reasons |= {table.rows[i].name: MOVED for i in locating}
    for row in table.rows:
        if any(math.isnan(by_item.get((row.group, name), 1.0)) for name in row.ends):
            reasons[row.name] = NO_UNIT
    for i, reason in broken_ties(table, values).items():
        values[i], reasons[table.rows[i].name] = np.nan, reason
    known = {n: v for n, v in named(table.names, values).items() if math.isfinite(v)}
    reasons = {name: reason for name, reason in reasons.items() if name not in known}
    lacking = widened(given.lacks_variance.astype(float)) == 1
    found = given._replace(values=values, standardised=std, lacks_variance=lacking, reasons=reasons)
    return found._replace(hint=given.hint | known), units


def _units(structure: OrdinalStructure, residuals: Floats, groups: Sequence[Exact]) -> Floats:
    """Return the unit of each y*. A group that leaves it free has that of the first to fix it."""
    names, delta = structure.ordinal_names, structure.ordinal.delta
    units = np.full((len(groups), len(names)), np.nan)
    fixed = np.zeros(units.shape, bool)
    for row, residual in zip(structure.table.rows, residuals, strict=True):
        sets_unit = row.op == SCALE if delta else row.is_variance and row.level == 1
        if sets_unit and row.lhs in names and row.value is not None:
            g, i = structure.labels.index(row.group), names.index(row.lhs)
            fixed[g, i] = True
            if delta:
                units[g, i] = row.value * groups[g].sds[structure.ordinal_places[i]]
            elif row.value > 0 and residual > 0:
                units[g, i] = math.sqrt(residual / row.value)
    return np.where(fixed, units, units[fixed.argmax(axis=0), range(len(names))])


def _locations(
    structure: OrdinalStructure, values: Floats, groups: Sequence[Exact], units: Floats
) -> Floats:
    """Return theta with the thresholds and means that put the cuts where the population has them.

    They solve linear equations. Two trials put other numbers for all that is unknown or open, and
    only what both agree on is kept.
    """
    located = np.flatnonzero(structure.statistics.kind <= Kind.mean)
    unknown = [k for k, row in structure.rows_of.items() if row.op in (THRESHOLD, "~1")]
    known = [i for i in structure.free_rows if math.isfinite(values[i])]
    owners = np.searchsorted(structure.ordinal_places, structure.threshold_items)
    trials = np.random.default_rng(0).uniform(0.5, 0.9, (2, structure.free))
    for free in trials:
        filling = free.copy()
        free[structure.numbers[known]] = values[known]
        free[unknown] = filling[unknown]
        theta = structure.given_covariates(free[None])
        slopes, gaps = [], []
        for implied, group, own in zip(by_all_parameters(structure), groups, units, strict=True):
            point = implied.at(theta)
            wanted = group.values[located]
            sds = group.sds[structure.ordinal_places] / np.nan_to_num(own, nan=filling[0])
            wanted[: len(owners)] *= sds[owners]
            gaps.append(wanted - (point.values / point.factors)[0, located])
            slopes.append(implied.slopes(point).linear[0, unknown][:, located].T)
        design = np.nan_to_num(np.vstack(slopes))
        gap = np.nan_to_num(np.concatenate(gaps), nan=filling[0])
        change = np.linalg.lstsq(design, gap)[0]
        missed = np.abs(design @ change - gap) > 1e-9 * (1 + np.abs(gap).max())
        free[unknown] += np.where(design[missed].any(axis=0), np.nan, change)
    found = agreed(trials)
    return np.where(np.abs(found) < ZERO, 0.0, found)
