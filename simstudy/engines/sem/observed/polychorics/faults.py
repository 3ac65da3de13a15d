"""Why a data set has no statistics, in words that name the variable."""

from collections.abc import Iterator, Sequence

import numpy as np

from simstudy.core import Floats, Ints
from simstudy.engines.sem.model.statistics import Variables, statistics_of
from simstudy.engines.sem.observed.polychorics import probit
from simstudy.engines.sem.observed.polychorics.probit import Pairs
from simstudy.engines.sem.observed.polychorics.scores import Items
from simstudy.engines.sem.observed.polychorics.tables import Codes

SEPARATED = 1e3  # the standard error, in residual SDs, of a slope that runs to infinity
NEARLY_ONE = 0.9  # the correlation of an item and its copy is above this


class UnusableError(Exception):
    """One data set cannot be fitted. The others of its batch can."""


def check_categories(variables: Variables, columns: Sequence[Floats]) -> None:
    for item, column in zip(variables.items, columns, strict=True):
        if not item.categories:
            continue
        found = np.unique(column[~np.isnan(column)])
        for value in np.setdiff1d(found, item.categories)[:1]:
            raise UnusableError(
                f"'{item.name}' holds {value:g}, which is not one of its categories. Correct it, "
                "or add it to categories."
            )
        if len(found) < 2:
            what = "only one category" if len(found) else "no values"
            raise UnusableError(f"'{item.name}' has {what}. Remove it from the model.")


def check_variation(
    variables: Variables,
    codes: Codes,
    columns: dict[int, Floats],
    covariates: Floats,
    clusters: Ints | None,
) -> None:
    if clusters is not None and len(clusters) < 3:
        raise UnusableError("There are fewer than two clusters.")
    numbers = [(variables.items[i], column) for i, column in columns.items()]
    for variable, column in [*numbers, *zip(variables.covariates, covariates, strict=True)]:
        if not np.fmax.reduce(column) > np.fmin.reduce(column):
            what = "has no values" if np.isnan(column).all() else "does not vary"
            raise UnusableError(f"'{variable.name}' {what}. Remove it from the model.")
    if clusters is None or variables.levels == 1:
        return
    starts = clusters[:-1]
    highest = np.maximum.reduceat(codes, starts, axis=1)
    lowest = np.minimum.reduceat(codes.view(np.uint8), starts, axis=1)  # a missing one is 255
    varies = np.any(highest > lowest, axis=1).tolist()
    for i, column in columns.items():
        varies[i] = (np.fmax.reduceat(column, starts) > np.fmin.reduceat(column, starts)).any()
    for item, own in zip(variables.items, varies, strict=False):
        if len(item.levels) == 2 and not own:
            raise UnusableError(
                f"'{item.name}' does not vary within any cluster. Remove it from the model."
            )


def check_items(variables: Variables, items: Items, ends: Ints) -> None:
    failed = ends != probit.SOLVED
    if len(items.covariates):
        slopes = items.influence[:, -1 - len(items.covariates) : -1]
        errors = np.sqrt((slopes**2).sum(axis=2)) * items.covariates.std(axis=1)
        failed |= (errors > SEPARATED).any(axis=1)
    constant = items.values[:, -1] >= probit.LARGEST_VARIANCE
    for i in (failed | constant).nonzero()[0][:1]:
        name = variables.items[i].name
        if constant[i]:
            raise UnusableError(
                f"'{name}' hardly varies within clusters: its ICC is above 0.99. Remove it from "
                "the model."
            )
        causes = ["there may be too few clusters for its categories"] * (variables.levels == 2)
        causes += ["the covariates may be linearly dependent, or predict it perfectly"] * bool(
            len(items.covariates)
        )
        raise UnusableError(
            f"The distribution of '{name}' cannot be estimated: "
            f"{', or '.join(causes or ['it has too few values'])}."
        )


def copies(
    variables: Variables, values: Floats, codes: Codes, offsets: Ints
) -> Iterator[tuple[int, str]]:
    """Yield the data sets in which an ordinal item is another, or its reverse, and say which."""
    statistics = statistics_of(variables)
    ordinal = np.array([bool(item.categories) for item in variables.items])
    own = np.flatnonzero(statistics.associations & (statistics.level == 1))
    own = own[ordinal[statistics.first[own]] & ordinal[statistics.second[own]]]
    for r, k in zip(*np.nonzero(np.abs(values[:, own]) > NEARLY_ONE), strict=True):
        pair = [statistics.first[own[k]], statistics.second[own[k]]]
        first, second = codes[pair, offsets[r] : offsets[r + 1]]
        reverse = np.where(second < 0, second, second.max() - second)
        if (first == second).all() or (first == reverse).all():
            names = " and ".join(f"'{variables.items[i].name}'" for i in pair)
            how = "" if (first == second).all() else ", but reversed,"
            yield r, f"{names} have the same answers{how} in every row. Remove one from the model."


def check_pairs(variables: Variables, pairs: Pairs) -> None:
    for f in pairs.ends.nonzero()[0][:1]:
        first, second = (variables.items[i].name for i in pairs.items[f])
        raise UnusableError(
            f"The correlation of '{first}' and '{second}' cannot be estimated: too few "
            f"{'clusters' if variables.levels == 2 else 'rows'} have both, or one nearly "
            "determines the other."
        )
