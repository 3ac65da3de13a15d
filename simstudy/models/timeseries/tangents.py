"""The gradient and Hessian of one subject's deviance, from the derivatives of the filter.

Each quantity's derivatives by all parameters are one row of a work array; `dP` is the first row
of P's. With u = (v - r'M) / f, an observation adds to the second differential

    2 (dv - r'dM - u df)^2 / f  -  df^2 / f^2  -  2 f dK'N dK,

and each free path adds its product with the derivative of what it multiplies. The stand-in for
scoring is 2 dv^2 / f + df^2 / f^2, whose expectation is the expected Hessian.
Derivation: docs/methods/statespace.md, "The Hessian".
"""

from itertools import accumulate
from typing import NamedTuple

import numpy as np

from simstudy.core import Floats
from simstudy.models.timeseries.kalman import Process, Tape
from simstudy.models.timeseries.system import COVARIANCE, INTERCEPT, PATH, System
from simstudy.numerics.compiled import helper_in_place, helper_inlined
from simstudy.numerics.simd.lanes import WIDTH, aligned
from simstudy.numerics.simd.padded import padded
from simstudy.numerics.simd.rows import add, add_products, lower, put


class Rows(NamedTuple):
    """Where each part of the work array begins. The unit vectors and a zero row come first."""

    gradient: int
    outer: int  # O, as its lower triangle
    cross: int  # X, where the Hessian is O + X + X'
    da: int
    dP: int
    dU: int  # m rows for each of m values, for a result in the making
    first_dP: int  # before the observations of the days that are alike
    dv: int
    df: int  # by step, as are dM and dK
    dM: int
    dK: int
    left: int  # a day adds left' right to O
    right: int


def workspace(system: System, copies: int) -> tuple[Floats, Rows]:
    """Return work arrays (copies, rows, width), and their parts."""
    m, steps, width = system.size, len(system.starts) - 1, system.lanes + WIDTH
    waiting = steps * (m + 1)
    triangle = m * (m + 1) // 2
    of_deviance = 1, width, width  # the gradient, O and X
    of_state = m, triangle, m * m, triangle  # da, dP, dU and first_dP
    of_observations = 1, steps, steps * m, steps * m  # dv, df, dM and dK
    counts = system.lanes + 1, *of_deviance, *of_state, *of_observations, waiting, waiting
    *firsts, total = accumulate(counts)
    width = padded(system.lanes)
    w = aligned(copies, total, width // WIDTH).reshape(copies, total, width)
    w[:, np.arange(system.lanes), np.arange(system.lanes)] = 1.0
    return w, Rows(*firsts)


@helper_in_place
def clear(w: Floats, first: int, count: int) -> None:
    for i in range(first, first + count):
        for k in range(w.shape[1]):
            w[i, k] = 0.0


@helper_inlined
def second_derivative(w: Floats, at: Rows, i: int, j: int) -> float:
    """Return the Hessian's entry for two lanes."""
    return float(w[at.outer + max(i, j), min(i, j)] + (w[at.cross + i, j] + w[at.cross + j, i]))


@helper_in_place
def stage_mean(
    system: System, value: Floats, tape: Tape, t: int, j: int, w: Floats, at: Rows, exact: bool
) -> None:
    """Differentiate a = T a + c."""
    clear(w, at.dU, system.size)
    for c in range(system.starts[j], system.starts[j + 1]):
        cell = system.cells[c]
        if cell.kind == INTERCEPT:
            add(w, at.dU + cell.a, 1.0, cell.lane)
        elif cell.kind == PATH:
            add(w, at.dU + cell.a, value[c], at.da + cell.b, tape.mean[t, j, cell.b], cell.lane)
            if exact and cell.lane < system.lanes:
                add(w, at.cross + cell.lane, -2 * tape.r[t, j, cell.a], at.da + cell.b)
    for a in range(system.size):
        put(w, at.da + a, 1.0, at.dU + a)


@helper_in_place
def stage_covariance(
    system: System, process: Process, tape: Tape, t: int, j: int, w: Floats, at: Rows, exact: bool
) -> None:
    """Differentiate U = T P and then P = U T' + Q."""
    m, cells, value, u = system.size, system.cells, process.value, process.spare
    own = range(system.starts[j], system.starts[j + 1])
    clear(w, at.dU, m * m)
    u.fill(0.0)
    for c in own:
        if cells[c].kind == PATH:
            a, b = int(cells[c].a), int(cells[c].b)
            for k in range(m):
                entry = tape.covariance[t, j, b, k]
                u[a, k] += value[c] * entry
                add(w, at.dU + a * m + k, value[c], at.dP + lower(b, k), entry, cells[c].lane)
    for c in own:
        if exact and cells[c].kind == PATH and cells[c].lane < system.lanes:
            a, b, row = int(cells[c].a), int(cells[c].b), at.cross + cells[c].lane
            for k in range(m):
                through = 0.0
                for i in range(m):
                    through += tape.by_covariance[t, j, a, i] * process.transition[j, i, k]
                direct = tape.by_covariance[t, j, a, k]
                add(w, row, direct, at.dU + k * m + b, through, at.dP + lower(k, b))
    clear(w, at.dP, m * (m + 1) // 2)
    for c in own:
        a, b = int(cells[c].a), int(cells[c].b)
        if cells[c].kind == COVARIANCE:
            add(w, at.dP + lower(a, b), 1.0, cells[c].lane)
        elif cells[c].kind == PATH:
            for k in range(a, m):
                add(w, at.dP + lower(k, a), value[c], at.dU + k * m + b, u[k, b], cells[c].lane)


@helper_in_place
def stationary(
    system: System, process: Process, powers: int, tape: Tape, w: Floats, at: Rows
) -> None:
    """Differentiate the stationary a and P: sum what one day adds, carried over all later days."""
    m = system.size
    clear(w, at.da, at.dU - at.da)
    for j in range(system.stages):
        stage_mean(system, process.value, tape, 0, j, w, at, False)
        stage_covariance(system, process, tape, 0, j, w, at, False)
    for k in range(powers):
        power = process.powers[k]
        for a in range(m):
            put(w, at.dU + a, 1.0, at.da + a)
        for a in range(m):
            for b in range(m):
                add(w, at.da + a, power[a, b], at.dU + b)
        clear(w, at.dU, m * m)
        for a in range(m):
            for b in range(m):
                for i in range(m):
                    add(w, at.dU + a * m + b, power[a, i], at.dP + lower(i, b))
        for a in range(m):
            for b in range(a + 1):
                for i in range(m):
                    add(w, at.dP + lower(a, b), power[b, i], at.dU + a * m + i)


@helper_in_place
def observe_covariance(
    system: System,
    steps: tuple[int, int],
    value: Floats,
    tape: Tape,
    t: int,
    days: int,
    w: Floats,
    at: Rows,
    exact: bool,
) -> None:
    """Differentiate M = P z, f = z'M + h, K = M / f and P = P - K M', for `days` like day t."""
    m, cells, starts, gain = system.size, system.cells, system.starts, tape.gain
    n = 0
    for j in range(steps[0], steps[1]):
        f = tape.variance[t, j]
        if f == 0:
            continue
        df = at.df + j
        dM = at.dM + j * m
        dK = at.dK + j * m
        paths = range(starts[j] + 2, starts[j + 1])
        put(w, df, 1.0, cells[starts[j] + 1].lane)
        for a in range(m):
            put(w, dM + a, 0.0, system.lanes)
            for c in paths:
                b = int(cells[c].b)
                entry = tape.covariance[t, j, a, b]
                add(w, dM + a, value[c], at.dP + lower(a, b), entry, cells[c].lane)
        for c in paths:
            b, lane = int(cells[c].b), cells[c].lane
            add(w, df, value[c], dM + b, f * gain[t, j, b], lane)
            if exact and lane < system.lanes:
                add(w, at.cross + lane, tape.by_variance[t, j], dM + b)
                for a in range(m):
                    add(w, at.cross + lane, tape.by_moment[t, j, a], at.dP + lower(a, b))
        for a in range(m):
            put(w, dK + a, 1 / f, dM + a, -gain[t, j, a] / f, df)
            for b in range(a + 1):
                add(w, at.dP + lower(a, b), -gain[t, j, a], dM + b, -f * gain[t, j, b], dK + a)
        put(w, at.left + n, 1.0, df)
        put(w, at.right + n, (-1.0 if exact else 1.0) * days / (f * f), df)
        n += 1
        for a in range(m if exact else 0):
            put(w, at.left + n, -2 * f, dK + a)
            put(w, at.right + n, tape.by_covariance[t, j, a, 0], dK)
            for b in range(1, m):
                add(w, at.right + n, tape.by_covariance[t, j, a, b], dK + b)
            n += 1
    add_products(w, at.outer, at.left, at.right, n, system.shaping)


@helper_in_place
def observe_mean(
    system: System,
    steps: tuple[int, int],
    value: Floats,
    tape: Tape,
    t: int,
    w: Floats,
    at: Rows,
    exact: bool,
) -> None:
    """Differentiate v = y - c - z'a, a = a + K v, and the deviance's log f + v^2 / f."""
    m, cells, starts = system.size, system.cells, system.starts
    gain, day = tape.gain, tape.like[t]
    n = 0
    for j in range(steps[0], steps[1]):
        if tape.variance[day, j] == 0:
            continue
        precision, v, df = 1 / tape.variance[day, j], tape.error[t, j], at.df + j
        u = v * precision
        for a in range(m if exact else 0):
            u -= gain[day, j, a] * tape.r[t, j, a]
        put(w, at.dv, -1.0, cells[starts[j]].lane)
        for c in range(starts[j] + 2, starts[j + 1]):
            b, lane = cells[c].b, cells[c].lane
            add(w, at.dv, -value[c], at.da + b, -tape.mean[t, j, b], lane)
            if exact and lane < system.lanes:
                add(w, at.cross + lane, -2 * u, at.da + b)
        add(w, at.gradient, precision * (1 - v * v * precision), df, 2 * v * precision, at.dv)
        put(w, at.left + n, 1.0, at.dv, -u if exact else 0.0, df)
        for a in range(m):
            add(w, at.da + a, gain[day, j, a], at.dv, v, at.dK + j * m + a)
            if exact:
                add(w, at.left + n, -tape.r[t, j, a], at.dM + j * m + a)
        put(w, at.right + n, 2 * precision, at.left + n)
        n += 1
    add_products(w, at.outer, at.left, at.right, n, system.lanes)
