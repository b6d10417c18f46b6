"""The ops that take a float's exponent apart from its significand. Powers of two come out exactly."""

import math

import torch

from npufuse import formula as f
from npufuse.backends.interpreter import TORCH_DTYPES
from npufuse.ir.expr import Array, Value, apply, broadcast
from npufuse.ir.prims import BOOL, F32, F64, I32, DType
from npufuse.ir.trace import Trace
from npufuse.ir.view import contiguous_strides
from npufuse.lowering.infer import Argument, pointwise_strides, require, shared_float, strides_like
from npufuse.lowering.pointwise import pointwise
from npufuse.lowering.registry import declare
from npufuse.ops.series import series
from npufuse.refusal import Refusal, Refused

aten = torch.ops.aten
BINARY = (0, 1)

_REACH = {F32: 126, F64: 1022}  # Two to this power is a normal number, and so is its inverse.
_LOG10_2 = 1233 / 4096, 4.605038981195214e-06  # The first part is short enough for exact products with exponents.


def _exponent(x: Value) -> Value:
    return apply("exponent", x)


def _pow2(n: Value) -> Value:
    return apply("pow2", n)


def _scaled(x: Value, n: Value) -> Value:
    """x 2^n for an x near 1, rounded once. It takes two factors, because 2^n alone may be out of range."""
    half = f.floor(n * 0.5)
    return x * _pow2(half) * _pow2(n - half)


def _exp2_taylor(n: int) -> float:
    return math.log(2) ** (n + 1) / math.factorial(n + 1)


@pointwise(aten.exp2.default, integers_to_float=True)
def exp2(x: Value) -> Value:
    bound = _REACH[x.dtype] + 60
    x = f.clamp(x, -bound, bound)
    whole = f.round_even(x)
    rest = x - whole
    near_one = f.fma(rest, series(rest, _exp2_taylor, -0.5, 0.5), 1)
    return _scaled(f.where(x == -bound, 0, near_one), whole)  # Intel cores are slow to compute an underflow.


def _split_log(x: Value) -> tuple[Value, Value]:
    """n and log(m), for x = m 2^n with m as near to 1 as can be."""
    n = f.minimum(_exponent(x * math.sqrt(0.5)) + 1, _REACH[x.dtype])
    return n, f.log(x * _pow2(-n))


@pointwise(aten.log2.default, integers_to_float=True)
def log2(x: Value) -> Value:
    n, rest = _split_log(x)
    return f.fma(rest, math.log2(math.e), n)


@pointwise(aten.log10.default, integers_to_float=True)
def log10(x: Value) -> Value:
    """Only the last rounding is of the result's size, so a power of ten gives a whole number."""
    n, rest = _split_log(x)
    return f.fma(n, _LOG10_2[0], f.fma(rest, math.log10(math.e), n * _LOG10_2[1]))


@pointwise(aten.logaddexp.default, operands=BINARY)
def logaddexp(a: Value, b: Value) -> Value:
    return f.maximum(a, b) + f.log1p(f.exp(_gap(a, b)))


@pointwise(aten.logaddexp2.default, operands=BINARY)
def logaddexp2(a: Value, b: Value) -> Value:
    return f.fma(f.log1p(exp2(_gap(a, b))), math.log2(math.e), f.maximum(a, b))


def _gap(a: Value, b: Value) -> Value:
    """-|a - b|, which is 0 for equal infinities."""
    return f.where(a == b, 0, -abs(a - b))


@pointwise(aten.hypot.default, operands=BINARY)
def hypot(a: Value, b: Value) -> Value:
    """The sides are scaled to about 1, so that their squares neither overflow nor vanish."""
    n = f.clamp(f.maximum(_exponent(a), _exponent(b)), -_REACH[a.dtype], _REACH[a.dtype])
    shrink = _pow2(-n)
    x, y = a * shrink, b * shrink
    return f.where((abs(a) == math.inf) | (abs(b) == math.inf), math.inf, f.sqrt(f.fma(x, x, y * y)) * _pow2(n))


def _fraction_and_exponent(x: Value) -> tuple[Value, Value]:
    """As C's frexp: the fraction is from 1/2 to 1, and a zero, an infinity or a NaN has the exponent 0."""
    is_subnormal = abs(x) < 2.0 ** -_REACH[x.dtype]
    normal = f.where(is_subnormal, x * 2.0**64, x)
    n = _exponent(normal)
    is_ordinary = (x != 0) & (abs(x) < math.inf)
    return normal * _pow2(1 - n) * 0.25, f.where(is_ordinary, f.where(is_subnormal, n - 63, n + 1), 0)


@declare(aten.frexp.Tensor, is_pointwise=True)
def frexp(trace: Trace, x: Array) -> tuple[Array, Array]:
    dtype, (fraction, n) = shared_float([x]), _fraction_and_exponent(x.widen())
    return trace.result(fraction, dtype, strides_like(x)), trace.result(n, I32, strides_like(x))


@declare(aten.ldexp.Tensor, is_pointwise=True, is_probed=True)
def ldexp(trace: Trace, x: Argument, n: Argument) -> Array:
    """Eager scales exactly by an integer `n`. For a float, it rounds 2^n first."""
    if not (isinstance(x, Array) and isinstance(n, Array)):
        raise Refused(Refusal.DEVICE)
    require(n.dtype is not BOOL, Refusal.DTYPE)
    dtype = shared_float([x, n if n.dtype.is_float else None])
    if not n.dtype.is_float:
        fraction, own = _fraction_and_exponent(x.widen())
        return trace.result(_scaled(fraction, own + n.to(I32).to(dtype.wide)).expand(x.shape), dtype, strides_like(x))
    # In float32 the base is a number, whose powers are row-major. Otherwise it is a 0-dim tensor.
    powers = (
        contiguous_strides(n.shape) if dtype is F32 else pointwise_strides(n.shape, (((), ()), (n.shape, n.strides)))
    )
    strides = pointwise_strides(broadcast(x.shape, n.shape), ((x.shape, x.strides), (n.shape, powers)))
    return trace.result(x.widen() * exp2(n.widen()).rounded(dtype), dtype, strides)


@pointwise(aten.nextafter.default, operands=BINARY)
def nextafter(x: Value, towards: Value, *, dtype: DType) -> Value:
    info, size = torch.finfo(TORCH_DTYPES[dtype]), abs(x)
    shrinks = (x != 0) & ((x < 0) == (x < towards))
    # The numbers just below a power of two are half as far apart as those above it.
    binade = f.maximum(_exponent(f.where(shrinks, size * (1 - info.eps / 2), size)), math.log2(info.tiny))
    step = _pow2(binade) * info.eps
    moved = f.where(shrinks, f.minimum(size - step, info.max), size + step)
    return f.where((x == towards) | f.isnan(towards), towards, f.copysign(moved, f.where(x == 0, towards, x)))
