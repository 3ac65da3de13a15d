"""Apply the inverse of V = I + Z P Z' + U P U' to cross-products, where P = F F' by unit.

V1 = I + Z P Z' links no two units of Z, and each column of F changes it by rank one. Then, with
M = U'V1^-1 U and S = F (I + F'M F)^-1 F', Woodbury's identity gives

    V^-1 = V1^-1 - V1^-1 U S U'V1^-1,      |V| = |V1| |I + F'M F|.

Derivation: docs/methods/mixed.md, "The inverse of V".
"""

from typing import Any, NamedTuple

from simstudy.core import Floats, Ints
from simstudy.engines.mixed.gaussian.blocks import (
    Blocks,
    add_applied,
    invert,
    matrix_room,
    sandwich,
    unsigned,
)
from simstudy.engines.mixed.gaussian.covariance_coordinates import fill_directions, invertible
from simstudy.engines.mixed.gaussian.links import (
    Links,
    add_collected,
    add_outer,
    add_scaled,
    take_off,
)
from simstudy.engines.mixed.gaussian.products import Products, Shape, products_of
from simstudy.numerics.compiled import helper, helper_in_place, helper_making_arrays
from simstudy.numerics.simd.lanes import (
    SHIFT,
    WIDTH,
    clear,
    read,
    read_from,
    splat,
    sqrt,
    unfilled_numbers,
    write,
    write_from,
)
from simstudy.numerics.simd.padded import add, add_product, assign, dot, dot_from
from simstudy.numerics.simd.special import log, total
from simstudy.numerics.simd.views import room

FACTORS = 8  # of a determinant, which are multiplied before a logarithm is taken


class Linked(NamedTuple):
    """What passes through U."""

    shrunk: Floats  # S
    passed: Floats  # I - M S
    own: Floats  # U'V^-1 U
    entries: Floats  # scratch with the pattern of Z'U
    reach: Floats  # (A, m, effects), U'V1^-1 V_a V^-1 C
    left: Floats  # (A, m, effects), U's part of what multiplies that


class Work(NamedTuple):
    """Room for one evaluation, which all data sets of one shape use in turn.

    Once solved, `products` has Z'V1^-1 [Z U] and M in zz, zu and uu, and else [Z U C]'V^-1 C.
    """

    shape: Shape
    products: Products
    linked: Any  # Linked, or None without U
    along: Floats  # (q + m + 1, J), scratch
    own: Floats  # (q, q, J), the diagonal blocks of Z'V^-1 Z
    others: Floats  # (3, q, q, J), what multiplies zz in each part of `pairwise`
    pairwise: Floats  # (3, A, A)
    exact: Floats  # (A, A), the Hessian
    directions: Floats  # (A, Q), that the coordinates move
    sizes: Floats  # (Q,), D


@helper
def linked_room(links: Links | None, shape: Shape, pairs: int) -> Linked | None:
    if links is None:
        return None
    return Linked(
        matrix_room(shape.size),
        matrix_room(shape.size),
        matrix_room(shape.size),
        unfilled_numbers(shape.entries),
        room(pairs, shape.m, shape.effects),
        room(pairs, shape.m, shape.effects),
    )


@helper
def workspace(links: Links | None, shape: Shape, pairs: int, slots: int) -> Work:
    q, m, count = shape.q, shape.m, shape.units
    return Work(
        shape,
        products_of(shape),
        linked_room(links, shape, pairs),
        room(q + m + 1, count),
        room(q, q, count),
        room(3, q, q, count),
        room(3, pairs, pairs),
        room(pairs, pairs),
        room(pairs, slots),
        unfilled_numbers(slots),
    )


@helper_in_place
def normalise(along: Floats) -> float:
    """Divide each unit's numbers by the root of 1 plus its last, which becomes that factor.

    Return the sum of the logarithms of what is under the roots.
    """
    cells = along.shape[1] >> SHIFT
    last = (len(along) - 1) * cells
    logarithms = splat(0.0)
    running = splat(1.0)
    for cell in range(cells):
        denominator = 1.0 + read(along, last + cell)
        running *= denominator
        if cell % FACTORS == FACTORS - 1 or cell == cells - 1:
            logarithms += log(running)
            running = splat(1.0)
        write(along, last + cell, 1.0 / sqrt(denominator))
    for k in range(len(along) - 1):
        for cell in range(cells):
            write(along, k * cells + cell, read(along, k * cells + cell) * read(along, last + cell))
    return float(total(logarithms))


@helper_in_place
def absorb_linked(
    links: Links, products: Products, column: Floats, along: Floats, along_u: Floats
) -> None:
    """Follow `absorb` in the products with U."""
    _, _, _, zu, uu, uc, _ = products
    q = len(zu)
    clear(along_u)
    for i in range(q):
        add_scaled(links, along_u, column[i], along[-1], zu[i])
    for i in range(q):
        add_scaled(links, zu[i], -1.0, along[i], along_u)
    add_collected(links, uc, -1.0, along_u, along[q:-1])
    add_outer(links, uu, -1.0, along_u, along_u)


@helper_in_place
def absorb(products: Products, column: Floats, along: Floats) -> float:
    """Add one column of F, from Z's first slot on, to V1; return the rise in ln|V1|."""
    _, zz, zc, _, _, _, cc = products
    q, m, _ = zc.shape
    along_z, along_c, square = along[:q], along[q : q + m], along[q + m]
    clear(along)
    for i in range(q):
        add(along_z, column[i], zz[i])
        add(along_c, column[i], zc[i])
    for i in range(q):
        add(square, column[i], along_z[i])
    rise = normalise(along)

    for i in range(q):
        for k in range(q):
            add_product(zz[i, k], -1.0, along_z[i], along_z[k])
        for c in range(m):
            add_product(zc[i, c], -1.0, along_z[i], along_c[c])
    for c in range(m):
        for d in range(c + 1):
            cc[c, d] -= dot(along_c[c], along_c[d])
    return rise


@helper_in_place
def complement(blocks: Blocks, core: Floats, scaled: Floats) -> None:
    """Turn F'M F into I - N. The diagonal is that of N F'M F, which loses no digits near 0."""
    base = blocks.base
    for u in range(len(base)):
        start = base[u] + blocks.low[u]
        stop = base[u] + blocks.high[u]
        diagonal = dot_from(core, start, scaled, start, stop - start)
        whole = stop - (stop - start) % WIDTH
        for k in range(start, whole, WIDTH):
            write_from(scaled, k, -1.0 * read_from(core, k))
        for k in range(unsigned(whole), unsigned(stop)):
            scaled[k] = -core[k]
        scaled[base[u] + u] = diagonal


@helper_making_arrays
def pass_through(blocks: Blocks, uu: Floats, coordinates: Any, out: Linked) -> float:
    """Write S, I - M S and U'V^-1 U; return ln|I + F'M F|. `coordinates` give `invertible` F.

    With N = (I + F'M F)^-1, these are F N F', F^-T N F' and F^-T (I - N) F^-1, so none needs a
    product of two large matrices.
    """
    base = blocks.base
    factor, cofactor = invertible(*coordinates)
    turned = factor.T.copy()
    scaled = matrix_room(blocks.size)
    core = matrix_room(blocks.size)
    sandwich(blocks, turned, uu, turned, scaled)
    for k in range(0, blocks.size, WIDTH):
        write_from(core, k, read_from(scaled, k))
    for u in range(len(base)):
        core[base[u] + u] += 1
    logarithm = invert(blocks, core)
    complement(blocks, core, scaled)
    sandwich(blocks, factor, core, factor, out.shrunk)
    sandwich(blocks, cofactor, core, factor, out.passed)
    sandwich(blocks, cofactor, scaled, cofactor, out.own)
    return logarithm


@helper_in_place
def solve_linked(links: Links, products: Products, linked: Linked) -> None:
    """Go from V1 to V in the products with C."""
    _, _, zc, zu, _, uc, cc = products
    modes, scores = linked.reach[0], linked.left[0]  # which are not yet in use
    clear(modes)
    clear(scores)
    add_applied(links.blocks, modes, 1.0, linked.shrunk, uc)
    add_applied(links.blocks, scores, 1.0, linked.passed, uc)
    for c in range(len(cc)):
        for d in range(c + 1):
            cc[c, d] -= dot(uc[c], modes[d])
    for i in range(len(zc)):
        take_off(links, zc[i], zu[i], modes)
    assign(uc, 1.0, scores)


@helper_in_place
def solve(
    links: Links | None,
    products: Floats,
    theta: Floats,
    basis: Floats,
    pairs: Ints,
    factor: Floats,
    work: Work,
) -> float:
    """Write F, and the products of a data set under V^-1; return ln|V|."""
    fill_directions(theta, basis, pairs, factor, work.directions, work.sizes)
    assign(work.products.flat, 1.0, products)
    logarithm = 0.0
    for j in range(work.shape.first, work.shape.first + work.shape.q):
        column = factor[work.shape.first :, j]
        logarithm += absorb(work.products, column, work.along)
        if links is not None:
            absorb_linked(links, work.products, column, work.along, work.linked.entries)
    if links is not None:
        coordinates = theta, basis, pairs, work.directions, work.sizes
        logarithm += pass_through(links.blocks, work.products.uu, coordinates, work.linked)
        solve_linked(links, work.products, work.linked)
    return logarithm


@helper_in_place
def whiten(products: Products, upper: Floats) -> None:
    """Replace the products of Z and U with C by those with C `upper`."""
    for i in range(len(products.zc) + 1):
        rows = products.zc[i] if i < len(products.zc) else products.uc
        for c in range(len(rows) - 1 if rows.size else -1, -1, -1):
            assign(rows[c], upper[c, c], rows[c])
            for d in range(c):
                add(rows[c], upper[d, c], rows[d])
