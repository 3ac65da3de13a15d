"""A model's true values in a population. Random effects are matched by meaning, not by name."""

import math

from simstudy.engines.dsem.law import Law
from simstudy.engines.dsem.structure import Structure
from simstudy.syntax.parser import Parameter


def _shared(law: Law, row: Parameter) -> float | None:
    """Return the value that all persons have for a coefficient, if they have the same."""
    process = law.process
    if not {row.lhs, row.rhs} <= {"", *process.series}:
        return None
    if row.op == "~1" and row.level == 2 and not process.two_level:
        return float(law.shared[process.series.index(row.lhs)])
    if row.op == "~1":
        return law.values.get(row.key, 0.0) if (row.level == 2) == process.two_level else None
    own = next((own for own in process.coefficients if own.key == row.key), None)
    if own is None or not own.random:
        return law.values.get(row.key, 0.0)
    at = law.variables.index(own.random)
    if law.root[at].any():
        return None
    return math.exp(law.mean[at]) if row.is_variance else float(law.mean[at])


def _covariance(structure: Structure, law: Law, row: Parameter) -> float | None:
    """Return an innovations' covariance, or their correlation if the model states that."""
    if not {row.lhs, row.rhs} <= set(law.process.series):
        return None
    correlation = float(law.correlation[law.process.pair(row)])
    if correlation == 0 or structure.process.is_correlation(row):
        return correlation
    a, b = (_shared(law, Parameter(y, "~~", y, 1)) for y in (row.lhs, row.rhs))
    return correlation * math.sqrt(a * b) if a and b else None


def true_values(structure: Structure, law: Law) -> dict[str, float]:
    theirs = {law.process.coefficients[k].key: name for name, k in law.process.effects.items()}
    same = {"": ""} | {name: name for name in structure.observed if name in law.observed}
    constant: dict[str, float] = {}  # the model's random effects that do not vary in truth
    for name, k in structure.effects.items():
        row = structure.coefficients[k]
        if row.key in theirs:
            same[name] = theirs[row.key]
        elif (value := _shared(law, row._replace(level=2) if row.op == "~1" else row)) is not None:
            constant[name] = math.log(value) if row.is_variance else value

    values: dict[str, float | None] = {}
    for row in structure.free:
        if row in structure.coefficients:
            values[row.name] = _shared(law, row)
        elif row.level == 1:
            values[row.name] = _covariance(structure, law, row)
        elif row.lhs in same and row.rhs in same:
            key = row._replace(lhs=same[row.lhs], rhs=same[row.rhs]).key
            values[row.name] = law.values.get(key, 1.0 if row.is_variance else 0.0)
        elif row.lhs in constant or (row.op == "~~" and row.rhs in constant):
            values[row.name] = constant[row.lhs] if row.op == "~1" else 0.0
    return {name: value for name, value in values.items() if value is not None}
