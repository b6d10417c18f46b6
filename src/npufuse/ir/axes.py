"""Orders and collapses the axes of a loop nest."""

from collections.abc import Sequence
from functools import lru_cache
from math import prod

from npufuse.ir.kernel import Limits
from npufuse.ir.stage import Stage
from npufuse.ir.view import AxisMap, Shape, View


def arrange(views: Sequence[View], reduced: tuple[bool, ...]) -> tuple[Shape, AxisMap]:
    """The fewest axes that walk `views` in memory order, in one of the patterns that `Kernel` allows.

    The views share one shape. Where they disagree on the order, the first of the largest ones decides.
    """
    shape = views[0].shape
    if len(shape) == 1 and shape[0] > 1:
        return shape, ((0, 1),)
    return _arrange(shape, tuple(dict.fromkeys([view.strides for view in views])), reduced)


@lru_cache(maxsize=1024)
def _arrange(shape: Shape, layouts: tuple[Shape, ...], reduced: tuple[bool, ...]) -> tuple[Shape, AxisMap]:
    axes = [axis for axis, size in enumerate(shape) if size > 1]
    if not axes:
        return (), ()
    ranked = sorted(layouts, key=lambda strides: -prod(shape[axis] for axis in axes if strides[axis]))
    columns = {axis: [strides[axis] for strides in ranked] for axis in axes}
    pace = {axis: next(filter(None, column), float("inf")) for axis, column in columns.items()}
    lanes = min(reversed(axes), key=lambda axis: (any(stride > 1 for stride in columns[axis]), pace[axis]))
    axes.sort(key=lambda axis: (reduced[axis], axis == lanes, -pace[axis]))

    runs: list[tuple[int, int]] = []  # The innermost axis of each run of collapsed axes, and the run's size.
    for axis in axes:
        size = shape[axis]
        if runs and reduced[outer := runs[-1][0]] == reduced[axis]:  # noqa: SIM102
            if all(strides[outer] == strides[axis] * size for strides in layouts):
                size *= runs.pop()[1]
        runs.append((axis, size))
    runs.sort(key=lambda run: run[0] == lanes)
    return tuple(size for _, size in runs), tuple((axis, 1) for axis, _ in runs)


def reduced_axes(stage: Stage) -> tuple[bool, ...]:
    return tuple([not stride for stride in stage.store.strides])


def collapsed(stage: Stage) -> Stage:
    """The same stage with its axes arranged. None of them then has size 1."""
    shape, axes = arrange((stage.store, *stage.loads), reduced_axes(stage))
    return stage if shape == stage.shape and is_identity(axes) else stage.remap(shape, axes)


def is_identity(axes: AxisMap) -> bool:
    return all(entry == (position, 1) for position, entry in enumerate(axes))


def is_loadable(views: Sequence[View], reduced: tuple[bool, ...], limits: Limits) -> bool:
    """Whether a backend can walk these views in one nest: the rule applies once the axes are arranged."""
    if limits.strided_lanes and len(reduced) <= limits.max_rank:
        return True
    shape, axes = arrange(views, reduced)
    if len(shape) > limits.max_rank:
        return False
    if limits.strided_lanes or not axes:
        return True
    lanes = axes[-1][0]
    strided = [view for view in views if view.strides[lanes] > 1]
    if not strided or not limits.transposes:
        return not strided
    # A tile is transposed between two axes. The rule reads the same from either, so it holds for any of the views.
    return any(
        all(view.strides[across] == 1 for view in strided)
        and all(view.strides[lanes] == 1 for view in views if view.strides[across] > 1)
        for across, _ in axes[:-1]
    )
