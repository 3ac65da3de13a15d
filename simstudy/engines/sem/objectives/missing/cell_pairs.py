"""The clusters' part of the Hessian with missing values, as sums over pairs of their cells.

For a cluster of c cells this takes c^2 p^4 steps, where its matrix D (see `fiml`) takes p^6.
Every term is tr(X K Y K') for some K, and sums of those are read from the Gram matrix of the Ks.
Derivation: docs/methods/sem.md, "Missing values".
"""

import math
from typing import NamedTuple

import numpy as np

from simstudy.core import Floats, Ints
from simstudy.engines.sem.model.packing import copies, square
from simstudy.engines.sem.observed.patterns import Cells
from simstudy.numerics.compiled import kernel
from simstudy.numerics.simd.gram import gram

ROOM = 100_000  # entries of the Ks to hold at once


class Posterior(NamedTuple):
    """M, N, H and h of each cluster, and the mean r of each cell."""

    m: Floats
    n: Floats
    precision: Floats
    h: Floats
    r: Floats


class Factors(NamedTuple):
    """Some clusters' matrices, one in each column, times the roots of how often they count."""

    symmetric: Floats  # the packed symmetric part of P M P + r r', for each pair of cells
    skew: Floats  # the rest of it, for two different cells
    across: Floats  # P N - r h' of each cell, flattened
    residuals: Floats  # r of each cell
    squares: Floats  # each cluster's packed sum of r r', in a row


def add_within_rows(
    cells: Cells, clusters: Ints, precisions: Floats, post: Posterior, sign: float, hessian: Floats
) -> None:
    """Add what `clusters` give to the rows of W. For the expected Hessian, r and h must be 0."""
    p = precisions.shape[1]
    twice = copies(p)
    pairs = len(twice)
    rows, columns = np.tril_indices(p)
    grams: list[Floats] = []
    by_mean = np.zeros((p, p * p))
    squares = []
    load = np.cumsum(np.diff(cells.bounds)[clusters] ** 2) // max(ROOM // pairs, 4 * pairs)
    for some in np.split(clusters, np.flatnonzero(np.diff(load)) + 1):
        own = _factors(cells, some, precisions, post)
        parts = [_gram(matrix) for matrix in (own.symmetric, own.skew, own.across)]
        grams = [np.add(*both, out=both[0]) for both in zip(grams, parts, strict=False)] or parts
        if sign < 0:
            by_mean += own.residuals @ own.across.T
        squares.append(own.squares * twice)
    symmetric, skew, across = grams
    _add_traces(symmetric, skew, across, square(p), sign, hessian)
    if sign < 0:  # take back the products of r r' and r h' with themselves, and add the means
        within = np.vstack(squares)
        h = post.h[clusters]
        hessian[:pairs, :pairs] += within.T @ within
        hessian[:pairs, pairs : 2 * pairs] += within.T @ (h[:, rows] * h[:, columns] * twice)
        by_mean = by_mean.reshape(p, p, p)
        mirrored = (by_mean[rows, columns] + by_mean[columns, rows]) * twice[:, None]
        hessian[:pairs, 2 * pairs :] += mirrored + 2 * within.T @ h


def _gram(matrix: Floats) -> Floats:
    out = np.empty((len(matrix), len(matrix)))
    gram(matrix, np.arange(len(matrix)), out)
    return out


@kernel
def _factors(cells: Cells, clusters: Ints, precisions: Floats, post: Posterior) -> Factors:
    p = precisions.shape[1]
    pairs = p * (p + 1) // 2
    singles = couples = 0
    for j in clusters:
        count = cells.bounds[j + 1] - cells.bounds[j]
        singles += count
        couples += count * (count - 1) // 2
    out = Factors(
        np.empty((pairs, singles + couples)),
        np.empty((pairs, couples)),
        np.empty((p * p, singles)),
        np.empty((p, singles)),
        np.zeros((len(clusters), pairs)),
    )
    left, product = np.empty((p, p)), np.empty((p, p))
    single = couple = 0
    for i in range(len(clusters)):
        j = clusters[i]
        for c in range(cells.bounds[j], cells.bounds[j + 1]):
            r = post.r[c]
            root = math.sqrt(cells.rows[c])
            np.dot(precisions[cells.pattern[c]], post.n[j], product)
            for a in range(p):
                out.residuals[a, single] = root * r[a]
                for b in range(p):
                    out.across[a * p + b, single] = root * (product[a, b] - r[a] * post.h[j, b])
                for b in range(a + 1):
                    out.squares[i, a * (a + 1) // 2 + b] += cells.rows[c] * r[a] * r[b]
            np.dot(precisions[cells.pattern[c]], post.m[j], left)
            for d in range(cells.bounds[j], c + 1):
                np.dot(left, precisions[cells.pattern[d]], product)
                weight = 0.5 * root * math.sqrt(cells.rows[d] * (1 if c == d else 2))
                for a in range(p):
                    for b in range(p):
                        product[a, b] = weight * (product[a, b] + r[a] * post.r[d, b])
                column, pair = np.uint64(single + couple), np.uint64(0)
                for a in range(p):
                    for b in range(a + 1):
                        out.symmetric[pair, column] = product[a, b] + product[b, a]
                        if c != d:
                            out.skew[pair, np.uint64(couple)] = product[a, b] - product[b, a]
                        pair += np.uint64(1)
                couple += c != d
            single += 1
    return out


@kernel
def _add_traces(
    symmetric: Floats, skew: Floats, across: Floats, place: Ints, sign: float, hessian: Floats
) -> None:
    """Add the sums of tr(X K Y K') from the Gram matrices: X is of W, and Y of W and then of B."""
    p, pairs = len(place), len(symmetric)
    for a in range(p):
        for b in range(a + 1):
            for c in range(p):
                ac, bc = place[a, c], place[b, c]
                for d in range(c + 1):
                    ad, bd = place[a, d], place[b, d]
                    weight = sign * (1 if a == b else 2) * (0.5 if c == d else 1.0)
                    within = symmetric[ac, bd] + symmetric[bc, ad]
                    within += skew[ac, bd] * (1 if (a < c) == (b < d) else -1)
                    within += skew[bc, ad] * (1 if (b < c) == (a < d) else -1)
                    between = across[a * p + c, b * p + d] + across[b * p + c, a * p + d]
                    hessian[place[a, b], place[c, d]] += weight * within
                    hessian[place[a, b], pairs + place[c, d]] += weight * between
