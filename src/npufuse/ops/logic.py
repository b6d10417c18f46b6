"""Comparisons, selections, bounds, and logical and bitwise ops."""

import math
import operator
from collections.abc import Callable

import torch

from npufuse import formula as f
from npufuse.ir.expr import Array, Value, apply, broadcast
from npufuse.ir.prims import BOOL, EVERY_DTYPE, F32, INTEGERS, NUMBERS, DType
from npufuse.ir.trace import Trace
from npufuse.lowering.infer import Argument, require, strides_like
from npufuse.lowering.pointwise import as_value, pointwise
from npufuse.lowering.registry import declare
from npufuse.refusal import Refusal

aten = torch.ops.aten
BINARY = (0, 1)

_OfTwo = Callable[[Value, Value], Value]


def _comparison(compare: _OfTwo) -> _OfTwo:
    return lambda a, b: compare(a.to(F32), b.to(F32)) if a.dtype is BOOL else compare(a, b)


def _logical(combine: _OfTwo) -> _OfTwo:
    return lambda a, b: combine(a.to(BOOL), b.to(BOOL))


_COMPARISONS: dict[str, _OfTwo] = {
    "eq": Value.eq,
    "ne": lambda a, b: ~a.eq(b),
    **{name: getattr(operator, name) for name in ("lt", "le", "gt", "ge")},
}
for _name, _compare in _COMPARISONS.items():
    _packet = getattr(aten, _name)
    pointwise(_packet.Tensor, _packet.Scalar, operands=BINARY, dtypes=EVERY_DTYPE)(_comparison(_compare))

for _name, _combine in {"and": Value.__and__, "or": Value.__or__, "xor": Value.__xor__}.items():
    _packet = getattr(aten, f"bitwise_{_name}")
    pointwise(_packet.Tensor, _packet.Scalar, _packet.Scalar_Tensor, operands=BINARY, dtypes=INTEGERS | {BOOL})(
        _combine
    )
    pointwise(getattr(aten, f"logical_{_name}").default, operands=BINARY, dtypes=EVERY_DTYPE)(_logical(_combine))


@pointwise(aten.bitwise_not.default, dtypes=INTEGERS | {BOOL})
def bitwise_not(x: Value) -> Value:
    return ~x


@pointwise(aten.logical_not.default, dtypes=EVERY_DTYPE)
def logical_not(x: Value) -> Value:
    return ~x.to(BOOL)


@pointwise(aten.bitwise_left_shift.Scalar_Tensor, operands=BINARY, dtypes=INTEGERS)
@pointwise(aten.bitwise_left_shift.Tensor, aten.bitwise_left_shift.Tensor_Scalar, operands=BINARY, dtypes=INTEGERS)
@pointwise(aten.__lshift__.Tensor, aten.__lshift__.Scalar, operands=BINARY, dtypes=INTEGERS)
def left_shift(x: Value, count: Value) -> Value:
    return apply("shl", x, count)


@pointwise(aten.bitwise_right_shift.Scalar_Tensor, operands=BINARY, dtypes=INTEGERS)
@pointwise(aten.bitwise_right_shift.Tensor, aten.bitwise_right_shift.Tensor_Scalar, operands=BINARY, dtypes=INTEGERS)
@pointwise(aten.__rshift__.Tensor, aten.__rshift__.Scalar, operands=BINARY, dtypes=INTEGERS)
def right_shift(x: Value, count: Value) -> Value:
    return apply("shr", x, count)


@pointwise(aten.isnan.default, dtypes=NUMBERS)
def isnan(x: Value) -> Value:
    return f.isnan(x)


@pointwise(aten.isinf.default)
def isinf(x: Value) -> Value:
    return abs(x).eq(math.inf)


@pointwise(aten.isposinf.default, dtypes=EVERY_DTYPE)
def isposinf(x: Value) -> Value:
    return (x if x.dtype.is_float else x.to(F32)) == math.inf


@pointwise(aten.isneginf.default, dtypes=EVERY_DTYPE)
def isneginf(x: Value) -> Value:
    return (x if x.dtype.is_float else x.to(F32)) == -math.inf


@pointwise(aten.signbit.default, dtypes=NUMBERS)
def signbit(x: Value) -> Value:
    return (f.copysign(1, x) if x.dtype.is_float else x) < 0


@pointwise(aten.heaviside.default, operands=BINARY, dtypes=NUMBERS)
def heaviside(x: Value, at_zero: Value) -> Value:
    return f.where(x == 0, at_zero, (x > 0).to(x.dtype))


@pointwise(aten.nan_to_num.default, strides=strides_like)
def nan_to_num(x: Value, nan: Value | None, high: Value | None, low: Value | None, *, dtype: DType) -> Value:
    finite = f.where(x.eq(math.inf), dtype.largest if high is None else high, x)
    finite = f.where(x.eq(-math.inf), -dtype.largest if low is None else low, finite)
    return f.where(f.isnan(x), 0 if nan is None else nan, finite)


@pointwise(aten.clamp_min.default, operands=BINARY, dtypes=EVERY_DTYPE, wraps_numbers=False)
@pointwise(aten.maximum.default, aten.clamp_min.Tensor, operands=BINARY, dtypes=EVERY_DTYPE)
def maximum(a: Value, b: Value) -> Value:
    return f.maximum(a, b)


@pointwise(aten.clamp_max.default, operands=BINARY, dtypes=EVERY_DTYPE, wraps_numbers=False)
@pointwise(aten.minimum.default, aten.clamp_max.Tensor, operands=BINARY, dtypes=EVERY_DTYPE)
def minimum(a: Value, b: Value) -> Value:
    return f.minimum(a, b)


@pointwise(aten.fmax.default, operands=BINARY, dtypes=NUMBERS)
def fmax(a: Value, b: Value) -> Value:
    return f.where((a < b) | f.isnan(a), b, a)


@pointwise(aten.fmin.default, operands=BINARY, dtypes=NUMBERS)
def fmin(a: Value, b: Value) -> Value:
    return f.where((a > b) | f.isnan(a), b, a)


pointwise(aten.clamp.default, aten.clamp.Tensor, operands=(0, 1, 2), dtypes=NUMBERS, wraps_numbers=False)(f.clamp)


@pointwise(aten.where.self, operands=(1, 2), dtypes=EVERY_DTYPE)
def where(condition: Value, a: Value, b: Value) -> Value:
    return f.where(condition, a, b)


@declare(
    aten.masked_fill.Scalar,
    aten.masked_fill.Tensor,
    dtypes=EVERY_DTYPE,
    is_pointwise=True,
    is_probed=True,
    takes_numbers=True,
)
def masked_fill(trace: Trace, x: Array, mask: Array, value: Argument) -> Array:
    # Whether a tensor of another dtype overflows, and so raises, depends on its value.
    require(mask.dtype is BOOL and (not isinstance(value, Array) or value.dtype is x.dtype), Refusal.DTYPE)
    filled = f.where(mask, as_value(value, x.dtype), x.widen())
    return trace.result(filled.expand(broadcast(x.shape, mask.shape)), x.dtype)
