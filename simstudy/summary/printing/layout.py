"""Lay a summary out for reading: rounded to its Monte Carlo errors, flagged, long or wide."""

from functools import cached_property
from typing import NamedTuple

import numpy as np
import pandas as pd

from simstudy.core import InputError, Ints
from simstudy.core.errors import check_among
from simstudy.settings import listed
from simstudy.summary.frames import level_text
from simstudy.summary.measures import counts, mcse_column, measure_names
from simstudy.summary.printing.style import Style
from simstudy.summary.selection import Names

ENOUGH = 0.9  # of the replications, below which a figure is flagged
REJECTIONS = ("rate", "power")
# What a performance table shows unless more is asked for.
USUAL = ("bias", "relative_bias", "empirical_se", "model_se", "rmse", "coverage", "power")
KINDS = {"T": "Type I error", "P": "power", "?": "other rejection rates"}
MARKS = {
    "T": "the null is true, so this is a Type I error rate",
    "P": "the null is false, so this is power",
    "?": "neither Type I error nor power, or not known to be",
    "*": "outside Bradley's bounds",
    "~": "nonregular, since a model is not identified in this population",
    "!": "rests on under 90% of the replications",
}


class Column(NamedTuple):
    title: str
    texts: list[str]  # a tab marks a point at which the texts line up


class Sheet(NamedTuple):
    labels: list[Column]  # which row this is
    entries: list[Column]
    note: str = ""


def is_thin(table: pd.DataFrame, measure: str) -> pd.Series:
    """Mark the figures that rest on too few of the replications, or on none as all fits failed."""
    n = counts(table, measure)
    if n is None or "replications" not in table:
        return pd.Series(False, table.index)
    lacking = table["n"] == 0 if "n" in table else False
    return (n < ENOUGH * table["replications"]) & (table[measure].notna() | lacking)


def kinds(table: pd.DataFrame) -> pd.Series:
    """Return the key of KINDS for each row."""
    return table["null_true"].astype(object).map({True: "T", False: "P"}).fillna("?").astype(object)


def marks(table: pd.DataFrame, measure: str) -> list[str]:
    """Return the characters of MARKS that apply to each row of a measure."""
    found = pd.Series("", table.index, object)
    if measure in REJECTIONS and "null_true" in table:
        found += kinds(table)
    flags = {"~": "nonregular", "!": "_thin", "*": "outside_bradley"}
    table = table.assign(_thin=is_thin(table, measure))
    for mark, column in flags.items():
        if column in table:
            found += np.where(table[column].fillna(False).astype(bool), mark, "")
    return found.tolist()


def explained(used: str) -> str:
    return " ".join(f"{mark}: {meaning}." for mark, meaning in MARKS.items() if mark in used)


def numbers(table: pd.DataFrame, measure: str, style: Style) -> list[tuple[str, str]]:
    """Return each value's text, and its error's in brackets if the style has that."""
    values, errors = (table[c].astype(float).tolist() for c in (measure, mcse_column(measure)))
    pairs = style.numbers(measure, values, errors)
    return [
        (v, f" ({error})" if error and style.errors == "brackets" else "") for v, error in pairs
    ]


def largest_errors(table: pd.DataFrame, measures: list[str], style: Style) -> str:
    """Return the sentence that stands in for errors in brackets, if the style asks for one."""
    largest = {name: table[mcse_column(name)].max() * style.scale(name) for name in measures}
    parts = [
        f"{value:.{'0f' if value >= 10 else '2g'}}"
        + f" for {style.name(name)}" * (len(measures) > 1)
        for name, value in largest.items()
        if pd.notna(value) and style.errors == "note"
    ]
    return f"Monte Carlo standard errors are at most {', '.join(parts)}." if parts else ""


def entries(
    table: pd.DataFrame, measure: str, stated: pd.Series | int | None, style: Style
) -> list[str]:
    """Return 'value (error)' with its marks, and with its count where that is not as `stated`."""
    pairs = numbers(table, measure, style)
    sizes, n = [""] * len(table), counts(table, measure)
    if n is not None:
        differs = (n != stated) & (table[measure].notna() | is_thin(table, measure))
        sizes = [f" n={size}" * bool(shown) for size, shown in zip(n, differs, strict=True)]
    return [
        f"{value or '-'}\t{error}\t{flags and f' {flags}'}\t{size}"
        for (value, error), flags, size in zip(pairs, marks(table, measure), sizes, strict=True)
    ]


def plain_column(values: pd.Series, exact: bool = True) -> Column:
    if not exact and values.dtype.kind == "f":
        return Column(str(values.name), ["-" if v != v else f"{v:.4g}" for v in values])
    return Column(level_text(values.name), [level_text(value) for value in values])


def labelled_column(levels: pd.Series, style: Style) -> Column:
    return Column(style.name(levels.name), [style.level(levels.name, level) for level in levels])


class Layout:
    """The parts that a summary's columns play: keys, measures, and facts beside them."""

    def __init__(self, table: pd.DataFrame, measures: Names, wide: Names) -> None:
        self.table = table.reset_index(drop=True)
        self.wide = [] if wide is None else list(dict.fromkeys(listed(wide)))
        self.known = known = measure_names(table)
        names = list(table.columns)
        end = next((i for i, name in enumerate(names) if name in ("replications", "n")), None)
        if end is None:
            end = names.index(known[0]) if known else len(names)
        self.keys = names[:end]
        own = {c for name in known for c in (name, mcse_column(name), f"{name}_n")}
        self.facts = [name for name in names[end:] if name not in own]
        for name in ("null_true", "reference_null_true", "df"):  # which keep pooled rows apart
            if name in self.facts and (not self.keys or table.duplicated(self.keys).any()):
                self.keys.append(name)
                self.facts.remove(name)
        self.measures = [m for m in USUAL if m in known] if "bias" in known else known
        if measures is not None:
            self.measures = listed(measures)
            check_among("measures", "measure", self.measures, known)
        check_among("wide", "factor", self.wide, self.keys)
        if self.wide and table.duplicated(self.keys).any():
            raise InputError(
                f"rows repeat a level of {self.wide[0]}. Keep the columns that differ."
            )
        self.keys = [name for name in self.keys if name not in self.wide]

    @cached_property
    def row(self) -> pd.Series:
        """The row of the table that each row of the summary goes to."""
        if not self.wide:
            return self.table.index.to_series()
        if not self.keys:
            return pd.Series(0, self.table.index)
        return self.table.groupby(self.keys, sort=False, dropna=False).ngroup()

    @cached_property
    def columns(self) -> list[tuple[tuple[object, ...], Ints]]:
        """Each combination of the wide factors' levels, and the summary's rows for it."""
        codes = np.zeros(len(self.table), np.int64)
        for name in self.wide:
            own, levels = pd.factorize(self.table[name], use_na_sentinel=False)
            codes = codes * len(levels) + own
        places = (np.flatnonzero(codes == code) for code in np.unique(codes))
        return [(tuple(self.table[name][own[0]] for name in self.wide), own) for own in places]

    def spread(
        self, columns: dict[str, pd.Series], style: Style | None = None
    ) -> tuple[pd.DataFrame, dict[str, pd.Series]]:
        """Return the keys of each row of the wide table, and a column for each level and name."""
        keys = self.table[self.keys][~self.row.duplicated()].reset_index(drop=True)
        spread, style = {}, style or Style()
        for levels, own in self.columns:
            title = ", ".join(
                f"{style.name(factor)}=" * (factor != "model") + style.level(factor, level)
                for factor, level in zip(self.wide, levels, strict=True)
            )
            for name, values in columns.items():
                placed = values.take(own).set_axis(self.row.take(own)).reindex(keys.index)
                key = title if len(columns) == 1 else f"{title}: {name}"
                if key in spread:
                    raise InputError(f"two columns have the title '{key}'. Change a label.")
                spread[key] = placed
        return keys, spread


def usual_count(table: pd.DataFrame) -> int | None:
    """Return the count that a note states, so that only entries with another one show theirs."""
    size = next((name for name in ("replications", "n") if name in table), None)
    return int(table[size].mode().max()) if size and len(table) else None


def sheet(
    table: pd.DataFrame, measures: Names = None, wide: Names = None, style: Style | None = None
) -> Sheet:
    style = style or Style()
    layout = Layout(table, measures, wide)
    table, facts = layout.table, layout.facts
    said = ["nonregular", "outside_bradley", *["null_true"] * any(m in table for m in REJECTIONS)]
    facts = [name for name in facts if name not in said]
    size = next((name for name in ("n", "replications") if name in table), None)
    if not layout.wide:
        stated, count = (table[size], f"Its count is {size}") if size else (None, "")
        if "n" in table and "replications" in table and table["n"].equals(table["replications"]):
            facts = [name for name in facts if name not in ("replications", "n_failed")]
    else:
        stated = usual_count(table)
        count = f"n = {stated:,}" if stated is not None else ""
        facts = [name for name in facts if not name.startswith(("n_", "replications"))]
        facts = [name for name in facts if name != "n" or not layout.measures]
    columns = {name: pd.Series(plain_column(table[name], False).texts) for name in facts}
    columns |= {
        style.title(name): pd.Series(entries(table, name, stated, style))
        for name in layout.measures
    }
    keys = table[layout.keys]
    if layout.wide:
        keys = layout.spread({})[0]
        for name in facts if layout.measures else ():  # a fact that all levels share is shown once
            values = pd.DataFrame(layout.spread({name: columns[name]})[1])
            if len(values) and (values.nunique(axis=1) == 1).all():
                keys[name] = values.bfill(axis=1).iloc[:, 0]
                del columns[name]
        columns = layout.spread(columns, style)[1]
    note = ""
    if layout.measures:
        what = style.title(layout.measures[0]) if len(layout.measures) == 1 else "the measure"
        used = "".join({flags for name in layout.measures for flags in marks(table, name)})
        count = count and f" {count} unless shown."
        what += " (its Monte Carlo SE)" * (style.errors == "brackets")
        sentences = f"Each entry: {what}.{count}", largest_errors(table, layout.measures, style)
        note = " ".join(filter(None, [*sentences, explained(used)]))
    return Sheet(
        [labelled_column(keys[name], style) for name in keys],
        [Column(title, texts.fillna("").tolist()) for title, texts in columns.items()],
        note,
    )
