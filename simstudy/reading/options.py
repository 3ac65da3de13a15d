"""How a file is to be read, and what its readers return."""

from collections.abc import Mapping
from typing import Any, Literal, NamedTuple

from simstudy.core import Ints
from simstudy.settings import Schema, setting

Code = float | str
ROW = "row in file"  # the name of a data frame's index


class Options(Schema):
    missing_codes: Code | list[Code] | dict[str, Code | list[Code]] = setting(
        [], 'a list such as [-99, "refused"], or a table of such lists by column'
    )
    labels: str | list[str] = setting([], "a list of the columns that hold ids or group labels")
    sheet: str | int | None = setting(None, "a sheet's name, or its number from 1")
    header: int | None = setting(None, "the number of the row with the column names", ge=1)
    encoding: str | None = setting(None, 'the name of an encoding, such as "cp1252"')
    separator: str | None = setting(None, "one character", pattern=r"^[\t -!#-~]$")
    decimal: Literal[".", ","] | None = setting(None, '"." or ","')

    def codes_of(self, column: str) -> list[Code]:
        codes = self.missing_codes
        return listed(codes.get(column, []) if isinstance(codes, Mapping) else codes)


def listed(value: Any) -> list[Any]:
    return value if isinstance(value, list) else [value]


class Cells(NamedTuple):
    """A file's table, before text is read as numbers."""

    names: list[str]
    columns: list[Any]  # of pyarrow
    rows: Ints  # each row's number in the file
    typed: bool = False  # whether the file says which columns are text
    decimal: str | None = None  # the mark that the format implies, if nothing shows another
