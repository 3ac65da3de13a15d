"""Reduce rows to the statistics that the two-level likelihood needs.

Derivation: docs/methods/sem.md, "Complete data".
"""

from typing import NamedTuple

import numpy as np

from simstudy.core import Floats, Ints
from simstudy.numerics.compiled import kernel
from simstudy.numerics.linalg import vectors


class Classes(NamedTuple):
    """Sufficient statistics: for each data set, one class per distinct cluster size n.

    A class has `number` independent vectors with covariance W + n B. For n > 0 they are the
    cluster means times sqrt(n). A data set's first class has n = 0, and holds the N - J
    deviations within clusters.
    """

    offsets: Ints  # (R + 1,), data set r has classes offsets[r]:offsets[r + 1], by rising n
    size: Floats  # (classes,)
    number: Floats  # (classes,)
    centre: Floats  # (classes, p), the mean of the cluster means
    scatter: Floats  # (classes, p, p), of the vectors about their own mean


class Clusters(NamedTuple):
    """Each cluster's own statistics, which sandwich errors need."""

    offsets: Ints  # (R + 1,)
    size: Floats  # (clusters,)
    mean: Floats  # (clusters, p)
    scatter: Floats  # (clusters, p (p + 1) / 2), the lower triangle by rows


class BySize(NamedTuple):
    """Runs of clusters of one size and data set: run s is order[bounds[s]:bounds[s + 1]]."""

    order: Ints
    bounds: Ints
    owners: Ints  # each run's data set
    size: Floats


@kernel
def cluster_bounds(ids: Floats, offsets: Ints) -> Ints:
    """Return where each cluster begins, and the end; nothing unless each data set is sorted."""
    bounds, found = np.empty(len(ids) + 1, np.int64), 0
    for r in range(len(offsets) - 1):
        previous = -np.inf
        for t in range(offsets[r], offsets[r + 1]):
            if ids[t] != previous or t == offsets[r]:
                if not ids[t] >= previous:
                    return bounds[:0]
                bounds[found], previous = t, ids[t]
                found += 1
    bounds[found] = len(ids)
    return bounds[: found + 1]


def sorted_runs(keys: Floats, offsets: Ints) -> tuple[Ints | None, Ints]:
    """Return the order that sorts each data set's keys, if it needs one, and the runs' bounds.

    Missing keys come last.
    """
    if len(bounds := cluster_bounds(keys, offsets)):
        return None, bounds
    keys = np.where(np.isnan(keys), np.inf, keys)
    order = np.lexsort((keys, np.repeat(np.arange(len(offsets) - 1), np.diff(offsets))))
    return order, cluster_bounds(keys[order], offsets)


def by_size(clusters: Clusters) -> BySize:
    order, bounds = sorted_runs(clusters.size, clusters.offsets)
    order = np.arange(bounds[-1]) if order is None else order
    owners = np.searchsorted(clusters.offsets, bounds[:-1], "right") - 1
    return BySize(order, bounds, owners, clusters.size[order[bounds[:-1]]])


@kernel
def reduce_into(values: Floats, columns: Ints, bounds: Ints, mean: Floats, scatter: Floats) -> None:
    """Write the mean and the scatter of each cluster; cluster j is bounds[j]:bounds[j + 1]."""
    p, longest = len(columns), 0
    for j in range(len(mean)):
        longest = max(longest, bounds[j + 1] - bounds[j])
    deviation = np.empty((p, longest))
    for j in range(len(mean)):
        first, n, pair = np.uint64(bounds[j]), np.uint64(bounds[j + 1] - bounds[j]), np.uint64(0)
        for i in range(p):
            y, total = np.uint64(columns[i]), 0.0
            for t in range(n):
                total += values[y, first + t] - values[y, first]  # exactly zero for a constant
            mean[j, i] = centre = values[y, first] + total / n
            for t in range(n):
                deviation[i, t] = values[y, first + t] - centre
        for i in range(p):
            for k in range(i + 1):
                total = 0.0
                for t in range(n):
                    total += deviation[i, t] * deviation[k, t]
                scatter[j, pair] = total
                pair += np.uint64(1)


def reduce_rows(values: Floats, columns: Ints, bounds: Ints) -> tuple[Floats, Floats]:
    p, count = len(columns), len(bounds) - 1
    mean, scatter = np.empty((count, p)), np.empty((count, p * (p + 1) // 2))
    reduce_into(values, columns, bounds, mean, scatter)
    return mean, scatter


def reduce(values: Floats, columns: Ints, bounds: Ints, offsets: Ints) -> Clusters:
    """Reduce data sets whose rows are sorted by cluster; `offsets` counts rows."""
    first, sizes = np.searchsorted(bounds, offsets), np.diff(bounds).astype(float)
    return Clusters(first, sizes, *reduce_rows(values, columns, bounds))


@kernel
def pool(clusters: Clusters, runs: BySize, classes: Classes) -> None:
    """Fill the empty `classes`."""
    p, pairs = clusters.mean.shape[1], clusters.scatter.shape[1]
    for run in range(len(runs.owners)):
        s, first = run + runs.owners[run] + 1, classes.offsets[runs.owners[run]]
        members, n = runs.order[runs.bounds[run] : runs.bounds[run + 1]], runs.size[run]
        classes.size[s], classes.number[s] = n, len(members)
        classes.number[first] += (n - 1) * len(members)
        gaps, inside, pair = np.empty((p, len(members))), np.zeros(pairs), 0
        for t in range(len(members)):
            j = np.uint64(members[t])
            for i in range(p):
                gaps[i, t] = clusters.mean[j, i]
            for i in range(pairs):
                inside[i] += clusters.scatter[j, i]
        for i in range(p):
            classes.centre[s, i] = centre = vectors.total(gaps[i]) / len(members)
            for t in range(len(members)):
                gaps[i, t] -= centre
            for k in range(i + 1):
                classes.scatter[s, i, k] = classes.scatter[s, k, i] = n * vectors.dot(
                    gaps[i], gaps[k]
                )
                classes.scatter[first, i, k] += inside[pair]
                classes.scatter[first, k, i] = classes.scatter[first, i, k]
                pair += 1


def classes_of(clusters: Clusters) -> Classes:
    runs, sets, p = by_size(clusters), np.arange(len(clusters.offsets)), clusters.mean.shape[1]
    offsets = np.searchsorted(runs.owners, sets) + sets
    count = offsets[-1]
    classes = Classes(
        offsets, np.zeros(count), np.zeros(count), np.zeros((count, p)), np.zeros((count, p, p))
    )
    pool(clusters, runs, classes)
    return classes


def one_level_classes(number: Floats, mean: Floats, scatter: Floats) -> Classes:
    """Return the classes of R data sets whose rows are independent: clusters of size 1."""
    count, p = mean.shape
    sizes = np.tile([0.0, 1.0], count)
    classes = Classes(
        2 * np.arange(count + 1),
        sizes,
        0 * sizes,
        np.zeros((2 * count, p)),
        np.zeros((2 * count, p, p)),
    )
    classes.number[1::2], classes.centre[1::2], classes.scatter[1::2] = number, mean, scatter
    return classes


def exact_classes(
    mean: Floats, within: Floats, between: Floats, size: Ints, count: Ints
) -> Classes:
    """Return data sets with exactly these moments, each in `count` clusters of one `size`."""
    sizes = np.stack([0.0 * size, size], axis=1)
    counts = np.stack([count * (size - 1.0), count], axis=1)
    scatter = counts[..., None, None] * (
        within[:, None] + sizes[..., None, None] * between[:, None]
    )
    offsets, scatter = 2 * np.arange(len(mean) + 1), scatter.reshape(-1, *within.shape[1:])
    return Classes(offsets, sizes.ravel(), counts.ravel(), np.repeat(mean, 2, axis=0), scatter)


def pooled(classes: Classes, by_rows: bool) -> tuple[Floats, Floats]:
    """Return the mean and the scatter of each data set's cluster means, weighted by size or not."""
    first, size = classes.offsets[:-1], classes.size
    per_vector = np.minimum(size, 1) / (1 if by_rows else np.maximum(size, 1))
    weight = (classes.number * size * per_vector)[:, None]
    mean = np.add.reduceat(weight * classes.centre, first) / np.add.reduceat(weight, first)
    shift = classes.centre - np.repeat(mean, np.diff(classes.offsets), axis=0)
    scatter = per_vector[:, None, None] * classes.scatter
    return mean, np.add.reduceat(scatter + (weight * shift)[:, :, None] * shift[:, None], first)
