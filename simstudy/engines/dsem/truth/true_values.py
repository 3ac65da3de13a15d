"""A model's true values in a population. Random effects are matched by meaning, not by name.

At each level they are the model's solution if it reproduces that level, and else the generating
values. Both are those of the persons who are really drawn.
"""

import math
from copy import copy
from functools import lru_cache

import numpy as np

from simstudy.core import Floats, Truth
from simstudy.engines.dsem.model.process import as_path, causal_order
from simstudy.engines.dsem.model.structure import Structure
from simstudy.engines.dsem.population.persons import Law
from simstudy.engines.dsem.truth.between import (
    UNMATCHED,
    FactorEquations,
    Values,
    Variables,
    between_values,
    cancelling_sum,
    factor_solution,
    is_confounded,
)
from simstudy.engines.dsem.truth.factors import in_model_units
from simstudy.engines.dsem.truth.true_process import (
    NOISY,
    OTHER_INTERVAL,
    VARIES,
    Combinations,
    true_process,
)
from simstudy.models.lavaan.syntax.parameters import Parameter
from simstudy.models.lavaan.truth.completion import broken_ties
from simstudy.models.lavaan.truth.rerouting import in_equations

OTHER_FACTORS = "the population measures other factors by these items"


@lru_cache(maxsize=1024)  # cells of other sizes have the same
def true_values(structure: Structure, law: Law, steps: float | None = 1) -> Truth:
    """`steps` of the population make one of the model; None if their number varies."""
    law = in_model_units(structure, law)
    process = true_process(structure, law, steps)
    found = _shared(structure, process) | _measurement(structure, law)
    found |= _level_two(structure, law, process, found)
    by_key = {row.key: value for row, value in found.items()}
    named = {row.name: by_key[row.key] for row in structure.free}
    table = structure.table
    values = [named.get(row.name, row.value) for row in table.rows]
    numbers = np.array([np.nan if isinstance(value, str) else value for value in values])
    named |= {
        table.rows[i].name: why
        for i, why in broken_ties(table, numbers).items()
        if table.rows[i].value is None and np.isfinite(numbers[i])
    }
    return Truth(
        {name: float(f"{v:.12g}") + 0.0 for name, v in named.items() if not isinstance(v, str)},
        reasons={name: why for name, why in named.items() if isinstance(why, str)},
    )


def _sum_of_products(pairs: list[tuple[float | str, float | str]]) -> float | str:
    """Return it, or why the first number that is unknown is so."""
    reasons = (part for pair in pairs for part in pair if isinstance(part, str))
    return next(reasons, None) or cancelling_sum([float(a) * float(b) for a, b in pairs])


def _shared(structure: Structure, process: Combinations) -> Values:
    """Return the values that all persons have, with the intercepts of a model of one level."""
    found: Values = {}
    for row, weights in process.items():
        if isinstance(weights, str):
            found[row] = weights
        elif weights[1:].any():
            found[row] = VARIES
        else:
            found[row] = math.exp(weights[0]) if row.is_variance else weights[0]
    if structure.process.two_level:
        return found
    means = {row.lhs: value for row, value in found.items() if row.op == "~1"}
    for row in [row for row in found if row.op == "~1"]:
        paths = [path for path in found if (path.lhs, path.op) == (row.lhs, "~")]
        pairs = [(-1.0, means[row.lhs]), *((found[p], means.get(p.rhs, 0.0)) for p in paths)]
        gap = _sum_of_products([(a, b) for a, b in pairs if a != 0 and b != 0])
        found[row] = gap if isinstance(gap, str) else -gap
    return found


def _variable(law: Law, name: str) -> Floats | None:
    """Return a column, a factor of level 2 or an item's mean as a combination, if there is one."""
    if name not in law.observed:
        return law.constant(law.values[1, "~1", name, ""]) if name in law.process.items else None
    k = law.variables.index(name)
    if name in law.process.items and not law.varies[k]:
        return law.constant(law.mean[k])
    return np.eye(1 + len(law.variables))[1 + k]


def _measurement(structure: Structure, law: Law) -> Values:
    """Return the items' parameters at level 1."""
    found, measurement = Values(), structure.measurement
    lacking = set(structure.process.factors) ^ set(law.process.factors)
    loadings = (*structure.process.loadings, *law.process.loadings)
    others = {row.rhs for row in loadings if row.lhs in lacking and row.value != 0}
    for row in (row for row in (*measurement.rows, *measurement.errors) if row.level == 1):
        item = row.ends[0]
        if row.op == "~1" and (mean := _variable(law, item)) is not None:
            found[row] = VARIES if mean[1:].any() else mean[0]
        elif item not in law.process.items or (
            item in others if row.is_variance else row.lhs in lacking
        ):
            found[row] = OTHER_FACTORS
        else:
            found[row] = law.values.get(row.key, 0.0)
    return found


def _as_observed(structure: Structure) -> Structure:
    """Return the model with all items among level 2's variables, and its factors' means free."""
    view, means = copy(structure), [r for r in structure.measurement.rows if r.level == 2]
    exact = [row.lhs for row in means if row.op == "~1"]
    view.between = [
        row._replace(value=None) if row.op == "~1" and row.lhs in structure.factors else row
        for row in (*structure.between, *map(as_path, means))
    ]
    view.between += [Parameter(y, "~~", y, 2, value=0.0) for y in exact]
    view.observed = (*structure.observed, *structure.latent, *exact)
    view.variables, view.columns = (*structure.variables, *exact), (*structure.columns, *exact)
    return view


def _from_factors_origins(view: Structure, found: Values) -> None:
    """Give the intercepts of what a factor predicts their values where its own intercept is 0."""
    paths = [row for row in view.between if row.op == "~" and row.rhs in view.factors]
    intercepts = {row.lhs: row for row in found if row.op == "~1"}
    for factor in causal_order(view.variables, paths, ""):
        for path in (row for row in paths if row.rhs == factor and row.lhs in intercepts):
            own, slope = intercepts[path.lhs], found.get(path, path.value or 0.0)
            found[own] = _sum_of_products([(found[own], 1.0), (slope, found[intercepts[factor]])])


def _level_two(structure: Structure, law: Law, process: Combinations, within: Values) -> Values:
    view = _as_observed(structure)
    variables: Variables = {n: own for n in view.observed if (own := _variable(law, n)) is not None}
    lost = set(view.factors) - set(variables)
    for name, k in view.effects.items():
        if not isinstance(weights := process[view.coefficients[k]], str):
            variables = {**variables, name: weights}
        elif weights in (NOISY, OTHER_INTERVAL):
            lost.add(name)
    found = between_values(view, law, variables)
    _from_factors_origins(view, found)
    # With a predictor of another meaning, no parameter of an equation keeps its own.
    changed = {row.lhs for row in view.between if row.op == "~" and row.rhs in lost}
    found |= {row: UNMATCHED for row in found if in_equations(row, changed)}
    known = set(view.columns[1:]) <= {*variables, *view.factors}
    if view.factors and known and not is_confounded(view, law, variables):
        held = {r.label: v for r, v in within.items() if r.label and not isinstance(v, str)}
        found |= factor_solution(FactorEquations(view, law, variables, held), found)
    return found
