"""The loadings of one common factor, from which factor models take their start values."""

import math

from simstudy.core import Floats
from simstudy.numerics.compiled import helper_in_place


@helper_in_place
def principal_axis(matrix: Floats, floor: float, axis: Floats, product: Floats) -> None:
    """Write v to `axis`, such that v v' is close to `matrix` off its diagonal, by power iteration.

    `product` is room for as many numbers.
    """
    k = len(matrix)
    best, most = 0, -1.0
    for i in range(k):
        reach = 0.0
        for j in range(k):
            reach += abs(matrix[i, j]) * (i != j)
        if reach > most:
            best, most = i, reach
    for i in range(k):
        axis[i] = math.copysign(
            math.sqrt(0.5 * max(matrix[i, i], floor)), matrix[i, best] + (i == best)
        )
    for _ in range(8):
        length = value = 0.0
        for i in range(k):
            # The diagonal is the common variance so far, which cannot exceed the whole.
            product[i] = min(axis[i] ** 2, max(matrix[i, i], floor)) * axis[i]
            for j in range(k):
                product[i] += matrix[i, j] * axis[j] * (i != j)
            length += product[i] ** 2
            value += product[i] * axis[i]
        if not (length > 0 and value > 0):
            break
        norm = 0.0
        for i in range(k):
            norm += axis[i] ** 2
        gain = math.sqrt(max(value / norm, floor) / length)
        for i in range(k):
            axis[i] = gain * product[i]
