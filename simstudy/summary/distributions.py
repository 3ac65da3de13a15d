"""Test statistics against their reference distributions, and fit indices against cut-offs."""

import operator
import re
from collections.abc import Mapping

import numpy as np
import pandas as pd
from scipy import special

from simstudy.core import Floats, InputError
from simstudy.core.errors import check_among
from simstudy.summary import pooling
from simstudy.summary.measures import Arrays, Measure, Ordered, mean, median, share, variance
from simstudy.summary.panels import Panel, panels
from simstudy.summary.pooling import Rules
from simstudy.summary.quantiles import Quantiles
from simstudy.summary.rates import failures, rejections_by_cell
from simstudy.summary.selection import Names, Selection

QUANTILES = {"q50": 0.5, "q90": 0.9, "q95": 0.95, "q99": 0.99}
TEST_COLUMNS = ("statistic", "df", "pvalue", "null_true", "nonregular")
# Hu and Bentler's (1999) rules for good fit, by the first word of an index's name.
CUTOFFS = {"rmsea": "<= 0.06", "srmr": "<= 0.08", "cfi": ">= 0.95", "tli": ">= 0.95"}
RELATIONS = {"<=": operator.le, ">=": operator.ge, "<": operator.lt, ">": operator.gt}


def reference_quantile(name: str, df: Floats | float, p: Floats | float) -> Floats:
    """Take it from scipy.special, which imports in a fraction of scipy.stats' time."""
    if name == "chi-square":
        return np.asarray(special.chdtri(df, 1 - p))
    return np.asarray(special.stdtrit(df, p) if name == "t" else special.ndtri(p))


def reference_moments(name: str, df: Floats) -> tuple[Floats | float, Floats | float]:
    """Return the mean and the variance."""
    if name == "chi-square":
        return df, 2 * df
    if name == "normal":
        return 0.0, 1.0
    with np.errstate(divide="ignore"):
        variance = np.where(df > 2, 1 + 2 / (df - 2), np.inf)
    return np.where(df > 1, 0.0, np.inf), np.where(df > 1, variance, np.nan)


def with_reference(panel: Panel) -> Panel:
    """Add each test's df, if constant, and the distribution that gives its stored p-values."""
    arrays, rows = panel.arrays, np.arange(len(panel.units))
    telling = np.argmin(np.nan_to_num(np.abs(arrays["pvalue"] - 0.2), nan=1), axis=1)
    statistic, pvalue = arrays["statistic"][rows, telling], arrays["pvalue"][rows, telling]
    least, most = np.fmin.reduce(arrays["df"], axis=1), np.fmax.reduce(arrays["df"], axis=1)
    df = np.where(least == most, least, np.nan)
    tails = {
        "chi-square": special.chdtrc(df, np.maximum(statistic, 0)),
        "t": 2 * special.stdtr(df, -np.abs(statistic)),
        "normal": 2 * special.ndtr(-np.abs(statistic)),
    }
    names = np.select([np.isclose(p, pvalue, 1e-6, 1e-300) for p in tails.values()], [*tails], "")
    return Panel(panel.units.assign(df=df, reference=pd.array(names, "str")), arrays)


def _quantiles(a: Arrays) -> dict[str, Measure]:
    ordered = Ordered(a["statistic"])
    return {name: ordered.quantile(p) for name, p in QUANTILES.items()}


def _shape(a: Arrays) -> dict[str, Measure]:
    x = a["statistic"]
    return {"statistic_mean": mean(x), "statistic_variance": variance(x), **_quantiles(a)}


def test_statistics(selection: Selection, by: Names = None) -> pd.DataFrame:
    rows = pooling.by_unit(map(with_reference, panels(selection, "tests", TEST_COLUMNS)), _shape)
    rows = pooling.with_failed_cells(rows, failures(selection), "test", selection.names("tests"))
    apart = ["test", "reference", "df", "null_true"]
    rows = rows.assign(n=rows["statistic_mean_n"]).fillna({"reference": "", "nonregular": False})
    together = Quantiles("test", lambda own: panels(own, "tests", ["statistic"]), _quantiles)
    table = pooling.summarised(selection, rows, by, apart, Rules(quantiles=together))
    expected = pd.DataFrame(np.nan, table.index, ["mean", "variance", *QUANTILES])
    for name, own in table[table["reference"] != ""].groupby("reference"):
        df = own["df"].to_numpy()
        quantiles = (reference_quantile(name, df, p) for p in QUANTILES.values())
        values = [*reference_moments(name, df), *quantiles]
        for column, value in zip(expected.columns, values, strict=True):
            expected.loc[own.index, column] = value
    return pooling.placed_last(table.join(expected.add_prefix("expected_")), *apart[1:])


def _rule(index: str, cutoffs: Mapping[str, float | str]) -> str:
    """Return what a good fit satisfies, such as '<= 0.06', or nothing."""
    usual = CUTOFFS.get(index.partition("_")[0], "")
    if index not in cutoffs:
        return usual
    given = cutoffs[index]
    text = str(given) if str(given).lstrip().startswith(("<", ">")) else f"{usual[:2]} {given}"
    if not (found := re.fullmatch(r"\s*([<>]=?)\s*(-?\d*\.?\d+(?:e-?\d+)?)\s*", text)):
        raise InputError(
            f"cutoffs: {given!r} is not a rule for {index}. Say what a good fit satisfies, "
            "such as '<= 0.06' or '> 0.95'."
        )
    return f"{found[1]} {float(found[2]):g}"


def _judged(panel: Panel, cutoffs: Mapping[str, float | str]) -> Panel:
    rules = np.array([_rule(index, cutoffs) for index in panel.units["index"]], str)
    values = panel.arrays["value"]
    good = np.full_like(values, np.nan)
    for rule in filter(None, set(rules)):
        (relation, limit), own = rule.split(), rules == rule
        good[own] = RELATIONS[relation](values[own], float(limit)) + 0 * values[own]
    return Panel(panel.units.assign(good_fit_rule=rules), {"value": values, "good": good})


def _index_median(a: Arrays) -> dict[str, Measure]:
    return {"index_median": median(a["value"])}


def _index_measures(a: Arrays) -> dict[str, Measure]:
    return {"index_mean": mean(a["value"]), **_index_median(a), "good_fit": share(a["good"])}


def fit_indices(
    selection: Selection, cutoffs: Mapping[str, float | str], by: Names = None
) -> pd.DataFrame:
    judged = (_judged(panel, cutoffs) for panel in panels(selection, "indices", ["value"]))
    rows = pooling.by_unit(judged, _index_measures)
    check_among("cutoffs", "index", cutoffs, rows["index"].unique())
    rows = pooling.with_failed_cells(rows, failures(selection), "index", selection.names("indices"))

    # A model is correct or not as its tests say, and the two kinds are never pooled.
    nulls = rejections_by_cell(selection.named(), 0.05).groupby(["cell", "model"])
    correct = nulls["null_true"].first().where(nulls["null_true"].nunique(dropna=False) == 1)
    rows = rows.merge(correct.reset_index(), how="left").assign(n=rows["index_mean_n"])
    medians = Quantiles("index", lambda own: panels(own, "indices", ["value"]), _index_median)
    rules = Rules(["good_fit"], quantiles=medians)
    table = pooling.summarised(selection, rows, by, ["index", "null_true"], rules)
    return pooling.placed_last(table, "null_true")
