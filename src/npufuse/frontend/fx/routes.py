"""What a recording needs to know of each node of a graph, worked out once for all sizes."""

import re
from enum import Enum, auto
from functools import lru_cache
from importlib import import_module
from operator import getitem
from typing import Any, NamedTuple

import torch
from torch.fx import Graph, Node

from npufuse import ops  # noqa: F401  # Importing the families declares their ops.
from npufuse.backends.devices import ACCELERATORS
from npufuse.frontend.fx.rewrite import IS_SHAREABLE, is_view
from npufuse.lowering import registry
from npufuse.lowering.signature import Operator, find_operator
from npufuse.torch_private import OpOverload, kernel_of, name_of, parameters_of

aten: Any = torch.ops.aten

RESHAPES = frozenset({kernel_of(aten.view.default), kernel_of(aten._unsafe_view.default)})

_METADATA = re.compile(r"sym_\w+|is_same_size|_assert_tensor_metadata")
_ALLOCATIONS = re.compile(r"(new_)?empty(_like|_strided|_permuted)?")
_FRAME = re.compile(r'File "(?:[^"]*/)?([^"/]*/[^"/]*)", line (\d+)')


class Kind(Enum):
    PYTHON = auto()  # It reads no element and makes no tensor: arithmetic on sizes, or picking one of several results.
    VIEW = auto()
    ALLOCATION = auto()
    OP = auto()


class Route(NamedTuple):
    kind: Kind
    kernel: Any
    label: str
    operator: Operator | None = None
    written: tuple[tuple[int, str], ...] = ()  # The position and name of each argument that it writes.
    is_pure: bool = False  # Equal arguments always give equal results, and nothing else happens.
    is_aten: bool = False
    changes_layouts: bool = False  # Of its arguments, as `set_` does.


class Task(NamedTuple):
    node: Node
    route: Route | None  # None for an input, an attribute or the output.
    may_fold: bool  # If all its tensors are constants, one run can serve every call.
    line: str | None
    last_uses: list[Node]


@lru_cache(maxsize=2048)
def route_of(target: Any) -> Route:
    if not isinstance(target, OpOverload):
        is_python = target is getitem or getattr(target, "__module__", None) in ("_operator", "math", "builtins")
        name = getattr(target, "__name__", str(target))
        return Route(Kind.PYTHON if is_python or "sym_" in name else Kind.OP, target, name)
    if target.namespace in ACCELERATORS:
        import_module(ACCELERATORS[target.namespace].ops_module).declare()
    is_aten, name = target.namespace == "aten", name_of(target)
    if is_view(target):
        kind = Kind.VIEW
    elif is_aten and _METADATA.fullmatch(name):
        kind = Kind.PYTHON
    else:
        kind = Kind.ALLOCATION if is_aten and _ALLOCATIONS.fullmatch(name) else Kind.OP
    written = tuple((at, each.name) for at, each in enumerate(parameters_of(target)) if each.is_written)
    if name == "native_batch_norm":  # Its schema does not say so.
        written = (3, "running_mean"), (4, "running_var")
    is_pure = is_aten and not written and torch.Tag.nondeterministic_seeded not in target.tags
    changes_layouts = torch.Tag.inplace_view in target.tags or name.startswith(("set_", "resize"))
    return Route(
        kind, kernel_of(target), str(target), find_operator(target), written, is_pure, is_aten, changes_layouts
    )


registry.on_change.append(route_of.cache_clear)


def tasks_of(graph: Graph, with_lines: bool) -> list[Task]:
    tasks, last_users = {}, {}
    for node in graph.nodes:
        route = route_of(node.target) if node.op == "call_function" else None
        may_fold = bool(route and route.is_pure and node.meta.get(IS_SHAREABLE))
        tasks[node] = Task(node, route, may_fold, _line(node) if with_lines else None, [])
        last_users.update(dict.fromkeys([node, *node.all_input_nodes], node))
    for node, user in last_users.items():
        tasks[user].last_uses.append(node)
    return list(tasks.values())


def _line(node: Node) -> str | None:
    """The innermost frame outside torch that Dynamo saw, as `file:line`."""
    lines = (node.meta.get("stack_trace") or "").splitlines()
    frames = [found for line in lines if "/torch/" not in line and (found := _FRAME.search(line))]
    return f"{frames[-1][1]}:{frames[-1][2]}" if frames else None
