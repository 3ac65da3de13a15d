"""Random slopes, `y ~ rv("s")*x`, and the whole of a predictor, `y ~ whole(m)`.

A slope is a factor of level 2 without indicators, and its path's own row is fixed at 0. `whole(m)`
is a covariate of level 1 that has the values of m, so the sum of its parts at both levels.
"""

from collections.abc import Iterable, Iterator
from itertools import combinations
from typing import NamedTuple

from simstudy.core import InputError
from simstudy.models.lavaan.syntax.parameters import Parameter, Syntax
from simstudy.models.lavaan.syntax.products import components
from simstudy.models.lavaan.syntax.table import Table, unique
from simstudy.models.order import ordered

MAX_INTEGRATED = 4
MAX_SLOPES = 30


def whole(name: str) -> str:
    return f"whole({name})"


def is_whole(name: str) -> bool:
    return name.startswith("whole(")


def bare(name: str) -> str:
    """Return the variable in `whole(...)`, or any other name as it is."""
    return name[len("whole(") : -1] if is_whole(name) else name


def slope_names(rows: Iterable[Parameter]) -> tuple[str, ...]:
    return unique(row.random for row in rows if row.random)


def has_slopes(rows: Iterable[Parameter]) -> bool:
    """Say whether two covariance matrices cannot describe the model."""
    return any(row.random or is_whole(row.rhs) for row in rows)


def with_slopes(syntax: Syntax, of_model: bool) -> Syntax:
    """Check the slopes and declare them at level 2. A model's have a free mean and variance."""
    if not has_slopes(syntax.parameters):
        return syntax
    rows: list[Parameter] = []
    for group in Table(syntax.parameters).groups.values():
        for row in group.rows:
            _check(row, group, syntax.levels)
        own = [_path(row, group) for row in group.rows]
        _check_repeats(own)
        level_one_order(own)
        rows += _declared(own, of_model)
    return syntax._replace(parameters=tuple(rows))


def _check(row: Parameter, group: Table, levels: int) -> None:
    names = slope_names(group.rows)
    if row.level == 1 and (taken := {row.lhs, bare(row.rhs)} & {*names}):
        raise row.fault(f"'{min(taken)}' names a slope and a variable. Rename the slope.")
    if row.op == "=~" and row.lhs in names:
        raise row.fault(f"a slope has no indicators. Write '{row.rhs} ~ {row.lhs}'.")
    if not (row.random or is_whole(row.rhs)):
        return
    what = "rv()" if row.random else "whole()"
    if levels != 2:
        raise row.fault(
            f"{what} is for models of two levels, with a 'level: 1' and a 'level: 2' "
            'block. For a regression with other groupings use engine = "mixed".'
        )
    if (row.level, row.op) != (1, "~"):
        raise row.fault(
            f'{what} stands in a regression of level 1, as in y ~ rv("s")*x. A variable '
            "that is named at both levels has a random intercept already."
        )
    if is_whole(row.rhs) and bare(row.rhs) in group.latent:
        raise row.fault("whole() takes an observed variable, and not a factor.")
    plain = Parameter(*row[:5], random=row.random, group=row.group)
    if row.random and row != plain:
        raise row.fault(
            f"a random slope has no value, label or bound of its own. Give them to its "
            f"mean at level 2, as in '{row.random} ~ 0.4*1' or '{row.random} ~ b*1'."
        )


def _path(row: Parameter, group: Table) -> Parameter:
    """Spell a predictor of level 1 only, which is whole anyway, as its likelihood needs it."""
    name = bare(row.rhs)
    if (row.random or is_whole(row.rhs)) and name not in group.latent + group.at(2).observed:
        is_covariate = name in group.at(1).covariates or name not in group.observed
        row = row._replace(rhs=name if is_covariate or components(name) else whole(name))
    return row._replace(value=0.0) if row.random else row


def _check_repeats(rows: list[Parameter]) -> None:
    if len(slope_names(rows)) > MAX_SLOPES:
        raise InputError(f"the syntax is over the limit of {MAX_SLOPES} random slopes.")
    seen = set()
    for row in rows:
        key = row._replace(rhs=bare(row.rhs)).key
        if key in seen:
            raise row.fault(
                f"'{row.lhs}' is regressed on both {key[3]} and "
                f"{whole(key[3])}. Keep one, and regress on {key[3]} at level 2 for the rest."
            )
        seen.add(key)


def level_one_order(rows: Iterable[Parameter]) -> tuple[str, ...]:
    """Return the variables on the paths of level 1, each after its predictors."""
    parents: dict[str, list[str]] = {}
    for row in rows:
        level, op, outcome, predictor = row.key
        if (level, op) == (1, "~") and (row.random or row.value != 0):
            parents.setdefault(outcome, []).append(bare(predictor))
    fault = "the paths {} form a loop, which rv() and whole() do not allow. Remove one of them."
    return ordered(parents, fault)


def _declared(rows: list[Parameter], of_model: bool) -> Iterator[Parameter]:
    group, stated = rows[0].group, {row.key: row for row in rows}
    for row in rows:
        if is_whole(row.rhs):  # the variable is of level 1, and has the defaults of a predictor
            part = row._replace(rhs=bare(row.rhs))
            stated[part.key] = Parameter(*part[:5], value=0.0, group=group)
    for name, line in {row.random: row.line for row in rows if row.random}.items():
        phantom = Parameter(name, "=~", name, 2, line, value=0.0, group=group)
        stated[phantom.key] = phantom
        for op, rhs in (("~1", ""), ("~~", name)) if of_model else ():
            row = Parameter(name, op, rhs, 2, group=group)
            row = stated.get(row.key, row)
            stated[row.key] = row._replace(freed=row.value is None)
    return iter(stated.values())


def integrated_slopes(group: Table) -> tuple[str, ...]:
    """Return a model's slopes that multiply anything but a covariate."""
    stated = Table(tuple(row for row in group.at(1).rows if row.line))
    covariates = {*stated.covariates} - {*group.at(2).observed}
    return slope_names(row for row in group.rows if row.rhs not in covariates)


def with_slope_defaults(table: Table) -> Table:
    """Finish a model's table. A slope covaries only where that is stated, and so does a whole.

    An integrated slope has no likelihood with a negative variance, so that is bounded.
    """
    if not has_slopes(table.rows):
        return table
    rows: list[Parameter] = []
    for group in table.groups.values():
        apart = {*slope_names(group.rows), *filter(is_whole, group.observed)}
        integrated = integrated_slopes(group)
        if len(integrated) > MAX_INTEGRATED:
            raise InputError(
                f"{len(integrated)} slopes multiply a factor or a latent part, and the limit is "
                f"{MAX_INTEGRATED}. Use whole() or a column that is centred on its cluster means."
            )
        for row in group.rows:
            if row.is_variance and row.lhs in integrated and row.value is None:
                row = row._replace(lower=max(row.lower or 0.0, 0.0))
            if row.line or row.op != "~~" or row.is_variance or not apart & {row.lhs, row.rhs}:
                rows.append(row)
    return table.with_rows(rows)


def is_implicit(row: Parameter, table: Table) -> bool:
    """Say whether a row is only there to declare a slope or a whole, and is not for users."""
    if row.is_phantom:
        return row.lhs in slope_names(table.rows)
    if row.op == "~" and row.value == 0 and not row.random:
        return any(other[:4] == (row.lhs, "~", whole(row.rhs), row.level) for other in table.rows)
    return is_whole(row.lhs)


def unstated_covariances(group: Table) -> list[str]:
    """Return the covariances of a slope with another effect that are 0 because none is stated.

    Indicators are left out, and so are pairs that a path joins.
    """
    block, slopes = group.at(2), slope_names(group.rows)
    indicators = {row.rhs for row in block.rows if row.op == "=~" and not row.is_phantom}
    effects = [*(name for name in block.observed if name in group.at(1).observed), *block.latent]
    effects = [name for name in effects if name not in indicators]
    joined = {frozenset(row.key[2:]) for row in block.rows}
    return [
        f"{a} ~~ {b}"
        for a, b in combinations(effects, 2)
        if {a, b} & {*slopes} and frozenset((a, b)) not in joined
    ]


class Path(NamedTuple):
    """A path of level 1."""

    outcome: str
    predictor: str
    is_whole: bool  # whether it multiplies an observed variable with its part of level 2, if any
    row: Parameter


def paths_of(group: Table) -> list[Path]:
    """Return the paths of level 1 that are random, or not fixed at 0."""
    latent = {*group.at(1).latent, *group.at(2).observed}
    return [
        Path(row.key[2], bare(row.key[3]), row.key[3] not in latent, row)
        for row in group.at(1).rows
        if row.key[1] == "~" and (row.random or row.value != 0)
    ]


def affected(paths: list[Path], names: Iterable[str]) -> set[str]:
    """Return `names` and all that the paths lead to from them."""
    found = set(names)
    while more := {path.outcome for path in paths if path.predictor in found} - found:
        found |= more
    return found


def drawn_variables(table: Table) -> tuple[str, ...]:
    """Return the observed variables that are columns of their own."""
    return tuple(name for name in table.observed if not is_whole(name))


def chains(paths: list[Path]) -> Iterator[tuple[Path, Path]]:
    """Yield the pairs of paths of which the first leads to the second."""
    for first in paths:
        onward = affected(paths, [first.outcome])
        yield from ((first, second) for second in paths if second.predictor in onward)


def mean_label(group: Table, path: Path) -> str | None:
    """Return the label of a path, or of its random slope's intercept."""
    key = (2, "~1", path.row.random, "") if path.row.random else path.row.key
    return next(row.label for row in group.rows if row.key == key)


def covariance_row(group: Table, first: Path, second: Path) -> Parameter | None:
    """Return the covariance of two paths' random slopes, if the table has it."""
    key = Parameter(first.row.random or "", "~~", second.row.random or "", 2).key
    return next((row for row in group.rows if row.key == key), None)
