"""Reduce one data set with missing values to cells: the rows of a cluster that share a pattern."""

from typing import NamedTuple

import numpy as np

from simstudy.core import Bools, Floats, Ints
from simstudy.engines.sem.model.packing import unpack
from simstudy.engines.sem.observed.classes import reduce_rows


class Cells(NamedTuple):
    bounds: Ints  # cluster j has the cells bounds[j]:bounds[j + 1]
    pattern: Ints
    rows: Floats
    mean: Floats  # (cells, p), 0 where missing


class Patterns(NamedTuple):
    """A cluster's between-only variables form one more row, with a within variance `lent` by B."""

    cells: Cells
    scatter: Floats  # (cells, pairs)
    observed: Bools  # (patterns, p)
    rows: Floats  # (patterns,)
    pooled: Floats  # (patterns, p, p), the scatter within its cells
    lent: Floats  # (p,)


def patterns_of(values: Floats, bounds: Ints, lent: Floats, by_row: bool) -> Patterns:
    """Reduce `values` (p, rows), whose last items are between-only, one for each of `lent`.

    If `by_row`, each row is a cell; a cluster's between-only row comes after its others.
    """
    p, varying = len(values), len(values) - len(lent)
    cluster = np.repeat(np.arange(len(bounds) - 1), np.diff(bounds))
    if len(lent):
        values = np.hstack([values, values[:, bounds[:-1]]])
        values[varying:, : bounds[-1]] = values[:varying, bounds[-1] :] = np.nan
        cluster = np.r_[cluster, cluster[bounds[:-1]]]
    seen, bits = ~np.isnan(values), 1 << np.arange(p)
    codes, pattern = np.unique(bits @ seen, return_inverse=True)
    keys = cluster * len(cluster) + (np.arange(len(cluster)) if by_row else pattern)
    order = np.argsort(keys, kind="stable")
    edges = np.flatnonzero(np.diff(keys[order], prepend=-1, append=-1))
    filled = np.ascontiguousarray(np.where(seen, values, 0.0).take(order, axis=1))
    mean, scatter = reduce_rows(filled, np.arange(p), edges)
    first, count = order[edges[:-1]], np.diff(edges).astype(float)
    cells = Cells(
        np.searchsorted(cluster[first], np.arange(len(bounds))), pattern[first], count, mean
    )
    rows, *pooled = (np.bincount(cells.pattern, column) for column in (count, *scatter.T))
    observed = codes[:, None] & bits > 0
    return Patterns(
        cells,
        scatter,
        observed,
        rows.astype(float),
        np.ascontiguousarray(unpack(np.transpose(pooled), p)),
        np.r_[np.zeros(varying), lent],
    )
