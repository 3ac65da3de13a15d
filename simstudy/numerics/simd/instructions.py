"""The numba type of a vector of eight numbers, and the LLVM instructions that act on one.

Only the modules of this folder use it. A `builder` is llvmlite's, and writes into a kernel.
"""

from collections.abc import Callable, Iterable
from typing import Any

from llvmlite import ir
from numba import types
from numba.core import cgutils, codegen, config
from numba.extending import models, register_model

WIDTH = 8
VECTOR = ir.VectorType(ir.DoubleType(), WIDTH)
INDEX = ir.IntType(32)
GAPS = [WIDTH >> level for level in range(1, WIDTH.bit_length())]  # between halves, quarters, ...
_FEATURES = vars(config)["CPU_FEATURES"]  # that numba is told to compile for
# Whether 32 vectors fit the registers. Without AVX-512 at most eight do, and more sums than that
# would go through memory at each step. Only the order of the work depends on this, and no digit.
MANY_REGISTERS = "+avx512f" in (codegen.get_host_cpu_features() if _FEATURES is None else _FEATURES)


class _LanesType(types.Type):  # type: ignore[misc]
    pass


LANES = _LanesType("lanes")


@register_model(_LanesType)
class _LanesModel(models.PrimitiveModel):  # type: ignore[misc]
    def __init__(self, manager: Any, own_type: Any) -> None:
        super().__init__(manager, own_type, VECTOR)


def shuffled(builder: Any, x: Any, y: Any, places: Iterable[int]) -> Any:
    """Pick numbers from two vectors, whose places count on from x into y."""
    chosen = list(places)
    return builder.shuffle_vector(x, y, ir.VectorType(INDEX, len(chosen))(chosen))


def repeated(builder: Any, number: Any) -> Any:
    first = builder.insert_element(ir.VectorType(number.type, WIDTH)(None), number, INDEX(0))
    return shuffled(builder, first, first, [0] * WIDTH)


def call(builder: Any, name: str, *given: Any, kind: Any = VECTOR, suffix: str = "") -> Any:
    """Call one of LLVM's own functions, such as sqrt, whose result is a vector of this `kind`."""
    signature = ir.FunctionType(kind, [each.type for each in given])
    name = f"llvm.{name}.v{kind.count}{kind.element.intrinsic_name}{suffix}"
    return builder.call(cgutils.get_or_insert_function(builder.module, signature, name), given)


def start_of(context: Any, builder: Any, kind: Any, array: Any) -> Any:
    """Return the address of the first plain number in an array, of lanes or of numbers."""
    data = context.make_array(kind)(context, builder, array).data
    return builder.bitcast(data, VECTOR.element.as_pointer())


def on_vectors(write: Callable[..., Any]) -> Callable[..., Any]:
    """Turn `write(builder, *vectors)` into numba's generator. A plain number fills every lane."""

    def generate(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        vectors = [
            x if kind == LANES else repeated(builder, context.cast(builder, x, kind, types.f8))
            for x, kind in zip(arguments, signature.args, strict=True)
        ]
        return write(builder, *vectors)

    return generate
