"""Arithmetic and the elementary functions."""

import math

import torch

from npufuse import formula as f
from npufuse.ir.expr import CHEAP_POWERS, Value, ValueLike, const
from npufuse.ir.prims import BOOL, EVERY_DTYPE, F16, F32, NUMBERS, DType
from npufuse.lowering.infer import require
from npufuse.lowering.pointwise import pointwise
from npufuse.lowering.registry import WHOLE_NUMBERS
from npufuse.refusal import Refusal

aten = torch.ops.aten
BINARY, TERNARY = (0, 1), (0, 1, 2)


def _factor(alpha: ValueLike, dtype: DType) -> Value:
    """Eager rounds the alpha of add and sub to the result's dtype."""
    return alpha.rounded(dtype) if isinstance(alpha, Value) else const(alpha, dtype.wide)


def _is_one(alpha: ValueLike) -> bool:
    return not isinstance(alpha, Value) and alpha == 1


@pointwise(aten.add.Tensor, aten.add.Scalar, operands=BINARY, dtypes=EVERY_DTYPE)
def add(a: Value, b: Value, alpha: ValueLike, *, dtype: DType) -> Value:
    if dtype is BOOL:
        return a | b & alpha
    return a + b if _is_one(alpha) else f.fma(b, _factor(alpha, dtype), a)


@pointwise(aten.sub.Tensor, aten.sub.Scalar, operands=BINARY, dtypes=NUMBERS)
def sub(a: Value, b: Value, alpha: ValueLike, *, dtype: DType) -> Value:
    return a - b if _is_one(alpha) else f.fma(b, -_factor(alpha, dtype), a)


@pointwise(aten.rsub.Tensor, aten.rsub.Scalar, operands=(1, 0), dtypes=NUMBERS)
def rsub(a: Value, b: Value, alpha: ValueLike, *, dtype: DType) -> Value:
    return sub(b, a, alpha, dtype=dtype)


@pointwise(aten.mul.Tensor, aten.mul.Scalar, operands=BINARY, dtypes=EVERY_DTYPE, unrounded=1)
def mul(a: Value, b: Value) -> Value:
    return a & b if a.dtype is BOOL else a * b


@pointwise(aten.div.Tensor, aten.div.Scalar, operands=BINARY, integers_to_float=True, unrounded=1)
def div(a: Value, b: Value) -> Value:
    return a / b


@pointwise(aten.div.Tensor_mode, aten.div.Scalar_mode, operands=BINARY, dtypes=NUMBERS, unrounded=1)
def rounding_div(a: Value, b: Value, *, rounding_mode: str | None, dtype: DType) -> Value:
    require(dtype.is_float, Refusal.INTEGER_DIVISION)
    if rounding_mode == "floor":
        return floor_divide(a, b, dtype=dtype)
    return f.trunc((a / b).rounded(dtype)) if rounding_mode else a / b


def _opposes(remainder: Value, divisor: Value) -> Value:
    return ~remainder.eq(0) & ((remainder < 0) ^ (divisor < 0))


@pointwise(aten.floor_divide.default, aten.floor_divide.Scalar, operands=BINARY, dtypes=NUMBERS, unrounded=1)
def floor_divide(a: Value, b: Value, *, dtype: DType) -> Value:
    """Follows the exact remainder, as Python does: the rounded quotient would make 1.0 // 0.1 ten."""
    require(dtype.is_float, Refusal.INTEGER_DIVISION)
    rest = f.fmod(a, b)
    near = ((a - rest).rounded(dtype) / b).rounded(dtype)
    near = f.where(_opposes(rest, b), (near - 1).rounded(dtype), near)
    whole = f.floor(near)
    whole = f.where(near - whole > 0.5, whole + 1, whole)
    quotient = a / b
    return f.where(b.eq(0), quotient, f.where(near.eq(0), f.copysign(0.0, quotient), whole))


@pointwise(aten.fmod.Tensor, aten.fmod.Scalar, operands=BINARY, dtypes=NUMBERS)
def fmod(a: Value, b: Value) -> Value:
    require(a.dtype.is_float, Refusal.INTEGER_DIVISION)
    return f.fmod(a, b)


@pointwise(aten.remainder.Tensor, aten.remainder.Scalar, aten.remainder.Scalar_Tensor, operands=BINARY, dtypes=NUMBERS)
def remainder(a: Value, b: Value) -> Value:
    rest = fmod(a, b)
    return f.where(_opposes(rest, b), rest + b, rest)


@pointwise(aten.pow.Scalar, operands=BINARY, dtypes=NUMBERS, strides=lambda *_: None)
@pointwise(aten.pow.Tensor_Tensor, operands=BINARY, dtypes=NUMBERS)
def power(base: Value, exponent: ValueLike) -> Value:
    require(base.dtype.is_float, Refusal.INTEGER_DIVISION)
    return f.power(base, exponent)


@pointwise(aten.pow.Tensor_Scalar, operands=BINARY, dtypes=NUMBERS, constants=CHEAP_POWERS, wraps_numbers=False)
def constant_power(base: Value, exponent: ValueLike, *, dtype: DType) -> Value:
    # In float16 alone eager takes no square root, which shows at -0.0 and -inf.
    if isinstance(exponent, Value) or (dtype is F16 and abs(exponent) == 0.5):
        return power(base, exponent)
    return base**exponent


@pointwise(aten.lerp.Scalar, aten.lerp.Tensor, operands=TERNARY, unrounded=2, wraps_numbers=False)
def lerp(start: Value, end: Value, weight: Value) -> Value:
    """Measures from the nearer end, so that weights of 0 and 1 are exact."""
    is_near = abs(weight) < 0.5
    return f.fma(f.where(is_near, weight, weight - 1), end - start, f.where(is_near, start, end))


@pointwise(aten.addcmul.default, operands=TERNARY, dtypes=NUMBERS)
def addcmul(x: Value, a: Value, b: Value, *, value: ValueLike) -> Value:
    return f.fma(a if _is_one(value) else a * value, b, x)


@pointwise(aten.addcdiv.default, operands=TERNARY)
def addcdiv(x: Value, a: Value, b: Value, *, value: ValueLike) -> Value:
    return x + (a if _is_one(value) else a * value) / b


@pointwise(aten.neg.default, dtypes=NUMBERS)
def neg(x: Value) -> Value:
    return -x


@pointwise(aten.abs.default, dtypes=NUMBERS)
def absolute(x: Value) -> Value:
    return abs(x)


pointwise(aten.sign.default, aten.sgn.default, dtypes=NUMBERS)(f.sign)


@pointwise(aten.reciprocal.default, integers_to_float=True)
def reciprocal(x: Value) -> Value:
    return 1 / x


@pointwise(aten.frac.default)
def frac(x: Value) -> Value:
    return x - f.trunc(x)


@pointwise(aten.round.decimals, constants=WHOLE_NUMBERS)
def round_decimals(x: Value, *, decimals: int) -> Value:
    require(abs(decimals) <= math.log10(F32.largest))
    scale = 10.0 ** abs(decimals)
    return f.round_even(x / scale) * scale if decimals < 0 else f.round_even(x * scale) / scale


@pointwise(aten.native_dropout_backward.default, operands=BINARY)
def dropout_backward(grad: Value, mask: Value, scale: ValueLike, *, dtype: DType) -> Value:
    return (grad * mask).rounded(dtype) * scale


pointwise(aten.copysign.Tensor, aten.copysign.Scalar, operands=BINARY, integers_to_float=True)(f.copysign)

for _name in ("sqrt", "rsqrt", "exp", "expm1", "log", "log1p", "tanh", "erf", "erfc", "sin", "cos"):
    pointwise(getattr(aten, _name).default, integers_to_float=True)(getattr(f, _name))

for _name, _round in {"floor": f.floor, "ceil": f.ceil, "trunc": f.trunc, "round": f.round_even}.items():
    pointwise(getattr(aten, _name).default, dtypes=NUMBERS)(lambda x, to=_round: to(x) if x.dtype.is_float else x)
