"""Each primitive and cast of the IR as vector instructions. A bool is a mask, with one bit for each lane."""

import operator
from collections.abc import Callable
from dataclasses import replace
from functools import partial

from npufuse.backends.ascend.codegen import functions
from npufuse.backends.ascend.codegen.vector import C_TYPES, FLOAT, HALF, INT, LONG, MASK, Lanes
from npufuse.ir.prims import BOOL, DType


def _absolute(x: Lanes) -> Lanes:
    return x.combine("Max", -x) if x.type == INT else x.apply("Abs")


# On int32, Compare tests equality whichever mode it is given.
def _at_most(a: Lanes, b: Lanes) -> Lanes:
    return a.combine("Min", b).eq(a) if a.type == INT else a.compare("LE", b)


def _less(a: Lanes, b: Lanes) -> Lanes:
    return ~_at_most(b, a) if a.type == INT else a < b


PRIMITIVES: dict[str, Callable[..., Lanes]] = {
    "neg": operator.neg,
    "abs": _absolute,
    "sqrt": lambda x: x.apply("Sqrt"),
    "exp": lambda x: x.apply("Exp"),
    "log": lambda x: x.apply("Ln"),
    "expm1": functions.expm1,
    "log1p": functions.log1p,
    "tanh": functions.tanh,
    "erf": functions.erf,
    "erfc": functions.erfc,
    "sin": functions.sin,
    "cos": functions.cos,
    "floor": partial(functions.whole, "FLOOR"),
    "ceil": partial(functions.whole, "CEIL"),
    "trunc": partial(functions.whole, "TRUNC"),
    "round": partial(functions.whole, "RINT"),
    "exponent": functions.exponent,
    "pow2": functions.pow2,
    "add": operator.add,
    "sub": operator.sub,
    "mul": operator.mul,
    "div": operator.truediv,
    "max": lambda a, b: a.combine("Max", b),
    "min": lambda a, b: a.combine("Min", b),
    "pow": functions.power,
    "fmod": functions.fmod,
    "copysign": functions.copysign,
    "eq": Lanes.eq,
    "lt": _less,
    "le": _at_most,
    "and": operator.and_,
    "or": operator.or_,
    "xor": lambda a, b: (a | b) & ~(a & b),
    "not": operator.invert,
    "fma": Lanes.multiply_add,
    "where": Lanes.select,
}


def cast(x: Lanes, dtype: DType) -> Lanes:
    type = MASK if dtype is BOOL else C_TYPES[dtype]
    if type == x.type:
        return x
    if type == MASK:
        return ~x.eq(0)  # The mode NE is false for a NaN.
    if x.type == MASK:
        return x.select(x.code.constant(1, type), 0)
    if type in (INT, LONG):
        return x.cast(type, "TRUNC")
    return x.cast(type, "NONE" if type == FLOAT and x.type not in (INT, LONG) else "RINT")


def half_of(x: Lanes, which: str) -> Lanes:
    """The "low" or the "high" 32 bits of an int64."""
    if x.is_scalar:
        return replace(x, type=INT, source=f"static_cast<int32_t>({x.source} >> {32 if which == 'high' else 0})")
    function = "oddLanes" if which == "high" else "evenLanes"
    return x.code.compute(function, INT, x.viewed(INT), x.code.count, in_place=False)


def join(low: Lanes, high: Lanes | None = None) -> Lanes:
    """The int64 with these halves.

    No fast instruction interleaves lanes, but a cast of the float n * 2^32 puts n in the high half. A float holds only
    24 bits of n, so it goes in two pieces.
    """
    code, whole = low.code, low.cast(LONG, "NONE")
    if high is not None:
        missing = high + (low >> 31)  # The cast has filled the high half with the low one's sign.
        top = missing >> 16 << 16
        for piece in (missing - top, top):
            term, before = (piece.cast(FLOAT, "RINT") * 2.0**32).cast(LONG, "RINT"), whole
            whole = code.fresh(LONG)
            code.call("Add", *(each.viewed(INT) for each in (whole, before, term)), f"{code.count} * 2", in_place=True)
    return whole


def bool_as_half(mask: Lanes) -> Lanes:
    """Half is the only type that casts to and from the bytes in which memory holds a bool."""
    return mask.select(mask.code.constant(1, HALF), 0)
