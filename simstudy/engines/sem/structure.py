"""A model compiled for fitting: its RAM cells, its start values and its maximisation."""

from functools import cached_property, lru_cache
from graphlib import CycleError, TopologicalSorter

import numpy as np

from simstudy.core import Floats, InputError, Ints
from simstudy.engines.sem import ram
from simstudy.engines.sem.data import Sample
from simstudy.engines.sem.likelihood import evaluate
from simstudy.engines.sem.ram import COVARIANCE, PATH, Ram
from simstudy.engines.sem.start import Factors, start_level, start_means
from simstudy.numerics.newton import MAX_ITERATIONS, End, Minimum, Query, minimise
from simstudy.syntax.parser import parse
from simstudy.syntax.table import Table, model_table

MAX_ITEMS = 60


@lru_cache(maxsize=256)
def structure_of(text: str, std_lv: bool = False) -> "Structure":
    """Compile a model's syntax, once for each distinct text."""
    syntax = parse(text)
    if syntax.levels != 2:
        raise InputError(
            "the syntax needs a 'level: 1' and a 'level: 2' block. Single-level models are not "
            "available in this version."
        )
    return Structure(model_table(syntax, std_lv))


class Structure:
    """A two-level parameter table over its items, which are in sorted order."""

    def __init__(self, table: Table) -> None:
        _check_supported(table)
        self.table = table
        self.items = tuple(sorted(table.observed))
        self.levels = ram.build(table, self.items)
        self.numbers = ram.parameter_numbers(table)  # by row
        self.npar = int(self.numbers.max()) + 1
        self.df = len(self.items) * (len(self.items) + 2) - self.npar
        if self.npar == 0:
            raise InputError("the model has no free parameter. Free at least one.")
        self.fixed = np.array([row.value or 0.0 for row in table.rows])
        free = [
            (k, row) for k, row in zip(self.numbers.tolist(), table.rows, strict=True) if k >= 0
        ]
        self.rows_of = dict(reversed(free))  # each parameter's first row
        self.variances = sorted({k for k, row in free if row.is_variance})
        self.stated_start = np.full(self.npar, np.nan)
        for k, row in reversed(free):
            if row.start is not None:
                self.stated_start[k] = row.start
        self.factors = [self._factors(level) for level in (1, 2)]

    def values(self, theta: Floats) -> Floats:
        """Return the value of every row of the table, (R, rows)."""
        return np.where(self.numbers >= 0, theta[:, self.numbers], self.fixed)

    def moments(self, theta: Floats) -> tuple[Floats, Floats, Floats]:
        """Return the implied means, W and B of the items."""
        p = len(self.items)
        (w, first, _), (b, second, _) = (ram.implied_moments(level, theta) for level in self.levels)
        return first[:, :p] + second[:, :p], w[:, :p, :p], b[:, :p, :p]

    def start(self, sample: Sample, sets: Ints, covary: float = 1.0) -> Floats:
        within, between, units = (array[sets] for array in sample.targets)
        theta = np.tile(self.stated_start, (len(sets), 1))
        for level, factors, shares, target in zip(
            self.levels, self.factors, self._covariance_shares, (within, between), strict=True
        ):
            start_level(level, factors, target, units, covary * shares, theta)
        start_means(*self.levels, sample.mean[sets], units, theta)
        return theta

    def maximise(
        self,
        sample: Sample,
        sets: Ints,
        bounded: bool = False,
        max_iterations: int = MAX_ITERATIONS,
        start: Floats | None = None,
    ) -> Minimum:
        """Fit the data sets `sets` of the sample."""
        lower = np.full(self.npar, -np.inf)
        lower[self.variances] = 0.0 if bounded else -np.inf

        def search(sets: Ints, start: Floats) -> Minimum:
            def objective(query: Query) -> None:
                evaluate(*self.levels, sample.classes, sets, query)

            return minimise(objective, start, lower, sample.rows[sets], max_iterations)

        found = search(sets, self.start(sample, sets) if start is None else start)
        for inflation in (1.0, 10.0, 1000.0):  # for fixed values that do not suit the start
            if start is None and (again := found.end == End.infeasible).any():
                cautious = self.start(sample, sets[again], covary=0.0)
                cautious[:, [k for k in self.variances if np.isnan(self.stated_start[k])]] *= (
                    inflation
                )
                for old, new in zip(found, search(sets[again], cautious), strict=True):
                    old[again] = new
        return found

    def expected_derivatives(self, sample: Sample, sets: Ints, theta: Floats) -> Query:
        query = Query.at(theta)
        evaluate(*self.levels, sample.classes, sets, query)
        return query

    def factor_order(self, level: int) -> list[str]:
        """Return a level's factors, each after those that indicate it."""
        block = self.table.at(level)
        order = TopologicalSorter[str](dict.fromkeys(block.latent, ()))
        for row in block.rows:
            if row.op == "=~" and row.rhs in block.latent:
                order.add(row.lhs, row.rhs)
        try:
            return list(order.static_order())
        except CycleError as error:
            names = ", ".join(error.args[1][1:])
            raise InputError(
                f"the factors {names} indicate each other. Remove a loading."
            ) from None

    @cached_property
    def _covariance_shares(self) -> list[Floats]:
        """How much of its sample value each covariance starts with: none if it is of residuals."""

        def shares(level: Ram) -> Floats:
            a, b = level.cells["a"], level.cells["b"]
            predicted = a[level.cells["kind"] == PATH]
            residual = np.isin(a, predicted) | np.isin(b, predicted)
            return np.where(residual, 0.0, np.where(np.maximum(a, b) < len(self.items), 1.0, 0.8))

        return [shares(level) for level in self.levels]

    def _factors(self, level: int) -> Factors:
        place, cells = ram.variables(self.table, self.items, level), self.levels[level - 1].cells
        position = {cell[:3]: i for i, cell in enumerate(cells.tolist())}
        rows = [row for row in self.table.at(level).rows if row.op == "=~" and row.value != 0]
        loadings, variances = [], []
        for name in self.factor_order(level):
            f = place[name]
            if own := [position[PATH, place[row.rhs], f] for row in rows if row.lhs == name]:
                loadings.append(own)
                variances.append(position.get((COVARIANCE, f, f), -1))
        return Factors(
            np.cumsum([0, *map(len, loadings)]),
            np.array([cell for own in loadings for cell in own], dtype=np.int64),
            np.array(variances, dtype=np.int64),
        )


def _check_supported(table: Table) -> None:
    if len(table.observed) > MAX_ITEMS:
        raise InputError(f"the model has over the limit of {MAX_ITEMS} observed variables.")
    for level in (1, 2):
        block = table.at(level)
        absent = set(table.observed) - set(block.observed)
        for row in table.at(3 - level).rows:
            for name in sorted({row.lhs, row.rhs} & absent):
                raise InputError(
                    f"line {row.line} of the syntax: '{name}' is named at level {3 - level} only. "
                    "Variables of one level are not available in this version: check its "
                    f"spelling, or name it at level {level} too, as in '{name} ~~ {name}'."
                )
        for name in Table(tuple(row for row in block.rows if row.line)).covariates:
            raise InputError(
                f"'{name}' only predicts at level {level}. Fixed covariates are not available in "
                f"this version: to model it, add '{name} ~~ {name}' and its covariances with "
                "the other predictors."
            )
