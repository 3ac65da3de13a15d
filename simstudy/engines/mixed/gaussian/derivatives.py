"""The sums behind the likelihood's derivatives, with respect to the entries of P.

V is linear in these entries. With V_a its derivative, and C whitened so that C'V^-1 C = I:

    trace[a] = tr(V^-1 V_a)                   quadratics[a] = C'V^-1 V_a V^-1 C
    pairwise[0, a, b] = tr(V^-1 V_a V^-1 V_b)
    pairwise[1:, a, b] = the diagonal of C'V^-1 V_a V^-1 V_b V^-1 C, summed over X, and for y

V_a is Z E Z' or U E U', where E is e_i e_j' + e_j e_i' in each unit, halved for a variance.
Derivation: docs/methods/mixed.md, "Derivatives".
"""

import numpy as np

from simstudy.core import Floats, Ints
from simstudy.engines.mixed.gaussian.blocks import (
    Blocks,
    add_applied,
    matrix_room,
    multiply,
    sandwich,
    trace_of_product,
    unsigned,
)
from simstudy.engines.mixed.gaussian.links import (
    Links,
    add_collected,
    add_outer,
    take_off_products,
    times_matrix,
)
from simstudy.engines.mixed.gaussian.products import Shape
from simstudy.engines.mixed.gaussian.solve import Work
from simstudy.numerics.compiled import helper_in_place, helper_making_arrays
from simstudy.numerics.linalg.vectors import fill
from simstudy.numerics.simd.lanes import clear
from simstudy.numerics.simd.padded import add, add_product, assign, dot, dot_from, sum_of
from simstudy.numerics.simd.views import room, view


@helper_in_place
def half(pairs: Ints, a: int) -> float:
    return 0.5 if pairs[a, 0] == pairs[a, 1] else 1.0


@helper_in_place
def first_pairs(shape: Shape, pairs: Ints) -> tuple[int, int]:
    """Return the range of the parameters that belong to Z."""
    start = stop = 0
    for a in range(len(pairs)):
        start += pairs[a, 0] < shape.first
        stop += pairs[a, 0] < shape.first + shape.q
    return start, stop


@helper_in_place
def add_first(work: Work, pairs: Ints, trace: Floats, quadratics: Floats) -> None:
    """Add the terms that stay inside a unit of Z."""
    zz, zc = work.products.zz, work.products.zc
    own, others, first = work.own, work.others, work.shape.first
    q, m, _ = zc.shape
    clear(others)
    add(others[0], 2.0, own)
    add(others[0], -1.0, zz)
    for i in range(q):
        for k in range(i + 1):  # all three are symmetric, and only this triangle is read
            for c in range(m):
                add_product(others[1 + (c == m - 1), i, k], 1.0, zc[i, c], zc[k, c])
    start, stop = first_pairs(work.shape, pairs)
    for a in range(start, stop):
        i = pairs[a, 0] - first
        j = pairs[a, 1] - first
        trace[a] = 2 * half(pairs, a) * sum_of(own[i, j])
        for c in range(m):
            for d in range(c + 1):
                other = dot(zc[j, c], zc[i, d]) if i != j else 0.0
                quadratics[a, c, d] = quadratics[a, d, c] = dot(zc[i, c], zc[j, d]) + other
        for b in range(start, a + 1):
            # tr(E_a X E_b Y) has a term for each order of the slots of a, and of those of b.
            for side_a in range(1 + (i != j)):
                for side_b in range(1 + (pairs[b, 0] != pairs[b, 1])):
                    x = zz[pairs[a, side_a] - first, pairs[b, side_b] - first]
                    k = pairs[a, 1 - side_a] - first
                    n = pairs[b, 1 - side_b] - first
                    for part in range(3):
                        work.pairwise[part, a, b] += dot(x, others[part, max(k, n), min(k, n)])


@helper_in_place
def add_quadratics(links: Links, work: Work, pairs: Ints, quadratics: Floats) -> None:
    """Fill in U's `quadratics`; add what passes through U to pairwise[1:], and keep its factors."""
    _, _, zc, zu, uu, uc, _ = work.products
    blocks, reach, left = links.blocks, work.linked.reach, work.linked.left
    m = len(uc)
    clear(reach)
    clear(left)
    start, stop = first_pairs(work.shape, pairs)
    for a in range(len(pairs)):
        i, j = pairs[a, 0], pairs[a, 1]
        if start <= a < stop:
            i, j = i - work.shape.first, j - work.shape.first
            add_collected(links, reach[a], 1.0, zu[i], zc[j])
            if i != j:
                add_collected(links, reach[a], 1.0, zu[j], zc[i])
        else:
            for u in range(len(blocks.slot)):
                if blocks.slot[u] == i:
                    for c in range(m):
                        left[a, c, u], left[a, c, u + j - i] = uc[c, u + j - i], uc[c, u]
            add_applied(blocks, reach[a], 1.0, uu, left[a])
            for c in range(m):
                for d in range(c + 1):
                    quadratics[a, c, d] = quadratics[a, d, c] = dot(left[a, c], uc[d])
        add_applied(blocks, left[a], -1.0, work.linked.shrunk, reach[a])
    for a in range(len(pairs)):
        for b in range(a + 1):
            one, other = (a, b) if start <= a < stop else (b, a)
            work.pairwise[1, a, b] += dot(reach[one, :-1], left[other, :-1])
            work.pairwise[2, a, b] += dot(reach[one, -1], left[other, -1])


@helper_in_place
def rows_product(blocks: Blocks, a: Floats, b: Floats, pair: Ints) -> float:
    """Return the sum, over U's units, of a's row for one slot times b's row for the other."""
    base, low, high = blocks.base, blocks.low, blocks.high
    total = 0.0
    for u in range(len(base)):
        if blocks.slot[u] == pair[0]:
            twin = u + pair[1] - pair[0]
            total += dot_from(a, base[u] + low[u], b, base[twin] + low[u], high[u] - low[u])
    return total


@helper_in_place
def fill_change(links: Links, zu: Floats, i: int, j: int, out: Floats) -> None:
    """Write U'V1^-1 V_a V1^-1 U, for the parameter of Z's slots i and j."""
    clear(out)
    for side in range(1 + (i != j)):
        add_outer(links, out, 1.0, zu[j if side else i], zu[i if side else j])


@helper_making_arrays
def add_reaching(
    links: Links,
    shape: Shape,
    zu: Floats,
    passed: Floats,
    pairs: Ints,
    factor: Floats,
    pairwise: Floats,
) -> None:
    """Add the traces that reach from Z's effects through U."""
    blocks = links.blocks
    relative = np.empty(factor.shape)  # P, and S = P (I - M S)
    unit = np.empty(factor.shape)
    for i in range(len(factor)):
        for j in range(len(factor)):
            relative[i, j] = dot_from(factor[i], 0, factor[j], 0, len(factor))
            unit[i, j] = i == j
    start, stop = first_pairs(shape, pairs)
    change = matrix_room(blocks.size)
    onward = matrix_room(blocks.size)
    shrunk = room(stop - start, len(change))
    for a in range(start, stop):
        fill_change(links, zu, pairs[a, 0] - shape.first, pairs[a, 1] - shape.first, change)
        multiply(blocks, passed, change, onward)
        sandwich(blocks, relative, onward, unit, shrunk[a - start])
        for b in range(len(pairs)):
            total = 0.0
            if start <= b <= a:
                total = trace_of_product(blocks, shrunk[a - start], shrunk[b - start])
            elif not start <= b < stop:
                total = 2 * half(pairs, b) * rows_product(blocks, onward, passed, pairs[b])
            pairwise[0, max(a, b), min(a, b)] += total


@helper_making_arrays
def add_others(blocks: Blocks, own: Floats, pairs: Ints, trace: Floats, pairwise: Floats) -> None:
    """Add the traces among U's effects; `own` is U'V^-1 U."""
    base, slot, low, high = blocks.base, blocks.slot, blocks.low, blocks.high
    members = np.empty(len(base), np.int64)  # the effects of one slot
    before = np.empty(len(base) + 1, np.int64)  # how many of them precede each effect
    before[0] = 0
    for b in range(len(pairs)):
        for v in range(len(base)):
            members[before[v]] = v
            before[v + 1] = before[v] + (slot[v] == pairs[b, 0])
        shift = pairs[b, 1] - pairs[b, 0]
        for a in range(b, len(pairs) if before[-1] else b):
            weight = 2 * half(pairs, a)
            for u in range(len(base)):
                if slot[u] != pairs[a, 0]:
                    continue
                row = base[u]
                twin = base[u + pairs[a, 1] - pairs[a, 0]]
                trace[a] += weight * own[twin + u] if a == b else 0.0
                direct = crossed = 0.0
                for place in range(unsigned(before[low[u]]), unsigned(before[high[u]])):
                    v = members[place]
                    direct += own[unsigned(row + v)] * own[unsigned(twin + v + shift)]
                    crossed += own[unsigned(row + v + shift)] * own[unsigned(twin + v)]
                pairwise[0, a, b] += weight * half(pairs, b) * (direct + crossed)


@helper_in_place
def differentiate(
    links: Links | None, work: Work, factor: Floats, pairs: Ints, trace: Floats, quadratics: Floats
) -> None:
    """Fill in the sums, `pairwise` for a >= b, and the diagonal blocks of Z'V^-1 Z."""
    fill(view(work.pairwise, 0, (work.pairwise.size,)), 0.0)
    assign(work.own, 1.0, work.products.zz)
    if links is not None:
        zu, moved = work.products.zu, work.linked.entries
        for k in range(len(zu)):
            times_matrix(links, moved, zu[k], work.linked.shrunk)
            for i in range(len(zu)):
                take_off_products(links, work.own[i, k], zu[i], moved)
        add_quadratics(links, work, pairs, quadratics)
        add_reaching(links, work.shape, zu, work.linked.passed, pairs, factor, work.pairwise)
        add_others(links.blocks, work.linked.own, pairs, trace, work.pairwise)
    add_first(work, pairs, trace, quadratics)
