"""The profiled deviance and its derivatives, by the entries of P and the coordinates of R.

Rows are whitened by K, where R^-1 = K'K. Then V = I + Z P Z', and V^-1 = I - Y Y' with
Y = Z F (I + F'Z'Z F)^-1/2. The sums are those of `derivatives`, and V_a is Z E Z' or D_a.
Derivation: docs/methods/trials.md, "Residual structures".
"""

import math
from typing import Any, NamedTuple

import numpy as np

from simstudy.core import Floats, Ints
from simstudy.engines.mixed.gaussian.covariance_coordinates import unfold
from simstudy.engines.mixed.gaussian.derivatives import half
from simstudy.engines.mixed.gaussian.likelihood import Point, assemble, profile, report
from simstudy.engines.mixed.gaussian.residuals import markov, unstructured
from simstudy.engines.mixed.gaussian.residuals.markov import NONE
from simstudy.engines.mixed.gaussian.residuals.patterns import Pattern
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
    weights: Floats  # (fits, A, A); there are none unless `weighted` is wanted
    weighted: Floats  # (fits, m, m), the sum of weights[a, b] C'V^-1 V_a V^-1 V_b V^-1 C


class Whitened(NamedTuple):
    """A pattern at one point."""

    band: Floats  # K
    slopes: Floats  # its derivatives, if R is of Markov's kind
    z: Floats
    y: Floats
    u: Floats  # V^-1 C
    logarithm: float  # of |V|, over all its blocks


@helper
def whitened(band: Floats, rows: Floats) -> Floats:
    out = np.empty(rows.shape)
    for i in range(len(rows)):
        assign(out[i], band[i, 0], rows[i])
        for k in range(1, min(band.shape[1], i + 1)):
            add(out[i], band[i, k], rows[i - k])
    return out


@helper
def solved(y: Floats, rows: Floats) -> Floats:
    """Return V^-1 times `rows`."""
    out = rows.copy()
    add(out.reshape(out.size), -1.0, np.dot(y, np.dot(y.T, rows)).reshape(out.size))
    return out


@helper
def by_column(rows: Floats, m: int) -> Floats:
    """View (n, J m) as (n J, m)."""
    return rows.reshape(rows.size // m, m)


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
    products = np.dot(by_column(c, len(cc)).T, by_column(inverse_c, len(cc)))
    add(cc.reshape(cc.size), 1.0, products.reshape(cc.size))
    return Whitened(band, slopes, z, y, inverse_c, logarithm * pattern.unit.shape[1])


@helper
def perturb(pattern: Pattern, own: Whitened, entries: Ints, rows: Floats, out: Floats) -> None:
    if len(entries):
        unstructured.perturb(pattern, own.band, entries, rows, out)
    else:
        markov.perturb(pattern, own.band, own.slopes, rows, out)


@helper
def exchanged(slot: Ints, pairs: Ints, a: int, rows: Floats) -> Floats:
    """Return E times `rows` (q, any), for one entry of P."""
    out = np.zeros(rows.shape)
    for u in range(len(slot)):
        if slot[u] == pairs[a, 0]:
            twin = u + pairs[a, 1] - pairs[a, 0]
            assign(out[u], 1.0, rows[twin])
            assign(out[twin], 1.0, rows[u])
    return out


@helper
def add_traces(
    pattern: Pattern, own: Whitened, problem: Problem, zv: Floats, trace: Floats, pairwise: Floats
) -> None:
    """Add tr(V^-1 V_a), and tr(V^-1 V_a V^-1 V_b) for a >= b. `zv` is V^-1 Z."""
    pairs = problem.pairs
    slot = pattern.slot
    blocks = pattern.unit.shape[1]
    if len(problem.entries):
        single, twice = unstructured.traces(pattern, own.band, problem.entries)
    else:
        single, twice = markov.traces(own.band, own.slopes)
    moved_y = np.empty((len(single), *zv.shape))
    moved_zv = np.empty((len(single), *zv.shape))
    perturb(pattern, own, problem.entries, own.y, moved_y)
    perturb(pattern, own, problem.entries, zv, moved_zv)
    inverse_moved = np.empty((len(single), zv.size))
    precision = np.dot(own.z.T, zv)
    for a in range(len(trace)):
        d = a - len(pairs)
        if d < 0:
            turned = exchanged(slot, pairs, a, precision)
            for u in range(len(slot)):
                trace[a] += blocks * turned[u, u]
            middle = np.dot(precision, turned)  # Z'V^-1 V_a V^-1 Z
        else:
            moved = moved_y[d].reshape(zv.size)
            trace[a] += blocks * (single[d] - dot(own.y.reshape(zv.size), moved))
            assign(inverse_moved[d], 1.0, solved(own.y, moved_y[d]).reshape(zv.size))
            add(inverse_moved[d], 1.0, moved)
            for e in range(d + 1):
                pairwise[a, len(pairs) + e] += blocks * (twice[d, e] - dot(moved, inverse_moved[e]))
            middle = np.dot(zv.T, moved_zv[d])
        for b in range(min(a + 1, len(pairs))):
            for u in range(len(slot)):
                if slot[u] == pairs[b, 0]:
                    twin = u + pairs[b, 1] - pairs[b, 0]
                    pairwise[a, b] += 2 * half(pairs, b) * blocks * middle[u, twin]


@helper
def directions_of(
    pattern: Pattern, own: Whitened, problem: Problem, zv: Floats, u: Floats, count: int
) -> tuple[Floats, Floats]:
    """Return V_a u and V^-1 V_a u, each (A, n J m)."""
    pairs = problem.pairs
    moved = np.empty((count, *u.shape))
    inverse = np.empty((count, *u.shape))
    scores = np.dot(own.z.T, u)
    for a in range(len(pairs)):
        turned = exchanged(pattern.slot, pairs, a, scores)
        np.dot(own.z, turned, moved[a])
        np.dot(zv, turned, inverse[a])
    perturb(pattern, own, problem.entries, u, moved[len(pairs) :])
    for a in range(len(pairs), count):
        assign(inverse[a].reshape(u.size), 1.0, solved(own.y, moved[a]).reshape(u.size))
    return moved.reshape(count, u.size), inverse.reshape(count, u.size)


@helper
def outcome_part(directions: Floats, m: int) -> Floats:
    out = np.empty((len(directions), directions.shape[1] // m))
    for a in range(len(out)):
        for i in range(out.shape[1]):
            out[a, i] = directions[a, i * m + m - 1]
    return out


@helper
def add_quadratics(
    u: Floats, moved: Floats, inverse: Floats, quadratics: Floats, pairwise: Floats
) -> None:
    m = quadratics.shape[1]
    whole = np.dot(moved, inverse.T)
    outcome = np.dot(outcome_part(moved, m), outcome_part(inverse, m).T)
    for a in range(len(quadratics)):
        own = np.dot(by_column(u, m).T, by_column(moved[a], m))
        add(quadratics[a].reshape(m * m), 1.0, own.reshape(m * m))
        for b in range(a + 1):
            pairwise[1, a, b] += whole[a, b] - outcome[a, b]
            pairwise[2, a, b] += outcome[a, b]


@helper
def add_weighted(moved: Floats, inverse: Floats, weights: Floats, out: Floats) -> None:
    mixed = by_column(np.dot(weights, inverse), len(out))
    add(out.reshape(out.size), 1.0, np.dot(by_column(moved, len(out)).T, mixed).reshape(out.size))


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
        assign(out[i, :q], math.sqrt(blocks), own.y[i])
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
        bend = np.zeros((len(delta), len(delta)))
        for k in range(first, last):
            pattern = patterns[k]
            own = factored[k - first]
            u = np.dot(by_column(own.u, m), point.whitener[r]).reshape(own.u.shape)
            zv = solved(own.y, own.z)
            add_traces(pattern, own, problem, zv, point.trace[r], pairwise[0])
            moved, inverse = directions_of(pattern, own, problem, zv, u, count)
            add_quadratics(u, moved, inverse, point.quadratics[r], pairwise)
            if query.exact[f] and len(own.slopes):
                v = gradient_vectors(own, u, pattern.unit.shape[1], problem.reml, problem.df[r])
                markov.add_bend(pattern, delta, own.band, own.slopes, v, bend)
            if len(problem.weights):
                add_weighted(moved, inverse, problem.weights[r], problem.weighted[r])
            if point.scores.shape[1]:
                keep_units(pattern, own.z, zv, u, point, r)
        exact = np.empty((count, count))
        assemble(point, r, pairwise, problem.reml, problem.df[r], exact)
        for d in range(len(delta)):
            add(exact[len(pairs) + d, len(pairs) :], 1.0, bend[d])
        report(directions, sizes, pairs, exact, point, r, query, f)
