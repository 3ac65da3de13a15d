"""The figures of a study, by name."""

from collections.abc import Callable, Mapping
from dataclasses import replace
from functools import partial, wraps
from typing import Any

import numpy as np
import pandas as pd

from simstudy.core import InputError, SharePlot
from simstudy.core.errors import check_among
from simstudy.design.study import Study
from simstudy.report import charts, replicates, shares
from simstudy.report.canvas import Figure, literal
from simstudy.report.charts import Chart, varying
from simstudy.store.snapshot import Snapshot
from simstudy.summary import rates
from simstudy.summary.catalogue import measure_table
from simstudy.summary.estimates import INTERVAL_ALPHA
from simstudy.summary.printing.layout import KINDS, REJECTIONS, kinds
from simstudy.summary.printing.style import Style
from simstudy.summary.selection import Common, Names, Selection, Where

KIND_NAMES = {"type_1_error": "T", "power": "P", "other": "?"}
CENTRED = ("bias", "relative_bias", "median_bias", "relative_se_error")
LABELS = {
    "rate": "rejection rate",
    "converged": "share converged",
    "admissible": "share admissible",
    "rmse": "RMSE",
    "mse": "MSE",
}


def chart_of(
    table: pd.DataFrame,
    study: Study,
    measure: str,
    alpha: float,
    by: Names = None,
    naming: Style | None = None,
) -> Chart:
    """Say how to read one measure of a summary."""
    naming = naming or Style(labels=study.labels)
    label = LABELS.get(measure, measure.replace("_se", " SE").replace("_", " "))
    names, reference, bounds = list[str](), None, None
    for column in table.columns.intersection(["parameter", "test"]):
        if table.groupby("model")[column].nunique().max() > 1 or (
            column == "parameter" and table[column].nunique() > 1
        ):
            names.append(column)
    if measure in REJECTIONS:
        present = set(kinds(table[table[measure].notna()])) or {"?"}
        if len(present) > 1:
            names.append("null_true")
        elif present != {"?"}:
            label = KINDS[min(present)]
        # A cell in which every fit failed has no known null. It goes with the others.
        own = kinds(table).where(
            kinds(table).isin(present), "P" if "P" in present else min(present)
        )
        table = table.assign(null_true=own.map(KINDS))
        if "T" in present:
            reference, bounds = alpha, rates.bradley_bounds(alpha)
    elif measure.endswith("coverage"):
        low, high = rates.bradley_bounds(INTERVAL_ALPHA)
        reference, bounds = 1 - INTERVAL_ALPHA, (1 - high, 1 - low)
    elif measure in CENTRED:
        reference = 0.0
    for column in table.columns.intersection(["parameter", "test"]).difference(names):
        if shown := ", ".join(
            naming.level(column, name) for name in table[column].dropna().unique()
        ):
            label += f" ({literal(shown)})" * (len(shown) <= 20)
    label = literal(naming.labels[measure]) if measure in naming.labels else label
    factors = varying(table, study, by)
    return Chart(table, measure, label, factors, names, study.names, naming, reference, bounds)


def over(chart: Chart, x: str | None) -> Figure:
    """Draw lines over `x`; by default, over the numeric factor with the most levels."""
    table = chart.table

    def merit(name: str) -> tuple[bool, bool, int]:
        return table[name].dtype.kind in "iuf", table[name].notna().all(), table[name].nunique()

    x = max(chart.factors or ["model"], key=merit) if x is None else x
    check_among("x", "factor", [x], table.columns[: table.columns.get_loc("model") + 1])
    return charts.lines(chart, x)


def _styled(method: Callable[..., Figure]) -> Callable[..., Figure]:
    """Let a figure take `labels`, which add to the design's, and a `size` in inches."""

    @wraps(method)
    def draw(
        self: "Plots",
        *args: Any,
        labels: Mapping[str, str] | None = None,
        size: tuple[float, float] | None = None,
        **options: Any,
    ) -> Figure:
        if size is not None and (np.shape(size) != (2,) or not all(0 < own <= 100 for own in size)):
            raise InputError("size must be a width and a height of up to 100 inches, as (6, 4).")
        plots = Plots(
            self._snapshot, self._naming.labels | Style.read({"labels": labels or {}}).labels
        )
        figure = method(plots, *args, **options)
        if size is not None:
            figure.set_size_inches(size)
        return figure

    return draw


class Plots:
    """Each method returns a matplotlib figure, which you may change and then save.

    All take `by`, `include`, `common`, `where` and `alpha` as the summaries do, `labels` and
    `size`. Nothing is pooled unless `by` says so. One version of each test is drawn
    unless `where` names tests. `kind` is "type_1_error", "power" or "other". The study's engines
    may add figures of their own.
    """

    def __init__(self, snapshot: Snapshot, labels: dict[str, str] | None = None) -> None:
        self._snapshot, self._study = snapshot, snapshot.study
        self._naming = Style(labels=labels or self._study.labels)

    def __getattr__(self, name: str) -> Callable[..., Figure]:
        offered = {} if name.startswith("_") else shares.offered(self._study)
        if name not in offered:
            raise AttributeError(f"this study has no figure '{name}'.")
        return partial(self._stacked, offered[name])

    def __dir__(self) -> list[str]:
        return [*super().__dir__(), *shares.offered(self._study)]

    @_styled
    def _stacked(self, plot: SharePlot, by: Names = None, **options: Any) -> Figure:
        table = shares.parts(self._select(None, **options), plot, by)
        return shares.draw(table, self._study, by, plot, self._naming)

    def _select(
        self, name: str | None, include: Names = None, common: Common = False, where: Where = None
    ) -> Selection:
        where = dict(where or {}) | ({} if name is None else {"parameter": name})
        return Selection(self._snapshot, include, common, where)

    def _chart(
        self,
        measure: str,
        parameter: str | None = None,
        *,
        kind: str | None = None,
        by: Names = None,
        alpha: float = 0.05,
        **options: Any,
    ) -> Chart:
        selection = self._select(parameter, **options)
        table = measure_table(selection, measure, alpha, by)
        if measure == "rate" and selection.names("tests") is None:
            table = table[rates.main_tests(table)]
        if kind is not None:
            check_among("kind", "kind", [kind], KIND_NAMES)
            if measure not in REJECTIONS:
                raise InputError(f"kind applies to rejection rates, not to {measure}. Remove it.")
            unknown = table["null_true"].isna() & (table["n"] == 0)
            table = table[(kinds(table) == KIND_NAMES[kind]) | unknown]
        if table.empty:
            raise InputError(f"there is nothing to plot: no selected fit has {kind or measure}.")
        return chart_of(table, self._study, measure, alpha, by, self._naming)

    @_styled
    def statuses(self, by: Names = None, where: Where = None) -> Figure:
        """Stacked shares of the statuses."""
        table = rates.convergence(self._select(None, where=where), by)
        return charts.statuses(table, varying(table, self._study, by), self._naming)

    @_styled
    def lines(
        self, measure: str, parameter: str | None = None, x: str | None = None, **options: Any
    ) -> Figure:
        """Any measure over the factor `x`, with a panel for each level of the other factors."""
        return over(self._chart(measure, parameter, **options), x)

    @_styled
    def rejection_rates(self, x: str | None = None, **options: Any) -> Figure:
        """Rejection rates with error bands, the nominal level and Bradley's liberal bounds."""
        return self.lines("rate", None, x, **options)

    @_styled
    def bias(self, parameter: str | None = None, x: str | None = None, **options: Any) -> Figure:
        """One parameter's bias over `x`; without either, every parameter's in every cell."""
        return self._of_parameters("bias", parameter, x, options)

    @_styled
    def coverage(
        self, parameter: str | None = None, x: str | None = None, **options: Any
    ) -> Figure:
        """One parameter's coverage over `x`; without either, every parameter's in every cell."""
        return self._of_parameters("coverage", parameter, x, options)

    def _of_parameters(
        self, measure: str, parameter: str | None, x: str | None, options: dict[str, Any]
    ) -> Figure:
        chart = self._chart(measure, parameter, **options)
        return charts.dots(chart) if chart.names and x is None else over(chart, x)

    @_styled
    def power(
        self,
        parameter: str | None = None,
        x: str | None = None,
        target: float = 0.8,
        **options: Any,
    ) -> Figure:
        """Power curves, of a parameter or else of the tests, with a line at `target`."""
        measure = "rate" if parameter is None else "power"
        chart = self._chart(measure, parameter, kind="power", **options)
        return over(replace(chart, reference=target), x)

    @_styled
    def nested_loop(self, measure: str, parameter: str | None = None, **options: Any) -> Figure:
        """One measure in all cells, side by side."""
        return charts.nested_loop(self._chart(measure, parameter, **options))

    @_styled
    def heatmap(self, measure: str, parameter: str | None = None, **options: Any) -> Figure:
        """One measure with a row for each cell and a column for each model."""
        return charts.heatmap(self._chart(measure, parameter, **options))

    @_styled
    def zip(
        self, parameter: str, include: Names = None, common: Common = False, where: Where = None
    ) -> Figure:
        """Each replication's interval, ranked by its distance from the true value."""
        return replicates.zip_plot(self._select(parameter, include, common, where), self._naming)

    @_styled
    def qq(self, include: Names = None, common: Common = False, where: Where = None) -> Figure:
        """Test statistics against the quantiles of their reference distributions."""
        return replicates.qq_plot(self._select(None, include, common, where), self._naming)
