"""Writes a recorded call as one node that PyTorch's own kernel runs, straight into the call's result."""

from collections.abc import Callable, Mapping, Sequence
from functools import cache
from typing import Any

import torch

from npufuse.backends.interpreter import TORCH_DTYPES
from npufuse.ir.expr import Array, Scalar
from npufuse.ir.stage import Vendor
from npufuse.lowering import registry
from npufuse.lowering.signature import Signature
from npufuse.torch_private import OpOverload, kernel_of, name_of, parameters_of

aten = torch.ops.aten
_COPIES = (aten.clone.default, aten._to_copy.default)


def unfused_node(signature: Signature) -> Vendor | None:
    """None if PyTorch would compute a large result elsewhere and copy it, or if the call is the vendor's anyway."""
    arrays = [tensor for tensor in signature.tensors if isinstance(tensor, Array)]
    is_ours = not any(isinstance(node, Vendor) for node in signature.trace.nodes)
    if (
        signature.recomputation
        or not is_ours
        or len(signature.stores) != 1
        or signature.returns_tuple
        or len(arrays) != len(signature.uses)
    ):
        return None
    loads, store = tuple(use.view for use in signature.uses), signature.stores[0]
    if signature.op in _COPIES:
        return Vendor(loads, store, (), run=_copy)
    # Without a float tensor, the arithmetic may depend on the default dtype, which can change before the flush.
    # A single number is copied, since the out= form of a loss would use it as room for every element's loss.
    form = _out_form(signature.op) if signature.outputs and store.shape else (signature.op, None)
    if form is None or not any(array.dtype.is_float for array in arrays):
        return None
    return Vendor(loads, store, tuple(range(signature.number_count)), run=_caller(signature, *form))


@cache
def _out_form(op: OpOverload) -> tuple[OpOverload, str] | None:
    """The overload that takes the same arguments and a result, unless it is generated from the functional one."""
    expected = [(each.name, each.type) for each in parameters_of(op)]
    for other in registry.overloads(op.namespace, name_of(op)):
        outs = [each.name for each in parameters_of(other) if each.is_out]
        inputs = [(each.name, each.type) for each in parameters_of(other) if not each.is_out]
        if len(outs) == 1 and inputs == expected and torch.Tag.generated not in other.tags:
            return other, outs[0]
    return None


def _copy(out: torch.Tensor, operands: Sequence[torch.Tensor], _: Sequence[float]) -> None:
    out.copy_(operands[0])


def _caller(signature: Signature, op: OpOverload, out_name: str | None) -> Callable[..., None]:
    kernel, args, kwargs = kernel_of(op), signature.args, signature.kwargs
    buffers, copies = [use.view.buffer for use in signature.uses], bool(signature.outputs) and not out_name

    def run(out: torch.Tensor, operands: Sequence[torch.Tensor], numbers: Sequence[float]) -> None:
        tensors = dict(zip(buffers, operands, strict=True))
        keywords = {name: real_argument(arg, tensors, numbers) for name, arg in kwargs.items()}
        if out_name:
            keywords[out_name] = out
        result = kernel(*[real_argument(arg, tensors, numbers) for arg in args], **keywords)
        if copies:
            out.copy_(result)

    return run


def real_argument(arg: Any, tensors: Mapping[int, torch.Tensor], numbers: Sequence[float]) -> Any:
    """One of a signature's arguments as PyTorch takes it, given a tensor for each of the signature's buffers."""
    if isinstance(arg, Array):
        return tensors[arg.view.buffer]
    if isinstance(arg, Scalar):
        return torch.tensor(numbers[arg.slot], dtype=TORCH_DTYPES[arg.dtype]) if arg.dtype else numbers[arg.slot]
    return [real_argument(each, tensors, numbers) for each in arg] if isinstance(arg, list) else arg
