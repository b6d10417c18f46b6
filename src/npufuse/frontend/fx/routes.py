"""What a recording needs to know of each node of a graph, worked out once for all sizes."""

import re
from enum import Enum, auto
from functools import lru_cache
from operator import getitem
from typing import Any, NamedTuple

import torch
from torch.fx import Node

from npufuse import ops  # noqa: F401  # Importing the families declares their ops.
from npufuse.frontend.fx.nodes import is_view
from npufuse.lowering import registry
from npufuse.lowering.signature import Operator, find_operator
from npufuse.torch_private import OpOverload, kernel_of, name_of, parameters_of

aten: Any = torch.ops.aten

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


@lru_cache(maxsize=2048)
def route_of(target: Any) -> Route:
    if not isinstance(target, OpOverload):
        is_python = target is getitem or getattr(target, "__module__", None) in ("_operator", "math", "builtins")
        name = getattr(target, "__name__", str(target))
        return Route(Kind.PYTHON if is_python or "sym_" in name else Kind.OP, target, name)
    is_aten, name = target.namespace == "aten", name_of(target)
    if is_view(target):
        kind = Kind.VIEW
    elif is_aten and _METADATA.fullmatch(name):
        kind = Kind.PYTHON
    else:
        kind = Kind.ALLOCATION if is_aten and _ALLOCATIONS.fullmatch(name) else Kind.OP
    written = tuple((at, each.name) for at, each in enumerate(parameters_of(target)) if each.is_written)
    if target is aten.native_batch_norm.default:  # Its schema does not say so.
        written = (3, "running_mean"), (4, "running_var")
    is_pure = is_aten and not written and torch.Tag.nondeterministic_seeded not in target.tags
    changes_layouts = torch.Tag.inplace_view in target.tags or name.startswith(("set_", "resize"))
    return Route(
        kind, kernel_of(target), str(target), find_operator(target), written, is_pure, is_aten, changes_layouts
    )


registry.on_change.append(route_of.cache_clear)


def line_of(node: Node) -> str | None:
    """The innermost frame outside torch that Dynamo saw, as `file:line`."""
    lines = (node.meta.get("stack_trace") or "").splitlines()
    frames = [found for line in lines if "/torch/" not in line and (found := _FRAME.search(line))]
    return f"{frames[-1][1]}:{frames[-1][2]}" if frames else None
