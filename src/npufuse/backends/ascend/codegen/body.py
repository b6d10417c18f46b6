"""A kernel's body as instructions over one tile, in sections that each run under their own condition.

The instructions name `walk` and `visit` (prelude/walk.h), and take the tiles of streamed operands as given. How the
tiles are visited, read and written is up to the caller.
"""

from dataclasses import dataclass, replace
from typing import NamedTuple

from npufuse.backends.ascend.codegen.primitives import PRIMITIVES, bool_as_half, cast
from npufuse.backends.ascend.codegen.vector import (
    BLOCKS,
    BYTE,
    C_TYPES,
    COLUMN,
    DOUBLE_BLOCKS,
    FLOAT,
    HALF,
    INT,
    LANE_GROUP,
    MASK,
    TILE,
    Code,
    Lanes,
    Register,
    Room,
)
from npufuse.ir.kernel import Kernel
from npufuse.ir.prims import BOOL, F32, I32, REDUCTIONS, DType


@dataclass(eq=False)
class Section:
    code: Code
    span: int  # The axes along which its values vary.
    conditions: list[str]
    is_held: bool = False  # Whether its results serve every following tile that has the same place along `span`.


class Access(NamedTuple):
    """An operand that is read or written."""

    operand: int
    dtype: DType
    span: int
    level: int  # The first pass that needs it.
    is_tile: bool  # Otherwise it is a column.
    register: Register


class Body:
    """A value's *level* is the number of passes that end before it is needed, and its section is set by that and by
    its span. A visit runs the sections of the levels up to its pass; that is all of them if a row fits on chip."""

    def __init__(self, kernel: Kernel) -> None:
        self.kernel = kernel
        self._every_axis = (1 << kernel.rank) - 1
        self._row_axes = self._every_axis >> 1
        self._kept_axes = self._every_axis & ~kernel.reduced_mask
        self.streamed: list[Access] = []  # Read at every visit.
        self.held: list[Access] = []  # Read by the sections themselves, when the visit has moved along their span.
        self.element_stores: list[Access] = []
        self.row_stores: list[Access] = []
        self.uniforms: dict[str, str] = {}  # The C type of each scalar that `prologue` sets.
        self.reductions = 0

        self.prologue = Section(Code(COLUMN), 0, [])
        self._sections: dict[tuple[int, int, int, int], Section] = {}  # By their order of running.
        self._values: dict[int, tuple[Section, Lanes]] = {}
        self._exports: dict[int, Lanes] = {}

        depths = kernel.depths
        per_element = [store for store in kernel.stores if kernel.is_per_element(store)]
        self.depth = max(depths[store.value] for store in kernel.outputs)
        # Until the last pass, an operand that is updated in place must keep its old values.
        swept = [*per_element, *kernel.column_sums]
        self.last_pass = max([0, self.depth - 1] + [depths[store.value] for store in swept])
        levels = self._find_levels([(s.value, self.last_pass if s in swept else self.depth) for s in kernel.outputs])
        for value in sorted(levels):
            self._lower(value, levels[value])
        for total in kernel.column_sums:
            self._add_to_total(*total)
        for store in kernel.stores:
            if store in per_element:
                self._store(*store, self._consumer(self.last_pass), self.element_stores)
            else:
                closing = self._section((self.depth, 3), self._kept_axes, ["visit.closes"])
                self._store(*store, closing, self.row_stores)

    @property
    def sections(self) -> list[Section]:
        return [self._sections[order] for order in sorted(self._sections)]

    @property
    def accesses(self) -> list[Access]:
        return [*self.streamed, *self.held, *self.element_stores, *self.row_stores]

    def _find_levels(self, roots: list[tuple[int, int]]) -> dict[int, int]:
        body, depths = self.kernel.body, self.kernel.depths
        levels = dict(sorted(roots, reverse=True))
        for value in reversed(range(len(body))):
            if value in levels:
                level = depths[value] - 1 if body[value].prim in REDUCTIONS else levels[value]
                for arg in body[value].args:
                    levels[arg] = min(levels.get(arg, level), level)
        return levels

    def _section(self, place: tuple[int, int], span: int, conditions: list[str], is_held: bool = False) -> Section:
        code = Code(TILE if span > self._row_axes else COLUMN)
        return self._sections.setdefault((*place, span.bit_count(), span), Section(code, span, conditions, is_held))

    def _home(self, value: int, level: int) -> Section:
        span = self.kernel.spans[value]
        if not span and not self.kernel.depths[value]:
            return self.prologue
        is_streamed = span and span & self._row_axes == self._row_axes
        return self._section((level, 1), span, [f"visit.reaches({level})"] if level else [], not is_streamed)

    def _consumer(self, level: int) -> Section:
        conditions = [f"visit.consumes({level})"] if self.kernel.reduced_mask else []
        return self._section((level, 2), self._every_axis, conditions)

    def _lower(self, value: int, level: int) -> None:
        instr, home = self.kernel.body[value], self._home(value, level)
        if instr.prim in ("const", "scalar"):
            return
        if instr.prim == "load":
            result = self._load(instr.slot, home, level)
        elif instr.prim in REDUCTIONS:
            result = self._reduce(value, home)
        else:
            args = [self._get(arg, home) for arg in instr.args]
            result = cast(args[0], instr.dtype) if instr.prim == "cast" else PRIMITIVES[instr.prim](*args)
        self._values[value] = home, result

    def _get(self, value: int, target: Section) -> Lanes:
        """A value in the shape that `target` computes in."""
        instr, code = self.kernel.body[value], target.code
        if instr.prim == "const":
            return cast(code.constant(instr.number, FLOAT if instr.dtype.is_float else INT), instr.dtype)
        if instr.prim == "scalar":
            return Lanes(code, C_TYPES[instr.dtype], f"scalar{instr.slot}")
        home, lanes = self._values[value]
        if home.span != target.span or (home is self.prologue and target is not home):
            lanes = self._export(value)
        if lanes.is_scalar:
            return cast(replace(lanes, code=code), instr.dtype)
        if home.is_held and home is not target:
            lanes.register.kept = True
        if home.code.room != code.room:
            column, lanes = lanes, code.fresh(lanes.type)
            blocks = code.fresh(lanes.type, BLOCKS)
            code.call("spreadColumn", lanes, blocks, column, "rows", "visit.columns", "walk.pitch", written=2)
        return cast(replace(lanes, code=code), instr.dtype)

    def _export(self, value: int) -> Lanes:
        """A value in 32 bits, which can be broadcast, and in every row of a full tile."""
        if value in self._exports:
            return self._exports[value]
        home, lanes = self._values[value]
        lanes = cast(lanes, I32 if lanes.type == INT else F32)
        varies = f"walk.rowAxis & {home.span}"
        if lanes.is_scalar:
            pass
        elif home is self.prologue:
            self.uniforms[name := f"uniform{value}"] = lanes.type
            home.code.call(f"{name} = firstLane", lanes, written=0)
            lanes = replace(lanes, source=name)
        elif home.is_held and home.code.room == TILE:
            home.code.call("repeatRow", lanes, varies, "walk.rows", "walk.pitch")
        elif home.is_held:
            home.code.call("repeatLane", lanes, home.code.fresh(lanes.type, BLOCKS), varies, "walk.rows", written=2)
        self._exports[value] = lanes
        return lanes

    def _access(self, operand: int, section: Section, level: int) -> Access:
        dtype, is_tile = self.kernel.operands[operand].dtype, section.code.room == TILE
        room = Room(per_lane_group=dtype.size * LANE_GROUP) if is_tile else BLOCKS
        return Access(operand, dtype, section.span, level, is_tile, Register(room))

    def _load(self, operand: int, home: Section, level: int) -> Lanes:
        code, access = home.code, self._access(operand, home, level)
        lanes = Lanes(code, C_TYPES[access.dtype], access.register)
        if home.is_held or home is self.prologue:
            self.held.append(access)
            code.call("handOver<HardEvent::V_MTE2>", written=0)
            code.call("readTile" if access.is_tile else "readColumn", lanes, *self.window(access, "visit", "rows"))
            code.call("handOver<HardEvent::MTE2_V>", written=0)
        else:
            self.streamed.append(access)
        if access.is_tile:
            return lanes.cast(HALF, "NONE") > 0 if access.dtype is BOOL else lanes

        apart = self._spacing(access)
        if access.dtype is BOOL:
            staged, lanes = lanes, code.fresh(HALF, DOUBLE_BLOCKS)
            code.call("Cast", lanes, staged, "RoundMode::CAST_NONE", f"rows * {apart}")
        column = code.fresh(lanes.type)
        code.call("packColumn", column, code.fresh(INT), lanes, "rows", apart, written=2)
        return column > 0 if access.dtype is BOOL else column

    def _store(self, operand: int, value: int, section: Section, stores: list[Access]) -> None:
        code, access = section.code, self._access(operand, section, self.last_pass)
        lanes = self._get(value, section).filled()
        if access.dtype is BOOL:
            lanes = bool_as_half(lanes)
        target = Lanes(code, C_TYPES[access.dtype], access.register)
        if not access.is_tile:
            apart = self._spacing(access)
            spaced = code.fresh(HALF, DOUBLE_BLOCKS) if access.dtype is BOOL else target
            code.call("unpackColumn", spaced, lanes, "rows", apart)
            if access.dtype is BOOL:
                code.call("Cast", target, spaced, "RoundMode::CAST_NONE", f"rows * {apart}")
        elif access.dtype is BOOL:
            code.call("Cast", target, lanes, "RoundMode::CAST_NONE", "count")
        elif lanes.register.kept or any(lanes.register is other.register for other in self.accesses):
            code.call("copyLanes", target, lanes, "count")
        else:
            access = access._replace(register=lanes.register)
        stores.append(access)

    def _reduce(self, value: int, home: Section) -> Lanes:
        instr, level = self.kernel.body[value], self.kernel.depths[value]
        kind = f"<Folding::{instr.prim.removeprefix('reduce_')}>"
        place = ("walk", "visit", str(self._kept_axes))
        context = (*place, "workspace", str(self.reductions))
        self.reductions += 1
        result = Lanes(home.code, FLOAT, Register(home.code.room, kept=True))

        consumer = self._consumer(level - 1)
        code, source = consumer.code, self._get(instr.args[0], consumer).filled()
        tile = code.fresh(FLOAT)
        code.call("copyLanes", tile, source, "count", in_place=True)
        column = code.fresh(FLOAT, COLUMN)
        code.call(f"foldTile{kind}", column, tile, *place, written=2)
        term = (column if home.code.room == COLUMN else tile, "visit.first", f"resultLanes({', '.join(place)})")
        if instr.prim == "reduce_sum":
            excess = Lanes(home.code, FLOAT, Register(home.code.room, kept=True))
            code.call("accumulateSum", result, excess, home.code.fresh(MASK).viewed(BYTE), *term, written=4)
        else:
            code.call(f"accumulate{kind}", result, *term)
        code.call("sharePartial", result, *context, written=0)

        merge = self._section((level, 0), self._kept_axes, ["walk.partials", "visit.first", f"visit.pass >= {level}"])
        merge.code.call(f"mergePartials{kind}", result, code.fresh(FLOAT), *context, written=2)
        return result

    def _add_to_total(self, operand: int, value: int) -> None:
        consumer = self._consumer(self.last_pass)
        sums, terms = Lanes(consumer.code, FLOAT, Register(TILE, kept=True)), self._get(value, consumer).filled()
        consumer.code.call("addToTotal", sums, terms, "walk", "visit", f"address{operand}")

    def _spacing(self, access: Access) -> str:
        return f"spacing({access.dtype.size}, rows, {self._row_stride(access)})"

    def _row_stride(self, access: Access) -> str:
        return f"rowStride{access.operand}" if access.span & self._row_axes else "0"

    def window(self, access: Access, visit: str, rows: str) -> list[str]:
        """The arguments that tell a copy of prelude/tiles.h where an operand's tile lies in global memory."""
        last = self.kernel.rank - 1
        terms = [
            f"{visit}.origin[{axis}]" + f" * stride{access.operand}_{axis}" * (axis < last)
            for axis in range(self.kernel.rank)
            if access.span >> axis & 1
        ]
        place = [f"address{access.operand}", " + ".join(terms) or "0", rows, self._row_stride(access)]
        return [*place, f"{visit}.columns", "walk.pitch"] if access.is_tile else place
