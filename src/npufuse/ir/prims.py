"""Element types and the primitives that every op is written in.

Arithmetic happens only in the five wide types. A narrow type (16-bit floats, 8- and 16-bit integers) appears only as
the result of a load or a cast, and is consumed only by a cast or a store, so each rounding is an explicit cast.
"""

from enum import StrEnum


class DType(StrEnum):
    """An element type. Its value is torch's name for it."""

    BOOL = "bool"
    U8 = "uint8"
    I8 = "int8"
    I16 = "int16"
    I32 = "int32"
    I64 = "int64"
    F16 = "float16"
    BF16 = "bfloat16"
    F32 = "float32"
    F64 = "float64"

    __hash__ = str.__hash__  # Enum's own hash is a Python call, and these sit in every cache key.

    @property
    def size(self) -> int:
        """Bytes per element."""
        return _SIZES[self]

    @property
    def is_float(self) -> bool:
        return self in FLOATS

    @property
    def largest(self) -> float:
        """The largest finite value of a float type."""
        return _LARGEST[self]

    @property
    def wide(self) -> "DType":
        """The type in which arithmetic on this type is done."""
        return _WIDER.get(self, self)


BOOL, U8, I8, I16, I32, I64, F16, BF16, F32, F64 = DType

_SIZES = {BOOL: 1, U8: 1, I8: 1, I16: 2, I32: 4, I64: 8, F16: 2, BF16: 2, F32: 4, F64: 8}
_LARGEST = {F16: 65504.0, BF16: (2 - 2**-7) * 2.0**127, F32: (2 - 2**-23) * 2.0**127, F64: (2 - 2**-52) * 2.0**1023}
_WIDER = {U8: I32, I8: I32, I16: I32, F16: F32, BF16: F32}

FLOATS = frozenset({F16, BF16, F32, F64})
INTEGERS = frozenset({U8, I8, I16, I32, I64})
NUMBERS = FLOATS | INTEGERS
EVERY_DTYPE = frozenset(DType)

_REAL = frozenset({F32, F64})
_WHOLE = frozenset({I32, I64})
_NUMBER = _REAL | _WHOLE
_BITS = _WHOLE | {BOOL}

# Each primitive's operand count and the types it computes in. The operands share one type, which is also the result's,
# except that a comparison gives bool and the first operand of `where` is bool.
PRIMS: dict[str, tuple[int, frozenset[DType]]] = {
    **dict.fromkeys(("neg", "abs"), (1, _NUMBER)),
    **dict.fromkeys(("sqrt", "exp", "expm1", "log", "log1p", "tanh", "erf", "erfc", "sin", "cos"), (1, _REAL)),
    **dict.fromkeys(("floor", "ceil", "trunc", "round"), (1, _REAL)),  # `round` sends ties to even.
    **dict.fromkeys(("add", "sub", "mul"), (2, _NUMBER)),  # Integers wrap.
    **dict.fromkeys(("max", "min"), (2, _NUMBER)),  # A NaN on either side is the result.
    **dict.fromkeys(("div", "pow", "fmod", "copysign"), (2, _REAL)),  # As in C.
    **dict.fromkeys(("eq", "lt", "le"), (2, _NUMBER)),
    **dict.fromkeys(("and", "or", "xor"), (2, _BITS)),
    "not": (1, _BITS),
    # A count that is negative or not below the width shifts every bit out; `shr` copies the sign in.
    **dict.fromkeys(("shl", "shr"), (2, _WHOLE)),
    "fma": (3, _REAL),  # a * b + c, rounded once where the hardware can.
    "where": (3, _NUMBER),
    # These combine over all of a kernel's reduced axes.
    **dict.fromkeys(("reduce_sum", "reduce_max", "reduce_min"), (1, _NUMBER)),
}

COMPARISONS = frozenset({"eq", "lt", "le"})
REDUCTIONS = frozenset({"reduce_sum", "reduce_max", "reduce_min"})

_COSTS = {
    **dict.fromkeys(("load", "scalar", "const"), 0),
    **dict.fromkeys(("div", "sqrt"), 4),
    **dict.fromkeys(("exp", "expm1", "log", "log1p", "tanh", "erf", "erfc", "sin", "cos"), 16),
    **dict.fromkeys(("pow", "fmod"), 48),
}


def cost(prim: str) -> int:
    """Roughly how many additions a primitive is worth, for choosing between computing a value twice and keeping it."""
    return _COSTS.get(prim, 1)
