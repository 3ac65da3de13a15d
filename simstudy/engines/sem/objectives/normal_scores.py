"""What is computed from scores, once per fit to complete data: the score test and the sandwich.

Both are taken in a basis T in which T'WT = diag(w) and T'BT = diag(d), so that W + n B has the
diagonal inverse a = 1 / (w + n d) for every n. The items are ordered: those of the within level
only (d = 0), those of both levels, and those of the between level only (w = 0, d = 1).
Derivation: docs/methods/sem.md, "Scores".
"""

from typing import NamedTuple

import numpy as np

from simstudy.core import Floats, Ints
from simstudy.engines.sem.model.directions import Model
from simstudy.engines.sem.model.jacobian import blank_vectors, fill_jacobian
from simstudy.engines.sem.model.moments import Levels
from simstudy.engines.sem.model.packing import packed_product
from simstudy.engines.sem.observed.score_terms import DEVIATION, SIZE, WEIGHT, Terms
from simstudy.numerics.compiled import compact_kernel, helper, helper_in_place, section
from simstudy.numerics.linalg.dense import cholesky, diagonalise, inverse_transpose
from simstudy.numerics.simd import lanes, padded
from simstudy.numerics.simd.lanes import SHIFT, WIDTH, read, splat, unfilled_numbers, write
from simstudy.numerics.simd.special import maximum, total
from simstudy.numerics.simd.transposing import from_rows


class Room(NamedTuple):
    """Memory that serves one fit after another."""

    scores: Floats
    own: Floats  # the scores by the model's parameters
    columns: Floats
    block: Floats
    rows: Ints
    summed: Floats  # the classes' scores, in the first of eight columns
    saturated: Floats  # the saturated model's expected information
    jacobian: Floats
    weighted: Floats  # the Jacobian times that information


@section
def _zeros(memory: Floats, rows: int, columns: int) -> Floats:
    out = memory[: rows * columns].reshape(rows, columns)
    lanes.clear(out)
    return out


@helper
def common_basis(within: Floats, between: Floats, p: int, varying: int) -> tuple[Floats, Floats]:
    """Return T' and d. The first `varying` items have a within part; the rest are given."""
    room = np.zeros((4, p, p))
    root, b, basis, d = room[0], room[1], room[2], room[3, 0]
    for i in range(p):
        for k in range(p):
            b[i, k] = between[i, k]
            if (i < varying) == (k < varying):
                root[i, k] = within[i, k] if i < varying else between[i, k]
    cholesky(root)
    whiten = inverse_transpose(root)
    for _ in range(2):  # to U'BU, for the triangular U
        for i in range(p):
            for k in range(p):
                root[k, i] = 0.0
                for m in range(k + 1):
                    root[k, i] += b[i, m] * whiten[m, k]
        root, b = b, root
    rest = root
    for i in range(p):
        for k in range(p):
            basis[i, k] = whiten[k, i]
            rest[i, k] = b[i, k] * (max(i, k) < varying)
            for z in range(varying, p if i < varying else 0):
                basis[i, k] -= b[i, z] * whiten[k, z]
                rest[i, k] -= b[i, z] * b[k, z] * (k < varying)
    diagonalise(rest, basis)
    for i in range(p):
        d[i] = rest[i, i] if i < varying else 1.0
    return basis, d


@section
def _terms_of(terms: Terms, r: int) -> Floats:
    first, last = terms.offsets[r], terms.offsets[r + 1]
    return terms.values[first * terms.height : last * terms.height].reshape(
        terms.height, last - first
    )


@helper_in_place
def term_scores(
    terms: Terms,
    r: int,
    basis: Floats,
    rotation: Floats,
    d: Floats,
    varying: int,
    gap: Floats,
    room: Room,
    out: Floats,
) -> None:
    """Write each term's d log L over the packed moments, as a column of `out`, which comes zeroed.

    `gap` is the data set's mean less mu. With e = a T'(a cluster's mean - mu) and
    D = diag(a) - n e e', the cluster has dF / dW = (n - 1) I - T'ST + D and dF / dB = n D.
    """
    own, p, pairs = _terms_of(terms, r), len(d), len(rotation)
    squares = DEVIATION + p
    for place in range((squares + pairs) * own.shape[1], own.size):
        if lanes.get(own, 0, place) != 0:  # single rows have no scatter to rotate
            padded.add_matrix_product(out[:pairs], 1.0, rotation, own[squares + pairs :])
            break
    if not terms.single[r]:
        padded.add_matrix_product(out[pairs : 2 * pairs], 1.0, rotation, own[squares:][:pairs])
    padded.add_matrix_product(out[2 * pairs :], 1.0, basis, own[DEVIATION:squares])
    a, shift, cells = room.columns, room.block, own.shape[1] >> SHIFT
    for i in range(p):
        shift[i] = 0.0
        for k in range(p):
            shift[i] += basis[i, k] * gap[k]
    for cell in range(cells):
        n, c = maximum(read(own, SIZE * cells + cell), 1.0), read(own, WEIGHT * cells + cell)
        within, between, means = cell, pairs * cells + cell, 2 * pairs * cells + cell
        for i in range(p):
            write(a, i, 1.0 / ((i < varying) + n * d[i]))
            for m in range(i + 1):
                diagonal, share, x, y = 1.0 * (i == m), 0.5 if i == m else 1.0, shift[i], shift[m]
                one, other = read(out, means + i * cells), read(out, means + m * cells)
                square = one * other if terms.single[r] else read(out, between)
                square += one * y + other * x + c * (x * y)
                term = read(a, i) * (n * read(a, m) * square - diagonal * c)
                write(out, within, share * (read(out, within) - diagonal * c * (n - 1.0) + term))
                write(out, between, share * n * term)
                within, between = within + cells, between + cells
        for i in range(p):
            at = means + i * cells
            write(out, at, n * read(a, i) * (read(out, at) + c * shift[i]))


@helper_in_place
def saturated_information(
    classes: Terms, r: int, d: Floats, varying: int, a: Floats, out: Floats
) -> None:
    """Write the saturated model's expected information, a column for each pair and each mean.

    It has one block of 2 by 2 for each pair of items. A column holds its entries WW, WB and BB.
    `a` is room for p cells.
    """
    own, p = _terms_of(classes, r), len(d)
    pairs, cells = p * (p + 1) // 2, own.shape[1] >> SHIFT
    for column in range(pairs + p):
        out[0, column] = out[1, column] = out[2, column] = 0.0
    for cell in range(cells):
        n, count = maximum(read(own, SIZE * cells + cell), 1.0), read(own, WEIGHT * cells + cell)
        pair = 0
        for i in range(p):
            write(a, i, 1.0 / ((i < varying) + n * d[i]))
            out[0, pairs + i] += total(count * n * read(a, i))
            for m in range(i + 1):
                share = count * (0.5 if i == m else 1.0)
                weight = share * read(a, i) * read(a, m)
                out[0, pair] += total(weight + share * (n - 1.0))
                out[1, pair] += total(weight * n)
                out[2, pair] += total(weight * n * n)
                pair += 1


@helper_in_place
def information_form(information: Floats, kinds: tuple[int, int], scores: Floats) -> float:
    """Return the sum of s' I^-1 s over the columns s of `scores`.

    `kinds` counts the items of the within level only, and all with a within part.
    """
    (only_within, varying), pairs = kinds, len(scores) - information.shape[1]
    cells = scores.shape[1] >> SHIFT
    sums = splat(0.0)
    pair = 0
    for i in range(information.shape[1] - pairs):
        weight = 1 / information[0, pairs + i]
        for cell in range((2 * pairs + i) * cells, (2 * pairs + i + 1) * cells):
            sums += weight * read(scores, cell) * read(scores, cell)
        for m in range(i + 1):
            e0, e1, e2 = information[0, pair], information[1, pair], information[2, pair]
            ww = wb = bb = 0.0  # the inverse of the block, or of what is free in it
            if i < varying and m >= only_within:
                weight = 1 / (e0 * e2 - e1 * e1)
                ww, wb, bb = e2 * weight, -2 * e1 * weight, e0 * weight
            elif i < varying:
                ww = 1 / e0
            elif m >= only_within:
                bb = 1 / e2
            for cell in range(pair * cells, (pair + 1) * cells):
                w, b = read(scores, cell), read(scores, cell + pairs * cells)
                sums += w * (ww * w + wb * b) + bb * b * b
            pair += 1
    return float(total(sums))


@helper_in_place
def times_information(information: Floats, jacobian: Floats, out: Floats) -> None:
    """Write the product of `jacobian` (columns, moments) and the saturated model's information."""
    pairs = np.uint64(jacobian.shape[1] - information.shape[1])
    for k in range(len(out)):
        for pair in range(pairs):
            w, b = jacobian[k, pair], jacobian[k, pairs + pair]
            out[k, pair] = information[0, pair] * w + information[1, pair] * b
            out[k, pairs + pair] = information[1, pair] * w + information[2, pair] * b
        for i in range(pairs, np.uint64(information.shape[1])):
            out[k, pairs + i] = information[0, i] * jacobian[k, pairs + i]


@helper_in_place
def add_products(left: Floats, right: Floats, places: Ints, out: Floats, room: Room) -> None:
    """Add the symmetric L R' to these rows and columns of `out`, eight columns at a time."""
    count, length = right.shape
    columns, rows = room.columns[: length * WIDTH].reshape(length, WIDTH), room.rows
    for first in range(0, count, WIDTH):
        lanes.take(first, count, rows)
        from_rows(right, rows, length, columns)
        block = _zeros(room.block, count - first, WIDTH)
        padded.add_matrix_product(block, 1.0, left[first:], columns)
        for k in range(first, count):
            i = np.uint64(places[k])
            for m in range(np.uint64(min(WIDTH, k + 1 - first))):
                j = np.uint64(places[np.uint64(first) + m])
                out[i, j] = out[j, i] = out[i, j] + block[np.uint64(k - first), m]


@helper_in_place
def score_fit(
    places: Ints,
    basis: Floats,
    rotation: Floats,
    d: Floats,
    gap: Floats,
    kinds: tuple[int, int],
    classes: Terms,
    clusters: Terms,
    r: int,
    meat: Floats,
    information: Floats,
    room: Room,
) -> tuple[float, float]:
    """Do the work of `score_fits` for one fit to data set r, whose Jacobian is in the `room`."""
    moments = len(room.summed)
    scores = _zeros(room.scores, moments, classes.offsets[r + 1] - classes.offsets[r])
    term_scores(classes, r, basis, rotation, d, kinds[1], gap, room, scores)
    for k in range(moments):
        room.summed[k, 0] = padded.sum_of(scores[k])
    saturated_information(classes, r, d, kinds[1], room.columns, room.saturated)
    statistic = information_form(room.saturated, kinds, room.summed)
    if not len(clusters.single):
        return statistic, 0.0
    scores = _zeros(room.scores, moments, clusters.offsets[r + 1] - clusters.offsets[r])
    term_scores(clusters, r, basis, rotation, d, kinds[1], gap, room, scores)
    if len(meat):
        own = _zeros(room.own, len(places), scores.shape[1])
        padded.add_matrix_product(own, 1.0, room.jacobian, scores)
        add_products(own, own, places, meat, room)
    if len(information):
        times_information(room.saturated, room.jacobian, room.weighted)
        add_products(room.weighted, room.jacobian, places, information, room)
    return statistic, information_form(room.saturated, kinds, scores)


@compact_kernel
def score_fits(
    model: Model,
    implied: Levels,
    gaps: Floats,
    kinds: tuple[int, int],
    classes: Terms,
    clusters: Terms,
    sets: Ints,
    fits: Ints,
    meat: Floats,
    information: Floats,
) -> tuple[Floats, Floats]:
    """Return the score statistics of `fits`, and the saturated model's traces at their moments.

    A trace is that of the products of the clusters' scores over the expected information. The
    model's own products are added to `meat`, and its expected information to `information`; either
    is left out if it has the shape (R, 0, 0). Without `clusters` there are only the statistics.
    """
    p, places = gaps.shape[1], model.places
    statistic, trace = np.zeros(len(fits)), np.zeros(len(fits))
    moments, most = p * (p + 2), 0
    for terms in (classes, clusters):
        for r in range(len(terms.single)):
            most = max(most, terms.offsets[r + 1] - terms.offsets[r])
    columns = len(places) if meat.shape[1] and len(clusters.single) else 0
    room = Room(
        unfilled_numbers(moments * most),
        unfilled_numbers(len(places) * most),
        unfilled_numbers(max(moments, most) * WIDTH),
        unfilled_numbers(max(p, len(places)) * WIDTH),
        np.empty(WIDTH, np.int64),
        padded.zeros(moments, WIDTH),
        np.zeros((3, (moments + p) // 2)),
        np.zeros((columns, moments)),
        np.zeros((columns, moments)),
    )
    vectors = blank_vectors(model)
    for i, f in enumerate(fits):
        basis, d = common_basis(implied[0].covariance[f], implied[1].covariance[f], p, kinds[1])
        if columns:
            fill_jacobian(model, implied, f, basis, vectors, room.jacobian)
        rotation, r = packed_product(basis), sets[f]
        statistic[i], trace[i] = score_fit(
            places,
            basis,
            rotation,
            d,
            gaps[f],
            kinds,
            classes,
            clusters,
            r,
            meat[f],
            information[f],
            room,
        )
    return statistic, trace
