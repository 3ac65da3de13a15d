"""Solve the score equations of one small likelihood whose value comes from a changing grid.

`newton` judges each step by the value, to eight digits, and needs Hessians. Here the value is too
rough for that, and only guards against steps that are far too long. The curvature starts as the
outer product of the scores, and follows the BFGS formula.
"""

import math
from typing import NamedTuple

import numpy as np

from simstudy.core import Floats
from simstudy.numerics.compiled import helper, helper_in_place
from simstudy.numerics.linalg.dense import cholesky, solve_cholesky

MAX_EVALUATIONS = 120
ROUGHNESS = 0.02  # a fall of the log-likelihood that may be the grid's doing


class Search(NamedTuple):
    """A parameter whose scores are all zero stays where it is."""

    trial: Floats  # where the caller evaluates next; in the end, the solution
    score: Floats  # there, which the caller writes
    outer: Floats  # and likewise the sum of the outer products of its units' scores
    lower: Floats  # bounds, which the caller may move between steps
    upper: Floats
    point: Floats  # the last trial that was accepted
    loglik: Floats  # (1,), there
    gradient: Floats
    curvature: Floats
    system: Floats  # the rest is scratch
    step: Floats
    held: Floats


@helper
def begin(start: Floats) -> Search:
    """Return a search from `start`, with no bounds yet."""
    v = np.zeros((9, len(start)))
    m = np.zeros((3, len(start), len(start)))
    search = Search(v[0], v[1], m[0], v[2], v[3], v[4], v[5], v[6], m[1], m[2], v[7], v[8])
    for k in range(len(start)):
        search.trial[k] = start[k]
        search.lower[k], search.upper[k] = -np.inf, np.inf
    search.loglik[0] = -np.inf
    return search


@helper_in_place
def update_curvature(search: Search, first: bool) -> None:
    gradient, outer = search.score, search.outer
    n = len(gradient)
    pushed = search.step
    secant = 0.0
    expected = 0.0
    for k in range(n):
        pushed[k] = 0.0
        for m in range(n):
            pushed[k] += search.curvature[k, m] * (search.trial[m] - search.point[m])
        secant += (search.gradient[k] - gradient[k]) * (search.trial[k] - search.point[k])
        expected += pushed[k] * (search.trial[k] - search.point[k])
    for k in range(n):
        for m in range(n):
            if first or not (secant > 0 and expected > 0):
                search.curvature[k, m] = outer[k, m] * (1.0 if k == m else 0.98)
            else:
                change = (search.gradient[k] - gradient[k]) * (search.gradient[m] - gradient[m])
                search.curvature[k, m] += change / secant - pushed[k] * pushed[m] / expected


@helper_in_place
def propose(search: Search) -> None:
    """Set `trial` by a Newton step. What would cross a bound is held there, and the rest redone."""
    n = len(search.point)
    for k in range(n):
        search.trial[k] = search.point[k]
        search.held[k] = not search.curvature[k, k] > 0
    for _ in range(n + 1):
        for k in range(n):
            search.step[k] = search.gradient[k]
            for m in range(n):
                loose = not (search.held[k] or search.held[m])
                search.system[k, m] = search.curvature[k, m] if loose else 1.0 * (k == m)
                search.step[k] -= search.curvature[k, m] * (search.trial[m] - search.point[m])
        cholesky(search.system)
        solve_cholesky(search.system, search.step)
        crossing = -1
        least_share = 1.0
        for k in range(n):
            if search.held[k]:
                search.step[k] = 0.0
            elif search.step[k] != 0:
                bound = search.upper[k] if search.step[k] > 0 else search.lower[k]
                share = (bound - search.point[k]) / search.step[k]
                if share < least_share:
                    crossing = k
                    least_share = share
        if crossing < 0:
            break
        rising = search.step[crossing] > 0
        search.trial[crossing] = search.upper[crossing] if rising else search.lower[crossing]
        search.held[crossing] = 1.0
    for k in range(n):
        search.trial[k] += search.step[k]


@helper_in_place
def advance(search: Search, loglik: float) -> float:
    """Take the answers at `trial` and move it on. Return how far, in standard errors."""
    n = len(search.trial)
    if not loglik > search.loglik[0] - ROUGHNESS:
        for k in range(n):
            search.trial[k] = search.point[k] + 0.3 * (search.trial[k] - search.point[k])
        return math.inf
    update_curvature(search, search.loglik[0] == -np.inf)
    search.loglik[0] = loglik
    for k in range(n):
        search.point[k] = search.trial[k]
        search.gradient[k] = search.score[k]
    propose(search)
    squared = 0.0
    steepest = 0.0
    for k in range(n):
        for m in range(n):
            moves = (search.trial[k] - search.point[k]) * (search.trial[m] - search.point[m])
            squared += search.curvature[k, m] * moves
        if not search.held[k]:
            steepest = max(steepest, search.score[k] ** 2 / search.outer[k, k])
    # A curvature that was learnt on a steep slope would make any step look like the last.
    return math.sqrt(max(squared, 0.1 * steepest) if squared > 1e-14 else abs(squared))
