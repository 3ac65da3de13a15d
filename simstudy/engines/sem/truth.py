"""The generating values of a model's parameters, on the model's own scale."""

import math
from collections import Counter
from functools import lru_cache

import numpy as np

from simstudy.engines.sem import ram
from simstudy.engines.sem.population import moments_of
from simstudy.engines.sem.solution import standardised
from simstudy.engines.sem.structure import Structure
from simstudy.syntax.parser import Parameter
from simstudy.syntax.table import Table

Scale = dict[tuple[int, str], float]  # a model variable's unit, in the population's units
Stated = dict[tuple[int, str, str, str], float]


@lru_cache(maxsize=1024)
def true_values(structure: Structure, population_text: str, with_std: bool) -> dict[str, float]:
    """Return the value of each row of the model that the population gives one."""
    model, population = structure.table, moments_of(population_text).table
    stated = {row.key: row.value or 0.0 for row in population.rows}
    scale = {
        (level, name): 1.0
        for level in (1, 2)
        for name in set(model.at(level).observed) & set(population.at(level).observed)
    }
    _scale_factors(model, population, stated, scale)

    def rescaled(row: Parameter) -> float:
        level, op, a, b = row.key
        if op == "~1" and a in model.observed and (3 - level, a) not in scale:
            return math.nan  # the population may have this variable's mean at the other level
        first, second = (np.float64(scale.get((level, name), math.nan)) for name in (a, b))
        weight = {"~": second, "~~": 1 / second, "~1": 1.0}[op] / first
        return float(stated.get(row.key, 0.0) * weight)

    with np.errstate(all="ignore"):
        found = {row.name: rescaled(row) for row in model.rows}
    if with_std:
        levels, own = ram.build(population, population.observed), np.array([list(stated.values())])
        std = standardised(population, population.observed, levels, np.empty((1, 0)), own)[0]
        by_key = dict(zip(stated, std.tolist(), strict=True))
        for row in model.rows:
            units = [scale.get((row.level, name), math.nan) for name in (row.lhs, row.rhs) if name]
            found[f"std({row.name})"] = by_key.get(row.key, 0.0) * float(np.prod(np.sign(units)))
    return {name: value + 0.0 for name, value in found.items() if math.isfinite(value)}


def _scale_factors(model: Table, population: Table, stated: Stated, scale: Scale) -> None:
    """Add the model's factors to `scale`.

    A marker decides first, then loadings tied to a factor that has its scale, then a variance.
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
        return [row.value / (slope(row) or math.nan) for row in own if row.value]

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

    while unscaled:
        candidates = (
            (factor, unit)
            for rule in (by_marker, by_ties, by_variance)
            for factor, own in unscaled.items()
            if not any((row.level, row.rhs) in unscaled for row in own)
            for unit in rule(own)
        )
        factor, unit = next(candidates, (next(iter(unscaled)), math.nan))
        scale[factor] = unit
        del unscaled[factor]
