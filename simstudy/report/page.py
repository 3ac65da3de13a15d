"""One self-contained HTML file with a study's design, results and figures."""

import math
from collections.abc import Iterable, Iterator
from pathlib import Path

import pandas as pd

from simstudy.core import InputError
from simstudy.design.study import Study
from simstudy.report import charts, methods, shares, wording
from simstudy.report.blocks import Block, Section, counted, picture
from simstudy.report.canvas import split
from simstudy.report.charts import Chart, varying
from simstudy.report.markup import TEMPLATES
from simstudy.report.plots import chart_of, over
from simstudy.store.files import atomic
from simstudy.store.rows import STATUSES
from simstudy.summary import estimates, rates
from simstudy.summary.measures import mcse_column
from simstudy.summary.printing.layout import Column, Sheet, is_thin, kinds, labelled_column, sheet
from simstudy.summary.printing.style import Style
from simstudy.summary.printing.terminal import informative
from simstudy.summary.selection import Selection, included

OPEN_ROWS = 16  # a longer table is folded
MOST_ROWS = 1000  # a longer table is left to `simstudy summary`
MOST_PANELS = 8  # of lines; with more, a nested-loop plot takes their place
MOST_PARAMETERS = 60  # in a figure
MOST_POPULATIONS = 3  # that get a figure each
MOST_MESSAGES = 15
MOST_BARS = 60  # in a stacked figure


def _table(rows: pd.DataFrame, study: Study, measure: str, title: str) -> Block:
    """Return a measure with a row for each cell and a column for each model."""
    keys = list(rows.columns[: rows.columns.get_loc("model")])
    shown = informative(rows, keys, study)
    if rows["population"].nunique() == 1:
        shown.remove("population")
    counts = rows.columns.intersection([f"n_{name}" for name in STATUSES])
    unwanted = [*(key for key in keys if key not in shown), *counts]
    style = Style(labels=study.labels)
    laid_out = sheet(rows.drop(columns=unwanted), measure, "model", style)
    order = {style.level("model", name): i for i, name in enumerate(study.names)}
    laid_out.entries.sort(key=lambda column: order.get(column.title.partition(": ")[0], 0))
    length = len(laid_out.entries[0].texts)
    if length > MOST_ROWS:
        return Block("text", f"{title}: {length:,} rows, which `simstudy summary` prints.")
    return Block("table", laid_out, f"{title} ({length:,} rows)" * (length > OPEN_ROWS))


def _figure(chart: Chart, study: Study, caption: str) -> Iterator[Block]:
    table = chart.table
    if table[chart.measure].isna().all():
        return
    several = len({cell.population for cell in study.cells}) > 1
    fixed = [
        name for name in (*["population"] * several, *study.factors) if name not in chart.factors
    ]
    if shown := [
        chart.naming.condition(n, table[n].iloc[0]) for n in fixed if table[n].notna().any()
    ]:
        caption += f" Throughout, {', '.join(shown)}."
    if chart.bounds:
        caption += " The grey band runs from {:g} to {:g}.".format(*chart.bounds)
    cells = len(table.drop_duplicates([*chart.factors, *chart.names] or ["model"]))
    longest = max((table[name].nunique() for name in chart.factors), default=cells)
    names = len(table.drop_duplicates(chart.names)) if chart.names else 1
    if math.ceil(cells / longest) <= MOST_PANELS:
        yield picture(over(chart, None), caption)
    elif names <= 4:
        steps = " Each step is one cell, whose levels are shown below it."
        yield picture(charts.nested_loop(chart), caption + steps)


def _ranges(
    rows: pd.DataFrame, study: Study, measure: str, keys: list[str], more: dict[str, pd.Series]
) -> Block:
    """Return the lowest, mean and highest of the cells' values, and counts of marked cells."""
    groups = [rows[key] for key in keys]
    values = rows[measure].groupby(groups, sort=False).agg(["size", "min", "mean", "max"])
    error = rows[mcse_column(measure)].groupby(groups, sort=False)
    values["largest Monte Carlo SE"] = error.max()
    columns = [Column("cells", [f"{n:,}" for n in values.pop("size")])]
    for title, own in values.rename(columns={"min": "lowest", "max": "highest"}).items():
        columns.append(Column(title, ["-" if pd.isna(v) else f"{v:.3f}" for v in own]))
    more = more | {"cells with under 90% of replications": is_thin(rows, measure)}
    for title, marked in more.items():
        if marked.any():
            totals = marked.groupby(groups, sort=False).sum()
            columns.append(Column(title, [f"{int(n):,}" for n in totals]))
    levels = values.index.to_frame(index=False)
    labels = [labelled_column(levels[key], Style(labels=study.labels)) for key in keys]
    return Block("table", Sheet(labels, columns, "The lowest, mean and highest over the cells."))


def _convergence(selection: Selection) -> Iterator[Block]:
    cells = rates.convergence(selection)
    yield Block(
        "text",
        "A fit has converged if it reached a verified maximum: its status is ok, boundary, or "
        "inadmissible (such as a negative variance). The sections below use the fits with "
        f"these statuses: {', '.join(selection.statuses)}.",
    )
    if cells["n_ok"].equals(cells["replications"]):
        yield Block("text", f"All {cells['n_ok'].sum():,} fits have the status ok.")
    else:
        yield from _statuses(selection, cells)
    yield from _problems(selection, Style(labels=selection.study.labels))


def _statuses(selection: Selection, cells: pd.DataFrame) -> Iterator[Block]:
    study = selection.study
    pooled = rates.convergence(selection, ["population"] * (cells["population"].nunique() <= 12))
    bars = charts.statuses(pooled, varying(pooled, study), Style(labels=study.labels))
    yield picture(bars, "How the fits ended, pooled over the cells.")
    for measure, usual in (("converged", "Converged"), ("admissible", "Converged and admissible")):
        words = study.labels.get(measure, usual)
        if (cells[measure] == 1).all():
            yield Block("text", f"{words}: every one of the {cells['replications'].sum():,} fits.")
        elif measure == "converged" or not cells[measure].equals(cells["converged"]):
            yield Block("heading", words)
            yield _ranges(cells, study, measure, ["model"], {})
            yield from _figure(
                chart_of(cells, study, measure, 0.05), study, f"{words}, as a share."
            )
            yield _table(cells, study, measure, f"{words}, by cell")


def _problems(selection: Selection, style: Style) -> Iterator[Block]:
    messages = rates.messages(selection, by=[])
    messages = messages[~messages["status"].isin(included(None)) | (messages["warnings"] != "")]
    if len(messages):
        messages["message"] = messages["message"].mask(messages["status"].isin(included(None)), "")
        totals = messages.groupby(["model", "status", "message", "warnings"], as_index=False).sum()
        top = totals.sort_values("n", ascending=False, kind="stable").head(MOST_MESSAGES)
        title = f"The commonest failures and warnings ({len(top)} of {len(totals):,})"
        yield Block("table", sheet(top, style=style), title)
    if len(undefined := rates.undefined_tests(selection)):
        title = f"Why {counted(undefined['n'].sum(), 'test')} of usable fits had no p-value"
        yield Block("table", sheet(undefined.head(4 * MOST_MESSAGES), style=style), title)


def _rejections(rows: pd.DataFrame, study: Study, alpha: float, title: str) -> Iterator[Block]:
    main, style = rates.main_tests(rows), Style(labels=study.labels)
    marked = {
        "cells outside the bounds": rows["outside_bradley"].fillna(False).astype(bool),
        "nonregular cells": rows["nonregular"],
    }
    ordered = rows.sort_values("model", key=pd.Index(study.names).get_indexer, kind="stable")
    yield _ranges(ordered, study, "rate", ["model", "test"], marked)
    tests = ", ".join(style.level("test", name) for name in rows.loc[main, "test"].unique())
    yield from _figure(
        chart_of(rows[main], study, "rate", alpha), study, f"{title}. Tests: {tests}."
    )
    several = rows["test"].nunique() > 1
    for test, own in rows.groupby("test", sort=False):
        heading = f"{title} of {style.level('test', test)}, by cell"
        block = _table(own.drop(columns="test"), study, "rate", heading)
        yield block._replace(folded=block.folded or heading * several)


def _rejection_rates(selection: Selection, alpha: float) -> pd.DataFrame:
    """Leave out a test that never has a p-value, such as a saturated model's."""
    table = rates.rejection_rates(selection, alpha, bradley="liberal").dropna(subset="test")
    return table[table.groupby(["model", "test"])["n"].transform("sum") > 0]


def _rejection_sections(table: pd.DataFrame, study: Study, alpha: float) -> Iterator[Section]:
    low, high = rates.bradley_bounds(alpha)
    openings = {
        ("T", "Type I error"): (
            f"How often a true null hypothesis is rejected at alpha = {alpha:g}. Rates outside "
            f"Bradley's liberal bounds, {low:g} to {high:g}, are marked; Monte Carlo error alone "
            "can put a rate there."
        ),
        ("P", "Power"): (
            f"How often a false null hypothesis is rejected at alpha = {alpha:g}. A test that "
            "rejects true nulls too often gains power unfairly."
        ),
        ("?", "Other rejection rates"): (
            "These are neither Type I errors nor power: both models of a comparison are wrong, "
            "or it is not known whether the null hypothesis holds."
        ),
    }
    for (kind, title), opening in openings.items():
        if (rows := table[kinds(table) == kind])["rate"].notna().any():
            blocks = _rejections(rows, study, alpha, title)
            yield Section(title, [Block("text", opening), *blocks])


def _estimates(
    selection: Selection, by_cell: pd.DataFrame, cells: pd.DataFrame, alpha: float
) -> Iterator[Block]:
    study, known = selection.study, cells[cells["bias"].notna()]
    if len(known) < len(cells):
        yield Block(
            "text",
            f"{len(cells) - len(known):,} of the {len(cells):,} combinations of cell, model and "
            "parameter have no true value or no usable fit, and so no bias or coverage.",
        )
    if known.empty:
        return
    yield Block(
        "text",
        "Bias is the mean estimate minus the generating value. Coverage is the share of intervals "
        "that hold that value. Cells in which a model is wrong are included, so that the bias "
        "that this causes shows.",
    )
    few = known["parameter"].nunique() <= 3
    if few:
        cells = cells[cells["parameter"].isin(known["parameter"])]
    else:
        cells = estimates.pooled_performance(selection, by_cell, "population")
        cells = cells[cells["bias"].notna()]
    for measure in ("bias", "coverage", "power"):
        yield from _one_measure(known, cells, study, measure, alpha, few)


def _title(measure: str, study: Study) -> str:
    return study.labels.get(measure, measure.capitalize())


def _dots(known: pd.DataFrame, study: Study, measure: str, alpha: float) -> Iterator[Block]:
    apart, style = known["population"].nunique() <= MOST_POPULATIONS, Style(labels=study.labels)
    for levels, rows in split(known.dropna(subset=measure), ["population"] * apart):
        names = rows["parameter"].unique()
        shown = rows[rows["parameter"].isin(names[:MOST_PARAMETERS])]
        whose = "".join(f" of {style.level('population', name)}" for name in levels)
        caption = f"{_title(measure, study)} in each cell{whose}."
        caption += " Each panel has its own scale." * (measure == "bias")
        caption += f" The first {MOST_PARAMETERS} parameters." * (len(names) > MOST_PARAMETERS)
        yield picture(charts.dots(chart_of(shown, study, measure, alpha)), caption)


def _one_measure(
    known: pd.DataFrame, cells: pd.DataFrame, study: Study, measure: str, alpha: float, few: bool
) -> Iterator[Block]:
    if known[measure].isna().all():
        return
    parts = {_title(measure, study): cells}
    if measure == "power":
        parts = {
            "Type I error of parameters that are zero": cells[kinds(cells) == "T"],
            "Power to tell a parameter from zero": cells[kinds(cells) == "P"],
        }
    for title, rows in parts.items():
        if rows.empty:
            continue
        yield Block("heading", title)
        if few:
            yield from _figure(chart_of(rows, study, measure, alpha), study, f"{title}.")
        elif measure != "power":
            yield from _dots(known, study, measure, alpha)
        pooled = "by cell" if few else "averaged over the cells of each population"
        block = _table(rows.drop(columns="true"), study, measure, f"{title}, {pooled}")
        yield block if few else block._replace(folded=block.folded or f"{title}, {pooled}")


def _own_sections(selection: Selection) -> Iterator[Section]:
    study = selection.study
    for plot in shares.offered(study).values():
        table = shares.parts(selection, plot, None)
        by, caption = None, "Mean estimates"
        if table["mean_estimate"].isna().all():
            continue
        if len(table.drop_duplicates(["model", *varying(table, study)])) > MOST_BARS:
            by = ["population"] * (table["population"].nunique() <= MOST_POPULATIONS)
            table, caption = shares.parts(selection, plot, by), f"{caption}, pooled over the cells"
        figure = shares.draw(table, study, by, plot, Style(labels=study.labels))
        yield Section(plot.title, [picture(figure, f"{caption}.")])


def check_replaceable(path: Path) -> None:
    """Refuse to write over a file that is not a report, as its security policy tells."""
    if path.is_file() and b"default-src 'none'; img-src data:" not in path.read_bytes():
        raise InputError(f"{path} exists, and is not a report. Name another file with --out.")


def write_report(
    selection: Selection,
    path: Path,
    alpha: float,
    headline: str,
    complete: bool,
    described: Iterable[methods.Described],
) -> None:
    study = selection.study
    options = f" --alpha {alpha:g}" * (alpha != 0.05)
    options += f" --include {','.join(selection.statuses)}" * (selection.statuses != included(None))
    sections = [wording.design_section(study), methods.simulated_section(described, study)]
    if len(selection.done):
        sections.append(Section("Convergence", list(_convergence(selection))))
        tests = _rejection_rates(selection, alpha)
        by_cell = estimates.performance_by_cell(selection, alpha)
        cells = estimates.pooled_performance(selection, by_cell, None).dropna(subset="parameter")
        sections += _rejection_sections(tests, study, alpha)
        sections.append(
            Section("Bias and coverage", list(_estimates(selection, by_cell, cells, alpha)))
        )
        sections += _own_sections(selection)
        text = " ".join(methods.sentences(selection, alpha, tests, cells))
        sections.append(Section("Methods paragraph", [Block("text", text)]))
    sections.append(Section("Reproducing it", list(wording.steps(selection, options))))
    title = Path(study.name).stem if study.name.endswith(".toml") else "Monte Carlo study"
    page = TEMPLATES.get_template("report.html").render(
        title=title,
        headline=f"{headline} It holds {counted(_fits(selection), 'fit')}.",
        complete=complete,
        sections=[section for section in sections if section.blocks],
    )
    with atomic(path) as file:
        file.write(page.encode(errors="backslashreplace"))


def _fits(selection: Selection) -> int:
    models = {name for cell in selection.study.cells for name in cell.models}
    return int(selection.done.loc[selection.done["model"].isin(models), "replications"].sum())
