"""The saturated model's Hessian as an operator on eight vectors at a time.

In a basis where W = I and B is diagonal, the expected Hessian P of complete data joins only
W[i, k] and B[i, k], and the holes need only a few `readings`. So a product with the Hessian takes
p^3 steps, where its factorisation takes p^6. Derivation: docs/methods/sem.md, "Few holes".
"""

from functools import lru_cache
from typing import NamedTuple

import numpy as np

from simstudy.core import Floats, Ints
from simstudy.engines.sem.model.layout import Layout
from simstudy.engines.sem.model.packing import triangle
from simstudy.engines.sem.objectives.missing.conditional import Given
from simstudy.engines.sem.objectives.missing.readings import (
    Images,
    Readings,
    images_of,
    pull,
    pull_unseen,
    readings_of,
)
from simstudy.numerics.compiled import helper, helper_in_place
from simstudy.numerics.simd import lanes, padded
from simstudy.numerics.simd.lanes import WIDTH, multiply_add, read, write

MAX_STEPS = 40  # of conjugate gradients


class Packing(NamedTuple):
    """The moments that are free. Unpacked, (X, m) stands above any (Y, 0)."""

    levels: int
    moment: Ints  # its place among all packed moments
    level: Ints  # -1 for a mean
    one: Ints  # its items
    two: Ints
    cell: Ints  # its place when unpacked
    mirror: Ints
    partner: Ints  # the same items' moment of the other level, or else itself


@lru_cache(maxsize=64)
def packing_of(layout: Layout) -> Packing:
    p, both = len(layout.items), layout.both
    rows, columns = triangle(p)
    one, two = np.r_[rows, rows, :p], np.r_[columns, columns, :p]
    level = np.repeat([0, 1, -1], [len(rows), len(rows), p])
    free = np.r_[rows < both.stop, columns >= both.start, np.ones(p, bool)]
    cell = np.where(level < 0, one * (p + 1) + p, (level * p + one) * (p + 1) + two)
    mirror = np.where(level < 0, cell, (level * p + two) * (p + 1) + one)
    moment = np.arange(len(free))
    other = moment + np.array([len(rows), -len(rows), 0])[level]
    partner = (np.cumsum(free) - 1)[np.where(free[other], other, moment)]
    return Packing(
        layout.levels, *(own[free] for own in (moment, level, one, two, cell, mirror, partner))
    )


class Blocks(NamedTuple):
    """A matrix over the moments that joins only partners."""

    diagonal: Floats
    across: Floats


class Room(NamedTuple):
    """For one product. A lane holds one vector, and an unpacked row is (p + 1) WIDTH long."""

    changes: Floats  # (levels p, row)
    slopes: Floats  # by them
    of_means: Floats  # (p, row), (X + n Y, m) or the slopes by it
    images: Floats  # (images, row)
    pulls: Floats  # the slopes by them
    steps: Floats  # (5, moments, WIDTH), for `solve`


class Curvature(NamedTuple):
    """One data set's Hessian, or its expectation given where the holes are."""

    exact: bool
    packing: Packing
    given: Given
    size: Floats  # each class's n
    precisions: Floats  # (classes, p), the diagonal of each A
    complete: Blocks  # P
    inverse: Blocks
    images: Images
    sources: Floats  # (images, 2 p), each one's column, and beside it n times that
    readings: Readings
    room: Room


@helper
def curvature_of(
    exact: bool, packing: Packing, given: Given, size: Floats, number: Floats, precisions: Floats
) -> Curvature:
    p, moments = precisions.shape[1], len(packing.cell)
    images = images_of(given, packing.levels)
    sources = np.empty((len(images.item), 2 * p))
    for image, s in enumerate(images.size_class):
        for k in range(p):
            sources[image, k] = given.columns[s, images.item[image], k]
            sources[image, p + k] = size[s] * sources[image, k]
    row = (p + 1) * WIDTH
    room = Room(
        padded.zeros(packing.levels * p, row),
        padded.zeros(packing.levels * p, row),
        padded.zeros(p, row),
        padded.zeros(len(sources), row),
        padded.zeros(len(sources), row),
        padded.zeros(5 * moments, WIDTH).reshape(5, moments, WIDTH),
    )
    complete, inverse = _complete_blocks(packing, size, number, precisions)
    readings = readings_of(given, images, exact)
    return Curvature(
        exact, packing, given, size, precisions, complete, inverse, images, sources, readings, room
    )


@helper
def _complete_blocks(
    packing: Packing, size: Floats, number: Floats, precisions: Floats
) -> tuple[Blocks, Blocks]:
    own = np.zeros((4, len(packing.cell)))
    whole, inverse = Blocks(own[0], own[1]), Blocks(own[2], own[3])
    for c, level in enumerate(packing.level):
        i, k = packing.one[c], packing.two[c]
        for s, n in enumerate(size):
            weight = number[s] * precisions[s, i]
            if level < 0:
                whole.diagonal[c] += 2 * n * weight
            else:
                weight *= precisions[s, k] * (1 + (i != k))
                whole.diagonal[c] += weight * (n * n if level else 1.0)
                whole.across[c] += weight * n * (packing.partner[c] != c)
    for c, other in enumerate(packing.partner):
        determinant = whole.diagonal[c] * whole.diagonal[other] - whole.across[c] ** 2
        inverse.diagonal[c] = whole.diagonal[other] / determinant
        inverse.across[c] = -whole.across[c] / determinant
    return whole, inverse


@helper_in_place
def _times_blocks(blocks: Blocks, partner: Ints, factor: float, x: Floats, out: Floats) -> None:
    for c in range(len(partner)):
        across = blocks.across[c] * read(x, partner[c])
        write(out, c, factor * multiply_add(blocks.diagonal[c], read(x, c), across))


@helper_in_place
def _fill_images(at: Curvature) -> None:
    """With two levels of one size, X + n Y is formed first, which halves the work on it."""
    room, p = at.room, at.precisions.shape[1]
    within, changes = len(room.changes) - p, room.changes
    lanes.clear(room.images)
    padded.add_matrix_product(room.images[:within], 1.0, at.sources, changes[:p])
    if within and len(at.size) == 2:
        for cell in range(p * (p + 1)):
            between = read(changes, p * (p + 1) + cell)
            write(room.of_means, cell, multiply_add(at.size[1], between, read(changes, cell)))
        changes = room.of_means
    padded.add_matrix_product(room.images[within:], 1.0, at.sources[within:], changes)


@helper_in_place
def add_pulled(at: Curvature, out: Floats) -> None:
    """Add the `slopes`, with what the `pulls` give them, to the packed `out`; clear both."""
    room, p = at.room, at.precisions.shape[1]
    within, slopes = len(room.changes) - p, room.slopes
    padded.add_matrix_product(slopes[:p], 1.0, at.sources.T, room.pulls[:within])
    if within and len(at.size) == 2:
        lanes.clear(room.of_means)
        padded.add_matrix_product(room.of_means, 1.0, at.sources[within:].T, room.pulls[within:])
        padded.add(slopes[:p], 1.0, room.of_means)
        padded.add(slopes[p:], at.size[1], room.of_means)
    else:
        padded.add_matrix_product(slopes, 1.0, at.sources[within:].T, room.pulls[within:])
    for c in range(len(out)):
        cell, mirror = at.packing.cell[c], at.packing.mirror[c]
        both = read(slopes, cell) + read(slopes, mirror)
        write(out, c, multiply_add(0.5 if cell == mirror else 1.0, both, read(out, c)))
    lanes.clear(room.pulls)
    lanes.clear(slopes)


@helper_in_place
def times(at: Curvature, rows: Floats, share: float, x: Floats, out: Floats) -> None:
    """Write the product of x and the Hessian, with only a `share` of P.

    Any `rows` (3 p, p + 1, padded) are what the exact Hessian of complete data has beside P. They
    join row i of (X, m) with itself, with that of (Y, 0), and that with itself.
    """
    room, p = at.room, at.precisions.shape[1]
    for c in range(len(x)):
        write(room.changes, at.packing.cell[c], read(x, c))
        write(room.changes, at.packing.mirror[c], read(x, c))
    if len(at.given.item):
        _fill_images(at)
        pull(at.given, at.readings, at.exact, room.images, room.pulls)
        if not at.exact:
            pull_unseen(at.readings, at.images.size_class, at.precisions, room.images, room.pulls)
    for row in range(2 * p if len(rows) else 0):
        slopes = room.slopes[row].reshape(p + 1, WIDTH)
        for shift in (0, p):
            changes = room.changes[row % p + shift].reshape(p + 1, WIDTH)
            padded.add_matrix_product(slopes, 1.0, rows[row + shift], changes)
    _times_blocks(at.complete, at.packing.partner, share, x, out)
    add_pulled(at, out)


@helper_in_place
def solve(at: Curvature, rows: Floats, share: float, sides: Floats, tolerance: float) -> float:
    """Return the sum of g'H^-1 g over the columns g of `sides`, and NaN unless H seems definite.

    Conjugate gradients take eight columns at a time, until that sum has about this relative
    `tolerance`, and leave H^-1 g in `sides`. The other arguments are those of `times`.
    """
    left, step, solution = at.room.steps[0], at.room.steps[1], at.room.steps[2]
    direction, product = at.room.steps[3], at.room.steps[4]
    size, total = left.size, 0.0
    for block in range(sides.shape[1] // WIDTH):
        for c in range(len(left)):
            write(left, c, read(sides[c], block))
        lanes.clear(solution)
        _times_blocks(at.inverse, at.packing.partner, 1.0, left, step)
        padded.assign(direction, 1.0, step)
        doubt = length = padded.long_dot(left.reshape(size), step.reshape(size))
        enough = tolerance * length
        stride = 1.0
        for _ in range(MAX_STEPS):
            if doubt <= enough:
                break
            times(at, rows, share, direction, product)
            stride = length / padded.long_dot(direction.reshape(size), product.reshape(size))
            if not stride > 0:
                return np.nan
            total += stride * length
            padded.add(solution, stride, direction)
            padded.add(left, -stride, product)
            _times_blocks(at.inverse, at.packing.partner, 1.0, left, step)
            before, length = length, padded.long_dot(left.reshape(size), step.reshape(size))
            doubt = length * np.sqrt(length / before)  # of a last step that is only guessed
            for c in range(len(step)):
                turned = multiply_add(length / before, read(direction, c), read(step, c))
                write(direction, c, turned)
        if not doubt <= enough:
            return np.nan
        total += stride * length
        for c in range(len(step)):
            write(sides[c], block, multiply_add(stride, read(direction, c), read(solution, c)))
    return total
