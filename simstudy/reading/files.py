"""A data file as a data frame."""

import os
import warnings
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
import pyarrow.compute as pc

from simstudy.core import InputError, suggest
from simstudy.design.reader import plain
from simstudy.reading.columns import Column, is_text, without
from simstudy.reading.delimited import read_delimited
from simstudy.reading.footer import check_foot
from simstudy.reading.libraries import read_labelled, read_parquet, read_workbook
from simstudy.reading.options import ROW, Cells, Options, listed

MAX_BYTES = 2_000_000_000
Reader = Callable[[Path, Options], Cells]
FORMATS: dict[tuple[str, ...], tuple[Reader, tuple[str, ...]]] = {
    (".parquet", ".pq"): (read_parquet, ()),
    (".xlsx", ".xlsm", ".xlsb", ".xls", ".ods"): (read_workbook, ("sheet", "header", "decimal")),
    (".sav", ".zsav", ".dta"): (read_labelled, ("encoding",)),
}
TEXT = read_delimited, ("header", "encoding", "separator", "decimal")
UNREAD = (".rds", ".rdata", ".rda", ".sas7bdat", ".json", ".feather", ".gz", ".zip")


def read_data(
    path: str | os.PathLike[str],
    *,
    missing_codes: Any = None,
    labels: Any = None,
    sheet: str | int | None = None,
    header: int | None = None,
    encoding: str | None = None,
    separator: str | None = None,
    decimal: str | None = None,
) -> pd.DataFrame:
    """Read a CSV, TSV, Parquet, Excel, SPSS or Stata file. The index is each row's number in it.

    `missing_codes` is a list such as [-99], or a dict of lists by column. `labels` names the
    columns of ids, whose spelling is kept. The `header` row, `separator` and `decimal` mark are
    found unless they are given; `encoding` is UTF-8.
    """
    given = {"missing_codes": missing_codes, "labels": labels, "sheet": sheet, "header": header}
    given |= {"encoding": encoding, "separator": separator, "decimal": decimal}
    frame, doubts = read_file(path, given)
    for doubt in doubts:
        warnings.warn(doubt, stacklevel=2)
    return frame


def read_file(
    path: Any,
    given: Mapping[str, Any],
    is_used: Callable[[str], bool] | None = None,
    is_label: Callable[[str], bool] = lambda name: False,
) -> tuple[pd.DataFrame, list[str]]:
    """Return a file's data, and what is doubtful in the columns that will be used.

    If those are known, text among their numbers is refused.
    """
    if not isinstance(path, str | os.PathLike):
        raise InputError(f"the data file must be given by its path, not as {type(path).__name__}.")
    options = Options.read(plain({key: value for key, value in given.items() if value is not None}))
    doubts: list[str] = []
    try:
        cells = _filled(_cells(Path(path).expanduser(), options))
        named = options.missing_codes if isinstance(options.missing_codes, dict) else {}
        for name in (*listed(options.labels), *named):
            if name not in cells.names:
                raise InputError(f"it has no column '{name}'. {suggest(name, cells.names)}")
        columns = [
            Column(
                name,
                values,
                cells.rows,
                options.codes_of(name),
                is_label(name) or name in listed(options.labels),
                name in named,
                doubts.append if is_used is None or is_used(name) else None,
                strict=is_used is not None,
            )
            for name, values in zip(cells.names, cells.columns, strict=True)
        ]
        marks = set() if cells.typed else {c.mark for c in columns if not c.is_label} - {None}
        usual = marks.pop() if len(marks) == 1 else None if marks else cells.decimal
        read = (column.read(cells.typed, options.decimal, usual) for column in columns)
        frame = pd.DataFrame(dict(enumerate(read)), copy=False)
        frame.columns, frame.index = cells.names, pd.Index(cells.rows, name=ROW)
        if not cells.typed:
            check_foot(frame, lambda name: is_label(name) or name in listed(options.labels))
    except InputError as error:
        raise InputError(f"{os.fspath(path)[:300]}: {error}") from None
    return frame, doubts


def _cells(path: Path, options: Options) -> Cells:
    suffix = path.suffix.lower()
    reader, own = next((FORMATS[endings] for endings in FORMATS if suffix in endings), TEXT)
    if suffix in UNREAD:
        raise InputError("save the data as CSV, Parquet, Excel, SPSS or Stata.")
    for key in options.stated().keys() - {"missing_codes", "labels", *own}:
        raise InputError(f"{key} does not apply to this kind of file. Remove it.")
    try:
        if path.stat().st_size > MAX_BYTES:
            raise InputError(f"it is over the limit of {MAX_BYTES:,} bytes. Leave out columns.")
        return reader(path, options)
    except OSError as error:
        raise InputError(f"cannot read it: {error.strerror}. Check the path.") from None


def _filled(cells: Cells) -> Cells:
    """Trim the text, and drop columns without a name and rows without a value."""
    kept = [i for i, name in enumerate(cells.names) if name]
    columns = [cells.columns[i] for i in kept]
    columns = [without(pc.utf8_trim_whitespace(c), [""]) if is_text(c) else c for c in columns]
    filled = np.zeros(len(cells.rows), bool)
    for column in columns:
        filled |= np.asarray(pc.is_valid(column))
    if not filled.any():
        raise InputError("it has no rows of data.")
    if not filled.all():
        columns = [column.filter(filled) for column in columns]
    names = [cells.names[i] for i in kept]
    return cells._replace(names=names, columns=columns, rows=cells.rows[filled])
