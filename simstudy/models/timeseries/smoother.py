"""The backward pass over a filter's tape, and the gradient and factor scores that it gives.

Derivation: docs/methods/statespace.md, "The smoother and the gradient".
"""

import numpy as np

from simstudy.core import Floats, Ints
from simstudy.models.timeseries.kalman import Process, Tape, transform
from simstudy.models.timeseries.system import COVARIANCE, INTERCEPT, System
from simstudy.numerics.compiled import helper, helper_in_place


@helper_in_place
def transform_back(matrix: Floats, r: Floats, n: Floats, work: Floats, keep: float) -> None:
    """Set r = keep r + A'r and N = keep N + A'N A."""
    for i in range(len(r)):
        for j in range(len(r)):
            work[0, i, j] = matrix[j, i]
    transform(work[0], r, n, work[1], keep, True)


@helper_in_place
def add_outer(n: Floats, weight: float, r: Floats) -> None:
    for i in range(len(r)):
        for j in range(len(r)):
            n[i, j] += weight * (r[i] * r[j])


@helper_in_place
def write_scores(a: Floats, p: Floats, r: Floats, n: Floats, out: Floats) -> None:
    """Write the smoothed state a + P r to out[0], and the diagonal of P - P N P to out[1]."""
    for i in range(len(a)):
        out[0, i], out[1, i] = a[i], p[i, i]
        for j in range(len(a)):
            out[0, i] += p[i, j] * r[j]
            for k in range(len(a)):
                out[1, i] -= p[i, j] * n[j, k] * p[k, i]


@helper
def run_smoother(
    system: System, process: Process, powers: int, days: int, tape: Tape, scores: Floats
) -> None:
    """Complete the tape, and write each day's scores if `scores` (days, 2, m) has room.

    The first day's stages get the derivatives of all earlier days as well, for a stationary start
    is the end of an endless run of days without observations.
    """
    m, cells, starts, value = system.size, system.cells, system.starts, process.value
    like, mean, error, after, covariance, variance, gain, by_covariance, by_moment, by_variance = (
        tape
    )
    r, n, nk, work = np.zeros(m), np.zeros((m, m)), np.empty(m), np.empty((2, m, m))
    for t in range(days - 1, -1, -1):
        day = like[t]
        if t == days - 1 or like[t + 1] != day:
            by_covariance[day].fill(0.0)
            by_moment[day].fill(0.0)
            by_variance[day].fill(0.0)
        for j in range(len(starts) - 2, system.stages - 1, -1):
            if variance[day, j] == 0:
                continue
            curvature = 1 / variance[day, j]
            u = error[t, j] * curvature
            for a in range(m):
                total = 0.0
                for b in range(m):
                    total += n[a, b] * gain[day, j, b]
                    by_covariance[day, j, a, b] += n[a, b]
                nk[a], after[t, j, a] = total, r[a]
                curvature += gain[day, j, a] * total
                u -= gain[day, j, a] * r[a]
            by_variance[day, j] += curvature - u * u
            for a in range(m):
                by_moment[day, j, a] -= 2 * (u * r[a] + nk[a])
            for c in range(starts[j] + 2, starts[j + 1]):
                by_moment[day, j, cells[c].b] += (curvature - u * u) * value[c]
                r[cells[c].b] += u * value[c]
                nk[cells[c].b] -= 0.5 * curvature * value[c]
            for c in range(starts[j] + 2, starts[j + 1]):  # N += D z z' - z K'N - N K z'
                for a in range(m):
                    n[cells[c].b, a] -= value[c] * nk[a]
                    n[a, cells[c].b] -= value[c] * nk[a]
        if len(scores):
            write_scores(mean[t, system.stages], covariance[day, system.stages], r, n, scores[t])
        if t == 0:
            add_outer(n, -1.0, r)
            for k in range(powers):
                transform_back(process.powers[k], r, n, work, 1.0)
            add_outer(n, 1.0, r)
        for j in range(system.stages - 1, -1, -1):
            for a in range(m):
                after[t, j, a] = r[a]
                for b in range(m):
                    by_covariance[day, j, a, b] += n[a, b] - r[a] * r[b]
            transform_back(process.transition[j], r, n, work, 0.0)


@helper_in_place
def add_gradient(
    system: System, process: Process, days: int, tape: Tape, numbers: Ints, gradient: Floats
) -> None:
    """Add the gradient that a completed tape gives. `numbers` are the values' places in it."""
    m, cells = system.size, system.cells
    for t in range(days):
        day = tape.like[t]
        for j in range(len(system.starts) - 1):
            is_stage, u = j < system.stages, 0.0
            if not is_stage:
                if tape.variance[day, j] == 0:
                    continue
                u = tape.error[t, j] / tape.variance[day, j]
                for i in range(m):
                    u -= tape.gain[day, j, i] * tape.r[t, j, i]
            for c in range(system.starts[j], system.starts[j + 1]):
                kind, a, b, k = cells[c].kind, cells[c].a, cells[c].b, numbers[cells[c].source]
                if k < 0:
                    continue
                if kind != COVARIANCE:
                    by_mean = -2 * (tape.r[t, j, a] if is_stage else u)
                    gradient[k] += by_mean * (1.0 if kind == INTERCEPT else tape.mean[t, j, b])
                if kind != INTERCEPT and day == t:
                    gradient[k] += through_covariance(system, process, tape, t, j, c)


@helper_in_place
def through_covariance(
    system: System, process: Process, tape: Tape, t: int, j: int, c: int
) -> float:
    """Return dF by a covariance or path, through P, summed over the days that are like day t."""
    kind, a, b = system.cells[c].kind, system.cells[c].a, system.cells[c].b
    total = 0.0
    if j >= system.stages:
        if kind == COVARIANCE:
            return float(tape.by_variance[t, j])
        total = tape.by_variance[t, j] * tape.variance[t, j] * tape.gain[t, j, b]
        for i in range(system.size):
            total += tape.by_moment[t, j, i] * tape.covariance[t, j, i, b]
        return total
    if kind == COVARIANCE:
        return float(tape.by_covariance[t, j, a, b]) * (1 + (a != b))
    for i in range(system.size):
        for k in range(system.size):
            moved = process.transition[j, i, k] * tape.covariance[t, j, k, b]
            total += 2 * tape.by_covariance[t, j, a, i] * moved
    return total
