"""Lets a matrix product write straight into the buffer that its epilogue fills."""

from collections import defaultdict
from collections.abc import Collection

from npufuse.ir.stage import Graph, Node, Vendor
from npufuse.ir.view import View
from npufuse.schedule.group import Group, must_store


def reuse_product_buffers(groups: list[Group], graph: Graph, unwritten: Collection[int]) -> set[Group]:
    """Where a product is dead and one kernel alone reads it, renames its buffer to a like result of that kernel.

    `unwritten` has the buffers that hold nothing before these groups run. Returns the groups that were changed.
    """
    vendors = [(group, node) for group in groups for node in group.members.values() if isinstance(node, Vendor)]
    products = [(group, node) for group, node in vendors if node.is_product]
    changed: set[Group] = set()
    if not products:
        return changed
    users: defaultdict[int, dict[Group, None]] = defaultdict(dict)  # By buffer, in the order of running.
    for group in groups:
        for node in group.members.values():
            for view in (node.store, *node.loads):
                users[view.buffer][group] = None

    taken = set()
    for group, product in products:
        buffer = product.store.buffer
        if buffer in graph.live or buffer not in unwritten or len(users[buffer]) != 2:
            continue
        first, epilogue = users[buffer]
        nodes = epilogue.members.values()
        seen = [view for node in nodes for view in (node.store, *node.loads) if view.buffer == buffer]
        view = seen[0]
        if first is not group or seen.count(view) < len(seen) or any(isinstance(node, Vendor) for node in nodes):
            continue
        last_use = max(task.position for task, node in epilogue.members.items() if view in (node.store, *node.loads))
        for task, node in epilogue.members.items():
            target = node.store.buffer
            if (
                node.store == view._replace(buffer=target)
                and target in unwritten
                and target not in taken
                and task not in epilogue.column_sums
                and graph.fresh[target] == graph.fresh[buffer] == view.numel * view.dtype.size
                and next(iter(users[target])) is epilogue
                and must_store(task, epilogue.members)
                and all(t.position >= last_use for t, other in epilogue.members.items() if other.store.buffer == target)
            ):
                taken.add(target)
                for member in (group, epilogue):
                    member.members = {t: _renamed(n, buffer, target) for t, n in member.members.items()}
                    changed.add(member)
                break
    return changed


def _renamed(node: Node, old: int, new: int) -> Node:
    def rename(view: View) -> View:
        return view._replace(buffer=new) if view.buffer == old else view

    return node.over(tuple(map(rename, node.loads)), rename(node.store))
