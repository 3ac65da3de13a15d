"""From the parameters of one or two ordinal items to their likelihood, and back to their scores.

An item's parameters are its thresholds, its slopes and last its between variance. A pair's are the
within correlation, the between covariance, and then those of its two items.
Derivation: docs/methods/ordinal.md, "Cells" and "The integral".
"""

from typing import Any, NamedTuple

import numpy as np

from simstudy.core import Bools, Floats, Ints
from simstudy.engines.sem.observed.polychorics import rectangles
from simstudy.engines.sem.observed.polychorics.influence import UnitScores, product
from simstudy.engines.sem.observed.polychorics.likelihood import Answers, Pair
from simstudy.engines.sem.observed.polychorics.rectangles import FAR, Corners
from simstudy.engines.sem.observed.polychorics.tables import Codes, Table
from simstudy.numerics.compiled import helper, helper_in_place
from simstudy.numerics.linalg.vectors import fill
from simstudy.numerics.optimise.score_equations import Search
from simstudy.numerics.quadrature import MOST_LEGENDRE
from simstudy.numerics.simd.lanes import Lanes, unfilled

OWN = 2  # a pair's own parameters


class Items(NamedTuple):
    """The items of one data set. After them comes a partner for lone items, of one category."""

    codes: Codes  # (items + 1, rows)
    categories: Ints  # those that occur
    normal_scores: Floats  # (items + 1, categories), the mean of a standard normal in each
    covariates: Floats  # (covariates, rows), centred
    by_row: bool  # whether any of them varies in a cluster
    free: Bools  # (items + 1, parameters)
    values: Floats  # of the parameters: the start, and then the estimates
    influence: Floats  # (items + 1, parameters, units)
    effects: Floats  # (items + 1, clusters), each cluster's posterior mean


class Work(NamedTuple):
    """Memory that all fits of a data set use in turn."""

    point: Floats  # a pair's parameters, which the caller sets
    effects: Floats  # (2, clusters), where its own rows put each cluster; also set by the caller
    edges: Floats
    shifts: Floats
    variances: Floats
    rule: Floats
    corners: Corners
    cells: Lanes


@helper
def blank_work(items: Items, clusters: int) -> Work:
    most = items.normal_scores.shape[1]
    return Work(
        np.zeros(OWN + 2 * items.values.shape[1]),
        np.zeros((2, clusters)),
        np.empty((2, most + 1)),
        np.empty((2, items.codes.shape[1] if len(items.covariates) else 0)),
        np.empty(clusters),
        np.empty((3, MOST_LEGENDRE)),
        rectangles.blank_corners(most),
        unfilled(rectangles.LOG + 1, 1),
    )


@helper_in_place
def predicted(items: Items, values: Floats, row: int) -> float:
    """Return what the covariates add to the item that has these parameters."""
    out = 0.0
    for x in range(len(items.covariates)):
        out += values[len(values) - 1 - len(items.covariates) + x] * items.covariates[x, row]
    return out


@helper_in_place
def place_items(items: Items, chosen: Ints, work: Work) -> None:
    """Write the two items' edges and shifts, and the first one's variance, at `work.point`."""
    size = items.values.shape[1]
    point = work.point
    edges = work.edges
    shifts = work.shifts
    fill(work.variances, point[OWN + size - 1])
    for side in range(2):
        own = point[OWN + side * size : OWN + (side + 1) * size]
        categories = items.categories[chosen[side]]
        edges[side, 0] = -FAR
        edges[side, categories] = FAR
        for k in range(1, categories):
            edges[side, k] = own[k - 1]
        for row in range(shifts.shape[1]):
            shifts[side, row] = predicted(items, own, row)


@helper_in_place
def collect(
    items: Items, pair: Pair, table: Table, answers: Answers, slopes: int, two: bool, out: Floats
) -> None:
    """Sum the entries' slopes into the scores `out` of clusters, or at one level of entries."""
    size = items.values.shape[1]
    for k in range(OWN + slopes // 2 * size):
        fill(out[k], 0.0)
    for j in range(len(table.sizes)):
        for e in range(np.uint64(table.bounds[j]), np.uint64(table.bounds[j + 1])):
            entry = table.entries[e]
            t: Any = np.uint64(j) if two else e
            count = entry.count
            out[0, t] += count * answers.slopes[rectangles.BY_CORRELATION, e]
            for side in range(slopes // 2):
                first = OWN + side * size
                category = np.int64(entry.second if side else entry.first)
                lower = count * answers.slopes[rectangles.BY_FIRST_LOWER + 2 * side, e]
                upper = count * answers.slopes[rectangles.BY_FIRST_UPPER + 2 * side, e]
                if category > 0:
                    out[first + category - 1, t] += lower
                if category < pair.shape[side] - 1:
                    out[first + category, t] += upper
                for x in range(len(items.covariates)):
                    slope = first + size - 1 - len(items.covariates) + x
                    out[slope, t] -= (lower + upper) * items.covariates[x, entry.row]
        for side in range(1 + slopes // 2 if two else 0):
            out[OWN - 1 + side * size, j] = answers.between[j, side]


@helper_in_place
def summarise(scores: UnitScores, own: int, free: Bools, search: Search) -> None:
    """Blank the scores of what is not free, and give the search their sums and their products."""
    kinds = len(scores.weights) - 1
    for k in range(len(free)):
        search.score[k] = 0.0
        for t in range(kinds):
            if not free[k]:
                scores.values[own + k, t] = 0.0
            search.score[k] += scores.weights[t] * scores.values[own + k, t]
        for m in range(k + 1):
            search.outer[k, m] = search.outer[m, k] = product(scores, own + k, own + m)


@helper_in_place
def find_kinds(table: Table, two: bool, out: Ints) -> None:
    """Say which of the scores each unit has."""
    for unit in range(len(out)):
        out[unit] = unit if two else len(table.entries)
    for e in range(0 if two else len(table.entries)):
        out[table.entries[e].row] = e
