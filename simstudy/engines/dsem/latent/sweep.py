"""The sweep of a model with factors: docs/methods/dsem.md, "A sweep with factors"."""

import numpy as np

from simstudy.core import Floats
from simstudy.engines.dsem.latent.levels import (
    draw_levels,
    draw_residual_variances,
    interweave_level,
    take_up_level,
)
from simstudy.engines.dsem.latent.measurement import update_measurement
from simstudy.engines.dsem.latent.paths import draw_paths
from simstudy.engines.dsem.latent.ridges import change_unit, follow_ridges, recentre
from simstudy.engines.dsem.latent.state import Latent
from simstudy.engines.dsem.model.stationary import invert_stationary, place
from simstudy.engines.dsem.sampler.likelihood import take_up
from simstudy.engines.dsem.sampler.state import PULL, WINDOW
from simstudy.engines.dsem.sampler.sweep import APPROACH, State, moves_together, update_given_series
from simstudy.numerics.compiled import kernel, section
from simstudy.numerics.linalg.vectors import add, fill


@section
def _update_levels(state: State, latent: Latent, sweep: int, rng: np.random.Generator) -> None:
    """A path sinks by raising its mean among the coefficients, until the sweep ends."""
    layout, process, seen, work, model, prior, room = state
    panel, items, levels, _ = latent
    for f in levels.series:
        take_up(process, seen, work, f)
        draw_levels(levels, panel, items, model, work, room, f, rng)
        add(process.coefficients[f], 1.0, work.step)
    if not len(levels.series):
        draw_levels(levels, panel, items, model, work, room, np.int64(-1), rng)  # type: ignore[arg-type]
    for a in range(len(levels.rows)):
        if APPROACH <= sweep < layout.warmup:
            now = take_up_level(levels, items, model, work, a)
            levels.shrinkage[a] += 0.05 * (now - levels.shrinkage[a])
        if moves_together(levels.shrinkage[a], sweep, rng):
            take_up_level(levels, items, model, work, a)
            interweave_level(state, levels.rows[a], sweep, rng)
    for g, r in enumerate(levels.factors):
        draw_residual_variances(model, prior, items, work, room.vectors[PULL], r, rng)
        recentre(model, prior, items, room, r, rng)
        for _turn in range(2 * levels.scaled[g].any()):
            change_unit(model, prior, items, room, r, levels.scaled[g], rng)


@kernel
def run_latent_sweeps(
    state: State, latent: Latent, rng: np.random.Generator, done: int, out: Floats
) -> None:
    """Advance a chain that has had `done` sweeps, and write one draw to each column of `out`."""
    layout, process, seen, work, model, _, room = state
    panel, items, levels, ridges = latent
    for k in range(len(layout.roles)):
        place(process, k)
    for sweep in range(done, done + out.shape[1]):
        if len(ridges):
            follow_ridges(state, latent, sweep < layout.warmup, rng)
        invert_stationary(process, work.start)
        draw_paths(panel, process, seen, items, model.data, work, room.matrices[WINDOW], rng)
        if len(levels.rows):
            _update_levels(state, latent, sweep, rng)
        update_measurement(items, model, work, sweep, rng)
        update_given_series(state, sweep, rng)
        for f in levels.series:
            fill(process.coefficients[f], 0.0)
        for a in range(len(layout.kept)):
            out[a, sweep - done] = layout.values[layout.kept[a]]
