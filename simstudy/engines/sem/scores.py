"""What is computed from scores, once per fit to complete data: the score test and the sandwich.

Both are taken in a basis T in which T'WT = diag(w) and T'BT = diag(d), so that W + n B has the
diagonal inverse a = 1 / (w + n d) for every n. The items are ordered: those of the within level
only (d = 0), those of both levels, and those of the between level only (w = 0, d = 1).
"""

import numpy as np

from simstudy.core import Floats, Ints
from simstudy.engines.sem.jacobian import fill_jacobian
from simstudy.engines.sem.model import Model
from simstudy.engines.sem.packing import packed_product
from simstudy.engines.sem.ram import Implied
from simstudy.engines.sem.terms import Terms
from simstudy.numerics.compiled import helper, kernel
from simstudy.numerics.linalg import cholesky, diagonalise, inverse_transpose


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
def information_form(
    classes: Terms, r: int, d: Floats, kinds: tuple[int, int], scores: Floats
) -> float:
    """Return the sum of s' I^-1 s over the columns s of `scores`.

    The saturated model's expected information I has one block of up to 2 by 2 for each pair of
    items. `kinds` counts the items of the within level only, and all with a within part.
    """
    p, (only_within, varying), first = len(d), kinds, classes.offsets[r]
    n, count = classes.size[first:], classes.weight[first : classes.offsets[r + 1]]
    pairs, a, total, pair = p * (p + 1) // 2, np.empty((p, len(count))), 0.0, 0
    for i in range(p):
        information = 0.0
        for s in range(len(count)):
            a[i, s] = 1 / ((i < varying) + n[s] * d[i])
            information += count[s] * n[s] * a[i, s]
        for j in range(scores.shape[1]):
            total += scores[2 * pairs + i, j] ** 2 / information
        for m in range(i + 1):
            e0 = e1 = e2 = ww = wb = bb = 0.0
            for s in range(len(count)):
                weight = count[s] * a[i, s] * a[m, s]
                e0 += weight + count[s] * (n[s] - 1)
                e1, e2 = e1 + weight * n[s], e2 + weight * n[s] * n[s]
            for j in range(scores.shape[1]):
                w, b = scores[pair, j], scores[pairs + pair, j]
                ww, wb, bb = ww + w * w, wb + w * b, bb + b * b
            if i < varying and m >= only_within:
                form = (e2 * ww - 2 * e1 * wb + e0 * bb) / (e0 * e2 - e1 * e1)
            else:
                form = ww / e0 if i < varying else bb / e2 if m >= only_within else 0.0
            total += form * (2.0 if i == m else 1.0)
            pair += 1
    return total


@kernel
def score_fits(
    model: Model,
    implied: tuple[Implied, Implied],
    gaps: Floats,
    kinds: tuple[int, int],
    classes: Terms,
    clusters: Terms,
    sets: Ints,
    fits: Ints,
    meat: Floats,
) -> tuple[Floats, Floats]:
    """Return the score statistics of `fits`, and add the products of clusters' scores to `meat`.

    With a `meat` of shape (R, 0, 0), also return the trace of those products over the saturated
    model's expected information. Without `clusters`, do neither.
    """
    p, places = gaps.shape[1], model.places
    statistic, trace = np.empty(len(fits)), np.empty(len(fits))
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
        statistic[i] = information_form(classes, r, d, kinds, total)
        if not len(clusters.offsets):
            continue
        scores = term_scores(clusters, r, basis, rotation, d, kinds[1], gaps[f])
        if not meat.shape[1]:
            trace[i] = information_form(classes, r, d, kinds, scores)
            continue
        fill_jacobian(model, implied, f, basis, jacobian)
        own = np.dot(jacobian, scores)
        products = np.dot(own, own.T)
        for k in range(len(places)):
            for m in range(len(places)):
                meat[f, np.uint64(places[k]), np.uint64(places[m])] += products[k, m]
    return statistic, trace
