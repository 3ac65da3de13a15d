"""The generating values that mean what a model's parameters do, on the model's own scale."""

import math
from collections import defaultdict
from collections.abc import Collection, Iterable, Mapping, Sequence
from itertools import combinations, compress
from typing import NamedTuple

import numpy as np

from simstudy.core import Bools, Floats
from simstudy.models.lavaan.scaling import Scaling, majority, rescaled
from simstudy.models.lavaan.syntax.parameters import Parameter
from simstudy.models.lavaan.syntax.products import components
from simstudy.models.lavaan.syntax.table import Table
from simstudy.models.lavaan.syntax.values import parameter_numbers
from simstudy.models.lavaan.truth.completion import broken_ties
from simstudy.models.lavaan.truth.meanings import (
    BLENDED,
    STAND_IN,
    Reasons,
    Values,
    blend,
    equations,
    is_confounded,
    same_meaning,
    values_of,
)
from simstudy.models.lavaan.truth.together import alike

UNSCALED = "the population does not fit what gives a factor its scale"
MOVED = "the model gives the means another origin"


class Generating(NamedTuple):
    """For each row of a model; NaN where it has no generating value."""

    values: Floats
    standardised: Floats
    lacks_variance: Bools  # whether a variance of zero would standardise it
    hint: dict[str, float]  # by name: the values, and unscaled loadings that have none
    reasons: dict[str, str]  # by name
    distorted: bool  # whether a slope is confounded or blended, however well the model fits
    conversion: Floats  # what each row is where the population's is 1


def _named(name: str, group: str) -> str:
    return f"{name} {group}" if name and group else name


def _merged(rows: Iterable[Parameter]) -> Table:
    """Return the rows of all groups as one table, in which each group has its own variables."""
    return Table(
        tuple(
            row._replace(lhs=_named(row.lhs, row.group), rhs=_named(row.rhs, row.group), group="")
            if row.group
            else row
            for row in rows
        )
    )


def generating(
    table: Table,
    groups: Mapping[str, Table],
    used: Collection[str],
    linear: bool,
    units: Mapping[tuple[str, str], float] | None = None,
) -> Generating:
    """Match a model with the population's `groups`, of whose variables it reads those `used`.

    If all their regressions are `linear`, as normal variables' are, no product has an effect.
    `units` are those of observed variables that the model rescales, by group and name.
    """
    return generating_each(table, [groups], used, linear, units)[0]


def generating_each(
    table: Table,
    populations: Sequence[Mapping[str, Table]],
    used: Collection[str],
    linear: bool,
    units: Mapping[tuple[str, str], float] | None = None,
) -> list[Generating]:
    """Do as `generating` for populations that differ in their values alone, if they are `alike`."""
    equalities = tuple(line for line in table.constraints if line.op == "==")
    model = Table(_merged(table.rows).rows, table.definitions, equalities)
    meant: Values = {}
    reasons: Reasons = {}
    variances: dict[tuple[int, str], Floats] = {}
    means: dict[str, Floats] = {}
    sources: list[Parameter] = []
    distorted = False
    for label, own in table.groups.items():
        source = populations[0][label]
        own, source = (_merged(own.rows), _merged(source.rows)) if label else (table, source)
        sources += source.rows
        read = {_named(name, label) for name in used} | {r.lhs for r in own.rows if r.is_phantom}
        given = values_of([groups[label] for groups in populations])
        numbers = max(own.levels, source.levels, key=len)
        levels = [equations(source, k, read, given) for k in numbers]
        for k, level in enumerate(levels, 1):
            for name, i in level.place.items():
                meant[k, "~1", name, ""] = level.intercept[:, i]
                variances[k, name] = level.covariance[:, i, i]
                means[name] = means.get(name, 0.0) + level.mean[:, i]
            meant |= same_meaning(own.at(k), level, reasons)
            distorted |= is_confounded(own.at(k), level)
        for low, high in combinations(numbers, 2):
            distorted |= blend(own, low, high, levels, reasons)

    meant |= dict.fromkeys(reasons, np.full(len(populations), np.nan))
    own_units = {_named(name, label): unit for (label, name), unit in (units or {}).items()}
    conversion = _conversion(model, Table(tuple(sources)), meant, own_units)
    meant |= _moved_means(model, means, meant, reasons)
    values = _of_rows(model.rows, meant) * conversion
    absent = _idle_products(table, alike(np.isnan(values))) if linear else []
    values[:, absent] = 0.0
    meant |= {model.rows[i].key: np.zeros(len(values)) for i in absent}
    for i in _beside_lone_products(table):
        values[:, i], reasons[model.rows[i].key] = math.nan, STAND_IN
    broken = broken_ties(model, values)
    if any(model.rows[i].op == "~1" and "==" in reason for i, reason in broken.items()):
        broken |= {i: MOVED for i, row in enumerate(model.rows) if row.op == "~1"}
    values[:, list(broken)] = np.nan

    unknown, unscaled = alike(np.isnan(values)), alike(np.isnan(conversion))
    why = {
        table.names[i]: reasons.get(model.rows[i].key) or (UNSCALED if unscaled[i] else broken[i])
        for i in np.flatnonzero(unknown).tolist()
    }
    std, lacking = _standardised(model, meant, variances)
    without = unknown | lacking | (BLENDED in reasons.values())
    std = np.where(without, np.nan, np.copysign(std, values))
    loadings = np.array([row.op == "=~" for row in model.rows])
    near = np.where(loadings & unknown, _of_rows(model.rows, meant), values)
    finite = alike(np.isfinite(near))
    names = list(compress(table.names, finite))
    hints = [dict(zip(names, own, strict=True)) for own in near[:, finite].tolist()]
    return [
        Generating(values[p], std[p], lacking[p], hint, dict(why), distorted, conversion[p])
        for p, hint in enumerate(hints)
    ]


def _of_rows(rows: Sequence[Parameter], meant: Values) -> Floats:
    """Return the rows' values (P, rows), which are 0 unless they are `meant`."""
    values = np.zeros((len(next(iter(meant.values()))), len(rows)))
    for i, row in enumerate(rows):
        values[:, i] = meant.get(row.key, 0.0)
    return values


def _conversion(
    model: Table, population: Table, meant: Values, own_units: dict[str, float]
) -> Floats:
    """Return what each of the model's rows is where the population's is 1; NaN if it is unknown."""
    rows = [r for r in model.rows if r.op != "=~" or r.lhs in population.at(r.level).latent]
    shared, values = Table(tuple(rows), constraints=model.constraints), _of_rows(rows, meant)
    observed = dict.fromkeys(population.observed, 1.0) | own_units
    found = Scaling(shared, parameter_numbers(shared)).units(values, observed, majority)
    units: dict[int, dict[str, Floats | float]] = {
        level: defaultdict(lambda: math.nan, observed) for level in model.levels
    }
    for (_, level, factor), unit in found.items():
        units[level][factor] = unit
    # A growth model with other times: the slope's pattern changes what the intercept factor means.
    marked = [row for row in rows if row.op == "=~" and row.value]
    muddled = {(r.level, r.rhs) for r in marked if alike(np.isnan(units[r.level][r.lhs]))}
    for row in marked:
        if (row.level, row.rhs) in muddled:
            units[row.level][row.lhs] = math.nan
    conversion = np.empty((len(values), len(model.rows)))
    for i, row in enumerate(model.rows):
        conversion[:, i] = rescaled(row, 1.0, units[row.level].__getitem__)
    return conversion


def _idle_products(table: Table, unknown: Bools) -> list[int]:
    """Return the slopes of products whose parts have known slopes in the same equation."""
    known = {(row.group, row.key) for row in compress(table.rows, ~unknown) if row.value != 0}
    return [
        i
        for i, row in enumerate(table.rows)
        if row.op == "~"
        and (parts := components(row.rhs))
        and all((row.group, row._replace(rhs=part).key) in known for part in parts)
    ]


def _beside_lone_products(table: Table) -> list[int]:
    """Return the rows of equations in which a product takes up the slope of a part left out."""
    paths = [row for row in table.rows if row.op == "~" and row.value != 0]
    present = {(row.group, row.lhs, row.rhs) for row in paths}
    outcomes = {
        (row.group, row.lhs)
        for row in paths
        if any((row.group, row.lhs, part) not in present for part in components(row.rhs))
    }
    return [
        i
        for i, row in enumerate(table.rows)
        if row.value != 0
        and outcomes & {(row.group, row.key[2]), (row.group, row.rhs if row.op == "~~" else "")}
    ]


def _moved_means(model: Table, means: dict[str, Floats], meant: Values, reasons: Reasons) -> Values:
    """Return the intercepts of a model that fixes or lacks a mean that the population has.

    They are the items' whole means if nothing else in the model adds to those, and else unknown.
    """
    intercepts = {row.key: row for row in model.rows if row.op == "~1"}
    fixed = {key: row.value for key, row in intercepts.items() if row.value is not None}
    moved = [v != 0 for key, v in meant.items() if key[1] == "~1" and key not in intercepts]
    moved += [np.where(np.isnan(meant[key]), 0, meant[key]) != v for key, v in fixed.items()]
    if not alike(np.any(moved, axis=0)):
        return {}
    free = [row for key, row in intercepts.items() if key not in fixed]
    sources = {key[3] for row in model.rows if (key := row.key)[1] == "~"}
    if not any(fixed.values()) and all(
        not any(r.lhs in model.at(k).observed for k in model.levels[r.level :])
        and r.lhs in model.observed
        and r.lhs not in sources
        for r in free
    ):
        return {row.key: means[row.lhs] for row in free if row.key not in reasons}
    reasons |= {row.key: MOVED for row in free if row.key not in reasons}
    return {row.key: math.nan * meant[row.key] for row in free}


def _standardised(
    model: Table, meant: Values, variances: Mapping[tuple[int, str], Floats]
) -> tuple[Floats, Bools]:
    """Return the rows' generating values in SDs, and whether one of those SDs is zero.

    That of two residuals is their correlation.
    """
    values = _of_rows(model.rows, meant)
    first, second = ends = np.empty((2, *values.shape))  # the variances of each row's two ends
    for i, row in enumerate(model.rows):
        level, op, a, b = row.key
        for end, name in zip(ends, (a, b), strict=True):
            if op == "~~" and a != b:
                end[:, i] = meant.get((level, op, name, name), math.nan)
            else:
                end[:, i] = variances.get((level, name), math.nan)
    lacking = (ends == 0).any(axis=0)
    ends[ends == 0] = np.nan
    ops = np.array([row.key[1] for row in model.rows])
    square = np.where(ops == "~", first / second, np.where(ops == "~~", first * second, first))
    return np.where(
        values == 0, 0.0, values / np.sqrt(np.where(square > 0, square, np.nan))
    ), lacking
