"""Bell and McCaffrey's cluster-robust covariance, with Pustejovsky and Tipton's (2018) tests.

The fixed columns are whitened, so that the model's own covariance of their effects is I.
Derivation: docs/methods/trials.md, "CR2".
"""

import math
from typing import Any, NamedTuple

import numpy as np

from simstudy.core import Floats, Ints
from simstudy.engines.mixed.gaussian.likelihood import Point
from simstudy.engines.mixed.gaussian.residuals.likelihood import band_at, effects_root, whitened
from simstudy.engines.mixed.inference.effects import FixedEffects, Reference
from simstudy.numerics.compiled import helper, kernel
from simstudy.numerics.linalg.dense import (
    cholesky,
    cholesky_semidefinite,
    identity,
    inverse_transpose,
)
from simstudy.numerics.linalg.lapack import factor_large
from simstudy.numerics.linalg.vectors import add, assign, dot, rescale

NULL = 1e-13  # an eigenvalue of the bracket that counts as zero, relative to V's largest entry


class Clusters(NamedTuple):
    """What each cluster adds, with B its adjusted influence on the fixed effects."""

    ends: Ints  # (R + 1,), fit r has the clusters ends[r]:ends[r + 1]
    scores: Floats  # (clusters, p), B'r
    variances: Floats  # (clusters, p, p), B'V B
    leverages: Floats  # (clusters, p, p), X'B

    @classmethod
    def blank(cls, counts: Ints, p: int) -> "Clusters":
        total = counts.sum()
        matrices = np.full((2, total, p, p), np.nan)
        return cls(np.r_[0, counts.cumsum()], np.full((total, p), np.nan), *matrices)


@helper
def compressed(columns: Floats) -> Floats:
    """Return as few rows as have the same cross-products."""
    root = np.dot(columns.T, columns)
    cholesky_semidefinite(root)
    out = np.zeros(root.shape)
    rank = 0
    for j in range(len(root)):
        for i in range(j, len(root)):
            out[rank, i] = root[i, j]
        rank += root[j, j] > 0
    return out[: max(rank, 1)]


@helper
def add_cluster(residual: Floats, columns: Floats, q: int, out: Clusters, j: int) -> None:
    """Fill in a cluster from its R, and its columns: Z F, the fixed ones and the residuals."""
    n = len(columns)
    effects = columns[:, :q].copy()
    x = columns[:, q:-1].copy()
    v = np.dot(effects, effects.T)
    add(v.reshape(n * n), 1.0, residual.reshape(n * n))
    root = v.copy()
    factor_large(root)
    largest = 0.0
    for i in range(n):
        largest = max(largest, v[i, i])
        rescale(root[i, i + 1 :], 0.0)
    add(v.reshape(n * n), -1.0, np.dot(x, x.T).reshape(n * n))
    values, vectors = np.linalg.eigh(np.dot(root.T, np.dot(v, root)))
    turned = np.dot(vectors.T, np.dot(inverse_transpose(root).T, x))
    for i in range(n):
        rescale(turned[i], 1 / math.sqrt(values[i]) if values[i] > NULL * largest**2 else 0.0)
    influence = np.dot(root, np.dot(vectors, turned))
    spread = np.dot(root.T, influence)
    np.dot(spread.T, spread, out.variances[j])
    np.dot(x.T, influence, out.leverages[j])
    for c in range(x.shape[1]):
        out.scores[j, c] = dot(influence[:, c], columns[:, -1])


@kernel
def adjust(
    patterns: Any, spans: Ints, fits: Ints, point: Point, first: int, entries: Ints, out: Clusters
) -> None:
    """Fill in the clusters, each a block of a pattern. R's coordinates are theta[first:]."""
    m = point.whitener.shape[1]
    for r in fits:
        cluster = out.ends[r]
        delta = point.theta[r, first:]
        for k in range(spans[r, 0], spans[r, 1]):
            pattern = patterns[k]
            n, q = pattern.z.shape
            effects = np.dot(pattern.z, effects_root(pattern, point.factor[r]))
            c = np.dot(pattern.c.reshape(pattern.c.size // m, m), point.whitener[r])
            residual = identity(n if len(delta) else 0)
            if len(delta):
                root = inverse_transpose(whitened(band_at(pattern, delta, entries), residual))
                residual = np.dot(root.T, root)
            for j in range(len(c) // n):
                columns = np.empty((n, q + m))
                for i in range(n):
                    assign(columns[i, :q], 1.0, effects[i])
                    assign(columns[i, q:], 1.0, c[i * (len(c) // n) + j])
                if not len(delta):  # the adjustment is the identity outside their span
                    columns = compressed(columns)
                    residual = identity(len(columns))
                add_cluster(residual, columns, q, out, cluster + j)
            cluster += len(c) // n


@helper
def moments_of(clusters: Clusters, r: int, directions: Floats) -> tuple[Floats, Floats, Floats]:
    """Return g (J, q, q) and f (J, q, p) of some combinations, and their expected covariance."""
    first = clusters.ends[r]
    count = clusters.ends[r + 1] - first
    q, p = directions.shape
    g = np.zeros((count, q, q))
    f = np.empty((count, q, p))
    expected = np.zeros((q, q))
    for j in range(count):
        for s in range(q):
            for c in range(p):
                f[j, s, c] = dot(clusters.leverages[first + j, c], directions[s])
                along = dot(clusters.variances[first + j, c], directions[s])
                for t in range(q):
                    g[j, s, t] += along * directions[t, c]
        for s in range(q):
            for t in range(q):
                expected[s, t] += g[j, s, t] - dot(f[j, s], f[j, t])
    return g, f, expected


@helper
def wishart_df(clusters: Clusters, r: int, directions: Floats) -> float:
    """Return the df of a Wishart law that varies as much as these combinations' covariance."""
    root = moments_of(clusters, r, directions)[2]
    if not cholesky(root) > 0:
        return math.nan
    g, f, _ = moments_of(clusters, r, np.dot(inverse_transpose(root).T, directions))
    count, q, p = f.shape
    total = 0.0
    for j in range(count):
        for s in range(q):
            for t in range(q):
                total += g[j, s, t] * (g[j, s, t] - 2 * dot(f[j, s], f[j, t]))
                total += g[j, s, s] * (g[j, t, t] - 2 * dot(f[j, t], f[j, t]))
    flat = f.reshape(count, q * p)
    sums = np.dot(flat.T, flat)
    for a in range(q * p):
        for b in range(q * p):
            total += sums[a, b] * (sums[a, b] + sums[b // p * p + a % p, a // p * p + b % p])
    return q * (q + 1) / total


@kernel
def wishart_dfs(clusters: Clusters, directions: Floats) -> Floats:
    """Return them (R, k) for k sets of combinations (R, k, q, p)."""
    out = np.empty((len(directions), directions.shape[1]))
    for r in range(len(out)):
        for k in range(directions.shape[1]):
            out[r, k] = wishart_df(clusters, r, directions[r, k])
    return out


class ClusterRobust(FixedEffects):
    """`half` is H, where H H' is the model's covariance. The scores have r'V^-1 r = 1."""

    def __init__(self, est: Floats, half: Floats, df: Floats, clusters: Clusters) -> None:
        products = clusters.scores[:, :, None] * clusters.scores[:, None]
        meat = np.add.reduceat(products, clusters.ends[:-1]) * df[:, None, None]
        super().__init__(est, half @ meat @ half.mT)
        self.half = half
        self.clusters = clusters

    def df(self, rows: Floats) -> Floats:
        return wishart_dfs(self.clusters, np.ascontiguousarray((rows @ self.half)[:, :, None]))

    def joint(self, rows: Floats) -> Reference:
        df = wishart_dfs(self.clusters, np.ascontiguousarray((rows @ self.half)[:, None]))[:, 0]
        df2 = df - len(rows) + 1  # Hotelling's
        return Reference(df2, df2 / df)
