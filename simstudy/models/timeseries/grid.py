"""Place prompts at fractional or clock times on a grid of equal steps."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from simstudy.core import Batch, Bools, Floats, InputError, Ints
from simstudy.models.timeseries.series import times_of

ROUNDING = 1e-6  # in intervals
MOST_CROWDED = 0.1  # the share of prompts that may end over an interval from their time


class Grid(NamedTuple):
    """Where each row of a batch stands."""

    steps: Floats  # whole numbers
    shifts: Floats  # from its time, in intervals; NaN for a row without an answer
    displaced: Bools  # whether another prompt has its nearest point

    def note(self, rows: slice, interval: float | str) -> str:
        """Say how far one data set's prompts were moved, or refuse a grid that is too wide."""
        shifts = np.abs(self.shifts[rows][~np.isnan(self.shifts[rows])])
        if (crowded := (shifts > 1 + ROUNDING).sum()) > MOST_CROWDED * len(shifts):
            raise InputError(
                f"interval = {interval} has too few points: {crowded:,} of the {len(shifts):,} "
                "prompts would move by more than one interval. Use a shorter one."
            )
        if not len(moved := shifts[shifts > ROUNDING]):
            return ""
        return (
            f"interval = {interval} moved {len(moved):,} of the {len(shifts):,} prompts, by "
            f"{moved.mean():.2f} intervals on average and {moved.max():.2f} at most. "
            f"{self.displaced[rows].sum():,} of them found their nearest point taken."
        )


def duration(text: str) -> float:
    """Return a length of time in seconds."""
    import pandas as pd

    try:
        seconds = pd.Timedelta(text).total_seconds() if any(map(str.isalpha, text)) else 0.0
    except ValueError:
        seconds = 0.0
    if not seconds > 0:
        raise InputError(
            f'interval = "{text}" is no length of time. Write it as "90min", "3h" or "1D", or as '
            "a number in the time column's units."
        )
    return float(seconds)


def _seconds(batch: Batch, time: str) -> Floats:
    """Return a column of clock times, as seconds from the earliest."""
    import pandas as pd

    codes = batch.arrays.values[batch.columns.index(time)]  # past the check that refuses dates
    labels = batch.arrays.labels.get(time)
    if labels is None:
        raise InputError(f"'{time}' holds numbers. Give interval as a number in their units.")
    if labels.dtype.kind == "m":
        moments = pd.to_timedelta(labels)
    else:
        moments = pd.to_datetime(labels, format="ISO8601", utc=True, errors="coerce")
    for code in np.flatnonzero(moments.isna()):
        raise InputError(
            f"'{time}' holds {str(labels[code])!r} in {batch.place(int(np.argmax(codes == code)))}"
            ". Write clock times with the year first, as in 2024-03-01 14:30."
        )
    seconds = np.r_[(moments - moments.min()).total_seconds(), np.nan]
    return seconds[np.nan_to_num(codes, nan=-1).astype(np.int64)]


def _in_intervals(batch: Batch, time: str, interval: float | str) -> Floats:
    if isinstance(interval, str):
        return _seconds(batch, time) / duration(interval)
    return times_of(batch, time, 'For clock times, give interval a unit, as in "3h".') / interval


def _phases(x: Floats, firsts: Ints, person: Ints) -> Floats:
    """Return where each person's grid stands: on the prompt that is nearest to the usual phase."""
    turns = np.add.reduceat(np.nan_to_num(np.exp(2j * np.pi * x)), firsts)
    usual = np.angle(turns) / (2 * np.pi)
    away = np.nan_to_num((x - usual[person] + 0.5) % 1 - 0.5, nan=1.0)
    nearest = away[np.lexsort((np.abs(away).round(9), person))[firsts]]
    return (usual + nearest + 0.5) % 1 - 0.5


def grid_of(
    batch: Batch, names: Sequence[str], subject: str | None, time: str, interval: float | str
) -> Grid:
    """Give each row that has one of `names` its own point, in order and as near as can be.

    The other rows follow a person's last, where they take no prompt's place.
    """
    from scipy.optimize import isotonic_regression

    times = _in_intervals(batch, time, interval)
    silent = np.isnan([batch.numbers(name) for name in names]).all(axis=0)
    if len(empty := np.flatnonzero(~silent & ~np.isfinite(times))):
        raise InputError(f"'{time}' is empty in {batch.place(empty[0])}. Fill it in.")
    ids = np.ones(len(times)) if subject is None else batch.codes(subject)
    sets = np.repeat(np.arange(len(batch)), batch.lengths)
    order = np.lexsort((times, silent, ids, sets))
    is_first = np.r_[True, (np.diff(ids[order]) != 0) | (np.diff(sets) != 0)]
    firsts, person = np.flatnonzero(is_first), np.cumsum(is_first) - 1
    x = np.where(silent, np.nan, times)[order]
    for at in np.flatnonzero((np.diff(x) == 0) & ~is_first[1:]):
        raise InputError(
            f"{batch.place(order[at])} and {batch.place(order[at + 1])} have the same subject and "
            f"'{time}'. Keep one row for each subject and time."
        )
    origin = np.nan_to_num(x[firsts])
    x = x - origin[person]
    x -= _phases(x, firsts, person)[person]
    rank, nearest = np.arange(len(x)) - firsts[person], np.floor(x + 0.5 + ROUNDING)
    spare = nearest - rank  # the empty points before a prompt, which cannot decrease
    for i in np.unique(person[1:][(np.diff(spare) < 0) & ~is_first[1:]]):
        own = slice(firsts[i], np.searchsorted(person, i, "right"))
        wanted = (x[own] - rank[own])[~np.isnan(x[own])]
        spare[own][: len(wanted)] = np.floor(isotonic_regression(wanted).x + 0.5 + ROUNDING)
    last = np.nan_to_num(np.fmax.reduceat(spare, firsts))[person]
    steps, back = np.where(np.isnan(x), last, spare) + rank, np.argsort(order)
    start = 0.0 if isinstance(interval, str) else np.round(origin)[person]
    return Grid((steps + start)[back], (steps - x)[back], (np.abs(steps - nearest) > 0)[back])
