"""Reads one view's elements through the axes of another."""

from typing import NamedTuple

from npufuse.ir.view import AxisMap, Shape, View, index_of


class Embedding(NamedTuple):
    shape: Shape  # A refinement of the load's.
    load_axes: AxisMap
    start: Shape  # The index in the store of the load's first element.
    store_axes: AxisMap


def split_at_strides(view: View, strides: Shape) -> tuple[Shape, AxisMap]:
    """Splits axes of `view` so that it has an axis at each of these strides, wherever the sizes divide."""
    shape: list[int] = []
    axes: list[tuple[int, int]] = []
    for axis, (size, own) in enumerate(zip(view.shape, view.strides, strict=True)):
        for stride in sorted(strides, reverse=True):
            if own < stride < own * size and stride % own == 0 and size % (inner := stride // own) == 0:
                shape.append(size // inner)
                axes.append((axis, inner))
                size = inner
        shape.append(size)
        axes.append((axis, 1))
    return tuple(shape), tuple(axes)


def embed(load: View, store: View) -> Embedding | None:
    """Expresses each element of `load` as an index of `store`, or gives None if it cannot."""
    start = index_of(load.offset, store)
    if start is None:
        return None
    shape, load_axes = split_at_strides(load, store.strides)
    last = list(start)
    store_axes = []
    candidates = store.moving_axes()
    for size, stride in zip(shape, load.remap(shape, load_axes).strides, strict=True):
        if not stride:
            store_axes.append((0, 0))
            continue
        axis = next((axis for axis in candidates if store.strides[axis] <= stride), None)
        if axis is None or stride % store.strides[axis]:
            return None
        step = stride // store.strides[axis]
        last[axis] += step * (size - 1)
        if last[axis] >= store.shape[axis]:
            return None
        store_axes.append((axis, step))
    return Embedding(shape, load_axes, start, tuple(store_axes))
