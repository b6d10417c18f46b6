"""Eager's rules for a result's dtype and strides, written by hand: torch's meta kernels are slow and differ from it."""

from collections.abc import Collection, Iterable, Sequence
from functools import cache, lru_cache

import torch

from npufuse.backends.interpreter import DTYPES, TORCH_DTYPES
from npufuse.ir.expr import Array, Scalar
from npufuse.ir.prims import BOOL, I64, DType
from npufuse.ir.view import Shape, contiguous_strides
from npufuse.refusal import Refusal, Refused

Argument = Array | Scalar | float
Layout = tuple[Shape, Shape]  # A shape and its strides.

_CHANNELS_LAST = {4: torch.channels_last, 5: torch.channels_last_3d}


def require(condition: object, reason: Refusal = Refusal.ARGUMENTS) -> None:
    if not condition:
        raise Refused(reason)


def from_torch(dtype: torch.dtype) -> DType:
    require(dtype in DTYPES, Refusal.DTYPE)
    return DTYPES[dtype]


def default_float() -> DType:
    return from_torch(torch.get_default_dtype())


def wrap_axis(axis: int, rank: int) -> int:
    """Counts a negative axis from the end. As in torch, a 0-dim tensor has the one axis 0."""
    rank = max(rank, 1)
    require(-rank <= axis < rank)
    return axis % rank


def promote(operands: Iterable[Argument]) -> DType:
    """0-dim tensors, and below them Python numbers, can raise the category (bool, integer, float) but not the width."""
    tiers: list[DType | None] = [None, None, None]
    for operand in operands:
        if isinstance(operand, Array):
            tier, dtype = (0 if operand.shape else 1), operand.dtype
        elif isinstance(operand, Scalar) and operand.dtype:
            tier, dtype = 1, operand.dtype
        else:
            tier, dtype = 2, number_dtype(operand)
        tiers[tier] = promote_types(tiers[tier] or dtype, dtype)
    result, *higher_tiers = filter(None, reversed(tiers))
    for higher in higher_tiers:
        result = (
            promote_types(higher, result) if not higher.is_float and (higher is BOOL or result.is_float) else higher
        )
    return result


def number_dtype(number: Scalar | float) -> DType:
    sample = number.sample if isinstance(number, Scalar) else number
    return BOOL if isinstance(sample, bool) else I64 if isinstance(sample, int) else default_float()


@cache
def promote_types(first: DType, second: DType) -> DType:
    return DTYPES[torch.promote_types(TORCH_DTYPES[first], TORCH_DTYPES[second])]


def can_cast(source: DType, target: DType) -> bool:
    """Whether a result may be stored in a target: its category (bool, integer, float) must not fall."""
    return target.is_float or source is BOOL or (not source.is_float and target is not BOOL)


def _is_packed(shape: Shape, strides: Shape, innermost_first: Iterable[int]) -> bool:
    expected = 1
    for axis in innermost_first:
        if shape[axis] != 1 and strides[axis] != expected:
            return False
        expected *= shape[axis]
    return True


def _packed_strides(shape: Shape, innermost_first: Iterable[int]) -> Shape:
    strides, stride = [0] * len(shape), 1
    for axis in innermost_first:
        strides[axis] = stride
        stride *= max(shape[axis], 1)
    return tuple(strides)


def _channels_first(rank: int) -> list[int]:
    return [1, *range(rank - 1, 1, -1), 0]


def is_contiguous(shape: Shape, strides: Shape) -> bool:
    return _is_packed(shape, strides, reversed(range(len(shape))))


def is_dense(shape: Shape, strides: Shape) -> bool:
    return _is_packed(shape, strides, sorted(range(len(shape)), key=strides.__getitem__))


def _memory_order(shape: Shape, layouts: Collection[Shape]) -> list[int]:
    """The axes from innermost to outermost. Earlier layouts decide first, and a zero stride decides nothing.

    The comparison is not transitive, so only this very insertion sort gives eager's order.
    """

    def compare(inner: int, outer: int) -> int:
        for strides in layouts:
            if strides[inner] and strides[outer]:
                if strides[inner] != strides[outer]:
                    return strides[inner] - strides[outer]
                if shape[inner] > shape[outer]:
                    return 1
        return 0

    order = list(reversed(range(len(shape))))
    for start in range(1, len(order)):
        moving = start
        for earlier in reversed(range(start)):
            verdict = compare(order[earlier], order[moving])
            if verdict < 0:
                break
            if verdict:
                order[earlier], order[moving], moving = order[moving], order[earlier], earlier
    return order


@lru_cache(maxsize=1024)
def pointwise_strides(shape: Shape, operands: tuple[Layout, ...]) -> Shape:
    """The strides of a pointwise result. A Python number counts as a 0-dim operand."""
    if all(own == shape for own, _ in operands):
        if all(is_contiguous(*layout) for layout in operands):
            return contiguous_strides(shape)
        if len(shape) == 4 and all(_is_packed(*layout, _channels_first(4)) for layout in operands):
            return _packed_strides(shape, _channels_first(4))
        if len(set(operands)) == 1 and is_dense(*operands[0]):
            return operands[0][1]
    layouts = []
    for own, strides in operands:
        extra = len(shape) - len(own)
        aligned = zip(own, strides, shape[extra:], strict=True)
        layouts.append((0,) * extra + tuple(stride if size == full else 0 for size, stride, full in aligned))
    return _packed_strides(shape, _memory_order(shape, layouts))


def strides_like(x: Array, memory_format: torch.memory_format | None = None) -> Shape:
    """The strides of `torch.empty_like(x, memory_format=memory_format)`."""
    if memory_format in (None, torch.preserve_format):
        return (
            x.strides if is_dense(x.shape, x.strides) else _packed_strides(x.shape, _memory_order(x.shape, [x.strides]))
        )
    return format_strides(x.shape, memory_format)


def format_strides(shape: Shape, memory_format: torch.memory_format | None) -> Shape:
    if memory_format == torch.contiguous_format:
        return contiguous_strides(shape)
    require(memory_format == _CHANNELS_LAST.get(len(shape)))
    return _packed_strides(shape, _channels_first(len(shape)))


def suggested_format(x: Array) -> torch.memory_format:
    """Channels-last if the strides are in that order, even with gaps."""
    if len(x.shape) not in _CHANNELS_LAST or 0 in x.shape or not x.strides[1]:
        return torch.contiguous_format
    least = 0
    for axis in _channels_first(len(x.shape)):
        if x.strides[axis] < least or (axis == 0 and least == x.strides[1]):
            return torch.contiguous_format
        least = x.strides[axis] * x.shape[axis]
    return _CHANNELS_LAST[len(x.shape)]


def shared_float(arrays: Sequence[Array | None]) -> DType:
    """The one floating dtype of all the arrays that are given."""
    dtypes = {array.dtype for array in arrays if array is not None}
    require(len(dtypes) == 1 and next(iter(dtypes)).is_float, Refusal.DTYPE)
    return dtypes.pop()
