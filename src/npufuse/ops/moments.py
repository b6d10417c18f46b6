"""Means and variances, as ops of their own and as the statistics of every norm."""

from collections.abc import Collection
from math import prod

import torch

from npufuse import formula as f
from npufuse.ir.expr import Array, Scalar, Value
from npufuse.ir.prims import BF16, F16, F64, DType
from npufuse.ir.trace import Trace
from npufuse.lowering.infer import require, shared_float
from npufuse.lowering.registry import declare
from npufuse.ops.reduce import Dims, reduced_axes, reduced_result
from npufuse.refusal import Refusal, Refused

aten = torch.ops.aten

# This many equal values add up without rounding in float32, which has 16 and 13 more bits than these types.
_EXACT_COUNTS = {BF16: 2**16, F16: 2**13}
_NOISE = 2**-20  # A difference this much smaller than its terms is only their rounding.


def moments(trace: Trace, x: Array, axes: Collection[int], dtype: DType | None = None) -> tuple[Value, Value]:
    """The mean and the biased variance, computed in `dtype` or the wide type. Equal values give that value and 0.

    A rounded sum puts the mean a few ulp off, and a norm would blow that up to 1. So the pass that sums the squares
    also measures how far off it is.
    """
    value = x.to(dtype or x.dtype.wide)
    rough = trace.mean(value, axes)
    offset = value - rough
    mean_square = trace.mean(offset * offset, axes)
    if prod(x.shape[axis] for axis in axes) <= _EXACT_COUNTS.get(x.dtype, 0) or value.dtype is not x.dtype.wide:
        return rough, mean_square
    drift = trace.mean(offset, axes)
    drift = f.where(abs(drift) < value.dtype.largest**0.5 / 2, drift, 0)  # Infinities must not turn into NaN.
    variance = mean_square - drift * drift
    return rough + drift, f.where(variance <= drift * drift * _NOISE, 0, variance)


def _spread_and_mean(
    trace: Trace, x: Array, axes: Collection[int], correction: Scalar | float | None, is_root: bool
) -> tuple[Value, Value]:
    """The variance or its root, and the mean.

    Eager accumulates in float64 on the CPU. Float16 can do without, since its squares fit float32.
    """
    dtype = shared_float([x])
    if isinstance(correction, Scalar):
        raise Refused(Refusal.ARGUMENTS)
    count = prod(x.shape[axis] for axis in axes)
    freedom = count - (1 if correction is None else correction)
    require(freedom > 0)  # Eager warns.
    mean, biased = moments(trace, x, axes, F64 if F64 in trace.dtypes and dtype is not F16 else None)
    variance = biased * trace.size(count / freedom, biased.dtype)
    return f.sqrt(variance) if is_root else variance, mean


def _declare_spread(name: str, is_root: bool) -> None:
    @declare(getattr(aten, name).correction, constants=(0, 1))
    def alone(trace: Trace, x: Array, dims: Dims, *, correction: float | None, keepdim: bool) -> Array:
        axes = reduced_axes(x, dims)
        return reduced_result(trace, _spread_and_mean(trace, x, axes, correction, is_root)[0], x.dtype, axes, keepdim)

    @declare(getattr(aten, f"{name}_mean").correction, constants=(0, 1))
    def with_mean(trace: Trace, x: Array, dims: Dims, *, correction: float | None, keepdim: bool) -> tuple[Array, ...]:
        axes = reduced_axes(x, dims)
        both = _spread_and_mean(trace, x, axes, correction, is_root)
        return tuple(reduced_result(trace, moment, x.dtype, axes, keepdim) for moment in both)


_declare_spread("var", is_root=False)
_declare_spread("std", is_root=True)
