"""The sampler's sweep: missing values, each coefficient in turn, and then the between model.

Derivation: docs/methods/dsem.md, "A sweep".
"""

from typing import NamedTuple

import numpy as np

from simstudy.core import Floats, Ints
from simstudy.engines.dsem.model.stationary import Dynamics, invert_stationary, place
from simstudy.engines.dsem.model.structure import FIXED, SHARED
from simstudy.engines.dsem.sampler.between import pull_on, update_between
from simstudy.engines.dsem.sampler.gaps import fill_gaps, reduce_person
from simstudy.engines.dsem.sampler.interweave import judge_together, propose_together
from simstudy.engines.dsem.sampler.likelihood import (
    add_first_state,
    centre_products,
    note_tilt,
    renew_tilt,
    residual_products,
    settle,
    take_up,
    try_step,
)
from simstudy.engines.dsem.sampler.rescale_effects import judge_rescaling, propose_rescaling
from simstudy.engines.dsem.sampler.state import (
    PULL,
    WINDOW,
    Between,
    Observations,
    Prior,
    Proposal,
    Scratch,
    Work,
)
from simstudy.engines.dsem.sampler.within import (
    judge_each,
    judge_shared,
    move_correlation,
    propose_each,
    propose_shared,
)
from simstudy.numerics.compiled import helper_in_place, kernel
from simstudy.numerics.linalg.vectors import assign, fill, total

APPROACH = 20  # a chain's first sweeps take every step that is not explosive
EACH, RESCALE = 0, 2  # a random effect's moves; the one between them is `interweave`
REACH = (1.6, 1.0, 1.3)  # of each move; above 1, it overshoots so that successive draws differ more
SHORTEST = 0.003
CAUTIOUS = 0.1  # the share of short steps, which get away from where the proposal fits badly


class Layout(NamedTuple):
    roles: Ints  # (K,), a random coefficient's equation, or SHARED or FIXED
    pairs: Ints  # (free correlations, 2)
    kept: Ints  # the places in `values` that make a draw
    values: Floats  # what the coefficients, R, A and Psi are views of
    warmup: int
    shrinkage: Floats  # (K,), the between model's share in a person's precision, during warm-up


class State(NamedTuple):
    """All that one chain holds."""

    layout: Layout
    process: Dynamics
    seen: Observations
    work: Work
    model: Between
    prior: Prior
    room: Scratch


@helper_in_place
def moves_together(shrinkage: float, sweep: int, rng: np.random.Generator) -> bool:
    """Moves of all persons at once pay only where the between model rivals their own data."""
    return sweep >= APPROACH and rng.random() < 0.05 + (3.5 * shrinkage) ** 2


@helper_in_place
def draw_reach(move: int, sweep: int, rng: np.random.Generator) -> float:
    if sweep < APPROACH:
        return 1.0
    return float(SHORTEST ** rng.random()) if rng.random() < CAUTIOUS else REACH[move]


@helper_in_place
def update_given_series(state: State, sweep: int, rng: np.random.Generator) -> None:
    """Move the means, slopes, log variances and correlations, and then the between model."""
    layout, process, seen, work, model, prior, room = state
    p, count = len(process.scale), len(layout.roles)
    learning = APPROACH <= sweep < layout.warmup
    for turn in range(count):
        k = turn if turn < p else turn + p if turn < count - p else turn - count + 2 * p
        if turn == p:
            add_first_state(process, seen, work, work.start)
            centre_products(process, seen, work)
        if k == p:
            residual_products(process, work)
        r = layout.roles[k]
        if r == FIXED:
            continue
        is_variance = p <= k < 2 * p
        if learning and sweep > 2 * APPROACH:
            renew_tilt(work, k)
        take_up(process, seen, work, k)
        for move in range(
            3 if r != SHARED and moves_together(layout.shrinkage[k], sweep, rng) else 1
        ):
            reach, precision = draw_reach(move, sweep, rng), 0.0
            proposal = Proposal(1, 0.0, 0.0, 0.0, 0.0)
            if r == SHARED:
                at = process.coefficients[k, 0]
                propose_shared(work, prior.shared[k], is_variance, at, reach, rng)
            elif move == EACH:
                precision = pull_on(model, r, True, room.vectors[PULL], work.pull)
                propose_each(work, precision, reach, rng)
                if learning:
                    now = precision / (precision + total(work.information) / len(work.step))
                    layout.shrinkage[k] += 0.05 * (now - layout.shrinkage[k])
            elif move == RESCALE:
                proposal = propose_rescaling(model, room, work, r, reach, rng)
            else:
                proposal = propose_together(model, prior, room, work, r, reach, rng)
            if not proposal.size:
                continue
            for i in range(len(work.step) if sweep < APPROACH and is_variance else 0):
                work.step[i] = min(work.step[i], 1.0)
            try_step(process, seen, work, k)
            if learning and k >= p:
                note_tilt(work, k)
            if sweep < APPROACH:
                if r == SHARED:
                    fill(work.gain, total(work.gain))
                for i in range(len(work.gain)):
                    work.gain[i] = abs(work.gain[i])
            elif r == SHARED:
                judge_shared(work, prior.shared[k], is_variance, reach, rng)
            elif move == EACH:
                judge_each(work, precision, reach, rng)
            elif move == RESCALE:
                judge_rescaling(model, prior, room, work, r, proposal, reach, rng)
            else:
                judge_together(model, prior, room, work, r, proposal, reach, rng)
            settle(process, work, k)
            if r != SHARED:
                assign(model.data[r - len(model.equations)], 1.0, process.coefficients[k])
    for pair in range(len(layout.pairs)):
        j, k = layout.pairs[pair, 0], layout.pairs[pair, 1]
        move_correlation(process, seen, work, j, k, prior.lkj, rng)
    update_between(model, prior, room, rng)


@kernel
def run_sweeps(state: State, rng: np.random.Generator, done: int, out: Floats) -> None:
    """Advance a chain that has had `done` sweeps, and write one draw to each column of `out`."""
    layout, process, seen, work, _, _, room = state
    if done == 0:
        for i in range(len(seen.windows)):
            reduce_person(seen, i)
        for k in range(len(layout.roles)):
            place(process, k)
    for sweep in range(out.shape[1]):
        invert_stationary(process, work.start)
        fill_gaps(process, seen, work.inverse_correlation, room.matrices[WINDOW], rng)
        update_given_series(state, done + sweep, rng)
        for a in range(len(layout.kept)):
            out[a, sweep] = layout.values[layout.kept[a]]
