"""How a data set's rows lie in its units. Data sets that agree in this share all that follows.

Derivation: docs/methods/mixed.md, "Cross-products".
"""

from typing import NamedTuple

import numpy as np

from simstudy.core import Floats, Ints
from simstudy.engines.mixed.gaussian.reduction import sort_by
from simstudy.engines.mixed.model.sample import Matrices
from simstudy.numerics.compiled import helper, helper_in_place
from simstudy.numerics.simd.lanes import WIDTH, splat, write_from
from simstudy.numerics.simd.padded import dot_from, read_some


class Cells(NamedTuple):
    """The runs of rows that share all their units, sorted by their units of Z."""

    units: Ints  # (K, cells)
    starts: Ints  # (cells + 1,), in the sorted rows
    firsts: Ints  # (J + 1,), unit g of Z has the cells firsts[g]:firsts[g + 1]
    order: Ints  # of the rows, or empty if they are in order


@helper
def runs_of(units: Ints, start: int, rows: int) -> Ints:
    """Return where each run of rows with the same units begins, and then the end of the last."""
    changes = np.zeros(rows, np.bool_)
    for k in range(len(units)):
        before = units[k, start : start + rows]
        after = before[1:]
        for t in range(len(after)):
            changes[t] |= after[t] != before[t]
    changes[-1] = True
    begins = np.empty(rows + 1, np.int64)
    begins[0] = 0
    count = np.uint64(1)
    for t in range(rows):
        begins[count] = t + 1
        count += np.uint64(changes[t])
    return begins[:count]


@helper
def cells_of(data: Matrices, r: int, first: int) -> Cells:
    """Sort a data set's rows by the units of the grouping `first`."""
    start = data.offsets[r]
    begins = runs_of(data.units, start, data.offsets[r + 1] - start)
    count = len(begins) - 1
    keys = np.empty(count, np.int64)
    for run in range(count):
        keys[run] = data.units[first, start + begins[run]]
    runs, firsts = sort_by(keys, data.counts[first, r])
    units = np.empty((len(data.units), count), np.int64)
    starts = np.zeros(count + 1, np.int64)
    is_sorted = True
    for cell, run in enumerate(runs):
        is_sorted &= cell == run
        starts[cell + 1] = starts[cell] + begins[run + 1] - begins[run]
        for k in range(len(units)):
            units[k, cell] = data.units[k, start + begins[run]]
    order = np.empty(0 if is_sorted else starts[-1], np.int64)
    for cell in range(0 if is_sorted else count):
        for t in range(starts[cell], starts[cell + 1]):
            order[t] = begins[runs[cell]] + t - starts[cell]
    return Cells(units, starts, firsts[:-1], order)


@helper_in_place
def gather_sorted(values: Floats, places: Ints, start: int, cells: Cells, out: Floats) -> None:
    """Copy some columns of a data set, in the order of its cells. A place of -1 gives ones."""
    order = cells.order
    rows = cells.starts[-1]
    for c in range(len(places)):
        source = values[places[c], start:]
        column = out[c]
        if places[c] < 0:
            for place in range(0, rows, WIDTH):
                write_from(column, place, splat(1.0))
        elif len(order):
            for t in range(rows):
                column[t] = source[np.uint64(order[t])]
        else:
            for place in range(0, rows, WIDTH):
                write_from(column, place, read_some(source, place, rows - place))
        for t in range(rows, len(column)):
            column[t] = 0.0


@helper_in_place
def sum_by_unit(sums: Floats, cells: Cells, x: Floats, y: Floats) -> None:
    """Write the sum of x y in each unit of Z."""
    start = 0
    for g in range(1, len(cells.firsts)):
        stop = cells.starts[np.uint64(cells.firsts[g])]
        sums[np.uint64(g - 1)] = dot_from(x, start, y, start, stop - start)
        start = stop


@helper_in_place
def add_by_cell(sums: Floats, places: Ints, starts: Ints, x: Floats, y: Floats) -> None:
    """Add each cell's sum of x y at its place."""
    if starts[-1] == len(places):
        for t in range(len(places)):
            sums[np.uint64(places[t])] += x[t] * y[t]
        return
    for cell in range(len(places)):
        start = starts[cell]
        sums[np.uint64(places[cell])] += dot_from(x, start, y, start, starts[cell + 1] - start)
