"""A stretch of an array in another shape, for kernels.

A slice and `reshape` give the same, but they check it by a call to C, and take long to compile.
"""

from typing import Any

from numba import types
from numba.core import cgutils
from numba.extending import intrinsic

from simstudy.core import Floats
from simstudy.numerics.compiled import helper
from simstudy.numerics.simd.lanes import unfilled_numbers


def _view(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
    whole = context.make_array(signature.args[0])(context, builder, arguments[0])
    shape = cgutils.unpack_tuple(builder, arguments[2])
    strides = [whole.itemsize]
    for length in shape[:0:-1]:
        strides.insert(0, builder.mul(strides[0], length))
    part = context.make_array(signature.return_type)(context, builder)
    start = builder.gep(whole.data, [arguments[1]])
    context.populate_array(
        part,
        data=start,
        shape=shape,
        strides=strides,
        itemsize=whole.itemsize,
        meminfo=whole.meminfo,
    )
    if context.enable_nrt:
        context.nrt.incref(builder, signature.return_type, part._getvalue())
    return part._getvalue()


@intrinsic  # type: ignore[untyped-decorator]
def view(_: Any, array: Any, start: Any, shape: Any) -> Any:
    """Return the numbers of a contiguous array from `start` on, in a shape. It checks no bounds."""
    kind = types.Array(array.dtype, len(shape), "C")
    return kind(array, types.intp, types.UniTuple(types.intp, len(shape))), _view


@helper
def room(*shape: int) -> Floats:
    """Return an array that starts a cache line, with whatever its memory held."""
    size = 1
    for length in shape:
        size *= length
    out: Floats = view(unfilled_numbers(size), 0, shape)
    return out
