"""A traced graph as a function under autograd: one node, whose two passes are compiled graphs."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch.fx import Graph, GraphModule, Node

from npufuse.frontend.fx.graph import Caller, CompiledGraph
from npufuse.frontend.fx.nodes import (
    IS_BACKWARD,
    KEEPS_ORDER,
    Aliases,
    drop_unused,
    example,
    is_number,
    is_tensor,
    subgraph,
    written,
)
from npufuse.frontend.fx.partition import Partition
from npufuse.frontend.fx.tracing import JointGraph
from npufuse.refusal import Refusal, Refused
from npufuse.torch_private import bump_versions, hide_from_dynamo
from npufuse.torch_private.tracing import is_transformed, take_saved_tensors

aten: Any = torch.ops.aten


class CompiledFunction:
    def __init__(self, trace: JointGraph, caller: Caller) -> None:
        self._module, self._caller, self._wanted, self._bumps = trace.module, caller, trace.wanted, trace.bumps
        self._held = tuple(trace.held)
        graph, inputs = trace.module.graph, trace.module.graph.find_nodes(op="placeholder")
        outputs, bases, differentiable, tangents, gradients = trace.results()
        for tangent in tangents:
            tangent.args, tangent.meta[KEEPS_ORDER] = (), True
        floats, numbers, self._read_floats = _float_reader(graph, inputs)
        views, results = _views_to_repeat(outputs, bases)
        results = [node for node in dict.fromkeys([*differentiable, *results]) if node.op != "placeholder"]
        self._finish = _function(subgraph([*inputs, *results], [n for n in graph.nodes if n in views], tuple(outputs)))

        options = caller.on_host if all(example(node).is_cpu for node in gradients) else caller.options
        partition = Partition(graph, results, gradients, {inputs[at] for at in trace.parameters}, options)
        saved = sorted(partition.saved, key=is_tensor)
        calls = [node for node in graph.nodes if not node.meta.get(IS_BACKWARD) and node not in floats]
        self._forward = CompiledGraph(self._module, subgraph([*inputs, *numbers], calls, [*results, *saved]), caller)
        self._backward_graph = partition.backward_graph([*saved, *tangents], gradients)
        self._backwards: dict[tuple[bool, ...], CompiledGraph] = {}  # By which outputs have a gradient.
        self._tangent_count, self._result_count = len(tangents), len(results)
        self._first_tensor = len(results) + sum([not is_tensor(node) for node in saved])

    def run(self, *given: Any) -> Any:
        if is_transformed():
            return self._caller.run_op_by_op(given, Refusal.UNTRACEABLE)
        inputs = given + self._held
        try:
            if self._tangent_count:
                others: list[Any] = []
                results = *_Node.apply(self, inputs, others, *[inputs[at] for at in self._wanted]), *others
            else:
                results = self._run_forward(inputs)
        except Refused as refused:  # Nothing has run yet.
            reason = refused.reason
        else:
            return self._finish(*inputs, *results)
        return self._caller.run_op_by_op(given, reason)

    def _run_forward(self, inputs: Sequence[Any]) -> Any:
        results = self._forward.run([*inputs, *self._read_floats(*inputs)] if self._read_floats else [*inputs])
        if self._bumps:
            bump_versions([inputs[at] for at in self._bumps])
        return results

    def forward(self, context: Any, inputs: Sequence[Any], others: list[Any]) -> tuple[torch.Tensor, ...]:
        """Returns the results that have a gradient, and adds the rest to `others`."""
        results = self._run_forward(inputs)
        others += results[self._tangent_count : self._result_count]
        context.save_for_backward(*results[self._first_tensor :])
        context.set_materialize_grads(False)
        context.function, context.numbers = self, results[self._result_count : self._first_tensor]
        context.shapes = [result.shape for result in results[: self._tangent_count]]
        return tuple(results[: self._tangent_count])

    def backward(self, context: Any, tangents: Sequence[torch.Tensor | None]) -> list[torch.Tensor | None]:
        if torch.is_grad_enabled():
            raise RuntimeError(
                'create_graph=True cannot pass through torch.compile(backend="npufuse"), which has no second'
                " derivatives. Run this part uncompiled, in an npufuse.fusion() block."
            )
        given = tuple([tangent is not None for tangent in tangents])
        if given not in self._backwards:
            graph = _without_missing(self._backward_graph, given)
            self._backwards[given] = CompiledGraph(self._module, graph, self._caller, is_backward=True)
        tangents = [shape if each is None else each for each, shape in zip(tangents, context.shapes, strict=True)]
        return self._backwards[given].run([*context.numbers, *take_saved_tensors(context), *tangents])


class _Node(torch.autograd.Function):
    @staticmethod
    def forward(context: Any, function: CompiledFunction, inputs: Any, others: list[Any], *_: torch.Tensor) -> Any:
        return function.forward(context, inputs, others)

    @staticmethod
    def backward(context: Any, *tangents: torch.Tensor | None) -> Any:
        return None, None, None, *context.function.backward(context, tangents)


hide_from_dynamo(_Node.backward)


def _function(graph: Graph) -> Callable[..., Any]:
    return GraphModule({}, graph).forward


def _float_reader(graph: Graph, inputs: list[Node]) -> tuple[set[Node], list[Node], Callable[..., Any] | None]:
    """Dynamo passes a float that changes between calls as a host tensor. This returns the nodes that read such floats
    or compute with them, those of them that other nodes use, and a function of the inputs that gives the latter."""
    early, floats, writers = dict.fromkeys(inputs), set[Node](), Aliases(graph).writers
    for node in graph.nodes:
        sources = node.all_input_nodes
        is_read = node.target is aten._local_scalar_dense.default and isinstance(example(node), torch.SymFloat)
        is_read = is_read and example(sources[0]).is_cpu and not writers[sources[0]]
        if (is_read or is_number(node)) and all(source in early for source in sources):
            early[node] = None
            if is_read or any(source in floats for source in sources):
                floats.add(node)
    used = [node for node in early if node in floats and not floats.issuperset(node.users)]
    return floats, used, _function(subgraph(inputs, early, used)) if used else None


def _views_to_repeat(outputs: list[Any], bases: list[Node | None]) -> tuple[set[Node], list[Node]]:
    """The views that lead from each base to its output, and the nodes that those views and the other outputs need."""
    views, needed = set(), []
    for node, base in zip(outputs, bases, strict=True):
        while base and node is not base:
            views.add(node)
            node, *sizes = node.all_input_nodes
            needed += sizes
        needed += [node] if isinstance(node, Node) else []
    return views, needed


def _without_missing(backward: Graph, given: tuple[bool, ...]) -> Graph:
    """The backward graph for when only some outputs have a gradient. It takes a shape in place of each missing one.

    Eager skips what follows from missing gradients alone, where zeros would cost time, and give NaN beside an infinity.
    """
    graph = subgraph(backward.find_nodes(op="placeholder"), backward.nodes, backward.output_node().args[0])
    tangents, aliases = graph.find_nodes(op="placeholder")[-len(given) :], Aliases(graph)
    present = {node for node, is_given in zip(tangents, given, strict=True) if is_given}
    missing, owner = set(tangents) - present, aliases.owner
    for node in [node for node in graph.nodes if node.op == "call_function" and not is_number(node)]:
        sources = {owner[source] for source in node.all_input_nodes}
        if reached := present if sources & present else missing if sources & missing else None:
            reached.update([owner[node], *map(owner.__getitem__, written(node))])
    missing -= present
    for node in graph.find_nodes(op="call_function", target=aten.add.Tensor):
        kept = [source for source in node.all_input_nodes if owner[source] not in missing]
        is_sum = len(kept) == 1 < len(node.all_input_nodes) and not node.kwargs and not aliases.writers[node]
        if is_sum and node in present and str(example(kept[0]).shape) == str(example(node).shape):
            node.replace_all_uses_with(kept[0])
    output: Any = graph.output_node()
    output.args = ([None if owner[node] in missing else node for node in output.args[0]],)
    for node in missing.intersection(tangents):
        like = example(node)
        with graph.inserting_after(tangents[-1]):
            zeros = graph.call_function(aten.zeros.default, (), {"dtype": like.dtype, "device": like.device})
        node.replace_all_uses_with(zeros)
        zeros.args, zeros.meta["val"], node.meta = (node,), like, {}
    drop_unused(graph)
    return graph
