"""Update the loadings, intercepts and error variances, given the factors.

Derivation: docs/methods/dsem.md, "Measurement".
"""

import math

import numpy as np

from simstudy.core import Floats
from simstudy.engines.dsem.latent.state import Items
from simstudy.engines.dsem.sampler.state import MEAN, PRECISION, Between, Work
from simstudy.engines.dsem.sampler.sweep import APPROACH, EACH, draw_reach
from simstudy.engines.dsem.sampler.within import judge_shared, propose_shared
from simstudy.numerics.compiled import helper_in_place
from simstudy.numerics.linalg.vectors import add, add_product, assign, combine, dot, fill, total
from simstudy.numerics.mcmc.proposals import draw_step


@helper_in_place
def fill_gaps(items: Items, data: Floats, first: int) -> None:
    """Renew `sources`, and fill `gaps` with the mean answers, less the terms from `first` on."""
    for j in range(len(items.gaps)):
        assign(items.gaps[j], 1.0, items.means[j])
    for c in range(first, len(items.item)):
        if c >= items.within:
            assign(items.sources[c], 1.0, data[items.source[c]])
        add(items.gaps[items.item[c]], -items.values[items.number[c]], items.sources[c])


@helper_in_place
def weighted_dot(weights: Floats, a: Floats, b: Floats, spare: Floats) -> float:
    fill(spare, 0.0)
    add_product(spare, 1.0, weights, a)
    return dot(spare, b)


@helper_in_place
def copy_ties(items: Items, equations: Floats) -> None:
    for a in range(len(items.tied)):
        equations[items.tied[a, 0], items.tied[a, 1]] = -items.values[items.tied[a, 2]]


@helper_in_place
def _add_ties(items: Items, model: Between, residual: Floats) -> None:
    """Add the score and information that level 2's equations have of tied loadings."""
    for a in range(len(items.tied)):
        r, source, number = items.tied[a, 0], model.data[items.tied[a, 1]], items.tied[a, 2]
        for k in range(model.block[r, 0], model.block[r, 1]):
            combine(residual, model.equations[k], model.data)
            items.score[number] += model.precision[r, k] * dot(residual, source)
        for b in range(len(items.tied)):
            products = dot(source, model.data[items.tied[b, 1]])
            precision = model.precision[r, items.tied[b, 0]]
            items.information[number, items.tied[b, 2]] += precision * products


@helper_in_place
def _draw_coefficients(
    items: Items, model: Between, spare: Floats, reach: float, rng: np.random.Generator
) -> None:
    values, score, information = items.values, items.score, items.information
    free = len(score)
    for a in range(free):
        fill(information[a], 0.0)
        information[a, a] = items.prior[a, PRECISION]
        score[a] = items.prior[a, PRECISION] * (items.prior[a, MEAN] - values[a])
    _add_ties(items, model, spare)
    for c in range(len(items.item)):
        j, a = items.item[c], items.number[c]
        if a >= free:
            continue
        fill(spare, 0.0)
        add_product(spare, 1.0, items.counts[j], items.sources[c])
        score[a] += (dot(spare, items.gaps[j]) + items.cross[c]) / items.errors[j]
        for e in range(len(items.item)):
            if items.item[e] == j:
                score[a] -= items.gram[c, e] * values[items.number[e]] / items.errors[j]
                if items.number[e] < free:
                    products = items.gram[c, e] + dot(spare, items.sources[e])
                    information[a, items.number[e]] += products / items.errors[j]
    for a in range(free):
        items.precision[a] = information[a, a]
    if not math.isnan(draw_step(information, score, free, reach, rng)):
        add(values[:free], 1.0, score)
    copy_ties(items, model.equations)


@helper_in_place
def _residual_squares(items: Items, j: int, spare: Floats) -> float:
    squares = items.squares[j] + weighted_dot(items.counts[j], items.gaps[j], items.gaps[j], spare)
    for c in range(items.within):
        if items.item[c] == j:
            loading = items.values[items.number[c]]
            squares -= 2 * loading * items.cross[c]
            for e in range(items.within):
                squares += loading * items.gram[c, e] * items.values[items.number[e]]
    return float(squares)


@helper_in_place
def _draw_error(items: Items, work: Work, j: int, sweep: int, rng: np.random.Generator) -> None:
    """Move a log error variance as a shared coefficient, with all persons' sums in the first's."""
    half = 0.5 * total(items.counts[j])
    misfit = 0.5 * _residual_squares(items, j, work.spare) / items.errors[j]
    prior, reach = items.prior[len(items.score) + j], draw_reach(EACH, sweep, rng)
    for array in (work.score, work.new_score, work.information, work.gain):
        fill(array, 0.0)
    work.old[0] = math.log(items.errors[j])
    work.score[0] = misfit - half
    work.information[0] = half
    propose_shared(work, prior, True, work.old[0], reach, rng)
    step = work.step[0]
    work.gain[0] = misfit * (1 - math.exp(-step)) - half * step
    work.new_score[0] = misfit * math.exp(-step) - half
    judge_shared(work, prior, True, reach, rng)
    if sweep < APPROACH:
        items.errors[j] *= math.exp(min(step, 1.0))
    elif work.gain[0] > 0:
        items.errors[j] *= math.exp(step)


@helper_in_place
def update_measurement(
    items: Items, model: Between, work: Work, sweep: int, rng: np.random.Generator
) -> None:
    fill_gaps(items, model.data, 0)
    _draw_coefficients(items, model, work.spare, draw_reach(EACH, sweep, rng), rng)
    fill_gaps(items, model.data, 0)
    for j in range(len(items.errors)):
        if items.free_errors[j]:
            _draw_error(items, work, j, sweep, rng)
