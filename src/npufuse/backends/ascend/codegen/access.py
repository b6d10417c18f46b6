"""How an operand lies on chip for its copy, and the instructions between that form and the one computed in.

A tile whose rows are dense in memory is copied as it is computed. A transposed one is copied column by column, and the
elements of a column may each take a block.
"""

from typing import NamedTuple

from npufuse.backends.ascend.codegen.primitives import bool_as_half, half_of, join
from npufuse.backends.ascend.codegen.vector import BLOCKS, C_TYPES, HALF, INT, TILE, Code, Lanes, Register, Room
from npufuse.ir.kernel import Kernel, Stride
from npufuse.ir.prims import BOOL, DType


class Access(NamedTuple):
    """An operand that is read or written."""

    operand: int
    dtype: DType
    strides: tuple[Stride, ...]
    span: int
    level: int  # The first pass that needs it.
    is_tile: bool  # Otherwise it is a column.
    register: Register

    @classmethod
    def of(cls, kernel: Kernel, operand: int, span: int, level: int) -> "Access":
        dtype, strides = kernel.operands[operand]
        is_tile = bool(span >> kernel.rank - 1)
        room = Room(*(size * dtype.size // 4 for size in _staged_room(dtype, is_tile)))
        return cls(operand, dtype, strides, span, level, is_tile, Register(room))

    @property
    def is_transposed(self) -> bool:
        return self.is_tile and self.strides[-1] is Stride.ANY

    @property
    def row_stride(self) -> str:
        return f"rowStride{self.operand}" if self.span & (1 << len(self.strides) - 1) - 1 else "0"

    @property
    def lane_stride(self) -> str:
        return f"stride{self.operand}_{len(self.strides) - 1}" if self.is_transposed else "1"

    def offset(self, visit: str) -> str:
        """Where the tile of the `Visit` with that name starts, in elements."""
        outer = [f"stride{self.operand}_{axis}" for axis in range(len(self.strides) - 1)]
        strides = enumerate([*outer, self.lane_stride])
        terms = [f"{visit}.origin[{axis}] * {stride}" for axis, stride in strides if self.span >> axis & 1]
        return " + ".join(term.removesuffix(" * 1") for term in terms) or "0"

    def copy(self, verb: str, visit: str, rows: str) -> tuple[str, ...]:
        """The function of prelude/tiles.h that reads or writes it, and the arguments that follow its register."""
        place = (f"address{self.operand}", self.offset(visit))
        if self.is_transposed:
            return (f"{verb}Tile", *place, f"{visit}.columns", self.lane_stride, rows, "walk.rows")
        if self.is_tile:
            return (f"{verb}Tile", *place, rows, self.row_stride, f"{visit}.columns", "walk.pitch")
        return (f"{verb}Column", *place, rows, self.row_stride)

    def staged(self, code: Code) -> Lanes:
        """Its register, for instructions of `code` that cover it as the copy has it."""
        if self.is_transposed:
            code = code.over(TILE, "visit.columns * walk.rows")
        elif not self.is_tile:
            code = code.over(_staged_room(self.dtype, False), f"rows * {self._spacing}")
        return Lanes(code, C_TYPES[self.dtype], self.register)

    def unpack(self, code: Code, half: str | None = None) -> Lanes:
        """What was read, ready to compute with. An int64 gives its "low" or its "high" half."""
        staged = lanes = self.staged(code)
        if half or self.dtype is BOOL:
            staged = lanes = half_of(staged, half) if half else staged.cast(HALF, "NONE")
        if self.is_transposed:
            lanes = code.fresh(staged.type)
            code.call("transposeTile", lanes, staged, "visit.columns", "rows", "walk.rows", "walk.pitch")
        elif not self.is_tile:
            lanes = code.fresh(staged.type)
            code.call("packColumn", lanes, code.fresh(INT), staged, "rows", self._spacing, written=2)
        return lanes > 0 if self.dtype is BOOL else lanes

    def pack(self, code: Code, parts: list[Lanes]) -> Lanes:
        """A value, or the halves of an int64, as the copy wants it."""
        staging, staged = self.staged(code).code, []
        for part in parts:
            lanes = moved = bool_as_half(part) if self.dtype is BOOL else part.filled()
            if self.is_transposed:
                moved = staging.fresh(lanes.type)
                code.call("transposeTile", moved, lanes, "rows", "visit.columns", "walk.pitch", "walk.rows")
            elif not self.is_tile:
                moved = staging.fresh(lanes.type)
                code.call("unpackColumn", moved, lanes, "rows", self._spacing)
            staged.append(moved)
        if self.dtype is BOOL:
            return staged[0].cast(C_TYPES[BOOL], "NONE")
        return join(*staged) if self.dtype.size == 8 else staged[0]

    @property
    def _spacing(self) -> str:
        return f"spacing({self.dtype.size}, rows, {self.row_stride})"


def _staged_room(dtype: DType, is_tile: bool) -> Room:
    """The room that a float would need in each lane of the copy."""
    return TILE if is_tile else Room().plus(BLOCKS, max(4 // dtype.size, 1))
