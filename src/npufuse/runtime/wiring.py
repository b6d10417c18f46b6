"""Calls that are given by their signatures and the slots of their tensors, with no memory."""

from collections.abc import Collection, Sequence
from typing import Any, NamedTuple

from npufuse.ir.stage import Graph
from npufuse.ir.view import IOTA, View
from npufuse.lowering.signature import Signature
from npufuse.runtime.outline import Outline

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


def wire(calls: list[tuple[Outline, tuple[int, ...], Offsets]], live: Collection[int], fresh: dict[int, int]) -> Graph:
    """The graph of these calls, each given by its outline, its slots and its offsets."""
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
