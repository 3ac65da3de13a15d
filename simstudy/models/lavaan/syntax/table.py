"""Complete the stated parameters into a table, with a model's or a population's defaults."""

import re
from collections import Counter
from collections.abc import Collection, Iterable, Iterator
from dataclasses import dataclass
from functools import cached_property, lru_cache
from itertools import combinations
from typing import Any, NamedTuple

from simstudy.core import InputError, suggest
from simstudy.models.lavaan.syntax.groups import in_groups, tie_groups, with_free_markers
from simstudy.models.lavaan.syntax.ordinal import (
    THRESHOLD,
    Ordinal,
    freed_by_thresholds,
    untied_items,
    with_thresholds,
)
from simstudy.models.lavaan.syntax.parameters import Constraint, Definition, Parameter, Syntax
from simstudy.models.lavaan.syntax.products import check_products, unattached
from simstudy.models.lavaan.syntax.references import is_hidden, with_references

MAX_VARIABLES = 500


class Options(NamedTuple):
    """The options of lavaan that decide a model's defaults."""

    std_lv: bool = False
    growth: bool = False  # the defaults of `lavaan::growth`
    orthogonal: bool = False
    equal: tuple[str, ...] = ()  # group.equal
    partial: tuple[str, ...] = ()  # group.partial
    ordinal: Ordinal | None = None  # ordered, with parameterization


SEM = Options()


def unique(names: Iterable[str]) -> tuple[str, ...]:
    return tuple(dict.fromkeys(names))


@dataclass(frozen=True)
class Table:
    """Parameters, and the definitions that use their labels."""

    rows: tuple[Parameter, ...]
    definitions: tuple[Definition, ...] = ()
    constraints: tuple[Constraint, ...] = ()

    @cached_property
    def groups(self) -> dict[str, "Table"]:
        """The rows of each group by its label, which is empty if there are no groups."""
        rows: dict[str, list[Parameter]] = {}
        for row in self.rows:
            rows.setdefault(row.group, []).append(row)
        return {label: Table(tuple(own)) for label, own in rows.items()}

    @cached_property
    def names(self) -> list[str]:
        return [row.name for row in self.rows]

    @cached_property
    def depth(self) -> int:
        """The highest level that has a row."""
        return max([row.level for row in self.rows], default=1)

    @property
    def levels(self) -> range:
        """The numbers of its levels. A single level has an empty second one."""
        return range(1, max(self.depth, 2) + 1)

    def at(self, level: int) -> "Table":
        return self._levels.get(level) or Table(())

    @cached_property
    def _levels(self) -> dict[int, "Table"]:
        return {k: Table(tuple([r for r in self.rows if r.level == k])) for k in self.levels}

    def with_values(self, values: Iterable[float]) -> "Table":
        """Return the rows alone, each fixed at its value."""
        return Table(tuple(r._replace(value=v) for r, v in zip(self.rows, values, strict=True)))

    def with_rows(self, rows: Iterable[Parameter]) -> "Table":
        """Return other rows, with the definitions and constraints whose labels they have."""
        rows, definitions = tuple(rows), []
        known = {row.label for row in rows}
        for line in self.definitions:
            if known.issuperset(line.expression.names):
                definitions.append(line)
                known.add(line.name)
        kept = (c for c in self.constraints if known.issuperset(c.lhs.names + c.rhs.names))
        return Table(rows, tuple(definitions), tuple(kept))

    def sides(self, op: str, side: str) -> tuple[str, ...]:
        return unique([getattr(row, side) for row in self.rows if row.op == op])

    @cached_property
    def latent(self) -> tuple[str, ...]:
        return self.sides("=~", "lhs")

    @cached_property
    def observed(self) -> tuple[str, ...]:
        """Indicators first, as lavaan orders them."""
        named = [n for row in self.rows for n in (row.lhs, row.rhs * (row.op != THRESHOLD))]
        others = {"", *self.latent}
        return tuple([n for n in unique((*self.sides("=~", "rhs"), *named)) if n not in others])

    @property
    def scales(self) -> dict[str, float]:
        """The fixed loadings and factor variances of the first group, by names without it."""
        return {
            row._replace(group="").name: row.value
            for row in self.groups[self.rows[0].group].rows
            if row.value and row.lhs in self.latent and (row.op == "=~" or row.is_variance)
        }

    @cached_property
    def covariates(self) -> tuple[str, ...]:
        """Observed variables that only predict."""
        modelled = {row.lhs for row in self.rows} | {r.rhs for r in self.rows if r.op != "~"}
        return tuple(name for name in self.observed if name not in modelled)


def model_table(syntax: Syntax, groups: tuple[str, ...] = (), options: Options = SEM) -> Table:
    """Apply the defaults of `lavaan::sem` in each of `groups`."""
    completed: list[list[Parameter]] = []
    for number, own in enumerate(in_groups(syntax, groups)):
        if number and "loadings" in options.equal:
            own = tuple(with_free_markers(own, options.partial))
        stated, rows = _checked(own), []
        for level in stated.levels:
            above = {name for k in stated.levels[level:] for name in stated.at(k).observed}
            block = stated.at(level)
            rows += _overlay(block.rows, _model_defaults(block, level, options, above))
        rows = with_thresholds(rows, options.ordinal)
        completed.append([row._replace(group=own[0].group) for row in rows] if groups else rows)
    untied = untied_items(completed[0], options.partial, options.ordinal)
    partial = [name for name in options.partial if name not in untied]
    rows = tie_groups(completed, options.equal, options.std_lv, partial)
    rows = freed_by_thresholds(rows, options.equal, options.ordinal, untied.values())
    rows = with_references(rows, groups)
    table = Table(_share_values(rows), syntax.definitions, syntax.constraints)
    check_definitions(table)
    return table


def population_table(syntax: Syntax, groups: tuple[str, ...] = ()) -> Table:
    """Give unstated variances the value 1, and all else that is unstated 0."""
    stated = Table(_share_values(row for own in in_groups(syntax, groups) for row in own))
    rows = [row for own in stated.groups.values() for row in _population_rows(own.rows)]
    table = Table(tuple(rows), syntax.definitions)
    check_definitions(table)
    return table


def _population_rows(rows: tuple[Parameter, ...]) -> tuple[Parameter, ...]:
    if lacking := [row for row in rows if row.value is None and not row.random]:
        first = lacking[0]
        raise InputError(
            f"a population needs a value for {', '.join(row.name for row in lacking)} "
            f"(from line {first.line} of the syntax). Write each as in "
            f"'{first.written('0.5*')}'."
        )
    return rows + _unstated(tuple([(row[:5], row.lag) for row in rows]), rows[0].group)


@lru_cache(maxsize=256)  # the cells of a grid mostly differ in their values alone
def _unstated(shape: tuple[tuple[Any, int], ...], group: str) -> tuple[Parameter, ...]:
    """Check a population's rows, which `shape` has without their values; return those it omits."""
    stated = _checked(tuple(Parameter(*own)._replace(lag=lag) for own, lag in shape))
    spellings: dict[str, str] = {}
    for name in stated.latent + stated.observed:  # a slip would add a variable of its own
        other = spellings.setdefault(name.casefold(), name)
        if (
            other != name
            and name in stated.observed
            and not any(name in (r.lhs, r.rhs) for r in stated.rows if not r.is_variance)
        ):
            raise InputError(f"'{name}' has only a variance. Did you mean '{other}'?")
    keys, rows = {row.key for row in stated.rows}, []
    for level in stated.levels:
        for name in stated.at(level).observed + stated.at(level).latent:
            rows.append(Parameter(name, "~~", name, level, value=1.0, group=group))
            rows.append(Parameter(name, "~1", "", level, value=0.0, group=group))
    return tuple(row for row in rows if row.key not in keys)


def _checked(rows: tuple[Parameter, ...]) -> Table:
    table = Table(rows)
    if len(table.observed + table.latent) > MAX_VARIABLES:
        raise InputError(f"the syntax is over the limit of {MAX_VARIABLES} variables.")
    check_products(rows)
    level_of = {row.lhs: row.level for row in rows if row.op == "=~"}
    elsewhere = {k: level_of.keys() - set(table.at(k).latent) for k in table.levels}
    for row in table.rows:
        if row.op == "~" and row.lhs == row.term:
            raise row.fault(f"'{row.lhs}' cannot depend on itself. Remove that term.")
        for name in {row.lhs, row.rhs} & elsewhere[row.level]:
            raise row.fault(
                f"'{name}' is a factor at level {level_of[name]}, but has no "
                f"indicators at level {row.level}. Define it there with =~, or rename it."
            )
    return table


def _model_defaults(
    block: Table, level: int, options: Options, zero_mean: set[str]
) -> Iterator[Parameter]:
    """Yield one level's default rows. A row with a value is fixed unless the syntax frees it."""
    std_lv, loadings = options.std_lv, [row for row in block.rows if row.op == "=~"]
    if not std_lv:
        for factor in block.latent:
            first = next(row for row in loadings if row.lhs == factor)
            yield Parameter(factor, "=~", first.rhs, level, value=1.0)

    indicators, loads = Counter(r.lhs for r in loadings), Counter(r.rhs for r in loadings)
    single = {r.rhs for r in loadings if indicators[r.lhs] == loads[r.rhs] == 1 and r.lhs != r.rhs}
    single -= {row.lhs for row in block.rows if row.is_variance}
    products = unattached(block.rows)  # as if their variances were stated: they are no covariates
    for name in block.observed:
        line = products[name].line if name in products else 0
        yield Parameter(name, "~~", name, level, line, value=0.0 if name in single else None)
    for name in block.latent:
        yield Parameter(
            name, "~~", name, level, value=1.0 if std_lv else 0.0 if name in single else None
        )

    present = Table(tuple(row for row in block.rows if not row.lag))
    outcomes, predictors = present.sides("~", "lhs"), present.sides("~", "rhs")
    exogenous = [name for name in block.latent if name not in loads and name not in outcomes]
    final = [name for name in outcomes if name not in loads and name not in predictors]
    stated = {row.key for row in block.rows}
    for a, b in (*combinations(exogenous, 2), *combinations(final, 2)):
        row = Parameter(a, "~~", b, level)
        apart = options.orthogonal and {a, b} <= {*block.latent} and row.key not in stated
        yield row._replace(value=0.0) if apart else row

    free = _free_means(block, options.growth, zero_mean)
    for name in block.observed + block.latent:
        yield Parameter(name, "~1", "", level, value=None if name in free else 0.0)


def _free_means(block: Table, growth: bool, zero_mean: set[str]) -> set[str]:
    """Return the variables whose intercepts are free. Those in `zero_mean` have theirs above."""
    stated = set(block.sides("~1", "lhs"))
    if not growth:
        return (stated | set(block.observed)) - zero_mean
    above = set(zero_mean)
    for _ in block.latent:  # a factor of such variables has its mean there too
        above |= {row.lhs for row in block.rows if row.op == "=~" and row.rhs in above}
    return (stated - zero_mean) | ({*block.latent, *block.covariates} - above)


def _overlay(stated: Iterable[Parameter], defaults: Iterable[Parameter]) -> list[Parameter]:
    rows = {row.key: row for row in stated}
    for default in defaults:
        row = rows.setdefault(default.key, default)
        if default.value is not None and row.value is None and not row.freed:
            # As in lavaan, start() on a parameter that is fixed by default sets its value.
            rows[row.key] = row._replace(value=default.value if row.start is None else row.start)
    return list(rows.values())


def _share_values(rows: Iterable[Parameter]) -> tuple[Parameter, ...]:
    """Fix every row that shares its label with a fixed one."""
    rows = tuple(rows)
    fixed: dict[str, Parameter] = {}
    for row in rows:
        if row.label and row.value is not None:
            other = fixed.setdefault(row.label, row)
            if other.value != row.value:
                raise row.fault(
                    f"the label '{row.label}' ties {row.name} "
                    f"(fixed at {row.value}) to {other.name} (fixed at {other.value}). "
                    "Give them one value, or different labels."
                )
    if not fixed:
        return rows
    return tuple(r._replace(value=fixed[r.label].value) if r.label in fixed else r for r in rows)


def check_definitions(table: Table) -> None:
    known = dict.fromkeys(r.label for r in table.rows if r.label and not is_hidden(r.label))
    for name, expression, line in table.definitions:
        where = f"line {line} of the syntax"
        if name in known:
            raise InputError(f"{where}: '{name}' is already a label or a definition. Rename it.")
        check_labels(expression.names, known, where)
        known[name] = None
    for lhs, _, rhs, line in table.constraints:
        check_labels((*lhs.names, *rhs.names), known, f"line {line} of the syntax")


def check_labels(names: Iterable[str], known: Collection[str], place: str) -> None:
    for name in names:
        if name not in known:
            remedy = f"Label a parameter with {name}*."
            if re.fullmatch(r"\.p[0-9]+\.", name):
                remedy = "lavaan's own labels are not supported. Label that parameter, as in a*x."
            elif known:
                remedy = suggest(name, known)
            raise InputError(f"{place}: '{name}' is neither a label nor a definition. {remedy}")
