"""What is read off the estimates: signs, definitions and the standardised solution."""

from collections.abc import Mapping
from functools import lru_cache
from typing import NamedTuple

import numpy as np

from simstudy.core import Floats, Ints
from simstudy.engines.sem import ram
from simstudy.engines.sem.data import diagonal
from simstudy.engines.sem.structure import Structure
from simstudy.syntax.table import Table


class Reflection(NamedTuple):
    """Factors that can change sign together without changing the fit."""

    parameters: Ints  # those that change sign with them
    loadings: Ints  # the rows of their free loadings


@lru_cache(maxsize=256)
def reflections(structure: Structure) -> list[Reflection]:
    rows, numbers = structure.table.rows, structure.numbers
    factors = [(level, name) for level in (1, 2) for name in structure.factor_order(level)]
    group = {factor: {factor} for factor in factors}
    links: dict[object, list[tuple[int, str]]] = {}
    for i, row in enumerate(rows):
        if row.op == "=~" and numbers[i] >= 0:
            links.setdefault(numbers[i], []).append((row.level, row.lhs))
        elif row.value:  # a fixed value keeps its sign only if both its ends are reflected
            links[row.key] = [(row.level, n) for n in (row.lhs, row.rhs) if (row.level, n) in group]
    for linked in links.values():
        joined = {member for factor in linked for member in group[factor]}
        group.update(dict.fromkeys(joined, joined))

    found = []
    for members in dict.fromkeys(frozenset(group[factor]) for factor in factors):
        own = np.array([(row.level, row.lhs) in members for row in rows])
        turns = own != np.array([(row.level, row.rhs) in members for row in rows])
        parameters = np.unique(numbers[turns & (numbers >= 0)])
        loadings = np.flatnonzero(own & turns & (numbers >= 0) & [row.op == "=~" for row in rows])
        breaks = structure.fixed[turns].any() or np.isin(numbers[~turns], parameters).any()
        if len(loadings) and not breaks:
            found.append(Reflection(parameters, loadings))
    return found


def aligning_signs(structure: Structure, theta: Floats, truth: Mapping[str, float]) -> Floats:
    """Return the signs (R, q) that turn each factor to the truth, or its first loading positive."""
    signs = np.ones_like(theta)
    for parameters, loadings in reflections(structure):
        wanted = [truth.get(structure.table.rows[i].name, 0.0) for i in loadings]
        agreement = np.zeros(len(theta))
        for k, weight in zip(
            structure.numbers[loadings], wanted if any(wanted) else [1.0], strict=False
        ):
            agreement += weight * signs[:, k] * theta[:, k]
        signs[np.ix_(agreement < 0, parameters)] *= -1
    return signs


def defined(table: Table, values: Floats) -> Floats:
    """Return each `:=` (R, definitions), from the values of the rows (R, rows)."""
    labelled = [(row.label, i) for i, row in enumerate(table.rows) if row.label]
    known = {label: values[:, i].copy() for label, i in reversed(labelled)}
    out = np.empty((len(values), len(table.definitions)))
    for i, (name, expression, _) in enumerate(table.definitions):
        known[name] = out[:, i] = expression(known)
    return np.where(np.isfinite(out), out, np.nan)


def standardised(
    table: Table,
    observed: tuple[str, ...],
    levels: tuple[ram.Ram, ram.Ram],
    theta: Floats,
    values: Floats,
) -> Floats:
    """Return every row (R, rows) in units of its own level's implied SDs.

    A covariance of residuals becomes their correlation.
    """
    out = np.empty_like(values)
    for level, matrices in enumerate(levels, 1):
        variances = diagonal(ram.implied_moments(matrices, theta)[0]).T
        total = dict(zip(ram.variables(table, observed, level), variances, strict=True))
        rows = [(i, row) for i, row in enumerate(table.rows) if row.level == level]
        own = {row.lhs: values[:, i] for i, row in rows if row.is_variance}
        with np.errstate(all="ignore"):
            for i, row in rows:
                _, op, a, b = row.key
                if op == "~":
                    out[:, i] = values[:, i] * np.sqrt(total[b]) / np.sqrt(total[a])
                elif op == "~1":
                    out[:, i] = values[:, i] / np.sqrt(total[a])
                elif a == b:
                    out[:, i] = values[:, i] / np.where(total[a] > 0, total[a], np.nan)
                else:
                    out[:, i] = values[:, i] / (np.sqrt(own[a]) * np.sqrt(own[b]))
    return np.where(values == 0, 0.0, np.where(np.isfinite(out), out, np.nan))
