"""Add up the terms of X b + Z u, a stretch of rows at a time, which stays in the cache."""

from typing import NamedTuple

import numpy as np

from simstudy.core import Floats, Ints
from simstudy.numerics.compiled import helper_in_place, kernel

TOGETHER = 4  # terms
STRETCH = 1024  # rows


class Term(NamedTuple):
    """A column times a coefficient: the same for all rows, or that of each row's unit."""

    column: Floats  # empty for a column of ones
    coefficients: Floats
    units: Ints  # empty for a fixed effect


@helper_in_place
def _add_term(out: Floats, term: Term, start: int) -> None:
    column, units = term.column[start:], term.units[start:]
    coefficient = term.coefficients[0]
    if len(units) and len(column):
        for t in range(len(out)):
            out[t] += column[t] * term.coefficients[np.uint64(units[t])]
    elif len(units):
        for t in range(len(out)):
            out[t] += term.coefficients[np.uint64(units[t])]
    elif len(column):
        for t in range(len(out)):
            out[t] += column[t] * coefficient
    elif coefficient:
        for t in range(len(out)):
            out[t] += coefficient


@kernel
def _add_together(out: Floats, terms: tuple[Term, ...]) -> None:
    for start in range(0, len(out), STRETCH):
        for term in terms:
            _add_term(out[start : start + STRETCH], term, start)


def add_terms(out: Floats, terms: list[Term]) -> None:
    nothing = Term(np.empty(0), np.zeros(1), np.empty(0, np.int64))
    for first in range(0, len(terms), TOGETHER):
        _add_together(out, (*terms[first:], *[nothing] * TOGETHER)[:TOGETHER])
