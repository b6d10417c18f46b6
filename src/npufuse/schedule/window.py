"""Fuses a run of consecutive calls, with no regard to memory."""

from collections import Counter
from collections.abc import Collection, Iterator
from itertools import groupby
from typing import NamedTuple

from npufuse.ir.costs import Costs
from npufuse.ir.cube import CubeLimits
from npufuse.ir.kernel import Limits
from npufuse.ir.stage import Graph, Node, Stage, Vendor
from npufuse.ir.symbols import total
from npufuse.ir.view import View, same_elements
from npufuse.schedule.assemble import KernelCall, assemble
from npufuse.schedule.cube import pair
from npufuse.schedule.dependencies import Task, find_tasks
from npufuse.schedule.epilogue import reuse_product_buffers
from npufuse.schedule.group import Group
from npufuse.schedule.inline import inline
from npufuse.schedule.lanes import lengthen_lanes
from npufuse.schedule.partition import partition
from npufuse.schedule.steps import Step, Work, additions, places_of, traffic, views_of
from npufuse.schedule.transposed_products import transpose_products


class Target(NamedTuple):
    """What the scheduler knows of a backend."""

    limits: Limits
    costs: Costs
    cube: CubeLimits | None = None  # Set if a product and the kernel after it may be one launch.


class FusedSteps(NamedTuple):
    steps: list[Step]
    prerequisites: list[set[int]]  # For each step, the positions of those that it must follow.


def fuse(graph: Graph, unwritten: Collection[int], target: Target) -> FusedSteps:
    """`unwritten` has the fresh buffers that no earlier window has used."""
    if target.limits.transposes_products:
        graph = transpose_products(graph, unwritten)
    while True:
        nodes = inline(graph, target.limits, target.costs)
        fused = _fuse(nodes, graph, unwritten, target)
        if nodes != graph.nodes and _traffic(fused) > _eager_traffic(graph.nodes):
            plain = _fuse(graph.nodes, graph, unwritten, target)
            fused = plain if _traffic(plain) < _traffic(fused) else fused
        slow = _slow_calls(fused.steps, graph, target.costs)
        if not slow:
            return fused
        by_call = groupby(graph.nodes, key=lambda node: node.call)
        graph = graph._replace(
            nodes=[n for call, own in by_call for n in ([graph.unfused[call]] if call in slow else own)]
        )


def _fuse(nodes: list[Node], graph: Graph, unwritten: Collection[int], target: Target) -> FusedSteps:
    groups = partition(find_tasks(nodes, graph.live), target.limits)
    in_place = reuse_product_buffers(groups, graph, unwritten)
    works = list(_works(groups, in_place, graph, target))
    fused = FusedSteps([], [])
    launch_of: dict[Task, int] = {}
    for step, tasks in _steps(works, graph, target.cube):
        launch_of.update(dict.fromkeys(tasks, len(fused.steps)))
        fused.prerequisites.append(
            {launch_of[other] for task in tasks for other in task.prerequisites} - {len(fused.steps)}
        )
        fused.steps.append(step)
    return fused


def _works(
    groups: list[Group], in_place: set[Group], graph: Graph, target: Target
) -> Iterator[tuple[Work, list[Task]]]:
    """A call that shares no kernel with another is PyTorch's, which needs no build, unless ours is known to win."""

    def lone_call(group: Group) -> int | None:
        calls = {task.node.call if task.node in originals else None for task in group.members}
        return calls.pop() if len(calls) == 1 and group not in in_place else None

    originals = set(graph.nodes)
    counts = Counter([node.call for node in graph.nodes])
    for call, run in groupby(groups, key=lone_call):
        own = list(run)
        tasks = [task for group in own for task in group.members]
        if call in graph.unfused and len(tasks) == counts[call] and graph.names[call] not in target.costs.faster_alone:
            yield graph.unfused[call], tasks
            continue
        for group in own:
            node = next(iter(group.members.values()))
            work = node if isinstance(node, Vendor) else lengthen_lanes(assemble(group, graph.names), target.limits)
            yield work, list(group.members)


def _steps(
    works: list[tuple[Work, list[Task]]], graph: Graph, cube: CubeLimits | None
) -> Iterator[tuple[Step, list[Task]]]:
    last_uses = {view.buffer: at for at, (work, _) in enumerate(works) for view in views_of(work)} if cube else {}
    at = 0
    while at < len(works):
        (work, tasks), (following, more) = works[at], works[min(at + 1, len(works) - 1)]
        step = Step.of(work)
        if cube and isinstance(work, Vendor) and work.is_product and isinstance(following, KernelCall):
            keep = work.store.buffer in graph.live or last_uses[work.store.buffer] > at + 1
            if call := pair(work, following, cube, keep):
                step = Step((work, following), call.kernel, (call.geometry,), places_of(call.views), call.scalars)
                tasks = tasks + more
        at += len(step.parts)
        yield step, tasks


def _traffic(fused: FusedSteps) -> int:
    return total([traffic(work) for step in fused.steps for work in step.parts])


def _eager_traffic(nodes: list[Node]) -> int:
    """The least that eager moves: each call reads its arguments once and writes its results."""
    passes = []
    for _, own in groupby(nodes, key=lambda node: node.call):
        seen: dict[int, View] = {}
        for node in own:
            for view in node.loads:
                if view.buffer >= 0 and not (view.buffer in seen and same_elements(seen[view.buffer], view)):
                    passes.append(view.traffic)
                seen[view.buffer] = view
            passes.append(node.store.traffic if node.store.buffer >= 0 else 0)
            seen[node.store.buffer] = node.store
    return total(passes)


def _slow_calls(steps: list[Step], graph: Graph, costs: Costs) -> set[int]:
    """From each kernel whose arithmetic takes longer than the vendor's ops would, the call that has most of it."""
    if not (costs.vendor_is_memory_bound and graph.unfused):
        return set()
    nodes = {call: list(own) for call, own in groupby(graph.nodes, key=lambda node: node.call)}

    def arithmetic(call: int) -> float:
        return sum([costs.additions(node.body) for node in nodes[call] if isinstance(node, Stage)])

    slow = set()
    for work in [step.parts[0] for step in steps]:
        if isinstance(work, KernelCall) and (
            choices := [call for call in work.calls if call in graph.unfused and isinstance(nodes[call][0], Stage)]
        ):
            eager = sum([costs.eager_op + costs.byte * _eager_traffic(nodes[call]) for call in work.calls])
            if costs.launch + costs.addition * additions(work, costs) > eager:
                slow.add(max(choices, key=arithmetic))
    return slow
