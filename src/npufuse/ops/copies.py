"""Casts, copies, fills, and the ops that assemble a tensor from pieces."""

from collections.abc import Sequence
from functools import reduce
from math import prod
from typing import Any

import torch

from npufuse.formula import where
from npufuse.ir.expr import Array, Scalar, Value, const, spliced
from npufuse.ir.prims import BOOL, EVERY_DTYPE, I32, DType
from npufuse.ir.trace import Trace
from npufuse.ir.view import Shape
from npufuse.lowering import infer
from npufuse.lowering.infer import Argument, require, strides_like, wrap_axis
from npufuse.lowering.pointwise import as_value
from npufuse.lowering.registry import WHOLE_NUMBERS, declare
from npufuse.refusal import Refusal

aten = torch.ops.aten
_MAX_PIECED_STEPS = 8
_ELEMENTWISE: dict[str, Any] = {"dtypes": EVERY_DTYPE, "is_pointwise": True, "takes_numbers": True}


def factory_dtype(
    default: DType, dtype: torch.dtype | None, layout: Any, device: Any, pin_memory: bool | None
) -> DType:
    """Reads the options of a factory. The device has already chosen the backend."""
    require(layout in (None, torch.strided) and not pin_memory, Refusal.TENSOR_KIND)
    return default if dtype is None else infer.from_torch(dtype)


@declare(aten.clone.default, **_ELEMENTWISE)
def clone(trace: Trace, x: Array, *, memory_format: torch.memory_format | None) -> Array:
    return trace.result(x, x.dtype, strides_like(x, memory_format))


@declare(aten._to_copy.default, **_ELEMENTWISE)
def to_copy(trace: Trace, x: Array, *, non_blocking: bool, memory_format: Any, **options: Any) -> Array:
    return trace.result(x, factory_dtype(x.dtype, **options), strides_like(x, memory_format))


@declare(aten.copy.default, **_ELEMENTWISE)
def copy(trace: Trace, x: Array, source: Argument, _non_blocking: bool) -> Array:
    value = source if isinstance(source, Array) else as_value(source, x.dtype)
    require(trace.target is not None, Refusal.UNSUPPORTED_OP)  # The functional form copies the whole storage.
    return trace.result(value.expand(x.shape), x.dtype)


def fill_value(value: Scalar | float, dtype: DType) -> Value:
    """A fill value. Eager raises if it is finite and the dtype cannot hold it."""
    sample = value.sample if isinstance(value, Scalar) else value
    if dtype.is_float:
        require(not dtype.largest < abs(sample) < float("inf"), Refusal.SCALAR)
    return as_value(value, dtype)


def _fill(trace: Trace, shape: Sequence[int], value: Scalar | float, dtype: DType, strides: Any = None) -> Array:
    require(min(shape, default=1) >= 0)
    filler = fill_value(value, dtype) if isinstance(value, Scalar) else const(value, dtype.wide)
    return trace.result(filler.expand(tuple(shape)), dtype, strides)


@declare(aten.fill.Scalar, aten.fill.Tensor, aten.zero.default, **_ELEMENTWISE)
def fill(trace: Trace, x: Array, value: Argument = 0) -> Array:
    if not isinstance(value, Array):
        return _fill(trace, x.shape, value, x.dtype, strides_like(x))
    require(not value.shape and value.dtype is x.dtype)
    return trace.result(value.expand(x.shape), x.dtype, strides_like(x))


def _declare_factories(name: str, *constant: int) -> None:
    """`name`, `name_like` and `new_name`, whose value is either `constant` or their last positional argument."""

    @declare(getattr(aten, name).default, size=lambda shape, *_: prod(shape), **_ELEMENTWISE)
    def plain(trace: Trace, shape: Shape, *given: Any, **options: Any) -> Array:
        default = infer.number_dtype(*given) if given else infer.default_float()
        return _fill(trace, shape, (*given, *constant)[0], factory_dtype(default, **options))

    @declare(getattr(aten, f"{name}_like").default, **_ELEMENTWISE)
    def like(trace: Trace, x: Array, *given: Any, memory_format: Any, **options: Any) -> Array:
        return _fill(
            trace, x.shape, (*given, *constant)[0], factory_dtype(x.dtype, **options), strides_like(x, memory_format)
        )

    @declare(getattr(aten, f"new_{name}").default, size=lambda _, shape, *__: prod(shape), **_ELEMENTWISE)
    def new(trace: Trace, x: Array, shape: Shape, *given: Any, **options: Any) -> Array:
        return _fill(trace, shape, (*given, *constant)[0], factory_dtype(x.dtype, **options))


_declare_factories("zeros", 0)
_declare_factories("ones", 1)
_declare_factories("full")


@declare(aten.scalar_tensor.default, **_ELEMENTWISE)
def scalar_tensor(trace: Trace, value: Scalar, **options: Any) -> Array:
    return _fill(trace, (), value, factory_dtype(infer.default_float(), **options))


def _total(tensors: Sequence[torch.Tensor], *_: int) -> int:
    return sum([tensor.numel() for tensor in tensors])


def cat_strides(shape: Shape, parts: Sequence[Array]) -> Shape:
    """Those of the parts' memory format, if they agree on one."""
    formats = {infer.suggested_format(part) for part in parts}
    return infer.format_strides(shape, formats.pop() if len(formats) == 1 else torch.contiguous_format)


@declare(aten.cat.default, dtypes=EVERY_DTYPE, size=_total)
def cat(trace: Trace, parts: Sequence[Array], axis: int) -> Array:
    shaped = [part for part in parts if part.shape != (0,)]  # Eager skips these whatever the others' rank.
    require(shaped and all(part.shape for part in shaped))
    first = shaped[0].shape
    axis = wrap_axis(axis, len(first))
    require(all(len(part.shape) == len(first) and spliced(part.shape, axis) == spliced(first, axis) for part in shaped))
    shape = spliced(first, axis, sum(part.shape[axis] for part in shaped))
    strides = cat_strides(shape, parts)
    result = trace.array(shape, reduce(infer.promote_types, [part.dtype for part in parts]), strides)
    start = 0
    for part in shaped:
        trace.write(result.narrow(axis, start, part.shape[axis]), part)
        start += part.shape[axis]
    return result


@declare(aten.stack.default, dtypes=EVERY_DTYPE, size=_total)
def stack(trace: Trace, parts: Sequence[Array], axis: int) -> Array:
    require(len({part.shape for part in parts}) == 1)
    shape = parts[0].shape
    axis = wrap_axis(axis, len(shape) + 1)
    if axis == len(shape):
        views = [part.view._replace(shape=(*shape, 1), strides=(*part.strides, 1)) for part in parts]
        return cat(trace, list(map(Array, views)), axis)
    # Eager concatenates along the existing axis and splits it with a view, which restrides the axes of size 1.
    joined = cat(trace, parts, axis)
    shape, stride = spliced(shape, axis, len(parts), shape[axis]), joined.strides[axis]
    strides = list(spliced(joined.strides, axis, stride * shape[axis + 1], stride))
    for inner in range(len(shape) - 1, 0, -1):
        if shape[inner - 1] == 1:
            strides[inner - 1] = strides[inner] * shape[inner]
    return Array(joined.view._replace(shape=shape, strides=tuple(strides)))


def _surround(trace: Trace, whole: Array, axis: int, start: int, length: int, filler: Value) -> Array:
    """Fills `whole` outside a range of one axis, and returns that range."""
    trace.write(whole.narrow(axis, 0, start), filler)
    trace.write(whole.narrow(axis, start + length, whole.shape[axis] - start - length), filler)
    return whole.narrow(axis, start, length)


@declare(aten.slice_backward.default, dtypes=EVERY_DTYPE, size=lambda _, shape, *__: prod(shape))
def slice_backward(trace: Trace, grad: Array, shape: Shape, axis: int, start: int, end: int, step: int) -> Array:
    require(shape and min(shape) > 0 and step > 0)
    axis = wrap_axis(axis, len(shape))
    taken = range(shape[axis])[start:end:step]
    require(grad.shape == spliced(shape, axis, len(taken)))
    result, zero = trace.array(shape, grad.dtype), const(0, grad.dtype.wide)
    if step == 1:
        trace.write(_surround(trace, result, axis, taken.start, len(taken), zero), grad)
    else:
        trace.write(trace.write(result, zero).narrow(axis, taken.start, len(taken), step), grad)
    return result


@declare(aten.select_backward.default, dtypes=EVERY_DTYPE, size=lambda _, shape, *__: prod(shape))
def select_backward(trace: Trace, grad: Array, shape: Shape, axis: int, index: int) -> Array:
    require(shape)
    axis = wrap_axis(axis, len(shape))
    index = wrap_axis(index, shape[axis])
    require(grad.shape == spliced(shape, axis))
    row = grad.reshape(spliced(shape, axis, 1))
    if shape[axis] > _MAX_PIECED_STEPS and row.view.traffic <= trace.costs.reread_bytes and row.dtype.is_float:
        # A loop over the steps adds up one of these for each. In this form the sum is one kernel, with no zeros stored.
        is_selected = trace.iota(shape, axis, I32).eq(trace.size(index, I32))
        return trace.result(where(is_selected, row.widen(), 0), row.dtype)
    return slice_backward(trace, row, shape, axis, index, index + 1, 1)


@declare(aten.constant_pad_nd.default, dtypes=EVERY_DTYPE, constants=WHOLE_NUMBERS)
def constant_pad(trace: Trace, x: Array, pads: Sequence[int], value: Scalar | float) -> Array:
    """A negative margin crops, which is how the backward arrives."""
    require(len(pads) % 2 == 0 and len(pads) <= 2 * len(x.shape))
    margins, memory_format = {}, infer.suggested_format(x)
    for axis, before, after in zip(reversed(range(len(x.shape))), pads[::2], pads[1::2], strict=False):
        kept = x.shape[axis] + min(before, 0) + min(after, 0)
        require(kept > 0, Refusal.EMPTY)
        x, margins[axis] = x.narrow(axis, max(-before, 0), kept), (max(before, 0), max(after, 0))
    if max(pads, default=0) <= 0:
        return trace.result(x, x.dtype, strides_like(x))
    if not isinstance(value, Scalar):  # F.pad makes a float of every value, even for a tensor of integers.
        value = bool(value) if x.dtype is BOOL else trace.scalar(value if x.dtype.is_float else int(value))
    shape = tuple(size + sum(margins.get(axis, ())) for axis, size in enumerate(x.shape))
    result = inner = trace.array(shape, x.dtype, infer.format_strides(shape, memory_format))
    for axis in sorted(margins):
        inner = _surround(trace, inner, axis, margins[axis][0], x.shape[axis], fill_value(value, x.dtype))
    trace.write(inner, x)
    return result
