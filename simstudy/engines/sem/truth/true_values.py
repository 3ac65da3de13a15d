"""What a population says about a model: its true values, and which nulls are true.

A model that reproduces the population has its solution there as true values. Any other has the
generating values of the same meaning.
"""

from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import replace
from functools import partial
from itertools import chain

import numpy as np

from simstudy.core import Bools, Floats, Truth
from simstudy.engines.sem.inference import level_fit
from simstudy.engines.sem.inference.estimates import Outputs
from simstudy.engines.sem.inference.reliability import harmonic_mean, item_iccs
from simstudy.engines.sem.model.moments import Levels, Moments
from simstudy.engines.sem.model.standardised import lacks_variance
from simstudy.engines.sem.model.structure import Structure, with_covariates_of
from simstudy.engines.sem.observed.derive import centred_columns, formula_of
from simstudy.engines.sem.population.source import SemPopulation
from simstudy.engines.sem.settings import ModelSettings
from simstudy.engines.sem.truth.densities import solve_by_densities
from simstudy.engines.sem.truth.population_fit import ZERO, Solution, solution_of
from simstudy.engines.sem.truth.recorded_moments import (
    ignores_clusters,
    is_selected,
    recorded_moments,
    score_moments,
)
from simstudy.models.lavaan import ram
from simstudy.models.lavaan.constraints import gaps
from simstudy.models.lavaan.syntax.products import components
from simstudy.models.lavaan.syntax.table import Table
from simstudy.models.lavaan.truth.completion import (
    Known,
    completed,
    inherited_reasons,
    named,
    true_definitions,
    with_stated,
)
from simstudy.models.lavaan.truth.generating import Generating, generating
from simstudy.models.lavaan.truth.slopes import generating_with_slopes, holds_a_slope_fixed
from simstudy.models.lavaan.truth.solutions import evaluated

UNIDENTIFIED = "the population's moments do not identify them"
UNDEFINED = "they are undefined there, or rest on parameters that have none"
NO_VARIANCE = "a variable whose true variance is zero cannot be standardised"
OTHER_GROUPS = "its groups are not the model's"
OTHER_LEVELS = "its slopes vary over sites, and those of no population do"
OTHER_UNITS = "Likert answers have other units"
_truths: dict[object, Truth] = {}  # which the cells of a grid often share


def truth_of(
    outputs: Outputs, population: SemPopulation | None, find: Callable[..., Truth] | None = None
) -> Truth:
    """Without a population of this engine, only the model's own `truth` is known.

    `find` takes the same two arguments, for a model that is not of the scores' moments.
    """
    slopes = outputs.structure.layout.has_slopes
    other_levels = population and slopes and ignores_clusters(outputs.settings, population)
    if not population or other_levels or outputs.structure.labels != tuple(population.groups):
        reason = OTHER_LEVELS if other_levels else OTHER_GROUPS
        return only_stated(outputs, reason if population else None)
    sizes = harmonic_sizes(outputs, population).tobytes() if outputs.shares.names else None
    key = outputs.structure, outputs.settings.model_dump_json(), population.law, sizes
    if key not in _truths:
        if len(_truths) >= 1024:
            _truths.clear()
        _truths[key] = (find or _truth)(outputs, population)
    return _truths[key]


def null_beside(outputs: Outputs, general: Structure, population: SemPopulation) -> bool | None:
    """Say whether a model is true, and the further covariates of `general` have no effects."""
    structure = outputs.structure
    if general.layout.has_slopes:
        hint, given = truth_of(outputs, population).values, general.layout.all_covariates
        return _solved_with_slopes(structure, population, hint, outputs.settings, given)[1]
    covariates = structure.layout.all_covariates
    parts = [components(name) or [name] for name in set(general.items) - set(structure.items)]
    if not parts or (
        covariates.issuperset(chain(*parts)) and population.is_linear(structure.items)
    ):
        return truth_of(outputs, population).null_true
    wide = with_covariates_of(structure, general)
    hint = dict(truth_of(outputs, population).values)
    moments = score_moments(
        wide, population, of_sites=ignores_clusters(outputs.settings, population)
    )
    return _solved(wide, population, moments, hint, outputs.settings)[1]


def _truth(outputs: Outputs, population: SemPopulation) -> Truth:
    structure, settings = outputs.structure, outputs.settings
    formulas = (formula_of(text).sources.values() for text in settings.derive.values())
    used = {*structure.items, *(column for own in formulas for _, column in own)}
    groups = {label: own.table for label, own in population.groups.items()}
    used |= {part for item in structure.items for part in components(item)}
    linear, centred = population.is_linear(used), centred_columns(settings.derive)
    if of_sites := ignores_clusters(settings, population):
        given = _generating_of_sites(structure.table, groups, used, linear)
    else:
        given = generating_with_slopes(structure.table, groups, used, linear, centred)

    moments = score_moments(structure, population, of_sites=of_sites)
    if structure.layout.has_slopes:
        solution, null_true = _solved_with_slopes(structure, population, given.hint, settings)
    else:
        solution, null_true = _solved(structure, population, moments, given.hint, settings)
    if null_true and holds_a_slope_fixed(structure.table, groups):
        null_true = False
    by_solution = solution and solution.reproduces and not given.distorted
    if solution and by_solution:
        known = of_solution(outputs, solution, population)
    else:
        known = of_generating(outputs, given, population, moments)
    truth = in_full(outputs, known, moments, bool(population.answers.coarsened & used))
    if not by_solution:  # a definition may be ambiguous although its labels are not
        unclear = given.reasons.keys() & truth.values.keys() - {
            *structure.table.names,
            *settings.truth,
        }
        values = {name: value for name, value in truth.values.items() if name not in unclear}
        reasons = {name: given.reasons[name] for name in unclear}
        truth = replace(truth, values=values, reasons={**truth.reasons, **reasons})
    nulls = dict(truth.nulls)
    levels = level_fit.structures(structure) if "level_fit" in settings.diagnostics else {}
    for level, (own, _) in levels.items():
        null = _solved(own, population, moments, given.hint, settings)[1]
        kinds = "", "_scaled", "_score", "_score_scaled"
        nulls |= {f"chisq_{level}{kind}": null for kind in kinds}
    nonregular = bool(solution and solution.nonregular)
    return replace(truth, null_true=null_true, nonregular=nonregular, nulls=nulls)


def _generating_of_sites(
    table: Table, groups: Mapping[str, Table], used: Collection[str], linear: bool
) -> Generating:
    """Match a model's level 2 with the population's level 3."""
    rows = tuple(row._replace(level=3) if row.level == 2 else row for row in table.rows)
    lifted = replace(table, rows=rows)
    found = generating(lifted, groups, used, linear)
    own = dict(zip(lifted.names, table.names, strict=True))
    return found._replace(
        hint={own[name]: value for name, value in found.hint.items()},
        reasons={own[name]: reason for name, reason in found.reasons.items()},
    )


def _solved(
    structure: Structure,
    population: SemPopulation,
    moments: list[Moments] | None,
    hint: dict[str, float],
    settings: ModelSettings,
) -> tuple[Solution | None, bool | None]:
    """Return the model's solution for the scores, and whether it is true of the recorded data.

    That is undecided where answers or selection may have changed it, or where finite clusters of
    several sizes disagree.
    """
    if not moments:
        return None, None
    of_sites = ignores_clusters(settings, population) and structure.layout.levels > 1
    solve = partial(
        solution_of,
        structure.uncorrected,
        hint=hint,
        bounded=settings.search.bounded,
        singletons=population.singletons and not of_sites,
    )
    solution = solve(moments)
    if of_sites:  # how much of the clusters' variance passes to the sites depends on the sizes
        return solution, None
    changed = population.answers.changed & set(structure.items)
    verdicts: set[bool | None] = {solution.reproduces} if changed else set()
    for members in population.members:
        if not changed and members == structure.layout.population_size:
            verdicts.add(solution.reproduces)
        else:
            recorded = recorded_moments(structure, population, members)
            verdicts.add(solve(recorded).reproduces if recorded else None)
    selected = is_selected(structure.layout, population, settings.missing == "listwise")
    if True in verdicts and (selected or (changed and not population.normal)):
        return solution, None
    return solution, verdicts.pop() if len(verdicts) == 1 else None


def _solved_with_slopes(
    structure: Structure,
    population: SemPopulation,
    hint: Mapping[str, float],
    settings: ModelSettings,
    also_given: Collection[str] = (),
) -> tuple[Solution | None, bool | None]:
    """Do as `_solved`, by the densities of normal scores. Anything else leaves it undecided."""
    if population.levels == 3:
        return None, None
    groups, bounded = list(population.groups.values()), settings.search.bounded
    solution = solve_by_densities(
        structure, groups, hint, also_given, bounded, population.singletons
    )
    shaped = not (population.normal or population.has_slopes) or population.members != {None}
    if not solution or shaped or population.answers.changed & {*structure.items, *also_given}:
        return solution, None
    selected = is_selected(structure.layout, population, settings.missing == "listwise")
    return solution, None if solution.reproduces and selected else solution.reproduces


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
    values = named(structure.table.names, structure.values(solution.theta[None])[0])
    reasons = dict.fromkeys(outputs.names if solution.nonregular else (), UNIDENTIFIED)
    if outputs.settings.standardized:
        table, rows = structure.table, structure.values(points)
        lacking = lacks_variance(table, structure.items, structure.implied(points), rows)
        std = np.where(lacking, np.nan, outputs.std(points)[:, : len(structure.numbers)])
        values |= _standardised(table, std)
        reasons |= _without_variance(table, lacking[0])
    if outputs.shares.names:
        shares = partial(outputs.shares.of_model, sizes=list(harmonic_sizes(outputs, population)))
        values |= named(outputs.shares.names, evaluated(shares, points))
    return Known(structure.values(points), values, reasons)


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
    return _with_stated_truth(outputs, Known(rows, {}, reasons), False)


def in_full(
    outputs: Outputs, known: Known, moments: Sequence[Moments] | None, coarsened: bool
) -> Truth:
    """Add the items' ICCs, a reason for each value that is lacking, and the model's own `truth`."""
    if moments and "icc" in outputs.settings.diagnostics:
        iccs = item_iccs(outputs.structure, moments)[0]
        known.values.update(named(outputs.shares.names[-len(iccs) :], iccs))
    reasons = dict.fromkeys(outputs.names, UNDEFINED) | known.reasons
    return _with_stated_truth(outputs, known._replace(reasons=reasons), coarsened)


def _with_stated_truth(outputs: Outputs, known: Known, coarsened: bool) -> Truth:
    """Add the model's own `truth`, and the definitions and hypotheses that follow."""
    settings, table = outputs.settings, outputs.structure.table
    if coarsened:
        values = known.values | true_definitions(
            table, with_stated(table, known.rows, settings.truth)
        )
        values = {k: v for k, v in values.items() if _has_no_unit(k, bool(settings.preset))}
        reasons = known.reasons | dict.fromkeys(set(outputs.names) - values.keys(), OTHER_UNITS)
        known = Known(np.nan * known.rows[:1], values, reasons)
    rows = with_stated(table, known.rows, settings.truth)
    nulls: dict[str, bool | None] = {}
    for name, hypothesis in outputs.hypotheses.items():
        gap = evaluated(partial(gaps, table, hypothesis.lines), rows)
        nulls[name] = not gap.any() if np.isfinite(gap).all() else None
    return replace(completed(table, outputs.names, known, settings.truth), nulls=nulls)


def _has_no_unit(name: str, of_preset: bool) -> bool:
    """Say whether a parameter means the same for Likert answers as for the scores behind them."""
    if name.startswith("std("):
        return "~1" not in name and "|" not in name  # a covariate's origin moves thresholds
    name = name.removeprefix("site_")
    return name == "icc" or name.startswith(("icc_", "icc.", "icc(") if of_preset else "icc(")
