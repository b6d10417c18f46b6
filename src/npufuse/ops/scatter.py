"""Indexed stores, which are the backwards of indexed loads.

Where two indices can meet, the vendor's kernel does the writing, as a node of the graph, so sums keep eager's order.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from math import prod

import torch

from npufuse import formula as f
from npufuse.ir.expr import Array, Scalar, Value, broadcast, spliced
from npufuse.ir.prims import BOOL, EVERY_DTYPE, I32, I64, NUMBERS
from npufuse.ir.trace import Trace
from npufuse.lowering.indexing import checked, is_at, offset_dtype, wrapped
from npufuse.lowering.infer import is_contiguous, require, shared_float, strides_like, wrap_axis
from npufuse.lowering.registry import declare
from npufuse.ops.copies import fill_value
from npufuse.ops.gather import gathered_part, given_indices, has_one_index_per_row
from npufuse.refusal import Refusal
from npufuse.torch_private import OpOverload

aten = torch.ops.aten
Tensors = Sequence[torch.Tensor]


@dataclass(frozen=True)
class _Scatter:
    op: OpOverload
    axis: int

    def __call__(self, out: torch.Tensor, operands: Tensors, scalars: Sequence[float]) -> None:
        self.op(out, self.axis, *operands[1:], *scalars)


@dataclass(frozen=True)
class _IndexAdd:
    axis: int

    def __call__(self, out: torch.Tensor, operands: Tensors, scalars: Sequence[float]) -> None:
        out.index_add_(self.axis, operands[1], operands[2], alpha=scalars[0])


def _add_rows(out: torch.Tensor, operands: Tensors, _scalars: Sequence[float]) -> None:
    _, rows, values = operands
    out.index_add_(0, rows.flatten(), values.reshape(-1, *out.shape[1:]))


def _at_launch(trace: Trace, number: Scalar | int) -> Scalar:
    return number if isinstance(number, Scalar) else trace.scalar(number)


def _starting_from(trace: Trace, x: Array, strides: tuple[int, ...] | None = None) -> Array:
    """The call's result, holding the values of `x`."""
    return x if trace.target is x else trace.result(x, x.dtype, strides)


def _scatter(
    trace: Trace,
    op: OpOverload,
    x: Array,
    dim: int,
    index: Array,
    source: Array | Scalar | int,
    combine: Callable[[Value, Value], Value],
) -> Array:
    part, axis = gathered_part(trace, x, dim, index)
    if isinstance(source, Array):
        require(source.dtype is x.dtype and len(source.shape) == len(index.shape))
        for each, size in enumerate(index.shape):
            require(size <= source.shape[each])
            source = source.narrow(each, 0, size)
        value = source.widen()
    else:
        value = fill_value(source if x.dtype is BOOL else _at_launch(trace, source), x.dtype)
    if index.shape[axis] == 1 and part.shape == x.shape:  # No two indices meet, so this is a pointwise op.
        is_hit = is_at(trace, index.to(offset_dtype(x)), x, axis)
        return trace.result(f.where(is_hit, combine(x.widen(), value), x.widen()), x.dtype)
    result = _starting_from(trace, x)
    if isinstance(source, Array):
        return trace.vendor(_Scatter(op, axis), result, [result, index, source])
    return trace.vendor(_Scatter(op, axis), result, [result, index], [_at_launch(trace, source)])


@declare(aten.scatter_add.default, dtypes=NUMBERS, sweeps=has_one_index_per_row)
def scatter_add(trace: Trace, x: Array, dim: int, index: Array, source: Array) -> Array:
    return _scatter(trace, aten.scatter_add_.default, x, dim, index, source, Value.__add__)


@declare(aten.scatter.src, aten.scatter.value, dtypes=EVERY_DTYPE, sweeps=has_one_index_per_row)
def scatter(trace: Trace, x: Array, dim: int, index: Array, source: Array | Scalar | int) -> Array:
    """`one_hot` arrives as this."""
    op = aten.scatter_.src if isinstance(source, Array) else aten.scatter_.value
    return _scatter(trace, op, x, dim, index, source, lambda _, new: new)


@declare(aten.index_add.default, is_vendor=True)
def index_add(trace: Trace, x: Array, dim: int, index: Array, source: Array, *, alpha: Scalar | int) -> Array:
    axis, dtype = wrap_axis(dim, len(x.shape)), shared_float([x, source])
    require(x.shape and len(index.shape) <= 1 and source.shape == spliced(x.shape, axis, prod(index.shape)))
    factor = _at_launch(trace, alpha)
    require(abs(factor.sample) <= dtype.largest, Refusal.SCALAR)
    result = _starting_from(trace, x)
    return trace.vendor(_IndexAdd(axis), result, [result, checked(trace, index, x.shape[axis]), source], [factor])


@declare(aten.index_put.default, is_vendor=True)
def index_put(trace: Trace, x: Array, indices: Sequence[Array | None], values: Array, accumulate: bool) -> Array:
    """The backward of `x[rows]` and `x[rows, columns]`, as an `index_add` over those axes taken as one."""
    given = given_indices(x, indices)
    require(accumulate and max(given) < len(given), Refusal.INDEX_FORM)
    shared_float([x, values])
    result = _starting_from(trace, x, strides_like(x))
    require(is_contiguous(result.shape, result.strides), Refusal.INDEX_FORM)
    row: Value | None = None
    for index, size in zip(given.values(), x.shape, strict=False):
        place = wrapped(trace, checked(trace, index, size, wraps=True).to(offset_dtype(result)), size)
        row = place if row is None else row * trace.size(size, place.dtype) + place
    assert row is not None
    after = x.shape[len(given) :]
    require(0 not in after, Refusal.EMPTY)
    require(broadcast(values.shape, row.shape + after) == row.shape + after)
    shape, strides = (prod(x.shape[: len(given)]), *after), (prod(after), *result.strides[len(given) :])
    merged = Array(result.view._replace(shape=shape, strides=strides))
    rows = trace.write(trace.array(row.shape, row.dtype), row)
    trace.vendor(_add_rows, merged, [merged, rows, Array(values.view.expand(row.shape + after))])
    return result


@dataclass(frozen=True)
class _RowSums:
    """The gradient of an embedding with as many rows as `out`."""

    padding: int
    scales_by_frequency: bool

    def __call__(self, out: torch.Tensor, operands: Tensors, _scalars: Sequence[float]) -> None:
        grad, ids, *slots = operands
        ids, padding = (slots[0][ids], len(out) - 1) if slots else (ids, self.padding)
        out.copy_(aten.embedding_dense_backward(grad, ids, len(out), padding, self.scales_by_frequency))


@dataclass(frozen=True)
class _Slots:
    """Numbers each row of a table by one of the places where it was looked up, and by their count if there is none."""

    padding: int

    def __call__(self, out: torch.Tensor, operands: Tensors, _scalars: Sequence[float]) -> None:
        ids = operands[0].flatten()
        out.fill_(len(ids))[ids] = torch.arange(len(ids), dtype=out.dtype, device=out.device)
        if self.padding >= 0:
            out[self.padding] = len(ids)


@declare(
    aten.embedding_dense_backward.default,
    size=lambda grad, ids, count, *_: max(grad.numel(), count * grad.numel() // (ids.numel() or 1)),
)
def embedding_backward(
    trace: Trace, grad: Array, ids: Array, count: int, padding: int, scales_by_frequency: bool
) -> Array:
    """Most rows of a large table's gradient are zero. So the others are summed in a small table, which ends in a row of
    zeros, and the gradient is an indexed load from that: a tied weight's other gradient is added as it is read.
    """
    dtype, looked_up = shared_float([grad]), prod(ids.shape)
    require(grad.shape and grad.shape[:-1] == ids.shape and count > 0 and padding < count)
    require(grad.shape[-1], Refusal.EMPTY)
    checked(trace, ids, count)
    sums = _RowSums(padding, scales_by_frequency)
    if count <= 2 * looked_up:
        return trace.vendor(sums, trace.array((count, grad.shape[-1]), dtype), [grad, ids])
    slots = trace.vendor(_Slots(padding), trace.array((count,), I32 if looked_up < 2**31 else I64), [ids])
    table = trace.vendor(sums, trace.array((looked_up + 1, grad.shape[-1]), dtype), [grad, ids, slots])
    return trace.result(trace.gather(table, {0: slots.reshape((count, 1)).to(offset_dtype(table))}), dtype)
