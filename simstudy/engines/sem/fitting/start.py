"""Start values from the data: one principal axis per factor, taken in turn.

See docs/methods/sem.md, "The search".
"""

import math
from collections.abc import Sequence
from functools import lru_cache
from typing import NamedTuple

import numpy as np

from simstudy.core import Floats, Ints
from simstudy.engines.sem.model.structure import Structure
from simstudy.engines.sem.observed.sample import Targets
from simstudy.models.lavaan.ram import COVARIANCE, PATH, Ram, variables
from simstudy.models.lavaan.syntax.table import Table
from simstudy.models.order import ordered
from simstudy.numerics.compiled import compact_kernel, helper_in_place
from simstudy.numerics.linalg.principal_axis import principal_axis


class Factors(NamedTuple):
    """The loadings of one level, by factor. A factor comes after any that indicate it."""

    offsets: Ints  # factor i has the loadings cells[offsets[i]:offsets[i + 1]]
    cells: Ints  # places in Ram.cells
    variance: Ints  # the place of each factor's variance, -1 if that is fixed at 0


@helper_in_place
def current(cell: np.record, theta: Floats) -> float:
    """Return a cell's value, or NaN if it has none yet."""
    return theta[cell.parameter] if cell.parameter >= 0 else cell.value


@helper_in_place
def offer(cell: np.record, theta: Floats, value: float) -> None:
    if math.isnan(current(cell, theta)):
        theta[cell.parameter] = value


@helper_in_place
def start_factor(
    ram: Ram,
    loadings: Ints,
    variance: int,
    whole: Floats,
    rest: Floats,
    unit: Floats,
    theta: Floats,
    items: Ints,
    room: Floats,
) -> None:
    """Start one factor from `rest`, the covariances that earlier factors left, and update them.

    `whole` gains the factor's covariances with all variables, and `unit` its typical size. `items`
    and `room` are only worked in.
    """
    k, factor = len(loadings), ram.cells[loadings[0]].b
    given, axis, product, block = room[0], room[1], room[2], room[3 : 3 + k, :k]
    for i in range(k):
        items[i] = ram.cells[loadings[i]].a
        given[i] = current(ram.cells[loadings[i]], theta) / unit[items[i]]
    trace = 0.0
    for i in range(k):
        for j in range(k):
            block[i, j] = rest[items[i], items[j]] / (unit[items[i]] * unit[items[j]])
        trace += whole[items[i], items[i]] / unit[items[i]] ** 2
    floor = 0.02 * trace / k
    principal_axis(block, floor, axis, product)

    along = length = 0.0
    for i in range(k):
        if not math.isnan(given[i]):
            along, length = along + axis[i] * given[i], length + given[i] ** 2
    phi = current(ram.cells[variance], theta) if variance >= 0 else 0.0
    if length > 0:
        sd = math.copysign(math.sqrt(max(along**2 / length, floor / k) / length), along)
    else:
        sd = math.sqrt(phi) if phi > 0 else 1.0
    phi = phi if phi > 0 else sd * sd

    length = 0.0
    for i in range(k):
        offer(ram.cells[loadings[i]], theta, axis[i] / sd * unit[items[i]])
        given[i] = current(ram.cells[loadings[i]], theta) / unit[items[i]]
        length += given[i] ** 2
    for i in range(k):
        for j in range(k):
            rest[items[i], items[j]] -= phi * given[i] * given[j] * unit[items[i]] * unit[items[j]]
    for v in range(ram.size):
        total = 0.0
        for i in range(k):
            total += given[i] / unit[items[i]] * whole[items[i], v] / max(length, 1e-300)
        whole[factor, v] = whole[v, factor] = rest[factor, v] = rest[v, factor] = total
    whole[factor, factor] = rest[factor, factor] = phi
    unit[factor] = math.sqrt(phi)


@compact_kernel
def start_level(
    ram: Ram, factors: Factors, target: Floats, units: Floats, covary: Floats, theta: Floats
) -> None:
    """Fill the NaNs of theta (R, q) that are this level's paths and covariances.

    `target` (R, p, p) is positive definite, and `units` (R, p) are the items' SDs. A covariance
    starts at its sample value times its cell's entry in `covary`.
    """
    p = target.shape[1]
    whole, rest = np.empty((ram.size, ram.size)), np.empty((ram.size, ram.size))
    unit, items = np.empty(ram.size), np.empty(ram.size, np.int64)
    room = np.empty((ram.size + 3, ram.size))
    for r in range(len(theta)):
        for i in range(ram.size):
            unit[i] = units[r, i] if i < p else 1.0
            for k in range(ram.size):
                whole[i, k] = rest[i, k] = target[r, i, k] if max(i, k) < p else 0.0
        for i in range(len(factors.variance)):
            loadings = factors.cells[factors.offsets[i] : factors.offsets[i + 1]]
            start_factor(
                ram, loadings, factors.variance[i], whole, rest, unit, theta[r], items, room
            )
        for i in range(len(ram.cells)):
            cell = ram.cells[i]
            a, b = cell.a, cell.b
            if cell.kind == PATH:
                offer(cell, theta[r], 0.0)
            elif cell.kind == COVARIANCE and a == b:
                offer(cell, theta[r], max(rest[a, a], 0.02 * whole[a, a]))
            elif cell.kind == COVARIANCE:
                limit = math.sqrt(whole[a, a] * whole[b, b])
                offer(cell, theta[r], covary[i] * min(max(whole[a, b], -limit), limit))


def start_covariances(
    structure: Structure,
    targets: Sequence[Targets],
    sets: Ints,
    covary: float,
    theta: Floats,
) -> None:
    """Fill the NaNs of theta that are paths and covariances, from each group's `targets`."""
    for levels, plans, (matrices, units) in zip(
        structure.levels, _plans(structure), targets, strict=True
    ):
        for ram, (factors, shares), target in zip(levels, plans, matrices, strict=True):
            start_level(ram, factors, target[sets], units[sets], covary * shares, theta)


@lru_cache(maxsize=256)
def _plans(structure: Structure) -> list[list[tuple[Factors, Floats]]]:
    p = len(structure.items)
    return [
        [
            (factors_of(table, structure.items, level, ram), _covariance_shares(ram, p))
            for level, ram in enumerate(levels, 1)
        ]
        for table, levels in zip(structure.table.groups.values(), structure.levels, strict=True)
    ]


def _covariance_shares(level: Ram, p: int) -> Floats:
    """How much of its sample value each covariance starts with: none if it is of residuals."""
    a, b = level.cells["a"], level.cells["b"]
    predicted = np.zeros(level.size, bool)
    predicted[a[level.cells["kind"] == PATH]] = True
    return np.where(predicted[a] | predicted[b], 0.0, np.where(np.maximum(a, b) < p, 1.0, 0.8))


def factor_order(block: Table) -> list[str]:
    """Return one level's factors, each after those that indicate it."""
    nested = [r for r in block.rows if r.op == "=~" and r.rhs in block.latent and r.rhs != r.lhs]
    below = {factor: [r.rhs for r in nested if r.lhs == factor] for factor in block.latent}
    return list(ordered(below, "the factors {} indicate each other. Remove a loading."))


def factors_of(table: Table, items: tuple[str, ...], level: int, ram: Ram) -> Factors:
    place = variables(table, items, level)
    position = {cell[:3]: i for i, cell in enumerate(ram.cells.tolist())}
    rows = [row for row in table.at(level).rows if row.op == "=~" and row.value != 0]
    loadings, variances = [], []
    for name in factor_order(table.at(level)):
        f = place[name]
        if own := [position[PATH, place[row.rhs], f] for row in rows if row.lhs == name]:
            loadings.append(own)
            variances.append(position.get((COVARIANCE, f, f), -1))
    return Factors(
        np.cumsum([0, *map(len, loadings)]),
        np.array([cell for own in loadings for cell in own], dtype=np.int64),
        np.array(variances, dtype=np.int64),
    )
