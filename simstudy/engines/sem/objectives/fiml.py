"""The deviance of one data set with missing values, and its derivatives over the moments.

A row has the precision P, the inverse of its observed part of W with zeros elsewhere. A cluster
has A = sum P and b = sum P (y - mu). By the Woodbury identity its effect has the posterior
covariance M = N B and mean M b, with N = (I + B A)^-1. Then each row has the residual
r = P (y - mu - M b), their sum is h = N'b, and H = A N is the precision of the whole cluster.
Derivation: docs/methods/sem.md, "Missing values".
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
)
from simstudy.engines.sem.objectives.cell_pairs import Posterior, add_within_rows
from simstudy.engines.sem.observed.patterns import Cells, Patterns
from simstudy.numerics.compiled import helper, helper_in_place, kernel
from simstudy.numerics.linalg.dense import (
    cholesky,
    cholesky_semidefinite,
    inverse_transpose,
    invert_cholesky,
)

DOOMED = 1e3  # how far a cluster's covariance may shrink below its within part
MANY_ITEMS = 7  # from which sums over pairs of cells cost less than the matrix D


class State(NamedTuple):
    deviance: float
    doomed: bool
    precisions: Floats  # P of each pattern
    posterior: Posterior


@np.errstate(all="ignore")
def state_at(data: Patterns, moments: Moments) -> State | None:
    """Return the state at one fit's moments, or None outside the likelihood's domain."""
    mean, (within, between) = moments
    lent = np.diag(data.lent)
    precisions, log_dets = _precisions(data.observed, within + lent)
    if np.isnan(log_dets).any():
        return None
    deviance, spike, posterior = _posteriors(data.cells, precisions, mean.copy(), between - lent)
    deviance += float(data.rows @ log_dets + np.vdot(precisions, data.pooled))
    return State(deviance, spike > DOOMED, precisions, posterior) if np.isfinite(deviance) else None


def derivatives(
    data: Patterns, state: State, exact: bool, one_level: bool = False
) -> tuple[Floats, Floats]:
    """Return dF as (G_W, G_B, dF / d mu) side by side, and the Hessian over the packed moments.

    The expected Hessian is that given the patterns. With `one_level` it leaves out the rows of B.
    """
    precision, post = state.precisions, state.posterior
    p = len(data.lent)
    hessian = (_mean_hessian if one_level else _cluster_hessian)(data.cells, precision, post, exact)
    by_within, packed, weights = _pattern_terms(data, precision, post, exact)
    by_between = post.precision.sum(axis=0) - post.h.T @ post.h
    hessian[: len(copies(p)), : len(copies(p))] += _traces_from(packed.T @ weights, square(p))
    return np.c_[by_within, by_between, -2 * post.h.sum(axis=0)], hessian


def _mean_hessian(cells: Cells, precisions: Floats, post: Posterior, exact: bool) -> Floats:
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


def _cluster_hessian(cells: Cells, precisions: Floats, post: Posterior, exact: bool) -> Floats:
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


def cluster_scores(data: Patterns, state: State) -> Floats:
    """Return each cluster's d log L over the packed moments, (clusters, moments)."""
    return _cluster_scores(data.cells, data.scatter, state.precisions, state.posterior)


@kernel
def _cluster_scores(cells: Cells, scatter: Floats, precisions: Floats, post: Posterior) -> Floats:
    p, pairs = precisions.shape[1], scatter.shape[1]
    out = np.zeros((len(post.h), 2 * pairs + p))
    spread, half = np.empty((p, p)), np.empty((p, p))
    for j in range(len(out)):
        for c in range(cells.bounds[j], cells.bounds[j + 1]):
            precision, count, pair = precisions[cells.pattern[c]], cells.rows[c], np.uint64(0)
            for a in range(p):
                for b in range(a + 1):
                    spread[a, b] = spread[b, a] = scatter[c, pair] + count * post.m[j, a, b]
                    pair += np.uint64(1)
            np.dot(precision, spread, half)
            np.dot(half, precision, spread)
            for a in range(p):
                for b in range(a + 1):
                    own = spread[a, b] + count * (post.r[c, a] * post.r[c, b] - precision[a, b])
                    out[j, np.uint64(a * (a + 1) // 2 + b)] += own
        for a in range(p):
            first = a * (a + 1) // 2
            for b in range(a + 1):
                out[j, pairs + first + b] = post.h[j, a] * post.h[j, b] - post.precision[j, a, b]
            out[j, first + a] /= 2
            out[j, pairs + first + a] /= 2
            out[j, 2 * pairs + a] = post.h[j, a]
    return out


def traces(first: Floats, second: Floats) -> Floats:
    """Return the sum over k of tr(X first[k] Y second[k]), for the packed entries of X and Y."""
    p = first.shape[1]
    return _traces_from(pack(first).T @ pack(second), square(p))


@kernel
def _traces_from(products: Floats, place: Ints) -> Floats:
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


@kernel
def _precisions(observed: Bools, within: Floats) -> tuple[Floats, Floats]:
    """Return each pattern's P, and ln|2 pi W| over its items: NaN unless that is definite."""
    count, p = observed.shape
    out, log_dets, root = np.empty((count, p, p)), np.zeros(count), np.empty((p, p))
    for k in range(count):
        for a in range(p):
            for b in range(a + 1):
                root[a, b] = within[a, b] if observed[k, a] and observed[k, b] else 1.0 * (a == b)
        if not cholesky(root) > 0:
            log_dets[k] = np.nan
            break
        invert_cholesky(root, out[k])
        for a in range(p):
            if observed[k, a]:
                log_dets[k] += math.log(2 * math.pi * root[a, a] ** 2)
            else:
                out[k, a, a] = 0.0
    return out, log_dets


@helper_in_place
def _multiply(matrix: Floats, vector: Floats, weight: float, out: Floats) -> None:
    for i in range(len(out)):
        for k in range(len(vector)):
            out[i] += weight * matrix[i, k] * vector[k]


@helper_in_place
def _add(weight: float, block: Floats, out: Floats, row: int, column: int) -> None:
    for i in range(block.shape[0]):
        for k in range(block.shape[1]):
            out[np.uint64(row + i), np.uint64(column + k)] += weight * block[i, k]


@kernel
def _posteriors(
    cells: Cells, precisions: Floats, mu: Floats, between: Floats
) -> tuple[float, float, Posterior]:
    """Return the clusters' part of F, the most that a covariance shrinks, and the posteriors."""
    p, shape = len(mu), (len(cells.bounds) - 1, len(mu), len(mu))
    post = Posterior(
        np.empty(shape),
        np.empty(shape),
        np.empty(shape),
        np.zeros(shape[:2]),
        np.zeros(cells.mean.shape),
    )
    deviance, spike, gap = 0.0, 0.0, np.empty(p)
    for j in range(shape[0]):
        root, b, effect = np.zeros((p, p)), np.zeros(p), np.zeros(p)
        for c in range(cells.bounds[j], cells.bounds[j + 1]):
            for i in range(p):
                gap[i] = cells.mean[c, i] - mu[i]
            _multiply(precisions[cells.pattern[c]], gap, 1.0, post.r[c])
            _add(cells.rows[c], precisions[cells.pattern[c]], root, 0, 0)
            for i in range(p):
                b[i] += cells.rows[c] * post.r[c, i]
                deviance += cells.rows[c] * gap[i] * post.r[c, i]
        cholesky_semidefinite(root)  # A = L L', and then H = L (I + L'BL)^-1 L'
        for i in range(p):
            for k in range(i):
                root[k, i] = 0.0
        inner = np.dot(root.T, np.dot(between, root))
        for i in range(p):
            inner[i, i] += 1
        least = cholesky(inner)
        if not least > 0:
            return np.nan, spike, post
        half, spike = np.dot(root, inverse_transpose(inner)), max(spike, 1 / least)
        np.dot(half, half.T, post.precision[j])
        np.dot(between, post.precision[j], post.n[j])
        for i in range(p):
            for k in range(p):
                post.n[j, i, k] = (i == k) - post.n[j, i, k]
                post.h[j, k] += post.n[j, i, k] * b[i]
        np.dot(post.n[j], between, post.m[j])
        _multiply(post.m[j], b, 1.0, effect)
        for i in range(p):
            deviance += 2 * math.log(inner[i, i]) - b[i] * effect[i]
        for c in range(cells.bounds[j], cells.bounds[j + 1]):
            _multiply(precisions[cells.pattern[c]], effect, -1.0, post.r[c])
    return deviance, spike, post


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
def _pattern_terms(
    data: Patterns, precisions: Floats, post: Posterior, exact: bool
) -> tuple[Floats, Floats, Floats]:
    """Return G_W, and each pattern's packed P and U, whose tr(X P X U) add to the Hessian."""
    cells, (count, p, _) = data.cells, precisions.shape
    shared, squares = np.zeros((count, p, p)), np.zeros((count, p, p))  # sums of P M P and r r'
    for j in range(len(post.m)):
        for c in range(cells.bounds[j], cells.bounds[j + 1]):
            k, rows = cells.pattern[c], cells.rows[c]
            for a in range(p):
                for b in range(p):
                    shared[k, a, b] += rows * post.m[j, a, b]
                    squares[k, a, b] += rows * post.r[c, a] * post.r[c, b]
    gradient, half, inside = np.zeros((p, p)), np.empty((p, p)), np.empty((p, p))
    packed, weights = np.empty((count, p * (p + 1) // 2)), np.empty((count, p * (p + 1) // 2))
    for k in range(count):
        np.dot(precisions[k], shared[k], half)
        np.dot(half, precisions[k], shared[k])
        if data.rows[k] > 1:
            np.dot(precisions[k], data.pooled[k], half)
            np.dot(half, precisions[k], inside)
            _add(1.0, inside, squares[k], 0, 0)
        for a in range(p):
            for b in range(a + 1):
                whole, pair = data.rows[k] * precisions[k, a, b], np.uint64(a * (a + 1) // 2 + b)
                gradient[a, b] += whole - shared[k, a, b] - squares[k, a, b]
                expected = whole - 2 * shared[k, a, b]
                packed[k, pair] = precisions[k, a, b]
                weights[k, pair] = 2 * squares[k, a, b] - expected if exact else expected
    for a in range(p):
        for b in range(a):
            gradient[b, a] = gradient[a, b]
    return gradient, packed, weights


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
        _add(sign, np.dot(weighted, np.dot(packed_product(post.m[j]), change)), hessian, 0, 0)
        _add(sign, np.dot(weighted, packed_product(post.n[j])), hessian, 0, pairs)
        _add(sign, own, hessian, pairs, pairs)
        _add(2.0, np.dot(u.T, np.dot(post.precision[j], u)), hessian, pairs, pairs)
        if exact:
            _add(2.0, np.dot(t.T, np.dot(post.n[j], u)), hessian, 0, pairs)
            _add(-2.0, np.dot(t.T, np.dot(post.m[j], t)), hessian, 0, 0)
    return hessian
