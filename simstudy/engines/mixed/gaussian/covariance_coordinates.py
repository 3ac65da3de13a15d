"""Coordinates for a semidefinite matrix, P = B L D L' B'.

B is an orthogonal basis that each fit chooses, L is unit lower triangular and D is diagonal. The
coordinates are L's entries and ln(1 + D) >= 0. Unlike a Cholesky factor's diagonal, D enters
linearly, so the gradient does not vanish at zero and tells whether the bound truly binds.
Derivation: docs/methods/mixed.md, "Coordinates".
"""

import math

import numpy as np

from simstudy.core import Bools, Floats, Ints
from simstudy.engines.mixed.model.structure import Structure
from simstudy.numerics.compiled import helper, helper_in_place

NEGLIGIBLE = 1e-40
FURTHEST = 27.0  # beyond this coordinate, rounding swamps the residual variance


@helper_in_place
def fill_directions(
    theta: Floats, basis: Floats, pairs: Ints, factor: Floats, directions: Floats, sizes: Floats
) -> None:
    """Write F, where P = F F', the direction that each coordinate moves, and D."""
    q = len(basis)
    for a in range(len(pairs)):
        i, j = pairs[a, 0], pairs[a, 1]
        if i == j:
            sizes[j] = math.expm1(theta[a]) if theta[a] < FURTHEST else math.nan
        for k in range(q):
            directions[a, k] = basis[k, i]
            if i != j:  # a column's diagonal entry comes first
                directions[a - i + j, k] += theta[a] * basis[k, i]
    for a in range(len(pairs)):
        j = pairs[a, 1]
        for k in range(q if pairs[a, 0] == j else 0):
            factor[k, j] = directions[a, k] * math.sqrt(sizes[j])


@helper
def unfold(theta: Floats, basis: Floats, pairs: Ints, factor: Floats) -> tuple[Floats, Floats]:
    """Write F; return the directions and D."""
    directions = np.empty((len(pairs), len(basis)))
    sizes = np.empty(len(basis))
    fill_directions(theta, basis, pairs, factor, directions, sizes)
    return directions, sizes


@helper
def invertible(
    theta: Floats, basis: Floats, pairs: Ints, directions: Floats, sizes: Floats
) -> tuple[Floats, Floats]:
    """Return F and F^-T, with a negligible variance in place of none."""
    factor, cofactor = np.empty(basis.shape), basis.copy()
    for a in range(len(pairs)):
        i, j = pairs[a, 0], pairs[a, 1]
        root = math.sqrt(sizes[j] + NEGLIGIBLE)
        for k in range(len(basis)):
            if i == j:
                factor[k, j], cofactor[k, j] = directions[a, k] * root, cofactor[k, j] / root
            else:
                cofactor[k, i] -= theta[a] * cofactor[k, j] * root
    return factor, cofactor


@helper_in_place
def fill_jacobian(directions: Floats, sizes: Floats, pairs: Ints, jacobian: Floats) -> None:
    """Write the derivative of each entry of P by each coordinate."""
    for t in range(len(pairs)):
        i, j = pairs[t, 0], pairs[t, 1]
        x, y = directions[t], directions[t - i + j]  # a column's diagonal entry comes first
        weight = (1 + sizes[j]) / 2 if i == j else sizes[j]
        for a in range(len(pairs)):
            k, n = pairs[a, 0], pairs[a, 1]
            jacobian[a, t] = weight * (x[k] * y[n] + y[k] * x[n])


@helper_in_place
def add_curvature(
    directions: Floats, sizes: Floats, pairs: Ints, gradient: Floats, exact: bool, hessian: Floats
) -> None:
    """Add the coordinates' own curvature, and hold still those that move nothing."""
    for t in range(len(pairs)):
        j = pairs[t, 1]
        if sizes[j] == 0 and pairs[t, 0] != j:
            hessian[t, t] = 1.0
            continue
        for s in range(t - pairs[t, 0] + j, t + 1 if exact else 0):
            x = directions[t]
            y = directions[s]
            total = 0.0
            for a in range(len(pairs)):
                k, n = pairs[a, 0], pairs[a, 1]
                total += gradient[a] * (x[k] * y[n] + y[k] * x[n])
            total *= (1 + sizes[j]) / (1 + (s == t)) if pairs[s, 0] == j else sizes[j]
            hessian[t, s] += total
            hessian[s, t] = hessian[t, s]


def symmetric(structure: Structure, entries: Floats, off_diagonal: float = 1.0) -> Floats:
    """Return the matrices (R, Q, Q) that have these entries (R, A)."""
    (i, j), q = structure.plan.pairs.T, len(structure.slots)
    out = np.zeros((len(entries), q, q))
    out[:, i, j] = out[:, j, i] = entries * np.where(i == j, 1, off_diagonal)
    return out


def centred_on(
    structure: Structure, matrix: Floats, gradient: Floats, least: float = 0.0
) -> tuple[Floats, Floats]:
    """Return a basis and coordinates for the semidefinite matrix nearest to each `matrix`.

    The basis holds its eigenvectors, the largest first. Those without variance are turned so that
    the deviance falls most steeply along the first of them.
    """
    basis, sizes = np.zeros(matrix.shape), np.zeros(matrix.shape[:2])
    slopes = symmetric(structure, gradient, 0.5)
    for block in structure.blocks:
        own = matrix[:, block, block]
        if block.stop - block.start == 1:
            basis[:, block, block], sizes[:, block] = 1, own[:, 0]
            continue
        values, vectors = np.linalg.eigh(own)
        empty = values <= 1e-12 * np.maximum(values[:, -1:], 1)
        if (several := empty[:, 1]).any():
            turn, null = vectors[several], empty[several]
            slope = turn.mT @ slopes[several][:, block, block] @ turn
            slope *= null[:, :, None] & null[:, None, :]
            slope /= 2 * len(null.T) * np.abs(slope).max(axis=(1, 2), keepdims=True) + 1e-300
            order = np.where(null, -1.0, 1 + np.arange(len(null.T)))
            vectors[several] = (
                turn @ np.linalg.eigh(order[:, None] * np.eye(len(null.T)) - slope)[1]
            )
        basis[:, block, block] = vectors[:, :, ::-1]
        sizes[:, block] = np.where(empty, least, values)[:, ::-1]
    i, j = structure.plan.pairs.T
    return basis, np.where(i == j, np.log1p(np.clip(sizes[:, j], 0, 1e10)), 0.0)


def covers_cone(structure: Structure, theta: Floats, basis: Floats, gradient: Floats) -> Bools:
    """Say whether a minimum over these coordinates is one over all semidefinite matrices.

    The zeros of D must come last, or some directions lack a coordinate; and the gradient must be
    semidefinite in the whole space that they span, not only along its axes.
    """
    empty = theta[:, structure.is_variance] == 0
    good = np.ones(len(theta), bool)
    for block in (block for block in structure.blocks if block.stop - block.start > 1):
        null = empty[:, block]
        good &= ~(null[:, :-1] & ~null[:, 1:]).any(axis=1)
        if (several := good & null[:, -2]).any():
            turn, null = basis[several][:, block, block], null[several]
            slope = turn.mT @ symmetric(structure, gradient[several], 0.5)[:, block, block] @ turn
            slope *= null[:, :, None] & null[:, None, :]
            good[several] = np.linalg.eigvalsh(slope)[:, 0] > -1e-4
    return good
