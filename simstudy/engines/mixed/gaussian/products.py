"""Reduce each data set to the cross-products that the likelihood needs.

C is the fixed columns and the outcome, Z the effects of the first grouping (the one with the
most), and U those of the others. Units, effects and entries are padded with zeros to whole vectors.
Derivation: docs/methods/mixed.md, "Cross-products".
"""

from typing import Any, NamedTuple

import numpy as np
from numba.typed import List

from simstudy.core import Floats, Ints
from simstudy.engines.mixed.gaussian.cells import (
    Cells,
    add_by_cell,
    cells_of,
    gather_sorted,
    sum_by_unit,
)
from simstudy.engines.mixed.gaussian.links import Links, links_of
from simstudy.engines.mixed.gaussian.reduction import (
    MAX_LINKED,
    Facts,
    Fault,
    lack_of_data,
    largest_grouping,
    mark_nesting,
    orthonormalise,
    standardise_slots,
)
from simstudy.engines.mixed.model.sample import Matrices
from simstudy.engines.mixed.model.structure import Plan
from simstudy.numerics.compiled import compact_kernel, helper, helper_in_place, helper_making_arrays
from simstudy.numerics.linalg.dense import cholesky
from simstudy.numerics.simd.lanes import clear, unfilled_numbers
from simstudy.numerics.simd.padded import assign, long_dot, padded
from simstudy.numerics.simd.views import room, view

OWN_SHARE = 0.02  # of a column's sum of squares, below which C is orthonormalised
TINY = 1e-100  # and likewise for the size of that part


class Shape(NamedTuple):
    first: int  # the first slot of Z
    q: int  # its slots
    m: int  # the columns of C
    units: int  # J
    entries: int  # of Z'U
    effects: int  # of U
    size: int  # of a matrix over U


class Products(NamedTuple):
    """The blocks of [Z U C]' A [Z U C], for some matrix A that links no two units of Z."""

    flat: Floats  # the memory of all the others
    zz: Floats  # (q, q, J)
    zc: Floats  # (q, m, J)
    zu: Floats  # (q, entries)
    uu: Floats  # flat, as Blocks lays it out
    uc: Floats  # (m, effects)
    cc: Floats  # (m, m), the lower triangle


class Reduced(NamedTuple):
    rows: int
    shape: Shape
    links: Links | None
    products: Floats  # flat


@helper
def products_of(shape: Shape) -> Products:
    """Return room for products."""
    q, m = shape.q, shape.m
    zc = q * q * shape.units
    zu = zc + q * m * shape.units
    uc = zu + q * shape.entries
    uu = uc + m * shape.effects
    cc = uu + shape.size
    flat = unfilled_numbers(padded(cc + m * m))
    return Products(
        flat,
        view(flat, 0, (q, q, shape.units)),
        view(flat, zc, (q, m, shape.units)),
        view(flat, zu, (q, shape.entries)),
        view(flat, uu, (shape.size,)),
        view(flat, uc, (m, shape.effects)),
        view(flat, cc, (m, m)),
    )


@helper_in_place
def shape_of(links: Links | None, bounds: Ints, first: int, m: int, count: int) -> Shape:
    entries = effects = size = 0
    if links is not None:
        entries = padded(len(links.owner))
        effects = padded(len(links.unit))
        size = links.blocks.size
    q = bounds[first + 1] - bounds[first]
    return Shape(bounds[first], q, m, padded(count), entries, effects, size)


@helper_in_place
def sum_fixed(c: Floats, cc: Floats, roots: Floats, r: int) -> int:
    """Write C'C, and the root that gives C back; return a column that is dependent, or -1.

    Columns that are far from dependent lose no digits as they are. Others are orthonormalised.
    """
    root = roots[r]
    for d in range(len(c)):
        for k in range(d + 1):
            root[d, k] = cc[d, k] = long_dot(c[d], c[k])
    is_sound = cholesky(root) > TINY
    for d in range(len(c)):
        is_sound &= root[d, d] ** 2 > OWN_SHARE * cc[d, d]
        for k in range(d + 1):
            root[d, k] = 1.0 * (k == d)
    if is_sound:
        return -1
    culprit = orthonormalise(c, 0, len(c), root)
    for d in range(len(c)):
        for k in range(d + 1):
            cc[d, k] = long_dot(c[d], c[k])
    return culprit


@helper_making_arrays
def sum_among_random(
    links: Links | None, cells: Cells, z: Floats, first: int, out: Products
) -> None:
    """Write the products of Z and U with each other, where `out` holds zeros."""
    for i in range(len(out.zz)):
        for k in range(i + 1):
            sum_by_unit(out.zz[i, k], cells, z[first + i], z[first + k])
            assign(out.zz[k, i], 1.0, out.zz[i, k])
    if links is None:
        return
    effects = links.cell_effects
    base, slot = links.blocks.base, links.blocks.slot
    places = np.empty(effects.shape[1], np.int64)
    for s in range(len(effects)):
        column = z[slot[effects[s, 0]]]
        for i in range(len(out.zu)):
            add_by_cell(out.zu[i], links.cell_entries[s], cells.starts, column, z[first + i])
        for k in range(len(effects)):
            for cell in range(len(places)):
                places[cell] = base[np.uint64(effects[s, cell])] + effects[k, cell]
            add_by_cell(out.uu, places, cells.starts, column, z[slot[effects[k, 0]]])


@helper_making_arrays
def sum_with_fixed(
    links: Links | None, cells: Cells, c: Floats, z: Floats, first: int, out: Products
) -> None:
    """Write the products of Z and U with C."""
    for i in range(len(out.zc)):
        for d in range(len(c)):
            sum_by_unit(out.zc[i, d], cells, z[first + i], c[d])
    if links is None:
        return
    clear(out.uc)
    for effects in links.cell_effects:
        for d in range(len(c)):
            add_by_cell(out.uc[d], effects, cells.starts, z[links.blocks.slot[effects[0]]], c[d])


@compact_kernel
def reduce_all(data: Matrices, plan: Plan, facts: Facts, is_linked: bool | None) -> Any:
    """Return a list of the Reduced data sets that have no fault, and fill in `facts`."""
    reduced = List()
    m = len(data.fixed)
    slots = len(data.random)
    only_intercepts = True
    for place in data.random:
        only_intercepts &= place < 0
    end = 0
    while end < len(facts.fault):
        begin = end
        end = begin + 1 if data.units.shape[1] == data.offsets[-1] else len(facts.fault)
        rows = data.offsets[begin + 1] - data.offsets[begin]
        counts = data.counts[:, begin]
        fault, culprit = lack_of_data(rows, m, counts)
        for r in range(begin, end):
            facts.fault[r], facts.culprit[r] = fault, culprit
        if fault:
            continue
        first = largest_grouping(counts, plan.bounds)
        cells = cells_of(data, begin, first)
        links = links_of(cells, counts, plan.bounds, first, is_linked)
        shape = shape_of(links, plan.bounds, first, m, counts[first])
        if shape.size > MAX_LINKED**2:
            for r in range(begin, end):
                facts.fault[r] = Fault.too_large.value
            continue
        mark_nesting(cells.units, counts, facts.inside[begin])
        products = products_of(shape)
        c = room(m, padded(rows))
        z = room(slots, padded(rows))
        is_known = False  # whether z and its products are those of the last data set
        for r in range(begin, end):
            for k in range(len(counts)):
                for n in range(len(counts)):
                    facts.inside[r, k, n] = facts.inside[begin, k, n]
            if is_known:
                for s in range(slots):
                    facts.random_root[r, s, s] = facts.random_root[begin, s, s]
                    facts.means[r, s] = facts.means[begin, s]
            else:
                clear(products.flat)
                gather_sorted(data.values, data.random, data.offsets[r], cells, z)
                fault, culprit = standardise_slots(z, rows, counts, plan, facts, r)
                sum_among_random(links, cells, z, shape.first, products)
                is_known = only_intercepts
            gather_sorted(data.values, data.fixed, data.offsets[r], cells, c)
            dependent = sum_fixed(c, products.cc, facts.fixed_root, r)
            facts.fault[r] = fault if dependent < 0 else Fault.fixed.value
            facts.culprit[r] = culprit if dependent < 0 else dependent
            if not facts.fault[r]:
                sum_with_fixed(links, cells, c, z, shape.first, products)
                reduced.append(Reduced(rows, shape, links, products.flat.copy()))
    return reduced
