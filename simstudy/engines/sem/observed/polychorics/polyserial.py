"""The likelihood of an ordinal and a continuous item, with its units' scores.

It is the continuous item's density, times the ordinal item's probability given it.
Derivation: docs/methods/ordinal.md, "Continuous items".
"""

import math
from typing import NamedTuple

import numpy as np

from simstudy.core import Floats, Ints
from simstudy.engines.sem.observed.polychorics import rectangles
from simstudy.engines.sem.observed.polychorics.likelihood import (
    Answers,
    Between,
    Pair,
    blank_answers,
    of_clusters,
    of_rows,
)
from simstudy.engines.sem.observed.polychorics.normal import (
    BETWEEN,
    MEAN,
    WITHIN,
    Rows,
    add_to_slopes,
)
from simstudy.engines.sem.observed.polychorics.rectangles import FAR, FOR_FIRST
from simstudy.engines.sem.observed.polychorics.scores import OWN, Items, predicted
from simstudy.engines.sem.observed.polychorics.tables import Table, tabulate
from simstudy.numerics.compiled import helper, helper_in_place
from simstudy.numerics.linalg.vectors import assign
from simstudy.numerics.quadrature import MOST_LEGENDRE, Rules
from simstudy.numerics.simd.lanes import unfilled


class Given(NamedTuple):
    """The ordinal item given the continuous one, in units of the residual SD that is left."""

    slope: float  # on the continuous item's residuals
    sd: float
    gains: Floats  # of each unit's effect, on its mean residual
    pair: Pair
    between: Between


@helper
def table_of(items: Items, a: int, rows: Rows, clusters: Ints | None) -> Table:
    """Return an entry for each row that is used, in their order."""
    codes = np.empty(len(rows.used), np.int8)
    for n, row in enumerate(rows.used):
        codes[n] = items.codes[a, row]
    bounds = rows.bounds
    if clusters is None:
        bounds = np.zeros(2, np.int64)
        bounds[1] = len(codes)
    return tabulate(codes, np.zeros(len(codes), np.int8), (items.categories[a], 1), bounds, True)


@helper
def given_continuous(
    items: Items, chosen: Ints, at: Floats, rows: Rows, clusters: Ints | None, rules: Rules
) -> Given:
    """`at` has the within and the between covariance."""
    a = chosen[0]
    first = items.values[a]
    w = items.values[chosen[1], WITHIN]
    b = items.values[chosen[1], BETWEEN]
    slope = at[0] / w if w else 0.0
    sd = math.sqrt(1 - at[0] * slope)
    categories = items.categories[a]
    edges = np.empty((2, categories + 1))
    edges[0, 0] = edges[1, 0] = -FAR
    edges[0, categories] = edges[1, 1] = FAR
    for k in range(1, categories):
        edges[0, k] = first[k - 1] / sd
    shifts = np.zeros((2, len(rows.used)))
    gains = np.empty(len(rows.units))
    variances = np.empty(len(rows.units))
    effects = np.zeros((2, len(rows.units)))
    # What is left of the cluster's effect, u1 - slope u2, is normal given the continuous item.
    shared = at[1] - slope * b
    for j in range(len(rows.units)):
        mean = rows.means[1, j]
        gains[j] = gain = shared / (b + w / (rows.bounds[j + 1] - rows.bounds[j]))
        variances[j] = (first[BETWEEN] - 2 * slope * at[1] + slope**2 * b - gain * shared) / sd**2
        if clusters is not None:
            effects[0, j] = (items.effects[a, rows.units[j]] - (slope + gain) * mean) / sd
        for n in range(rows.bounds[j], rows.bounds[j + 1]):
            fixed = predicted(items, first, rows.used[n])
            shifts[0, n] = (fixed + slope * rows.residuals[1, n] + gain * mean) / sd
    rule = rectangles.plackett(0.0, rules, np.empty((3, MOST_LEGENDRE)))
    pair = Pair((categories, 1), edges, shifts, rule)
    return Given(slope, sd, gains, pair, Between(variances, 1.0, 0.0, effects))


@helper_in_place
def add_scores(
    items: Items,
    chosen: Ints,
    at: Floats,
    rows: Rows,
    given: Given,
    answers: Answers,
    out: Floats,
) -> None:
    """Follow the slopes by the rows' edges and the units' variances back to the parameters."""
    size = items.values.shape[1]
    ordinal = out[OWN : OWN + size]
    continuous = out[OWN + size :]
    w = items.values[chosen[1], WITHIN]
    b = items.values[chosen[1], BETWEEN]
    precision = 1 / w if w else 0.0
    slope = given.slope
    sd = given.sd
    edges = given.pair.edges
    for j in range(len(rows.units)):
        count = rows.bounds[j + 1] - rows.bounds[j]
        gain = given.gains[j]
        by_variance = answers.between[j, 1] / sd**2
        by_sd = -2 * by_variance * given.between.first[j] * sd
        by_slope = 2 * by_variance * (slope * b - at[1])
        by_centre = 0.0
        for n in range(rows.bounds[j], rows.bounds[j + 1]):
            row = rows.used[n]
            code = items.codes[chosen[0], row]
            lower = answers.slopes[rectangles.BY_FIRST_LOWER, n] / sd
            upper = answers.slopes[rectangles.BY_FIRST_UPPER, n] / sd
            by_shift = -(lower + upper)
            by_sd -= lower * edges[0, code] + upper * edges[0, code + 1]
            by_sd -= by_shift * given.pair.shifts[0, n]
            by_slope += by_shift * rows.residuals[1, n]
            by_centre += by_shift
            if code > 0:
                ordinal[code - 1, j] += lower
            if code < given.pair.shape[0] - 1:
                ordinal[code, j] += upper
            add_to_slopes(items, row, by_shift, ordinal, j)
            add_to_slopes(items, row, -by_shift * slope, continuous, j)
        for n in range(rows.bounds[j], rows.bounds[j + 1]):
            add_to_slopes(items, rows.used[n], -by_centre * gain / count, continuous, j)
        by_gain = by_centre * rows.means[1, j] / (b + w / count)
        by_shared = by_gain - 2 * by_variance * gain
        by_of_mean = by_variance * gain**2 - by_gain * gain  # by the variance of the unit's mean
        by_slope -= by_shared * b + by_sd * at[0] / (2 * sd)
        out[0, j] = by_slope * precision - by_sd * slope / (2 * sd)
        out[1, j] = by_shared - 2 * slope * by_variance
        ordinal[BETWEEN, j] = by_variance
        continuous[MEAN, j] -= by_centre * (slope + gain)
        continuous[WITHIN, j] += by_of_mean / count - by_slope * slope * precision
        continuous[BETWEEN, j] += by_variance * slope**2 - by_shared * slope + by_of_mean


@helper
def polyserial(
    items: Items,
    chosen: Ints,
    at: Floats,
    rows: Rows,
    table: Table,
    alone: Floats,
    clusters: Ints | None,
    rules: Rules,
    out: Floats,
) -> float:
    """Return the log-likelihood but for the continuous item's own, whose scores `alone` has."""
    given = given_continuous(items, chosen, at, rows, clusters, rules)
    work = rectangles.blank_corners(1)
    answers = blank_answers(len(rows.used), len(rows.units))
    if clusters is None:
        cells = unfilled(rectangles.LOG + 1, 1)
        loglik = of_rows(given.pair, table, FOR_FIRST, work, cells, answers)
    else:
        loglik = of_clusters(given.pair, given.between, table, FOR_FIRST, rules, work, answers)
    for k in range(len(out)):
        assign(out[k], 1.0, alone[k])
    add_scores(items, chosen, at, rows, given, answers, out)
    return loglik
