"""What a population says about a model: its true values, and which nulls are true.

A model that reproduces the population has its solution there as true values. Any other has the
generating values of the same meaning.
"""

from collections.abc import Callable, Collection, Hashable, Mapping, Sequence
from dataclasses import replace
from functools import partial
from itertools import chain
from typing import NamedTuple

from simstudy.core import Truth
from simstudy.engines.sem.inference import level_fit
from simstudy.engines.sem.inference.estimates import Outputs
from simstudy.engines.sem.model.structure import Structure, with_covariates_of
from simstudy.engines.sem.objectives.objective import MEMORY
from simstudy.engines.sem.observed.derive import centred_columns, formula_of
from simstudy.engines.sem.population.source import SemPopulation
from simstudy.engines.sem.settings import ModelSettings
from simstudy.engines.sem.truth.densities import solve_by_densities
from simstudy.engines.sem.truth.population_fit import STARTS, Solution, solutions_of
from simstudy.engines.sem.truth.recorded_moments import (
    ignores_clusters,
    is_selected,
    recorded_moments,
    score_moments,
)
from simstudy.engines.sem.truth.reported import (
    harmonic_sizes,
    in_full,
    of_generating,
    of_solution,
    only_stated,
)
from simstudy.models.lavaan.syntax.products import components
from simstudy.models.lavaan.syntax.slopes import has_slopes
from simstudy.models.lavaan.syntax.table import Table
from simstudy.models.lavaan.truth.generating import Generating, generating_each
from simstudy.models.lavaan.truth.slopes import generating_with_slopes, holds_a_slope_fixed
from simstudy.models.lavaan.truth.together import alike, by_kind

OTHER_GROUPS = "its groups are not the model's"
OTHER_LEVELS = "its slopes vary over sites, and those of no population do"
_truths: dict[Hashable, Truth] = {}  # which the cells of a grid often share


class Solved(NamedTuple):
    """A model's solution for a population's scores, and whether it is true of the recorded data."""

    solution: Solution | None = None
    null_true: bool | None = None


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
    if (key := _key(outputs, population)) not in _truths:
        _keep({key: find(outputs, population) if find else _alike(outputs, [population])[0]})
    return _truths[key]


def truths_of(outputs: Outputs, populations: Sequence[SemPopulation]) -> list[Truth]:
    """Do as `truth_of`, but solve the populations together that differ in their values alone."""
    structure = outputs.structure
    if any(structure.labels != tuple(p.groups) for p in populations):
        return [truth_of(outputs, population) for population in populations]
    keys = [_key(outputs, population) for population in populations]
    found = {key: _truths[key] for key in keys if key in _truths}
    new = {key: own for key, own in zip(keys, populations, strict=True) if key not in found}
    room = MEMORY // (STARTS * structure.free**2) + 1
    kinds = ((own.form, i // room) for i, own in enumerate(new.values()))
    found.update(zip(new, by_kind(partial(_alike, outputs), [*new.values()], kinds), strict=True))
    _keep(found)
    return [found[key] for key in keys]


def _key(outputs: Outputs, population: SemPopulation) -> Hashable:
    sizes = harmonic_sizes(outputs, population).tobytes() if outputs.shares.names else None
    return outputs, population.law, sizes


def _keep(truths: Mapping[Hashable, Truth]) -> None:
    if len(_truths) >= 4096:
        _truths.clear()
    _truths.update(truths)


def null_beside(outputs: Outputs, general: Structure, population: SemPopulation) -> bool | None:
    """Say whether a model is true, and the further covariates of `general` have no effects."""
    structure = outputs.structure
    if general.layout.has_slopes:
        hint, given = truth_of(outputs, population).values, general.layout.all_covariates
        return _solved_with_slopes(structure, population, hint, outputs.settings, given).null_true
    covariates = structure.layout.all_covariates
    parts = [components(name) or [name] for name in set(general.items) - set(structure.items)]
    if not parts or (
        covariates.issuperset(chain(*parts)) and population.is_linear(structure.items)
    ):
        return truth_of(outputs, population).null_true
    wide = with_covariates_of(structure, general)
    hint = truth_of(outputs, population).values
    return _solved(wide, [population], [hint], outputs.settings)[0].null_true


def _alike(outputs: Outputs, populations: Sequence[SemPopulation]) -> list[Truth]:
    """Return the truths in populations of one `form`."""
    structure, settings, first = outputs.structure, outputs.settings, populations[0]
    formulas = (formula_of(text).sources.values() for text in settings.derive.values())
    used = {*structure.items, *(column for own in formulas for _, column in own)}
    used |= {part for item in structure.items for part in components(item)}
    givens = _generating(outputs, populations, used)
    hints = [given.hint for given in givens]
    if structure.layout.has_slopes:
        solved = list(
            map(partial(_solved_with_slopes, structure, settings=settings), populations, hints)
        )
    else:
        solved = _solved(structure, populations, hints, settings)
    nulls: list[dict[str, bool | None]] = [{} for _ in populations]
    levels = level_fit.structures(structure) if "level_fit" in settings.diagnostics else {}
    for level, (of_level, _) in levels.items():
        tests = [f"chisq_{level}{kind}" for kind in ("", "_scaled", "_score", "_score_scaled")]
        for found, (_, null) in zip(
            nulls, _solved(of_level, populations, hints, settings), strict=True
        ):
            found |= dict.fromkeys(tests, null)

    of_sites = ignores_clusters(settings, first)
    moments = [score_moments(structure, own, of_sites=of_sites) for own in populations]
    knowns = []
    unclear: list[dict[str, str]] = []
    for population, given, (solution, _), own in zip(
        populations, givens, solved, moments, strict=True
    ):
        if solution and solution.reproduces and not given.distorted:
            knowns.append(of_solution(outputs, solution, population))
            unclear.append({})
        else:  # a definition may be ambiguous although its labels are not
            knowns.append(of_generating(outputs, given, population, own))
            names = given.reasons.keys() - structure.table.names - settings.truth.keys()
            unclear.append({name: given.reasons[name] for name in names})
    truths = in_full(outputs, knowns, moments, bool(first.answers.coarsened & used))
    misses_slope = first.has_slopes and holds_a_slope_fixed(structure.table, first.tables)
    return [
        Truth(
            {name: value for name, value in truth.values.items() if name not in why},
            null_true and not misses_slope,
            bool(solution and solution.nonregular),
            {**truth.nulls, **of_levels},
            {**truth.reasons, **{name: why[name] for name in why.keys() & truth.values.keys()}},
        )
        for truth, why, (solution, null_true), of_levels in zip(
            truths, unclear, solved, nulls, strict=True
        )
    ]


def _generating(
    outputs: Outputs, populations: Sequence[SemPopulation], used: Collection[str]
) -> list[Generating]:
    table, settings, first = outputs.structure.table, outputs.settings, populations[0]
    tables, linear = [own.tables for own in populations], first.is_linear(used)
    if ignores_clusters(settings, first):
        return _generating_of_sites(table, tables, used, linear)
    if first.has_slopes or has_slopes(table.rows):
        centred = centred_columns(settings.derive)
        return [generating_with_slopes(table, own, used, linear, centred) for own in tables]
    return generating_each(table, tables, used, linear)


def _generating_of_sites(
    table: Table, populations: Sequence[Mapping[str, Table]], used: Collection[str], linear: bool
) -> list[Generating]:
    """Match a model's level 2 with the populations' level 3."""
    rows = tuple(row._replace(level=3) if row.level == 2 else row for row in table.rows)
    lifted = replace(table, rows=rows)
    own = dict(zip(lifted.names, table.names, strict=True))
    return [
        found._replace(
            hint={own[name]: value for name, value in found.hint.items()},
            reasons={own[name]: reason for name, reason in found.reasons.items()},
        )
        for found in generating_each(lifted, populations, used, linear)
    ]


def _solved(
    structure: Structure,
    populations: Sequence[SemPopulation],
    hints: Sequence[Mapping[str, float]],
    settings: ModelSettings,
) -> list[Solved]:
    """Solve the model in populations of one `form`.

    Whether it is true is undecided where answers or selection may have changed that, or where
    finite clusters of several sizes disagree.
    """
    first = populations[0]
    of_sites = ignores_clusters(settings, first)
    scores = [score_moments(structure, own, of_sites=of_sites) for own in populations]
    if not alike([bool(own) for own in scores]):
        return [Solved()] * len(populations)
    of_sites &= structure.layout.levels > 1
    solve = partial(
        solutions_of,
        structure.uncorrected,
        bounded=settings.search.bounded,
        singletons=first.singletons and not of_sites,
    )
    solutions = solve(list(filter(None, scores)), hints)
    if of_sites:  # how much of the clusters' variance passes to the sites depends on the sizes
        return list(map(Solved, solutions))

    changed = first.answers.changed & set(structure.items)
    verdicts: list[set[bool | None]] = [set() for _ in populations]
    recorded, owners = [], []  # the moments of the data, where they are not those of the scores
    for i, population in enumerate(populations):
        others = population.members - (set() if changed else {structure.layout.population_size})
        if changed or others != population.members:
            verdicts[i].add(solutions[i].reproduces)
        for members in others:
            if moments := recorded_moments(structure, population, members):
                recorded.append(moments)
                owners.append(i)
            else:
                verdicts[i].add(None)
    for i, own in zip(
        owners, solve(recorded, [hints[i] for i in owners]) if owners else (), strict=True
    ):
        verdicts[i].add(own.reproduces)
    selected = is_selected(structure.layout, first, settings.missing == "listwise")
    doubtful = selected or (changed and not first.normal)
    return [
        Solved(solution, None if len(own) > 1 or (doubtful and True in own) else own.pop())
        for solution, own in zip(solutions, verdicts, strict=True)
    ]


def _solved_with_slopes(
    structure: Structure,
    population: SemPopulation,
    hint: Mapping[str, float],
    settings: ModelSettings,
    also_given: Collection[str] = (),
) -> Solved:
    """Do as `_solved`, by the densities of normal scores. Anything else leaves it undecided."""
    if population.levels == 3:
        return Solved()
    groups, bounded = list(population.groups.values()), settings.search.bounded
    solution = solve_by_densities(
        structure, groups, hint, also_given, bounded, population.singletons
    )
    shaped = not (population.normal or population.has_slopes) or population.members != {None}
    if not solution or shaped or population.answers.changed & {*structure.items, *also_given}:
        return Solved(solution)
    selected = is_selected(structure.layout, population, settings.missing == "listwise")
    return Solved(solution, None if solution.reproduces and selected else solution.reproduces)
