"""Computes a matrix product transposed, where its only use is to be transposed by a copy.

That is how an NPU gets each linear layer's weight gradient, and the copy moves twice the weight's bytes.
"""

from collections import defaultdict
from collections.abc import Collection

from npufuse.ir.stage import Graph, Node, Stage, Vendor
from npufuse.ir.view import View, contiguous_strides


def transpose_products(graph: Graph, unwritten: Collection[int]) -> Graph:
    """`unwritten` has the buffers that hold nothing before the graph's nodes run."""
    users: defaultdict[int, list[int]] = defaultdict(list)
    for position, node in enumerate(graph.nodes):
        for view in (node.store, *node.loads):
            users[view.buffer].append(position)
    nodes: list[Node | None] = list(graph.nodes)
    for position, product in enumerate(graph.nodes):
        buffer = product.store.buffer
        is_plain = isinstance(product, Vendor) and product.is_product and len(product.loads) == 2
        if not is_plain or buffer in graph.live or buffer not in unwritten or len(users[buffer]) != 2:
            continue
        reader = users[buffer][1]
        target = _transposed_copy(graph.nodes[reader], product.store)
        # The target is now written earlier, so nothing in between may use it.
        if target and not any(position <= other < reader for other in users[target.buffer]):
            left, right = product.loads
            nodes[position], nodes[reader] = product.over((_transposed(right), _transposed(left)), target), None
    return graph._replace(nodes=[node for node in nodes if node])


def _transposed_copy(node: Node, matrix: View) -> View | None:
    """The row-major matrix that the node fills with the transpose of `matrix`, if that is all that it does."""
    is_copy = isinstance(node, Stage) and [instr.prim for instr in node.body] == ["load"]
    if not is_copy or not len(node.store.shape) == len(matrix.shape) == 2:
        return None
    for source, target in ((*node.loads, node.store), map(_transposed, (*node.loads, node.store))):
        if source == _transposed(matrix) and target.strides == contiguous_strides(target.shape):
            return target
    return None


def _transposed(view: View) -> View:
    return view._replace(shape=view.shape[::-1], strides=view.strides[::-1])
