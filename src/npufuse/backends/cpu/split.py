"""Cuts a loop nest into the boxes that threads share out."""

import math
from collections.abc import Sequence
from typing import NamedTuple

from npufuse.backends.cpu.passes import Passes
from npufuse.backends.sizes import divide_up
from npufuse.ir.kernel import Geometry, Kernel

# As in include/box.h.
MAX_RANK = 8
MAX_OPERANDS = 36
GRANULE = 16
_COLUMN_SUM_BYTES = 256 << 10

# Work is counted in additions on one element, as `Passes.element_cost` is.
PARALLEL_WORK = 1 << 18  # Less than this is done before other threads could be of help.
_MERGE_WORK = 1 << 15  # The two barriers of a merge.
_LONG_RUN = 1024  # Columns that a thread must have to itself for the hardware prefetcher to keep up.
_FINE = 16  # With this many parts each, it hardly matters that some threads get one more.
_TILE_SIDE, _TILE_AREA = 64, 4096


class Split(NamedTuple):
    # All of torch's threads or one: libgomp ends the threads that a smaller team leaves out, and must restart them.
    threads: int
    cuts: tuple[int, ...]  # The number of pieces along each axis.
    shared_axis: int = -1  # The axis of which each thread takes a part in every box, if they cooperate.


def holds_row(kernel: Kernel, columns: int) -> bool:
    """Whether a thread's scratch has room for a row of doubles for each of the kernel's column sums."""
    return 8 * (columns + GRANULE) * len(kernel.column_sums) <= _COLUMN_SUM_BYTES


def split(passes: Passes, geometry: Geometry, threads: int) -> Split:
    kernel, sizes = passes.kernel, geometry.sizes
    units = [*sizes[:-1], divide_up(sizes[-1], GRANULE)]
    cuts = [1] * kernel.rank if any(kernel.reduced) else _tiles(geometry)
    if passes.has_columns:
        cuts[-1] = max(cuts[-1], divide_up(sizes[-1], passes.block))
    work = math.prod(sizes) * passes.element_cost
    if threads == 1 or work < PARALLEL_WORK:
        return Split(1, tuple(cuts))

    kept = [axis for axis in range(kernel.rank) if not kernel.reduced[axis]]

    # Sharing an outer axis leaves each thread longer runs of memory, so a later axis must be clearly more even.
    def unevenness(axis: int) -> float:
        return max(divide_up(units[axis], threads) * threads / units[axis], 1 + 1 / _FINE)

    if kernel.column_sums:
        return Split(threads, tuple(cuts), min(kept, key=unevenness))
    apart = _balance(cuts, units, kept, threads)
    if passes.reductions:
        boxes = math.prod(apart)
        time_apart = work / boxes * divide_up(boxes, threads)
        if apart[-1] > cuts[-1] and sizes[-1] < _LONG_RUN * apart[-1]:
            time_apart *= 1.5
        shared = min(passes.swept, key=unevenness)
        rows = math.prod(cuts) * math.prod(sizes[: passes.swept[0]])
        time_together = work / threads * unevenness(shared) + rows * len(passes.reductions) * _MERGE_WORK
        if time_together < time_apart:
            return Split(threads, tuple(cuts), shared)
    return Split(threads if math.prod(apart) > 1 else 1, tuple(apart))


def _balance(cuts: Sequence[int], units: Sequence[int], axes: Sequence[int], threads: int) -> list[int]:
    """Adds cuts along `axes`, outermost first, until the threads can take about equal shares."""
    cuts = list(cuts)
    for axis in axes:
        boxes = math.prod(cuts)
        if boxes % threads == 0 or boxes >= _FINE * threads:
            break
        wanted = cuts[axis] * threads // math.gcd(boxes, threads)
        is_even = units[axis] % wanted == 0 or units[axis] >= _FINE * wanted
        cuts[axis] = min(wanted, units[axis]) if is_even or axis == axes[-1] else units[axis]
    return cuts


def _tiles(geometry: Geometry) -> list[int]:
    """Cuts that let a transposed operand use all of each cache line before the line is evicted."""
    sizes, last = geometry.sizes, len(geometry.sizes) - 1
    dense_axes = {
        min((axis for axis in range(last + 1) if strides[axis]), key=strides.__getitem__)
        for strides in geometry.strides
        if strides[last] > 1
    } - {last}
    if not dense_axes:
        return [1] * len(sizes)
    tile = [min(size, _TILE_SIDE) if axis == last or axis in dense_axes else 1 for axis, size in enumerate(sizes)]
    for axis in (last, *sorted(dense_axes), *reversed(range(last))):  # Short axes leave room for more of the others.
        tile[axis] = min(sizes[axis], tile[axis] * max(_TILE_AREA // math.prod(tile), 1))
    return [divide_up(size, side) for size, side in zip(sizes, tile, strict=True)]
