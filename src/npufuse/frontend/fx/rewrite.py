"""Makes a traced graph do what the program did.

AOTAutograd turns every update into a new tensor, and copies the final value of each mutated input back at the end. Run
as it stands, that would store an optimizer's state twice, and copy a whole cache to change one row.
"""

from collections import defaultdict
from operator import getitem
from typing import Any

import torch
from torch.fx import Graph, Node, map_arg

from npufuse.frontend.fx.expansions import expand
from npufuse.torch_private import OpOverload, name_of, parameters_of

aten: Any = torch.ops.aten

# A key of `Node.meta`: nothing writes to the result, and the caller never sees it, so calls may share one copy of it.
IS_SHAREABLE = "npufuse_is_shareable"
IS_ONLY_SAVED = "npufuse_is_only_saved"  # Another: the graph returns it, but only for the backward pass to read.

_UNDECLARED_VIEWS = frozenset({"_unsafe_view", "unsafe_split", "unsafe_split_with_sizes"})
# Each of these returns its first argument with one view of it overwritten.
_SCATTERS = {
    aten.slice_scatter.default: aten.slice.Tensor,
    aten.select_scatter.default: aten.select.int,
    aten.diagonal_scatter.default: aten.diagonal.default,
}
# These change only a part of their first argument, or read none of it. Each is mapped to its in-place form.
_UPDATES = {
    getattr(getattr(aten, name), overload): getattr(getattr(aten, f"{name}_"), overload)
    for name, overloads in {
        "copy": "default",
        "index_put": "default",
        "index_copy": "default",
        "index_add": "default",
        "index_fill": "int_Scalar int_Tensor",
        "scatter": "src value",
        "scatter_add": "default",
    }.items()
    for overload in overloads.split()
}


def is_view(op: Any) -> bool:
    return isinstance(op, OpOverload) and op.namespace == "aten" and (op.is_view or name_of(op) in _UNDECLARED_VIEWS)


def writes(op: Any) -> bool:
    return isinstance(op, OpOverload) and any(parameter.is_written for parameter in parameters_of(op))


def is_write_back(node: Node) -> bool:
    is_copy = node.target is aten.copy_.default and all(isinstance(arg, Node) for arg in node.args[:2])
    return is_copy and node.all_input_nodes[0].op == "placeholder"


def reads_storage_layout(graph: Graph) -> bool:
    """Whether an op addresses elements by their place in the storage."""
    names = {name_of(node.target) for node in graph.nodes if isinstance(node.target, OpOverload)}
    return any(name.startswith(("as_strided", "sym_storage_offset")) for name in names)


def rewrite(traced: Graph) -> Graph:
    """A graph whose nodes must run in order: one that updates a tensor in place may have no user."""
    return _Rewriter(traced).run()


class _Rewriter:
    def __init__(self, traced: Graph) -> None:
        self.nodes: list[Node] = list(traced.nodes)
        self.position = {node: position for position, node in enumerate(self.nodes)}
        self.graph = Graph()
        self.new: dict[Node, Any] = {}
        self.meta: dict[str, Any] = {}  # Of the nodes that are being emitted.

        self.owner: dict[Node, Node] = {}  # The node that made the memory which each one sees.
        self.last_read: dict[Node, int] = {}  # By owner.
        for position, node in enumerate(self.nodes):
            is_alias = node.target is getitem or is_view(node.target) or is_write_back(node)
            first = node.args[0] if is_alias else None
            self.owner[node] = self.owner[first] if isinstance(first, Node) else node
            self.last_read.setdefault(self.owner[node], position)
            for source in node.all_input_nodes + (_nodes_in(_unwrapped(node)[1]) if node.target in _SCATTERS else []):
                if not (is_write_back(node) and source is first):
                    self.last_read[self.owner[source]] = position
        self.returned = {self.owner[node] for node in self.nodes[-1].all_input_nodes}
        self.visible = {self.owner[n] for n in self.nodes[-1].all_input_nodes if not n.meta.get(IS_ONLY_SAVED)}

        write_backs: list[Any] = [node for node in self.nodes if is_write_back(node)]
        self.mutated = {node.args[0] for node in write_backs}
        writers = sum([writes(node.target) for node in self.nodes])
        self.may_move_writes = len(self.mutated) == writers and not reads_storage_layout(traced)
        self.due: defaultdict[int, list[Node]] = defaultdict(list)  # Write-backs, by the position to try them after.
        for node in write_backs:
            self.due[self.position[node.args[1] if self.may_move_writes else node]].append(node)

    def run(self) -> Graph:
        inputs = sum([node.op == "placeholder" for node in self.nodes])
        for position, node in enumerate(self.nodes):
            if not is_write_back(node):
                self.new[node] = self._rewritten(node)
            for write_back in self.due.pop(position, ()):
                last_read = self.last_read[self.owner[write_back]]
                earliest = min(max(last_read, inputs - 1), self.position[write_back])
                if earliest > position:
                    self.due[earliest].append(write_back)
                else:
                    self._write_back(write_back)
        return self.graph

    def emit(self, target: Any, /, *args: Any, **kwargs: Any) -> Node:
        node = self.graph.call_function(target, args, kwargs)
        node.meta.update(self.meta)
        return node

    def _rewritten(self, node: Node) -> Any:
        self.meta = {"stack_trace": node.meta.get("stack_trace"), "val": node.meta.get("val")}
        args: Any = map_arg(node.args, self.new.__getitem__)
        kwargs: Any = map_arg(node.kwargs, self.new.__getitem__)
        if node.target is getitem and type(args[0]) is tuple:
            args[0][args[1]].meta.update(self.meta)
            return args[0][args[1]]
        if results := expand(node, self.emit, args, kwargs):
            return results
        if self.may_move_writes and node.target in _SCATTERS:
            return self._scatter(node)
        if self.may_move_writes and node.target in _UPDATES:
            updated = self._writable(node, _nodes_in((node.args[1:], node.kwargs)))
            self.emit(_UPDATES[node.target], updated, *args[1:], **kwargs)
            return updated
        copy = self.graph.node_copy(node, self.new.__getitem__)
        copy.meta[IS_SHAREABLE] = self.owner[node] not in self.visible
        return copy

    def _scatter(self, node: Node) -> Node:
        scatters, source = _unwrapped(node)
        updated = part = self._writable(node, _nodes_in(source))
        for scatter in scatters:
            args, kwargs = map_arg((scatter.args[2:], scatter.kwargs), self.new.__getitem__)
            part = self.emit(_SCATTERS[scatter.target], part, *args, **kwargs)
        self.emit(aten.copy_.default, part, map_arg(source, self.new.__getitem__))
        return updated

    def _writable(self, node: Node, operands: list[Node]) -> Node:
        """The first argument of an update, if its old value is needed no longer, or else a copy of that."""
        base: Any = node.args[0]
        owner = self.owner[base]
        is_whole = self.new[base] is self.new[owner]
        is_free = self.last_read[owner] == self.position[node] and owner not in map(self.owner.get, operands)
        if owner.op == "placeholder":
            is_ours = owner in self.mutated and node not in self.returned
        else:
            is_ours = isinstance(owner.target, OpOverload) and owner.target.namespace == "aten"
        if not (is_whole and is_free and is_ours):
            return self.emit(aten.clone.default, self.new[base])
        self.new[base].meta[IS_SHAREABLE] = False
        self.last_read[owner] = self.last_read[node]
        for alias in _aliases(node, self.owner):
            self.owner[alias] = owner
        return self.new[base]

    def _write_back(self, node: Node) -> None:
        """Next to the op that made the value, the copy joins that op's kernel, which then stores only the input."""
        target: Any = node.args[0]
        source: Any = node.args[1]
        self.meta = {"stack_trace": source.meta.get("stack_trace")}
        self.new[node] = self.new[target]
        if self.new[source] is not self.new[target]:
            self.emit(node.target, *map_arg(node.args, self.new.__getitem__))
            owner = self.owner[source]
            if owner.op == "call_function" and owner not in self.returned and _is_alike(source, target):
                self.new[source] = self.new[target]


def _nodes_in(arguments: Any) -> list[Node]:
    found: list[Node] = []
    map_arg(arguments, found.append)
    return found


def _aliases(node: Node, owners: dict[Node, Node]) -> list[Node]:
    found = [node]
    for alias in found:
        found += [user for user in alias.users if owners[user] is node]
    return found


def _unwrapped(node: Node) -> tuple[list[Node], Any]:
    """`x[i, j] = y` is traced as a scatter for each index, the inner ones into views of `x`. Returns those, and `y`."""
    scatters: list[Any] = [node]
    while _is_scatter_into_view(inner := scatters[-1].args[1], scatters[-1]):
        scatters.append(inner)
    return scatters, inner.args[1] if inner.target is aten.copy.default else inner


def _is_scatter_into_view(inner: Any, outer: Node) -> bool:
    """Whether `inner` updates the very view that `outer` then overwrites with it."""
    if inner.target not in _SCATTERS:
        return False
    view = inner.args[0]
    same_arguments = (view.args, view.kwargs) == ((outer.args[0], *outer.args[2:]), outer.kwargs)
    return view.target is _SCATTERS[outer.target] and same_arguments


def _is_alike(first: Node, second: Node) -> bool:
    """Sizes are compared as text, since comparing symbols would make Dynamo guard on the outcome."""
    layouts = {(str(t.shape), str(t.stride()), t.dtype, t.device) for t in (first.meta["val"], second.meta["val"])}
    return len(layouts) == 1
