"""Z'U, which links the effects of the first grouping to those of the others, and products with it.

Only its entries that are not zero are kept. Where many are, as in a full crossing, it is a dense
matrix, padded with units and effects that have no rows and so change nothing.
Derivation: docs/methods/mixed.md, "Cross-products".
"""

from typing import NamedTuple

import numpy as np

from simstudy.core import Floats, Ints
from simstudy.engines.mixed.gaussian.blocks import Blocks, unsigned
from simstudy.engines.mixed.gaussian.cells import Cells
from simstudy.engines.mixed.gaussian.reduction import arrange
from simstudy.numerics.compiled import helper, helper_in_place
from simstudy.numerics.simd.lanes import WIDTH, clear
from simstudy.numerics.simd.padded import add, add_matrix_product, dot, padded
from simstudy.numerics.simd.views import view

DENSE = 0.25  # the share of entries from which whole matrices are quicker


class Links(NamedTuple):
    """The effects of U, and the entries of Z'U in order of Z's units."""

    blocks: Blocks
    unit: Ints  # of each effect of U, or -1 for padding
    is_dense: np.bool_
    owner: Ints  # each entry's unit of Z
    effect: Ints  # and its effect of U
    starts: Ints  # (J + 1,), unit g has the entries starts[g]:starts[g + 1]
    cell_effects: Ints  # (slots of U, cells)
    cell_entries: Ints  # (slots of U, cells)


@helper
def padded_block(blocks: Blocks, unit: Ints) -> tuple[Blocks, Ints]:
    """Return a single block with added effects, which have no slot and no unit."""
    n = padded(len(unit))
    table = np.zeros((7, n), np.int64)
    base, low, high, slot = table[0], table[1], table[2], table[3]
    lead, width, units = table[4], table[5], table[6]
    for u in range(n):
        is_real = u < len(unit)
        base[u] = u * n
        high[u] = n
        slot[u] = blocks.slot[u] if is_real else -1
        lead[u] = blocks.lead[u] if is_real else u
        width[u] = blocks.width[u] if is_real else 1
        units[u] = unit[u] if is_real else -1
    return Blocks(n * n, base, low, high, slot, lead, width), units


@helper
def dense_links(blocks: Blocks, unit: Ints, cells: Cells, first: int, effects: Ints) -> Links:
    count = padded(len(cells.firsts) - 1)
    n = len(unit)
    owner = np.empty(count * n, np.int64)
    effect = np.empty(count * n, np.int64)
    starts = np.zeros(count + 1, np.int64)
    for g in range(count):
        starts[g + 1] = (g + 1) * n
        for u in range(n):
            owner[g * n + u] = g
            effect[g * n + u] = u
    entries = np.empty(effects.shape, np.int64)
    for s in range(len(effects)):
        for cell in range(effects.shape[1]):
            entries[s, cell] = cells.units[first, cell] * n + effects[s, cell]
    return Links(blocks, unit, np.bool_(True), owner, effect, starts, effects, entries)


@helper
def sparse_links(blocks: Blocks, unit: Ints, cells: Cells, effects: Ints) -> Links:
    owner = np.empty(effects.size, np.int64)
    effect = np.empty(effects.size, np.int64)
    starts = np.zeros(len(cells.firsts), np.int64)
    entry = np.zeros(len(unit), np.int64)  # each effect's last, counted from 1
    entries = np.empty(effects.shape, np.int64)
    e = 0
    for g in range(len(starts) - 1):
        for s in range(len(effects)):
            for cell in range(cells.firsts[g], cells.firsts[g + 1]):
                u = effects[s, cell]
                if entry[u] <= starts[g]:
                    owner[e] = g
                    effect[e] = u
                    entry[u] = e + 1
                    e += 1
                entries[s, cell] = entry[u] - 1
        starts[g + 1] = e
    return Links(blocks, unit, np.bool_(False), owner[:e], effect[:e], starts, effects, entries)


@helper
def links_of(
    cells: Cells, counts: Ints, bounds: Ints, first: int, is_linked: bool | None
) -> Links | None:
    """A model of one grouping has None for `is_linked`, and so compiles nothing that concerns U."""
    if is_linked is None:
        return None
    blocks, unit, leads = arrange(cells.units, counts, bounds, first)
    slots = bounds[-1] - (bounds[first + 1] - bounds[first])
    effects = np.empty((slots, cells.units.shape[1]), np.int64)
    n = 0
    for k in range(len(counts)):
        for s in range(0 if k == first else bounds[k + 1] - bounds[k]):
            for cell in range(effects.shape[1]):
                effects[n, cell] = leads[k, cells.units[k, cell]] + s
            n += 1
    is_one_block = 2 * len(unit) > WIDTH and blocks.size == len(unit) ** 2
    if is_one_block and effects.size >= DENSE * counts[first] * padded(len(unit)):
        blocks, unit = padded_block(blocks, unit)
        return dense_links(blocks, unit, cells, first, effects)
    return sparse_links(blocks, unit, cells, effects)


@helper_in_place
def add_outer(links: Links, out: Floats, weight: float, x: Floats, y: Floats) -> None:
    """Add X'Y to a matrix over U, where X and Y have the pattern of Z'U."""
    owner, effect, starts = links.owner, links.effect, links.starts
    if links.is_dense:
        n = len(links.unit)
        shape = len(starts) - 1, n
        add_matrix_product(view(out, 0, (n, n)), weight, view(x, 0, shape).T, view(y, 0, shape))
        return
    for e in range(len(owner)):
        g = unsigned(owner[e])
        row = links.blocks.base[unsigned(effect[e])]
        left = weight * x[e]
        for f in range(unsigned(starts[g]), unsigned(starts[g + unsigned(1)])):
            out[unsigned(row + effect[f])] += left * y[f]


@helper_in_place
def add_collected(links: Links, out: Floats, weight: float, x: Floats, by_unit: Floats) -> None:
    """Add X' times each row of `by_unit` (m, J) to that row of `out` (m, effects)."""
    owner, effect = links.owner, links.effect
    if links.is_dense:
        add_matrix_product(out, weight, by_unit, view(x, 0, (by_unit.shape[1], out.shape[1])))
        return
    for c in range(len(out)):
        for e in range(len(owner)):
            out[c, unsigned(effect[e])] += weight * x[e] * by_unit[c, unsigned(owner[e])]


@helper_in_place
def take_off(links: Links, out: Floats, x: Floats, by_effect: Floats) -> None:
    """Subtract X times each row of `by_effect` (m, effects) from that row of `out` (m, J)."""
    owner, effect = links.owner, links.effect
    if links.is_dense:
        matrix = view(x, 0, (out.shape[1], by_effect.shape[1]))
        for c in range(len(out)):
            for g in range(len(matrix)):
                out[c, g] -= dot(matrix[g], by_effect[c])
        return
    for c in range(len(out)):
        for e in range(len(owner)):
            out[c, unsigned(owner[e])] -= x[e] * by_effect[c, unsigned(effect[e])]


@helper_in_place
def times_matrix(links: Links, out: Floats, x: Floats, matrix: Floats) -> None:
    """Write the entries of X M that are in the pattern of Z'U, for a symmetric M over U."""
    owner, effect, starts = links.owner, links.effect, links.starts
    if links.is_dense:
        n = len(links.unit)
        shape = len(starts) - 1, n
        clear(out)
        add_matrix_product(view(out, 0, shape), 1.0, view(x, 0, shape), view(matrix, 0, (n, n)))
        return
    for e in range(len(owner)):
        g = unsigned(owner[e])
        row = links.blocks.base[unsigned(effect[e])]
        total = 0.0
        for f in range(unsigned(starts[g]), unsigned(starts[g + unsigned(1)])):
            total += matrix[unsigned(row + effect[f])] * x[f]
        out[e] = total


@helper_in_place
def take_off_products(links: Links, out: Floats, x: Floats, y: Floats) -> None:
    """Subtract from each unit's number the sum of x y over its entries."""
    if links.is_dense:
        shape = len(out), len(links.unit)
        left, right = view(x, 0, shape), view(y, 0, shape)
        for g in range(len(out)):
            out[g] -= dot(left[g], right[g])
        return
    for e in range(len(links.owner)):
        out[unsigned(links.owner[e])] -= x[e] * y[e]


@helper_in_place
def add_scaled(links: Links, out: Floats, weight: float, by_unit: Floats, x: Floats) -> None:
    """Add a multiple of X, with each unit's entries times its number."""
    if links.is_dense:
        shape = len(by_unit), len(links.unit)
        target, source = view(out, 0, shape), view(x, 0, shape)
        for g in range(len(by_unit)):
            add(target[g], weight * by_unit[g], source[g])
        return
    for e in range(len(links.owner)):
        out[e] += weight * by_unit[unsigned(links.owner[e])] * x[e]
