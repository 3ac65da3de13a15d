"""Move one random effect for all persons at once, together with its part of the between model.

It draws (coefficients, beta, a, s) from the persons' likelihoods, with z and U = cov(u) held, in

    effect = own coefficients' x + beta' (its block's other residuals) + a' u + s z.

Derivation: docs/methods/dsem.md, "Interweaving".
"""

import math

import numpy as np

from simstudy.core import Floats
from simstudy.engines.dsem.sampler.between import (
    explained,
    invert,
    pull_on,
    regression_of,
    set_regression,
    tangent,
    tilted,
    variance_power,
)
from simstudy.engines.dsem.sampler.state import RATE, Between, Prior, Proposal, Scratch, Work
from simstudy.numerics.compiled import helper_in_place
from simstudy.numerics.linalg.vectors import add, add_product, assign, combine, dot, fill, total
from simstudy.numerics.mcmc.proposals import draw_step, return_density
from simstudy.numerics.simd import padded

# Rows of Scratch.matrices: directions as combinations of z, U, the information, the auxiliary
# variables' precision, and the trial's equations, covariances and their inverse.
ROWS, HELD, INFORMATION, PENALTY, EQUATIONS, COVARIANCE, INVERSE = range(7)
# Rows of Scratch.vectors.
STEP, POINT, BETA, NEW_BETA, ROW, SCORE = range(6)


@helper_in_place
def _own_residual(model: Between, r: int, equation: Floats, beta: Floats, out: Floats) -> None:
    """Fill `out` with e as a combination of z."""
    assign(out[: len(equation)], 1.0, equation)
    for j in range(model.block[r, 0], model.block[r, 1]):
        add(out[: len(equation)], -beta[j], model.equations[j])


@helper_in_place
def _directions(model: Between, room: Scratch, r: int) -> int:
    """Fill ROWS, HELD, and POINT with the current (coefficients, beta, a, s); return its length."""
    m, columns = model.equations.shape
    rows, held, point = room.matrices[ROWS], room.matrices[HELD], room.vectors[POINT]
    beta, e, size = room.vectors[BETA], room.vectors[ROW], 0
    v = regression_of(model, r, beta)
    _own_residual(model, r, model.equations[r], beta, e)
    for c in range(columns):
        if model.free[r, c]:
            fill(rows[size, :columns], 0.0)
            rows[size, c], point[size] = 1.0, -model.equations[r, c]
            size += 1
    for j in range(model.block[r, 0], model.block[r, 1]):
        if j != r:
            assign(rows[size, :columns], 1.0, model.equations[j])
            point[size] = beta[j]
            size += 1
    lo, hi, paths = model.followers[r, 0], model.followers[r, 1], columns - m + r
    precision, z = 1 / v, rows[size + hi - lo, :columns]
    for j in range(lo, hi):
        gamma, point[size + j - lo] = -model.equations[j, paths], 0.0
        for k in range(lo, hi):
            held[j, k] = model.covariance[j, k] - v * gamma * model.equations[k, paths]
            point[size + j - lo] -= model.precision[j, k] * model.equations[k, paths]
        precision += gamma * point[size + j - lo]
    assign(z, math.sqrt(precision), e)
    for j in range(lo, hi):
        point[size] /= precision
        assign(rows[size, :columns], 1.0, model.equations[j])
        add(rows[size, :columns], -model.equations[j, paths], e)
        add(z, -point[size] * math.sqrt(precision), rows[size])
        size += 1
    point[size] = 1 / math.sqrt(precision)
    return size + 1


@helper_in_place
def _penalty(model: Between, room: Scratch, r: int, size: int, t: float, t_left: float) -> None:
    """Fill PENALTY with the precision of exp(-t psi - t_left v), where psi = explained + v."""
    penalty, lo, hi = room.matrices[PENALTY], model.block[r, 0], model.block[r, 1]
    first, outcomes = model.followers[r, 0], model.followers[r, 1] - model.followers[r, 0]
    for a in range(size):
        fill(penalty[a, :size], 0.0)
    at = size - 1 - outcomes
    for a in range(outcomes):
        for b in range(outcomes):
            penalty[at + a, at + b] = 2 * (t + t_left) * room.matrices[HELD, first + a, first + b]
    penalty[size - 1, size - 1] = 2 * (t + t_left)
    at -= hi - lo - 1
    for a in range(hi - lo - 1):
        for b in range(hi - lo - 1):
            j, k = lo + a + (lo + a >= r), lo + b + (lo + b >= r)
            penalty[at + a, at + b] = 2 * t * model.covariance[j, k]


@helper_in_place
def _score(room: Scratch, size: int, scores: Floats, out: Floats) -> None:
    for a in range(size):
        out[a] = dot(room.directions[a], scores)
        out[a] -= dot(room.matrices[PENALTY, a, :size], room.vectors[POINT])


@helper_in_place
def _left_power(model: Between, prior: Prior, r: int) -> float:
    """Return c in the factor v^-c that the Jacobian and the LKJ prior make."""
    return float(model.followers[r, 1] - model.followers[r, 0] - prior.lkj + 1)


@helper_in_place
def propose_together(
    model: Between,
    prior: Prior,
    room: Scratch,
    work: Work,
    r: int,
    reach: float,
    rng: np.random.Generator,
) -> Proposal:
    """Fill each person's `step`."""
    precision = 0.0
    if model.followers[r, 0] == model.followers[r, 1]:
        precision = pull_on(model, r, False, room.vectors[ROW], work.pull)
    else:
        fill(work.pull, 0.0)
    size, x, step = _directions(model, room, r), room.directions, room.vectors[STEP]
    t = tangent(variance_power(model, prior, r), model.covariance[r, r], rng)
    t_left = tangent(_left_power(model, prior, r), 1 / model.precision[r, r], rng)
    _penalty(model, room, r, size, t, t_left)
    for a in range(size):
        combine(x[a], room.matrices[ROWS, a], model.data)
        assign(work.spare, precision, x[a])
        add_product(work.spare, 1.0, x[a], work.information)
        for b in range(a + 1):
            room.matrices[INFORMATION, a, b] = (
                padded.dot(work.spare, x[b]) + room.matrices[PENALTY, a, b]
            )
    assign(work.spare, 1.0, work.score)
    add(work.spare, 1.0, work.pull)
    _score(room, size, work.spare, step)
    density = draw_step(room.matrices[INFORMATION], step, size, reach, rng)
    combine(work.step, step, x[:size])
    return Proposal(0 if math.isnan(density) else size, precision, density, t, t_left)


@helper_in_place
def _trial(model: Between, room: Scratch, r: int, size: int) -> float:
    """Fill NEW_BETA, EQUATIONS and COVARIANCE with the between model at POINT; return v."""
    columns, lo, hi = len(model.data), model.followers[r, 0], model.followers[r, 1]
    point, beta, gamma = room.vectors[POINT], room.vectors[NEW_BETA], room.vectors[SCORE]
    equations, held, at = room.matrices[EQUATIONS], room.matrices[HELD], 0
    for c in range(columns):
        equations[r, c] = -point[at] if model.free[r, c] else model.equations[r, c]
        at += model.free[r, c]
    for j in range(model.block[r, 0], model.block[r, 1]):
        beta[j] = 0.0 if j == r else point[at]
        at += j != r
    v = point[size - 1] ** 2
    for j in range(lo, hi):
        gamma[j] = dot(held[j, lo:hi], point[at:])
        v += gamma[j] * point[at + j - lo]
    _own_residual(model, r, equations[r, :columns], beta, room.vectors[ROW])
    for j in range(lo, hi):
        assign(equations[j, :columns], 1.0, room.matrices[ROWS, at + j - lo])
        add(equations[j, :columns], -gamma[j] / v, room.vectors[ROW])
        for k in range(lo, hi):
            room.matrices[COVARIANCE, j, k] = held[j, k] - gamma[j] * gamma[k] / v
    return float(v)


@helper_in_place
def equation_prior(prior: Prior, j: int, equation: Floats) -> float:
    squares = prior.precision[j, 0] * (dot(prior.anchor[j], equation) + prior.mean[j, 0]) ** 2
    for c in range(1, prior.mean.shape[1]):
        squares += prior.precision[j, c] * (equation[c] + prior.mean[j, c]) ** 2
    return float(-0.5 * squares)


@helper_in_place
def _log_prior(
    model: Between, prior: Prior, r: int, equations: Floats, covariance: Floats, inverse: Floats
) -> float:
    """Return the log prior of equation r, and of its outcomes' equations and covariances."""
    lo, hi = model.followers[r, 0], model.followers[r, 1]
    out = equation_prior(prior, r, equations[r])
    out += (prior.lkj - 1) * invert(covariance, lo, hi, inverse)
    for j in range(lo, hi):
        out += equation_prior(prior, j, equations[j]) - prior.variance[j, RATE] * covariance[j, j]
        out -= variance_power(model, prior, j) * math.log(covariance[j, j])
    return out


@helper_in_place
def judge_together(
    model: Between,
    prior: Prior,
    room: Scratch,
    work: Work,
    r: int,
    proposal: Proposal,
    reach: float,
    rng: np.random.Generator,
) -> None:
    """Accept the step for all persons, with a positive `gain`, or for none."""
    size, precision, there, t, t_left = proposal
    point, step = room.vectors[POINT], room.vectors[STEP]
    equations, covariance = room.matrices[EQUATIONS], room.matrices[COVARIANCE]
    inverse, beta = room.matrices[INVERSE], room.vectors[NEW_BETA]
    gain = total(work.gain) + dot(work.step, work.pull) - precision * dot(work.step, work.step) / 2
    gain += math.log(abs(1 + step[size - 1] / point[size - 1]))
    add(point[:size], 1.0, step)
    v, old_v = _trial(model, room, r, size), 1 / model.precision[r, r]
    psi, old_psi = v + explained(model, r, beta), model.covariance[r, r]
    power, left_power = variance_power(model, prior, r), _left_power(model, prior, r)
    gain += tilted(power, t, psi) - tilted(power, t, old_psi)
    gain += tilted(left_power, t_left, v) - tilted(left_power, t_left, old_v)
    gain -= prior.variance[r, RATE] * (psi - old_psi)
    gain -= _log_prior(model, prior, r, model.equations, model.covariance, inverse)
    gain += _log_prior(model, prior, r, equations, covariance, inverse)

    add(work.pull, 1.0, work.new_score)
    add(work.pull, -precision, work.step)
    _score(room, size, work.pull, room.vectors[SCORE])
    back = return_density(room.matrices[INFORMATION], room.vectors[SCORE], step, size, reach)
    gain += back - there + rng.standard_exponential()
    fill(work.gain, gain)
    if gain > 0:
        assign(model.equations[r], 1.0, equations[r])
        set_regression(model, r, beta, v)
        for j in range(model.followers[r, 0], model.followers[r, 1]):
            assign(model.equations[j], 1.0, equations[j])
            for k in range(model.followers[r, 0], model.followers[r, 1]):
                model.covariance[j, k], model.precision[j, k] = covariance[j, k], inverse[j, k]
