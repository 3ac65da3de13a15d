"""Find the row of names above a table, and refuse the summaries that people put below it."""

import re
import unicodedata

import numpy as np
import pandas as pd

from simstudy.core import InputError
from simstudy.reading.numbers import MISSING
from simstudy.reading.options import Options

SAMPLE_ROWS = 200
FOOT = 20  # the most rows that are taken for a foot
NUMERIC = re.compile(r"[-+\N{MINUS SIGN}]?[.,]?\d[\d.,\s]*([eE][-+]?\d+)?")
SUMMARY = re.compile(
    r"(?i)((grand|overall|column) )?(totals?|sums?|means?|averages?|avg|median|variance|count"
    r"|minimum|maximum|std|(standard|std?\.?) ?dev(iation)?\.?):?"
)


def name_of(cell: object) -> str:
    return unicodedata.normalize("NFC", str(cell).strip())


def header_of(rows: list[list[str]], options: Options) -> tuple[int, list[str]]:
    """Return the number of the row of names, which is 0 if there is none, and the names."""
    filled = [
        [cell.strip() for cell in row if cell.strip() and number not in options.skip_rows]
        for number, row in enumerate(rows, 1)
    ]
    if not any(filled):
        raise InputError("there are no data in it.")
    if (top := options.header) and (top > len(rows) or not filled[top - 1]):
        raise InputError(f"row {top} is empty. Set header to the row of column names.")
    if not (top or options.names or (top := _fullest_row_of_words(filled))):
        raise InputError(
            "it has no column names above its data. Give them in names, or set header to the "
            'number of their row. If spaces align its columns, set separator to " ".'
        )
    return top or 0, list(map(name_of, options.names or rows[(top or 0) - 1]))


def _fullest_row_of_words(filled: list[list[str]]) -> int:
    half = max(map(len, filled)) / 2
    best, width = 0, 0
    for number, cells in enumerate(filled, 1):
        numbers = sum(bool(NUMERIC.fullmatch(cell)) for cell in cells)
        words = len(cells) - numbers - sum(cell in MISSING for cell in cells)
        if numbers and width > half and len(cells) > min(2, 2 * half - 1):  # not "Year, 2024"
            break
        if 2 * words > len(cells) > width:
            best, width = number, len(cells)
        elif len(cells) > half and 2 * numbers > len(cells):
            return best if width > 1 else 0
    return best


def check_foot(frame: pd.DataFrame, ids: list[str]) -> None:
    """Refuse last rows that sum up the others, by their labels or by their numbers."""
    depth, found = 1, []
    for name, column in frame.select_dtypes(exclude="number").items():
        tail = column.iloc[-FOOT:]
        repeats = tail.map(column[column.isin(tail.dropna())].value_counts()) > 1
        lone = tail[~repeats[::-1].cummax()[::-1]]  # below the last label that repeats
        depth = max(depth, len(lone) % FOOT)  # labels that never repeat mark no foot
        found += [(row, name, it) for row, it in lone.dropna().items() if SUMMARY.fullmatch(it)]
        for row, word in _words_below_numbers(column).items() if name in ids else ():
            if SUMMARY.fullmatch(word) or (not repeats[row] and not re.search(r"\d|^\W*$", word)):
                found.append((row, name, word))
    for name, column in frame.select_dtypes("number").items():
        values = column.to_numpy(float)
        filled = np.flatnonzero(np.isfinite(values))[-depth:]
        for i in filled[(filled > 0) & (filled >= len(values) - FOOT)]:
            stands_out = abs(values[i]) > 3 * np.fmax.reduce(np.abs(values[:i]))
            if stands_out and np.isclose(np.nansum(values[:i]), values[i], rtol=1e-6, atol=0):
                found.append((frame.index[i], name, column.iloc[i]))
    for row, name, value in found:
        raise InputError(
            f"row {row}, where '{name}' is {str(value)[:80]}, seems to be a summary or a note. "
            "Delete it, or name it in skip_rows. If it is data, name the column in as_is."
        )


def _words_below_numbers(ids: pd.Series) -> pd.Series:
    ids = ids[ids.notna() & ~ids.isin(MISSING)]
    is_word = ids.isin([label for label in ids.unique() if not NUMERIC.fullmatch(label)])
    at_foot = is_word.is_monotonic_increasing and is_word.sum() <= FOOT <= (~is_word).sum()
    return ids[is_word & at_foot]
