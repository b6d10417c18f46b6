"""The losses that compare each element with a target of its own, and their backwards."""

import math

import torch

from npufuse import formula as f
from npufuse.ir.expr import Array, Scalar, Value, broadcast, number
from npufuse.ir.prims import DType
from npufuse.ir.trace import Trace
from npufuse.ir.view import Shape
from npufuse.lowering.infer import pointwise_strides, require, shared_float, strides_like
from npufuse.lowering.pointwise import pointwise
from npufuse.lowering.registry import declare
from npufuse.ops.reduce import reduced_result
from npufuse.refusal import Refusal

aten = torch.ops.aten
NONE, MEAN, SUM = range(3)  # How torch numbers a loss's `reduction`.

_LEAST_LOG, _LEAST_VARIANCE = -100, 1e-12  # Where binary cross-entropy and its backward clamp.


def _checked_dtype(reduction: int, x: Array, target: Array, *others: Array | None) -> DType:
    """The one dtype of a loss's tensors. The `others`, which are weights and gradients, may broadcast."""
    require(x.shape == target.shape and reduction in (NONE, MEAN, SUM))
    require(0 not in x.shape, Refusal.EMPTY)
    require(broadcast(x.shape, *[other.shape for other in others if other is not None]) == x.shape)
    return shared_float([x, target, *others])


def _strides(*operands: Array) -> Shape:
    return pointwise_strides(operands[0].shape, tuple((operand.shape, operand.strides) for operand in operands))


def _loss(trace: Trace, each: Value, dtype: DType, reduction: int, strides: Shape) -> Array:
    if reduction == NONE:
        return trace.result(each, dtype, strides)
    axes, combine = range(len(each.shape)), trace.mean if reduction == MEAN else trace.sum
    return reduced_result(trace, combine(each, axes), dtype, axes, False)


def _share(trace: Trace, x: Array, reduction: int, factor: float = 1) -> Value:
    """`factor` times the part that one element has in the loss."""
    return trace.size(factor / (math.prod(x.shape) if reduction == MEAN else 1), x.dtype)


def _weighted(value: Value, weight: Array | None) -> Value:
    return value if weight is None else value * weight.widen()


@declare(aten.mse_loss.default)
def mse_loss(trace: Trace, x: Array, target: Array, reduction: int) -> Array:
    dtype = _checked_dtype(reduction, x, target)
    error = x.widen() - target.widen()
    return _loss(trace, error * error, dtype, reduction, _strides(x, target))


@declare(aten.mse_loss_backward.default)
def mse_loss_backward(trace: Trace, grad: Array, x: Array, target: Array, reduction: int) -> Array:
    dtype = _checked_dtype(reduction, x, target, grad)
    return trace.result(_share(trace, x, reduction, 2) * (x.widen() - target.widen()) * grad.widen(), dtype)


def _bound(trace: Trace, bound: Scalar | float, dtype: DType) -> Value:
    """Where a loss turns from quadratic to linear. Eager rounds it to the dtype. A 0 is a constant, to be refused."""
    known = bound if isinstance(bound, Scalar) else trace.scalar(bound)
    require(0 < known.sample <= dtype.largest)
    return number(known, dtype).rounded(dtype)


@declare(aten.smooth_l1_loss.default, constants=(0,), fuses_out=False)
def smooth_l1_loss(trace: Trace, x: Array, target: Array, reduction: int, beta: Scalar | float) -> Array:
    dtype = _checked_dtype(reduction, x, target)
    gap, bound = abs(x.widen() - target.widen()), _bound(trace, beta, dtype)
    each = f.where(gap < bound, 0.5 * gap * gap / bound, gap - 0.5 * bound)
    return _loss(trace, each, dtype, reduction, _strides(x, target))


@declare(aten.smooth_l1_loss_backward.default, constants=(0,), fuses_out=False)
def smooth_l1_loss_backward(
    trace: Trace, grad: Array, x: Array, target: Array, reduction: int, beta: Scalar | float
) -> Array:
    dtype = _checked_dtype(reduction, x, target, grad)
    slope = f.minimum(f.maximum((x.widen() - target.widen()) / _bound(trace, beta, dtype), -1), 1)
    return trace.result(_share(trace, x, reduction) * slope * grad.widen(), dtype)


@declare(aten.huber_loss.default, constants=(0,), fuses_out=False)
def huber_loss(trace: Trace, x: Array, target: Array, reduction: int, delta: Scalar | float) -> Array:
    dtype = _checked_dtype(reduction, x, target)
    gap, bound = abs(x.widen() - target.widen()), _bound(trace, delta, dtype)
    each = f.where(gap < bound, 0.5 * gap * gap, bound * (gap - 0.5 * bound))
    return _loss(trace, each, dtype, reduction, strides_like(x))


@declare(aten.huber_loss_backward.default, constants=(0,), fuses_out=False)
def huber_loss_backward(
    trace: Trace, grad: Array, x: Array, target: Array, reduction: int, delta: Scalar | float
) -> Array:
    dtype = _checked_dtype(reduction, x, target, grad)
    bound = _bound(trace, delta, dtype)
    slope = f.minimum(f.maximum(x.widen() - target.widen(), -bound), bound)
    return trace.result(_share(trace, x, reduction) * slope * grad.widen(), dtype)


@declare(aten.binary_cross_entropy.default, fuses_out=False)
def binary_cross_entropy(trace: Trace, x: Array, target: Array, weight: Array | None, reduction: int) -> Array:
    dtype = _checked_dtype(reduction, x, target, weight)
    for probabilities in (x, target):
        trace.check_indices(probabilities, 0, math.nextafter(1, 2))
    p, y = x.widen(), target.widen()
    each = (y - 1) * f.maximum(f.log1p(-p), _LEAST_LOG) - y * f.maximum(f.log(p), _LEAST_LOG)
    return _loss(trace, _weighted(each, weight), dtype, reduction, strides_like(x))


@declare(aten.binary_cross_entropy_backward.default, fuses_out=False)
def binary_cross_entropy_backward(
    trace: Trace, grad: Array, x: Array, target: Array, weight: Array | None, reduction: int
) -> Array:
    dtype = _checked_dtype(reduction, x, target, weight, grad)
    require(grad.shape in ((), x.shape))  # Eager drops the axes of size 1 before it broadcasts.
    p = x.widen()
    slope = grad.widen() * (p - target.widen()) / f.maximum((1 - p) * p, _LEAST_VARIANCE)
    return trace.result(_weighted(slope, weight) * _share(trace, x, reduction), dtype, strides_like(x))


@declare(aten.binary_cross_entropy_with_logits.default, fuses_out=False)
def binary_cross_entropy_with_logits(
    trace: Trace, x: Array, target: Array, weight: Array | None, positive_weight: Array | None, reduction: int
) -> Array:
    """Its backward arrives as pointwise ops."""
    dtype = _checked_dtype(reduction, x, target, weight, positive_weight)
    logit, y = x.widen(), target.widen()
    log_sigmoid = f.minimum(logit, 0) - f.log1p(f.exp(-abs(logit)))
    if positive_weight is not None:
        log_sigmoid *= (positive_weight.widen() - 1) * y + 1
    strides = pointwise_strides(x.shape, (((), ()), (target.shape, target.strides)))  # Those of `1 - target`.
    return _loss(trace, _weighted((1 - y) * logit - log_sigmoid, weight), dtype, reduction, strides)


@pointwise(aten.xlogy.Tensor, aten.xlogy.Scalar_Self, aten.xlogy.Scalar_Other, operands=(0, 1), integers_to_float=True)
def xlogy(x: Value, y: Value) -> Value:
    """The one part of `kl_div` that is not plain arithmetic."""
    return f.where((x == 0) & ~f.isnan(y), 0, x * f.log(y))
