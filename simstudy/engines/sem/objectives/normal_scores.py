"""What is computed from scores, once per fit to complete data: the score test and the sandwich.

Both are taken in a basis T in which T'WT = diag(w) and T'BT = diag(d), so that W + n B has the
diagonal inverse a = 1 / (w + n d) for every n. The items are ordered: those of the within level
only (d = 0), those of both levels, and those of the between level only (w = 0, d = 1).
Derivation: docs/methods/sem.md, "Scores".
"""

import numpy as np

from simstudy.core import Floats, Ints
from simstudy.engines.sem.model.directions import Model
from simstudy.engines.sem.model.jacobian import fill_jacobian
from simstudy.engines.sem.model.moments import Levels
from simstudy.engines.sem.model.packing import packed_product
from simstudy.engines.sem.observed.score_terms import Terms
from simstudy.numerics.compiled import helper, helper_in_place, kernel
from simstudy.numerics.linalg.dense import cholesky, diagonalise, inverse_transpose, invert_cholesky


@helper
def common_basis(within: Floats, between: Floats, p: int, varying: int) -> tuple[Floats, Floats]:
    """Return T' and d. The first `varying` items have a within part; the rest are given."""
    root, b = np.zeros((p, p)), np.empty((p, p))
    for i in range(p):
        for k in range(p):
            b[i, k] = between[i, k]
            if (i < varying) == (k < varying):
                root[i, k] = within[i, k] if i < varying else between[i, k]
    cholesky(root)
    whiten = inverse_transpose(root)
    b = np.dot(whiten.T, np.dot(b, whiten))
    basis, rest, d = np.empty((p, p)), np.zeros((p, p)), np.ones(p)
    for i in range(p):
        for k in range(p):
            basis[i, k] = whiten[k, i]
            rest[i, k] = b[i, k] * (max(i, k) < varying)
            for z in range(varying, p if i < varying else 0):
                basis[i, k] -= b[i, z] * whiten[k, z]
                rest[i, k] -= b[i, z] * b[k, z] * (k < varying)
    diagonalise(rest, basis)
    for i in range(varying):
        d[i] = rest[i, i]
    return basis, d


@helper
def term_scores(
    terms: Terms, r: int, basis: Floats, rotation: Floats, d: Floats, varying: int, gap: Floats
) -> Floats:
    """Return each term's d log L over the packed moments, one column per term.

    `gap` is the data set's mean less mu. With e = a T'(a cluster's mean - mu) and
    D = diag(a) - n e e', the cluster has dF / dW = (n - 1) I - T'ST + D and dF / dB = n D.
    """
    first, last, p, pairs = terms.offsets[r], terms.offsets[r + 1], len(d), len(rotation)
    n, c, number = terms.size[first:last], terms.weight[first:last], last - first
    out, a, shift = np.empty((2 * pairs + p, number)), np.empty((p, number)), np.zeros(p)
    np.dot(rotation, terms.scatter[first:last].T, out[:pairs])
    if not terms.single[r]:
        np.dot(rotation, terms.square[first:last].T, out[pairs : 2 * pairs])
    e, pair = np.dot(basis, terms.deviation[first:last].T), 0
    for i in range(p):
        for k in range(p):
            shift[i] += basis[i, k] * gap[k]
        for j in range(number):
            a[i, j] = 1 / ((i < varying) + n[j] * d[i])
            out[2 * pairs + i, j] = n[j] * a[i, j] * (e[i, j] + c[j] * shift[i])
        for m in range(i + 1):
            diagonal, share, x, y = 1.0 * (i == m), 0.5 if i == m else 1.0, shift[i], shift[m]
            for j in range(number if terms.single[r] else 0):
                out[pairs + pair, j] = e[i, j] * e[m, j]
            for j in range(number):
                square = out[pairs + pair, j] + e[i, j] * y + e[m, j] * x + c[j] * x * y
                term = a[i, j] * (n[j] * a[m, j] * square - diagonal * c[j])
                out[pair, j] = share * (out[pair, j] - diagonal * c[j] * (n[j] - 1) + term)
                out[pairs + pair, j] = share * n[j] * term
            pair += 1
    return out


@helper
def saturated_information(classes: Terms, r: int, d: Floats, varying: int) -> Floats:
    """Return the saturated model's expected information, a row for each pair and each mean.

    It has one block of 2 by 2 for each pair of items. A row holds its entries WW, WB and BB.
    """
    p, first = len(d), classes.offsets[r]
    n, count = classes.size[first:], classes.weight[first : classes.offsets[r + 1]]
    pairs, a, pair = p * (p + 1) // 2, np.empty((p, len(count))), 0
    out = np.zeros((pairs + p, 3))
    for i in range(p):
        for s in range(len(count)):
            a[i, s] = 1 / ((i < varying) + n[s] * d[i])
            out[pairs + i, 0] += count[s] * n[s] * a[i, s]
        for m in range(i + 1):
            e0 = e1 = e2 = 0.0
            for s in range(len(count)):
                weight = count[s] * a[i, s] * a[m, s]
                e0 += weight + count[s] * (n[s] - 1)
                e1, e2 = e1 + weight * n[s], e2 + weight * n[s] * n[s]
            share = 0.5 if i == m else 1.0
            out[pair, 0], out[pair, 1], out[pair, 2] = share * e0, share * e1, share * e2
            pair += 1
    return out


@helper
def information_form(information: Floats, kinds: tuple[int, int], scores: Floats) -> float:
    """Return the sum of s' I^-1 s over the columns s of `scores`.

    `kinds` counts the items of the within level only, and all with a within part.
    """
    (only_within, varying), pairs = kinds, len(scores) - len(information)
    total, pair = 0.0, 0
    for i in range(len(information) - pairs):
        squares = 0.0
        for j in range(scores.shape[1]):
            squares += scores[2 * pairs + i, j] ** 2
        total += squares / information[pairs + i, 0]
        for m in range(i + 1):
            e0, e1, e2 = information[pair, 0], information[pair, 1], information[pair, 2]
            ww = wb = bb = 0.0
            for j in range(scores.shape[1]):
                w, b = scores[pair, j], scores[pairs + pair, j]
                ww, wb, bb = ww + w * w, wb + w * b, bb + b * b
            if i < varying and m >= only_within:
                total += (e2 * ww - 2 * e1 * wb + e0 * bb) / (e0 * e2 - e1 * e1)
            else:
                total += ww / e0 if i < varying else bb / e2 if m >= only_within else 0.0
            pair += 1
    return total


@helper
def times_information(information: Floats, jacobian: Floats) -> Floats:
    """Return the product of `jacobian` (columns, moments) and the saturated model's information."""
    out, pairs = np.empty(jacobian.shape), jacobian.shape[1] - len(information)
    for k in range(len(out)):
        for pair in range(pairs):
            w, b = jacobian[k, pair], jacobian[k, pairs + pair]
            out[k, pair] = information[pair, 0] * w + information[pair, 1] * b
            out[k, pairs + pair] = information[pair, 1] * w + information[pair, 2] * b
        for i in range(pairs, len(information)):
            out[k, pairs + i] = information[i, 0] * jacobian[k, pairs + i]
    return out


@helper_in_place
def add_at(places: Ints, block: Floats, out: Floats) -> None:
    for k in range(len(places)):
        for m in range(len(places)):
            out[np.uint64(places[k]), np.uint64(places[m])] += block[k, m]


@kernel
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
    statistic, trace = np.empty(len(fits)), np.zeros(len(fits))
    jacobian = np.empty((len(places) if meat.shape[1] else 0, p * (p + 2)))
    for i in range(len(fits)):
        f, r = fits[i], sets[fits[i]]
        basis, d = common_basis(implied[0].covariance[f], implied[1].covariance[f], p, kinds[1])
        rotation = packed_product(basis)
        by_class = term_scores(classes, r, basis, rotation, d, kinds[1], gaps[f])
        total = np.zeros((len(by_class), 1))
        for k in range(len(by_class)):
            for s in range(by_class.shape[1]):
                total[k, 0] += by_class[k, s]
        saturated = saturated_information(classes, r, d, kinds[1])
        statistic[i] = information_form(saturated, kinds, total)
        if not len(clusters.offsets):
            continue
        scores = term_scores(clusters, r, basis, rotation, d, kinds[1], gaps[f])
        trace[i] = information_form(saturated, kinds, scores)
        if meat.shape[1]:
            fill_jacobian(model, implied, f, basis, jacobian)
            own = np.dot(jacobian, scores)
            add_at(places, np.dot(own, own.T), meat[f])
        if information.shape[1]:
            weighted = times_information(saturated, jacobian)
            add_at(places, np.dot(weighted, jacobian.T), information[f])
    return statistic, trace


@kernel
def relative_traces(information: Floats, meat: Floats) -> Floats:
    """Return each tr(I^-1 B), for semidefinite I. What has no information adds next to nothing."""
    q = information.shape[1]
    out, root, inverse = np.zeros(len(meat)), np.empty((q, q)), np.empty((q, q))
    for f in range(len(meat)):
        for k in range(q):
            for m in range(k + 1):
                root[k, m] = information[f, k, m]
            root[k, k] += 1e-12 * root[k, k] + 1e-150
        if not cholesky(root) > 0:
            out[f] = np.nan
            continue
        invert_cholesky(root, inverse)
        total = 0.0
        for k in range(q):
            for m in range(q):
                total += inverse[k, m] * meat[f, k, m]
        out[f] = total
    return out


def expected_trace(information: Floats, meat: Floats) -> Floats:
    """Return the trace of each meat over its expected information."""
    return relative_traces(np.ascontiguousarray(information), np.ascontiguousarray(meat))
