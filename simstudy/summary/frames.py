"""Stored rows as data frames that carry their cell's factors, in the design's order."""

from collections.abc import Sequence

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.compute as pc

from simstudy.core import CONVERGED
from simstudy.core.errors import check_known
from simstudy.design.study import Study, spelled
from simstudy.settings import listed
from simstudy.store.manifest import cell_table
from simstudy.store.rows import TEXT
from simstudy.store.snapshot import Snapshot


def level_text(value: object) -> str:
    return "-" if pd.isna(value) else spelled(value)


def with_plain_text(table: pa.Table) -> pa.Table:
    fields = (own.with_type(pa.large_string()) if own.type == TEXT else own for own in table.schema)
    return table.cast(pa.schema(fields))


def to_frame(table: pa.Table) -> pd.DataFrame:
    """Convert to pandas with plain text columns, and flags that may be missing."""
    flags = {pa.bool_(): pd.BooleanDtype()}
    return with_plain_text(table).to_pandas(types_mapper=flags.get, split_blocks=True)


def cell_frame(study: Study) -> pd.DataFrame:
    """Return the population, factors and facts of each cell, indexed by its key."""
    return to_frame(cell_table(study)).set_index("cell")


def ranks(column: pa.ChunkedArray, order: Sequence[object]) -> np.ndarray:
    return pc.index_in(column, pa.array(order)).to_numpy()


def table_frame(snapshot: Snapshot, table: str) -> pd.DataFrame:
    """Return a whole table, sorted by cell, replication and model."""
    study, rows = snapshot.study, snapshot.read(table)
    cell = ranks(rows["cell"], list(study.by_key))
    order = np.lexsort((ranks(rows["model"], study.names), rows["replication"].to_numpy(), cell))
    if table == "estimates":  # a failed fit keeps its last estimates, which must not be averaged
        converged = pa.array([status.name for status in CONVERGED])
        rows = rows.append_column("converged", pc.is_in(rows["status"], converged))
    rows = rows.drop_columns(["cell"] if table == "fits" else ["cell", "status"])
    frame = to_frame(rows.take(order)).astype({"replication": np.int64})
    frame = frame.fillna({name: "" for name in ("message", "warnings") if name in frame})
    factors = cell_frame(study).take(cell[order]).reset_index(drop=True)
    return pd.concat([factors, frame], axis=1)


def grouping(study: Study, by: str | Sequence[str] | None) -> list[str]:
    """Return the columns that a summary has a row for. Models are never pooled."""
    cells = cell_frame(study)
    if by is None:
        return [*cells.columns, "model"]
    names = list(dict.fromkeys(listed(by)))
    for name in names:
        check_known(name, [*cells.columns, "model"], f"cannot group by '{name}'.")
    return names if "model" in names else [*names, "model"]


def in_design_order(frame: pd.DataFrame, study: Study) -> pd.DataFrame:
    """Sort rows by `cell` and `model`, and put the cell's factors in place of its key."""
    cells = cell_frame(study)
    cell = cells.index.get_indexer(frame["cell"])
    model = pd.Index(study.names).get_indexer(frame["model"])
    order = np.lexsort((model, cell))
    rest = frame.drop(columns="cell").take(order).reset_index(drop=True)
    return pd.concat([cells.take(cell[order]).reset_index(drop=True), rest], axis=1)
