"""What a pattern's random effects add to the sums.

An entry of P has V_a = Z E Z', and V^-1 = I - Y Y'. So all their terms follow from products with
Y and V^-1 Z, which have a row for each effect. Derivation: docs/methods/trials.md, "Residual
structures".
"""

from typing import NamedTuple

import numpy as np

from simstudy.core import Floats, Ints
from simstudy.engines.mixed.gaussian.derivatives import half
from simstudy.engines.mixed.gaussian.residuals.sums import TRACES, Sums, add_over_blocks, add_to_b
from simstudy.numerics.compiled import helper, helper_in_place
from simstudy.numerics.linalg.vectors import assign


class Reach(NamedTuple):
    """V's other derivatives D, by the last parameters, as seen through S: Y beside V^-1 Z."""

    between: Floats  # (parameters, 2 q, 2 q), S'D S
    across: Floats  # (parameters, 2 q, J m), S'D U


@helper_in_place
def exchange(slot: Ints, pairs: Ints, a: int, rows: Floats, out: Floats) -> None:
    """Write E times `rows` (q, any) to `out`, for one entry of P."""
    out.fill(0.0)
    for u in range(len(slot)):
        if slot[u] == pairs[a, 0]:
            twin = u + pairs[a, 1] - pairs[a, 0]
            assign(out[u], 1.0, rows[twin])
            assign(out[twin], 1.0, rows[u])


@helper_in_place
def traced(slot: Ints, pairs: Ints, a: int, matrix: Floats, first: int) -> float:
    """Return tr(E M), for the symmetric M that `matrix` holds from row and column `first` on."""
    total = 0.0
    for u in range(len(slot)):
        if slot[u] == pairs[a, 0]:
            total += matrix[first + u, first + u + pairs[a, 1] - pairs[a, 0]]
    return 2 * half(pairs, a) * total


@helper_in_place
def _add_traces_of_others(
    slot: Ints, pairs: Ints, between: Floats, blocks: int, trace: Floats, pairwise: Floats
) -> None:
    q = len(slot)
    first = len(trace) - len(between)
    for d in range(len(between)):
        a = first + d
        for u in range(q):
            trace[a] -= blocks * between[d, u, u]
        for b in range(len(pairs)):
            pairwise[a, b] += blocks * traced(slot, pairs, b, between[d], q)
        for e in range(d + 1):
            total = 0.0
            for u in range(q):
                for v in range(q):
                    total += between[d, u, v] * between[e, u, v]
            pairwise[a, first + e] += blocks * total


@helper
def add_effects(
    slot: Ints, pairs: Ints, precision: Floats, scores: Floats, reach: Reach, sums: Sums
) -> None:
    """`precision` is Z'V^-1 Z, and `scores` are Z'U (q, J m)."""
    q, width = scores.shape
    blocks = width // sums.quadratics.shape[1]
    traces = sums.pairwise[TRACES]
    _add_traces_of_others(slot, pairs, reach.between, blocks, sums.trace, traces)
    turned = np.empty((len(pairs), q * width))  # E Z'U
    moved = np.empty((len(pairs), q * width))  # Z'V^-1 V_a U
    spare = np.empty((q, q))
    for a in range(len(pairs)):
        sums.trace[a] += blocks * traced(slot, pairs, a, precision, 0)
        exchange(slot, pairs, a, precision, spare)
        middle = np.dot(precision, spare)
        for b in range(a + 1):
            traces[a, b] += blocks * traced(slot, pairs, b, middle, 0)
        own = turned[a].reshape(q, width)
        exchange(slot, pairs, a, scores, own)
        np.dot(precision, own, moved[a].reshape(q, width))
        add_over_blocks(scores, own, 1.0, sums.quadratics[a])
    halves = reach.across.reshape(len(reach.across), 2 * q * width)
    by_y = halves[:, : q * width].copy()
    first = len(sums.trace) - len(halves)
    add_to_b(moved, turned, 1.0, 0, 0, False, sums)
    if len(halves):
        add_to_b(halves[:, q * width :].copy(), turned, 1.0, first, 0, True, sums)
        add_to_b(by_y, by_y, -1.0, first, first, False, sums)
