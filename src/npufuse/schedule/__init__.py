"""Turns stages into launches, within a backend's limits and eager's memory. Nothing here imports torch."""

from bisect import bisect_left
from itertools import pairwise

from npufuse.ir.stage import Graph
from npufuse.schedule.assemble import KernelCall
from npufuse.schedule.dependencies import TooManyOverlaps
from npufuse.schedule.jobs import join_jobs
from npufuse.schedule.memory import MemoryBound
from npufuse.schedule.repeats import find_broadcasts, fuse_repeats
from npufuse.schedule.steps import Schedule, Step, finish
from npufuse.schedule.window import FusedSteps, Target

__all__ = ["KernelCall", "Schedule", "Target", "schedule"]


def schedule(graph: Graph, target: Target) -> Schedule:
    """Steps that leave in the live buffers what the graph's nodes would. Adds its temporaries to `graph.fresh`."""
    uses = [(node.call, view.buffer) for node in graph.nodes for view in (node.store, *node.loads)]
    bound, windows = MemoryBound(graph, uses), _Windows(graph, uses, target)
    while True:
        parts = windows.fuse()
        steps = [step for part in parts for step in part.steps]
        cuts = [] if bound.holds(steps) else bound.cuts(steps, windows.starts)
        if not cuts:
            break
        windows.cut(cuts)

    def allocates_nothing(step: Step) -> bool:
        return not any(buffer in graph.fresh for buffer, _ in step.places)

    # A job that runs earlier needs its memory earlier.
    for may_move in (bool, allocates_nothing) if target.limits.max_jobs > 1 else ():
        joined = [step for part in parts for step in join_jobs(*part, target.limits, may_move)]
        if len(joined) == len(steps) or bound.holds(joined):
            return finish(joined, graph, target.costs)
    return finish(steps, graph, target.costs)


class _Windows:
    """The graph's calls, cut into runs that are fused apart."""

    def __init__(self, graph: Graph, uses: list[tuple[int, int]], target: Target) -> None:
        self.starts = [0, *find_broadcasts(graph)]
        self._graph, self._target = graph, target
        self._calls = [node.call for node in graph.nodes]
        self._fused: dict[tuple[int, int], FusedSteps] = {}
        self._first_uses = {buffer: call for call, buffer in reversed(uses)}
        self._last_uses = {buffer: call for call, buffer in uses}

    def cut(self, calls: list[int]) -> None:
        self.starts = sorted({*self.starts, *calls})

    def fuse(self) -> list[FusedSteps]:
        while True:
            spans = list(pairwise([*self.starts, len(self._graph.names)]))
            for start, stop in spans:
                try:
                    if (start, stop) not in self._fused:
                        self._fused[start, stop] = self._fuse(start, stop)
                except TooManyOverlaps as overlaps:
                    self.cut(list(range(start, stop, min(overlaps.calls, (stop - start + 1) // 2))))
            if len(spans) == len(self.starts):
                return [self._fused[span] for span in spans]

    def _fuse(self, start: int, stop: int) -> FusedSteps:
        graph = self._graph
        nodes = graph.nodes[bisect_left(self._calls, start) : bisect_left(self._calls, stop)]
        buffers = {view.buffer for node in nodes for view in (node.store, *node.loads)}
        live = {buffer for buffer in buffers if buffer in graph.live or self._last_uses[buffer] >= stop}
        unwritten = {buffer for buffer in buffers if buffer in graph.fresh and self._first_uses[buffer] >= start}
        return fuse_repeats(graph._replace(nodes=nodes, live=live), unwritten, self._target)
