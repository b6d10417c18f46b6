"""Chooses the transposed operands that go through a small buffer, one tile at a time.

A vector of such an operand touches one cache line for each lane. When the stride is a multiple of a large power of two,
as in most models, all those lines compete for one cache set and each is fetched again for every element in it.
"""

from collections.abc import Sequence
from typing import NamedTuple

from npufuse.backends.cpu.passes import Passes
from npufuse.backends.cpu.split import GRANULE
from npufuse.backends.sizes import divide_up, round_up
from npufuse.ir.kernel import Geometry, Stride

STAGING_BYTES = 256 << 10  # As in include/launch.c.
_LINE_BYTES = 64
_CONFLICTING_BYTES = 512  # A multiple of this maps a tile's rows to an eighth of the first-level cache, or less.


class Staged(NamedTuple):
    """The `staged_t` of include/launch.c."""

    operand: int
    offset: int  # In bytes, within the buffer.
    dense_axis: int
    is_loaded: bool
    is_stored: bool


def stage(passes: Passes, geometry: Geometry, cuts: Sequence[int]) -> tuple[list[Staged], list[Sequence[int]]]:
    """The operands to stage, and the strides with which the kernel then sees every operand."""
    kernel = passes.kernel
    tile = [divide_up(size, pieces) for size, pieces in zip(geometry.sizes, cuts, strict=True)]
    tile[-1] = round_up(tile[-1], GRANULE)
    stored = {store.operand for store in kernel.stores}
    staged: list[Staged] = []
    seen: list[Sequence[int]] = list(geometry.strides)
    offset = 0
    for index, (dtype, steps) in enumerate(kernel.operands):
        is_transposed = steps[-1] is Stride.ANY and steps.count(Stride.UNIT) == 1
        if any(kernel.reduced) or not is_transposed or index not in passes.walked:
            continue
        dense_axis = steps.index(Stride.UNIT)
        lines = divide_up(tile[dense_axis] * dtype.size, _LINE_BYTES)
        if geometry.strides[index][-1] * dtype.size % _CONFLICTING_BYTES or tile[dense_axis] < GRANULE:
            continue
        strides = [int(step is Stride.UNIT) for step in steps]
        extent = (lines | 1) * _LINE_BYTES // dtype.size  # An odd number of lines spreads rows over every set.
        for axis in reversed(range(kernel.rank)):
            if steps[axis] is Stride.ANY:
                strides[axis], extent = extent, extent * tile[axis]
        if offset + extent * dtype.size <= STAGING_BYTES:
            staged.append(Staged(index, offset, dense_axis, index in passes.loaded, index in stored))
            seen[index] = strides
            offset += extent * dtype.size
    return staged, seen
