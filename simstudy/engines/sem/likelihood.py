"""The two-level deviance F = -2 log L and its derivatives. Derivation: docs/sem.md, "Method".

Everything is taken in a basis T with T'WT = I and T'BT = diag(d), where W + n B is diagonal for
every n, with inverse a = 1 / (1 + n d). A change in the model is a change X = T'(dW)T,
Y = T'(dB)T and m = T'(d mu). Arrays over these moments have shape (p, 2p + 1), and their row i
is (X[i, :], Y[i, :], m[i]).
"""

import math

import numpy as np

from simstudy.core import Floats
from simstudy.engines.sem.ram import COVARIANCE, MEAN, PATH, Ram, implied
from simstudy.engines.sem.sample import Classes
from simstudy.numerics.compiled import helper, kernel
from simstudy.numerics.linalg import cholesky, diagonalise, inverse_transpose
from simstudy.numerics.newton import Query, largest

Implied = tuple[Floats, Floats, Floats]


@helper
def corner(matrix: Floats, rows: int, columns: int) -> Floats:
    out = np.empty((rows, columns))
    for i in range(rows):
        for k in range(columns):
            out[i, k] = matrix[i, k]
    return out


@helper
def common_basis(within: Implied, between: Implied, p: int) -> tuple[Floats, Floats, Floats, float]:
    """Return T', d, mu and ln|W|; the last is NaN unless W is positive definite."""
    root, d, mu = corner(within[1], p, p), np.empty(p), np.empty(p)
    if not cholesky(root) > 0:
        return root, d, mu, np.nan
    whiten = inverse_transpose(root)
    rotated = np.dot(whiten.T, np.dot(corner(between[1], p, p), whiten))
    basis, log_det = np.empty((p, p)), 0.0
    for i in range(p):
        log_det += 2 * math.log(root[i, i])
        mu[i] = within[2][i] + between[2][i]
        for k in range(p):
            basis[i, k] = whiten[k, i]
    diagonalise(rotated, basis)
    for i in range(p):
        d[i] = rotated[i, i]
    return basis, d, mu, log_det


@helper
def residuals(
    classes: Classes, r: int, basis: Floats, d: Floats, mu: Floats, log_det: float
) -> tuple[float, Floats, Floats, Floats]:
    """Return F and, for each class, a, the sum of sqrt(n) r and the sum of r r'.

    A cluster's residual is r = sqrt(n) a T'(its mean - mu). F is NaN outside its domain.
    """
    first, p = classes.offsets[r], len(d)
    number = classes.offsets[r + 1] - first
    a, linear, square = np.empty((number, p)), np.empty((number, p)), np.empty((number, p, p))
    shift, half = np.empty(p), np.empty((p, p))
    deviance = 0.0
    for s in range(number):
        n, count = classes.size[first + s], classes.number[first + s]
        deviance += count * (log_det + p * math.log(2 * math.pi))
        for i in range(p):
            if not 1 + n * d[i] > 0:
                return np.nan, a, linear, square
            a[s, i] = 1 / (1 + n * d[i])
            total = 0.0
            for k in range(p):
                total += basis[i, k] * (classes.centre[first + s, k] - mu[k])
            shift[i] = total
            linear[s, i] = count * n * a[s, i] * total
        np.dot(basis, classes.scatter[first + s], half)
        np.dot(half, basis.T, square[s])
        for i in range(p):
            for k in range(p):
                square[s, i, k] += count * n * shift[i] * shift[k]
            deviance += a[s, i] * square[s, i, i] - count * math.log(a[s, i])
            for k in range(p):
                square[s, i, k] *= a[s, i] * a[s, k]
    return deviance, a, linear, square


@helper
def moment_gradient(classes: Classes, r: int, a: Floats, linear: Floats, square: Floats) -> Floats:
    """Return dF over the moments: G_W = sum (diag(a) - r r'), G_B the same times n, and m's."""
    p = a.shape[1]
    gradient = np.zeros((p, 2 * p + 1))
    for s in range(len(a)):
        n, count = classes.size[classes.offsets[r] + s], classes.number[classes.offsets[r] + s]
        for i in range(p):
            for k in range(p):
                term = count * a[s, i] * (i == k) - square[s, i, k]
                gradient[i, k] += term
                gradient[i, p + k] += n * term
            gradient[i, 2 * p] -= 2 * linear[s, i]
    return gradient


@helper
def moment_hessian(
    classes: Classes, r: int, a: Floats, linear: Floats, square: Floats, exact: bool
) -> Floats:
    """Return the exact or the expected second derivatives over the moments, one block per row i.

    With V = X + n Y, a cluster adds 2 a_i (V[i, :] r + sqrt(n) m_i)^2 - sum_k a_i a_k V[i, k]^2.
    """
    number, p = a.shape
    weights, terms = np.empty((3 * p, number)), np.zeros((number, p * p + 2 * p + 1))
    for s in range(number):
        n, count = classes.size[classes.offsets[r] + s], classes.number[classes.offsets[r] + s]
        for i in range(p):
            weights[i, s], weights[p + i, s] = a[s, i], a[s, i] * n
            weights[2 * p + i, s] = a[s, i] * n * n
            if exact:
                for k in range(p):
                    terms[s, i * p + k] = 2 * square[s, i, k]
                terms[s, p * p + i] = 2 * linear[s, i]
            terms[s, i * p + i] += count * a[s, i] * (-1 if exact else 1)
        terms[s, -1] = 2 * count
    sums = np.dot(weights, terms)  # row power * p + i: the sum over classes of n^power a_i terms
    blocks = np.empty((p, 2 * p + 1, 2 * p + 1))
    for i in range(p):
        blocks[i, 2 * p, 2 * p] = sums[p + i, -1]
        for left in range(2):
            for k in range(p):
                row = left * p + k
                blocks[i, row, 2 * p] = blocks[i, 2 * p, row] = sums[left * p + i, p * p + k]
                for right in range(2):
                    for m in range(p):
                        blocks[i, row, right * p + m] = sums[(left + right) * p + i, k * p + m]
    return blocks


@helper
def add_directions(
    ram: Ram, level: int, model: Implied, basis: Floats, jacobian: Floats
) -> tuple[Floats, Floats]:
    """Add one level's derivatives of the moments to `jacobian` (p, 2p + 1, q); return K and C.

    K[v] and C[v] are variable v's total effects on, and covariances with, the rotated items. A
    path to a from b changes the level's matrix by K[a] C[b]' + C[b] K[a]', and a covariance by
    K[a] K[b]' + K[b] K[a]'.
    """
    total, covariance, mean = model
    p = len(basis)
    effect = np.dot(corner(total, p, ram.size).T, basis.T)
    shared = np.dot(corner(covariance, p, ram.size).T, basis.T)
    for cell in ram.cells:
        a, b, column = cell.a, cell.b, cell.parameter
        if column < 0:
            break
        if cell.kind != COVARIANCE:
            for i in range(p):
                jacobian[i, 2 * p, column] += effect[a, i] * (mean[b] if cell.kind == PATH else 1)
        if cell.kind != MEAN:
            other = shared if cell.kind == PATH else effect
            weight = 0.5 if a == b else 1.0
            for i in range(p):
                x, y = weight * effect[a, i], weight * other[b, i]
                for k in range(p):
                    jacobian[i, level * p + k, column] += x * other[b, k] + y * effect[a, k]
    return effect, shared


@helper
def add_curvature(
    ram: Ram,
    level: int,
    model: Implied,
    vectors: tuple[Floats, Floats],
    gradient: Floats,
    hessian: Floats,
) -> None:
    """Add one level's second derivatives of the moments, contracted with dF, to `hessian`.

    They vanish unless one of the two cells is a path.
    """
    total, covariance, mean = model
    effect, shared = vectors
    p, size = len(gradient), ram.size
    g = np.empty((p, p))
    for i in range(p):
        for k in range(p):
            g[i, k] = 2 * gradient[i, level * p + k]
    half = np.dot(effect, g)
    by_covariance, by_path = np.dot(half, effect.T), np.dot(half, shared.T)  # dF/dS and dF/dA
    by_mean = np.zeros(size)
    for a in range(size):
        for i in range(p):
            by_mean[a] += effect[a, i] * gradient[i, 2 * p]
        for b in range(size):
            by_path[a, b] += by_mean[a] * mean[b]
    for path in ram.cells:
        if path.parameter < 0 or path.kind != PATH:
            break
        a, b, row = path.a, path.b, np.uint64(path.parameter)
        for cell in ram.cells:
            c, d, column = cell.a, cell.b, np.uint64(cell.parameter)
            if cell.parameter < 0:
                break
            if cell.kind == PATH:  # such a pair comes up twice
                term = total[b, c] * by_path[a, d] + 0.5 * covariance[b, d] * by_covariance[a, c]
            elif cell.kind == COVARIANCE:
                term = total[b, c] * by_covariance[a, d]
                term += total[b, d] * by_covariance[a, c] * (c != d)
            else:
                term = total[b, c] * by_mean[a]
            hessian[row, column] += term
            hessian[column, row] += term


@kernel
def evaluate(within: Ram, between: Ram, classes: Classes, sets: np.ndarray, query: Query) -> None:
    """Answer the optimiser's query. Fit f is to data set sets[f]."""
    p, q = classes.centre.shape[1], query.point.shape[1]
    moments = p * (2 * p + 1)
    weighted = np.empty((p, 2 * p + 1, q))
    for f in query.active:
        r, hessian = sets[f], query.hessian[f]
        first, second = implied(within, query.point[f]), implied(between, query.point[f])
        basis, d, mu, log_det = common_basis(first, second, p)
        if math.isnan(log_det):
            query.value[f] = np.nan
            continue
        query.value[f], a, linear, square = residuals(classes, r, basis, d, mu, log_det)
        if math.isnan(query.value[f]):
            continue
        # W + n B can turn singular at no cost if the largest clusters are too few to span it.
        few = classes.number[classes.offsets[r + 1] - 1] <= p
        query.doomed[f] = a[-1, largest(a[-1])] > (1e3 if few else 1e9)

        jacobian = np.zeros((p, 2 * p + 1, q))
        first_vectors = add_directions(within, 0, first, basis, jacobian)
        second_vectors = add_directions(between, 1, second, basis, jacobian)
        gradient = moment_gradient(classes, r, a, linear, square)
        blocks = moment_hessian(classes, r, a, linear, square, query.exact[f])
        for i in range(p):
            np.dot(blocks[i], jacobian[i], weighted[i])
        flat = jacobian.reshape(moments, q)
        np.dot(gradient.reshape(moments), flat, query.gradient[f])
        np.dot(flat.T, weighted.reshape(moments, q), hessian)
        if query.exact[f]:
            add_curvature(within, 0, first, first_vectors, gradient, hessian)
            add_curvature(between, 1, second, second_vectors, gradient, hessian)
