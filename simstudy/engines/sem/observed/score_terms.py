"""The statistics that clusters' scores are linear in, as few terms with the same cross-products.

A cluster's score is linear in (1, d, d d', S): d is its mean less the data set's, and S its own
scatter. For clusters of one size, any rows with the same sums of products therefore give the same
sandwich, and a Cholesky factor of those sums has no more rows than there are statistics.
Derivation: docs/methods/sem.md, "Scores".
"""

from typing import NamedTuple

import numpy as np

from simstudy.core import Bools, Floats, Ints
from simstudy.engines.sem.model.packing import pack
from simstudy.engines.sem.observed.classes import BySize, Classes, Clusters, by_size
from simstudy.numerics.compiled import compact_kernel, helper_in_place
from simstudy.numerics.linalg.dense import cholesky_semidefinite
from simstudy.numerics.simd import lanes
from simstudy.numerics.simd.lanes import WIDTH, Lanes, multiply_add
from simstudy.numerics.simd.special import total

CHUNK = 4  # times eight clusters
FEW = 200  # statistics. With more, a factor costs more than it saves,
MANY_TIMES = 3  # unless there are this many times as many clusters.
SIZE, WEIGHT, DEVIATION = range(3)  # the first rows of a data set's terms


class Terms(NamedTuple):
    """Each data set has a matrix with a column for each term, and zero terms up to whole cells.

    Its rows are the cluster size n, a weight in the place of 1, d, and the packed d d' and S.
    """

    offsets: Ints  # (R + 1,), of the data sets' columns
    single: Bools  # (R,), whether each term is one cluster, whose square is that of its deviation
    height: int
    values: Floats  # the matrices, end to end


def _blank_terms(counts: Ints, single: Bools, p: int) -> Terms:
    offsets = np.zeros(len(counts) + 1, np.int64)
    np.cumsum(-(-counts // WIDTH) * WIDTH, out=offsets[1:])
    height = DEVIATION + p * (p + 2)
    return Terms(offsets, single, height, lanes.aligned(offsets[-1] * height // WIDTH).ravel())


def no_terms(p: int) -> Terms:
    return _blank_terms(np.empty(0, np.int64), np.empty(0, bool), p)


def class_terms(classes: Classes, mean: Floats) -> Terms:
    """Return one term for each class: the sum of its clusters', with all scatter in the first."""
    size, weight = np.maximum(classes.size, 1), classes.number * (classes.size > 0)
    counts = np.diff(classes.offsets)
    owners = np.repeat(np.arange(len(mean)), counts)
    shift = classes.centre - mean[owners]
    scatter, deviation = pack(classes.scatter), weight[:, None] * shift
    own = (classes.size == 0)[:, None]
    square = np.where(own, 0, scatter / size[:, None]) + pack(
        deviation[:, :, None] * shift[:, None]
    )
    terms = _blank_terms(counts, np.zeros(len(mean), bool), mean.shape[1])
    first = terms.offsets[owners] * terms.height + np.arange(len(size)) - classes.offsets[owners]
    places = first[:, None] + np.diff(terms.offsets)[owners, None] * np.arange(terms.height)
    terms.values[places] = np.column_stack([size, weight, deviation, square, scatter * own])
    return terms


def cluster_terms(clusters: Clusters, mean: Floats) -> Terms:
    p, runs = mean.shape[1], by_size(clusters)
    members = np.diff(runs.bounds)
    statistics = 1 + p * (p + 2) - p * (p + 1) // 2 * (runs.size == 1)  # a lone row has no S
    worth_a_factor = members > statistics * np.where(statistics > FEW, MANY_TIMES, 1)
    in_runs = np.where(worth_a_factor, statistics, members)
    counts = np.bincount(runs.owners, in_runs, len(mean)).astype(np.int64)
    terms = _blank_terms(counts, counts == np.diff(clusters.offsets), p)
    _condense(clusters, mean, runs, in_runs, terms)
    return terms


@helper_in_place
def _load(clusters: Clusters, mean: Floats, members: Ints, out: Lanes) -> None:
    """Write the statistics (1, d, d d', S) of up to eight clusters; other lanes get zeros."""
    p = len(mean)
    pairs = clusters.scatter.shape[1]
    pair = 0
    if len(members) < WIDTH:
        lanes.clear(out)
    for lane in range(len(members)):
        j, first = np.uint64(members[lane]), members[lane] * pairs
        lanes.put(out, 0, lane, 1.0)
        for i in range(p):
            lanes.put(out, 1 + i, lane, clusters.mean[j, i] - mean[i])
        for i in range(pairs):
            lanes.put(out, 1 + p + pairs + i, lane, lanes.get(clusters.scatter, 0, first + i))
    for i in range(p):
        for k in range(i + 1):
            out[1 + p + pair] = out[1 + i] * out[1 + k]
            pair += 1


@helper_in_place
def _add_products(
    clusters: Clusters, mean: Floats, members: Ints, count: int, chunk: Lanes, sums: Lanes
) -> None:
    """Add the products of `count` statistics of the first clusters, a chunk of them, to `sums`."""
    for t in range(CHUNK):
        _load(clusters, mean, members[t * WIDTH : (t + 1) * WIDTH], chunk[t])
    pair = np.uint64(0)
    for i in range(count):
        a, b, c, d = chunk[0, i], chunk[1, i], chunk[2, i], chunk[3, i]
        for k in range(i + 1):
            own = multiply_add(a, chunk[0, k], multiply_add(b, chunk[1, k], sums[pair]))
            sums[pair] = multiply_add(c, chunk[2, k], multiply_add(d, chunk[3, k], own))
            pair += np.uint64(1)


@compact_kernel
def _condense(clusters: Clusters, mean: Floats, runs: BySize, counts: Ints, terms: Terms) -> None:
    """Fill the terms: `counts` of them from each run of clusters of one size."""
    width = terms.height - WEIGHT
    done = side = 0  # the latter of the largest sums of products that any run needs
    for s in range(len(counts)):
        side = max(side, counts[s] * (counts[s] < runs.bounds[s + 1] - runs.bounds[s]))
    chunk, sums = lanes.matrix(CHUNK, width), lanes.matrix(1, side * (side + 1) // 2)
    room = np.empty(side * side)
    for s, r in enumerate(runs.owners):
        members, count = runs.order[runs.bounds[s] : runs.bounds[s + 1]], counts[s]
        done *= s > 0 and runs.owners[s - 1] == r
        columns = terms.offsets[r + 1] - terms.offsets[r]
        out = terms.values[terms.offsets[r] * terms.height + done :]
        done += count
        for t in range(count):
            out[SIZE * columns + t] = runs.size[s]
        if count == len(members):
            for t in range(count):
                if t % WIDTH == 0:
                    _load(clusters, mean[r], members[t : t + WIDTH], chunk[0])
                for i in range(width):
                    out[(WEIGHT + i) * columns + t] = lanes.get(chunk, i, t % WIDTH)
            continue
        lanes.clear(sums)
        for first in range(0, len(members), CHUNK * WIDTH):
            _add_products(clusters, mean[r], members[first:], count, chunk, sums[0])
        root = room[: count * count].reshape(count, count)
        for i in range(count):
            for k in range(i + 1):
                root[i, k] = total(sums[0, i * (i + 1) // 2 + k])
        cholesky_semidefinite(root)
        for i in range(count):
            for t in range(i + 1):
                out[(WEIGHT + i) * columns + t] = root[i, t]
