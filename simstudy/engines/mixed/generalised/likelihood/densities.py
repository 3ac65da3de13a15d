"""Each row's log density l(eta) and its derivatives, eight rows at a time.

The score is s = l', the weight w = -l'', and the weight's slope w' = -l'''. A family's own
parameter is the dispersion 1 / shape of a negative binomial, or a row's upper threshold.
Derivation: docs/methods/generalised.md, "The rows".
"""

from enum import IntEnum
from typing import NamedTuple

from simstudy.numerics.compiled import helper, helper_in_place
from simstudy.numerics.simd.lanes import Lanes, magnitude, splat, unfilled
from simstudy.numerics.simd.special import exp, log, maximum, signed_tail, step

LARGEST_ETA = 200.0
FURTHEST_PROBIT = 19.0
LEAST_CHANCE = 1e-80
BELL = 0.3989422804014327  # the normal density at 0


class Kind(IntEnum):
    """A family with its link."""

    logit = 0
    probit = 1
    cloglog = 2
    poisson = 3
    negative_binomial = 4
    ordered_logit = 5
    ordered_probit = 6


class Outcomes(NamedTuple):
    """Rows, of which each may stand for several that are alike. One of no trials is padding."""

    kind: int
    events: Lanes  # successes, counts, or an ordinal row's category from 0
    trials: Lanes  # or how many rows it stands for
    upper: Lanes  # the thresholds around an ordinal row's category
    lower: Lanes


class Density(NamedTuple):
    value: Lanes
    score: Lanes
    weight: Lanes
    slope: Lanes
    own_value: Lanes  # the derivatives of l, s and w by the family's own parameter
    own_score: Lanes
    own_weight: Lanes


@helper
def blank_density(length: int) -> Density:
    rows = unfilled(7, length)
    return Density(rows[0], rows[1], rows[2], rows[3], rows[4], rows[5], rows[6])


@helper_in_place
def has_own_parameter(rows: Outcomes) -> bool:
    return bool(rows.kind >= Kind.negative_binomial.value)


@helper_in_place
def at_most(x: Lanes, limit: float) -> Lanes:
    return 0.0 - maximum(0.0 - x, -limit)


@helper_in_place
def log_remainder(x: Lanes) -> Lanes:
    """Return (ln(1 + x) - x / (1 + x)) / x^2, which is 1/2 at zero, without lost digits."""
    rest = 1.0 / (1.0 + x)
    share = x * rest
    series = splat(0.0)
    for power in range(13, 1, -1):
        series = series * share + 1.0 / power
    is_large = step(share - 0.05)
    direct = (log(1.0 + x) - share) / maximum(x * x, 1e-6)
    return is_large * direct + (1.0 - is_large) * series * rest * rest


@helper_in_place
def _logit(eta: Lanes, rows: Outcomes, out: Density, whole: bool) -> None:
    for t in range(len(eta)):
        logit = at_most(eta[t], LARGEST_ETA)
        odds = exp(logit)
        failure = 1.0 / (1.0 + odds)
        success = odds * failure
        weight = rows.trials[t] * success * failure
        out.score[t] = rows.events[t] * failure - (rows.trials[t] - rows.events[t]) * success
        out.weight[t] = weight
        if whole:
            out.value[t] = rows.events[t] * logit - rows.trials[t] * log(1.0 + odds)
            out.slope[t] = weight * (failure - success)


@helper_in_place
def _probit(eta: Lanes, rows: Outcomes, out: Density, whole: bool) -> None:
    for t in range(len(eta)):
        x = maximum(at_most(eta[t], FURTHEST_PROBIT), -FURTHEST_PROBIT)
        tail = signed_tail(x)
        success = step(x) - tail
        failure = (1.0 - step(x)) + tail
        bell = BELL * exp(-0.5 * x * x)
        rise = bell / success  # the inverse Mills ratios
        fall = bell / failure
        hits = rows.events[t]
        misses = rows.trials[t] - hits
        of_hit = rise * (rise + x)
        of_miss = fall * (fall - x)
        out.score[t] = hits * rise - misses * fall
        out.weight[t] = hits * of_hit + misses * of_miss
        if whole:
            out.value[t] = hits * log(success) + misses * log(failure)
            out.slope[t] = hits * (rise - of_hit * (2.0 * rise + x)) - misses * (
                fall - of_miss * (2.0 * fall - x)
            )


@helper_in_place
def _cloglog(eta: Lanes, rows: Outcomes, out: Density, whole: bool) -> None:
    for t in range(len(eta)):
        hazard = exp(at_most(eta[t], LARGEST_ETA))
        x = at_most(hazard, LARGEST_ETA)
        failure = exp(0.0 - x)
        series = splat(1.0)
        for power in range(9, 1, -1):
            series = 1.0 - series * x * (1.0 / power)
        is_large = step(x - 0.05)
        success = is_large * (1.0 - failure) + (1.0 - is_large) * series * x
        score = x * failure / success
        weight = score * (score + x - 1.0)
        hits = rows.events[t]
        missed = (rows.trials[t] - hits) * hazard
        out.score[t] = hits * score - missed
        out.weight[t] = hits * weight + missed
        if whole:
            out.value[t] = hits * log(success) - missed
            out.slope[t] = hits * (score * x - weight * (2.0 * score + x - 1.0)) + missed


@helper_in_place
def _poisson(eta: Lanes, rows: Outcomes, out: Density, whole: bool) -> None:
    for t in range(len(eta)):
        mean = rows.trials[t] * exp(at_most(eta[t], LARGEST_ETA))
        out.score[t] = rows.events[t] - mean
        out.weight[t] = mean
        if whole:
            out.value[t] = rows.events[t] * eta[t] - mean
            out.slope[t] = mean


@helper_in_place
def _negative_binomial(
    eta: Lanes, rows: Outcomes, dispersion: float, out: Density, whole: bool
) -> None:
    """Leave out the part that depends on the counts and the dispersion alone."""
    for t in range(len(eta)):
        count = rows.events[t]
        trials = rows.trials[t]
        log_mean = at_most(eta[t], LARGEST_ETA)
        mean = exp(log_mean)
        excess = dispersion * mean
        rest = 1.0 / (1.0 + excess)
        damped = mean * rest
        score = count * rest - trials * damped
        weight = (trials + dispersion * count) * damped * rest
        out.score[t] = score
        out.weight[t] = weight
        if whole:
            remainder = mean * log_remainder(excess)
            scaled_log = damped + excess * remainder  # ln(1 + excess) / dispersion
            out.value[t] = count * log_mean - (trials + dispersion * count) * scaled_log
            out.slope[t] = weight * (1.0 - excess) * rest
            out.own_value[t] = trials * mean * remainder - count * damped
            out.own_score[t] = 0.0 - score * damped
            out.own_weight[t] = (count * rest - 2.0 * weight) * damped


@helper_in_place
def _latent(x: Lanes, is_logistic: bool) -> tuple[Lanes, Lanes, Lanes, Lanes]:
    """Return the signed tail of a latent residual at x, its density and two derivatives of that."""
    if is_logistic:
        sign = 2.0 * step(x) - 1.0
        tail = 1.0 / (1.0 + exp(at_most(magnitude(x), LARGEST_ETA)))
        density = tail * (1.0 - tail)
        slope = sign * density * (2.0 * tail - 1.0)
        return sign * tail, density, slope, density * (1.0 - 6.0 * density)
    density = BELL * exp(-0.5 * x * x)
    return signed_tail(x), density, 0.0 - x * density, (x * x - 1.0) * density


@helper_in_place
def _cumulative(eta: Lanes, rows: Outcomes, out: Density, whole: bool) -> None:
    is_logistic = rows.kind == Kind.ordered_logit.value
    for t in range(len(eta)):
        above = rows.upper[t] - eta[t]
        below = rows.lower[t] - eta[t]
        tail, density, slope, bend = _latent(above, is_logistic)
        low_tail, low_density, low_slope, low_bend = _latent(below, is_logistic)
        chance = maximum((step(above) - step(below)) + (low_tail - tail), LEAST_CHANCE)
        inverse = 1.0 / chance
        first = (low_density - density) * inverse  # the derivatives of the chance, over it
        second = (slope - low_slope) * inverse
        trials = rows.trials[t]
        out.score[t] = trials * first
        out.weight[t] = trials * (first * first - second)
        if whole:
            third = (low_bend - bend) * inverse
            own = density * inverse
            own_first = 0.0 - slope * inverse - first * own
            out.value[t] = trials * log(chance)
            out.slope[t] = trials * (first * (3.0 * second - 2.0 * first * first) - third)
            out.own_value[t] = trials * own
            out.own_score[t] = trials * own_first
            out.own_weight[t] = trials * (2.0 * first * own_first - bend * inverse + second * own)


@helper_in_place
def derive(eta: Lanes, rows: Outcomes, dispersion: float, out: Density, whole: bool) -> None:
    """Write each row's score and weight, and if `whole` the rest of its Density."""
    if rows.kind == Kind.logit.value:
        _logit(eta, rows, out, whole)
    elif rows.kind == Kind.probit.value:
        _probit(eta, rows, out, whole)
    elif rows.kind == Kind.cloglog.value:
        _cloglog(eta, rows, out, whole)
    elif rows.kind == Kind.poisson.value:
        _poisson(eta, rows, out, whole)
    elif rows.kind == Kind.negative_binomial.value:
        _negative_binomial(eta, rows, dispersion, out, whole)
    else:
        _cumulative(eta, rows, out, whole)
