"""Reflection and replication padding, and nearest upsampling, over one to three spatial axes, and their backwards."""

import itertools
from collections.abc import Iterator, Sequence
from math import prod
from typing import Any

import torch

from npufuse.ir.expr import Array, Scalar, Value
from npufuse.ir.prims import BOOL, NUMBERS
from npufuse.ir.trace import Trace
from npufuse.ir.view import Shape
from npufuse.lowering.indexing import dense_axis, flipped
from npufuse.lowering.infer import format_strides, require, shared_float, suggested_format
from npufuse.lowering.registry import WHOLE_NUMBERS, declare
from npufuse.refusal import Refusal

aten = torch.ops.aten

# Eager multiplies each place by 1 / factor in float32. With these factors, the product's floor is right for all places.
_EXACT_FACTORS, _MOST_PLACES = {*range(1, 17), 32, 64}, 2**20
_MOST_TERMS = 9  # Up to this many copies of an element get a load or a store each. More get a loop.


def _like(trace: Trace, x: Array, shape: Shape, spatial: int) -> Array:
    """A result in the memory format of `x`. Eager misreads a volume without a batch axis that looks channels-last."""
    memory_format = suggested_format(x)
    require(len(x.shape) == spatial + 2 or memory_format == torch.contiguous_format)
    return trace.array(shape, x.dtype, format_strides(shape, memory_format))


def _margins(x: Array, pads: Sequence[int], spatial: int, reflects: bool) -> dict[int, Sequence[int]]:
    """By axis, how many elements come before and after. Negative margins, which crop, are left to PyTorch."""
    require(len(pads) == 2 * spatial and len(x.shape) - spatial in (1, 2) and min(pads) >= 0)
    require(0 not in x.shape, Refusal.EMPTY)
    margins = {len(x.shape) - 1 - pair: pads[2 * pair : 2 * pair + 2] for pair in range(spatial)}
    require(not reflects or all(max(both) < x.shape[axis] for axis, both in margins.items()))
    return margins


def _padded_shape(x: Array, margins: dict[int, Sequence[int]]) -> Shape:
    return tuple(size + sum(margins.get(axis, ())) for axis, size in enumerate(x.shape))


def _images(
    inner: Array, padded: Array, margins: dict[int, Sequence[int]], reflects: bool
) -> Iterator[tuple[Array, Array, list[int]]]:
    """Each part of `inner` with its image in `padded`, and the axes on which that is a margin. The whole is first."""
    ranges = []
    for axis, (before, after) in margins.items():
        size = inner.shape[axis]
        first, last = ((1, before), (size - 1 - after, after)) if reflects else ((0, 1), (size - 1, 1))
        edges = [(axis, first, (0, before), True)] * bool(before)
        edges += [(axis, last, (before + size, after), True)] * bool(after)
        ranges.append([(axis, (0, size), (before, size), False), *edges])
    for region in itertools.product(*ranges):
        part, image = inner, padded
        for axis, source, target, _ in region:
            part, image = part.narrow(axis, *source), image.narrow(axis, *target)
        yield part, image, [axis for axis, *_, is_margin in region if is_margin]


def _declare_padding(kind: str, spatial: int) -> None:
    reflects = kind == "reflection"

    @declare(getattr(aten, f"{kind}_pad{spatial}d").default, dtypes=NUMBERS, fuses_out=False)
    def pad(trace: Trace, x: Array, pads: Sequence[int]) -> Array:
        require(x.dtype is not BOOL, Refusal.DTYPE)
        margins = _margins(x, pads, spatial, reflects)
        result = _like(trace, x, _padded_shape(x, margins), spatial)
        for part, image, axes in _images(x, result, margins, reflects):
            trace.write(image, flipped(trace, part, axes))  # A replicated edge is one element, so it just broadcasts.
        return result

    @declare(getattr(aten, f"{kind}_pad{spatial}d_backward").default, fuses_out=False)
    def backward(trace: Trace, grad: Array, x: Array, pads: Sequence[int]) -> Array:
        shared_float([grad, x])
        margins = _margins(x, pads, spatial, reflects)
        require(grad.shape == _padded_shape(x, margins))
        result = _like(trace, x, x.shape, spatial)
        for part, image, axes in _images(result, grad, margins, reflects):
            term = flipped(trace, image, axes).widen() if reflects else _total(trace, image, axes)
            trace.write(part, term + (part.widen() if axes else 0))
        return result


def _total(trace: Trace, x: Array, axes: Sequence[int]) -> Value:
    """The sum over `axes`, which keep the size 1."""
    if prod(x.shape[axis] for axis in axes) > _MOST_TERMS:
        return trace.sum(x.widen(), axes)
    terms = [x]
    for axis in axes:
        terms = [part for term in terms for part in _each(term, axis)]
    return sum([term.widen() for term in terms[1:]], terms[0].widen())


def _factors(small: Shape, large: Sequence[int], scales: Sequence[Scalar | float | None]) -> list[int]:
    """How often each element is repeated along each spatial axis, which must be the same for all of them."""
    require(len(small) == len(large) + 2 == len(scales) + 2 and min(*small, *large) > 0)
    factors = [size // source for size, source in zip(large, small[2:], strict=True)]
    for factor, size, source, scale in zip(factors, large, small[2:], scales, strict=True):
        require(size == factor * source and scale in (None, factor), Refusal.FRACTIONAL)
        require(factor in _EXACT_FACTORS and size <= _MOST_PLACES, Refusal.FRACTIONAL)
    return factors


def _blocks(large: Array, factors: Sequence[int]) -> Array:
    """Splits each spatial axis in two: which element, and which copy of it."""
    for position, factor in enumerate(factors):
        large = large.split(2 + 2 * position, factor)
    return large


def _one_per_block(small: Array) -> Array:
    return small.reshape((*small.shape[:2], *[each for size in small.shape[2:] for each in (size, 1)]))


def _each(x: Array, axis: int) -> list[Array]:
    return [x.narrow(axis, place, 1) for place in range(x.shape[axis])]


def _upsampled_size(x: torch.Tensor, sizes: Sequence[int], *_: Any) -> int:
    return prod(x.shape[:2]) * prod(sizes)


def upsample(trace: Trace, x: Array, sizes: Sequence[int], *scales: Scalar | float | None) -> Array:
    shared_float([x])
    factors = _factors(x.shape, sizes, scales)
    result = _like(trace, x, (*x.shape[:2], *sizes), len(sizes))
    blocks = _blocks(result, factors)
    is_short_run = dense_axis(result) == len(x.shape) - 1 and factors[-1] <= _MOST_TERMS  # Too short for vectors.
    for copies in _each(blocks, len(blocks.shape) - 1) if is_short_run else [blocks]:
        trace.write(copies, _one_per_block(x))
    return result


def upsample_backward(
    trace: Trace, grad: Array, sizes: Sequence[int], shape: Shape, *scales: Scalar | float | None
) -> Array:
    shared_float([grad])
    factors = _factors(shape, sizes, scales)
    require(grad.shape == (*shape[:2], *sizes))
    result = _like(trace, grad, shape, 2) if len(sizes) == 2 else trace.array(shape, grad.dtype)
    blocks = _blocks(grad, factors)
    trace.write(_one_per_block(result), _total(trace, blocks, range(3, len(blocks.shape), 2)))
    return result


for _spatial in (1, 2, 3):
    _declare_padding("reflection", _spatial)
    _declare_padding("replication", _spatial)
    for _name in (f"upsample_nearest{_spatial}d", f"_upsample_nearest_exact{_spatial}d"):
        declare(getattr(aten, _name).default, constants=WHOLE_NUMBERS, size=_upsampled_size, fuses_out=False)(upsample)
        declare(getattr(aten, f"{_name}_backward").default, constants=WHOLE_NUMBERS, fuses_out=False)(upsample_backward)
