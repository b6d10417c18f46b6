"""Batch norm, and the pieces from which SyncBatchNorm builds it across replicas."""

from collections.abc import Sequence
from math import prod

import torch

from npufuse import formula as f
from npufuse.ir.expr import Array, Scalar, Value, const, number
from npufuse.ir.prims import DType
from npufuse.ir.trace import Trace
from npufuse.lowering.infer import format_strides, is_contiguous, require, suggested_format
from npufuse.lowering.registry import declare
from npufuse.ops.moments import moments
from npufuse.ops.norm import affine, parameter_dtype
from npufuse.refusal import Refusal

aten = torch.ops.aten

Vector = Array | None  # One value for each channel.


class _Channels:
    """An input whose axis 1 holds the channels."""

    def __init__(self, trace: Trace, x: Array) -> None:
        require(x.dtype.is_float, Refusal.DTYPE)
        require(len(x.shape) >= 2)
        self.trace, self.input, self.x, self.wide = trace, x, x.widen(), x.dtype.wide
        self.axes = [0, *range(2, len(x.shape))]
        self.count = prod(x.shape[axis] for axis in self.axes)
        self.shape = (1, x.shape[1]) + (1,) * (len(x.shape) - 2)

    def spread(self, vector: Vector) -> Value:
        require(vector is not None and vector.shape == self.shape[1:2])
        assert vector is not None
        return vector.reshape(self.shape).to(self.wide)

    def optional(self, vector: Vector) -> Value | None:
        return None if vector is None else self.spread(vector)

    def vector(self, value: Value, dtype: DType) -> Array:
        result = self.trace.array(self.shape[1:2], dtype)
        self.trace.write(result.reshape(self.shape), value)
        return result

    def like_input(self, value: Value) -> Array:
        x = self.input
        strides = None if is_contiguous(x.shape, x.strides) else format_strides(x.shape, suggested_format(x))
        return self.trace.result(value.expand(x.shape), x.dtype, strides)

    def moments(self) -> tuple[Value, Value]:
        """The mean and the biased variance."""
        return moments(self.trace, self.input, self.axes)

    def normalised(self, mean: Value, scale: Value, weight: Vector, bias: Vector) -> Array:
        return self.like_input(affine(self.x - mean, affine(scale, self.optional(weight), None), self.optional(bias)))

    def gradient_sums(self, grad: Array, mean: Value) -> tuple[Value, Value]:
        """The sums of the gradient, and of the gradient times the centred input."""
        require(grad.shape == self.input.shape and grad.dtype is self.input.dtype)
        return self.trace.sum(grad.widen(), self.axes), self.trace.sum(grad.widen() * (self.x - mean), self.axes)

    def input_gradient(
        self, grad: Array, mean: Value, scale: Value, weight: Vector, mean_grad: Value, mean_moment: Value
    ) -> Array:
        """`mean_grad` and `mean_moment` are the gradient sums divided by the element count."""
        projected = grad.widen() - mean_grad - (self.x - mean) * (scale * scale * mean_moment)
        return self.like_input(projected * affine(scale, self.optional(weight), None))


def _inverse_root(variance: Value, eps: Scalar) -> Value:
    return 1 / f.sqrt(variance + number(eps, variance.dtype))


def _track(trace: Trace, running: Vector, value: Value, momentum: Scalar) -> None:
    if running is not None:
        require(running.shape == value.shape[1:2] and running.dtype.is_float)
        running, rate = running.reshape(value.shape), number(momentum, value.dtype)
        trace.write(running, rate * value + (1 - rate) * running.to(value.dtype))


@declare(aten.native_batch_norm.default, aten._native_batch_norm_legit.default)
def batch_norm(
    trace: Trace,
    x: Array,
    weight: Vector,
    bias: Vector,
    running_mean: Vector,
    running_var: Vector,
    training: bool,
    momentum: Scalar,
    eps: Scalar,
) -> tuple[Array, ...]:
    channels = _Channels(trace, x)
    dtype = parameter_dtype(x, [weight, bias, running_mean, running_var])
    if trace.conventions.wide_statistics:
        dtype = dtype.wide if training else x.dtype
    require((running_mean is None) == (running_var is None))
    if not training:
        scale = _inverse_root(channels.spread(running_var), eps)
        result = channels.normalised(channels.spread(running_mean), scale, weight, bias)
        shape = (0,) if trace.conventions.empty_unused_statistics else x.shape[1:2]
        unused = [trace.array(shape, dtype) for _ in range(2)]
        return result, *[trace.write(array, const(0, dtype.wide)) for array in unused]

    require(channels.count > 1)
    mean, variance = channels.moments()
    scale = _inverse_root(variance, eps)
    results = (
        channels.normalised(mean, scale, weight, bias),
        channels.vector(mean, dtype),
        channels.vector(variance if trace.conventions.saves_variance else scale, dtype),
    )
    _track(trace, running_mean, mean, momentum)
    _track(trace, running_var, variance * trace.size(channels.count / (channels.count - 1), dtype), momentum)
    return results


@declare(aten._native_batch_norm_legit.no_stats)
def batch_norm_untracked(
    trace: Trace, x: Array, weight: Vector, bias: Vector, training: bool, momentum: Scalar, eps: Scalar
) -> tuple[Array, ...]:
    return batch_norm(trace, x, weight, bias, None, None, training, momentum, eps)


@declare(aten._native_batch_norm_legit_no_training.default)
def batch_norm_frozen(
    trace: Trace, x: Array, weight: Vector, bias: Vector, mean: Array, variance: Array, momentum: Scalar, eps: Scalar
) -> tuple[Array, ...]:
    return batch_norm(trace, x, weight, bias, mean, variance, False, momentum, eps)


@declare(aten.native_batch_norm_backward.default)
def batch_norm_backward(
    trace: Trace,
    grad: Array,
    x: Array,
    weight: Vector,
    running_mean: Vector,
    running_var: Vector,
    saved_mean: Vector,
    saved_spread: Vector,
    training: bool,
    eps: Scalar,
    wanted: Sequence[bool],
) -> tuple[Vector, ...]:
    channels = _Channels(trace, x)
    if trace.conventions.wide_statistics:
        dtype = parameter_dtype(x, [weight, running_mean, running_var]).wide
    else:
        dtype = parameter_dtype(x, [weight, running_mean, running_var, saved_mean, saved_spread])
    mean = channels.spread(saved_mean if training else running_mean)
    scale = channels.spread(saved_spread if training else running_var)
    if trace.conventions.saves_variance or not training:
        scale = _inverse_root(scale, eps)
    total, moment = channels.gradient_sums(grad, mean)
    of_input = None
    if wanted[0] and training:
        count = trace.size(channels.count, dtype)
        of_input = channels.input_gradient(grad, mean, scale, weight, total / count, moment / count)
    elif wanted[0]:
        of_input = channels.like_input(grad.widen() * affine(scale, channels.optional(weight), None))
    of_weight = channels.vector(moment * scale, dtype) if wanted[1] else None
    return of_input, of_weight, channels.vector(total, dtype) if wanted[2] else None


@declare(aten.batch_norm_stats.default)
def stats(trace: Trace, x: Array, eps: Scalar) -> tuple[Array, ...]:
    channels = _Channels(trace, x)
    mean, variance = channels.moments()
    return channels.vector(mean, channels.wide), channels.vector(_inverse_root(variance, eps), channels.wide)


@declare(aten.batch_norm_gather_stats_with_counts.default)
def gather_stats(
    trace: Trace,
    x: Array,
    means: Array,
    scales: Array,
    running_mean: Vector,
    running_var: Vector,
    momentum: Scalar,
    eps: Scalar,
    counts: Array,
) -> tuple[Array, ...]:
    """An empty replica counts for nothing, whatever its statistics hold. One element in all has a variance of 0."""
    require(x.dtype.is_float, Refusal.DTYPE)
    require(len(means.shape) == 2 and means.shape == scales.shape)
    dtype = x.dtype.wide
    weights = counts.reshape((means.shape[0], 1)).to(dtype).expand(means.shape)

    def weighted_sum(value: Value) -> Value:
        return trace.sum(f.where(weights > 0, weights * value, 0), [0])

    count = trace.sum(weights, [0])
    rough = weighted_sum(means.to(dtype)) / count
    drift = weighted_sum(means.to(dtype) - rough) / count  # With it, equal means give that very mean.
    mean = rough + f.where(f.isnan(drift), 0, drift)
    deviation, offset = 1 / scales.to(dtype), means.to(dtype) - mean
    squares = weighted_sum(deviation * deviation - number(eps, dtype) + offset * offset)
    results = [trace.result(value, dtype) for value in (mean, _inverse_root(squares / count, eps))]
    _track(trace, running_mean, mean, momentum)
    _track(trace, running_var, squares / f.maximum(count - 1, 1), momentum)
    return tuple(result.reshape(means.shape[1:]) for result in results)


@declare(aten.batch_norm_elemt.default)
def elementwise(trace: Trace, x: Array, weight: Vector, bias: Vector, mean: Array, scale: Array, _eps: Scalar) -> Array:
    channels = _Channels(trace, x)
    return channels.normalised(channels.spread(mean), channels.spread(scale), weight, bias)


@declare(aten.batch_norm_backward_reduce.default)
def backward_reduce(
    trace: Trace, grad: Array, x: Array, mean: Array, scale: Array, weight: Vector, *wanted: bool
) -> tuple[Vector, ...]:
    channels = _Channels(trace, x)
    total, moment = channels.gradient_sums(grad, channels.spread(mean))
    dtype = channels.wide if weight is None or trace.conventions.wide_statistics else weight.dtype
    return (
        *[channels.vector(value, channels.wide) if wanted[0] else None for value in (total, moment)],
        channels.vector(moment * channels.spread(scale), dtype) if wanted[1] else None,
        channels.vector(total, dtype) if wanted[2] else None,
    )


@declare(aten.batch_norm_backward_elemt.default)
def backward_elementwise(
    trace: Trace,
    grad: Array,
    x: Array,
    mean: Array,
    scale: Array,
    weight: Vector,
    total: Array,
    moment: Array,
    counts: Array,
) -> Array:
    channels = _Channels(trace, x)
    require(grad.shape == x.shape and grad.dtype is x.dtype)
    count = trace.sum(counts.to(channels.wide), range(len(counts.shape))).reshape(())
    mean_grad, mean_moment = channels.spread(total) / count, channels.spread(moment) / count
    return channels.input_gradient(grad, channels.spread(mean), channels.spread(scale), weight, mean_grad, mean_moment)
