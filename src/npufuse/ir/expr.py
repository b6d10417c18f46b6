"""The expressions in which ops are written. They broadcast as tensors do, but never promote: casts are explicit."""

from collections.abc import Callable, Sequence
from functools import lru_cache
from typing import Any, NamedTuple

from npufuse.ir.prims import BOOL, COMPARISONS, F32, F64, I8, I16, I32, I64, PRIMITIVES, U8, DType
from npufuse.ir.view import Shape, View
from npufuse.refusal import Refusal, Refused

_RANGES = {U8: range(2**8), **{t: range(-(2 ** (8 * t.size - 1)), 2 ** (8 * t.size - 1)) for t in (I8, I16, I32, I64)}}


@lru_cache(maxsize=4096)
def broadcast(*shapes: Shape) -> Shape:
    result = [1] * max(map(len, shapes))
    for shape in shapes:
        for axis, size in enumerate(shape, len(result) - len(shape)):
            if result[axis] == 1:
                result[axis] = size
            elif size not in (1, result[axis]):
                raise Refused(Refusal.ARGUMENTS)
    return tuple(result)


def spliced(shape: Shape, axis: int, *sizes: int) -> Shape:
    """`shape` with the size at `axis` replaced by any number of others."""
    return (*shape[:axis], *sizes, *shape[axis + 1 :])


class Value:
    """A tensor-shaped expression. A Python number beside it becomes a constant of its type."""

    __slots__ = ("args", "attr", "dtype", "prim", "shape")

    def __init__(self, prim: str, dtype: DType, args: tuple["Value", ...], attr: Any = 0, shape: Shape = ()) -> None:
        self.prim, self.dtype, self.args, self.attr, self.shape = prim, dtype, args, attr, shape

    def to(self, dtype: DType) -> "Value":
        value = self
        detour = I64 if self.dtype is F64 and dtype is U8 else dtype.wide  # As eager, which keeps the low bits so.
        for hop in (self.dtype.wide, detour, dtype.wide, dtype) if dtype is not self.dtype else ():
            if hop is not value.dtype:
                value = Value("cast", hop, (value,), shape=self.shape)
        return value

    def widen(self) -> "Value":
        return self.to(self.dtype.wide)

    def rounded(self, dtype: DType) -> "Value":
        """What is left of this value in `dtype`, ready for more arithmetic."""
        return self.to(dtype).widen()

    def expand(self, shape: Shape) -> "Value":
        if self.shape != shape and broadcast(self.shape, shape) != shape:
            raise Refused(Refusal.ARGUMENTS)
        return Value(self.prim, self.dtype, self.args, self.attr, shape)

    def eq(self, other: "ValueLike") -> "Value":
        return ~(self ^ other) if self.dtype is BOOL else apply("eq", self, other)

    def __eq__(self, other: object) -> "Value":  # type: ignore[override]
        return self.eq(other) if isinstance(other, Value | int | float) else NotImplemented

    def __ne__(self, other: object) -> "Value":  # type: ignore[override]
        return ~self.eq(other) if isinstance(other, Value | int | float) else NotImplemented

    def __add__(self, other: "ValueLike") -> "Value":
        return apply("add", self, other)

    def __sub__(self, other: "ValueLike") -> "Value":
        return apply("sub", self, other)

    def __rsub__(self, other: float) -> "Value":
        return apply("sub", other, self)

    def __mul__(self, other: "ValueLike") -> "Value":
        return apply("mul", self, other)

    def __truediv__(self, other: "ValueLike") -> "Value":
        return apply("div", self, other)

    def __rtruediv__(self, other: float) -> "Value":
        return apply("div", other, self)

    def __pow__(self, exponent: "ValueLike") -> "Value":
        cheap = None if isinstance(exponent, Value) else CHEAP_POWERS.get(exponent)
        return cheap(self) if cheap else apply("pow", self, exponent)

    def __rpow__(self, base: float) -> "Value":
        return apply("pow", base, self)

    def __neg__(self) -> "Value":
        return apply("neg", self)

    def __abs__(self) -> "Value":
        return apply("abs", self)

    def __lt__(self, other: "ValueLike") -> "Value":
        return apply("lt", self, other)

    def __le__(self, other: "ValueLike") -> "Value":
        return apply("le", self, other)

    def __gt__(self, other: "ValueLike") -> "Value":
        return apply("lt", other, self)

    def __ge__(self, other: "ValueLike") -> "Value":
        return apply("le", other, self)

    def __and__(self, other: "ValueLike") -> "Value":
        return apply("and", self, other)

    def __or__(self, other: "ValueLike") -> "Value":
        return apply("or", self, other)

    def __xor__(self, other: "ValueLike") -> "Value":
        return apply("xor", self, other)

    def __invert__(self) -> "Value":
        return apply("not", self)

    def __bool__(self) -> bool:
        raise TypeError("an expression has no truth value while an op is lowered: use where()")

    __hash__ = object.__hash__  # As a key, an expression is only itself.
    __radd__ = __add__
    __rmul__ = __mul__


ValueLike = Value | float

# The exponents for which eager, too, multiplies, divides or takes a root.
CHEAP_POWERS: dict[float, Callable[[Value], Value]] = {
    0: lambda x: const(1, x.dtype),
    1: lambda x: x,
    2: lambda x: x * x,
    3: lambda x: x * x * x,
    0.5: lambda x: apply("sqrt", x),
    -0.5: lambda x: 1 / apply("sqrt", x),
    -1: lambda x: 1 / x,
    -2: lambda x: 1 / (x * x),
}


class Array(Value):
    """A value that lies in memory: an argument, a result or a temporary."""

    __slots__ = ()

    def __init__(self, view: View) -> None:
        super().__init__("load", view.dtype, (), view, view.shape)

    @property
    def view(self) -> View:
        return self.attr

    @property
    def strides(self) -> Shape:
        return self.attr.strides

    def narrow(self, axis: int, start: int, length: int, step: int = 1) -> "Array":
        return Array(self.view.narrow(axis, start, length, step))

    def reshape(self, shape: Shape) -> "Array":
        """Adds or drops axes of size 1."""
        moving = [(size, stride) for size, stride in zip(self.shape, self.strides, strict=True) if size != 1]
        if [size for size, _ in moving] != [size for size in shape if size != 1]:
            raise Refused(Refusal.ARGUMENTS)
        strides = tuple(1 if size == 1 else moving.pop(0)[1] for size in shape)
        return Array(self.view._replace(shape=tuple(shape), strides=strides))

    def permute(self, order: Sequence[int]) -> "Array":
        return Array(self.view.remap(tuple(self.shape[axis] for axis in order), tuple((axis, 1) for axis in order)))

    def split(self, axis: int, inner: int) -> "Array":
        """Makes two axes of one. The second has the size `inner`, which divides the old size."""
        shape = spliced(self.shape, axis, self.shape[axis] // inner, inner)
        strides = spliced(self.strides, axis, self.strides[axis] * inner, self.strides[axis])
        return Array(self.view._replace(shape=shape, strides=strides))


class Scalar(NamedTuple):
    """A number that is only known at launch.

    `sample` stands for every number of its type and size class (see `lower.key`), so lowering may
    ask whether it fits a type, and nothing finer.
    """

    slot: int
    sample: float
    dtype: DType | None = None  # Set if the number came as a 0-dim host tensor, which promotes differently.


def number(source: Scalar | float, dtype: DType) -> Value:
    """A launch scalar or a constant in the wide type of `dtype`. It is refused if eager would wrap it or raise."""
    sample = source.sample if isinstance(source, Scalar) else source
    if dtype.is_float:
        too_large = dtype.wide is F32 and F32.largest < abs(sample) < float("inf")
        fits = not too_large and (isinstance(sample, float) or abs(sample) < 2**53)
    elif isinstance(sample, float):
        raise Refused(Refusal.FLOAT_FOR_INTEGER)
    else:
        fits = isinstance(sample, bool) or (dtype is not BOOL and sample in _RANGES[dtype])
    if not fits:
        raise Refused(Refusal.SCALAR)
    return Value("scalar", dtype.wide, (), source.slot) if isinstance(source, Scalar) else const(sample, dtype.wide)


def const(value: float, dtype: DType) -> Value:
    """It is refused if an integer type would change it, as it would the 0.5 of `count < 0.5`."""
    if not dtype.is_float:
        if value % 1:
            raise Refused(Refusal.FLOAT_FOR_INTEGER)
        if int(value) not in _RANGES.get(dtype, (0, 1)):
            raise Refused(Refusal.SCALAR)
    return Value("const", dtype, (), repr(float(value) if dtype.is_float else int(value)))


def apply(prim: str, *operands: ValueLike, condition: Value | None = None) -> Value:
    """A primitive of operands that share a wide type."""
    dtype = next((operand.dtype for operand in operands if isinstance(operand, Value)), None)
    if dtype is None:
        raise TypeError(f"{prim} of Python numbers alone has no dtype: one operand must be a formula.Value")
    args = [operand if isinstance(operand, Value) else const(operand, dtype) for operand in operands]
    if any(arg.dtype is not dtype for arg in args):
        raise TypeError(
            f"{prim} of {' and '.join(arg.dtype for arg in args)}: cast the operands to one type with .to()"
        )
    if dtype not in PRIMITIVES[prim].dtypes:
        raise Refused(Refusal.DTYPE)
    if condition is not None:
        args.insert(0, condition)
    shape = args[0].shape
    for arg in args:
        if arg.shape and arg.shape != shape:
            shape = broadcast(shape, arg.shape)
    return Value(prim, BOOL if prim in COMPARISONS else dtype, tuple(args), shape=shape)
