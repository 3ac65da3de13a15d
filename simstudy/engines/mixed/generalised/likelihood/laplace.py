"""Laplace's approximation to one data set's log-likelihood, and its exact gradient.

With h(u) = sum l(eta) - u'u / 2, its mode u and its curvature H there, L = h(u) - ln|H| / 2. The
gradient follows the mode and the curvature as they move with the parameters.
Derivation: docs/methods/generalised.md, "The likelihood" and "The gradient".
"""

import math

from simstudy.core import Floats, Ints
from simstudy.engines.mixed.generalised.likelihood.bundles import inner, summed
from simstudy.engines.mixed.generalised.likelihood.curvature import apply_inverse, factorise, solve
from simstudy.engines.mixed.generalised.likelihood.densities import derive, has_own_parameter
from simstudy.engines.mixed.generalised.likelihood.workspace import (
    MOST_STEPS,
    Data,
    Work,
    take_back_excess,
)
from simstudy.numerics.compiled import helper_in_place
from simstudy.numerics.linalg.vectors import add, dot
from simstudy.numerics.simd.lanes import clear, magnitude, splat
from simstudy.numerics.simd.special import maximum


@helper_in_place
def load(data: Data, factor: Floats, work: Work) -> None:
    """Set A = Z F, and the curvature at the weights in `work`."""
    clear(work.curvature.loadings)
    for i in range(len(factor)):
        for j in range(len(factor)):
            if factor[i, j] != 0:
                add(work.curvature.loadings[j], factor[i, j], data.random[i])
    factorise(work.curvature, data.others, work.rows.density.weight)


@helper_in_place
def _step_to_modes(data: Data, work: Work) -> float:
    """Move eta by one step of reweighted least squares; return the whole step's length."""
    rows = work.rows
    eta = rows.eta
    for t in range(len(eta)):
        rows.spare[t] = rows.density.score[t] + rows.density.weight[t] * (eta[t] - rows.known[t])
    solve(work.curvature, data.others, rows.spare, work.modes)
    longest = splat(0.0)
    for t in range(len(eta)):
        reached = rows.known[t]
        for j in range(len(data.random)):
            reached += work.curvature.loadings[j, t] * work.modes.by_row[j, t]
        rows.spare[t] = reached - eta[t]
        longest = maximum(longest, magnitude(reached - eta[t]))
        eta[t] = reached
    return take_back_excess(eta, rows.spare, longest)


@helper_in_place
def find_modes(data: Data, dispersion: float, last_step: float, work: Work) -> float:
    """Go on from the `work` at some eta to the modes; return L, or NaN."""
    rows = work.rows
    for _ in range(MOST_STEPS):
        length = _step_to_modes(data, work)
        if not length < math.inf:
            break
        derive(rows.eta, data.outcomes, dispersion, rows.density, length < last_step)
        logarithm = factorise(work.curvature, data.others, rows.density.weight)
        if length < last_step:
            squares = dot(work.modes.others, work.modes.others)
            for i in range(len(work.modes.first)):
                squares += inner(work.modes.first[i], work.modes.first[i])
            return summed(rows.density.value) - 0.5 * (squares + logarithm)
    return math.nan


@helper_in_place
def differentiate(data: Data, work: Work, pairs: Ints, by_factor: Floats) -> None:
    """At the modes, write L's derivatives by each row's eta and own parameter, and by F."""
    h = work.curvature
    rows = work.rows
    density = rows.density
    has_own = has_own_parameter(data.outcomes)
    apply_inverse(h, data.others, work.inverses, work.leverages)
    for t in range(len(rows.eta)):
        variance = splat(0.0)  # of the row's eta
        for j in range(len(data.random)):
            variance += h.loadings[j, t] * work.leverages[j, t]
        rows.by_eta[t] = -0.5 * variance * density.slope[t]
        if has_own:
            rows.by_own[t] = density.own_value[t] - 0.5 * variance * density.own_weight[t]
    solve(h, data.others, rows.by_eta, work.response)
    for t in range(len(rows.eta)):
        moved = splat(0.0)
        for j in range(len(data.random)):
            moved += h.loadings[j, t] * work.response.by_row[j, t]
        rows.by_eta[t] += density.score[t] - density.weight[t] * moved
        if has_own:
            rows.by_own[t] += moved * density.own_score[t]
    for j in range(len(data.random)):
        for t in range(len(rows.eta)):
            rows.spare[t] = (
                rows.by_eta[t] * work.modes.by_row[j, t]
                + density.score[t] * work.response.by_row[j, t]
                - density.weight[t] * work.leverages[j, t]
            )
        for a in range(len(pairs)):
            if pairs[a, 0] == j or pairs[a, 1] == j:
                i = pairs[a, 0] + pairs[a, 1] - j
                by_factor[i, j] = inner(data.random[i], rows.spare)
