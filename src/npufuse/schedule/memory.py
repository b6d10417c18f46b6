"""Holds a plan's peak memory within eager's.

A kernel runs when the last of its stages could, so fusing keeps the inputs of its earlier stages alive for longer.
Where that would break the bound, the calls are cut into windows, and nothing is fused across a cut.
"""

from bisect import bisect_right
from collections.abc import Iterable, Sequence
from functools import partial
from itertools import accumulate
from typing import NamedTuple

from npufuse.ir.stage import Graph
from npufuse.ir.symbols import decide
from npufuse.schedule.steps import Step

SPARE_BYTES = 2 << 20  # A plan may take this much more, so that small graphs are never cut.

_Spans = dict[int, tuple[int, int]]  # By buffer, the first and the last moment at which it has memory.


class _Timeline(NamedTuple):
    spans: _Spans
    length: int

    def usage(self, sizes: dict[int, int]) -> list[int]:
        changes = [0] * (self.length + 1)
        for buffer, (first, last) in self.spans.items():
            changes[first] += sizes[buffer]
            changes[last + 1] -= sizes[buffer]
        return list(accumulate(changes))


class MemoryBound:
    """Eager's moments are the calls, and a plan's are its steps. Eager is taken to free each buffer at its last use."""

    def __init__(self, graph: Graph, uses: Iterable[tuple[int, int]]) -> None:
        """`uses` pairs each call, in order, with each buffer that it touches."""
        self._graph = graph
        self._eager = self._timeline(uses, len(graph.names))

    def holds(self, steps: Sequence[Step]) -> bool:
        buffers, sizes = zip(*self._graph.fresh.items(), strict=True) if self._graph.fresh else ((), ())
        return not decide(partial(_is_exceeded, self._eager, self._plan(steps), buffers), sizes)

    def cuts(self, steps: Sequence[Step], starts: Sequence[int]) -> list[int]:
        """Calls at which more windows should start, for steps that exceed the bound with windows at `starts`."""
        fresh, ends = self._graph.fresh, list(accumulate([step.calls[-1] for step in steps], max))
        finder = partial(_find_cuts, self._eager, self._plan(steps), ends, list(starts), tuple(fresh))
        return decide(finder, tuple(fresh.values()))

    def _plan(self, steps: Sequence[Step]) -> _Timeline:
        return self._timeline([(at, buffer) for at, step in enumerate(steps) for buffer, _ in step.places], len(steps))

    def _timeline(self, uses: Iterable[tuple[int, int]], length: int) -> _Timeline:
        fresh, live = self._graph.fresh, self._graph.live
        spans: _Spans = {}
        for moment, buffer in uses:
            if buffer in fresh:
                spans[buffer] = (
                    spans[buffer][0] if buffer in spans else moment,
                    length - 1 if buffer in live else moment,
                )
        return _Timeline(spans, length)


def _bound(usage: list[int]) -> float:
    return max(usage) + SPARE_BYTES


def _is_exceeded(eager: _Timeline, plan: _Timeline, buffers: tuple[int, ...], nbytes: tuple[int, ...]) -> bool:
    if sum(nbytes) <= SPARE_BYTES:
        return False
    sizes = dict(zip(buffers, nbytes, strict=True))
    return max(plan.usage(sizes)) > _bound(eager.usage(sizes))


def _find_cuts(
    eager: _Timeline, plan: _Timeline, ends: list[int], starts: list[int], buffers: tuple[int, ...], nbytes: tuple
) -> list[int]:
    """`ends` has, for each step, the latest call that has begun to run by then."""
    sizes = dict(zip(buffers, nbytes, strict=True))
    usage = eager.usage(sizes)
    bound = _bound(usage)
    over_bound = {bisect_right(starts, ends[at]) - 1 for at, used in enumerate(plan.usage(sizes)) if used > bound}
    # By the call at which eager frees it, each buffer that the plan keeps longer, and until which call.
    overdue: list[list[tuple[int, int]]] = [[] for _ in usage]
    for buffer, (_, last) in plan.spans.items():
        if buffer in eager.spans and ends[last] > eager.spans[buffer][1]:
            overdue[eager.spans[buffer][1]].append((ends[last], sizes[buffer]))

    cuts = []
    for window in sorted(over_bound):
        start, stop = [*starts, eager.length][window : window + 2]
        found, held = [], 0
        released: dict[int, int] = {}
        for call in range(start, stop):
            if usage[call] + held > bound:
                found.append(call)
                held, released = 0, {}
            held -= released.pop(call, 0)
            for until, size in overdue[call]:
                held += size
                released[until] = released.get(until, 0) + size
        cuts += found or ([(start + stop) // 2] if stop - start > 1 else [])
    return cuts
