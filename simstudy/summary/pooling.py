"""Turn measures by cell and model into a summary: in the design's order, pooled if asked."""

from collections.abc import Collection, Iterable, Mapping, Sequence
from typing import NamedTuple

import numpy as np
import pandas as pd

from simstudy.design.study import Study
from simstudy.summary.frames import grouping, in_design_order
from simstudy.summary.measures import PARTS, Measurer, measure_names, measured
from simstudy.summary.panels import Panel
from simstudy.summary.quantiles import Quantiles
from simstudy.summary.selection import Names, Selection


def by_unit(panels: Iterable[Panel], measurer: Measurer) -> pd.DataFrame:
    def table(panel: Panel) -> pd.DataFrame:
        return pd.concat([panel.units, measured(panel.arrays, measurer)], axis=1)

    return pd.concat(map(table, panels), ignore_index=True)  # which holds one panel at a time


def with_failed_cells(
    rows: pd.DataFrame, run: pd.DataFrame, name: str, asked: Sequence[str] | None
) -> pd.DataFrame:
    """Join rows with their counts in `run`. Where all fits failed, add rows that say so."""
    failed = run[(run["n_failed"] == run["replications"]).fillna(False)].merge(
        rows[["cell", "model"]].drop_duplicates(), how="left", indicator=True
    )
    failed = failed[failed.pop("_merge") == "left_only"]
    known = rows[["model", name]].drop_duplicates()
    failed = failed.merge(known, how="left")
    if asked:  # a model that has only other names is not of interest
        failed = failed[failed[name].notna() | known.empty]
    joined = pd.concat([rows.merge(run, on=["cell", "model"]), failed], ignore_index=True)
    sizes = [f"{measure}_n" for measure in measure_names(rows)]
    return joined.fillna(dict.fromkeys(sizes, 0)).astype(dict.fromkeys(sizes, np.int64))


def grouped(
    study: Study, rows: pd.DataFrame, keys: list[str]
) -> tuple[pd.DataFrame, pd.Series, pd.DataFrame]:
    """Return the rows in the design's order, the group of each, and the keys of each group.

    The rows gain `_data`, which is equal for cells that differ only in their models.
    """
    data = rows["cell"].map({cell.key: cell.spec.stamp for cell in study.cells})
    rows = in_design_order(rows.assign(_data=data), study)
    group = rows.groupby(keys, sort=False, dropna=False).ngroup()
    return rows, group, rows[keys][~group.duplicated()].reset_index(drop=True)


def _inflation(n: pd.Series, group: pd.Series, data: pd.Series) -> pd.Series:
    """Return how much more a group varies than if its cells, with these n, were independent.

    Cells with the same data are taken to agree perfectly, which errs on the safe side.
    """
    shared = np.sqrt(n).groupby([group, data]).sum() ** 2
    total = n.groupby(group).sum()
    return shared.groupby(level=0).sum() / total.where(total > 0)


def binomial_mcse(rate: pd.Series, n: pd.Series, group: pd.Series, data: pd.Series) -> pd.Series:
    """Return the error of each group's pooled rate, given the n, group and data of each cell."""
    return np.sqrt(rate * (1 - rate) * _inflation(n, group, data) / n.groupby(group).sum())


class Rules(NamedTuple):
    """How the measures are pooled that are no plain means."""

    shares: Collection[str] = ()
    roots: Collection[str] = ()  # which are averaged on the scale of squares
    ratios: Mapping[str, str] = {}  # each with the hidden measure that is its denominator
    quantiles: Quantiles | None = None


MEANS = Rules()


def _averaged(
    rows: pd.DataFrame, group: pd.Series, name: str, rules: Rules
) -> dict[str, pd.Series]:
    value, mcse = rows[name], rows[f"{name}_mcse"]
    n = rows[f"{name}_n"].where(value.notna(), 0)
    weight = (n * rows[rules.ratios[name]]).fillna(0) if name in rules.ratios else n
    if name in rules.roots:
        value, mcse = value**2, 2 * value * mcse
    total = weight.groupby(group).sum()
    value = (weight * value).groupby(group).sum() / total.where(total > 0)
    if name in rules.shares:
        mcse = binomial_mcse(value.clip(0, 1), n, group, rows["_data"])
    else:
        unknown = (mcse.isna() & (n > 0)).groupby(group).any() | (total == 0)
        shared = (weight * mcse).groupby([group, rows["_data"]]).sum() ** 2
        mcse = np.sqrt(shared.groupby(level=0).sum()) / total.mask(unknown)
    if name in rules.roots:
        value = np.sqrt(value)
        mcse = mcse / (2 * value).mask(value == 0, 1)
    return {name: value, f"{name}_mcse": mcse, f"{name}_n": n.groupby(group).sum()}


def summarised(
    selection: Selection, rows: pd.DataFrame, by: Names, apart: Sequence[str], rules: Rules = MEANS
) -> pd.DataFrame:
    """Return a row for each level of `by`, each model, and each value of the columns `apart`.

    A pooled measure is the average of the cells', weighted by their counts, so that differences
    between cells never pass for sampling variance. The `rules` are for those whose average would
    keep the bias of a small cell. Columns that begin with an underscore serve them alone.
    """
    study = selection.study
    measures = [name for name in measure_names(rows) if not name.startswith("_")]
    keys = [*grouping(study, by), *apart]
    rows, group, table = grouped(study, rows.assign(_cell=rows["cell"]), keys)
    own = [f"{name}{suffix}" for name in measures for suffix in PARTS]
    totals = [name for name in ("replications", "n", "n_failed") if name in rows]
    rest = rows.columns[rows.columns.get_loc("model") :].drop(own)
    rest = [name for name in rest if name not in (*keys, *totals) and not name.startswith("_")]
    if by is None:
        return rows[[*keys, *totals, *rest, *own]]

    columns = {name: rows[name].groupby(group).sum(min_count=1) for name in totals}
    for name in rest:  # such as the true value: kept where the cells agree
        values = rows[name].groupby(group)
        agreed = values.first().where(values.nunique(dropna=False) == 1)
        columns[name] = values.any() if name == "nonregular" else agreed
    for name in measures:
        columns |= _averaged(rows, group, name, rules)
    pooled = pd.DataFrame(columns)
    if quantiles := rules.quantiles:
        units = rows[["model", quantiles.name]].assign(cell=rows["_cell"], group=group)
        for found in quantiles.of_groups(selection, units):
            for name in measure_names(found):
                found[f"{name}_mcse"] *= _inflation(rows[f"{name}_n"], group, rows["_data"]) ** 0.5
            pooled.loc[found.index, found.columns] = found
    return pd.concat([table, pooled.reset_index(drop=True)], axis=1)


def placed_last(table: pd.DataFrame, *names: str) -> pd.DataFrame:
    """Move columns that describe a row, and do not identify it, to the end."""
    return table[[*table.columns.drop(list(names)), *names]]
