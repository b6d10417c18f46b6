"""Turns a sequence of stages into as few kernels as a backend allows. Nothing here imports torch."""

from npufuse.ir.kernel import Limits
from npufuse.ir.stage import Graph, Vendor
from npufuse.schedule.assemble import KernelCall, assemble
from npufuse.schedule.dependencies import find_tasks
from npufuse.schedule.epilogue import reuse_product_buffers
from npufuse.schedule.inline import inline
from npufuse.schedule.partition import partition

__all__ = ["KernelCall", "schedule"]


def schedule(graph: Graph, limits: Limits) -> list[KernelCall | Vendor]:
    """Steps that leave in the live buffers what the graph's nodes would. Adds its temporaries to `graph.fresh`."""
    tasks = find_tasks(inline(graph, limits), graph.live)
    groups = partition(tasks, limits)
    reuse_product_buffers(groups, graph)
    steps: list[KernelCall | Vendor] = []
    for group in groups:
        node = next(iter(group.members.values()))
        steps.append(node if isinstance(node, Vendor) else assemble(group, graph.names))
    return steps
