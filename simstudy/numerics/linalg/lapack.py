"""The factor and the inverse of a large matrix inside a kernel, by LAPACK."""

import math
from typing import Any

import llvmlite.binding
import numpy as np
from numba import types
from numba.extending import get_cython_function_address

from simstudy.core import Floats
from simstudy.numerics.compiled import helper_in_place, helper_making_arrays
from simstudy.numerics.linalg.dense import cholesky

LEAST = 28  # rows, from which LAPACK finds a factor faster than `cholesky`


def _lapack(name: str) -> Any:
    """Return a helper that runs a routine on a lower triangle, and says whether it could."""
    address = get_cython_function_address("scipy.linalg.cython_lapack", name)
    llvmlite.binding.add_symbol(f"simstudy_{name}", address)  # a name that cached code can find
    text, whole, real = map(types.CPointer, (types.uint8, types.int32, types.float64))
    routine = types.ExternalFunction(
        f"simstudy_{name}", types.void(text, whole, real, whole, whole)
    )

    def run(a: Floats) -> bool:
        upper = np.full(1, ord("U"), np.uint8)  # LAPACK reads by columns
        size = np.full(1, len(a), np.int32)
        failed = np.zeros(1, np.int32)
        routine(upper.ctypes, size.ctypes, a.ctypes, size.ctypes, failed.ctypes)
        return bool(failed[0] == 0)

    run.__name__ = run.__qualname__ = name
    return helper_making_arrays(run)


_factor, _invert_factor = _lapack("dpotrf"), _lapack("dpotri")


@helper_in_place
def factor_large(a: Floats) -> bool:
    """Overwrite the lower triangle of `a` with its Cholesky factor; say whether there is one."""
    if len(a) < LEAST:
        return cholesky(a) > 0
    return bool(_factor(a) and a[-1, -1] > 0)  # a NaN spreads to the last pivot


@helper_in_place
def invert_large_factor(root: Floats, out: Floats) -> None:
    """Write (L L')^-1 to `out`, which may be `root`, where L is the lower triangle of `root`."""
    for u in range(len(root)):
        for v in range(u + 1):
            out[u, v] = root[u, v]
    _invert_factor(out)
    for u in range(len(root)):
        for v in range(u):
            out[v, u] = out[u, v]


@helper_in_place
def invert_large(a: Floats) -> float:
    """Invert a definite matrix, given by its upper triangle; return its determinant's logarithm."""
    for u in range(len(a)):
        for v in range(u):
            a[u, v] = a[v, u]
    if not factor_large(a):
        return math.nan
    logarithm = 0.0
    for u in range(len(a)):
        logarithm += 2 * math.log(a[u, u])
    invert_large_factor(a, a)
    return logarithm
