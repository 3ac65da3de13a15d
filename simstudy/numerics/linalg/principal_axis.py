"""The loadings of one common factor, from which factor models take their start values.

Both routines put the common variances on the diagonal, and take the first eigenvector.
`principal_axis` runs inside kernels, on covariances, and renews the diagonal at each of eight steps
of power iteration. `standardised_axis` takes two exact eigenvectors of the correlations, with which
weak or misspecified factors of time series end at a lower maximum less often.
"""

import math

import numpy as np

from simstudy.core import Floats
from simstudy.numerics.compiled import helper_in_place

SMALLEST = 0.05  # standardised loading, for any might be a marker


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


def standardised_axis(covariance: Floats) -> tuple[Floats, Floats]:
    """Return the loadings and the residual variances of one factor with variance 1."""
    variance = np.diagonal(covariance, axis1=-2, axis2=-1)
    sd, n = np.sqrt(variance), variance.shape[-1]
    reduced = covariance / (sd[..., :, None] * sd[..., None, :]) * (1 - np.eye(n))
    loadings = np.sqrt(np.abs(reduced).max(axis=-1).clip(0.05, 0.9)) if n > 1 else sd * 0 + 0.9
    for _ in range(2 if n > 1 else 0):
        reduced[..., range(n), range(n)] = loadings**2
        roots, vectors = np.linalg.eigh(reduced)
        loadings = (vectors[..., -1] * np.sqrt(roots[..., -1:])).clip(-0.95, 0.95)
    loadings = np.where(np.abs(loadings) < SMALLEST, SMALLEST, loadings)
    return loadings * np.sign(loadings[..., :1]) * sd, (1 - loadings**2) * variance
