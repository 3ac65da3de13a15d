"""The defaults of ordinal items: their thresholds, and what sets their origin and unit."""

import re
from collections.abc import Collection
from typing import NamedTuple

from simstudy.core import InputError
from simstudy.models.lavaan.syntax.parameters import Parameter
from simstudy.models.lavaan.syntax.references import spellings, squeezed

THRESHOLD, SCALE = "|", "~*~"
IS_THRESHOLD = re.compile(r"t([1-9][0-9]{0,5})").fullmatch


class Ordinal(NamedTuple):
    """A model's ordinal items. Each is a normal response y*, cut at its thresholds."""

    categories: tuple[tuple[str, tuple[float, ...]], ...]  # each item, with its values in order
    delta: bool  # whether the unit of y* is its SD; else that of its residual


def has_unit(row: Parameter) -> bool:
    """Say whether a row can be standardised by the SDs of its own level."""
    return row.op != SCALE and (row.op != THRESHOLD or row.level == 1)


def with_thresholds(rows: list[Parameter], ordinal: Ordinal | None) -> list[Parameter]:
    """Give one group's complete rows those of its ordinal items. What the syntax states is free.

    Under delta, an item's residual variance is left free here: it is what the rest leaves.
    """
    counts = {name: len(own) - 1 for name, own in (ordinal.categories if ordinal else ())}
    level_of = {row.lhs: row.level for row in rows if row.is_variance}  # the highest
    for row in rows:
        if row.line:
            _check(row, counts, level_of, bool(ordinal and ordinal.delta))
    if not ordinal:
        return rows
    completed = {}
    for row in rows:
        if row.lhs in counts and not row.line:
            if row.op == "~1":
                row = row._replace(value=0.0)
            elif row.is_variance and row.level == 1:
                row = row._replace(value=None if ordinal.delta else 1.0)
        completed[row.key] = row
    for name, count in counts.items():
        added = [Parameter(name, THRESHOLD, f"t{k + 1}", level_of[name]) for k in range(count)]
        added += [Parameter(name, SCALE, name, 1, value=1.0)] * ordinal.delta
        for row in added:
            completed[row.key] = completed.pop(row.key, row)
    return sorted(completed.values(), key=lambda row: row.level)


def _check(row: Parameter, counts: dict[str, int], level_of: dict[str, int], delta: bool) -> None:
    if row.op in (THRESHOLD, SCALE) and row.lhs not in counts:
        raise row.fault(f"'{row.op}' is for ordinal items. Add '{row.lhs}' to ordered.")
    if row.op == THRESHOLD:
        count = counts[row.lhs]
        if not (number := IS_THRESHOLD(row.rhs)) or int(number[1]) > count:
            raise row.fault(
                f"'{row.lhs}' has {count + 1} categories, so its thresholds are "
                f"{'t1 to ' * (count > 1)}t{count}. Remove '{row.rhs}'."
            )
        if row.level != level_of[row.lhs]:
            raise row.fault(
                f"the thresholds of '{row.lhs}' belong to level {level_of[row.lhs]}. "
                "Move them there."
            )
    if row.op == SCALE and row.lhs != row.rhs:
        raise row.fault(f"a scale has one item. Write '{row.lhs} ~*~ {row.lhs}'.")
    if row.op == SCALE and not delta:
        raise row.fault(
            f"under theta, which two levels always use, an item's unit is its residual "
            f"SD. State '{row.lhs} ~~ {row.lhs}' in place of '~*~'."
        )
    if delta and row.is_variance and row.lhs in counts:
        raise row.fault(
            f"under delta, the residual variance of '{row.lhs}' is no parameter. Use "
            'parameterization = "theta", or remove it.'
        )


def untied_items(
    rows: list[Parameter], partial: Collection[str], ordinal: Ordinal | None
) -> dict[str, Parameter]:
    """Return the names in `partial` of an ordinal item's default intercept or within variance.

    `rows` are the first group's, where those are fixed. An intercept is that of the highest level.
    """
    items = dict(ordinal.categories if ordinal else ())
    known = {
        name: row
        for row in rows
        if row.lhs in items and (row.op == "~1" or (row.is_variance and row.level == 1))
        for name in spellings(row) + spellings(row._replace(level=1))
    }
    found = ((name, known.get(squeezed(name))) for name in partial)
    return {name: row for name, row in found if row and not row.line}


def freed_by_thresholds(
    rows: list[Parameter],
    equal: Collection[str],
    ordinal: Ordinal | None,
    untied: Collection[Parameter] = (),
) -> list[Parameter]:
    """Free in later groups what tied thresholds identify (Wu and Estabrook 2016).

    One sets an item's origin and a second its unit. If the intercepts are tied too, the origin
    passes to the factors. Intercepts and variances that are `untied` stay free.
    """
    if not ordinal:
        return rows
    if "thresholds" not in equal:
        _check_intercepts(rows, equal)
        return rows
    first = rows[0].group
    labels = {row.label for row in rows if row.group == first and row.op == THRESHOLD} - {None}
    tied: dict[tuple[str, str], list[int]] = {}  # the level of each tied threshold of an item
    for row in rows:
        if row.group != first and row.op == THRESHOLD and row.label in labels:
            tied.setdefault((row.group, row.lhs), []).append(row.level)
    located = {
        (row.group, row.level, row.lhs)
        for row in rows
        if row.op == "=~" and row.level in tied.get((row.group, row.rhs), ())
    }
    fixed_origin = "intercepts" in equal
    exempt = {row.key for row in untied}

    def is_freed(row: Parameter) -> bool:
        own = tied.get((row.group, row.lhs), [])
        if row.op == "~1" and fixed_origin and row.key not in exempt:
            return (row.group, row.level, row.lhs) in located and "means" not in equal
        if row.op == "~1":
            return row.level in own
        fixes_unit = len(own) > 1 or (bool(own) and fixed_origin and "loadings" in equal)
        if ordinal.delta:
            return fixes_unit and row.op == SCALE
        is_tied = "residuals" in equal and row.key not in exempt
        return fixes_unit and row.is_variance and row.level == 1 and not is_tied

    return [row._replace(value=None) if not row.line and is_freed(row) else row for row in rows]


def _check_intercepts(rows: list[Parameter], equal: Collection[str]) -> None:
    if "intercepts" in equal and not any(row.op == "~1" and row.label for row in rows):
        raise InputError(
            'an ordinal item has thresholds in place of an intercept, so "intercepts" alone ties '
            'nothing. Add "thresholds" to group_equal.'
        )
