"""Residuals whose log variance is linear in some columns, and that may follow an AR(1) process.

The coordinates are the slopes of the log variance, and then atanh(rho) if there is a process.
R^-1 = K'K, where K has two diagonals, held as a band: band[i, k] = K[i, i - k]. With G_a the
derivative of K times K^-1, the derivative of R becomes D_a = K R_a K' = -(G_a + G_a'). So all
takes time in proportion to the rows. Derivation: docs/methods/trials.md, "Markov residuals".
"""

import math

import numpy as np

from simstudy.core import Floats
from simstudy.engines.mixed.gaussian.residuals.effects import Reach
from simstudy.engines.mixed.gaussian.residuals.patterns import Pattern
from simstudy.engines.mixed.gaussian.residuals.sums import TRACES, Sums, add_over_blocks, add_to_b
from simstudy.numerics.compiled import helper, helper_in_place
from simstudy.numerics.linalg.vectors import add, assign, dot, rescale
from simstudy.numerics.simd import padded

NONE = -1  # in place of a coordinate to differentiate by


@helper_in_place
def innovation_weights(rho: float, lag: int, order: int) -> tuple[float, float]:
    """Return what turns a standardised residual and the one before into an innovation.

    With phi = rho^lag, they are (1, -phi) / sqrt(1 - phi^2), or a derivative by atanh(rho).
    """
    phi = rho**lag
    own = 1 / math.sqrt(1 - phi * phi)
    if order == 0:
        return own, -phi * own
    room = 1 - rho * rho
    slope = lag * rho ** (lag - 1) * room
    if order == 1:
        return phi * own**3 * slope, -(own**3) * slope
    bend = lag * (lag - 1) * rho ** max(lag - 2, 0) * room**2 - 2 * rho * slope
    steep = bend + 3 * phi * (own * slope) ** 2
    return own**3 * (slope**2 + phi * steep), -(own**3) * steep


@helper
def band_of(pattern: Pattern, delta: Floats, a: int, b: int) -> Floats:
    """Return K, differentiated by the coordinates a and b."""
    h = pattern.dispersion
    rho = math.tanh(delta[-1]) if len(delta) > len(h) else 0.0
    order = (a == len(h)) + (b == len(h))
    band = np.zeros((len(pattern.lag), 2))
    before = 0.0
    for i in range(len(band)):
        log_variance = 0.0
        for d in range(len(h)):
            log_variance += delta[d] * h[d, i]
        weight = math.exp(-0.5 * log_variance)
        weight *= -0.5 * h[a, i] if 0 <= a < len(h) else 1.0
        weight *= -0.5 * h[b, i] if 0 <= b < len(h) else 1.0
        if pattern.lag[i]:
            own, earlier = innovation_weights(rho, pattern.lag[i], order)
            band[i, 0] = own * weight
            band[i, 1] = earlier * before
        elif order == 0:
            band[i, 0] = weight
        before = weight
    return band


@helper
def coloured(band: Floats, rows: Floats) -> Floats:
    """Return K^-1 times `rows`."""
    out = np.empty(rows.shape)
    for i in range(len(out)):
        inverse = 1 / band[i, 0]
        assign(out[i], inverse, rows[i])
        add(out[i], -band[i, 1] * inverse, out[i - 1])
    return out


@helper
def perturbed(pattern: Pattern, band: Floats, slopes: Floats, rows: Floats) -> Floats:
    """Return D_a times `rows`, for each a. `slopes` holds the derivatives of the band."""
    out = np.empty((len(slopes), *rows.shape))
    dispersion = pattern.dispersion
    n = len(rows)
    if len(slopes) == len(dispersion):  # no process, so D_a is diagonal
        for a in range(len(slopes)):
            for i in range(n):
                assign(out[a, i], dispersion[a, i], rows[i])
        return out
    residuals = coloured(band, rows)
    for a in range(len(slopes)):
        for i in range(n - 1, -1, -1):
            assign(out[a, i], -slopes[a, i, 0], rows[i])
            if i + 1 < n:
                add(out[a, i], -slopes[a, i + 1, 1], rows[i + 1])
                add(out[a, i], -band[i + 1, 1], out[a, i + 1])
            rescale(out[a, i], 1 / band[i, 0])
        for i in range(n):
            add(out[a, i], -slopes[a, i, 0], residuals[i])
            add(out[a, i], -slopes[a, i, 1], residuals[i - 1])
    return out


@helper
def covariances_of(band: Floats) -> Floats:
    """Return the band of R."""
    moments = np.empty(band.shape)
    before = 0.0
    for i in range(len(band)):
        slope = -band[i, 1] / band[i, 0]
        moments[i, 1] = slope * before
        before = 1 / band[i, 0] ** 2 + slope**2 * before
        moments[i, 0] = before
    return moments


@helper_in_place
def traced(left: Floats, moments: Floats, right: Floats) -> float:
    """Return tr(A M B') from the bands of the lower triangular A and B, and the symmetric M."""
    total = 0.0
    for i in range(len(left)):
        total += left[i, 0] * right[i, 0] * moments[i, 0]
        total += (left[i, 0] * right[i, 1] + left[i, 1] * right[i, 0]) * moments[i, 1]
        total += left[i, 1] * right[i, 1] * moments[i - 1, 0]
    return total


@helper
def traces(band: Floats, slopes: Floats) -> tuple[Floats, Floats]:
    """Return tr(D_a) and tr(D_a D_b)."""
    single = np.zeros(len(slopes))
    pairwise = np.empty((len(slopes), len(slopes)))
    moments = covariances_of(band)
    for a in range(len(slopes)):
        for i in range(len(band)):
            single[a] -= 2 * slopes[a, i, 0] / band[i, 0]
        for b in range(a + 1):
            total = traced(slopes[a], moments, slopes[b])
            for i in range(len(band)):
                total += slopes[a, i, 0] * slopes[b, i, 0] / band[i, 0] ** 2
            pairwise[a, b] = pairwise[b, a] = 2 * total
    return single, pairwise


@helper
def add_pattern(
    pattern: Pattern, band: Floats, slopes: Floats, effects: Floats, u: Floats, sums: Sums
) -> Reach:
    """Add the coordinates' sums, but for what `add_effects` takes from the result."""
    count = len(slopes)
    blocks = pattern.unit.shape[1]
    width = effects.shape[1]
    moved = perturbed(pattern, band, slopes, u)
    moved_effects = perturbed(pattern, band, slopes, effects)
    single, twice = traces(band, slopes)
    reach = Reach(np.empty((count, width, width)), np.empty((count, width, u.shape[1])))
    for d in range(count):
        np.dot(effects.T, moved_effects[d], reach.between[d])
        np.dot(effects.T, moved[d], reach.across[d])
        add_over_blocks(u, moved[d], 1.0, sums.quadratics[sums.first + d])
        sums.trace[sums.first + d] += blocks * single[d]
        for e in range(d + 1):
            total = twice[d, e]
            for i in range(len(u)):
                for k in range(width // 2):
                    total -= 2 * moved_effects[d, i, k] * moved_effects[e, i, k]
            sums.pairwise[TRACES, sums.first + d, sums.first + e] += blocks * total
    if count:
        rows = moved.reshape(count, u.size)
        add_to_b(rows, rows, 1.0, sums.first, sums.first, False, sums)
    return reach


@helper
def add_bend(
    pattern: Pattern, delta: Floats, band: Floats, slopes: Floats, vectors: Floats, out: Floats
) -> None:
    """Add tr[(J I - v v') K R_ab K'] for the pattern's J blocks and the whitened `vectors` v."""
    blocks = pattern.unit.shape[1]
    moved = perturbed(pattern, band, slopes, vectors).reshape(len(slopes), vectors.size)
    e = coloured(band, vectors)
    moments = np.empty(band.shape)  # the band of e e'
    for i in range(len(band)):
        moments[i, 0] = dot(e[i], e[i])
        moments[i, 1] = dot(e[i], e[i - 1]) if pattern.lag[i] else 0.0
    pairwise = traces(band, slopes)[1]
    for a in range(len(slopes)):
        for b in range(a + 1):
            second = band_of(pattern, delta, a, b)
            total = blocks * pairwise[a, b]
            total += 2 * (traced(second, moments, band) + traced(slopes[a], moments, slopes[b]))
            for i in range(len(band)):
                both = slopes[a, i, 0] * slopes[b, i, 0] / band[i, 0]
                total -= 2 * blocks * (second[i, 0] - both) / band[i, 0]
            total -= 2 * padded.dot(moved[a], moved[b])
            out[a, b] += total
            out[b, a] = out[a, b]
