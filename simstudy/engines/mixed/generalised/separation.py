"""Find out whether the fixed effects have finite estimates.

They have none if some direction raises the likelihood of every row that is at one end of its range,
and leaves the others alone. That does not depend on the link or on the random effects. It is so
exactly where sum exp(-m) over the first rows, plus sum m^2 / 2 over the others, has no minimum;
m is a row's signed margin. Each Newton step on that sum can prove one case or the other.
Derivation: docs/methods/generalised.md, "Separation".
"""

import numpy as np

from simstudy.core import Floats
from simstudy.engines.mixed.generalised.likelihood.bundles import inner
from simstudy.engines.mixed.generalised.likelihood.densities import Kind, Outcomes, at_most
from simstudy.engines.mixed.generalised.likelihood.workspace import damping
from simstudy.numerics.compiled import helper, helper_in_place
from simstudy.numerics.linalg.dense import cholesky, solve_cholesky
from simstudy.numerics.linalg.vectors import add, assign
from simstudy.numerics.simd.lanes import Lanes, clear, magnitude, matrix, splat
from simstudy.numerics.simd.special import exp, largest, maximum, step

MOST_STEPS = 100
ROUNDING = 1e-7  # of a margin, relative to the largest


@helper_in_place
def scoring_step(
    columns: Lanes, score: Lanes, weight: Lanes, root: Floats, out: Floats, change: Lanes
) -> bool:
    """Write (X'WX)^-1 X's to `out`, and X times that to `change`; say whether it exists."""
    for c in range(len(columns)):
        out[c] = inner(columns[c], score)
        for t in range(len(change)):
            change[t] = columns[c, t] * weight[t]
        for d in range(c + 1):
            root[c, d] = inner(change, columns[d])
    if not cholesky(root) > 0:
        return False
    solve_cholesky(root, out)
    clear(change)
    for c in range(len(columns)):
        add(change, out[c], columns[c])
    return True


@helper
def _margins(fixed: Lanes, rows: Outcomes, thresholds: int) -> tuple[Lanes, Lanes]:
    """Return the columns of the margins, and 1 for each margin that may grow without loss."""
    p, length = fixed.shape
    signed = matrix(p + thresholds, length * (1 + (thresholds > 0)))
    open_ended = matrix(1, signed.shape[1])[0]
    for t in range(length):
        events = rows.events[t]
        if thresholds:  # a row has a margin to each of its thresholds
            present = step(rows.trials[t] - 0.5)
            has_upper = present * step(thresholds - 0.5 - events)
            has_lower = present * step(events - 0.5)
            open_ended[t] = open_ended[length + t] = splat(1.0)
            for c in range(p):
                signed[c, t] = 0.0 - has_upper * fixed[c, t]
                signed[c, length + t] = has_lower * fixed[c, t]
            for c in range(thresholds):
                signed[p + c, t] = present * step(0.5 - magnitude(events - c))
                signed[p + c, length + t] = 0.0 - present * step(0.5 - magnitude(events - c - 1))
            continue
        is_empty = step(0.5 - events)
        is_full = step(events + 0.5 - rows.trials[t]) * (rows.kind < Kind.poisson.value)
        open_ended[t] = maximum(is_empty, is_full)
        for c in range(p):
            signed[c, t] = (1.0 - 2.0 * is_empty) * fixed[c, t]
    return signed, open_ended


@helper
def is_separated(fixed: Lanes, rows: Outcomes, direction: Floats) -> bool:
    """If so, write the direction of the coefficients, and then of any thresholds."""
    size = len(direction)
    signed, open_ended = _margins(fixed, rows, size - len(fixed))
    room = matrix(4, len(open_ended))
    margin = room[0]
    score = room[1]
    weight = room[2]
    change = room[3]
    root = np.empty((size, size))
    latest = np.empty(size)
    for _ in range(MOST_STEPS):
        for t in range(len(margin)):
            loss = open_ended[t] * exp(at_most(0.0 - margin[t], 200.0))
            score[t] = loss - (1.0 - open_ended[t]) * margin[t]
            weight[t] = loss + (1.0 - open_ended[t])
        if not scoring_step(signed, score, weight, root, latest, change):
            break
        assign(direction, 1.0, latest)
        gains = splat(0.0)
        losses = splat(0.0)
        for t in range(len(margin)):
            gain = open_ended[t] * maximum(change[t], 0.0)
            gains = maximum(gains, gain)
            losses = maximum(losses, magnitude(change[t] - gain))
        if largest(gains) < 0.9:  # the scores after the step keep their signs, and sum to zero
            return False
        if largest(losses) < ROUNDING * largest(gains):
            break
        add(margin, damping(largest(losses)), change)
    return True
