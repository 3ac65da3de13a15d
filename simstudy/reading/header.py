"""Find the row of column names, below any title."""

import re
import unicodedata
from collections.abc import Sequence

from simstudy.core import InputError
from simstudy.reading.numbers import MISSING

SAMPLE_ROWS = 200
NUMERIC = re.compile(r"[-+\N{MINUS SIGN}]?[.,]?\d[\d.,\s]*([eE][-+]?\d+)?")


def name_of(cell: object) -> str:
    return unicodedata.normalize("NFC", str(cell).strip())


def header_row(rows: Sequence[Sequence[str]], stated: int | None) -> int:
    """Return the place of the fullest row of words that comes before the data."""
    filled = [[cell.strip() for cell in row if cell.strip()] for row in rows]
    if not any(filled):
        raise InputError("there are no data in it.")
    if stated is not None:
        if stated > len(rows) or not filled[stated - 1]:
            raise InputError(f"row {stated} is empty. Set header to the row of column names.")
        return stated - 1
    half, best, width = max(map(len, filled)) / 2, None, 0
    for i, cells in enumerate(filled):
        numbers = sum(bool(NUMERIC.fullmatch(cell)) for cell in cells)
        words = len(cells) - numbers - sum(cell in MISSING for cell in cells)
        if numbers and width > half and len(cells) > min(2, 2 * half - 1):  # not "Year, 2024"
            break
        if 2 * words > len(cells) > width:
            best, width = i, len(cells)
        elif len(cells) > half and 2 * numbers > len(cells):
            if best is None or width < 2:
                raise InputError(
                    f"the data start in row {i + 1} with no column names above them. Add a row "
                    "of names, or set header to the number of that row."
                )
            break
    if best is None:
        raise InputError("it has no row of column names. Add one, or set header to its number.")
    return best
