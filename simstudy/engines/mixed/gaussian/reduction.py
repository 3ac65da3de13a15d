"""The steps that make a data set ready to be reduced, in any family, and the faults that they find.

Columns are orthonormalised, so that no later step loses digits to their origins. Z holds the
effects of the first grouping, and U those of the others. Units of U that no unit of Z links fall
into separate blocks, so a three-level model has a tiny block for each top unit and a crossed one
has a single block. Derivation: docs/methods/mixed.md, "Cross-products".
"""

import math
from enum import IntEnum
from typing import Any, NamedTuple

import numpy as np

from simstudy.core import Bools, Floats, Ints
from simstudy.engines.mixed.gaussian.blocks import Blocks
from simstudy.engines.mixed.model.sample import Matrices
from simstudy.engines.mixed.model.structure import Plan
from simstudy.numerics.compiled import helper, helper_in_place
from simstudy.numerics.simd.lanes import SHIFT, WIDTH, read, write
from simstudy.numerics.simd.padded import long_dot, sum_of

COLLINEAR = 1e-9  # the part of a column's length that must be its own
MAX_LINKED = 6000  # effects of U in one block


class Fault(IntEnum):
    none = 0
    few_rows = 1
    one_unit = 2  # the culprit is a grouping
    fixed = 3  # a column of C
    random = 4  # a slot
    too_large = 5
    dispersion = 6  # the culprit counts from the constant
    too_dense = 7


class Facts(NamedTuple):
    """What the estimates of R data sets need beside the likelihood."""

    fault: Ints
    culprit: Ints
    fixed_root: Floats  # (R, m, m), upper triangular: C is the reduced columns times this
    random_root: Floats  # (R, Q, Q), likewise for the slots
    means: Floats  # (R, Q), of the slots' orthogonal columns
    inside: Bools  # (R, K, K), whether each unit of grouping k lies in one unit of grouping n

    @classmethod
    def blank(cls, data: Matrices) -> "Facts":
        k, count = data.counts.shape
        m = len(data.fixed)
        q = len(data.random)
        roots = np.zeros((count, m, m)), np.zeros((count, q, q))
        fault, culprit = np.zeros((2, count), np.int64)
        inside = np.ones((count, k, k), bool)
        return cls(fault, culprit, *roots, np.zeros((count, q)), inside)


@helper
def gather(values: Floats, places: Ints, start: int, rows: int) -> Floats:
    out = np.empty((len(places), rows))
    for c in range(len(places)):
        source = values[places[c], start : start + rows]
        for t in range(rows):
            out[c, t] = source[t] if places[c] >= 0 else 1.0
    return out


@helper_in_place
def mix(a: float, x: Floats, b: float, y: Floats) -> None:
    """Replace x, of any length, by a x + b y. A compact kernel would not vectorise a plain loop."""
    for cell in range(len(x) >> SHIFT):
        write(x, cell, a * read(x, cell) + b * read(y, cell))
    for t in range(len(x) & -WIDTH, len(x)):
        x[t] = a * x[t] + b * y[t]


@helper_in_place
def orthonormalise(columns: Floats, start: int, stop: int, root: Floats) -> int:
    """Apply Gram and Schmidt's method to some columns; return one that is dependent, or -1."""
    for c in range(start, stop):
        removed = 0.0
        for d in range(start, c):
            root[d, c] = long_dot(columns[d], columns[c])
            mix(1.0, columns[c], -root[d, c], columns[d])
            removed += root[d, c] ** 2
        root[c, c] = math.sqrt(long_dot(columns[c], columns[c]))
        if not COLLINEAR * math.sqrt(removed) < root[c, c] < math.inf:
            return c
        mix(1 / root[c, c], columns[c], 0.0, columns[c])
    return -1


@helper
def sort_by(keys: Ints, count: int) -> tuple[Ints, Ints]:
    """Return the order of keys below `count`, and where each key starts in it."""
    starts, order = np.zeros(count + 2, np.int64), np.empty(len(keys), np.int64)
    for key in keys:
        starts[key + 2] += 1
    for key in range(count):
        starts[key + 2] += starts[key + 1]
    for t in range(len(keys)):
        order[starts[keys[t] + 1]] = t
        starts[keys[t] + 1] += 1
    return order, starts


@helper_in_place
def largest_grouping(counts: Ints, bounds: Ints) -> int:
    first = most = 0
    for k in range(len(counts)):
        if counts[k] * (bounds[k + 1] - bounds[k]) > most:
            first, most = k, counts[k] * (bounds[k + 1] - bounds[k])
    return first


@helper_in_place
def representative(parent: Ints, u: int) -> int:
    while parent[u] != u:
        parent[u] = parent[parent[u]]
        u = parent[u]
    return u


@helper
def arrange(units: Ints, counts: Ints, bounds: Ints, first: int) -> tuple[Blocks, Ints, Ints]:
    """Put the effects of U in blocks; return these, each effect's unit and each unit's lead."""
    most = counts.max()
    groupings = len(counts)
    parent, effects = np.arange(groupings * most), 0  # unit g of grouping k is k * most + g
    for k in range(groupings):
        if k != first:
            effects += counts[k] * (bounds[k + 1] - bounds[k])
            for t in range(units.shape[1]):
                if (
                    t == 0
                    or units[k, t] != units[k, t - 1]
                    or units[first, t] != units[first, t - 1]
                ):
                    linked = representative(parent, k * most + units[k, t])
                    parent[representative(parent, first * most + units[first, t])] = linked
    for node in range(len(parent)):
        parent[node] = representative(parent, node)
    order, starts = sort_by(parent, len(parent))
    table, leads = np.empty((7, effects), np.int64), np.zeros((groupings, most), np.int64)
    base, low, high, slot = table[0], table[1], table[2], table[3]
    lead, width, unit = table[4], table[5], table[6]
    u = size = 0
    for block in range(len(parent)):
        begin = u
        for place in range(starts[block], starts[block + 1]):
            k, g = order[place] // most, order[place] % most
            if k != first and g < counts[k]:
                leads[k, g] = u
                for s in range(bounds[k], bounds[k + 1]):
                    slot[u], unit[u] = s, g
                    lead[u], width[u] = leads[k, g], bounds[k + 1] - bounds[k]
                    u += 1
        for v in range(begin, u):
            base[v] = size - begin
            low[v] = begin
            high[v] = u
            size += u - begin
    return Blocks(size, base, low, high, slot, lead, width), unit, leads


@helper
def mark_nesting(units: Ints, counts: Ints, inside: Bools) -> None:
    """Say which groupings lie in which, from rows or cells in any order."""
    for k in range(len(counts)):
        for n in range(len(counts)):
            inside[k, n] = counts[k] >= counts[n]
            if k != n and inside[k, n]:
                container = np.full(counts[k], -1)
                for t in range(units.shape[1]):
                    if 0 <= container[units[k, t]] != units[n, t]:
                        inside[k, n] = False
                        break
                    container[units[k, t]] = units[n, t]


@helper_in_place
def lack_of_data(rows: int, columns: int, counts: Ints) -> Any:
    if rows <= columns:
        return Fault.few_rows.value, 0
    for k in range(len(counts)):
        if counts[k] < 2:
            return Fault.one_unit.value, k
    return Fault.none.value, 0


@helper_in_place
def standardise_slots(z: Floats, rows: int, counts: Ints, plan: Plan, facts: Facts, r: int) -> Any:
    """Give the slots cross-products of I, on average over so many units or rows."""
    root = facts.random_root[r]
    for b in range(len(plan.blocks) - 1):
        culprit = orthonormalise(z, plan.blocks[b], plan.blocks[b + 1], root)
        if culprit >= 0:
            return Fault.random.value, culprit
    for k in range(len(counts)):
        for s in range(plan.bounds[k], plan.bounds[k + 1]):
            mix(math.sqrt(counts[k]), z[s], 0.0, z[s])
            mix(1 / math.sqrt(counts[k]), root[s], 0.0, root[s])
            facts.means[r, s] = sum_of(z[s]) / rows
    return Fault.none.value, 0


@helper_in_place
def standardise(c: Floats, z: Floats, counts: Ints, plan: Plan, facts: Facts, r: int) -> Any:
    """Make C orthonormal and standardise the slots; return any fault, and its culprit."""
    fault, culprit = lack_of_data(c.shape[1], len(c), counts)
    if fault:
        return fault, culprit
    culprit = orthonormalise(c, 0, len(c), facts.fixed_root[r])
    if culprit >= 0:
        return Fault.fixed.value, culprit
    return standardise_slots(z, c.shape[1], counts, plan, facts, r)
