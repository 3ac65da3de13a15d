"""The chain rule from a gradient over the moments to one over the parameters.

Derivation: docs/methods/sem.md, "The chain rule".
"""

from typing import NamedTuple

import numpy as np

from simstudy.core import Floats, Ints
from simstudy.engines.sem.model.directions import Model
from simstudy.engines.sem.objectives.objective import clear_numbers
from simstudy.models.lavaan.ram import COVARIANCE, PATH, Implied, imply
from simstudy.numerics.compiled import compact_kernel, helper, helper_in_place
from simstudy.numerics.optimise.query import Query
from simstudy.numerics.simd import lanes
from simstudy.numerics.simd.lanes import WIDTH, Lanes
from simstudy.numerics.simd.transposing import to_rows


class RamGradient(NamedTuple):
    """The derivatives of F by the entries of a level's A and alpha, and twice those by its S."""

    half: Lanes  # 2 E'G, on the way to them
    path: Lanes
    covariance: Lanes
    mean: Lanes


@helper
def blank_levels(model: Model) -> Implied:
    """Return room for what all levels imply, with the level as the first axis."""
    count = len(model.levels)
    n = 0
    for ram in model.levels:
        n = max(n, ram.size)
    total = lanes.zeros(count * n * n).reshape(count, n, n)
    covariance = lanes.zeros(count * n * n).reshape(count, n, n)
    return Implied(total, covariance, lanes.matrix(count, n))


@helper_in_place
def level_in(implied: Implied, level: int) -> Implied:
    """Return one level's part. It holds no references, so only helpers in place may call this."""
    return Implied(implied.total[level], implied.covariance[level], implied.mean[level])


@helper_in_place
def imply_levels(model: Model, theta: Lanes, out: Implied) -> None:
    for level in range(len(model.levels)):
        imply(model.levels[level], theta, level_in(out, level))


@helper
def blank_gradient(implied: Implied) -> RamGradient:
    n = implied.mean.shape[1]
    return RamGradient(lanes.matrix(n, n), lanes.matrix(n, n), lanes.matrix(n, n), lanes.zeros(n))


@helper_in_place
def fill_gradient(model: Model, level: int, implied: Implied, g: Lanes, out: RamGradient) -> None:
    """`g` is dF over the moments: its row i is each level's G[i, :], and then dF / d mu[i]."""
    total, covariance, mean = implied
    ram = model.levels[level]
    p = len(g)
    reached, count = ram.reached
    for a in range(ram.size):
        out.mean[a] = lanes.splat(0.0)
        for k in range(p):
            out.half[a, k] = lanes.splat(0.0)
        for n in range(count[a]):
            i = reached[a, n]
            if i < p:
                effect = 2.0 * total[i, a]
                out.mean[a] += total[i, a] * g[i, len(model.levels) * p]
                for k in range(p):
                    out.half[a, k] += effect * g[i, level * p + k]
        for c in range(a + 1):
            both = lanes.splat(0.0)
            for n in range(count[c]):
                i = reached[c, n]
                if i < p:
                    both += out.half[a, i] * total[i, c]
            out.covariance[a, c] = out.covariance[c, a] = both
    for vector in model.vectors:
        if vector.level == level and vector.kind == PATH:
            b = vector.variable
            for a in range(ram.size):
                slope = out.mean[a] * mean[b]
                for k in range(p):
                    slope += out.half[a, k] * covariance[k, b]
                out.path[a, b] = slope


@helper_in_place
def add_level(
    model: Model,
    level: int,
    implied: Implied,
    slopes: RamGradient,
    exact: Lanes,
    gradient: Lanes,
    half_hessian: Lanes,
) -> None:
    """Add a level's gradient, and where `exact` is 1 the second derivatives of its moments.

    Those vanish unless one of the two cells is a path. The Hessian is `half_hessian` plus its
    transpose.
    """
    total, covariance, _ = implied
    reaches = model.levels[level].reaches
    first, last = model.below[level, 1], model.below[level + 1, 1]
    for one in range(first, last):
        cell = model.directions[one]
        a, b = cell.a, cell.b
        if cell.kind != PATH:
            slope = slopes.covariance[a, b] if cell.kind == COVARIANCE else slopes.mean[a]
            gradient[cell.column] += cell.weight * slope
            continue
        gradient[cell.column] += cell.weight * slopes.path[a, b]
        weight = cell.weight * exact
        for two in range(first, last):
            other = model.directions[two]
            c, d = other.a, other.b
            if other.kind == PATH:  # such a pair comes up twice
                term = total[b, c] * slopes.path[a, d]
                term += 0.5 * covariance[b, d] * slopes.covariance[a, c]
            elif not (reaches[b, c] or reaches[b, d]):
                continue
            elif other.kind == COVARIANCE:
                term = total[b, c] * slopes.covariance[a, d] + total[b, d] * slopes.covariance[a, c]
            else:
                term = total[b, c] * slopes.mean[a]
            half_hessian[cell.column, other.column] += other.weight * weight * term


@helper_in_place
def add_levels(
    model: Model,
    implied: Implied,
    g: Lanes,
    exact: Lanes,
    work: RamGradient,
    gradient: Lanes,
    half_hessian: Lanes,
) -> None:
    for level in range(len(model.levels)):
        own = level_in(implied, level)
        fill_gradient(model, level, own, g, work)
        add_level(model, level, own, work, exact, gradient, half_hessian)


@helper_in_place
def deliver(
    places: Ints,
    gradient: Lanes,
    half_hessian: Lanes,
    fits: Ints,
    query: Query,
    adds: bool | np.bool_,
) -> None:
    """Add the first lanes' derivatives to the gradients and Hessians of `fits`, and clear them.

    Unless it `adds`, they replace what was there.
    """
    q = len(places)
    for k in range(q):
        for m in range(k + 1):
            half_hessian[k, m] = half_hessian[m, k] = half_hessian[k, m] + half_hessian[m, k]
    has_all = q == query.gradient.shape[1]
    if has_all:
        to_rows(half_hessian, fits, q * q, query.hessian, adds)
    for lane in range(len(fits)):
        f = np.uint64(fits[lane])
        if not adds:
            clear_numbers(query.gradient[f])
        if not (adds or has_all):
            clear_numbers(query.hessian[f])
        for k in range(q):
            row = np.uint64(places[k])
            query.gradient[f, row] += lanes.get(gradient, k, lane)
            for m in range(0 if has_all else q):
                own = lanes.get(half_hessian, k * q + m, lane)
                query.hessian[f, row, np.uint64(places[m])] += own
    lanes.clear(gradient)
    lanes.clear(half_hessian)


@compact_kernel
def add_chained(model: Model, theta: Floats, by_moments: Floats, fits: Ints, query: Query) -> None:
    """Add to the answers of `fits` what dF over the moments (each `g`, flattened) gives them."""
    levels, p = model.absent.shape
    implied = blank_levels(model)
    work = blank_gradient(implied)
    point = lanes.zeros(theta.shape[1])
    g = lanes.matrix(p, levels * p + 1)
    gradient = lanes.zeros(len(model.places))
    half_hessian = lanes.matrix(len(gradient), len(gradient))
    rows = np.empty(WIDTH, np.int64)
    flag = lanes.zeros(1)
    for first in range(0, len(theta), WIDTH):
        used = lanes.take(first, len(theta), rows)
        lanes.load(theta, rows, point)
        lanes.load(by_moments, rows, g)
        for lane in range(WIDTH):
            lanes.put(flag, 0, lane, 1.0 * query.exact[fits[rows[lane]]])
        imply_levels(model, point, implied)
        add_levels(model, implied, g, flag[0], work, gradient, half_hessian)
        own = fits[first : first + used]
        deliver(model.places, gradient, half_hessian, own, query, np.bool_(True))
