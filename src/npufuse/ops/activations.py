"""Activation functions and their backwards."""

import math

import torch

from npufuse import formula as f
from npufuse.ir.expr import Array, Value, ValueLike
from npufuse.ir.prims import NUMBERS
from npufuse.ir.trace import Trace
from npufuse.lowering.infer import require, shared_float, strides_like
from npufuse.lowering.pointwise import pointwise
from npufuse.lowering.registry import declare
from npufuse.refusal import Refusal

aten = torch.ops.aten
BINARY, INPUT_FIRST = (0, 1), (1, 0)

_GELU_SCALE, _GELU_CUBIC = 2 * math.sqrt(2 / math.pi), 0.044715
_MISH_SATURATION = 22.0  # From here on mish is x and its derivative 1, even in float64.

pointwise(aten.sigmoid.default, integers_to_float=True)(f.sigmoid)


@pointwise(aten.sigmoid_backward.default, operands=BINARY)
def sigmoid_backward(grad: Value, y: Value) -> Value:
    return grad * (1 - y) * y


@pointwise(aten.tanh_backward.default, operands=BINARY)
def tanh_backward(grad: Value, y: Value) -> Value:
    return grad * f.fma(-y, y, 1)


@pointwise(aten.relu.default, dtypes=NUMBERS)
def relu(x: Value) -> Value:
    return f.where(x < 0, 0, x) if x.dtype.is_float else f.maximum(x, 0)


@pointwise(aten.threshold.default)
def threshold(x: Value, limit: ValueLike, value: ValueLike) -> Value:
    return f.where(x <= limit, value, x)


@pointwise(aten.threshold_backward.default, operands=INPUT_FIRST)
def threshold_backward(grad: Value, x: Value, limit: ValueLike) -> Value:
    return f.where(x <= limit, 0, grad)


@pointwise(aten.leaky_relu.default)
def leaky_relu(x: Value, slope: ValueLike) -> Value:
    return f.where(x > 0, x, x * slope)


@pointwise(aten.leaky_relu_backward.default, operands=INPUT_FIRST)
def leaky_relu_backward(grad: Value, x: Value, slope: ValueLike, _is_result: bool) -> Value:
    return f.where(x > 0, grad, grad * slope)


@pointwise(aten.silu.default)
def silu(x: Value) -> Value:
    return x / (1 + f.exp(-x))


@pointwise(aten.silu_backward.default, operands=BINARY)
def silu_backward(grad: Value, x: Value) -> Value:
    gate = f.sigmoid(x)
    return grad * gate * f.fma(x, 1 - gate, 1)


def _normal_cdf(x: Value) -> Value:
    """Written with erfc, since 1 + erf cancels in the left tail."""
    return 0.5 * f.erfc(x * -math.sqrt(0.5))


def _gelu_logit(x: Value) -> Value:
    """Twice the argument of the tanh, because (1 + tanh(u)) / 2 is sigmoid(2u), which does not cancel."""
    return x * f.fma(x * x, _GELU_SCALE * _GELU_CUBIC, _GELU_SCALE)


@pointwise(aten.gelu.default)
def gelu(x: Value, *, approximate: str) -> Value:
    return x / (1 + f.exp(-_gelu_logit(x))) if approximate == "tanh" else x * _normal_cdf(x)


@pointwise(aten.gelu_backward.default, operands=BINARY)
def gelu_backward(grad: Value, x: Value, *, approximate: str) -> Value:
    if approximate != "tanh":
        return grad * f.fma(x, f.exp(x * x * -0.5) * (1 / math.sqrt(2 * math.pi)), _normal_cdf(x))
    # Both the sigmoid and its derivative come from its small tail, so that neither cancels.
    tail = f.exp(-abs(_gelu_logit(x)))
    share = 1 / (1 + tail)
    slope = f.fma(x * x, 3 * _GELU_SCALE * _GELU_CUBIC, _GELU_SCALE)
    return grad * share * f.fma(x * tail * share, slope, f.where(x < 0, tail, 1))


@pointwise(aten.softplus.default)
def softplus(x: Value, beta: ValueLike, limit: ValueLike) -> Value:
    scaled = x * beta
    return f.where(scaled > limit, x, f.log1p(f.exp(scaled)) / beta)


@pointwise(aten.softplus_backward.default, operands=BINARY)
def softplus_backward(grad: Value, x: Value, beta: ValueLike, limit: ValueLike) -> Value:
    scaled = x * beta
    grown = f.exp(scaled)
    return f.where(scaled > limit, grad, grad * grown / (grown + 1))


@pointwise(aten.elu.default)
def elu(x: Value, alpha: ValueLike, scale: ValueLike, input_scale: ValueLike) -> Value:
    return f.where(x < 0, f.expm1(x * input_scale) * (alpha * scale), x * scale)


@pointwise(aten.elu_backward.default, operands=(0, 5))
def elu_backward(
    grad: Value, alpha: ValueLike, scale: ValueLike, input_scale: ValueLike, is_result: bool, x: Value
) -> Value:
    depth = x + alpha * scale if is_result else f.exp(x * input_scale) * (alpha * scale)
    return f.where(x > 0, grad * scale, grad * input_scale * depth)


@pointwise(aten.celu.default, constants=(0,))  # Eager raises for an alpha of 0.
def celu(x: Value, alpha: ValueLike) -> Value:
    return f.where(x < 0, f.expm1(x * (1 / alpha)) * alpha, x)


@pointwise(aten.softshrink.default)
def softshrink(x: Value, width: ValueLike) -> Value:
    return f.where(abs(x) <= width, 0, x - f.copysign(width, x))


@pointwise(aten.hardshrink.default, operands=BINARY, wraps_numbers=False)
def hardshrink(x: Value, width: Value) -> Value:
    return f.where(abs(x) <= width, 0, x)


@pointwise(aten.softshrink_backward.default, aten.hardshrink_backward.default, operands=(0, 1, 2), wraps_numbers=False)
def shrink_backward(grad: Value, x: Value, width: Value) -> Value:
    return f.where(abs(x) > width, grad, 0)


@declare(aten.log_sigmoid_forward.default, is_pointwise=True)
def log_sigmoid(trace: Trace, x: Array) -> tuple[Array, Array]:
    """The second result is for the backward."""
    dtype, tail = shared_float([x]), f.exp(-abs(x.widen()))
    result = trace.result(f.minimum(x.widen(), 0) - f.log1p(tail), dtype)
    return result, trace.result(tail, dtype) if trace.conventions.saves_sigmoid_tail else trace.array((0,), dtype)


@declare(aten.log_sigmoid_backward.default, is_pointwise=True)
def log_sigmoid_backward(trace: Trace, grad: Array, x: Array, saved: Array) -> Array:
    require(all(isinstance(each, Array) for each in (grad, x, saved)), Refusal.DEVICE)
    dtype = shared_float([grad, x, saved])
    tail = saved.widen() if trace.conventions.saves_sigmoid_tail else f.exp(-abs(x.widen()))
    require(grad.shape == x.shape == tail.shape)
    share = tail / (1 + tail)
    return trace.result(f.where(x.widen() < 0, 1 - share, share) * grad.widen(), dtype, strides_like(grad))


@pointwise(aten.hardtanh.default, strides=strides_like)
def hardtanh(x: Value, low: ValueLike, high: ValueLike) -> Value:
    return f.clamp(x, low, high)


@pointwise(aten.hardtanh_backward.default, operands=BINARY)
def hardtanh_backward(grad: Value, x: Value, low: ValueLike, high: ValueLike) -> Value:
    return f.where((x > low) & (x < high), grad, 0)


@pointwise(aten.hardsigmoid.default)
def hardsigmoid(x: Value) -> Value:
    return hardtanh(x + 3, 0, 6) / 6


@pointwise(aten.hardsigmoid_backward.default, operands=BINARY)
def hardsigmoid_backward(grad: Value, x: Value) -> Value:
    return hardtanh_backward(grad * (1 / 6), x, -3, 3)


@pointwise(aten.hardswish.default)
def hardswish(x: Value) -> Value:
    return x * hardtanh(x + 3, 0, 6) / 6


@pointwise(aten.hardswish_backward.default, operands=BINARY)
def hardswish_backward(grad: Value, x: Value) -> Value:
    return f.where(x <= -3, 0, f.where(x >= 3, grad, grad * (x / 3 + 0.5)))


def _mish_parts(x: Value) -> tuple[Value, Value]:
    """With e = exp(x) and n = e (e + 2), tanh(softplus(x)) is n / (n + 2). This gives e and n."""
    grown = f.exp(f.minimum(x, _MISH_SATURATION))
    return grown, grown * (grown + 2)


@pointwise(aten.mish.default)
def mish(x: Value) -> Value:
    _, spread = _mish_parts(x)
    return x * (spread / (spread + 2))


@pointwise(aten.mish_backward.default, operands=BINARY)
def mish_backward(grad: Value, x: Value) -> Value:
    grown, spread = _mish_parts(x)
    slope = f.where(x > _MISH_SATURATION, 0, 4 * f.fma(grown, grown, grown) / (spread + 2))
    return grad * (f.fma(x, slope, spread) / (spread + 2))
