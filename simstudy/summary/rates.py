"""Convergence and rejection rates. Counts are added up part by part, so memory stays flat."""

from collections.abc import Iterable, Sequence
from itertools import chain

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.compute as pc

from simstudy.core import CONVERGED, InputError, Status, suggest
from simstudy.store.rows import SCHEMAS, STATUSES, TEXT
from simstudy.store.snapshot import Snapshot
from simstudy.summary.frames import grouping, in_design_order, to_frame

By = str | Sequence[str] | None
Include = str | Iterable[str] | None


def included(include: Include) -> list[str]:
    """Return the statuses that a summary uses: by default, all that converged."""
    if include is None:
        return [status.name for status in CONVERGED]
    names = [include] if isinstance(include, str) else list(include)
    for name in names:
        if name not in STATUSES:
            raise InputError(f"include: there is no status '{name}'. {suggest(name, STATUSES)}")
    return names


def share(count: pd.Series, n: pd.Series) -> tuple[pd.Series, pd.Series]:
    """Return a proportion and its Monte Carlo standard error; both are empty where n is 0."""
    n = n.where(n > 0)
    rate = count / n
    return rate, np.sqrt(rate * (1 - rate) / n)


def _tally(tables: Iterable[pa.Table], empty: pa.Table) -> pd.DataFrame:
    """Count the rows with each combination of values."""
    keys, counts = empty.column_names, []
    for table in chain([empty], tables):
        counted = (
            table.unify_dictionaries()
            .group_by(keys, use_threads=False)
            .aggregate([([], "count_all")])
        )
        counts.append(
            counted.cast(
                pa.schema(f.with_type(pa.string()) if f.type == TEXT else f for f in counted.schema)
            )
        )
    total = (
        pa.concat_tables(counts).group_by(keys, use_threads=False).aggregate([("count_all", "sum")])
    )
    return to_frame(total).rename(columns={"count_all_sum": "count"})


def _count_fits(snapshot: Snapshot, columns: list[str]) -> pd.DataFrame:
    columns = ["cell", "model", *columns]
    return _tally(snapshot.stream("fits", columns), SCHEMAS["fits"].empty_table().select(columns))


def convergence(snapshot: Snapshot, by: By = None) -> pd.DataFrame:
    counts, keys = (
        in_design_order(_count_fits(snapshot, ["status"]), snapshot.study),
        grouping(snapshot.study, by),
    )
    numbers = {f"n_{name}": counts["count"] * (counts["status"] == name) for name in STATUSES}
    table = counts[keys].assign(**numbers).groupby(keys, sort=False, dropna=False).sum()
    replications = table.sum(axis=1)
    shares = {"replications": replications}
    for name, statuses in (("converged", CONVERGED), ("admissible", (Status.ok, Status.boundary))):
        count = table[[f"n_{status.name}" for status in statuses]].sum(axis=1)
        shares[name], shares[f"{name}_mcse"] = share(count, replications)
    return pd.concat([pd.DataFrame(shares), table], axis=1).reset_index()


def messages(snapshot: Snapshot, by: By = None) -> pd.DataFrame:
    columns = ["status", "message", "warnings"]
    counts = _count_fits(snapshot, columns).dropna(subset=columns[1:], how="all").fillna("")
    counts = in_design_order(counts.sort_values(columns), snapshot.study)
    keys = [*grouping(snapshot.study, by), *columns]
    return counts.groupby(keys, sort=False, dropna=False)["count"].sum().rename("n").reset_index()


def rejection_rates(
    snapshot: Snapshot, alpha: float = 0.05, by: By = None, include: Include = None
) -> pd.DataFrame:
    if not 0 < alpha < 1:
        raise InputError(
            f"alpha = {alpha} is not valid. Use a level between 0 and 1, such as 0.05."
        )
    study, statuses = snapshot.study, included(include)
    columns = ["cell", "model", "test", "null_true", "nonregular", "status", "pvalue"]

    def decided(rows: pa.Table) -> pa.Table:
        return rows.drop_columns("pvalue").append_column("rejected", pc.less(rows["pvalue"], alpha))

    empty = decided(SCHEMAS["tests"].empty_table().select(columns))
    counts = _tally(map(decided, snapshot.stream("tests", columns)), empty)
    counts["n"] = counts["count"] * (counts["status"].isin(statuses) & counts["rejected"].notna())
    counts["rejections"] = counts["n"] * counts["rejected"].fillna(False).astype(bool)
    flags = {"null_true": "first", "nonregular": "any", "n": "sum", "rejections": "sum"}
    tests = counts.groupby(["cell", "model", "test"]).agg(flags).reset_index()

    # A model keeps its rows in a cell where every fit failed before it reported a test.
    run = pd.DataFrame(
        [
            (cell, name, done.bit_count())
            for cell, own in snapshot.done.items()
            for name, done in own.items()
        ],
        columns=["cell", "model", "replications"],
    ).astype({"cell": np.int64, "model": "str", "replications": np.int64})
    known = tests[["model", "test"]].drop_duplicates().sort_values("test")
    rows = run.merge(known, how="left").merge(tests, how="left")
    rows = rows[rows["test"].notna() | _never_fitted(snapshot, rows)]
    rows = in_design_order(rows.fillna({"n": 0, "rejections": 0, "nonregular": False}), study)

    # Type I errors and power are never pooled.
    groups = rows.groupby([*grouping(study, by), "test", "null_true"], sort=False, dropna=False)
    table = groups.agg(
        {"replications": "sum", "n": "sum", "rejections": "sum", "nonregular": "any"}
    )
    table = table.astype({"n": np.int64, "nonregular": bool}).reset_index()
    table["rate"], table["mcse"] = share(table.pop("rejections"), table["n"])
    last = ["test", "replications", "n", "rate", "mcse", "null_true", "nonregular"]
    return table[[*grouping(study, by), *last]]


def _never_fitted(snapshot: Snapshot, rows: pd.DataFrame) -> pd.Series:
    """Mark the rows of models that have no test at all because none of their fits converged."""
    if rows["test"].notna().all():
        return rows["test"].isna()
    fits = _count_fits(snapshot, ["status"])
    return ~rows["model"].isin(fits.loc[fits["status"].isin(included(None)), "model"])
