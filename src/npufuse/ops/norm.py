"""Softmax and layer norm, with their backwards."""

import math
from collections.abc import Sequence

import torch

from npufuse import formula as f
from npufuse.ir.expr import Array, Scalar, Value, number
from npufuse.ir.prims import F32, DType
from npufuse.ir.trace import Trace
from npufuse.ir.view import Shape
from npufuse.lowering.infer import from_torch, is_contiguous, require, shared_float
from npufuse.lowering.registry import declare
from npufuse.ops.moments import moments
from npufuse.ops.reduce import reduced_axes
from npufuse.refusal import Refusal

aten = torch.ops.aten


def _softmax(trace: Trace, x: Value, axes: list[int]) -> tuple[Value, Value]:
    """The probabilities, and each row's largest logit."""
    top = trace.reduce("reduce_max", x, axes)
    weights = f.exp(x - top)
    return weights * (1 / trace.sum(weights, axes)), top


@declare(aten._softmax.default)
def softmax(trace: Trace, x: Array, dim: int, half_to_float: bool) -> Array:
    require(x.dtype.is_float and not half_to_float, Refusal.DTYPE)
    return trace.result(_softmax(trace, x.widen(), reduced_axes(x, dim))[0], x.dtype)


@declare(aten._safe_softmax.default)
def safe_softmax(trace: Trace, x: Array, dim: int, dtype: torch.dtype | None) -> Array:
    """Gives zeros for a row that is masked out whole."""
    result = from_torch(dtype) if dtype else x.dtype
    require(result is shared_float([x]) or result.size > x.dtype.size, Refusal.DTYPE)
    probabilities, top = _softmax(trace, x.to(result.wide), reduced_axes(x, dim))
    return trace.result(f.where(top.eq(-math.inf), 0, probabilities), result)


@declare(aten._log_softmax.default)
def log_softmax(trace: Trace, x: Array, dim: int, half_to_float: bool) -> Array:
    require(x.dtype.is_float and not half_to_float, Refusal.DTYPE)
    axes, logits = reduced_axes(x, dim), x.widen()
    shifted = logits - trace.reduce("reduce_max", logits, axes)
    return trace.result(shifted - f.log(trace.sum(f.exp(shifted), axes)), x.dtype)


def _backward_operands(grad: Array, y: Array, input_dtype: torch.dtype) -> tuple[Value, Value]:
    require(shared_float([grad, y]) is from_torch(input_dtype), Refusal.DTYPE)
    require(grad.shape == y.shape)
    return grad.widen(), y.widen()


@declare(aten._softmax_backward_data.default)
def softmax_backward(trace: Trace, grad: Array, output: Array, dim: int, input_dtype: torch.dtype) -> Array:
    g, y = _backward_operands(grad, output, input_dtype)
    return trace.result(y * (g - trace.sum(g * y, reduced_axes(grad, dim))), grad.dtype)


@declare(aten._log_softmax_backward_data.default)
def log_softmax_backward(trace: Trace, grad: Array, output: Array, dim: int, input_dtype: torch.dtype) -> Array:
    g, y = _backward_operands(grad, output, input_dtype)
    return trace.result(g - f.exp(y) * trace.sum(g, reduced_axes(grad, dim)), grad.dtype)


def parameter_dtype(x: Array, parameters: Sequence[Array | None]) -> DType:
    """The dtype of a norm's weights and statistics: that of `x`, or float32 beside a 16-bit `x`."""
    dtype = shared_float(parameters if any(parameter is not None for parameter in parameters) else [x])
    require(x.dtype.is_float and dtype in (x.dtype, x.dtype.wide), Refusal.DTYPE)
    return dtype


def affine(x: Value, weight: Value | None, bias: Value | None) -> Value:
    if weight is None:
        return x if bias is None else x + bias.widen()
    return x * weight.widen() if bias is None else f.fma(x, weight.widen(), bias.widen())


def _split_axes(x: Array, shape: Shape, parameters: Sequence[Array | None]) -> tuple[range, range]:
    """The axes that count rows, and those that are normalised."""
    start = len(x.shape) - len(shape)
    require(shape and start >= 0 and x.shape[start:] == shape)
    require(all(parameter is None or parameter.shape == shape for parameter in parameters))
    return range(start), range(start, len(x.shape))


@declare(aten.native_layer_norm.default)
def layer_norm(
    trace: Trace, x: Array, shape: Shape, weight: Array | None, bias: Array | None, eps: Scalar
) -> tuple[Array, ...]:
    dtype = parameter_dtype(x, [weight, bias])
    _, axes = _split_axes(x, shape, [weight, bias])
    mean, variance = moments(trace, x, axes)
    scale = 1 / f.sqrt(variance + number(eps, dtype))
    result = trace.result(affine((x.widen() - mean) * scale, weight, bias), x.dtype)
    statistics = F32 if trace.conventions.wide_statistics else dtype
    return result, trace.result(mean, statistics), trace.result(scale, statistics)


@declare(aten.native_layer_norm_backward.default)
def layer_norm_backward(
    trace: Trace,
    grad: Array,
    x: Array,
    shape: Shape,
    mean: Array,
    scale: Array,
    weight: Array | None,
    bias: Array | None,
    wanted: Sequence[bool],
) -> tuple[Array | None, ...]:
    dtype = parameter_dtype(x, [weight, bias])
    rows, axes = _split_axes(x, shape, [weight, bias])
    require(grad.dtype is x.dtype and shared_float([mean, scale]).wide is dtype.wide, Refusal.DTYPE)
    require(grad.shape == x.shape and (weight is not None or not wanted[1]) and (bias is not None or not wanted[2]))
    require(is_contiguous(mean.shape, mean.strides) and is_contiguous(scale.shape, scale.strides))
    center, factor = (each.reshape(x.shape[: len(rows)] + (1,) * len(axes)).widen() for each in (mean, scale))
    g, normal = grad.widen(), (x.widen() - center) * factor

    def over_rows(value: Value) -> Array:
        result = trace.array(shape, dtype.wide if trace.conventions.wide_statistics else dtype)
        trace.write(result.reshape((1,) * len(rows) + shape), trace.sum(value, rows))
        return result

    def of_input() -> Array:
        weighted = affine(g, weight, None)
        mean_grad, mean_moment = trace.mean(weighted, axes), trace.mean(weighted * normal, axes)
        return trace.result((weighted - mean_grad - normal * mean_moment) * factor, x.dtype)

    return (
        of_input() if wanted[0] else None,
        over_rows(g * normal) if wanted[1] else None,
        (over_rows(g) if wanted[2] else None),
    )
