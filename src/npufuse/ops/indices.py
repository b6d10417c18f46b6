"""The ops whose values follow from an element's place: ranges, triangles, and where an extreme lies."""

import math
from collections.abc import Collection
from typing import Any

import torch

from npufuse import formula as f
from npufuse.ir.expr import Array, Scalar, Value
from npufuse.ir.prims import BF16, BOOL, EVERY_DTYPE, F16, F32, F64, I32, I64, NUMBERS
from npufuse.ir.trace import Trace
from npufuse.ir.view import Shape, contiguous_strides
from npufuse.lowering.infer import default_float, require
from npufuse.lowering.registry import WHOLE_NUMBERS, declare
from npufuse.ops.copies import factory_dtype
from npufuse.ops.reduce import reduced_axes, reduced_result
from npufuse.refusal import Refusal

aten = torch.ops.aten

_EXACT_UP_TO = {BF16: 2**8, F16: 2**11, F32: 2**24, F64: 2**53}  # Each holds every integer of at most this size.


def _start_end_step(bounds: tuple[Any, ...]) -> tuple[Any, ...]:
    return (0, *bounds, 1) if len(bounds) == 1 else (*bounds, 1)[:3]


def _range_size(*bounds: Any) -> float:
    start, end, step = _start_end_step(bounds)
    return abs((end - start) / step) if step else 0


@declare(
    aten.arange.default,
    aten.arange.start,
    aten.arange.start_step,
    dtypes=NUMBERS,
    constants=WHOLE_NUMBERS,
    size=_range_size,
)
def arange(trace: Trace, *bounds: Any, **options: Any) -> Array:
    """Where a value needs rounding, eager's depends on its vector width. So only exact ranges are fused."""
    require(not any(isinstance(bound, Scalar) for bound in bounds), Refusal.FRACTIONAL)
    dtype = factory_dtype(default_float() if float in map(type, bounds) else I64, **options)
    start, end, step = map(int, _start_end_step(bounds))
    require(dtype is not BOOL and step and (end - start) * step > 0)
    farthest = abs(start) + abs(end) + abs(step)
    require(farthest < 2**52, Refusal.SCALAR)  # Eager counts the elements in float64.
    largest = max(abs(start), abs(range(start, end, step)[-1]))
    require(largest <= _EXACT_UP_TO.get(dtype, 2 ** (8 * dtype.size - 1) - 1), Refusal.FRACTIONAL)
    counter = I32 if farthest < 2**31 else I64
    places = trace.iota((len(range(start, end, step)),), 0, counter)
    return trace.result(places * trace.size(step, counter) + trace.size(start, counter), dtype)


def _diagonals(trace: Trace, shape: Shape) -> Value:
    """How far above its matrix's main diagonal each element lies."""
    require(len(shape) >= 2 and min(shape) >= 0)
    return trace.iota(shape, len(shape) - 1, I32) - trace.iota(shape, len(shape) - 2, I32)


@declare(aten.eye.default, aten.eye.m, dtypes=EVERY_DTYPE, size=lambda *sides: sides[0] * sides[-1])
def eye(trace: Trace, *sides: int, **options: Any) -> Array:
    return trace.result(_diagonals(trace, (sides[0], sides[-1])) == 0, factory_dtype(default_float(), **options))


def _triangle(trace: Trace, x: Array, is_kept: Value) -> Array:
    return trace.result(f.where(is_kept, x.widen(), 0), x.dtype)


@declare(aten.tril.default, dtypes=EVERY_DTYPE)
def tril(trace: Trace, x: Array, diagonal: int) -> Array:
    return _triangle(trace, x, _diagonals(trace, x.shape) <= trace.size(diagonal, I32))


@declare(aten.triu.default, dtypes=EVERY_DTYPE)
def triu(trace: Trace, x: Array, diagonal: int) -> Array:
    return _triangle(trace, x, _diagonals(trace, x.shape) >= trace.size(diagonal, I32))


def _extreme_and_place(trace: Trace, prim: str, x: Array, axes: Collection[int]) -> tuple[Value, Value]:
    """The first place wins a tie, and a NaN is the extreme. Over several axes, places count in row-major order."""
    require(x.dtype is not BOOL, Refusal.DTYPE)
    require(axes)
    value = x.widen()
    extreme = trace.reduce(prim, value, axes)
    row = tuple(size if axis in axes else 1 for axis, size in enumerate(x.shape))
    count = math.prod(row)
    flat = trace.iota((count,), 0, I32).view
    places: Value = Array(flat._replace(shape=row, strides=contiguous_strides(row)))
    if count <= _EXACT_UP_TO[F32]:  # Some vector units reduce only floats.
        places = places.to(F32)
    is_extreme = (value == extreme) | f.isnan(value) if x.dtype.is_float else value == extreme
    first = trace.reduce("reduce_min", f.where(is_extreme, places, trace.size(count, places.dtype)), axes)
    return extreme, first.to(I32)  # A cast from a float straight to int64 would halve the CPU's vectors.


def _declare_extreme(name: str) -> None:
    prim = f"reduce_{name}"

    @declare(getattr(aten, f"arg{name}").default, dtypes=NUMBERS)
    def place(trace: Trace, x: Array, dim: int | None, keepdim: bool) -> Array:
        axes = reduced_axes(x, dim)
        return reduced_result(trace, _extreme_and_place(trace, prim, x, axes)[1], I64, axes, keepdim)

    @declare(getattr(aten, name).dim, dtypes=NUMBERS)
    def value_and_place(trace: Trace, x: Array, dim: int, keepdim: bool) -> tuple[Array, Array]:
        axes = reduced_axes(x, dim)
        value, place = _extreme_and_place(trace, prim, x, axes)
        return reduced_result(trace, value, x.dtype, axes, keepdim), reduced_result(trace, place, I64, axes, keepdim)


_declare_extreme("max")
_declare_extreme("min")
