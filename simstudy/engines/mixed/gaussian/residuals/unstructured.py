"""Residuals with a free covariance matrix over the visits, in units of the first one's variance.

The coordinates are its other entries, so R is linear in them. R^-1 = K'K, with K held as a band:
band[i, k] = K[i, i - k]. Back on the visits' scale, a coordinate's derivative E only picks two
visits, so all its sums are entries of a few large products.
Derivation: docs/methods/trials.md, "Unstructured residuals".
"""

import math
from typing import Any, NamedTuple

import numpy as np

from simstudy.core import Floats, Ints
from simstudy.engines.mixed.gaussian.derivatives import half
from simstudy.engines.mixed.gaussian.residuals.effects import Reach
from simstudy.engines.mixed.gaussian.residuals.patterns import Pattern
from simstudy.engines.mixed.gaussian.residuals.sums import (
    FIXED,
    OUTCOME,
    TRACES,
    Sums,
    add_over_blocks,
    column_products,
)
from simstudy.numerics.compiled import helper, helper_in_place
from simstudy.numerics.linalg.dense import cholesky, inverse_transpose
from simstudy.numerics.linalg.vectors import add, assign
from simstudy.numerics.simd.rows import lower


class Visits(NamedTuple):
    """What the patterns of one fit have gathered, for `add_visits` to multiply at once.

    Each subject of a pattern has a precision W, and for each pairwise sum a G, such that it adds
    tr(E_a W E_b G). Both are held as lower triangles.
    """

    entries: Ints
    filled: Ints  # (2,), the rows so far of `precisions` and of `scores`
    precisions: Floats  # (subjects of patterns, triangle)
    partners: Floats  # (3, subjects of patterns, triangle), G
    scores: Floats  # (visits, all subjects, m), K'U
    weights: Floats  # (triangle, visits^2), which turn W into the sum of weights[a, b] E_a W E_b


@helper
def matrix_of(delta: Floats, entries: Ints) -> Floats:
    """Return the covariance matrix. `entries` (coordinates, 2) holds the visits i >= j of each."""
    matrix = np.ones((entries[-1, 0] + 1, entries[-1, 0] + 1))
    for a in range(len(entries)):
        matrix[entries[a, 0], entries[a, 1]] = matrix[entries[a, 1], entries[a, 0]] = delta[a]
    return matrix


@helper_in_place
def subject_end(pattern: Pattern, start: int) -> int:
    stop = start + 1
    while stop < len(pattern.lag) and pattern.lag[stop]:
        stop += 1
    return stop


@helper
def band_of(pattern: Pattern, delta: Floats, entries: Ints) -> Floats:
    """Return K, which is NaN unless the whole covariance matrix is positive definite."""
    matrix = matrix_of(delta, entries)
    band = np.zeros((len(pattern.lag), len(matrix)))
    if not cholesky(matrix.copy()) > 0:
        band[0, 0] = math.nan
        return band
    start = 0
    while start < len(band):
        visits = pattern.time[start : subject_end(pattern, start)]
        root = np.empty((len(visits), len(visits)))
        for i in range(len(visits)):
            for k in range(i + 1):
                root[i, k] = matrix[visits[i], visits[k]]
        cholesky(root)
        upper = inverse_transpose(root)
        for i in range(len(visits)):
            for k in range(i + 1):
                band[start + i, k] = upper[i - k, i]
        start += len(visits)
    return band


@helper
def columns_by_visit(pattern: Pattern, band: Floats, start: int) -> Floats:
    """Return a subject's K' (visits, its rows), which is zero at the visits that it missed."""
    columns = np.zeros((band.shape[1], subject_end(pattern, start) - start))
    for i in range(columns.shape[1]):
        for k in range(i + 1):
            columns[pattern.time[start + i - k], i] = band[start + i, k]
    return columns


@helper
def sandwich_weights(entries: Ints, visits: int, sums: Sums) -> Floats:
    count = len(entries) if len(sums.weights) else 0
    out = np.zeros((visits * (visits + 1) // 2 if count else 0, visits * visits))
    for a in range(count):
        for b in range(count):
            weight = sums.weights[sums.first + a, sums.first + b]
            weight *= half(entries, a) * half(entries, b)
            for side in range(4):
                inner = lower(entries[a, side % 2], entries[b, side // 2])
                outer = entries[a, 1 - side % 2] * visits + entries[b, 1 - side // 2]
                out[inner, outer] += weight
    return out


@helper
def blank_visits(patterns: Any, first: int, last: int, entries: Ints, sums: Sums) -> Visits:
    visits = entries[-1, 0] + 1 if len(entries) else 0
    kinds = subjects = 0
    for k in range(first, last if visits else first):
        count = len(patterns[k].lag) - int(np.count_nonzero(patterns[k].lag))
        kinds += count
        subjects += count * patterns[k].unit.shape[1]
    triangle = visits * (visits + 1) // 2
    return Visits(
        entries,
        np.zeros(2, np.int64),
        np.empty((kinds, triangle)),
        np.empty((3, kinds, triangle)),
        np.empty((visits, subjects, sums.quadratics.shape[1])),
        sandwich_weights(entries, visits, sums),
    )


@helper_in_place
def _gather(precision: Floats, effects: Floats, scores: Floats, visits: Visits, sums: Sums) -> None:
    m = sums.quadratics.shape[1]
    blocks = scores.shape[1] // m
    kind, row = visits.filled[0], visits.filled[1]
    for i in range(len(scores)):
        for block in range(blocks):
            assign(visits.scores[i, row + block], 1.0, scores[i, block * m :])
        for j in range(i + 1):
            by_site, fixed, outcome = column_products(scores[i], scores[j], m, sums.site_effects)
            shared = 0.0
            for u in range(effects.shape[1] // 2):
                shared += effects[i, u] * effects[j, u]
            at = lower(i, j)
            visits.precisions[kind, at] = precision[i, j]
            visits.partners[TRACES, kind, at] = blocks * (precision[i, j] - 2 * shared) + by_site
            visits.partners[FIXED, kind, at] = fixed
            visits.partners[OUTCOME, kind, at] = outcome
    for a in range(len(visits.entries)):
        i, j = visits.entries[a, 0], visits.entries[a, 1]
        sums.trace[sums.first + a] += 2 * half(visits.entries, a) * blocks * precision[i, j]
    visits.filled[0] += 1
    visits.filled[1] += blocks


@helper
def add_subject(
    columns: Floats, effects: Floats, scores: Floats, visits: Visits, sums: Sums
) -> None:
    """Gather one subject of a pattern. `effects` and `scores` are K'S and K'U, by visit."""
    kind = visits.filled[0]
    precision = np.dot(columns, columns.T)
    _gather(precision, effects, scores, visits, sums)
    if len(visits.weights):
        middle = np.dot(visits.precisions[kind : kind + 1], visits.weights)
        add_over_blocks(scores, np.dot(middle.reshape(precision.shape), scores), 1.0, sums.weighted)


@helper
def picked(left: Floats, right: Floats, entries: Ints) -> Floats:
    """Return the sum of left'E right over subjects, from arrays (subjects, visits, any)."""
    subjects, visits, height = left.shape
    width = right.shape[2]
    out = np.zeros((len(entries), height, width))
    flat = left.reshape(subjects, visits * height)
    products = np.dot(flat.T, right.reshape(subjects, visits * width))
    for a, (i, j) in enumerate(entries):
        for u in range(height):
            add(out[a, u], 1.0, products[i * height + u, j * width :])
            add(out[a, u], 1.0 * (i != j), products[j * height + u, i * width :])
    return out


@helper
def add_pattern(
    pattern: Pattern, band: Floats, effects: Floats, u: Floats, visits: Visits, sums: Sums
) -> Reach:
    """Gather the coordinates' sums, but for what `add_effects` takes from the result."""
    shape = len(band) - np.count_nonzero(pattern.lag), band.shape[1]
    effects_by_visit = np.empty((*shape, effects.shape[1]))
    scores = np.empty((*shape, u.shape[1]))
    start = 0
    for s in range(len(scores)):
        columns = columns_by_visit(pattern, band, start)
        stop = start + columns.shape[1]
        np.dot(columns, effects[start:stop], effects_by_visit[s])
        np.dot(columns, u[start:stop], scores[s])
        add_subject(columns, effects_by_visit[s], scores[s], visits, sums)
        start = stop
    between = picked(effects_by_visit, effects_by_visit, visits.entries)
    return Reach(between, picked(effects_by_visit, scores, visits.entries))


@helper
def add_visits(visits: Visits, sums: Sums) -> None:
    """Add what all patterns have gathered."""
    entries = visits.entries
    for a, (i, j) in enumerate(entries):
        products = np.dot(visits.scores[i].T, visits.scores[j])
        for c in range(len(products)):
            for d in range(len(products)):
                both = products[c, d] + products[d, c]
                sums.quadratics[sums.first + a, c, d] += half(entries, a) * both
    for which in range(3):
        products = np.dot(visits.precisions.T, visits.partners[which])
        for a, (i, j) in enumerate(entries):
            for b in range(a + 1):
                k, n = entries[b]
                total = products[lower(j, k), lower(i, n)] + products[lower(j, n), lower(i, k)]
                total += products[lower(i, k), lower(j, n)] + products[lower(i, n), lower(j, k)]
                weight = half(entries, a) * half(entries, b)
                sums.pairwise[which, sums.first + a, sums.first + b] += weight * total
