"""What the holes take from a model's Hessian of imputed statistics, which makes it exact.

The forms of `conditional` are linear in the moments. A model's direction u v' + v u' gives them
its slopes through the products of u and v with the columns of Q and A.
Derivation: docs/methods/sem.md, "Few holes".
"""

from typing import NamedTuple

import numpy as np

from simstudy.core import Floats, Ints
from simstudy.engines.sem.model.directions import Model
from simstudy.engines.sem.model.jacobian import blank_vectors, vectors_in
from simstudy.engines.sem.model.moments import Levels
from simstudy.engines.sem.objectives.missing.conditional import Given, given_data, link, weigh
from simstudy.engines.sem.objectives.missing.imputation import Imputed, inverses_at
from simstudy.numerics.compiled import compact_kernel, helper, helper_in_place, helper_inlined
from simstudy.numerics.linalg.dense import identity
from simstudy.numerics.simd import lanes, padded
from simstudy.numerics.simd.lanes import WIDTH

TOGETHER = 48  # forms whose products are summed at once


class Slopes(NamedTuple):
    """Forms by the model's parameters, one in each row."""

    forms: Floats  # of one cluster
    half: Floats
    plain: Floats  # those that wait to be multiplied
    weighted: Floats  # (cells, forms, WIDTH): the same weighted, in strips of eight parameters


@compact_kernel
def take_lost(
    model: Model, implied: Levels, at: Imputed, rows: Ints, fits: Ints, out: Floats
) -> None:
    """Correct the Hessians `out` of fits[rows]. `implied` and `at` have one row a fit."""
    p, q = at.mean.shape[1], len(model.places)
    unit = identity(p)
    width = padded.padded(len(model.vectors))
    by_rows, vectors = blank_vectors(model), padded.zeros(p + 1, width)
    for i in rows:
        if np.isnan(at.rest[i]):
            continue
        vectors_in(model, implied, i, unit, by_rows)
        for x in range(len(by_rows)):
            for k in range(p + 1):
                vectors[k, x] = by_rows[x, k]
        sizes, inverses, _ = inverses_at(at, i)
        columns = padded.zeros(len(sizes) * p, width).reshape(len(sizes), p, width)
        for s in range(len(sizes)):
            padded.add_matrix_product(columns[s], 1.0, inverses[s], vectors[:p])
        given = given_data(at.holes, at.sets[i], sizes, inverses, columns, at.mean[i])
        lost = _lost(model.directions, given, vectors[p], q)
        _subtract(lost, model.places, out[fits[i]])


@helper_in_place
def _subtract(lower: Floats, places: Ints, out: Floats) -> None:
    for a in range(np.uint64(len(places))):
        for b in range(a + np.uint64(1)):
            lost = lower[b // np.uint64(WIDTH), a, b % np.uint64(WIDTH)]
            row, column = np.uint64(places[a]), np.uint64(places[b])
            out[row, column] = out[column, row] = out[row, column] - lost


@helper
def _lost(directions: np.ndarray, given: Given, constants: Floats, q: int) -> Floats:
    """Return the lower triangle of the sum of 2 l'C l + tr(K C K C), in strips."""
    most = given.covariance.shape[1] * (given.covariance.shape[1] + 1)
    width = padded.padded(q)
    slopes = Slopes(
        padded.zeros(most, width),
        padded.zeros(most, width),
        padded.zeros(most + TOGETHER, width),
        padded.zeros(most + TOGETHER, width).reshape(width // WIDTH, most + TOGETHER, WIDTH),
    )
    out = padded.zeros(q, width).reshape(width // WIDTH, q, WIDTH)
    _add_clusters(directions, given, constants, slopes, out)
    return out


@helper_in_place
def _add_clusters(
    directions: np.ndarray, given: Given, constants: Floats, slopes: Slopes, out: Floats
) -> None:
    waiting = 0
    for j in range(len(given.size)):
        waiting = _add_cluster(directions, given, j, constants, slopes, waiting)
        if waiting >= TOGETHER or j == len(given.size) - 1:
            for strip in range(len(out)):
                plain, weighted = slopes.plain.T[strip * WIDTH :], slopes.weighted[strip, :waiting]
                padded.add_matrix_product(out[strip, strip * WIDTH :], 1.0, plain, weighted)
            waiting = 0


@helper_inlined
def _add_cluster(
    directions: np.ndarray, given: Given, j: int, constants: Floats, slopes: Slopes, waiting: int
) -> int:
    """Put a cluster's distinct forms behind those that are `waiting`, and count all."""
    first = given.bounds[j]
    count = given.bounds[j + 1] - first
    s, n, forms = given.size_class[j], given.size[j], slopes.forms
    row = waiting
    for a in range(count):
        column = given.columns[0, given.item[first + a]]
        pulled = given.columns[s, given.item[first + a]]
        for b in range(a + 1):
            other, out = given.item[first + b], slopes.plain[row]
            inside, outside = given.columns[0, other], given.columns[s, other]
            weight = link(given, j, first + a, first + b)
            _fill(directions, (column, inside, pulled, outside), weight, 1 / n, n, out)
            padded.assign(forms[a * (count + 1) + b], 1.0, out)
            padded.assign(forms[b * (count + 1) + a], 1.0, out)
            row += 1
        out = slopes.plain[row]
        vectors = column, given.deviation[first + a], pulled, given.residual[j]
        _fill(directions, vectors, 1.0, 1.0, n, out)
        for cell in directions:
            out[cell.column] += cell.weight * pulled[cell.u] * constants[cell.v]
        padded.assign(forms[a * (count + 1) + count], 1.0, out)
        row += 1
    weigh(given, j, forms, slopes.half)
    for a in range(count):
        for b in range(a + 2):
            form = forms[a * (count + 1) + (b if b <= a else count)]
            for strip in range(len(slopes.weighted)):
                weighted = (2.0 if b < a else 1.0) * lanes.read(form, strip)
                lanes.write(slopes.weighted, strip * len(slopes.plain) + waiting, weighted)
            waiting += 1
    return waiting


@helper_inlined
def _fill(
    directions: np.ndarray,
    vectors: tuple[Floats, Floats, Floats, Floats],
    within: float,
    between: float,
    n: float,
    out: Floats,
) -> None:
    """Write the slopes of `within` column'X inside + `between` pulled'(X + n Y) outside."""
    column, inside, pulled, outside = vectors
    lanes.clear(out)
    for cell in directions:
        u, v = cell.u, cell.v
        slope = between * (pulled[u] * outside[v] + pulled[v] * outside[u])
        if cell.level:
            slope *= n
        else:
            slope += within * (column[u] * inside[v] + column[v] * inside[u])
        out[cell.column] += cell.weight * slope
