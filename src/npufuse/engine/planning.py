"""Schedules calls that are given by their signatures and wiring alone, and reuses a schedule across sizes."""

from collections import Counter
from collections.abc import Collection, Hashable, Mapping, Sequence
from functools import lru_cache
from typing import Any, NamedTuple

from npufuse.backends.base import Device
from npufuse.engine.outline import Outline, facts_of
from npufuse.engine.reuse import Reuse
from npufuse.ir.costs import Costs
from npufuse.ir.stage import Graph
from npufuse.ir.verify import verify_use
from npufuse.ir.view import IOTA, View
from npufuse.lower.options import Options
from npufuse.lower.signature import Signature
from npufuse.schedule import KernelCall, Schedule, Target, schedule

MAX_STRUCTURES = 256
LARGE_RESULT_BYTES = 1 << 20  # From this size on, the allocator tends to hand out pages that are not mapped yet.

Places = dict[int, tuple[int, int]]  # For each buffer that a signature knows, its slot and the offset within that.
Offsets = tuple[tuple[int, int], ...]  # Each view that is not at its slot's base, and by how many bytes.


class Wired(NamedTuple):
    signature: Signature
    slots: tuple[int, ...]  # One for each of the signature's views.
    offsets: Offsets = ()

    def places(self) -> Places:
        return _places([view.buffer for view in self.signature.views], self.slots, self.offsets)


def _places(buffers: Sequence[int], slots: Sequence[int], offsets: Offsets) -> Places:
    places = {buffer: (slot, 0) for buffer, slot in zip(buffers, slots, strict=True)}
    for index, offset in offsets:
        places[buffers[index]] = slots[index], offset
    return places


def place(view: View, places: Places) -> View:
    buffer, dtype, offset, shape, strides, reach = view
    if buffer == IOTA:
        return view
    slot, start = places[buffer]
    return View(slot, dtype, offset + start, shape, strides, reach)


@lru_cache(maxsize=MAX_STRUCTURES)
def _reuse_of(_structure: Hashable) -> Reuse[Schedule]:
    return Reuse()


def forget() -> None:
    _reuse_of.cache_clear()


def schedule_calls(
    calls: Sequence[Wired], live: Collection[int], fresh: Mapping[int, int], device: Device, options: Options
) -> Schedule:
    """`live` has the slots that can be read afterwards, and `fresh` the size of each slot that a call creates.

    The table of launch scalars holds the calls' numbers, one call after another, and then the schedule's constants.
    """
    kinds: dict[Signature, int] = {}
    wiring = tuple([(kinds.setdefault(call.signature, len(kinds)), call.slots) for call in calls])
    facts = [facts_of(signature, not options.fuses_all) for signature in kinds]
    moved = tuple([(at, index) for at, call in enumerate(calls) for index, _ in call.offsets])
    reuse = _reuse_of((device, options, tuple([f.structure for f in facts]), wiring, moved, tuple(live), tuple(fresh)))
    sizes: list[int] = []
    for each in facts:
        sizes += each.sizes
    sizes += [*[offset for call in calls for _, offset in call.offsets], *fresh.values()]

    def work(sizes: list[Any], runs: Sequence[Any]) -> Schedule:
        rest = iter(sizes)
        outlines = [each.outline.resized(rest, run) for each, run in zip(facts, runs, strict=True)]
        offsets = [tuple([(index, next(rest)) for index, _ in call.offsets]) for call in calls]
        placed = [(outlines[kind], slots, each) for (kind, slots), each in zip(wiring, offsets, strict=True)]
        return schedule(_graph(placed, live, dict(zip(fresh, rest, strict=True))), _target(device, options))

    result = reuse(work, sizes, [each.outline.unfused and each.outline.unfused.run for each in facts])
    return _completed(result, [number for kind, _ in wiring for number in facts[kind].constants], device, options)


def schedule_graph(graph: Graph, constants: Sequence[float], device: Device, options: Options) -> Schedule:
    return _completed(schedule(graph, _target(device, options)), constants, device, options)


def build_graph(calls: Sequence[Wired], live: Collection[int], fresh: Mapping[int, int]) -> tuple[Graph, list[float]]:
    """The calls' nodes, and the scalars that follow their numbers in the table of launch scalars."""
    facts = [facts_of(call.signature, False) for call in calls]
    placed = [(each.outline, call.slots, call.offsets) for each, call in zip(facts, calls, strict=True)]
    return _graph(placed, live, dict(fresh)), [number for each in facts for number in each.constants]


def eager_seconds(calls: Sequence[Wired], planned: Schedule, costs: Costs, options: Options) -> float:
    """An estimate for PyTorch's own kernels, to set against `Schedule.seconds`."""
    working_set, left, seconds = _working_set(planned), set(planned.left), 0.0
    for signature, count in Counter([call.signature for at, call in enumerate(calls) if at not in left]).items():
        facts = facts_of(signature, not options.fuses_all)
        each = costs.eager_op * facts.kernels
        if facts.has_stages:
            each += costs.seconds(
                signature.traffic, 0 if costs.vendor_is_memory_bound else facts.additions, working_set
            )
            each += costs.fresh_byte * sum(
                [out.nbytes for out in signature.outputs if out.nbytes >= LARGE_RESULT_BYTES]
            )
        seconds += count * each
    return seconds + costs.eager_op * len(left)


def _working_set(planned: Schedule) -> int:
    return sum([nbytes for nbytes, _ in planned.loads])


def _target(device: Device, options: Options) -> Target:
    cube = device.cube.limits if device.cube and options.cube else None
    return Target(device.backend.limits, device.backend.costs, cube)


def _completed(planned: Schedule, constants: Sequence[float], device: Device, options: Options) -> Schedule:
    if options.poison:
        for work in [work for step in planned.steps for work in step.parts if isinstance(work, KernelCall)]:
            verify_use(work.kernel, work.views)
    costs, working_set = device.backend.costs, _working_set(planned)
    seconds = sum([costs.launch if step.kernel else costs.eager_op for step in planned.steps])
    seconds += sum([count * costs.seconds(*load, working_set) for load, count in Counter(planned.loads).items()])
    return planned._replace(constants=tuple(constants), seconds=seconds)


def _graph(
    calls: list[tuple[Outline, tuple[int, ...], Offsets]], live: Collection[int], fresh: dict[int, int]
) -> Graph:
    graph = Graph([], set(live), fresh, [outline.name for outline, _, _ in calls], {})
    first_number, first_constant = 0, sum([outline.number_count for outline, _, _ in calls])
    for position, (outline, slots, offsets) in enumerate(calls):
        count, places = outline.number_count, _places(outline.buffers, slots, offsets)
        for buffer, nbytes in outline.temporaries.items():
            places[buffer] = graph.temporary(nbytes), 0
        nodes: list[Any] = []
        for node in [*outline.nodes, *filter(None, [outline.unfused])]:
            nodes.append(placed := node.over(tuple([place(v, places) for v in node.loads]), place(node.store, places)))
            placed.call = position
            placed.scalars = tuple([s + (first_number if s < count else first_constant - count) for s in node.scalars])
        if outline.unfused:
            graph.unfused[position] = nodes.pop()
        graph.nodes.extend(nodes)
        first_number += count
        first_constant += outline.scalar_count - count
    return graph
