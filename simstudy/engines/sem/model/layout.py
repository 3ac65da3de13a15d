"""At which levels a model has each observed variable, and which of them it conditions on."""

from collections.abc import Sequence
from itertools import chain, combinations
from typing import NamedTuple

from simstudy.core import InputError
from simstudy.models.lavaan.syntax.parameters import Parameter
from simstudy.models.lavaan.syntax.slopes import has_slopes
from simstudy.models.lavaan.syntax.table import Table

MAX_ITEMS = 60
MAX_ITEMS_OF_THREE_LEVELS = 30


class Layout(NamedTuple):
    """A model's items, in the order of their lowest level, their highest, and their names."""

    items: tuple[str, ...]
    named: tuple[tuple[str, ...], ...]  # by level. A single level has an empty second one.
    covariates: tuple[tuple[str, ...], ...]  # of one level only, by level
    population_size: int | None = None
    has_slopes: bool = False  # random ones, or any of a whole variable

    @property
    def levels(self) -> int:
        return len(self.named) if self.named[-1] else 1

    @property
    def numbers(self) -> range:
        return range(1, len(self.named) + 1)

    def at(self, level: int) -> tuple[str, ...]:
        return self.named[level - 1]

    def places(self, level: int) -> list[int]:
        return [self.items.index(name) for name in self.at(level)]

    def lowest(self, name: str) -> int:
        return min(k for k in self.numbers if name in self.at(k))

    def highest(self, name: str) -> int:
        return max((k for k in self.numbers if name in self.at(k)), default=0)

    @property
    def only_within(self) -> int:
        """How many items are of level 1 alone."""
        return len(self.items) - len(set().union(*self.named[1:]))

    @property
    def varying(self) -> int:
        """How many items have a part at level 1."""
        return len(self.named[0])

    @property
    def both(self) -> range:
        """The places of the items that have parts at level 1 and above."""
        return range(self.only_within, self.varying)

    @property
    def shared(self) -> list[tuple[int, int]]:
        """Each upper level, with the place of each item that it shares with another level."""
        return [
            (k, i)
            for k in self.numbers[1:]
            for i in self.places(k)
            if self.lowest(self.items[i]) < self.highest(self.items[i])
        ]

    @property
    def all_covariates(self) -> set[str]:
        return set().union(*self.covariates)

    @property
    def conditioned(self) -> list[list[int]]:
        """The places of the covariates, by level."""
        return [[self.items.index(name) for name in own] for own in self.covariates]

    @property
    def moments(self) -> int:
        """The number of means, variances and covariances."""
        return len(self.items) + sum(len(own) * (len(own) + 1) // 2 for own in self.named)

    def is_covariate_row(self, row: Parameter) -> bool:
        """Say whether a row is a moment of covariates, which no model estimates."""
        return self.is_moment_of(self.covariates[row.level - 1], row)

    def is_moment_of(self, names: Sequence[str], row: Parameter) -> bool:
        """Say whether a row is a mean, variance or covariance of `names`."""
        if row.op == "~1":
            return row.lhs in names and row.level >= self.highest(row.lhs)
        return row.op == "~~" and row.lhs in names and row.rhs in names

    def rows(
        self, level: int, group: str = "", covary: Sequence[str] | None = None
    ) -> list[Parameter]:
        """Return a level's free moments: saturated, or with covariances among `covary` only."""
        names = self.at(level)
        pairs = combinations(names if covary is None else covary, 2)
        rows = [Parameter(a, "~~", b, level) for a, b in (*zip(names, names, strict=True), *pairs)]
        rows += [Parameter(a, "~1", "", level) for a in names if level == self.highest(a)]
        return [row._replace(group=group) for row in rows] if group else rows


def layout_of(table: Table, population_size: int | None) -> Layout:
    layouts = {label: _of_group(own) for label, own in table.groups.items()}
    (first, layout), *others = layouts.items()
    for label, other in others:
        if other != layout:
            raise InputError(
                f"the groups {first} and {label} differ in their observed variables or covariates. "
                "Name the same ones at each level of every group."
            )
    return layout._replace(population_size=population_size, has_slopes=has_slopes(table.rows))


def _of_group(table: Table) -> Layout:
    if len(table.observed) > (most := MAX_ITEMS if table.depth < 3 else MAX_ITEMS_OF_THREE_LEVELS):
        raise InputError(f"the model has over the limit of {most} observed variables.")
    named = {k: table.at(k).observed for k in table.levels}
    levels = {name: [k for k in named if name in named[k]] for name in chain(*named.values())}
    items = tuple(sorted(levels, key=lambda name: (levels[name][0], levels[name][-1], name)))
    return Layout(
        items,
        tuple(tuple(name for name in items if k in levels[name]) for k in named),
        tuple(tuple(name for name in predictors(table, k) if levels[name] == [k]) for k in named),
    )


def predictors(group: Table, level: int) -> tuple[str, ...]:
    """Return the observed variables of which a level's syntax says only that they predict.

    One that has this level alone is a covariate. One of several levels enters by a latent part,
    whose moments no sample shows, so they are estimated.
    """
    return tuple(sorted(Table(tuple(row for row in group.at(level).rows if row.line)).covariates))


def with_predictors(table: Table, layout: Layout) -> Table:
    """Give each group's predictors all their moments, untied."""
    rows = []
    for label, group in table.groups.items():
        names = {level: predictors(group, level) for level in layout.numbers}
        rows += [row for row in group.rows if not layout.is_moment_of(names[row.level], row)]
        for level, own in names.items():
            rows += [row for row in layout.rows(level, label, own) if layout.is_moment_of(own, row)]
    return table.with_rows(rows)
