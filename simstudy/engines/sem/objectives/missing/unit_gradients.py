"""Each cluster's gradient at an `expansion`, eight clusters at a time.

It is that of complete data, in expectation given the values.
Derivation: docs/methods/sem.md, "Scores" and "Few holes".
"""

from typing import NamedTuple

import numpy as np

from simstudy.core import Floats, Ints
from simstudy.engines.sem.objectives.missing.conditional import link
from simstudy.engines.sem.objectives.missing.curvature import (
    Curvature,
    Packing,
    add_pulled,
)
from simstudy.engines.sem.objectives.missing.expansion import Expansion
from simstudy.engines.sem.objectives.missing.imputation import Imputed
from simstudy.engines.sem.observed.classes import Clusters
from simstudy.engines.sem.observed.holes import filled_clusters
from simstudy.engines.sem.observed.sample import Sample
from simstudy.numerics.compiled import helper, helper_in_place, helper_inlined
from simstudy.numerics.linalg.dense import cholesky_semidefinite
from simstudy.numerics.simd import lanes, padded
from simstudy.numerics.simd.lanes import WIDTH, read, write

NO_UNITS = Clusters(np.empty(0, np.int64), np.empty(0), np.empty((0, 0)), np.empty((0, 0)))


def units_of(sample: Sample, wanted: bool) -> tuple[Clusters, Clusters]:
    """Return the likelihood's clusters, and those by which the rows of one level are summed."""
    if not wanted:
        return NO_UNITS, NO_UNITS
    summed = sample.clusters if sample.layout.levels == 1 else None
    return filled_clusters(sample), summed or NO_UNITS


class Block(NamedTuple):
    """Eight clusters, one in each lane."""

    size: Floats  # (2, WIDTH): n, and 1 unless the lane is spare
    gap: Floats  # (p, WIDTH), the mean less mu
    residual: Floats
    precision: Floats
    scatter: Floats  # (p, p, WIDTH)
    gradient: Floats


@helper
def unit_gradients(
    at: Imputed, f: int, about: Expansion, clusters: Clusters, top: Clusters
) -> Floats:
    """Return each cluster's dF, or their sums by the `top` units if there are any.

    For many, return fewer columns that have the same sums of products.
    """
    curvature, r = about.curvature, at.sets[f]
    p, moments = len(about.spectrum), len(curvature.packing.cell)
    out = padded.zeros(moments, padded.padded(clusters.offsets[r + 1] - clusters.offsets[r]))
    block = Block(
        padded.zeros(2, WIDTH),
        padded.zeros(p, WIDTH),
        padded.zeros(p, WIDTH),
        padded.zeros(p, WIDTH),
        padded.zeros(p * p, WIDTH).reshape(p, p, WIDTH),
        padded.zeros(moments, WIDTH),
    )
    _fill_gradients(at, f, about, clusters, block, out)
    if len(top.size):
        out = _summed(out, top.size[top.offsets[r] : top.offsets[r + 1]])
    return _condensed(out) if out.shape[1] > 2.5 * padded.padded(moments) else out


@helper_in_place
def _fill_gradients(
    at: Imputed, f: int, about: Expansion, clusters: Clusters, block: Block, out: Floats
) -> None:
    curvature, r = about.curvature, at.sets[f]
    first, last = clusters.offsets[r], clusters.offsets[r + 1]
    numbers = at.holes.number[at.holes.clusters[r] : at.holes.clusters[r + 1]]
    j = 0
    for start in range(first, last, WIDTH):
        _load(clusters, start, last, at.mean[f], at.varying, about, block)
        pulled = curvature.packing.levels > 1
        while j < len(numbers) and numbers[j] < start + WIDTH:
            _pull_by_holes(curvature, j, numbers[j] - start, block.residual)
            pulled = True
            j += 1
        _fill_gradient(curvature.packing, at.varying, block)
        if pulled:
            add_pulled(curvature, block.gradient)
        for c in range(len(out)):
            write(out, (c * out.shape[1] + start - first) // WIDTH, read(block.gradient, c))


@helper_inlined
def _load(
    clusters: Clusters, start: int, last: int, mu: Floats, varying: int, about: Expansion, to: Block
) -> None:
    """Load the filled-in clusters from `start`, and make -T'ST the pulls on the images of Q."""
    curvature, p = about.curvature, len(mu)
    scattered = p if curvature.packing.levels > 1 else 0
    for lane in range(WIDTH):
        j, present = np.uint64(min(start + lane, last - 1)), 1.0 * (start + lane < last)
        lanes.put(to.size, 0, lane, clusters.size[j])
        lanes.put(to.size, 1, lane, present)
        for i in range(p):
            lanes.put(to.gap, i, lane, clusters.mean[j, i] - mu[i])
        pair = np.uint64(0)
        for i in range(scattered):
            for k in range(i + 1):
                lanes.put(to.scatter, i * p + k, lane, present * clusters.scatter[j, pair])
                pair += np.uint64(1)
    for i in range(scattered):
        for k in range(i):
            write(to.scatter, k * p + i, read(to.scatter, i * p + k))
    for i in range(scattered):
        pulls = curvature.room.pulls[i].reshape(p + 1, WIDTH)
        padded.add_matrix_product(pulls[:p], -1.0, about.basis, to.scatter[i])
    lanes.clear(to.residual)
    padded.add_matrix_product(to.residual, 1.0, about.basis, to.gap)
    for i in range(p):
        precision = read(to.size, 1) / ((i < varying) + read(to.size, 0) * about.spectrum[i])
        write(to.precision, i, precision)
        write(to.residual, i, precision * read(to.residual, i))


@helper_inlined
def _pull_by_holes(at: Curvature, j: int, lane: int, residual: Floats) -> None:
    """Give a lane the expected residual of cluster j, and what its holes add to the scatters."""
    given, p, pulls = at.given, len(residual), at.room.pulls
    first, last = given.bounds[j], given.bounds[j + 1]
    s, n = given.size_class[j], given.size[j]
    for i in range(p):
        residual[i, lane] = given.residual[j, i]
    for a in range(first, last):
        for i in range(p):
            inside = given.change[a] * (given.filled[a, i] + given.deviation[a, i])
            outside = 0.0
            for b in range(first, last):
                covariance = given.covariance[a, b - first]
                inside += covariance * link(given, j, a, b) * given.columns[0, given.item[b], i]
                outside += covariance * given.columns[s, given.item[b], i]
            pulls[at.images.place[s, given.item[a]], i * WIDTH + lane] -= outside / n
            if n > 1:
                pulls[given.item[a], i * WIDTH + lane] -= inside


@helper_inlined
def _fill_gradient(packing: Packing, varying: int, block: Block) -> None:
    """Write the terms without a scatter: D = diag(a) - n r r' for W, n D for B, and -2 n r."""
    n, present = read(block.size, 0), read(block.size, 1)
    for c, level in enumerate(packing.level):
        i, k = packing.one[c], packing.two[c]
        slope = -2.0 * n * read(block.residual, i)
        if level >= 0:
            slope *= read(block.residual, k)
            if i == k:
                slope = 0.5 * slope + read(block.precision, i)
            if level:
                slope *= n
            elif i == k:
                slope += present * (n - 1.0)
        write(block.gradient, c, slope)


@helper
def _summed(columns: Floats, counts: Floats) -> Floats:
    out = padded.zeros(len(columns), padded.padded(len(counts)))
    for c in range(len(columns)):
        first = 0
        for j, count in enumerate(counts):
            out[c, j] = padded.sum_of(columns[c, first : first + int(count)])
            first += int(count)
    return out


@helper
def _condensed(columns: Floats) -> Floats:
    out = padded.zeros(len(columns), padded.padded(len(columns)))
    fill_gram(columns, np.arange(len(columns)), out)
    cholesky_semidefinite(out)
    for i in range(len(columns)):
        for k in range(i):
            out[k, i] = 0.0
    return out


@helper_in_place
def fill_gram(rows: Floats, places: Ints, out: Floats) -> None:
    """Write the products of the `rows` with each other to these places of `out`."""
    for a in range(len(places)):
        for b in range(a + 1):
            product = padded.long_dot(rows[a], rows[b])
            out[places[a], places[b]] = out[places[b], places[a]] = product
