"""Carries pending values through slices, expands and concatenations.

Stages can share a kernel only if they walk the same elements. So a reader of part of a result, or of a broadcast one,
gets a private copy of the producer in its own shape, and a reader of several pieces is cut into one stage per piece.
The originals then usually have no reader left.
"""

from collections import defaultdict
from itertools import pairwise
from math import prod

from npufuse.ir.axes import collapsed, is_loadable, reduced_axes
from npufuse.ir.kernel import Limits
from npufuse.ir.prims import cost
from npufuse.ir.stage import Graph, Node, Stage
from npufuse.ir.view import AxisMap, Shape, View, contiguous_strides, covers, index_of, may_overlap, same_elements

MAX_PIECES = 4  # Each piece repeats its readers' code.
MAX_REWRITES = 64  # For one stage. It also bounds the depth of the recursion.
MAX_BROADCAST_COST = 14  # A broadcast value is computed again for every element that reads it.


def inline(graph: Graph, limits: Limits) -> list[Node]:
    inliner = _Inliner(graph, limits)
    for node in graph.nodes:
        inliner.budget = MAX_REWRITES
        inliner.emit(node)
    return inliner.nodes


class _Inliner:
    def __init__(self, graph: Graph, limits: Limits) -> None:
        self.graph, self.limits = graph, limits
        self.budget = 0
        self.nodes: list[Node] = []
        self.writers: defaultdict[int, list[Node]] = defaultdict(list)  # By buffer, oldest first.
        self.ranges: defaultdict[int, list[tuple[int, int]]] = defaultdict(list)  # The bytes that each writer spans.
        self.position: dict[Node, int] = {}
        # What computing a stage's value again would cost, with its producers. Absent if that cannot be done.
        self.recompute_cost: dict[Node, int] = {}

    def emit(self, node: Node) -> None:
        slot = 0
        while isinstance(node, Stage) and slot < len(node.loads) and self.budget > 0:
            load = node.loads[slot]
            writers = [] if load.reach else self._writers_of(load)
            if not writers or (load.numel == prod(load.shape) and same_elements(writers[0].store, load)):
                slot += 1
            elif rewired := self._copy_producer(node, slot, writers[0]):
                node = rewired  # Look at this load again: the copy may have been cut into pieces.
            elif len(writers) <= MAX_PIECES and (pieces := self._cut(node, slot, writers[0])):
                self.budget -= len(pieces)
                for piece in pieces:
                    self.emit(piece)
                return
            else:
                slot += 1
        self._append(node)

    def _writers_of(self, load: View) -> list[Node]:
        """The nodes whose results a load may see, newest first. It stops once there are too many to be of use."""
        found: list[Node] = []
        if load.buffer not in self.writers:
            return found
        start, end = load.offset, load.end
        for (low, high), writer in zip(
            reversed(self.ranges[load.buffer]), reversed(self.writers[load.buffer]), strict=True
        ):
            if low < end and start < high and may_overlap(writer.store, load):
                found.append(writer)
                if len(found) > MAX_PIECES or covers(writer.store, load):
                    break
        return found

    def _append(self, node: Node) -> None:
        if isinstance(node, Stage) and not node.reduces:
            sources = [self.writers[load.buffer][-1] for load in node.loads if load.buffer in self.writers]
            costs = [self.recompute_cost.get(source) for source in sources if isinstance(source, Stage)]
            if None not in costs:  # What follows from a reduction belongs in the reduction's kernel.
                self.recompute_cost[node] = sum(cost(instr.prim) for instr in node.body) + sum(filter(None, costs))
        self.position[node] = len(self.nodes)
        self.nodes.append(node)
        self.writers[node.store.buffer].append(node)
        self.ranges[node.store.buffer].append((node.store.offset, node.store.end))

    def _copy_producer(self, reader: Stage, slot: int, producer: Node) -> Stage | None:
        load = reader.loads[slot]
        if not isinstance(producer, Stage) or not self._is_worth_copying(producer, load):
            return None
        embedding = _embed(load, producer.store)
        if embedding is None:
            return None
        shape, reader_axes, start, producer_axes = embedding
        reader = reader.remap(shape, reader_axes)
        loads = tuple(view.shifted(start).remap(shape, producer_axes) for view in producer.loads)
        between = View(0, load.dtype, 0, shape, contiguous_strides(shape))
        if not is_loadable((reader.store, between, *loads, *reader.loads), reduced_axes(reader), self.limits):
            return None
        between = between._replace(buffer=self.graph.temporary(between.end))
        self.budget -= 1
        self.emit(collapsed(producer.over(loads, between)))
        return reader.over((*reader.loads[:slot], between, *reader.loads[slot + 1 :]), reader.store)

    def _is_worth_copying(self, producer: Stage, load: View) -> bool:
        price = self.recompute_cost.get(producer)
        if price is None or load.dtype is not producer.store.dtype:
            return False
        if producer.loads and producer.store.buffer in self.graph.live:
            return False
        if load.numel < prod(load.shape) and price > MAX_BROADCAST_COST:
            return False
        latest = (self.writers[view.buffer][-1] for view in producer.loads if view.buffer in self.writers)
        return all(self.position[writer] < self.position[producer] for writer in latest)  # Its inputs are unchanged.

    def _cut(self, reader: Stage, slot: int, writer: Node) -> list[Stage] | None:
        """Cuts `reader` where the piece that `writer` stored begins and ends, if that is a range of one axis."""
        piece = writer.store
        if reader.reduces or writer not in self.recompute_cost or piece.dtype is not reader.loads[slot].dtype:
            return None
        reader = reader.remap(*_split_at_strides(reader.loads[slot], piece.strides))
        load = reader.loads[slot]
        first, last = index_of(piece.offset, load), index_of(piece.end - piece.dtype.size, load)
        if first is None or last is None:
            return None
        partial = [axis for axis in load.moving_axes() if last[axis] - first[axis] + 1 != load.shape[axis]]
        if len(partial) != 1 or first[axis := partial[0]] > last[axis]:
            return None
        bounds = sorted({0, first[axis], last[axis] + 1, load.shape[axis]})
        pieces = []
        for start, stop in pairwise(bounds):
            store, *loads = (view.narrow(axis, start, stop - start) for view in (reader.store, *reader.loads))
            if not is_loadable((store, *loads), reduced_axes(reader), self.limits):
                return None
            pieces.append(collapsed(reader.over(tuple(loads), store)))
        return pieces


def _split_at_strides(view: View, strides: Shape) -> tuple[Shape, AxisMap]:
    """Splits axes of `view` so that it has an axis at each of these strides, wherever the sizes divide."""
    shape: list[int] = []
    axes: list[tuple[int, int]] = []
    for axis, (size, own) in enumerate(zip(view.shape, view.strides, strict=True)):
        for stride in sorted(strides, reverse=True):
            if own < stride < own * size and stride % own == 0 and size % (inner := stride // own) == 0:
                shape.append(size // inner)
                axes.append((axis, inner))
                size = inner
        shape.append(size)
        axes.append((axis, 1))
    return tuple(shape), tuple(axes)


def _embed(load: View, store: View) -> tuple[Shape, AxisMap, Shape, AxisMap] | None:
    """Expresses each element of `load` as an index of `store`, or gives None if it cannot.

    Returns a refinement of the load's shape, the map from it to the load's axes, the index in `store` of the first
    element, and the map from the refinement to the store's axes.
    """
    start = index_of(load.offset, store)
    if start is None:
        return None
    shape, load_axes = _split_at_strides(load, store.strides)
    last = list(start)
    store_axes = []
    candidates = store.moving_axes()
    for size, stride in zip(shape, load.remap(shape, load_axes).strides, strict=True):
        if not stride:
            store_axes.append((0, 0))
            continue
        axis = next((axis for axis in candidates if store.strides[axis] <= stride), None)
        if axis is None or stride % store.strides[axis]:
            return None
        step = stride // store.strides[axis]
        last[axis] += step * (size - 1)
        if last[axis] >= store.shape[axis]:
            return None
        store_axes.append((axis, step))
    return shape, load_axes, start, tuple(store_axes)
