"""Unbounded coordinates x for the parameters theta, and the prior's density over them.

A variance is x^2 or exp(x). A block of variables that all covary has the matrix F F', where row i
of F is (x_i1, ..., x_i,i-1, 1) scaled to the length of variable i's SD. Any other parameter is its
own coordinate. Derivation: docs/methods/bayes.md, "Coordinates".
"""

import math
from typing import NamedTuple

import numpy as np

from simstudy.core import Bools, Floats, Ints
from simstudy.numerics.compiled import helper, helper_in_place
from simstudy.numerics.simd import lanes
from simstudy.numerics.simd.gauss_jordan import invert_lanes
from simstudy.numerics.simd.lanes import WIDTH, Lanes

PLAIN, SQUARE, LOG = 0, 1, 2


class Matrix(NamedTuple):
    """Covariance matrices along one diagonal: each cell's place in theta, or -1 and its value."""

    places: Ints
    fixed: Floats


class Sides(NamedTuple):
    """The factors that can change sign, each in a row. The prior's means hold on one side."""

    weights: Floats  # (factors, q): on that side, their product with theta is positive
    turned: Bools  # (factors, q): the parameters that change sign with the factor


class Prior(NamedTuple):
    """Each parameter's coordinate and prior, and the limits of the prior's support."""

    kind: Ints  # PLAIN, SQUARE or LOG
    unit: Floats  # its typical size, in the units of the data
    mean: Floats  # of a normal density
    precision: Floats  # 0 without one
    shape: Floats  # of a gamma density; that of a SQUARE is one half
    rate: Floats
    lower: Floats
    upper: Floats
    blocks: Matrix
    power: Floats  # of each row's length in the LKJ density
    loose: Matrix  # the other variables that covary, whose matrix must be definite
    sides: Sides


class Roots(NamedTuple):
    """Room for F, each row's squared length before scaling, the slopes by F, and theta's signs."""

    factor: Lanes
    length: Lanes
    slope: Lanes
    sign: Lanes


@helper
def blank_roots(prior: Prior) -> Roots:
    m = max(len(prior.power), len(prior.loose.places))
    sign = lanes.zeros(len(prior.kind))
    return Roots(lanes.matrix(m, m), lanes.zeros(m), lanes.matrix(m, m), sign)


@helper_in_place
def _cell(matrix: Matrix, i: int, j: int, theta: Lanes) -> Lanes:
    place = matrix.places[i, j]
    return theta[place] if place >= 0 else lanes.splat(matrix.fixed[i, j])


@helper_in_place
def to_parameters(prior: Prior, x: Lanes, theta: Lanes, roots: Roots) -> None:
    for k in range(len(x)):
        theta[k] = x[k] * x[k] if prior.kind[k] == SQUARE else x[k]
        for lane in range(WIDTH if prior.kind[k] == LOG else 0):
            lanes.put(theta, k, lane, math.exp(lanes.get(x, k, lane)))
    places, factor = prior.blocks.places, roots.factor
    for i in range(len(prior.power)):
        length = lanes.splat(1.0)
        for j in range(i):
            factor[i, j] = x[places[i, j]] if places[i, j] >= 0 else lanes.splat(0.0)
            length += factor[i, j] * factor[i, j]
        roots.length[i] = length
        factor[i, i] = lanes.sqrt(_cell(prior.blocks, i, i, theta) / length)
        for j in range(i):
            factor[i, j] *= factor[i, i]
        for j in range(i):
            if places[i, j] >= 0:
                covariance = lanes.splat(0.0)
                for k in range(j + 1):
                    covariance += factor[i, k] * factor[j, k]
                theta[places[i, j]] = covariance


@helper_in_place
def _find_signs(sides: Sides, theta: Lanes, sign: Lanes) -> None:
    """Write the signs that turn theta to the prior's side, as `aligning_signs` gives them."""
    for k in range(len(sign)):
        sign[k] = lanes.splat(1.0)
    for f in range(len(sides.weights)):
        for lane in range(WIDTH):
            agreement = 0.0
            for k in range(len(sign)):
                value = lanes.get(sign, k, lane) * lanes.get(theta, k, lane)
                agreement += sides.weights[f, k] * value
            for k in range(len(sign) if agreement < 0 else 0):
                if sides.turned[f, k]:
                    lanes.put(sign, k, lane, -lanes.get(sign, k, lane))


@helper_in_place
def add_prior(prior: Prior, x: Lanes, theta: Lanes, roots: Roots, slopes: Lanes) -> Lanes:
    """Return minus the log prior of x. Add its slopes to those by theta, and make them by x."""
    energy = lanes.splat(0.0)
    _find_signs(prior.sides, theta, roots.sign)
    for k in range(len(x)):
        gap = theta[k] - prior.mean[k] * roots.sign[k]
        energy += 0.5 * prior.precision[k] * gap * gap + prior.rate[k] * theta[k]
        slopes[k] += prior.precision[k] * gap + prior.rate[k]
    energy += _through_blocks(prior, x, theta, roots, slopes)
    for k in range(len(x)):
        if prior.kind[k] == SQUARE:
            slopes[k] *= 2.0 * x[k]
        elif prior.kind[k] == LOG:
            energy -= prior.shape[k] * x[k]
            slopes[k] = slopes[k] * theta[k] - prior.shape[k]
    return energy


@helper_in_place
def _through_blocks(prior: Prior, x: Lanes, theta: Lanes, roots: Roots, slopes: Lanes) -> Lanes:
    places, factor, by_factor = prior.blocks.places, roots.factor, roots.slope
    energy = lanes.splat(0.0)
    lanes.clear(by_factor)
    for i in range(len(prior.power)):
        for j in range(i):
            for k in range(j + 1 if places[i, j] >= 0 else 0):
                by_factor[i, k] += slopes[places[i, j]] * factor[j, k]
                by_factor[j, k] += slopes[places[i, j]] * factor[i, k]
    for i in range(len(prior.power)):
        by_scale = lanes.splat(0.0)
        for j in range(i + 1):
            by_scale += by_factor[i, j] * factor[i, j]
        if places[i, i] >= 0:
            slopes[places[i, i]] += 0.5 * by_scale / theta[places[i, i]]
        energy += 0.5 * prior.power[i] * lanes.log(roots.length[i])
        for j in range(i):
            if places[i, j] >= 0:
                by_length = (prior.power[i] - by_scale) * x[places[i, j]] / roots.length[i]
                slopes[places[i, j]] = factor[i, i] * by_factor[i, j] + by_length
    return energy


@helper_in_place
def outside_support(prior: Prior, theta: Lanes, roots: Roots) -> Lanes:
    """Return 0 where the prior has density, and NaN elsewhere. It overwrites `roots`."""
    m = len(prior.loose.places)
    for i in range(m):
        for j in range(i + 1):
            roots.slope[i, j] = _cell(prior.loose, i, j, theta)
    total = invert_lanes(roots.slope, m)
    for k in range(len(prior.kind)):
        if np.isfinite(prior.lower[k]):
            total += lanes.sqrt(theta[k] - prior.lower[k])
        if np.isfinite(prior.upper[k]):
            total += lanes.sqrt(prior.upper[k] - theta[k])
    return 0.0 * total


def coordinates_of(prior: Prior, theta: Floats) -> Floats:
    """Return the x of one theta whose variances are positive. A block is first made definite."""
    x = np.where(prior.kind == SQUARE, np.sqrt(np.abs(theta)), theta)
    x[prior.kind == LOG] = np.log(theta[prior.kind == LOG])
    places, fixed = prior.blocks
    if len(places):
        matrix = np.where(places >= 0, theta[places], fixed)
        correlation = matrix / np.sqrt(np.outer(np.diag(matrix), np.diag(matrix)))
        least = np.linalg.eigvalsh(correlation)[0]
        root = np.linalg.cholesky(correlation + 2 * max(1e-6 - least, 0) * np.eye(len(places)))
        below = np.tril(places >= 0, -1)
        x[places[below]] = (root / np.diag(root)[:, None])[below]
    return x
