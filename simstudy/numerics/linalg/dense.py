"""Linear algebra for the small matrices inside kernels. Nothing here raises."""

import math

import numpy as np

from simstudy.core import Floats
from simstudy.numerics.compiled import helper, helper_in_place, kernel


@helper
def identity(n: int) -> Floats:
    out = np.zeros((n, n))
    for i in range(n):
        out[i, i] = 1.0
    return out


@helper_in_place
def cholesky(a: Floats) -> float:
    """Overwrite the lower triangle of `a` with L, where L L' = a; return the least pivot.

    A result that is not positive means that `a` is not positive definite.
    """
    least = np.inf
    for j in range(len(a)):
        pivot = a[j, j]
        for k in range(j):
            pivot -= a[j, k] * a[j, k]
        if not pivot > 0:
            return 0.0
        least = min(least, pivot)
        a[j, j] = math.sqrt(pivot)
        inverse = 1 / a[j, j]
        for i in range(j + 1, len(a)):
            total = a[i, j]
            for k in range(j):
                total -= a[i, k] * a[j, k]
            a[i, j] = total * inverse
    return float(least)


@helper_in_place
def _add_row(weight: float, source: Floats, target: Floats, first: int, last: int) -> None:
    for k in range(np.uint64(first), np.uint64(last)):
        target[k] += weight * source[k]


@helper_in_place
def invert_cholesky(root: Floats, out: Floats) -> None:
    """Write (L L')^-1 = X'X to `out`, where X is the inverse of the lower triangle L of `root`."""
    n = len(root)
    for i in range(n):
        inverse = 1 / root[i, i]
        for k in range(i):
            out[i, k] = 0.0
            _add_row(-root[i, k] * inverse, out[k], out[i], 0, k + 1)
        out[i, i] = inverse
    for i in range(n):
        own = out[i, i]
        for k in range(i + 1):
            out[i, k] *= own
        for k in range(i + 1, n):
            _add_row(out[k, i], out[k], out[i], 0, i + 1)
        for k in range(i):
            out[k, i] = out[i, k]


@helper_in_place
def cholesky_semidefinite(a: Floats) -> None:
    """Overwrite the lower triangle of `a` with L. A dependent variable gets a zero column."""
    for j in range(len(a)):
        whole = a[j, j]
        for i in range(j, len(a)):
            rest = a[i, j]
            for k in range(j):
                rest -= a[i, k] * a[j, k]
            if i == j:
                a[j, j] = math.sqrt(rest) if rest > 1e-13 * whole else 0.0
            else:
                a[i, j] = rest / a[j, j] if a[j, j] else 0.0


@helper_in_place
def solve_cholesky(root: Floats, b: Floats) -> None:
    """Overwrite `b` with x, where L L' x = b and L is the lower triangle of `root`."""
    for i in range(len(b)):
        total = b[i]
        for k in range(i):
            total -= root[i, k] * b[k]
        b[i] = total / root[i, i]
    for i in range(len(b) - 1, -1, -1):
        x = b[i] / root[i, i]
        b[i] = x
        for k in range(i):
            b[k] -= root[i, k] * x


@helper_in_place
def invert_transposed(root: Floats, out: Floats) -> None:
    """Write U, the transposed inverse of the lower triangle L of `root`: U U' = (L L')^-1.

    `out` must hold zeros below its diagonal.
    """
    for i in range(len(root)):
        inverse = 1 / root[i, i]
        out[i, i] = inverse
        for j in range(i):
            total = 0.0
            for k in range(j, i):
                total -= root[i, k] * out[j, k]
            out[j, i] = total * inverse


@helper
def inverse_transpose(root: Floats) -> Floats:
    out = np.zeros((len(root), len(root)))
    invert_transposed(root, out)
    return out


@kernel
def solve_triangular(roots: Floats, matrices: Floats) -> Floats:
    """Return each root's inverse times its matrix (R, n, n). Both are upper triangular."""
    out = np.zeros(matrices.shape)
    for r in range(len(roots)):
        for j in range(roots.shape[1]):
            for i in range(j, -1, -1):
                rest = matrices[r, i, j]
                for k in range(i + 1, j + 1):
                    rest -= roots[r, i, k] * out[r, k, j]
                out[r, i, j] = rest / roots[r, i, i]
    return out


@helper_in_place
def diagonalise(a: Floats, vectors: Floats) -> None:
    """Rotate the symmetric `a` to the diagonal of its eigenvalues (Jacobi's method).

    The rows of `vectors` are rotated alike: from the identity, they become the eigenvectors.
    """
    n = len(a)
    size = 0.0
    for i in range(n):
        for j in range(n):
            size += a[i, j] * a[i, j]
    for _ in range(50):
        rotated = False
        for i in range(n):
            for j in range(i):
                off = a[i, j]
                if not off * off > 1e-28 * size:
                    continue
                rotated = True
                gap = 0.5 * (a[i, i] - a[j, j])
                tangent = off / (gap + math.copysign(math.sqrt(gap * gap + off * off), gap))
                cosine = 1 / math.sqrt(1 + tangent * tangent)
                sine = tangent * cosine
                first, second = a[i, i] + tangent * off, a[j, j] - tangent * off
                for k in range(n):
                    x, y = a[i, k], a[j, k]
                    a[i, k] = a[k, i] = cosine * x + sine * y
                    a[j, k] = a[k, j] = cosine * y - sine * x
                    x, y = vectors[i, k], vectors[j, k]
                    vectors[i, k], vectors[j, k] = cosine * x + sine * y, cosine * y - sine * x
                a[i, i], a[j, j], a[i, j], a[j, i] = first, second, 0.0, 0.0
        if not rotated:
            return


@helper
def is_semidefinite(a: Floats) -> bool:
    """Say whether the symmetric `a` has no eigenvalue below zero, up to rounding."""
    n = len(a)
    padded = a.copy()
    for i in range(n):
        padded[i, i] += 1e-9 * abs(a[i, i]) + 1e-150
    return cholesky(padded) > 0
