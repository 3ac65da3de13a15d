"""Gauss and Jordan's inverse, in place: of one matrix, and of one in each lane.

Both return the logarithm of the determinant, which is finite only for a positive definite matrix.
"""

import math

import numpy as np

from simstudy.core import Floats
from simstudy.numerics.compiled import helper_in_place
from simstudy.numerics.simd.lanes import (
    SHIFT,
    WIDTH,
    Lanes,
    log,
    read,
    read_from,
    splat,
    write,
    write_from,
)


@helper_in_place
def invert_block(
    a: Floats, first: int, n: int, stride: int, logarithm: float, is_padded: bool | None = None
) -> float:
    """Invert n rows of n, `stride` apart in the flat `a`. Its logarithm is added to the given one.

    Rows that are padded to whole vectors go eight numbers at a time, and give the same bits.
    """
    for k in range(n):
        own = first + k * stride
        pivot = a[np.uint64(own + k)]
        logarithm += math.log(pivot)
        if is_padded is None:
            for j in range(n):
                a[np.uint64(own + j)] /= pivot
        else:
            for cell in range(stride >> SHIFT):
                write_from(a, own + cell * WIDTH, read_from(a, own + cell * WIDTH) / pivot)
        inverse = 1 / pivot
        for i in range(n):
            if i != k:
                row = first + i * stride
                weight = a[np.uint64(row + k)]
                if is_padded is None:
                    for j in range(n):
                        a[np.uint64(row + j)] -= weight * a[np.uint64(own + j)]
                else:
                    for cell in range(stride >> SHIFT):
                        change = weight * read_from(a, own + cell * WIDTH)
                        write_from(a, row + cell * WIDTH, read_from(a, row + cell * WIDTH) - change)
                a[np.uint64(row + k)] = 0.0 - weight * inverse
        a[np.uint64(own + k)] = inverse
    return logarithm


@helper_in_place
def invert_lanes(a: Lanes, n: int) -> Lanes:
    """Overwrite the first n rows and columns of the symmetric `a` with their inverse.

    Each variable is swept in turn (Goodnight 1979), on the lower triangle, which halves the work.
    """
    log_det, row = splat(0.0), a.shape[1]
    for k in range(n):
        log_det += log(read(a, k * row + k))
        inverse = 1.0 / read(a, k * row + k)
        for i in range(k):
            write(a, i * row + k, read(a, k * row + i))
        for i in range(n):
            if i != k:
                gain = read(a, i * row + k) * inverse
                for j in range(i + 1):
                    if j != k:
                        write(a, i * row + j, read(a, i * row + j) - gain * read(a, j * row + k))
        for i in range(n):
            entry = read(a, i * row + k) * inverse
            write(a, i * row + k, entry)
            write(a, k * row + i, entry)
        write(a, k * row + k, 0.0 - inverse)
    for i in range(n):
        for j in range(i + 1):
            entry = 0.0 - read(a, i * row + j)
            write(a, i * row + j, entry)
            write(a, j * row + i, entry)
    return log_det
