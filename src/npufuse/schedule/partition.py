"""Partitions tasks into groups, and puts the groups in an order that they can run in."""

import heapq
from collections.abc import Callable
from math import prod

from npufuse.ir.kernel import Limits
from npufuse.ir.stage import Stage
from npufuse.ir.view import IOTA, View, same_elements
from npufuse.schedule.column_sums import MIN_ELEMENTS, absorb_column_sums, split_column_sums
from npufuse.schedule.dependencies import Task
from npufuse.schedule.group import Group, absorb

MAX_SEARCH = 256  # Groups visited in a search for a cycle before one is assumed. This keeps planning linear.
MAX_SIBLINGS = 3  # Earlier users of a buffer with which a stage tries to share a kernel.

_Absorb = Callable[[Group, View, Group, View, Limits], bool]


def partition(tasks: list[Task], limits: Limits) -> list[Group]:
    groups = _Groups(tasks, limits)
    stages = [task for task in tasks if isinstance(task.node, Stage)]
    # Producers and consumers go first. Such a merge saves a store and a load, where one of siblings saves only a load.
    for task in stages:
        for slot, source in sorted(task.sources, key=lambda entry: -entry[1].position):
            if isinstance(source.node, Stage) and same_elements(source.node.store, task.node.loads[slot]):
                groups.merge(source, -1, task, slot)
    users: dict[tuple[int, int], list[tuple[Task, int]]] = {}
    for task in stages:
        numel = prod(task.node.store.shape)
        for slot, view in enumerate((task.node.store, *task.node.loads), -1):
            if view.numel == numel and view.buffer != IOTA and not view.reach:
                earlier = users.setdefault((view.buffer, numel), [])
                any(groups.merge(*sibling, task, slot) for sibling in reversed(earlier[-MAX_SIBLINGS:]))
                earlier.append((task, slot))
    # Totals go last, since they cost a launch or two that no other merge does.
    for (_, numel), sharers in users.items():
        if limits.max_column_sums and numel >= MIN_ELEMENTS:
            groups.merge_column_sums(sharers)
    return [part for group in groups.in_order() for part in split_column_sums(group)]


class _Groups:
    def __init__(self, tasks: list[Task], limits: Limits) -> None:
        self.limits = limits
        self.of = {task: Group.of(task) for task in tasks}
        for task, group in self.of.items():
            for earlier in (*[source for _, source in task.sources], *task.after):
                group.predecessors.add(self.of[earlier])
                self.of[earlier].successors.add(group)

    def merge(self, earlier: Task, earlier_slot: int, later: Task, later_slot: int, join: _Absorb = absorb) -> bool:
        """Tries to unite two tasks' groups, aligned by one view of each: a load's slot, or -1 for the store."""
        first, second = self.of[earlier], self.of[later]
        if first is second:
            return True
        if _has_detour(first, second) or _has_detour(second, first):
            return False
        if not join(first, self._view(earlier, earlier_slot), second, self._view(later, later_slot), self.limits):
            return False
        for task in second.members:
            self.of[task] = first
        for successor in second.successors:
            successor.predecessors.remove(second)
            successor.predecessors.add(first)
        for predecessor in second.predecessors:
            predecessor.successors.remove(second)
            predecessor.successors.add(first)
        first.successors = (first.successors | second.successors) - {first, second}
        first.predecessors = (first.predecessors | second.predecessors) - {first, second}
        return True

    def merge_column_sums(self, sharers: list[tuple[Task, int]]) -> None:
        """Tries to unite the groups that reduce, among those of these users of one buffer."""
        by_place = {(self.of[task], self._view(task, slot).offset): (task, slot) for task, slot in sharers}
        links = [link for (group, _), link in by_place.items() if any(group.reduced)]
        for index, link in enumerate(links):
            for sibling in reversed(links[max(index - MAX_SIBLINGS, 0) : index]):
                self.merge(*sibling, *link, absorb_column_sums)

    def _view(self, task: Task, slot: int) -> View:
        node = self.of[task].members[task]
        return node.store if slot < 0 else node.loads[slot]

    def in_order(self) -> list[Group]:
        """Keeps close to the program's order, so that memory is needed and freed about when eager would."""
        ranks = {group: task.position for task, group in self.of.items()}
        waiting = {group: len(group.predecessors) for group in ranks}
        ready = sorted((rank, group) for group, rank in ranks.items() if not waiting[group])
        order = []
        while ready:
            _, group = heapq.heappop(ready)
            order.append(group)
            for successor in group.successors:
                waiting[successor] -= 1
                if not waiting[successor]:
                    heapq.heappush(ready, (ranks[successor], successor))
        return order


def _has_detour(start: Group, goal: Group) -> bool:
    """Whether some third group must run after `start` and before `goal`.

    The search spreads from both ends, always on the side that has seen less, and ends when either side runs out.
    """
    ahead, behind = start.successors - {goal}, goal.predecessors - {start}
    seen_ahead, seen_behind = set(ahead), set(behind)
    while ahead and behind:
        if not seen_ahead.isdisjoint(seen_behind) or min(len(seen_ahead), len(seen_behind)) > MAX_SEARCH:
            return True
        if len(seen_ahead) <= len(seen_behind):
            ahead = {later for group in ahead for later in group.successors} - seen_ahead
            seen_ahead |= ahead
        else:
            behind = {earlier for group in behind for earlier in group.predecessors} - seen_behind
            seen_behind |= behind
    return not seen_ahead.isdisjoint(seen_behind)
