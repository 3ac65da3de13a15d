"""Restate a population with a model's names and units for its factors."""

import math
from collections import Counter

from simstudy.engines.dsem.model.structure import Structure
from simstudy.engines.dsem.population.persons import Law, law_of
from simstudy.models.lavaan.scaling import rescaled
from simstudy.models.lavaan.syntax.parameters import Parameter
from simstudy.models.lavaan.syntax.writer import valued_levels

Variable = tuple[int, str]  # its level and name


def _with_single_items(structure: Structure, law: Law) -> list[Parameter]:
    """Return the population's rows. A series that is a factor's only item becomes such a factor."""
    process, two_level = law.process, law.process.two_level
    rows = [
        row
        for row in law.table.rows
        if (row.op, row.level) != ("~1", 1) or not (two_level or row.lhs in process.factors)
    ]
    counts = Counter(row.lhs for row in structure.process.loadings)
    for y in {row.rhs for row in structure.process.loadings if counts[row.lhs] == 1}:
        if y in process.measured and y in process.series:
            new, own = {y: f"{y}_true"}, (1, "~1", y, "")
            rows = [
                row._replace(lhs=new.get(row.lhs, row.lhs), rhs=new.get(row.rhs, row.rhs))
                if row.level == 1
                else row
                for row in rows
                if row.key != own
            ]
            rows += [Parameter(new[y], "=~", y, 1, value=1.0), Parameter(y, "~~", y, 1, value=0.0)]
            mean = law.shared[process.series.index(y)]
            rows += [Parameter(y, "~1", "", 1, value=mean)] * (not two_level)
    return rows


def _counterparts(structure: Structure, rows: list[Parameter]) -> dict[Variable, Parameter]:
    """Return, for each of the model's factors, the population's loading that its marker has.

    A factor that splits one of the population's, or merges several, has none.
    """
    loadings, found = [row for row in rows if row.op == "=~" and row.value], {}
    for (level, name), marker in structure.markers.items():
        theirs = [row for row in loadings if (row.level, row.rhs) == (level, marker.rhs)]
        theirs = [row for row in theirs if row.lhs == name] or theirs
        if len(theirs) == 1 and structure.effects.get(marker.rhs, 0) < len(
            structure.process.series
        ):
            found[level, name] = theirs[0]
    uses = Counter((row.level, row.lhs) for row in found.values())
    for row in structure.table.rows:
        if row.op == "=~" and row.value != 0:
            theirs = [r for r in loadings if (r.level, r.rhs) == (row.level, row.rhs)]
            if theirs and not any(uses[r.level, r.lhs] for r in theirs):
                found.pop((row.level, row.lhs), None)
    return {factor: row for factor, row in found.items() if uses[row.level, row.lhs] == 1}


def _rescaled(rows: list[Parameter], units: dict[Variable, float]) -> list[Parameter]:
    """Measure variables in their `units`. A random slope scales, and a log variance shifts."""
    units, shifts = dict(units), {}
    varying = {(1, row.lhs) for row in rows if row.random and row.is_variance}

    def scale(row: Parameter) -> float:
        return float(rescaled(row, 1.0, lambda name: units.get((row.level, name), 1.0)))

    for row in rows:
        if row.random and row.is_variance:
            shifts[2, row.random] = math.log(scale(row))
        elif row.random:
            units[2, row.random] = 1 / scale(row)

    def value(row: Parameter) -> float:
        ends, stated = [(row.level, name) for name in row.ends], row.value or 0.0
        if row.op == "~~" and varying.intersection(ends):  # a correlation
            return stated * math.copysign(1, scale(row))
        if row.op != "~1":
            return stated * scale(row)
        paths = [r for r in rows if r.op in ("~", "=~") and (r.level, r.ends[0]) == ends[0]]
        moved = sum(value(path) * shifts.get((row.level, path.ends[1]), 0.0) for path in paths)
        return stated * scale(row) + shifts.get(ends[0], 0.0) - moved

    return [row if row.random else row._replace(value=value(row)) for row in rows]


def in_model_units(structure: Structure, law: Law) -> Law:
    """Return the same population, in which only a model factor's counterpart has its name."""
    if not structure.markers:
        return law
    rows = _with_single_items(structure, law)
    taken = {name for _, name in structure.markers}
    names = {(level, name): f"{name}_other" for name in taken for level in (1, 2)}
    units = {}
    for factor, row in _counterparts(structure, rows).items():
        names[row.level, row.lhs] = factor[1]
        units[row.level, row.lhs] = (structure.markers[factor].value or 1.0) / (row.value or 1.0)
    rows = [
        row._replace(
            lhs=names.get((row.level, row.lhs), row.lhs),
            rhs=names.get((row.level, row.rhs), row.rhs),
            random=row.random and names.get((2, row.random), row.random),
        )
        for row in _rescaled(rows, units)
    ]
    return law_of(valued_levels(rows, 1 + law.process.two_level), law.two_values)
