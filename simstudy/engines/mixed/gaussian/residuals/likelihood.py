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
from simstudy.engines.mixed.gaussian.residuals.sites import (
    Site,
    absorb_site,
    add_site,
    keep_site,
    shrunk,
    site_columns,
    sums_within,
)
from simstudy.engines.mixed.gaussian.residuals.sums import (
    Sums,
    add_over_blocks,
    by_column,
    fold_below,
)
from simstudy.engines.mixed.gaussian.residuals.unstructured import Visits
from simstudy.numerics.compiled import helper, helper_in_place, kernel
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
    n = len(pattern.z)
    slopes = np.empty((0 if len(entries) else len(delta), n, 2))
    for a in range(len(slopes)):
        own = markov.band_of(pattern, delta, a, NONE)
        assign(slopes[a].reshape(2 * n), 1.0, own.reshape(2 * n))
    band = band_at(pattern, delta, entries)
    z = whitened(band, pattern.z)
    scaled = np.dot(z, effects_root(pattern, factor))
    y, logarithm = shrunk(scaled, np.dot(scaled.T, scaled))
    for i in range(n):
        logarithm -= 2 * math.log(band[i, 0])
    c = whitened(band, pattern.c)
    inverse_c = solved(y, c)
    add_over_blocks(c, inverse_c, 1.0, cc)
    return Whitened(band, slopes, z, y, inverse_c, logarithm * pattern.unit.shape[1])


@helper
def gradient_vectors(own: Whitened, u: Floats, sums: Sums, reml: bool, df: float) -> Floats:
    """Return v, where the deviance changes by tr[(J I - v v') dV] in a pattern's J blocks."""
    q = own.y.shape[1]
    m = sums.quadratics.shape[1]
    blocks = u.shape[1] // m
    weights = np.full(u.shape[1], 1.0 * reml)
    for j in range(blocks):
        weights[j * m + m - 1] = math.sqrt(df)
        for c in range(2 * sums.site_effects):
            weights[j * m + c] = c < sums.site_effects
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
    m = u.shape[1] // pattern.unit.shape[1]
    for e in range(len(slot)):
        for j in range(pattern.unit.shape[1]):
            unit = pattern.unit[e, j]
            point.scores[r, unit, slot[e]] = dot(z[:, e], u[:, j * m + m - 1])
            for s in range(point.scores.shape[2]):
                twin = e + s - slot[e]
                if 0 <= twin < len(slot) and slot[twin] == s:
                    precision = dot(z[:, e], zv[:, twin])
                    for c in range(j * m, j * m + pattern.site_slots[1] - pattern.site_slots[0]):
                        precision -= dot(z[:, e], u[:, c]) * dot(z[:, twin], u[:, c])
                    point.precisions[r, unit, slot[e], s] = precision


@helper
def add_pattern(
    pattern: Pattern, own: Whitened, zv: Floats, u: Floats, pairs: Ints, visits: Visits, sums: Sums
) -> None:
    effects = np.hstack((own.y, zv))
    if len(visits.entries):
        reach = unstructured.add_pattern(pattern, own.band, effects, u, visits, sums)
    else:
        reach = markov.add_pattern(pattern, own.band, own.slopes, effects, u, sums)
    if len(pattern.slot):
        add_effects(pattern.slot, pairs, np.dot(own.z.T, zv), np.dot(own.z.T, u), reach, sums)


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
        sites = []
        logarithm = 0.0 * total(sizes)  # NaN outside the domain
        low, high = patterns[first].site_slots
        site_factor = point.factor[r, low:high, low:high].copy()
        k = first
        while k < last:
            products = np.zeros((high - low + m, high - low + m))
            start, unit = k, patterns[k].site
            while k < last and (low == high or patterns[k].site == unit):
                own = factorise(patterns[k], point.factor[r], delta, problem.entries, products)
                factored.append(own)
                logarithm += own.logarithm
                k += 1
            root, gain = absorb_site(products, site_factor, cc)
            sites.append(Site(start, k, products[: high - low], root))
            logarithm += gain
        query.value[f] = profile(cc, logarithm, problem.reml, problem.df[r], point, r)
        if math.isnan(query.value[f]):
            continue

        pairwise = np.zeros((3, count, count))
        weights, weighted = problem.weights[r], problem.weighted[r]
        sums = Sums(len(pairs), 0, point.trace[r], point.quadratics[r], pairwise, weights, weighted)
        bend = np.zeros((len(delta), len(delta)))
        for site in sites:
            columns = site_columns(site, point.whitener[r])
            within = sums_within(site, sums)
            visits = unstructured.blank_visits(
                patterns, site.first, site.last, problem.entries, within
            )
            for k in range(site.first, site.last):
                pattern = patterns[k]
                own = factored[k - first]
                u = np.dot(by_column(own.u, len(columns)), columns).reshape(len(own.u), -1)
                zv = solved(own.y, own.z)
                add_pattern(pattern, own, zv, u, pairs, visits, within)
                if query.exact[f] and len(own.slopes):
                    v = gradient_vectors(own, u, within, problem.reml, problem.df[r])
                    markov.add_bend(pattern, delta, own.band, own.slopes, v, bend)
                if point.scores.shape[1]:
                    keep_units(pattern, own.z, zv, u, point, r)
            if len(problem.entries):
                unstructured.add_visits(visits, within)
            seen = np.dot(site.products, columns)
            add_site(seen, (low, high), pairs, within, sums)
            if point.scores.shape[1]:
                keep_site(seen, patterns[site.first].site, low, point, r)
        fold_below(pairwise)
        exact = np.empty((count, count))
        assemble(point, r, pairwise, problem.reml, problem.df[r], exact)
        for d in range(len(delta)):
            add(exact[len(pairs) + d, len(pairs) :], 1.0, bend[d])
        report(directions, sizes, pairs, exact, point, r, query, f)
