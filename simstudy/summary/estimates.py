"""How well parameters are estimated (Morris, White and Crowther 2019, table 6)."""

from collections.abc import Callable, Iterator
from functools import partial

import numpy as np
import pandas as pd
from scipy import special

from simstudy.core import Bools, Floats
from simstudy.summary import pooling
from simstudy.summary.measures import (
    NORMAL_IQR,
    PARTS,
    Arrays,
    Measure,
    Ordered,
    Z,
    mean,
    median,
    root,
    sd,
    share,
)
from simstudy.summary.panels import Panel, panels
from simstudy.summary.quantiles import Quantiles
from simstudy.summary.rates import failures
from simstudy.summary.selection import Names, Selection, check_alpha

COLUMNS = ("est", "se", "lower", "upper", "pvalue", "true")
SHARES = ("coverage", "bias_eliminated_coverage", "power")
ROOTS = ("empirical_se", "model_se", "rmse")
# An average of these would keep the bias of a small cell, so pooling needs more than their values.
BIASED: tuple[str, ...] = ("median_bias", "median_absolute_error", "median_se", "median_width")
BIASED += (
    "robust_se",
    "bias_eliminated_coverage",
)
ZERO = 1e-12  # a true value below this is zero but for rounding
INTERVAL_ALPHA = 0.05  # stored intervals are 95% ones


def finite(x: Floats) -> Floats:
    return np.where(np.isinf(x), np.nan, x)


def is_null(true: pd.Series) -> pd.Series:
    """Say where a test against zero has a true null, so that `power` is a Type I error rate."""
    return (true.abs() < ZERO).astype("boolean").mask(true.isna())


def covers(a: Arrays, value: Floats) -> Floats:
    """Return 1 where the interval holds the value, 0 where not, and NaN where either is absent."""
    absent = np.isnan(a["lower"]) | np.isnan(a["upper"]) | np.isnan(value)
    return np.where(absent, np.nan, (a["lower"] <= value) & (value <= a["upper"]))


def rejects(a: Arrays, alpha: float) -> Floats:
    """Return 1 where zero is rejected. A parameter with no p-values goes by its intervals."""
    absent = np.isnan(a["pvalue"])
    rejected = np.where(absent, np.nan, a["pvalue"] < alpha)
    silent = absent.all(axis=1)
    if "withheld" in a:
        silent &= a["withheld"][:, 0] == 0
    if alpha == INTERVAL_ALPHA and "lower" in a and silent.any():
        rejected[silent] = 1 - covers(a, np.zeros(1))[silent]
    return rejected


def count_bounds(a: dict[str, Floats], boundary: Bools) -> None:
    """Give the estimates that lie on a bound what they lack, so that every measure counts them.

    Such an estimate has no standard error. To leave it out would keep just the large estimates.
    It rejects nothing, and without an interval from its engine it is an interval of one point.
    """
    # A fit that is also inadmissible has that status, and then its engine's interval tells.
    boundary = boundary | ((a["est"] == 0) & (a["lower"] < a["upper"]))
    held = boundary & np.isfinite(a["est"]) & ~(a["se"] > 0)
    if not held.any():
        return

    def lacking(column: str) -> Bools:
        absent = np.isnan(a[column])
        return held & absent & ~absent.all(axis=1, keepdims=True)

    for column, value in (("pvalue", 1.0), ("lower", a["est"]), ("upper", a["est"])):
        a[column] = np.where(lacking(column), value, a[column])
    a["se"] = np.where(lacking("se"), (a["upper"] - a["lower"]) / (2 * Z), a["se"])


def estimate_panels(selection: Selection) -> Iterator[Panel]:
    """Yield the estimates. `withheld` is 1 where the lack of a p-value means there is no test."""
    withheld = {
        (cell.key, unit)
        for cell in selection.study.cells
        for unit in cell.units
        if cell.models[cell.comparisons.get(unit, [unit])[0]].withholds_pvalues
    }
    for panel in panels(selection, "estimates", (*COLUMNS, "boundary")):
        count_bounds(panel.arrays, panel.arrays.pop("boundary") == 1)
        units = zip(panel.units["cell"].tolist(), panel.units["model"].tolist(), strict=True)
        panel.arrays["withheld"] = np.array([unit in withheld for unit in units], float)[:, None]
        yield panel
        del panel  # before the next is read


def _relative_error(model: Measure, empirical: Measure) -> Measure:
    ratio = finite(model.value / empirical.value)
    mcse = ratio * np.hypot(model.mcse / model.value, empirical.mcse / empirical.value)
    return Measure(ratio - 1, mcse, model.n)


def _samples(a: Arrays) -> dict[str, Floats]:
    error = finite(a["est"]) - a["true"]
    return {"error": error, "se": finite(a["se"]), "width": a["upper"] - a["lower"]}


def _medians(samples: Arrays) -> dict[str, Measure]:
    error = samples["error"]
    return {
        "median_bias": median(error),
        "median_se": median(samples["se"]),
        "median_absolute_error": median(np.abs(error)),
        "median_width": median(samples["width"]),
    }


def performance_measures(a: Arrays, alpha: float) -> dict[str, Measure]:
    samples = _samples(a)
    error, se, width = samples.values()
    true, origin = a["true"], np.nan_to_num(a["true"])
    centred = finite(a["est"]) - origin  # the error, or without a true value the estimate
    mse = mean(error**2)
    empirical = sd(centred)
    model = root(mean(se**2))
    medians = _medians(samples)
    average = mean(centred)
    return {
        "mean_estimate": mean(finite(a["est"])),
        "bias": mean(error),
        "relative_bias": mean(error / np.where(np.abs(true) < ZERO, np.nan, true)),
        "empirical_se": empirical,
        "model_se": model,
        "relative_se_error": _relative_error(model, empirical),
        "mse": mse,
        "rmse": root(mse),
        "coverage": share(covers(a, true)),
        "bias_eliminated_coverage": share(covers(a, origin + average.value[:, None])),
        "width": mean(width),
        "power": share(rejects(a, alpha)),
        "median_bias": medians.pop("median_bias"),
        "robust_se": Ordered(centred).robust_sd(),
        **medians,
    }


@np.errstate(all="ignore")
def measure_list() -> list[str]:
    return list(performance_measures(dict.fromkeys(COLUMNS, np.empty((0, 1))), 0.05))


def _for_pooling(a: Arrays, alpha: float) -> dict[str, Measure]:
    """Take out what a cell's own size does to two measures, for normal estimates.

    An estimate is nearer to a mean that includes it, and the quartiles of few values are too close.
    """
    found = performance_measures(a, alpha)
    est, spread = finite(a["est"]), found["robust_se"]
    n = spread.n[:, None]
    centre = est + (found["mean_estimate"].value[:, None] - est) * np.sqrt(n / (n - 1))
    upper = (0.75 * (spread.n - 1) + 0.625) / (spread.n + 0.25)  # Blom's share below that quartile
    factor = NORMAL_IQR / (2 * special.ndtri(upper))
    return found | {
        "bias_eliminated_coverage": share(covers(a, centre)),
        "robust_se": Measure(spread.value * factor, spread.mcse * factor, spread.n),
    }


def performance_by_cell(
    selection: Selection,
    alpha: float = 0.05,
    measures: Callable[..., dict[str, Measure]] = performance_measures,
) -> pd.DataFrame:
    check_alpha(alpha)
    rows = pooling.by_unit(estimate_panels(selection), partial(measures, alpha=alpha))
    rows = pooling.with_failed_cells(
        rows, failures(selection), "parameter", selection.names("estimates")
    )
    return rows.assign(n=rows["mean_estimate_n"], null_true=is_null(rows["true"]))


def _sample_panels(selection: Selection) -> Iterator[Panel]:
    return (Panel(units, _samples(arrays)) for units, arrays in estimate_panels(selection))


def pooled_performance(
    selection: Selection, rows: pd.DataFrame, by: Names, whole: bool = False
) -> pd.DataFrame:
    """Pool the rows. The BIASED measures are left out, unless it is to be `whole`."""
    if by is not None and not whole:
        rows = rows.drop(columns=[name + part for name in BIASED for part in PARTS])
    medians = Quantiles("parameter", _sample_panels, _medians) if whole else None
    rules = pooling.Rules(SHARES, ROOTS, quantiles=medians)
    table = pooling.summarised(selection, rows, by, ["parameter", "null_true"], rules)
    if by is not None:
        model, empirical = (Measure.of(table, name) for name in ("model_se", "empirical_se"))
        with np.errstate(all="ignore"):
            value, mcse, _ = _relative_error(model, empirical)
        table = table.assign(relative_se_error=value, relative_se_error_mcse=mcse)
    return pooling.placed_last(table, "null_true")


def performance(
    selection: Selection, alpha: float = 0.05, by: Names = None, needed: str | None = None
) -> pd.DataFrame:
    """If only one measure is `needed`, others may be left out."""
    whole = by is not None and needed in (None, *BIASED)
    rows = performance_by_cell(selection, alpha, _for_pooling if whole else performance_measures)
    return pooled_performance(selection, rows, by, whole)
