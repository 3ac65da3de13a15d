"""A data file as a data frame."""

import os
import warnings
from collections.abc import Callable
from pathlib import Path
from typing import Any

import pandas as pd

from simstudy.core.errors import InputError, located
from simstudy.reading.checks import Role, faults_of
from simstudy.reading.columns import Data, data_of
from simstudy.reading.delimited import read_delimited
from simstudy.reading.layout import check_foot
from simstudy.reading.libraries import read_labelled, read_parquet, read_workbook
from simstudy.reading.options import OF_ANY_DATA, Cells, Options
from simstudy.settings import listed, plain

MAX_BYTES = 2_000_000_000
LAYOUT = ("header", "names", "skip_rows", "decimal")
FORMATS: dict[tuple[str, ...], tuple[Callable[[Path, Options], Cells], tuple[str, ...]]] = {
    (".parquet", ".pq"): (read_parquet, ()),
    (".xlsx", ".xlsm", ".xlsb", ".xls", ".ods"): (read_workbook, ("sheet", *LAYOUT)),
    (".sav", ".zsav", ".dta"): (read_labelled, ("encoding",)),
}
TEXT = read_delimited, ("encoding", "separator", *LAYOUT)
UNREAD = (".rds", ".rdata", ".rda", ".sas7bdat", ".json", ".feather", ".gz", ".zip")


def read_data(
    path: str | os.PathLike[str],
    *,
    missing_codes: Any = None,
    labels: Any = None,
    as_is: Any = None,
    sheet: str | int | None = None,
    header: int | None = None,
    names: Any = None,
    skip_rows: Any = None,
    encoding: str | None = None,
    separator: str | None = None,
    decimal: str | None = None,
) -> pd.DataFrame:
    """Read a CSV, TSV, Parquet, Excel, SPSS or Stata file. The index is each row's number in it.

    `missing_codes` is a list such as [-99], or a dict of lists by column. `labels` names the
    columns of ids, whose spelling is kept, and `as_is` those whose odd values are meant. `names`
    is for a file without any, and `skip_rows` lists rows by their numbers from 1. The `header`
    row, `separator`, `decimal` mark and only `sheet` are found unless given; `encoding` is UTF-8.
    """
    given = {key: value for key, value in locals().items() if key != "path" and value is not None}
    options = Options.read(plain(given))
    labels, as_is = listed(options.labels), listed(options.as_is)
    frame, unread = read_file(path, options, labels.__contains__)
    for name, column in frame.items():
        faults = [unread[name]] if name in unread else []
        if faults and faults[0].is_sure:
            place = f"row {frame.index[faults[0].row]}"
            raise InputError(f"{os.fspath(path)[:300]}: {faults[0].message(name, place)}")
        faults += faults_of(column, Role.LABELS if name in labels else Role.UNKNOWN)
        for fault in () if name in as_is else faults:
            warnings.warn(fault.message(name, f"row {frame.index[fault.row]}"), stacklevel=2)
    frame.attrs["simstudy"] = {"labels": labels, "as_is": as_is}  # for a fit to this frame
    return frame


def read_file(path: Any, options: Options, is_label: Callable[[str], bool]) -> Data:
    if not isinstance(path, str | os.PathLike):
        raise InputError(f"the data file must be given by its path, not as {type(path).__name__}.")
    with located(f"{os.fspath(path)[:300]}: "):
        cells = _cells(Path(path).expanduser(), options)
        data = data_of(cells, options, is_label)
        options.check_columns(names := list(data.frame))
        if not cells.typed:
            checked = data.frame.drop(columns=listed(options.as_is))
            check_foot(checked, [names[0], *filter(is_label, names)])
    return data


def _cells(path: Path, options: Options) -> Cells:
    suffix = path.suffix.lower()
    reader, own = next((FORMATS[endings] for endings in FORMATS if suffix in endings), TEXT)
    if suffix in UNREAD:
        raise InputError("save the data as CSV, Parquet, Excel, SPSS or Stata.")
    for key in options.stated().keys() - {*OF_ANY_DATA, *own}:
        raise InputError(f"{key} does not apply to this kind of file. Remove it.")
    try:
        if path.stat().st_size > MAX_BYTES:
            raise InputError(f"it is over the limit of {MAX_BYTES:,} bytes. Leave out columns.")
        return reader(path, options)
    except OSError as error:
        raise InputError(f"cannot read it: {error.strerror}. Check the path.") from None
