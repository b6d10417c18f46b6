"""Carries pending values through slices, expands and concatenations.

Stages can share a kernel only if they walk the same elements. So a reader of part of a result, or of a broadcast one,
gets a private copy of the producer in its own shape, and a reader of several pieces is cut into one stage per piece.
The originals then usually have no reader left.
"""

from collections import defaultdict
from functools import partial
from itertools import pairwise
from math import prod
from typing import NamedTuple

from npufuse.ir.axes import collapsed, is_loadable, reduced_axes
from npufuse.ir.costs import Costs
from npufuse.ir.kernel import Limits
from npufuse.ir.stage import Graph, Node, Stage
from npufuse.ir.symbols import decide, total
from npufuse.ir.view import View, contiguous_strides, covers, index_of, may_overlap, same_elements
from npufuse.schedule.reindex import embed, split_at_strides

MAX_PIECES = 4  # Each piece repeats its readers' code.
MAX_LOOKBACK = 16  # The latest stores to a buffer, among which a load's writers are sought.
MAX_REWRITES = 64  # For one stage. It also bounds the depth of the recursion.
MAX_NESTING = 3  # Without it, each step of a loop over slices would copy all the steps before it.
MAX_BROADCAST_COST = 14  # A broadcast value is computed again for every element that reads it.


class _RecomputeCost(NamedTuple):
    """What a copy of a stage takes, with the copies of its producers."""

    additions: float  # For one element.
    nbytes: int  # Read from memory.
    nesting: int  # How often it was copied already. A copy that computes some elements twice counts double.


def inline(graph: Graph, limits: Limits, costs: Costs) -> list[Node]:
    inliner = _Inliner(graph, limits, costs)
    for node in graph.nodes:
        inliner.budget, inliner.may_cut = MAX_REWRITES, node.call not in graph.unsplit
        inliner.emit(node)
    return inliner.nodes


class _Inliner:
    def __init__(self, graph: Graph, limits: Limits, costs: Costs) -> None:
        self.graph, self.limits, self.costs = graph, limits, costs
        self.budget, self.may_cut = 0, True
        self.nodes: list[Node] = []
        self.writers: defaultdict[int, list[Node]] = defaultdict(list)  # By buffer, oldest first.
        self.position: dict[Node, int] = {}
        self.recompute_costs: dict[Node, _RecomputeCost] = {}  # For the stages whose value can be computed again.
        self.nestings: dict[Node, int | None] = {}  # What a copy of each would have, or None if a copy does not pay.
        self.stored = set(graph.live)  # The buffers that are written out, whatever is copied.
        self.loads: defaultdict[int, list[View]] = defaultdict(list)  # By buffer, less the repeats. Likewise:
        self.stores: defaultdict[int, list[View]] = defaultdict(list)
        self.reduced: set[int] = set()  # A reduction reads them. It is never cut, and other readers may join it.
        for node in graph.nodes:
            _note(self.stores[node.store.buffer], node.store)
            for load in node.loads:
                if load.buffer in self.stores:
                    _note(self.loads[load.buffer], load)
                    if load.reach or not isinstance(node, Stage):
                        self.stored.add(load.buffer)
                    elif node.reduces:
                        self.reduced.add(load.buffer)
        self.volumes = {buffer: (_numel(self.loads[buffer]), _numel(views)) for buffer, views in self.stores.items()}

    def emit(self, node: Node, nesting: int = 0) -> None:
        slot = 0
        while isinstance(node, Stage) and slot < len(node.loads) and self.budget > 0:
            load = node.loads[slot]
            writers = [] if load.reach else self._writers_of(load)
            if not writers or (load.numel == prod(load.shape) and same_elements(writers[0].store, load)):
                slot += 1
            elif rewired := self._copy_producer(node, slot, writers[0]):
                node = rewired  # Look at this load again: the copy may have been cut into pieces.
            elif self.may_cut and len(writers) <= MAX_PIECES and (pieces := self._cut(node, slot, writers[0])):
                self.budget -= len(pieces)
                for piece in pieces:
                    self.emit(piece, nesting)
                return
            else:
                slot += 1
        self._append(node, nesting)

    def _writers_of(self, load: View) -> list[Node]:
        """The nodes whose results a load may see, newest first. It stops once there are too many to be of use."""
        found: list[Node] = []
        for writer in self.writers.get(load.buffer, [])[: -MAX_LOOKBACK - 1 : -1]:
            if may_overlap(writer.store, load):
                found.append(writer)
                if len(found) > MAX_PIECES or covers(writer.store, load):
                    break
        return found

    def _append(self, node: Node, nesting: int) -> None:
        if isinstance(node, Stage) and not node.reduces and (price := self._recompute_cost(node, nesting)):
            self.recompute_costs[node] = price
        self.position[node] = len(self.nodes)
        self.nodes.append(node)
        self.writers[node.store.buffer].append(node)

    def _recompute_cost(self, stage: Stage, nesting: int) -> _RecomputeCost | None:
        additions, nbytes = self.costs.additions(stage.body), 0
        for load in stage.loads:
            source = self.writers[load.buffer][-1] if load.buffer in self.writers else None
            if isinstance(source, Stage) and source not in self.recompute_costs:
                return None  # What follows from a reduction belongs in the reduction's kernel.
            if source and self._nesting_of_copy(source) is not None:
                price = self.recompute_costs[source]
                additions, nesting = additions + price.additions, max(nesting, price.nesting)
                nbytes += price.nbytes * load.numel // source.store.numel
            else:
                nbytes += load.traffic
        return _RecomputeCost(additions, nbytes, nesting)

    def _nesting_of_copy(self, producer: Node) -> int | None:
        if producer not in self.nestings:
            price, store, nesting = self.recompute_costs.get(producer), producer.store, None
            if price and not (producer.loads and store.buffer in self.stored):
                read, written = self.volumes.get(store.buffer, (1, 1))
                sizes = read, written, store.numel, store.traffic, price.nbytes
                weight = 1 if read == written else decide(partial(_weigh_copy, self.costs, price.additions), *sizes)
                nesting = price.nesting + weight if weight and price.nesting + weight <= MAX_NESTING else None
            self.nestings[producer] = nesting
        return self.nestings[producer]

    def _copy_producer(self, reader: Stage, slot: int, producer: Node) -> Stage | None:
        load, nesting = reader.loads[slot], self._nesting_of_copy(producer)
        if nesting is None or not self._may_copy(producer, load) or not (embedding := embed(load, producer.store)):
            return None
        assert isinstance(producer, Stage)
        shape, reader_axes, start, producer_axes = embedding
        reader = reader.remap(shape, reader_axes)
        loads = tuple(view.shifted(start).remap(shape, producer_axes) for view in producer.loads)
        between = View(0, load.dtype, 0, shape, contiguous_strides(shape))
        if not is_loadable((reader.store, between, *loads, *reader.loads), reduced_axes(reader), self.limits):
            return None
        between = between._replace(buffer=self.graph.temporary(between.end))
        self.budget -= 1
        self.emit(collapsed(producer.over(loads, between)), nesting)
        return reader.over((*reader.loads[:slot], between, *reader.loads[slot + 1 :]), reader.store)

    def _may_copy(self, producer: Node, load: View) -> bool:
        if load.dtype is not producer.store.dtype:
            return False
        if self.recompute_costs[producer].additions > MAX_BROADCAST_COST and load.numel < prod(load.shape):
            return False
        latest = (self.writers[view.buffer][-1] for view in producer.loads if view.buffer in self.writers)
        return all(self.position[writer] < self.position[producer] for writer in latest)  # Its inputs are unchanged.

    def _cut(self, reader: Stage, slot: int, writer: Node) -> list[Stage] | None:
        """Cuts `reader` where the piece that `writer` stored begins and ends, if that is a range of one axis."""
        piece = writer.store
        if reader.reduces or piece.buffer in self.reduced:
            return None
        if writer not in self.recompute_costs or piece.dtype is not reader.loads[slot].dtype:
            return None
        reader = reader.remap(*split_at_strides(reader.loads[slot], piece.strides))
        load = reader.loads[slot]
        first, last = index_of(piece.offset, load), index_of(piece.end - piece.dtype.size, load)
        if first is None or last is None:
            return None
        partial_axes = [axis for axis in load.moving_axes() if last[axis] - first[axis] + 1 != load.shape[axis]]
        if len(partial_axes) != 1 or first[axis := partial_axes[0]] > last[axis]:
            return None
        pieces = []
        for start, stop in pairwise((0, first[axis], last[axis] + 1, load.shape[axis])):
            if start < stop:
                store, *loads = (view.narrow(axis, start, stop - start) for view in (reader.store, *reader.loads))
                if not is_loadable((store, *loads), reduced_axes(reader), self.limits):
                    return None
                pieces.append(collapsed(reader.over(tuple(loads), store)))
        return pieces


def _note(views: list[View], view: View) -> None:
    if not any(same_elements(view, other) for other in views[: -MAX_PIECES - 1 : -1]):
        views.append(view)


def _numel(views: list[View]) -> int:
    return total([view.numel for view in views])


def _weigh_copy(costs: Costs, additions: float, read: int, written: int, numel: int, own: int, inputs: int) -> int:
    """1 if the readers share few elements, 2 if copies pay although they share more, and 0 if copies do not pay."""
    times = read / written
    if times <= 1.25:
        return 1
    kept, copied = inputs + own * (1 + times), inputs * times
    is_faster = additions * numel * times * costs.addition <= kept * costs.byte
    return 2 if copied <= kept and is_faster else 0
