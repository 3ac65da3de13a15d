"""Convergence and rejection rates. Counts are added up part by part, so memory stays flat."""

from collections.abc import Iterable
from functools import partial
from itertools import chain

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.compute as pc

from simstudy.core import CONVERGED, Status
from simstudy.core.errors import check_among
from simstudy.store.rows import SCHEMAS, STATUSES
from simstudy.summary.frames import grouping, in_design_order, to_frame, with_plain_text
from simstudy.summary.pooling import binomial_mcse, grouped
from simstudy.summary.selection import Names, Selection, check_alpha, included

# How far a Type I error rate may be from alpha, as a share of alpha (Bradley 1978).
BRADLEY = {"liberal": 0.5, "stringent": 0.1}
SHARES = {"converged": CONVERGED, "admissible": (Status.ok, Status.boundary)}


def _tally(tables: Iterable[pa.Table], empty: pa.Table) -> pd.DataFrame:
    """Count the rows with each combination of values."""
    by_keys = partial(pa.Table.group_by, keys=empty.column_names, use_threads=False)
    parts = (by_keys(table.unify_dictionaries()) for table in chain([empty], tables))
    counts = pa.concat_tables(with_plain_text(own.aggregate([([], "count_all")])) for own in parts)
    total = by_keys(counts).aggregate([("count_all", "sum")])
    return to_frame(total).rename(columns={"count_all_sum": "count"})


def _count_fits(selection: Selection, columns: list[str]) -> pd.DataFrame:
    columns = ["cell", "model", *columns]
    return _tally(selection.stream("fits", columns), SCHEMAS["fits"].empty_table().select(columns))


def statuses_by_cell(selection: Selection) -> pd.DataFrame:
    """Return the number of fits with each status, for each cell and model."""
    counts = _count_fits(selection, ["status"])
    numbers = {f"n_{name}": counts["count"] * (counts["status"] == name) for name in STATUSES}
    table = counts[["cell", "model"]].assign(replications=counts["count"], **numbers)
    return table.groupby(["cell", "model"], as_index=False).sum()


def failures(selection: Selection) -> pd.DataFrame:
    """Return how many replications each cell and model has, and in how many it did not converge."""
    counts = statuses_by_cell(selection.named())
    converged = counts[[f"n_{name}" for name in included(None)]].sum(axis=1)
    run = selection.done.merge(
        counts[["cell", "model"]].assign(n_failed=counts["replications"] - converged), how="left"
    )
    return run.astype({"n_failed": "Int64" if run["n_failed"].isna().any() else np.int64})


def convergence(selection: Selection, by: Names = None) -> pd.DataFrame:
    keys = grouping(selection.study, by)
    rows, group, table = grouped(selection.study, statuses_by_cell(selection), keys)
    counts = rows[[f"n_{name}" for name in STATUSES]].groupby(group).sum()
    table["replications"] = counts.sum(axis=1)
    for name, statuses in SHARES.items():
        count = counts[[f"n_{status.name}" for status in statuses]].sum(axis=1)
        table[name] = count / table["replications"]
        table[f"{name}_mcse"] = binomial_mcse(
            table[name], rows["replications"], group, rows["_data"]
        )
    return table.join(counts)


def messages(selection: Selection, by: Names = None) -> pd.DataFrame:
    columns = ["status", "message", "warnings"]
    counts = _count_fits(selection, columns).dropna(subset=columns[1:], how="all").fillna("")
    counts = in_design_order(
        counts.sort_values(columns).rename(columns={"count": "n"}), selection.study
    )
    keys = [*grouping(selection.study, by), *columns]
    return counts.groupby(keys, sort=False, dropna=False)["n"].sum().reset_index()


def undefined_tests(selection: Selection) -> pd.DataFrame:
    """Return how often each reason left a test of a used fit without a p-value, commonest first."""
    keys, lacking = ["model", "test", "message"], pc.field("used") & pc.field("pvalue").is_null()
    parts = selection.stream("tests", [*keys, "pvalue", "used"])
    empty = SCHEMAS["tests"].empty_table().select(keys)
    counts = _tally((rows.filter(lacking).select(keys) for rows in parts), empty)
    counts = counts.rename(columns={"count": "n"}).sort_values(keys)
    return counts.sort_values("n", ascending=False, kind="stable", ignore_index=True)


def rejections_by_cell(selection: Selection, alpha: float) -> pd.DataFrame:
    """Return the number of p-values, and of those below alpha, for each cell, model and test."""
    check_alpha(alpha)
    columns = ["cell", "model", "test", "null_true", "nonregular", "pvalue", "used"]

    def decided(rows: pa.Table) -> pa.Table:
        return rows.drop_columns("pvalue").append_column("rejected", pc.less(rows["pvalue"], alpha))

    empty = SCHEMAS["tests"].append(pa.field("used", pa.bool_())).empty_table().select(columns)
    counts = _tally(map(decided, selection.stream("tests", columns)), decided(empty))
    counts["n"] = counts["count"] * (counts["used"].astype(bool) & counts["rejected"].notna())
    counts["rejections"] = counts["n"] * counts["rejected"].fillna(False).astype(bool)
    flags = {"null_true": "first", "nonregular": "any", "n": "sum", "rejections": "sum"}
    tests = counts.groupby(["cell", "model", "test"]).agg(flags).reset_index()
    selection.check_found("tests", tests["test"])

    # A model keeps its rows in a cell where every fit failed before it reported a test.
    known = tests[["model", "test"]].drop_duplicates().sort_values("test")
    rows = selection.done.merge(known, how="left").merge(tests, how="left")
    if rows["n"].isna().any():
        run = rows[["cell", "model"]].merge(failures(selection), how="left")
        all_failed = (run["n_failed"] == run["replications"]).fillna(False).to_numpy(bool)
        rows = rows[rows["n"].notna() | all_failed]
    return rows.fillna({"n": 0, "rejections": 0, "nonregular": False})


def rejection_rates(
    selection: Selection, alpha: float = 0.05, by: Names = None, bradley: str | None = None
) -> pd.DataFrame:
    keys = [*grouping(selection.study, by), "test"]
    rows, group, table = grouped(  # Type I errors and power are never pooled.
        selection.study, rejections_by_cell(selection, alpha), [*keys, "null_true"]
    )
    sums = rows[["replications", "n", "rejections", "nonregular"]].astype(np.int64)
    n, sums = sums["n"], sums.groupby(group).sum()
    table = table.join(sums[["replications", "n"]])
    table["rate"] = sums["rejections"] / sums["n"].where(sums["n"] > 0)
    table["mcse"] = binomial_mcse(table["rate"], n, group, rows["_data"])
    table["null_true"], table["nonregular"] = table.pop("null_true"), sums["nonregular"] > 0
    if bradley is not None:
        low, high = bradley_bounds(alpha, bradley)
        outside = ~table["rate"].between(low - 1e-12, high + 1e-12)
        judged = table["null_true"].fillna(False) & table["rate"].notna()
        table["outside_bradley"] = outside.astype("boolean").where(judged)
    return table


def bradley_bounds(alpha: float, criterion: str = "liberal") -> tuple[float, float]:
    check_among("bradley", "criterion", [criterion], BRADLEY)
    return alpha * (1 - BRADLEY[criterion]), alpha * (1 + BRADLEY[criterion])


def _is_version(test: str, other: str) -> bool:
    """Say whether a test is another's variant, and not just named alike, as `age_squared` is."""
    endings = ("_",) if other.startswith("chisq") else ("_scaled", "_score")
    return test.startswith(tuple(other + ending for ending in endings))


def main_tests(table: pd.DataFrame) -> pd.Series:
    """Mark one version of each model's tests: the one that holds its level best.

    That is the scaled score test, or else the bootstrap, or else the scaled likelihood ratio.
    Replications without a p-value are no random sample. So if any model has more of them by `x`
    than by `x_score`, the score test takes the place of `x` for every model that has it.
    """
    counts = table.dropna(subset="test").groupby(["model", "test"])["n"].sum().to_dict()
    stems = [
        (model, test)
        for model, test in counts
        if not any(own == model and _is_version(test, other) for own, other in counts)
    ]

    def version(model: str, stem: str) -> tuple[str, str]:
        names = ((model, stem + ending) for ending in ("_score_scaled", "_boot", "_scaled"))
        return next((name for name in names if name in counts), (model, stem))

    partial = {
        stem
        for model, stem in stems
        if counts.get(version(model, f"{stem}_score"), 0) > counts[version(model, stem)]
    }
    chosen = {
        version(model, stem + "_score" * (stem in partial and (model, f"{stem}_score") in counts))
        for model, stem in stems
    }
    pairs = zip(table["model"], table["test"], strict=True)
    return pd.Series([pair in chosen for pair in pairs], table.index, bool) | table["test"].isna()
