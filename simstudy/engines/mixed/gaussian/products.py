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
    end_of_alike,
    gather_sorted,
    sum_by_unit,
)
from simstudy.engines.mixed.gaussian.links import Links, links_of
from simstudy.engines.mixed.gaussian.reduction import (
    MAX_LINKED,
    Facts,
    Fault,
    lack_of_data,
    mark_nesting,
    standardise,
)
from simstudy.engines.mixed.model.sample import Matrices
from simstudy.engines.mixed.model.structure import Plan
from simstudy.numerics.compiled import helper, helper_in_place, helper_making_arrays, kernel
from simstudy.numerics.simd.padded import clear, long_dot, padded, unfilled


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
    flat = unfilled(padded(cc + m * m))
    return Products(
        flat,
        flat[:zc].reshape((q, q, shape.units)),
        flat[zc:zu].reshape((q, m, shape.units)),
        flat[zu:uc].reshape((q, shape.entries)),
        flat[uu:cc],
        flat[uc:uu].reshape((m, shape.effects)),
        flat[cc : cc + m * m].reshape((m, m)),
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
def largest_grouping(counts: Ints, bounds: Ints) -> int:
    first = most = 0
    for k in range(len(counts)):
        if counts[k] * (bounds[k + 1] - bounds[k]) > most:
            first, most = k, counts[k] * (bounds[k + 1] - bounds[k])
    return first


@helper_making_arrays
def add_linked(links: Links, starts: Ints, c: Floats, z: Floats, first: int, out: Products) -> None:
    effects = links.cell_effects
    blocks = links.blocks
    places = np.empty(effects.shape[1], np.int64)
    for s in range(len(effects)):
        column = z[blocks.slot[effects[s, 0]]]
        for i in range(len(out.zu)):
            add_by_cell(out.zu[i], links.cell_entries[s], starts, column, z[first + i])
        for d in range(len(c)):
            add_by_cell(out.uc[d], effects[s], starts, column, c[d])
        for k in range(len(effects)):
            for cell in range(len(places)):
                places[cell] = blocks.base[np.uint64(effects[s, cell])] + effects[k, cell]
            add_by_cell(out.uu, places, starts, column, z[blocks.slot[effects[k, 0]]])


@helper_in_place
def sum_products(
    links: Links | None, cells: Cells, c: Floats, z: Floats, first: int, out: Products
) -> None:
    """Sum over the rows."""
    clear(out.flat)
    for i in range(len(out.zz)):
        for k in range(len(out.zz)):
            sum_by_unit(out.zz[i, k], cells, z[first + i], z[first + k])
        for d in range(len(c)):
            sum_by_unit(out.zc[i, d], cells, z[first + i], c[d])
    for d in range(len(c)):
        for k in range(d + 1):
            out.cc[d, k] = long_dot(c[d], c[k])
    if links is not None:
        add_linked(links, cells.starts, c, z, first, out)


@kernel
def reduce_all(data: Matrices, plan: Plan, facts: Facts, is_linked: bool | None) -> Any:
    """Return a list of the Reduced data sets that have no fault, and fill in `facts`."""
    reduced = List()
    m = len(data.fixed)
    slots = len(data.random)
    end = 0
    while end < len(facts.fault):
        begin = end
        end = end_of_alike(data, begin)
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
        c = unfilled(m * padded(rows)).reshape((m, padded(rows)))
        z = unfilled(slots * padded(rows)).reshape((slots, padded(rows)))
        for r in range(begin, end):
            for k in range(len(counts)):
                for n in range(len(counts)):
                    facts.inside[r, k, n] = facts.inside[begin, k, n]
            gather_sorted(data.values, data.fixed, data.offsets[r], cells, c)
            gather_sorted(data.values, data.random, data.offsets[r], cells, z)
            facts.fault[r], facts.culprit[r] = standardise(c, z, rows, counts, plan, facts, r)
            if not facts.fault[r]:
                sum_products(links, cells, c, z, shape.first, products)
                reduced.append(Reduced(rows, shape, links, products.flat.copy()))
    return reduced
