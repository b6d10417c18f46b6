"""The copies that put a tensor's elements in another order, or tile them."""

from collections.abc import Sequence
from math import prod

import torch

from npufuse.ir.expr import Array
from npufuse.ir.prims import EVERY_DTYPE
from npufuse.ir.trace import Trace
from npufuse.lowering.indexing import flipped
from npufuse.lowering.infer import is_contiguous, require, strides_like, wrap_axis
from npufuse.lowering.registry import declare
from npufuse.ops.copies import cat_strides
from npufuse.ops.reduce import reduced_axes
from npufuse.refusal import Refusal

aten = torch.ops.aten

_MOST_ROLLED_AXES = 3  # Each doubles the number of pieces.


@declare(aten.flip.default, dtypes=EVERY_DTYPE)
def flip(trace: Trace, x: Array, dims: Sequence[int]) -> Array:
    return trace.result(flipped(trace, x, reduced_axes(x, dims) if dims else ()), x.dtype, strides_like(x))


def _flat(x: Array) -> Array:
    require(is_contiguous(x.shape, x.strides))
    return Array(x.view._replace(shape=(prod(x.shape),), strides=(1,)))


def _swapped_ends(x: Array, axis: int, shift: int) -> list[Array]:
    """The last `shift` elements along an axis, and those before them."""
    cut = -shift % x.shape[axis]
    return [x.narrow(axis, cut, x.shape[axis] - cut), x.narrow(axis, 0, cut)]


@declare(aten.roll.default, dtypes=EVERY_DTYPE)
def roll(trace: Trace, x: Array, shifts: Sequence[int], dims: Sequence[int]) -> Array:
    """Eager concatenates two ends for each axis in turn, which decides the strides. Here each piece moves once."""
    require(0 not in x.shape, Refusal.EMPTY)
    require(x.shape and len(shifts) == max(len(dims), 1))
    axes = [wrap_axis(dim, len(x.shape)) for dim in dims]
    require(len(set(axes)) == len(axes))
    require(len(axes) <= _MOST_ROLLED_AXES, Refusal.TOO_BIG)
    layout = x
    for axis, shift in zip(axes, shifts, strict=False):
        layout = Array(x.view._replace(strides=cat_strides(x.shape, _swapped_ends(layout, axis, shift))))
    result = trace.array(x.shape, x.dtype, layout.strides if axes else None)

    pieces = [(result, x) if axes else (_flat(result), _flat(x))]
    for axis, shift in zip(axes or [0], shifts, strict=True):
        wholes, pieces = pieces, []
        for target, source in wholes:
            tail, head = _swapped_ends(source, axis, shift)
            moved, rest = tail.shape[axis], head.shape[axis]
            pieces += [(target.narrow(axis, 0, moved), tail), (target.narrow(axis, moved, rest), head)]
    for target, source in pieces:
        trace.write(target, source)
    return result


@declare(aten.repeat.default, dtypes=EVERY_DTYPE, size=lambda x, counts: x.numel() * prod(counts))
def repeat(trace: Trace, x: Array, counts: Sequence[int]) -> Array:
    require(len(counts) >= len(x.shape) and min(counts, default=0) >= 0)
    require(0 not in (*x.shape, *counts), Refusal.EMPTY)
    sizes = (1,) * (len(counts) - len(x.shape)) + x.shape
    result = tiles = trace.array(tuple(count * size for count, size in zip(counts, sizes, strict=True)), x.dtype)
    for axis, size in enumerate(sizes):
        tiles = tiles.split(2 * axis, size)
    trace.write(tiles, x.reshape(tuple(each for size in sizes for each in (1, size))))
    return result
