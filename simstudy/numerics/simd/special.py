"""The exponential, the logarithm and the normal tail of eight numbers at once, and their sums.

The C library's functions take one number at a time. These are polynomials in vector instructions,
good to about 14 digits.
"""

import math
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
from llvmlite import ir
from numba import types
from numba.extending import intrinsic
from scipy import special

from simstudy.numerics.simd.instructions import (
    GAPS,
    INDEX,
    LANES,
    VECTOR,
    WIDTH,
    call,
    on_vectors,
    shuffled,
)

LEAST_EXPONENT = -200.0  # exp stops here, so that products of its results stay normal numbers
_BITS = ir.VectorType(ir.IntType(64), WIDTH)
_ROUNDER = 2.0**52 + 1023  # added to a number, it leaves that number's power of two in the low bits
_TAIL_CENTRE = 4.0


def _constant(value: float) -> Any:
    return VECTOR([float(value)] * WIDTH)


def _bits(value: int) -> Any:
    return _BITS([value] * WIDTH)


def _maximum(builder: Any, x: Any, y: Any) -> Any:
    return builder.select(builder.fcmp_ordered(">", x, y), x, y)


def _polynomial(builder: Any, x: Any, coefficients: Sequence[float]) -> Any:
    """Horner's rule on the even and the odd powers, which the processor advances at once."""
    square = builder.fmul(x, x)
    halves = []
    for own in (coefficients[::2], coefficients[1::2]):
        value = _constant(own[-1])
        for coefficient in own[-2::-1]:
            value = call(builder, "fmuladd", value, square, _constant(coefficient))
        halves.append(value)
    return call(builder, "fmuladd", halves[1], x, halves[0])


def _exp(builder: Any, x: Any) -> Any:
    """2^k exp(r), with k whole and |r| at most ln 2 / 2. x must be below 700."""
    x = _maximum(builder, x, _constant(LEAST_EXPONENT))
    rounded = call(builder, "fmuladd", x, _constant(1 / math.log(2)), _constant(_ROUNDER))
    k = builder.fsub(rounded, _constant(_ROUNDER))
    r = call(builder, "fmuladd", k, _constant(-math.log(2)), x)
    power = builder.bitcast(builder.shl(builder.bitcast(rounded, _BITS), _bits(52)), VECTOR)
    return builder.fmul(_polynomial(builder, r, [1 / math.factorial(i) for i in range(12)]), power)


def _log(builder: Any, x: Any) -> Any:
    """k ln 2 + 2 artanh((m - 1) / (m + 1)), for x = 2^k m with m near 1. x must be positive."""
    raised = builder.bitcast(builder.fmul(x, _constant(math.sqrt(2))), _BITS)
    exponent = builder.lshr(raised, _bits(52))
    rounded = builder.bitcast(builder.or_(exponent, _bits(0x433 << 52)), VECTOR)
    k = builder.fsub(rounded, _constant(_ROUNDER))
    power = builder.bitcast(builder.shl(exponent, _bits(52)), VECTOR)
    ratio = builder.fdiv(builder.fsub(x, power), builder.fadd(x, power))
    series = _polynomial(builder, builder.fmul(ratio, ratio), [2 / (2 * i + 1) for i in range(10)])
    return call(builder, "fmuladd", k, _constant(math.log(2)), builder.fmul(ratio, series))


def _tail_coefficients() -> list[float]:
    """Interpolate (x + c) Phi(-x) exp(x^2 / 2), which is smooth in t = (x - c) / (x + c)."""

    def smooth(t: Any) -> Any:
        x = _TAIL_CENTRE * (1 + t) / (1 - t)
        return (x + _TAIL_CENTRE) * special.erfcx(x / math.sqrt(2)) / 2

    chebyshev = np.polynomial.chebyshev
    return chebyshev.cheb2poly(chebyshev.chebinterpolate(smooth, 21)).tolist()


def _signed_tail(builder: Any, x: Any) -> Any:
    """Phi(-|x|) with the sign of x, so that Phi(x) = (x > 0) - this, without lost digits."""
    size = call(builder, "fabs", x)
    inverse = builder.fdiv(_constant(1), builder.fadd(size, _constant(_TAIL_CENTRE)))
    t = call(builder, "fmuladd", inverse, _constant(-2 * _TAIL_CENTRE), _constant(1))
    bell = _exp(builder, builder.fmul(builder.fmul(x, x), _constant(-0.5)))
    tail = builder.fmul(builder.fmul(bell, inverse), _polynomial(builder, t, _tail_coefficients()))
    return call(builder, "copysign", tail, x)


def _step(builder: Any, x: Any) -> Any:
    """1 for a positive sign, and else 0."""
    return builder.fadd(call(builder, "copysign", _constant(0.5), x), _constant(0.5))


def _folded(combine: Callable[..., Any]) -> Callable[..., Any]:
    def fold(builder: Any, x: Any) -> Any:
        for gap in GAPS:
            x = combine(builder, x, shuffled(builder, x, x, (lane ^ gap for lane in range(WIDTH))))
        return builder.extract_element(x, INDEX(0))

    return fold


def _of_one(write: Callable[..., Any], result: Any = LANES) -> Any:
    return intrinsic(lambda _, x: (result(x), on_vectors(write)))


exp = _of_one(_exp)
log = _of_one(_log)
signed_tail = _of_one(_signed_tail)
step = _of_one(_step)
total = _of_one(_folded(lambda builder, x, y: builder.fadd(x, y)), types.f8)
largest = _of_one(_folded(_maximum), types.f8)
maximum = intrinsic(lambda _, x, y: (LANES(x, y), on_vectors(_maximum)))
