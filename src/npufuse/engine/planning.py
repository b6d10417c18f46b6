"""Schedules calls that are given by their signatures and wiring alone, with no memory."""

from collections.abc import Collection, Mapping, Sequence
from typing import NamedTuple

from npufuse.backends.base import Device
from npufuse.ir.stage import Graph
from npufuse.ir.view import IOTA, View
from npufuse.lower.options import Options
from npufuse.lower.signature import Signature
from npufuse.schedule import schedule
from npufuse.schedule.steps import Schedule, finish

Places = dict[int, tuple[int, int]]  # For each buffer that a signature knows, its slot and the offset within that.


class Wired(NamedTuple):
    signature: Signature
    slots: tuple[int, ...]  # One for each of the signature's views.
    offsets: tuple[tuple[int, int], ...] = ()  # Each view that is not at its slot's base, and by how many bytes.

    def places(self) -> Places:
        offsets = dict(self.offsets)
        pairs = enumerate(zip(self.signature.views, self.slots, strict=True))
        return {view.buffer: (slot, offsets.get(index, 0)) for index, (view, slot) in pairs}


def place(view: View, places: Places) -> View:
    buffer, dtype, offset, shape, strides, reach = view
    if buffer == IOTA:
        return view
    slot, start = places[buffer]
    return View(slot, dtype, offset + start, shape, strides, reach)


def schedule_calls(
    calls: Sequence[Wired], live: Collection[int], fresh: Mapping[int, int], device: Device, options: Options
) -> Schedule:
    """`live` has the slots that can be read afterwards, and `fresh` the size of each slot that a call creates.

    The table of launch scalars holds the calls' numbers, one call after another, and then the schedule's constants.
    """
    return schedule_graph(*build_graph(calls, live, fresh), device, options)


def schedule_graph(graph: Graph, constants: Sequence[float], device: Device, options: Options) -> Schedule:
    backend, cube = device.backend, device.cube if options.cube else None
    return finish(schedule(graph, backend.limits), graph, constants, backend.costs, cube.pair if cube else None)


def build_graph(calls: Sequence[Wired], live: Collection[int], fresh: Mapping[int, int]) -> tuple[Graph, list[float]]:
    """The calls' nodes, and the scalars that follow their numbers in the table of launch scalars."""
    graph = Graph([], set(live), dict(fresh), [call.signature.name for call in calls])
    constants: list[float] = []
    first_number, numbers = 0, sum([call.signature.number_count for call in calls])
    for position, call in enumerate(calls):
        trace, count = call.signature.trace, call.signature.number_count
        first_constant = numbers + len(constants) - count
        places = call.places()
        for node in trace.nodes:
            if node.store.buffer not in places:
                places[node.store.buffer] = graph.temporary(trace.arrays[node.store.buffer].view.end), 0
            placed = node.over(tuple([place(view, places) for view in node.loads]), place(node.store, places))
            placed.call = position
            placed.scalars = tuple([s + (first_number if s < count else first_constant) for s in node.scalars])
            graph.nodes.append(placed)
        first_number += count
        constants += trace.scalars[count:]
    return graph, constants
