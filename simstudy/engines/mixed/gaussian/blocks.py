"""The block-diagonal matrices over the effects that the first grouping leaves.

Derivation: docs/methods/mixed.md, "The inverse of V".
"""

from typing import NamedTuple

import numpy as np

from simstudy.core import Floats, Ints
from simstudy.numerics.compiled import helper, helper_in_place, helper_making_arrays
from simstudy.numerics.linalg.lapack import invert_large
from simstudy.numerics.simd.gauss_jordan import invert_block
from simstudy.numerics.simd.lanes import WIDTH, clear, read_from, unfilled_numbers, write_from
from simstudy.numerics.simd.padded import add_matrix_product, dot, dot_from, padded, read_some
from simstudy.numerics.simd.views import view

SHORT = 6  # rows, below which vectors do not pay for a padded copy
LARGE = 24  # a block of this size is worth a call to BLAS
CACHED = 96  # and of this size, if its rows can be taken as whole vectors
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
def matrix_room(size: int) -> Floats:
    """Return room for such a matrix. Its rows are written in whole vectors, beyond their ends."""
    return unfilled_numbers(padded(size + WIDTH))


@helper_making_arrays
def _multiply_large(a: Floats, b: Floats, out: Floats) -> None:
    np.dot(a, b, out)


@helper_in_place
def multiply(blocks: Blocks, a: Floats, b: Floats, out: Floats) -> None:
    u = 0
    while u < len(blocks.base):
        n = blocks.high[u] - u
        start = blocks.base[u] + u
        left = view(a, start, (n, n))
        right = view(b, start, (n, n))
        product = view(out, start, (n, n))
        if n < LARGE and n % WIDTH:
            for i in range(n):
                for j in range(n):
                    total = 0.0
                    for k in range(n):
                        total += left[i, k] * right[k, j]
                    product[i, j] = total
        elif n % WIDTH or n > CACHED:
            _multiply_large(left, right, product)
        else:
            clear(product)
            add_matrix_product(product, 1.0, left, right)
        u += n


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
        rows = view(matrix, 0, (high[0], high[0]))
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


@helper_making_arrays
def sandwich(blocks: Blocks, left: Floats, matrix: Floats, right: Floats, out: Floats) -> None:
    """Write A M B', where A and B act on each unit's effects as `left` and `right` do on slots."""
    slot, lead, width = blocks.slot, blocks.lead, blocks.width
    reach = 0  # how far apart two effects of one unit can be
    for u in range(len(slot)):
        reach = max(reach, width[u] - 1)
    length = padded(len(slot) + 2 * reach + WIDTH)
    memory = unfilled_numbers((2 * reach + 2) * length)
    clear(memory)
    bands = view(memory, length, (2 * reach + 1, length))
    for v in range(len(slot)):
        for k in range(lead[v], lead[v] + width[v]):
            bands[reach + k - v, v] = right[slot[v], slot[k]]
    _fill_sandwich(blocks, left, matrix, bands, memory, out)


@helper_in_place
def _fill_sandwich(
    blocks: Blocks, left: Floats, matrix: Floats, bands: Floats, row: Floats, out: Floats
) -> None:
    """`bands` are the diagonals of B. Entry v of a row of A M is kept at row[reach + v]."""
    base, slot, lead, width = blocks.base, blocks.slot, blocks.lead, blocks.width
    reach = len(bands) >> 1
    length = bands.shape[1]
    for u in range(len(base)):
        low, high = blocks.low[u], blocks.high[u]
        first = lead[u]
        weight = left[slot[u], slot[first]]
        if high - low == 1:
            out[base[u] + u] = weight * matrix[base[u] + u] * bands[reach, u]
            continue
        above = base[first]
        start = base[u]
        for v in range(low, high, WIDTH):
            own = weight * read_some(matrix, above + v, high - v)
            for k in range(first + 1, first + width[u]):
                own += left[slot[u], slot[k]] * read_some(matrix, base[k] + v, high - v)
            write_from(row, reach + v, own)
            write_from(out, start + v, own * read_from(bands, reach * length + v))
        for v in range(low, high if reach else low, WIDTH):
            own = read_from(out, start + v)
            for shift in range(1, reach + 1):
                for band in range(reach + shift, reach - shift - 1, -2 * shift):
                    own += read_from(bands, band * length + v) * read_from(row, band + v)
            write_from(out, start + v, own)


@helper_making_arrays
def _invert_padded_copy(a: Floats, first: int, n: int, logarithm: float) -> float:
    stride = padded(n)
    rows = unfilled_numbers(n * stride)
    for i in range(n):
        for j in range(0, n, WIDTH):
            write_from(rows, i * stride + j, read_some(a, first + i * n + j, n - j))
    logarithm = invert_block(rows, 0, n, stride, logarithm, True)
    for i in range(n):
        for j in range(n):
            a[unsigned(first + i * n + j)] = rows[unsigned(i * stride + j)]
    return logarithm


@helper_in_place
def invert(blocks: Blocks, a: Floats) -> float:
    """Invert a positive definite matrix in place; return the logarithm of its determinant."""
    logarithm = 0.0
    u = 0
    while u < len(blocks.base):
        n = blocks.high[u] - u
        start = blocks.base[u] + u
        if n < SHORT:
            logarithm = invert_block(a, start, n, n, logarithm)
        elif n > CACHED:
            logarithm += invert_large(view(a, start, (n, n)))
        elif n % WIDTH:
            logarithm = _invert_padded_copy(a, start, n, logarithm)
        else:
            logarithm = invert_block(a, start, n, n, logarithm, True)
        u += n
    return logarithm
