"""Vectorises a kernel across another axis where its last one, as in `[..., 3]`, would leave most lanes empty."""

from dataclasses import replace
from typing import TypeVar

from npufuse.ir.kernel import Limits, Operand
from npufuse.schedule.assemble import KernelCall

T = TypeVar("T")

SHORT_KEPT = 4
SHORT_REDUCED = 6  # Each row also costs a reduction across the lanes, and all that follows from it.
LONG = 16
MAX_STRIDE = 8  # Beyond this, a vector along the other axis would use little of the cache lines that it touches.


def lengthen_lanes(call: KernelCall, limits: Limits) -> KernelCall:
    kernel, views = call.kernel, call.views
    shape, reduced = views[0].shape, kernel.reduced
    is_short = shape[-1] <= (SHORT_REDUCED if reduced[-1] else SHORT_KEPT)
    if not (is_short and limits.strided_lanes) or kernel.column_sums:
        return call
    strides = {axis: max([view.strides[axis] for view in views]) for axis, size in enumerate(shape) if size >= LONG}
    lanes = min(strides, key=strides.__getitem__, default=None)
    if lanes is None or strides[lanes] > MAX_STRIDE:
        return call
    order = sorted(range(kernel.rank), key=lambda axis: (axis == lanes, reduced[axis]))

    def ordered(entries: tuple[T, ...]) -> tuple[T, ...]:
        return tuple([entries[axis] for axis in order])

    operands = tuple([Operand(dtype, ordered(steps)) for dtype, steps in kernel.operands])
    return call._replace(
        kernel=replace(kernel, reduced=ordered(reduced), operands=operands),
        views=tuple([view._replace(shape=ordered(shape), strides=ordered(view.strides)) for view in views]),
    )
