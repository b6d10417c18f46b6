"""Straight-line vector instructions over registers that have no address yet, written with Python's operators."""

import math
import re
import struct
from collections.abc import Callable
from dataclasses import dataclass, field, replace
from typing import NamedTuple

from npufuse.backends.ascend.rates import REPEAT_CYCLES, REPEAT_LANES
from npufuse.backends.sizes import divide_up
from npufuse.ir.prims import BF16, BOOL, F16, F32, I32, I64

FLOAT, INT, LONG, HALF, BYTE = "float", "int32_t", "int64_t", "half", "uint8_t"
MASK = "uint16_t"  # One bit for each lane. Bitwise instructions exist only in 16 bits.
_UNSIGNED = "uint32_t"
C_TYPES = {F32: FLOAT, I32: INT, I64: LONG, F16: HALF, BF16: "bfloat16_t", BOOL: BYTE}
# The bits that a lane takes in a register. Half of a mask's is padding to a whole block.
_LANE_BITS = {FLOAT: 32, INT: 32, _UNSIGNED: 32, LONG: 64, HALF: 16, C_TYPES[BF16]: 16, BYTE: 8, MASK: 2}

LANE_GROUP = 128  # `laneGroup` in prelude/walk.h.

# The calls between these two run only for a tile in which some lane has reached a bound (prelude/folds.h).
IF, END = "anyReaches", "}"


class Room(NamedTuple):
    """Bytes on chip, as `TileWalk::bytes` in prelude/walk.h takes them."""

    per_lane_group: int = 0
    per_row_group: int = 0
    per_eight_rows: int = 0
    fixed: int = 0

    def plus(self, other: "Room", times: int = 1) -> "Room":
        return Room(*(own + times * added for own, added in zip(self, other, strict=True)))

    def bytes(self, rows: int, pitch: int, skews: int = 0) -> int:
        return (
            self.per_lane_group * (divide_up(rows * pitch, LANE_GROUP) + skews)
            + self.per_row_group * divide_up(rows, LANE_GROUP)
            + self.per_eight_rows * divide_up(rows, 8)
            + self.fixed
        )


TILE = Room(per_lane_group=4 * LANE_GROUP)
COLUMN = Room(per_row_group=4 * LANE_GROUP)
BLOCKS = Room(per_eight_rows=8 * 32)  # One block for each row.
_BLOCK = Room(fixed=32)


@dataclass(eq=False)
class Register:
    room: Room
    kept: bool = False  # Whether it must outlast the visit to one tile.


class Tensor(NamedTuple):
    register: Register
    type: str


class VectorCall(NamedTuple):
    function: str
    arguments: tuple[Tensor | str, ...]
    written: int  # How many of the first arguments it writes.
    in_place: bool  # Whether the first may be the very memory of one that is read.

    @property
    def registers(self) -> list[Register]:
        return [each.register for each in self.arguments if isinstance(each, Tensor)]

    @property
    def rate(self) -> float:
        """The cycles of one repeat."""
        return REPEAT_CYCLES.get("GatherMask" if self.function in ("evenLanes", "oddLanes") else self.function, 1)

    @property
    def cycles(self) -> float:
        """For 64 lanes of a tile, with no bank conflict."""
        return self.rate * max([each.room.per_lane_group for each in self.registers], default=0) / TILE.per_lane_group


@dataclass(eq=False)
class Code:
    """Instructions over one tile or one column. The C variable `count` holds its lanes, in whole lane groups."""

    room: Room
    prologue: "Code | None" = None  # The code that runs once, before this.
    count: str = "count"
    calls: list[VectorCall] = field(default_factory=list)
    _results: dict[tuple[object, ...], "Lanes"] = field(default_factory=dict)

    def call(self, function: str, *arguments: "Lanes | str", written: int = 1, in_place: bool = False) -> None:
        operands = tuple(each.operand if isinstance(each, Lanes) else each for each in arguments)
        self.calls.append(VectorCall(function, operands, written, in_place))

    def over(self, room: Room, count: str) -> "Code":
        """The same sequence, for instructions that cover other lanes."""
        return replace(self, room=room, prologue=None, count=f"static_cast<int32_t>({count})")

    @property
    def usual_calls(self) -> list[VectorCall]:
        """Those that every tile takes, if no copy of a dying value has to be made."""
        calls, is_rare = [], False
        for call in self.calls:
            if not is_rare and not (call.function == "copyLanes" and call.in_place):
                calls.append(call)
            is_rare = call.function == IF or (is_rare and call.function != END)
        return calls

    def fresh(self, type: str, room: Room | None = None) -> "Lanes":
        own = Room(*(size * _LANE_BITS[type] // 32 for size in self.room))
        return Lanes(self, type, Register(room or own))

    def compute(self, function: str, type: str, *arguments: "Lanes | str", in_place: bool = True) -> "Lanes":
        """The result of an instruction that has no other effect, so that one call serves all who ask."""
        key = (function, type, *arguments)
        if key not in self._results:
            self._results[key] = self.fresh(type)
            self.call(function, self._results[key], *arguments, in_place=in_place)
        return self._results[key]

    def shared(self, function: "Function", x: "Lanes") -> "Lanes":
        """`function(x)`, written only for the first who asks."""
        if (function, x) not in self._results:
            self._results[function, x] = function(x)
        return self._results[function, x]

    def block(self, scalar: "Lanes") -> "Lanes":
        """One block full of a scalar. With strides of 0 it serves an instruction that takes no scalar, at no cost."""
        key = ("block", scalar.type, scalar.source)
        if key not in self._results:
            self._results[key] = Lanes(self, scalar.type, Register(_BLOCK, kept=True))
            self.call("Duplicate", self._results[key], scalar, "8")
        return self._results[key]

    def mended(self, usual: "Lanes", measure: "Function", bound: float, mend: "Function") -> "Lanes":
        """`usual` or, in a tile where `measure(usual)` is anywhere NaN or not below `bound`, `mend(usual)`.

        That must leave the other lanes as they are, so that no value depends on the tiling.
        """
        result, scratch = usual.copied(), (self.fresh(BYTE).viewed(FLOAT), self.fresh(FLOAT, COLUMN))
        shape = ("rows", "visit.columns", "walk.pitch") if self.room == TILE else ("1", "rows", "laneGroup")
        self.call(IF, *scratch, measure(result), result.like(bound), *shape, written=2)
        known = dict(self._results)
        self.call("copyLanes", result, mend(result), self.count)
        self._results.clear()  # What the branch has computed may not exist after it.
        self._results.update(known)
        self.call(END, written=0)
        return result

    def constant(self, number: float, type: str) -> "Lanes":
        if type == INT:
            return Lanes(self, type, f"int32_t({(int(number) + 2**31) % 2**32 - 2**31})")
        (bits,) = struct.unpack("I", struct.pack("f", number))
        (rounded,) = struct.unpack("f", struct.pack("I", bits))
        text = f"{float(f'{rounded:.9g}')}f" if math.isfinite(rounded) else f"floatWithBits({bits:#x})"
        return Lanes(self, type, text if type == FLOAT else f"{type}({text})")


def _against_block(source: int, lanes: int = REPEAT_LANES) -> tuple[str, ...]:
    """The mask, repeats and strides of an instruction whose source with this number is one block."""
    moves = ", ".join("0" if index == source else "{0}" for index in range(2))
    strides = f"BinaryRepeatParams(1, {moves.format(1)}, 8, {moves.format(8)})"
    return f"uint64_t({lanes})", "uint8_t(count / repeatLanes)", strides


Function = Callable[["Lanes"], "Lanes"]

_INT_CONSTANT = re.compile(r"int32_t\((-?\d+)\)")
_MIRRORED = {"LT": "GT", "LE": "GE", "EQ": "EQ", "GT": "LT", "GE": "LE"}


@dataclass(frozen=True)
class Lanes:
    """A register, or the C expression of a scalar that all lanes share. Each operator is what the hardware does."""

    code: Code
    type: str
    source: Register | str

    @property
    def is_scalar(self) -> bool:
        return isinstance(self.source, str)

    @property
    def register(self) -> Register:
        assert isinstance(self.source, Register)
        return self.source

    @property
    def operand(self) -> Tensor | str:
        return self.source if isinstance(self.source, str) else Tensor(self.source, self.type)

    def like(self, other: "Lanes | float") -> "Lanes":
        return other if isinstance(other, Lanes) else self.code.constant(other, self.type)

    def filled(self) -> "Lanes":
        """The same in a register. A scalar is written out for each use, since holding it would shrink the tile."""
        if not self.is_scalar:
            return self
        result = self.code.fresh(self.type)
        self.code.call("Duplicate", result, self, self.code.count)
        return result

    def copied(self) -> "Lanes":
        """For an instruction to overwrite. The copy is dropped if this is the value's last use."""
        result = self.code.fresh(self.type)
        self.code.call("copyLanes", result, self.filled(), self.code.count, in_place=True)
        return result

    def viewed(self, type: str) -> "Lanes":
        return replace(self.filled(), type=type)

    def apply(self, function: str) -> "Lanes":
        return self.code.compute(function, self.type, self.filled(), self.code.count)

    def cast(self, type: str, mode: str) -> "Lanes":
        same_width = {type, self.type} <= {FLOAT, INT}
        rounding = f"RoundMode::CAST_{mode}"
        return self.code.compute("Cast", type, self.filled(), rounding, self.code.count, in_place=same_width)

    def combine(self, function: str, other: "Lanes | float") -> "Lanes":
        """One of the commutative instructions, each of which has a form that takes a scalar."""
        a, b = (self.like(other), self) if self.is_scalar else (self, self.like(other))
        return self.code.compute(function + "s" * b.is_scalar, self.type, a.filled(), b, self.code.count)

    def compare(self, mode: str, other: "Lanes | float") -> "Lanes":
        a, b = self, self.like(other)
        if a.is_scalar:
            a, b, mode = b, a, _MIRRORED[mode]
        result = self.code.fresh(MASK)
        function = "CompareScalar" if b.is_scalar else "Compare"
        self.code.call(function, result.viewed(BYTE), a.filled(), b, f"CMPMODE::{mode}", self.code.count)
        return result

    def select(self, chosen: "Lanes", other: "Lanes | float") -> "Lanes":
        """`chosen` where this mask is set. The instruction takes only floats, but moves their bits untouched."""
        other = chosen.like(other)
        if chosen.type == INT:
            return self.select(chosen._as_float(), other._as_float()).viewed(INT)
        if chosen.is_scalar and not other.is_scalar:
            return (~self).select(other, chosen)
        mode = f"SELMODE::VSEL_TENSOR_{'SCALAR' if other.is_scalar else 'TENSOR'}_MODE"
        operands = self.viewed(BYTE), chosen.filled(), other
        return self.code.compute("Select", chosen.type, *operands, mode, self.code.count)

    def multiply_add(self, factor: "Lanes | float", term: "Lanes | float") -> "Lanes":
        """The vendor does not say how often this rounds. With three tiles to read it would gain nothing."""
        code, term = self.code, self.like(term)
        a, b = (self.like(factor), self) if self.is_scalar else (self, self.like(factor))
        if b.is_scalar and not a.is_scalar and not term.is_scalar:
            result = term.copied()
            code.call("Axpy", result, a, b, code.count)
        elif term.is_scalar and not b.is_scalar and code.prologue:
            result = a.copied()
            code.call("FusedMulAdd", result, b, code.prologue.block(term), *_against_block(1))
        else:
            result = a * b + term
        return result

    def masked(self, bits: int) -> "Lanes":
        """Only these bits of each lane."""
        code, mask = self.code, self.code.constant(bits, INT)
        if not code.prologue:
            return self & mask
        result = code.fresh(self.type)
        operands = (each.viewed(MASK) for each in (result, self, code.prologue.block(mask)))
        code.call("And", *operands, *_against_block(1, 2 * REPEAT_LANES), in_place=True)
        return result

    def _as_float(self) -> "Lanes":
        """The same bits. Those of a constant stay a scalar unless they are a NaN's, which a scalar unit may change."""
        number = _INT_CONSTANT.fullmatch(self.source) if isinstance(self.source, str) else None
        if number and int(number[1]) >> 23 & 0xFF != 0xFF:
            return Lanes(self.code, FLOAT, f"floatWithBits({number[1]})")
        return self.viewed(FLOAT)

    def _bitwise(self, function: str, *others: "Lanes") -> "Lanes":
        result = self.code.fresh(self.type)
        count = self.code.count + (" / 16" if self.type == MASK else " * 2")
        self.code.call(function, *(each.viewed(MASK) for each in (result, self, *others)), count, in_place=True)
        return result

    def _shift(self, function: str, bits: int) -> "Lanes":
        return self.code.compute(function, _UNSIGNED, self.viewed(_UNSIGNED), f"{bits}u", self.code.count).viewed(INT)

    def __add__(self, other: "Lanes | float") -> "Lanes":
        return self.combine("Add", other)

    def __mul__(self, other: "Lanes | float") -> "Lanes":
        return self.combine("Mul", other)

    def __neg__(self) -> "Lanes":
        return replace(self, source=f"-({self.source})") if self.is_scalar and self.type == FLOAT else self * -1

    def __sub__(self, other: "Lanes | float") -> "Lanes":
        if not isinstance(other, Lanes) or self.is_scalar or other.is_scalar:
            return self + -other
        return self.code.compute("Sub", self.type, self, other, self.code.count)

    def __rsub__(self, other: float) -> "Lanes":
        return -self + other

    def __truediv__(self, other: "Lanes | float") -> "Lanes":
        code, divisor = self.code, self.like(other)
        if not code.prologue or self.is_scalar == divisor.is_scalar:
            return code.compute("Div", self.type, self.filled(), divisor.filled(), code.count)
        operands = (code.prologue.block(each) if each.is_scalar else each for each in (self, divisor))
        return code.compute("Div", self.type, *operands, *_against_block(int(divisor.is_scalar)))

    def __rtruediv__(self, other: float) -> "Lanes":
        return self.like(other) / self

    def __lt__(self, other: "Lanes | float") -> "Lanes":
        return self.compare("LT", other)

    def __gt__(self, other: "Lanes | float") -> "Lanes":
        return self.compare("GT", other)

    def eq(self, other: "Lanes | float") -> "Lanes":
        return self.compare("EQ", other)

    def __and__(self, other: "Lanes") -> "Lanes":
        return self._bitwise("And", other)

    def __or__(self, other: "Lanes") -> "Lanes":
        return self._bitwise("Or", other)

    def __invert__(self) -> "Lanes":
        return self._bitwise("Not")

    def __lshift__(self, bits: int) -> "Lanes":
        return self._shift("ShiftLeft", bits)

    def __rshift__(self, bits: int) -> "Lanes":
        """Shifts zeros in."""
        return self._shift("ShiftRight", bits)
