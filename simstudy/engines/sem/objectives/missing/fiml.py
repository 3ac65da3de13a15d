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

from simstudy.core import Bools, Floats
from simstudy.engines.sem.model.moments import Moments
from simstudy.engines.sem.model.packing import (
    copies,
    square,
)
from simstudy.engines.sem.objectives.missing.cell_pairs import Posterior
from simstudy.engines.sem.objectives.missing.cluster_hessian import (
    add_block,
    cluster_hessian,
    mean_hessian,
    traces_from,
)
from simstudy.engines.sem.observed.patterns import Cells, Patterns
from simstudy.numerics.compiled import helper_in_place, kernel
from simstudy.numerics.linalg.dense import (
    cholesky,
    cholesky_semidefinite,
    inverse_transpose,
    invert_cholesky,
)

DOOMED = 1e3  # how far a cluster's covariance may shrink below its within part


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
    hessian = (mean_hessian if one_level else cluster_hessian)(data.cells, precision, post, exact)
    by_within, packed, weights = _pattern_terms(data, precision, post, exact)
    by_between = post.precision.sum(axis=0) - post.h.T @ post.h
    hessian[: len(copies(p)), : len(copies(p))] += traces_from(packed.T @ weights, square(p))
    return np.c_[by_within, by_between, -2 * post.h.sum(axis=0)], hessian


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
            add_block(cells.rows[c], precisions[cells.pattern[c]], root, 0, 0)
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
            add_block(1.0, inside, squares[k], 0, 0)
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
