"""Each person's log-likelihood along one coefficient, from cross-products alone.

It is the stationary density of the first state, and for the T windows that follow

    -T (sum of log variances + log|R|) / 2 - tr(P W C W') / 2,

where C holds the windows' cross-products about the means, and P = diag(scale) R^-1 diag(scale).
Derivation: docs/methods/dsem.md, "A person's likelihood".
"""

import math

from simstudy.core import Floats
from simstudy.engines.dsem.model.stationary import Dynamics, place, solve_stationary
from simstudy.engines.dsem.sampler.state import Observations, Work
from simstudy.numerics.compiled import helper_in_place
from simstudy.numerics.linalg.vectors import add, add_product, assign, fill
from simstudy.numerics.simd.stacked import normal_densities

MEMORY = 0.98
STEEPEST = 20.0  # a greater gain, or none, says nothing of the usual slope


@helper_in_place
def _deviations(process: Dynamics, values: Floats, out: Floats) -> None:
    for c in range(len(values)):
        mean = process.coefficients[c % len(process.scale)]
        for i in range(len(mean)):
            out[c, i] = values[c, i] - mean[i]


@helper_in_place
def _first_deviations(process: Dynamics, seen: Observations, out: Floats) -> None:
    _deviations(process, seen.first, out)
    p = len(process.scale)
    for c in range(len(seen.first) if process.trend >= 0 else 0):
        add(out[c], -1.0, process.line[0, c % p])
        add(out[c], -1.0 * (c // p), process.line[1, c % p])


@helper_in_place
def add_first_state(process: Dynamics, seen: Observations, work: Work, out: Floats) -> None:
    """Add -x' V^-1 x / 2 for the centred first state x."""
    x, inverse = work.deviation, process.stationary
    _first_deviations(process, seen, x)
    for a in range(len(inverse)):
        for b in range(a + 1):
            factor = 0.5 if a == b else 1.0
            for i in range(len(out)):
                out[i] -= factor * inverse[a, b, i] * x[a, i] * x[b, i]


@helper_in_place
def try_first_state(process: Dynamics, seen: Observations, work: Work) -> None:
    """Fill `new_start` with the first state's log density, which is NaN if explosive."""
    solve_stationary(process)
    _first_deviations(process, seen, work.deviation)
    normal_densities(process.stationary, work.deviation, work.new_start)


@helper_in_place
def centre_products(process: Dynamics, seen: Observations, work: Work) -> None:
    """Fill C."""
    x = work.deviation
    _deviations(process, seen.centre, x)
    for a in range(len(x)):
        for b in range(len(x)):
            for i in range(x.shape[1]):
                work.products[a, b, i] = seen.scatter[a, b, i] + seen.windows[i] * x[a, i] * x[b, i]


@helper_in_place
def _weighted(process: Dynamics, j: int, values: Floats, out: Floats) -> None:
    """Fill `out` with row j of W times `values` (d, N)."""
    fill(out, 0.0)
    for c in range(len(values)):
        if process.used[j, c]:
            add_product(out, 1.0, process.weights[j, c], values[c])


@helper_in_place
def residual_products(process: Dynamics, work: Work) -> None:
    """Fill W C W'."""
    for j in range(len(process.scale)):
        for c in range(len(work.products)):
            _weighted(process, j, work.products[c], work.deviation[c])
        for k in range(len(process.scale)):
            _weighted(process, k, work.deviation, work.residuals[j, k])


@helper_in_place
def _along_mean(process: Dynamics, seen: Observations, work: Work, k: int) -> None:
    """The first state is included: the whole log-likelihood is quadratic in a mean."""
    p, n, x = len(process.scale), len(seen.first), work.deviation
    effect, residual = work.residuals[0], work.spare
    for j in range(p):
        fill(effect[j], 0.0)
        for c in range(k, n + p, p):
            add_product(effect[j], 1.0, process.weights[j, c], process.scale[j])
    _deviations(process, seen.centre, x)
    for j in range(p):
        _weighted(process, j, x, residual)
        for m in range(p):
            factor = work.inverse_correlation[j, m]
            for i in range(len(residual) if factor != 0 else 0):
                weight = factor * seen.windows[i] * effect[m, i]
                work.score[i] += weight * residual[i] * process.scale[j, i]
                work.information[i] += weight * effect[j, i]
    _first_deviations(process, seen, x)
    for a in range(k, n, p):
        for b in range(n):
            add_product(work.score, 1.0, process.stationary[a, b], x[b])
            add(work.information, 1.0 if b % p == k else 0.0, process.stationary[a, b])


@helper_in_place
def _along_slope(process: Dynamics, work: Work, k: int) -> None:
    j, c, scale = process.slopes[k, 0], process.slopes[k, 1], process.scale
    for m in range(len(scale)):
        factor = work.inverse_correlation[j, m]
        if factor != 0:
            _weighted(process, m, work.products[c], work.spare)
            for i in range(len(work.score)):
                work.score[i] += factor * scale[j, i] * scale[m, i] * work.spare[i]
    for i in range(len(work.score)):
        precision = work.inverse_correlation[j, j] * scale[j, i] * scale[j, i]
        work.information[i] = precision * work.products[c, c, i]


@helper_in_place
def _along_log_variance(process: Dynamics, count: Floats, work: Work, j: int) -> None:
    """The information is the expected one, which does not depend on the log variance."""
    fill(work.coupling, 0.0)
    for m in range(len(process.scale)):
        out, factor = work.score if m == j else work.coupling, 0.5 * work.inverse_correlation[j, m]
        for i in range(len(out)):
            out[i] += factor * process.scale[j, i] * process.scale[m, i] * work.residuals[j, m, i]
    add(work.score, 1.0, work.coupling)
    add(work.score, -0.5, count)
    assign(work.information, 0.25 * (1 + work.inverse_correlation[j, j]), count)


@helper_in_place
def take_up(process: Dynamics, seen: Observations, work: Work, k: int) -> None:
    """Fill the score and information of coefficient k."""
    p = len(process.scale)
    fill(work.score, 0.0)
    fill(work.information, 0.0)
    if k < p:
        _along_mean(process, seen, work, k)
    elif k < 2 * p:
        _along_log_variance(process, seen.windows, work, k - p)
    else:
        _along_slope(process, work, k)
    add(work.score, 1.0, work.tilt[k])


@helper_in_place
def try_step(process: Dynamics, seen: Observations, work: Work, k: int) -> None:
    """Move coefficient k by `step`, and fill the exact `gain`, which is NaN if explosive."""
    p, step, score, tilt = len(process.scale), work.step, work.score, work.tilt[k]
    if p <= k < 2 * p:
        for i in range(len(step)):
            ratio, half = math.exp(-0.5 * step[i]), 0.5 * seen.windows[i]
            own, coupling = score[i] - tilt[i] + half - work.coupling[i], work.coupling[i]
            work.gain[i] = own * (1 - ratio * ratio) + 2 * coupling * (1 - ratio) - half * step[i]
            work.new_score[i] = (own * ratio + coupling) * ratio - half + tilt[i]
    else:
        for i in range(len(step)):
            work.new_score[i] = score[i] - work.information[i] * step[i]
            work.gain[i] = step[i] * (0.5 * (score[i] + work.new_score[i]) - tilt[i])
    assign(work.old, 1.0, process.coefficients[k])
    add(process.coefficients[k], 1.0, step)
    if k >= p:
        place(process, k)
        try_first_state(process, seen, work)
        add(work.gain, 1.0, work.new_start)
        add(work.gain, -1.0, work.start)


@helper_in_place
def note_tilt(work: Work, k: int) -> None:
    """Add a trial to each person's regression of the first state's gain on the step."""
    for i in range(len(work.step)):
        gain, step = work.new_start[i] - work.start[i], work.step[i]
        if abs(gain) < STEEPEST:
            work.tilt_sums[0, k, i] = MEMORY * work.tilt_sums[0, k, i] + step * gain
            work.tilt_sums[1, k, i] = MEMORY * work.tilt_sums[1, k, i] + step * step


@helper_in_place
def renew_tilt(work: Work, k: int) -> None:
    for i in range(len(work.step)):
        if work.tilt_sums[1, k, i] > 0:
            work.tilt[k, i] = work.tilt_sums[0, k, i] / work.tilt_sums[1, k, i]


@helper_in_place
def settle(process: Dynamics, work: Work, k: int) -> None:
    """Keep the step of each person whose `gain` is positive, and take back the others'."""
    p = len(process.scale)
    for i in range(len(work.gain)):
        if not work.gain[i] > 0:
            process.coefficients[k, i] = work.old[i]
        else:
            work.score[i] = work.new_score[i]
            if k >= p:
                work.start[i] = work.new_start[i]
            if p <= k < 2 * p and work.coupling[i] != 0:
                work.coupling[i] *= math.exp(-0.5 * work.step[i])
    place(process, k)
