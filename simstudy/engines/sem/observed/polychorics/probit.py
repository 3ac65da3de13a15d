"""Fit each ordinal item of one data set, and then each pair of them with the items held fixed.

This is for two levels, or for covariates. `contingency` has the simpler case.
Derivation: docs/methods/ordinal.md, "The integral" and "The covariance of the statistics".
"""

import math
from typing import NamedTuple

import numpy as np

from simstudy.core import Bools, Floats, Ints
from simstudy.engines.sem.observed.polychorics.influence import (
    UnitScores,
    blank_scores,
    write_influence,
)
from simstudy.engines.sem.observed.polychorics.likelihood import (
    Between,
    Pair,
    blank_answers,
    of_clusters,
    of_rows,
)
from simstudy.engines.sem.observed.polychorics.rectangles import (
    FOR_BOTH,
    FOR_CORRELATION,
    FOR_FIRST,
    plackett,
)
from simstudy.engines.sem.observed.polychorics.scores import (
    OWN,
    Items,
    Work,
    blank_work,
    collect,
    find_kinds,
    place_items,
    summarise,
)
from simstudy.engines.sem.observed.polychorics.starts import start_item, start_pair
from simstudy.engines.sem.observed.polychorics.tables import Table, tabulate
from simstudy.numerics.compiled import helper, helper_in_place, kernel
from simstudy.numerics.linalg.vectors import assign, fill
from simstudy.numerics.optimise import score_equations
from simstudy.numerics.optimise.score_equations import MAX_EVALUATIONS, Search
from simstudy.numerics.quadrature import Rules

LARGEST_CORRELATION = 0.999
LEAST_VARIANCE = 1e-6
LARGEST_VARIANCE = 100.0  # between clusters, in within variances: an ICC of 0.99
# The last step, in standard errors, at one level and at two. It is taken, and leaves far less.
TOLERANCES = 5e-4, 2e-3
# The scores jump a little where a grid gains a node, and their root may lie in such a jump.
PATIENCE = 20  # evaluations, after which a last step may be ten times as long
NEAR = 0.06  # a step after which the next is likely to be the last
SOLVED, UNSOLVED, SINGULAR = range(3)  # how a fit ends


class Pairs(NamedTuple):
    """The fits to make. Those of lone items write to `Items` instead."""

    items: Ints  # (fits, 2)
    free: Bools  # (fits, 2)
    values: Floats  # (fits, 2)
    influence: Floats  # (fits, levels, units)
    ends: Ints


class Fit(NamedTuple):
    """One of them, of a pair's own parameters or of an item `alone`, with the rows it fills."""

    chosen: Ints  # its two items
    alone: bool
    free: Bools
    estimates: Floats
    influence: Floats


@helper
def fit_of(items: Items, pairs: Pairs, f: int) -> Fit:
    chosen = pairs.items[f]
    if items.categories[chosen[1]] == 1:
        a = chosen[0]
        return Fit(chosen, True, items.free[a], items.values[a], items.influence[a])
    return Fit(chosen, False, pairs.free[f], pairs.values[f], pairs.influence[f])


@helper_in_place
def bound_item(search: Search) -> None:
    """A variance at most triples in a step, since the grid grows with it."""
    search.lower[-1] = LEAST_VARIANCE
    search.upper[-1] = min(3 * search.trial[-1] + 0.5, LARGEST_VARIANCE)


@helper_in_place
def bound_pair(search: Search, within: float, between: float) -> None:
    """`within` and `between` are the products of the SDs. No step goes all the way to 1."""
    search.lower[0] = max(-LARGEST_CORRELATION * within, 0.2 * search.trial[0] - 0.8 * within)
    search.upper[0] = min(LARGEST_CORRELATION * within, 0.2 * search.trial[0] + 0.8 * within)
    search.lower[1] = -LARGEST_CORRELATION * between
    search.upper[1] = LARGEST_CORRELATION * between


@helper_in_place
def start(items: Items, fit: Fit, table: Table, work: Work) -> None:
    """Put both items' parameters into `work`, and start the fit's own."""
    a, c = fit.chosen[0], fit.chosen[1]
    size = items.values.shape[1]
    work.point[0] = work.point[1] = 0.0
    for k in range(size):
        work.point[OWN + k] = items.values[a, k]
        work.point[OWN + size + k] = items.values[c, k]
    if fit.alone:
        start_item(table, items.normal_scores[a], fit.free, fit.estimates, work.effects[0])
        fill(work.effects[1], 0.0)
    else:
        scores = items.normal_scores[a], items.normal_scores[c]
        means = items.effects[a], items.effects[c]
        variances = items.values[a, -1], items.values[c, -1]
        start_pair(table, scores, means, variances, fit.free, fit.estimates, work.effects)


@helper
def solve(
    items: Items, fit: Fit, table: Table, clusters: Ints | None, rules: Rules, work: Work
) -> tuple[bool, UnitScores]:
    """Move the estimates to the maximum. Return whether they got there, and the scores there."""
    chosen, alone, free, estimates, _ = fit
    two = clusters is not None
    shape = items.categories[chosen[0]], items.categories[chosen[1]]
    own = OWN if alone else 0
    scores = blank_scores(len(work.point), len(table.sizes) if two else len(table.entries))
    answers = blank_answers(len(table.entries), len(table.sizes))
    search = score_equations.begin(estimates)
    distance = np.inf
    solved = False
    for evaluation in range(MAX_EVALUATIONS):
        # The scores of the items are dear, so a pair asks for them only near the end.
        slopes = FOR_FIRST if alone else FOR_BOTH if distance < NEAR else FOR_CORRELATION
        assign(work.point[own : own + len(free)], 1.0, search.trial)
        place_items(items, chosen, work)
        pair = Pair(shape, work.edges, work.shifts, plackett(work.point[0], rules, work.rule))
        if clusters is None:
            loglik = of_rows(pair, table, slopes, work.corners, work.cells, answers)
        else:
            between = Between(work.variances, work.point[-1], work.point[1], work.effects)
            loglik = of_clusters(pair, between, table, slopes, rules, work.corners, answers)
        collect(items, pair, table, answers, slopes, two, scores.values)
        summarise(scores, own, free, search)
        if alone:
            bound_item(search)
        else:
            variances = items.values[chosen[0], -1] * items.values[chosen[1], -1]
            bound_pair(search, 1.0, math.sqrt(variances))
        distance = score_equations.advance(search, loglik)
        tolerance = (TOLERANCES[1] if two else TOLERANCES[0]) * (10 if evaluation > PATIENCE else 1)
        solved = distance < tolerance and slopes != FOR_CORRELATION
        if solved or not distance >= 0:
            break
    assign(estimates, 1.0, search.trial)
    if alone:
        assign(items.effects[chosen[0]], 1.0, answers.effects)
    return solved, scores


@helper
def conclude(items: Items, fit: Fit, scores: UnitScores, kind_of_unit: Ints) -> int:
    """Write the units' influence on a fit that is solved, and return how it ends."""
    held = 0 if fit.alone else items.values.shape[1]
    given = items.influence[fit.chosen[0], :held], items.influence[fit.chosen[1], :held]
    definite = write_influence(scores, OWN if fit.alone else 0, kind_of_unit, given, fit.influence)
    return SOLVED if definite else SINGULAR


@kernel
def fit_ordinal(items: Items, pairs: Pairs, clusters: Ints | None, rules: Rules) -> None:
    """Make the fits of `pairs`, in order. `clusters` are the bounds of their rows."""
    if clusters is None:
        bounds = np.zeros(2, np.int64)
        bounds[1] = items.codes.shape[1]
    else:
        bounds = clusters
    work = blank_work(items, len(bounds) - 1)
    kind_of_unit = np.empty(items.influence.shape[2], np.int64)
    for f in range(len(pairs.items)):
        fit = fit_of(items, pairs, f)
        a, c = fit.chosen[0], fit.chosen[1]
        shape = items.categories[a], items.categories[c]
        table = tabulate(items.codes[a], items.codes[c], shape, bounds, items.by_row)
        if len(table.entries) == 0:
            continue
        start(items, fit, table, work)
        solved, scores = solve(items, fit, table, clusters, rules, work)
        pairs.ends[f] = UNSOLVED
        if solved:
            find_kinds(table, clusters is not None, kind_of_unit)
            pairs.ends[f] = conclude(items, fit, scores, kind_of_unit)
