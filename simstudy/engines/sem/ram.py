"""A parameter table as RAM matrices: v = A v + e, with Cov(e) = S and E(e) = alpha, per level."""

from typing import NamedTuple

import numpy as np

from simstudy.core import Floats, Ints
from simstudy.numerics.compiled import helper, kernel
from simstudy.numerics.linalg import identity, is_semidefinite
from simstudy.syntax.table import Table

PATH, COVARIANCE, MEAN = 0, 1, 2
KINDS = {"~": PATH, "~~": COVARIANCE, "~1": MEAN}
# numba checks a signed index for being negative at every use, so places are unsigned.
CELL = np.dtype(
    [("kind", "i8"), ("a", "u4"), ("b", "u4"), ("parameter", "i8"), ("value", "f8")], align=True
)


class Ram(NamedTuple):
    """The cells of one level that are not zero. Observed variables come before latent ones.

    A cell is the path to a from b, the covariance of a and b, or the intercept of a. It holds
    theta[parameter], or `value` if `parameter` is negative. Free cells come first, paths foremost.
    """

    cells: np.ndarray
    size: int  # observed and latent variables


def parameter_numbers(table: Table) -> Ints:
    """Return each row's place in theta, or -1 if it is fixed. Equal labels share a place."""
    places: dict[object, int] = {}
    return np.array(
        [
            places.setdefault(row.label or i, len(places)) if row.value is None else -1
            for i, row in enumerate(table.rows)
        ]
    )


def variables(table: Table, observed: tuple[str, ...], level: int) -> dict[str, int]:
    """Return the place of each variable in one level's matrices."""
    return {name: i for i, name in enumerate(observed + table.at(level).latent)}


def build(table: Table, observed: tuple[str, ...]) -> tuple[Ram, Ram]:
    """Return the within and the between level."""
    numbers = parameter_numbers(table)

    def level_of(level: int) -> Ram:
        place = variables(table, observed, level)
        cells = []
        for row, number in zip(table.rows, numbers, strict=True):
            if row.level == level and row.value != 0:
                _, op, a, b = row.key
                cells.append((KINDS[op], place[a], place[b or a], number, row.value or 0.0))
        cells.sort(key=lambda cell: (cell[3] < 0, cell[0]))
        return Ram(np.array(cells, dtype=CELL), len(place))

    return level_of(1), level_of(2)


@helper
def matrices(ram: Ram, theta: Floats) -> tuple[Floats, Floats, Floats]:
    """Return A, S and alpha."""
    paths, residual = np.zeros((ram.size, ram.size)), np.zeros((ram.size, ram.size))
    intercept = np.zeros(ram.size)
    for cell in ram.cells:
        value = theta[cell.parameter] if cell.parameter >= 0 else cell.value
        if cell.kind == PATH:
            paths[cell.a, cell.b] = value
        elif cell.kind == COVARIANCE:
            residual[cell.a, cell.b] = residual[cell.b, cell.a] = value
        else:
            intercept[cell.a] = value
    return paths, residual, intercept


@helper
def total_effects(paths: Floats) -> Floats:
    """Return (I - A)^-1, adding one path at a time by the Sherman-Morrison formula."""
    size = len(paths)
    total, row = identity(size), np.empty(size)
    for a in range(size):
        for b in range(size):
            if paths[a, b] != 0:
                gain = paths[a, b] / (1 - paths[a, b] * total[b, a])
                for j in range(size):
                    row[j] = gain * total[b, j]
                for i in range(size):
                    effect = total[i, a]
                    if effect != 0:
                        for j in range(size):
                            total[i, j] += effect * row[j]
    return total


@helper
def implied(ram: Ram, theta: Floats) -> tuple[Floats, Floats, Floats]:
    """Return the total effects E, and the covariances E S E' and means E alpha of all variables."""
    paths, residual, intercept = matrices(ram, theta)
    total = total_effects(paths)
    mean = np.zeros(ram.size)
    for i in range(ram.size):
        for j in range(ram.size):
            mean[i] += total[i, j] * intercept[j]
    return total, np.dot(np.dot(total, residual), total.T), mean


@kernel
def implied_moments(ram: Ram, theta: Floats) -> tuple[Floats, Floats, np.ndarray]:
    """Return each fit's covariances and means, and whether its S is semidefinite."""
    covariances = np.empty((len(theta), ram.size, ram.size))
    means, proper = np.empty((len(theta), ram.size)), np.empty(len(theta), np.bool_)
    for r in range(len(theta)):
        _, covariance, mean = implied(ram, theta[r])
        proper[r] = is_semidefinite(matrices(ram, theta[r])[1])
        for i in range(ram.size):
            means[r, i] = mean[i]
            for j in range(ram.size):
                covariances[r, i, j] = covariance[i, j]
    return covariances, means, proper
