"""Lets users declare their own ops."""

import inspect
import itertools
from collections.abc import Callable, Collection, Iterable
from typing import Any

import torch

from npufuse.backends.interpreter import DTYPES
from npufuse.ir.expr import Value, const
from npufuse.ir.prims import FLOATS, DType
from npufuse.lowering import pointwise as pointwise_ops
from npufuse.lowering.registry import Declared
from npufuse.refusal import Refusal, Refused
from npufuse.torch_private import OpOverload, overload_of, parameters_of, returns_one_tensor

_SUPPORTED = ("Tensor", "Optional[Tensor]", "number", "float", "int", "bool", "str")


def pointwise(op: Any, *, dtypes: Iterable[torch.dtype] | None = None) -> Callable[[Declared], Declared]:
    """Declares the decorated formula as what `op` does to each element, for every backend.

    op: an overload or packet of `torch.ops`, or the result of `torch.library.custom_op`. It returns one new tensor.
    dtypes: those in which to fuse it. The default is the floating ones.

    The formula takes the op's arguments, tensors and numbers alike as a `formula.Value`, and returns one. The tensors
    broadcast and promote as in `torch.add`. The formula runs in float32 for 16-bit tensors, and is rounded once.
    It is tried at once, so a mistake in it raises `TypeError` here.
    """
    overload = overload_of(op)
    if not isinstance(overload, OpOverload):
        raise TypeError(f"pointwise() takes an op of torch.ops or a torch.library.custom_op, not {op!r}")
    if reason := why_not_pointwise(overload):
        raise TypeError(f"{overload} is not pointwise: {reason}")
    operands = [at for at, each in enumerate(parameters_of(overload)) if "Tensor" in each.type]
    dtypes = None if dtypes is None else list(dtypes)
    if unknown := [dtype for dtype in dtypes or () if dtype not in DTYPES]:
        raise ValueError(f"dtypes cannot hold {unknown[0]!r}. The choices are: {', '.join(map(str, DTYPES))}.")
    fused = FLOATS if dtypes is None else frozenset(DTYPES[dtype] for dtype in dtypes)

    def register(formula: Declared) -> Declared:
        def checked(*args: Any, **kwargs: Any) -> Value:
            dtype = next(args[at].dtype for at in operands if args[at] is not None)

            def as_value(arg: Any) -> Any:
                """A number that the caller left to its default is a Python number until here."""
                return const(arg, dtype) if type(arg) in (int, float) else arg

            value = formula(*map(as_value, args), **{name: as_value(arg) for name, arg in kwargs.items()})
            if not isinstance(value, Value):
                raise TypeError(f"it returned {value!r}, not a formula.Value")
            return value

        _check_arguments(overload, formula)
        _try_out(overload, checked, {dtype.wide for dtype in fused})
        pointwise_ops.pointwise(overload, operands=operands, dtypes=fused)(checked)
        return formula

    return register


def why_not_pointwise(op: OpOverload) -> str | None:
    """What in the op's schema rules out a formula, if anything does."""
    parameters = parameters_of(op)
    tensors = [each for each in parameters if "Tensor" in each.type]
    if unsupported := [each.name for each in parameters if each.type not in _SUPPORTED or each.is_written]:
        return f"{', '.join(unsupported)} is written, or no tensor or number"
    if not tensors or tensors[-1].is_keyword:
        return "it needs tensors, as positional arguments"
    return None if returns_one_tensor(op) else "it must return one tensor"


def _check_arguments(op: OpOverload, formula: Callable[..., Value]) -> None:
    keywords = {each.name: None for each in parameters_of(op) if each.is_keyword}
    try:
        inspect.signature(formula).bind(*[None] * (len(parameters_of(op)) - len(keywords)), **keywords)
    except TypeError as error:
        raise TypeError(f"the formula must take the arguments of {op}: {error}") from None


def _try_out(op: OpOverload, formula: Callable[..., Value], dtypes: Collection[DType]) -> None:
    """Runs the formula on stand-ins, with each setting of its flags. A string can only be tried at its default."""
    parameters = parameters_of(op)
    if any(each.type == "str" and not each.is_optional for each in parameters):
        return
    refusals: list[Refusal | None] = []
    for dtype in sorted(dtypes):
        stand_in = Value("scalar", dtype, ())
        choices = [{"bool": (False, True), "str": (each.default,)}.get(each.type, (stand_in,)) for each in parameters]
        for values in itertools.product(*choices):
            given = {each.name: value for each, value in zip(parameters, values, strict=True)}
            keywords = {each.name: given.pop(each.name) for each in parameters if each.is_keyword}
            try:
                formula(*given.values(), **keywords)
            except Refused as refused:
                refusals.append(refused.reason)
            except Exception as error:
                raise TypeError(f"the formula for {op} fails in {dtype}: {error}") from error
            else:
                refusals.append(None)
    if set(refusals) == {Refusal.DTYPE}:
        raise TypeError(
            f"the formula for {op} fails in each of its dtypes: it applies an operation to a type that lacks it,"
            " such as & to floats, / to integers or + to comparisons"
        )
