"""Calls that are given by their signatures and the slots of their tensors, with no memory."""

from collections.abc import Collection, Sequence
from typing import Any, NamedTuple

from npufuse.ir.stage import Graph
from npufuse.ir.view import IOTA, View
from npufuse.lowering.signature import Signature
from npufuse.runtime.template import CallTemplate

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


def wire(
    calls: list[tuple[CallTemplate, tuple[int, ...], Offsets]], live: Collection[int], fresh: dict[int, int]
) -> Graph:
    """The graph of these calls, each given by its template, its slots and its offsets."""
    graph = Graph([], set(live), fresh, [template.name for template, _, _ in calls], {})
    first_number, first_constant = 0, sum([template.number_count for template, _, _ in calls])
    for position, (template, slots, offsets) in enumerate(calls):
        count, places = template.number_count, _places(template.buffers, slots, offsets)
        for buffer, nbytes in template.temporaries.items():
            places[buffer] = graph.temporary(nbytes), 0
        nodes: list[Any] = []
        for node in [*template.nodes, *filter(None, [template.unfused])]:
            nodes.append(placed := node.over(tuple([place(v, places) for v in node.loads]), place(node.store, places)))
            placed.call = position
            placed.scalars = tuple([s + (first_number if s < count else first_constant - count) for s in node.scalars])
        if template.unfused:
            graph.unfused[position] = nodes.pop()
        graph.nodes.extend(nodes)
        first_number += count
        first_constant += template.scalar_count - count
    return graph
