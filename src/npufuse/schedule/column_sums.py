"""Moves sums over columns into a kernel that reduces the rows of the same elements, as a norm's backward has both.

The two groups are united whole, which keeps the graph of groups simple. The stages with one value for each column, such
as the cast of a sum, are split off at the end and run right after the rest.
"""

from dataclasses import replace
from math import prod

from npufuse.ir.kernel import Limits
from npufuse.ir.prims import F32
from npufuse.ir.stage import Node, Stage
from npufuse.ir.symbols import decide
from npufuse.ir.view import View, same_elements
from npufuse.schedule.assemble import assemble
from npufuse.schedule.dependencies import Task
from npufuse.schedule.group import Group, absorb, fits


def absorb_column_sums(group: Group, own_link: View, other: Group, other_link: View, limits: Limits) -> bool:
    """As `absorb`, for two groups that reduce. One reduces rows, and the other sums columns."""
    is_whole = prod(group.shape) == own_link.numel == prod(other.shape)
    if not is_whole or not same_elements(own_link, other_link):
        return False
    if not (_reduces_rows(group, own_link) or _reduces_rows(other, other_link)):
        return False
    united, added = _over_rows(group, own_link), _over_rows(other, other_link)
    united.column_sums |= added.column_sums
    if not 0 < len(united.column_sums) <= limits.max_column_sums or not all(
        _is_float_sum(task.node) for task in united.column_sums
    ):
        return False
    rows = prod(size for size, flag in zip(united.shape, united.reduced, strict=True) if not flag)
    if rows < limits.min_rows_per_column_sum * len(united.column_sums):
        return False
    if not absorb(united, own_link, added, other_link, limits) or not _is_viable(united, limits):
        return False
    group.members, group.shape, group.reduced = united.members, united.shape, united.reduced
    group.cost, group.scalars, group.column_sums = united.cost, united.scalars, united.column_sums
    return True


def split_column_sums(group: Group) -> list[Group]:
    """The kernels that a group runs as, in order."""
    if not group.column_sums:
        return [group]
    axes = tuple((axis, 1) for axis, flag in enumerate(group.reduced) if flag)
    shape = tuple(group.shape[axis] for axis, _ in axes)
    columnwise: dict[Task, Node] = {
        task: node.remap(shape, axes)
        for task, node in group.members.items()
        if isinstance(node, Stage) and not node.reduces and tuple(map(bool, node.store.strides)) == group.reduced
    }
    rows = replace(group, members={task: node for task, node in group.members.items() if task not in columnwise})
    return [rows, Group(columnwise, shape, (False,) * len(shape), 0, 0)] if columnwise else [rows]


def _reduces_rows(group: Group, link: View) -> bool:
    return bool(group.column_sums) or group.reduced[link.moving_axes()[-1]]


def _over_rows(group: Group, link: View) -> Group:
    """A copy that reduces rows. If the group reduces columns, its reductions are the copy's column sums."""
    if _reduces_rows(group, link):
        return replace(group)
    reductions = frozenset(task for task, node in group.members.items() if isinstance(node, Stage) and node.reduces)
    return replace(group, reduced=tuple(not flag for flag in group.reduced), column_sums=reductions)


def _is_float_sum(node: Node) -> bool:
    return isinstance(node, Stage) and node.body[-1].prim == "reduce_sum" and node.store.dtype is F32


def _is_viable(group: Group, limits: Limits) -> bool:
    rows, *_ = parts = split_column_sums(group)
    late = group.column_sums | (group.members.keys() - rows.members.keys())  # These end only after the last row.
    if any(not late.isdisjoint(task.prerequisites) for task in rows.members):
        return False
    if not all(fits(part.members, part.reduced, limits) for part in parts):
        return False
    call = assemble(rows)
    return not any(call.kernel.reduced[:-1]) and decide(limits.holds_row, call.kernel, call.geometry.sizes[-1])
