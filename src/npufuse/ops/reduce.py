"""Sums, extremes and vector norms over any set of axes."""

import math
from collections.abc import Collection, Sequence

import torch

from npufuse import formula as f
from npufuse.ir.expr import Array, Scalar, Value, number
from npufuse.ir.prims import BOOL, EVERY_DTYPE, F32, I64, U8, DType
from npufuse.ir.trace import Trace
from npufuse.lowering.infer import from_torch, require, shared_float, wrap_axis
from npufuse.lowering.registry import declare
from npufuse.refusal import Refusal

aten = torch.ops.aten

Dims = Sequence[int] | int | None


def reduced_axes(x: Array, dims: Dims) -> list[int]:
    """None and an empty list both mean every axis."""
    dims = [dims] if isinstance(dims, int) else dims or range(len(x.shape))
    axes = [wrap_axis(dim, len(x.shape)) for dim in dims]
    require(len(set(axes)) == len(axes) and len(x.shape) <= 64)  # Eager keeps the axes in a 64-bit mask.
    return axes if x.shape else []


def reduced_result(trace: Trace, value: Value, dtype: DType, axes: Collection[int], keepdim: bool) -> Array:
    shape = tuple(size for axis, size in enumerate(value.shape) if keepdim or axis not in axes)
    result = trace.array(shape, dtype)
    trace.write(result.reshape(value.shape), value)
    return result


@declare(aten.sum.default, aten.sum.dim_IntList, dtypes=EVERY_DTYPE)
def sum_over(trace: Trace, x: Array, dims: Dims = None, keepdim: bool = False, *, dtype: torch.dtype | None) -> Array:
    result = from_torch(dtype) if dtype else x.dtype if x.dtype.is_float else I64
    require(result is not BOOL, Refusal.DTYPE)
    axes = reduced_axes(x, dims)
    total = trace.sum(x.rounded(result), axes)
    if total.dtype is result and keepdim:  # After a sum over columns, a copy would be a launch of its own.
        return total
    return reduced_result(trace, total, result, axes, keepdim)


@declare(aten.mean.default, aten.mean.dim)
def mean(trace: Trace, x: Array, dims: Dims = None, keepdim: bool = False, *, dtype: torch.dtype | None) -> Array:
    result = from_torch(dtype) if dtype else x.dtype
    require(result.is_float, Refusal.DTYPE)
    axes = reduced_axes(x, dims)
    return reduced_result(trace, trace.mean(x.to(result.wide), axes), result, axes, keepdim)


def _extreme(prim: str, trace: Trace, x: Array, dims: Dims, keepdim: bool) -> Array:
    axes = reduced_axes(x, dims)
    value = x.to(F32) if x.dtype is BOOL else x.widen()
    return reduced_result(trace, trace.reduce(prim, value, axes), x.dtype, axes, keepdim)


@declare(aten.amax.default, aten.max.default, dtypes=EVERY_DTYPE)
def amax(trace: Trace, x: Array, dims: Dims = None, keepdim: bool = False) -> Array:
    return _extreme("reduce_max", trace, x, dims, keepdim)


@declare(aten.amin.default, aten.min.default, dtypes=EVERY_DTYPE)
def amin(trace: Trace, x: Array, dims: Dims = None, keepdim: bool = False) -> Array:
    return _extreme("reduce_min", trace, x, dims, keepdim)


@declare(aten.logsumexp.default)
def logsumexp(trace: Trace, x: Array, dims: Sequence[int], keepdim: bool) -> Array:
    require(dims)
    dtype, axes = shared_float([x]), reduced_axes(x, dims)
    top = trace.reduce("reduce_max", x.widen(), axes)
    shift = f.where(abs(top).eq(math.inf), 0, top)
    return reduced_result(trace, f.log(trace.sum(f.exp(x.widen() - shift), axes)) + shift, dtype, axes, keepdim)


def _truth(prim: str, trace: Trace, x: Array, dims: Dims, keepdim: bool) -> Array:
    axes = reduced_axes(x, dims)
    found = trace.reduce(prim, x.to(BOOL).to(F32), axes)
    return reduced_result(trace, found, U8 if x.dtype is U8 else BOOL, axes, keepdim)


@declare(aten.any.default, aten.any.dim, dtypes=EVERY_DTYPE)
def any_true(trace: Trace, x: Array, dim: int | None = None, keepdim: bool = False) -> Array:
    return _truth("reduce_max", trace, x, dim, keepdim)


@declare(aten.all.default, aten.all.dim, dtypes=EVERY_DTYPE)
def all_true(trace: Trace, x: Array, dim: int | None = None, keepdim: bool = False) -> Array:
    return _truth("reduce_min", trace, x, dim, keepdim)


@declare(aten.linalg_vector_norm.default, constants=frozenset({0, 1, 2, math.inf, -math.inf}))
def vector_norm(
    trace: Trace, x: Array, order: Scalar | float, dims: Dims, keepdim: bool, *, dtype: torch.dtype | None
) -> Array:
    result = from_torch(dtype) if dtype else x.dtype
    is_widened = result is x.dtype or result.size > x.dtype.size
    require(x.dtype.is_float and result.is_float and is_widened, Refusal.DTYPE)
    axes, value = reduced_axes(x, dims), x.to(result.wide)
    norm: Value
    if order == 0:
        norm = trace.sum((~value.eq(0)).to(value.dtype), axes)
    elif order == 1 or all(x.shape[axis] == 1 for axis in axes):
        norm = trace.sum(abs(value), axes)
    elif order == 2:
        norm = f.sqrt(trace.sum(value * value, axes))
    elif order in (math.inf, -math.inf):
        norm = trace.reduce("reduce_max" if order == math.inf else "reduce_min", abs(value), axes)
    else:
        exponent = number(order, result)
        norm = f.power(trace.sum(f.power(abs(value), exponent), axes), 1 / exponent)
    return reduced_result(trace, norm, result, axes, keepdim)
