"""Figures with a mark for each replication: zip plots of intervals, and QQ plots of statistics."""

from collections.abc import Iterable

import numpy as np
import pandas as pd
from matplotlib.lines import Line2D

from simstudy.core import Floats, InputError
from simstudy.report import canvas
from simstudy.report.canvas import COLOURS, DASHED, Figure
from simstudy.report.charts import varying
from simstudy.summary import estimates
from simstudy.summary.distributions import TEST_COLUMNS, reference_quantile, with_reference
from simstudy.summary.frames import in_design_order
from simstudy.summary.panels import Panel, panels
from simstudy.summary.printing.layout import kinds
from simstudy.summary.printing.style import Style
from simstudy.summary.rates import main_tests
from simstudy.summary.selection import Selection

MOST_MARKS = 2000  # in a panel; above this, evenly spaced ranks are drawn


def _units(selection: Selection, found: Iterable[Panel], needs: str) -> pd.DataFrame:
    """Return a row for each cell, model and name that has values, with its arrays in `_values`."""
    tables: list[pd.DataFrame] = []
    for units, arrays in found:
        values = [{name: a[row] for name, a in arrays.items()} for row in range(len(units))]
        usable = ~np.isnan(arrays[needs]).all(axis=1)
        tables.append(units.assign(_values=values)[usable])
        if sum(map(len, tables)) > 10 * canvas.MOST_PANELS:
            raise InputError("the figure would have too many panels. Pick some with where={...}.")
    return in_design_order(pd.concat(tables, ignore_index=True), selection.study)


def _thinned(count: int) -> np.ndarray:
    return np.linspace(0, count - 1, min(count, MOST_MARKS)).round().astype(int)


def zip_plot(selection: Selection, naming: Style) -> Figure:
    """Each interval, ranked by how far it is from the truth (Morris, White and Crowther 2019)."""
    rows = _units(selection, panels(selection, "estimates", estimates.COLUMNS), "lower")
    rows = rows.dropna(subset="true")
    apart = [*varying(rows, selection.study), "parameter", "model"]
    figure, grid = canvas.panels(rows, apart, naming, 2.8)
    for axes, _, unit in grid:
        values, true = unit["_values"].iloc[0], unit["true"].iloc[0]
        covered = estimates.covers(values, np.array(true))
        lower, upper = (values[name][~np.isnan(covered)] for name in ("lower", "upper"))
        with np.errstate(all="ignore"):  # the distance is above 1 just where the interval misses
            distance = np.nan_to_num(np.abs(lower + upper - 2 * true) / (upper - lower))
        order = np.argsort(distance, kind="stable")[_thinned(len(lower))]
        misses = (lower > true) | (upper < true)
        centile = 100 * (_thinned(len(lower)) + 0.5) / len(lower)
        colours = np.where(misses[order], COLOURS[5], COLOURS[4]).tolist()
        axes.hlines(centile, lower[order], upper[order], colours, linewidth=0.7, rasterized=True)
        axes.axvline(true, color="black", linewidth=0.8)
        axes.axhline(95, **DASHED)
        axes.set_ylim(0, 100)
        axes.set_xlabel(f"{1 - misses.mean():.1%} of {len(lower):,} cover", size="small")
    key = [
        (Line2D([], [], color=COLOURS[4]), "covers the true value"),
        (Line2D([], [], color=COLOURS[5]), "misses it"),
    ]
    return canvas.finish(figure, "interval", "centile of distance from the true value", key)


def _quantiles(unit: pd.Series, of_pvalues: bool) -> tuple[Floats, Floats]:
    values = unit["_values"]["pvalue" if of_pvalues else "statistic"]
    observed = np.sort(values[~np.isnan(values)])
    ranks = _thinned(len(observed))
    p = (ranks + 0.5) / len(observed)
    expected = p if of_pvalues else reference_quantile(unit["reference"], unit["df"], p)
    return expected, observed[ranks]


def qq_plot(selection: Selection, naming: Style) -> Figure:
    """Each test statistic against its reference. If one has none, p-values against the uniform."""
    found = map(with_reference, panels(selection, "tests", TEST_COLUMNS))
    rows, models = _units(selection, found, "pvalue"), selection.study.names
    if selection.names("tests") is None:
        counts = [np.isfinite(values["pvalue"]).sum() for values in rows["_values"]]
        rows = rows[main_tests(rows.assign(n=counts))]
    rows["null_true"] = kinds(rows).map({"T": "null true", "P": "null false", "?": None})
    of_pvalues = (rows["reference"] == "").any()
    apart = [*varying(rows, selection.study), "test", "null_true"]
    figure, grid = canvas.panels(rows, apart, naming, 2.8)
    for axes, _, units in grid:
        for _, unit in units.iterrows():
            look = canvas.style(models.index(unit["model"]))
            axes.plot(*_quantiles(unit, of_pvalues), linestyle="", markersize=2, **look)
        corner = axes.get_xlim()[0]
        axes.axline((corner, corner), slope=1, **DASHED)
    law = "uniform" if of_pvalues else " or ".join(rows["reference"].unique())
    x, y = f"quantile of the {law} distribution", "p-value" if of_pvalues else "test statistic"
    return canvas.finish(figure, x, y, canvas.series_key(rows["model"], models, naming))
