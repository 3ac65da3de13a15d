"""Ordinal answers as codes, and two items' codes as the cells that each cluster has rows in.

Derivation: docs/methods/ordinal.md, "Cells".
"""

from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from simstudy.core import Floats, Ints
from simstudy.numerics.compiled import helper, kernel

Codes = NDArray[np.int8]  # categories count from 0, and -1 is missing
ENTRY = np.dtype(
    [(name, "u4") for name in ("first", "second", "cell", "row")] + [("count", "f8")], align=True
)


class Table(NamedTuple):
    """Entries, each of some rows of one cluster that have the same probability.

    An entry has its two categories, its `cell` in the table of probabilities, one of its rows, and
    their number. With covariates that vary in clusters, each row is an entry with its own cell.
    """

    entries: np.ndarray
    bounds: Ints  # cluster j has entries[bounds[j]:bounds[j + 1]]
    sizes: Floats  # the rows of each cluster that have both items
    by_row: bool


@kernel
def encode(values: Floats, categories: Floats, offsets: Ints, codes: Codes) -> Ints:
    """Number the categories that occur in each data set, and return the counts of all of them.

    A last column counts the values that are no category.
    """
    counts = np.zeros((len(offsets) - 1, len(categories) + 1), np.int64)
    for r in range(len(counts)):
        own = values[offsets[r] : offsets[r + 1]]
        out = codes[offsets[r] : offsets[r + 1]]
        strays = 0
        for i in range(len(own)):
            out[i] = -1
            strays += own[i] == own[i]
        occurring = 0
        for k in range(len(categories)):
            category = categories[k]
            count = 0
            for i in range(len(own)):
                count += own[i] == category
                out[i] = occurring if own[i] == category else out[i]
            counts[r, k] = count
            occurring += count > 0
            strays -= count
        counts[r, -1] = strays
    return counts


@helper
def tabulate(
    first: Codes, second: Codes, shape: tuple[int, int], bounds: Ints, by_row: bool
) -> Table:
    """`bounds` are those of the clusters' rows. A single level is one cluster."""
    clusters = len(bounds) - 1
    cells = shape[0] * shape[1]
    entries = np.empty((len(first) if by_row else min(len(first), clusters * cells)) + 1, ENTRY)
    starts = np.zeros(clusters + 1, np.int64)
    sizes = np.zeros(clusters)
    counts = np.zeros(cells, np.int64)
    used = 0
    for j in range(clusters):
        size = 0
        for row in range(np.uint64(bounds[j]), np.uint64(bounds[j + 1])):
            if (first[row] | second[row]) < 0:
                continue
            if by_row:
                entry = entries[used]
                entry.first = first[row]
                entry.second = second[row]
                entry.cell = size
                entry.row = row
                entry.count = 1.0
                used += 1
            else:
                counts[np.uint64(first[row] * shape[1] + second[row])] += 1
            size += 1
        for a in range(0 if by_row else shape[0]):
            for c in range(shape[1]):
                cell = np.uint64(a * shape[1] + c)
                entry = entries[np.uint64(used)]  # kept only if it has rows: a branch costs more
                entry.first = a
                entry.second = c
                entry.cell = cell
                entry.row = bounds[j]
                entry.count = counts[cell]
                used += counts[cell] > 0
                counts[cell] = 0
        starts[j + 1] = used
        sizes[j] = size
    return Table(entries[:used], starts, sizes, by_row)
