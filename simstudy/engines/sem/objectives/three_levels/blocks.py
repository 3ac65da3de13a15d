"""The terms of eight sites at a time, for complete data.

In a basis where W = diag(w) and B2 = diag(d), the mean of a cluster of n has the diagonal precision
a = n / (w + n d) given its site. With F the sum of a site's a, and the shares s = a / F, the site's
mean is m = sum s (cluster mean - mu), and has the precision H = (1 / F + B3)^-1. The site adds

    ln|F| - ln|H| + m'Hm + sum a (cluster mean - mu - m)^2

to what its rows and clusters add alone. Derivation: docs/methods/sem.md, "Three levels".
"""

from typing import NamedTuple

import numpy as np

from simstudy.core import Floats, Ints
from simstudy.engines.sem.observed.sites import Sites
from simstudy.numerics.compiled import helper, helper_in_place
from simstudy.numerics.simd import lanes
from simstudy.numerics.simd.gauss_jordan import invert_lanes
from simstudy.numerics.simd.lanes import WIDTH, Lanes


class Basis(NamedTuple):
    """One fit's moments in the basis T, which leaves the items of level 3 only as they are."""

    matrix: Floats  # T'
    within: Floats  # w, 1 or 0, for the items that vary within sites
    between: Floats  # d
    top: Floats  # T'B3 T
    mean: Floats  # mu itself


class Members(NamedTuple):
    """The clusters of eight sites. One that has fewer is filled up with clusters of no weight."""

    size: Lanes  # (clusters,)
    present: Lanes
    precision: Lanes  # (clusters, p), a
    gap: Lanes  # (clusters, p), T'(cluster mean - mu)


class Site(NamedTuple):
    """Eight sites. The first axis of `reach` and `pull` is the level."""

    present: Lanes  # in its first cell
    weight: Lanes  # F
    variance: Lanes  # 1 / F
    mean: Lanes  # m
    precision: Lanes  # H
    residual: Lanes  # h = H m
    reach: Lanes  # (3, p, p), e: how a level's covariance enters that of m
    pull: Lanes  # (3, p, p), t: how it enters m itself
    gradient: Lanes  # (moments,), with each pair once
    share: Lanes  # (p,), s of one cluster
    own: Lanes  # (p,), v of one cluster


class Sums(NamedTuple):
    """What all sites add to."""

    value: Lanes  # (1,)
    spike: Lanes  # (1,), of one block: the sum of tr(H / F)
    gradient: Lanes
    by_size: Lanes  # (p, pairs, 3): the clusters' terms of C, over 1, n and n^2
    by_row: Lanes  # (p, 2 p, 2 p): the sites' terms of C
    by_pair: Lanes  # the lower triangle of the terms with H, over the packed moments
    pulled: Lanes  # (3 pairs, p), H z of one block
    products: Lanes  # (pairs, pairs), of H's entries in one block


@helper
def blank_members(most: int, p: int) -> Members:
    return Members(
        lanes.zeros(most), lanes.zeros(most), lanes.matrix(most, p), lanes.matrix(most, p)
    )


@helper
def blank_site(p: int) -> Site:
    rows = lanes.matrix(7, p)
    reach, pull = lanes.zeros(3 * p * p).reshape(3, p, p), lanes.zeros(3 * p * p).reshape(3, p, p)
    gradient = lanes.zeros(3 * p * (p + 1) // 2 + p)
    return Site(
        rows[0],
        rows[1],
        rows[2],
        rows[3],
        lanes.matrix(p, p),
        rows[4],
        reach,
        pull,
        gradient,
        rows[5],
        rows[6],
    )


@helper
def blank_sums(p: int) -> Sums:
    pairs = p * (p + 1) // 2
    moments = 3 * pairs + p
    by_size = lanes.zeros(3 * p * pairs).reshape(p, pairs, 3)
    by_row = lanes.zeros(4 * p * p * p).reshape(p, 2 * p, 2 * p)
    by_pair = lanes.zeros(moments * (moments + 1) // 2)
    scratch = lanes.matrix(3 * pairs, p), lanes.matrix(pairs, pairs)
    return Sums(
        lanes.zeros(1), lanes.zeros(1), lanes.zeros(moments), by_size, by_row, by_pair, *scratch
    )


@helper_in_place
def load_sites(sites: Sites, first: int, last: int, basis: Basis, to: Members, site: Site) -> int:
    """Load the sites from `first`, and return the most clusters that any has."""
    p = len(basis.mean)
    raw = site.own
    most = 0
    for lane in range(WIDTH):
        k = min(first + lane, last - 1)
        most = max(most, sites.bounds[k + 1] - sites.bounds[k])
        lanes.put(site.present, 0, lane, 1.0 * (first + lane < last))
    for lane in range(WIDTH):
        k = min(first + lane, last - 1)
        begin, end = sites.bounds[k], sites.bounds[k + 1]
        for j in range(most):
            cluster = np.uint64(min(begin + j, end - 1))
            lanes.put(to.size, j, lane, sites.clusters.size[cluster])
            lanes.put(to.present, j, lane, 1.0 * (begin + j < end))
            for i in range(p):
                lanes.put(to.gap, j * p + i, lane, sites.clusters.mean[cluster, i])
    for j in range(most):
        for i in range(p):
            raw[i] = to.gap[j, i] - basis.mean[i]
        for i in range(p):
            total = lanes.splat(0.0)
            for k in range(p):
                total += basis.matrix[i, k] * raw[k]
            to.gap[j, i] = total
        for i in range(len(basis.within)):
            variance = basis.within[i] + to.size[j] * basis.between[i]
            to.precision[j, i] = to.present[j] * to.size[j] / variance
    return most


@helper_in_place
def pool_sites(basis: Basis, members: Members, most: int, site: Site, sums: Sums) -> None:
    """Fill F, m, H and h, and add to the deviance. An item of the top level is seen exactly."""
    p = len(basis.mean)
    h = site.precision
    value = lanes.splat(0.0)
    for i in range(p):
        site.weight[i], site.variance[i] = lanes.splat(0.0), lanes.splat(0.0)
        site.mean[i] = members.gap[0, i]
        if i < len(basis.within):
            total = lanes.splat(0.0)
            for j in range(most):
                site.weight[i] += members.precision[j, i]
                total += members.precision[j, i] * members.gap[j, i]
            site.variance[i] = 1.0 / site.weight[i]
            site.mean[i] = total * site.variance[i]
            value += lanes.log(site.weight[i])
            for j in range(most):
                gap = members.gap[j, i] - site.mean[i]
                value += members.precision[j, i] * gap * gap
        for k in range(i + 1):
            h[i, k] = lanes.splat(basis.top[i, k])
        h[i, i] += site.variance[i]
    value += invert_lanes(h, p)
    sums.spike[0] = lanes.splat(0.0)
    for i in range(p):
        total = lanes.splat(0.0)
        for k in range(p):
            total += h[i, k] * site.mean[k]
        site.residual[i] = total
        value += total * site.mean[i]
        sums.spike[0] += h[i, i] * site.variance[i]
    sums.value[0] += site.present[0] * value


@helper_in_place
def add_clusters(
    below: int, members: Members, most: int, exact: float, site: Site, sums: Sums
) -> None:
    """Fill the sites' gradients, e and t, and add their clusters' terms of C."""
    p = len(site.mean)
    pairs = p * (p + 1) // 2
    sign = 1.0 - 2.0 * exact
    s, v, h = site.share, site.own, site.precision
    lanes.clear(site.gradient)
    lanes.clear(site.reach)
    lanes.clear(site.pull)
    for j in range(most):
        a = members.precision[j]
        inverse = 1.0 / members.size[j]
        pair = 0
        for i in range(below):
            s[i] = a[i] * site.variance[i]
            v[i] = a[i] * (members.gap[j, i] - site.mean[i]) + s[i] * site.residual[i]
        for i in range(below):
            for k in range(below):
                site.pull[0, i, k] += inverse * (s[i] * v[k])
                site.pull[1, i, k] += s[i] * v[k]
            for k in range(i + 1):
                both, square = s[i] * s[k], v[i] * v[k]
                site.reach[0, i, k] += inverse * both
                site.reach[1, i, k] += both
                alone = a[i] if i == k else lanes.splat(0.0)
                lost = alone * s[i] - both * h[i, k]
                site.gradient[pair] += inverse * (alone - lost - square)
                site.gradient[pairs + pair] += alone - lost - square
                term = site.present[0] * (sign * (alone - 2.0 * lost) + 2.0 * exact * square)
                for row in range(below):
                    weighted = a[row] * term
                    sums.by_size[row, pair, 0] += weighted
                    sums.by_size[row, pair, 1] += weighted * inverse
                    sums.by_size[row, pair, 2] += weighted * (inverse * inverse)
                pair += 1
    pair = 0
    for i in range(p):
        site.gradient[3 * pairs + i] = -2.0 * site.residual[i]
        for k in range(i + 1):
            site.gradient[2 * pairs + pair] = h[i, k] - site.residual[i] * site.residual[k]
            site.reach[2, i, k] = lanes.splat(1.0)
            site.pull[2, i, k], site.pull[2, k, i] = site.residual[k], site.residual[i]
            for level in range(3):
                site.reach[level, k, i] = site.reach[level, i, k]
            pair += 1
    for k in range(len(site.gradient)):
        sums.gradient[k] += site.present[0] * site.gradient[k]


@helper_in_place
def add_rows(below: int, exact: float, site: Site, sums: Sums) -> None:
    """Add the sites' terms of C."""
    p = len(site.mean)
    sign = 1.0 - 2.0 * exact
    for a in range(below):
        weight = site.present[0] * site.weight[a]
        for first in range(2):
            for b in range(below):
                reach = sign * weight * site.reach[first, a, b]
                pull = 2.0 * exact * weight * site.pull[first, a, b]
                for second in range(first + 1):
                    out = sums.by_row[a, first * p + b, second * p :]
                    out[b] += reach * site.reach[second, a, b] * site.weight[b]
                    for c in range(below):
                        out[c] -= 2.0 * reach * site.reach[second, a, c] * site.precision[b, c]
                        out[c] -= pull * site.pull[second, a, c]


@helper_in_place
def add_pairs(ends: Ints, exact: float, site: Site, sums: Sums) -> None:
    """Add 2 z'Hz - tr(H S H S), or its expectation. `ends` are each pair's two items."""
    p = len(site.mean)
    pairs = len(ends)
    h = site.precision
    present = site.present[0]
    pulled = sums.pulled
    sign = 2.0 - 4.0 * exact
    entry = np.uint64(0)
    for one in range(pairs):
        a, b = ends[one, 0], ends[one, 1]
        for two in range(pairs):
            c, d = ends[two, 0], ends[two, 1]
            sums.products[one, two] = h[a, c] * h[b, d] + h[a, d] * h[b, c]
    for first in range(3):
        for one in range(pairs):
            a, b, row = ends[one, 0], ends[one, 1], first * pairs + one
            x, y = site.pull[first, a, b], site.pull[first, b, a]
            for i in range(p):
                pulled[row, i] = 2.0 * exact * present * (h[i, a] * x + h[i, b] * y)
            reach = sign * present * site.reach[first, a, b]
            for second in range(first + 1):
                for two in range(pairs if second < first else one + 1):
                    c, d = ends[two, 0], ends[two, 1]
                    term = reach * site.reach[second, c, d] * sums.products[one, two]
                    term += pulled[row, c] * site.pull[second, c, d]
                    sums.by_pair[entry] += term + pulled[row, d] * site.pull[second, d, c]
                    entry += np.uint64(1)
    for i in range(p):
        for column in range(3 * pairs):
            sums.by_pair[entry] += pulled[column, i]
            entry += np.uint64(1)
        for k in range(i + 1):
            sums.by_pair[entry] += 2.0 * present * h[i, k]
            entry += np.uint64(1)
