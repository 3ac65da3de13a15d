"""The profiled deviance and its derivatives, by the entries of P and the coordinates of R.

Rows are whitened by K, where R^-1 = K'K. Then V = I + Z P Z', and V^-1 = I - Y Y' with
Y = Z F (I + F'Z'Z F)^-1/2. In the `sums`, V_a is Z E Z' or D_a.
Derivation: docs/methods/trials.md, "Residual structures".
"""

import math
from typing import Any, NamedTuple

import numpy as np

from simstudy.core import Floats, Ints
from simstudy.engines.mixed.gaussian.covariance_coordinates import unfold
from simstudy.engines.mixed.gaussian.likelihood import Point, assemble, profile, report
from simstudy.engines.mixed.gaussian.residuals import markov, unstructured
from simstudy.engines.mixed.gaussian.residuals.effects import add_effects
from simstudy.engines.mixed.gaussian.residuals.markov import NONE
from simstudy.engines.mixed.gaussian.residuals.patterns import Pattern
from simstudy.engines.mixed.gaussian.residuals.sums import Sums, add_over_blocks, by_column
from simstudy.numerics.compiled import helper, helper_in_place, kernel
from simstudy.numerics.linalg.dense import inverse_transpose, large_cholesky
from simstudy.numerics.linalg.vectors import add, assign, dot, total
from simstudy.numerics.optimise.query import Query


class Problem(NamedTuple):
    pairs: Ints  # the slots of each entry of P
    entries: Ints  # the visits of each coordinate of an unstructured R; else there are none
    spans: Ints  # (fits, 2), each one's patterns in the list
    df: Floats  # (fits,), the n of the deviance
    reml: bool
    weights: Floats  # (fits, A, A) or (fits, 0, 0), as in `Sums`
    weighted: Floats  # (fits, m, m)


class Whitened(NamedTuple):
    """A pattern at one point."""

    band: Floats  # K
    slopes: Floats  # its derivatives, if R is of Markov's kind
    z: Floats
    y: Floats
    u: Floats  # V^-1 C
    logarithm: float  # of |V|, over all its blocks


@helper_in_place
def _whiten(band: Floats, rows: Floats, out: Floats) -> None:
    for i in range(len(rows)):
        assign(out[i], band[i, 0], rows[i])
        for k in range(1, min(band.shape[1], i + 1)):
            add(out[i], band[i, k], rows[i - k])


@helper
def whitened(band: Floats, rows: Floats) -> Floats:
    out = np.empty(rows.shape)
    _whiten(band, rows, out)
    return out


@helper
def solved(y: Floats, rows: Floats) -> Floats:
    """Return V^-1 times `rows`."""
    out = rows.copy()
    add(out.reshape(out.size), -1.0, np.dot(y, np.dot(y.T, rows)).reshape(out.size))
    return out


@helper
def band_at(pattern: Pattern, delta: Floats, entries: Ints) -> Floats:
    if len(entries):
        return unstructured.band_of(pattern, delta, entries)
    return markov.band_of(pattern, delta, NONE, NONE)


@helper
def effects_root(pattern: Pattern, factor: Floats) -> Floats:
    """Return F for each unit of a block, along a diagonal."""
    slot = pattern.slot
    root = np.zeros((len(slot), len(slot)))
    for u in range(len(slot)):
        for s in range(len(factor)):
            if abs(factor[slot[u], s]) > 0:
                root[u, u + s - slot[u]] = factor[slot[u], s]
    return root


@helper
def factorise(
    pattern: Pattern, factor: Floats, delta: Floats, entries: Ints, cc: Floats
) -> Whitened:
    """Whiten a pattern, and add its part of C'V^-1 C to `cc`."""
    n, q = pattern.z.shape
    slopes = np.empty((0 if len(entries) else len(delta), n, 2))
    for a in range(len(slopes)):
        own = markov.band_of(pattern, delta, a, NONE)
        assign(slopes[a].reshape(2 * n), 1.0, own.reshape(2 * n))
    band = band_at(pattern, delta, entries)
    z = whitened(band, pattern.z)
    scaled = np.dot(z, effects_root(pattern, factor))
    core = np.dot(scaled.T, scaled)
    for u in range(q):
        core[u, u] += 1
    logarithm = 0.0 if large_cholesky(core) > 0 else math.nan
    for u in range(q):
        logarithm += 2 * math.log(core[u, u])
    for i in range(n):
        logarithm -= 2 * math.log(band[i, 0])
    y = np.dot(scaled, inverse_transpose(core))
    c = whitened(band, pattern.c)
    inverse_c = solved(y, c)
    add_over_blocks(c, inverse_c, 1.0, cc)
    return Whitened(band, slopes, z, y, inverse_c, logarithm * pattern.unit.shape[1])


@helper
def side_by_side(left: Floats, right: Floats) -> Floats:
    q = left.shape[1]
    out = np.empty((len(left), 2 * q))
    for i in range(len(out)):
        for u in range(q):
            out[i, u] = left[i, u]
            out[i, q + u] = right[i, u]
    return out


@helper
def gradient_vectors(own: Whitened, u: Floats, blocks: int, reml: bool, df: float) -> Floats:
    """Return v, where the deviance changes by tr[(J I - v v') dV] in a pattern's J blocks."""
    q = own.y.shape[1]
    m = u.shape[1] // blocks
    weights = np.full(u.shape[1], 1.0 * reml)
    for j in range(blocks):
        weights[j * m + m - 1] = math.sqrt(df)
    out = np.empty((len(u), q + u.shape[1]))
    for i in range(len(u)):
        for k in range(q):
            out[i, k] = math.sqrt(blocks) * own.y[i, k]
        for k in range(len(weights)):
            out[i, q + k] = weights[k] * u[i, k]
    return out


@helper_in_place
def keep_units(pattern: Pattern, z: Floats, zv: Floats, u: Floats, point: Point, r: int) -> None:
    """Keep what conditional modes need."""
    slot = pattern.slot
    m = point.whitener.shape[1]
    for e in range(len(slot)):
        for j in range(pattern.unit.shape[1]):
            unit = pattern.unit[e, j]
            point.scores[r, unit, slot[e]] = dot(z[:, e], u[:, j * m + m - 1])
            for s in range(point.scores.shape[2]):
                twin = e + s - slot[e]
                if 0 <= twin < len(slot) and slot[twin] == s:
                    point.precisions[r, unit, slot[e], s] = dot(z[:, e], zv[:, twin])


@kernel
def evaluate(patterns: Any, fits: Ints, problem: Problem, query: Query, point: Point) -> None:
    """Answer a query, whose fit f is the problem's fits[f]."""
    pairs = problem.pairs
    count = point.theta.shape[1]
    m = point.whitener.shape[1]
    for f in query.active:
        r = fits[f]
        assign(point.theta[r], 1.0, query.point[f])
        delta = query.point[f, len(pairs) :]
        directions, sizes = unfold(query.point[f], point.basis[r], pairs, point.factor[r])
        cc = np.zeros((m, m))
        first, last = problem.spans[r]
        factored = []
        logarithm = 0.0 * total(sizes)  # NaN outside the domain
        for k in range(first, last):
            factored.append(factorise(patterns[k], point.factor[r], delta, problem.entries, cc))
            logarithm += factored[-1].logarithm
        query.value[f] = profile(cc, logarithm, problem.reml, problem.df[r], point, r)
        if math.isnan(query.value[f]):
            continue

        pairwise = np.zeros((3, count, count))
        weights, weighted = problem.weights[r], problem.weighted[r]
        sums = Sums(len(pairs), point.trace[r], point.quadratics[r], pairwise, weights, weighted)
        bend = np.zeros((len(delta), len(delta)))
        visits = unstructured.blank_visits(patterns, first, last, problem.entries, sums)
        for k in range(first, last):
            pattern = patterns[k]
            own = factored[k - first]
            u = np.dot(by_column(own.u, m), point.whitener[r]).reshape(own.u.shape)
            zv = solved(own.y, own.z)
            effects = side_by_side(own.y, zv)
            if len(problem.entries):
                reach = unstructured.add_pattern(pattern, own.band, effects, u, visits, sums)
            else:
                reach = markov.add_pattern(pattern, own.band, own.slopes, effects, u, sums)
            if len(pairs):
                precision, scores = np.dot(own.z.T, zv), np.dot(own.z.T, u)
                add_effects(pattern.slot, pairs, precision, scores, reach, sums)
            if query.exact[f] and len(own.slopes):
                v = gradient_vectors(own, u, pattern.unit.shape[1], problem.reml, problem.df[r])
                markov.add_bend(pattern, delta, own.band, own.slopes, v, bend)
            if point.scores.shape[1]:
                keep_units(pattern, own.z, zv, u, point, r)
        if len(problem.entries):
            unstructured.add_visits(visits, sums)
        exact = np.empty((count, count))
        assemble(point, r, pairwise, problem.reml, problem.df[r], exact)
        for d in range(len(delta)):
            add(exact[len(pairs) + d, len(pairs) :], 1.0, bend[d])
        report(directions, sizes, pairs, exact, point, r, query, f)
