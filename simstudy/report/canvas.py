"""What all figures share: colours, panels, legends, and labels that stay text."""

import io
import math
import os
import textwrap
from collections.abc import Iterable, Sequence
from functools import cache
from pathlib import Path
from typing import Any

import matplotlib.figure
import numpy as np
import pandas as pd
from matplotlib import font_manager, rcParams, rcParamsDefault
from matplotlib.artist import Artist
from matplotlib.axes import Axes
from matplotlib.backend_bases import RendererBase
from matplotlib.lines import Line2D
from matplotlib.text import Text

from simstudy.core.errors import InputError, check_among
from simstudy.store.files import atomic
from simstudy.summary.frames import level_text
from simstudy.summary.printing.style import Style

# Okabe and Ito's colours without the yellow, then three of Tol's. Markers differ as well.
COLOURS = (
    *("#0072B2", "#E69F00", "#009E73", "#CC79A7", "#56B4E9", "#D55E00", "#000000"),
    *("#882255", "#999933", "#332288"),
)
MARKERS = "os^Dv<>PX*h"
GREY, PALE = "#555555", "#e9e9e9"
DASHED: dict[str, Any] = {"color": GREY, "linewidth": 0.8, "linestyle": "--"}  # of a reference
MOST_PANELS, MOST_ACROSS = 60, 4
WIDTH = 10.0  # inches, at most
Key = Sequence[tuple[Artist, str]]  # a legend's marks and texts


def preferred(key: Any, ours: Any) -> Any:
    """Return a setting of matplotlib's style, or ours where the style leaves it at its default."""
    return ours if rcParams[key] == rcParamsDefault[key] else rcParams[key]


@cache
def _font_with(character: str) -> str | None:
    """Return the name of an installed font that has a character; matplotlib's own if that does."""
    fonts = sorted(
        font_manager.fontManager.ttflist, key=lambda f: (f.name != "DejaVu Sans", f.name)
    )
    usable = (f for f in fonts if f.style == "normal" and not f.name.startswith("Last Resort"))
    code = ord(character)
    return next(
        (f.name for f in usable if font_manager.get_font(f.fname).get_char_index(code)), None
    )


class Figure(matplotlib.figure.Figure):
    """A matplotlib figure that needs no pyplot, and that Jupyter shows."""

    # The labels that all panels share: the axis, the label, and its own and the panels' texts.
    _shared: tuple[tuple[str, Text, list[str]], ...] = ()

    def _labels(self, axis: str) -> list[str]:
        return [getattr(axes, f"get_{axis}label")() for axes in self.axes]

    def share_label(self, axis: str, text: str) -> None:
        """Label all panels at once, until the user labels one of them."""
        label = getattr(self, f"sup{axis}label")(
            text, fontsize=preferred("axes.labelsize", "medium")
        )
        self._shared += ((axis, label, [text, *self._labels(axis)]),)

    def draw(self, renderer: RendererBase) -> None:
        for axis, label, (text, *panels) in self._shared:
            if label.get_text() == text and self._labels(axis)[: len(panels)] != panels:
                label.set_text("")
        for own in self.findobj(Text):
            fonts = (_font_with(sign) for sign in own.get_text() if not sign.isascii())
            own.set_fontfamily(list(dict.fromkeys([*own.get_fontfamily(), *filter(None, fonts)])))
        super().draw(renderer)

    def rendered(self, format: str, dpi: int = 150) -> bytes:
        check_among("the figure's file", "format", [format], self.canvas.get_supported_filetypes())
        buffer = io.BytesIO()
        self.savefig(buffer, format=format, dpi=dpi)
        return buffer.getvalue()

    def save(self, path: str | os.PathLike[str]) -> None:
        """Write the figure in the format of the file's ending, such as .png, .svg or .pdf."""
        content = self.rendered(Path(path).suffix.removeprefix(".").lower(), dpi=200)
        with atomic(Path(path)) as file:
            file.write(content)

    def _repr_png_(self) -> bytes:
        return self.rendered("png", dpi=100)


def literal(value: object, width: int = 0) -> str:
    """Return a name as a label, in lines of at most `width`. A `$` starts no formula."""
    text = level_text(value)
    return (textwrap.fill(text, width) if width else text).replace("$", r"\$")


def caption(names: Sequence[str], levels: Iterable[object], naming: Style, width: int = 34) -> str:
    """Return 'name = level' for each level that is not empty, broken between them into lines."""
    lines: list[str] = []
    for name, level in zip(names, levels, strict=True):
        if pd.isna(level):
            continue
        bare = name in ("population", "model", "parameter", "test", "null_true")
        text = naming.level(name, level)
        if not bare and f"{name}={level_text(level)}" not in naming.labels:
            text = f"{naming.name(name)} = {text}"
        if lines and len(lines[-1]) + len(text) + 2 <= width:
            lines[-1] += f", {text}"
        else:
            lines.append(text)
    return "\n".join(literal(line, width + 12) for line in lines)


def levels_of(values: pd.Series) -> list[Any]:
    """Return the distinct values: numbers rising, and anything else in the design's order."""
    distinct = values.drop_duplicates()
    return list(distinct.sort_values() if values.dtype.kind in "iuf" else distinct)


def in_natural_order(table: pd.DataFrame, columns: Sequence[str]) -> pd.DataFrame:
    codes = [pd.Index(levels_of(table[name])).get_indexer(table[name]) for name in columns]
    return table.take(np.lexsort(codes[::-1])) if columns else table


def split(table: pd.DataFrame, columns: Sequence[str]) -> list[tuple[Any, pd.DataFrame]]:
    """Return the levels and the rows of each combination of some columns, in natural order."""
    if not columns:
        return [((), table)]
    return list(in_natural_order(table, columns).groupby(list(columns), sort=False, dropna=False))


def style(position: int) -> dict[str, Any]:
    cycle = preferred("axes.prop_cycle", None)
    colours = (cycle and cycle.by_key().get("color")) or COLOURS
    return {"color": colours[position % len(colours)], "marker": MARKERS[position % len(MARKERS)]}


def tidy(axes: Axes) -> Axes:
    axes.spines[["top", "right"]].set_visible(False)
    axes.tick_params(labelsize=preferred("xtick.labelsize", "small"))
    axes.set_axisbelow(True)
    return axes


def panels(
    table: pd.DataFrame, apart: Sequence[str], naming: Style, height: float = 2.5, width: int = 34
) -> tuple[Figure, list[tuple[Axes, Any, pd.DataFrame]]]:
    """Return a figure, with a titled panel, its levels and its rows for each part of a `split`."""
    if table.empty:
        raise InputError("there is nothing to plot: no selected fit has this measure.")
    if (count := len(groups := split(table, apart))) > MOST_PANELS:
        raise InputError(
            f"the figure would have {count:,} panels. Pick levels or a parameter with "
            "where={...}, pool factors with by=[...], or use nested_loop or heatmap."
        )
    rows = math.ceil(count / MOST_ACROSS)
    columns = math.ceil(count / rows)
    size = min(WIDTH, 3.5 + 3 * columns), 1.1 + rows * height + (count == 1)
    figure = Figure(preferred("figure.figsize", size), layout="constrained")
    grid = [(tidy(figure.add_subplot(rows, columns, i)), *own) for i, own in enumerate(groups, 1)]
    for axes, levels, _ in grid:
        title = caption(apart, levels, naming, width)
        axes.set_title(title, fontsize=preferred("axes.titlesize", "small"))
    return figure, grid


def series_key(names: Iterable[str], order: Sequence[str], naming: Style) -> Key:
    present = set(names)
    return [
        (Line2D([], [], markersize=5, **style(i)), literal(naming.level("model", name), 40))
        for i, name in enumerate(order)
        if name in present
    ]


def hollow_key() -> tuple[Artist, str]:
    mark = Line2D([], [], color=GREY, marker="o", markerfacecolor="white", linestyle="")
    return mark, "under 90% of replications"


def finish(figure: Figure, x: str, y: str, key: Key = ()) -> Figure:
    """Label the axes, and put the legend above the panels."""
    if x:
        figure.share_label("x", x)
    if y:
        figure.share_label("y", y)
    if key:
        handles, labels = zip(*key, strict=True)
        longest = max(len(line) for label in labels for line in label.splitlines())
        fitting = max(1, int(figure.get_figwidth() / (0.6 + 0.07 * longest)))
        rows = math.ceil(len(key) / fitting)
        figure.legend(
            handles,
            labels,
            loc="outside upper center",
            ncols=math.ceil(len(key) / rows),
            frameon=False,
            fontsize=preferred("legend.fontsize", "small"),
        )
        figure.set_figheight(figure.get_figheight() + 0.2 * (rows - 1))
    return figure
