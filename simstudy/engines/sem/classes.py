"""Reduce rows to the statistics that the two-level likelihood needs."""

from typing import NamedTuple

import numpy as np

from simstudy.core import Floats, Ints
from simstudy.numerics.compiled import kernel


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


@kernel
def reduce_rows(values: Floats, columns: Ints, bounds: Ints) -> tuple[Floats, Floats]:
    """Return the mean and the scatter of each cluster; cluster j is bounds[j]:bounds[j + 1]."""
    p, clusters = len(columns), len(bounds) - 1
    mean, scatter = np.empty((clusters, p)), np.empty((clusters, p * (p + 1) // 2))
    longest = 0
    for j in range(clusters):
        longest = max(longest, bounds[j + 1] - bounds[j])
    deviation = np.empty((p, longest))
    for j in range(clusters):
        n, pair = bounds[j + 1] - bounds[j], 0
        for i in range(p):
            y = values[columns[i], bounds[j] : bounds[j + 1]]
            total = 0.0
            for t in range(n):
                total += y[t] - y[0]  # exactly zero for a constant
            centre = y[0] + total / n
            mean[j, i] = centre
            for t in range(n):
                deviation[i, t] = y[t] - centre
            for k in range(i + 1):
                total = 0.0
                for t in range(n):
                    total += deviation[i, t] * deviation[k, t]
                scatter[j, pair] = total
                pair += 1
    return mean, scatter


@kernel
def pool(clusters: Clusters, within: Ints, member: Ints, classes: Classes) -> None:
    """Fill `classes`: cluster j belongs to class member[j], and its deviations to within[j]."""
    p = clusters.mean.shape[1]
    gap = np.empty(p)
    for j in range(len(member)):
        classes.number[within[j]] += clusters.size[j] - 1
        classes.number[member[j]] += 1
        for i in range(p):
            classes.centre[member[j], i] += clusters.mean[j, i]
    for s in range(len(classes.number)):
        for i in range(p):
            classes.centre[s, i] /= max(classes.number[s], 1.0)
    for j in range(len(member)):
        own, w, pair = np.uint64(member[j]), np.uint64(within[j]), np.uint64(0)
        for i in range(p):
            gap[i] = clusters.mean[j, i] - classes.centre[own, i]
            for k in range(i + 1):
                classes.scatter[own, i, k] += clusters.size[j] * gap[i] * gap[k]
                classes.scatter[w, i, k] += clusters.scatter[j, pair]
                pair += np.uint64(1)
    for s in range(len(classes.number)):
        for i in range(p):
            for k in range(i):
                classes.scatter[s, k, i] = classes.scatter[s, i, k]


def reduce(values: Floats, columns: Ints, bounds: Ints, offsets: Ints) -> Clusters:
    """Reduce data sets whose rows are sorted by cluster; `offsets` counts rows."""
    first, sizes = np.searchsorted(bounds, offsets), np.diff(bounds).astype(float)
    return Clusters(first, sizes, *reduce_rows(values, columns, bounds))


def classes_of(clusters: Clusters) -> Classes:
    sizes, sets = clusters.size.astype(np.int64), len(clusters.offsets) - 1
    span = sizes.max() + 1
    within = np.repeat(np.arange(sets) * span, np.diff(clusters.offsets))
    keys = within + sizes
    changes = np.flatnonzero(np.diff(keys, prepend=-1))
    distinct, runs = np.union1d(within[changes], keys[changes]), np.diff(changes, append=len(keys))
    count, p = len(distinct), clusters.mean.shape[1]
    classes = Classes(
        np.searchsorted(distinct, np.arange(sets + 1) * span),
        (distinct % span).astype(float),
        np.zeros(count),
        np.zeros((count, p)),
        np.zeros((count, p, p)),
    )
    first, own = (
        np.repeat(np.searchsorted(distinct, key[changes]), runs) for key in (within, keys)
    )
    pool(clusters, first, own, classes)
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


def exact_classes(mean: Floats, within: Floats, between: Floats, sizes: Ints) -> Classes:
    """Return the statistics of one data set that has exactly these moments."""
    size, count = np.unique(sizes, return_counts=True)
    size, count = np.r_[0.0, size], np.r_[np.sum(sizes - 1.0), count]
    scatter = count[:, None, None] * (within + size[:, None, None] * between)
    return Classes(np.array([0, len(size)]), size, count, np.tile(mean, (len(size), 1)), scatter)


def pooled(classes: Classes, by_rows: bool) -> tuple[Floats, Floats]:
    """Return the mean and the scatter of each data set's cluster means, weighted by size or not."""
    first, size = classes.offsets[:-1], classes.size
    per_vector = np.minimum(size, 1) / (1 if by_rows else np.maximum(size, 1))
    weight = (classes.number * size * per_vector)[:, None]
    mean = np.add.reduceat(weight * classes.centre, first) / np.add.reduceat(weight, first)
    shift = classes.centre - np.repeat(mean, np.diff(classes.offsets), axis=0)
    scatter = per_vector[:, None, None] * classes.scatter
    return mean, np.add.reduceat(scatter + (weight * shift)[:, :, None] * shift[:, None], first)
