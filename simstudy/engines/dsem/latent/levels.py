"""Update the items' means and level 2's factors.

Derivation: docs/methods/dsem.md, "The persons' levels".
"""

import math

import numpy as np

from simstudy.core import Floats
from simstudy.engines.dsem.latent.measurement import fill_gaps
from simstudy.engines.dsem.latent.paths import gathered
from simstudy.engines.dsem.latent.state import Items, Levels, Panel
from simstudy.engines.dsem.sampler.between import pull_on
from simstudy.engines.dsem.sampler.interweave import judge_together, propose_together
from simstudy.engines.dsem.sampler.rescale_effects import judge_rescaling, propose_rescaling
from simstudy.engines.dsem.sampler.state import PULL, RATE, SHAPE, Between, Prior, Scratch, Work
from simstudy.engines.dsem.sampler.sweep import EACH, RESCALE, State, draw_reach
from simstudy.models.timeseries.banded import clear, draw_hidden, eliminate, increase
from simstudy.numerics.compiled import helper_in_place, section
from simstudy.numerics.linalg.vectors import add, add_product, assign, combine, dot, fill, total
from simstudy.numerics.simd.lanes import splat, write


@helper_in_place
def _fill_weights(levels: Levels, items: Items, first_column: int, f: int) -> None:
    """Fill in how each item's mean changes with each variable, and as factor f's path sinks."""
    for j in range(len(levels.weights)):
        fill(levels.weights[j], 0.0)
    for c in range(len(items.item)):
        weights, value = levels.weights[items.item[c]], items.values[items.number[c]]
        if c < items.within:
            weights[-1] -= value * (items.source[c] == f)
            continue
        for a in range(len(levels.rows)):
            weights[a] += value * (items.source[c] == first_column + levels.rows[a])


@helper_in_place
def _add_score(levels: Levels, items: Items, a: int, out: Floats) -> None:
    for j in range(len(items.errors)):
        add_product(out, levels.weights[j, a] / items.errors[j], items.counts[j], items.gaps[j])


@helper_in_place
def draw_levels(
    levels: Levels,
    panel: Panel,
    items: Items,
    model: Between,
    work: Work,
    room: Scratch,
    f: int,
    rng: np.random.Generator,
) -> None:
    """Draw each person's latent variables together, and with them the mean of factor f's path.

    `work` must hold that mean's score and information, and gets its `step`. With f = -1 no path
    moves.
    """
    band, count, steps = levels.band, len(levels.rows), room.directions
    size, first_column = count + (f >= 0), len(model.data) - len(model.equations)
    fill_gaps(items, model.data, 0)
    _fill_weights(levels, items, first_column, f)
    for a in range(count):
        pull_on(model, levels.rows[a], True, room.matrices[PULL, a], steps[a])
    assign(steps[count], 1.0, work.score)
    for a in range(size):
        _add_score(levels, items, a, steps[a])
    for block in range(len(panel.sizes)):
        clear(band, size)
        for a in range(size):
            write(band.score, a, gathered(panel, block, steps[a]))
            for b in range(a, count):
                entry = room.matrices[PULL, a, first_column + levels.rows[b]]
                write(band.matrix, a * band.width + b - a, splat(entry))
        write(band.matrix, count * band.width, gathered(panel, block, work.information))
        for j in range(len(items.errors)):
            precision, weights = gathered(panel, block, items.counts[j]), levels.weights[j]
            for a in range(size):
                for b in range(a, size if weights[a] else 0):
                    entry = weights[a] * weights[b] / items.errors[j]
                    increase(band.matrix, a * band.width + b - a, entry * precision)
        eliminate(band, size, levels.hidden)
        draw_hidden(band, size, levels.hidden, panel.sizes[block], rng)
        for a in range(size):
            for lane in range(panel.sizes[block]):
                steps[a, panel.members[block, lane]] = band.values[a, lane]
    for a in range(count):
        add(model.data[first_column + levels.rows[a]], 1.0, steps[a])
    assign(work.step, 1.0, steps[count])
    for c in range(items.within):
        add(items.sources[c], -1.0 * (items.source[c] == f), work.step)


@helper_in_place
def take_up_level(levels: Levels, items: Items, model: Between, work: Work, a: int) -> float:
    """Fill the items' score and information of variable a; return its residual's share of both."""
    fill_gaps(items, model.data, 0)
    fill(work.score, 0.0)
    fill(work.information, 0.0)
    _add_score(levels, items, a, work.score)
    for j in range(len(items.errors)):
        add(work.information, levels.weights[j, a] ** 2 / items.errors[j], items.counts[j])
    precision = model.precision[levels.rows[a], levels.rows[a]]
    return float(precision / (precision + total(work.information) / len(work.step)))


@section
def interweave_level(state: State, r: int, sweep: int, rng: np.random.Generator) -> None:
    """Move a variable for all persons at once, as a random effect moves."""
    _, _, _, work, model, prior, room = state
    for move in range(EACH + 1, RESCALE + 1):
        reach = draw_reach(move, sweep, rng)
        if move == RESCALE:
            proposal = propose_rescaling(model, room, work, r, reach, rng)
        else:
            proposal = propose_together(model, prior, room, work, r, reach, rng)
        if not proposal.size:
            continue
        for i in range(len(work.step)):
            work.new_score[i] = work.score[i] - work.information[i] * work.step[i]
            work.gain[i] = 0.5 * work.step[i] * (work.score[i] + work.new_score[i])
        if move == RESCALE:
            judge_rescaling(model, prior, room, work, r, proposal, reach, rng)
        else:
            judge_together(model, prior, room, work, r, proposal, reach, rng)
        if work.gain[0] > 0:
            add(model.data[r - len(model.equations)], 1.0, work.step)
            assign(work.score, 1.0, work.new_score)


@helper_in_place
def draw_residual_variances(
    model: Between,
    prior: Prior,
    items: Items,
    work: Work,
    row: Floats,
    g: int,
    rng: np.random.Generator,
) -> None:
    """Draw the residual variances below factor g with the factor integrated out, and then g.

    Where an item without a residual pins the factor down, there is nothing to gain.
    """
    column, persons = len(model.data) - len(model.equations) + g, len(work.pull)
    for c in range(items.within, len(items.source)):
        if items.source[c] == column:
            return
    for r in range(len(model.equations)):
        a, old = model.equations[r, column], model.covariance[r, r]
        if r == g or a == 0 or model.block[r, 1] - model.block[r, 0] > 1:
            continue
        others = pull_on(model, g, True, row, work.pull) - a * a / old
        combine(work.spare, model.equations[r], model.data)
        add(work.pull, a / old, work.spare)
        add(work.spare, a / others, work.pull)  # the residuals that the other equations predict
        whole = 0.5 * dot(work.spare, work.spare) / rng.standard_gamma(0.5 * persons - 1)
        new = whole - a * a / others
        shape, rate = prior.variance[r, SHAPE], prior.variance[r, RATE]
        gain = (shape - 1) * math.log(new / old) - rate * (new - old)
        if new > 0 and others > 0 and gain + rng.standard_exponential() > 0:
            model.covariance[r, r], model.precision[r, r] = new, 1 / new
    variance = 1 / pull_on(model, g, True, row, work.pull)
    for i in range(persons):
        model.data[column, i] += (
            variance * work.pull[i] + math.sqrt(variance) * rng.standard_normal()
        )
