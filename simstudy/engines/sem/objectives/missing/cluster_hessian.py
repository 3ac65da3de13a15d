"""The clusters' terms of the Hessian with missing values, in the symbols of `fiml`.

Derivation: docs/methods/sem.md, "Missing values".
"""

import math

import numpy as np

from simstudy.core import Floats, Ints
from simstudy.engines.sem.model.packing import (
    copies,
    pack,
    packed_product,
    square,
    triangle,
)
from simstudy.engines.sem.objectives.missing.cell_pairs import Posterior, add_within_rows
from simstudy.engines.sem.observed.patterns import Cells
from simstudy.numerics.compiled import helper, helper_in_place, kernel

MANY_ITEMS = 7  # from which sums over pairs of cells cost less than the matrix D


def cluster_hessian(cells: Cells, precisions: Floats, post: Posterior, exact: bool) -> Floats:
    """Return the Hessian's terms that belong to clusters, each by the way that costs it least."""
    p, sign = precisions.shape[1], -1.0 if exact else 1.0
    pairs = len(copies(p))
    paired = (np.diff(cells.bounds) <= 1.5 * p) & (p >= MANY_ITEMS)
    crowded = np.flatnonzero(~paired)
    hessian = _cluster_sums(cells, crowded, precisions, post, square(p), copies(p), exact)
    if paired.any():
        if not exact:
            post = post._replace(h=np.zeros_like(post.h), r=np.zeros_like(post.r))
        add_within_rows(cells, np.flatnonzero(paired), precisions, post, sign, hessian)
        precision, h = post.precision[paired], post.h[paired]
        between, mean = slice(pairs, 2 * pairs), slice(2 * pairs, None)
        hessian[between, between] += traces(
            precision, sign * precision + 2 * h[:, :, None] * h[:, None]
        )
        hessian[between, mean] += _with_means(h, precision)
        hessian[mean, between] = hessian[between, mean].T
        hessian[mean, mean] += 2 * precision.sum(axis=0)
    hessian[pairs:, :pairs] = hessian[:pairs, pairs:].T
    return hessian


def mean_hessian(cells: Cells, precisions: Floats, post: Posterior, exact: bool) -> Floats:
    """Return what is left of the clusters' terms with one level: those of the means."""
    p = precisions.shape[1]
    pairs = len(copies(p))
    hessian = np.zeros((2 * pairs + p, 2 * pairs + p))
    hessian[-p:, -p:] = 2 * post.precision.sum(axis=0)
    if exact:
        hessian[:pairs, -p:] = _with_means(cells.rows[:, None] * post.r, precisions[cells.pattern])
        hessian[-p:, :pairs] = hessian[:pairs, -p:].T
    return hessian


def _with_means(residuals: Floats, precisions: Floats) -> Floats:
    """Return the sum over k of 2 m' precisions[k] X residuals[k], for a packed X and each m."""
    p = residuals.shape[1]
    by_mean = np.tensordot(residuals, precisions, (0, 0))
    return (by_mean + by_mean.swapaxes(0, 1))[triangle(p)] * copies(p)[:, None]


def traces(first: Floats, second: Floats) -> Floats:
    """Return the sum over k of tr(X first[k] Y second[k]), for the packed entries of X and Y."""
    p = first.shape[1]
    return traces_from(pack(first).T @ pack(second), square(p))


@kernel
def traces_from(products: Floats, place: Ints) -> Floats:
    out = np.empty(products.shape)
    for a in range(len(place)):
        for b in range(a + 1):
            for c in range(len(place)):
                ac, bc = place[a, c], place[b, c]
                for d in range(c + 1):
                    ad, bd = place[a, d], place[b, d]
                    total = (
                        products[ac, bd] + products[bd, ac] + products[ad, bc] + products[bc, ad]
                    )
                    out[place[a, b], place[c, d]] = total / ((1 + (a == b)) * (1 + (c == d)))
    return out


@helper_in_place
def add_block(weight: float, block: Floats, out: Floats, row: int, column: int) -> None:
    for i in range(block.shape[0]):
        for k in range(block.shape[1]):
            out[np.uint64(row + i), np.uint64(column + k)] += weight * block[i, k]


@helper
def within_change(cells: Cells, j: int, precisions: Floats, place: Ints) -> Floats:
    """Return the matrix D that takes a packed X to the cluster's packed sum of P X P."""
    first, p = cells.bounds[j], len(place)
    pairs = p * (p + 1) // 2
    packed, out = np.empty((cells.bounds[j + 1] - first, pairs)), np.empty((pairs, pairs))
    for c in range(len(packed)):
        root, precision = math.sqrt(cells.rows[first + c]), precisions[cells.pattern[first + c]]
        for a in range(p):
            for b in range(a + 1):
                packed[c, place[a, b]] = root * precision[a, b]
    products = np.dot(packed.T, packed)
    for a in range(p):
        for b in range(a + 1):
            for c in range(p):
                for d in range(c + 1):
                    mirror = products[place[a, d], place[b, c]] * (c != d)
                    out[place[a, b], place[c, d]] = products[place[a, c], place[b, d]] + mirror
    return out


@kernel
def _cluster_sums(
    cells: Cells,
    clusters: Ints,
    precisions: Floats,
    post: Posterior,
    place: Ints,
    copies: Floats,
    exact: bool,
) -> Floats:
    """Return the Hessian's terms that belong to `clusters`, but for those below W's block.

    For changes X of W, Y of B and m of mu, let t = sum P X r and u = Y h + m. A cluster adds
    2 (u'Hu + 2 t'Nu - t'Mt) - tr(M DX M DX) - 2 tr(DX N Y N') - tr(H Y H Y). In expectation r and
    h drop out, and the traces change their sign.
    """
    p, pairs, sign = len(place), len(copies), -1.0 if exact else 1.0
    hessian = np.zeros((2 * pairs + p, 2 * pairs + p))
    for j in clusters:
        t, u = np.zeros((p, pairs)), np.zeros((p, pairs + p))
        for c in range(cells.bounds[j], cells.bounds[j + 1]):
            k, count = cells.pattern[c], cells.rows[c]
            for a in range(p):
                for b in range(p):
                    for i in range(p if exact else 0):
                        t[i, place[a, b]] += count * precisions[k, a, i] * post.r[c, b]
        change, own = within_change(cells, j, precisions, place), packed_product(post.precision[j])
        weighted = np.empty((pairs, pairs))
        for row in range(pairs):
            for column in range(pairs):
                weighted[column, row] = copies[row] * change[row, column]
                own[row, column] *= copies[row]
        for a in range(p):
            u[a, pairs + a] = 1.0
            for b in range(p if exact else 0):
                u[a, place[a, b]] = post.h[j, b]
        add_block(sign, np.dot(weighted, np.dot(packed_product(post.m[j]), change)), hessian, 0, 0)
        add_block(sign, np.dot(weighted, packed_product(post.n[j])), hessian, 0, pairs)
        add_block(sign, own, hessian, pairs, pairs)
        add_block(2.0, np.dot(u.T, np.dot(post.precision[j], u)), hessian, pairs, pairs)
        if exact:
            add_block(2.0, np.dot(t.T, np.dot(post.n[j], u)), hessian, 0, pairs)
            add_block(-2.0, np.dot(t.T, np.dot(post.m[j], t)), hessian, 0, 0)
    return hessian
