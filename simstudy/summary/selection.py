"""Which stored rows a summary looks at, and which of those it uses."""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from copy import copy
from functools import cached_property
from itertools import chain
from typing import Any

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.compute as pc

from simstudy.core import CONVERGED, Bools, Ints, Status
from simstudy.core.errors import InputError, check_among
from simstudy.settings import listed
from simstudy.store.replications import between
from simstudy.store.rows import STATUSES
from simstudy.store.snapshot import Snapshot
from simstudy.summary.frames import cell_frame, level_text, ranks

Names = str | Sequence[str] | None
Common = bool | str | Sequence[str]
Where = Mapping[str, Any] | None
FLAGS = ("used", "boundary")  # columns that a selection adds to the stored ones
NAME_COLUMNS = {"estimates": "parameter", "tests": "test", "indices": "index"}


def check_alpha(alpha: float) -> None:
    if not 0 < alpha < 1:
        raise InputError(
            f"alpha = {alpha} is not valid. Use a level between 0 and 1, such as 0.05."
        )


def included(include: Names) -> list[str]:
    """Return the statuses that a summary uses: by default, all that converged."""
    names = [status.name for status in CONVERGED] if include is None else listed(include)
    check_among("include", "status", names, STATUSES)
    return names


def matching(place: str, levels: pd.Series, wanted: Any) -> pd.Series:
    """Mark the rows at one level or at several, which the command line gives as text."""
    texts, found = levels.astype(object).map(level_text), pd.Series(False, levels.index)
    for level in listed(wanted):
        same = texts == level_text(level)
        if levels.dtype.kind in "iuf":
            same |= levels == pd.to_numeric(level, errors="coerce")
        if not same.any():
            raise InputError(
                f"{place}: {levels.name} has no level '{level}'. "
                f"Choose from: {', '.join(texts.unique()[:60])}."
            )
        found |= same
    return found


def _among(column: pa.ChunkedArray, names: Sequence[str]) -> Bools:
    texts = column.combine_chunks()
    return np.isin(texts.dictionary.to_pylist(), names)[texts.indices.to_numpy()]


def _with_negative_statistics(rows: pa.Table) -> pa.Table:
    """Count a negative chi-square as a non-rejection. To drop it would keep just the large ones."""
    negative = pc.and_(pc.less(rows["statistic"], 0), pc.greater(rows["df"], 0)).fill_null(False)
    if not pc.any(negative).as_py():
        return rows
    negative = pc.and_(negative, pc.starts_with(rows["test"].cast(pa.string()), "chisq"))
    pvalue = pc.if_else(negative, 1.0, rows["pvalue"])
    return rows.set_column(rows.column_names.index("pvalue"), "pvalue", pvalue)


class Selection:
    """Some cells and models of a folder, and the fits among them that count.

    `where` picks levels, models and names. `common` keeps the replications in which all models,
    or those named, have an included status. `upto` is the last replication of each cell.
    """

    def __init__(
        self,
        snapshot: Snapshot,
        include: Names = None,
        common: Common = False,
        where: Where = None,
        upto: Mapping[int, int] | None = None,
    ) -> None:
        self.snapshot, self.study, self._upto = snapshot, snapshot.study, upto
        self.statuses, self._where = included(include), dict(where or {})
        cells = cell_frame(self.study)
        known = [*cells.columns, "model", *NAME_COLUMNS.values()]
        check_among("where", "column", self._where, known)
        for name in cells.columns.intersection(list(self._where)):
            cells = cells[matching("where", cells[name], self._where[name])]
        self.cells: list[int] = [key for key in cells.index if upto is None or key in upto]
        self.models: list[str] = listed(self._where.get("model", self.study.names))
        check_among("where", "model", self.models, self.study.names)
        if isinstance(common, bool):
            self.compared = self._fitted(self.models) if common else []
        else:
            check_among("common", "model", listed(common), self.study.names)
            self.compared = self._fitted(listed(common))

    def _fitted(self, names: list[str]) -> list[str]:
        """Return the models among these names, with a comparison standing for its two."""
        pairs = {n: pair for cell in self.study.cells for n, pair in cell.comparisons.items()}
        return list(dict.fromkeys(model for name in names for model in pairs.get(name, [name])))

    def names(self, table: str) -> list[str] | None:
        """Return the parameters, tests or indices that were asked for; None stands for all."""
        own = NAME_COLUMNS.get(table)
        for column in NAME_COLUMNS.values():
            if column != own and column in self._where:
                raise InputError(f"where: this summary has no column '{column}'. Remove it.")
        return listed(self._where[own]) if own in self._where else None

    def named(self, **names: list[str]) -> "Selection":
        """Return the same cells and models, with these parameters, tests or indices, or any."""
        other = copy(self)
        other._where = dict(names)
        return other

    def stored_names(self, table: str, cells: Sequence[int] | None = None) -> list[str]:
        column = NAME_COLUMNS[table]
        found = (
            pc.unique(rows[column]).to_pylist() for rows in self.stream(table, [column], cells)
        )
        return list(dict.fromkeys(chain.from_iterable(found)))

    def check_found(self, table: str, found: Iterable[str]) -> None:
        """Refuse a parameter, test or index that was asked for and that no selected model has."""
        if absent := sorted(set(self.names(table) or ()) - set(found)):
            column, known = NAME_COLUMNS[table], self.named().stored_names(table)
            if known:  # otherwise every fit failed, which the summary will show
                raise InputError(
                    f"there is no {column} '{absent[0]}'. Choose from: {', '.join(known)}."
                )

    def stream(
        self, table: str, columns: Sequence[str], cells: Sequence[int] | None = None
    ) -> Iterator[pa.Table]:
        """Yield the selected rows, part by part, with `used` saying whether each counts.

        `boundary` says whether its fit has that status.
        """
        names = self.names(table)
        keys = ["cell", "replication", "model", "status", *[NAME_COLUMNS.get(table)] * bool(names)]
        needed = [name for name in dict.fromkeys([*keys, *columns]) if name and name not in FLAGS]
        decides = table == "tests" and "pvalue" in needed
        needed += [name for name in ("test", "statistic", "df") if decides and name not in needed]
        for rows in self.snapshot.stream(table, needed, set(cells or self.cells)):
            rows = _with_negative_statistics(rows) if decides else rows
            if len(self.models) < len(self.study.names):
                rows = rows.filter(_among(rows["model"], self.models))
            if names:
                rows = rows.filter(_among(rows[NAME_COLUMNS[table]], names))
            if self._upto is not None:
                last = np.array(list(self._upto.values()))[ranks(rows["cell"], list(self._upto))]
                rows = rows.filter(rows["replication"].to_numpy() <= last)
            if len(rows):
                used = _among(rows["status"], self.statuses)
                if self.compared:
                    used &= self._in_common[self._slots(rows)]
                boundary = _among(rows["status"], [Status.boundary.name])
                rows = rows.append_column("boundary", pa.array(boundary))
                yield rows.append_column("used", pa.array(used)).select(columns)

    @cached_property
    def done(self) -> pd.DataFrame:
        """The number of stored replications of each selected cell and model or comparison."""
        rows = [
            (cell, name, (done & between(0, self.last[cell] + 1)).bit_count())
            for cell in self.cells
            for name, done in self.snapshot.done[cell].items()
            if name in self.models and done
        ]
        kinds = {"cell": np.int64, "model": "str", "replications": np.int64}
        return pd.DataFrame(rows, columns=list(kinds)).astype(kinds)

    @cached_property
    def last(self) -> dict[int, int]:
        """The highest selected replication of each cell."""
        if self._upto is not None:
            return {cell: self._upto[cell] for cell in self.cells}
        done = self.snapshot.done
        return {cell: max([1, *done[cell].values()]).bit_length() - 1 for cell in self.cells}

    def _slots(self, rows: pa.Table) -> Ints:
        """Number the replications of all cells in one sequence."""
        starts = np.cumsum([0, *self.last.values()])
        return starts[ranks(rows["cell"], self.cells)] + rows["replication"].to_numpy() - 1

    @cached_property
    def _in_common(self) -> Bools:
        compared = set(self.compared)
        wanted = [len(compared & set(self.study.by_key[cell].models)) for cell in self.cells]
        lacking = np.repeat(np.array(wanted, np.int16), list(self.last.values()))
        columns = ["cell", "replication", "model", "status"]
        for rows in self.snapshot.stream("fits", columns, set(self.cells)):
            good = _among(rows["model"], self.compared) & _among(rows["status"], self.statuses)
            np.subtract.at(lacking, self._slots(rows)[good], 1)
        return lacking == 0
