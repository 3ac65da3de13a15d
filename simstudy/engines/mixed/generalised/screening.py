"""What a data set's rows show without a fit.

Derivation: docs/methods/generalised.md, "The rows" and "Separation".
"""

import math

import numpy as np

from simstudy.core import Floats, Ints
from simstudy.numerics.compiled import helper, helper_in_place


@helper
def is_between(column: Floats, slot: Floats, units: Ints, count: int) -> bool:
    """Say whether a fixed column is a slot's column times a constant of each unit."""
    met = np.zeros((count, 2))  # the two columns in a row where the slot's is not zero
    for row in range(len(column)):
        unit = np.uint64(units[row])
        if slot[row] == 0:
            if column[row] != 0:
                return False
        elif met[unit, 1] == 0:
            met[unit, 0] = column[row]
            met[unit, 1] = slot[row]
        else:
            expected = met[unit, 0] * slot[row]
            if abs(column[row] * met[unit, 1] - expected) > 1e-12 * abs(expected):
                return False
    return True


@helper
def are_units_uniform(events: Floats, trials: Floats, units: Ints, count: int) -> bool:
    """Say whether all the trials of each unit have one outcome."""
    met = np.full(count, -1.0)
    for row in range(len(events)):
        outcome = events[row] / trials[row] if len(trials) else events[row]
        if outcome != math.floor(outcome) or 0 <= met[units[row]] != outcome:
            return False
        met[units[row]] = outcome
    return True


@helper_in_place
def _log_factorial(n: float, table: Floats) -> float:
    return table[np.uint64(n)] if n < len(table) else math.lgamma(n + 1)


@helper_in_place
def log_constant(events: Floats, trials: Floats, is_binomial: bool, table: Floats) -> float:
    """Return the sum of the logs of the binomial coefficients, or of 1 / y! for counts."""
    constant = 0.0
    for row in range(len(trials) if is_binomial else len(events)):
        constant -= _log_factorial(events[row], table)
        if is_binomial:
            failures = trials[row] - events[row]
            constant += _log_factorial(trials[row], table) - _log_factorial(failures, table)
    return constant
