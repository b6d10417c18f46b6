"""Guards calls through `torch.ops`, for the ops whose native code runs before any mode is asked.

An extension's `m.def("f", fn)`, or its kernel for autograd, is such code. Nothing says what memory it touches.
"""

from collections.abc import Callable, Iterable
from typing import Any

import torch

from npufuse import torch_private as private
from npufuse.backends.devices import ACCELERATORS
from npufuse.frontend.mode.block import open_blocks
from npufuse.frontend.mode.queue import queue
from npufuse.guards import rules
from npufuse.guards.patches import Function
from npufuse.lowering import registry
from npufuse.refusal import Flush
from npufuse.torch_private import guarded as names
from npufuse.torch_private import mode_count

_Way = Callable[[Function, Any, tuple, dict[str, Any]], Any]

_KNOWN_NAMESPACES = frozenset({"profiler", "prim", *ACCELERATORS})
_UNSEEN = frozenset(f"{names.DIRECT_OPS} {names.BRANCHING_OPS}".split())
_UNSEEN |= {f"linalg_{name}" for name in names.BRANCHING_LINALG.split()}

# By the `id` of an overload or a packet, since its hash is a Python call. The entry keeps it alive.
_ways: dict[int, tuple[_Way | None, Any]] = {}
registry.on_change.append(_ways.clear)


def calls_op(original: Function) -> Function:
    def guarded(op: Any, /, *args: Any, **kwargs: Any) -> Any:
        if mode_count() or open_blocks.stack:  # A part that has stepped aside may be followed by a fused backward pass.
            way, _ = _ways.get(id(op)) or _ways.setdefault(id(op), (_way_of(op), op))
            if way:
                return way(original, op, args, kwargs)
        return original(op, *args, **kwargs)

    return guarded


def _way_of(op: Any) -> _Way | None:
    for overload in private.overloads_of(op):
        if overload.namespace == "aten":
            return _run_unseen if private.name_of(overload) in _UNSEEN else None
        is_known = overload.namespace in _KNOWN_NAMESPACES or registry.find(overload)
        if not is_known and private.has_native_kernel_above_modes(overload):
            return _run_extension
    return None


def _run_unseen(call: Function, op: Any, args: tuple, kwargs: dict[str, Any]) -> Any:
    return rules.run_unseen(str(op), call, (op, *args), kwargs)


def _run_extension(call: Function, op: Any, args: tuple, kwargs: dict[str, Any]) -> Any:
    """Its backward pass may be native code too, which the autograd engine will call with pending gradients."""
    earlier = set(_nodes_of((args, kwargs)))
    result = _run_unseen(call, op, args, kwargs)
    nodes = list(_nodes_of(result))
    while nodes:
        if (node := nodes.pop()) is not None and node not in earlier:
            earlier.add(node)
            nodes += [following for following, _ in node.next_functions]
            if private.is_extension_node(node):
                node.register_prehook(_before_extension_node)
    return result


def _nodes_of(tree: Any) -> Iterable[Any]:
    with private.functions_unseen():
        return [leaf.grad_fn for leaf in private.flatten(tree)[0] if isinstance(leaf, torch.Tensor)]


def _before_extension_node(_: object) -> None:
    queue.flush_all(Flush.OPAQUE)
    private.drop_light_modes()  # The engine sets the thread's modes anew for each node.
