"""Integrate out, or draw, the hidden values of eight normal series at once.

A series has the density exp(-(x'K x - 2 b'x) / 2), where K is banded. Eliminating its values from
first to last is the Kalman filter in its information form, and substituting back with noise draws
from the smoothed distribution. Derivation: docs/methods/dsem.md, "The factors' paths".
"""

from typing import NamedTuple

import numpy as np

from simstudy.core import Floats
from simstudy.numerics.compiled import helper_in_place, helper_inlined
from simstudy.numerics.simd.lanes import Lanes, aligned, log, read, splat, sqrt, write


class Band(NamedTuple):
    """Each array has a column for each series."""

    matrix: Floats  # (size * width, WIDTH): K[u, u + k] is in row u * width + k
    score: Floats  # (size, WIDTH), b
    values: Floats  # (size, WIDTH), x; 0 where it is hidden, until it is drawn
    width: int


def empty_band(size: int, width: int) -> Band:
    matrix, score, values = (aligned(n) for n in (size * width, size, size))
    return Band(matrix, score, values, width)


@helper_inlined
def increase(array: Floats, cell: int, change: Lanes) -> None:
    write(array, cell, read(array, cell) + change)


@helper_in_place
def clear(band: Band, size: int) -> None:
    for cell in range(size * band.width):
        write(band.matrix, cell, splat(0.0))
    for u in range(size):
        write(band.score, u, splat(0.0))
        write(band.values, u, splat(0.0))


@helper_in_place
def eliminate(band: Band, size: int, hidden: Floats) -> Lanes:
    """Return -2 log of the density's integral over the values where `hidden` is 1, less its 2 pi.

    It leaves each value's variance on the diagonal, and its mean in `score`, given that all later
    values are 0.
    """
    matrix, score, values, width = band
    deviance = splat(0.0)
    pivots = splat(1.0)
    for u in range(size):
        row = u * width
        pivot = read(matrix, row)
        pull = read(score, u)
        free = read(hidden, u)
        variance = free / pivot
        mean = pull * variance + read(values, u)
        deviance += mean * (pivot * mean - 2.0 * pull)
        pivots *= free * pivot + (1.0 - free)
        if u % 8 == 7:  # a logarithm costs more than all the rest
            deviance += log(pivots)
            pivots = splat(1.0)
        reach = min(width, size - u)
        for k in range(1, reach):
            link = read(matrix, row + k)
            increase(score, u + k, (0.0 - link) * mean)
            for m in range(k, reach):
                cell = (u + k) * width + m - k
                write(matrix, cell, read(matrix, cell) - link * read(matrix, row + m) * variance)
        write(matrix, row, variance)
        write(score, u, mean)
    return deviance + log(pivots)


@helper_in_place
def draw_hidden(
    band: Band, size: int, hidden: Floats, lanes: int, rng: np.random.Generator
) -> None:
    """Complete `values` in the first `lanes` series of an eliminated band."""
    matrix, score, values, width = band
    for u in range(size):
        for lane in range(lanes):
            if hidden[u, lane]:
                values[u, lane] = rng.standard_normal()
    for u in range(size - 1, -1, -1):
        variance = read(matrix, u * width)
        value = read(score, u) + sqrt(variance) * read(values, u)
        for k in range(min(width, size - u) - 1, 0, -1):
            value -= variance * read(matrix, u * width + k) * read(values, u + k)
        write(values, u, value)
