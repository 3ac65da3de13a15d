"""Models against each other on the same data: paired differences, and choice by AIC or BIC."""

from collections.abc import Iterator, Mapping, Sequence
from functools import partial

import numpy as np
import pandas as pd

from simstudy.core import Floats, InputError
from simstudy.core.errors import check_among
from simstudy.summary import estimates, pooling
from simstudy.summary.estimates import covers, finite, rejects
from simstudy.summary.measures import Arrays, Measure, mean, sd, variance
from simstudy.summary.panels import Panel, panels
from simstudy.summary.selection import NAME_COLUMNS, Names, Selection, check_alpha

REFERENCE = "reference_"  # in front of the reference model's columns
CRITERIA = ("aic", "bic")
TIED = 1e-6  # criteria this close belong to equivalent models
Refits = Mapping[tuple[int, str], Mapping[int, float]]  # `loglik` by cell, model and replication


def _reference(arrays: Arrays) -> Arrays:
    return {k.removeprefix(REFERENCE): v for k, v in arrays.items() if k.startswith(REFERENCE)}


def _relative_precision(own: Floats, reference: Floats) -> Measure:
    """Return var(reference) / var(own) - 1. Its error has n - 2, as in Stata's simsum."""
    own, reference = own + 0 * reference, reference + 0 * own
    a, b = sd(own), sd(reference)
    products = (own - mean(own).value[:, None]) * (reference - mean(reference).value[:, None])
    correlation = np.nansum(products, axis=1) / ((a.n - 1) * a.value * b.value)
    ratio = finite((b.value / a.value) ** 2)
    mcse = 2 * ratio * np.sqrt(np.maximum(1 - correlation**2, 0) / (a.n - 2))
    return Measure(ratio - 1, finite(mcse), a.n)


def estimate_differences(a: Arrays, alpha: float) -> dict[str, Measure]:
    """Return each measure minus the reference model's.

    Two models that give a parameter different true values measure it in different units. Then
    only coverage and power compare.
    """
    b = _reference(a)
    comparable = np.where(np.isclose(a["true"], b["true"], 1e-9, 0, equal_nan=True), 1, np.nan)
    own, other, true = finite(a["est"]) * comparable, finite(b["est"]), a["true"]
    origin = np.nan_to_num(true)
    return {
        "bias_difference": mean(own - other),
        "mse_difference": mean((own - true) ** 2 - (other - true) ** 2),
        "relative_precision": _relative_precision(own - origin, other - origin),
        "coverage_difference": mean(covers(a, true) - covers(b, b["true"])),
        "width_difference": mean((a["upper"] - a["lower"] - b["upper"] + b["lower"]) * comparable),
        "power_difference": mean(rejects(a, alpha) - rejects(b, alpha)),
    }


def _with_variance(a: Arrays, alpha: float) -> dict[str, Measure]:
    """Add the denominator of `relative_precision`, which weighs it when cells are pooled."""
    own = finite(a["est"]) + 0 * finite(_reference(a)["est"])
    return estimate_differences(a, alpha) | {"_variance": variance(own)}


def _rate_differences(a: Arrays, alpha: float) -> dict[str, Measure]:
    return {"rate_difference": mean(rejects(a, alpha) - rejects(_reference(a), alpha))}


def _paired(panel: Panel, reference: str, name: str) -> Panel:
    units = panel.units.assign(row=np.arange(len(panel.units)))
    theirs = units["model"] == reference
    others = units[theirs].drop(columns="model").set_index(["cell", name]).add_prefix(REFERENCE)
    pairs = units[~theirs].merge(others.reset_index(), on=["cell", name])
    own, other = pairs.pop("row").to_numpy(), pairs.pop(f"{REFERENCE}row").to_numpy()
    arrays = {key: array[own] for key, array in panel.arrays.items()}
    return Panel(pairs, arrays | {REFERENCE + k: array[other] for k, array in panel.arrays.items()})


def differences(
    selection: Selection, reference: str, of: str, alpha: float = 0.05, by: Names = None
) -> pd.DataFrame:
    check_alpha(alpha)
    check_among("of", "table", [of], ["estimates", "tests"])
    check_among("reference", "model", [reference], selection.models)
    name, of_tests = NAME_COLUMNS[of], of == "tests"
    found = (
        panels(selection, of, ("pvalue", "null_true"))
        if of_tests
        else estimates.estimate_panels(selection)
    )
    rows = pooling.by_unit(
        (_paired(panel, reference, name) for panel in found),
        partial(_rate_differences if of_tests else _with_variance, alpha=alpha),
    ).merge(selection.done)
    nulls = ["null_true", f"{REFERENCE}null_true"]
    if not of_tests:
        rows[nulls[0]] = estimates.is_null(rows["true"])
        rows[nulls[1]] = estimates.is_null(rows[f"{REFERENCE}true"])
    rows["n"] = rows.filter(regex="difference_n$").max(axis=1).astype(np.int64)
    rules = pooling.Rules(ratios={"relative_precision": "_variance"})
    apart = ["reference", name, *nulls]
    table = pooling.summarised(selection, rows.assign(reference=reference), by, apart, rules)
    return pooling.placed_last(table, *nulls)


def _contests(
    selection: Selection, criteria: Sequence[str], common: bool, refits: Refits
) -> Iterator[Panel]:
    """Yield each model's share of the win in each replication: 1, 0, or a part of a tie."""
    for units, arrays in panels(selection, "fits", [*criteria, "rows_used", "loglik"]):
        lost = np.zeros_like(arrays["loglik"])
        for i, unit in enumerate(zip(units["cell"], units["model"], strict=True)):
            for replication, loglik in refits.get(unit, {}).items():
                lost[i, replication - 1] = arrays["loglik"][i, replication - 1] - loglik
        for criterion in criteria:
            wins = np.full_like(arrays[criterion], np.nan)
            for key, own in units.groupby("cell").indices.items():
                cell, values = selection.study.by_key[key], arrays[criterion][own] + 2 * lost[own]
                sizes = np.where(np.isnan(values), np.nan, arrays["rows_used"][own])
                if (np.fmax.reduce(sizes) > np.fmin.reduce(sizes)).any():
                    raise InputError(
                        f"in {cell}, the models were fitted to different numbers of rows, so "
                        f"their {criterion.upper()}s do not compare. Name models that use the "
                        "same data."
                    )
                best = values <= np.fmin.reduce(values) + TIED
                needed = len(set(cell.models) & set(selection.models)) if common else 1
                held = np.count_nonzero(~np.isnan(values), axis=0) >= needed
                wins[own] = best / np.where(held, best.sum(axis=0), np.nan)
            yield Panel(units.assign(criterion=criterion), {"wins": wins})


def model_selection(
    selection: Selection, criteria: Sequence[str], common: bool, refits: Refits, by: Names = None
) -> pd.DataFrame:
    check_among("criterion", "criterion", criteria, CRITERIA)
    rows = pooling.by_unit(
        _contests(selection, criteria, common, refits), lambda a: {"chosen": mean(a["wins"])}
    ).merge(selection.done)
    return pooling.summarised(selection, rows.assign(n=rows["chosen_n"]), by, ["criterion"])
