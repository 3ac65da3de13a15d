"""A model with ordinal items, compiled for fitting."""

from collections.abc import Collection
from functools import cached_property, lru_cache
from typing import NamedTuple

import numpy as np

from simstudy.core import Floats, InputError, Ints
from simstudy.engines.sem.model.layout import Layout, layout_of, predictors, with_predictors
from simstudy.engines.sem.model.moments import Levels
from simstudy.engines.sem.model.statistics import Kind, Variable, Variables, statistics_of
from simstudy.engines.sem.model.structure import Structure, syntax_of
from simstudy.models.lavaan import ram
from simstudy.models.lavaan.syntax.ordinal import SCALE, THRESHOLD, Ordinal, has_unit
from simstudy.models.lavaan.syntax.table import Options, Table, model_table

# The variance that conditions on a covariate. What it adds to the items' variances is lost in
# rounding, while its covariances with them are exactly this times their slopes.
VANISHING = 2.0**-200


class Linear(NamedTuple):
    """Values that are level + theta @ slopes."""

    level: Floats
    slopes: Floats  # (size, values), of zeros and ones

    def __call__(self, theta: Floats) -> Floats:
        return self.level + theta @ self.slopes


class OrdinalStructure(Structure):
    """Under delta, the ordinal items' residual variances are held rows that follow from the rest.

    `values` and `implied` work them out, whatever theta has in their places.
    """

    def __init__(
        self, table: Table, layout: Layout, ordinal: Ordinal, held: Collection[int] | None = None
    ) -> None:
        self.ordinal = ordinal
        self.variables = _variables(table, layout, dict(ordinal.categories))
        self.statistics = statistics_of(self.variables)
        names = [item.name for item in self.variables.items if item.categories]
        self.ordinal_names = names
        self.ordinal_places = np.array([layout.items.index(name) for name in names])
        self.item_places = np.array([layout.items.index(own.name) for own in self.variables.items])
        rows = table.rows
        residuals: dict[tuple[str, str], int] = {}
        for i, row in enumerate(rows if ordinal.delta else ()):
            if row.is_variance and row.lhs in names:
                residuals.setdefault((row.group, row.lhs), i)
        covariate_rows = [i for i, row in enumerate(rows) if layout.is_covariate_row(row)]
        self._completes = False  # until the places of the residual variances are known
        super().__init__(
            table, layout, [*covariate_rows, *residuals.values()] if held is None else held
        )
        self.df = len(self.labels) * len(self.statistics.names) - self.npar
        self.covariate_rows = covariate_rows
        self.remainders: list[Ints] = [  # each group's places in theta
            self.numbers[[residuals[label, name] for name in names if ordinal.delta]]
            for label in self.labels
        ]
        self.scales = [self.linear(label, [(SCALE, n, n) for n in names]) for label in self.labels]
        predictors = {row.key[3] for row in rows if row.key[1] == "~"}
        self.remainders_matter = ordinal.delta and not predictors.isdisjoint(names)
        self._completes = ordinal.delta

    def linear(self, label: str, keys: list[tuple[str, str, str]]) -> Linear:
        """Return a group's rows with these operators and sides. Rows that repeat a key add up."""
        column = {key: i for i, key in enumerate(keys)}
        out = Linear(np.zeros(len(keys)), np.zeros((self.size, len(keys))))
        for row, k, value in zip(self.table.rows, self.numbers, self.fixed, strict=True):
            if row.group == label and (i := column.get((row.op, row.lhs, row.rhs))) is not None:
                out.level[i] += value
                out.slopes[k, i] += k >= 0
        return out

    @cached_property
    def threshold_keys(self) -> list[tuple[str, str, str]]:
        count = self.statistics.thresholds
        places = zip(self.statistics.first[:count], self.statistics.second[:count], strict=True)
        return [(THRESHOLD, self.variables.items[i].name, f"t{k + 1}") for i, k in places]

    @cached_property
    def threshold_numbers(self) -> Ints:
        """The place in theta of each group's thresholds, in the statistics' order; -1 if fixed."""
        rows = zip(self.table.rows, self.numbers.tolist(), strict=True)
        number = {(row.group, row.op, row.lhs, row.rhs): k for row, k in reversed(list(rows))}
        return np.array([[number[g, *key] for key in self.threshold_keys] for g in self.labels])

    @cached_property
    def threshold_items(self) -> Ints:
        """The place of each threshold's item."""
        return self.item_places[self.statistics.first[: self.statistics.thresholds]]

    @cached_property
    def second_places(self) -> Ints:
        """The place of each statistic's second variable, or 0 if it has none."""
        kind, second = self.statistics.kind, self.statistics.second
        covariates = [self.items.index(own.name) for own in self.variables.covariates]
        places = np.zeros(len(kind), np.int64)
        places[kind == Kind.slope] = np.array(covariates, np.int64)[second[kind == Kind.slope]]
        places[kind == Kind.covariance] = self.item_places[second[kind == Kind.covariance]]
        return places

    @cached_property
    def standardised_rows(self) -> list[int]:
        """Remainders have a standardised value. Scales and two-level thresholds have none."""
        return [
            i
            for i, row in enumerate(self.table.rows)
            if row.value != 0 and i not in self.covariate_rows and has_unit(row)
        ]

    def given_covariates(self, theta: Floats, with_remainders: bool = False) -> Floats:
        """Return whole theta for the items' distribution at covariates of 0, from its free part.

        The residual variances of delta are left at 0, unless they matter or are asked for.
        """
        out = np.zeros((len(theta), self.size))
        out[:, : self.free] = theta[:, : self.free]
        variances = [i for i in self.covariate_rows if self.table.rows[i].is_variance]
        out[:, self.numbers[variances]] = VANISHING
        if with_remainders or self.remainders_matter:
            for g, places in enumerate(self.remainders):
                out[:, places] = self._remainders(g, out)
        return out

    def _remainders(self, group: int, given: Floats) -> Floats:
        """Return the residual variances that make SD(y*) = 1 / delta."""
        items = self.ordinal_places
        implied = ram.implied(self.levels[group][0], given)
        with np.errstate(all="ignore"):
            left = self.scales[group](np.nan_to_num(given)) ** -2.0
            left -= implied.covariance[:, items, items]
            if self.remainders_matter:
                effects = implied.total[:, items[:, None], items] ** 2
                known = np.isfinite(effects).all(axis=(1, 2))
                left[known] = (np.linalg.pinv(effects[known]) @ left[known, :, None])[..., 0]
        return left

    def completed(self, theta: Floats) -> Floats:
        if not self._completes:
            return theta
        places = np.concatenate(self.remainders)
        out = theta.copy()
        out[:, places] = self.given_covariates(theta, with_remainders=True)[:, places]
        return out

    def values(self, theta: Floats) -> Floats:
        return super().values(self.completed(theta))

    def implied(self, theta: Floats, observable: bool = False) -> list[Levels]:
        return super().implied(self.completed(theta), observable)


@lru_cache(maxsize=256)
def ordinal_structure(text: str, groups: tuple[str, ...], options: Options) -> OrdinalStructure:
    """Compile a model's syntax, once for each distinct text and categories."""
    assert options.ordinal is not None
    table = model_table(syntax_of(text), groups, options)
    layout = layout_of(table, None)
    return OrdinalStructure(with_predictors(table, layout), layout, options.ordinal)


def _variables(table: Table, layout: Layout, categories: dict[str, tuple[float, ...]]) -> Variables:
    covariates = layout.all_covariates
    for group in table.groups.values():
        for level, given in enumerate(layout.covariates, 1):
            for name in predictors(group, level):
                if name in categories:
                    raise InputError(
                        f"the ordinal item '{name}' only predicts at level {level}. State its "
                        f"variance there, as '{name} ~~ {'1*' * (level == 1)}{name}', and its "
                        "covariances with the other predictors."
                    )
                if given and name not in covariates:
                    raise InputError(
                        f"'{name}' has a latent part at each level, and with ordinal items such a "
                        f"predictor cannot stand beside the covariate '{given[0]}'. Give level 2 "
                        f'its cluster mean, by derive = {{ {name}_mean = "mean({name})" }}, or '
                        f"model the covariates too, as by '{given[0]} ~~ {given[0]} + {name}'."
                    )
    found = [
        Variable(name, tuple(k for k in (1, 2) if name in layout.at(k)), categories.get(name, ()))
        for name in layout.items
    ]
    for name, levels, own in found:
        if own and levels == (2,):
            raise InputError(
                f"'{name}' is named at level 2 only, and such a variable cannot be ordinal. List "
                "the ordinal items in ordered, without it."
            )
    return Variables(
        tuple(variable for variable in found if variable.name not in covariates),
        tuple(variable for variable in found if variable.name in covariates),
        layout.levels,
    )
