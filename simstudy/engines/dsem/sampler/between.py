"""Update the between model, given every person's effects.

A block of q variables has an LKJ(eta) prior for its correlations and gamma priors for its
variances. As a density of Psi that is |Psi|^(eta - 1) times a factor for each variance.
Derivation: docs/methods/dsem.md, "Level 2".
"""

import math

import numpy as np

from simstudy.core import Floats
from simstudy.engines.dsem.sampler.state import RATE, SHAPE, Between, Prior, Scratch
from simstudy.numerics.compiled import helper_in_place
from simstudy.numerics.linalg.vectors import add, combine, dot, fill
from simstudy.numerics.mcmc.proposals import draw_step
from simstudy.numerics.simd import padded
from simstudy.numerics.simd.gauss_jordan import invert_block

PRODUCTS, FITTED, INFORMATION = range(3)  # rows of Scratch.matrices
SCORE, BETA, NEW_BETA = range(3)  # and of Scratch.vectors


@helper_in_place
def invert(matrix: Floats, lo: int, hi: int, out: Floats) -> float:
    """Invert the block lo:hi into `out`; return its log determinant, or NaN if indefinite."""
    for a in range(lo, hi):
        for b in range(lo, hi):
            out[a, b] = matrix[a, b]
    width = out.shape[1]
    logarithm = invert_block(out.reshape(-1), lo * width + lo, hi - lo, width, 0.0)
    return logarithm if math.isfinite(logarithm) else math.nan


@helper_in_place
def variance_power(model: Between, prior: Prior, r: int) -> float:
    """Return c, where variance r has the prior factor psi^-c exp(-rate psi)."""
    size = model.block[r, 1] - model.block[r, 0]
    return float(prior.lkj + 0.5 * (size - 1) - prior.variance[r, SHAPE])


@helper_in_place
def tangent(power: float, x: float, rng: np.random.Generator) -> float:
    """Draw an auxiliary t, given which the factor x^-power is exp(-t x); 0 unless power > 0."""
    return rng.standard_gamma(power) / x if power > 0 else 0.0


@helper_in_place
def tilted(power: float, t: float, x: float) -> float:
    """Return the log of the factor x^-power, given its `tangent`."""
    return -t * x if power > 0 else -power * math.log(x)


@helper_in_place
def pull_on(model: Between, r: int, own: bool, row: Floats, out: Floats) -> float:
    """Fill `out` with the score of variable r, and return its precision given all others.

    Without `own`, only the equations that it predicts count.
    """
    m, columns = model.equations.shape
    column = columns - m + r
    fill(row, 0.0)
    for j in range(m):
        if model.equations[j, column] != 0 and (own or j != r):
            for k in range(model.block[j, 0], model.block[j, 1]):
                factor = model.equations[j, column] * model.precision[j, k]
                add(row[:columns], factor, model.equations[k])
    fill(out, 0.0)
    for c in range(columns):
        add(out, -row[c], model.data[c])
    return float(row[column])


@helper_in_place
def explained(model: Between, r: int, beta: Floats) -> float:
    """Return the variance of residual r's regression on the others in its block. beta[r] is 0."""
    out = 0.0
    for a in range(model.block[r, 0], model.block[r, 1]):
        for b in range(model.block[r, 0], model.block[r, 1]):
            out += beta[a] * model.covariance[a, b] * beta[b]
    return out


@helper_in_place
def regression_of(model: Between, r: int, beta: Floats) -> float:
    """Fill `beta` with residual r's regression on its block; return the variance left."""
    left = 1 / model.precision[r, r]
    for a in range(model.block[r, 0], model.block[r, 1]):
        beta[a] = -left * model.precision[r, a]
    beta[r] = 0.0
    return float(left)


@helper_in_place
def set_regression(model: Between, r: int, beta: Floats, left: float) -> None:
    """Change row r of Psi, and its inverse, to this regression."""
    lo, hi = model.block[r, 0], model.block[r, 1]
    psi, inverse = model.covariance, model.precision
    was, now = 1 / inverse[r, r], 1 / left
    psi[r, r] = left + explained(model, r, beta)
    for a in range(lo, hi):
        if a != r:
            value = 0.0
            for b in range(lo, hi):
                if b != r:
                    value += psi[a, b] * beta[b]
                    inverse[a, b] += beta[a] * beta[b] * now - inverse[r, a] * inverse[r, b] * was
            psi[a, r] = psi[r, a] = value
    for a in range(lo, hi):
        inverse[a, r] = inverse[r, a] = -beta[a] * now
    inverse[r, r] = now


@helper_in_place
def _draw_coefficients(
    model: Between, prior: Prior, room: Scratch, lo: int, hi: int, rng: np.random.Generator
) -> None:
    """Draw one block's free coefficients together. PRODUCTS holds Z Z', and FITTED A Z Z'."""
    products, fitted = room.matrices[PRODUCTS], room.matrices[FITTED]
    information, score = room.matrices[INFORMATION], room.vectors[SCORE]
    places = room.places
    size = 0
    for j in range(lo, hi):
        for c in range(model.free.shape[1]):
            if model.free[j, c]:
                places[size, 0], places[size, 1] = j, c
                size += 1
    for a in range(size):
        j, c = places[a, 0], places[a, 1]
        lever = prior.precision[j, 0] * prior.anchor[j, c]
        score[a] = lever * (prior.mean[j, 0] + dot(prior.anchor[j], model.equations[j]))
        for k in range(lo, hi):
            score[a] += model.precision[j, k] * fitted[k, c]
        for b in range(a + 1):
            k, e = places[b, 0], places[b, 1]
            information[a, b] = model.precision[j, k] * products[c, e]
            if k == j:
                information[a, b] += lever * prior.anchor[j, e]
        if c > 0:
            score[a] += prior.precision[j, c] * (prior.mean[j, c] + model.equations[j, c])
            information[a, a] += prior.precision[j, c]
    if not math.isnan(draw_step(information, score, size, 1.0, rng)):
        for a in range(size):
            model.equations[places[a, 0], places[a, 1]] -= score[a]


@helper_in_place
def _draw_covariances(
    model: Between, prior: Prior, room: Scratch, r: int, rng: np.random.Generator
) -> None:
    """Draw row r of Psi as a regression. PRODUCTS holds the residuals' cross-products."""
    lo, hi, products = model.block[r, 0], model.block[r, 1], room.matrices[PRODUCTS]
    information, score = room.matrices[INFORMATION], room.vectors[SCORE]
    beta = room.vectors[BETA]
    left, psi = regression_of(model, r, beta), model.covariance[r, r]
    power, rate = variance_power(model, prior, r), prior.variance[r, RATE]
    if hi - lo > 1:
        t, new, weight = tangent(power, psi, rng), room.vectors[NEW_BETA], 1 / left
        for a in range(hi - lo - 1):
            j = lo + a + (lo + a >= r)
            score[a] = products[j, r] * weight
            for b in range(a + 1):
                k = lo + b + (lo + b >= r)
                information[a, b] = products[j, k] * weight + 2 * t * model.covariance[j, k]
        drawn = draw_step(information, score, hi - lo - 1, 1.0, rng)
        for j in range(lo, hi):
            new[j] = 0.0 if j == r else score[j - lo - (j > r)]
        new_psi = left + explained(model, r, new)
        gain = tilted(power, t, new_psi) - tilted(power, t, psi) + (t - rate) * (new_psi - psi)
        if not math.isnan(drawn) and gain + rng.standard_exponential() > 0:
            beta, psi = new, new_psi
    squares = products[r, r]
    for j in range(lo, hi):
        squares += beta[j] * (dot(products[j, lo:hi], beta[lo:hi]) - 2 * products[j, r])
    extra = max(power - prior.lkj + 1, 0.0)
    new_left = 0.5 * squares / rng.standard_gamma(0.5 * model.data.shape[1] - 1 + extra)
    gain = (prior.lkj - 1 + extra) * math.log(new_left / left) - rate * (new_left - left)
    gain -= power * math.log((psi - left + new_left) / psi)
    set_regression(model, r, beta, new_left if gain + rng.standard_exponential() > 0 else left)


@helper_in_place
def update_between(model: Between, prior: Prior, room: Scratch, rng: np.random.Generator) -> None:
    """Draw the missing outcomes, the coefficients and the covariances."""
    m, columns = model.equations.shape
    products, fitted, residuals = room.matrices[PRODUCTS], room.matrices[FITTED], room.directions
    for r in range(m):
        precision = 0.0
        for i in range(model.data.shape[1]):
            if model.missing[r, i]:
                if precision == 0:
                    precision = pull_on(model, r, True, room.vectors[SCORE], residuals[0])
                noise = math.sqrt(precision) * rng.standard_normal()
                model.data[columns - m + r, i] += (residuals[0, i] + noise) / precision
    for a in range(columns):
        for b in range(a + 1):
            products[a, b] = products[b, a] = padded.dot(model.data[a], model.data[b])
    for j in range(m):
        for c in range(columns):
            fitted[j, c] = dot(model.equations[j], products[c])
    for r in range(m):
        if r == model.block[r, 0]:
            _draw_coefficients(model, prior, room, r, model.block[r, 1], rng)
    for r in range(m):
        combine(residuals[r], model.equations[r], model.data)
        for j in range(model.block[r, 0], r + 1):
            products[r, j] = products[j, r] = padded.dot(residuals[r], residuals[j])
    for r in range(m):
        _draw_covariances(model, prior, room, r, rng)
        if r + 1 == model.block[r, 1]:  # so that rounding does not build up
            invert(model.covariance, model.block[r, 0], r + 1, model.precision)
