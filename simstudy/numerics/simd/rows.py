"""Linear combinations and outer products of an array's rows, eight numbers at a time.

A row holds one quantity's derivatives by every parameter. Rows are too short for BLAS and for
numba's own vectorised loops, which spend longer on getting ready than on the arithmetic.
"""

from simstudy.core import Floats
from simstudy.numerics.compiled import helper_in_place, helper_inlined
from simstudy.numerics.simd.lanes import SHIFT, get, multiply_add, read, splat, write


@helper_inlined
def put(w: Floats, i: int, a: float, j: int, b: float | None = None, k: int = 0) -> None:
    """Set w[i] = a w[j] + b w[k]."""
    width = w.shape[1] >> SHIFT
    for c in range(width):
        total = multiply_add(a, read(w, j * width + c), splat(0.0))
        if b is not None:
            total = multiply_add(b, read(w, k * width + c), total)
        write(w, i * width + c, total)


@helper_inlined
def add(w: Floats, i: int, a: float, j: int, b: float | None = None, k: int = 0) -> None:
    """Add a w[j] + b w[k] to w[i]."""
    width = w.shape[1] >> SHIFT
    for c in range(width):
        total = multiply_add(a, read(w, j * width + c), read(w, i * width + c))
        if b is not None:
            total = multiply_add(b, read(w, k * width + c), total)
        write(w, i * width + c, total)


@helper_in_place
def add_combination(w: Floats, i: int, weights: Floats, first: int) -> None:
    """Add the rows from `first` on, times their `weights`, to w[i]."""
    width = w.shape[1] >> SHIFT
    for c in range(width):
        total = read(w, i * width + c)
        for n in range(len(weights)):
            total = multiply_add(weights[n], read(w, (first + n) * width + c), total)
        write(w, i * width + c, total)


@helper_in_place
def add_products(w: Floats, target: int, left: int, right: int, count: int, size: int) -> None:
    """Add L'R to the lower triangle, up to `size`, of the rows from `target` on.

    L and R are the `count` rows from `left` and from `right`. Four rows are summed at a time.
    """
    width = w.shape[1] >> SHIFT
    for top in range(0, size, 4):
        for c in range((top >> SHIFT) + 1):
            at = (target + top) * width + c
            s0, s1 = read(w, at), read(w, at + width)
            s2, s3 = read(w, at + 2 * width), read(w, at + 3 * width)
            for n in range(count):
                x, first = read(w, (right + n) * width + c), (left + n) * width
                s0 = multiply_add(get(w, first, top), x, s0)
                s1 = multiply_add(get(w, first, top + 1), x, s1)
                s2 = multiply_add(get(w, first, top + 2), x, s2)
                s3 = multiply_add(get(w, first, top + 3), x, s3)
            write(w, at, s0)
            write(w, at + width, s1)
            write(w, at + 2 * width, s2)
            write(w, at + 3 * width, s3)


@helper_in_place
def lower(a: int, b: int) -> int:
    """Return the place of a symmetric matrix's entry, when only its lower triangle is kept."""
    row = max(a, b)
    return (row * (row + 1) >> 1) + min(a, b)
