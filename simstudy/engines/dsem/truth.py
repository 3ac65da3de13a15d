"""A model's true values in a population. Random effects are matched by meaning, not by name."""

import math

import numpy as np

from simstudy.core import Floats
from simstudy.engines.dsem.law import Law
from simstudy.engines.dsem.structure import Structure
from simstudy.syntax.parameters import Parameter


def _shared(law: Law, row: Parameter) -> float | None:
    """Return the value that all persons have for a coefficient, if they have the same."""
    process = law.process
    if not {row.lhs, row.rhs} <= {"", *process.series}:
        return None
    if row.op == "~1" and row.level == 2:
        if process.two_level:
            return float(law.mean[law.variables.index(row.lhs)])
        return float(law.shared[process.series.index(row.lhs)])
    if row.op == "~1":
        return None if process.two_level else law.values.get(row.key, 0.0)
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


def _restated(structure: Structure, law: Law, same: dict[str, str]) -> dict[str, Floats]:
    """Return the residual, in the population's variables, of each that only one side predicts.

    Its parameters are then those of the population's whole moments, whatever their names.
    """
    at, unit, found = law.variables.index, np.eye(len(law.variables)), {}
    for name in same.keys() & set(structure.variables):
        paths = [row for row in structure.between if row.op == "~" and row.lhs == name]
        paths, own = [row for row in paths if row.value != 0], at(same[name])
        predicted = np.count_nonzero(law.paths[own]) > 1
        if bool(paths) != predicted and all(r.rhs in same and r.value is None for r in paths):
            by, found[name] = [at(same[row.rhs]) for row in paths], unit[own].copy()
            sizes = np.linalg.norm(law.root[by], axis=1)
            x = law.root[by].T / np.where(sizes > 0, sizes, np.inf)
            found[name][by] -= np.linalg.lstsq(x, law.root[own])[0] / np.where(sizes > 0, sizes, 1)
    return found


def _between(law: Law, row: Parameter, same: dict[str, str], restated: dict[str, Floats]) -> float:
    """Return a parameter of level 2 whose variables the population has."""
    if row.lhs not in restated and not (row.op == "~~" and row.rhs in restated):
        key = row._replace(lhs=same[row.lhs], rhs=same[row.rhs]).key
        return law.values.get(key, 1.0 if row.is_variance else 0.0)
    at = law.variables.index
    if row.op == "~":
        return float(0.0 - restated[row.lhs][at(same[row.rhs])])
    if row.op == "~1":
        return float(restated[row.lhs] @ law.mean)
    a, b = (restated.get(name, law.paths[at(same[name])]) @ law.root for name in (row.lhs, row.rhs))
    return float(a @ b)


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
    restated = _restated(structure, law, same)
    for row in structure.free:
        if row in structure.coefficients:
            values[row.name] = _shared(law, row)
        elif row.level == 1:
            values[row.name] = _covariance(structure, law, row)
        elif row.lhs in same and row.rhs in same:
            values[row.name] = _between(law, row, same, restated)
        elif row.lhs in constant or (row.op == "~~" and row.rhs in constant):
            values[row.name] = constant[row.lhs] if row.op == "~1" else 0.0
    return {name: value for name, value in values.items() if value is not None}
