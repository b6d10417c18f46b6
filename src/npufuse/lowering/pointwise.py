"""Turns a formula on single elements into an op: promotion, broadcasting, rounding and the result's strides."""

import inspect
from collections.abc import Callable, Container, Sequence
from math import prod
from typing import Any

from npufuse.ir.expr import Array, Scalar, Value, broadcast, number
from npufuse.ir.prims import BOOL, FLOATS, DType
from npufuse.ir.trace import Trace
from npufuse.ir.view import Shape
from npufuse.lowering.infer import (
    Argument,
    Layout,
    can_cast,
    default_float,
    pointwise_strides,
    promote,
    require,
    strides_like,
)
from npufuse.lowering.registry import Declared, declare
from npufuse.refusal import Refusal
from npufuse.torch_private import OpOverload


def pointwise(
    *ops: OpOverload,
    operands: Sequence[int] = (0,),
    dtypes: frozenset[DType] = FLOATS,
    integers_to_float: bool = False,
    unrounded: int | None = None,
    constants: Container[float] = (),
    strides: Callable[..., Shape | None] | None = None,
    wraps_numbers: bool = True,
) -> Callable[[Declared], Declared]:
    """Declares the decorated formula for `ops`.

    The formula gets the op's arguments in the wide type of the promoted dtype, and its result is rounded to that dtype
    unless it is bool. It may also take the keyword `dtype`: the type to which its last operand was rounded.

    operands: the arguments that are promoted and rounded, in the order in which they decide the strides. Other numbers
        reach the formula unrounded, and other tensors are bool masks.
    integers_to_float: integer operands give a result in the default dtype, as for `sqrt`.
    unrounded: an operand that eager does not round when it has a single element.
    constants: values of a number that reach the formula as Python numbers.
    strides: gives the result's strides from the operands, if eager's kernel does not follow the usual rule.
    wraps_numbers: eager turns a number among the operands into a 0-dim tensor, which has a say in the strides.
    """

    def register(formula: Declared) -> Declared:
        takes_dtype = "dtype" in inspect.signature(formula).parameters

        def lower(trace: Trace, *args: Any, **keywords: Any) -> Array:
            given = [position for position in operands if args[position] is not None]
            dtype = promote(args[position] for position in given)
            if integers_to_float and not dtype.is_float:
                dtype = default_float()
            require(dtype in dtypes, Refusal.DTYPE)

            values = [arg if position in given else _parameter(arg, dtype) for position, arg in enumerate(args)]
            for position in given:
                arg = args[position]
                is_exact = position == unrounded and dtype.is_float and _is_one_element(arg, dtype)
                rounding = dtype.wide if is_exact else dtype
                values[position] = arg if _is_constant(arg, constants) else as_value(arg, rounding)
            keywords = {name: _parameter(arg, dtype) for name, arg in keywords.items()}
            value = formula(*values, **keywords, **({"dtype": rounding} if takes_dtype else {}))

            masks = [arg for position, arg in enumerate(args) if isinstance(arg, Array) and position not in given]
            inputs = [args[position] for position in given if wraps_numbers or isinstance(args[position], Array)]
            layouts = [(mask.shape, mask.strides) for mask in masks] + [_layout(arg, dtype) for arg in inputs]
            shape = broadcast(*[shape for shape, _ in layouts])
            result_strides = strides(*inputs) if strides else pointwise_strides(shape, tuple(layouts))
            dtype = BOOL if value.dtype is BOOL else dtype
            stored = trace.target.dtype if trace.target is not None and can_cast(dtype, trace.target.dtype) else dtype
            return trace.result(value.to(dtype).expand(shape), stored, result_strides)

        is_aten = all(op.namespace == "aten" for op in ops)  # A custom op's own kernel may have side effects.
        traits = {"is_pointwise": True, "is_probed": is_aten, "takes_numbers": True}
        declare(*ops, dtypes=dtypes, constants=constants, **traits)(lower)
        return formula

    return register


def as_value(arg: Argument, dtype: DType) -> Value:
    """A tensor or a number, rounded to `dtype` and ready for arithmetic."""
    if isinstance(arg, Array):
        return arg.rounded(dtype)
    value = number(arg, dtype)
    return value.rounded(dtype) if dtype.is_float else value


def _is_constant(arg: Argument, constants: Container[float]) -> bool:
    return isinstance(arg, int | float) and arg in constants


def _is_one_element(arg: Argument, dtype: DType) -> bool:
    """An expanded element counts, unless eager first copies it to another dtype."""
    return not isinstance(arg, Array) or (arg.view.numel if arg.dtype is dtype else prod(arg.shape)) <= 1


def _parameter(arg: Any, dtype: DType) -> Any:
    if isinstance(arg, Array):
        require(arg.dtype is BOOL, Refusal.DTYPE)
    return number(arg, dtype) if isinstance(arg, Scalar) else arg


def _layout(arg: Argument, dtype: DType) -> Layout:
    """Eager first copies an operand of another dtype, which closes its gaps."""
    if not isinstance(arg, Array):
        return (), ()
    return arg.shape, arg.strides if arg.dtype is dtype else strides_like(arg)
