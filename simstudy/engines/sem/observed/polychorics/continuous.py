"""The first two stages for continuous items: each alone, in pairs, and with an ordinal item.

Derivation: docs/methods/ordinal.md, "Continuous items".
"""

import math

import numpy as np

from simstudy.core import Bools, Floats, Ints
from simstudy.engines.sem.observed.polychorics import probit
from simstudy.engines.sem.observed.polychorics.influence import UnitScores, blank_scores
from simstudy.engines.sem.observed.polychorics.normal import (
    BETWEEN,
    MEAN,
    WITHIN,
    Rows,
    normal,
    put_means,
    put_residuals,
    rows_of,
)
from simstudy.engines.sem.observed.polychorics.polyserial import polyserial, table_of
from simstudy.engines.sem.observed.polychorics.probit import Fit, Pairs
from simstudy.engines.sem.observed.polychorics.scores import OWN, Items, summarise
from simstudy.numerics.compiled import helper, helper_in_place, kernel
from simstudy.numerics.linalg.dense import cholesky, solve_cholesky
from simstudy.numerics.linalg.vectors import assign, dot
from simstudy.numerics.optimise import score_equations
from simstudy.numerics.optimise.score_equations import MAX_EVALUATIONS
from simstudy.numerics.quadrature import Rules


@helper_in_place
def within_product(rows: Rows, side: int, other: int) -> float:
    """Return the sum of products of two sides' residuals, about their units' means."""
    out = dot(rows.residuals[side], rows.residuals[other])
    for j in range(len(rows.units)):
        out -= (rows.bounds[j + 1] - rows.bounds[j]) * rows.means[side, j] * rows.means[other, j]
    return out


@helper
def start_item(items: Items, a: int, column: Floats, rows: Rows) -> bool:
    """Start from the regression on the covariates. Say whether that leaves any variance."""
    values = items.values[a]
    free = items.free[a]
    count = len(items.covariates)
    slopes = len(values) - 1 - count
    design = np.empty((count + 1, len(rows.used)))  # the constant comes last
    for n, row in enumerate(rows.used):
        rows.residuals[0, n] = column[row]
        design[count, n] = 1.0
        for x in range(count):
            design[x, n] = items.covariates[x, row] * free[slopes + x]
    products = np.empty((count + 1, count + 1))
    coefficients = np.empty(count + 1)
    for x in range(count + 1):
        coefficients[x] = dot(design[x], rows.residuals[0])
        for k in range(x + 1):
            products[x, k] = dot(design[x], design[k]) or 1.0 * (k == x)
    if not cholesky(products) > 0:
        return False
    solve_cholesky(products, coefficients)
    values[MEAN] = coefficients[count]
    for x in range(count):
        values[slopes + x] = coefficients[x]

    put_residuals(items, column, values, rows, 0)
    variance = dot(rows.residuals[0], rows.residuals[0]) / len(rows.used)
    values[WITHIN] = variance * free[WITHIN]
    values[BETWEEN] = variance * free[BETWEEN]
    if free[WITHIN] and free[BETWEEN]:
        df = max(len(rows.used) - len(rows.units), 1)
        values[WITHIN] = max(within_product(rows, 0, 0) / df, 1e-9)
        values[BETWEEN] = max(variance - values[WITHIN], 0.01 * variance)
    return variance > 1e-12


@helper_in_place
def start_correlation(first: float, cross: float, second: float) -> float:
    return min(max(cross / math.sqrt(max(first * second, 1e-300)), -0.9), 0.9)


@helper_in_place
def start_pair(rows: Rows, sds: tuple[float, float], free: Bools, out: Floats) -> None:
    """Start from the correlations of the residuals. `sds` are each level's products of SDs."""
    means = rows.means
    between = within = start_correlation(
        dot(means[0], means[0]), dot(means[0], means[1]), dot(means[1], means[1])
    )
    if len(rows.used) > len(rows.units):
        within = start_correlation(
            within_product(rows, 0, 0), within_product(rows, 0, 1), within_product(rows, 1, 1)
        )
    out[0] = free[0] * sds[0] * within
    out[1] = free[1] * sds[1] * between


@helper
def solve(
    items: Items, fit: Fit, columns: Floats, rows: Rows, clusters: Ints | None, rules: Rules
) -> tuple[bool, UnitScores]:
    """Move the estimates to the maximum. Return whether they got there, and the scores there."""
    chosen, alone, free, estimates, _ = fit
    a, c = chosen[0], chosen[1]
    size = items.values.shape[1]
    scores = blank_scores(OWN + 2 * size, len(rows.units))
    ordinal = items.categories[a] > 0
    own = OWN if alone else 0
    point = np.zeros(OWN + 2 * size)
    assign(point[OWN : OWN + size], 1.0 * (not ordinal), items.values[a])
    assign(point[OWN + size :], 1.0, items.values[c])
    of_continuous = np.empty(scores.values.shape)
    table = table_of(items, a, rows, clusters)
    within = math.sqrt((1.0 if ordinal else items.values[a, WITHIN]) * items.values[c, WITHIN])
    between = math.sqrt(items.values[a, BETWEEN] * items.values[c, BETWEEN])
    if not alone:
        put_residuals(items, columns[c], items.values[c], rows, 1)
        if ordinal:
            normal(items, point, rows, of_continuous)
            for n, row in enumerate(rows.used):
                rows.residuals[0, n] = items.normal_scores[a, items.codes[a, row]]
            put_means(rows, 0)
        else:
            put_residuals(items, columns[a], items.values[a], rows, 0)
        start_pair(rows, (within, between), free, estimates)

    search = score_equations.begin(estimates)
    for _ in range(MAX_EVALUATIONS):
        assign(point[own : own + len(free)], 1.0, search.trial)
        if alone:
            put_residuals(items, columns[a], search.trial, rows, 0)
            search.lower[WITHIN] = 0.2 * search.trial[WITHIN]
            search.lower[BETWEEN] = probit.LEAST_VARIANCE
        else:
            probit.bound_pair(search, within, between)
        if ordinal:
            loglik = polyserial(
                items, chosen, point, rows, table, of_continuous, clusters, rules, scores.values
            )
        else:
            loglik = normal(items, point, rows, scores.values)
        summarise(scores, own, free, search)
        if score_equations.advance(search, loglik) < probit.TOLERANCES[0]:
            assign(estimates, 1.0, search.trial)
            return True, scores
    return False, scores


@kernel
def fit_continuous(
    items: Items, pairs: Pairs, columns: Floats, clusters: Ints | None, rules: Rules
) -> None:
    """Make the fits of `pairs`: of continuous items alone, or of pairs whose second item is one.

    `columns` (items + 1, rows) has the values of the continuous items, and zeros for the others.
    """
    kind_of_unit = np.empty(items.influence.shape[2], np.int64)
    for f in range(len(pairs.items)):
        fit = probit.fit_of(items, pairs, f)
        rows = rows_of(items, fit.chosen, columns, clusters)
        kinds = len(rows.units)
        if kinds == 0:
            continue
        pairs.ends[f] = probit.SINGULAR
        if fit.alone and not start_item(items, fit.chosen[0], columns[fit.chosen[0]], rows):
            continue
        solved, scores = solve(items, fit, columns, rows, clusters, rules)
        pairs.ends[f] = probit.UNSOLVED
        if solved:
            for unit in range(len(kind_of_unit)):
                kind_of_unit[unit] = kinds
            for j, unit in enumerate(rows.units):
                kind_of_unit[unit] = j
            pairs.ends[f] = probit.conclude(items, fit, scores, kind_of_unit)
