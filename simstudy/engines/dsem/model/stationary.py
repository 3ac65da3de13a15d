"""Each person's stationary distribution: V = F V F' + Q for the state's transition F.

Time is not random, so it adds nothing to V. The series are stationary about the lines it sets.
Derivation: docs/methods/dsem.md, "The first occasions".
"""

import math
from typing import NamedTuple

import numpy as np

from simstudy.core import Bools, Floats, Ints
from simstudy.engines.dsem.model.lyapunov import solve_each
from simstudy.numerics.compiled import helper_in_place, kernel
from simstudy.numerics.linalg.vectors import add, add_product, assign, fill
from simstudy.numerics.simd.stacked import invert_each


class Dynamics(NamedTuple):
    """Each person's process: innovations e = W window, with SDs 1 / scale and correlations R."""

    coefficients: Floats  # (K, N)
    slopes: Ints  # (K, 2), where in W a slope stands, with its sign turned
    used: Bools  # (p, d), the entries of W that may differ from 0
    weights: Floats  # (p, d, N), W
    scale: Floats  # (p, N)
    correlation: Floats  # (p, p)
    stationary: Floats  # (n, n, N), the state's covariance or its inverse
    square: Floats  # (2, n, n, N), scratch
    trend: int  # the series that is time itself, or -1
    line: Floats  # (2, p, N), where the trend puts each centred series at first, and its rise


def blank_dynamics(coefficients: Floats, slopes: Ints, correlation: Floats, lags: int) -> Dynamics:
    """Return the arrays for these coefficients, which `place` has yet to fill."""
    p, persons = len(correlation), coefficients.shape[1]
    n = p * lags
    used = np.eye(p, n + p, n, dtype=bool)
    weights = np.repeat(used[..., None].astype(float), persons, axis=2)
    used[tuple(slopes[2 * p :].T)] = True
    return Dynamics(
        coefficients,
        slopes,
        used,
        weights,
        np.ones((p, persons)),
        correlation,
        np.zeros((n, n, persons)),
        np.zeros((2, n, n, persons)),
        -1,
        np.zeros((2, p, persons)),
    )


@helper_in_place
def place(process: Dynamics, k: int) -> None:
    """Carry coefficient k into the weights or scales."""
    p, values = len(process.scale), process.coefficients[k]
    if k >= 2 * p:
        assign(process.weights[process.slopes[k, 0], process.slopes[k, 1]], -1.0, values)
    elif k >= p:
        for i in range(len(values)):
            process.scale[k - p, i] = math.exp(-0.5 * values[i])


@helper_in_place
def _state_equation(process: Dynamics, transition: Floats, noise: Floats) -> None:
    """Fill F and Q, solving the same-occasion paths, which run from earlier series to later."""
    p, n, scale = len(process.scale), len(noise), process.scale
    for a in range(n - p):
        for b in range(n):
            fill(transition[a, b], 1.0 if b == a + p else 0.0)
            fill(noise[a, b], 0.0)
            fill(noise[b, a], 0.0)
    for j in range(p):
        row = n - p + j
        for c in range(n):
            assign(transition[row, c], -1.0 * (c % p != process.trend), process.weights[j, c])
        for k in range(j + 1):
            out, correlation = noise[row, n - p + k], process.correlation[j, k]
            for i in range(len(out)):
                out[i] = correlation / (scale[j, i] * scale[k, i])
            if k < j:
                assign(noise[n - p + k, row], 1.0, out)
    for j in range(p):
        for k in range(j):
            if process.used[j, n + k] and k != process.trend:
                row, source, path = n - p + j, n - p + k, process.weights[j, n + k]
                for c in range(n):
                    add_product(transition[row, c], -1.0, path, transition[source, c])
                    add_product(noise[row, c], -1.0, path, noise[source, c])
                for c in range(n):
                    add_product(noise[c, row], -1.0, path, noise[c, source])


@helper_in_place
def _solve_line(process: Dynamics, order: int) -> None:
    """Fill the rises (order 1), or from them the starts (0), that leave no innovations."""
    (p, d), a, b = process.used.shape, process.square[1], process.line[order]
    for j in range(p):
        for m in range(p):
            fill(a[j, m], 1.0 if j == m == process.trend else 0.0)
        if j != process.trend:
            fill(b[j], 0.0)
            for c in range(d):
                add(a[j, c % p], 1.0, process.weights[j, c])
                factor = (order - 1.0) * (c // p)
                add_product(b[j], factor, process.weights[j, c], process.line[1, c % p])
    for k in range(p):
        for j in range(p):
            for i in range(b.shape[1] if j != k and j != process.trend else 0):
                factor = a[j, k, i] / a[k, k, i]
                b[j, i] -= factor * b[k, i]
                for m in range(p):
                    a[j, m, i] -= factor * a[k, m, i]
    for j in range(p):
        for i in range(b.shape[1]):
            b[j, i] /= a[j, j, i]


@helper_in_place
def solve_stationary(process: Dynamics) -> None:
    """Fill `stationary` with V. It is not finite for a person who has none."""
    f, v = process.square[0], process.stationary
    for order in range(1, -1 if process.trend >= 0 else 1, -1):
        _solve_line(process, order)
    _state_equation(process, f, v)
    solve_each(f, v)


@helper_in_place
def invert_stationary(process: Dynamics, out: Floats) -> None:
    """Fill `stationary` with V^-1, and `out` with -log|V| / 2, which is NaN without a V."""
    solve_stationary(process)
    invert_each(process.stationary, out)
    for i in range(len(out)):
        out[i] = -0.5 * out[i] if math.isfinite(out[i]) else math.nan


@kernel
def stationary_covariance(process: Dynamics) -> Floats:
    """Place all coefficients, and return V (n, n, N)."""
    for k in range(len(process.coefficients)):
        place(process, k)
    solve_stationary(process)
    return process.stationary
