"""One data set's deviance about one fit's moments, in a basis where W = I and B is diagonal.

Gradients are by that basis's free moments, and stand in the columns of a padded matrix.
Derivation: docs/methods/sem.md, "Scores" and "Few holes".
"""

from typing import NamedTuple

import numpy as np

from simstudy.core import Floats
from simstudy.engines.sem.objectives.missing.conditional import given_data
from simstudy.engines.sem.objectives.missing.curvature import (
    Curvature,
    Packing,
    curvature_of,
)
from simstudy.engines.sem.objectives.missing.fiml import DOOMED
from simstudy.engines.sem.objectives.missing.imputation import Imputed, inverses_at
from simstudy.engines.sem.objectives.normal_scores import common_basis
from simstudy.numerics.compiled import helper
from simstudy.numerics.simd import lanes, padded
from simstudy.numerics.simd.lanes import WIDTH


class Expansion(NamedTuple):
    curvature: Curvature
    basis: Floats  # T'
    spectrum: Floats  # d
    regular: bool  # whether the covariances of complete data are far enough from singular


@helper
def expansion_at(at: Imputed, f: int, packing: Packing, exact: np.bool_) -> Expansion:
    p = at.mean.shape[1]
    basis, spectrum = common_basis(at.within[f], at.between[f], p, at.varying)
    sizes, inverses, _ = inverses_at(at, f)
    regular = not np.isnan(at.rest[f])
    precisions = np.zeros((len(sizes), p))
    width = padded.padded(p + 1)
    columns = padded.zeros(len(sizes) * p, width).reshape(len(sizes), p, width)
    for s, n in enumerate(sizes):
        for k in range(p if s else at.varying):
            variance = (k < at.varying) + n * spectrum[k]
            regular &= variance > 1 / DOOMED
            precisions[s, k] = 1 / variance
            for i in range(p):
                columns[s, i, k] = precisions[s, k] * basis[k, i]
    given = given_data(at.holes, at.sets[f], sizes, inverses, columns, at.mean[f])
    number = at.classes.number[at.classes.offsets[f] :]
    curvature = curvature_of(bool(exact), packing, given, sizes, number, precisions)
    return Expansion(curvature, basis, spectrum, regular)


@helper
def class_gradients(at: Imputed, f: int, curvature: Curvature) -> Floats:
    """Return each class's G, bordered by half its dF / d mu."""
    columns, p = curvature.given.columns, curvature.precisions.shape[1]
    count, _, width = columns.shape
    out = padded.zeros(count * (p + 1), width).reshape(count, p + 1, width)
    half, gap = padded.zeros(p, width), padded.zeros(1, width)[0]
    for s in range(count):
        own = at.classes.offsets[f] + s
        lanes.clear(half)
        lanes.clear(gap)
        padded.add_matrix_product(half, 1.0, at.classes.scatter[own], columns[s])
        padded.add_matrix_product(out[s, :p], -1.0, columns[s].T, half)
        for i in range(p):
            padded.add(gap, at.classes.centre[own, i] - at.mean[f, i], columns[s, i])
        padded.assign(out[s, p], -at.classes.number[own] * at.classes.size[own], gap)
        for i in range(p):
            padded.add(out[s, i], gap[i], out[s, p])
            out[s, i, p] = out[s, p, i]
            out[s, i, i] += at.classes.number[own] * curvature.precisions[s, i]
    return out


@helper
def gradient_of(by_class: Floats, sizes: Floats, packing: Packing) -> Floats:
    """Return dF."""
    out = padded.zeros(len(packing.cell), WIDTH)
    for c, level in enumerate(packing.level):
        i, k = packing.one[c], packing.two[c]
        for s in range(len(by_class)):
            if level < 0:
                out[c, 0] += 2 * by_class[s, -1, i]
            else:
                out[c, 0] += by_class[s, i, k] * (1 + (i != k)) * (sizes[s] if level else 1.0)
    return out


@helper
def rows_of(by_class: Floats, sizes: Floats, precisions: Floats) -> Floats:
    """Return what the exact Hessian of two complete levels has beside P, as `times` takes it."""
    count, p = precisions.shape
    weights = np.empty((3 * p, count))
    for i in range(3 * p):
        for s in range(count):
            weights[i, s] = precisions[s, i % p] * sizes[s] ** (i // p)
    out = padded.zeros(3 * p, by_class[0].size)
    padded.add_matrix_product(out, -2.0, weights, by_class.reshape(count, out.shape[1]))
    return out.reshape(3 * p, p + 1, by_class.shape[2])
