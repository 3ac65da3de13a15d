"""Convergence and rejection rates laid out for a terminal: a row per cell, a column per model."""

import textwrap
from collections.abc import Iterator
from itertools import zip_longest

import pandas as pd

GAP = "  "
ENOUGH = 0.9  # of the replications, below which a rate is flagged


def _label(value: object) -> str:
    if pd.isna(value):
        return "-"
    text = str(value).removesuffix(".0") if isinstance(value, float) else str(value)
    return "".join(c if c.isprintable() else repr(c)[1:-1] for c in text)


def _column(title: str, entries: list[str]) -> tuple[list[str], int]:
    """Return a title's lines, broken after underscores to fit over its entries, and the width."""
    words = title.replace("_", "_\0").split("\0")
    width, lines = max(map(len, [*entries, *words])), [""]
    for word in words:
        if len(lines[-1]) + len(word) > width:
            lines.append("")
        lines[-1] += word
    return lines, width


def _panels(
    labels: dict[str, list[str]], entries: dict[str, list[str]], width: int
) -> Iterator[str]:
    """Yield tables that fit the width, each with the label columns and as many others as fit."""
    left = [(*_column(title, texts), texts) for title, texts in labels.items()]
    rest = [(*_column(title, texts), texts) for title, texts in entries.items()]
    while rest:
        columns = [*left, rest.pop(0)]
        while rest and sum(w + len(GAP) for _, w, _ in columns) + rest[0][1] <= width:
            columns.append(rest.pop(0))
        height = max(len(title) for title, _, _ in columns)
        cells = [
            [text.rjust(w) for text in [""] * (height - len(title)) + title + ["-" * w] + texts]
            for title, w, texts in columns
        ]
        yield "\n".join(GAP.join(line).rstrip() for line in zip(*cells, strict=True))


def _wide(rows: pd.DataFrame, factors: list[str], models: list[str], width: int) -> str:
    """Lay out the column `entry`, whose parts are lined up at each tab."""
    keys = list(zip(*(map(_label, rows[name]) for name in factors), strict=True)) or [()] * len(
        rows
    )
    cells = list(dict.fromkeys(keys))
    found = dict(zip(zip(keys, rows["model"], strict=True), rows["entry"], strict=True))
    entries = {}
    for model in (name for name in models if name in set(rows["model"])):
        parts = [found.get((cell, model), "").split("\t") for cell in cells]
        widths = [max(len(p[i]) for p in parts if i < len(p)) for i in range(max(map(len, parts)))]
        entries[_label(model)] = [
            "".join(text.rjust(w) for text, w in zip_longest(p, widths, fillvalue=""))
            for p in parts
        ]
    labels = {_label(name): [cell[i] for cell in cells] for i, name in enumerate(factors)}
    return "\n\n".join(_panels(labels, entries, width))


def _sections(
    rows: pd.DataFrame, splits: list[str], models: list[str], width: int
) -> Iterator[str]:
    """Yield a titled table for each combination of `splits`."""
    splits = [name for name in splits if name in rows]
    factors = [name for name in rows.columns[: rows.columns.get_loc("model")] if name not in splits]
    for levels, group in rows.groupby(splits, sort=False, dropna=False) if splits else [((), rows)]:
        shown = [name for name in factors if group[name].notna().any()]
        if "cluster_n" in shown and _says_nothing_new(group, shown):
            shown.remove("cluster_n")
        title = ", ".join(
            f"{name} {_label(level)}" for name, level in zip(splits, levels, strict=True)
        )
        yield "\n\n".join(
            filter(None, [title and f"== {title} ==", _wide(group, shown, models, width)])
        )


def _says_nothing_new(group: pd.DataFrame, shown: list[str]) -> bool:
    own = group["cluster_n"].tolist()
    return any(group[name].tolist() == own for name in shown if name != "cluster_n")


def _percent(rate: float, mcse: float) -> str:
    return "-\t" if pd.isna(rate) else f"{100 * rate:.1f}\t ({100 * mcse:.1f})"


def _document(title: str, key: str, sections: Iterator[str], width: int) -> str:
    return "\n\n".join([f"{title}\n{textwrap.fill(key, min(width, 100))}", *sections])


def convergence_text(table: pd.DataFrame, models: list[str], width: int) -> str:
    sizes = set(table["replications"])
    entries = [
        f"{_percent(row.converged, row.converged_mcse)}\t \t{100 * row.admissible:.1f}"
        + (f"\t n={row.replications}" if len(sizes) > 1 else "")
        for row in table[["converged", "converged_mcse", "admissible", "replications"]].itertuples()
    ]
    key = (
        "Each entry: % converged (its Monte Carlo SE), then % converged and admissible, of "
        + (f"n = {min(sizes):,}" if len(sizes) == 1 else "n")
        + " replications."
    )
    return _document(
        "CONVERGENCE",
        key,
        _sections(table.assign(entry=entries), ["population"], models, width),
        width,
    )


def rejection_text(table: pd.DataFrame, models: list[str], alpha: float, width: int) -> str:
    usual = int(table["replications"].max()) if len(table) else 0
    entries = []
    for row in table[["rate", "mcse", "n", "replications", "null_true", "nonregular"]].itertuples():
        kind = "?" if pd.isna(row.null_true) else "T" if row.null_true else "P"
        marks = kind + "~" * row.nonregular + "!" * (row.n < ENOUGH * row.replications)
        size = f" n={row.n}" if row.n != usual else ""
        entries.append(f"{_percent(row.rate, row.mcse)}\t {marks:<1}\t{size}")
    key = (
        f"Each entry: % rejected (its Monte Carlo SE) among the n fits that have a p-value; "
        f"n = {usual:,} unless shown. T: the null is true, so this is a Type I error rate. P: the "
        "null is false, so this is power. ?: neither applies, or it is not known. ~: nonregular, "
        "since a model is not identified in this population. !: rests on under 90% of the "
        "replications."
    )
    rows = table.assign(entry=entries)
    splits = ["population", "test"]
    if rows.duplicated([*rows.columns[: rows.columns.get_loc("test") + 1]]).any():
        splits.append("null_true")
    return _document(
        f"REJECTION RATES AT ALPHA = {alpha:g}", key, _sections(rows, splits, models, width), width
    )


def problems_text(messages: pd.DataFrame, width: int, most: int = 10) -> str:
    """List the commonest errors and warnings, from a table of messages pooled over cells."""
    errors = messages[messages["status"] == "error"].assign(
        text=lambda rows: "error: " + rows["message"]
    )
    warned = messages[messages["warnings"] != ""].assign(
        text=lambda rows: "warning: " + rows["warnings"]
    )
    counts = pd.concat([errors, warned]).groupby(["model", "text"], sort=False)["n"].sum()
    errors_first = sorted(counts.items(), key=lambda item: (item[0][1][0] != "e", -item[1]))
    lines = [
        textwrap.fill(f"{n:,} x {_label(model)}, {_label(text)}", width, subsequent_indent="    ")
        for (model, text), n in errors_first[:most]
    ]
    lines += [f"... and {len(counts) - most:,} more: see --table messages."] * (len(counts) > most)
    return "\n".join(["ERRORS AND WARNINGS", *lines]) if lines else ""
