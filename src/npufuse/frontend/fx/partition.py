"""Chooses what the forward pass keeps for the backward pass, and what that computes again.

It is a minimum cut. Keeping a result costs its bytes, and recomputing it a small share of what its calls move.
"""

from collections.abc import Iterator
from math import prod
from operator import getitem
from typing import Any

import networkx  # type: ignore[import-untyped]
import torch
from torch.fx import Graph, Node

from npufuse.frontend.fx.nodes import (
    CHECKPOINT,
    IS_BACKWARD,
    IS_ONLY_SAVED,
    NOT_KEPT,
    Aliases,
    draws,
    example,
    is_norm,
    is_number,
    is_tensor,
    is_view,
    nodes_in,
    subgraph,
    written,
)
from npufuse.frontend.fx.recording import route_of
from npufuse.frontend.fx.steps import mapped
from npufuse.frontend.mode.fusable import Fusable
from npufuse.lowering.options import Options
from npufuse.lowering.recomputation import recomputation_of
from npufuse.refusal import Refused
from npufuse.torch_private import OpOverload, plain_kernels, reinterpret
from npufuse.torch_private.tracing import typical

aten: Any = torch.ops.aten

CALL_BYTES = 4096  # Repeating a call costs as much as keeping this many bytes,
TRAFFIC_SHARE = 64  # and one more for each so many bytes of its largest operand.
MAX_COPIED_BYTES = 256 << 10  # Of a tensor that the caller can change, when a recomputation reads it.


class Partition:
    """`saved` is what the backward pass takes from the forward pass."""

    def __init__(
        self, graph: Graph, outputs: list[Node], gradients: list[Node], parameters: set[Node], options: Options
    ):
        """It may add copies to the forward pass. `parameters` are the inputs that an optimizer may update."""
        self._aliases = aliases = Aliases(graph)
        self._positions = {node: at for at, node in enumerate(graph.nodes)}
        self._options, self._parameters, self._outputs = options, parameters, {aliases.owner[x] for x in outputs}
        calls = [node for node in graph.nodes if node.meta.get(IS_BACKWARD)]
        sources = [x for node in calls for x in node.all_input_nodes] + gradients
        self._wanted = {aliases.owner[x]: None for x in sources if is_tensor(x) and not x.meta.get(IS_BACKWARD)}
        # The gradient of `max` and its kin goes where the input equals the result. If only one of the two passes were
        # fused, a recomputed input could differ in its last bit, and nothing would be equal.
        self._compared = {
            aliases.owner[_uncast(x)] for call in calls if call.target is aten.eq.Tensor for x in _reads(call)
        }
        self._recipes = self._cut()
        self._copy_sources(graph)

        self.saved: list[Node] = []
        self._backward: list[Node] = []
        self._done: set[Node] = set()
        for node in calls:
            self._provide([x for x in node.all_input_nodes if not x.meta.get(IS_BACKWARD)])
            self._backward.append(node)
        self._provide([x for x in gradients if not x.meta.get(IS_BACKWARD)])
        for owner in filter(is_tensor, {*self._wanted, *self.saved}):
            if not self._is_visible(owner):
                owner.meta[NOT_KEPT] = (owner in self._wanted) - (owner not in self._recipes)
                owner.meta[IS_ONLY_SAVED] = not aliases.writers[owner]

    def backward_graph(self, inputs: list[Node], gradients: list[Node]) -> Graph:
        """It changes the joint graph, so take the forward one first."""
        for call in [call for call in self._backward if is_norm(call) and not call.meta.get(IS_BACKWARD)]:
            call.args = (*call.args[:3], None, None, *call.args[5:])
        return subgraph(inputs, self._backward, gradients)

    def _cut(self) -> dict[Node, list[Node]]:
        """The results to recompute, each with its calls. In the flow, a result is an edge from `made` to `kept`."""
        flow, recipes, owners = networkx.DiGraph(), {}, list(self._wanted)
        flow.add_nodes_from(["forward", "backward"])
        flow.add_edges_from([((owner, "kept"), "backward") for owner in owners if not self._is_visible(owner)])
        for owner in owners:
            if owner in recipes or self._is_visible(owner):
                continue
            recipes[owner] = calls = self._recipe(owner)
            flow.add_edge((owner, "made"), (owner, "kept"), capacity=_bytes(owner))
            flow.add_edge("forward", (owner, "made"), **{"capacity": sum(map(_cost, calls))} if calls else {})
            for call, read in [(each, x) for each in calls for x in _reads(each) if is_tensor(x)]:
                if self._needs_copy(read, call):
                    flow.add_edge("forward", (read, "copied"), capacity=_bytes(read) + CALL_BYTES)
                    flow.add_edge((read, "copied"), (owner, "made"))
                elif (source := self._aliases.owner[read]) is not owner and not self._is_visible(source):
                    flow.add_edge((source, "kept"), (owner, "made"))
                    owners.append(source)
        _, (_, backward) = networkx.minimum_cut(flow, "forward", "backward")
        return {owner: calls for owner, calls in recipes.items() if (owner, "made") in backward}

    def _recipe(self, owner: Node) -> list[Node]:
        """The calls that made and updated a result, or none if running them again would not give it cheaply."""
        owners, writers = self._aliases.owner, self._aliases.writers
        calls = [nodes_in(owner.args)[0] if owner.target is getitem else owner, *writers[owner]]
        for call in calls:
            if call.meta.get(IS_BACKWARD) or not self._may_repeat(call, owner):
                return []
            if any(owners[x] is not owner for x in written(call) if x in _reads(call)):
                return []
            changes = [change for x in _reads(call) if owners[x] is not owner for change in writers[owners[x]]]
            if any(self._positions[change] > self._positions[call] for change in changes):
                return []
        return [] if owner in self._compared else calls

    def _may_repeat(self, call: Node, owner: Node) -> bool:
        if not isinstance(op := call.target, OpOverload):
            return False
        if not (checkpoint := call.meta.get(CHECKPOINT)):
            return self._options.recompute and _is_cheap(call, op, self._options)
        leaves = any(user.meta.get(CHECKPOINT) is not checkpoint for user in _forward_users(owner))
        return op.namespace == "aten" and not draws(call) and not leaves

    def _is_visible(self, owner: Node) -> bool:
        """Whether the caller holds it, and may change it between the passes."""
        return owner.op != "call_function" or owner in self._outputs

    def _needs_copy(self, read: Node, call: Node) -> bool:
        """Eager keeps its own results, so a later change of their sources does not reach the gradients. Only a large
        tensor that is held anyway is trusted to its version counter, as is whatever a checkpoint reads."""
        owner = self._aliases.owner[read]
        if not self._is_visible(owner) or owner.op == "get_attr" or call.meta.get(CHECKPOINT):
            return False
        is_held = owner in self._outputs or (owner in self._wanted and owner not in self._parameters)
        return not (is_held and _bytes(owner) > MAX_COPIED_BYTES)

    def _copy_sources(self, graph: Graph) -> None:
        copies: dict[Node, Node] = {}
        for call in sorted(
            {call for calls in self._recipes.values() for call in calls}, key=self._positions.__getitem__
        ):
            for read in [x for x in _reads(call) if is_tensor(x) and self._needs_copy(x, call)]:
                if read not in copies:
                    with graph.inserting_before(call):
                        copies[read] = copy = graph.call_function(aten.clone.default, (read,))
                    copy.meta["val"], self._aliases.owner[copy] = example(read), copy
                call.replace_input_with(read, copies[read])

    def _provide(self, nodes: list[Node]) -> None:
        """Saves these nodes of the forward pass, or adds what computes them, as late as it can be."""
        calls = []
        for node in nodes:
            if node not in self._done and node.op != "get_attr":
                self._done.add(node)
                if (
                    self._aliases.owner[node] is not node
                    or node in self._recipes
                    or isinstance(example(node), tuple | list)
                ):
                    calls.append(node)
                    nodes += _reads(node)
                    for writer in self._aliases.writers[node]:
                        calls.append(writer)
                        nodes += _reads(writer)
                else:
                    self.saved.append(node)
        self._backward += sorted(calls, key=self._positions.__getitem__)


def _is_cheap(call: Node, op: OpOverload, options: Options) -> bool:
    """It asks what a block asks, at the traced sizes."""
    if not isinstance(route := route_of(op), Fusable):
        return False
    try:
        with plain_kernels():
            args, kwargs = mapped((call.args, call.kwargs), Node, _stand_in)
            return recomputation_of(route.lower(options, args, kwargs, None)[0]) is not None
    except Refused:
        return False


def _stand_in(node: Node) -> Any:
    """A number, or a tensor with a layout and hardly any memory."""
    value = example(node)
    if not is_tensor(node):
        return typical(value)
    shape, strides = (tuple(map(typical, sizes)) for sizes in (value.shape, value.stride()))
    return reinterpret(torch.empty(1, dtype=value.dtype, device=value.device), shape, strides, 0)


def _reads(call: Node) -> list[Node]:
    """What a call needs when it is repeated. A batch norm then leaves its running statistics alone."""
    return nodes_in((call.args[:3], call.args[5:])) if is_norm(call) else call.all_input_nodes


def _forward_users(owner: Node) -> Iterator[Node]:
    for user in owner.users:
        if user.op == "call_function" and not user.meta.get(IS_BACKWARD) and not is_number(user):
            yield from _forward_users(user) if is_view(user.target) or user.target is getitem else [user]


def _uncast(node: Node) -> Node:
    while is_view(node.target) or node.target in (aten.abs.default, aten._to_copy.default):
        node = node.all_input_nodes[0]
    return node


def _bytes(node: Node) -> int:
    return prod(map(typical, example(node).shape)) * example(node).dtype.itemsize if is_tensor(node) else 0


def _cost(call: Node) -> int:
    return 0 if call.meta.get(CHECKPOINT) else CALL_BYTES + max(map(_bytes, [call, *_reads(call)])) // TRAFFIC_SHARE
