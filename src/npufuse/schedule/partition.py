"""Partitions tasks into groups, and puts the groups in an order that they can run in."""

import heapq
from collections import Counter
from collections.abc import Callable
from math import prod
from operator import attrgetter

from npufuse.ir.kernel import Limits
from npufuse.ir.stage import Stage
from npufuse.ir.symbols import decide
from npufuse.ir.view import IOTA, View, ViewNumbers, same_elements
from npufuse.schedule.column_sums import absorb_column_sums, split_column_sums
from npufuse.schedule.dependencies import Task
from npufuse.schedule.group import Group, absorb

MAX_SEARCH = 256  # Groups visited in a search for a cycle before one is assumed. This keeps planning linear.
MAX_SIBLINGS = 3  # Earlier users of a buffer with which a stage tries to share a kernel.
# Many users, or many parts of a buffer, come from a loop. Kept apart, any number of them are jobs of one kernel.
MAX_USERS = 8
MAX_PARTS = 4

_Link = tuple[Task, int]  # A task and one of its views: a load's slot, or -1 for the store.
_Absorb = Callable[[Group, View, Group, View, Limits], bool]


def partition(tasks: list[Task], limits: Limits) -> list[Group]:
    groups = _Groups(tasks, limits)
    stages = [task for task in tasks if isinstance(task.node, Stage)]
    # Producers and consumers go first. Such a merge saves a store and a load, where one of siblings saves only a load.
    for task in stages:
        for source, slot in _producers(task):
            groups.merge(source, -1, task, slot)

    siblings = _siblings(stages, groups)
    attempts = [(link, users[max(at - MAX_SIBLINGS, 0) : at]) for users in siblings for at, link in enumerate(users)]
    for link, earlier in sorted(attempts, key=lambda attempt: (attempt[0][0].position, attempt[0][1])):
        any(groups.merge(*sibling, *link) for sibling in reversed(earlier))
    # Column sums go last, since they cost a launch or two that no other merge does.
    for users in siblings if limits.max_column_sums else ():
        groups.merge_column_sums(users)
    return [part for group in groups.in_order() for part in split_column_sums(group)]


def _producers(task: Task) -> list[_Link]:
    """The stages whose whole result it reads, the latest first, each with the slot of that load."""
    loads = task.node.loads
    return [
        (source, slot)
        for slot, source in sorted(task.sources, key=lambda entry: -entry[1].position)
        if isinstance(source.node, Stage) and same_elements(source.node.store, loads[slot])
    ]


def _siblings(stages: list[Task], groups: "_Groups") -> list[list[_Link]]:
    """Sets of stages that gain from one kernel: they use the same elements, or a few like parts of one buffer."""
    by_buffer: dict[int, list[tuple[_Link, View]]] = {}
    for task in stages:
        numel = prod(task.node.store.shape)
        for slot, view in enumerate((task.node.store, *task.node.loads), -1):
            if view.numel == numel and view.buffer != IOTA and not view.reach:
                by_buffer.setdefault(view.buffer, []).append(((task, slot), view))
    siblings = []
    for users in by_buffer.values():
        if len({groups.of[task] for (task, _), _ in users}) > 1:
            sets = decide(_sort_parts, tuple([(view.numel, view.offset) for _, view in users]))
            siblings += [[users[at][0] for at in positions] for positions in sets]
    return [users for users in siblings if 1 < len({groups.of[task] for task, _ in users}) <= MAX_USERS]


def _sort_parts(parts: tuple[tuple[int, int], ...]) -> list[list[int]]:
    """Positions that go together, given a size and an offset for each."""
    counts = Counter([numel for numel, _ in set(parts)])
    sets: dict[tuple[int, int | None], list[int]] = {}
    for position, (numel, offset) in enumerate(parts):
        sets.setdefault((numel, offset if counts[numel] > MAX_PARTS else None), []).append(position)
    return list(sets.values())


class _Groups:
    def __init__(self, tasks: list[Task], limits: Limits) -> None:
        self.limits = limits
        self.of = {task: Group.of(task) for task in tasks}
        for task, group in self.of.items():
            group.rank = task.position
            for earlier in task.prerequisites:
                group.predecessors.add(self.of[earlier])
                self.of[earlier].successors.add(group)

    def merge(self, earlier: Task, earlier_slot: int, later: Task, later_slot: int, join: _Absorb = absorb) -> bool:
        """Tries to unite two tasks' groups, aligned by one view of each: a load's slot, or -1 for the store."""
        first, second = self.of[earlier], self.of[later]
        if first is second:
            return True
        ranks = _reranking(first, second)
        if ranks is None:
            return False
        if not join(first, self._view(earlier, earlier_slot), second, self._view(later, later_slot), self.limits):
            return False
        for group, rank in ranks:
            group.rank = rank
        for task in second.members:
            self.of[task] = first
        for successor in second.successors:
            successor.predecessors.remove(second)
            successor.predecessors.add(first)
        for predecessor in second.predecessors:
            predecessor.successors.remove(second)
            predecessor.successors.add(first)
        for own, added in ((first.successors, second.successors), (first.predecessors, second.predecessors)):
            own |= added
            own -= {first, second}
        return True

    def merge_column_sums(self, users: list[_Link]) -> None:
        """Tries to unite the groups that reduce, among those of these users of one buffer."""
        views, reducers = ViewNumbers(), [link for link in users if any(self.of[link[0]].reduced)]
        links = list({(self.of[link[0]], views.add(self._view(*link))): link for link in reducers}.values())
        if len(links) < 2 or self._view(*links[0]).numel < self.limits.min_column_sum_elements:
            return
        for index, link in enumerate(links):
            for sibling in reversed(links[max(index - MAX_SIBLINGS, 0) : index]):
                self.merge(*sibling, *link, absorb_column_sums)

    def _view(self, task: Task, slot: int) -> View:
        node = self.of[task].members[task]
        return node.store if slot < 0 else node.loads[slot]

    def in_order(self) -> list[Group]:
        """Keeps close to the program's order, so that memory is needed and freed about when eager would."""
        ends = {group: task.position for task, group in self.of.items()}
        waiting = {group: len(group.predecessors) for group in ends}
        ready = sorted((end, group) for group, end in ends.items() if not waiting[group])
        order = []
        while ready:
            _, group = heapq.heappop(ready)
            order.append(group)
            for successor in group.successors:
                waiting[successor] -= 1
                if not waiting[successor]:
                    heapq.heappush(ready, (ends[successor], successor))
        return order


def _between(start: Group, goal: Group, neighbours: Callable[[Group], set[Group]]) -> list[Group] | None:
    """The groups that `start` leads to, among those ranked between it and `goal`. None if one may lead to `goal`."""
    low, high = sorted((start.rank, goal.rank))
    found, seen = [start], {start}
    for group in found:
        if group is not start and goal in neighbours(group):
            return None
        for other in neighbours(group):
            if low < other.rank < high and other not in seen:
                seen.add(other)
                found.append(other)
        if len(found) > MAX_SEARCH:
            return None
    return found[1:]


def _reranking(first: Group, second: Group) -> list[tuple[Group, int]] | None:
    """Ranks that stay in order once `first` has absorbed `second`. None if a third group may lie between the two."""
    early, late = (first, second) if first.rank < second.rank else (second, first)
    if all(group.rank >= late.rank for group in early.successors):
        return [(first, late.rank)]
    if all(group.rank <= early.rank for group in late.predecessors):
        return [(first, early.rank)]
    after = _between(early, late, attrgetter("successors"))
    before = None if after is None else _between(late, early, attrgetter("predecessors"))
    if after is None or before is None:
        return None
    ranks = sorted([group.rank for group in (*before, early, late, *after)])
    del ranks[len(before)]
    rank_of = attrgetter("rank")
    return list(zip([*sorted(before, key=rank_of), first, *sorted(after, key=rank_of)], ranks, strict=True))
