"""Where the values of two-level data are missing, beside the statistics of their filled-in rows."""

from typing import NamedTuple

import numpy as np

from simstudy.core import Bools, Floats, Ints
from simstudy.engines.sem.observed.classes import by_size
from simstudy.engines.sem.observed.sample import Sample


class Holes(NamedTuple):
    """The clusters and rows of R data sets that have holes. Each hole is filled with a mean."""

    clusters: Ints  # (R + 1,), data set r has the clusters clusters[r]:clusters[r + 1]
    rows: Ints  # and likewise each cluster's rows
    holes: Ints  # and each row's holes
    item: Ints  # of each hole
    size_class: Ints  # each cluster's, counted within its data set
    number: Ints  # each cluster's place among all of the batch
    mean: Floats  # (clusters, p)
    deviation: Floats  # (rows, p), from their cluster's mean


class Located(NamedTuple):
    """The same for each hole of one data set."""

    item: Ints
    row: Ints  # equal for the holes of one row
    cluster: Ints  # counted within the data set
    size_class: Ints
    mean: Floats
    deviation: Floats


def imputable(sample: Sample) -> Bools:
    """Say where a data set of two levels has holes that are worth imputing.

    None may be of a between-only item. Large clusters of few items cost less by their patterns.
    """

    def marked() -> Bools:
        if sample.layout.levels != 2 or sample.source is None or sample.complete.all():
            return np.zeros(len(sample), bool)
        values, columns, offsets = sample.source[:3]
        missing, v = np.isnan(values[columns]), sample.layout.varying
        rows, of_clusters = (
            np.add.reduceat(own.any(axis=0), offsets[:-1], dtype=np.int64)
            for own in (missing, missing[v:])
        )
        return (rows > 0) & (of_clusters == 0) & (rows < (20 + v**3 / 4) * sample.cluster_count)

    return sample.once(imputable, marked)


def holes_of(sample: Sample) -> Holes:
    return sample.once(Holes, lambda: _holes(sample))


def located(sample: Sample, r: int) -> Located:
    if sample.complete[r]:
        none, no_rows = np.empty(0, np.int64), np.empty((0, len(sample.layout.items)))
        return Located(none, none, none, none, no_rows, no_rows)
    assert sample.clusters
    holes = holes_of(sample)
    own = np.arange(*holes.holes[holes.rows[holes.clusters[r : r + 2]]])
    row = np.searchsorted(holes.holes, own, "right") - 1
    j = np.searchsorted(holes.rows, row, "right") - 1
    cluster = holes.number[j] - sample.clusters.offsets[r]
    return Located(
        holes.item[own], row, cluster, holes.size_class[j], holes.mean[j], holes.deviation[row]
    )


def _holes(sample: Sample) -> Holes:
    assert sample.source and sample.clusters
    values, columns, _, bounds = sample.source[:4]
    values = values[columns]
    missing = np.isnan(values[: sample.layout.varying])
    rows = np.flatnonzero(missing.any(axis=0))
    row_of_hole, item = np.nonzero(missing.T[rows])
    cluster_of_row = np.searchsorted(bounds, rows, "right") - 1
    clusters, first_rows = np.unique(cluster_of_row, return_index=True)

    runs = by_size(sample.clusters)
    rank = np.arange(len(runs.owners)) - np.searchsorted(runs.owners, runs.owners)
    size_class = np.empty(len(runs.order), np.int64)
    size_class[runs.order] = np.repeat(rank + 1, np.diff(runs.bounds))
    mean = sample.clusters.mean
    return Holes(
        np.searchsorted(clusters, sample.clusters.offsets),
        np.r_[first_rows, len(rows)],
        np.searchsorted(row_of_hole, np.arange(len(rows) + 1)),
        np.ascontiguousarray(item),
        size_class[clusters],
        clusters,
        mean[clusters],
        np.ascontiguousarray(np.nan_to_num(values.T[rows] - mean[cluster_of_row], copy=False)),
    )
