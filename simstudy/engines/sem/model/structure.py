"""A model compiled for fitting: its parameters, and each group's RAM cells."""

from collections.abc import Collection, Mapping, Sequence
from functools import cached_property, lru_cache

import numpy as np

from simstudy.core import Floats, InputError, Ints
from simstudy.engines.sem.model.directions import Model, compiled, for_finite_clusters
from simstudy.engines.sem.model.layout import Layout, layout_of, predictors, with_predictors
from simstudy.engines.sem.model.moments import Levels, Moments
from simstudy.models.lavaan import ram
from simstudy.models.lavaan.constraints import Space, space_of
from simstudy.models.lavaan.ram import Ram
from simstudy.models.lavaan.syntax.parameters import Syntax
from simstudy.models.lavaan.syntax.parser import parse
from simstudy.models.lavaan.syntax.products import components, one_spelling
from simstudy.models.lavaan.syntax.slopes import with_slope_defaults, with_slopes
from simstudy.models.lavaan.syntax.table import SEM, Options, Table, model_table
from simstudy.models.lavaan.syntax.values import parameter_numbers

MAX_PARAMETERS = 4000


@lru_cache(maxsize=256)
def syntax_of(text: str) -> Syntax:
    features = "groups", "constraints", "products", "phantoms", "ordinal", "rv", "whole", "sites"
    syntax = parse(text, frozenset(features))
    if syntax.levels and len({row.level for row in syntax.parameters}) < 2:
        raise InputError(
            "the syntax needs parameters in a 'level: 1' and a 'level: 2' block. For one level, "
            "remove the 'level:' lines."
        )
    if syntax.levels == 3 and len({row.level for row in syntax.parameters}) < 3:
        raise InputError("one of the three 'level:' blocks is empty. Fill it, or write two levels.")
    return with_slopes(syntax, of_model=True)


@lru_cache(maxsize=256)
def structure_of(
    text: str,
    groups: tuple[str, ...] = (),
    options: Options = SEM,
    population_size: int | None = None,
) -> "Structure":
    """Compile a model's syntax, once for each distinct text."""
    table = model_table(syntax_of(text), groups, options)
    layout = layout_of(table, population_size)
    return Structure.conditional(with_slope_defaults(with_predictors(table, layout)), layout)


class Structure:
    """A parameter table over the items of a layout.

    theta holds the `free` parameters, and then the `held` rows, which each data set fixes.
    """

    def __init__(self, table: Table, layout: Layout, held: Collection[int] = ()) -> None:
        self.table = table
        self.layout, self.items = layout, layout.items
        self.held = list(held)
        self.labels = tuple(table.groups)
        rows = list(table.rows)
        for i in self.held:
            rows[i] = rows[i]._replace(value=0.0)
        self.numbers = parameter_numbers(Table(tuple(rows)))  # each row's place in theta
        self.free = int(self.numbers.max()) + 1
        if not 0 < self.free <= MAX_PARAMETERS:
            raise InputError(
                f"the model has {self.free or 'no'} free parameters. It needs from 1 to "
                f"{MAX_PARAMETERS:,}."
            )
        self.free_rows = np.flatnonzero(self.numbers >= 0)
        free = [(int(self.numbers[i]), rows[i]) for i in self.free_rows.tolist()]
        self.numbers[self.held] = self.free + np.arange(len(self.held))
        self.size = self.free + len(self.held)
        self.fixed = np.array([row.value or 0.0 for row in rows])
        self.rows_of = dict(sorted(dict(reversed(free)).items()))  # each parameter's first row
        self.variances = sorted({k for k, row in free if row.is_variance})
        self.intercepts = sorted(self.rows_of.keys() - {k for k, row in free if row.op != "~1"})
        self.stated_start = np.full(self.free, np.nan)
        for k, row in reversed(free):
            if row.start is not None:
                self.stated_start[k] = row.start
        owners = np.array([self.labels.index(row.group) for row in rows])
        self.levels: list[tuple[Ram, ...]] = [
            tuple(
                ram.level_of(own, self.items, k, self.numbers[owners == g].tolist())
                for k in layout.numbers
            )
            for g, own in enumerate(table.groups.values())
        ]
        self._spaces: dict[bool, Space] = {}
        self.npar = len(self.space(False).kept)
        self.df = len(self.labels) * layout.moments - len(self.held) - self.npar

    @classmethod
    def conditional(cls, table: Table, layout: Layout) -> "Structure":
        """Return the structure that holds the moments of covariates."""
        rows = table.rows if any(layout.covariates) else ()
        return cls(table, layout, [i for i, row in enumerate(rows) if layout.is_covariate_row(row)])

    @cached_property
    def uncorrected(self) -> "Structure":
        """The structure without a correction for finite clusters, for generating moments."""
        if not self.layout.population_size:
            return self
        return Structure(self.table, self.layout._replace(population_size=None), self.held)

    @cached_property
    def predictors(self) -> list[tuple[tuple[str, ...], ...]]:
        """Each group's observed variables that only predict, by level."""
        groups = self.table.groups.values()
        return [tuple(predictors(own, k) for k in self.layout.numbers) for own in groups]

    @property
    def has_latent_predictors(self) -> bool:
        return any(own != self.layout.covariates for own in self.predictors)

    @cached_property
    def standardised_rows(self) -> list[int]:
        """A value that is fixed, but not at zero, has a standardised value that is estimated."""
        return [i for i, row in enumerate(self.table.rows) if row.value != 0 and i not in self.held]

    @cached_property
    def names(self) -> list[str]:
        """The name of each free parameter."""
        return [row.name for row in self.rows_of.values()]

    def in_order(self, values: Mapping[str, float]) -> Floats:
        """Return the free parameters' values by their names, with NaN for those that lack one."""
        return np.array([values.get(name, np.nan) for name in self.names])

    def first_values(self, given: Floats | None) -> Floats:
        """Return the start values that the syntax states, else those `given`, and else NaN."""
        stated = self.stated_start
        return stated if given is None else np.where(np.isnan(stated), given, stated)

    def space(self, bounded: bool) -> Space:
        """Return the allowed free parameters; if `bounded`, no variance is negative."""
        if bounded not in self._spaces:
            floor = np.full(self.free, -np.inf)
            floor[self.variances] = 0.0 if bounded else -np.inf

            def values(theta: Floats) -> Floats:
                return self.values(np.pad(theta, [(0, 0), (0, len(self.held))]))

            self._spaces[bounded] = space_of(self.table, self.numbers, self.names, values, floor)
        return self._spaces[bounded]

    @cached_property
    def models(self) -> list[Model]:
        """Each group's model, with derivatives by the free parameters."""
        return self._compiled(self.free)

    @cached_property
    def whole_models(self) -> list[Model]:
        """Each group's model, with derivatives by all of theta."""
        return self._compiled(self.size) if self.held else self.models

    def _compiled(self, free: int) -> list[Model]:
        levels, size, p = self.levels, self.layout.population_size, len(self.items)
        if size:
            levels = [(w, for_finite_clusters(w, b, p, self.layout.both, size)) for w, b in levels]
        return [compiled(own, p, free) for own in levels]

    def values(self, theta: Floats) -> Floats:
        """Return the value of every row of the table, (R, rows)."""
        return np.where(self.numbers >= 0, theta[:, self.numbers], self.fixed)

    def implied(self, theta: Floats, observable: bool = False) -> list[Levels]:
        """Return what each group's levels imply; if `observable`, in samples of finite clusters."""
        levels = [model.levels for model in self.models] if observable else self.levels
        return [tuple(ram.implied(level, theta) for level in own) for own in levels]

    def moments(self, theta: Floats) -> list[Moments]:
        return [Moments.of(levels, len(self.items)) for levels in self.implied(theta)]

    def read_moments(self, rows: list[int] | Ints, moments: Sequence[Moments]) -> Floats:
        """Return, for rows that are means or covariances of items, those of each group."""
        if not len(rows):
            return np.empty((len(moments[0].mean), 0))
        parts = [
            moment.reshape(len(moment), moment.shape[1] ** (moment.ndim - 1))
            for own in moments
            for moment in (own.mean, *own.covariances)
        ]
        return np.hstack(parts).take(self._moment_places[rows], axis=1)

    @cached_property
    def _moment_places(self) -> Ints:
        """Where each row that is a moment stands among all groups' means and covariances."""
        p, item = len(self.items), {name: i for i, name in enumerate(self.items)}
        in_group = p * (len(self.layout.named) * p + 1)
        places = []
        for row in self.table.rows:
            place = item.get(row.lhs, 0)
            if row.op == "~~":
                place = p + ((row.level - 1) * p + place) * p + item.get(row.rhs, 0)
            places.append(self.labels.index(row.group) * in_group + place)
        return np.array(places)


@lru_cache(maxsize=256)
def with_covariates_of(restricted: Structure, general: Structure) -> Structure:
    """Return `restricted` with all covariates of `general`; the further ones have no effects.

    Its free parameters are its own, and its held ones those of `general`.
    """
    if restricted.layout == general.layout:
        return restricted
    table = restricted.table
    spellings = {frozenset(components(name)): name for name in general.items}
    rows = [
        one_spelling(row, spellings) for i, row in enumerate(table.rows) if i not in restricted.held
    ]
    rows += [general.table.rows[i] for i in general.held]
    return Structure.conditional(table.with_rows(rows), general.layout)
