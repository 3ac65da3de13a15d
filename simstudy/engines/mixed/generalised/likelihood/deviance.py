"""One data set's deviance and its gradient, in the search's coordinates.

These are the coefficients of orthogonal columns, then the thresholds or ln(1 + dispersion * mean),
and then the linear model's coordinates of the covariance matrices.
Derivation: docs/methods/generalised.md, "The gradient".
"""

import math
from typing import NamedTuple

from simstudy.core import Floats, Ints
from simstudy.engines.mixed.gaussian.covariance_coordinates import fill_jacobian, invertible, unfold
from simstudy.engines.mixed.generalised.likelihood.bundles import inner, summed
from simstudy.engines.mixed.generalised.likelihood.densities import Kind, derive
from simstudy.engines.mixed.generalised.likelihood.laplace import differentiate, find_modes, load
from simstudy.engines.mixed.generalised.likelihood.one_effect import (
    differentiate_units,
    find_unit_modes,
    integrate,
    measure_curvatures,
)
from simstudy.engines.mixed.generalised.likelihood.own_parameters import (
    add_threshold_slopes,
    count_terms,
    place_thresholds,
)
from simstudy.engines.mixed.generalised.likelihood.workspace import Data, Work
from simstudy.numerics.compiled import helper_in_place, helper_making_arrays
from simstudy.numerics.linalg.vectors import assign, dot, fill
from simstudy.numerics.quadrature import Rule

LEAST_VARIANCE = 1e-10  # in place of none, so that the slope by a variance follows from F's
# Newton's method leaves about the square of its last step in eta. The error at a point is divided
# by the step of the differences from it, while that beside it is in proportion to that step.
LAST_STEP = 3e-6
LAST_STEP_BESIDE = 1e-4


class Model(NamedTuple):
    pairs: Ints
    lower: Floats  # each coordinate's bound
    rule: Rule


class Slopes(NamedTuple):
    """What one evaluation writes."""

    gradient: Floats
    factor: Floats  # F, where F F' is the covariance of the effects
    entries: Floats  # the deviance's slopes by the entries of F F'
    jacobian: Floats  # of those entries by their coordinates
    room: Floats  # (2, Q, Q)


@helper_making_arrays
def _set_covariance(theta: Floats, basis: Floats, pairs: Ints, out: Slopes) -> None:
    """Write F and the jacobian, and to the room an invertible F and its transposed inverse."""
    directions, sizes = unfold(theta, basis, pairs, out.factor)
    fill_jacobian(directions, sizes, pairs, out.jacobian)
    for j in range(len(sizes)):
        sizes[j] += LEAST_VARIANCE
    factor, cofactor = invertible(theta, basis, pairs, directions, sizes)
    for j in range(len(sizes)):
        assign(out.room[0, j], 1.0, factor[j])
        assign(out.room[1, j], 1.0, cofactor[j])


@helper_in_place
def _by_one_effect(
    data: Data, dispersion: float, rule: Rule, last_step: float, work: Work, factor: Floats
) -> float:
    """Return L, and replace the SD in `factor` by L's derivative."""
    sd = factor[0, 0]
    modes = work.modes.first[0]
    inverses = work.inverses[:, 0, 0]
    if not find_unit_modes(data, dispersion, sd, last_step, work.rows, modes):
        return math.nan
    value = measure_curvatures(data, sd, work.rows, modes, inverses)
    points = len(rule.nodes)
    if points > 1:
        value += integrate(data, dispersion, sd, rule, work.rows, modes, inverses, work.sums)
    factor[0, 0] = differentiate_units(data, sd, points, work.rows, modes, inverses, work.sums)
    return value


@helper_in_place
def _chain_to_covariance(pairs: Ints, out: Slopes, gradient: Floats) -> None:
    """Turn L's slopes by F into the deviance's by the entries of F F', and by their coordinates."""
    by_factor = out.room[0]
    cofactor = out.room[1]
    for a in range(len(pairs)):
        i = pairs[a, 0]
        j = pairs[a, 1]
        both = dot(by_factor[i], cofactor[j]) + dot(by_factor[j], cofactor[i])
        out.entries[a] = -both / (1 + (i == j))
        for c in range(len(pairs)):
            gradient[c] += out.entries[a] * out.jacobian[a, c]


@helper_in_place
def deviance(
    data: Data, model: Model, basis: Floats, theta: Floats, moved: int, work: Work, out: Slopes
) -> float:
    """Return -2 L without its constant, or NaN, and write its slopes.

    `moved` is -1, or the coordinate that has just moved a little from the point in `work`. The
    coefficients must be moved before the other coordinates.
    """
    rows = work.rows
    p = len(data.fixed)
    split = len(theta) - len(model.pairs)
    is_ordinal = data.outcomes.kind >= Kind.ordered_logit.value
    is_dispersed = data.outcomes.kind == Kind.negative_binomial.value
    dispersion = math.expm1(theta[p]) / data.mean if is_dispersed else 0.0
    is_new = moved < 0
    own_moved = is_new or (p <= moved <= split and split > p)
    if is_ordinal and own_moved and not place_thresholds(theta[p:split], data.outcomes):
        return math.nan
    _set_covariance(theta[split:], basis, model.pairs, out)
    for t in range(len(rows.known) if moved <= p else 0):
        known = data.offset[t]
        for c in range(p):
            known += theta[c] * data.fixed[c, t]
        rows.known[t] = known
        if is_new:
            rows.eta[t] = known + data.shift[t]
    if own_moved:  # else a step from the last point's scores and weights is as good
        derive(rows.eta, data.outcomes, dispersion, rows.density, False)

    last_step = LAST_STEP if is_new else LAST_STEP_BESIDE
    if len(data.random) == 1:
        value = _by_one_effect(data, dispersion, model.rule, last_step, work, out.room[0])
    else:
        if is_new or moved >= p:
            load(data, out.room[0], work)
        value = find_modes(data, dispersion, last_step, work)
        differentiate(data, work, model.pairs, out.room[0])

    gradient = out.gradient
    fill(gradient, 0.0)
    for c in range(p):
        gradient[c] = inner(data.fixed[c], rows.by_eta)
    if is_ordinal:
        add_threshold_slopes(data.outcomes, rows.by_own, rows.by_eta, gradient[p:split])
    if is_dispersed:
        rest, slope = count_terms(data.counts, dispersion)
        value += rest
        gradient[p] = (slope + summed(rows.by_own)) * (dispersion + 1 / data.mean)
    assign(gradient, -2.0, gradient)
    _chain_to_covariance(model.pairs, out, gradient[split:])
    return -2 * value if math.isfinite(dot(gradient, gradient)) else math.nan
