"""Refuse the summaries and notes that people put below their data."""

import re
from collections.abc import Callable

import numpy as np
import pandas as pd

from simstudy.core import InputError
from simstudy.reading.header import NUMERIC
from simstudy.reading.numbers import MISSING

FOOT = 20  # the most rows that are taken for a foot
SUMMARY = re.compile(
    r"(?i)((grand|overall|column) )?(totals?|sums?|means?|averages?|avg|median|variance|count"
    r"|minimum|maximum|std|(standard|std?\.?) ?dev(iation)?\.?):?"
)
SHORT = re.compile(r"(?i)(m|sd|se|n|min|max|var):?")  # also names, states and answers


def check_foot(frame: pd.DataFrame, is_label: Callable[[str], bool]) -> None:
    """Refuse last rows that sum up the others, by their labels or by their numbers."""
    depth = 1
    for place, (name, column) in enumerate(frame.items()):
        if pd.api.types.is_string_dtype(column):
            foot = _lone_labels(column)
            for row, label in foot.dropna().items():
                if SUMMARY.fullmatch(label):
                    raise _summary(row, name, label)
            if place == 0 or is_label(name):
                _check_words_below_numbers(name, column)
            depth = max(depth, len(foot) % FOOT)  # labels that never repeat mark no foot
    for name, column in frame.select_dtypes("number").items():
        values = column.to_numpy(float)
        filled = np.flatnonzero(np.isfinite(values))[-depth:]
        for i in filled[(filled > 0) & (filled >= len(values) - FOOT)]:
            last, above = values[i], values[:i]
            stands_out = abs(last) > 3 * np.fmax.reduce(np.abs(above))
            if stands_out and abs(np.nansum(above) - last) < 1e-6 * abs(last):
                raise _summary(frame.index[i], name, column.iloc[i])


def _lone_labels(column: pd.Series) -> pd.Series:
    """Return the last rows, back to one whose label occurs elsewhere too."""
    tail = column.iloc[-FOOT:]
    counts = column[column.isin(tail.dropna())].value_counts()
    repeated = np.flatnonzero(tail.map(counts) > 1)
    return tail.iloc[repeated[-1] + 1 :] if len(repeated) else tail


def _check_words_below_numbers(name: str, column: pd.Series) -> None:
    """Where ids are numbers, a few words at their end are no ids, in any language."""
    tail = column.iloc[-FOOT:].dropna()
    words = [label for label in tail if not NUMERIC.fullmatch(label) and label not in MISSING]
    if not words or not tail.loc[(tail == words[0]).idxmax() :].isin([*words, *MISSING]).all():
        return
    above = column[~column.isin([*words, *MISSING])].dropna()
    if len(above) < FOOT or not all(map(NUMERIC.fullmatch, above.unique())):
        return
    for label in words:
        rows = column.index[column == label]
        named = SUMMARY.fullmatch(label) or SHORT.fullmatch(label)
        if rows[0] in tail.index and (named or (len(rows) == 1 and not re.search(r"\d", label))):
            raise InputError(
                f"row {rows[0]}, where '{name}' is {label[:80]} below a column of numbers, seems "
                "to be a summary or a note. Delete it, or if it is data, give it a number."
            )


def _summary(row: int, name: str, value: object) -> InputError:
    return InputError(
        f"row {row}, where '{name}' is {value}, sums up the rows above. Delete it, and any notes "
        "or summaries beside it."
    )
