"""Finds which nodes must run before which, and drops those whose results nobody can see."""

from bisect import bisect_left
from collections import Counter, defaultdict
from collections.abc import Collection, Iterator
from dataclasses import dataclass, field

from npufuse.ir.stage import Node
from npufuse.ir.symbols import decide
from npufuse.ir.view import View, covers, may_overlap, period_width

MAX_UNINDEXED_STORES = 8  # A buffer with more is divided into cells, so that an access meets only its neighbours.
MAX_OVERLAP_TESTS = 48  # For each node, on average. Beyond that, planning would take quadratic time.


class TooManyOverlaps(Exception):
    """So many accesses overlap that the calls must be planned a few at a time."""

    def __init__(self, calls: int) -> None:
        self.calls = calls  # How many calls were ordered within the budget.


@dataclass(slots=True, eq=False)
class Task:
    node: Node
    position: int
    sources: list[tuple[int, "Task"]] = field(default_factory=list)  # For a load's slot, each task that it may read.
    readers: list["Task"] = field(default_factory=list)
    after: list["Task"] = field(default_factory=list)  # Earlier tasks that read or wrote what this one overwrites.
    escapes: bool = False  # Some of its result is still there, and visible, when all tasks have run.

    @property
    def prerequisites(self) -> list["Task"]:
        return [source for _, source in self.sources] + self.after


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


@dataclass(slots=True, eq=False)
class _Access:
    view: View
    task: Task
    cells: range


class _Accesses:
    """The loads, or the stores, of one buffer that no later store has wholly covered."""

    def __init__(self) -> None:
        self._cells: defaultdict[int, dict[_Access, None]] = defaultdict(dict)

    def add(self, access: _Access) -> None:
        for cell in access.cells:
            self._cells[cell][access] = None

    def remove(self, access: _Access) -> None:
        for cell in access.cells:
            del self._cells[cell][access]

    def near(self, cells: Collection[int]) -> list[_Access]:
        """Those in any of these cells, oldest first."""
        found = {access: None for cell in cells for access in self._cells[cell]}
        return sorted(found, key=lambda access: access.task.position) if len(cells) > 1 else list(found)

    def __iter__(self) -> Iterator[_Access]:
        return iter(self.near(list(self._cells)))


def _link(nodes: list[Node], live: Collection[int]) -> list[Task]:
    tasks = []
    stores: defaultdict[int, _Accesses] = defaultdict(_Accesses)
    loads: defaultdict[int, _Accesses] = defaultdict(_Accesses)
    written = Counter([node.store.buffer for node in nodes])
    cells, whole = _cells_in_order(nodes, written), range(1)
    overlap_tests = 0
    for position, node in enumerate(nodes):
        task = Task(node, position)
        tasks.append(task)
        for slot, load in enumerate(node.loads):
            if load.buffer not in written:
                continue
            span = next(cells[load.buffer]) if load.buffer in cells else whole
            for access in reversed(stores[load.buffer].near(span)):
                overlap_tests += 1
                if may_overlap(access.view, load):
                    task.sources.append((slot, access.task))
                    access.task.readers.append(task)
                    if covers(access.view, load):
                        break
            loads[load.buffer].add(_Access(load, task, span))

        store = node.store
        span = next(cells[store.buffer]) if store.buffer in cells else whole
        if written[store.buffer] > 1 or store.buffer in loads:
            for accesses in (stores[store.buffer], loads[store.buffer]):
                for access in accesses.near(span):
                    overlap_tests += 1
                    if may_overlap(access.view, store):
                        if access.task is not task:
                            task.after.append(access.task)
                        if covers(store, access.view):
                            accesses.remove(access)
        stores[store.buffer].add(_Access(store, task, span))
        if overlap_tests > MAX_OVERLAP_TESTS * (position + MAX_OVERLAP_TESTS) and node.call > nodes[0].call:
            raise TooManyOverlaps(node.call - nodes[0].call)

    for buffer, accesses in stores.items():
        if buffer in live:
            for access in accesses:
                access.task.escapes = True
    return tasks


def _cells_in_order(nodes: list[Node], written: Counter[int]) -> dict[int, Iterator[range]]:
    """For each buffer with many stores, the cells of its accesses, with each node's loads before its store."""
    views: dict[int, list[View]] = {buffer: [] for buffer, count in written.items() if count > MAX_UNINDEXED_STORES}
    for node in nodes if views else ():
        for view in (*node.loads, node.store):
            if view.buffer in views:
                views[view.buffer].append(view)
    return {buffer: iter(decide(_divide, tuple(each))) for buffer, each in views.items()}


def _divide(views: tuple[View, ...]) -> list[range]:
    """Cells such that views with none in common do not overlap.

    A cell is a range of addresses modulo a period. The whole buffer is the period that parts rows, and the length of a
    row is that which parts columns.
    """
    smallest = min(views, key=lambda view: view.numel)
    periods = [max([view.end for view in views]) - min([view.offset for view in views])]
    periods += [smallest.strides[axis] * smallest.dtype.size for axis in smallest.moving_axes()]
    origin = min([view.offset for view in views])
    divisions = []
    for period in periods:
        intervals = []
        for view in views:
            start = (view.offset - origin) % period
            stop = start + period_width(view, period)
            intervals.append((start, stop) if stop <= period else (0, period))
        starts = sorted({start for start, _ in intervals})
        cells = [range(bisect_left(starts, start), bisect_left(starts, stop)) for start, stop in intervals]
        divisions.append((sum(map(len, cells)) / len(starts), cells))
    return min(divisions, key=lambda division: division[0])[1]
