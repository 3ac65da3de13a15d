"""One level's regression on its covariates, and the chain rule back to the parameters.

With the implied covariances S and means m of the covariates x and the modelled variables v,

    coefficients = S_vx S_xx^-1,     residual = S_vv - coefficients S_xv.

Column 0 of the coefficients is the mean of v where the covariates are at their origin.
Derivation: docs/methods/slopes.md, "The two levels".
"""

from typing import NamedTuple

from simstudy.core import Floats
from simstudy.models.lavaan.ram import COVARIANCE, PATH, Implied, Ram, blank, imply
from simstudy.numerics.compiled import helper, helper_in_place
from simstudy.numerics.simd import lanes
from simstudy.numerics.simd.gauss_jordan import invert_lanes
from simstudy.numerics.simd.lanes import Lanes


class Level(NamedTuple):
    """Its variables are the covariates, then the modelled ones, then the factors."""

    ram: Ram
    covariates: int
    modelled: int


class Regression(NamedTuple):
    """What a level implies. Each `by_` holds the derivatives of the deviance by that array."""

    implied: Implied
    precision: Lanes  # of the covariates
    shift: Lanes  # their origin less their mean
    coefficients: Lanes  # (modelled, 1 + covariates)
    residual: Lanes  # (modelled, modelled)
    by_coefficients: Lanes
    by_residual: Lanes
    by_moments: Lanes  # (modelled, variables), on the way to the parameters
    by_sources: Lanes  # (variables, variables + 1), likewise


@helper
def blank_regression(level: Level) -> Regression:
    x, v, size = level.covariates, level.modelled, level.ram.size
    return Regression(
        blank(level.ram),
        lanes.matrix(x, x),
        lanes.zeros(x),
        lanes.matrix(v, 1 + x),
        lanes.matrix(v, v),
        lanes.matrix(v, 1 + x),
        lanes.matrix(v, v),
        lanes.matrix(x + v, x + v),
        lanes.matrix(size, x + v + 1),
    )


@helper_in_place
def regress(level: Level, theta: Lanes, origin: Floats, out: Regression) -> None:
    """Fill the coefficients and the residual covariances. `origin` begins with the covariates'."""
    x = level.covariates
    imply(level.ram, theta, out.implied)
    _, covariance, mean = out.implied
    for i in range(x):
        out.shift[i] = origin[i] - mean[i]
        for k in range(i + 1):
            out.precision[i, k] = covariance[i, k]
    invert_lanes(out.precision, x)
    for a in range(level.modelled):
        out.coefficients[a, 0] = mean[x + a]
        for i in range(x):
            slope = lanes.splat(0.0)
            for k in range(x):
                slope += covariance[x + a, k] * out.precision[k, i]
            out.coefficients[a, 1 + i] = slope
            out.coefficients[a, 0] += slope * out.shift[i]
        for b in range(a + 1):
            rest = covariance[x + a, x + b]
            for i in range(x):
                rest -= out.coefficients[a, 1 + i] * covariance[x + b, i]
            out.residual[a, b] = out.residual[b, a] = rest


@helper_in_place
def add_gradient(level: Level, own: Regression, gradient: Lanes) -> None:
    """Add what `by_coefficients` and the lower triangle of `by_residual` give, and clear them.

    Afterwards row a of `by_sources` holds 2 G E[:, a] and g'E[:, a], for the derivatives G by the
    implied covariances and g by the means, and the total effects E.
    """
    x, observed = level.covariates, level.covariates + level.modelled
    total, covariance, mean = own.implied
    twice, by_source = own.by_moments, own.by_sources
    for a in range(level.modelled):
        for b in range(a + 1):
            twice[x + a, x + b] = twice[x + b, x + a] = 2.0 * own.by_residual[a, b]
    for a in range(level.modelled):
        for i in range(x):
            value = lanes.splat(0.0)
            for k in range(x):
                by_slope = own.by_coefficients[a, 1 + k] + own.by_coefficients[a, 0] * own.shift[k]
                value += by_slope * own.precision[k, i]
            for b in range(level.modelled):
                value -= twice[x + a, x + b] * own.coefficients[b, 1 + i]
            twice[x + a, i] = value
    lanes.clear(by_source)
    reached, count = level.ram.reached
    for source in range(x, level.ram.size):  # no parameter acts on a covariate
        for n in range(count[source]):
            i = reached[source, n]
            if i < observed:
                effect = total[i, source]
                by_source[source, observed] += effect * own.by_coefficients[i - x, 0]
                for k in range(observed):
                    by_source[source, k] += effect * twice[i, k]
    lanes.clear(own.by_coefficients)
    lanes.clear(own.by_residual)

    for cell in level.ram.cells:
        if cell.parameter < 0:
            break
        a, b = (cell.b, cell.a) if cell.kind == COVARIANCE and cell.a < x else (cell.a, cell.b)
        value = by_source[a, observed]
        if cell.kind == PATH:
            value *= mean[b]
            for k in range(observed):
                value += by_source[a, k] * covariance[k, b]
        elif cell.kind == COVARIANCE:
            value = lanes.splat(0.0)
            for k in range(observed):
                value += by_source[a, k] * total[k, b]
            value *= 0.5 if a == b else 1.0
        gradient[cell.parameter] += cell.value * value
