"""Tells the caches what one launch will do: how far ahead to prefetch, and whether its results should bypass them."""

import math
from collections.abc import Sequence

from npufuse.backends.cpu.passes import Passes
from npufuse.backends.sizes import divide_up
from npufuse.ir.kernel import Geometry

_LEAD_BYTES = 4096
_LONGEST_ROW = 65536  # A longer one, in elements, would leave the second-level cache before its turn came.
STREAMED_BYTES = 12 << 20  # Less than this may still be in the last-level cache when the next op reads it.
_LINE_BYTES = 64


def leads(passes: Passes, geometry: Geometry, cuts: Sequence[int]) -> list[int]:
    """For each operand, the elements from one that is in use to the one to prefetch."""
    axis, run = passes.prefetch_axis, divide_up(geometry.sizes[-1], cuts[-1])
    found = [0] * len(geometry.strides)
    for operand in passes.prefetched:
        lead, strides = _LEAD_BYTES // passes.kernel.operands[operand].dtype.size, geometry.strides[operand]
        if len(passes.in_order) > 1:
            found[operand] = strides[axis] * (math.prod(geometry.sizes[axis + 1 :]) <= _LONGEST_ROW)
        else:
            found[operand] = lead if axis < 0 or run > 2 * lead else divide_up(lead, run) * strides[axis]
    return found


def streams(passes: Passes, geometry: Geometry) -> bool:
    """A cache line that is streamed only in part is slow, so each run must be whole lines, or the only one."""
    sizes = [passes.kernel.operands[operand].dtype.size for operand in passes.streamed]
    runs = [geometry.sizes[-1] * size for size in sizes]
    is_large = math.prod(geometry.sizes) * sum(sizes) >= STREAMED_BYTES
    return is_large and all(run % _LINE_BYTES == 0 or passes.kernel.rank == 1 for run in runs)
