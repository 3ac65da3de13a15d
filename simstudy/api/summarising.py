"""What `simstudy summary` prints: one table in a format, or an overview."""

import inspect
from typing import Any

import pandas as pd

from simstudy.core import Settings
from simstudy.core.errors import InputError, check_among
from simstudy.design.study import Study
from simstudy.settings import listed
from simstudy.summary.coefficients import effect_powers
from simstudy.summary.printing import formats, overview, terminal
from simstudy.summary.printing.text import paragraph
from simstudy.summary.selection import Names

METHODS = {
    "convergence": "convergence",
    "rejection": "rejection_rates",
    "performance": "performance",
    "statistics": "test_statistics",
    "indices": "fit_indices",
    "selection": "model_selection",
    "differences": "differences",
    "eta_squared": "eta_squared",
    "messages": "messages",
}
MOST_FITTED = 20  # cells times models, above which no screen holds the estimates
# The arguments of `simstudy.table`.
LAYOUT = ("format", "wide", "rounded", "percent", "decimals", "errors", "labels", "to")


def _computed(results: Any, table: str, options: dict[str, Any]) -> pd.DataFrame:
    method = getattr(results, METHODS[table])
    parameters = inspect.signature(method).parameters
    for name in options.keys() - parameters.keys():
        raise InputError(f"the {table} table does not take {name}. Remove it.")
    for name, parameter in parameters.items():
        if parameter.default is parameter.empty and name not in options:
            raise InputError(f"the {table} table needs a {name}. Name it with --{name}.")
    return method(**options)


def summary_text(
    results: Any,
    study: Study,
    table: str | None,
    measures: Names,
    width: int | None,
    given: Settings,
) -> str:
    """`results` have each of METHODS. The `given` options are a method's, and those of LAYOUT."""
    layout = {name: value for name, value in given.items() if name in LAYOUT}
    options = {name: value for name, value in given.items() if name not in LAYOUT}
    format = formats.format_for(layout.get("format"), layout.get("to"))
    check_among("table", "table", filter(None, [table]), [*METHODS, "overview"])
    if table in (None, "overview", "rejection") and format != "csv":
        options.setdefault("bradley", "liberal")
    width = formats.terminal_width(width)
    parts = [] if results.progress.complete or format != "text" else [results.progress.headline()]
    standard = format == "text" and layout.keys() <= {"format", "rounded"} and measures is None
    if standard and table in (None, "overview", "convergence", "rejection"):
        parts += _rates(results, study, table, options, width)
    elif table in (None, "overview"):
        raise InputError(
            f"this layout holds one table. Choose it with --table: {', '.join(METHODS)}."
        )
    else:
        if table == "messages" and format == "text":
            options.setdefault("by", [])
        if table == "eta_squared" and measures is not None:
            if len(listed(measures)) > 1:
                raise InputError("eta_squared analyses one measure at a time. Name one.")
            options["measure"], measures = listed(measures)[0], None
        rows = _computed(results, table, options)
        text = formats.table(rows, measures=measures, width=width, **layout)
        parts.append(text.removesuffix("\n"))
    return "\n\n\n".join(filter(None, parts)) + "\n"


def _estimates(results: Any, options: dict[str, Any], width: int, used: int) -> str:
    """Return what a study without tests is about, if the rest of the screen holds it."""
    own = {name: value for name, value in options.items() if name != "bradley"}
    rows = _computed(results, "performance", own).dropna(subset="mean_estimate")
    if not 0 < len(rows) < overview.SCREEN:
        return ""
    text = formats.table(rows, measures=["bias", "coverage", "power"], width=width)
    return f"ESTIMATES\n{text.rstrip()}" * (used + text.count("\n") < overview.LONGEST)


def _rates(
    results: Any, study: Study, table: str | None, options: dict[str, Any], width: int
) -> list[str]:
    if table == "convergence":
        return [terminal.convergence_text(_computed(results, table, options), study, width)]
    alpha, rows = options.get("alpha", 0.05), _computed(results, "rejection", options)
    brief = table != "rejection"
    if table == "overview":  # without a test that never has a p-value, as a saturated model's
        rows = rows[rows.groupby("test")["n"].transform("sum") != 0]
    rejection = terminal.rejection_text(rows, study, alpha, options["bradley"], width, brief)
    if not brief:
        return [rejection]
    where = {name: level for name, level in options.get("where", {}).items() if name != "test"}
    convergence = _computed(results, "convergence", {"by": options.get("by"), "where": where})
    messages = _computed(results, "messages", {"by": [], "where": where})
    parts = [terminal.convergence_text(convergence, study, width), rejection * bool(len(rows))]
    if not table:
        return [*parts, terminal.problems_text(messages, width)]
    used = "".join(parts).count("\n")
    estimates = ""
    if rows["rate"].isna().all() and len(convergence) <= MOST_FITTED and used <= overview.SCREEN:
        estimates = _estimates(results, options | {"where": where}, width, used)
    if not estimates and "population" in convergence:
        selection = results._select(options.get("include"), options.get("common", False), where)
        effects = effect_powers(selection, rows, alpha, options.get("by"))
        estimates = overview.effects_text(effects, study, alpha, width) if len(effects) else ""
        if used > overview.SCREEN or used + estimates.count("\n") > overview.LONGEST:
            text = overview.overview_text(convergence, rows, effects, study, alpha, width)
            return [text, terminal.problems_text(messages, width, 3)]
    rest = paragraph(overview.THE_REST, width)
    return [*parts, estimates, terminal.problems_text(messages, width), rest]
