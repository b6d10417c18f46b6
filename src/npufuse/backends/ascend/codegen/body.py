"""A kernel's body as instructions over one tile, in sections that each run under their own condition.

The instructions name `walk` and `visit` (prelude/walk.h), and take the tiles of streamed operands as given. How the
tiles are visited, read and written is up to the caller.
"""

from dataclasses import dataclass, field, replace
from functools import cached_property

from npufuse.backends.ascend.codegen.access import Access
from npufuse.backends.ascend.codegen.halves import split_int64
from npufuse.backends.ascend.codegen.primitives import PRIMITIVES, cast, half_of, join
from npufuse.backends.ascend.codegen.vector import (
    BLOCKS,
    BYTE,
    C_TYPES,
    COLUMN,
    FLOAT,
    INT,
    MASK,
    TILE,
    Code,
    Lanes,
    Register,
    VectorCall,
)
from npufuse.backends.base import BuildError
from npufuse.ir.kernel import Kernel, Stride
from npufuse.ir.prims import F32, I32, I64, REDUCTIONS


@dataclass(eq=False)
class Section:
    code: Code
    span: int  # The axes along which its values vary.
    conditions: list[str]
    is_held: bool = False  # Whether its results serve every following tile that has the same place along `span`.
    reads: Code = field(default_factory=lambda: Code(COLUMN))

    def put_reads_first(self) -> None:
        """The vector unit has to wait for these copies, and then does so only once."""
        if self.reads.calls:
            before, after = (
                VectorCall(f"handOver<HardEvent::{event}>", (), 0, False) for event in ("V_MTE2", "MTE2_V")
            )
            self.code.calls[:0] = [before, *self.reads.calls, after]


class Body:
    """A value's *level* is the number of passes that end before it is needed, and its section is set by that and by
    its span. A visit runs the sections of the levels up to its pass; that is all of them if a row fits on chip."""

    def __init__(self, kernel: Kernel) -> None:
        self.kernel = kernel = split_int64(kernel)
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
        self._loads: dict[int, Access] = {}  # By value.

        depths = kernel.depths
        per_element = [store for store in kernel.stores if kernel.is_per_element(store)]
        self.depth = max(depths[store.value] for store in kernel.outputs)
        # Until the last pass, an operand that is updated in place must keep its old values.
        swept = [*per_element, *kernel.column_sums]
        self.last_pass = max([0, self.depth - 1] + [depths[store.value] for store in swept])
        levels = self._find_levels([(s.value, self.last_pass if s in swept else self.depth) for s in kernel.outputs])
        for value in sorted(levels):
            self._lower(value, levels[value])
        for column_sum in kernel.column_sums:
            self._add_to_column_sums(*column_sum)
        for store in kernel.stores:
            if store in per_element:
                self._store(*store, self._consumer(self.last_pass), self.element_stores)
            else:
                closing = self._section((self.depth, 3), self._kept_axes, ["visit.closes"])
                self._store(*store, closing, self.row_stores)
        for section in (self.prologue, *self.sections):
            section.put_reads_first()

    @property
    def sections(self) -> list[Section]:
        return [self._sections[order] for order in sorted(self._sections)]

    @property
    def accesses(self) -> list[Access]:
        return [*self.streamed, *self.held, *self.element_stores, *self.row_stores]

    @cached_property
    def transposed_axis(self) -> int | None:
        """The axis along which any transposed operands are dense. A tile's rows must lie along it."""
        transposed = [access.strides for access in self.accesses if access.is_transposed]
        dense = [axis for axis in range(self.kernel.rank) if all(each[axis] is Stride.UNIT for each in transposed)]
        if transposed and not dense:
            raise BuildError(f"the strided operands of {self.kernel.name} have no dense axis in common")
        return dense[-1] if transposed else None

    @property
    def instructions(self) -> set[str]:
        """The names of the functions that the sections call."""
        return {call.function for section in (self.prologue, *self.sections) for call in section.code.calls}

    @cached_property
    def tile_calls(self) -> list[VectorCall]:
        """The calls that go over a whole tile at every visit."""
        codes = [section.code for section in self.sections if section.code.room == TILE and not section.is_held]
        return [call for code in codes for call in code.usual_calls]

    @cached_property
    def work(self) -> tuple[int, float]:
        """About how many instructions a visit takes, and how many cycles for each 64 lanes of its tile."""
        instructions = sum(len(section.code.usual_calls) for section in self.sections if not section.is_held)
        return instructions, sum(call.cycles for call in self.tile_calls)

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
        code = Code(TILE if span > self._row_axes else COLUMN, self.prologue.code)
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
        if instr.prim in ("const", "scalar", "join"):
            return
        if instr.prim == "load":
            result = self._load(value, home, level)
        elif instr.prim == "iota":
            result = self._iota(Access.of(self.kernel, instr.slot, home.span, level), home.code)
        elif instr.prim in REDUCTIONS:
            result = self._reduce(value, home)
        else:
            result = self._compute(value, [self._get(arg, home) for arg in instr.args])
        self._values[value] = home, result

    def _compute(self, value: int, args: list[Lanes]) -> Lanes:
        prim, dtype, sources, attr = self.kernel.body[value]
        match prim:
            case "cast":
                return cast(args[0], dtype)
            case "low" | "high":
                access = self._loads.get(sources[0])
                return access.unpack(args[0].code, prim) if access else half_of(args[0], prim)
            case "shift_right":
                return args[0] >> int(attr)
            case "join_as_float":
                return cast(join(*args), F32)
        return PRIMITIVES[prim](*args)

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

    def _load(self, value: int, home: Section, level: int) -> Lanes:
        code = home.code
        access = self._loads[value] = Access.of(self.kernel, self.kernel.body[value].slot, home.span, level)
        if home.is_held or home is self.prologue:
            self.held.append(access)
            function, *window = access.copy("read", "visit", "rows")
            home.reads.call(function, access.staged(code), *window)
        else:
            self.streamed.append(access)
        return access.staged(code) if access.dtype is I64 else access.unpack(code)

    @cached_property
    def _ramp(self) -> Lanes:
        """The numbers of one lane group's lanes."""
        code = self.prologue.code
        ramp = Lanes(code, INT, Register(COLUMN, kept=True))
        code.call("handOver<HardEvent::V_S>", written=0)  # The scalar unit writes the first few.
        code.call("CreateVecIndex", ramp, "static_cast<int32_t>(0)", "count")
        return ramp

    def _iota(self, access: Access, code: Code) -> Lanes:
        first = f"(int64_t)address{access.operand} / {access.dtype.size} + {access.offset('visit')}"
        if access.is_tile:
            shape = ("rows", access.row_stride, "visit.columns", access.lane_stride, "walk.pitch")
        else:
            shape = ("1", "0", "rows", access.row_stride, "0")
        lanes = code.fresh(INT)
        code.call("fillIota", lanes, self._ramp, first, *shape)
        return lanes

    def _store(self, operand: int, value: int, section: Section, stores: list[Access]) -> None:
        code, access = section.code, Access.of(self.kernel, operand, section.span, self.last_pass)
        parts = self.kernel.body[value].args if access.dtype is I64 else (value,)
        lanes = access.pack(code, [self._get(part, section) for part in parts])
        if lanes.register.kept or any(lanes.register is other.register for other in self.accesses):
            code.call("copyLanes", access.staged(code), lanes, lanes.code.count)
        else:
            access = access._replace(register=lanes.register)
        stores.append(access)

    def _reduce(self, value: int, home: Section) -> Lanes:
        instr, level = self.kernel.body[value], self.kernel.depths[value]
        kind = f"<Folding::{instr.prim.removeprefix('reduce_')}>"
        place = ("walk", "visit", str(self._kept_axes))
        context = (*place, "workspace", str(self.reductions))
        self.reductions += 1
        type = C_TYPES[instr.dtype]
        result = Lanes(home.code, type, Register(home.code.room, kept=True))

        consumer = self._consumer(level - 1)
        code, source = consumer.code, self._get(instr.args[0], consumer).filled()
        if self.kernel.reduced[-1] and type == FLOAT:
            folded = code.fresh(FLOAT, COLUMN)
            code.call(f"foldFloats{kind}", *place, code.fresh(BYTE).viewed(FLOAT), folded, source, written=2)
        elif self.kernel.reduced[-1]:
            folded, scratch = code.fresh(INT, COLUMN), [code.fresh(INT, BLOCKS), code.fresh(INT, BLOCKS)]
            code.call(f"foldIntegers{kind}", *place, folded, source.copied(), *scratch, written=4)
        else:
            code.call(f"foldReducedRows{kind}", *place, folded := source.copied())
        term = (folded, "visit", f"resultLanes({', '.join(place)})")
        if instr.prim == "reduce_sum" and type == FLOAT:
            excess = Lanes(home.code, FLOAT, Register(home.code.room, kept=True))
            code.call("accumulateSum", result, excess, home.code.fresh(MASK).viewed(BYTE), *term, written=4)
        else:
            code.call(f"accumulate{kind}", result, *term)
        code.call("sharePartial", result, *context, written=0)

        merge = self._section((level, 0), self._kept_axes, ["walk.partials", "visit.first", f"visit.pass >= {level}"])
        merge.code.call(f"mergePartials{kind}", result, code.fresh(type), *context, written=2)
        return result

    def _add_to_column_sums(self, operand: int, value: int) -> None:
        consumer = self._consumer(self.last_pass)
        sums, terms = Lanes(consumer.code, FLOAT, Register(TILE, kept=True)), self._get(value, consumer).filled()
        consumer.code.call("addToColumnSums", sums, terms, "walk", "visit", f"address{operand}")
