"""The profiled deviance of ML or REML, and its gradient and Hessians.

With r the residual sum of squares under V, and n the rows (less the fixed effects, for REML),

    F = ln|V| + ln|X'V^-1 X| (REML only) + n (1 + ln(2 pi r / n)).

Derivation: docs/methods/mixed.md, "The profiled deviance".
"""

import math
from typing import Any, NamedTuple

import numpy as np

from simstudy.core import Floats, Ints
from simstudy.engines.mixed.gaussian.covariance_coordinates import add_curvature, fill_jacobian
from simstudy.engines.mixed.gaussian.derivatives import differentiate
from simstudy.engines.mixed.gaussian.links import Links
from simstudy.engines.mixed.gaussian.products import Reduced
from simstudy.engines.mixed.gaussian.solve import Work, solve, whiten, workspace
from simstudy.numerics.compiled import compact_kernel, helper_in_place, helper_inlined
from simstudy.numerics.linalg.dense import cholesky, invert_transposed
from simstudy.numerics.linalg.vectors import fill
from simstudy.numerics.optimise.query import Query
from simstudy.numerics.simd.padded import dot
from simstudy.numerics.simd.views import view


class Point(NamedTuple):
    """Where each of R fits was last evaluated. Derivatives are by P's entries, and then R's."""

    theta: Floats  # (R, A)
    basis: Floats  # (R, Q, Q)
    factor: Floats  # (R, Q, Q), F
    jacobian: Floats  # (R, A, A), of the entries by theta
    whitener: Floats  # (R, m, m), upper triangular W with W'C'V^-1 C W = I
    quadratics: Floats  # (R, A, m, m)
    trace: Floats  # (R, A), less the fixed effects' part for REML
    gradient: Floats  # (R, A)
    expected: Floats  # (R, A, A)
    unadjusted: Floats  # (R, A), its diagonal if all other parameters were known
    scores: Floats  # (R, units, Q), Z'V^-1 (y - X b) / sqrt(r); no units unless they are wanted
    precisions: Floats  # (R, units, Q, Q), each unit's block of Z'V^-1 Z

    @classmethod
    def blank(cls, count: int, a: int, q: int, m: int, units: int) -> "Point":
        shapes = [(a,), (q, q), (q, q), (a, a), (m, m), (a, m, m), (a,), (a,), (a, a), (a,)]
        shapes += [(units, q), (units, q, q)]
        point = cls(*(np.zeros((count, *shape)) for shape in shapes))
        point.jacobian[:] = np.eye(a)
        return point

    @property
    def fixed_trace(self) -> Floats:
        """The fixed effects' part of tr(V^-1 V_a)."""
        return np.asarray(np.einsum("racc->ra", self.quadratics[..., :-1, :-1]))


@helper_in_place
def assemble(point: Point, r: int, pairwise: Floats, reml: bool, n: float, exact: Floats) -> None:
    """Turn the sums into the gradient, the expected Hessian and the exact one."""
    quadratics = point.quadratics[r]
    trace = point.trace[r]
    y = point.quadratics.shape[2] - 1
    flat = view(quadratics, 0, (len(trace), (y + 1) * (y + 1)))
    for a in range(len(trace)):
        for c in range(y if reml else 0):
            trace[a] -= quadratics[a, c, c]
        point.gradient[r, a] = trace[a] - n * quadratics[a, y, y]
        point.unadjusted[r, a] = pairwise[0, a, a]
        for b in range(a + 1):
            twice = pairwise[0, a, b] - 2 * reml * pairwise[1, a, b]
            shared = 0.0
            for c in range(y):
                shared += quadratics[a, c, y] * quadratics[b, c, y]
            if reml:
                twice += dot(flat[a, : y * (y + 1)], flat[b]) - shared
            residual = pairwise[2, a, b] - shared
            exact[a, b] = exact[b, a] = (
                n * (2 * residual - quadratics[a, y, y] * quadratics[b, y, y]) - twice
            )
            point.expected[r, a, b] = point.expected[r, b, a] = twice - trace[a] * trace[b] / n


@helper_in_place
def keep_units(links: Links | None, work: Work, scores: Floats, precisions: Floats) -> None:
    zc, uc, first = work.products.zc, work.products.uc, work.shape.first
    for g in range(min(zc.shape[2], len(scores))):
        for i in range(len(zc)):
            scores[g, first + i] = zc[i, -1, g]
            for k in range(len(zc)):
                precisions[g, first + i, first + k] = work.own[i, k, g]
    if links is not None:
        base, slot = links.blocks.base, links.blocks.slot
        for u, unit in enumerate(links.unit):
            lead = links.blocks.lead[u]
            for v in range(lead, lead + links.blocks.width[u] * (unit >= 0)):
                scores[unit, slot[u]] = uc[-1, u]
                precisions[unit, slot[u], slot[v]] = work.linked.own[base[u] + v]


@helper_inlined
def by_coordinate(slopes: Floats, jacobian: Floats, count: int, t: int) -> float:
    """Apply the chain rule. Only the first `count` parameters, P's, differ from coordinates."""
    total = 0.0 if t < count else slopes[t]
    for a in range(count if t < count else 0):
        total += slopes[a] * jacobian[a, t]
    return total


@helper_in_place
def profile(cc: Floats, logarithm: float, reml: bool, n: float, point: Point, r: int) -> float:
    """Return the deviance from C'V^-1 C and ln|V|; keep the whitener, and clear the sums."""
    if not (math.isfinite(logarithm) and cholesky(cc) > 0):
        return math.nan
    value = logarithm + n * (1 + math.log(2 * math.pi * cc[-1, -1] ** 2 / n))
    for c in range(len(cc) - 1 if reml else 0):
        value += 2 * math.log(cc[c, c])
    invert_transposed(cc, point.whitener[r])
    fill(point.trace[r], 0.0)
    fill(view(point.quadratics[r], 0, (point.quadratics[r].size,)), 0.0)
    return value


@helper_in_place
def report(
    directions: Floats,
    sizes: Floats,
    pairs: Ints,
    exact: Floats,
    point: Point,
    r: int,
    query: Query,
    f: int,
) -> None:
    """Give the query its derivatives, by the coordinates."""
    gradient = point.gradient[r]
    hessian = exact if query.exact[f] else point.expected[r]
    jacobian = point.jacobian[r]
    fill_jacobian(directions, sizes, pairs, jacobian)
    moved = query.gradient[f]  # until that is written
    for t in range(len(gradient)):
        for a in range(max(len(pairs), t + 1)):
            moved[a] = by_coordinate(hessian[a], jacobian, len(pairs), t)
        for s in range(t + 1):
            entry = by_coordinate(moved, jacobian, len(pairs), s)
            query.hessian[f, t, s] = query.hessian[f, s, t] = entry
    for t in range(len(gradient)):
        query.gradient[f, t] = by_coordinate(gradient, jacobian, len(pairs), t)
    add_curvature(directions, sizes, pairs, gradient, query.exact[f], query.hessian[f])


@helper_in_place
def answer(
    data: Reduced, work: Work, pairs: Ints, reml: bool, point: Point, r: int, query: Query, f: int
) -> None:
    theta, factor = point.theta[r], point.factor[r]
    for a in range(len(theta)):
        theta[a] = query.point[f, a]
    logarithm = solve(data.links, data.products, theta, point.basis[r], pairs, factor, work)
    n = data.rows - reml * (work.shape.m - 1.0)
    query.value[f] = profile(work.products.cc, logarithm, reml, n, point, r)
    if math.isnan(query.value[f]):
        return

    whiten(work.products, point.whitener[r])
    differentiate(data.links, work, factor, pairs, point.trace[r], point.quadratics[r])
    if point.scores.shape[1]:
        keep_units(data.links, work, point.scores[r], point.precisions[r])
    assemble(point, r, work.pairwise, reml, n, work.exact)
    report(work.directions, work.sizes, pairs, work.exact, point, r, query, f)


@compact_kernel
def evaluate(reduced: Any, sets: Ints, pairs: Ints, reml: bool, query: Query, point: Point) -> None:
    """Answer a query, whose fit f is that of the reduced data set sets[f]."""
    done = 0
    while done < len(query.active):
        data = reduced[sets[query.active[done]]]
        work = workspace(data.links, data.shape, len(pairs), point.basis.shape[1])
        for f in query.active[done:]:
            data = reduced[sets[f]]
            if data.shape != work.shape:
                break
            answer(data, work, pairs, reml, point, sets[f], query, f)
            done += 1
