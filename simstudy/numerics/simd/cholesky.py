"""Factor and invert eight symmetric matrices at once. Each has q cells in a row."""

from simstudy.numerics.compiled import helper_in_place
from simstudy.numerics.simd.lanes import Lanes, multiply_add, read, splat, sqrt, write


@helper_in_place
def factor_lanes(a: Lanes, q: int, rows: int) -> None:
    """Overwrite the lower triangle with L, where L L' = A, but with the inverse of its diagonal.

    Each of the `rows` past q, b', turns into (L^-1 b)'. A pivot that is not positive leaves all
    that follows it not finite.
    """
    inverse = splat(1.0)
    for j in range(q):
        for i in range(j, rows, 2):  # two rows at a time keep the processor busy
            other = min(i + 1, rows - 1)
            first, second = 0.0 - read(a, i * q + j), 0.0 - read(a, other * q + j)
            for k in range(j):
                entry = read(a, j * q + k)
                first = multiply_add(read(a, i * q + k), entry, first)
                second = multiply_add(read(a, other * q + k), entry, second)
            if i == j:
                inverse = 1.0 / sqrt(0.0 - first)
            write(a, other * q + j, (0.0 - second) * inverse)
            write(a, i * q + j, inverse if i == j else (0.0 - first) * inverse)


@helper_in_place
def invert_factored_lanes(a: Lanes, q: int) -> None:
    """Overwrite that factor with the whole inverse U U', by way of U = L'^-1 above the diagonal."""
    for i in range(q):
        for j in range(i):
            total = splat(0.0)
            for k in range(j, i):
                total = multiply_add(read(a, i * q + k), read(a, j * q + k), total)
            write(a, j * q + i, (0.0 - total) * read(a, i * q + i))
    for i in range(q):
        for j in range(i + 1):
            total = splat(0.0)
            for k in range(i, q):
                total = multiply_add(read(a, i * q + k), read(a, j * q + k), total)
            write(a, i * q + j, total)
    for i in range(q):
        for j in range(i):
            write(a, j * q + i, read(a, i * q + j))
