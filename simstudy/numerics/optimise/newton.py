"""The one optimiser: damped Newton over a batch of fits, each with its own steps and its own end.

Parameters are measured in units that give the Hessian a unit diagonal, so no rule depends on
the units of the data. Far from the minimum, steps use the expected Hessian (Fisher scoring). A
step that leaves the floor of a curved valley is corrected by scoring steps across it before it
is judged, which follows a ridge in tens of evaluations where damping alone takes hundreds.
"""

import math
from collections.abc import Callable

import numpy as np

from simstudy.core import Floats, Ints
from simstudy.numerics.compiled import helper_in_place, kernel
from simstudy.numerics.linalg.arrow import (
    Arrow,
    block_count,
    column,
    copies,
    diagonal,
    invert,
)
from simstudy.numerics.optimise.query import End, Minimum, Query
from simstudy.numerics.optimise.steps import (
    MEMORY,
    Scratch,
    State,
    damped_step,
    largest,
    leave_saddle,
    measure_room,
    move,
    rescale,
)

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
    stored in its layout, and there can be no bounds. If another search has `arrived` at `start`,
    one exact Hessian can verify it.
    """
    count, q = start.shape
    bounds = np.empty((2, q))
    bounds[0], bounds[1] = lower, upper
    assert arrow is None or np.isinf(bounds).all()
    start = np.ascontiguousarray(np.minimum(np.maximum(start, lower), upper))
    memory = np.zeros(count, MEMORY)
    memory["value"], memory["observations"] = np.nan, observations
    reach, unit, gradient, step = np.zeros((4, count, q))
    query = Query.at(start, arrow)
    hessian = np.empty_like(query.hessian)
    state = State(memory, start, reach, bounds, start.copy(), unit, gradient, hessian, step)
    query.exact[:] = arrived
    while len(query.active):
        objective(query)
        if arrived:  # so the curvature counts as settled
            places = np.arange(q) if arrow is None else arrow.diagonal
            unit[:], arrived = np.abs(query.hessian[:, np.arange(q), places]) ** -0.5, False
        query = query._replace(active=advance(query, state, (max_iterations, tolerance), arrow))
    value, end, iterations, culprit = (
        memory[name].copy() for name in ("value", "end", "iterations", "culprit")
    )
    query.hessian[end != End.minimum] = np.nan
    return Minimum(start, state.theta, value, end, iterations, culprit, unit, query.hessian)


def rehearse_minimising() -> None:
    """Compile the optimiser, by minimising a square."""

    def square(query: Query) -> None:
        query.value[:], query.gradient[:], query.hessian[:] = (
            query.point[:, 0] ** 2,
            2 * query.point,
            2,
        )

    minimise(square, np.ones((1, 1)), np.full(1, -np.inf), np.ones(1))


@helper_in_place
def correct(query: Query, state: State, f: int, work: Scratch, arrow: Arrow | None) -> bool:
    """Move the trial point across the pending step, back to the floor of the valley."""
    fit, point, q = state.memory[f], query.point[f], len(work.root)
    unit, g, h, step = work.unit, work.gradient, work.hessian, work.step
    rescale(query, f, state.bounds, state.unit[f], unit, g, h, work.spare, arrow)
    length = 0.0
    for k in range(q):
        step[k] = state.step[f, k] * state.unit[f, k] / unit[k]
        length += step[k] ** 2
    for k in range(q):  # a spring that holds the progress made, in each block
        along = step[k] / length
        for m in range(h.shape[1]):
            if copies(arrow, k, m) == 1:
                h[k, m] += along * step[column(arrow, k, m)]
    measure_room(point, state.bounds, unit, work.room)
    fall = damped_step(h, g, max(fit.damping, 1e-12), work, step, arrow)
    if not fall > 0:
        return False
    move(point, step, unit, work.room, state.bounds, point)
    fit.corrections += 1
    query.exact[f] = fall < 0.05
    return True


@helper_in_place
def accept(query: Query, state: State, f: int, work: Scratch, arrow: Arrow | None) -> None:
    fit, previous = state.memory[f], work.unit
    for k in range(len(previous)):
        previous[k] = state.unit[f, k]
    rescale(
        query,
        f,
        state.bounds,
        previous,
        state.unit[f],
        state.gradient[f],
        state.hessian[f],
        work.spare,
        arrow,
    )
    runaway, fit.settled = False, True
    for k in range(len(previous)):
        fit.settled &= abs(previous[k] / state.unit[f, k] - 1) < 0.1
        if fit.iterations == 0:
            state.reach[f, k] = RIDGE_DISTANCE * math.sqrt(fit.observations) * state.unit[f, k]
        before, after = state.theta[f, k] - state.start[f, k], query.point[f, k] - state.start[f, k]
        runaway |= abs(after) > max(abs(before), state.reach[f, k])
        state.theta[f, k] = query.point[f, k]
    on_ridge = runaway and fit.length > 1 and fit.promised < RIDGE_CURVATURE * fit.length
    fit.outward = fit.outward + 1 if on_ridge else 0
    fit.value, fit.exact, fit.growth = query.value[f], query.exact[f], 2.0


@helper_in_place
def verify(query: Query, state: State, f: int, work: Scratch, arrow: Arrow | None) -> bool:
    """Say whether a point without a gradient is a minimum; if so, leave its covariance in `query`.

    The Hessian, which `work` has factored, must have settled, and the gradient must be small
    against its least curvature; or else that curvature may be only an effect of not having
    arrived, as on a ridge or a flat floor.
    """
    fit, g, unit, q = state.memory[f], state.gradient[f], state.unit[f], len(work.root)
    covariance, root, inflation, free = query.hessian[f], work.root, work.step, work.spare
    invert(arrow, root, covariance)
    for k in range(q):
        inflation[k] = covariance[k, diagonal(arrow, k)]
        free[k] = unit[k] * (state.bounds[0, k] < state.theta[f, k] < state.bounds[1, k])
    fit.culprit = largest(inflation)
    worst = inflation[fit.culprit]
    for k in range(q):
        for m in range(root.shape[1]):
            covariance[k, m] *= 2 * free[k] * free[column(arrow, k, m)]
    definite = fit.damping == 0 and worst * SINGULAR < 1
    return bool(definite and fit.settled and worst * abs(g[largest(g)]) < 0.01)


@helper_in_place
def propose(
    query: Query, state: State, f: int, tolerance: float, work: Scratch, arrow: Arrow | None
) -> int:
    """Set the next trial point, or return why there is none."""
    fit, g, step = state.memory[f], state.gradient[f], state.step[f]
    measure_room(state.theta[f], state.bounds, state.unit[f], work.room)
    steepest = abs(g[largest(g)])
    if steepest < tolerance and fit.growth == 2:  # not after a failed step
        fit.damping = 0.0
    while True:
        fit.promised = damped_step(state.hessian[f], g, fit.damping, work, step, arrow)
        if fit.promised >= 0:
            break
        fit.damping = max(4 * fit.damping, 1e-6 * min(steepest, 1.0), 1e-13)
        if not fit.damping < 1e10:
            return End.stalled.value

    if fit.exact and max(fit.promised, steepest**2) < tolerance**2:
        if verify(query, state, f, work, arrow):
            return End.minimum.value
        fit.stationary += 1
        saddle = fit.damping > 1e-3
        if fit.stationary > 3:
            return End.stalled.value if saddle else End.flat.value
        if saddle:
            leave_saddle(work.root, step, arrow)
    elif fit.promised > 100 * tolerance**2:
        fit.stationary = 0

    move(state.theta[f], step, state.unit[f], work.room, state.bounds, query.point[f])
    fit.length, fit.corrections = 0.0, 0
    for k in range(len(step)):
        fit.length += step[k] ** 2
    # Each block adds to the fall, and makes a direction that only one of them pins down flatter.
    blocks = block_count(arrow)
    fit.valley = fit.length > blocks * max(30 * fit.promised, 0.1)
    query.exact[f] = not fit.valley and (fit.exact or fit.promised < 10 * blocks)
    return End.running.value


@helper_in_place
def judge(
    query: Query,
    state: State,
    f: int,
    limits: tuple[int, float],
    work: Scratch,
    arrow: Arrow | None,
) -> bool:
    """Judge a fit's answered trial point and set the next one; say whether there is one."""
    max_iterations, tolerance = limits
    fit = state.memory[f]
    fall, noise = fit.value - query.value[f], 1e-8 + 1e-12 * abs(fit.value)
    ratio = fall / fit.promised if fit.promised > noise or fall < -100 * noise else 1.0
    off_floor = ratio < 0.25 or (fit.valley and fit.corrections == 0)
    feasible = math.isfinite(query.value[f])
    if not (
        feasible
        and off_floor
        and fit.corrections < CORRECTIONS
        and correct(query, state, f, work, arrow)
    ):
        if feasible and ratio > 0:
            accept(query, state, f, work, arrow)
            fit.damping *= max(0.2, 1 - (2 * ratio - 1) ** 3)
            fit.damping *= 0.1 if fit.promised < 1e-3 and ratio > 0.75 else 1.0
        else:
            curvature = fit.promised / max(fit.length, 1e-300)
            fit.damping = max(fit.damping * fit.growth, curvature, 1e-13)
            fit.growth *= 2

        if math.isnan(fit.value):
            fit.end = End.infeasible.value
        elif query.doomed[f] and ratio > 0:
            fit.end = End.unbounded.value
        elif fit.outward >= 3:
            fit.end, fit.culprit = End.ridge.value, largest(state.step[f])
        elif not fit.damping < 1e10:
            fit.end = End.stalled.value
        else:
            fit.end = propose(query, state, f, tolerance, work, arrow)
        if fit.end == End.running.value and fit.iterations >= max_iterations:
            fit.end = End.limit.value
        if fit.end != End.running.value:
            return False
        fit.iterations += 1
    return True


@kernel
def advance(query: Query, state: State, limits: tuple[int, float], arrow: Arrow | None) -> Ints:
    """Move each active fit on; return those that have a new trial point."""
    shape, active, going = state.hessian.shape[1:], np.empty(len(query.active), np.int64), 0
    q = shape[0]
    unit, gradient, step, spare = np.empty(q), np.empty(q), np.empty(q), np.empty(q)
    work = Scratch(np.empty(shape), np.empty(shape), np.empty((2, q)), unit, gradient, step, spare)
    for f in query.active:
        active[going] = f
        going += judge(query, state, f, limits, work, arrow)
    return active[:going]
