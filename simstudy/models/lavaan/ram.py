"""A parameter table as RAM matrices: v = A v + e, with Cov(e) = S and E(e) = alpha, per level.

Derivation: docs/methods/sem.md, "Implied moments".
"""

from collections.abc import Iterable, Sequence
from functools import lru_cache
from itertools import repeat
from typing import NamedTuple

import numpy as np

from simstudy.core import Bools, Floats, InputError, Ints
from simstudy.models.lavaan.syntax.parameters import Parameter
from simstudy.models.lavaan.syntax.table import Table
from simstudy.numerics.compiled import compact_kernel, helper, helper_in_place, kernel
from simstudy.numerics.linalg.dense import is_semidefinite
from simstudy.numerics.simd import lanes
from simstudy.numerics.simd.lanes import WIDTH, Lanes
from simstudy.numerics.simd.transposing import to_rows

PATH, COVARIANCE, MEAN = 0, 1, 2
KINDS = {"~": PATH, "~~": COVARIANCE, "~1": MEAN}
# numba checks a signed index for being negative at every use, so places are unsigned.
CELL = np.dtype(
    [("kind", "i8"), ("a", "u4"), ("b", "u4"), ("parameter", "i8"), ("value", "f8")], align=True
)
Cell = tuple[int, int, int, int, float]


class Lists(NamedTuple):
    """Rising lists of places: list i is entries[i, :length[i]]."""

    entries: np.ndarray
    length: np.ndarray

    @classmethod
    def of(cls, marked: Bools) -> "Lists":
        order = np.argsort(~marked, axis=1, kind="stable")
        return cls(np.array(order, np.uint32, order="C"), marked.sum(axis=1, dtype=np.uint32))


class Ram(NamedTuple):
    """The cells of one level that are not zero. Observed variables come before latent ones.

    A cell adds to the path to a from b, the covariance of a and b, or the intercept of a. It adds
    `value`, times theta[parameter] unless `parameter` is negative.
    """

    cells: np.ndarray
    size: int  # observed and latent variables
    reaches: Bools  # [i, a]: whether paths lead to i from a, or i is a
    reached: Lists  # those i, for each a


class Implied(NamedTuple):
    """What one level implies for all its variables, in lanes or with the fits' axis first."""

    total: Floats  # E = (I - A)^-1
    covariance: Floats  # E S E'
    mean: Floats  # E alpha


class Matrices(NamedTuple):
    """One level of a table with values, as dense A, S and alpha."""

    paths: Floats
    residual: Floats  # the residuals' covariances
    intercept: Floats

    @classmethod
    def of(
        cls, rows: Iterable[Parameter], names: Sequence[str], values: Floats | None = None
    ) -> "Matrices":
        """Use the rows' own values, or stack the matrices of several sets of `values` (P, rows)."""
        rows = list(rows)
        values = np.array([row.value for row in rows], float) if values is None else values
        place, size = {name: i for i, name in enumerate(names)}, len(names)
        shape = *values.shape[:-1], size
        found = cls(np.zeros((*shape, size)), np.zeros((*shape, size)), np.zeros(shape))
        for row, value in zip(rows, values.T, strict=True):
            a, b = (place[name or row.lhs] for name in row.ends)
            if row.op == "~1":
                found.intercept[..., a] = value
            elif row.op == "~~":
                found.residual[..., a, b] = found.residual[..., b, a] = value
            else:
                found.paths[..., a, b] = value
        return found

    @property
    def total(self) -> Floats:
        """The total effects, (I - A)^-1."""
        try:
            return np.asarray(np.linalg.inv(np.eye(self.paths.shape[-1]) - self.paths), float)
        except np.linalg.LinAlgError:
            raise InputError("the paths imply infinite variances. Use smaller ones.") from None


def variables(table: Table, observed: tuple[str, ...], level: int) -> dict[str, int]:
    """Return the place of each variable in one level's matrices."""
    return {name: i for i, name in enumerate(observed + table.at(level).latent)}


@lru_cache(maxsize=256)
def _reach(paths: tuple[tuple[int, int], ...], size: int) -> tuple[Bools, Lists]:
    reaches = np.eye(size, dtype=bool)
    for a, b in paths:
        reaches |= reaches[:, a, None] & reaches[b]
    return reaches, Lists.of(reaches.T)


def from_cells(cells: Iterable[Cell], size: int) -> Ram:
    ordered = sorted(cells, key=lambda cell: (cell[3] < 0, cell[0]))
    paths = tuple([cell[1:3] for cell in ordered if cell[0] == PATH])
    return Ram(np.array(ordered, dtype=CELL), size, *_reach(paths, size))


def level_of(table: Table, observed: tuple[str, ...], level: int, numbers: Iterable[int]) -> Ram:
    """Return one level of one group, whose rows have the places `numbers` in theta."""
    place, cells = variables(table, observed, level), []
    for row, number in zip(table.rows, numbers, strict=False):
        if row.level == level and row.value != 0 and row.key[1] in KINDS:
            _, op, a, b = row.key
            cells.append((KINDS[op], place[a], place[b or a], number, row.value or 1.0))
    return from_cells(cells, len(place))


def build(table: Table, observed: tuple[str, ...], numbers: Ints | None = None) -> tuple[Ram, ...]:
    """Return each level. Without `numbers`, every row has its value."""
    places = repeat(-1) if numbers is None else numbers.tolist()
    return tuple(level_of(table, observed, level, places) for level in table.levels)


@helper
def blank(ram: Ram) -> Implied:
    size = ram.size
    return Implied(lanes.matrix(size, size), lanes.matrix(size, size), lanes.zeros(size))


@helper_in_place
def value_of(cell: np.record, theta: Lanes) -> Lanes:
    return lanes.splat(cell.value) if cell.parameter < 0 else cell.value * theta[cell.parameter]


@helper_in_place
def imply(ram: Ram, theta: Lanes, out: Implied) -> None:
    """Fill `out`. E gains one path at a time, by the Sherman-Morrison formula."""
    (total, covariance, mean), (reached, count) = out, ram.reached
    for i in range(ram.size):
        for j in range(ram.size):
            total[i, j], covariance[i, j] = lanes.splat(i == j), lanes.splat(0.0)
    for cell in ram.cells:
        if cell.kind == PATH:
            a, b, value = cell.a, cell.b, value_of(cell, theta)
            gain = value / (1.0 - value * total[b, a]) if ram.reaches[b, a] else value
            for n in range(count[a]):
                mean[n] = gain * total[reached[a, n], a]  # borrowed, since column a may change
            for j in range(ram.size):
                if ram.reaches[b, j]:
                    onward = total[b, j]
                    for n in range(count[a]):
                        total[reached[a, n], j] += mean[n] * onward
    lanes.clear(mean)
    for cell in ram.cells:
        a, b = cell.a, cell.b
        for n in range(count[a] if cell.kind != PATH else np.uint32(0)):
            i = reached[a, n]
            effect = total[i, a] * value_of(cell, theta)
            if cell.kind == MEAN:
                mean[i] += effect
                continue
            for m in range(count[b]):
                k = reached[b, m]
                covariance[i, k] += effect * total[k, b]
                if a != b:
                    covariance[k, i] += effect * total[k, b]


@compact_kernel
def _implied(ram: Ram, theta: Floats) -> tuple[Floats, Floats, Floats]:
    count, cells, own = len(theta), ram.size * ram.size, blank(ram)
    total, covariance = np.empty((count, cells)), np.empty((count, cells))
    mean, point = np.empty((count, ram.size)), lanes.zeros(theta.shape[1])
    fits = np.empty(WIDTH, np.int64)
    for first in range(0, count, WIDTH):
        lanes.take(first, count, fits)
        lanes.load(theta, fits, point)
        imply(ram, point, own)
        to_rows(own.total, fits, cells, total, np.bool_(False))
        to_rows(own.covariance, fits, cells, covariance, np.bool_(False))
        to_rows(own.mean.reshape(1, ram.size), fits, ram.size, mean, np.bool_(False))
    return total, covariance, mean


def implied(ram: Ram, theta: Floats) -> Implied:
    total, covariance, mean = _implied(ram, np.ascontiguousarray(theta))
    shape = len(theta), ram.size, ram.size
    return Implied(total.reshape(shape), covariance.reshape(shape), mean)


@kernel
def are_proper(cells: np.ndarray, size: int, theta: Floats) -> Bools:
    """Say for each fit whether its S is semidefinite."""
    proper = np.empty(len(theta), np.bool_)
    for r in range(len(theta)):
        residual = np.zeros((size, size))
        for cell in cells:
            if cell.kind == COVARIANCE:
                value = cell.value * (theta[r, cell.parameter] if cell.parameter >= 0 else 1.0)
                residual[cell.a, cell.b] = residual[cell.b, cell.a] = value
        proper[r] = is_semidefinite(residual)
    return proper
