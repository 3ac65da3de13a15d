"""Lay out a data set so that eight units of its first grouping advance at once.

The first grouping is the one with the most effects. Its units are sorted by size and taken in
bundles of eight, one in each lane, and padded to the longest with rows of no trials. Rows of a unit
that have the same predictors are merged first. The other groupings' effects fall into the blocks
of the linear model. A link joins a bundle to one of these effects that its rows have.
Derivation: docs/methods/generalised.md, "The modes".
"""

from typing import Any, NamedTuple

import numpy as np

from simstudy.core import Floats, Ints
from simstudy.engines.mixed.gaussian.blocks import Blocks
from simstudy.engines.mixed.gaussian.reduction import sort_by
from simstudy.models.formula.numbering import SPREAD
from simstudy.numerics.compiled import helper, helper_in_place
from simstudy.numerics.linalg.vectors import add
from simstudy.numerics.simd.lanes import WIDTH, Lanes, matrix, put, splat
from simstudy.numerics.simd.special import total

REMEMBERED = 10  # bits of the table of recent rows. A row that it has lost is merely not merged


class Others(NamedTuple):
    """The effects of all groupings but the first."""

    slots: Ints  # (S,)
    blocks: Blocks
    unit: Ints  # of each effect
    effects: Any  # (S, places), each row's
    links: Any  # (S, places), each row's link and lane, as link * WIDTH + lane
    linked: Any  # each link's effect, rising within a bundle
    starts: Ints  # bundle b has the links starts[b]:starts[b + 1]


class Layout(NamedTuple):
    """Where the rows are. A place counts through the lanes of all bundles."""

    starts: Ints  # bundle b is the vectors starts[b]:starts[b + 1]
    members: Ints  # the unit in each lane of each bundle, or -1
    place: Ints  # of each row of the data
    source: Ints  # a row that each place holds; for padding, -1 minus a row of its bundle


@helper_in_place
def summed(a: Lanes) -> float:
    sums = splat(0.0)
    for t in range(len(a)):
        sums += a[t]
    return float(total(sums))


@helper_in_place
def inner(a: Lanes, b: Lanes) -> float:
    products = splat(0.0)
    for t in range(len(a)):
        products += a[t] * b[t]
    return float(total(products))


@helper_in_place
def _are_alike(columns: Floats, units: Ints, row: int, other: int) -> bool:
    alike = True
    for c in range(len(columns)):
        alike &= columns[c, row] == columns[c, other]
    for k in range(len(units)):
        alike &= units[k, row] == units[k, other]
    return alike


@helper
def first_alike(columns: Floats, units: Ints) -> Ints:
    """Return for each row an earlier one with the same columns and units, or itself."""
    keys = np.zeros(columns.shape[1])
    for c in range(len(columns)):
        add(keys, 1 / (c + np.pi), columns[c])
    for k in range(len(units)):
        for row in range(len(keys)):
            keys[row] += units[k, row] / (k + np.e)
    bits = keys.view(np.uint64)
    recent = np.zeros(1 << REMEMBERED, np.uint32)
    firsts = np.empty(len(keys), np.int64)
    for row in range(len(keys)):
        cell = (bits[row] * SPREAD) >> np.uint64(64 - REMEMBERED)
        other = recent[cell]
        if bits[other] == bits[row] and _are_alike(columns, units, row, other):
            firsts[row] = other
        else:
            firsts[row] = row
            recent[cell] = row
    return firsts


@helper
def lay_out(firsts: Ints, units: Ints, count: int) -> Layout:
    """Place the rows that are their own `firsts`, given their units of the first grouping."""
    sizes = np.zeros(count, np.int64)
    for row in range(len(firsts)):
        sizes[np.uint64(units[row])] += firsts[row] == row
    order = sort_by(sizes, sizes.max() + 1)[0]
    bundles = (count + WIDTH - 1) // WIDTH
    starts = np.zeros(bundles + 1, np.int64)
    members = np.full(bundles * WIDTH, -1)
    following = np.empty(count, np.int64)  # each unit's next free place
    for rank in range(count):
        unit = order[count - 1 - rank]
        bundle, lane = divmod(rank, WIDTH)
        if lane == 0:
            starts[bundle + 1] = starts[bundle] + sizes[unit]
        members[rank] = unit
        following[unit] = starts[bundle] * WIDTH + lane
    place = np.empty(len(firsts), np.int64)
    source = np.full(starts[bundles] * WIDTH, -1)
    for row in range(len(firsts)):
        if firsts[row] == row:
            unit = np.uint64(units[row])
            place[row] = following[unit]
            source[np.uint64(following[unit])] = row
            following[unit] += WIDTH
        else:
            place[row] = place[firsts[row]]
    for spot in range(len(source)):
        if source[spot] < 0:  # the first lane is the longest, so it is never padded
            source[spot] = -1 - source[spot - spot % WIDTH]
    return Layout(starts, members, place, source)


@helper_in_place
def row_at(layout: Layout, place: int) -> int:
    """Return a row of the data whose units a place has."""
    return int(max(layout.source[place], -1 - layout.source[place]))


@helper
def in_lanes(columns: Floats, layout: Layout) -> Lanes:
    out = matrix(len(columns), layout.starts[-1])
    for c in range(len(columns)):
        column = out[c]
        for place in range(len(layout.source)):
            if layout.source[place] >= 0:
                put(column, 0, place, columns[c, np.uint64(layout.source[place])])
    return out


@helper
def link_others(
    layout: Layout, units: Ints, bounds: Ints, first: int, arranged: tuple[Blocks, Ints, Ints]
) -> Others:
    blocks, unit, leads = arranged
    places = len(layout.source)
    count = bounds[-1] - (bounds[first + 1] - bounds[first]) if len(units) else 0
    slots = np.empty(count, np.int64)
    effects = np.empty((count, places), np.uint32)
    s = 0
    for k in range(len(units)):
        for slot in range(bounds[k], bounds[k if k == first else k + 1]):
            slots[s] = slot
            for place in range(places):
                effects[s, place] = leads[k, units[k, row_at(layout, place)]] + slot - bounds[k]
            s += 1

    links = np.empty((count, places), np.uint32)
    linked = np.empty(count * places, np.uint32)
    starts = np.zeros(len(layout.starts), np.int64)
    link_of = np.full(len(unit), -1)
    for b in range(len(starts) - 1):
        own = range(layout.starts[b] * WIDTH, layout.starts[b + 1] * WIDTH)
        link = starts[b]
        least = len(unit)
        most = -1
        for s in range(count):
            for place in own:
                link_of[effects[s, place]] = link
                least = min(least, int(effects[s, place]))
                most = max(most, int(effects[s, place]))
        for effect in range(least, most + 1):
            if link_of[effect] == starts[b]:
                linked[link] = effect
                link_of[effect] = link
                link += 1
        starts[b + 1] = link
        for s in range(count):
            for place in own:
                links[s, place] = link_of[effects[s, place]] * WIDTH + place % WIDTH
    return Others(slots, blocks, unit, effects, links, linked[: starts[-1]], starts)
