"""A set of stages that walk one index space, and the test of whether two such sets can be one kernel."""

from dataclasses import dataclass, field
from math import prod

from npufuse.ir.axes import is_identity, is_loadable, reduced_axes
from npufuse.ir.kernel import Limits
from npufuse.ir.prims import cost
from npufuse.ir.stage import Node, Stage
from npufuse.ir.view import AxisMap, Shape, View, ViewNumbers, may_overlap
from npufuse.schedule.dependencies import Task

MAX_STAGES = 96  # Copies cost nothing, so the limit on cost alone would not bound a group.


@dataclass(slots=True, eq=False)
class Group:
    """A future kernel, or one of the vendor's ops."""

    members: dict[Task, Node]  # Each task's node, with its views in the group's axes.
    shape: Shape
    reduced: tuple[bool, ...]
    cost: int
    scalars: int
    column_sums: frozenset[Task] = frozenset()  # The members that sum over the kept axes instead of the reduced ones.
    rank: int = 0  # Above those of its predecessors, which bounds the search for a path between two groups.
    successors: set["Group"] = field(default_factory=set)
    predecessors: set["Group"] = field(default_factory=set)

    @classmethod
    def of(cls, task: Task) -> "Group":
        node = task.node
        if not isinstance(node, Stage):
            return cls({task: node}, (), (), 0, 0)
        price = sum([cost(instr.prim) for instr in node.body])
        return cls({task: node}, node.shape, reduced_axes(node), price, len(node.scalars))


def must_store(task: Task, members: dict[Task, Node]) -> bool:
    return task.escapes or any(reader not in members for reader in task.readers)


def absorb(group: Group, own_link: View, other: Group, other_link: View, limits: Limits) -> bool:
    """Adds the stages of `other` to `group` if one kernel can hold them all.

    The two links, views of one buffer, only suggest how the axes correspond. Whether the result is right is then
    checked on all the views.
    """
    if group.cost + other.cost > limits.max_cost or group.scalars + other.scalars > limits.max_scalars:
        return False
    if len(group.members) + len(other.members) > MAX_STAGES:
        return False
    alignment = _align(group, own_link, other, other_link)
    if alignment is None:
        return False
    shape, reduced, own_axes, other_axes = alignment
    own, added = _remapped(group, shape, own_axes), _remapped(other, shape, other_axes)
    members = own | added
    if _clash(own, added) or not fits(members, reduced, limits):
        return False
    group.members, group.shape, group.reduced = members, shape, reduced
    group.cost += other.cost
    group.scalars += other.scalars
    return True


def _align(
    first: Group, first_link: View, second: Group, second_link: View
) -> tuple[Shape, tuple[bool, ...], AxisMap, AxisMap] | None:
    """A shape that refines both groups' shapes, its reduced axes, and the map from it to each group's axes."""
    first_reduces, second_reduces = any(first.reduced), any(second.reduced)
    if first.shape == second.shape and first_link.strides == second_link.strides:
        if first_reduces and second_reduces and first.reduced != second.reduced:
            return None
        identity = tuple([(axis, 1) for axis in range(len(first.shape))])
        return first.shape, first.reduced if first_reduces else second.reduced, identity, identity

    linked = _pair(first.shape, first_link.moving_axes(), second.shape, second_link.moving_axes())
    first_free, second_free = (
        [a for a, step in enumerate(link.strides) if not step] for link in (first_link, second_link)
    )
    # A group with one value for each of the other's rows has no axes to pair with the reduced ones.
    if not second_free and not second_reduces and first_free == _marked(first.reduced):
        free: list[_Pair] | None = [(first.shape[axis], (axis, 1), (0, 0)) for axis in first_free]
    elif not first_free and not first_reduces and second_free == _marked(second.reduced):
        free = [(second.shape[axis], (0, 0), (axis, 1)) for axis in second_free]
    else:
        free = _pair(first.shape, first_free, second.shape, second_free)
    if linked is None or free is None:
        return None

    pairs = linked + free
    first_flags = tuple(bool(step) and first.reduced[axis] for _, (axis, step), _ in pairs)
    second_flags = tuple(bool(step) and second.reduced[axis] for _, _, (axis, step) in pairs)
    if first_reduces and second_reduces and first_flags != second_flags:
        return None
    shape, first_axes, second_axes = zip(*pairs, strict=True)
    return shape, first_flags if first_reduces else second_flags, first_axes, second_axes


def _marked(flags: tuple[bool, ...]) -> list[int]:
    return [axis for axis, flag in enumerate(flags) if flag]


_Pair = tuple[int, tuple[int, int], tuple[int, int]]  # A size, and the axis and step that it has in either group.


def _pair(first: Shape, first_axes: list[int], second: Shape, second_axes: list[int]) -> list[_Pair] | None:
    """Splits two lists of axes, both outermost first, until their sizes agree one by one."""
    if prod(first[axis] for axis in first_axes) != prod(second[axis] for axis in second_axes):
        return None
    left, right = ([(axis, 1) for axis in axes] for axes in (first_axes, second_axes))
    pairs = []
    while left:
        (left_axis, left_step), (right_axis, right_step) = left.pop(), right.pop()
        left_size, right_size = first[left_axis] // left_step, second[right_axis] // right_step
        size = left_size if left_size <= right_size else right_size
        if left_size % size or right_size % size:
            return None
        pairs.append((size, (left_axis, left_step), (right_axis, right_step)))
        if left_size > size:
            left.append((left_axis, left_step * size))
        if right_size > size:
            right.append((right_axis, right_step * size))
    return pairs[::-1]


def _remapped(group: Group, shape: Shape, axes: AxisMap) -> dict[Task, Node]:
    if shape == group.shape and is_identity(axes):
        return group.members
    return {task: node.remap(shape, axes) for task, node in group.members.items() if isinstance(node, Stage)}


def _clash(first: dict[Task, Node], second: dict[Task, Node]) -> bool:
    """Whether one side stores an element that the other touches at a different point of the loop nest."""
    for writers, others in ((first, second), (second, first)):
        stores: dict[int, list[View]] = {}
        for node in writers.values():
            stores.setdefault(node.store.buffer, []).append(node.store)
        for node in others.values():
            for view in (node.store, *node.loads):
                for store in stores.get(view.buffer, ()):
                    if store != view and may_overlap(store, view):
                        return True
    return False


def fits(members: dict[Task, Node], reduced: tuple[bool, ...], limits: Limits) -> bool:
    views = [view for node in members.values() for view in (node.store, *node.loads)]
    if not is_loadable(views, reduced, limits):
        return False
    if len(members) > limits.max_stores:
        stores = ViewNumbers()
        if (
            len({stores.add(node.store) for task, node in members.items() if must_store(task, members)})
            > limits.max_stores
        ):
            return False
    if len(views) - len(members) <= limits.max_loads:
        return True
    loads = ViewNumbers()
    for task, node in members.items():
        forwarded = {slot for slot, source in task.sources if source in members}
        for slot, load in enumerate(node.loads):
            if slot not in forwarded:
                loads.add(load)
    return len(loads.views) <= limits.max_loads
