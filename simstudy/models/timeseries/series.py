"""Place the rows of time series by subject and time. An absent occasion stays a gap."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from simstudy.core import Batch, Bools, Floats, InputError, Ints
from simstudy.core.errors import check_known

MAX_STEPS = 20_000_000  # in a batch, gaps included


class Series(NamedTuple):
    """The subjects of R data sets, each in order of first appearance, laid end to end."""

    values: Floats  # (steps, columns), NaN where missing or absent
    bounds: Ints  # subject s has the steps bounds[s]:bounds[s + 1]
    offsets: Ints  # (R + 1,), data set r has the subjects offsets[r]:offsets[r + 1]
    codes: Floats  # of each subject, for Batch.label
    first_time: Floats  # of each subject


def subject_labels(batch: Batch, subject: str | None, codes: Floats) -> np.ndarray:
    """Return the labels that the codes stand for, so that they match the data's column."""
    if (labels := batch.arrays.labels.get(subject or "")) is not None:
        return labels[codes.astype(np.int64)]
    whole = (codes % 1 == 0).all() and np.abs(codes).max() <= 2**53
    return codes.astype(np.int64) if whole else codes


def times_of(batch: Batch, time: str, remedy: str) -> Floats:
    """Return the time column as numbers. If it holds dates or other text, give this `remedy`."""
    try:
        return batch.numbers(time)
    except InputError as error:
        if time not in batch.arrays.labels:
            raise
        raise InputError(f"{str(error).rpartition('. ')[0]}. {remedy}") from None


def common_step(used: Bools, bounds: Ints, offsets: Ints) -> Ints:
    """Return each data set's greatest common divisor of the gaps between its `used` steps."""
    step, lengths = np.arange(len(used)), np.diff(bounds)
    first = np.minimum.reduceat(np.where(used, step, len(used)), bounds[:-1])
    return np.gcd.reduceat(used * (step - np.repeat(first, lengths)), bounds[offsets[:-1]])


def series_of(
    batch: Batch, names: Sequence[str], subject: str | None, time: str, remedy: str = ""
) -> Series:
    """Place the columns `names`, once for all models. Without `subject`, a data set is one.

    `remedy` ends the message about times that are no whole numbers.
    """
    of_text = f"Count occasions in whole numbers: turn dates into days since the first.{remedy}"
    return batch.once(
        (series_of, tuple(names), subject, time),
        lambda: series_at(batch, names, subject, time, times_of(batch, time, of_text), remedy),
    )


def series_at(
    batch: Batch,
    names: Sequence[str],
    subject: str | None,
    time: str,
    times: Floats,
    remedy: str = "",
) -> Series:
    """Place each row at one of `times`, which stand for the column `time`."""
    offsets = batch.arrays.offsets
    ids = np.ones(len(times)) if subject is None else batch.codes(subject)
    if not np.diff(offsets).all():
        raise InputError("the data have no rows.")
    for name, column in ((subject, ids), (time, times)):
        if len(empty := np.flatnonzero(~np.isfinite(column))):
            raise InputError(f"'{name}' is empty in {batch.place(empty[0])}. Fill it in.")
    if len(broken := np.flatnonzero(times != np.floor(times))):
        raise InputError(
            f"'{time}' is {times[broken[0]]:g} in {batch.place(broken[0])}. Count occasions in "
            f"whole numbers, such as days.{remedy}"
        )

    sets = np.repeat(np.arange(len(batch)), np.diff(offsets))
    order = np.arange(len(times))
    backwards = np.where(np.diff(ids) == 0, np.diff(times), np.diff(ids)) < 0
    if (backwards & (np.diff(sets) == 0)).any():
        order = np.lexsort((ids, sets))
        begins = np.flatnonzero(np.r_[True, (np.diff(ids[order]) != 0) | (np.diff(sets) != 0)])
        appears = np.empty(len(order), np.int64)
        appears[order] = np.repeat(order[begins], np.diff(np.r_[begins, len(order)]))
        order = np.lexsort((times, appears))
    ids, times = ids[order], times[order]
    is_first = np.r_[True, (np.diff(ids) != 0) | (np.diff(sets) != 0)]
    gaps = np.where(is_first, 1, np.diff(times, prepend=0))
    if len(repeated := np.flatnonzero(gaps == 0)):
        at = repeated[0]
        whose = "" if subject is None else f" for {subject} {batch.label(subject, ids[at])}"
        raise InputError(
            f"{time} {times[at]:.0f} is repeated{whose}, in {batch.place(order[at - 1])} and "
            f"{batch.place(order[at])}. Keep one row for each subject and time"
            + (", and set subject to the subjects' column." if subject is None else ".")
        )
    if gaps.sum() > MAX_STEPS:
        raise InputError(
            f"with their gaps, the series span over {MAX_STEPS:,} occasions. Count '{time}' in "
            "occasions, not in seconds or as dates."
        )
    steps, firsts = np.cumsum(gaps).astype(np.int64) - 1, np.flatnonzero(is_first)
    values = np.full((steps[-1] + 1, len(names)), np.nan)
    for i, name in enumerate(names):
        column = batch.numbers(name)
        if len(rows := np.flatnonzero(np.isinf(column))):
            where = batch.place(rows[0])
            raise InputError(f"'{name}' is infinite in {where}. Correct it, or leave it empty.")
        values[steps, i] = column[order]
    bounds = np.r_[steps[firsts], len(values)]
    return Series(values, bounds, np.searchsorted(firsts, offsets), ids[firsts], times[firsts])


def check_role(key: str, name: str, columns: tuple[str, ...]) -> None:
    """Refuse a `subject` or `time` setting that names no column."""
    remedy = f"Set {key} to the name of the {key} column."
    check_known(name, columns, f"the data have no column '{name}'. {remedy}")
