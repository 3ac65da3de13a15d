"""Any summary as text, CSV, Markdown, LaTeX, Word or Excel. Text stays text in each."""

import os
import shutil
from collections.abc import Mapping
from pathlib import Path

import pandas as pd

from simstudy.core.errors import InputError, check_among
from simstudy.store.files import atomic
from simstudy.summary.measures import mcse_column
from simstudy.summary.printing import markup, office
from simstudy.summary.printing.layout import Layout, sheet
from simstudy.summary.printing.paper import paper
from simstudy.summary.printing.style import Style, rounded
from simstudy.summary.printing.text import sheet_text
from simstudy.summary.selection import Names

FORMATS = ("text", "csv", "markdown", "latex")
FILES = {"word": office.word, "excel": office.excel}
ENDINGS = dict(
    zip((".txt", ".csv", ".md", ".tex", ".docx", ".xlsx"), (*FORMATS, *FILES), strict=True)
)


def inert(value: object) -> object:
    """Keep a spreadsheet from reading text as a formula."""
    risky = isinstance(value, str) and value.startswith(("=", "+", "-", "@", "\t", "\r"))
    return f"'{value}" if risky else value


def _csv(table: pd.DataFrame, measures: Names, wide: Names, exact: bool) -> str:
    layout = Layout(table, measures, wide)
    table = layout.table
    texts = [name for name in table.columns if table[name].dtype.kind == "O"]
    table = table.assign(**{name: table[name].map(inert) for name in texts})
    shown = layout.known if measures is None else layout.measures
    for name in () if exact else shown:
        own = [name, mcse_column(name)]
        table[own] = pd.DataFrame(rounded(*(table[c].tolist() for c in own)), columns=own)
    unwanted = set(layout.known) - set(shown)
    dropped = [c for name in unwanted for c in (name, mcse_column(name), f"{name}_n")]
    table = table.drop(columns=dropped, errors="ignore")
    if layout.wide:
        values = table.drop(columns=[*layout.keys, *layout.wide])
        keys, spread = layout.spread(dict(values.items()))
        table = pd.concat([keys.map(inert), pd.DataFrame(spread)], axis=1)
    safe = table.rename(columns=inert)
    return safe.to_csv(index=False, lineterminator="\n", float_format="%.10g")


def terminal_width(width: int | None) -> int:
    return width or shutil.get_terminal_size((100, 0)).columns


def format_for(format: str | None, to: str | os.PathLike[str] | None) -> str:
    """Return the format that is named, else the one that the file's ending stands for."""
    if format is None and to is not None:
        check_among("the table's file", "ending", [Path(to).suffix.lower()], ENDINGS)
        return ENDINGS[Path(to).suffix.lower()]
    check_among("format", "format", [format or "text"], ENDINGS.values())
    if format in FILES and to is None:
        raise InputError(f"a table for {format.title()} is a file. Name it with --out, or with to.")
    return format or "text"


def table(
    summary: pd.DataFrame,
    format: str | None = None,
    wide: Names = None,
    measures: Names = None,
    *,
    percent: bool = False,
    decimals: int | None = None,
    errors: str = "brackets",
    labels: Mapping[str, str] | None = None,
    to: str | os.PathLike[str] | None = None,
    rounded: bool = False,
    width: int | None = None,
) -> str:
    """Return a summary as text (the default), CSV, Markdown or LaTeX.

    With `to`, write it to that file, also for Word or Excel, and return the file's name. `wide`
    names the factors, or `model`, whose levels become columns. `measures` picks among the columns
    that have a Monte Carlo error, to which each is rounded unless `decimals` is given. `errors`
    stand in "brackets", in a "note", or nowhere ("none"). `labels` add to the design's. CSV keeps
    the names, and ten digits unless `rounded` is set. Text and LaTeX are cut into panels that have
    at most `width` characters.
    """
    format = format_for(format, to)
    if not isinstance(summary, pd.DataFrame) or summary.columns.empty:
        raise InputError("the summary must be a DataFrame, such as results.performance().")
    given = {"percent": percent, "decimals": decimals, "errors": errors, "labels": labels or {}}
    style = Style.read(given)
    for name in style.stated() if format == "csv" else ():
        raise InputError(f"CSV is for programs, and does not take {name}. Remove it, or use Excel.")
    style = style.model_copy(update={"labels": summary.attrs.get("labels", {}) | style.labels})
    content: str | bytes
    if format == "csv":
        content = _csv(summary, measures, wide, not rounded)
    elif format == "text":
        content = sheet_text(sheet(summary, measures, wide, style), terminal_width(width)) + "\n"
    elif format in FILES:
        content = FILES[format](paper(summary, measures, wide, style))
    elif format == "latex":
        content = markup.latex(paper(summary, measures, wide, style), width) + "\n"
    else:
        content = markup.markdown(paper(summary, measures, wide, style)) + "\n"
    if to is None:
        return str(content)
    with atomic(Path(to)) as file:
        file.write(content.encode() if isinstance(content, str) else content)
    return os.fspath(to)
