"""Rewrites a kernel's int64 arithmetic, exactly, on 32-bit halves. The vector unit only moves and casts 64 bits.

The new body has these instructions besides the IR's, and no other use of an int64:

- `low`, `high`: a half of a load, of a scalar or of a cast from float
- `shift_right`: an int32 shifted by `attr` bits, with zeros coming in
- `join`: the int64 that a store writes, from a low and a high half, or from an int32 alone
- `join_as_float`: the float nearest to the int64 that has these halves
"""

from dataclasses import dataclass, replace
from typing import NamedTuple

from npufuse.ir.kernel import Instr, Kernel, Store, Stride
from npufuse.ir.prims import BOOL, COMPARISONS, F32, I32, I64, DType

_LOWEST = -(2**31)


@dataclass(frozen=True, eq=False)
class _Word:
    """A value of the new body."""

    body: dict[Instr, int]
    position: int
    dtype: DType

    def emit(self, prim: str, dtype: DType, *args: "_Word", attr: int | str = 0) -> "_Word":
        instr = Instr(prim, dtype, tuple(arg.position for arg in args), attr)
        return _Word(self.body, self.body.setdefault(instr, len(self.body)), dtype)

    def like(self, other: "_Word | float") -> "_Word":
        return other if isinstance(other, _Word) else self.emit("const", self.dtype, attr=repr(other))

    def op(self, prim: str, *others: "_Word | float") -> "_Word":
        return self.emit(prim, BOOL if prim in COMPARISONS else self.dtype, self, *map(self.like, others))

    def to(self, dtype: DType) -> "_Word":
        return self.emit("cast", dtype, self)

    def select(self, chosen: "_Word", other: "_Word | int") -> "_Word":
        return self.emit("where", chosen.dtype, self, chosen, chosen.like(other))

    def __add__(self, other: "_Word | int") -> "_Word":
        return self.op("add", other)

    def __sub__(self, other: "_Word") -> "_Word":
        return self.op("sub", other)

    def __mul__(self, other: "_Word | float") -> "_Word":
        return self.op("mul", other)

    def __rshift__(self, bits: int) -> "_Word":
        return self.emit("shift_right", I32, self, attr=bits)

    def limbs(self) -> tuple["_Word", "_Word"]:
        """Its low and its high 16 bits."""
        return (self * 65536) >> 16, self >> 16

    def biased(self) -> "_Word":
        """With its top bit flipped, so that signed order is the unsigned order of the original."""
        return self + _LOWEST

    def carry(self, other: "_Word") -> "_Word":
        """1 where it is below `other`, both being unsigned."""
        return self.biased().op("lt", other.biased()).to(I32)


class _Long(NamedTuple):
    low: _Word
    high: _Word
    is_narrow: bool = False  # Whether it is known to fit in an int32.
    is_index: bool = False  # Whether it is also known not to be negative.


def _extended(word: _Word) -> _Long:
    return _Long(word, (word >> 31).op("neg"), is_narrow=True)


def _index(word: _Word) -> _Long:
    return _Long(word, word.like(0), is_narrow=True, is_index=True)


def _add(a: _Long, b: _Long) -> _Long:
    low = a.low + b.low
    return _Long(low, a.high + b.high + low.carry(a.low))


def _subtract(a: _Long, b: _Long) -> _Long:
    return _Long(a.low - b.low, a.high - b.high - a.low.carry(b.low))


def _negate(a: _Long) -> _Long:
    return _subtract(_index(a.low.like(0)), a)


def _multiply(a: _Long, b: _Long) -> _Long:
    (a0, a1), (b0, b1) = a.low.limbs(), b.low.limbs()
    middle, over = (a1 * b0 + ((a0 * b0) >> 16)).limbs()
    high = a1 * b1 + over + ((a0 * b1 + middle) >> 16)
    return _Long(a.low * b.low, high + a.low * b.high + a.high * b.low)


def _equal(a: _Long, b: _Long) -> _Word:
    if a.is_narrow and b.is_narrow:
        return a.low.op("eq", b.low)
    if a.is_index or b.is_index:  # As a label against the classes: each class then takes one comparison.
        index, other = (a, b) if a.is_index else (b, a)
        return other.high.op("eq", 0).select(other.low, -1).op("eq", index.low)
    return a.low.op("eq", b.low).op("and", a.high.op("eq", b.high))


def _ordered(prim: str, a: _Long, b: _Long) -> _Word:
    if a.is_narrow and b.is_narrow:
        return a.low.op(prim, b.low)
    by_low = a.high.op("eq", b.high).op("and", a.low.biased().op(prim, b.low.biased()))
    return a.high.op("lt", b.high).op("or", by_low)


def _select(condition: _Word, a: _Long, b: _Long) -> _Long:
    low = condition.select(a.low, b.low)
    if a.is_narrow and b.is_narrow:
        return _index(low) if a.is_index and b.is_index else _extended(low)
    return _Long(low, condition.select(a.high, b.high))


def _sum_limb(limb: _Word) -> _Long:
    """An int32 sum wraps, and a float sum of terms below 2^16 is near enough to tell how often."""
    wrapped = _extended(limb.op("reduce_sum"))
    wraps = (limb.to(F32).op("reduce_sum") - wrapped.low.to(F32)) * 2.0**-32
    return _Long(wrapped.low, wrapped.high + wraps.op("round").to(I32))


def _sum(a: _Long) -> _Long:
    bottom, top = map(_sum_limb, a.low.limbs())
    return _add(bottom, _Long(top.low * 65536, top.high * 65536 + (top.low >> 16) + a.high.op("reduce_sum")))


def _extreme(prim: str, a: _Long) -> _Long:
    if a.is_narrow:
        return _extended(a.low.op(prim))
    high = a.high.op(prim)
    candidates = a.high.op("eq", high).select(a.low.biased(), _LOWEST if prim == "reduce_max" else ~_LOWEST)
    return _Long(candidates.op(prim).biased(), high)


def _apply(prim: str, a: _Long, *others: _Long) -> _Long | _Word:
    match prim:
        case "add" | "sub" | "mul":
            return {"add": _add, "sub": _subtract, "mul": _multiply}[prim](a, *others)
        case "neg":
            return _negate(a)
        case "abs":
            return _select(a.high.op("lt", 0), _negate(a), a)
        case "eq":
            return _equal(a, *others)
        case "lt" | "le":
            return _ordered(prim, a, *others)
        case "min":
            return _select(_ordered("le", a, *others), a, *others)
        case "max":
            return _select(_ordered("le", a, *others), others[0], a)
        case "reduce_sum":
            return _sum(a)
        case "reduce_max" | "reduce_min":
            return _extreme(prim, a)
    return _Long(a.low.op(prim, *(b.low for b in others)), a.high.op(prim, *(b.high for b in others)))


class _Rewriter:
    def __init__(self, kernel: Kernel) -> None:
        self.kernel = kernel
        self.root = _Word({}, -1, I32)
        self.words: dict[int, _Word] = {}  # By their place in the old body. An int64 is here if it exists whole.
        self.longs: dict[int, _Long] = {}
        for value, instr in enumerate(kernel.body):
            result = self._translate(value, instr)
            if isinstance(result, _Long):
                self.longs[value] = result
            else:
                self.words[value] = result

    def _translate(self, value: int, instr: Instr) -> _Long | _Word:
        prim, dtype, args, attr = instr
        if args and args[-1] in self.longs:
            if prim == "cast":
                return self._cast(args[0], dtype)
            if prim == "where":
                return _select(self.words[args[0]], self.longs[args[1]], self.longs[args[2]])
            source = self.kernel.body[args[0]]
            if prim == "reduce_sum" and source.prim == "cast" and self.kernel.body[source.args[0]].dtype is BOOL:
                return _sum_limb(self.longs[args[0]].low)
            return _apply(prim, *(self.longs[arg] for arg in args))
        words = [self.words[arg] for arg in args]
        if dtype is not I64:
            return self.root.emit(prim, dtype, *words, attr=attr)
        if prim == "iota":  # `Limits.max_iota` keeps it within an int32.
            return _index(self.root.emit(prim, I32, attr=attr))
        if prim == "const":
            number = int(instr.number)
            low, high = self.root.like((number - _LOWEST) % 2**32 + _LOWEST), self.root.like(number >> 32)
            return _Long(low, high, _LOWEST <= number <= ~_LOWEST, 0 <= number <= ~_LOWEST)
        if prim == "cast" and words[0].dtype is not F32:
            return _index(words[0].to(I32)) if words[0].dtype is BOOL else _extended(words[0])
        whole = self.words[value] = self.root.emit(prim, I64, *words, attr=attr)
        return _Long(whole.emit("low", I32, whole), whole.emit("high", I32, whole))

    def _cast(self, value: int, dtype: DType) -> _Word:
        low, high, is_narrow, _ = self.longs[value]
        source = self.kernel.body[value]
        if dtype is I32:
            return low
        if is_narrow:
            return low.to(dtype)
        if dtype is BOOL:
            return low.op("or", high).to(BOOL)
        if source.prim == "load" and self.kernel.operands[source.slot].strides[-1] is Stride.UNIT:
            return self.words[value].to(F32)
        return low.emit("join_as_float", F32, low, high)

    def store(self, store: Store) -> Store:
        if store.value not in self.longs:
            return Store(store.operand, self.words[store.value].position)
        low, high, is_narrow, _ = self.longs[store.value]
        return Store(store.operand, low.emit("join", I64, *((low,) if is_narrow else (low, high))).position)


def split_int64(kernel: Kernel) -> Kernel:
    """The result may have values that no output needs, such as the high halves of what ends as an int32."""
    rewriter = _Rewriter(kernel)
    stores, column_sums = (tuple(map(rewriter.store, each)) for each in (kernel.stores, kernel.column_sums))
    return replace(kernel, body=tuple(rewriter.root.body), stores=stores, column_sums=column_sums)
