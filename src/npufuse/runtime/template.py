"""What planning needs of a signature, split into a structure that holds no sizes and the sizes themselves."""

from collections.abc import Hashable, Iterator
from functools import lru_cache
from itertools import islice
from math import ceil, prod
from typing import Any, NamedTuple

from npufuse.ir.stage import Node, Stage, Vendor
from npufuse.ir.view import View
from npufuse.lowering.signature import MAX_SIGNATURES, Signature
from npufuse.runtime.unfused import unfused_node
from npufuse.schedule.loops import CallPattern

SHORT_ROW = 8


class CallTemplate(NamedTuple):
    name: str
    number_count: int
    scalar_count: int  # With those that follow from the shapes.
    buffers: tuple[int, ...]  # Those that the call's slots stand for.
    temporaries: dict[int, int]  # The size in bytes of each other buffer.
    nodes: list[Node]
    unfused: Vendor | None

    def resized(self, sizes: Iterator[Any], run: Any) -> "CallTemplate":
        """The same with other sizes, in the order of `CallInfo.sizes`, and another function in the unfused node."""

        def view(old: View) -> View:
            offset, reach, rank = next(sizes), next(sizes), len(old.shape)
            return View(old.buffer, old.dtype, offset, tuple(islice(sizes, rank)), tuple(islice(sizes, rank)), reach)

        def node(old: Any) -> Any:
            store, *loads = map(view, (old.store, *old.loads))
            return old.over(tuple(loads), store)

        temporaries = {buffer: next(sizes) for buffer in self.temporaries}
        nodes, unfused = list(map(node, self.nodes)), self.unfused and node(self.unfused)
        if unfused:
            unfused.run = run
        return self._replace(temporaries=temporaries, nodes=nodes, unfused=unfused)


class CallInfo(NamedTuple):
    template: CallTemplate
    pattern: CallPattern  # Its structure is one object for all templates that differ only in their sizes.
    sizes: list[int]
    constants: list[float]  # The launch scalars that follow from the shapes.
    kernels: int  # How many of PyTorch's kernels the call stands for.
    additions: float  # The arithmetic of PyTorch's kernel.
    short_rows: int  # PyTorch's loops start anew for each of these, where ours run along another axis.


@lru_cache(maxsize=MAX_SIGNATURES)
def info_of(signature: Signature, may_leave: bool) -> CallInfo:
    """`may_leave` says whether the call may be left to PyTorch's own kernel."""
    trace, count, costs = signature.trace, signature.number_count, signature.device.backend.costs
    buffers = tuple([view.buffer for view in signature.views])
    others = sorted({node.store.buffer for node in trace.nodes}.difference(buffers))
    temporaries = {buffer: trace.arrays[buffer].view.end for buffer in others}
    unfused = unfused_node(signature) if may_leave else None
    template = CallTemplate(signature.name, count, len(trace.scalars), buffers, temporaries, trace.nodes, unfused)

    structure: list[Hashable] = [*template[:4], tuple(temporaries)]
    sizes = list(temporaries.values())
    for node in [*trace.nodes, *filter(None, [unfused])]:
        structure += node.body if isinstance(node, Stage) else node is unfused or node.run, node.scalars
        for buffer, dtype, offset, shape, strides, reach in (node.store, *node.loads):
            structure += buffer, dtype, len(shape)
            sizes += offset, reach, *shape, *strides
    stages = [node for node in trace.nodes if isinstance(node, Stage)]
    bodies = {id(stage.body): stage.body for stage in stages}  # The members of a foreach call share theirs.
    prices = {key: costs.additions(body) for key, body in bodies.items()}
    additions = sum([prod(stage.shape) * prices[id(stage.body)] for stage in stages])
    if stages and signature.name in costs.eager_additions:
        additions = costs.eager_additions[signature.name] * max([prod(stage.shape) for stage in stages])
    elif signature.name in costs.faster_alone:
        additions *= costs.alone_speedup
    for stage in stages[:1]:
        for axis in stage.store.moving_axes()[-1:] if not stage.reduces else ():
            additions += prod(stage.shape) * costs.transposing([load.strides[axis] for load in stage.loads])
    short_rows = sum([prod(stage.shape[:-1]) for stage in stages if stage.shape[1:] and stage.shape[-1] < SHORT_ROW])
    kernels = ceil(len(signature.stores) / costs.foreach_members) if signature.is_pointwise else 1
    is_elementwise = len(stages) == len(trace.nodes) and not any(stage.reduces for stage in stages)
    writes_slices = len({stage.store.buffer for stage in stages}) < len(stages)
    pattern = CallPattern(_token(tuple(structure)), not stages, is_elementwise, writes_slices)
    return CallInfo(template, pattern, sizes, trace.scalars[count:], kernels, additions, short_rows)


@lru_cache(maxsize=MAX_SIGNATURES)
def _token(_structure: Hashable) -> object:
    return object()
