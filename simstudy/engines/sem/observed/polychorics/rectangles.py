"""The probabilities of the cells of a two-way table under a bivariate normal, and their slopes.

With r the correlation, Plackett's identity gives the distribution function as

    F(h, k) = Phi(h) Phi(k) + the integral from 0 to r of the density at (h, k),

so a cell is the product of its margins plus a double difference of that integral. Each lane has
its own edges h and k. Derivation: docs/methods/ordinal.md, "Cells".
"""

import math
from typing import NamedTuple

import numpy as np

from simstudy.core import Floats
from simstudy.numerics.compiled import helper, helper_in_place
from simstudy.numerics.quadrature import MOST_LEGENDRE, Rules
from simstudy.numerics.simd.lanes import Lanes, multiply_add, splat, unfilled
from simstudy.numerics.simd.special import exp, log, maximum, signed_tail, step

FAR = 1e3  # an edge that stands for infinity
FLOOR = 1e-13  # added to every probability: it is about their error
# What is known of a cell: the slopes of its log-probability, and then that itself.
BY_CORRELATION, BY_FIRST_LOWER, BY_FIRST_UPPER, BY_SECOND_LOWER, BY_SECOND_UPPER, LOG = range(6)
# How many of the slopes are wanted.
FOR_CORRELATION, FOR_FIRST, FOR_BOTH = 1, 3, 5
_ROOT_TWO_PI = math.sqrt(2 * math.pi)


class Plackett(NamedTuple):
    """The integral at (h, k) is the sum of weight exp(cross h k - square (h^2 + k^2))."""

    correlation: float
    precision: float  # 1 / (1 - r^2)
    height: float  # of the density
    points: int
    cross: Floats
    square: Floats
    weight: Floats


class Span(NamedTuple):
    """Consecutive categories of an item. They lie between the edges 0 to `categories`."""

    categories: int
    first_finite: int
    last_finite: int


class Corners(NamedTuple):
    """Scratch for one table. The caller sets `edges`."""

    edges: Lanes  # (2, edges)
    margins: Lanes  # (2, categories)
    integral: Lanes  # (edges, edges)
    density: Lanes
    along: Lanes  # the slope of F by one item's edge


@helper
def blank_corners(categories: int) -> Corners:
    memory = unfilled(5, categories + 1, categories + 1)
    return Corners(memory[0], memory[1], memory[2], memory[3], memory[4])


@helper
def plackett(correlation: float, rules: Rules, memory: Floats) -> Plackett:
    """Return a Gauss-Legendre rule in t, where r = 2t / (1 + t^2). `memory` is (3, 64).

    The integrand is singular at t = 1, whose distance sets the number of points.
    """
    top = correlation / (1 + math.sqrt(1 - correlation**2))
    distance = 2 / max(abs(top), 1e-9) - 1
    rate = math.log(distance + math.sqrt(distance**2 - 1))
    points = min(int(1.0 + 15.5 / rate), MOST_LEGENDRE)
    for i in range(points):
        t = top * rules.legendre_nodes[points, i]
        inverse = 1 / (1 - t * t) ** 2
        memory[0, i] = 2 * t * (1 + t * t) * inverse
        memory[1, i] = 0.5 * (1 + t * t) ** 2 * inverse
        memory[2, i] = top * rules.legendre_weights[points, i] / (math.pi * (1 + t * t))
    precision = 1 / (1 - correlation**2)
    height = math.sqrt(precision) / (2 * math.pi)
    return Plackett(correlation, precision, height, points, memory[0], memory[1], memory[2])


@helper_in_place
def fill_margins(span: Span, edges: Lanes, out: Lanes) -> None:
    below = splat(0.0)
    for i in range(span.categories + 1):
        tail = signed_tail(edges[i]) if span.first_finite <= i <= span.last_finite else splat(0.0)
        if i:
            out[i - 1] = (step(edges[i]) - step(edges[i - 1])) + (below - tail)
        below = tail


@helper_in_place
def at_corner(h: Lanes, k: Lanes, rule: Plackett) -> tuple[Lanes, Lanes]:
    """Return Plackett's integral, and the density."""
    product = h * k
    squares = 0.0 - multiply_add(h, h, k * k)
    integral = splat(0.0)
    for n in range(np.uint64(rule.points)):
        exponent = multiply_add(rule.cross[n], product, rule.square[n] * squares)
        integral = multiply_add(rule.weight[n], exp(exponent), integral)
    exponent = rule.precision * (rule.correlation * product + 0.5 * squares)
    return integral, rule.height * exp(exponent)


@helper_in_place
def fill_corners(first: Span, second: Span, rule: Plackett, work: Corners) -> None:
    for i in range(first.categories + 1):
        finite = first.first_finite <= i <= first.last_finite
        for j in range(second.categories + 1):
            integral = density = splat(0.0)
            if finite and second.first_finite <= j <= second.last_finite:
                integral, density = at_corner(work.edges[0, i], work.edges[1, j], rule)
            work.integral[i, j] = integral
            work.density[i, j] = density


@helper_in_place
def fill_edge_slopes(
    item: int, own: Span, other: Span, correlation: float, work: Corners, place: int, out: Lanes
) -> None:
    """An edge moves mass between the cells beside it. `work.integral` holds 1 / P by now."""
    inverse_sd = 1 / math.sqrt(1 - correlation**2)
    for i in range(own.categories + 1):
        h = work.edges[item, i]
        finite = own.first_finite <= i <= own.last_finite
        density = exp(-0.5 * h * h) * (1 / _ROOT_TWO_PI) if finite else splat(0.0)
        for j in range(other.categories + 1):
            k = (work.edges[1 - item, j] - correlation * h) * inverse_sd
            below = splat(1.0 * (j > 0))
            if finite and other.first_finite <= j <= other.last_finite:
                below = step(k) - signed_tail(k)
            work.along[i, j] = density * below
    for i in range(own.categories):
        for j in range(other.categories):
            cell = place + (j * own.categories + i if item else i * other.categories + j)
            inverse = work.integral[j, i] if item else work.integral[i, j]
            lower = work.along[i, j] - work.along[i, j + 1]
            upper = work.along[i + 1, j + 1] - work.along[i + 1, j]
            out[BY_FIRST_LOWER + 2 * item, cell] = lower * inverse
            out[BY_FIRST_UPPER + 2 * item, cell] = upper * inverse


@helper_in_place
def fill_cells(
    first: Span, second: Span, rule: Plackett, slopes: int, work: Corners, place: int, out: Lanes
) -> None:
    """Write a table's cells, by rows, to out[:, place:]."""
    fill_margins(first, work.edges[0], work.margins[0])
    fill_margins(second, work.edges[1], work.margins[1])
    fill_corners(first, second, rule, work)
    f = work.integral
    d = work.density
    for i in range(first.categories):
        for j in range(second.categories):
            cell = place + i * second.categories + j
            excess = (f[i + 1, j + 1] - f[i, j + 1]) - (f[i + 1, j] - f[i, j])
            probability = multiply_add(work.margins[0, i], work.margins[1, j], excess)
            probability = maximum(probability, 0.0) + FLOOR
            inverse = 1.0 / probability
            f[i, j] = inverse
            out[LOG, cell] = log(probability)
            slope = (d[i + 1, j + 1] - d[i, j + 1]) - (d[i + 1, j] - d[i, j])
            out[BY_CORRELATION, cell] = slope * inverse
    for item in range(slopes // 2):
        own, other = (second, first) if item else (first, second)
        fill_edge_slopes(item, own, other, rule.correlation, work, place, out)
