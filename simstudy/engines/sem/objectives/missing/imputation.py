"""The expected statistics of data with missing values, at given moments.

With them the formulas of complete data give the deviance, but for a term of the holes' own, and
its gradient. The work follows the holes: complete rows and clusters are never visited.

Let Q = W^-1, and G = (Q - V^-1) / n for a cluster of n. Given its cluster's effect, a row's holes
have the covariance E, the inverse of their block of Q. With S the sum of a cluster's E, its holes'
totals by item have the covariance C = (S^-1 - G)^-1. Those of two rows covary by E Z E', where
Z = G + G C G. Derivation: docs/methods/sem.md, "Imputed statistics".
"""

import math
from typing import NamedTuple

import numpy as np

from simstudy.core import Floats, Ints
from simstudy.engines.sem.model.moments import Moments
from simstudy.engines.sem.observed.classes import Classes
from simstudy.engines.sem.observed.holes import Holes, holes_of
from simstudy.engines.sem.observed.sample import Sample
from simstudy.numerics.compiled import helper_in_place, helper_inlined, kernel, section
from simstudy.numerics.simd import lanes, padded
from simstudy.numerics.simd.gauss_jordan import invert_block
from simstudy.numerics.simd.views import view

ENTROPY = 1 + math.log(2 * math.pi)  # twice a standard normal's


class Imputed(NamedTuple):
    """Some fits' moments, and their data's statistics in expectation."""

    holes: Holes
    sets: Ints  # each fit's data set
    varying: int  # the items that have a part at level 1
    mean: Floats
    within: Floats
    between: Floats
    classes: Classes  # a data set for each fit
    rest: Floats  # (fits,), the deviance less that of the classes; NaN outside the domain


class Room(NamedTuple):
    """For one cluster, whose items with holes are numbered as they come. Matrices are flat."""

    place: Ints  # (p,), each item's number, or -1
    items: Ints  # by number
    blocks: Floats  # each row's E
    pulls: Floats  # on each hole, by the values as they are filled in
    spread: Floats  # S, and then C
    link: Floats  # G
    half: Floats  # G C
    z: Floats
    summed: Floats  # the rows' E times their pulls, by item
    shared: Floats  # Z times that
    total: Floats  # the holes' expected changes, by item
    spare: Floats
    halves: Floats  # (classes, p, padded), each scatter's change is this plus its transpose
    moves: Floats  # (classes, padded), of the sums of the rows


def imputed(sample: Sample, sets: Ints, moments: Moments) -> Imputed:
    """Return the statistics of `sets`, each at its row of `moments`."""
    at = not_yet_imputed(sample, sets, moments)
    _impute(at, room_of(sample))
    return at


def not_yet_imputed(sample: Sample, sets: Ints, moments: Moments) -> Imputed:
    """Return copies of the filled-in classes."""
    first = sample.classes.offsets[sets]
    counts = sample.classes.offsets[sets + 1] - first
    offsets = np.concatenate([[0], counts.cumsum()])
    chosen = np.arange(offsets[-1]) + (first - offsets[:-1]).repeat(counts)
    classes = Classes(offsets, *(array.take(chosen, 0) for array in sample.classes[1:]))
    mean, within, between = map(np.ascontiguousarray, (moments.mean, *moments.covariances))
    rest = np.where(sample.complete, 0.0, -sample.log_sizes)[sets]  # or else `base` has it
    varying = sample.layout.varying
    return Imputed(holes_of(sample), sets, varying, mean, within, between, classes, rest)


def room_of(sample: Sample) -> Room:
    def blank() -> Room:
        holes, p = holes_of(sample), len(sample.layout.items)
        squares = np.diff(holes.holes[holes.rows]).max(initial=0) * p
        most, width = np.diff(sample.classes.offsets).max(), padded.padded(p)
        shapes = 2 * [squares] + 4 * [p * p] + 4 * [p] + [(most, p, width), (most, width)]
        return Room._make([*np.full((2, p), -1), *map(np.empty, shapes)])

    return sample.once(Room, blank)


@kernel
def _impute(at: Imputed, room: Room) -> None:
    for f in range(len(at.sets)):
        _, inverses, log_dets = inverses_at(at, f)
        at.rest[f] += correct(at, f, inverses, log_dets, room)


@section
def inverses_at(at: Imputed, f: int) -> tuple[Floats, Floats, Floats]:
    """Return the sizes of fit f's classes, Q and each V^-1 with padded rows, and each ln|V|."""
    sizes = at.classes.size[at.classes.offsets[f] : at.classes.offsets[f + 1]]
    p = at.mean.shape[1]
    width = padded.padded(p)
    inverses = padded.zeros(len(sizes) * p, width).reshape(len(sizes), p, width)
    log_dets = np.empty(len(sizes))
    _invert(at.within[f], at.between[f], at.varying, sizes, inverses, log_dets)
    return sizes, inverses, log_dets


@helper_in_place
def _invert(
    within: Floats, between: Floats, varying: int, sizes: Floats, out: Floats, log_dets: Floats
) -> None:
    for s in range(len(sizes)):
        own = out[s, : len(within) if s else varying]
        for i in range(len(own)):
            for k in range(len(own)):
                own[i, k] = within[i, k] + sizes[s] * between[i, k]
        log_dets[s] = invert_block(view(own, 0, (own.size,)), 0, len(own), own.shape[1], 0.0, True)


@helper_in_place
def correct(at: Imputed, f: int, inverses: Floats, log_dets: Floats, room: Room) -> float:
    """Correct the filled-in classes of fit f, and return the holes' own term of its deviance."""
    holes, classes, first = at.holes, at.classes, at.classes.offsets[f]
    count, p, _ = inverses.shape
    halves, moves = room.halves[:count], room.moves[:count]
    lanes.clear(halves)
    lanes.clear(moves)
    rest = 0.0
    for j in range(holes.clusters[at.sets[f]], holes.clusters[at.sets[f] + 1]):
        s = holes.size_class[j]
        n = classes.size[first + s]
        used, of_rows = _given_effect(holes, j, inverses[0], inverses[s], at.mean[f], room)
        rest += of_rows + _over_effect(used, n, inverses[0], inverses[s], room)
        _add_rows(holes, j, used, room, halves[0])
        for a in range(used):
            i = room.items[a]
            room.place[i] = -1
            moves[s, i] += room.total[a]
            for k in range(p):
                gap = holes.mean[j, k] - classes.centre[first + s, k]
                halves[s, i, k] += room.total[a] * gap
            for b in range(used):
                square = (room.spread[a * used + b] + room.total[a] * room.total[b]) / (2 * n)
                halves[s, i, room.items[b]] += square
                halves[0, i, room.items[b]] -= square
    for s in range(count):
        rest += 0 * log_dets[s]  # NaN unless definite
        if classes.number[first + s]:
            per_row = 1 / max(classes.size[first + s] * classes.number[first + s], 1.0)
            for i in range(p):
                move = moves[s, i] * per_row
                classes.centre[first + s, i] += move
                for k in range(i + 1):
                    classes.scatter[first + s, i, k] += (
                        halves[s, i, k] + halves[s, k, i] - move * moves[s, k]
                    )
                    classes.scatter[first + s, k, i] = classes.scatter[first + s, i, k]
    return rest


@helper_inlined
def _given_effect(
    holes: Holes, j: int, q: Floats, precision: Floats, mu: Floats, room: Room
) -> tuple[int, float]:
    """Write the rows' E and pulls, and their sums. Return the items used, and the rows' terms."""
    p = len(mu)
    start = holes.holes[holes.rows[j]]
    stop = holes.holes[holes.rows[j + 1]]
    used = 0
    for hole in range(start, stop):
        i = holes.item[hole]
        if room.place[i] < 0:
            room.place[i], room.items[used] = used, i
            room.summed[used] = room.total[used] = room.spare[used] = 0.0
            for k in range(p):
                room.spare[used] += precision[i, k] * (mu[k] - holes.mean[j, k])
            used += 1
    for cell in range(used * used):
        room.spread[cell] = 0.0
    terms, at = -ENTROPY * (stop - start), 0
    for row in range(holes.rows[j], holes.rows[j + 1]):
        first = holes.holes[row]
        count = holes.holes[row + 1] - first
        for a in range(count):
            i = holes.item[first + a]
            pull = room.spare[room.place[i]] - padded.dot(holes.deviation[row], q[i])
            room.pulls[first - start + a] = pull
            for b in range(count):
                room.blocks[at + a * count + b] = q[i, holes.item[first + b]]
        terms = invert_block(room.blocks, at, count, count, terms)
        for a in range(count):
            place = room.place[holes.item[first + a]]
            for b in range(count):
                entry = room.blocks[at + a * count + b]
                room.spread[place * used + room.place[holes.item[first + b]]] += entry
                room.summed[place] += entry * room.pulls[first - start + b]
        at += count * count
    return used, terms


@helper_inlined
def _over_effect(used: int, n: float, q: Floats, precision: Floats, room: Room) -> float:
    """Turn S into C, and write Z and `shared`. Return ln|I - S G|."""
    log_det = invert_block(room.spread, 0, used, used, 0.0)
    for a in range(used):
        for b in range(used):
            cell = room.items[a], room.items[b]
            room.link[a * used + b] = room.z[a * used + b] = (q[cell] - precision[cell]) / n
            room.spread[a * used + b] -= room.link[a * used + b]
            room.half[a * used + b] = 0.0
    log_det = invert_block(room.spread, 0, used, used, log_det)
    _add_product(room.link, room.spread, used, room.half)
    _add_product(room.half, room.link, used, room.z)
    for a in range(used):
        room.shared[a] = 0.0
        for b in range(used):
            room.shared[a] += room.z[a * used + b] * room.summed[b]
    return log_det


@helper_inlined
def _add_product(left: Floats, right: Floats, n: int, out: Floats) -> None:
    for i in range(n):
        for k in range(n):
            weight = left[i * n + k]
            for m in range(n):
                out[np.uint64(i * n + m)] += weight * right[np.uint64(k * n + m)]


@helper_inlined
def _add_rows(holes: Holes, j: int, used: int, room: Room, half: Floats) -> None:
    """Add half the change of the rows' products about the filled-in mean, and write `total`."""
    start, at = holes.holes[holes.rows[j]], 0
    for row in range(holes.rows[j], holes.rows[j + 1]):
        first = holes.holes[row]
        count = holes.holes[row + 1] - first
        for b in range(count):
            room.pulls[first - start + b] += room.shared[room.place[holes.item[first + b]]]
        for a in range(count):
            i = holes.item[first + a]
            change = 0.0
            for b in range(count):
                change += room.blocks[at + a * count + b] * room.pulls[first - start + b]
            room.total[room.place[i]] += change
            for k in range(len(half)):
                half[i, k] += change * holes.deviation[row, k]
            for b in range(count):  # row a of E (I + Z E + pulls pulls' E)
                column = room.place[holes.item[first + b]] * used
                weight = change * room.pulls[first - start + b]
                for c in range(count):
                    across = room.z[column + room.place[holes.item[first + c]]]
                    weight += room.blocks[at + a * count + c] * across
                room.spare[b] = weight
            for b in range(count):
                product = room.blocks[at + a * count + b]
                for c in range(count):
                    product += room.spare[c] * room.blocks[at + b * count + c]
                half[i, holes.item[first + b]] += product / 2
        at += count * count
