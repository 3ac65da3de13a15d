"""The first two stages at one level without covariates, where a pair is one contingency table.

Thresholds and their influence then have a closed form, and a pair's table has the same corners at
every step. This gives what `probit` would, in a third of the time, and compiles none of it.
Derivation: docs/methods/ordinal.md, "Cells".
"""

import math
from typing import NamedTuple

import numpy as np

from simstudy.core import Floats
from simstudy.engines.sem.observed.polychorics import probit
from simstudy.engines.sem.observed.polychorics.probit import Pairs
from simstudy.engines.sem.observed.polychorics.rectangles import (
    FLOOR,
    Plackett,
    at_corner,
    plackett,
)
from simstudy.engines.sem.observed.polychorics.scores import Items
from simstudy.engines.sem.observed.polychorics.starts import polychoric_guess
from simstudy.numerics.compiled import helper, helper_in_place, kernel
from simstudy.numerics.linalg.vectors import fill
from simstudy.numerics.optimise import score_equations
from simstudy.numerics.quadrature import MOST_LEGENDRE, Rules
from simstudy.numerics.simd import lanes
from simstudy.numerics.simd.lanes import WIDTH, Lanes, splat
from simstudy.numerics.simd.special import log, maximum, signed_tail, step, total

FIRST, SECOND, INTEGRAL, DENSITY, FIRST_BELOW, SECOND_BELOW = range(6)  # of an inner corner
COUNT, WEIGHT, PROBABILITY, SCORE = range(4)  # of a cell. Its weight is the count that is fitted.


class Margins(NamedTuple):
    """Of each item. Category c stands at c + 1, after those who lack the item."""

    shares: Floats  # (items, categories + 1)
    densities: Floats  # (items, thresholds), at the thresholds
    influence: Floats  # (items, thresholds, categories + 1)


class Contingency(NamedTuple):
    """One pair's table. Corners and cells are numbered by rows."""

    corners: Lanes  # (6, vectors)
    cells: Lanes  # (4, vectors)
    counts: Floats  # (categories + 1, categories + 1), with the missing first
    padded: Floats  # (2, categories + 1, categories + 1): the corners, within a rim of zeros


@helper_in_place
def get(array: Lanes, kind: int, number: int) -> float:
    return lanes.get(array, kind * array.shape[1], number)


@helper_in_place
def put(array: Lanes, kind: int, number: int, value: float) -> None:
    lanes.put(array, kind * array.shape[1], number, value)


@helper
def margins_of(items: Items) -> Margins:
    """Also write the rows' influence on the thresholds."""
    count, most = items.normal_scores.shape
    out = Margins(
        np.zeros((count, most + 1)), np.zeros((count, most)), np.zeros((count, most, most + 1))
    )
    for i in range(count):
        codes = items.codes[i]
        observed = 0
        for code in codes:
            observed += code >= 0
        below = 0.0
        for k in range(items.categories[i]):
            inner = k < items.categories[i] - 1
            share = 0.5 * math.erfc(-items.values[i, k] / math.sqrt(2)) if inner else 1.0
            out.shares[i, k + 1] = share - below
            below = share
            if inner:
                out.densities[i, k] = math.exp(-(items.values[i, k] ** 2) / 2) / math.sqrt(
                    2 * math.pi
                )
                unit = 1 / (observed * out.densities[i, k])
                for c in range(items.categories[i]):
                    out.influence[i, k, c + 1] = ((c <= k) - share) * unit
                own = items.influence[i, k]
                for row in range(len(codes)):
                    own[row] = ((codes[row] <= k) - share) * unit if codes[row] >= 0 else 0.0
    return out


@helper_in_place
def lay_out(items: Items, a: int, c: int, table: Contingency) -> float:
    """Fill a pair's corners and cells from its counts. Return a start, or NaN without any rows."""
    rows = items.categories[a]
    columns = items.categories[c]
    for i in range(rows + 1):
        for j in range(columns + 1):
            table.padded[0, i, j] = table.padded[1, i, j] = 0.0
    for i in range(rows - 1):
        for j in range(columns - 1):
            put(table.corners, FIRST, i * (columns - 1) + j, items.values[a, i])
            put(table.corners, SECOND, i * (columns - 1) + j, items.values[c, j])
    for kind in (COUNT, WEIGHT):
        table.cells[kind, (rows * columns - 1) // WIDTH] = splat(0.0)
    size = first = second = product = 0.0
    empty = 0
    diagonal = 0.0
    for i in range(rows):
        for j in range(columns):
            count = table.counts[i + 1, j + 1]
            put(table.cells, COUNT, i * columns + j, count)
            put(table.cells, WEIGHT, i * columns + j, count)
            size += count
            first += count * items.normal_scores[a, i] ** 2
            second += count * items.normal_scores[c, j] ** 2
            product += count * items.normal_scores[a, i] * items.normal_scores[c, j]
            empty += count == 0
            diagonal += (count == 0) * (0.5 if i == j else -0.5)
    for cell in range(4 if rows == 2 and columns == 2 and empty == 1 else 0):
        moved = diagonal if cell == 0 or cell == 3 else -diagonal  # half a row into the empty cell
        put(table.cells, WEIGHT, cell, get(table.cells, COUNT, cell) + moved)
    if size == 0:
        return math.nan
    return polychoric_guess(product / math.sqrt(first * second), first / size, second / size)


@helper_in_place
def evaluate(
    shares: tuple[Floats, Floats], rule: Plackett, table: Contingency, kind: int
) -> tuple[float, float, float]:
    """Return the sums of ln P, its slope and that squared, over the cells' counts or weights.

    `shares` are those of the two items' categories.
    """
    first, second = shares
    rows = len(first)
    columns = len(second)
    corners = table.corners
    for v in range(((rows - 1) * (columns - 1) + WIDTH - 1) // WIDTH):
        corners[INTEGRAL, v], corners[DENSITY, v] = at_corner(
            corners[FIRST, v], corners[SECOND, v], rule
        )
    f = table.padded[0]
    d = table.padded[1]
    for i in range(rows - 1):
        for j in range(columns - 1):
            f[i + 1, j + 1] = get(corners, INTEGRAL, i * (columns - 1) + j)
            d[i + 1, j + 1] = get(corners, DENSITY, i * (columns - 1) + j)
    vectors = (rows * columns + WIDTH - 1) // WIDTH
    table.cells[PROBABILITY, vectors - 1] = table.cells[SCORE, vectors - 1] = splat(0.0)
    for i in range(np.uint64(rows)):
        for j in range(np.uint64(columns)):
            excess = (f[i + 1, j + 1] - f[i, j + 1]) - (f[i + 1, j] - f[i, j])
            slope = (d[i + 1, j + 1] - d[i, j + 1]) - (d[i + 1, j] - d[i, j])
            put(table.cells, PROBABILITY, i * columns + j, first[i] * second[j] + excess)
            put(table.cells, SCORE, i * columns + j, slope)
    loglik = gradient = outer = splat(0.0)
    for v in range(vectors):
        probability = maximum(table.cells[PROBABILITY, v], 0.0) + FLOOR
        score = table.cells[SCORE, v] / probability
        table.cells[PROBABILITY, v] = probability
        table.cells[SCORE, v] = score
        loglik += table.cells[kind, v] * log(probability)
        gradient += table.cells[kind, v] * score
        outer += table.cells[kind, v] * score * score
    return total(loglik), total(gradient), total(outer)


@helper_in_place
def to_influence(
    items: Items, a: int, c: int, margins: Margins, rho: float, outer: float, table: Contingency
) -> None:
    """Replace the counts by what a row of each cell adds to the error of the correlation."""
    rows = items.categories[a]
    columns = items.categories[c]
    corners = table.corners
    inverse_sd = 1 / math.sqrt(1 - rho**2)
    for v in range(((rows - 1) * (columns - 1) + WIDTH - 1) // WIDTH):
        for given, other, kind in ((FIRST, SECOND, SECOND_BELOW), (SECOND, FIRST, FIRST_BELOW)):
            z = (corners[other, v] - rho * corners[given, v]) * inverse_sd
            corners[kind, v] = step(z) - signed_tail(z)
    pulls = table.padded[0]  # count x score / P
    for i in range(rows + 1):
        for j in range(columns + 1):
            cell = (i - 1) * columns + j - 1
            score = get(table.cells, SCORE, cell) / outer if i and j else 0.0
            pulls[i, j] = table.counts[i, j] * score / get(table.cells, PROBABILITY, max(cell, 0))
            table.counts[i, j] = score
    for k in range(rows - 1):  # a threshold moves mass between the cells beside it
        slope = below = 0.0
        for j in range(columns):
            up_to = get(corners, SECOND_BELOW, k * (columns - 1) + j) if j < columns - 1 else 1.0
            slope += (up_to - below) * (pulls[k + 1, j + 1] - pulls[k + 2, j + 1])
            below = up_to
        for i in range(1, rows + 1):
            own = slope * margins.densities[a, k] * margins.influence[a, k, i]
            for j in range(columns + 1):
                table.counts[i, j] -= own
    for k in range(columns - 1):
        slope = below = 0.0
        for i in range(rows):
            up_to = get(corners, FIRST_BELOW, i * (columns - 1) + k) if i < rows - 1 else 1.0
            slope += (up_to - below) * (pulls[i + 1, k + 1] - pulls[i + 1, k + 2])
            below = up_to
        for j in range(1, columns + 1):
            own = slope * margins.densities[c, k] * margins.influence[c, k, j]
            for i in range(rows + 1):
                table.counts[i, j] -= own


@kernel
def fit_tables(items: Items, pairs: Pairs, rules: Rules) -> None:
    """Write the influence on the thresholds in `items.values`, and fit the `pairs`."""
    margins = margins_of(items)
    most = items.normal_scores.shape[1]
    vectors = most * most // WIDTH + 1
    counts = np.zeros((most + 1) ** 2)
    table = Contingency(
        lanes.matrix(6, vectors),
        lanes.matrix(4, vectors),
        counts.reshape(most + 1, most + 1),
        np.zeros((2, most + 1, most + 1)),
    )
    cell_of_row = np.empty(items.codes.shape[1], np.uint16)
    memory = np.empty((3, MOST_LEGENDRE))
    search = score_equations.begin(np.zeros(2))  # the second, a between covariance, has no scores
    for f in range(len(pairs.items)):
        a = pairs.items[f, 0]
        c = pairs.items[f, 1]
        first = items.codes[a]
        second = items.codes[c]
        fill(counts, 0.0)
        for row in range(len(cell_of_row)):
            cell_of_row[row] = (first[row] + 1) * (most + 1) + second[row] + 1
        for own in cell_of_row:
            counts[own] += 1.0
        search.trial[0] = lay_out(items, a, c, table)
        search.loglik[0] = -np.inf
        if math.isnan(search.trial[0]):
            continue
        shares = (
            margins.shares[a, 1 : items.categories[a] + 1],
            margins.shares[c, 1 : items.categories[c] + 1],
        )
        pairs.ends[f] = probit.UNSOLVED
        for _ in range(score_equations.MAX_EVALUATIONS):
            kind = COUNT if pairs.ends[f] == probit.SOLVED else WEIGHT
            rule = plackett(search.trial[0], rules, memory)
            loglik, search.score[0], search.outer[0, 0] = evaluate(shares, rule, table, kind)
            if kind == COUNT:  # the scores of the real rows, at the halved table's fit
                break
            probit.bound_pair(search, 1.0, 0.0)
            if score_equations.advance(search, loglik) < probit.TOLERANCES[0]:
                pairs.ends[f] = probit.SOLVED
                if get(table.cells, WEIGHT, 0) == get(table.cells, COUNT, 0):
                    break
        pairs.values[f, 0] = search.trial[0]
        to_influence(items, a, c, margins, rule.correlation, search.outer[0, 0] or 1.0, table)
        out = pairs.influence[f, 0]
        for row in range(len(cell_of_row)):
            out[row] = counts[cell_of_row[row]]
