"""The functions from which an op's formula is built, beside the arithmetic and comparison operators of `Value`."""

from collections.abc import Callable
from functools import partial

from npufuse.ir.expr import Value, ValueLike, apply
from npufuse.ir.prims import BOOL

__all__ = [
    "Value", "ceil", "copysign", "cos", "erf", "erfc", "exp", "expm1", "floor", "fma", "fmod", "isnan", "log", "log1p",
    "maximum", "minimum", "power", "round_even", "sigmoid", "sin", "sqrt", "tanh", "trunc", "where",
]  # fmt: skip


def _primitive(prim: str) -> Callable[..., Value]:
    return partial(apply, prim)


sqrt, exp, expm1, log, log1p = map(_primitive, ("sqrt", "exp", "expm1", "log", "log1p"))
tanh, erf, erfc, sin, cos = map(_primitive, ("tanh", "erf", "erfc", "sin", "cos"))
floor, ceil, trunc, round_even = map(_primitive, ("floor", "ceil", "trunc", "round"))
power, fmod, copysign = map(_primitive, ("pow", "fmod", "copysign"))


def fma(a: Value, b: ValueLike, c: ValueLike) -> Value:
    """a * b + c, with no rounding in between where the hardware allows."""
    return apply("fma", a, b, c) if a.dtype.is_float else a * b + c


def maximum(a: Value, b: ValueLike) -> Value:
    return a | b if a.dtype is BOOL else apply("max", a, b)


def minimum(a: Value, b: ValueLike) -> Value:
    return a & b if a.dtype is BOOL else apply("min", a, b)


def where(condition: Value, a: ValueLike, b: ValueLike) -> Value:
    """`a` where the condition holds, else `b`. At least one of the two must be a `Value`, to give the type."""
    if any(isinstance(branch, Value) and branch.dtype is BOOL for branch in (a, b)):
        return condition & a | ~condition & b
    return apply("where", a, b, condition=condition)


def isnan(x: Value) -> Value:
    return x != x


def sigmoid(x: Value) -> Value:
    return 1 / (1 + exp(-x))
