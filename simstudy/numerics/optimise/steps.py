"""One fit's damped Newton step within its bounds, and what the optimiser keeps between steps."""

import math
from typing import NamedTuple

import numpy as np

from simstudy.core import Floats, Ints
from simstudy.numerics.compiled import helper_in_place
from simstudy.numerics.linalg.arrow import Arrow, diagonal, hold, scale, scaled_row
from simstudy.numerics.optimise.query import Query
from simstudy.numerics.optimise.systems import Systems, solve_again

ACCEPTED, TRIAL = 0, 1  # the points that a step can begin at. One from the trial point corrects it.

# What a fit remembers between evaluations.
MEMORY = np.dtype(
    [
        ("value", "f8"),
        ("damping", "f8"),
        ("growth", "f8"),  # of the damping, at the next failure
        ("observations", "f8"),
        ("promised", "f8"),  # the fall in F that the pending step predicts
        ("length", "f8"),  # of that step, squared
        ("steepest", "f8"),  # of the accepted point's scaled slopes
        ("ratio", "f8"),  # of the fall at the trial point to that which was promised
        ("origin", "i8"),  # of the step that is being solved for
        ("end", "i8"),
        ("iterations", "i8"),
        ("culprit", "i8"),
        ("corrections", "i8"),  # of the pending step
        ("stationary", "i8"),  # points in a row without a gradient
        ("outward", "i8"),  # steps in a row along a ridge
        ("exact", "?"),
        ("settled", "?"),  # the last step hardly changed the curvature
        ("valley", "?"),  # the pending step is long for what it promises
    ],
    align=True,
)


class State(NamedTuple):
    """The last accepted point of each fit. Gradients and steps are in its scaled units."""

    memory: np.ndarray
    start: Floats
    reach: Floats  # how far each parameter may go from its start before that counts as far
    bounds: Floats  # (2, q), lower and upper
    theta: Floats
    hessian: Floats  # as it was answered
    step: Floats
    unit: Floats  # (R, 2, q), at the accepted and at the trial point
    free: Floats  # the same, but 0 for what is held on a bound
    gradient: Floats
    max_iterations: int
    tolerance: float


class Slots(NamedTuple):
    """The fits whose steps are being solved for, one for each linear system."""

    fit: Ints  # -1 where there is none
    spring: Floats  # (slots, q), a direction that resists the step
    room: Floats  # (slots, 2, q), how far each parameter may step down and up
    pinned: Floats  # (slots, q), the step to the bound where it is held there, and else infinite
    bounded: bool  # if not, the room is infinite and nothing is ever pinned

    @classmethod
    def of(cls, count: int, bounds: Floats) -> "Slots":
        spring = np.zeros((count, bounds.shape[1]))
        pinned = np.full((count, bounds.shape[1]), np.inf)
        room = np.tile(bounds, (count, 1, 1))
        return cls(np.full(count, -1), spring, room, pinned, bool(np.isfinite(bounds).any()))


@helper_in_place
def measure(query: Query, state: State, f: int, arrow: Arrow | None) -> None:
    """Find the units of the trial point, and its gradient in them.

    An expected curvature can vanish where the exact one does not, as for loadings near zero, so
    it may not fall far below what it was at the accepted point.
    """
    hessian, before, unit = query.hessian[f], state.unit[f, ACCEPTED], state.unit[f, TRIAL]
    expected = not query.exact[f]
    for k in range(len(unit)):
        j = diagonal(arrow, k)
        if expected and before[k] > 0 and hessian[k, j] * before[k] ** 2 < 1e-4:
            hessian[k, j] = 1e-4 / before[k] ** 2
        unit[k] = abs(hessian[k, j]) if abs(hessian[k, j]) > 1e-200 else 1.0
    for k in range(len(unit)):
        unit[k] = 1 / math.sqrt(unit[k])
    for k in range(len(unit)):
        at, slope = query.point[f, k], query.gradient[f, k]
        held = (at <= state.bounds[0, k] and slope > 0) or (at >= state.bounds[1, k] and slope < 0)
        state.free[f, TRIAL, k] = 0.0 if held else unit[k]
        state.gradient[f, TRIAL, k] = slope * state.free[f, TRIAL, k]


@helper_in_place
def begin_step(theta: Floats, unit: Floats, bounds: Floats, slots: Slots, slot: int) -> None:
    """Measure the room for a step from `theta`, with nothing pinned."""
    if not slots.bounded:
        return
    for side in range(2):
        for k in range(len(theta)):
            slots.room[slot, side, k] = (bounds[side, k] - theta[k]) / unit[k]
    for k in range(len(theta)):
        slots.pinned[slot, k] = np.inf


@helper_in_place
def pose(
    query: Query, state: State, slots: Slots, slot: int, systems: Systems, arrow: Arrow | None
) -> None:
    """Write the system (H + damping I) step = -g in scaled units, with the pinned steps given."""
    f = slots.fit[slot]
    fit, h, side = state.memory[f], systems.matrices[slot], systems.sides[slot]
    free, pinned = state.free[f, fit.origin], slots.pinned[slot]
    hessian = query.hessian[f] if fit.origin == TRIAL else state.hessian[f]
    scale(arrow, hessian, free, slots.spring[slot], h, np.bool_(False))
    damping = _damping(fit)
    for k in range(len(side)):
        side[k] = -state.gradient[f, fit.origin, k]
        h[k, diagonal(arrow, k)] += damping + (free[k] == 0)
    if slots.bounded:
        hold(arrow, h, side, pinned)


@helper_in_place
def _damping(fit: np.record) -> float:
    return float(max(fit.damping, 1e-12 * (fit.origin == TRIAL)))


@helper_in_place
def pin(step: Floats, slots: Slots, slot: int) -> bool:
    """Hold on its bound whatever would step past it; say whether anything would."""
    room, pinned, more = slots.room[slot], slots.pinned[slot], False
    for k in range(len(step)):
        if (step[k] < room[0, k] or step[k] > room[1, k]) and pinned[k] == np.inf:
            pinned[k], more = room[int(step[k] > 0), k], True
    return more


@helper_in_place
def predicted_fall(
    query: Query, state: State, step: Floats, slots: Slots, slot: int, arrow: Arrow | None
) -> float:
    """Return the fall in F that the quadratic model gives a solved step."""
    f = slots.fit[slot]
    fit, spring = state.memory[f], slots.spring[slot]
    hessian = query.hessian[f] if fit.origin == TRIAL else state.hessian[f]
    g, free, damping = state.gradient[f, fit.origin], state.free[f, fit.origin], _damping(fit)
    fall = 0.0
    for k in range(len(step)):
        curve = -g[k] - damping * step[k]  # row k of H times the step
        if slots.pinned[slot, k] < np.inf:
            curve = scaled_row(arrow, hessian, free, spring, k, step)
        fall -= (g[k] + 0.5 * curve) * step[k]
    return fall


@helper_in_place
def move(
    theta: Floats, step: Floats, unit: Floats, room: Floats, bounds: Floats, to: Floats
) -> None:
    for k in range(len(theta)):
        inside = min(max(theta[k] + step[k] * unit[k], bounds[0, k]), bounds[1, k])
        side = int(step[k] >= room[1, k])
        to[k] = inside if room[0, k] < step[k] < room[1, k] else bounds[side, k]


@helper_in_place
def largest(vector: Floats) -> int:
    best, size = 0, abs(vector[0]) if len(vector) else 0.0
    for k in range(len(vector)):
        if abs(vector[k]) > size:
            best, size = k, abs(vector[k])
    return best


@helper_in_place
def leave_saddle(systems: Systems, slot: int, step: Floats, arrow: Arrow | None) -> None:
    """Point `step` along the most negative curvature, by inverse iteration."""
    for k in range(len(step)):
        step[k] = math.sin(1.0 + k * k)
    for _ in range(10):
        solve_again(systems, slot, step, arrow)
        size = abs(step[largest(step)])
        for k in range(len(step)):
            step[k] *= 0.1 / size
