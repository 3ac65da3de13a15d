"""Rescale one random effect's residuals for all persons, keeping its correlations.

Its SD is then a regression coefficient in the persons' likelihoods. This takes a chain into and
out of the neck near a variance of zero, where the other steps shrink with the SD.
Derivation: docs/methods/dsem.md, "Interweaving".
"""

import math

import numpy as np

from simstudy.engines.dsem.sampler.between import pull_on
from simstudy.engines.dsem.sampler.state import (
    PULL,
    RATE,
    SHAPE,
    Between,
    Prior,
    Proposal,
    Scratch,
    Work,
)
from simstudy.numerics.compiled import helper_in_place
from simstudy.numerics.linalg.vectors import assign, combine, dot, fill, total

MOVE = PULL + 1  # the row of Scratch.vectors that takes a proposal to its judgement
CHANGE, INFORMATION = 0, 1  # of the SD, by their places there


@helper_in_place
def propose_rescaling(
    model: Between, room: Scratch, work: Work, r: int, reach: float, rng: np.random.Generator
) -> Proposal:
    """Fill each person's `step`."""
    precision, x = pull_on(model, r, False, room.vectors[PULL], work.pull), room.directions[0]
    combine(x, model.equations[r], model.data)
    for i in range(len(x)):
        work.spare[i] = x[i] * (work.information[i] + precision)
    information, score = dot(x, work.spare), dot(x, work.score) + dot(x, work.pull)
    noise = rng.standard_normal()
    change = reach * score / information + math.sqrt(reach * (2 - reach) / information) * noise
    assign(work.step, change, x)
    room.vectors[MOVE, CHANGE], room.vectors[MOVE, INFORMATION] = change, information
    return Proposal(1, precision, -0.5 * noise * noise, 0.0, 0.0)


@helper_in_place
def judge_rescaling(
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
    change, information = room.vectors[MOVE, CHANGE], room.vectors[MOVE, INFORMATION]
    x, factor = room.directions[0], 1 + change
    pull, stiffness = dot(x, work.pull), proposal.precision * dot(x, x)
    gain = total(work.gain) + change * (pull - 0.5 * stiffness * change)
    gain += (2 * prior.variance[r, SHAPE] - 1) * math.log(abs(factor))
    gain -= prior.variance[r, RATE] * model.covariance[r, r] * (factor * factor - 1)
    back = change * information + reach * (dot(x, work.new_score) + pull - stiffness * change)
    gain += -proposal.density - 0.5 * back * back / (reach * (2 - reach) * information)
    gain += rng.standard_exponential()
    fill(work.gain, gain)
    for j in range(model.block[r, 0], model.block[r, 1] if gain > 0 else 0):
        model.covariance[r, j] *= factor
        model.covariance[j, r] *= factor
        model.precision[r, j] /= factor
        model.precision[j, r] /= factor
