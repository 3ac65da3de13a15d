"""The deviance of complete data of three levels and any sizes, with derivatives over the moments.

Derivation: docs/methods/sem.md, "Three levels".
"""

import math
from typing import NamedTuple

import numpy as np

from simstudy.core import Bools, Floats, Ints
from simstudy.engines.sem.model.moments import Moments
from simstudy.engines.sem.model.packing import (
    copies,
    pack,
    packed_product,
    square,
    triangle,
    unpack,
)
from simstudy.engines.sem.objectives.densities import Derivatives
from simstudy.engines.sem.objectives.missing.fiml import DOOMED
from simstudy.engines.sem.objectives.normal import LOG_2PI
from simstudy.engines.sem.objectives.normal_scores import common_basis
from simstudy.engines.sem.objectives.three_levels import blocks
from simstudy.engines.sem.objectives.three_levels.blocks import Basis, Sums
from simstudy.engines.sem.observed.classes import Classes
from simstudy.engines.sem.observed.sites import Sites, ThreeLevelSample
from simstudy.numerics.compiled import helper, helper_in_place, kernel
from simstudy.numerics.linalg import vectors
from simstudy.numerics.linalg.dense import cholesky, identity
from simstudy.numerics.simd import lanes
from simstudy.numerics.simd.lanes import WIDTH, Lanes


class Varying(NamedTuple):
    """How many items vary within clusters, and within sites."""

    clusters: int
    sites: int


@helper
def basis_of(moments: Moments, f: int, counts: Floats, varying: Varying) -> tuple[Basis, float]:
    """Return fit f's basis, and what it and the constants add to F: NaN if there is none."""
    within = moments.covariances[0][f]
    between = moments.covariances[1][f]
    top = moments.covariances[2][f]
    p = len(top)
    root = np.zeros((varying.sites, varying.sites))
    for i in range(varying.sites):
        for k in range(i + 1):
            if (i < varying.clusters) == (k < varying.clusters):
                root[i, k] = within[i, k] if i < varying.clusters else between[i, k]
    value = (p - varying.sites) * counts[2] * LOG_2PI if cholesky(root) > 0 else np.nan
    own, d = common_basis(within, between, varying.sites, varying.clusters)
    matrix = identity(p)
    w = np.zeros(varying.sites)
    for i in range(varying.sites):
        w[i] = i < varying.clusters
        value += counts[0 if w[i] else 1] * (2 * math.log(root[i, i]) + LOG_2PI)
        for k in range(varying.sites):
            matrix[i, k] = own[i, k]
    return Basis(matrix, w, d, np.dot(matrix, np.dot(top, matrix.T)), moments.mean[f]), value


@helper_in_place
def across(array: Lanes, cell: int) -> float:
    """Return the sum of a cell's lanes."""
    total = 0.0
    for lane in range(WIDTH):
        total += lanes.get(array, cell, lane)
    return total


@helper
def add_rows_and_clusters(
    classes: Classes, r: int, basis: Basis, exact: float, gradient: Floats, sums: Sums
) -> tuple[float, float]:
    """Add the deviations within clusters. Return what F gains, and the most that a V shrinks."""
    first = classes.offsets[r]
    count = classes.number[first]
    scatter = np.dot(basis.matrix, np.dot(classes.scatter[first], basis.matrix.T))
    value = spike = 0.0
    pair = 0
    for i in range(int(vectors.total(basis.within))):
        value += scatter[i, i]
        for s in range(first + 1, classes.offsets[r + 1]):
            variance = 1 + classes.size[s] * basis.between[i]
            value += classes.number[s] * np.log(variance)
            spike = max(spike, 1 / variance)
        for k in range(i + 1):
            gradient[pair] += count * (i == k) - scatter[i, k]
            term = (1 - 2 * exact) * count * (i == k) + 2 * exact * scatter[i, k]
            for row in range(len(basis.within)):
                sums.by_size[row, pair, 2] += lanes.splat(term / WIDTH)
            pair += 1
    return value, spike


@helper_in_place
def gather_hessian(sums: Sums, below: int, place: Ints, shares: Floats, out: Floats) -> None:
    """Write the Hessian over the packed moments of the basis, and clear the sums."""
    p, pairs, _ = sums.by_size.shape
    entry = 0
    for i in range(len(out)):
        for k in range(i + 1):
            out[i, k] = out[k, i] = shares[i] * shares[k] * across(sums.by_pair, entry)
            entry += 1
    for a in range(below):
        for first in range(2):
            for second in range(first + 1):
                for b in range(below):
                    for c in range(below):
                        term = across(
                            sums.by_size, (a * pairs + place[b, c]) * 3 + 2 - first - second
                        )
                        term += across(
                            sums.by_row, ((a * 2 + first) * p + b) * 2 * p + second * p + c
                        )
                        i, k = first * pairs + place[a, b], second * pairs + place[a, c]
                        out[i, k] += term
                        out[k, i] += term * (first != second)
    lanes.clear(sums.by_pair)
    lanes.clear(sums.by_size)
    lanes.clear(sums.by_row)


@helper
def turn_vector(matrix: Floats, product: Floats, vector: Floats, out: Floats) -> None:
    """Write a gradient over the packed moments, from one over those of the basis.

    `product` is the packed product of the basis's `matrix`, and turns each level's covariances.
    """
    for level in range(4):
        turn, first = product if level < 3 else matrix, level * len(product)
        np.dot(vector[first : first + len(turn)], turn, out[first : first + len(turn)])


@helper
def turn_hessian(matrix: Floats, product: Floats, hessian: Floats, out: Floats) -> None:
    """Do likewise for a Hessian, block by block."""
    for level in range(4):
        left, top = product if level < 3 else matrix, level * len(product)
        for other in range(level + 1):
            right, first = product if other < 3 else matrix, other * len(product)
            block = np.empty((len(left), len(right)))
            for i in range(len(left)):
                vectors.assign(block[i], 1.0, hessian[top + i, first:])
            np.dot(left.T, np.dot(block, right), block)
            for i in range(len(left)):
                for k in range(len(right) if other < level else i + 1):
                    out[top + i, first + k] = out[first + k, top + i] = block[i, k]


@kernel
def differentiate(
    moments: Moments,
    classes: Classes,
    sites: Sites,
    varying: Varying,
    sets: Ints,
    exact: Bools,
    packing: tuple[Ints, Ints, Floats],
    out: Derivatives,
    by_site: Floats,
) -> None:
    """Write each fit's F, whether it is doomed, and its gradient and Hessian over packed moments.

    `packing` has each cell's pair, each pair's cell, and the cells that each moment stands for. If
    `by_site` has rows, it gets each site's gradient for one fit, less the deviations in clusters.
    """
    place, ends, copies = packing
    p = len(place)
    shares = copies / 2
    for i in range(p):
        shares[3 * len(ends) + i] = 1.0
    members = blocks.blank_members(sites.most, p)
    site = blocks.blank_site(p)
    sums = blocks.blank_sums(p)
    gradient = np.empty(len(copies))
    hessian = np.empty((len(copies), len(copies)))
    for f in range(len(sets)):
        r = sets[f]
        own = 1.0 * exact[f]
        first, last = sites.offsets[r], sites.offsets[r + 1]
        basis, value = basis_of(moments, f, sites.counts[r], varying)
        product = packed_product(basis.matrix)
        spike = 0.0
        lanes.clear(sums.value)
        lanes.clear(sums.gradient)
        for k in range(first, last, WIDTH):
            most = blocks.load_sites(sites, k, last, basis, members, site)
            blocks.pool_sites(basis, members, most, site, sums)
            blocks.add_clusters(varying.sites, members, most, own, site, sums)
            blocks.add_rows(varying.sites, own, site, sums)
            blocks.add_pairs(ends, own, site, sums)
            for lane in range(min(WIDTH, last - k)):
                spike = max(spike, lanes.get(sums.spike, 0, lane))
                if len(by_site):
                    for i in range(len(copies)):
                        gradient[i] = copies[i] * lanes.get(site.gradient, i, lane)
                    turn_vector(basis.matrix, product, gradient, by_site[k - first + lane])
        for i in range(len(copies)):
            gradient[i] = across(sums.gradient, i)
        rest, shrunk = add_rows_and_clusters(classes, r, basis, own, gradient, sums)
        gather_hessian(sums, varying.sites, place, shares, hessian)
        out.value[f] = value + rest + across(sums.value, 0)
        out.doomed[f] = max(spike, shrunk) > DOOMED
        turn_vector(basis.matrix, product, gradient * copies, out.gradient[f])
        turn_hessian(basis.matrix, product, hessian, out.hessian[f])


def derivatives(
    sample: ThreeLevelSample, moments: Moments, sets: Ints, exact: Bools, by_site: Floats
) -> Derivatives:
    """Return what `differentiate` writes, with the gradients unpacked."""
    count, p = moments.mean.shape
    cells = np.r_[np.tile(copies(p), 3), np.ones(p)]
    packing = square(p), np.stack(triangle(p), axis=1), cells
    gradient = np.empty((count, len(cells)))
    hessian = np.empty((count, len(cells), len(cells)))
    out = Derivatives(np.empty(count), np.empty(count, bool), gradient, hessian)
    varying = Varying(sample.layout.varying, sample.in_sites)
    assert sample.sites is not None
    moments = moments.map(np.ascontiguousarray)
    differentiate(
        moments, sample.classes, sample.sites, varying, sets, exact, packing, out, by_site
    )
    *levels, mean = np.hsplit(gradient / cells, len(copies(p)) * np.arange(1, 4))
    unpacked = np.concatenate([*(unpack(own, p) for own in levels), mean[..., None]], axis=2)
    return out._replace(gradient=unpacked)


def site_scores(sample: ThreeLevelSample, moments: Moments, r: int) -> Floats:
    """Return each site's d log L over the packed moments, for one fit."""
    assert sample.sites is not None
    offsets, bounds, clusters = sample.sites[:3]
    edges = bounds[offsets[r] : offsets[r + 1] + 1]
    p, v = len(moments.mean), sample.layout.varying
    by_site = np.empty((len(edges) - 1, 3 * len(copies(p)) + p))
    derivatives(sample, moments.map(lambda x: x[None]), np.array([r]), np.zeros(1, bool), by_site)
    own = slice(edges[0], edges[-1])
    scatter = unpack(np.add.reduceat(clusters.scatter[own], edges[:-1] - edges[0]), p)[:, :v, :v]
    count = np.add.reduceat(clusters.size[own] - 1, edges[:-1] - edges[0])
    precision = np.linalg.inv(moments.within[:v, :v])
    within = count[:, None, None] * precision - precision @ scatter @ precision
    by_site[:, : len(copies(v))] += pack(within) * copies(v)
    return -0.5 * by_site
