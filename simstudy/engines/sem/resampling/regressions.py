"""Path models whose maximum likelihood estimates are those of least squares.

That is so if the residuals fall into blocks that covary freely within and not between, the
variables of a block have the same predictors, and no loop joins the blocks.
Derivation: docs/methods/resampling.md, "Sums in place of rows".
"""

from functools import lru_cache
from graphlib import CycleError, TopologicalSorter
from typing import NamedTuple

import numpy as np

from simstudy.core import Bools, Floats, Ints
from simstudy.engines.sem.model.structure import Structure
from simstudy.engines.sem.resampling.sums import Totals
from simstudy.models.lavaan.ram import KINDS, MEAN, PATH
from simstudy.models.lavaan.syntax.table import Table
from simstudy.numerics.compiled import kernel


class Regressions(NamedTuple):
    """One group's."""

    predicts: Bools  # [a, b]: whether b is a predictor of a
    cells: Ints  # (rows, 4): the kind, the two variables and the place in theta of each free row


@lru_cache(maxsize=256)
def regressions_of(structure: Structure) -> list[Regressions] | None:
    """Return each group's regressions, or None if the model needs a search."""
    table, numbers = structure.table, structure.numbers
    tied = len(structure.free_rows) > structure.free
    if table.latent or table.depth > 1 or tied or structure.space(False).restricted.any():
        return None
    if structure.fixed.any():
        return None
    owners = np.array([row.group for row in table.rows])
    found = [
        _of_group(own, structure.items, numbers[owners == label])
        for label, own in table.groups.items()
    ]
    return None if any(own is None for own in found) else list(filter(None, found))


def _of_group(table: Table, items: tuple[str, ...], numbers: Ints) -> Regressions | None:
    p, cells = len(items), []
    free = np.zeros((3, p, p), bool)
    for row, number in zip(table.rows, numbers.tolist(), strict=True):
        if number >= 0:
            a, b = (items.index(name or row.lhs) for name in row.ends)
            free[KINDS[row.op], a, b] = True
            cells.append((KINDS[row.op], a, b, number))
    predicts, covaries, has_mean = free[0], free[1] | free[1].T, free[2].diagonal()
    if not (has_mean & covaries.diagonal()).all():
        return None
    for a, b in np.argwhere(covaries):
        if (covaries[a] != covaries[b]).any() or (predicts[a] != predicts[b]).any():
            return None
    block = covaries.argmax(axis=1)
    try:
        TopologicalSorter({block[a]: block[predicts[a]] for a in range(p)}).prepare()
    except CycleError:
        return None
    return Regressions(predicts.copy(), np.array(cells))


def solved(regressions: list[Regressions], groups: list[Totals], size: int) -> Floats:
    """Return the whole theta (K, size) of each resample; NaN if its items are dependent."""
    theta = np.empty((len(groups[0].rows), size))
    for own, totals in zip(regressions, groups, strict=True):
        rows, mean, scatter = map(np.ascontiguousarray, totals)
        _solve(own.predicts, own.cells, rows, mean, scatter, theta)
    theta[np.isnan(theta.sum(axis=1))] = np.nan
    return theta


@kernel
def _solve(
    predicts: Bools, cells: Ints, rows: Floats, mean: Floats, scatter: Floats, theta: Floats
) -> None:
    """Take each predictor out of the variables that are left, by Gram and Schmidt's steps.

    The rows of `residual` end as the weights that make each variable's residual.
    """
    p = len(predicts)
    residual, weights, left = np.empty((p, p)), np.empty((p, p)), np.empty((p, p))
    for k in range(len(rows)):
        regular = True
        for a in range(p + 1):  # the last pass takes out all, to find any that are dependent
            for i in range(p):
                for j in range(p):
                    weights[i, j], left[i, j] = i == j, scatter[k, i, j]
            for b in range(p):
                if a == p or predicts[a, b]:
                    regular &= left[b, b] > 1e-11 * scatter[k, b, b]
                    for i in range(p):
                        if i == a or (i > b and (a == p or predicts[a, i])):
                            slope = left[i, b] / left[b, b]
                            for j in range(p):
                                left[i, j] -= slope * left[b, j]
                                weights[i, j] -= slope * weights[b, j]
            for j in range(p if a < p else 0):
                residual[a, j] = weights[a, j]
        for n in range(len(cells)):
            kind, a, b, value = cells[n, 0], cells[n, 1], cells[n, 2], 0.0
            if kind == PATH:
                value = -residual[a, b]
            for i in range(p if kind != PATH else 0):
                if kind == MEAN:
                    value += residual[a, i] * mean[k, i]
                elif residual[a, i]:
                    for j in range(p):
                        value += residual[a, i] * scatter[k, i, j] * residual[b, j] / rows[k]
            theta[k, cells[n, 3]] = value if regular else np.nan
