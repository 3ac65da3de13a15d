"""Where values are missing, beside the statistics of their filled-in rows.

Derivation: docs/methods/sem.md, "Few holes".
"""

import math
from typing import Any, NamedTuple

import numpy as np

from simstudy.core import Bools, Floats, Ints
from simstudy.engines.sem.model.layout import Layout
from simstudy.engines.sem.model.packing import square
from simstudy.engines.sem.observed.classes import Clusters, by_size, classes_of
from simstudy.engines.sem.observed.sample import Sample
from simstudy.numerics.compiled import helper_in_place, kernel


class Holes(NamedTuple):
    """The clusters and rows of R data sets that have holes. Each hole is filled with a mean.

    With a single level, each row is a cluster.
    """

    clusters: Ints  # (R + 1,), data set r has the clusters clusters[r]:clusters[r + 1]
    rows: Ints  # and likewise each cluster's rows
    holes: Ints  # and each row's holes
    item: Ints  # of each hole
    size_class: Ints  # each cluster's, counted within its data set
    number: Ints  # each cluster's place among all of the batch
    mean: Floats  # (clusters, p)
    deviation: Floats  # (rows, p), from their cluster's mean


@kernel
def filled(values: Floats, columns: Ints, bounds: Ints, offsets: Ints) -> Floats:
    """Return the `columns`, with each hole at its cluster's mean, or else its data set's."""
    out = np.empty((len(columns), values.shape[1]))
    for i in range(len(columns)):
        source = values[columns[i]]
        for t in range(len(source)):
            out[i, t] = source[t]
        if _fill_runs(out[i], bounds):
            _fill_runs(out[i], offsets)
    return out


@helper_in_place
def _fill_runs(values: Floats, bounds: Ints) -> bool:
    """Fill each hole with the mean of its run. Say whether some run has no values."""
    lacking = False
    j = 0
    for hole in range(len(values)):
        if math.isnan(values[hole]) and (not lacking or hole >= bounds[j + 1]):
            while hole >= bounds[j + 1]:
                j += 1
            run = values[bounds[j] : bounds[j + 1]]
            total, count = 0.0, 0.0
            for value in run:
                if not math.isnan(value):
                    total += value
                    count += 1
            for t in range(len(run)):
                if math.isnan(run[t]):
                    run[t] = total / count
            lacking |= count == 0
    return lacking


def filled_clusters(sample: Sample) -> Clusters:
    """Return the likelihood's independent units. Those of a single level have no scatter."""

    def of_rows() -> Clusters:
        assert sample.source
        values, columns, offsets, bounds = sample.source[:4]
        rows = np.ascontiguousarray(filled(values, columns, bounds, offsets).T)
        return Clusters(offsets, np.ones(len(rows)), rows, np.empty((len(rows), 0)))

    if sample.layout.levels == 1:
        return sample.once(filled_clusters, of_rows)
    assert sample.clusters
    return sample.clusters


def _by_set(counts: Any, bounds: Ints) -> Ints:
    return np.diff(np.concatenate([[0], np.cumsum(counts)])[bounds])


def _lack_within_only(sample: Sample) -> Bools:
    """Say where data of up to two levels have holes, but none in a between-only item."""
    if sample.layout.levels > 2 or sample.source is None or sample.complete.all():
        return np.zeros(len(sample), bool)
    values, columns, offsets = sample.source[:3]
    rows = sample.incomplete_rows
    of_clusters = np.isnan(values[columns[sample.layout.varying :, None], rows]).any(axis=0)
    return ~sample.complete & (_by_set(of_clusters, np.searchsorted(rows, offsets)) == 0)


def most_pairs(sample: Sample) -> Floats:
    """Return the pairs of holes that cost as much as patterns, as timed with 5 to 30 items."""
    p = len(sample.layout.items)
    if sample.layout.levels == 1:
        return 600 + p**3 / 2 + sample.rows / 8
    holed = np.diff(holes_of(sample).clusters)  # complete clusters cost the patterns little
    return (25 + p**2 / 4) * np.minimum(sample.cluster_count, holed + 50)


def has_few_holes(sample: Sample) -> Bools:
    """Say where exact derivatives cost less by the pairs of a cluster's holes than by patterns."""

    def marked() -> Bools:
        if not (some := _lack_within_only(sample)).any():
            return some
        holes = holes_of(sample)
        counts = np.diff(holes.holes[holes.rows])
        pairs = counts * (counts + 3) // 2
        return some & (_by_set(pairs + pairs * counts // 30, holes.clusters) <= most_pairs(sample))

    return sample.once(has_few_holes, marked)


def imputable(sample: Sample) -> Bools:
    """Say where a data set has holes that are worth imputing.

    Many holes in a single level, or in large clusters of few items, cost less by their patterns.
    """

    def marked() -> Bools:
        few = has_few_holes(sample)
        if sample.layout.levels != 2 or (few | sample.complete).all():
            return few
        holes = holes_of(sample)
        rows = np.diff(holes.rows[holes.clusters])
        small = rows < (20 + sample.layout.varying**3 / 4) * sample.cluster_count
        return few | (small & _lack_within_only(sample))

    return sample.once(imputable, marked)


def has_pole(sample: Sample) -> Bools:
    """Say where the deviance of imputed statistics is unbounded at a pole that is the data's own.

    W + n B can turn singular at no cost if the largest clusters are too few to span it. With holes
    in each of them, the data's pole lies further out.
    """

    def marked() -> Bools:
        holes, (offsets, _, number, _, _) = holes_of(sample), sample.classes
        largest = (np.diff(offsets) - 1).repeat(np.diff(holes.clusters))
        count = number[offsets[1:] - 1]
        holed = _by_set(holes.size_class == largest, holes.clusters)
        return (holed < count) & (count <= len(sample.layout.items))

    return sample.once(has_pole, marked)


def holes_of(sample: Sample) -> Holes:
    return sample.once(Holes, lambda: _holes(sample))


def _holes(sample: Sample) -> Holes:
    if sample.source is None or sample.complete.all():
        none, end = np.empty(0, np.int64), np.zeros(1, np.int64)
        no_rows = np.empty((0, len(sample.layout.items)))
        return Holes(end.repeat(len(sample) + 1), end, end, none, none, none, no_rows, no_rows)
    values, columns, _, bounds = sample.source[:4]
    rows, units = sample.incomplete_rows, filled_clusters(sample)
    values = values[columns, rows[:, None]]
    row_of_hole, item = np.nonzero(np.isnan(values))
    cluster_of_row = rows
    if sample.layout.levels > 1:
        cluster_of_row = np.searchsorted(bounds, rows, "right") - 1
    first_rows = np.flatnonzero(np.diff(cluster_of_row, prepend=-1))
    clusters = cluster_of_row[first_rows]
    deviation = values - units.mean[cluster_of_row]
    deviation[row_of_hole, item] = 0.0
    return Holes(
        np.searchsorted(clusters, units.offsets),
        np.append(first_rows, len(rows)),
        np.searchsorted(row_of_hole, np.arange(len(rows) + 1)),
        np.ascontiguousarray(item),
        _size_classes(sample, units, clusters),
        clusters,
        units.mean[clusters],
        np.ascontiguousarray(deviation),
    )


def _size_classes(sample: Sample, units: Clusters, clusters: Ints) -> Ints:
    if len(sample.classes.size) == 2 * len(sample):
        return np.ones(len(clusters), np.int64)
    runs = by_size(units)
    rank = np.arange(len(runs.owners)) - np.searchsorted(runs.owners, runs.owners)
    size_class = np.empty(len(runs.order), np.int64)
    size_class[runs.order] = np.repeat(rank + 1, np.diff(runs.bounds))
    return size_class[clusters]


def items_apart(sample: Sample, sets: Ints) -> Sample:
    """Return each item's observed values in `sets` as a data set of its own, item by item.

    A hole at its cluster's mean has changed neither that mean nor the item's scatter.
    """
    holes, p = holes_of(sample), len(sample.layout.items)
    offsets, size, mean, scatter = filled_clusters(sample)
    wanted = np.zeros(len(sample))
    wanted[sets] = 1
    sizes = np.tile(size * wanted.repeat(np.diff(offsets)), (p, 1))
    np.subtract.at(sizes, (holes.item, holes.number.repeat(np.diff(holes.holes[holes.rows]))), 1)
    seen = sizes > 0
    counts = np.add.reduceat(seen, offsets[:-1], axis=1, dtype=np.int64)[:, sets]
    clusters = Clusters(
        np.concatenate([[0], np.cumsum(counts)]),
        sizes[seen],
        mean.T[seen].reshape(-1, 1),
        scatter.T[square(p).diagonal()][seen].reshape(-1, 1),
    )
    layout = Layout(("y",), (("y",), ("y",)), ((), ()), sample.layout.population_size)
    return Sample(layout, classes_of(clusters), None, clusters)
