"""The posterior of a cluster's effects, and what they add to its deviance.

The effects have the prior mean m and covariance D. The rows tell of them as the observations
o = R'b + noise would, where R R' = F is the rows' precision for them, and R o = g their score. An
outcome of level 2 is observed without noise. With C C' = Cov(noise) + R'DR, the deviance gains

    ln|C C'| + e'e - o'o,     e = C^-1 (o - R'm).

Neither D nor F is inverted, so both may be singular and D indefinite. The result is NaN unless
the cluster's covariance matrix is positive definite. See "A cluster" in docs/methods/slopes.md.
"""

from typing import NamedTuple

import numpy as np

from simstudy.engines.sem.objectives.normal import LOG_2PI
from simstudy.numerics.compiled import helper, helper_in_place
from simstudy.numerics.simd import lanes
from simstudy.numerics.simd.lanes import Lanes

RIDGE = 1e-12  # the share by which F's diagonal is raised, so that a singular one has a root
TINY = 1e-200
ONE = np.uint64(1)  # numba checks a signed index for being negative at every use


class Effects(NamedTuple):
    """q effects: the outcomes of level 2, then the random intercepts and slopes."""

    mean: Lanes  # m, and then the posterior mean
    covariance: Lanes  # D
    precision: Lanes  # F, and then R, in the lower triangle
    score: Lanes  # g, and then o; for an outcome, its value
    seen: Lanes  # 1 for each outcome that the cluster has
    solved: Lanes  # (q, 3q + 1): C', beside C^-1 R', C^-1 R'D and e
    square: Lanes  # the posterior mean of b b'
    by_mean: Lanes  # the derivatives of the deviance
    by_covariance: Lanes  # in the lower triangle; clusters add to it
    spike: Lanes  # (1,), the sum of the pivots to the power -4: large near a singular matrix


@helper
def blank_effects(q: int) -> Effects:
    return Effects(
        lanes.zeros(q),
        lanes.matrix(q, q),
        lanes.matrix(q, q),
        lanes.zeros(q),
        lanes.zeros(q),
        lanes.matrix(q, 3 * q + 1),
        lanes.matrix(q, q),
        lanes.zeros(q),
        lanes.matrix(q, q),
        lanes.zeros(1),
    )


@helper_in_place
def _observe(own: Effects, outcomes: int) -> Lanes:
    """Turn F and g into R and o. Return the deviance's terms that the prior has no part in."""
    root, q = own.precision, np.uint64(len(own.mean))
    value = lanes.splat(0.0)
    for j in range(outcomes):
        root[j, j] = own.seen[j]
        own.score[j] *= own.seen[j]
        value += LOG_2PI * own.seen[j]
    for j in range(np.uint64(outcomes), q):
        pivot = (1.0 + RIDGE) * root[j, j] + TINY
        score = own.score[j]
        for k in range(j):
            pivot -= root[j, k] * root[j, k]
            score -= root[j, k] * own.score[k]
        root[j, j] = lanes.sqrt(pivot)
        inverse = 1.0 / root[j, j]
        own.score[j] = score * inverse
        value -= own.score[j] * own.score[j]
        for i in range(j + ONE, q):
            entry = root[i, j]
            for k in range(j):
                entry -= root[i, k] * root[j, k]
            root[i, j] = entry * inverse
    return value


@helper_in_place
def _factorise(own: Effects, outcomes: int) -> Lanes:
    """Fill `solved`, and return |C|."""
    root, solved, q = own.precision, own.solved, np.uint64(len(own.mean))
    twice, last = q + q, q + q + q
    determinant = lanes.splat(1.0)
    for j in range(q):
        gap = own.score[j]
        for a in range(q):
            entry = lanes.splat(0.0)
            for b in range(j, q):
                entry += own.covariance[a, b] * root[b, j]
            solved[j, q + a] = root[a, j]
            solved[j, twice + a] = entry
            gap -= root[a, j] * own.mean[a]
        solved[j, last] = gap
        for i in range(j, q):
            entry = lanes.splat(0.0)
            for a in range(i, q):
                entry += root[a, i] * solved[j, twice + a]
            solved[j, i] = entry
        solved[j, j] += 1.0 - own.seen[j]
        for k in range(j):
            factor = solved[k, j]
            for i in range(j, last + ONE):
                solved[j, i] -= factor * solved[k, i]
        inverse = 1.0 / lanes.sqrt(solved[j, j])
        for i in range(j, last + ONE):
            solved[j, i] *= inverse
        determinant *= solved[j, j]
        if j >= outcomes:
            reciprocal = inverse * inverse
            own.spike[0] += reciprocal * reciprocal * reciprocal * reciprocal
    return determinant


@helper_in_place
def condition(own: Effects, outcomes: int) -> Lanes:
    """Find the posterior and the derivatives; return what the effects add to the deviance."""
    value = _observe(own, outcomes)
    value += 2.0 * lanes.log(_factorise(own, outcomes))
    solved, q = own.solved, np.uint64(len(own.mean))
    twice, last = q + q, q + q + q
    for a in range(q):
        value += solved[a, last] * solved[a, last]
        pull = lanes.splat(0.0)
        mean = own.mean[a]
        for k in range(q):
            pull += solved[k, q + a] * solved[k, last]
            mean += solved[k, twice + a] * solved[k, last]
        own.mean[a] = mean
        own.by_mean[a] = -2.0 * pull
        for b in range(a + ONE):
            slope = 0.5 * pull * own.by_mean[b]
            square = own.covariance[a, b] + mean * own.mean[b]
            for k in range(q):
                slope += solved[k, q + a] * solved[k, q + b]
                square -= solved[k, twice + a] * solved[k, twice + b]
            own.by_covariance[a, b] += slope
            own.square[a, b] = own.square[b, a] = square
    return value
