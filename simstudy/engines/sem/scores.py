"""What is computed from scores, once per fit: the score test and the sandwich.

The moments are packed here: the lower triangles of X and of Y by rows, and then m.
"""

import math

import numpy as np

from simstudy.core import Floats, Ints
from simstudy.engines.sem.likelihood import add_directions, common_basis, moment_gradient, residuals
from simstudy.engines.sem.ram import Ram, implied
from simstudy.engines.sem.sample import Classes, Clusters
from simstudy.numerics.compiled import helper, kernel


@helper
def pack(moments: Floats) -> Floats:
    """Pack an array (p, 2p + 1, k) over the moments, keeping each symmetric pair once."""
    p, _, k = moments.shape
    pairs = p * (p + 1) // 2
    out, pair = np.empty((2 * pairs + p, k)), 0
    for i in range(p):
        for m in range(i + 1):
            for c in range(k):
                out[pair, c], out[pairs + pair, c] = moments[i, m, c], moments[i, p + m, c]
            pair += 1
        for c in range(k):
            out[2 * pairs + i, c] = moments[i, 2 * p, c]
    return out


@helper
def score_statistic(classes: Classes, r: int, a: Floats, gradients: Floats) -> float:
    """Return the sum of s' I^-1 s over the columns of `gradients`, with s = gradient / 2.

    The saturated model's expected information I has one 2 by 2 block for each pair of items.
    """
    p, first = a.shape[1], classes.offsets[r]
    pairs = p * (p + 1) // 2
    total, pair = 0.0, 0
    for i in range(p):
        for m in range(i + 1):
            e0 = e1 = e2 = 0.0
            for s in range(len(a)):
                n, weight = classes.size[first + s], classes.number[first + s] * a[s, i] * a[s, m]
                e0, e1, e2 = e0 + weight, e1 + weight * n, e2 + weight * n * n
            form = 0.0
            for c in range(gradients.shape[1]):
                w, b = gradients[pair, c], gradients[pairs + pair, c]
                form += e2 * w * w - 2 * e1 * w * b + e0 * b * b
            total += form / (e0 * e2 - e1 * e1) * (0.5 if i == m else 1.0)
            pair += 1
        information = 0.0
        for s in range(len(a)):
            information += classes.number[first + s] * classes.size[first + s] * a[s, i]
        for c in range(gradients.shape[1]):
            total += gradients[2 * pairs + i, c] ** 2 / (4 * information)
    return total


@helper
def packed_rotation(basis: Floats) -> Floats:
    """Return the matrix that takes a packed symmetric S to the packed T'ST."""
    p = len(basis)
    rotation, new = np.empty((p * (p + 1) // 2, p * (p + 1) // 2)), 0
    for i in range(p):
        for m in range(i + 1):
            old = 0
            for k in range(p):
                for h in range(k + 1):
                    mirror = basis[i, h] * basis[m, k] * (h != k)
                    rotation[new, old] = basis[i, k] * basis[m, h] + mirror
                    old += 1
            new += 1
    return rotation


@helper
def cluster_gradients(clusters: Clusters, r: int, basis: Floats, d: Floats, mu: Floats) -> Floats:
    """Return each cluster's dF over the packed moments, one column per cluster.

    With D = diag(a) - r r', it has G_W = (n - 1) I - T'(its scatter)T + D and G_B = n D.
    """
    first, last, p = clusters.offsets[r], clusters.offsets[r + 1], len(d)
    number, pairs = last - first, p * (p + 1) // 2
    size, mean = clusters.size[first:last], clusters.mean[first:last]
    out = np.empty((2 * pairs + p, number))
    np.dot(packed_rotation(basis), clusters.scatter[first:last].T, out[:pairs])

    centred = np.empty((p, number))
    for i in range(p):
        for j in range(number):
            centred[i, j] = mean[j, i] - mu[i]
    shrunk, a, pair = np.dot(basis, centred), np.empty(number), 0  # r / sqrt(n)
    for i in range(p):
        for j in range(number):
            a[j] = 1 / (1 + size[j] * d[i])
            shrunk[i, j] *= a[j]
            out[2 * pairs + i, j] = -2 * size[j] * shrunk[i, j]
        for m in range(i + 1):
            diagonal, g_w, g_b = 1.0 * (i == m), out[pair], out[pairs + pair]
            for j in range(number):
                term = diagonal * a[j] - size[j] * shrunk[i, j] * shrunk[m, j]
                g_w[j] = diagonal * (size[j] - 1) - g_w[j] + term
                g_b[j] = size[j] * term
            pair += 1
    return out


@helper
def sandwich(jacobian: Floats, gradients: Floats, bread: Floats, out: Floats) -> float:
    """Write A^-1 B A^-1 to `out` and return tr(A^-1 B), where `bread` is A^-1."""
    p, q = len(jacobian), len(bread)
    for i in range(p):  # a score is half a gradient, and a packed pair stands for two moments
        for m in (i, p + i, 2 * p):
            for k in range(q):
                jacobian[i, m, k] *= 0.5
    scores = np.dot(pack(jacobian).T, gradients)
    half = np.dot(bread, np.dot(scores, scores.T))
    np.dot(half, bread, out)
    trace = 0.0
    for k in range(q):
        trace += half[k, k]
    return trace


@kernel
def score_fits(
    within: Ram,
    between: Ram,
    classes: Classes,
    clusters: Clusters,
    sets: Ints,
    theta: Floats,
    bread: Floats,
    robust: bool,
) -> tuple[Floats, Floats, Floats, Floats]:
    """Return each fit's deviance and score statistic; if `robust`, its trace and sandwich too.

    With an empty `bread` (R, 0, 0), the trace is that of the saturated model's expected
    information.
    """
    p, q = classes.centre.shape[1], bread.shape[1]
    deviance, score, trace = np.empty(len(sets)), np.empty(len(sets)), np.empty(len(sets))
    covariance = np.empty((len(sets), q, q))
    for f in range(len(sets)):
        r, first, second = sets[f], implied(within, theta[f]), implied(between, theta[f])
        basis, d, mu, log_det = common_basis(first, second, p)
        deviance[f] = score[f] = trace[f] = np.nan
        if math.isnan(log_det):
            continue
        deviance[f], a, linear, square = residuals(classes, r, basis, d, mu, log_det)
        if math.isnan(deviance[f]):
            continue
        gradient = moment_gradient(classes, r, a, linear, square)
        score[f] = score_statistic(classes, r, a, pack(gradient.reshape(p, 2 * p + 1, 1)))
        if not robust:
            continue
        gradients = cluster_gradients(clusters, r, basis, d, mu)
        if q == 0:
            trace[f] = score_statistic(classes, r, a, gradients)
        else:
            jacobian = np.zeros((p, 2 * p + 1, q))
            add_directions(within, 0, first, basis, jacobian)
            add_directions(between, 1, second, basis, jacobian)
            trace[f] = sandwich(jacobian, gradients, bread[f], covariance[f])
    return deviance, score, trace, covariance
