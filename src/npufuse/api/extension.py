"""Lets users declare their own ops."""

import inspect
from collections.abc import Callable, Iterable
from typing import Any

import torch

from npufuse.backends.interpreter import DTYPES
from npufuse.ir.expr import Value
from npufuse.ir.prims import FLOATS
from npufuse.lowering import pointwise as pointwise_ops
from npufuse.lowering.registry import Function
from npufuse.torch_private import OpOverload, overload_of, parameters_of

_SUPPORTED = ("Tensor", "Optional[Tensor]", "number", "float", "int", "bool", "str")


def pointwise(op: Any, *, dtypes: Iterable[torch.dtype] | None = None) -> Callable[[Function], Function]:
    """Declares the decorated formula as what `op` does to each element, for every backend.

    op: an overload or packet of `torch.ops`, or the result of `torch.library.custom_op`. It returns one new tensor.
    dtypes: those in which to fuse it. The default is the floating ones.

    The formula takes the op's arguments, tensors and numbers alike as a `formula.Value`, and returns one. The tensors
    broadcast and promote as in `torch.add`. The formula runs in float32 for 16-bit tensors, and is rounded once.
    """
    overload = overload_of(op)
    if not isinstance(overload, OpOverload):
        raise TypeError(f"pointwise() takes an op of torch.ops or a torch.library.custom_op, not {op!r}")
    parameters = parameters_of(overload)
    operands = [at for at, each in enumerate(parameters) if "Tensor" in each.type]
    if unsupported := [each.name for each in parameters if each.type not in _SUPPORTED or each.is_written]:
        raise TypeError(f"{overload} is not pointwise: {', '.join(unsupported)} is written, or no tensor or number")
    if not operands or parameters[operands[-1]].is_keyword:
        raise TypeError(f"{overload} is not pointwise: it needs tensors, as positional arguments")
    dtypes = None if dtypes is None else list(dtypes)
    if unknown := [dtype for dtype in dtypes or () if dtype not in DTYPES]:
        raise ValueError(f"dtypes cannot hold {unknown[0]!r}. The choices are: {', '.join(map(str, DTYPES))}.")
    fused = FLOATS if dtypes is None else frozenset(DTYPES[dtype] for dtype in dtypes)

    def register(formula: Function) -> Function:
        try:
            keywords = {each.name: None for each in parameters if each.is_keyword}
            inspect.signature(formula).bind(*[None] * (len(parameters) - len(keywords)), **keywords)
        except TypeError as error:
            raise TypeError(f"the formula must take the arguments of {overload}: {error}") from None

        def checked(*args: Any, **kwargs: Any) -> Value:
            if not isinstance(value := formula(*args, **kwargs), Value):
                raise TypeError(f"the formula for {overload} returned {value!r}, not a formula.Value")
            return value

        pointwise_ops.pointwise(overload, operands=operands, dtypes=fused)(checked)
        return formula

    return register
