"""The deviance F = -2 log L of complete data, and its derivatives, for eight fits at a time.

A class of cluster size n holds c independent vectors with covariance V = W + n B and mean
sqrt(n) mu. With A = V^-1, and R the sum of r r' over their residuals r = A (vector - mean), it
adds c ln|V| + tr(V R) to F, and c A - R to dF / dV. See docs/methods/sem.md, "Complete data".

Three levels of equal sizes have three classes, each with one level more in its V than the last.
"""

import math
from typing import Any, NamedTuple

import numpy as np

from simstudy.core import Floats, Ints
from simstudy.engines.sem.model.directions import Model
from simstudy.engines.sem.objectives.chain_rule import (
    add_levels,
    blank_gradient,
    blank_levels,
    deliver,
    imply_levels,
    level_in,
)
from simstudy.engines.sem.observed.classes import Classes
from simstudy.models.lavaan.ram import COVARIANCE, MEAN, Implied
from simstudy.numerics.compiled import compact_kernel, helper, helper_in_place, helper_inlined
from simstudy.numerics.optimise.query import Query
from simstudy.numerics.simd import lanes
from simstudy.numerics.simd.gauss_jordan import invert_lanes
from simstudy.numerics.simd.lanes import WIDTH, Lanes, multiply_add, read

SLOTS = 12  # classes for each pass over the Hessian
BEGUN = np.empty(0)
LOG_2PI = math.log(2 * math.pi)


class Numbers(NamedTuple):
    """Single numbers of each lane, in the first cell of their arrays."""

    weights: Lanes  # (levels,), of each level in V. The last is n.
    number: Lanes  # c
    present: Lanes  # 0 if the lane's data set has no such class
    largest: Lanes  # the weight of its spike
    exact: Lanes
    value: Lanes  # F so far
    spike: Lanes  # over 1 if V has shrunk far below W


class SizeClass(NamedTuple):
    """One class in lanes. `inverse` and `weights` have a last row and column for the constant."""

    centre: Lanes
    scatter: Lanes
    half: Lanes  # A times the scatter about the mean
    inverse: Lanes  # A
    weights: Lanes  # U = 2 R - c A, or its expectation


@helper
def blank_numbers(levels: int) -> Numbers:
    one = lanes.matrix(7, levels)
    return Numbers(one[0], one[1], one[2], one[3], one[4], one[5], one[6])


@helper
def blank_class(p: int) -> SizeClass:
    a, u = lanes.matrix(p + 1, p + 1), lanes.matrix(p + 1, p + 1)
    return SizeClass(lanes.zeros(p), lanes.matrix(p, p), lanes.matrix(p, p), a, u)


@helper_in_place
def load_class(classes: Classes, sets: Ints, s: int, own: Numbers, to: SizeClass) -> None:
    """Load each lane's class s. A lane that has no more takes its last again, with no weight."""
    p = len(to.centre)
    top = len(own.weights) - 1
    for lane in range(WIDTH):
        wanted, last = classes.offsets[sets[lane]] + s, classes.offsets[sets[lane] + 1] - 1
        row = np.uint64(min(wanted, last))
        lanes.put(own.weights, min(max(s, 1), top), lane, classes.size[row])
        lanes.put(own.present, 0, lane, 1.0 * (wanted <= last))
        lanes.put(own.number, 0, lane, classes.number[row] * (wanted <= last))
        # W + n B can turn singular at no cost if the largest clusters are too few to span it.
        largest = wanted == last or 0 < s < top
        lanes.put(own.largest, 0, lane, largest * (1e-3 if classes.number[row] <= p else 1e-9))
        for i in range(p):
            lanes.put(to.centre, i, lane, classes.centre[row, i])
            for k in range(i + 1):
                lanes.put(to.scatter, i * p + k, lane, classes.scatter[row, i, k])


@helper_in_place
def add_class(
    implied: Implied, mu: Lanes, padding: Floats, own: Numbers, to: SizeClass, g: Lanes
) -> None:
    """Add a class to F and to its gradient `g` over the moments, and leave A and U in `to`."""
    p = len(mu)
    levels = len(own.weights)
    n = own.weights[levels - 1]
    c = own.number[0]
    exact = own.exact[0]
    within = implied.covariance[0]
    a = to.inverse
    u = to.weights
    shift = to.centre
    dimension = 0.0
    for i in range(p):
        dimension += 1 - padding[i]
        shift[i] -= mu[i]
        for k in range(i + 1):
            a[i, k] = within[i, k]
            for level in range(1, levels):
                a[i, k] += own.weights[level] * implied.covariance[level, i, k]
            square = own.present[0] * to.scatter[i, k] + c * n * shift[i] * shift[k]
            to.scatter[i, k] = to.scatter[k, i] = square
        a[i, i] += padding[i]
    value = c * (invert_lanes(a, p) + dimension * LOG_2PI)
    spike = lanes.splat(0.0)
    for i in range(p):
        linear = lanes.splat(0.0)
        for k in range(p):
            total = lanes.splat(0.0)
            for m in range(p):
                total += a[i, m] * to.scatter[k, m]
            to.half[i, k] = total
            linear += a[i, k] * shift[k]
            spike += a[i, k] * within[i, k]
        value += to.half[i, i]
        g[i, levels * p] -= 2.0 * c * n * linear
        u[i, p] = u[p, i] = 2.0 * c * n * linear * exact
        for k in range(i + 1):
            slope = c * a[i, k]
            for m in range(p):
                slope -= to.half[i, m] * a[k, m]
            u[i, k] = u[k, i] = c * a[i, k] - 2.0 * exact * slope
            g[i, k] = g[k, i] = g[i, k] + slope
            for level in range(1, levels):
                at = level * p
                g[i, at + k] = g[k, at + i] = g[i, at + k] + own.weights[level] * slope
    u[p, p] = 2.0 * c * n
    own.value[0] += value
    own.spike[0] += own.largest[0] * spike


@helper_in_place
def fill_vectors(model: Model, implied: Implied, count: int, roots: Lanes, out: Lanes) -> None:
    """Write the first `count` vectors. They are scaled so that u v' has its level's weight."""
    p, (entries, length) = out.shape[1] - 1, model.support
    for x in range(count):
        vector = model.vectors[x]
        total, covariance, mean = level_in(implied, vector.level)
        root = roots[vector.level]
        source = total if vector.kind == COVARIANCE else covariance
        for e in range(length[x]):
            i = entries[x, e]
            if i < p:
                out[x, i] = root * source[i, vector.variable]
            else:
                last = lanes.splat(1.0) if vector.kind == MEAN else mean[vector.variable]
                out[x, i] = last / root


@helper_in_place
def fill_products(
    model: Model, vectors: Lanes, count: int, m: Lanes, row: Lanes, out: Lanes, slot: int
) -> None:
    """Write x' M y to out[x, y, slot], for each pair of the first `count` vectors."""
    entries, length = model.support
    for x in range(count):
        for k in range(len(row)):
            total = lanes.splat(0.0)
            for e in range(length[x]):
                total = multiply_add(vectors[x, entries[x, e]], m[entries[x, e], k], total)
            row[k] = total
        for y in range(x + 1):
            total = lanes.splat(0.0)
            for e in range(length[y]):
                total = multiply_add(vectors[y, entries[y, e]], row[entries[y, e]], total)
            out[x, y, np.uint64(slot)] = out[y, x, np.uint64(slot)] = total


@helper_inlined
def pair_term(a: Lanes, u: Lanes, s: int, t: int, x: int, y: int) -> Lanes:
    """Return a class's term for the vectors of two directions: the rows s, t and columns x, y."""
    straight = multiply_add(read(a, s + x), read(u, t + y), read(a, t + y) * read(u, s + x))
    crossed = multiply_add(read(a, s + y), read(u, t + x), read(a, t + x) * read(u, s + y))
    return straight + crossed


@helper_inlined
def _add_pairs(
    directions: np.ndarray, a: Lanes, u: Lanes, stride: int, slots: int, half_hessian: Lanes
) -> None:
    for i in range(len(directions)):
        one = directions[i]
        s, t, own = one.u * len(a) * stride, one.v * len(a) * stride, one.weight
        row = half_hessian[one.column]
        for j in range(i + 1):
            two = directions[j]
            x, y = two.u * stride, two.v * stride
            term = pair_term(a, u, s, t, x, y)
            for k in range(1, slots):
                term += pair_term(a, u, s, t, x + k, y + k)
            weight = own * two.weight * (0.5 if i == j else 1.0)
            row[two.column] = multiply_add(weight, term, row[two.column])


@helper_in_place
def add_pairs(directions: np.ndarray, a: Lanes, u: Lanes, slots: int, half_hessian: Lanes) -> None:
    """Add each pair of directions' second differential, from some classes' products by A and U."""
    if a.shape[2] == 1:  # equal sizes get a copy of the loop that is compiled for one slot
        one: Any = np.int64(1)  # for a literal, numba would compile the helper again
        _add_pairs(directions, a, u, one, one, half_hessian)
    else:
        _add_pairs(directions, a, u, a.shape[2], slots, half_hessian)


@compact_kernel
def evaluate(
    model: Model,
    classes: Classes,
    constants: Floats,
    offsets: Floats,
    sets: Ints,
    active: Ints,
    query: Query,
    base: Floats,
) -> None:
    """Add one group's part to the answers of the `active` fits. Fit f is to data set sets[f].

    A data set's `constants` follow the query's point in theta, and its `offsets` add to mu.
    Unless `base` is BEGUN, it first begins the answers as `reset` would, which spares a pass.
    """
    p = offsets.shape[1]
    free = query.point.shape[1]
    q = len(model.places)
    m = len(model.vectors)
    implied = blank_levels(model)
    by_ram = blank_gradient(implied)
    theta = lanes.zeros(free + constants.shape[1])
    mu = lanes.zeros(p)
    levels = len(model.levels)
    roots = lanes.zeros(levels)
    own = blank_numbers(levels)
    terms = blank_class(p)
    a, u = terms.inverse, terms.weights
    vectors = lanes.matrix(m, p + 1)
    row = lanes.zeros(p + 1)
    slots = SLOTS if len(classes.size) > levels * (len(classes.offsets) - 1) else 1
    by_a = lanes.zeros(m * m * slots).reshape(m, m, slots)
    by_u = lanes.zeros(m * m * slots).reshape(m, m, slots)
    g = lanes.matrix(p, levels * p + 1)
    gradient, half_hessian = lanes.zeros(q), lanes.matrix(q, q)
    fits, data = np.empty(WIDTH, np.int64), np.empty(WIDTH, np.int64)
    paddings = model.absent.copy()
    for i in range(p):  # an item without variance in a class gets the variance 1, and no data
        for level in range(1, levels):
            paddings[level, i] *= paddings[level - 1, i]

    for first in range(0, len(active), WIDTH):
        used = lanes.take(first, len(active), fits)
        most = 0
        lanes.clear(own.weights)
        lanes.clear(own.value)
        lanes.clear(own.spike)
        lanes.clear(g)
        for lane in range(WIDTH):
            fits[lane] = active[fits[lane]]
            data[lane] = sets[fits[lane]]
            lanes.put(own.exact, 0, lane, 1.0 * query.exact[fits[lane]])
            most = max(most, classes.offsets[data[lane] + 1] - classes.offsets[data[lane]])
        lanes.load(query.point, fits, theta)
        lanes.load(constants, data, theta[free:])
        lanes.load(offsets, data, mu)
        imply_levels(model, theta, implied)
        for level in range(levels):
            for i in range(p):
                mu[i] += implied.mean[level, i]
        roots[0] = lanes.splat(1.0)
        for s in range(most):
            top = min(s, levels - 1)  # the highest level that the class has
            load_class(classes, data, s, own, terms)
            add_class(implied, mu, paddings[top], own, terms, g)
            counts = model.below[top + 1]
            if top:
                roots[top] = lanes.sqrt(own.weights[top])
            fill_vectors(model, implied, counts[0], roots, vectors)
            slot = (s - top) % SLOTS
            fill_products(model, vectors, counts[0], a, row, by_a, slot)
            fill_products(model, vectors, counts[0], u, row, by_u, slot)
            if top < levels - 1 or slot == SLOTS - 1 or s == most - 1:
                add_pairs(model.directions[: counts[1]], by_a, by_u, slot + 1, half_hessian)
        add_levels(model, implied, g, own.exact[0], by_ram, gradient, half_hessian)
        for lane in range(used if len(base) else 0):
            query.value[fits[lane]], query.doomed[fits[lane]] = base[data[lane]], False
        deliver(model.places, gradient, half_hessian, fits[:used], query, len(base) == 0)
        for lane in range(used):
            query.value[fits[lane]] += lanes.get(own.value, 0, lane)
            query.doomed[fits[lane]] |= lanes.get(own.spike, 0, lane) > 1
