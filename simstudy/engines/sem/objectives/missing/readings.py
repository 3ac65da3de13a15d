"""How the holes see a change (X, Y, m) of the moments, eight changes at a time.

They need only its images: the products of the columns of Q with (X, 0), and of the columns of a
class's A with (X + n Y, m). Each form K or l of `conditional` is the sum of two readings, which are
products of an image and a vector. Many forms share theirs.
Derivation: docs/methods/sem.md, "Few holes".
"""

from typing import NamedTuple

import numpy as np

from simstudy.core import Floats, Ints
from simstudy.engines.sem.objectives.missing.conditional import Given, link, weigh
from simstudy.numerics.compiled import helper, helper_in_place, helper_inlined
from simstudy.numerics.simd import lanes, padded
from simstudy.numerics.simd.lanes import WIDTH, multiply_add, read, write


class Images(NamedTuple):
    """Those of Q come first, one for each item, unless there is a single level."""

    size_class: Ints
    item: Ints
    place: Ints  # (classes, p), of each one that there is


class Readings(NamedTuple):
    """Those of one image stand together. A spare one, which stays zero, comes last."""

    bounds: Ints  # image i has the readings bounds[i]:bounds[i + 1]
    vectors: Floats  # (readings, p + 1 padded)
    partner: Ints  # the image whose column the vector is, or -1
    unseen: Floats  # what the two have of the holes' covariance
    of_forms: Ints  # (2, forms), of Q and of A. A hole's forms are its K up to its own, and its l.
    values: Floats  # (2, readings, WIDTH), themselves and the slopes by them
    forms: Floats  # (2, one cluster's, WIDTH)


@helper
def images_of(given: Given, levels: int) -> Images:
    count, p, _ = given.columns.shape
    size_class, item = np.zeros(count * p, np.int64), np.arange(count * p)
    place = np.full((count, p), -1)
    found = p * (levels - 1)
    for i in range(found):
        place[0, i] = i
    for j, s in enumerate(given.size_class):
        for a in range(given.bounds[j], given.bounds[j + 1]):
            if place[s, given.item[a]] < 0:
                place[s, given.item[a]] = found
                size_class[found], item[found] = s, given.item[a]
                found += 1
    return Images(size_class[:found], item[:found], place)


@helper
def readings_of(given: Given, images: Images, exact: bool) -> Readings:
    """Unless `exact`, l has only its term in m, which is all that its expectation needs."""
    _, p, width = given.columns.shape
    count = 0
    for j in range(len(given.size)):
        holes = given.bounds[j + 1] - given.bounds[j]
        count += holes * (holes + 3) // 2
    bounds = np.zeros(len(images.item) + 1, np.int64)
    of_forms = np.empty((2, count), np.int64)
    _number(given, images, exact, np.full((len(images.item), p + 1), -1), of_forms, bounds[1:])
    for i in range(len(images.item)):
        bounds[i + 1] += bounds[i]
    count, most = bounds[-1] + 1, given.covariance.shape[1] * (given.covariance.shape[1] + 1)
    readings = Readings(
        bounds,
        padded.zeros(count, width),
        np.full(count, -1),
        np.zeros(count),
        of_forms,
        padded.zeros(2 * count, WIDTH).reshape(2, count, WIDTH),
        padded.zeros(2 * most, WIDTH).reshape(2, most, WIDTH),
    )
    _describe(given, images, exact, readings)
    return readings


@helper_inlined
def _items(given: Given, a: int, b: int) -> tuple[int, int]:
    """Return the items of a form's image and vector; b = a + 1 stands for l, whose second is p."""
    if b > a:
        return given.item[a], given.columns.shape[1]
    return max(given.item[a], given.item[b]), min(given.item[a], given.item[b])


@helper_in_place
def _number(
    given: Given, images: Images, exact: bool, known: Ints, of_forms: Ints, counts: Ints
) -> None:
    """Number each form's readings within their images, or write -1 for one that vanishes."""
    form = 0
    for j, s in enumerate(given.size_class):
        for a in range(given.bounds[j], given.bounds[j + 1]):
            for b in range(given.bounds[j], a + 2):
                item, other = _items(given, a, b)
                for side in range(2):
                    of_forms[side, form] = -1
                    if side or (given.size[j] > 1 and (exact or b <= a)):
                        image = images.place[side * s, item]
                        if known[image, other] < 0 or (exact and b > a):
                            known[image, other] = counts[image]
                            counts[image] += 1
                        of_forms[side, form] = known[image, other]
                form += 1


@helper_in_place
def _describe(given: Given, images: Images, exact: bool, out: Readings) -> None:
    """Number the readings through all images, and write what they are."""
    form = 0
    for j, s in enumerate(given.size_class):
        first = given.bounds[j]
        for a in range(first, given.bounds[j + 1]):
            for b in range(first, a + 2):
                item, other = _items(given, a, b)
                for side in range(2):
                    if out.of_forms[side, form] < 0:
                        out.of_forms[side, form] = out.bounds[-1]
                        continue
                    out.of_forms[side, form] += out.bounds[images.place[side * s, item]]
                    own = out.of_forms[side, form]
                    if b > a:
                        vector = given.residual[j] if side else given.deviation[a]
                        padded.assign(out.vectors[own], 1.0 * exact, vector)
                        out.vectors[own, other] = side
                        continue
                    padded.assign(out.vectors[own], 1.0, given.columns[side * s, other])
                    out.partner[own] = images.place[side * s, other]
                    weight = 1 / given.size[j] if side else link(given, j, a, b)
                    out.unseen[own] += weight * given.covariance[a, b - first] * (1 + (a != b))
                form += 1


@helper_in_place
def pull(given: Given, own: Readings, exact: bool, images: Floats, pulls: Floats) -> None:
    """Add the slopes by the `images` of -2 l'C l, less tr(K C K C) if `exact` and else plus it."""
    values, slopes = own.values[0], own.values[1]
    length = images.shape[1] // WIDTH
    lanes.clear(own.values)
    for i in range(len(images)):
        mine = slice(own.bounds[i], own.bounds[i + 1])
        image = images[i].reshape(length, WIDTH)
        padded.add_matrix_product(values[mine], 1.0, own.vectors[mine], image)
    _weigh_clusters(given, own, -1.0 if exact else 1.0)
    for i in range(len(images)):
        mine = slice(own.bounds[i], own.bounds[i + 1])
        out = pulls[i].reshape(length, WIDTH)
        padded.add_matrix_product(out, 1.0, own.vectors[mine].T, slopes[mine])


@helper_inlined
def _weigh_clusters(given: Given, own: Readings, sign: float) -> None:
    values, slopes, forms, half = own.values[0], own.values[1], own.forms[0], own.forms[1]
    of_q, of_a = own.of_forms[0], own.of_forms[1]
    start = 0
    for j in range(len(given.size)):
        first = given.bounds[j]
        count = given.bounds[j + 1] - first
        share = 1 / given.size[j]
        form = start
        for a in range(count):
            for b in range(a + 1):
                within = link(given, j, first + a, first + b) * read(values, of_q[form])
                value = multiply_add(share, read(values, of_a[form]), within)
                write(forms, a * (count + 1) + b, value)
                write(forms, b * (count + 1) + a, value)
                form += 1
            value = read(values, of_q[form]) + read(values, of_a[form])
            write(forms, a * (count + 1) + count, value)
            form += 1
        weigh(given, j, forms, half)
        for a in range(count):
            for b in range(a + 1):
                slope = sign * (1 + (a != b)) * read(forms, a * (count + 1) + b)
                _add(slopes, of_q[start], link(given, j, first + a, first + b), slope)
                _add(slopes, of_a[start], share, slope)
                start += 1
            _add(slopes, of_q[start], -1.0, read(forms, a * (count + 1) + count))
            _add(slopes, of_a[start], -1.0, read(forms, a * (count + 1) + count))
            start += 1


@helper_inlined
def _add(out: Floats, cell: int, weight: float, value: lanes.Lanes) -> None:
    write(out, cell, multiply_add(weight, value, read(out, cell)))


@helper_in_place
def pull_unseen(
    own: Readings, size_class: Ints, precisions: Floats, images: Floats, pulls: Floats
) -> None:
    """Take twice the holes' covariance from each class's U, as the expected Hessian does."""
    p = precisions.shape[1]
    for i, s in enumerate(size_class):
        diagonal = precisions[s]
        for reading in range(own.bounds[i], own.bounds[i + 1]):
            other, unseen = own.partner[reading], own.unseen[reading]
            for k in range(p if other >= 0 else 0):
                one, two = i * (p + 1) + k, other * (p + 1) + k
                weight = -unseen * diagonal[np.uint64(k)]
                _add(pulls, one, weight, read(images, two))
                _add(pulls, two, weight, read(images, one))
