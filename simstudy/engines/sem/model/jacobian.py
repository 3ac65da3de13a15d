"""The derivatives of the packed moments by the parameters, in any basis of the items.

Derivation: docs/methods/sem.md, "Directions".
"""

import numpy as np

from simstudy.core import Floats
from simstudy.engines.sem.model.directions import Model
from simstudy.engines.sem.model.moments import Levels, Moments
from simstudy.engines.sem.model.structure import Structure
from simstudy.models.lavaan.ram import COVARIANCE, MEAN, PATH
from simstudy.numerics.compiled import compact_kernel, helper, helper_in_place
from simstudy.numerics.linalg.dense import identity


@helper_in_place
def vectors_in(model: Model, implied: Levels, f: int, basis: Floats, vectors: Floats) -> None:
    """Write fit f's vectors u and v as rows, each times `basis` and with its last entry behind."""
    p, (entries, length) = len(basis), model.support
    for x in range(len(vectors)):
        vector = model.vectors[x]
        (total, covariance, mean), b = implied[vector.level], vector.variable
        source = total if vector.kind == COVARIANCE else covariance
        for i in range(p):
            vectors[x, i] = 0.0
        vectors[x, p] = mean[f, b] if vector.kind == PATH else vector.kind == MEAN
        for e in range(length[x]):
            k = entries[x, e]
            if k < p:
                for i in range(p):
                    vectors[x, i] += basis[i, k] * source[f, k, b]


@helper
def blank_vectors(model: Model) -> Floats:
    return np.empty((len(model.vectors), model.absent.shape[1] + 1))


@helper_in_place
def fill_jacobian(
    model: Model, implied: Levels, f: int, basis: Floats, vectors: Floats, out: Floats
) -> None:
    """Write fit f's derivatives (columns, moments) of each T'VT and of T'mu; `basis` is T'.

    `vectors` is scratch, from `blank_vectors`.
    """
    p = len(basis)
    pairs = p * (p + 1) // 2
    vectors_in(model, implied, f, basis, vectors)
    for column in range(out.shape[0]):
        for moment in range(out.shape[1]):
            out[column, moment] = 0.0
    means = np.uint64(len(implied) * pairs)
    for cell in model.directions:
        u, v, column, pair = cell.u, cell.v, cell.column, np.uint64(cell.level * pairs)
        for i in range(np.uint64(p)):
            x, y = cell.weight * vectors[u, i], cell.weight * vectors[v, i]
            out[column, means + i] += x * vectors[v, p]
            for k in range(i + np.uint64(1) if cell.kind != MEAN else np.uint64(0)):
                out[column, pair] += x * vectors[v, k] + y * vectors[u, k]
                pair += np.uint64(1)


@compact_kernel
def jacobians(model: Model, implied: Levels) -> Floats:
    """Return each fit's derivatives (R, columns, moments) of the packed moments themselves."""
    p = model.absent.shape[1]
    moments = len(implied) * p * (p + 1) // 2 + p
    out = np.empty((len(implied[0].mean), len(model.places), moments))
    basis, vectors = identity(p), blank_vectors(model)
    for f in range(len(out)):
        fill_jacobian(model, implied, f, basis, vectors, out[f])
    return out


def packed_moments(structure: Structure, theta: Floats) -> Floats:
    """Return what whole `theta` implies for samples, all groups side by side: (R, moments)."""
    implied = structure.implied(theta, observable=True)
    return np.hstack([Moments.of(levels, len(structure.items)).packed() for levels in implied])


def moment_slopes(structure: Structure, theta: Floats) -> Floats:
    """Return the derivatives of those by the free parameters, (R, moments, free)."""
    parts = []
    for model, levels in zip(structure.models, structure.implied(theta, True), strict=True):
        own = jacobians(model, levels).swapaxes(1, 2)
        parts.append(np.zeros((*own.shape[:2], structure.free)))
        parts[-1][:, :, model.places] = own
    return np.hstack(parts)


def moment_units(structure: Structure, sds: Floats) -> Floats:
    """Return the moments' units, from the items' SDs in all groups, (R, groups * p)."""
    groups = np.split(sds, len(structure.labels), axis=1)
    levels = len(structure.layout.named)
    return np.hstack(
        [Moments(sd, (sd[:, :, None] * sd[:, None],) * levels).packed() for sd in groups]
    )
