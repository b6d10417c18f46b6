"""Element types and the primitives that every op is written in.

Arithmetic happens only in the five wide types. A narrow type (16-bit floats, 8- and 16-bit integers) appears only as
the result of a load or a cast, and is consumed only by a cast or a store, so each rounding is an explicit cast.
"""

from enum import Enum, StrEnum, auto
from typing import NamedTuple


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


class Kind(Enum):
    """What a backend may assume of a primitive without knowing its name."""

    ARITHMETIC = auto()  # Its result is exact, or rounded once.
    ROUNDING = auto()  # From a float to a whole number of the same type.
    ELEMENTARY = auto()  # A function that each backend approximates.
    COMPARISON = auto()  # Its result is bool.
    BITWISE = auto()
    SELECTION = auto()  # Its first operand is bool.
    REDUCTION = auto()  # It combines over all of a kernel's reduced axes.


class Primitive(NamedTuple):
    """The operands share one type, which is also the result's unless `kind` says otherwise."""

    kind: Kind
    arity: int
    dtypes: frozenset[DType]  # Those that it computes in.
    cost: int = 1  # Roughly how many additions it is worth.


def _each(names: str, primitive: Primitive) -> dict[str, Primitive]:
    return dict.fromkeys(names.split(), primitive)


PRIMITIVES: dict[str, Primitive] = {
    **_each("neg abs", Primitive(Kind.ARITHMETIC, 1, _NUMBER)),
    "sqrt": Primitive(Kind.ARITHMETIC, 1, _REAL, 4),
    **_each("exp expm1 log log1p tanh erf erfc sin cos", Primitive(Kind.ELEMENTARY, 1, _REAL, 16)),
    **_each("floor ceil trunc round", Primitive(Kind.ROUNDING, 1, _REAL)),  # `round` sends ties to even.
    # A float's exponent field less its bias: in float32, -127 for zeros and subnormals, and 128 if it is not finite.
    "exponent": Primitive(Kind.ARITHMETIC, 1, _REAL, 3),
    "pow2": Primitive(Kind.ARITHMETIC, 1, _REAL, 5),  # 2^round(x), kept within the normal numbers. A NaN stays one.
    **_each("add sub mul", Primitive(Kind.ARITHMETIC, 2, _NUMBER)),  # Integers wrap.
    **_each("max min", Primitive(Kind.ARITHMETIC, 2, _NUMBER)),  # A NaN on either side is the result.
    # These four are as in C.
    "div": Primitive(Kind.ARITHMETIC, 2, _REAL, 4),
    "pow": Primitive(Kind.ELEMENTARY, 2, _REAL, 48),
    "fmod": Primitive(Kind.ARITHMETIC, 2, _REAL, 48),
    "copysign": Primitive(Kind.ARITHMETIC, 2, _REAL),
    **_each("eq lt le", Primitive(Kind.COMPARISON, 2, _NUMBER)),
    **_each("and or xor", Primitive(Kind.BITWISE, 2, _BITS)),
    "not": Primitive(Kind.BITWISE, 1, _BITS),
    # A count that is negative or not below the width shifts every bit out; `shr` copies the sign in.
    **_each("shl shr", Primitive(Kind.BITWISE, 2, _WHOLE)),
    "fma": Primitive(Kind.ARITHMETIC, 3, _REAL),  # a * b + c, rounded once where the hardware can.
    "where": Primitive(Kind.SELECTION, 3, _NUMBER),
    **_each("reduce_sum reduce_max reduce_min", Primitive(Kind.REDUCTION, 1, _NUMBER)),
}


def of_kind(*kinds: Kind) -> frozenset[str]:
    return frozenset(name for name, primitive in PRIMITIVES.items() if primitive.kind in kinds)


COMPARISONS = of_kind(Kind.COMPARISON)
REDUCTIONS = of_kind(Kind.REDUCTION)

_COSTS = {name: primitive.cost for name, primitive in PRIMITIVES.items()}
_COSTS |= {"load": 0, "scalar": 0, "const": 0, "iota": 1, "cast": 1, "take": 4}


def cost(prim: str) -> int:
    """Roughly how many additions an instruction is worth."""
    return _COSTS[prim]
