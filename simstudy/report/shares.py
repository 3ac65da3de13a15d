"""The figures that engines declare: shares of a whole, stacked."""

import pandas as pd

from simstudy import engines
from simstudy.core import InputError, SharePlot
from simstudy.design.study import Study
from simstudy.report import charts
from simstudy.report.canvas import Figure, literal, style
from simstudy.summary import estimates
from simstudy.summary.printing.style import Style
from simstudy.summary.selection import Names, Selection


def offered(study: Study) -> dict[str, SharePlot]:
    """Return the figures of the engines that the study's models use."""
    used = study.model_engines
    modules = (engines.get(name) for name in engines.ENGINES if name in used)
    return {name: plot for own in modules for name, plot in own.CAPABILITIES.plots.items()}


def parts(selection: Selection, plot: SharePlot, by: Names) -> pd.DataFrame:
    """Return the performance of the parameters that a figure stacks."""
    table = estimates.performance(selection, estimates.INTERVAL_ALPHA, by)
    return table[table["parameter"].astype("str").str.startswith(f"{plot.prefix}(")]


def draw(table: pd.DataFrame, study: Study, by: Names, plot: SharePlot, naming: Style) -> Figure:
    if table["mean_estimate"].isna().all():
        raise InputError(f"there is nothing to plot: no selected fit has a {plot.label}.")
    factors = charts.varying(table, study, by)
    keys = [*factors, "model"]
    bars, layers = table[keys].drop_duplicates(), []
    # The part that each model names last, such as the residual, stays last.
    last = set(table.drop_duplicates(keys, keep="last")["parameter"])
    for n, name in enumerate(sorted(table["parameter"].unique(), key=last.__contains__)):
        own = bars.merge(table[table["parameter"] == name], how="left", on=keys)
        label = literal(name.removeprefix(f"{plot.prefix}(").removesuffix(")"), 40)
        layers.append((label, own["mean_estimate"], style(n)["color"]))
    return charts.stacked(bars, factors, layers, plot.label, naming)
