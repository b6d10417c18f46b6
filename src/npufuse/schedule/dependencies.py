"""Finds which nodes must run before which, and drops those whose results nobody can see."""

from collections import defaultdict
from collections.abc import Collection
from dataclasses import dataclass, field

from npufuse.ir.stage import Node
from npufuse.ir.view import View, covers, may_overlap


@dataclass(slots=True, eq=False)
class Task:
    node: Node
    position: int
    sources: list[tuple[int, "Task"]] = field(default_factory=list)  # For a load's slot, each task that it may read.
    readers: list["Task"] = field(default_factory=list)
    after: list["Task"] = field(default_factory=list)  # Earlier tasks that read or wrote what this one overwrites.
    escapes: bool = False  # Some of its result is still there, and visible, when all tasks have run.


def find_tasks(nodes: list[Node], live: Collection[int]) -> list[Task]:
    """The nodes that matter, in order, with their dependencies."""
    tasks = _link(nodes, live)
    needed: set[Task] = set()
    for task in reversed(tasks):
        if task.escapes or not needed.isdisjoint(task.readers):
            needed.add(task)
    if len(needed) == len(tasks):
        return tasks
    # Link again: an ordering may have run through a dropped node.
    return _link([task.node for task in tasks if task in needed], live)


def _link(nodes: list[Node], live: Collection[int]) -> list[Task]:
    tasks = []
    # By buffer, the accesses that no later store has wholly covered, with their byte ranges for a quick first test.
    stores: defaultdict[int, list[tuple[int, int, View, Task]]] = defaultdict(list)
    loads: defaultdict[int, list[tuple[int, int, View, Task]]] = defaultdict(list)
    written = {node.store.buffer for node in nodes}
    for position, node in enumerate(nodes):
        task = Task(node, position)
        tasks.append(task)
        for slot, load in enumerate(node.loads):
            if load.buffer not in written:
                continue
            start, end = load.offset, load.end
            for low, high, store, writer in reversed(stores[load.buffer]):
                if low < end and start < high and may_overlap(store, load):
                    task.sources.append((slot, writer))
                    writer.readers.append(task)
                    if covers(store, load):
                        break
            loads[load.buffer].append((start, end, load, task))

        store = node.store
        start, end = store.offset, store.end
        for accesses in (stores[store.buffer], loads[store.buffer]):
            for access in [access for access in accesses if access[0] < end and start < access[1]]:
                _, _, view, other = access
                if may_overlap(view, store):
                    if other is not task:
                        task.after.append(other)
                    if covers(store, view):
                        accesses.remove(access)
        stores[store.buffer].append((start, end, store, task))

    for buffer, accesses in stores.items():
        for *_, task in accesses:
            task.escapes = buffer in live
    return tasks
