"""Turn independent normal numbers into correlated rows around their clusters' centres."""

import numpy as np

from simstudy.core import Floats, Ints
from simstudy.numerics.compiled import kernel
from simstudy.numerics.linalg import cholesky_semidefinite


@kernel
def semidefinite_root(matrix: Floats) -> Floats:
    """Return a lower triangular L with L L' = matrix. A dependent variable gets a zero column."""
    root = np.zeros(matrix.shape)
    for i in range(len(matrix)):
        for j in range(i + 1):
            root[i, j] = matrix[i, j]
    cholesky_semidefinite(root)
    return root


@kernel
def fill_rows(
    within_root: Floats, noise: Floats, centres: Floats, sizes: Ints, out: Floats, first: int
) -> None:
    """Write the cluster numbers to out[0] and centres + L noise to out[1:], from row `first`."""
    p, rows = noise.shape
    for i in range(p + 1):
        column, t = out[i, first : first + rows], 0
        for j in range(len(sizes)):
            members, value = column[t : t + sizes[j]], centres[i - 1, j] if i else j + 1.0
            for member in range(len(members)):
                members[member] = value
            t += sizes[j]
        for k in range(i):
            weight, source = within_root[i - 1, k], noise[k]
            for t in range(rows):
                column[t] += weight * source[t]
