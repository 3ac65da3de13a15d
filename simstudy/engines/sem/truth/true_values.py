"""What a population says about a model: its true values, and which nulls are true.

A model that reproduces the population has its solution there as true values. Any other has the
generating values of the same meaning.
"""

from collections.abc import Callable, Collection, Hashable, Iterator, Mapping, Sequence
from dataclasses import replace
from functools import partial
from itertools import chain, islice

from simstudy.core import Truth
from simstudy.engines.sem.inference import level_fit
from simstudy.engines.sem.inference.estimates import Outputs
from simstudy.engines.sem.model.structure import Structure, with_covariates_of
from simstudy.engines.sem.objectives.objective import MEMORY
from simstudy.engines.sem.observed.derive import centred_columns, formula_of
from simstudy.engines.sem.population.source import SemPopulation
from simstudy.engines.sem.truth.population_fit import STARTS
from simstudy.engines.sem.truth.recorded_moments import (
    ignores_clusters,
    score_moments,
)
from simstudy.engines.sem.truth.reported import (
    harmonic_sizes,
    in_full,
    of_generating,
    of_solution,
    only_stated,
)
from simstudy.engines.sem.truth.reproduction import solved, solved_with_slopes
from simstudy.models.lavaan.syntax.products import components
from simstudy.models.lavaan.syntax.slopes import has_slopes
from simstudy.models.lavaan.syntax.table import Table
from simstudy.models.lavaan.truth.generating import Generating, generating_each
from simstudy.models.lavaan.truth.slopes import generating_with_slopes, holds_a_slope_fixed
from simstudy.models.lavaan.truth.together import by_kind

OTHER_GROUPS = "its groups are not the model's"
OTHER_LEVELS = "its slopes vary over sites, and those of no population do"
_truths: dict[Hashable, Truth] = {}  # which the cells of a grid often share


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
        _keep({key: find(outputs, population) if find else _of_one_form(outputs, [population])[0]})
    return _truths[key]


def truths_of(outputs: Outputs, populations: Sequence[SemPopulation]) -> Iterator[Truth]:
    """Do as `truth_of`, but solve the populations together that differ in their values alone.

    As many as fit in memory are solved at a time, once the first of them is asked for.
    """
    structure = outputs.structure
    if any(structure.labels != tuple(p.groups) for p in populations):
        yield from (truth_of(outputs, population) for population in populations)
        return
    keys = [_key(outputs, population) for population in populations]
    found = {key: _truths[key] for key in keys if key in _truths}
    new = {key: own for key, own in zip(keys, populations, strict=True) if key not in found}
    entries = structure.free * max(structure.free, len(structure.items) ** 2)  # of a Jacobian
    waiting = iter(new.items())
    for key in keys:
        if key not in found:
            some = dict(islice(waiting, MEMORY // (STARTS * entries) + 1))
            forms = (own.form for own in some.values())
            truths = by_kind(partial(_of_one_form, outputs), [*some.values()], forms)
            found.update(zip(some, truths, strict=True))
            _keep({own: found[own] for own in some})
        yield found[key]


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
        return solved_with_slopes(structure, population, hint, outputs.settings, given).null_true
    covariates = structure.layout.all_covariates
    parts = [components(name) or [name] for name in set(general.items) - set(structure.items)]
    if not parts or (
        covariates.issuperset(chain(*parts)) and population.is_linear(structure.items)
    ):
        return truth_of(outputs, population).null_true
    wide = with_covariates_of(structure, general)
    hint = truth_of(outputs, population).values
    return solved(wide, [population], [hint], outputs.settings)[0].null_true


def _of_one_form(outputs: Outputs, populations: Sequence[SemPopulation]) -> list[Truth]:
    """Return the truths in populations of one `form`."""
    structure, settings, first = outputs.structure, outputs.settings, populations[0]
    formulas = (formula_of(text).sources.values() for text in settings.derive.values())
    used = {*structure.items, *(column for own in formulas for _, column in own)}
    used |= {part for item in structure.items for part in components(item)}
    givens = _generating(outputs, populations, used)
    hints = [given.hint for given in givens]
    each = solved(structure, populations, hints, settings)
    of_sites = ignores_clusters(settings, first)
    moments = [score_moments(structure, own, of_sites=of_sites) for own in populations]
    by_solution = [
        solution if solution and solution.reproduces and not given.distorted else None
        for (solution, _), given in zip(each, givens, strict=True)
    ]
    knowns = [
        of_solution(outputs, solution, populations[i])
        if solution
        else of_generating(outputs, givens[i], populations[i], moments[i])
        for i, solution in enumerate(by_solution)
    ]
    truths = in_full(outputs, knowns, moments, bool(first.answers.coarsened & used))
    of_levels = _nulls_of_levels(outputs, populations, hints)
    misses_slope = first.has_slopes and holds_a_slope_fixed(structure.table, first.tables)
    for i, (solution, null_true) in enumerate(each):
        truth = truths[i] if by_solution[i] else _without_ambiguous(truths[i], givens[i], outputs)
        truths[i] = replace(
            truth,
            null_true=null_true and not misses_slope,
            nonregular=bool(solution and solution.nonregular),
            nulls={**truth.nulls, **of_levels[i]},
        )
    return truths


def _without_ambiguous(truth: Truth, given: Generating, outputs: Outputs) -> Truth:
    """A definition may have no generating value although its labels have."""
    exempt = *outputs.structure.table.names, *outputs.settings.truth
    if not (names := (given.reasons.keys() & truth.values.keys()).difference(exempt)):
        return truth
    values = {name: value for name, value in truth.values.items() if name not in names}
    reasons = {name: given.reasons[name] for name in names}
    return replace(truth, values=values, reasons={**truth.reasons, **reasons})


def _nulls_of_levels(
    outputs: Outputs, populations: Sequence[SemPopulation], hints: Sequence[Mapping[str, float]]
) -> list[dict[str, bool | None]]:
    """Say for each test of `level_fit` whether that level's model is true."""
    nulls: list[dict[str, bool | None]] = [{} for _ in populations]
    if "level_fit" in outputs.settings.diagnostics:
        for level, (structure, _) in level_fit.structures(outputs.structure).items():
            tests = [f"chisq_{level}{kind}" for kind in ("", "_scaled", "_score", "_score_scaled")]
            for i, own in enumerate(solved(structure, populations, hints, outputs.settings)):
                nulls[i] |= dict.fromkeys(tests, own.null_true)
    return nulls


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
