"""The block-diagonal matrices over the effects that the first grouping leaves."""

from typing import NamedTuple

import numpy as np

from simstudy.core import Floats, Ints
from simstudy.numerics.compiled import helper, helper_in_place
from simstudy.numerics.linalg.dense import invert_block
from simstudy.numerics.linalg.lapack import invert_large
from simstudy.numerics.linalg.vectors import add, add_product, assign
from simstudy.numerics.simd.lanes import WIDTH, clear
from simstudy.numerics.simd.padded import add_matrix_product, dot, dot_from, invert_matrix

LARGE = 24  # a block of this size is worth a call to BLAS
CACHED = 96  # and of this size, if its rows are whole vectors
unsigned = np.uint64  # an index that needs no test for counting from the end


class Blocks(NamedTuple):
    """The layout of such a matrix, whose entry (u, v) is at base[u] + v of a flat array."""

    size: int  # of that array
    base: Ints
    low: Ints  # effect u is in the block low[u]:high[u]
    high: Ints
    slot: Ints
    lead: Ints  # the effects of its own unit are lead[u]:lead[u] + width[u]
    width: Ints


@helper
def square(blocks: Blocks, matrix: Floats, u: int) -> Floats:
    """Return the block that starts at effect u."""
    n, start = blocks.high[u] - u, blocks.base[u] + u
    return matrix[start : start + n * n].reshape(n, n)


@helper
def multiply(blocks: Blocks, a: Floats, b: Floats, out: Floats) -> None:
    base, low, high = blocks.base, blocks.low, blocks.high
    for u in range(len(base)):
        n = high[u] - low[u]
        if n < LARGE and n % WIDTH:
            for v in range(low[u], high[u]):
                total = 0.0
                for k in range(low[u], high[u]):
                    total += a[base[u] + k] * b[base[k] + v]
                out[base[u] + v] = total
        elif u == low[u] and (n % WIDTH or n > CACHED):
            np.dot(square(blocks, a, u), square(blocks, b, u), square(blocks, out, u))
        elif u == low[u]:
            clear(square(blocks, out, u))
            add_matrix_product(
                square(blocks, out, u), 1.0, square(blocks, a, u), square(blocks, b, u)
            )


@helper_in_place
def trace_of_product(blocks: Blocks, a: Floats, b: Floats) -> float:
    base = blocks.base
    total = 0.0
    for u in range(len(base)):
        own = 0.0
        for v in range(unsigned(blocks.low[u]), unsigned(blocks.high[u])):
            own += a[unsigned(base[u]) + v] * b[unsigned(base[v] + u)]
        total += own
    return total


@helper_in_place
def add_applied(blocks: Blocks, out: Floats, weight: float, matrix: Floats, x: Floats) -> None:
    """Add the matrix times each row of `x` (m, effects) to that row of `out`."""
    base, low, high = blocks.base, blocks.low, blocks.high
    if high[0] == x.shape[1]:  # one block, of whole vectors
        rows = matrix.reshape((high[0], high[0]))
        for c in range(len(x)):
            for u in range(len(rows)):
                out[c, u] += weight * dot(rows[u], x[c])
        return
    for u in range(len(base)):
        start = base[u] + low[u]
        n = high[u] - low[u]
        for c in range(len(x)):
            if n == 1:
                out[c, u] += weight * matrix[unsigned(start)] * x[c, u]
            else:
                out[c, u] += weight * dot_from(matrix, start, x[c], low[u], n)


@helper
def sandwich(blocks: Blocks, left: Floats, matrix: Floats, right: Floats, out: Floats) -> None:
    """Write A M B', where A and B act on each unit's effects as `left` and `right` do on slots."""
    slot, lead, width = blocks.slot, blocks.lead, blocks.width
    reach = 0  # how far apart two effects of one unit can be
    for u in range(len(slot)):
        reach = max(reach, width[u] - 1)
    bands = np.zeros((2 * reach + 1, len(slot)))
    for v in range(len(slot)):
        for k in range(lead[v], lead[v] + width[v]):
            bands[reach + k - v, v] = right[slot[v], slot[k]]
    _fill_sandwich(blocks, left, matrix, bands, np.empty(len(slot)), out)


@helper_in_place
def _fill_sandwich(
    blocks: Blocks, left: Floats, matrix: Floats, bands: Floats, row: Floats, out: Floats
) -> None:
    """`bands` are the diagonals of B."""
    base, slot, lead, width = blocks.base, blocks.slot, blocks.lead, blocks.width
    reach = len(bands) // 2
    for u in range(len(base)):
        low, high = blocks.low[u], blocks.high[u]
        n = high - low
        if n == 1:
            out[base[u] + u] = left[slot[u], slot[u]] * matrix[base[u] + u] * bands[reach, u]
            continue
        own, target = row[low:high], out[base[u] + low : base[u] + high]
        assign(own, left[slot[u], slot[lead[u]]], matrix[base[lead[u]] + low :])
        for k in range(lead[u] + 1, lead[u] + width[u]):
            add(own, left[slot[u], slot[k]], matrix[base[k] + low :])
        diagonal = bands[reach, low:]
        for v in range(n):
            target[v] = own[v] * diagonal[v]
        for shift in range(1, min(reach + 1, n)):
            add_product(target[: n - shift], 1.0, bands[reach + shift, low:], own[shift:])
            add_product(target[shift:], 1.0, bands[reach - shift, low + shift :], own)


@helper
def invert(blocks: Blocks, a: Floats) -> float:
    """Invert a positive definite matrix in place; return the logarithm of its determinant."""
    logarithm = 0.0
    u = 0
    while u < len(blocks.base):
        n = blocks.high[u] - u
        if n % WIDTH == 0 and n <= CACHED:
            logarithm += invert_matrix(square(blocks, a, u))
        elif n >= 2 * LARGE:
            logarithm += invert_large(square(blocks, a, u))
        else:
            logarithm = invert_block(a, blocks.base[u] + u, n, n, logarithm)
        u += n
    return logarithm
