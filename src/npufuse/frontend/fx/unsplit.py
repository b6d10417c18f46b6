"""Puts back, in Dynamo's graph, the calls that Dynamo has replaced with ones that behave otherwise."""

from typing import Any

import torch
from torch.fx import GraphModule, Node
from torch.utils.checkpoint import checkpoint, noop_context_fn

from npufuse.torch_private.tracing import CHECKPOINT, CHECKPOINT_CONTEXT, FMA


def restore_calls(module: GraphModule) -> None:
    for owner in module.modules():
        if isinstance(owner, GraphModule) and sum([_restore(node) for node in list(owner.graph.nodes)]):
            owner.recompile()


def checkpointed(body: GraphModule, *args: Any, **kwargs: Any) -> Any:
    """Dynamo's stand-in for a checkpoint draws other random numbers when it recomputes."""
    context = body.meta.get(CHECKPOINT_CONTEXT, noop_context_fn)
    return checkpoint(body, *args, **kwargs | {"use_reentrant": False, "context_fn": context})


def scaled_sum(x: torch.Tensor, scale: Any, first: Any, second: Any = None, divides: bool = False) -> torch.Tensor:
    """`add`, `addcmul` or `addcdiv`, which round once. A tensor as the scale is not read, so nothing waits for it."""
    if not isinstance(scale, torch.Tensor) and second is not None:
        return (torch.addcdiv if divides else torch.addcmul)(x, first, second, value=scale)
    dtype = torch.result_type(x, first)
    wide = torch.promote_types(dtype, torch.float32) if dtype.is_floating_point else dtype
    scale, first = (each.to(wide) if isinstance(each, torch.Tensor) else each for each in (scale, first))
    term = scale * first
    return (x + (term if second is None else term / second if divides else term * second)).to(dtype)


def _restore(node: Node) -> bool:
    """Dynamo splits `x.addcdiv_(a, b, value=v)` into `fma(a / b, v, x)`, where a 16-bit quotient can overflow, and
    likewise `addcmul_`, `torch.addcdiv`, and `add_` with a tensor for `alpha`."""
    if getattr(node.target, "__name__", None) == CHECKPOINT:
        node.target = checkpointed
        return True
    args: Any = node.args
    if str(node.target) == FMA:
        (term, scale, x), parts = args, []
    elif node.target is torch.add and "addcdiv" in (node.stack_trace or "") and _is_part(args[-1], node, torch.mul):
        x, (term, scale), parts = args[0], args[1].args, [args[1]]
    else:
        return False
    if _is_part(term, parts[0] if parts else node, torch.mul, torch.div):
        node.args, parts = (x, scale, *term.args, term.target is torch.div), [*parts, term]
    else:
        node.args = x, scale, term
    node.target = scaled_sum
    for part in parts:
        node.graph.erase_node(part)
    return True


def _is_part(arg: Any, user: Node, *targets: Any) -> bool:
    """Whether it is a call of one of these that only `user` uses, and came from the same place in the program."""
    is_call = isinstance(arg, Node) and arg.target in targets and not arg.kwargs
    return is_call and list(arg.users) == [user] and arg.stack_trace == user.stack_trace
