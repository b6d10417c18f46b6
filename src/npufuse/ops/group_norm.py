"""Group norm and its backward. Instance norm arrives as batch norm, and `rms_norm` as pointwise ops and a mean."""

from collections.abc import Sequence
from math import prod

import torch

from npufuse import formula as f
from npufuse.ir.expr import Array, Scalar, Value, number, spliced
from npufuse.ir.prims import DType
from npufuse.ir.trace import Trace
from npufuse.lowering.infer import format_strides, is_contiguous, require, shared_float, suggested_format
from npufuse.lowering.registry import declare
from npufuse.ops.moments import moments
from npufuse.ops.norm import affine, parameter_dtype
from npufuse.refusal import Refusal

aten = torch.ops.aten


def _copy(out: torch.Tensor, operands: Sequence[torch.Tensor], _scalars: Sequence[float]) -> None:
    out.copy_(operands[0])


class _ChannelGroups:
    """An input seen as [batch, group, channel of the group, *positions]."""

    def __init__(self, trace: Trace, x: Array, batch: int, channels: int, positions: int, groups: int) -> None:
        require(x.shape[:2] == (batch, channels) and prod(x.shape[2:]) == positions)
        require(0 not in x.shape, Refusal.EMPTY)
        require(groups > 0 and channels % groups == 0)
        self.trace, self.input, self.width = trace, x, channels // groups
        self.is_channels_last = suggested_format(x) != torch.contiguous_format
        self.strides = format_strides(x.shape, suggested_format(x))
        self.x = self.split(x)
        self.positions = range(3, len(self.x.shape))
        self.per_group = (batch, groups) + (1,) * (len(x.shape) - 1)
        self.per_channel = (1, channels) + (1,) * (len(x.shape) - 2)

    def split(self, array: Array) -> Array:
        """Some releases of torch walk any other layout as if it were this one."""
        require(array.shape == self.input.shape)
        moving = [axis for axis, size in enumerate(array.shape) if size > 1]
        require(all(array.strides[axis] == self.strides[axis] for axis in moving))
        return array.split(1, self.width)

    def of_channels(self, vector: Array | None) -> Array | None:
        if vector is None:
            return None
        require(vector.shape == self.input.shape[1:2] and is_contiguous(vector.shape, vector.strides))
        return vector.reshape(self.per_channel).split(1, self.width)

    def of_groups(self, statistic: Array) -> Value:
        require(statistic.shape == self.per_group[:2] and is_contiguous(statistic.shape, statistic.strides))
        return statistic.reshape(self.per_group).widen()

    def spread(self, statistic: Value) -> Value:
        """A value of each group, for use at every position.

        Where channels are innermost, a group is too short a run for vectors. So each channel gets a copy, which is made
        outside the kernels, lest it be merged into the one that reads it.
        """
        if not self.is_channels_last:
            return statistic
        source = self.trace.write(self.trace.array(self.per_group, statistic.dtype), statistic)
        copies = self.trace.array(spliced(self.per_group, 2, self.width), statistic.dtype)
        return self.trace.vendor(_copy, copies, [source])

    def moments(self) -> tuple[Value, Value]:
        """Where channels are innermost, each channel's own moments come first, for the same reason."""
        if not self.is_channels_last:
            return moments(self.trace, self.x, [2, *self.positions])
        means, within = moments(self.trace, self.x, self.positions)
        mean, between = moments(self.trace, self.trace.write(self.trace.array(means.shape, means.dtype), means), [2])
        return mean, self.trace.mean(within, [2]) + between

    def like_input(self, value: Value) -> Array:
        result = self.trace.array(self.input.shape, self.input.dtype, self.strides)
        self.trace.write(self.split(result), value)
        return result

    def statistic(self, value: Value, dtype: DType) -> Array:
        result = self.trace.array(self.per_group[:2], dtype)
        self.trace.write(result.reshape(self.per_group), value)
        return result

    def over_batch(self, value: Value, dtype: DType) -> Array:
        result = self.trace.array(self.input.shape[1:2], dtype)
        self.trace.write(result.reshape(self.per_channel).split(1, self.width), self.trace.sum(value, [0]))
        return result


@declare(aten.native_group_norm.default)
def group_norm(
    trace: Trace,
    x: Array,
    weight: Array | None,
    bias: Array | None,
    batch: int,
    channels: int,
    positions: int,
    count: int,
    eps: Scalar,
) -> tuple[Array, ...]:
    dtype, groups = parameter_dtype(x, [weight, bias]), _ChannelGroups(trace, x, batch, channels, positions, count)
    mean, variance = groups.moments()
    scale = 1 / f.sqrt(variance + number(eps, dtype))
    factor = affine(groups.spread(scale), groups.of_channels(weight), None)
    result = groups.like_input(affine(groups.x.widen() - groups.spread(mean), factor, groups.of_channels(bias)))
    return result, groups.statistic(mean, dtype), groups.statistic(scale, dtype)


@declare(aten.native_group_norm_backward.default)
def group_norm_backward(
    trace: Trace,
    grad: Array,
    x: Array,
    mean: Array,
    scale: Array,
    weight: Array | None,
    batch: int,
    channels: int,
    positions: int,
    count: int,
    wanted: Sequence[bool],
) -> tuple[Array | None, ...]:
    """One pass sums over each channel's positions. All three gradients follow from those sums."""
    dtype, groups = (
        parameter_dtype(x, [mean, scale, weight]),
        _ChannelGroups(trace, x, batch, channels, positions, count),
    )
    shared_float([grad, x])
    require(weight is not None or dtype is x.dtype or not any(wanted[1:]))  # Releases differ on their dtype then.
    g, centered = groups.split(grad).widen(), groups.x.widen() - groups.spread(groups.of_groups(mean))
    factor, gain = groups.of_groups(scale), groups.of_channels(weight)
    total, moment = trace.sum(g, groups.positions), trace.sum(g * centered, groups.positions)

    def of_input() -> Array:
        share = factor / trace.size(groups.width * positions, dtype)
        mean_grad, mean_moment = (trace.sum(affine(each, gain, None), [2]) * share for each in (total, moment))
        direct = g * affine(groups.spread(factor), gain, None)
        slope = groups.spread(mean_moment * factor * factor)
        return groups.like_input(direct - groups.spread(mean_grad) - centered * slope)

    return (
        of_input() if wanted[0] else None,
        groups.over_batch(moment * factor, dtype) if wanted[1] else None,
        groups.over_batch(total, dtype) if wanted[2] else None,
    )
