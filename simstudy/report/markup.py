"""Tables as HTML, for the report and for Jupyter. The templates escape every text."""

from collections.abc import Sequence
from typing import Any

import jinja2
import pandas as pd

from simstudy.summary import rates
from simstudy.summary.printing.layout import sheet
from simstudy.summary.selection import Selection

TEMPLATES = jinja2.Environment(
    loader=jinja2.PackageLoader("simstudy.report"),
    autoescape=True,
    undefined=jinja2.StrictUndefined,
    trim_blocks=True,
    lstrip_blocks=True,
)


def card(title: str, lines: Sequence[str], tables: Sequence[pd.DataFrame], **layout: Any) -> str:
    """Return a title, some lines of text and some tables, as a notebook shows an object."""
    sheets = [sheet(table, **layout) for table in tables if len(table)]
    return TEMPLATES.get_template("card.html").render(title=title, lines=lines, sheets=sheets)


def results_html(selection: Selection, title: str, headline: str) -> str:
    factors = selection.study.factors
    lines = [headline, *(f"{name}: {', '.join(map(str, own))}" for name, own in factors.items())]
    return card(title, lines, [rates.convergence(selection, by=[])])
