"""What each node of an aten graph does to memory: which result it sees, and which it writes."""

from collections import defaultdict
from collections.abc import Iterable, Sequence
from operator import getitem
from typing import Any

import torch
from torch.fx import Graph, Node, map_arg

from npufuse.lowering.registry import overloads
from npufuse.torch_private import OpOverload, Parameter, name_of, parameters_of, shares_storage

aten: Any = torch.ops.aten

# Keys of `Node.meta`.
IS_BACKWARD = "npufuse_is_backward"
# A `contiguous()` that did nothing while tracing is not in the graph. So a tensor with this key is copied if its axes
# turn out to lie in another order than was traced.
KEEPS_ORDER = "npufuse_keeps_order"
IS_ONLY_SAVED = "npufuse_is_only_saved"  # The forward graph returns it, but only for the backward one to read.
IS_SHAREABLE = "npufuse_is_shareable"  # Calls may share one copy of it: it never changes, and no caller sees it.
CHECKPOINT = "npufuse_checkpoint"  # The call of `checkpoint` that it is in.
NOT_KEPT = "npufuse_not_kept"  # 1 if only eager keeps it for the backward pass, and -1 if only we do.

_UNDECLARED_VIEWS = frozenset({"unsafe_split", "unsafe_split_with_sizes"})
_PLAINER = {aten.lift_fresh_copy.default: aten.clone.default, aten._unsafe_view.default: aten.view.default}


class Untraceable(Exception):
    """A record of this graph's aten calls would not behave as eager does. The message says why."""


def example(node: Node) -> Any:
    return node.meta.get("val")


def is_tensor(node: Node) -> bool:
    return isinstance(example(node), torch.Tensor)


def is_number(node: Node) -> bool:
    """Whether it is a size, or arithmetic on numbers. Reading a tensor's element is not."""
    is_symbolic = isinstance(example(node), torch.SymInt | torch.SymFloat | torch.SymBool | int | float)
    return is_symbolic and (not isinstance(node.target, OpOverload) or name_of(node.target).startswith("sym_"))


def is_view(op: Any) -> bool:
    return isinstance(op, OpOverload) and op.namespace == "aten" and (op.is_view or name_of(op) in _UNDECLARED_VIEWS)


def nodes_in(arguments: Any) -> list[Node]:
    found: list[Node] = []
    map_arg(arguments, found.append)
    return found


def is_norm(node: Node) -> bool:
    """Whether it is a batch norm that updates its running statistics, which its schema does not say."""
    return node.target is aten.native_batch_norm.default and bool(node.args[5])


def written(node: Node) -> list[Node]:
    if is_norm(node):
        return nodes_in(node.args[3:5])
    return nodes_in([value for parameter, value in _arguments(node) if parameter.is_written])


def draws(node: Node) -> bool:
    is_random = torch.Tag.nondeterministic_seeded in getattr(node.target, "tags", ())
    return is_random and all(value for parameter, value in _arguments(node) if parameter.name == "dropout_p")


def _arguments(node: Node) -> list[tuple[Parameter, Any]]:
    parameters = enumerate(parameters_of(node.target) if isinstance(node.target, OpOverload) else ())
    return [(each, node.args[at] if at < len(node.args) else node.kwargs.get(each.name)) for at, each in parameters]


class Aliases:
    """Of a tidy graph."""

    def __init__(self, graph: Graph) -> None:
        self.owner: dict[Node, Node] = {}  # The node that made the memory which each one sees.
        self.writers: defaultdict[Node, list[Node]] = defaultdict(list)  # By owner, the calls that update it, in order.
        for node in graph.nodes:
            first: Any = node.args[0] if node.args else None
            is_alias = is_view(node.target) or (node.target is getitem and is_view(first.target))
            self.owner[node] = self.owner[first] if is_alias else node
            for target in written(node):
                self.writers[self.owner[target]].append(node)


def tidy(graph: Graph) -> None:
    """Afterwards a tensor is one node with one layout, and only views alias. So a call that writes has no user, and the
    nodes must run in order."""
    for node in list(graph.nodes):
        if node.op == "call_function" and is_number(node):
            node.meta[IS_BACKWARD] = any(each.meta.get(IS_BACKWARD) for each in node.all_input_nodes)
            if is_tensor(source := node.all_input_nodes[0]) and source.op != "placeholder":
                source.append(node)  # Tracing asks for a size late, which would keep the tensor alive.
        elif isinstance(node.target, OpOverload):
            _tidy_call(node, node.target)
    for node in reversed(graph.nodes):
        if not node.users and (is_view(node.target) or node.target is getitem):
            graph.erase_node(node)


def _tidy_call(node: Node, op: OpOverload) -> None:
    first: Any = node.args[0] if node.args else None
    if "group_norm" in name_of(op):  # Its kernels count on their callers' `contiguous()`.
        for source in node.all_input_nodes:
            source.meta[KEEPS_ORDER] = True
    if torch.Tag.inplace_view in op.tags:  # Such as `t_`. Later calls already use this node in place of its argument.
        kin = filter(is_view, overloads("aten", name_of(op)[:-1]))
        views = (view for view in kin if [p.name for p in parameters_of(view)] == [p.name for p in parameters_of(op)])
        if first.op == "placeholder" or not (view := next(views, None)):
            raise Untraceable(f"{op} changes an input's layout, or a tensor's storage")
        node.target = view
    elif op in _PLAINER:
        node.target = _PLAINER[op]
    elif op is aten.bernoulli_.float and _is_new_host_mask(first):
        # The CPU draws the same stream into any dtype, so dropout's mask takes a byte for each element.
        with node.graph.inserting_after(node):
            noise = node.graph.call_function(aten._to_copy.default, (), {"dtype": example(first).dtype})
        node.replace_all_uses_with(noise, propagate_meta=True)
        noise.args = (first,)
        first.update_kwarg("dtype", torch.bool)
        first.meta["val"] = torch.empty_like(example(first), dtype=torch.bool)
    elif not is_view(op):
        items = {user.args[1]: user for user in node.users if user.target is getitem}
        targets: dict[Any, Node] = dict(enumerate(written(node)))
        for at, result in ({0: node} if is_tensor(node) else items).items():
            if aliases := [x for x in node.all_input_nodes if _are_aliases(x, result)]:
                if targets.get(at) not in aliases or _layout(targets[at]) != _layout(result):
                    raise Untraceable(f"{op} resizes an argument, or returns a view of one")
                result.replace_all_uses_with(targets[at])


def _is_new_host_mask(node: Node) -> bool:
    is_new = node.target in (aten.empty_like.default, aten.new_empty.default) and len(node.users) == 1
    return is_new and example(node).is_cpu and example(node).dtype.is_floating_point


def _are_aliases(one: Node, other: Node) -> bool:
    return is_tensor(one) and is_tensor(other) and shares_storage(example(one), example(other))


def _layout(node: Node) -> str:
    """As text, since comparing symbols would make Dynamo guard on the outcome."""
    return str((example(node).shape, example(node).stride()))


def subgraph(inputs: Sequence[Node], nodes: Iterable[Node], outputs: Any) -> Graph:
    """A copy of `nodes`, in that order, as a graph of its own. Attributes are copied where they are needed."""
    graph, copies = Graph(), dict[Node, Node]()

    def copy_of(node: Node) -> Node:
        return copies.get(node) or copies.setdefault(node, graph.node_copy(node))

    for at, node in enumerate(inputs):
        copies[node] = graph.placeholder(f"input_{at}")
        copies[node].meta.update(node.meta)
    for node in nodes:
        if node not in copies and node.op == "call_function":
            copies[node] = graph.node_copy(node, copy_of)
    graph.output(map_arg(outputs, copy_of))
    return graph


def drop_unused(graph: Graph) -> None:
    """Removes each aten call whose result nothing reads, and each update of such a result."""
    owners = Aliases(graph).owner
    read = {node for node in graph.nodes if node.op == "placeholder"}
    for node in reversed(graph.nodes):
        op = node.target
        is_quiet = is_number(node) or op is getitem or (isinstance(op, OpOverload) and op.namespace == "aten")
        has_effect = not is_quiet or draws(node) or (example(node) is None and not written(node))
        if node.op == "placeholder" or node.users or has_effect or any(owners[x] in read for x in written(node)):
            read.update(owners[source] for source in node.all_input_nodes)
        else:
            graph.erase_node(node)
