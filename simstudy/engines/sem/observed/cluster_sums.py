"""Each cluster's sums of products, which are all that a model with random slopes needs of it.

Clusters stand in blocks of eight, one in each lane. A cell holds, for each cluster of a block, its
rows with one pattern of missing values; complete data have one cell a block. Spare lanes are zero.
Derivation: docs/methods/slopes.md, "A cluster".
"""

from typing import NamedTuple

import numpy as np

from simstudy.core import Bools, Floats, Ints
from simstudy.engines.sem.observed.classes import reduce_rows
from simstudy.engines.sem.observed.sample import Sample
from simstudy.engines.sem.observed.selection import Rows
from simstudy.numerics.compiled import helper, kernel
from simstudy.numerics.simd import lanes
from simstudy.numerics.simd.lanes import WIDTH


class ClusterSums(NamedTuple):
    """R data sets. A row is v = (1, covariates, outcomes), each less its origin."""

    blocks: Ints  # (R + 1,), data set r has the blocks blocks[r]:blocks[r + 1]
    cells: Ints  # (blocks + 1,), and likewise each block's cells
    products: Floats  # (cells, v, v, WIDTH), the sum of v v', with 0 for a missing value
    seen: Floats  # (cells, 1, v, WIDTH), 1 for what the pattern has
    between: Floats  # (blocks, 2, variables of level 2, WIDTH), their values, and 1 where seen
    origin: Floats  # (R, v - 1), of the variables of level 1
    between_origin: Floats  # (R, variables of level 2)
    complete: Bools  # (R,), at level 1


class Cells(NamedTuple):
    """The statistics of each cluster's rows with one pattern, in the order of the clusters."""

    offsets: Ints  # (R + 1,), data set r has the clusters offsets[r]:offsets[r + 1]
    cluster: Ints
    size: Floats
    mean: Floats  # (cells, items)
    scatter: Floats  # packed
    seen: Bools  # (cells, items)


def cells_of(sample: Sample) -> Cells:
    if sample.source and not sample.complete.all():
        return cells_by_pattern(sample.source)
    assert sample.clusters
    offsets, size, mean, scatter = sample.clusters
    return Cells(offsets, np.arange(len(size)), size, mean, scatter, np.ones(mean.shape, bool))


def cells_by_pattern(rows: Rows) -> Cells:
    values = rows.values[rows.columns]
    seen = ~np.isnan(values)
    cluster = np.repeat(np.arange(len(rows.bounds) - 1), np.diff(rows.bounds))
    pattern = (1 << np.arange(len(values))) @ seen
    order = np.lexsort((pattern, cluster))
    begins = (np.diff(pattern[order], prepend=-1) != 0) | (np.diff(cluster, prepend=-1) != 0)
    first = np.flatnonzero(begins)
    bounds = np.r_[first, len(order)]
    filled = np.nan_to_num(values.take(order, axis=1))
    mean, scatter = reduce_rows(filled, np.arange(len(values)), bounds)
    size = np.diff(bounds).astype(float)
    offsets = np.searchsorted(rows.bounds, rows.offsets)
    patterns = np.ascontiguousarray(seen.T[order[first]])
    return Cells(offsets, cluster[first], size, mean, scatter, patterns)


def cluster_sums(cells: Cells, first: Ints, second: Ints, origin: Floats) -> ClusterSums:
    """Arrange the items `first` for level 1 and `second` for level 2, about `origin` (R, items)."""
    offsets = cells.offsets
    counts = np.diff(offsets)
    blocks = np.r_[0, np.cumsum(-(-counts // WIDTH))]
    owner = np.repeat(np.arange(len(counts)), counts)[cells.cluster]
    block, lane = np.divmod(cells.cluster + (WIDTH * blocks - offsets)[owner], WIDTH)
    patterns = np.bincount(cells.cluster)
    rank = np.arange(len(block)) - (np.cumsum(patterns) - patterns)[cells.cluster]
    depth = np.maximum.reduceat(rank, np.searchsorted(block, np.arange(blocks[-1]))) + 1
    bounds = np.r_[0, np.cumsum(depth)]
    width = len(first) + 1
    sums = ClusterSums(
        blocks,
        bounds,
        lanes.aligned(bounds[-1], width, width),
        lanes.aligned(bounds[-1], 1, width),
        lanes.aligned(blocks[-1], 2, len(second)),
        origin.take(first, axis=1),
        origin.take(second, axis=1),
        np.ones(len(counts), bool),
    )
    _fill(sums, cells, first, second, np.stack([owner, block, bounds[block] + rank, lane], axis=1))
    return sums


@kernel
def _fill(sums: ClusterSums, cells: Cells, first: Ints, second: Ints, places: Ints) -> None:
    mean = np.ones(len(first) + 1)
    for c in range(len(places)):
        r, block, cell, lane = places[c]
        size = cells.size[c]
        sums.products[cell, 0, 0, lane] = size
        for i in range(len(first)):
            seen = cells.seen[c, first[i]]
            sums.complete[r] &= seen
            sums.seen[cell, 0, i + 1, lane] = seen
            mean[i + 1] = seen * (cells.mean[c, first[i]] - sums.origin[r, i])
            for k in range(i + 2):
                product = size * mean[i + 1] * mean[k]
                if k:
                    high = max(first[i], first[k - 1])
                    low = min(first[i], first[k - 1])
                    product += cells.scatter[c, high * (high + 1) // 2 + low]
                sums.products[cell, i + 1, k, lane] = sums.products[cell, k, i + 1, lane] = product
        for i in range(len(second)):
            if cells.seen[c, second[i]]:
                value = cells.mean[c, second[i]] - sums.between_origin[r, i]
                sums.between[block, 0, i, lane] = value
                sums.between[block, 1, i, lane] = 1.0


@helper
def in_lanes(sums: ClusterSums) -> ClusterSums:
    """Return the sums as a kernel reads them: without their last axis, in lanes."""
    return ClusterSums(
        sums.blocks,
        sums.cells,
        lanes.cells_of(sums.products),
        lanes.cells_of(sums.seen),
        lanes.cells_of(sums.between),
        sums.origin,
        sums.between_origin,
        sums.complete,
    )
