"""Small matrices that are stacked along the last axis, (n, n, N), taken eight at a time."""

from typing import Any

from llvmlite import ir
from numba import types
from numba.core import cgutils
from numba.extending import intrinsic
from numba.np.arrayobj import populate_array

from simstudy.core import Floats
from simstudy.numerics.compiled import helper_inlined, helper_making_arrays
from simstudy.numerics.simd import lanes, special
from simstudy.numerics.simd.gauss_jordan import invert_lanes
from simstudy.numerics.simd.instructions import LANES, VECTOR
from simstudy.numerics.simd.lanes import WIDTH, Lanes
from simstudy.numerics.simd.padded import read_some

SMALL = 4


@intrinsic  # type: ignore[untyped-decorator]
def small_matrix(_: Any) -> Any:
    """Return unfilled lanes (SMALL, SMALL) on the caller's stack, which it must not return."""
    kind = types.Array(LANES, 2, "C")

    def generate(context: Any, builder: Any, *_: Any) -> Any:
        array = context.make_array(kind)(context, builder)
        data = cgutils.alloca_once(builder, VECTOR, SMALL * SMALL)
        size, side = (ir.IntType(64)(n) for n in (8 * WIDTH, SMALL))
        strides = [builder.mul(side, size), size]
        populate_array(array, data, [side, side], strides, size, meminfo=None)
        return array._getvalue()

    return kind(), generate


@helper_inlined
def _set_eight(row: Floats, first: int, values: Lanes) -> None:
    if first + WIDTH <= len(row):
        lanes.write(row[first:], 0, values)
        return
    spare = small_matrix()
    spare[0, 0] = values
    for lane in range(len(row) - first):
        row[first + lane] = lanes.get(spare, 0, lane)


@helper_inlined
def load(matrices: Floats, first: int, out: Lanes, n: int) -> None:
    for a in range(n):
        for b in range(n):
            out[a, b] = read_some(matrices[a, b], first, matrices.shape[2] - first)


@helper_inlined
def store(values: Lanes, first: int, matrices: Floats, n: int) -> None:
    for a in range(n):
        for b in range(n):
            _set_eight(matrices[a, b], first, values[a, b])


@helper_making_arrays
def invert_each(matrices: Floats, logarithms: Floats) -> None:
    """Invert in place. A determinant's logarithm is finite only for a definite matrix."""
    n = len(matrices)
    own = lanes.matrix(n, n)
    for first in range(0, len(logarithms), WIDTH):
        load(matrices, first, own, n)
        _set_eight(logarithms, first, invert_lanes(own, n))
        store(own, first, matrices, n)


@helper_making_arrays
def normal_densities(covariances: Floats, x: Floats, out: Floats) -> None:
    """Write -(log|V| + x'V^-1 x) / 2, which is NaN unless V is definite and finite."""
    n = len(covariances)
    root = lanes.matrix(n + 1, n)  # Cholesky's, and below it the whitened x
    for first in range(0, len(out), WIDTH):
        density = lanes.splat(0.0)
        for b in range(n):
            inverse = density
            for a in range(b, n + 1):
                rest = read_some(covariances[a, b] if a < n else x[b], first, len(out) - first)
                for c in range(b):
                    rest -= root[a, c] * root[b, c]
                if a == b:
                    inverse = 1.0 / lanes.sqrt(rest)
                root[a, b] = rest * inverse
            density -= special.log(root[b, b]) + 0.5 * root[n, b] * root[n, b]
        _set_eight(out, first, density)
