"""Which calls can be repeated cheaply and with the same bits, and the signatures that repeat them."""

from copy import copy
from functools import lru_cache
from typing import NamedTuple

from npufuse.backends.interpreter import TORCH_DTYPES
from npufuse.ir.prims import Kind, of_kind
from npufuse.ir.stage import Node, Stage
from npufuse.ir.view import IOTA, View
from npufuse.lowering import foreach
from npufuse.lowering.infer import is_dense
from npufuse.lowering.signature import MAX_SIGNATURES, Output, Signature, Use

# PyTorch's kernels give other last bits than ours for these.
_APPROXIMATE = of_kind(Kind.ELEMENTARY) | {"fma", "div", "sqrt"}


class Recomputation(NamedTuple):
    """How to compute a call's main result again. The positions count into `first.views`."""

    first: Signature  # The call itself, but storing its reductions. Summing again could give other bits.
    result: int
    reads: tuple[int, ...]
    again: Signature  # It reads `reads`, stores a new result, and does nothing else.

    @property
    def is_exact(self) -> bool:
        """Whether `again` also has the bits of PyTorch's kernel."""
        stages = [node for node in self.again.trace.nodes if isinstance(node, Stage)]
        return _APPROXIMATE.isdisjoint([instr.prim for stage in stages for instr in stage.body])


@lru_cache(maxsize=MAX_SIGNATURES)
def recomputation_of(signature: Signature) -> Recomputation | None:
    """None for a vendor's op, a reduction, an indexed load, and a call that writes only a part of its target."""
    if signature.recomputation is not None:
        return signature.recomputation
    views, inputs, trace = signature.views, len(signature.uses), signature.trace
    is_in_place, is_foreach = len(views) == inputs, signature.name.startswith(foreach.PREFIX)
    if signature.index_checks or (is_in_place and len(signature.written) != 1) or is_foreach:
        return None
    position = signature.written[0] if is_in_place else inputs
    result = views[position]
    if not is_dense(result.shape, result.strides):
        return None

    nodes: list[Node] = []
    wanted, reductions = {result.buffer}, set()
    for node in reversed(trace.nodes):
        if node.store.buffer in wanted:
            if not isinstance(node, Stage) or any(instr.prim == "take" for instr in node.body):
                return None
            if node.reduces:
                reductions.add(node.store.buffer)
            else:
                nodes.insert(0, node)
                wanted.update([load.buffer for load in node.loads])
    if result.buffer in reductions or (is_in_place and (reductions or len(nodes) != 1)):
        return None
    read = {load.buffer for node in nodes for load in node.loads} - {IOTA}
    if is_in_place:
        result = result._replace(buffer=len(trace.arrays))
        nodes = [nodes[0].over(nodes[0].loads, nodes[0].store._replace(buffer=result.buffer))]
    read -= {node.store.buffer for node in nodes}

    first = signature
    if extra := [trace.arrays[buffer].view for buffer in sorted(read - {view.buffer for view in views})]:
        first = copy(signature)
        first.views, first.stores = views + extra, signature.stores + extra
    reads = tuple([at for at, view in enumerate(first.views) if view.buffer in read])
    again = with_nodes(signature, nodes, [first.views[at] for at in reads], result)
    found = Recomputation(first, position, reads, again)
    if extra:
        first.recomputation = found
    return found


def with_nodes(signature: Signature, nodes: list[Node], reads: list[View], result: View) -> Signature:
    """A call with the signature's numbers that runs these nodes. Repeating that is the same call again."""
    again = copy(signature)
    again.trace = copy(signature.trace)
    again.trace.nodes, again.node_count = nodes, len(nodes)
    again.uses = [Use(at, view.dtype.size, view.end, False, view) for at, view in enumerate(reads)]
    allocate = signature.device.allocator(result.shape, result.strides, TORCH_DTYPES[result.dtype])
    again.outputs = [Output(allocate, result.end, result)]
    again.views, again.stores, again.written, again.overlap_checks = [*reads, result], [result], [], []
    again.traffic = 0  # Eager would not have done this work.
    again.recomputation = Recomputation(again, len(reads), tuple(range(len(reads))), again)
    return again
