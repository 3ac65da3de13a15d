"""Add up the terms of X b + Z u, a stretch of rows at a time, which stays in the cache."""

from typing import NamedTuple

import numpy as np

from simstudy.core import Floats, Ints
from simstudy.numerics.compiled import helper_in_place, kernel
from simstudy.numerics.linalg.vectors import fill

TOGETHER = 6  # terms
STRETCH = 1024  # rows


class Term(NamedTuple):
    """A column times a coefficient: the same for all rows, or that of each row's unit."""

    column: Floats  # empty for a column of ones
    coefficients: Floats
    units: Ints = np.empty(0, np.int64)  # of each row; empty for a fixed effect, or with `ends`
    ends: Ints = np.empty(0, np.int64)  # the row after each unit's last, if they are in order


@helper_in_place
def _add_multiple(out: Floats, column: Floats, coefficient: float, start: int, stop: int) -> None:
    if len(column):
        for t in range(np.uint64(start), np.uint64(stop)):
            out[t] += column[t] * coefficient
    elif coefficient:
        for t in range(np.uint64(start), np.uint64(stop)):
            out[t] += coefficient


@helper_in_place
def _add_term(out: Floats, term: Term, start: int, stop: int, unit: int) -> int:
    """With `ends`, go on from the `unit` of the first row, and return that of the row after."""
    column, coefficients, units, ends = term
    if len(ends):
        while start < stop:
            end = min(ends[unit], stop)
            _add_multiple(out, column, coefficients[unit], start, end)
            start = end
            unit += end == ends[unit]
    elif not len(units):
        _add_multiple(out, column, coefficients[0], start, stop)
    else:
        for t in range(np.uint64(start), np.uint64(stop)):
            out[t] += (column[t] if len(column) else 1.0) * coefficients[np.uint64(units[t])]
    return unit


@helper_in_place
def _add_by_stretch(out: Floats, terms: tuple[Term, ...], are_first: bool, units: Ints) -> None:
    for start in range(0, len(out), STRETCH):
        stop = min(start + STRETCH, len(out))
        if are_first:
            fill(out[start:stop], 0.0)
        for k, term in enumerate(terms):
            units[k] = _add_term(out, term, start, stop, units[k])


@kernel
def _add_together(out: Floats, terms: tuple[Term, ...], are_first: bool) -> None:
    _add_by_stretch(out, terms, are_first, np.zeros(TOGETHER, np.int64))


def write_sum(out: Floats, terms: list[Term]) -> None:
    nothing = Term(np.empty(0), np.zeros(1))
    for first in range(0, len(terms) or 1, TOGETHER):
        _add_together(out, (*terms[first:], *[nothing] * TOGETHER)[:TOGETHER], first == 0)
