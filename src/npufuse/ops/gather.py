"""Indexed loads. Each becomes a load of the kernel that uses its result."""

from collections.abc import Sequence
from math import prod
from typing import Any

import torch

from npufuse.ir.expr import Array, Value, broadcast, spliced
from npufuse.ir.prims import BOOL, EVERY_DTYPE, I64, U8
from npufuse.ir.trace import Trace
from npufuse.lowering.indexing import checked, dense_axis, is_at, offset_dtype, pick, wrapped
from npufuse.lowering.infer import pointwise_strides, require, strides_like, wrap_axis
from npufuse.lowering.registry import declare
from npufuse.refusal import Refusal

aten = torch.ops.aten


def _look_up(trace: Trace, table: Array, first: int, indices: Sequence[Array], wraps: bool = False) -> Value:
    """`table` with one axis for each index, from `first` on, replaced by the shape to which the indices broadcast."""
    last, dtype = first + len(indices), offset_dtype(table)
    before, middle, after = table.shape[:first], broadcast(*[index.shape for index in indices]), table.shape[last:]
    shape = before + middle + after
    require(0 not in shape, Refusal.EMPTY)
    terms, reach = [], 0
    for index, size, stride in zip(indices, table.shape[first:], table.strides[first:], strict=False):
        leading = len(shape) - len(index.shape) - len(after)
        aligned = checked(trace, index, size, wraps=wraps).reshape((1,) * leading + index.shape + (1,) * len(after))
        place = aligned.to(dtype)
        terms.append((wrapped(trace, place, size) if wraps else place) * trace.size(stride, dtype))
        reach += (size - 1) * stride
    strides = table.strides[:first] + (0,) * len(middle) + table.strides[last:]
    return trace.take(Array(table.view._replace(shape=shape, strides=strides)), sum(terms[1:], terms[0]), reach)


def _looked_up_size(table: torch.Tensor, axis: int, count: int) -> int:
    return count * table.numel() // (prod(table.shape[axis:][:1]) or 1)


@declare(aten.embedding.default, dtypes=EVERY_DTYPE, size=lambda table, ids, *_: _looked_up_size(table, 0, ids.numel()))
def embedding(trace: Trace, table: Array, ids: Array, *_for_the_backward: Any) -> Array:
    require(len(table.shape) == 2)
    return trace.result(_look_up(trace, table, 0, [ids]), table.dtype)


@declare(aten.index_select.default, dtypes=EVERY_DTYPE, size=lambda x, dim, ids: _looked_up_size(x, dim, ids.numel()))
def index_select(trace: Trace, x: Array, dim: int, index: Array) -> Array:
    require(x.shape and len(index.shape) <= 1)
    return trace.result(_look_up(trace, x, wrap_axis(dim, len(x.shape)), [index.reshape(index.shape or (1,))]), x.dtype)


def _indexed_size(x: torch.Tensor, indices: Sequence[torch.Tensor | None]) -> int:
    given = [(size, index.numel()) for size, index in zip(x.shape, indices, strict=False) if index is not None]
    return x.numel() // (prod(size for size, _ in given) or 1) * max((count for _, count in given), default=1)


def given_indices(x: Array, indices: Sequence[Array | None]) -> dict[int, Array]:
    """The tensors between the brackets of `x[...]`, by the axis that each indexes."""
    given = {axis: index for axis, index in enumerate(indices) if index is not None}
    require(all(index.dtype not in (BOOL, U8) for index in given.values()), Refusal.MASK_INDEX)
    require(given and len(indices) <= len(x.shape))
    return given


@declare(aten.index.Tensor, dtypes=EVERY_DTYPE, size=_indexed_size)
def index(trace: Trace, x: Array, indices: Sequence[Array | None]) -> Array:
    """As in NumPy, indexed axes that are not neighbours move to the front."""
    given = given_indices(x, indices)
    first, arrays = min(given), list(given.values())
    if max(given) - first >= len(given):
        x, first = x.permute([*given, *[axis for axis in range(len(x.shape)) if axis not in given]]), 0
    value = _look_up(trace, x, first, arrays, wraps=True)

    # Eager lays the result out as for a pointwise op of the table and the indices, which it first makes int64.
    after = len(x.shape) - first - len(arrays)
    middle = value.shape[first : len(value.shape) - after]
    layouts = [(value.shape, x.strides[:first] + (0,) * len(middle) + x.strides[len(x.shape) - after :])]
    for array in arrays:
        spread = Array(array.view.expand(middle))
        strides = spread.strides if array.dtype is I64 else strides_like(spread)
        layouts.append(((1,) * first + middle + (1,) * after, (0,) * first + strides + (0,) * after))
    return trace.result(value, x.dtype, pointwise_strides(value.shape, tuple(layouts)))


def has_one_index_per_row(_x: torch.Tensor, dim: int, index: torch.Tensor, *_: Any) -> bool:
    return index.shape[dim:][:1] == (1,)


def gathered_part(trace: Trace, x: Array, dim: int, index: Array) -> tuple[Array, int]:
    """The part of `x` that `gather` or `scatter` can reach, and the indexed axis."""
    require(x.shape and len(x.shape) == len(index.shape))
    dim = wrap_axis(dim, len(x.shape))
    checked(trace, index, x.shape[dim])
    for axis, size in enumerate(spliced(index.shape, dim, x.shape[dim])):
        require(size <= x.shape[axis])
        x = x.narrow(axis, 0, size)
    return x, dim


@declare(aten.gather.default, dtypes=EVERY_DTYPE, size=lambda _, __, index: index.numel(), sweeps=has_one_index_per_row)
def gather(trace: Trace, x: Array, dim: int, index: Array, *, sparse_grad: bool) -> Array:
    x, axis = gathered_part(trace, x, dim, index)
    place = index.to(offset_dtype(x))
    if index.shape[axis] == 1 and axis == dense_axis(x) and x.dtype.is_float:
        return trace.result(pick(trace, x.widen(), is_at(trace, place, x, axis), axis), x.dtype)
    return trace.result(trace.gather(x, {axis: place}), x.dtype)
