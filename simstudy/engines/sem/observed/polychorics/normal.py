"""The normal likelihoods of continuous items, alone and in pairs, with their units' scores.

A continuous item has its mean and its within variance where an ordinal one has thresholds. An item
of level 2 only has no within variance. Parameters and scores are laid out as a pair's are in
`scores`, and an item alone has a partner whose values and parameters are all zero.
Derivation: docs/methods/ordinal.md, "Continuous items".
"""

import math
from typing import NamedTuple

import numpy as np

from simstudy.core import Floats, Ints
from simstudy.engines.sem.observed.polychorics.scores import OWN, Items, predicted
from simstudy.numerics.compiled import helper, helper_in_place
from simstudy.numerics.linalg.vectors import fill

MEAN, WITHIN, BETWEEN = 0, 1, -1  # among an item's parameters


class Rows(NamedTuple):
    """The rows that a likelihood uses, by unit: a cluster, or at one level a single row."""

    used: Ints
    bounds: Ints  # unit j has used[bounds[j]:bounds[j + 1]]
    units: Ints  # their places among all units
    residuals: Floats  # (2, used), of the two items
    means: Floats  # (2, units), of those


class Symmetric(NamedTuple):
    """A 2 x 2 matrix."""

    first: float
    cross: float
    second: float


@helper
def rows_of(items: Items, chosen: Ints, columns: Floats, clusters: Ints | None) -> Rows:
    """`columns` has the values of the continuous items, and zeros for the others."""
    count = columns.shape[1]
    used = np.empty(count, np.int64)
    bounds = np.zeros(count + 1, np.int64)
    units = np.empty(count, np.int64)
    a = chosen[0]
    c = chosen[1]
    n = j = 0
    for unit in range(count if clusters is None else len(clusters) - 1):
        start, end = (unit, unit + 1) if clusters is None else (clusters[unit], clusters[unit + 1])
        for row in range(start, end):
            if items.codes[a, row] >= 0 and not math.isnan(columns[a, row] + columns[c, row]):
                used[n] = row
                n += 1
        if n > bounds[j]:
            units[j] = unit
            j += 1
            bounds[j] = n
    return Rows(used[:n], bounds[: j + 1], units[:j], np.zeros((2, n)), np.zeros((2, j)))


@helper_in_place
def put_means(rows: Rows, side: int) -> None:
    for j in range(len(rows.units)):
        total = 0.0
        for n in range(rows.bounds[j], rows.bounds[j + 1]):
            total += rows.residuals[side, n]
        rows.means[side, j] = total / (rows.bounds[j + 1] - rows.bounds[j])


@helper_in_place
def put_residuals(items: Items, column: Floats, values: Floats, rows: Rows, side: int) -> None:
    for n, row in enumerate(rows.used):
        rows.residuals[side, n] = column[row] - values[MEAN] - predicted(items, values, row)
    put_means(rows, side)


@helper_in_place
def add_to_slopes(items: Items, row: int, by_mean: float, scores: Floats, j: int) -> None:
    """Add to one item's `scores` of unit j what follows from the slope by a row's mean."""
    for x in range(len(items.covariates)):
        scores[len(scores) - 1 - len(items.covariates) + x, j] += by_mean * items.covariates[x, row]


@helper_in_place
def inverse_of(first: float, cross: float, second: float) -> tuple[Symmetric, float]:
    """Return the inverse and the log-determinant, leaving out an item that has no variance."""
    determinant = (first or 1.0) * (second or 1.0) - cross**2
    inverse = Symmetric(
        (first > 0) * (second or 1.0) / determinant,
        -cross / determinant,
        (second > 0) * (first or 1.0) / determinant,
    )
    return inverse, math.log(determinant)


@helper_in_place
def times(matrix: Symmetric, first: float, second: float) -> tuple[float, float]:
    return (
        matrix.first * first + matrix.cross * second,
        matrix.cross * first + matrix.second * second,
    )


@helper_in_place
def normal(items: Items, point: Floats, rows: Rows, out: Floats) -> float:
    """Return the log-likelihood of the rows' residuals, and write the units' scores."""
    size = items.values.shape[1]
    first = out[OWN : OWN + size]
    second = out[OWN + size :]
    within = Symmetric(point[OWN + WITHIN], point[0], point[OWN + size + WITHIN])
    between = Symmetric(point[OWN + size - 1], point[1], point[-1])
    precision, log_within = inverse_of(*within)
    of_means, log_means = precision, log_within  # of W + n B, for the last unit's n
    for k in range(len(out)):
        fill(out[k], 0.0)
    deviance = 0.0
    n = 0
    for j in range(len(rows.units)):
        if n != rows.bounds[j + 1] - rows.bounds[j]:
            n = rows.bounds[j + 1] - rows.bounds[j]
            of_means, log_means = inverse_of(
                within.first + n * between.first,
                within.cross + n * between.cross,
                within.second + n * between.second,
            )
        means = rows.means[0, j], rows.means[1, j]
        pull = times(of_means, *means)
        deviance += (n - 1) * log_within + log_means + n * (pull[0] * means[0] + pull[1] * means[1])
        aa = ac = cc = 0.0
        for i in range(rows.bounds[j], rows.bounds[j + 1]):
            deviations = rows.residuals[0, i] - means[0], rows.residuals[1, i] - means[1]
            a, c = times(precision, *deviations)
            deviance += a * deviations[0] + c * deviations[1]
            aa += a * a
            ac += a * c
            cc += c * c
            add_to_slopes(items, rows.used[i], a + pull[0], first, j)
            add_to_slopes(items, rows.used[i], c + pull[1], second, j)
        excess = Symmetric(
            n * pull[0] ** 2 - of_means.first,
            n * pull[0] * pull[1] - of_means.cross,
            n * pull[1] ** 2 - of_means.second,
        )
        out[0, j] = ac - (n - 1) * precision.cross + excess.cross
        out[1, j] = n * excess.cross
        first[MEAN, j] = n * pull[0]
        first[WITHIN, j] = (aa - (n - 1) * precision.first + excess.first) / 2
        first[BETWEEN, j] = n * excess.first / 2
        second[MEAN, j] = n * pull[1]
        second[WITHIN, j] = (cc - (n - 1) * precision.second + excess.second) / 2
        second[BETWEEN, j] = n * excess.second / 2
    return -deviance / 2
