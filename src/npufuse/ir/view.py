"""Strided windows on buffers, and the arithmetic that tells how two of them relate."""

from functools import lru_cache
from math import prod
from typing import NamedTuple

from npufuse.ir.prims import DType
from npufuse.ir.symbols import compute, decide

Shape = tuple[int, ...]

# How to read an old index space through a new one: for each new axis, the old axis that it moves along and by how much.
# A step of 0 marks a new axis that the old space does not have.
AxisMap = tuple[tuple[int, int], ...]

# The buffer whose element k holds k, in int32 or int64. It has no memory, and its address is 0.
IOTA = -(1 << 40)


class View(NamedTuple):
    buffer: int
    dtype: DType
    offset: int  # In bytes, since one buffer can be seen through several types.
    shape: Shape
    strides: Shape  # In elements.
    reach: int = 0  # A table's indexed loads read up to this many elements past each of the view's own.

    @property
    def end(self) -> int:
        """One past the last byte."""
        return self.offset + (extent(self.shape, self.strides) + self.reach) * self.dtype.size

    @property
    def numel(self) -> int:
        """The number of elements, with broadcast axes left out."""
        return _numel(self.shape, self.strides)

    @property
    def traffic(self) -> int:
        """The bytes that one pass over it moves."""
        if self.buffer == IOTA:
            return 0
        return (compute(min, prod(self.shape), self.numel + self.reach) if self.reach else self.numel) * self.dtype.size

    def remap(self, shape: Shape, axes: AxisMap) -> "View":
        buffer, dtype, offset, _, strides, reach = self
        return View(buffer, dtype, offset, shape, tuple([step and strides[a] * step for a, step in axes]), reach)

    def shifted(self, index: Shape) -> "View":
        """The same window, starting at the element that has this index."""
        moved = sum(position * stride for position, stride in zip(index, self.strides, strict=True))
        return self._replace(offset=self.offset + moved * self.dtype.size)

    def narrow(self, axis: int, start: int, length: int, step: int = 1) -> "View":
        return View(
            self.buffer,
            self.dtype,
            self.offset + start * self.strides[axis] * self.dtype.size,
            (*self.shape[:axis], length, *self.shape[axis + 1 :]),
            (*self.strides[:axis], self.strides[axis] * step, *self.strides[axis + 1 :]),
            self.reach,
        )

    def expand(self, shape: Shape) -> "View":
        if shape == self.shape:
            return self
        strides = [stride if size > 1 else 0 for size, stride in zip(self.shape, self.strides, strict=True)]
        return self._replace(shape=shape, strides=(0,) * (len(shape) - len(strides)) + tuple(strides))

    def moving_axes(self) -> list[int]:
        """The axes along which the address changes, from the largest stride to the smallest."""
        axes = [axis for axis, stride in enumerate(self.strides) if stride and self.shape[axis] > 1]
        return sorted(axes, key=self.strides.__getitem__, reverse=True)


class ViewNumbers:
    """Numbers distinct views. It compares them where a dict would hash, as `ir.symbols` requires."""

    def __init__(self) -> None:
        self.views: list[View] = []
        self._by_buffer: dict[int, list[int]] = {}

    def find(self, view: View) -> int | None:
        for number in self._by_buffer.get(view.buffer, ()):
            if self.views[number] == view:
                return number
        return None

    def add(self, view: View) -> int:
        number = self.find(view)
        if number is None:
            number = len(self.views)
            self._by_buffer.setdefault(view.buffer, []).append(number)
            self.views.append(view)
        return number


@lru_cache(maxsize=4096)
def extent(shape: Shape, strides: Shape) -> int:
    """How many elements lie from the first to the last."""
    return 1 + sum((size - 1) * stride for size, stride in zip(shape, strides, strict=True))


@lru_cache(maxsize=4096)
def _numel(shape: Shape, strides: Shape) -> int:
    return prod(size for size, stride in zip(shape, strides, strict=True) if stride)


def contiguous_strides(shape: Shape) -> Shape:
    strides = [1] * len(shape)
    for axis in range(len(shape) - 1, 0, -1):
        strides[axis - 1] = strides[axis] * max(shape[axis], 1)
    return tuple(strides)


def may_overlap_itself(shape: Shape, strides: Shape) -> bool:
    """False only if every index has an address of its own."""
    reach = 0
    for stride, size in sorted(zip(strides, shape, strict=True)):
        if size > 1 and stride <= reach:
            return True
        reach += stride * (size - 1)
    return False


@lru_cache(maxsize=4096)
def _runs(shape: Shape, strides: Shape) -> tuple[tuple[int, int], ...]:
    """The (stride, size) pairs that reach the same addresses with the fewest axes, smallest stride first."""
    runs: list[tuple[int, int]] = []
    for stride, size in sorted([pair for pair in zip(strides, shape, strict=True) if pair[0] and pair[1] > 1]):
        if runs and runs[-1][0] * runs[-1][1] == stride:
            runs[-1] = runs[-1][0], runs[-1][1] * size
        else:
            runs.append((stride, size))
    return tuple(runs)


def same_elements(first: View, second: View) -> bool:
    """Whether two views of one buffer reach exactly the same elements, in whatever order."""
    return (
        first.offset == second.offset
        and first.dtype is second.dtype
        and not (first.reach or second.reach)
        and _runs(first.shape, first.strides) == _runs(second.shape, second.strides)
    )


def covers(outer: View, inner: View) -> bool:
    """True only if every byte of `inner` is a byte of `outer`, both being views of one buffer."""
    if same_elements(outer, inner):
        return True
    runs = _runs(outer.shape, outer.strides)
    return len(runs) == 1 and runs[0][0] == 1 and outer.offset <= inner.offset and inner.end <= outer.end


def may_overlap(first: View, second: View) -> bool:
    """False only if two views of one buffer have no byte in common."""
    if first.offset == second.offset:
        return True
    if first.offset >= second.end or second.offset >= first.end:
        return False
    if first.reach or second.reach:
        return True
    return not decide(
        _interleaved,
        second.offset - first.offset,
        (first.dtype.size, _runs(first.shape, first.strides)),
        (second.dtype.size, _runs(second.shape, second.strides)),
    )


_Pattern = tuple[int, tuple[tuple[int, int], ...]]


@lru_cache(maxsize=4096)
def _interleaved(distance: int, first: _Pattern, second: _Pattern) -> bool:
    """Whether, modulo one of their strides, two views keep to separate intervals, as two column ranges do."""
    for itemsize, runs in (first, second):
        for stride, _ in runs:
            period = stride * itemsize
            gap = distance % period
            if gap and _width(first, period) <= gap <= period - _width(second, period):
                return True
    return False


def _width(pattern: _Pattern, period: int) -> int:
    width = itemsize = pattern[0]
    for stride, size in pattern[1]:
        if stride * itemsize % period:
            width += stride * itemsize * (size - 1)
    return width


def period_width(view: View, period: int) -> int:
    """Modulo `period`, the view's bytes lie within so many from its offset."""
    return _width((view.dtype.size, _runs(view.shape, view.strides)), period) + view.reach * view.dtype.size


def index_of(offset: int, view: View) -> Shape | None:
    """The index at which `view` has the element at this byte offset, if it has."""
    rest, misaligned = (offset - view.offset) // view.dtype.size, (offset - view.offset) % view.dtype.size
    index = [0] * len(view.shape)
    for axis in view.moving_axes():
        index[axis], rest = rest // view.strides[axis], rest % view.strides[axis]
        if not 0 <= index[axis] < view.shape[axis]:
            return None
    return None if rest or misaligned else tuple(index)
