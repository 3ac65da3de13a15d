"""Linear algebra for a small matrix of each fit, with the fits' axis first."""

import math

import numpy as np

from simstudy.core import Bools, Floats


def diagonal(matrices: Floats) -> Floats:
    return np.diagonal(matrices, axis1=-2, axis2=-1).copy()


def correlations(matrices: Floats) -> Floats:
    """Return correlation matrices, NaN where a variance is not positive."""
    variance = diagonal(matrices)
    sd = np.sqrt(np.where((variance > 0) & (variance < np.inf), variance, np.nan))
    return matrices / (sd[:, :, None] * sd[:, None, :])


def all_have_roots(matrices: Floats) -> bool:
    """Say whether every one has a Cholesky factor."""
    try:
        return bool(np.isfinite(np.linalg.cholesky(matrices)).all())
    except np.linalg.LinAlgError:
        return False


def is_definite(matrices: Floats) -> Bools:
    if not matrices.shape[1]:
        return np.ones(len(matrices), bool)
    scaled = np.nan_to_num(correlations(matrices))
    if all_have_roots(scaled - 1e-9 * np.eye(scaled.shape[1])):  # a quicker proof, by a wide margin
        return np.ones(len(matrices), bool)
    return np.linalg.eigvalsh(scaled)[:, 0] > 1e-11


def _units(hessians: Floats) -> Floats:
    """Return those that give each matrix a unit diagonal, and 0 for what has no curvature."""
    curvature = diagonal(hessians)
    return 1 / np.sqrt(np.where(curvature > 0, curvature, np.inf))


def _scaled(hessians: Floats) -> tuple[Floats, Floats]:
    """Return units, and the matrices in them with a little added to their unit diagonals."""
    scale = _units(hessians)[..., None]
    return scale, hessians * (scale * scale.mT) + 1e-12 * np.eye(hessians.shape[-1])


def inverse(hessians: Floats) -> Floats:
    """Invert semidefinite matrices. What has no curvature gets a large but finite variance."""
    scale, scaled = _scaled(hessians)
    return np.linalg.inv(scaled) * (scale * scale.mT)


def solved(hessians: Floats, sides: Floats) -> Floats:
    """Return the products of their `inverse` and `sides` (R, q, k)."""
    scale, scaled = _scaled(hessians)
    return scale * np.linalg.solve(scaled, scale * sides)


def inverse_forms(hessian: Floats, vectors: Floats) -> Floats:
    """Return v' H^-1 v for each row v and one semidefinite H.

    Its diagonal rises by little more than rounding, since nearly collinear items leave it tiny
    eigenvalues that count.
    """
    from scipy.linalg import blas, lapack

    scale = _units(hessian)
    scaled = hessian * scale
    scaled *= scale[:, None]
    scaled.flat[:: len(scale) + 1] += 1e-15
    root, failed = lapack.dpotrf(scaled.T, lower=True, clean=False, overwrite_a=True)
    if failed:  # singular, and rounded to below zero
        return quadratic(vectors, inverse(hessian))
    return (blas.dtrsm(1.0, root, (vectors * scale).T, lower=True) ** 2).sum(axis=0)


def totals(arrays: Floats) -> Floats:
    """Return the sum of each fit's entries, in an order that is the same in any batch."""
    shape = len(arrays), math.prod(arrays.shape[1:])
    return np.ascontiguousarray(arrays).reshape(shape).sum(axis=1)


def quadratic(vectors: Floats, matrices: Floats) -> Floats:
    return (vectors[..., None, :] @ matrices @ vectors[..., None])[..., 0, 0]


def trace_of(first: Floats, second: Floats) -> Floats:
    """Return the trace of each product of symmetric matrices."""
    shape = len(first), first.shape[1] ** 2
    return np.vecdot(*(np.ascontiguousarray(own).reshape(shape) for own in (first, second)))


def least_squares(effects: Floats, targets: Floats, units: Floats) -> Floats:
    """Return x such that effects (R, n, k) times x is near `targets` (R, n, m), in `units`."""
    weighted = effects / units[:, :, None]
    length = np.sqrt((weighted * weighted).sum(axis=1, keepdims=True)) + 1e-300
    left = np.ascontiguousarray((weighted / length).swapaxes(1, 2))
    products = left @ left.swapaxes(1, 2) + 1e-14 * np.eye(effects.shape[2])
    return np.linalg.solve(products, left @ (targets / units[:, :, None])) / length.swapaxes(1, 2)
