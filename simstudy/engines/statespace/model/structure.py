"""A parameter table compiled for the filter: one system, and each subject's values in it."""

from collections import Counter
from collections.abc import Iterable, Sequence
from functools import cached_property
from typing import NamedTuple

import numpy as np

from simstudy.core import Floats, InputError, Ints
from simstudy.models.lavaan.syntax.parameters import Parameter
from simstudy.models.lavaan.syntax.table import Table
from simstudy.models.lavaan.syntax.values import Reflection, parameter_numbers, reflections
from simstudy.models.timeseries import system
from simstudy.numerics.linalg.arrow import Arrow

MAX_OBSERVED = 150


class Parameters(NamedTuple):
    """Where the values come from: a row for each subject, or one row that all of them share."""

    numbers: Ints  # (groups, values), the place in theta, or -1
    fixed: Floats  # (groups, values); NaN for a covariate's moment, which is the subject's own
    by_lane: Ints  # (groups, lanes), the place in theta, or -1
    padding: Ints  # places in theta that only fill up a subject's block
    arrow: Arrow


def covariate_rows(names: tuple[str, ...]) -> list[Parameter]:
    """Return the rows that a structure's values begin with."""
    return [
        *(Parameter(x, "~1", "", 1) for x in names),
        *(Parameter(x, "~~", z, 1) for i, x in enumerate(names) for z in names[: i + 1]),
        *(Parameter(x, "~", x, 1, lag=1) for x in names),
    ]


class Structure:
    """`rows` are what any subject has, after the covariates' moments; `values` follow them.

    Theta holds a block of one size for each subject's own parameters, and then the shared ones.
    """

    def __init__(
        self, table: Table, ties: Iterable[Sequence[int]] = (), covariates: tuple[str, ...] = ()
    ) -> None:
        _check_same_variables(table)
        self.table, self.labels, self.covariates = table, tuple(table.groups), covariates
        self.items = tuple(sorted(set(table.observed) - set(covariates)))
        self.observed = covariates + self.items
        if len(self.observed) > MAX_OBSERVED:
            raise InputError(f"there are over the limit of {MAX_OBSERVED} observed variables.")
        moments = covariate_rows(covariates)
        needed = (r for r in table.rows if r.value != 0 or r.op == "~1" or r.is_variance)
        by_key = {row.key: row._replace(group="") for row in (*moments, *needed)}
        self.rows, self.place = tuple(by_key.values()), {key: i for i, key in enumerate(by_key)}

        group = {label: g for g, label in enumerate(self.labels)}
        groups = np.array([group[row.group] for row in table.rows])
        # Where each row of the table is among the values. One that is left out is the constant 0.
        self.cells = groups, np.array([self.place.get(row.key, -1) for row in table.rows])
        self.numbers, arrow = _in_blocks(table, parameter_numbers(table, ties), groups)
        self.size, self.npar = len(arrow.diagonal), len(set(self.numbers.tolist()) - {-1})
        numbers = np.full((len(group), len(self.rows) + 2), -1)
        fixed = np.zeros(numbers.shape)
        numbers[self.cells], fixed[self.cells] = self.numbers, [r.value or 0.0 for r in table.rows]
        fixed[:, : len(moments)], fixed[:, -2] = np.nan, 1.0
        free = np.flatnonzero((numbers >= 0).any(axis=0))
        self.free = free[np.argsort([self.rows[i].op == "~1" for i in free], stable=True)]
        padding = np.setdiff1d(np.arange(self.size), self.numbers)
        self.parameters = Parameters(
            numbers, fixed, numbers.take(self.free, axis=1), padding, arrow
        )
        self.state = system.state_of(self.rows, table.latent + covariates)
        self.system = system.build(
            self.rows, self.free.tolist(), self.state, self.observed, len(covariates)
        )
        self.lags = max(row.lag for row in self.rows)

    def values(self, theta: Floats, known: Floats | None = None) -> Floats:
        """Return each subject's values (R, groups, values), with the covariates' `known` ones."""
        numbers, fixed = self.parameters[:2]
        values = np.where(numbers >= 0, theta[:, numbers], fixed)
        if known is not None:
            values[..., : known.shape[-1]] = known
        return values

    def row_values(self, theta: Floats) -> Floats:
        """Return the value of every row of the table, (R, rows)."""
        return self.values(theta)[:, self.cells[0], self.cells[1]]

    def theta(self, values: Floats) -> Floats:
        """Return the parameters (R, q) as the means of their values (R, groups, rows)."""
        groups, places = np.nonzero(self.parameters.numbers >= 0)
        numbers, total = self.parameters.numbers[groups, places], np.zeros((self.size, len(values)))
        np.add.at(total, numbers, values[:, groups, places].T)
        return total.T / np.maximum(np.bincount(numbers, minlength=self.size), 1)

    def index(self, name: str, op: str) -> int:
        """Return the place of a variable's variance or intercept among the values."""
        return self.place[1, op, name, name if op == "~~" else ""]

    @cached_property
    def names(self) -> tuple[str, ...]:
        """The names of the free rows, and then of the definitions."""
        free = (row.name for row in self.table.rows if row.value is None)
        return (*free, *(definition.name for definition in self.table.definitions))

    @cached_property
    def first_names(self) -> list[str]:
        """A name for each place in theta."""
        return [self.first_rows[k].name if k in self.first_rows else "" for k in range(self.size)]

    @cached_property
    def variances(self) -> list[int]:
        """The places of the variances in theta."""
        return sorted(k for k, row in self.first_rows.items() if row.is_variance)

    @cached_property
    def lingering(self) -> set[str]:
        """The covariates whose effects can reach later days."""
        return {
            row.rhs
            for row in self.table.rows
            if row.rhs in self.covariates
            and row.value != 0
            and (row.lag or (row.lhs, 0) in self.state)
        }

    @cached_property
    def alone(self) -> "Structure | None":
        """The model of one subject, if all have that model and share no parameter."""
        first, *others = self.table.groups.values()
        stated = {tuple((r.key, r.value, r.start) for r in own.rows) for own in (first, *others)}
        shares = self.parameters.arrow.columns.shape[1] * len(self.labels) > self.size
        if not others or shares or len(stated) > 1:
            return None
        one, numbers = Structure(Table(first.rows), (), self.covariates), self.parameters.numbers
        own, blocks = one.parameters.numbers, one.size * np.arange(len(numbers))[:, None]
        return one if np.array_equal(numbers, np.where(own < 0, -1, own + blocks)) else None

    @cached_property
    def first_rows(self) -> dict[int, Parameter]:
        """Each parameter's first row, by its place in theta."""
        pairs = zip(self.numbers.tolist()[::-1], self.table.rows[::-1], strict=True)
        return {k: row for k, row in pairs if k >= 0}

    @cached_property
    def loadings(self) -> dict[str, list[int]]:
        """The places of each factor's loadings, with a factor after those that indicate it."""
        depth = system.causal_order([row for row in self.rows if row.op == "=~"])
        return {
            factor: [i for i, row in enumerate(self.rows) if (row.lhs, row.op) == (factor, "=~")]
            for factor in sorted(self.table.latent, key=lambda name: -depth.get(name, 0))
        }

    @cached_property
    def reflections(self) -> list[Reflection]:
        return reflections(self.table, self.numbers)


def _in_blocks(table: Table, numbers: Ints, groups: Ints) -> tuple[Ints, Arrow]:
    """Renumber the parameters by their owners. Those of a `:=` need their covariances, so share."""
    used = {name for line in table.definitions for name in line.expression.names}
    count, owner = int(groups.max()) + 1, dict[int, int]()
    for row, k, g in zip(table.rows, numbers.tolist(), groups.tolist(), strict=True):
        if k >= 0:
            alone = count > 1 and row.label not in used and owner.setdefault(k, g) == g
            owner[k] = g if alone else count
    sizes = Counter(owner.values())
    shared, size = sizes.pop(count, 0), max(sizes.values(), default=0)
    taken, places = Counter[int](), {-1: -1}
    for k, g in owner.items():
        places[k] = g * size + taken[g]
        taken[g] += 1
    return np.array([places[k] for k in numbers.tolist()]), Arrow.of(count, size, shared)


def _check_same_variables(table: Table) -> None:
    modelled = {row.lhs for row in table.rows}
    for label, own in table.groups.items():
        for name in sorted(
            (modelled - {row.lhs for row in own.rows}) | {*table.latent} - {*own.latent}
        ):
            raise InputError(
                f"the block of subject {label} does not model '{name}', as others do. Give every "
                "subject the same factors and items."
            )
