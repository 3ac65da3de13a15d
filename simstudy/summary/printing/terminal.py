"""Convergence and rejection rates laid out for a terminal: a row per cell, a column per model."""

import textwrap
from collections.abc import Iterator

import pandas as pd

from simstudy.design.study import Study
from simstudy.summary.frames import level_text
from simstudy.summary.printing.layout import (
    KINDS,
    Column,
    Layout,
    explained,
    kinds,
    labelled_column,
    marks,
    usual_count,
)
from simstudy.summary.printing.style import Style
from simstudy.summary.printing.text import paragraph, titled
from simstudy.summary.rates import bradley_bounds, main_tests

LONG = 150  # rejection rates, above which an overview shows one version of each test
SELECTED = " Fits without one are no random sample, so a rate that lacks them may be biased."


def informative(rows: pd.DataFrame, columns: list[str], study: Study) -> list[str]:
    """Drop the factors that are empty in these rows, and derived settings that say nothing new."""
    shown = [name for name in columns if rows[name].notna().any()]
    if all(c.facts.get("cluster_n") == c.spec.settings.get("cluster_size") for c in study.cells):
        shown = [name for name in shown if name != "cluster_n" or rows[name].nunique() > 1]
    factors = [rows[name].tolist() for name in shown if name in study.factors]
    own = ("population", *study.factors)
    return [name for name in shown if name in own or rows[name].tolist() not in factors]


def _sections(rows: pd.DataFrame, splits: list[str], study: Study, width: int) -> Iterator[str]:
    """Yield a titled table of the column `_entry` for each combination of `splits`."""
    splits, style = [name for name in splits if name in rows], Style(labels=study.labels)
    keys = list(rows.columns[: rows.columns.get_loc("replications")])
    factors = [name for name in keys if name not in (*splits, "model", "test")]
    for levels, group in rows.groupby(splits, sort=False, dropna=False) if splits else [((), rows)]:
        shown = informative(group, factors, study)
        layout = Layout(group[[*shown, "model", "replications"]], None, "model")
        labels, entries = layout.spread({"entry": group["_entry"]})
        models = [name for name in study.names if level_text(name) in entries]
        yield titled(
            ", ".join(
                f"{k} {style.level(k, v)}".removeprefix("null_true ")
                for k, v in zip(splits, levels, strict=True)
            ),
            [labelled_column(labels[name], style) for name in shown],
            [
                Column(style.level("model", name), entries[level_text(name)].fillna("").tolist())
                for name in models
            ],
            width,
        )


def _percent(rate: float, mcse: float) -> str:
    return "-\t" if pd.isna(rate) else f"{100 * rate:.1f}\t ({100 * mcse:.1f})"


def convergence_text(table: pd.DataFrame, study: Study, width: int) -> str:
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
    sections = _sections(table.assign(_entry=entries), ["population"], study, width)
    return "\n\n".join([f"CONVERGENCE\n{paragraph(key, width)}", *sections])


def rejection_text(
    table: pd.DataFrame, study: Study, alpha: float, bradley: str, width: int, brief: bool
) -> str:
    """Lay out a table for each population and test. Main tests lead, or if `brief` stand alone."""
    left_out, main = "", main_tests(table)
    if not (brief and len(table) > LONG):
        leading = table["test"].isin(table.loc[main, "test"])
        table = pd.concat([table[leading], table[~leading]])
    elif not main.all():
        others = ", ".join(map(level_text, table.loc[~main, "test"].unique()))
        table, left_out = table[main], f" For {others}, see --table rejection."
    usual = usual_count(table) or 0
    flags = marks(table, "rate")
    entries = [
        f"{_percent(rate, mcse)}\t {own}\t" + f" n={n}" * (n != usual)
        for rate, mcse, n, own in zip(table["rate"], table["mcse"], table["n"], flags, strict=True)
    ]
    low, high = bradley_bounds(alpha, bradley)
    meanings = explained("".join(flags)).replace("bounds", f"bounds, {low:.1%} to {high:.1%}")
    key = (
        "Each entry: % rejected (its Monte Carlo SE) among the n fits that have a p-value; "
        f"n = {usual:,} unless shown.{SELECTED * bool((table['n'] < table['replications']).any())} "
        f"{meanings}{left_out}"
    )
    rows, splits = table.assign(_entry=entries), ["population", "test"]
    if rows.duplicated([*rows.columns[: rows.columns.get_loc("replications")]]).any():
        rows["null_true"] = kinds(rows).map(KINDS)
        splits.append("null_true")
    title = f"REJECTION RATES AT ALPHA = {alpha:g}\n{paragraph(key, width)}"
    return "\n\n".join([title, *_sections(rows, splits, study, width)])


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
        textwrap.fill(
            f"{n:,} x {level_text(model)}, {level_text(text)}", width, subsequent_indent="    "
        )
        for (model, text), n in errors_first[:most]
    ]
    lines += [f"... and {len(counts) - most:,} more: see --table messages."] * (len(counts) > most)
    return "\n".join(["ERRORS AND WARNINGS", *lines]) if lines else ""
