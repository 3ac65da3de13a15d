"""From the true values of a table's rows to a model's `Truth`: ties, a user's values and `:=`.

Where a model makes one parameter of several generating values, it has none.
"""

import math
from collections.abc import Iterable, Mapping, Sequence
from functools import partial
from typing import NamedTuple

import numpy as np

from simstudy.core import Floats, Truth
from simstudy.models.lavaan.syntax.table import Table
from simstudy.models.lavaan.syntax.values import defined
from simstudy.models.lavaan.truth.solutions import evaluated, tidy
from simstudy.models.lavaan.truth.together import alike


def labels_behind(table: Table, names: Iterable[str]) -> set[str]:
    """Return the labels among `names`, and those that their definitions use."""
    uses = {line.name: line.expression.names for line in table.definitions}
    pending, seen = list(names), set()
    while pending:
        if (name := pending.pop()) not in seen:
            seen.add(name)
            pending += uses.get(name, ())
    return seen - uses.keys()


def tied_rows(table: Table) -> dict[str, list[int]]:
    """Return the places of each label's rows."""
    places: dict[str, list[int]] = {}
    for i, row in enumerate(table.rows):
        if row.label:
            places.setdefault(row.label, []).append(i)
    return places


def broken_ties(table: Table, values: Floats) -> dict[int, str]:
    """Return the rows whose `values` break a label's tie or an equality, each with the reason.

    The values (P, rows) may be those of several populations.
    """
    reasons: dict[int, str] = {}
    places, values = tied_rows(table), np.atleast_2d(values)
    for label, own in places.items():
        tied = values[:, own]
        if len(own) > 1 and not alike(np.ptp(tied, axis=1) <= 1e-9 * np.abs(tied).max(axis=1)):
            tie = "group_equal" if label.startswith(".") else f"the label {label}"
            kind = "unknown" if alike(np.isnan(tied).any(axis=1)) else "different"
            reasons |= dict.fromkeys(own, f"{tie} ties parameters of {kind} generating values")
    if equalities := [line for line in table.constraints if line.op == "=="]:
        known = {label: values[:, own[0]] for label, own in places.items()}
        names = (line.name for line in table.definitions)
        known |= zip(names, defined(table, values).T, strict=True)
        for lhs, _, rhs, _ in equalities:
            if not alike(np.isclose(lhs(known), rhs(known), rtol=1e-9, atol=1e-12)):
                used = labels_behind(table, lhs.names + rhs.names)
                reason = f"the generating values do not meet {lhs.text} == {rhs.text}"
                reasons |= {i: reason for label in used for i in places[label]}
    return reasons


def with_stated(table: Table, values: Floats, truth: Mapping[str, float]) -> Floats:
    """Return the rows' values (K, rows) with those that a user states, which pass along ties.

    A label that is given several values has none.
    """
    values, rows = values.copy(), table.rows
    if not truth:
        return values
    for i, row in enumerate(rows):
        if row.name in truth:
            values[:, i] = truth[row.name]
    for own in tied_rows(table).values():
        if stated := {truth[rows[i].name] for i in own if rows[i].name in truth}:
            values[:, own] = stated.pop() if len(stated) == 1 else np.nan
    return values


def inherited_reasons(table: Table, reasons: Mapping[str, str]) -> dict[str, str]:
    """Return, for each `:=` that uses a row without a true value, that row's reason."""
    found = {}
    for line in table.definitions if reasons else ():
        used = labels_behind(table, line.expression.names)
        for row in reversed(table.rows):
            if row.label in used and row.name in reasons:
                found[line.name] = reasons[row.name]
    return found


def products_without(table: Table, first: str, second: str, third: str | None) -> list[str]:
    """Return the definitions that multiply two labels, and do not use the `third`."""
    places = tied_rows(table)
    values = np.tile(np.random.default_rng(0).uniform(0.2, 0.4, len(table.rows)), (4, 1))
    values[np.ix_([1, 3], places[first])] += 0.1
    values[np.ix_([2, 3], places[second])] += 0.1
    with np.errstate(all="ignore"):
        interactions = np.array([1, -1, -1, 1]) @ defined(table, values)
    return [
        line.name
        for line, interaction in zip(table.definitions, interactions, strict=True)
        if abs(interaction) > 1e-9 and third not in labels_behind(table, line.expression.names)
    ]


class Known(NamedTuple):
    """What a population gives a model, before the model's own `truth`. NaN is unknown."""

    rows: Floats  # (K, rows), at points that fit equally well
    values: dict[str, float]  # by name, of the rows and of anything that is derived from them
    reasons: dict[str, str]  # why a name has no value

    @classmethod
    def of(cls, table: Table, values: Mapping[str, float], reasons: Mapping[str, str]) -> "Known":
        """Return what is known from the values of free rows, by name."""
        rows = [values.get(r.name, np.nan) if r.value is None else r.value for r in table.rows]
        return cls(np.array([rows]), dict(values), dict(reasons))


def named(names: Iterable[str], values: Floats) -> dict[str, float]:
    return dict(zip(names, values.tolist(), strict=False))


def true_definitions(table: Table, rows: Floats) -> dict[str, float]:
    """Return each `:=`, from the rows' values (K, rows) at equivalent points."""
    names = [line.name for line in table.definitions]
    return named(names, evaluated(partial(defined, table), rows)) if names else {}


def completed(
    table: Table, names: Sequence[str], known: Known, stated: Mapping[str, float]
) -> Truth:
    """Return the true values of `names`. Those that a user `stated` pass along ties and `:=`."""
    return completed_each(table, names, [known], stated)[0]


def completed_each(
    table: Table, names: Sequence[str], knowns: Sequence[Known], stated: Mapping[str, float]
) -> list[Truth]:
    """Do as `completed` for several populations."""
    rows = [with_stated(table, known.rows, stated) for known in knowns]
    touched = with_stated(table, np.zeros_like(rows[0][:1]), dict.fromkeys(stated, 1.0))[0]
    places = np.flatnonzero(touched).tolist()
    most = max(map(len, rows))  # to which the points of each are repeated
    points = np.stack(
        [own if len(own) == most else own[np.arange(most) % len(own)] for own in rows], 1
    )
    lines = [line.name for line in table.definitions]
    truths = []
    for known, own, found in zip(
        knowns, rows, evaluated(partial(defined, table), points), strict=True
    ):
        values = known.values | {table.names[i]: own[0, i] for i in places}
        values |= {n: v for n, v in named(lines, found).items() if math.isfinite(v)}
        true = {n: tidy(v) for n in names if math.isfinite(v := values.get(n, math.nan))}
        true |= stated
        reasons = {name: why for name, why in known.reasons.items() if name not in true}
        reasons |= inherited_reasons(table, reasons)
        lacking = {n: reasons[n] for n in names if n in reasons and n not in true}
        truths.append(Truth(true, reasons=lacking))
    return truths
