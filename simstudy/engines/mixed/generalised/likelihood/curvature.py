"""The curvature H = I + A'WA of the random effects, where A = Z F, and solutions of H u = A'r.

The first grouping's part D is block diagonal, and is eliminated unit by unit. With C its coupling
to the other effects and G = D^-1 C, these are left with S = H22 - C'G, and

    H^-1 = [[D^-1 + G S^-1 G', -G S^-1], [-S^-1 G', S^-1]].

Derivation: docs/methods/generalised.md, "The modes".
"""

from typing import NamedTuple

import numpy as np

from simstudy.core import Floats, Ints
from simstudy.engines.mixed.gaussian.blocks import invert
from simstudy.engines.mixed.generalised.likelihood.bundles import Others
from simstudy.numerics.compiled import helper, helper_in_place
from simstudy.numerics.linalg.vectors import fill
from simstudy.numerics.simd.gauss_jordan import invert_lanes
from simstudy.numerics.simd.lanes import Lanes, clear, get, put, splat, unfilled
from simstudy.numerics.simd.special import total


class Curvature(NamedTuple):
    bundles: Ints  # where each one's rows start
    first: int  # the first grouping's first slot
    loadings: Lanes  # (Q, rows), the entries of A
    inverses: Lanes  # (bundles, q, q), of D
    coupling: Lanes  # (q, links), C
    gains: Lanes  # (q, links), G
    rest: Floats  # S^-1, as Blocks lays it out


class Effects(NamedTuple):
    """A value for each random effect."""

    first: Lanes  # (q, bundles)
    others: Floats
    by_row: Lanes  # (Q, rows), those that each row has
    room: Floats


@helper
def blank_curvature(bundles: Ints, first: int, slots: int, others: Others) -> Curvature:
    q = slots - len(others.slots)
    count = len(bundles) - 1
    return Curvature(
        bundles,
        first,
        unfilled(slots, bundles[-1]),
        unfilled(count, q, q),
        unfilled(q, len(others.linked)),
        unfilled(q, len(others.linked)),
        np.zeros(others.blocks.size),
    )


@helper
def blank_effects(h: Curvature, others: Others) -> Effects:
    first = unfilled(len(h.gains), len(h.inverses))
    by_row = unfilled(len(h.loadings), h.bundles[-1])
    return Effects(first, np.zeros(len(others.unit)), by_row, np.zeros(len(others.unit)))


@helper_in_place
def _reduce_others(h: Curvature, others: Others, weight: Lanes) -> None:
    """Write C, G and S."""
    q = len(h.gains)
    base = others.blocks.base
    fill(h.rest, 0.0)
    clear(h.coupling)
    for u in range(len(base)):
        h.rest[base[u] + u] = 1.0
    for s in range(len(others.slots)):
        own = h.loadings[others.slots[s]]
        effects = others.effects[s]
        links = others.links[s]
        for i in range(q):
            coupling = h.coupling[i]
            first = h.loadings[h.first + i]
            for place in range(len(links)):
                product = get(weight, 0, place) * get(own, 0, place) * get(first, 0, place)
                put(coupling, 0, links[place], get(coupling, 0, links[place]) + product)
        for k in range(len(others.slots)):
            other = h.loadings[others.slots[k]]
            partners = others.effects[k]
            for place in range(len(links)):
                product = get(weight, 0, place) * get(own, 0, place) * get(other, 0, place)
                h.rest[np.uint64(base[effects[place]] + partners[place])] += product
    for b in range(len(h.inverses)):
        stop = np.uint64(others.starts[b + 1])
        for i in range(q):
            coupling = h.coupling[i]
            for e in range(np.uint64(others.starts[b]), stop):
                gain = splat(0.0)
                for j in range(q):
                    gain += h.inverses[b, i, j] * h.coupling[j, e]
                h.gains[i, e] = gain
                row = base[others.linked[e]]
                high = others.blocks.high[others.linked[e]]
                for f in range(e, stop):
                    if others.linked[f] >= high:
                        break
                    h.rest[np.uint64(row + others.linked[f])] -= total(gain * coupling[f])
    for u in range(len(base)):
        for v in range(others.blocks.low[u], u):
            h.rest[np.uint64(base[u] + v)] = h.rest[np.uint64(base[v] + u)]


@helper_in_place
def factorise(h: Curvature, others: Others, weight: Lanes) -> float:
    """Prepare the solutions for these weights; return ln|H|."""
    q = len(h.gains)
    loadings = h.loadings
    logarithms = splat(0.0)
    for b in range(len(h.inverses)):
        own = h.inverses[b]
        for i in range(q):
            for j in range(i + 1):
                entry = splat(1.0 * (i == j))
                for t in range(np.uint64(h.bundles[b]), np.uint64(h.bundles[b + 1])):
                    entry += weight[t] * loadings[h.first + i, t] * loadings[h.first + j, t]
                own[i, j] = entry
        logarithms += invert_lanes(own, q)
    logarithm = float(total(logarithms))
    if len(others.slots):
        _reduce_others(h, others, weight)
        logarithm += invert(others.blocks, h.rest)
    return logarithm


@helper_in_place
def _solve_others(h: Curvature, others: Others, rows: Lanes, out: Effects) -> None:
    """Write the other groupings' part of the solution, while `out.first` is the right side."""
    right = out.room
    blocks = others.blocks
    fill(right, 0.0)
    for s in range(len(others.slots)):
        own = h.loadings[others.slots[s]]
        effects = others.effects[s]
        for place in range(len(effects)):
            right[effects[place]] += get(own, 0, place) * get(rows, 0, place)
    for b in range(len(h.inverses)):
        for i in range(len(h.gains)):
            for e in range(others.starts[b], others.starts[b + 1]):
                right[others.linked[e]] -= total(h.gains[i, e] * out.first[i, b])
    fill(out.others, 0.0)
    for u in range(len(right)):
        row = np.uint64(blocks.base[u])
        for v in range(np.uint64(blocks.low[u]), np.uint64(blocks.high[u])):
            out.others[v] += h.rest[row + v] * right[u]
    for s in range(len(others.slots)):
        own = out.by_row[others.slots[s]]
        effects = others.effects[s]
        for place in range(len(effects)):
            put(own, 0, place, out.others[effects[place]])


@helper_in_place
def solve(h: Curvature, others: Others, rows: Lanes, out: Effects) -> None:
    """Write the solution of H u = A' rows."""
    q = len(h.gains)
    for i in range(q):
        own = h.loadings[h.first + i]
        for b in range(len(h.inverses)):
            right = splat(0.0)
            for t in range(np.uint64(h.bundles[b]), np.uint64(h.bundles[b + 1])):
                right += own[t] * rows[t]
            out.first[i, b] = right
    if len(others.slots):
        _solve_others(h, others, rows, out)
    for b in range(len(h.inverses)):
        for i in range(q):
            effect = splat(0.0)
            for j in range(q):
                effect += h.inverses[b, i, j] * out.first[j, b]
            for e in range(others.starts[b], others.starts[b + 1]):
                effect -= h.gains[i, e] * out.others[others.linked[e]]
            own = out.by_row[h.first + i]
            for t in range(np.uint64(h.bundles[b]), np.uint64(h.bundles[b + 1])):
                own[t] = effect
        for i in range(q):
            out.first[i, b] = out.by_row[h.first + i, h.bundles[b]]


@helper_in_place
def _pass_gains(h: Curvature, others: Others, whole: Lanes) -> None:
    """Write G S^-1 in the place of C, and add G S^-1 G' to the first grouping's `whole` inverse."""
    q = len(h.gains)
    clear(h.coupling)
    for b in range(len(h.inverses)):
        stop = np.uint64(others.starts[b + 1])
        for i in range(q):
            gains = h.gains[i]
            passed = h.coupling[i]
            for e in range(np.uint64(others.starts[b]), stop):
                row = others.blocks.base[others.linked[e]]
                high = others.blocks.high[others.linked[e]]
                own = passed[e]
                for f in range(e, stop):
                    if others.linked[f] >= high:
                        break
                    entry = h.rest[np.uint64(row + others.linked[f])]
                    own += entry * gains[f]
                    passed[f] += entry * gains[e]
                passed[e] = own
                for j in range(q):
                    whole[b, i, j] += own * h.gains[j, e]


@helper_in_place
def apply_inverse(h: Curvature, others: Others, whole: Lanes, out: Lanes) -> None:
    """Write H^-1 times each row of A, at that row's own effects, to `out` (Q, rows).

    `whole` (bundles, q, q) gets the first grouping's diagonal blocks of H^-1. C is lost.
    """
    q = len(h.gains)
    for b in range(len(whole)):
        for i in range(q):
            for j in range(q):
                whole[b, i, j] = h.inverses[b, i, j]
    _pass_gains(h, others, whole)
    clear(out)
    for i in range(q):
        own = out[h.first + i]
        for j in range(q):
            loadings = h.loadings[h.first + j]
            for b in range(len(whole)):
                entry = whole[b, i, j]
                for t in range(np.uint64(h.bundles[b]), np.uint64(h.bundles[b + 1])):
                    own[t] += entry * loadings[t]
    for s in range(len(others.slots)):
        own = out[others.slots[s]]
        loadings = h.loadings[others.slots[s]]
        effects = others.effects[s]
        links = others.links[s]
        for i in range(q):
            first = out[h.first + i]
            of_first = h.loadings[h.first + i]
            passed = h.coupling[i]
            for place in range(len(links)):
                entry = get(passed, 0, links[place])
                put(first, 0, place, get(first, 0, place) - entry * get(loadings, 0, place))
                put(own, 0, place, get(own, 0, place) - entry * get(of_first, 0, place))
        for k in range(len(others.slots)):
            other = h.loadings[others.slots[k]]
            partners = others.effects[k]
            for place in range(len(links)):
                entry = h.rest[np.uint64(others.blocks.base[effects[place]] + partners[place])]
                put(own, 0, place, get(own, 0, place) + entry * get(other, 0, place))
