"""Move along the lines on which the other steps crawl.

Derivation: docs/methods/dsem.md, "Ridges".
"""

import math

import numpy as np

from simstudy.core import Bools, Floats
from simstudy.engines.dsem.latent.measurement import copy_ties, fill_gaps, weighted_dot
from simstudy.engines.dsem.latent.paths import log_likelihood
from simstudy.engines.dsem.latent.state import Items, Latent
from simstudy.engines.dsem.model.stationary import invert_stationary, place
from simstudy.engines.dsem.model.structure import SHARED
from simstudy.engines.dsem.sampler.interweave import equation_prior
from simstudy.engines.dsem.sampler.state import (
    MEAN,
    PRECISION,
    RATE,
    SHAPE,
    WINDOW,
    Between,
    Prior,
    Scratch,
)
from simstudy.engines.dsem.sampler.sweep import State
from simstudy.engines.dsem.sampler.within import shared_prior
from simstudy.numerics.compiled import helper_in_place, kernel, section
from simstudy.numerics.linalg.vectors import add, combine, dot, rescale, total

TRIES = 2  # along each ridge, in a sweep
ACCEPTED = 0.44  # the best rate for a random walk on a line


@helper_in_place
def _shift(model: Between, items: Items, r: int, amount: float) -> None:
    """Add to variable r for all persons. Free intercepts take it up, so no residual changes."""
    column = len(model.data) - len(model.equations) + r
    for i in range(model.data.shape[1]):
        model.data[column, i] += amount
    for j in range(len(model.equations)):
        model.equations[j, 0] -= model.free[j, 0] * model.equations[j, column] * amount
    for c in range(items.within, len(items.item)):
        for e in range(items.within, len(items.item) if items.source[c] == column else 0):
            is_intercept = items.item[e] == items.item[c] and items.source[e] == 0
            if is_intercept and items.number[e] < len(items.score):
                items.values[items.number[e]] -= items.values[items.number[c]] * amount


@helper_in_place
def _log_between(model: Between, prior: Prior, items: Items, residuals: Floats) -> float:
    """Return the log density of level 2 at fixed Psi, with all free coefficients' priors."""
    out = 0.0
    for r in range(len(model.equations)):
        combine(residuals[r], model.equations[r], model.data)
        out += equation_prior(prior, r, model.equations[r])
        for k in range(model.block[r, 0], r + 1):
            out -= (
                (0.5 if k == r else 1.0) * model.precision[r, k] * dot(residuals[r], residuals[k])
            )
    for a in range(len(items.score)):
        out -= 0.5 * items.prior[a, PRECISION] * (items.values[a] - items.prior[a, MEAN]) ** 2
    return out


@helper_in_place
def _slide(
    model: Between, prior: Prior, items: Items, room: Scratch, r: int, c: int, amount: float
) -> float:
    """Change factor r's slope on column c, and its mean with it; return the log density there.

    For the constant only its mean changes.
    """
    model.equations[r, c] -= amount * (c > 0)
    _shift(model, items, r, amount * total(model.data[c]) / model.data.shape[1])
    fill_gaps(items, model.data, 0)
    out = _log_between(model, prior, items, room.directions)
    for j in range(len(items.errors)):
        squares = weighted_dot(items.counts[j], items.gaps[j], items.gaps[j], room.directions[0])
        out -= 0.5 * squares / items.errors[j]
    return out


@helper_in_place
def recentre(
    model: Between, prior: Prior, items: Items, room: Scratch, r: int, rng: np.random.Generator
) -> None:
    """Draw a factor's origin, which its indicators' intercepts pin down in the other steps.

    The density is normal along each line, so three points give it exactly.
    """
    for c in range(len(model.data)):
        if c == 0 or model.free[r, c]:
            unit = math.sqrt(model.covariance[r, r] / dot(model.data[c], model.data[c]))
            below = _slide(model, prior, items, room, r, c, -unit)
            here = _slide(model, prior, items, room, r, c, unit)
            above = _slide(model, prior, items, room, r, c, unit)
            information, step = 2 * here - below - above, 0.0
            if information > 0:
                step = 0.5 * (above - below) / information
                step += rng.standard_normal() / math.sqrt(information)
            _slide(model, prior, items, room, r, c, unit * (step - 1))


@helper_in_place
def _multiply(model: Between, items: Items, r: int, loadings: Bools, factor: float) -> int:
    """Multiply factor r, and let free coefficients take it up; return the Jacobian's power."""
    column, power = len(model.data) - len(model.equations) + r, 0
    rescale(model.data[column], factor)
    for c in range(len(model.data)):
        if model.free[r, c]:
            model.equations[r, c] *= factor
            power += 1
    for j in range(len(model.equations)):
        if model.free[j, column]:
            model.equations[j, column] /= factor
            power -= 1
    for number in range(len(loadings)):
        if loadings[number]:
            items.values[number] /= factor
            power -= 1
    for j in range(model.block[r, 0], model.block[r, 1]):
        model.covariance[r, j] *= factor
        model.covariance[j, r] *= factor
        model.precision[r, j] /= factor
        model.precision[j, r] /= factor
    return power


@helper_in_place
def change_unit(
    model: Between,
    prior: Prior,
    items: Items,
    room: Scratch,
    r: int,
    loadings: Bools,
    rng: np.random.Generator,
) -> None:
    """Step along a factor's unit, which these `loadings` pin down in the other steps."""
    step = 3 * rng.standard_normal() * math.exp(-2 * rng.random()) / math.sqrt(model.data.shape[1])
    shape, rate = prior.variance[r, SHAPE], prior.variance[r, RATE]
    gain = rate * model.covariance[r, r] - _slide(model, prior, items, room, r, 0, 0.0)
    gain += step * (2 * shape + _multiply(model, items, r, loadings, math.exp(step)))
    gain += _slide(model, prior, items, room, r, 0, 0.0) - rate * model.covariance[r, r]
    if not gain + rng.standard_exponential() > 0:
        _multiply(model, items, r, loadings, math.exp(-step))


@helper_in_place
def _displace(state: State, items: Items, direction: Floats, length: float) -> None:
    process, measured = state.process, len(items.prior)
    add(items.values[:measured], length, direction)
    copy_ties(items, state.model.equations)
    for k in range(len(process.coefficients)):
        amount = length * direction[measured + k]
        if amount != 0:
            for i in range(process.coefficients.shape[1]):
                process.coefficients[k, i] += amount
            place(process, k)
            if state.layout.roles[k] >= 0:
                _shift(state.model, items, state.layout.roles[k], amount)


@helper_in_place
def _log_marginal(state: State, latent: Latent) -> float:
    """Return the log posterior without the paths, up to what no ridge changes."""
    layout, process, _, work, model, prior, room = state
    items, p = latent.items, len(process.scale)
    invert_stationary(process, work.start)
    out = log_likelihood(latent.panel, process, items, model.data, work, room.matrices[WINDOW])
    out += _log_between(model, prior, items, room.directions)
    for k in range(len(layout.roles)):
        if layout.roles[k] == SHARED:
            out += shared_prior(prior.shared[k], p <= k < 2 * p, process.coefficients[k, 0])[0]
    for j in range(len(items.errors)):  # a step is in the variance, and this prior in its logarithm
        log_error = math.log(items.errors[j])
        out += shared_prior(items.prior[len(items.score) + j], True, log_error)[0] - log_error
    return out


@section
def follow_ridges(state: State, latent: Latent, learning: bool, rng: np.random.Generator) -> None:
    """Take random-walk steps without the paths, which must be drawn again afterwards."""
    density = _log_marginal(state, latent)
    for turn in range(TRIES * len(latent.ridges)):
        direction, length = latent.ridges[turn % len(latent.ridges)], rng.standard_normal()
        _displace(state, latent.items, direction, length)
        trial = _log_marginal(state, latent)
        accepted = trial - density + rng.standard_exponential() > 0
        if accepted:
            density = trial
        else:
            _displace(state, latent.items, direction, -length)
        if learning:
            rescale(direction, math.exp(0.15 * (accepted - ACCEPTED)))


@kernel
def log_marginals(state: State, latent: Latent, steps: Floats) -> Floats:
    """Return `_log_marginal` after each row of steps from the chain's point."""
    out = np.empty(len(steps))
    for a in range(len(steps)):
        _displace(state, latent.items, steps[a], 1.0)
        out[a] = _log_marginal(state, latent)
        _displace(state, latent.items, steps[a], -1.0)
    return out
