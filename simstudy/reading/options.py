"""How data are to be read, and what the readers of files return."""

from collections.abc import Mapping
from typing import Any, Literal, NamedTuple

import pandas as pd
from pydantic import PositiveInt

from simstudy.core import Ints
from simstudy.core.errors import check_known
from simstudy.settings import Schema, listed, setting

Code = float | str
ROW = "row in file"  # the name of a data frame's index
OF_ANY_DATA = ("missing_codes", "labels", "as_is")  # the options that need no file


class Options(Schema):
    missing_codes: Code | list[Code] | dict[str, Code | list[Code]] = setting(
        [], 'a list such as [-99, "refused"], or a table of such lists by column'
    )
    labels: str | list[str] = setting([], "a list of the columns that hold ids or group labels")
    as_is: str | list[str] = setting([], "a list of the columns whose odd values are meant")
    sheet: str | int | None = setting(None, "a sheet's name, or its number from 1")
    header: int | None = setting(None, "the number of the row with the column names", ge=1)
    names: list[str] = setting([], "a list with a name for each column")
    skip_rows: list[PositiveInt] = setting([], "a list of the rows' numbers, such as [2, 3]")
    encoding: str | None = setting(None, 'the name of an encoding, such as "cp1252"')
    separator: str | None = setting(
        None, 'one character, and " " for aligned columns', pattern=r"^[\t -!#-~]$"
    )
    decimal: Literal[".", ","] | None = setting(None, '"." or ","')

    def check_columns(self, columns: list[str]) -> None:
        coded = self.missing_codes if isinstance(self.missing_codes, dict) else {}
        for name in (*listed(self.labels), *listed(self.as_is), *coded):
            check_known(name, columns, f"the data have no column '{name}'.")

    def codes_of(self, column: str, is_label: bool) -> list[Code]:
        """A code such as 99 that is declared for all columns leaves the cluster 99 alone."""
        if isinstance(self.missing_codes, Mapping):
            return listed(self.missing_codes.get(column, []))
        codes = listed(self.missing_codes)
        return [code for code in codes if not (is_label and number_of(code) >= 0)]


def number_of(code: Code) -> float:
    return float(pd.to_numeric(str(code).replace(",", "."), errors="coerce"))


def without_codes(column: pd.Series, codes: list[Code], is_label: bool) -> pd.Series:
    """Return a column with these values missing, and as numbers if only they made it text."""
    if not codes or pd.api.types.infer_dtype(column) in ("boolean", "datetime64", "timedelta64"):
        return column
    values = pd.to_numeric(column, errors="coerce").astype(float)
    holes = column.isin(codes) | (values.isin(list(map(number_of, codes))) & values.notna())
    words = values.isna() & column.notna()
    numeric = words.any() and holes[words].all() and not is_label and column.dtype != "category"
    return (values if numeric else column).mask(holes) if holes.any() else column


class Cells(NamedTuple):
    """A file's table, before text is read as numbers."""

    names: list[str]
    columns: list[Any]  # of pyarrow
    rows: Ints  # each row's number in the file
    typed: bool = False  # whether the file says which columns are text
    decimal: str | None = None  # the mark that the format implies, if nothing shows another
