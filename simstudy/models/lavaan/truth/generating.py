"""The generating values that mean what a model's parameters do, on the model's own scale."""

import math
from collections import defaultdict
from collections.abc import Collection, Iterable, Mapping
from itertools import combinations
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
)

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
    equalities = tuple(line for line in table.constraints if line.op == "==")
    model = Table(_merged(table.rows).rows, table.definitions, equalities)
    meant: Values = {}
    reasons: Reasons = {}
    variances: dict[tuple[int, str], float] = {}
    means: dict[str, float] = {}
    sources: list[Parameter] = []
    distorted = False
    for label, own in table.groups.items():
        own, source = (
            (_merged(own.rows), _merged(groups[label].rows)) if label else (table, groups[""])
        )
        sources += source.rows
        read = {_named(name, label) for name in used} | {r.lhs for r in own.rows if r.is_phantom}
        levels = [equations(source, k, read) for k in max(own.levels, source.levels, key=len)]
        for k, level in enumerate(levels, 1):
            meant |= {(k, "~1", name, ""): level.intercept[i] for name, i in level.place.items()}
            meant |= same_meaning(own.at(k), level, reasons)
            distorted |= is_confounded(own.at(k), level)
            for name, i in level.place.items():
                variances[k, name] = level.covariance[i, i]
                means[name] = means.get(name, 0.0) + level.mean[i]
        for low, high in combinations(range(1, len(levels) + 1), 2):
            distorted |= blend(own, low, high, levels, reasons)

    population = Table(tuple(sources))
    meant |= dict.fromkeys(reasons, math.nan)
    own_units = {_named(name, label): unit for (label, name), unit in (units or {}).items()}
    conversion = _conversion(model, population, meant, own_units)
    meant |= _moved_means(model, means, meant, reasons)
    values = np.array([meant[row.key] for row in model.rows]) * conversion
    absent = _idle_products(table, values) if linear else []
    values[absent] = 0.0
    meant |= {model.rows[i].key: 0.0 for i in absent}
    for i in _beside_lone_products(table):
        values[i], reasons[model.rows[i].key] = math.nan, STAND_IN
    broken = broken_ties(model, values)
    if any(model.rows[i].op == "~1" and "==" in reason for i, reason in broken.items()):
        broken |= {i: MOVED for i, row in enumerate(model.rows) if row.op == "~1"}
    values[list(broken)] = np.nan

    why = {
        table.rows[i].name: reasons.get(model.rows[i].key)
        or (UNSCALED if math.isnan(conversion[i]) else broken[i])
        for i in np.flatnonzero(np.isnan(values)).tolist()
    }
    std = np.copysign([_standardised(row, meant, variances) for row in model.rows], values)
    lacking = np.array([0 in _scaling_variances(row, meant, variances) for row in model.rows])
    unknown = np.isnan(values) | lacking | (BLENDED in reasons.values())
    hint = {
        own.name: near
        for own, row, value in zip(table.rows, model.rows, values.tolist(), strict=True)
        if math.isfinite(near := meant[row.key] if row.op == "=~" and math.isnan(value) else value)
    }
    std = np.where(unknown, np.nan, std)
    return Generating(values, std, lacking, hint, why, distorted, conversion)


def _conversion(
    model: Table, population: Table, meant: Values, own_units: dict[str, float]
) -> Floats:
    """Return what each of the model's rows is where the population's is 1; NaN if it is unknown."""
    rows = [r for r in model.rows if r.op != "=~" or r.lhs in population.at(r.level).latent]
    shared = Table(tuple(rows), constraints=model.constraints)
    values = np.array([[meant.get(row.key, 0.0) for row in rows]])
    observed = dict.fromkeys(population.observed, 1.0) | own_units
    found = Scaling(shared, parameter_numbers(shared)).units(values, observed, majority)
    units = {level: defaultdict(lambda: math.nan, observed) for level in model.levels}
    for (_, level, factor), unit in found.items():
        units[level][factor] = float(unit[0])
    # A growth model with other times: the slope's pattern changes what the intercept factor means.
    marked = [row for row in rows if row.op == "=~" and row.value]
    muddled = {(row.level, row.rhs) for row in marked if math.isnan(units[row.level][row.lhs])}
    for row in marked:
        if (row.level, row.rhs) in muddled:
            units[row.level][row.lhs] = math.nan
    return np.array([rescaled(row, 1.0, units[row.level].__getitem__) for row in model.rows])


def _idle_products(table: Table, values: Floats) -> list[int]:
    """Return the slopes of products whose parts have known slopes in the same equation."""
    known = {
        (r.group, r.key)
        for r, v in zip(table.rows, values, strict=True)
        if r.value != 0 and not math.isnan(v)
    }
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


def _moved_means(model: Table, means: dict[str, float], meant: Values, reasons: Reasons) -> Values:
    """Return the intercepts of a model that fixes or lacks a mean that the population has.

    They are the items' whole means if nothing else in the model adds to those, and else unknown.
    """
    intercepts = {row.key: row for row in model.rows if row.op == "~1"}
    fixed = {key: row.value for key, row in intercepts.items() if row.value is not None}
    lacking = [v for key, v in meant.items() if key[1] == "~1" and key not in intercepts]
    if not any(lacking) and all(np.nan_to_num(meant[key]) == value for key, value in fixed.items()):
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
    return {row.key: math.nan for row in free}


def _scaling_variances(
    row: Parameter, meant: Values, variances: dict[tuple[int, str], float]
) -> list[float]:
    """Return the variances of a row's two ends; for a covariance, those of the residuals."""
    level, op, a, b = row.key
    if op == "~~" and a != b:
        return [meant.get((level, op, name, name), math.nan) for name in (a, b)]
    return [variances.get((level, name), math.nan) for name in (a, b)]


def _standardised(row: Parameter, meant: Values, variances: dict[tuple[int, str], float]) -> float:
    """Return a row's generating value in SDs; that of two residuals as their correlation."""
    if not (value := float(meant[row.key])):
        return 0.0
    first, second = (own or math.nan for own in _scaling_variances(row, meant, variances))
    square = {"~": first / second, "~~": first * second, "~1": first}[row.key[1]]
    return value / math.sqrt(square) if square > 0 else math.nan
