"""Estimate one group's statistics in each data set of a batch, and their covariance.

Each item is fitted alone, and each pair with its items held fixed (Muthen 1984; Asparouhov and
Muthen 2007). Continuous items are standardised for this, and covariates centred.
"""

from collections.abc import Sequence
from functools import lru_cache
from itertools import combinations
from typing import NamedTuple

import numpy as np
from scipy import special

from simstudy.core import Bools, Floats, Ints, Texts
from simstudy.engines.sem.model.statistics import Kind, Variables, statistics_of
from simstudy.engines.sem.observed.polychorics import faults, probit
from simstudy.engines.sem.observed.polychorics.contingency import fit_tables
from simstudy.engines.sem.observed.polychorics.continuous import fit_continuous
from simstudy.engines.sem.observed.polychorics.faults import UnusableError
from simstudy.engines.sem.observed.polychorics.normal import BETWEEN, MEAN, WITHIN
from simstudy.engines.sem.observed.polychorics.probit import Pairs
from simstudy.engines.sem.observed.polychorics.scores import Items
from simstudy.engines.sem.observed.polychorics.tables import Codes, encode
from simstudy.numerics.quadrature import rules
from simstudy.numerics.simd.gram import gram

# From this many statistics on, their covariance is the dearest stage. That of polychoric
# correlations and thresholds alone is then held in single precision, which moves errors and tests
# far less than the tolerance of the second stage does. Other statistics can be nearly collinear.
MANY_STATISTICS = 200


class Polychorics(NamedTuple):
    """The statistics of R data sets, in the order of `statistics_of`.

    One that a data set lacks is NaN, with a covariance of 0: the threshold of an outer category
    that nobody chose, or the covariance of two items that no row has together. The two thresholds
    around an empty inner category are equal.
    """

    values: Floats  # (R, statistics)
    covariance: Floats  # (R, statistics, statistics), in `precision_of`
    overshoot: Floats  # at two levels, the step that each would still take but for the bounds
    rows: Floats  # (R,)
    empty: Bools  # (R, items), whether an item lacks a category
    faults: Texts  # why a data set has no statistics


class Plan(NamedTuple):
    """The fits to make. Their parameters lie end to end: each item's, then each pair's."""

    free: Bools  # (items + 1, parameters)
    lone: Ints  # (ordinal items, 2), each with the partner
    lone_continuous: Ints
    pairs: Ints  # (pairs, 2), those of two ordinal items first
    ordinal_pairs: int
    free_in_pairs: Bools
    places: Ints  # of the statistics among those parameters, if every category occurs
    most_categories: int


@lru_cache(maxsize=256)
def _plan(variables: Variables) -> Plan:
    items, covariates, levels = variables
    most = max(3, *(len(item.categories) for item in items))
    size = most + len(covariates)
    free = np.zeros((len(items) + 1, size), bool)
    for i, item in enumerate(items):
        free[i, : most - 1] = (
            np.arange(most - 1) < (len(item.categories) or 2 + (1 in item.levels)) - 1
        )
        free[i, most - 1 : -1] = [own.levels[0] in item.levels for own in covariates]
        free[i, BETWEEN] = 2 in item.levels
    ordinal = [i for i, item in enumerate(items) if item.categories]
    order = ordinal + [i for i, item in enumerate(items) if not item.categories]
    pairs = [(a, c) for a, c in combinations(order, 2) if {*items[a].levels} & {*items[c].levels}]
    pairs.sort(key=lambda pair: pair[1] not in ordinal)
    shared = [[k in items[a].levels and k in items[c].levels for k in (1, 2)] for a, c in pairs]
    number = {frozenset(pair): n for n, pair in enumerate(pairs)}

    def place(kind: int, level: int, first: int, second: int) -> int:
        if kind == Kind.covariance and first != second:
            return free.size + number[frozenset((first, second))] * levels + level - 1
        slots = second, MEAN, most - 1 + second, WITHIN if level == 1 else size - 1
        return first * size + slots[kind]

    return Plan(
        free,
        np.array([(i, len(items)) for i in ordinal], np.int64).reshape(-1, 2),
        np.array([(i, len(items)) for i in order[len(ordinal) :]], np.int64).reshape(-1, 2),
        np.array(pairs, np.int64).reshape(-1, 2),
        sum(c in ordinal for _, c in pairs),
        np.array(shared, bool).reshape(-1, 2),
        np.array(list(map(place, *(column.tolist() for column in statistics_of(variables)[:4])))),
        most,
    )


class Margins(NamedTuple):
    """What the counts of categories say. Each has the axes (R, items + 1) first."""

    counts: Ints  # of every category
    strays: Ints  # values that are no category
    occurring: Ints
    thresholds: Floats  # between those that occur, at one level without covariates
    normal_scores: Floats


def _margins(
    variables: Variables, columns: Sequence[Floats], offsets: Ints, most: int
) -> tuple[Codes, Margins]:
    codes = np.zeros((len(columns) + 1, offsets[-1]), np.int8)
    counts = np.zeros((len(offsets) - 1, len(codes), most), np.int64)
    strays = np.zeros(counts.shape[:2], np.int64)
    for i, item in enumerate(variables.items):
        if item.categories:
            found = encode(columns[i], np.array(item.categories, float), offsets, codes[i])
            counts[:, i, : len(item.categories)] = found[:, :-1]
            strays[:, i] = found[:, -1]
    counts[:, -1, 0] = 1
    packed = np.take_along_axis(counts, np.argsort(counts == 0, axis=2, kind="stable"), axis=2)
    total = np.maximum(packed.sum(axis=2, keepdims=True), 1)
    edges = special.ndtri(np.cumsum(packed, axis=2) / total)
    density = np.exp(-(edges**2) / 2) / np.sqrt(2 * np.pi)
    scores = -np.diff(density, axis=2, prepend=0.0) * total / np.maximum(packed, 1)
    thresholds = np.where(np.isfinite(edges), edges, 0.0)[..., :-1]
    return codes, Margins(counts, strays, (counts > 0).sum(axis=2), thresholds, scores)


def _places(variables: Variables, margins: Margins) -> Ints:
    """Return each data set's places of the statistics; -1 for a threshold that it lacks."""
    statistics = statistics_of(variables)
    item = statistics.first[: statistics.thresholds]
    number = statistics.second[: statistics.thresholds]
    below = np.cumsum(margins.counts > 0, axis=2)[:, item, number]
    places = np.tile(_plan(variables).places, (len(below), 1))
    places[:, : len(item)] += below - 1 - number
    places[:, : len(item)][(below == 0) | (below == margins.occurring[:, item])] = -1
    return places


def precision_of(variables: Variables) -> np.dtype[np.floating]:
    """Return the type of the statistics' covariance."""
    plain = variables.levels == 1 and not variables.covariates
    plain &= all(item.categories for item in variables.items)
    many = len(statistics_of(variables).names) >= MANY_STATISTICS
    return np.dtype(np.float32 if plain and many else np.float64)


def polychorics(
    variables: Variables,
    columns: Sequence[Floats],
    covariates: Floats,
    offsets: Ints,
    bounds: Ints | None,
) -> Polychorics:
    """`columns` has the items, and `covariates` is (covariates, rows).

    `offsets` are the bounds of the data sets' rows, and `bounds` those of their clusters. At one
    level, clusters make the covariance robust to them.
    """
    plan = _plan(variables)
    codes, margins = _margins(variables, columns, offsets, plan.most_categories)
    places = _places(variables, margins)
    count, size = places.shape
    values = np.full((count, size), np.nan)
    covariance = np.empty((count, size, size), precision_of(variables))
    overshoot = np.zeros((count, size))
    messages: list[str | None] = [None] * count
    categories = np.array([len(item.categories) for item in variables.items])
    constant = (margins.occurring[:, :-1] < 2) & (categories > 0)
    doubtful = margins.strays.sum(axis=1) + constant.sum(axis=1) > 0
    for r in range(count):
        own = slice(offsets[r], offsets[r + 1])
        clusters = None
        if bounds is not None:
            first, last = np.searchsorted(bounds, offsets[r : r + 2])
            clusters = bounds[first : last + 1] - own.start
        try:
            if doubtful[r]:
                faults.check_categories(variables, [column[own] for column in columns])
            estimates, influence = _of_one(
                variables,
                np.ascontiguousarray(codes[:, own]),
                {i: columns[i][own] for i in np.flatnonzero(categories == 0).tolist()},
                covariates[:, own],
                clusters,
                Margins(*(array[r] for array in margins)),
            )
            values[r] = estimates[places[r]]
            if variables.levels == 2:
                overshoot[r] = influence.sum(axis=1)[places[r]]
            elif clusters is not None:
                influence = np.add.reduceat(influence, clusters[:-1], axis=1)
                influence *= np.sqrt(1 + 1 / (len(clusters) - 2))
            gram(influence, places[r], covariance[r])
        except UnusableError as error:
            messages[r] = str(error)
            covariance[r] = 0.0
    for r, message in faults.copies(variables, values, codes, offsets):
        messages[r] = message
        covariance[r] = 0.0
    values[~(np.diagonal(covariance, axis1=1, axis2=2) > 0)] = np.nan
    empty = margins.occurring[:, :-1] < categories
    return Polychorics(
        values, covariance, overshoot, np.diff(offsets).astype(float), empty, Texts.of(messages)
    )


def _of_one(
    variables: Variables,
    codes: Codes,
    columns: dict[int, Floats],
    covariates: Floats,
    clusters: Ints | None,
    margins: Margins,
) -> tuple[Floats, Floats]:
    """Return all parameters of one data set's fits, and the units' influence on them."""
    plan = _plan(variables)
    levels = variables.levels
    if clusters is not None or columns or len(covariates):
        faults.check_variation(variables, codes, columns, covariates, clusters)
    clusters = clusters if levels == 2 else None
    units = codes.shape[1] if clusters is None else len(clusters) - 1
    influence = np.zeros((plan.free.size + len(plan.pairs) * levels, units))
    centres = covariates.mean(axis=1) if len(covariates) else np.empty(0)
    thresholds = plan.most_categories - 1

    free = plan.free.copy()
    ordinal = plan.lone[:, 0]
    free[ordinal, :thresholds] = np.arange(1, thresholds + 1) < margins.occurring[ordinal, None]
    values = np.zeros(free.shape)
    values[:, :thresholds] = margins.thresholds
    values[ordinal, BETWEEN] = probit.LEAST_VARIANCE
    items = Items(
        codes,
        margins.occurring,
        margins.normal_scores,
        np.ascontiguousarray(covariates - centres[:, None]),
        any(own.levels == (1,) for own in variables.covariates),
        free,
        values,
        influence[: free.size].reshape(*free.shape, units),
        np.zeros((len(free), 1 if clusters is None else units)),
    )
    pairs = Pairs(
        plan.pairs,
        plan.free_in_pairs,
        np.zeros((len(plan.pairs), 2)),
        influence[free.size :].reshape(len(plan.pairs), levels, units),
        np.zeros(len(plan.pairs), np.int64),
    )
    scales = {i: (float(np.nanmean(own)), float(np.nanstd(own))) for i, own in columns.items()}
    standardised = np.zeros((len(free) if columns else 0, codes.shape[1]))
    for i, (mean, sd) in scales.items():
        standardised[i] = (columns[i] - mean) / sd

    _fit_all(variables, items, pairs, standardised, clusters)
    if columns or len(covariates):
        _to_own_units(items.values[..., None], pairs.values[..., None], plan, scales, centres)
        _to_own_units(items.influence, pairs.influence, plan, scales, centres)
        for i, (mean, _) in scales.items():
            values[i, MEAN] += mean
    return np.concatenate([values.ravel(), pairs.values[:, :levels].ravel()]), influence


def _fit_all(
    variables: Variables, items: Items, pairs: Pairs, columns: Floats, clusters: Ints | None
) -> None:
    """`columns` has the continuous items in their places, or no row if there are none."""
    plan = _plan(variables)
    plain = clusters is None and not variables.covariates
    of_ordinal = Pairs(plan.pairs[: plan.ordinal_pairs], *pairs[1:])
    if len(columns) or not plain:
        ends = np.zeros(len(items.free), np.int64)
        if not plain:
            lone = Pairs(plan.lone, *pairs[1:4], np.zeros(len(plan.lone), np.int64))
            probit.fit_ordinal(items, lone, clusters, rules())
            ends[lone.items[:, 0]] = lone.ends
        if len(columns):
            lone = Pairs(
                plan.lone_continuous, *pairs[1:4], np.zeros(len(plan.lone_continuous), np.int64)
            )
            fit_continuous(items, lone, columns, clusters, rules())
            ends[lone.items[:, 0]] = lone.ends
        faults.check_items(variables, items, ends)
    if plain:
        fit_tables(items, of_ordinal, rules())
    else:
        probit.fit_ordinal(items, of_ordinal, clusters, rules())
    if len(columns):
        others = Pairs._make(array[plan.ordinal_pairs :] for array in pairs)
        fit_continuous(items, others, columns, clusters, rules())
    faults.check_pairs(variables, pairs)


def _to_own_units(
    items: Floats,
    pairs: Floats,
    plan: Plan,
    scales: dict[int, tuple[float, float]],
    centres: Floats,
) -> None:
    """Undo the centring of covariates and the scaling of items, in estimates or influences."""
    thresholds = plan.most_categories - 1
    shifts = centres @ items[:, thresholds:-1]
    for i in plan.lone[:, 0]:
        items[i, :thresholds] += shifts[i]
    for i, (_, sd) in scales.items():
        items[i, MEAN] -= shifts[i]
        items[i] *= sd
        items[i, [WITHIN, BETWEEN]] *= sd
        pairs[(plan.pairs == i).any(axis=1)] *= sd
