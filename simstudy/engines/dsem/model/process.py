"""Read level 1, the process within a person, for populations and models alike."""

from collections.abc import Collection
from dataclasses import dataclass
from functools import cached_property

import numpy as np

from simstudy.core import Floats, InputError, Ints
from simstudy.engines.dsem.model.stationary import Dynamics, blank_dynamics
from simstudy.models.lavaan.syntax.parameters import Parameter, Syntax
from simstudy.models.lavaan.syntax.parser import parse
from simstudy.models.lavaan.syntax.table import Table, unique
from simstudy.models.order import ordered

MAX_STATE = 30
MAX_PARAMETERS = 2000


def names_in(rows: list[Parameter]) -> tuple[str, ...]:
    return unique(name for row in rows for name in (row.lhs, row.rhs) if name)


def as_path(row: Parameter) -> Parameter:
    """Return a loading as the regression of its indicator, and any other row as it is."""
    return row._replace(lhs=row.rhs, op="~", rhs=row.lhs) if row.op == "=~" else row


def causal_order(names: tuple[str, ...], paths: list[Parameter], remedy: str) -> tuple[str, ...]:
    """Return the names with each predictor before what it predicts."""
    graph = {name: [row.rhs for row in paths if row.lhs == name] for name in names}
    return ordered(graph, "the paths {} form a loop. " + remedy)


@dataclass(frozen=True, eq=False)
class Process:
    """The series, and one row for each of a person's coefficients."""

    syntax: Syntax
    series: tuple[str, ...]  # in causal order, with the factors
    coefficients: tuple[Parameter, ...]  # means, variances, slopes; `random` names an effect
    covariances: tuple[Parameter, ...]  # of the innovations, as stated
    effects: dict[str, int]  # each random effect's coefficient, in the order that tables use
    loadings: tuple[Parameter, ...]  # of level 1, as stated

    @cached_property
    def factors(self) -> tuple[str, ...]:
        return unique(row.lhs for row in self.loadings)

    @cached_property
    def items(self) -> tuple[str, ...]:
        return unique(row.rhs for row in self.loadings)

    @property
    def measured(self) -> tuple[str, ...]:
        """The columns of level 1."""
        return (*(name for name in self.series if name not in self.factors), *self.items)

    @property
    def two_level(self) -> bool:
        return self.syntax.levels == 2

    @cached_property
    def lags(self) -> int:
        return max(1, *(row.lag for row in self.coefficients))

    @cached_property
    def slopes(self) -> Ints:
        """The row and column of W for each coefficient that is a slope."""
        p, at = len(self.series), self.series.index
        places = [
            (at(row.lhs), (self.lags - row.lag) * p + at(row.rhs)) if row.op == "~" else (0, 0)
            for row in self.coefficients
        ]
        return np.array(places, dtype=np.int64)

    def pair(self, row: Parameter) -> tuple[int, int]:
        return self.series.index(row.lhs), self.series.index(row.rhs)

    def is_correlation(self, row: Parameter) -> bool:
        """Say whether `a ~~ b` is a correlation, as it is when either variance is random."""
        return any(self.coefficients[len(self.series) + j].random for j in self.pair(row))

    def dynamics(self, coefficients: Floats, correlation: Floats) -> Dynamics:
        return blank_dynamics(coefficients, self.slopes, correlation, self.lags)

    def intercept_map(self, coefficients: Floats) -> Floats:
        """Return the matrices (..., p, p) that turn means into intercepts, for (K, ...)."""
        p = len(self.series)
        out = np.zeros((*coefficients.shape[1:], p, p)) + np.eye(p)
        for (j, c), slope in zip(self.slopes[2 * p :], coefficients[2 * p :], strict=True):
            out[..., j, c % p] -= slope
        return out


def _check_row(row: Parameter, two_level: bool, items: Collection[str]) -> None:
    if row.start is not None:
        raise row.fault("chains choose their own starts. Remove start().")
    if row.lag and row.level == 2:
        raise row.fault("lag() belongs to level 1. Move it there.")
    if row.op == "~1" and row.level == 1 and two_level:
        raise row.fault(f"a series is centred at level 1. Write '{row.lhs} ~ 1' at level 2.")
    if row.is_variance and row.value is not None and row.value < 0:
        raise row.fault(f"the variance {row.name} is negative. Use a positive value.")
    if row.is_variance and row.value == 0 and row.level == 1 and row.lhs not in items:
        raise row.fault(f"'{row.lhs}' needs innovations. Give it a positive variance.")
    if not row.random:
        return
    if not two_level:
        raise row.fault("rv() needs two levels. Write a 'level: 1' and a 'level: 2' block.")
    if row.lhs in items and row.is_variance:
        raise row.fault("an item's error variance is the same for everyone. Remove rv().")
    if row.level == 2 or not (row.op == "~" or row.is_variance):
        raise row.fault("only a slope or a variance at level 1 can be random. Remove rv().")
    if row.value is not None or row.label:
        raise row.fault(
            f"'{row.random}' differs between persons. Put the value or label on its mean at "
            f"level 2, as in '{row.random} ~ 0.3*1'."
        )


def _check_factors(row: Parameter, table: Table, items: Collection[str]) -> None:
    own = table.at(row.level).latent
    for name in (row.lhs, row.rhs):
        if name in table.latent and name not in own:
            raise row.fault(
                f"'{name}' is a factor at level {3 - row.level}, but has no indicators at level "
                f"{row.level}. Define a factor there with =~, or name its items."
            )
    if row.op == "=~" and row.rhs in own:
        raise row.fault(f"an indicator cannot be a factor. Write '{row.rhs} ~ {row.lhs}'.")
    if row.op == "~1" and row.lhs in own and row.value != 0 and row.level == 1:
        raise row.fault(f"a factor's mean is 0 at level 1. Remove {row.name}.")
    if row.level == 1 and row.op in ("~", "~~") and not row.is_variance:
        for name in {row.lhs, row.rhs}.intersection(items):
            raise row.fault(
                f"the item '{name}' can only indicate factors, with an error of its own. Put "
                f"{row.name} on its factor, or let one more factor carry it."
            )


def read_process(text: str) -> Process:
    syntax = parse(text, frozenset({"lag", "rv"}))
    if len(syntax.parameters) > MAX_PARAMETERS:
        raise InputError(f"the syntax is over the limit of {MAX_PARAMETERS:,} parameters.")
    two_level = syntax.levels == 2
    if syntax.levels == 1:
        raise InputError(
            "the syntax has no 'level: 2'. Add it, even if empty, or remove 'level: 1' for a "
            "model without differences between persons."
        )
    table = Table(syntax.parameters)
    factors, items = table.at(1).latent, table.at(1).sides("=~", "rhs")
    for row in syntax.parameters:
        _check_factors(row, table, items)
        _check_row(row, two_level, items)
    rows = list(table.at(1).rows)
    if not rows:
        raise InputError("level 1 is empty. Write a path such as 'y ~ lag(y)' there.")
    named = tuple(name for name in names_in(rows) if name not in items)
    slopes = [row for row in rows if row.op == "~"]
    series = causal_order(named, [row for row in slopes if not row.lag], "Lag one of them.")
    if len(series) * max(1, *(row.lag for row in rows)) > MAX_STATE:
        raise InputError(
            f"the number of series times the longest lag is over the limit of {MAX_STATE}. Use "
            "fewer series or shorter lags."
        )
    stated = {row.key: row for row in rows}
    means = [Parameter(y, "~1", "", 1, random=y if two_level else None) for y in series]
    means = [row._replace(random=None, value=0.0) if row.lhs in factors else row for row in means]
    variances = [Parameter(y, "~~", y, 1) for y in series]
    coefficients = (*(stated.get(row.key, row) for row in means + variances), *slopes)

    effects = {y: series.index(y) for y in named if two_level and y not in factors}
    for row in (*slopes, *(row for row in rows if row.is_variance)):
        if row.random in (*effects, *items, *table.latent):
            raise row.fault(f"the name '{row.random}' is taken. Give the effect its own.")
        if row.random:
            effects[row.random] = coefficients.index(row)
    covariances = tuple(row for row in rows if row.op == "~~" and not row.is_variance)
    loadings = tuple(row for row in rows if row.op == "=~")
    return Process(syntax, series, coefficients, covariances, effects, loadings)
