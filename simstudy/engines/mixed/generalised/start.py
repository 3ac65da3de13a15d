"""Start values: the regression without random effects, and the moments of its scores by unit.

Derivation: docs/methods/generalised.md, "The search".
"""

import math

import numpy as np

from simstudy.core import Floats, Ints
from simstudy.engines.mixed.generalised.likelihood.densities import (
    Density,
    Kind,
    blank_density,
    derive,
)
from simstudy.engines.mixed.generalised.likelihood.own_parameters import place_thresholds
from simstudy.engines.mixed.generalised.likelihood.workspace import Data, damping
from simstudy.engines.mixed.generalised.separation import scoring_step
from simstudy.numerics.compiled import helper, helper_in_place
from simstudy.numerics.linalg.dense import cholesky
from simstudy.numerics.linalg.vectors import add, dot, total
from simstudy.numerics.simd.lanes import WIDTH, Lanes, get, magnitude, matrix, splat
from simstudy.numerics.simd.special import largest, maximum

# By Kind: roughly, 1 over the variance of the latent residual. Counts have none.
PRECISIONS = (0.346, 1.0, 0.6, 0.0, 0.0, 0.346, 1.0)
DISPERSION = 0.5
MOST_STEPS = 12
UNINFORMED = 1e-9  # the share of a variance's information that must be its own


@helper
def _start_thresholds(data: Data, out: Floats) -> None:
    rows = data.outcomes
    counts = np.zeros(len(out) + 1)
    for place in range(len(rows.events) * WIDTH):
        counts[int(get(rows.events, 0, place))] += get(rows.trials, 0, place)
    whole = total(counts)
    below = 0.0
    for c in range(len(out)):
        below += counts[c]
        out[c] = math.log(below / (whole - below)) * math.sqrt(0.346 / PRECISIONS[rows.kind])
    place_thresholds(out, rows)


@helper
def regress(data: Data, level: float, means: Floats, theta: Floats) -> Density:
    """Start the coefficients and own parameters in `theta`; return the rows' density there.

    `level` is a constant that fits eta less the offset, and `means` are those of the columns.
    """
    p, length = data.fixed.shape
    rows = data.outcomes
    dispersion = DISPERSION * (rows.kind == Kind.negative_binomial.value)
    if dispersion:
        theta[p] = math.log1p(dispersion * data.mean)
    elif rows.kind >= Kind.ordered_logit.value:
        _start_thresholds(data, theta[p:])
    room = matrix(2, length)
    eta = room[0]
    change = room[1]
    add(eta, 1.0, data.offset)
    for c in range(p):
        theta[c] = level * means[c]
        add(eta, theta[c], data.fixed[c])
    density = blank_density(length)
    root = np.empty((p, p))
    step = np.empty(p)
    distance = math.inf
    for _ in range(MOST_STEPS):
        derive(eta, rows, dispersion, density, False)
        if distance < 0.3 or not scoring_step(
            data.fixed, density.score, density.weight, root, step, change
        ):
            break
        longest = splat(0.0)
        for t in range(length):
            longest = maximum(longest, magnitude(change[t]))
        distance = largest(longest)
        add(eta, damping(distance), change)
        add(theta[:p], damping(distance), step)
    return density


@helper_in_place
def _sum_by(units: Ints, a: Lanes, b: Lanes, c: Lanes, out: Floats) -> None:
    for place in range(len(units)):
        out[np.uint64(units[place])] += get(a, 0, place) * get(b, 0, place) * get(c, 0, place)


@helper
def start_variance(
    data: Data, density: Density, slot: int, units: Ints, count: int
) -> tuple[float, float, int]:
    """Return a rough variance of a slot's effects, a unit's mean information, and the units."""
    column = data.random[slot]
    scores = np.zeros(count)
    weights = np.zeros(count)
    for place in range(len(units)):
        unit = np.uint64(units[place])
        entry = get(column, 0, place)
        scores[unit] += entry * get(density.score, 0, place)
        weights[unit] += entry * entry * get(density.weight, 0, place)
    information = total(weights)
    informed = int(np.count_nonzero(weights > 0))
    variance = (dot(scores, scores) - information) / dot(weights, weights)
    variance = max(variance, 0.1 * informed / information)
    precision = PRECISIONS[data.outcomes.kind]
    variance = variance * (1 + precision * variance) if precision else math.log1p(variance)
    return min(variance, 4.0), information / informed, informed


@helper
def uninformed_pair(data: Data, density: Density, pairs: Ints, units: Ints, count: int) -> int:
    """Return one of a grouping's `pairs` that the others can stand in for, or -1."""
    first = pairs[0, 1]
    q = pairs[-1, 0] + 1 - first
    slots = data.random[first:]
    products = np.zeros((q, q, count))
    for i in range(q):
        for j in range(q):
            _sum_by(units, density.weight, slots[i], slots[j], products[i, j])
    information = np.empty((len(pairs), len(pairs)))
    for a in range(len(pairs)):
        for b in range(a + 1):
            left = products[pairs[a, 0] - first]
            right = products[pairs[a, 1] - first]
            i = pairs[b, 0] - first
            j = pairs[b, 1] - first
            information[a, b] = dot(left[i], right[j]) + dot(left[j], right[i])
        information[a, a] *= 1 - UNINFORMED
        if not cholesky(information[: a + 1, : a + 1].copy()) > 0:
            return a
    return -1
