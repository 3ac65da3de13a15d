"""The one optimiser: damped Newton over a batch of fits, each with its own steps and its own end.

Parameters are measured in units that give the Hessian a unit diagonal, so no rule depends on
the units of the data. Far from the minimum, steps use the expected Hessian (Fisher scoring). A
step that leaves the floor of a curved valley is corrected by scoring steps across it before it
is judged, which follows a ridge in tens of evaluations where damping alone takes hundreds.

Each step needs a linear system solved, and some need several. Fits wait in slots for that, so that
small systems are solved eight at a time. See docs/methods/sem.md, "The search".
"""

import math
from collections.abc import Callable

import numpy as np

from simstudy.core import Floats, Ints
from simstudy.numerics.compiled import compact_kernel, helper_in_place
from simstudy.numerics.linalg.arrow import Arrow, block_count, diagonal, scale
from simstudy.numerics.optimise.query import End, Minimum, Query
from simstudy.numerics.optimise.steps import (
    ACCEPTED,
    MEMORY,
    TRIAL,
    Slots,
    State,
    begin_step,
    largest,
    leave_saddle,
    measure,
    move,
    pin,
    pose,
    predicted_fall,
)
from simstudy.numerics.optimise.systems import Systems, invert_systems, solve_systems
from simstudy.numerics.simd import lanes

MAX_ITERATIONS = 250
TOLERANCE = 1e-5  # the distance left to the minimum, in standard errors
SINGULAR = 1e-10  # a relative curvature that counts as none
CORRECTIONS = 4
# A fit is on a ridge once it goes on outwards, with under this relative curvature, after a
# parameter has moved this many times the standard error that one observation would give it.
RIDGE_CURVATURE, RIDGE_DISTANCE = 1e-5, 30.0


def minimise(
    objective: Callable[[Query], None],
    start: Floats,
    lower: Floats,
    observations: Floats,
    max_iterations: int = MAX_ITERATIONS,
    tolerance: float = TOLERANCE,
    arrow: Arrow | None = None,
    upper: Floats | float = np.inf,
    arrived: bool = False,
) -> Minimum:
    """Minimise from each row of `start` (R, q), subject to `lower` <= theta <= `upper`.

    `observations` (R,) is the size of each data set. With `arrow`, Hessians and covariances are
    stored in its layout. If another search has `arrived` at `start`,
    one exact Hessian can verify it.
    """
    count, q = start.shape
    bounds = np.empty((2, q))
    bounds[0], bounds[1] = lower, upper
    start = np.ascontiguousarray(np.minimum(np.maximum(start, lower), upper))
    memory = np.zeros(count, MEMORY)
    memory["value"], memory["observations"] = np.nan, observations
    reach, step = np.zeros((2, count, q))
    unit, free, gradient = np.zeros((3, count, 2, q))
    query = Query.at(start, arrow)
    hessian = np.empty_like(query.hessian)
    accepted = start.copy(), hessian, step, unit, free, gradient
    state = State(memory, start, reach, bounds, *accepted, max_iterations, tolerance)
    systems = Systems.of(q, hessian.shape[2], arrow)
    slots = Slots.of(len(systems.slots), bounds)
    query.exact[:] = arrived
    while len(query.active):
        objective(query)
        if arrived:  # so the curvature counts as settled
            places = np.arange(q) if arrow is None else arrow.diagonal
            unit[:, ACCEPTED] = np.abs(query.hessian[:, np.arange(q), places]) ** -0.5
            arrived = False
        active = np.empty_like(query.active)
        going = advance(query, state, slots, systems, arrow, active)
        query = query._replace(active=active[:going])
    value, end, iterations, culprit = (
        memory[name].copy() for name in ("value", "end", "iterations", "culprit")
    )
    query.hessian[end != End.minimum] = np.nan
    unit = unit[:, ACCEPTED].copy()
    return Minimum(start, state.theta, value, end, iterations, culprit, unit, query.hessian)


def rehearse_minimising() -> None:
    """Compile the optimiser, by minimising a square."""

    def square(query: Query) -> None:
        query.value[:] = query.point[:, 0] ** 2
        query.gradient[:] = 2 * query.point
        query.hessian[:] = 2

    minimise(square, np.ones((1, 1)), np.full(1, -np.inf), np.ones(1))


@helper_in_place
def begin_correction(query: Query, state: State, slots: Slots, slot: int) -> None:
    """Ask for a step from the trial point across the pending one, to the floor of the valley."""
    f, spring, length = slots.fit[slot], slots.spring[slot], 0.0
    state.memory[f].origin = TRIAL
    for k in range(len(spring)):  # it holds the progress made
        spring[k] = state.step[f, k] * state.unit[f, ACCEPTED, k] / state.unit[f, TRIAL, k]
        length += spring[k] ** 2
    inverse = 1 / math.sqrt(length)
    for k in range(len(spring)):
        spring[k] *= inverse
    begin_step(query.point[f], state.unit[f, TRIAL], state.bounds, slots, slot)


@helper_in_place
def accept(query: Query, state: State, f: int) -> None:
    fit, unit, runaway, settled = state.memory[f], state.unit[f], False, True
    far = RIDGE_DISTANCE * math.sqrt(fit.observations)
    for k in range(unit.shape[1]):
        settled &= abs(unit[ACCEPTED, k] - unit[TRIAL, k]) < 0.1 * unit[TRIAL, k]
        unit[ACCEPTED, k] = unit[TRIAL, k]
        state.free[f, ACCEPTED, k] = state.free[f, TRIAL, k]
        state.gradient[f, ACCEPTED, k] = state.gradient[f, TRIAL, k]
        if fit.iterations == 0:
            state.reach[f, k] = far * unit[TRIAL, k]
        before, after = state.theta[f, k] - state.start[f, k], query.point[f, k] - state.start[f, k]
        runaway |= abs(after) > max(abs(before), state.reach[f, k])
        state.theta[f, k] = query.point[f, k]
    answered, kept = query.hessian[f], state.hessian[f]
    for cell in range(kept.size // lanes.WIDTH):
        lanes.write(kept, cell, lanes.read(answered, cell))
    for place in range(kept.size - kept.size % lanes.WIDTH, kept.size):
        lanes.put(kept, 0, place, lanes.get(answered, 0, place))
    on_ridge = runaway and fit.length > 1 and fit.promised < RIDGE_CURVATURE * fit.length
    fit.outward = fit.outward + 1 if on_ridge else 0
    fit.value = query.value[f]
    fit.exact = query.exact[f]
    fit.growth = 2.0
    fit.settled = settled
    fit.steepest = abs(state.gradient[f, ACCEPTED, largest(state.gradient[f, ACCEPTED])])


@helper_in_place
def judge(query: Query, state: State, slots: Slots, slot: int) -> bool:
    """Accept the trial point or reject it. Unless that ends the fit, ask for a step and say so."""
    f = slots.fit[slot]
    fit = state.memory[f]
    if math.isfinite(query.value[f]) and fit.ratio > 0:
        accept(query, state, f)
        fit.damping *= max(0.2, 1 - (2 * fit.ratio - 1) ** 3)
        fit.damping *= 0.1 if fit.promised < 1e-3 and fit.ratio > 0.75 else 1.0
    else:
        curvature = fit.promised / max(fit.length, 1e-300)
        fit.damping = max(fit.damping * fit.growth, curvature, 1e-13)
        fit.growth *= 2

    if math.isnan(fit.value):
        fit.end = End.infeasible.value
    elif query.doomed[f] and fit.ratio > 0:
        fit.end = End.unbounded.value
    elif fit.outward >= 3:
        fit.end, fit.culprit = End.ridge.value, largest(state.step[f])
    elif not fit.damping < 1e10:
        fit.end = End.stalled.value
    elif fit.steepest < state.tolerance and fit.growth == 2:  # not after a failed step
        fit.damping = 0.0
    fit.origin = ACCEPTED
    for k in range(slots.spring.shape[1]):
        slots.spring[slot, k] = 0.0
    begin_step(state.theta[f], state.unit[f, ACCEPTED], state.bounds, slots, slot)
    return bool(fit.end == End.running.value)


@helper_in_place
def receive(query: Query, state: State, slots: Slots, slot: int, arrow: Arrow | None) -> bool:
    """Take in the answer at a fit's trial point; say whether the fit needs a step."""
    f = slots.fit[slot]
    fit = state.memory[f]
    fall, noise = fit.value - query.value[f], 1e-8 + 1e-12 * abs(fit.value)
    fit.ratio = fall / fit.promised if fit.promised > noise or fall < -100 * noise else 1.0
    if math.isfinite(query.value[f]):
        measure(query, state, f, arrow)
        off_floor = fit.ratio < 0.25 or (fit.valley and fit.corrections == 0)
        if off_floor and fit.corrections < CORRECTIONS:
            begin_correction(query, state, slots, slot)
            return True
    return judge(query, state, slots, slot)


@helper_in_place
def verify(query: Query, state: State, f: int, inverse: Floats, arrow: Arrow | None) -> bool:
    """Say whether a point without a gradient is a minimum; if so, leave its covariance in `query`.

    The Hessian must have settled, and the gradient must be small against its least curvature; or
    else that curvature may be only an effect of not having arrived, as on a ridge or a flat floor.
    """
    fit, worst = state.memory[f], 0.0
    loose = state.free[f, TRIAL]  # these two are only room: their values are spent
    nothing = state.gradient[f, TRIAL]
    fit.culprit = 0
    for k in range(len(loose)):
        inflation = abs(inverse[k, diagonal(arrow, k)])  # rounding may turn a singular one negative
        if inflation > worst or k == 0:
            fit.culprit, worst = k, inflation
        inside = state.bounds[0, k] < state.theta[f, k] < state.bounds[1, k]
        loose[k], nothing[k] = math.sqrt(2) * state.unit[f, ACCEPTED, k] * inside, 0.0
    scale(arrow, inverse, loose, nothing, query.hessian[f], np.bool_(True))
    definite = fit.damping == 0 and worst * SINGULAR < 1
    return bool(definite and fit.settled and worst * fit.steepest < 0.01)


@helper_in_place
def propose(
    query: Query, state: State, slots: Slots, slot: int, systems: Systems, arrow: Arrow | None
) -> int:
    """Set the next trial point by the solved step, or return why there is none."""
    f = slots.fit[slot]
    fit, step = state.memory[f], state.step[f]
    for k in range(len(step)):
        step[k] = systems.sides[slot, k]
    if fit.exact and max(fit.promised, fit.steepest**2) < state.tolerance**2:
        invert_systems(systems, arrow)
        if verify(query, state, f, systems.inverses[slot], arrow):
            return End.minimum.value
        fit.stationary += 1
        saddle = fit.damping > 1e-3
        if fit.stationary > 3:
            return End.stalled.value if saddle else End.flat.value
        if saddle:
            leave_saddle(systems, slot, step, arrow)
    elif fit.promised > 100 * state.tolerance**2:
        fit.stationary = 0

    unit = state.unit[f, ACCEPTED]
    move(state.theta[f], step, unit, slots.room[slot], state.bounds, query.point[f])
    length = 0.0
    for k in range(len(step)):
        length += step[k] ** 2
    fit.length, fit.corrections = length, 0
    # Each block adds to the fall, and makes a direction that only one of them pins down flatter.
    blocks = block_count(arrow)
    fit.valley = fit.length > blocks * max(30 * fit.promised, 0.1)
    query.exact[f] = not fit.valley and (fit.exact or fit.promised < 10 * blocks)
    return End.running.value


@helper_in_place
def use_solution(
    query: Query, state: State, slots: Slots, slot: int, systems: Systems, arrow: Arrow | None
) -> bool:
    """Take a fit's solved step if it will do; say whether the fit needs another."""
    f, step = slots.fit[slot], systems.sides[slot]
    fall = np.nan
    fit, point = state.memory[f], query.point[f]
    if systems.definite[slot]:
        if slots.bounded and pin(step, slots, slot):
            return True
        fall = predicted_fall(query, state, step, slots, slot, arrow)

    if fit.origin == TRIAL:
        if not fall > 0:
            return judge(query, state, slots, slot)
        move(point, step, state.unit[f, TRIAL], slots.room[slot], state.bounds, point)
        fit.corrections += 1
        query.exact[f] = fall < 0.05
        return False

    fit.promised = fall
    if fall >= 0:
        fit.end = propose(query, state, slots, slot, systems, arrow)
    else:
        fit.damping = max(4 * fit.damping, 1e-6 * min(fit.steepest, 1.0), 1e-13)
        if fit.damping < 1e10:
            begin_step(state.theta[f], state.unit[f, ACCEPTED], state.bounds, slots, slot)
            return True
        fit.end = End.stalled.value
    if fit.end == End.running.value and fit.iterations >= state.max_iterations:
        fit.end = End.limit.value
    fit.iterations += fit.end == End.running.value
    return False


@compact_kernel
def advance(
    query: Query, state: State, slots: Slots, systems: Systems, arrow: Arrow | None, active: Ints
) -> int:
    """Move each active fit on. List those with a new trial point in `active`, and count them."""
    received, waiting = 0, True
    while waiting:
        waiting = False
        for slot in range(len(slots.fit)):
            while slots.fit[slot] < 0 and received < len(query.active):
                slots.fit[slot] = query.active[received]
                received += 1
                if not receive(query, state, slots, slot, arrow):
                    slots.fit[slot] = -1
            if slots.fit[slot] >= 0:
                pose(query, state, slots, slot, systems, arrow)
                waiting = True
        if waiting:
            solve_systems(systems, arrow)
        for slot in range(len(slots.fit)):
            if slots.fit[slot] >= 0 and not use_solution(query, state, slots, slot, systems, arrow):
                slots.fit[slot] = -1
    going = 0
    for f in query.active:
        active[going] = f
        going += state.memory[f].end == End.running.value
    return going
