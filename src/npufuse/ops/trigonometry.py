"""The circular and hyperbolic functions that are not primitives, and their inverses."""

import math

import torch

from npufuse import formula as f
from npufuse.ir.expr import Value, const
from npufuse.lowering.infer import strides_like
from npufuse.lowering.pointwise import pointwise
from npufuse.ops.series import odd_series

aten = torch.ops.aten
_HUGE = 2.0**28  # From here on, x^2 + 1 and x^2 - 1 are x^2 even in float64.


@pointwise(aten.deg2rad.default, integers_to_float=True, strides=strides_like)
def deg2rad(x: Value) -> Value:
    return x * (math.pi / 180)


@pointwise(aten.rad2deg.default, integers_to_float=True, strides=strides_like)
def rad2deg(x: Value) -> Value:
    return x * (180 / math.pi)


@pointwise(aten.angle.default, integers_to_float=True)
def angle(x: Value) -> Value:
    return f.where(x < 0, math.pi, f.where(f.isnan(x), x, 0))


@pointwise(aten.tan.default, integers_to_float=True)
def tan(x: Value) -> Value:
    return f.sin(x) / f.cos(x)


@pointwise(aten.sinc.default, integers_to_float=True)
def sinc(x: Value) -> Value:
    turned = x * math.pi
    return f.where(x == 0, 1, f.sin(turned) / turned)


def _asin_taylor(n: int) -> float:
    return math.comb(2 * n + 2, n + 1) / (4 ** (n + 1) * (2 * n + 3))


def _small_asin(x: Value) -> tuple[Value, Value]:
    """Whether |x| is beyond 1/2, and asin(|x|) if it is not. If it is, the angle is half of acos(|x|)."""
    is_far = abs(x) > 0.5
    return is_far, odd_series(f.where(is_far, f.sqrt(f.fma(abs(x), -0.5, 0.5)), abs(x)), _asin_taylor, 0.5)


@pointwise(aten.asin.default, integers_to_float=True)
def asin(x: Value) -> Value:
    is_far, small = _small_asin(x)
    return f.copysign(f.where(is_far, f.fma(small, -2, math.pi / 2), small), x)


@pointwise(aten.acos.default, integers_to_float=True)
def acos(x: Value) -> Value:
    is_far, small = _small_asin(x)
    signed = f.copysign(small, x)
    return f.where(is_far, f.fma(signed, 2, f.where(x < 0, math.pi, const(0, x.dtype))), math.pi / 2 - signed)


def _atan_taylor(n: int) -> float:
    return (-1) ** (n + 1) / (2 * n + 3)


def _atan_of_size(size: Value) -> Value:
    """Measures the angle from the nearest of 0, pi / 4 and pi / 2, so that its tangent is at most 1/2."""
    is_low, is_high = size < 0.5, size > 2
    above = f.where(is_low, size, f.where(is_high, -1, size - 1))
    below = f.where(is_low, 1, f.where(is_high, size, size + 1))
    start = f.where(is_low, 0, f.where(is_high, math.pi / 2, const(math.pi / 4, size.dtype)))
    return start + odd_series(above / below, _atan_taylor, 0.5)


@pointwise(aten.atan.default, integers_to_float=True)
def atan(x: Value) -> Value:
    return f.copysign(_atan_of_size(abs(x)), x)


@pointwise(aten.atan2.default, operands=(0, 1), integers_to_float=True)
def atan2(y: Value, x: Value) -> Value:
    """Two zeros lie on the x axis, and two infinities on a diagonal."""
    acute = _atan_of_size(f.where(abs(y) == abs(x), (y != 0).to(y.dtype), abs(y / x)))
    return f.copysign(f.where(f.copysign(1, x) < 0, math.pi - acute, acute), y)


def _half_exponentials(x: Value, sign: int) -> Value:
    """(exp(|x|) + sign exp(-|x|)) / 2. Where exp alone would overflow, the half is the product of two roots."""
    is_huge = abs(x) > math.floor(math.log(x.dtype.largest))
    grown = f.exp(f.where(is_huge, abs(x) * 0.5, abs(x)))
    return f.where(is_huge, grown * 0.5 * grown, f.fma(grown, 0.5, 0.5 * sign / grown))


def _sinh_taylor(n: int) -> float:
    return 1 / math.factorial(2 * n + 3)


@pointwise(aten.sinh.default, integers_to_float=True)
def sinh(x: Value) -> Value:
    return f.where(abs(x) < 1, odd_series(x, _sinh_taylor, 1), f.copysign(_half_exponentials(x, -1), x))


@pointwise(aten.cosh.default, integers_to_float=True)
def cosh(x: Value) -> Value:
    return _half_exponentials(x, 1)


def _log_with_root(x: Value, excess: Value) -> Value:
    """log(x + root), given x + root - 1. For a huge x, whose square could overflow, the root is x."""
    logarithm = f.log1p(f.where(x > _HUGE, x - 1, excess))
    return f.where(x > _HUGE, logarithm + math.log(2), logarithm)


@pointwise(aten.asinh.default, integers_to_float=True)
def asinh(x: Value) -> Value:
    return f.copysign(_log_with_root(abs(x), abs(x) + x * x / (1 + f.sqrt(f.fma(x, x, 1)))), x)


@pointwise(aten.acosh.default, integers_to_float=True)
def acosh(x: Value) -> Value:
    above = x - 1
    return f.where(x < 1, math.nan, _log_with_root(x, above + f.sqrt(f.fma(above, above, above + above))))


@pointwise(aten.atanh.default, integers_to_float=True)
def atanh(x: Value) -> Value:
    size = abs(x)
    return f.copysign(0.5 * f.log1p((size + size) / (1 - size)), x)
