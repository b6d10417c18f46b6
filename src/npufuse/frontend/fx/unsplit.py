"""Puts back, in Dynamo's graph, the calls that Dynamo has replaced with ones that behave otherwise."""

import operator
import re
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
    kwargs |= {"use_reentrant": False, "context_fn": body.meta.get(CHECKPOINT_CONTEXT, noop_context_fn)}
    return checkpoint(body, *args, **kwargs)


def one_hot(tensor: torch.Tensor, num_classes: int = -1) -> torch.Tensor:
    """On fake tensors torch compares with a range, and so gives a row of zeros where eager raises."""
    if num_classes <= 0 or tensor.dtype is not torch.int64:
        return torch.nn.functional.one_hot(tensor, num_classes)
    return tensor.new_zeros(*tensor.shape, num_classes).scatter_(-1, tensor.unsqueeze(-1), 1)


def scaled_sum(x: torch.Tensor, scale: Any, first: Any, second: Any = None, divides: bool = False) -> torch.Tensor:
    """`add`, `addcmul` or `addcdiv`, which round once. A tensor as the scale is not read, so nothing waits for it."""
    if not isinstance(scale, torch.Tensor):
        whole = torch.addcdiv if divides else torch.addcmul
        return torch.add(x, first, alpha=scale) if second is None else whole(x, first, second, value=scale)
    dtype = torch.result_type(x, first)
    wide = torch.promote_types(dtype, torch.float32) if dtype.is_floating_point else dtype
    term = scale.to(wide) * (first.to(wide) if isinstance(first, torch.Tensor) else first)
    return (x + (term if second is None else term / second if divides else term * second)).to(dtype)


def scaled_update(x: torch.Tensor, *args: Any) -> torch.Tensor:
    return x.copy_(scaled_sum(x, *args))


def _restore(node: Node) -> bool:
    """Dynamo splits `x.addcdiv_(a, b, value=v)` into `a / b`, which can overflow in 16 bits, and an `fma`, or a product
    and a sum. It does likewise for `addcmul_`, `torch.addcdiv`, and `add_` with `alpha`."""
    if getattr(node.target, "__name__", None) == CHECKPOINT:
        node.target = checkpointed
        return True
    if node.target is torch.nn.functional.one_hot:
        node.target = one_hot
        return True
    args: Any = node.args
    code = (node.stack_trace or "").rpartition('File "')[2]
    is_sum = node.target in (torch.add, "add_") and not node.kwargs and re.search(r"addc(mul|div)|alpha *=", code)
    if str(node.target) == FMA:
        (term, scale, x), parts = args, []
    elif is_sum and _is_part(args[-1], node):
        x, (term, scale), parts = args[0], args[1].args, [args[1]]
    else:
        return False
    if _is_part(term, parts[0] if parts else node, torch.div) and not re.search("alpha *=", code):
        node.args, parts = (x, scale, *term.args, term.target is torch.div), [*parts, term]
    else:
        node.args = x, scale, term
    node.op, node.target = "call_function", scaled_update if node.target == "add_" else scaled_sum
    for part in parts:
        node.graph.erase_node(part)
    return True


def _is_part(arg: Any, user: Node, *others: Any) -> bool:
    """Whether it is a product, or one of `others`, that only `user` uses, from the same place in the program."""
    is_call = isinstance(arg, Node) and arg.target in (torch.mul, operator.mul, *others) and not arg.kwargs
    return is_call and list(arg.users) == [user] and arg.stack_trace == user.stack_trace
