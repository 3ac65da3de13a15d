"""The generating values of a model's parameters, on the model's own scale."""

import math
from collections import Counter
from collections.abc import Iterable
from functools import lru_cache

import numpy as np

from simstudy.core import Floats
from simstudy.engines.sem import ram
from simstudy.engines.sem.constraints import gaps
from simstudy.engines.sem.population_moments import population_of_syntax
from simstudy.engines.sem.solution import standardised
from simstudy.engines.sem.structure import Levels, Structure
from simstudy.syntax.parameters import Parameter
from simstudy.syntax.table import Table

Scale = dict[tuple[int, str], float]  # a model variable's unit, in the population's units
Values = dict[tuple[int, str, str, str], float]  # by Parameter.key


def _merged(rows: Iterable[Parameter]) -> Table:
    """Return the rows of all groups as one table, in which each group has its own variables."""
    return Table(
        tuple(
            row._replace(
                lhs=f"{row.lhs} {row.group}", rhs=row.rhs and f"{row.rhs} {row.group}", group=""
            )
            if row.group
            else row
            for row in rows
        )
    )


@lru_cache(maxsize=1024)
def true_values(
    structure: Structure, population_text: str, labels: tuple[str, ...], with_std: bool
) -> dict[str, float]:
    """Return the value of each row of the model that the population, of these groups, gives one."""
    table, names = structure.table, [row.name for row in structure.table.rows]
    equalities = tuple(line for line in table.constraints if line.op == "==")
    model = Table(_merged(table.rows).rows, table.definitions, equalities)
    population = _merged(population_of_syntax(population_text, labels)[0].rows)
    first, second = (
        ram.implied(own, np.empty((1, 0))) for own in ram.build(population, population.observed)
    )
    p = len(population.observed)
    means = dict(zip(population.observed, first.mean[0, :p] + second.mean[0, :p], strict=True))
    stated = {row.key: row.value or 0.0 for row in population.rows}
    totals, total_std = _totals(model, population, (first, second))
    meant = stated | totals | _rerouted(model, stated)
    flattened = _flattened(model, population, second.covariance[0])
    meant |= _moved_means(model, means, meant) | flattened
    scale = {
        (level, name): 1.0
        for level in (1, 2)
        for name in set(model.at(level).observed) & set(population.at(level).observed)
    }
    _scale_factors(model, population, stated | totals, scale)

    def rescaled(row: Parameter) -> float:
        level, op, a, b = row.key
        first, second = (np.float64(scale.get((level, name), math.nan)) for name in (a, b))
        weight = {"~": second, "~~": 1 / second, "~1": 1.0}[op] / first
        return float(meant.get(row.key, 0.0) * weight)

    with np.errstate(all="ignore"):
        found = dict(zip(names, map(rescaled, model.rows), strict=True))
    intercepts = {row.label for row in model.rows if row.op == "~1"}
    placing = [line for line in equalities if intercepts & {*line.lhs.names, *line.rhs.names}]
    if not (np.abs(gaps(model, placing, np.array([list(found.values())]))) < 1e-10).all():
        moved = {row.key: math.nan for row in model.rows if row.op == "~1"}  # to another origin
        meant |= moved
        found |= {
            name: math.nan for name, row in zip(names, model.rows, strict=True) if row.key in moved
        }
    if with_std and not flattened:
        own = np.array([list(stated.values())])
        std = standardised(population, population.observed, [(first, second)], own)[0]
        changed = {
            key: math.nan
            for key, value in meant.items()
            if value != stated.get(key, 0.0) and not (key in total_std and value == totals[key])
        }
        by_key = dict(zip(stated, std.tolist(), strict=True)) | total_std | changed
        for name, row in zip(names, model.rows, strict=True):
            units = [scale.get((row.level, end), math.nan) for end in (row.lhs, row.rhs) if end]
            found[f"std({name})"] = by_key.get(row.key, 0.0) * float(np.prod(np.sign(units)))
    return {name: value + 0.0 for name, value in found.items() if math.isfinite(value)}


def _predicted(table: Table) -> set[tuple[int, str]]:
    return {(key[0], key[2]) for row in table.rows if (key := row.key)[1] == "~" and row.value != 0}


def _totals(model: Table, population: Table, levels: Levels) -> tuple[Values, Values]:
    """Return the moments, and correlations, of variables that the model leaves unpredicted.

    In a saturated level, `y1 ~~ y1` is the item's whole variance. The population's parameter of
    that name is only its residual.
    """
    covariances: Values = {}
    correlations: Values = {}
    predicted = _predicted(model)
    for level, own in enumerate(levels, 1):
        place = ram.variables(population, population.observed, level)
        implied = own.covariance[0]
        for row in model.at(level).rows:
            if row.op == "~1" and row.lhs in place and (level, row.lhs) not in predicted:
                covariances[row.key] = float(f"{own.mean[0, place[row.lhs]]:.15g}")
            elif row.op == "~~" and all(
                n in place and (level, n) not in predicted for n in (row.lhs, row.rhs)
            ):
                a, b = place[row.lhs], place[row.rhs]
                covariances[row.key] = float(f"{implied[a, b]:.15g}")
                correlations[row.key] = implied[a, b] / (
                    math.sqrt(implied[a, a] * implied[b, b]) or math.nan
                )
    return covariances, correlations


def _rerouted(model: Table, stated: Values) -> Values:
    """Blank a path that stands in for the population's covariance or reverse path: it is not 0."""
    present = {row.key for row in model.rows if row.value != 0}
    return {
        (level, op, a, b): math.nan
        for level, op, a, b in present
        if op == "~" and not stated.get((level, op, a, b))
        for other in ((level, "~", b, a), (level, "~~", min(a, b), max(a, b)))
        if stated.get(other) and other not in present
    }


def _flattened(model: Table, population: Table, between: Floats) -> Values:
    """Blank the within (co)variances of a model that leaves out a variable's between part."""
    varying = {
        name for name, v in zip(population.observed, np.diag(between), strict=False) if v > 0
    }
    if not varying & set(model.observed) - set(model.at(2).observed):
        return {}
    return {row.key: math.nan for row in model.at(1).rows if row.op == "~~"}


def _moved_means(model: Table, means: dict[str, float], stated: Values) -> Values:
    """Return the intercepts of a model that fixes or lacks a mean that the population has.

    They are the items' whole means if nothing else in the model adds to those, and else unknown.
    """
    intercepts = {row.key: row for row in model.rows if row.op == "~1"}
    fixed = {key: row.value for key, row in intercepts.items() if row.value is not None}
    lacking = [v for key, v in stated.items() if key[1] == "~1" and key not in intercepts]
    if not any(lacking) and all(stated.get(key, 0.0) == value for key, value in fixed.items()):
        return {}
    free = [row for key, row in intercepts.items() if key not in fixed]
    sources = {key[3] for row in model.rows if (key := row.key)[1] == "~"}
    simple = not any(fixed.values()) and all(
        (r.level == 2 or r.lhs not in model.at(2).observed)
        and r.lhs in model.observed
        and r.lhs not in sources
        for r in free
    )
    return {row.key: means.get(row.lhs, math.nan) if simple else math.nan for row in free}


def _scale_factors(model: Table, population: Table, stated: Values, scale: Scale) -> None:
    """Add the model's factors to `scale`.

    A marker decides first, then loadings tied to a factor that has its scale, then a variance,
    then an equality.
    """
    loadings = [row for row in model.rows if row.op == "=~"]
    unscaled = {
        (level, name): [row for row in loadings if (row.level, row.lhs) == (level, name)]
        for level in (1, 2)
        for name in model.at(level).latent
        if name in population.at(level).latent
    }

    def slope(row: Parameter) -> float:
        """Return the population's loading, with the indicator in the model's units."""
        return stated.get(row.key, 0.0) / (scale.get((row.level, row.rhs)) or math.nan)

    def agreed(units: list[float]) -> list[float]:
        """Constraints that the population breaks leave the scale open, unless most agree."""
        counts = Counter(f"{unit:.10g}" for unit in units)
        most = [unit for unit in units if 2 * counts[f"{unit:.10g}"] > len(units)]
        return (most or [math.nan])[: len(units)]

    def by_marker(own: list[Parameter]) -> list[float]:
        return agreed([row.value / (slope(row) or math.nan) for row in own if row.value])

    def by_ties(own: list[Parameter]) -> list[float]:
        return agreed(
            [
                slope(other) * scale[other.level, other.lhs] / (slope(row) or math.nan)
                for row in own
                for other in loadings
                if row.label and other.label == row.label and (other.level, other.lhs) in scale
            ]
        )

    def by_variance(own: list[Parameter]) -> list[float]:
        key = Parameter(own[0].lhs, "~~", own[0].lhs, own[0].level).key
        fixed = next(row.value for row in model.rows if row.key == key)
        return [math.sqrt(stated[key] / fixed)] if fixed and fixed > 0 else []

    def by_equality(own: list[Parameter]) -> list[float]:
        """Effect coding: loadings whose sum is set."""
        slopes = {row.label: slope(row) for row in own if row.label}
        units = []
        for lhs, _, rhs, _ in model.constraints:
            if slopes.keys() >= {*lhs.names, *rhs.names}:
                level, whole = (lhs(at) - rhs(at) for at in (dict.fromkeys(slopes, 0.0), slopes))
                units += [float(level / ((level - whole) or math.nan))] if level else []
        return agreed(units)

    while unscaled:
        candidates = (
            (factor, unit)
            for rule in (by_marker, by_ties, by_variance, by_equality)
            for factor, own in unscaled.items()
            if not any((row.level, row.rhs) in unscaled for row in own)
            for unit in rule(own)
        )
        factor, unit = next(candidates, (next(iter(unscaled)), math.nan))
        scale[factor] = unit
        del unscaled[factor]
    # A growth model with other times: the slope's pattern changes what the intercept factor means.
    marked = [row for row in loadings if row.value and row.lhs in population.at(row.level).latent]
    muddled = {(row.level, row.rhs) for row in marked if math.isnan(scale[row.level, row.lhs])}
    scale |= {(row.level, row.lhs): math.nan for row in marked if (row.level, row.rhs) in muddled}
