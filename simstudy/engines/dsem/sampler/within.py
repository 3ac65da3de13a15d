"""Metropolis steps for the persons' own coefficients, the shared ones, and the correlations.

Derivation: docs/methods/dsem.md, "Proposals".
"""

import math

import numpy as np

from simstudy.core import Floats
from simstudy.engines.dsem.model.stationary import Dynamics
from simstudy.engines.dsem.sampler.between import invert
from simstudy.engines.dsem.sampler.likelihood import try_first_state
from simstudy.engines.dsem.sampler.state import MEAN, PRECISION, RATE, SHAPE, Observations, Work
from simstudy.numerics.compiled import helper_in_place
from simstudy.numerics.linalg.vectors import assign, fill, total

ROUNDING = 1e-8  # an exact proposal's gain is zero, and should not hang on its last bits


@helper_in_place
def propose_each(work: Work, precision: float, reach: float, rng: np.random.Generator) -> None:
    """Draw each person's step as `draw_step` does, with the between model's `pull` added."""
    for i in range(len(work.step)):
        work.step[i] = rng.standard_normal()
    spread = reach * (2 - reach)
    for i in range(len(work.step)):
        variance = 1 / (work.information[i] + precision)
        drift = reach * (work.score[i] + work.pull[i]) * variance
        work.step[i] = drift + math.sqrt(spread * variance) * work.step[i]


@helper_in_place
def judge_each(work: Work, precision: float, reach: float, rng: np.random.Generator) -> None:
    """Turn each person's `gain` into a number that is positive if the step is accepted."""
    for i in range(len(work.step)):
        step, pull, information = work.step[i], work.pull[i], work.information[i] + precision
        there = step * information - reach * (work.score[i] + pull)
        back = step * information + reach * (work.new_score[i] + pull - precision * step)
        proposal = (there * there - back * back) / (2 * reach * (2 - reach) * information)
        work.gain[i] += step * (pull - 0.5 * precision * step) + proposal
    for i in range(len(work.step)):
        work.gain[i] += ROUNDING
        if not work.gain[i] > 0:
            work.gain[i] += rng.standard_exponential()


@helper_in_place
def shared_prior(prior: Floats, is_variance: bool, x: float) -> tuple[float, float, float]:
    """Return the log prior of a shared coefficient, its score, and a constant information."""
    if is_variance:
        shape, rate = prior[SHAPE], prior[RATE]
        return shape * x - rate * math.exp(x), shape - rate * math.exp(x), shape
    mean, precision = prior[MEAN], prior[PRECISION]
    return -0.5 * precision * (x - mean) ** 2, precision * (mean - x), precision


@helper_in_place
def propose_shared(
    work: Work, prior: Floats, is_variance: bool, x: float, reach: float, rng: np.random.Generator
) -> None:
    _, score, information = shared_prior(prior, is_variance, x)
    score, information = score + total(work.score), information + total(work.information)
    noise = math.sqrt(reach * (2 - reach) / information) * rng.standard_normal()
    fill(work.step, reach * score / information + noise)


@helper_in_place
def judge_shared(
    work: Work, prior: Floats, is_variance: bool, reach: float, rng: np.random.Generator
) -> None:
    step = work.step[0]
    before, score, information = shared_prior(prior, is_variance, work.old[0])
    after, new_score, _ = shared_prior(prior, is_variance, work.old[0] + step)
    information += total(work.information)
    there = step * information - reach * (score + total(work.score))
    back = step * information + reach * (new_score + total(work.new_score))
    proposal = (there * there - back * back) / (2 * reach * (2 - reach) * information)
    fill(work.gain, total(work.gain) + after - before + proposal + rng.standard_exponential())


@helper_in_place
def _correlation_density(process: Dynamics, work: Work, windows: float, lkj: float) -> float:
    """Return what depends on R, apart from the first states. It renews R^-1."""
    p, scale = len(process.scale), process.scale
    log_determinant = invert(process.correlation, 0, p, work.inverse_correlation)
    density = (lkj - 1 - 0.5 * windows) * log_determinant
    for j in range(p):
        for m in range(p):
            products = 0.0
            for i in range(scale.shape[1]):
                products += scale[j, i] * scale[m, i] * work.residuals[j, m, i]
            density -= 0.5 * work.inverse_correlation[j, m] * products
    return density


@helper_in_place
def move_correlation(
    process: Dynamics,
    seen: Observations,
    work: Work,
    j: int,
    m: int,
    lkj: float,
    rng: np.random.Generator,
) -> None:
    """Take a few random-walk steps on Fisher's z, and then let the first states judge them all."""
    windows, matrix = total(seen.windows), process.correlation
    old = kept = matrix[j, m]
    density = _correlation_density(process, work, windows, lkj) + math.log(1 - old * old)
    for _ in range(6):
        new = math.tanh(math.atanh(kept) + 2 * rng.standard_normal() / math.sqrt(windows + 3))
        matrix[j, m] = matrix[m, j] = new
        trial = _correlation_density(process, work, windows, lkj) + math.log(1 - new * new)
        if trial - density + rng.standard_exponential() > 0:
            kept, density = new, trial
    matrix[j, m] = matrix[m, j] = kept
    try_first_state(process, seen, work)
    if total(work.new_start) - total(work.start) + rng.standard_exponential() > 0:
        assign(work.start, 1.0, work.new_start)
    else:
        matrix[j, m] = matrix[m, j] = old
    _correlation_density(process, work, windows, lkj)
