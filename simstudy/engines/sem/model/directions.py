"""One group's model as the kernels read it: its levels, and the directions of its parameters.

Each free cell changes its level's covariances by u v' + v u' and the means by u times v's last
entry, for two vectors u and v over the items and a constant. With K[a] the total effects of a on
the items, and C[b] the items' covariances with b:

    a covariance of a and b    u = (K[a], 0)    v = (K[b], 0)       halved for a variance
    a path to a from b         u = (K[a], 0)    v = (C[b], mean of b)
    an intercept of a          u = (K[a], 0)    v = (0, 1)

Derivation: docs/methods/sem.md, "Directions".
"""

from typing import NamedTuple

import numpy as np

from simstudy.core import Floats, Ints
from simstudy.models.lavaan.ram import COVARIANCE, MEAN, PATH, Lists, Ram, from_cells

VECTOR = np.dtype([("level", "i8"), ("kind", "i8"), ("variable", "u4")], align=True)
DIRECTION = np.dtype(
    [("level", "i8"), ("kind", "i8"), ("weight", "f8")]
    + [(name, "u4") for name in ("a", "b", "u", "v", "column")],
    align=True,
)


class Model(NamedTuple):
    """Vectors and directions come by level, and paths first in each."""

    levels: tuple[Ram, ...]
    vectors: np.ndarray  # of the kind of cell that has it as v
    support: Lists  # each vector's entries that are not always zero
    directions: np.ndarray
    places: Ints  # the place in theta of each of the directions' columns, in rising order
    below: Ints  # (levels + 1, 2): how many vectors, and directions, come before each level's
    absent: Floats  # (levels, p), 1 where an item has no variance at a level


def compiled(levels: tuple[Ram, ...], p: int, free: int) -> Model:
    """Return the model of p items, with a direction for each cell of theta[:free]."""
    vectors: dict[tuple[int, int, int], int] = {}
    used = {k for ram in levels for k in ram.cells["parameter"].tolist() if 0 <= k < free}
    columns = {parameter: column for column, parameter in enumerate(sorted(used))}
    support: list[list[bool]] = []
    directions = []
    below = [(0, 0)]
    absent = np.empty((len(levels), p))
    for level, ram in enumerate(levels):
        stated, cells = np.zeros((ram.size, ram.size)), ram.cells.tolist()
        for kind, a, b, parameter, value in sorted(cells, key=lambda cell: cell[0]):
            if kind == COVARIANCE:
                stated[a, b] = stated[b, a] = 1
            if 0 <= parameter < free:
                u = vectors.setdefault((level, COVARIANCE, a), len(vectors))
                v = vectors.setdefault((level, kind, b * (kind != MEAN)), len(vectors))
                weight = value / 2 if kind == COVARIANCE and a == b else value
                directions.append((level, kind, weight, a, b, u, v, columns[parameter]))
        covaries = ram.reaches[:p] @ stated @ ram.reaches.T > 0
        absent[level] = ~np.diag(covaries)
        for _, kind, variable in list(vectors)[len(support) :]:
            among = (covaries if kind == PATH else ram.reaches[:p])[:, variable] & (kind != MEAN)
            support.append([*among.tolist(), kind != COVARIANCE])
        below.append((len(vectors), len(directions)))
    return Model(
        levels,
        np.array(list(vectors), VECTOR),
        Lists.of(np.array(support, bool).reshape(-1, p + 1)),
        np.array(directions, DIRECTION),
        np.array(list(columns), np.int64),
        np.array(below),
        absent,
    )


def for_finite_clusters(within: Ram, between: Ram, p: int, both: range, size: int) -> Ram:
    """Return a between level of p items that implies B - W / size for the items `both`.

    Each item is the sum of its twins in two copies: one of the between level, and one of the
    within level with negative covariances and no means.
    """
    shift = p + between.size
    cells = [(kind, a + p, b + p, *rest) for kind, a, b, *rest in between.cells.tolist()]
    cells += [
        (kind, a + shift, b + shift, parameter, value if kind == PATH else -value / size)
        for kind, a, b, parameter, value in within.cells.tolist()
        if kind != MEAN
    ]
    cells += [(PATH, i, i + p, -1, 1.0) for i in range(p)]
    cells += [(PATH, i, i + shift, -1, 1.0) for i in both]
    return from_cells(cells, shift + within.size)
