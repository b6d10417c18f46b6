"""Puts back the ops that eager would have run, where tracing has swapped in others.

An expansion takes `emit`, which makes one call, and the traced op's arguments. It returns the op's results, or None to
keep the op.
"""

from collections.abc import Callable
from operator import getitem
from typing import Any

import torch
from torch.fx import GraphModule, Node

aten = torch.ops.aten

Emit = Callable[..., Any]
_EXPANSIONS: dict[Any, Callable[..., Any]] = {}


def expand(node: Node, emit: Emit, args: tuple, kwargs: dict[str, Any]) -> Any:
    written_as = (node.meta.get("source_fn_stack") or [(None, None)])[-1][1]
    if node.target not in _EXPANSIONS or written_as in (torch.bernoulli, "bernoulli"):  # That one was not in place.
        return None
    return _EXPANSIONS[node.target](emit, *args, **kwargs)


def restore_scaled_updates(module: GraphModule) -> None:
    """In Dynamo's graph, before tracing. It splits `x.addcmul_(a, b, value=v)` into `fma(a * b, v, x)`, which rounds in
    other places, and likewise `addcdiv_`, and `add_` with a tensor for `alpha`."""
    wholes: dict[Any, Any] = {torch.mul: torch.addcmul, torch.div: torch.addcdiv}
    for owner in module.modules():
        if not isinstance(owner, GraphModule):
            continue
        splits = [node for node in owner.graph.nodes if str(node.target) == "prims.fma.default"]
        for node in splits:
            term, value, x = node.args
            if not isinstance(value, Node) and term.target in wholes:
                node.target, node.args, node.kwargs = wholes[term.target], (x, *term.args), {"value": value}
            elif isinstance(value, Node) and isinstance(value.meta.get("example_value"), torch.Tensor):
                node.target, node.args = torch.addcmul, (x, term, value)
        if splits:
            owner.recompile()


def _expands(op: Any) -> Callable[[Callable[..., Any]], Any]:
    return lambda expansion: _EXPANSIONS.setdefault(op, expansion)


def _example(x: Node | torch.Tensor) -> torch.Tensor:
    return x.meta["val"] if isinstance(x, Node) else x


def _mask(emit: Emit, like: Any, keep: float) -> Any:
    """The CPU draws the same stream whatever the mask's dtype, so the smallest will do."""
    return emit(aten.bernoulli_.float, emit(aten.empty_like.default, like, dtype=torch.bool), keep)


def _dropped(emit: Emit, x: Any, mask: Any, keep: float) -> Any:
    """Eager's dropout on the CPU rounds the factor to the dtype, which `native_dropout` does not."""
    noise = emit(aten._to_copy.default, mask, dtype=_example(x).dtype)
    return emit(aten.mul.Tensor, x, emit(aten.div.Scalar, noise, keep))


@_expands(aten.native_dropout.default)
def _dropout(emit: Emit, x: Any, p: float, train: bool | None) -> Any:
    if not _example(x).is_cpu or train is False or isinstance(p, Node):
        return None
    if p == 1:  # Eager draws nothing.
        mask = emit(aten.zeros_like.default, x, dtype=torch.bool)
        return emit(aten.mul.Tensor, x, mask), mask
    mask = _mask(emit, x, 1 - p)
    return _dropped(emit, x, mask, 1 - p), mask


@_expands(aten.native_dropout_backward.default)
def _dropout_backward(emit: Emit, grad: Any, mask: Any, scale: float) -> Any:
    if not _example(grad).is_cpu or isinstance(scale, Node) or not scale:
        return None
    return _dropped(emit, grad, mask, 1 / scale)


@_expands(aten.bernoulli.p)
def _bernoulli(emit: Emit, x: Any, p: float, *, generator: Any = None) -> Any:
    """The functional form draws in row-major order, where the in-place one that it stands for follows the strides."""
    if generator is not None or not _example(x).is_cpu:
        return None
    return emit(aten._to_copy.default, _mask(emit, x, p), dtype=_example(x).dtype)


@_expands(aten._native_batch_norm_legit.no_stats)
def _batch_norm_without_statistics(emit: Emit, x: Any, weight: Any, bias: Any, *settings: Any) -> Any:
    return emit(aten.native_batch_norm.default, x, weight, bias, None, None, *settings)


@_expands(aten._native_batch_norm_legit_no_training.default)
def _batch_norm_in_evaluation(emit: Emit, *args: Any) -> Any:
    return emit(aten.native_batch_norm.default, *args[:5], False, *args[5:])


@_expands(aten._native_batch_norm_legit_functional.default)
def _batch_norm_in_training(emit: Emit, *args: Any) -> Any:
    running = [emit(aten.clone.default, statistic) for statistic in args[3:5]]
    results = emit(aten.native_batch_norm.default, *args[:3], *running, *args[5:])
    return (*[emit(getitem, results, position) for position in range(3)], *running)


@_expands(aten.lift_fresh_copy.default)
def _literal(emit: Emit, x: Any) -> Any:
    return emit(aten.clone.default, x)


@_expands(aten._foreach_copy.default)
def _copies(emit: Emit, targets: list[Any], sources: list[Any], *non_blocking: bool) -> Any:
    copies = tuple([emit(aten.clone.default, target) for target in targets])
    for copy, source in zip(copies, sources, strict=True):
        emit(aten.copy_.default, copy, source, *non_blocking)
    return copies


@_expands(aten._unsafe_index.Tensor)
def _index(emit: Emit, x: Any, indices: list[Any]) -> Any:
    return emit(aten.index.Tensor, x, indices)


def _draw_like(op: Any) -> None:
    """The op reads no element of its tensor, which therefore need not be stored."""
    _EXPANSIONS[op] = lambda emit, x, *args, **kwargs: emit(op, emit(aten.empty_like.default, x), *args, **kwargs)


for _op in (aten.rand_like.default, aten.randn_like.default):
    _draw_like(_op)
