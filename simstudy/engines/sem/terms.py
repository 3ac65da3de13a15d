"""The statistics that clusters' scores are linear in, as few terms with the same cross-products.

A cluster's score is linear in (1, d, d d', S): d is its mean less the data set's, and S its own
scatter. For clusters of one size, any rows with the same sums of products therefore give the same
sandwich, and a Cholesky factor of those sums has no more rows than there are statistics.
"""

from typing import NamedTuple

import numpy as np

from simstudy.core import Bools, Floats, Ints
from simstudy.engines.sem.classes import Classes, Clusters
from simstudy.engines.sem.packing import pack
from simstudy.numerics.compiled import helper_in_place, kernel
from simstudy.numerics.linalg import cholesky_semidefinite

CHUNK = 256  # clusters


class Terms(NamedTuple):
    offsets: Ints  # (R + 1,)
    single: Bools  # (R,), whether each term is one cluster, whose square is that of its deviation
    size: Floats  # (terms,), the cluster size n
    weight: Floats  # (terms,), in the place of 1
    deviation: Floats  # (terms, p)
    square: Floats  # (terms, pairs)
    scatter: Floats  # (terms, pairs)


def no_terms(p: int) -> Terms:
    none, pairs = np.empty(0), np.empty((0, p * (p + 1) // 2))
    return Terms(
        np.empty(0, np.int64), np.empty(0, bool), none, none, np.empty((0, p)), pairs, pairs
    )


def class_terms(classes: Classes, mean: Floats) -> Terms:
    """Return one term for each class: the sum of its clusters', with all scatter in the first."""
    size, weight = np.maximum(classes.size, 1), classes.number * (classes.size > 0)
    shift = classes.centre - np.repeat(mean, np.diff(classes.offsets), axis=0)
    scatter, deviation = pack(classes.scatter), weight[:, None] * shift
    own = (classes.size == 0)[:, None]
    square = np.where(own, 0, scatter / size[:, None]) + pack(
        deviation[:, :, None] * shift[:, None]
    )
    parts = deviation, square, np.where(own, scatter, 0)
    single = np.zeros(len(mean), bool)
    return Terms(classes.offsets, single, size, weight, *map(np.ascontiguousarray, parts))


def cluster_terms(clusters: Clusters, mean: Floats) -> Terms:
    sets, p = mean.shape
    span, pairs = int(clusters.size.max()) + 1, clusters.scatter.shape[1]
    keys = np.repeat(np.arange(sets) * span, np.diff(clusters.offsets)) + clusters.size.astype(int)
    order = np.argsort(keys, kind="stable")
    bounds = np.flatnonzero(np.diff(keys[order], prepend=-1, append=-1))
    owners, sizes = np.divmod(keys[order[bounds[:-1]]], span)
    counts = np.minimum(np.diff(bounds), 1 + p + 2 * pairs)
    offsets = np.r_[0, np.cumsum(counts)][np.searchsorted(owners, np.arange(sets + 1))]
    rows = _condensed(clusters, mean, order, bounds, owners, offsets[-1])
    parts = rows[:, 0], *np.split(rows[:, 1:], [p, p + pairs], axis=1)
    single, size = (
        np.diff(offsets) == np.diff(clusters.offsets),
        np.repeat(sizes, counts).astype(float),
    )
    return Terms(offsets, single, size, *map(np.ascontiguousarray, parts))


@helper_in_place
def _fill(clusters: Clusters, mean: Floats, members: Ints, out: Floats) -> None:
    p, pairs = len(mean), clusters.scatter.shape[1]
    for t in range(len(members)):
        j, pair = np.uint64(members[t]), 0
        out[t, 0] = 1.0
        for i in range(p):
            out[t, 1 + i] = clusters.mean[j, i] - mean[i]
            for k in range(i + 1):
                out[t, 1 + p + pair] = out[t, 1 + i] * out[t, 1 + k]
                out[t, 1 + p + pairs + pair] = clusters.scatter[j, pair]
                pair += 1


@kernel
def _condensed(
    clusters: Clusters, mean: Floats, order: Ints, bounds: Ints, owners: Ints, count: int
) -> Floats:
    """Return the terms of the classes order[bounds[s]:bounds[s + 1]], one in each row."""
    width = 1 + mean.shape[1] + 2 * clusters.scatter.shape[1]
    out, chunk, done = np.empty((count, width)), np.empty((CHUNK, width)), 0
    for s in range(len(owners)):
        members = order[bounds[s] : bounds[s + 1]]
        if len(members) <= width:
            _fill(clusters, mean[owners[s]], members, out[done : done + len(members)])
            done += len(members)
            continue
        sums = np.zeros((width, width))
        for first in range(0, len(members), CHUNK):
            rows = chunk[: min(CHUNK, len(members) - first)]
            _fill(clusters, mean[owners[s]], members[first : first + len(rows)], rows)
            products = np.dot(rows.T, rows)
            for i in range(width):
                for k in range(i + 1):
                    sums[i, k] += products[i, k]
        cholesky_semidefinite(sums)
        for t in range(width):
            for i in range(width):
                out[done + t, i] = sums[i, t]
        done += width
    return out
