"""Index arithmetic for the ops that look elements up. It is done in int32 wherever that holds the result."""

import math
from collections.abc import Collection

from npufuse import formula as f
from npufuse.ir.expr import Array, Value
from npufuse.ir.prims import I32, I64, DType
from npufuse.ir.trace import Trace
from npufuse.ir.view import extent
from npufuse.lowering.infer import require
from npufuse.refusal import Refusal


def offset_dtype(table: Array) -> DType:
    """The type that holds the offset of each element, and each index."""
    return I32 if max(extent(table.shape, table.strides), *table.shape, 0) < 2**31 else I64


def dense_axis(x: Array) -> int:
    """The axis along which a kernel that walks `x` is vectorised."""
    return (x.view.moving_axes() or [len(x.shape) - 1])[-1]


def checked(trace: Trace, index: Array, size: int, *, wraps: bool = False) -> Array:
    """Leaves the call to PyTorch, which raises, unless each index is in range. If it `wraps`, it may be negative."""
    require(index.dtype in (I32, I64))
    require(size and 0 not in index.shape, Refusal.EMPTY)
    trace.check_indices(index, -size if wraps else 0, size)
    return index


def wrapped(trace: Trace, index: Value, size: int) -> Value:
    return f.where(index < 0, index + trace.size(size, index.dtype), index)


def is_at(trace: Trace, index: Value, x: Array, axis: int) -> Value:
    """True at the elements of `x` whose place along `axis` is `index`."""
    return trace.iota(x.shape, axis, index.dtype) == index


def pick(trace: Trace, value: Value, is_wanted: Value, axis: int, otherwise: Value | float = -math.inf) -> Array:
    """The one wanted float along `axis`, with its very bits, or `otherwise` in a row that has none.

    This is a reduction and not an indexed load, so that it joins the kernel that computes `value`.
    """
    return trace.reduce("reduce_max", f.where(is_wanted, value, otherwise), [axis])


def flipped(trace: Trace, x: Array, axes: Collection[int]) -> Value:
    """A stride cannot be negative, so this is an indexed load."""
    dtype = offset_dtype(x)
    backwards = {
        axis: trace.size(x.shape[axis] - 1, dtype) - trace.iota(x.shape, axis, dtype)
        for axis in axes
        if x.shape[axis] > 1 and x.strides[axis]
    }
    return trace.gather(x, backwards) if backwards else x
