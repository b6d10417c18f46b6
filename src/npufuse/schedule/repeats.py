"""Fuses a subgraph once where a graph has many independent copies of it, as an optimizer's step has."""

from collections import Counter
from collections.abc import Collection, Hashable
from itertools import groupby
from typing import NamedTuple

from npufuse.ir.stage import Graph, Node, Stage
from npufuse.ir.view import IOTA
from npufuse.schedule.steps import Step
from npufuse.schedule.window import FusedSteps, Target, fuse

MIN_NODES = 256  # A smaller graph is quickly fused whole.
MIN_COPIES = 16  # Fewer may gain from sharing a kernel that reads their common inputs once.


class _Subgraph(NamedTuple):
    nodes: list[Node]
    # These are listed in the order of their first use, so that they pair off with those of a copy.
    buffers: list[int]
    scalars: list[int]
    calls: list[int]
    structure: int  # It numbers all that decides how it is fused, but for the sizes.
    sizes: Hashable


def find_broadcasts(graph: Graph) -> list[int]:
    """The calls that hand one pending result to many members, as the scaling of clipped gradients does.

    Such a result would link all the copies. They are independent again in a window that starts at that call.
    """
    calls: list[int] = []
    written: set[int] = set()
    for call, run in groupby(graph.nodes, key=lambda node: node.call) if len(graph.nodes) >= MIN_NODES else ():
        nodes = list(run)
        if len(nodes) >= MIN_COPIES:
            pairs = {
                (load.buffer, node.store.buffer) for node in nodes for load in node.loads if load.buffer in written
            }
            if max(Counter([buffer for buffer, _ in pairs]).values(), default=0) >= MIN_COPIES:
                calls.append(call)
                written.clear()
        written.update([node.store.buffer for node in nodes])
    return calls


def fuse_repeats(graph: Graph, unwritten: Collection[int], target: Target) -> FusedSteps:
    """As `window.fuse`."""
    components = _components(graph) if len(graph.nodes) >= MIN_NODES else []
    if len(components) < MIN_COPIES:
        return fuse(graph, unwritten, target)
    structures: dict[Hashable, int] = {}
    components = [nodes for nodes in components if all(type(node) is Stage for node in nodes)]
    subgraphs = [_describe(nodes, graph, unwritten, structures) for nodes in components]
    counts = Counter([subgraph.structure for subgraph in subgraphs])
    repeated = [subgraph for subgraph in subgraphs if counts[subgraph.structure] >= MIN_COPIES]
    taken = {node for subgraph in repeated for node in subgraph.nodes}
    rest = [node for node in graph.nodes if node not in taken]

    whole = fuse(graph._replace(nodes=rest), unwritten, target) if rest else FusedSteps([], [])
    known: dict[Hashable, tuple[_Subgraph, FusedSteps, list[int]]] = {}
    for subgraph in repeated:
        if found := known.get((subgraph.structure, subgraph.sizes)):
            fused = _copy(*found, subgraph, graph)
        else:
            before, live = len(graph.fresh), graph.live.intersection(subgraph.buffers)
            fused = fuse(graph._replace(nodes=subgraph.nodes, live=live), unwritten, target)
            temporaries = [-1 - count for count in range(before, len(graph.fresh))]
            known[subgraph.structure, subgraph.sizes] = subgraph, fused, temporaries
        first = len(whole.steps)
        whole.steps.extend(fused.steps)
        whole.prerequisites.extend([{first + step for step in steps} for steps in fused.prerequisites])
    return whole


def _components(graph: Graph) -> list[list[Node]]:
    """The sets of nodes that written buffers link. A call that may be left to PyTorch stays whole."""
    parents = {node.store.buffer: node.store.buffer for node in graph.nodes}

    def root(buffer: int) -> int:
        while parents[buffer] != buffer:
            parents[buffer] = parents[parents[buffer]]
            buffer = parents[buffer]
        return buffer

    for node in graph.nodes:
        own, unfused = root(node.store.buffer), graph.unfused.get(node.call)
        for view in (*node.loads, unfused.store) if unfused else node.loads:
            if view.buffer in parents:
                parents[root(view.buffer)] = own
    components: dict[int, list[Node]] = {}
    for node in graph.nodes:
        components.setdefault(root(node.store.buffer), []).append(node)
    return list(components.values())


def _describe(stages: list, graph: Graph, unwritten: Collection[int], structures: dict[Hashable, int]) -> _Subgraph:
    buffers, scalars, calls = {IOTA: 0}, dict[int, int](), dict[int, int]()
    structure: list[Hashable] = []
    sizes: list[Hashable] = []
    for stage in stages:
        structure += stage.body, calls.setdefault(stage.call, len(calls)), len(stage.loads)
        structure += [scalars.setdefault(scalar, len(scalars)) for scalar in stage.scalars]
        for view in (stage.store, *stage.loads):
            structure += buffers.setdefault(view.buffer, len(buffers)), view.dtype
            sizes.append(view[2:])
    structure += [(graph.names[call], call in graph.unfused, call in graph.unsplit) for call in calls]
    structure += [(buffer in graph.live, buffer in unwritten) for buffer in buffers]
    sizes += map(graph.fresh.get, buffers)
    number = structures.setdefault(tuple(structure), len(structures))
    return _Subgraph(stages, list(buffers), list(scalars), list(calls), number, tuple(sizes))


def _copy(
    original: _Subgraph, fused: FusedSteps, temporaries: list[int], subgraph: _Subgraph, graph: Graph
) -> FusedSteps:
    buffers = dict(zip(original.buffers, subgraph.buffers, strict=True))
    buffers |= {buffer: graph.temporary(graph.fresh[buffer]) for buffer in temporaries}
    scalars = dict(zip(original.scalars, subgraph.scalars, strict=True))
    calls = dict(zip(original.calls, subgraph.calls, strict=True))
    steps = [
        step.renumbered(buffers, scalars, calls) if step.kernel else Step.of(graph.unfused[calls[step.calls[0]]])
        for step in fused.steps
    ]
    return FusedSteps(steps, fused.prerequisites)
