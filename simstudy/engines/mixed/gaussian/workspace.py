"""Room for one evaluation of the likelihood, which all data sets of one shape use in turn."""

from typing import Any, NamedTuple

from simstudy.core import Floats
from simstudy.engines.mixed.gaussian.blocks import matrix_room
from simstudy.engines.mixed.gaussian.links import Links
from simstudy.engines.mixed.gaussian.products import Products, Shape, products_of
from simstudy.numerics.compiled import helper
from simstudy.numerics.simd.lanes import unfilled_numbers
from simstudy.numerics.simd.views import view


class Linked(NamedTuple):
    """What passes through U."""

    shrunk: Floats  # S
    passed: Floats  # I - M S
    own: Floats  # U'V^-1 U
    entries: Floats  # scratch with the pattern of Z'U
    reach: Floats  # (A, m, effects), U'V1^-1 V_a V^-1 C
    left: Floats  # (A, m, effects), U's part of what multiplies that


class Work(NamedTuple):
    """Once solved, `products` has Z'V1^-1 [Z U] and M in zz, zu and uu, and else [Z U C]'V^-1 C."""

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
    by_pair = pairs, shape.m, shape.effects
    return Linked(
        matrix_room(shape.size),
        matrix_room(shape.size),
        matrix_room(shape.size),
        unfilled_numbers(shape.entries),
        view(unfilled_numbers(pairs * shape.m * shape.effects), 0, by_pair),
        view(unfilled_numbers(pairs * shape.m * shape.effects), 0, by_pair),
    )


@helper
def workspace(links: Links | None, shape: Shape, pairs: int, slots: int) -> Work:
    q, m, count = shape.q, shape.m, shape.units
    return Work(
        shape,
        products_of(shape),
        linked_room(links, shape, pairs),
        view(unfilled_numbers((q + m + 1) * count), 0, (q + m + 1, count)),
        view(unfilled_numbers(q * q * count), 0, (q, q, count)),
        view(unfilled_numbers(3 * q * q * count), 0, (3, q, q, count)),
        view(unfilled_numbers(3 * pairs * pairs), 0, (3, pairs, pairs)),
        view(unfilled_numbers(pairs * pairs), 0, (pairs, pairs)),
        view(unfilled_numbers(pairs * slots), 0, (pairs, slots)),
        unfilled_numbers(slots),
    )
