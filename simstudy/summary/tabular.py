"""Performance measures of any table of estimates, whichever program wrote it."""

from functools import partial

import numpy as np
import pandas as pd
from scipy import special

from simstudy.core import InputError, suggest
from simstudy.core.errors import check_among
from simstudy.settings import listed
from simstudy.summary import estimates, paired
from simstudy.summary.estimates import COLUMNS, is_null
from simstudy.summary.measures import Measurer, measured
from simstudy.summary.pooling import placed_last
from simstudy.summary.selection import Names, check_alpha, included


def _keys(frame: pd.DataFrame, by: Names) -> list[str]:
    if not isinstance(frame, pd.DataFrame):
        raise InputError(f"the table must be a pandas DataFrame, not {type(frame).__name__}.")
    names = [] if by is None else listed(by)
    check_among("by", "column", names, frame.columns)
    keys = list(dict.fromkeys([*names, *(n for n in ("model", "parameter") if n in frame)]))
    if by is None and "replication" in frame and frame.duplicated([*keys, "replication"]).any():
        raise InputError(
            "replication numbers repeat, so the table seems to hold several conditions. Name "
            "their columns in by=[...], or pool them with by=[]."
        )
    return keys


def _numbers(frame: pd.DataFrame, alpha: float, include: Names) -> pd.DataFrame:
    """Return the standard columns, with NaN in the rows that do not count."""
    check_alpha(alpha)
    for name in ("est", "true", *(("lower", "upper") * ("lower" in frame or "upper" in frame))):
        if name not in frame:
            hint = suggest(
                name, map(str, frame.columns), "Add it, or rename the one that holds it."
            )
            raise InputError(f"the table has no column '{name}'. {hint}")
    numbers = pd.DataFrame(np.nan, pd.RangeIndex(len(frame)), list(COLUMNS))
    for name in frame.columns.intersection(COLUMNS):
        try:
            numbers[name] = pd.to_numeric(frame[name]).to_numpy(float, na_value=np.nan)
        except (ValueError, TypeError):
            raise InputError(f"the column '{name}' holds text. Convert it to numbers.") from None
    if (numbers["se"] < 0).any() or (numbers["lower"] > numbers["upper"]).any():
        raise InputError("an se is negative, or a lower limit is above its upper. Correct it.")
    if "lower" not in frame:
        est, se = numbers["est"], numbers["se"]
        margin = special.ndtri(1 - alpha / 2) * se
        numbers["lower"], numbers["upper"] = est - margin, est + margin
        if "pvalue" not in frame:
            numbers["pvalue"] = 2 * special.ndtr(-(est / se).abs())
    elif "pvalue" not in frame and alpha != estimates.INTERVAL_ALPHA:
        raise InputError("the table's own intervals set the level. Remove alpha, or add pvalue.")
    numbers.loc[~_used(frame, include), numbers.columns.drop("true")] = np.nan
    numbers["boundary"] = (
        frame["status"].eq("boundary").to_numpy(float) if "status" in frame else 0.0
    )
    return numbers


def _used(frame: pd.DataFrame, include: Names) -> np.ndarray:
    if "status" in frame:
        included(frame["status"].unique())  # refuses another program's statuses
        return frame["status"].isin(included(include)).to_numpy()
    if include is not None:
        raise InputError("include needs a column 'status', which the table lacks. Remove include.")
    if "converged" not in frame:
        return np.ones(len(frame), bool)
    if not frame["converged"].dropna().isin([True, False, 0, 1]).all():
        raise InputError("the column 'converged' must hold True or False. Convert or rename it.")
    return frame["converged"].astype("boolean").fillna(False).to_numpy(bool)


def _by_group(labels: pd.DataFrame, numbers: pd.DataFrame, measurer: Measurer) -> pd.DataFrame:
    """Measure each group of equal labels. Groups of like size go together, to bound padding."""
    if labels.empty:
        raise InputError("there are no rows to summarise. Check how the table was filtered.")
    groups = labels.groupby(list(labels.columns), sort=False, dropna=False)
    group, position = groups.ngroup().to_numpy(), groups.cumcount().to_numpy()
    sizes, parts = np.bincount(group), []
    magnitude = np.log2(sizes).astype(int)
    for alike in (np.flatnonzero(magnitude == m) for m in np.unique(magnitude)):
        rows = np.isin(group, alike)
        slots, arrays = (np.searchsorted(alike, group[rows]), position[rows]), {}
        for name in numbers.columns:
            arrays[name] = np.full((len(alike), sizes[alike].max()), np.nan)
            arrays[name][slots] = numbers[name].to_numpy()[rows]
        for prefix in (name.removesuffix("boundary") for name in numbers.filter(like="boundary")):
            own = {name: arrays[prefix + name] for name in COLUMNS}
            estimates.count_bounds(own, arrays[prefix + "boundary"] == 1)
            arrays |= {prefix + name: values for name, values in own.items()}
        parts.append(measured(arrays, measurer).set_index(alike))
    true = numbers["true"].groupby(group)
    table = pd.concat(parts).sort_index()
    n = table.filter(regex="(estimate|difference)_n$").max(axis=1)
    about = pd.DataFrame({"replications": sizes, "n": n})
    if "true" not in labels:
        about["true"] = true.first().where(true.nunique() == 1)
    first = labels[position == 0].reset_index(drop=True)
    taken = {name: f"by_{name}" for name in (*about.columns, *table.columns)}
    return pd.concat([first.rename(columns=taken), about, table], axis=1)


def performance(
    frame: pd.DataFrame, by: Names = None, alpha: float = 0.05, include: Names = None
) -> pd.DataFrame:
    """Return the measures of `Results.performance` for any table with `est` and `true`.

    There is a row for each combination of `by`, and of `model` and `parameter` if the table has
    them. Without `lower` and `upper`, intervals are normal ones from `se`, at level 1 - alpha.
    Rows are left out if a column `status` or `converged` says that the fit failed. A column of
    `by` that has the name of a result, such as `n`, comes back as `by_n`.
    """
    keys, numbers = _keys(frame, by), _numbers(frame, alpha, include)
    labels = frame[keys].reset_index(drop=True).assign(null_true=is_null(numbers["true"]))
    table = _by_group(labels, numbers, partial(estimates.performance_measures, alpha=alpha))
    return placed_last(table, "null_true")


def differences(
    frame: pd.DataFrame,
    reference: str,
    by: Names = None,
    alpha: float = 0.05,
    include: Names = None,
) -> pd.DataFrame:
    """Return the measures of `Results.differences` for a table with `model` and `replication`."""
    keys, numbers = _keys(frame, by), _numbers(frame, alpha, include)
    check_among("the table", "column", ["model", "replication"], frame.columns)
    check_among("reference", "model", [reference], frame["model"].unique())
    labels = frame[[*keys, "replication"]].reset_index(drop=True)
    if labels.duplicated().any():
        raise InputError("replications cannot be paired, as they repeat. Add columns to by=[...].")
    labels["_row"], theirs = labels.index, labels["model"] == reference
    on = [*(key for key in keys if key != "model"), "replication"]
    pairs = labels[~theirs].merge(labels[theirs][[*on, "_row"]], on=on)
    own, other = (numbers.take(pairs[row]).reset_index(drop=True) for row in ("_row_x", "_row_y"))
    nulls = {"null_true": is_null(own["true"]), "reference_null_true": is_null(other["true"])}
    table = _by_group(
        pairs[keys].assign(reference=reference, **nulls),
        own.join(other.add_prefix(paired.REFERENCE)),
        partial(paired.estimate_differences, alpha=alpha),
    )
    return placed_last(table, *nulls)
