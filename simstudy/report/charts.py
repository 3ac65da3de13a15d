"""Figures of a summary: each point is one row of it, and nothing is pooled here."""

import math
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import groupby
from typing import Any

import numpy as np
import pandas as pd
from matplotlib import colormaps
from matplotlib.axes import Axes
from matplotlib.colors import CenteredNorm, Normalize
from matplotlib.lines import Line2D
from matplotlib.patches import Patch

from simstudy.core import InputError
from simstudy.design.study import Study
from simstudy.report import canvas
from simstudy.report.canvas import (
    DASHED,
    GREY,
    PALE,
    Figure,
    Key,
    caption,
    levels_of,
    literal,
    split,
    style,
)
from simstudy.settings import listed
from simstudy.store.rows import STATUSES
from simstudy.summary.estimates import SHARES
from simstudy.summary.measures import Z, mcse_column
from simstudy.summary.printing.layout import KINDS, is_thin
from simstudy.summary.printing.style import Style, rounded
from simstudy.summary.selection import Names

PROPORTIONS = ("rate", "converged", "admissible", *SHARES)
STATUS_COLOURS = ("#0072B2", "#56B4E9", "#F0E442", "#CC79A7", "#D55E00", "#000000")
MOST_ROWS = 400
MOST_LINES = 4  # in a panel of a nested-loop plot


@dataclass(frozen=True, eq=False)
class Chart:
    """One measure of a summary, and how to read it."""

    table: pd.DataFrame  # `null_true`, if it is among the keys, holds the values of KINDS
    measure: str
    label: str
    factors: list[str]  # the columns that tell cells apart
    names: list[str]  # those that tell a model's rows within a cell apart
    models: Sequence[str]  # all of the study's, so that each keeps its colour
    naming: Style  # the labels that stand for names
    reference: float | None = None
    bounds: tuple[float, float] | None = None  # the acceptable range around the reference

    def guides(self, axes: Axes, rows: pd.DataFrame) -> None:
        """Draw the reference. Among rejection rates, only Type I errors have bounds."""
        if self.bounds and ("null_true" not in self.names or KINDS["T"] in set(rows["null_true"])):
            axes.axhspan(*self.bounds, color=PALE, linewidth=0, zorder=0)
        if self.reference is not None:
            axes.axhline(self.reference, zorder=1, **DASHED)

    def colour(self, model: str) -> Any:
        return style(self.models.index(model))["color"]

    def key(self) -> Key:
        key = [*canvas.series_key(self.table["model"], self.models, self.naming)]
        if (is_thin(self.table, self.measure) & self.table[self.measure].notna()).any():
            key.append(canvas.hollow_key())
        if self.bounds:
            key.append((Patch(color=PALE), "Bradley's liberal bounds"))
        return key

    def markers(self, axes: Axes, x: np.ndarray, rows: pd.DataFrame, size: float = 4.5) -> None:
        look, thin = style(self.models.index(rows["model"].iloc[0])), is_thin(rows, self.measure)
        for own, face in ((~thin.to_numpy(), look["color"]), (thin.to_numpy(), "white")):
            y = rows[self.measure].to_numpy()[own]
            axes.plot(x[own], y, linestyle="", markersize=size, markerfacecolor=face, **look)


def varying(table: pd.DataFrame, study: Study, by: Names = None) -> list[str]:
    """Return the columns that tell a summary's cells apart."""
    names = ["population", *study.factors] if by is None else listed(by)
    return [n for n in names if n != "model" and n in table and table[n].nunique(dropna=False) > 1]


def _x_axis(axes: Axes, x: str, levels: list[object], naming: Style) -> pd.Series:
    """Label the levels of x, and return the position of each."""
    texts = [naming.level(x, level) for level in levels]
    numeric = all(isinstance(v, int | float) and not isinstance(v, bool) and v == v for v in levels)
    places = np.array(levels, float) if numeric else np.arange(len(levels), dtype=float)
    span = np.ptp(places) or 1.0
    if not numeric or len(levels) == 1 or np.diff(places).min() > span / 14:
        long = sum(map(len, texts)) > 30
        turned: dict[str, Any] = {"rotation": 30, "ha": "right"} if long else {}
        axes.set_xticks(places, [literal(text, 24) for text in texts], **turned)
    margin = span * 0.07 if numeric else 0.5
    axes.set_xlim(places[0] - margin, places[-1] + margin)
    return pd.Series(places, pd.Index(levels))


def lines(chart: Chart, x: str) -> Figure:
    """A line for each model over `x`, with its 95% Monte Carlo band; a panel for all the rest."""
    table, measure = chart.table, chart.measure
    apart = [name for name in (*chart.names, *chart.factors) if name != x]
    figure, grid = canvas.panels(table, apart, chart.naming)
    first: dict[tuple[object, ...], Axes] = {}
    width = canvas.preferred("lines.linewidth", 1.2)
    for axes, levels, rows in grid:
        if (leader := first.setdefault(levels[: len(chart.names)], axes)) is not axes:
            axes.sharey(leader)
        places, failed = _x_axis(axes, x, levels_of(table[x]), chart.naming), Counter[float]()
        chart.guides(axes, rows)
        for model, own in canvas.in_natural_order(rows, [x]).groupby("model", sort=False):
            at, y = places.reindex(own[x]).to_numpy(), own[measure].to_numpy()
            margin = Z * own[mcse_column(measure)]
            colour = chart.colour(model)
            limits = (0, 1) if measure in PROPORTIONS else (-np.inf, np.inf)
            low, high = np.clip(y - margin, *limits), np.clip(y + margin, *limits)
            axes.plot(at, y, color=colour, linewidth=width, label=literal(model))
            axes.fill_between(at, low, high, color=colour, alpha=0.15, linewidth=0)
            axes.vlines(at, low, high, color=colour, alpha=0.4, linewidth=0.8)
            chart.markers(axes, at, own)
            if "n" in own and (empty := (own["n"] == 0).to_numpy()).any():
                for place, count in zip(at[empty], own["replications"][empty], strict=True):
                    _no_result(axes, place, count, colour, failed[place])
                    failed[place] += 1 if place < places.mean() else -1
    tint = chart.colour(table["model"].iloc[0])
    band = Patch(color=tint, alpha=0.2, linewidth=0), "95% Monte Carlo band"
    return canvas.finish(figure, literal(chart.naming.name(x)), chart.label, [*chart.key(), band])


def _no_result(axes: Axes, place: float, replications: int, colour: str, shift: int) -> None:
    axes.annotate(
        f"0 of {replications:,} usable",
        (place, 0.03),
        (9 * shift, 0),
        xycoords=axes.get_xaxis_transform(),
        textcoords="offset points",
        rotation=90,
        ha="center",
        fontsize="x-small",
        color=colour,
    )


def _cells(rows: pd.DataFrame, factors: list[str]) -> pd.DataFrame:
    """Return the distinct cells in natural order."""
    cells = rows[factors].drop_duplicates() if factors else pd.DataFrame(index=[0])
    return canvas.in_natural_order(cells, factors).reset_index(drop=True)


def _places(rows: pd.DataFrame, cells: pd.DataFrame) -> np.ndarray:
    """Return the position of each row among the cells."""
    if cells.columns.empty:
        return np.zeros(len(rows), int)
    return rows[cells.columns].merge(cells.reset_index(), how="left")["index"].to_numpy()


def _ladder(axes: Axes, cells: pd.DataFrame, naming: Style) -> None:
    """Show which level each factor has in each cell, as steps or as labelled stretches."""
    labels = []
    for row, name in enumerate(cells.columns):
        levels = levels_of(cells[name])
        texts = [literal(naming.level(name, level)) for level in cells[name]]
        stretches = [(text, len(list(run))) for text, run in groupby(texts)]
        if all(len(text) + 1 <= 125 * length / len(cells) for text, length in stretches):
            start = 0
            for number, (text, length) in enumerate(stretches):
                axes.barh(-row, length, 0.8, start - 0.5, color=(PALE, "#d2d2d2")[number % 2])
                axes.text(
                    start + length / 2 - 0.5, -row, text, ha="center", va="center", size="x-small"
                )
                start += length
            labels.append(literal(naming.name(name)))
        else:
            height = pd.Index(levels).get_indexer(cells[name]) / max(len(levels) - 1, 1)
            edges = np.arange(len(cells) + 1) - 0.5
            axes.stairs(0.7 * height - 0.35 - row, edges, baseline=None, color=GREY, linewidth=0.8)
            listing = _listing([naming.level(name, level) for level in levels])
            labels.append(f"{literal(naming.name(name))}\n{listing}")
    axes.set_yticks(-np.arange(len(labels)), labels, fontsize="x-small")
    axes.set_ylim(0.5 - max(len(labels), 1), 0.5)
    axes.tick_params(left=False, bottom=False, labelbottom=False)
    axes.spines[:].set_visible(False)


def _listing(levels: list[str]) -> str:
    texts = [literal(level) for level in levels]
    return ", ".join(texts) if len(", ".join(texts)) <= 28 else f"{texts[0]} ... {texts[-1]}"


def nested_loop(chart: Chart) -> Figure:
    """All cells side by side in the order of the factors (Ruecker and Schwarzer 2014)."""
    groups = split(chart.table, chart.names)
    if not 0 < len(groups) <= 8 or chart.table.empty:
        raise InputError(
            f"the figure would have {len(groups)} panels. Pick 1 to 8 parameters or tests with "
            "where={...}."
        )
    models = [name for name in chart.models if name in set(chart.table["model"])]
    if len(groups) <= 3 and len(models) > MOST_LINES:
        sets = np.array_split(np.array(models, object), math.ceil(len(models) / MOST_LINES))
        parts = [(levels, rows[rows["model"].isin(own)]) for levels, rows in groups for own in sets]
        groups = [(levels, rows) for levels, rows in parts if len(rows)]
    cells = _cells(chart.table, chart.factors)
    heights = [*[1.2 + 1.6 / len(groups) ** 0.5] * len(groups), 0.3 * max(len(chart.factors), 1)]
    figure = Figure((canvas.WIDTH, sum(heights) + 0.8), layout="constrained")
    *grid, below = figure.subplots(len(heights), sharex=True, height_ratios=heights)
    first: dict[tuple[object, ...], Axes] = {}
    for axes, (levels, rows) in zip(grid, groups, strict=True):
        canvas.tidy(axes).set_title(
            caption(chart.names, levels, chart.naming, 100), fontsize="small"
        )
        if (leader := first.setdefault(levels, axes)) is not axes:
            axes.sharey(leader)
        axes.set_ylabel(chart.label, fontsize="small")
        axes.tick_params(bottom=False)
        chart.guides(axes, rows)
        for model, own in rows.groupby("model", sort=False):
            places = _places(own, cells)
            y = np.full(len(cells), np.nan)
            y[places] = own[chart.measure]
            edges = np.repeat(np.arange(len(cells) + 1), 2)[1:-1] - 0.5
            axes.plot(edges, np.repeat(y, 2), color=chart.colour(model), linewidth=0.9)
            chart.markers(axes, places, own, 3.5 if len(cells) <= 80 else 2.2)
    _ladder(below, cells, chart.naming)
    below.set_xlim(-0.5, len(cells) - 0.5)
    return canvas.finish(figure, "", "", chart.key())


def _row_labels(cells: pd.DataFrame, naming: Style) -> list[str]:
    if len(cells) > MOST_ROWS:
        raise InputError(
            f"the figure would have {len(cells):,} rows. Pick levels with where={{...}}, or pool "
            "factors with by=[...]."
        )
    rows = (map(naming.level, cells.columns, levels) for levels in cells.to_numpy(object))
    return [literal(", ".join(texts)) or "all" for texts in rows]


def _label_rows(axes: Axes, labels: list[str], size: str) -> None:
    """Let the rows run down, with their labels beside the first panel of each line."""
    shown = labels if (spec := axes.get_subplotspec()) and spec.is_first_col() else []
    axes.set_yticks(range(len(shown)), shown, size=size)
    axes.set_ylim(len(labels) - 0.5, -0.5)


def heatmap(chart: Chart) -> Figure:
    """A row for each cell and a column for each model, coloured by the measure."""
    table, measure = chart.table, chart.measure
    names = [name for name in chart.names if name != "null_true"]
    cells = _cells(table, [*names, *chart.factors])
    row = _places(table, cells)
    labels = _row_labels(cells, chart.naming)
    models = [m for m in chart.models if m in set(table["model"])]
    column, values = pd.Index(models).get_indexer(table["model"]), table[measure].to_numpy()
    if pd.DataFrame({"row": row, "column": column}).duplicated().any():
        raise InputError("these rows pool both Type I errors and power. Choose one with kind=...")
    grid = np.full((len(cells), len(models)), np.nan)
    grid[row, column] = values
    centred = chart.reference is not None and not chart.names.count("null_true")
    norm = CenteredNorm(chart.reference or 0) if centred else Normalize()
    colours = colormaps["PuOr_r" if centred else "cividis"].with_extremes(bad=PALE)
    size = 2.5 + 0.07 * max(map(len, labels)) + 0.85 * len(models), 2.4 + 0.2 * len(cells)
    figure = Figure(size, layout="constrained")
    axes = figure.add_subplot()
    image = axes.imshow(grid, colours, norm, aspect="auto", interpolation="nearest")
    texts = rounded(values.tolist(), table[mcse_column(measure)].tolist())
    notes = np.where(is_thin(table, measure), "!", "").astype(object)
    if "null_true" in chart.names:
        notes = " " + table["null_true"].map({v: k for k, v in KINDS.items()}).to_numpy() + notes
    for i, j, value, (text, _), note in zip(row, column, values, texts, notes, strict=True):
        dark = np.dot(colours(norm(value))[:3], (0.3, 0.59, 0.11)) < 0.5
        ink = "white" if dark else "black"
        axes.text(j, i, (text or "-") + note, ha="center", va="center", size="x-small", color=ink)
    titles = _row_labels(pd.DataFrame({"model": models}), chart.naming)
    axes.set_xticks(range(len(models)), titles, rotation=30, ha="left", size="small")
    axes.set_yticks(range(len(cells)), labels, size="x-small")
    axes.xaxis.tick_top()
    axes.set_ylabel(literal(", ".join(map(chart.naming.name, cells.columns)), 60), size="small")
    figure.colorbar(image, label=chart.label, shrink=min(1, 3 / size[1]), anchor=(0, 1))
    meanings = KINDS | {"!": "under 90% of replications"}
    used = "; ".join(f"{mark}: {text}" for mark, text in meanings.items() if mark in "".join(notes))
    return canvas.finish(figure, used, "")


def dots(chart: Chart) -> Figure:
    """A row for each parameter and a dot for each cell, in a panel for each model."""
    table = chart.table.dropna(subset=chart.measure)
    names = list(table["parameter"].unique())
    labels = _row_labels(pd.DataFrame({"parameter": names}), chart.naming)
    figure, grid = canvas.panels(table, ["model"], chart.naming, 0.7 + 0.14 * len(names), 24)
    for axes, (model,), rows in grid:
        if chart.bounds:
            axes.axvspan(*chart.bounds, color=PALE, linewidth=0, zorder=0)
        if chart.reference is not None:
            axes.axvline(chart.reference, **DASHED)
        y, thin = pd.Index(names).get_indexer(rows["parameter"]), is_thin(rows, chart.measure)
        colour = chart.colour(model)
        for own, face in ((~thin, colour), (thin, "none")):
            look = {"color": colour, "markerfacecolor": face, "markersize": 3.5, "alpha": 0.55}
            axes.plot(rows[chart.measure][own], y[own], "o", markeredgewidth=0.7, **look)
        _label_rows(axes, labels, "x-small")
        axes.hlines(
            range(len(names)), 0, 1, "#f0f0f0", transform=axes.get_yaxis_transform(), zorder=0
        )
        axes.locator_params("x", nbins=4)
        if chart.measure in PROPORTIONS and axes is not figure.axes[0]:
            axes.sharex(figure.axes[0])
    key = [(Line2D([], [], color=GREY, marker="o", linestyle=""), "one cell")]
    thin_key = [canvas.hollow_key()] * bool(is_thin(table, chart.measure).any())
    return canvas.finish(figure, chart.label, "", [*key, *thin_key])


def stacked(
    table: pd.DataFrame,
    factors: list[str],
    parts: Sequence[tuple[str, Any, str]],
    label: str,
    naming: Style,
) -> Figure:
    """A bar for each cell and model. Each part has a name, a value for each row, and a colour."""
    many, table = len(table) > 6 * table["model"].nunique(), table.reset_index(drop=True)
    apart, bars = (["model"], factors) if many else (factors, ["model"])
    cells = _cells(table, bars)
    labels = _row_labels(cells, naming)
    height = 0.7 + (0.13 if many else 0.24) * len(cells)
    figure, grid = canvas.panels(table, apart, naming, height, 26)
    for axes, _, rows in grid:
        y = _places(rows, cells)
        left = np.zeros(len(rows))
        for name, values, colour in parts:
            share = np.nan_to_num(np.asarray(values, float)[rows.index])
            own = share > 0
            axes.barh(y[own], share[own], 0.82, left[own], color=colour, label=name)
            left = left + share
        _label_rows(axes, labels, "x-small" if many else "small")
        axes.set(xlim=(0, 1), xticks=[0, 0.5, 1])
    key = [(Patch(color=colour), name) for name, values, colour in parts if (values > 0).any()]
    return canvas.finish(figure, label, literal(", ".join(map(naming.name, bars))) * many, key)


def statuses(table: pd.DataFrame, factors: list[str], naming: Style) -> Figure:
    """Stacked shares of each status."""
    parts = [
        (status.replace("_", " "), table[f"n_{status}"] / table["replications"], colour)
        for status, colour in zip(STATUSES, STATUS_COLOURS, strict=True)
    ]
    return stacked(table, factors, parts, "share of replications", naming)
