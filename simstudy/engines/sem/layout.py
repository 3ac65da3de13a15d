"""At which levels a model has each observed variable, and which of them it conditions on."""

from itertools import combinations
from typing import NamedTuple

from simstudy.core import InputError
from simstudy.syntax.parameters import Parameter
from simstudy.syntax.table import Table

MAX_ITEMS = 60


class Layout(NamedTuple):
    """The items of the within level only, of both levels, and of the between level only."""

    items: tuple[str, ...]  # each kind sorted
    only_within: int
    varying: int  # how many have a within part
    covariates: tuple[tuple[str, ...], tuple[str, ...]] = ((), ())  # by level
    population_size: int | None = None

    @property
    def levels(self) -> int:
        return 1 if self.only_within == len(self.items) else 2

    def at(self, level: int) -> tuple[str, ...]:
        return self.items[: self.varying] if level == 1 else self.items[self.only_within :]

    @property
    def both(self) -> range:
        return range(self.only_within, self.varying)

    @property
    def conditioned(self) -> tuple[list[int], list[int]]:
        """The places of the covariates that have one level only, by level."""
        first, second = ([self.items.index(name) for name in own] for own in self.covariates)
        return [i for i in first if i < self.only_within], [i for i in second if i >= self.varying]

    @property
    def splits_covariates(self) -> bool:
        return sum(map(len, self.conditioned)) < sum(map(len, self.covariates))

    @property
    def loose_means(self) -> list[str]:
        """The level-2 covariates whose level-1 part may have a mean, so that theirs is unknown."""
        of_both = (name for name in self.covariates[1] if name in self.at(1) and self.only_within)
        return [name for name in of_both if name not in self.covariates[0]]

    @property
    def moments(self) -> int:
        """The number of means, variances and covariances."""
        return len(self.items) + sum(len(self.at(k)) * (len(self.at(k)) + 1) // 2 for k in (1, 2))

    def is_covariate_row(self, row: Parameter) -> bool:
        """Say whether a row is a moment of covariates, which no model estimates."""
        own = self.covariates[row.level - 1]
        if row.op == "~1":
            at_home = row.level == 2 or row.lhs not in self.at(2)
            return row.lhs in own and at_home and row.lhs not in self.loose_means
        return row.op == "~~" and row.lhs in own and row.rhs in own

    def rows(self, level: int, group: str = "", covary: bool = True) -> list[Parameter]:
        """Return a level's free moments: saturated, or with covariances of covariates only."""
        names = self.at(level)
        pairs = combinations(names if covary else self.covariates[level - 1], 2)
        rows = [Parameter(a, "~~", b, level) for a, b in (*zip(names, names, strict=True), *pairs)]
        rows += [Parameter(a, "~1", "", level) for a in names if level == 2 or a not in self.at(2)]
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
    return layout._replace(population_size=population_size)


def _of_group(table: Table) -> Layout:
    if len(table.observed) > MAX_ITEMS:
        raise InputError(f"the model has over the limit of {MAX_ITEMS} observed variables.")
    first, second = (set(table.at(level).observed) for level in (1, 2))
    items = *sorted(first - second), *sorted(first & second), *sorted(second - first)
    one, two = (
        tuple(sorted(Table(tuple(row for row in table.at(k).rows if row.line)).covariates))
        for k in (1, 2)
    )
    return Layout(items, len(first - second), len(first), (one, two))


def with_covariates(table: Table, layout: Layout) -> Table:
    """Give each group's covariates all their moments, untied."""
    if not any(layout.covariates):
        return table
    rows = []
    for label, own in table.groups.items():
        loose = {Parameter(name, "~1", "", 2).key for name in layout.loose_means}
        kept = (row for row in own.rows if not layout.is_covariate_row(row))
        rows += [row._replace(label=None) if row.key in loose else row for row in kept]
        for level in (1, 2):
            rows += filter(layout.is_covariate_row, layout.rows(level, label, covary=False))
    return Table(tuple(rows), table.definitions, table.constraints)
