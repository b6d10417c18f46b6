"""Vectorises a kernel across another axis where its last one, as in `[..., 3]`, would leave most lanes empty."""

from dataclasses import replace
from typing import TypeVar

from npufuse.ir.kernel import Limits, Operand
from npufuse.schedule.assemble import KernelCall

T = TypeVar("T")


def lengthen_lanes(call: KernelCall, limits: Limits) -> KernelCall:
    kernel, views = call.kernel, call.views
    shape, reduced = views[0].shape, kernel.reduced
    rule = limits.short_rows
    if rule is None or kernel.column_sums or shape[-1] > (rule.max_reduced if reduced[-1] else rule.max_kept):
        return call
    long_axes = [axis for axis, size in enumerate(shape) if size >= rule.min_other_size]
    strides = {axis: max([view.strides[axis] for view in views]) for axis in long_axes}
    lanes = min(strides, key=strides.__getitem__, default=None)
    if lanes is None or strides[lanes] > rule.max_other_stride:
        return call
    order = sorted(range(kernel.rank), key=lambda axis: (axis == lanes, reduced[axis]))

    def ordered(entries: tuple[T, ...]) -> tuple[T, ...]:
        return tuple([entries[axis] for axis in order])

    operands = tuple([Operand(dtype, ordered(steps)) for dtype, steps in kernel.operands])
    return call._replace(
        kernel=replace(kernel, reduced=ordered(reduced), operands=operands),
        views=tuple([view._replace(shape=ordered(shape), strides=ordered(view.strides)) for view in views]),
    )
