"""What thresholds and a negative binomial's dispersion add to the likelihood and its gradient.

Derivation: docs/methods/generalised.md, "The rows".
"""

from typing import NamedTuple

import numpy as np

from simstudy.core import Floats
from simstudy.engines.mixed.generalised.likelihood.densities import Outcomes, log_remainder
from simstudy.numerics.compiled import helper, helper_in_place
from simstudy.numerics.simd.lanes import WIDTH, Lanes, get, put, splat, zeros
from simstudy.numerics.simd.special import log, total

NO_THRESHOLD = 1e3  # stands for infinity, beyond the first and the last category
TABULATED = 32  # counts above this are summed by Euler and Maclaurin's formula


class Tally(NamedTuple):
    """The counts of a data set, as far as the sum of ln(1 + j dispersion) over j < y needs them."""

    steps: Lanes  # j = 0, 1, ... below TABULATED
    exceeding: Lanes  # how many counts are above j
    large: Lanes  # the counts above TABULATED, padded with TABULATED


@helper
def tally(counts: Floats) -> Tally:
    frequencies = np.zeros(TABULATED + 1)
    for count in counts:
        frequencies[int(min(count, TABULATED))] += 1
    steps = zeros(TABULATED // WIDTH)
    exceeding = zeros(TABULATED // WIDTH)
    above = 0.0
    for j in range(TABULATED - 1, -1, -1):
        above += frequencies[j + 1]
        put(steps, 0, j, j)
        put(exceeding, 0, j, above)
    large = zeros((int(frequencies[TABULATED]) + WIDTH - 1) // WIDTH)
    for t in range(len(large)):
        large[t] = splat(TABULATED)
    place = 0
    for count in counts:
        if count > TABULATED:
            put(large, 0, place, count)
            place += 1
    return Tally(steps, exceeding, large)


@helper_in_place
def _summed_up_to(count: Lanes, dispersion: float) -> tuple[Lanes, Lanes]:
    """Return the sum over j < count, up to a constant, and its derivative."""
    excess = count * dispersion
    rest = 1.0 / (1.0 + excess)
    remainder = log_remainder(excess)
    slope = dispersion * rest  # of ln(1 + j dispersion), in j
    square = slope * slope
    value = count * (1.0 + excess) * excess * remainder - 0.5 * log(1.0 + excess)
    value += slope * (1 / 12 - square * (1 / 360 - square * (1 / 1260)))
    derivative = count * count * (rest - remainder) - 0.5 * count * rest
    derivative += rest * rest * (1 / 12 - square * (1 / 120 - square * (1 / 252)))
    return value, derivative


@helper_in_place
def count_terms(counts: Tally, dispersion: float) -> tuple[float, float]:
    """Return the sum of ln(1 + j dispersion) over all rows and j < y, and its derivative."""
    value = splat(0.0)
    derivative = splat(0.0)
    for t in range(len(counts.steps)):
        factor = 1.0 + counts.steps[t] * dispersion
        value += counts.exceeding[t] * log(factor)
        derivative += counts.exceeding[t] * counts.steps[t] / factor
    first_value, first_derivative = _summed_up_to(splat(TABULATED), dispersion)
    for t in range(len(counts.large)):
        last_value, last_derivative = _summed_up_to(counts.large[t], dispersion)
        value += last_value - first_value
        derivative += last_derivative - first_derivative
    return total(value), total(derivative)


@helper_in_place
def place_thresholds(thresholds: Floats, rows: Outcomes) -> bool:
    """Give each row the thresholds around its category; say whether they are in order."""
    last = len(thresholds)
    for row in range(len(rows.events) * WIDTH):
        category = int(get(rows.events, 0, row))
        put(rows.upper, 0, row, thresholds[category] if category < last else NO_THRESHOLD)
        put(rows.lower, 0, row, thresholds[category - 1] if category else -NO_THRESHOLD)
    ordered = True
    for c in range(1, last):
        ordered &= thresholds[c] > thresholds[c - 1]
    return ordered


@helper_in_place
def add_threshold_slopes(rows: Outcomes, by_upper: Lanes, by_eta: Lanes, out: Floats) -> None:
    """Sum the rows' derivatives. Moving both thresholds up is the same as moving eta down."""
    for row in range(len(rows.events) * WIDTH):
        category = int(get(rows.events, 0, row))
        if category < len(out):
            out[category] += get(by_upper, 0, row)
        if category:
            out[category - 1] -= get(by_upper, 0, row) + get(by_eta, 0, row)
