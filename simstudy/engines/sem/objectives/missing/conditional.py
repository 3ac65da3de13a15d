"""The distribution of one data set's holes given its values, and the variance that they give dF.

For changes X of W, Y of B and m of mu, each two holes a and b of a cluster of n have the form

    K[a, b] = link[a, b] Q[a] X Q[b] + A[a] (X + n Y) A[b] / n,

where Q = W^-1, A = (W + n B)^-1, and link is 1 within a row, less 1 / n. Each hole also has

    l[a] = Q[a] X deviation[a] + A[a] ((X + n Y) residual + m).

With the holes' covariance C, they take 2 l'C l + tr(K C K C) from the Hessian of imputed
statistics. Derivation: docs/methods/sem.md, "Few holes".
"""

from typing import NamedTuple

import numpy as np

from simstudy.core import Floats, Ints
from simstudy.engines.sem.observed.holes import Holes
from simstudy.numerics.compiled import helper, helper_in_place, helper_inlined
from simstudy.numerics.simd import padded
from simstudy.numerics.simd.gauss_jordan import invert_block
from simstudy.numerics.simd.lanes import SHIFT, multiply_add, read, splat, write


class Given(NamedTuple):
    """The clusters that have holes. Vectors are in the coordinates of `columns`."""

    columns: Floats  # (classes, p, padded width), each item's of Q, and then of each A
    bounds: Ints  # cluster j has the holes bounds[j]:bounds[j + 1]
    size_class: Ints
    size: Floats
    residual: Floats  # A times the cluster's expected mean less mu
    item: Ints  # of each hole
    row: Ints  # equal for the holes of one row
    covariance: Floats  # (holes, most in a cluster), its row of its cluster's C
    change: Floats  # from the filled-in value to the expected one
    filled: Floats  # Q times its row's deviation from the cluster's mean
    deviation: Floats  # the same in expectation


@helper
def given_data(
    holes: Holes, r: int, sizes: Floats, inverses: Floats, columns: Floats, mu: Floats
) -> Given:
    """Return the holes of data set r, whose classes have these `sizes` and `inverses`."""
    first, last = holes.clusters[r], holes.clusters[r + 1]
    start = holes.holes[holes.rows[first]]
    bounds = np.zeros(last - first + 1, np.int64)
    most = 1
    for j in range(last - first):
        bounds[j + 1] = holes.holes[holes.rows[first + j + 1]] - start
        most = max(most, bounds[j + 1] - bounds[j])
    count, width = bounds[-1], columns.shape[2]
    given = Given(
        columns,
        bounds,
        holes.size_class[first:last],
        np.empty(last - first),
        padded.zeros(last - first, width),
        holes.item[start : start + count],
        np.empty(count, np.int64),
        np.empty((count, most)),
        np.zeros(count),
        padded.zeros(count, width),
        padded.zeros(count, width),
    )
    _condition_all(holes, first, sizes, inverses, mu, np.empty(len(mu)), given)
    return given


@helper_in_place
def _condition_all(
    holes: Holes, first: int, sizes: Floats, inverses: Floats, mu: Floats, gap: Floats, out: Given
) -> None:
    start = holes.holes[holes.rows[first]]
    for j in range(len(out.size)):
        for row in range(holes.rows[first + j], holes.rows[first + j + 1]):
            for hole in range(holes.holes[row], holes.holes[row + 1]):
                out.row[hole - start] = row
        out.size[j] = sizes[out.size_class[j]]
        for i in range(len(mu)):
            gap[i] = holes.mean[first + j, i] - mu[i]
        _condition(out, j, holes.deviation, gap, inverses)


@helper_inlined
def link(given: Given, j: int, a: int, b: int) -> float:
    return float((given.row[a] == given.row[b]) - 1 / given.size[j])


@helper_inlined
def _condition(given: Given, j: int, deviations: Floats, gap: Floats, inverses: Floats) -> None:
    """Write cluster j, whose filled-in mean lies `gap` from mu."""
    first, last = given.bounds[j], given.bounds[j + 1]
    s, n, item = given.size_class[j], given.size[j], given.item
    for a in range(first, last):
        for b in range(first, last):
            within = link(given, j, a, b) * inverses[0, item[a], item[b]]
            given.covariance[a, b - first] = within + inverses[s, item[a], item[b]] / n
    invert_block(given.covariance[first], 0, last - first, given.covariance.shape[1], 0.0)
    for b in range(first, last):
        deviation = deviations[given.row[b]]
        pull = padded.dot(deviation, inverses[0, item[b]]) + padded.dot(gap, inverses[s, item[b]])
        for a in range(first, last):
            given.change[a] -= given.covariance[a, b - first] * pull
        for i in range(len(gap) if n > 1 else 0):
            padded.add(given.filled[b], deviation[i], given.columns[0, i])
    for i in range(len(gap)):
        padded.add(given.residual[j], gap[i], given.columns[s, i])
    for a in range(first, last):
        padded.add(given.residual[j], given.change[a] / n, given.columns[s, item[a]])
        padded.assign(given.deviation[a], 1.0, given.filled[a])
        for b in range(first, last):
            weight = link(given, j, a, b) * given.change[b]
            padded.add(given.deviation[a], weight, given.columns[0, item[b]])


@helper_inlined
def weigh(given: Given, j: int, forms: Floats, half: Floats) -> None:
    """Turn the forms (K, l) of cluster j, one in each row of `forms`, into (C K C, 2 C l)."""
    first = given.bounds[j]
    count = given.bounds[j + 1] - first
    cells = forms.shape[1] >> SHIFT
    line = (count + 1) * cells
    for a in range(count):
        for cell in range(line):
            total = splat(0.0)
            for c in range(count):
                weight = given.covariance[first + a, c]
                total = multiply_add(weight, read(forms, c * line + cell), total)
            write(half, a * line + cell, total)
    for a in range(count):
        for cell in range(cells):
            for b in range(a + 1):
                total = splat(0.0)
                for c in range(count):
                    weight = given.covariance[first + b, c]
                    total = multiply_add(weight, read(half, a * line + c * cells + cell), total)
                write(forms, a * line + b * cells + cell, total)
                write(forms, b * line + a * cells + cell, total)
            linear = a * line + count * cells + cell
            write(forms, linear, 2.0 * read(half, linear))
