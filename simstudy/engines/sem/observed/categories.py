"""Which items of a model are ordinal, and their categories: as stated, drawn or found."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from simstudy.core import Batch, Floats
from simstudy.core.batch import label_text
from simstudy.core.errors import InputError, check_known, suggest
from simstudy.engines.sem.settings import MOST_CATEGORIES, ModelSettings
from simstudy.models.lavaan.syntax.modifiers import IS_NUMBER
from simstudy.models.lavaan.syntax.ordinal import IS_THRESHOLD, THRESHOLD, Ordinal
from simstudy.models.lavaan.syntax.parameters import Syntax
from simstudy.models.lavaan.syntax.table import Table

Categories = tuple[float, ...] | tuple[str, ...]  # in their order
ByItem = dict[str, Categories]
REMEDY = "List in ordered only the items with few categories."


def ordinal_items(syntax: Syntax, settings: ModelSettings) -> list[str]:
    """Return the items of `ordered`. If that is true, they are all but the predictors."""
    table = Table(syntax.parameters)
    items = [name for name in table.observed if name not in table.covariates]
    if isinstance(settings.ordered, list):
        for name in settings.ordered:
            if name in table.covariates:
                raise InputError(
                    f"'{name}' only predicts, so its numbers are used as they are. Take it out of "
                    "ordered; to compare its categories, give each a column of 0 and 1."
                )
            fault = f"ordered names '{name}', which is no observed variable of the model."
            check_known(name, table.observed, fault)
        items = settings.ordered
    for name in settings.categories if isinstance(settings.categories, dict) else ():
        check_known(name, items, f"categories names '{name}', which is not ordered.")
    return sorted(set(items))


def stated(settings: ModelSettings, items: Sequence[str]) -> ByItem:
    """Return the categories that the settings give. A number k stands for 1 to k."""
    given: Any = settings.categories
    found: ByItem = {}
    for name in items:
        if own := given.get(name) if isinstance(given, dict) else given:
            found[name] = numbered(own) if isinstance(own, int) else tuple(own)
            if len(set(found[name])) < len(found[name]):
                raise InputError(f"categories lists a value of '{name}' twice. List each once.")
    return found


def numbered(count: int) -> tuple[float, ...]:
    return tuple(float(k + 1) for k in range(count))


def ordinal_of(syntax: Syntax, settings: ModelSettings, known: ByItem) -> Ordinal | None:
    """Return a model's ordinal items. Until they are `known`, five categories are presumed."""
    if not settings.ordered:
        return None
    items = ordinal_items(syntax, settings)
    counts = dict.fromkeys(items, 5)
    for row in syntax.parameters:
        if row.op == THRESHOLD and row.lhs in counts and (number := IS_THRESHOLD(row.rhs)):
            counts[row.lhs] = min(max(counts[row.lhs], int(number[1]) + 1), MOST_CATEGORIES)
    found = (
        {name: numbered(count) for name, count in counts.items()} | stated(settings, items) | known
    )
    delta = settings.parameterization != "theta" and not syntax.levels
    return Ordinal(tuple((name, _values(own)) for name, own in found.items()), delta)


def _values(categories: Categories) -> tuple[float, ...]:
    """Return the numbers that stand for categories in rows: text has its places, from 1."""
    return (
        numbered(len(categories))
        if isinstance(categories[0], str)
        else tuple(map(float, categories))
    )


def found_in(batch: Batch, name: str) -> Categories:
    """Return the values that a column has: numbers in rising order, and text in its own."""
    labels = [label_text(label) for label in batch.arrays.labels.get(name, np.empty(0))[:1000]]
    if labels and getattr(next(batch.frames())[name].dtype, "ordered", False):
        return _counted(name, tuple(labels))
    if labels and not any(IS_NUMBER(label.strip()) for label in labels):
        _counted(name, tuple(labels))
        raise InputError(
            f"'{name}' holds text, whose order is not known. List it from low to high, as in "
            f"categories = {labels!r} if that is right, or make the column an ordered Categorical."
        )
    return of_numbers(name, batch.numbers(name))


def of_numbers(name: str, column: Floats) -> Categories:
    return _counted(name, tuple(np.unique(column[~np.isnan(column)]).tolist()))


def _counted(name: str, categories: Categories) -> Categories:
    if len(categories) < 2:
        what = f"only one category, {label_text(categories[0])}" if categories else "no values"
        raise InputError(f"'{name}' has {what}. Remove it from the model.")
    if len(categories) > MOST_CATEGORIES:
        raise InputError(
            f"'{name}' has over {MOST_CATEGORIES} distinct values, too many for an ordinal item. "
            + REMEDY
        )
    return categories


def ranks(batch: Batch, name: str, order: Sequence[str]) -> Floats:
    """Return a column of text as the place of each value in `order`, from 1."""
    codes = batch.codes(name)
    out = np.full(len(codes), np.nan)
    for code in np.unique(codes[~np.isnan(codes)]):
        rows = codes == code
        if (label := batch.label(name, code)) not in order:
            raise InputError(
                f"'{name}' holds {label!r} in {batch.place(int(np.argmax(rows)))}, which is not "
                "one of its categories. Correct it, or declare it in missing_codes. "
                + suggest(label, order)
            )
        out[rows] = order.index(label) + 1
    return out
