"""The functions from which an op's formula is built, beside the arithmetic and comparison operators of `Value`."""

from collections.abc import Callable

from npufuse.ir.expr import Value, ValueLike, apply, const
from npufuse.ir.prims import BOOL, PRIMITIVES

__all__ = [
    "Value", "ceil", "clamp", "copysign", "cos", "erf", "erfc", "exp", "expm1", "floor", "fma", "fmod", "isnan", "log",
    "log1p", "maximum", "minimum", "power", "round_even", "rsqrt", "sigmoid", "sign", "sin", "sqrt", "tanh", "trunc",
    "where",
]  # fmt: skip


def _primitive(prim: str) -> Callable[..., Value]:
    def function(*operands: ValueLike) -> Value:
        if len(operands) != PRIMITIVES[prim].arity:
            raise TypeError(f"{prim} was given {len(operands)} operands, and takes {PRIMITIVES[prim].arity}")
        return apply(prim, *operands)

    return function


sqrt, exp, expm1, log, log1p = map(_primitive, ("sqrt", "exp", "expm1", "log", "log1p"))
tanh, erf, erfc, sin, cos = map(_primitive, ("tanh", "erf", "erfc", "sin", "cos"))
floor, ceil, trunc, round_even = map(_primitive, ("floor", "ceil", "trunc", "round"))
power, fmod, copysign = map(_primitive, ("pow", "fmod", "copysign"))


def fma(a: Value, b: ValueLike, c: ValueLike) -> Value:
    """a * b + c, with no rounding in between where the hardware allows."""
    return apply("fma", a, b, c) if a.dtype.is_float else a * b + c


def maximum(a: ValueLike, b: ValueLike) -> Value:
    return a | b if isinstance(a, Value) and a.dtype is BOOL else apply("max", a, b)


def minimum(a: ValueLike, b: ValueLike) -> Value:
    return a & b if isinstance(a, Value) and a.dtype is BOOL else apply("min", a, b)


def clamp(x: Value, min: ValueLike | None = None, max: ValueLike | None = None) -> Value:
    x = x if min is None else maximum(x, min)
    return x if max is None else minimum(x, max)


def where(condition: Value, a: ValueLike, b: ValueLike) -> Value:
    """`a` where the condition holds, else `b`. At least one of the two must be a `Value`, to give the type."""
    if not isinstance(condition, Value) or condition.dtype is not BOOL:
        raise TypeError("the condition of where() must be a comparison of formula.Values, such as x != 0")
    if any(isinstance(branch, Value) and branch.dtype is BOOL for branch in (a, b)):
        return condition & a | ~condition & b
    return apply("where", a, b, condition=condition)


def isnan(x: Value) -> Value:
    return x != x


def sign(x: Value) -> Value:
    """1, -1 or 0. As in torch, that of a NaN is 0."""
    return where(x > 0, 1, where(x < 0, -1, const(0, x.dtype)))


def rsqrt(x: Value) -> Value:
    return 1 / sqrt(x)


def sigmoid(x: Value) -> Value:
    return 1 / (1 + exp(-x))
