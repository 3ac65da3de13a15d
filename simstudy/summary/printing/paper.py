"""Lay a summary out for a paper: spanning headers, bold and footnotes, and a note below."""

from itertools import groupby
from string import ascii_lowercase
from typing import NamedTuple

import pandas as pd

from simstudy.summary.measures import counts
from simstudy.summary.printing.layout import (
    REJECTIONS,
    Layout,
    is_thin,
    largest_errors,
    marks,
    numbers,
    plain_column,
)
from simstudy.summary.printing.style import Style
from simstudy.summary.selection import Names

# The levels of these say what they are.
NAMED = ("population", "model", "parameter", "test", "index", "criterion")
TITLES = {name: name.capitalize() for name in (*NAMED, "converged", "admissible", "bias", "chosen")}
TITLES |= {name: name.capitalize() for name in ("coverage", "power", "width", "reference")}
TITLES |= {
    "rate": "Rejection rate",
    "true": "True value",
    "mean_estimate": "Mean estimate",
    "relative_bias": "Relative bias",
    "empirical_se": "Empirical SE",
    "model_se": "Model SE",
    "relative_se_error": "Relative SE error",
    "mse": "MSE",
    "rmse": "RMSE",
    "relative_precision": "Relative precision",
    "index_mean": "Mean",
    "index_median": "Median",
    "good_fit": "Good fit",
    "good_fit_rule": "Cut-off",
    "null_true": "Null is true",
    "reference_null_true": "Reference's null is true",
    "reference_true": "Reference's true value",
    "cluster_n": "Observed cluster size",
}
TITLES |= {
    f"{name}_difference": f"{TITLES[name]} difference"
    for name in ("bias", "mse", "coverage", "width", "power", "rate")
}
IN_THE_NOTE = ("replications", "n", "nonregular", "outside_bradley")
FOOTNOTES = {
    "T": "Type I error rate: the null hypothesis is true",
    "?": "Neither Type I error nor power, or not known to be",
    "~": "A model is not identified in this population",
    "!": "Rests on {} replications, under 90% of all",
}
ONE_KIND = {"T": "Type I error rates", "P": "power", "?": "not known to be Type I errors or power"}


class Entry(NamedTuple):
    value: str = ""
    error: str = ""  # in its brackets
    bold: bool = False
    footnotes: str = ""  # their letters, with commas


class Span(NamedTuple):
    text: str
    width: int


class Paper(NamedTuple):
    head: list[list[Span]]  # from the top. The last row has a span for each column.
    stub: int  # how many columns say which row this is
    body: list[list[Entry]]
    note: str
    footnotes: dict[str, str]  # by letter

    def panel(self, columns: range) -> "Paper":
        """Return the stub with these of the other columns."""
        kept = [*range(self.stub), *columns]
        head = []
        for row in self.head:
            owners = [i for i, span in enumerate(row) for _ in range(span.width)]
            runs = groupby(owners[column] for column in kept)
            head.append([Span(row[i].text, len(list(own))) for i, own in runs])
        return self._replace(head=head, body=[[row[i] for i in kept] for row in self.body])


def count_range(sizes: pd.Series) -> str:
    return " to ".join(dict.fromkeys(f"{int(n):,}" for n in (sizes.min(), sizes.max())))


class _Composer:
    def __init__(self, layout: Layout, style: Style) -> None:
        self.layout, self.table, self.style = layout, layout.table, style
        self.marks = {name: marks(self.table, name) for name in layout.measures}
        used = {mark for own in self.marks.values() for flags in own for mark in flags}
        self.kinds, self.has_bold = used & ONE_KIND.keys(), "*" in used
        # Titles are for columns alone: a model may well be called "power".
        titles = TITLES | ({"power": TITLES["rate"]} if self.kinds - {"P"} else {})
        self.titled = style.model_copy(update={"labels": titles | style.labels})
        noted = [m for m in FOOTNOTES if m in used and self.kinds != {m}]
        self.letters = dict(zip(noted, ascii_lowercase, strict=False))
        said = [*IN_THE_NOTE, *["null_true"] * any(name in self.table for name in REJECTIONS)]
        facts = [name for name in layout.facts if name not in said and not name.startswith("n_")]
        self.facts = facts if layout.measures else layout.facts
        candidates = [*layout.keys, *self.facts] if layout.measures and len(self.table) > 1 else []
        self.constant = [n for n in candidates if self.table[n].nunique(dropna=False) == 1]

    def texts(self, name: str) -> list[str]:
        if name in self.facts:
            return plain_column(self.table[name], exact=False).texts
        return [self.style.level(name, value) for value in self.table[name]]

    def entries(self, measure: str) -> list[Entry]:
        entries = []
        for (value, error), own in zip(
            numbers(self.table, measure, self.style), self.marks[measure], strict=True
        ):
            letters = ",".join(letter for mark, letter in self.letters.items() if mark in own)
            entries.append(Entry(value or "-", error, "*" in own, letters))
        return entries

    def is_of_rows(self, fact: str) -> bool:
        """Say whether a fact has one value in each row of the table."""
        distinct = self.table[fact].groupby(self.layout.row).nunique(dropna=False)
        return bool(self.layout.measures) and bool((distinct <= 1).all())

    def paper(self) -> Paper:
        layout, titled = self.layout, self.titled
        facts = [name for name in self.facts if name not in self.constant]
        stub = [name for name in layout.keys if name not in self.constant]
        stub += [name for name in facts if self.is_of_rows(name)]
        shown = {titled.name(n): [*map(Entry, self.texts(n))] for n in facts if n not in stub}
        shown |= {titled.title(name): self.entries(name) for name in layout.measures}
        rows = layout.row.tolist()
        columns = [dict(zip(rows, map(Entry, self.texts(name)), strict=True)) for name in stub]
        titles: list[tuple[str, ...]] = []
        for levels, own in layout.columns:
            above = tuple(map(self._heading, layout.wide, levels))
            for name, entries in shown.items():
                titles.append((*above, name) if len(shown) > 1 or not above else above)
                columns.append({rows[i]: entries[i] for i in own})
        body = [[column.get(row, Entry()) for column in columns] for row in dict.fromkeys(rows)]
        head = _spans([titled.name(name) for name in stub], titles)
        return Paper(head, len(stub), body, self.note(), self.footnotes())

    def _heading(self, factor: str, level: object) -> str:
        """A level stands alone if it is a name, or has a label of its own."""
        return (self.style.level if factor in NAMED else self.style.condition)(factor, level)

    def _sizes(self, thin: bool) -> pd.Series:
        """Return the counts behind the entries that rest on few replications, or the others."""
        found = [
            n[(is_thin(self.table, name) == thin) & (self.table[name].notna() | thin)]
            for name in self.layout.measures
            if (n := counts(self.table, name)) is not None
        ]
        return pd.concat(found) if found else pd.Series()

    def note(self) -> str:
        titled, measures = self.titled, self.layout.measures
        known = [name for name in self.constant if self.table[name].notna().any()]
        constants = "; ".join(f"{titled.name(name)} = {self.texts(name)[0]}" for name in known)
        sizes = self._sizes(thin=False)
        kind = ONE_KIND[min(self.kinds)] if len(self.kinds) == 1 else ""
        in_brackets = bool(measures) and titled.errors == "brackets"
        sentences = [
            f"Entries: {titled.title(measures[0])}."
            if len(measures) == 1 and self.layout.wide
            else "",
            constants and f"{constants}.",
            f"Based on {count_range(sizes)} replications." if len(sizes) else "",
            "Monte Carlo standard errors are in brackets." * in_brackets,
            largest_errors(self.table, measures, titled),
            kind and f"Rates of rejection are {kind}.",
            "Rates of rejection are power unless marked." * ("P" in self.kinds and not kind),
            "Bold: outside Bradley's bounds." * self.has_bold,
        ]
        return " ".join(filter(None, sentences))

    def footnotes(self) -> dict[str, str]:
        few = count_range(self._sizes(thin=True)) if "!" in self.letters else ""
        return {letter: FOOTNOTES[mark].format(few) + "." for mark, letter in self.letters.items()}


def _spans(stub: list[str], titles: list[tuple[str, ...]]) -> list[list[Span]]:
    """Return the rows of the head, where a title spans the columns that share all titles above."""
    depth = max(map(len, titles), default=1)
    rows = [
        [Span("", 1)] * len(stub)
        + [Span(key[-1], len(list(own))) for key, own in groupby(t[:k] for t in titles)]
        for k in range(1, depth)
    ]
    return [*rows, [Span(text, 1) for text in (*stub, *(title[-1] for title in titles))]]


def paper(table: pd.DataFrame, measures: Names, wide: Names, style: Style) -> Paper:
    return _Composer(Layout(table, measures, wide), style).paper()
