"""Gives each register a place on chip, and writes the instructions out with the barriers that they need."""

from collections import defaultdict
from collections.abc import Iterable, Iterator
from itertools import count
from typing import NamedTuple

from npufuse.backends.ascend.codegen.body import Body
from npufuse.backends.ascend.codegen.footprint import INPUTS, OUTPUTS, TEMPORARIES, THIRD, THIRDS, Area, Footprint
from npufuse.backends.ascend.codegen.vector import END, IF, TILE, Code, Register, Room, Tensor, VectorCall

_READ_THEIR_RESULT = frozenset({"FusedMulAdd", "Axpy", "addToColumnSums"})
_FLOATS = TILE.per_lane_group

# Places are compared in cycles for each repeat. More memory makes tiles smaller, and so costs more instructions.
_GROWTH, _GROWTH_OF_THE_FULLEST = 0.15, 0.4
_GROWTH_BESIDE_A_REDUCTION = 1.2  # There a row that no longer fits would be read again,
_GROWTH_BESIDE_COLUMN_SUMS = 10.0  # and with these it would take a kernel of its own.


class Slot(NamedTuple):
    """A stretch of an area. Each area has one part for each field of `Room`, and a register lies in one of them."""

    area: Area
    part: int
    start: int
    size: int
    is_skewed: bool = False

    def overlaps(self, other: "Slot") -> bool:
        return self[:2] == other[:2] and self.start < other.start + other.size and other.start < self.start + self.size


class _Ports(NamedTuple):
    """What an instruction writes and reads in every repeat."""

    result: Register | None
    sources: tuple[Register, ...]


class Buffers:
    """Streamed operands share one queue in each third, and results another, since a position has 8 queue buffers.

    A temporary takes any memory that is idle for its whole life: that of a dead temporary, of an input that is used
    up, or of a result that is yet to come. Of those places it takes the one with the fewest bank conflicts.
    """

    def __init__(self, body: Body) -> None:
        self.areas: dict[Area, Room] = {}
        self._slots: dict[Register, Slot] = {}
        self._growth = _GROWTH_BESIDE_A_REDUCTION if body.reductions else _GROWTH
        if body.kernel.column_sums:
            self._growth = _GROWTH_BESIDE_COLUMN_SUMS
        calls = [call for section in (body.prologue, *body.sections) for call in section.code.calls]
        inputs = [access.register for access in body.streamed]
        outputs = [access.register for access in (*body.element_stores, *body.row_stores)]
        self._renamed = _needless_copies(calls, {*inputs, *outputs})
        uses = [self._registers(call) for call in calls]

        self._first = {register: time for time, each in reversed(list(enumerate(uses))) for register in each}
        self._last = {register: time for time, each in enumerate(uses) for register in each}
        kept = [register for register in self._last if register.kept]
        self._first |= dict.fromkeys([*inputs, *kept], 0)
        self._last |= dict.fromkeys([*outputs, *kept], len(calls))
        self._ports: dict[Register, list[_Ports]] = defaultdict(list)
        for call in body.tile_calls:
            if ports := self._ports_of(call):
                for register in {ports.result, *ports.sources}:
                    if register:
                        self._ports[register].append(ports)

        kinds = dict.fromkeys(inputs, INPUTS) | dict.fromkeys(outputs, OUTPUTS) | dict.fromkeys(kept, TEMPORARIES)
        for register in sorted(kinds, key=lambda register: register.room, reverse=True):
            part, size = _measure(register.room)
            areas = [Area(kinds[register], third) for third in range(len(THIRDS))]
            self._choose(register, _skews(Slot(area, part, self._end(area, part), size) for area in areas))
        for time, (call, registers) in enumerate(zip(calls, uses, strict=True)):
            for register in registers:
                if register not in self._slots:
                    sources = registers if call.in_place else []
                    self._choose(register, self._idle(register, sources, time >= len(body.prologue.code.calls)))
        # Now that all have a place, one that is still in conflict may find a better one.
        for register in [each for each in self._slots if each not in kinds]:
            if any(map(self._conflicts, self._ports[register])):
                slot = self._slots.pop(register)
                self._choose(register, [slot, *self._idle(register, [], in_visit=True)])

        self._slots |= {old: self._slots[new] for old, new in self._renamed.items()}
        self._numbers = {slot: number for number, slot in enumerate(dict.fromkeys(self._slots.values()))}
        tensors = [each for call in calls for each in call.arguments if isinstance(each, Tensor)]
        self.variables = {self._variable(tensor): tensor for tensor in tensors}
        self.footprint = Footprint(self.areas)

    def _registers(self, call: VectorCall) -> list[Register]:
        return [self._renamed.get(register, register) for register in call.registers]

    def _ports_of(self, call: VectorCall) -> _Ports | None:
        """None for a call that has the time to wait for a bank. Masks and single blocks are too small to count."""
        registers = self._registers(call)
        if call.function == "spreadColumn":
            return _Ports(registers[0], (registers[1],))
        if not registers or call.rate > 1:
            return None
        read = registers if call.function in _READ_THEIR_RESULT else registers[call.written :]
        sources = tuple(dict.fromkeys(each for each in read if each.room.per_lane_group >= _FLOATS // 4))
        return _Ports(registers[0] if registers[0].room.per_lane_group >= _FLOATS // 4 else None, sources)

    def _end(self, area: Area, part: int) -> int:
        return self.areas[area][part] if area in self.areas else 0

    def _idle(self, register: Register, sources: list[Register], in_visit: bool) -> Iterator[Slot]:
        """The places that a temporary can take: that of a source which it may replace, and the first in each area."""
        first, last = self._first[register], self._last[register]
        busy = {
            each: slot for each, slot in self._slots.items() if self._first[each] <= last and self._last[each] >= first
        }
        part, size = _measure(register.room)

        # A source and a destination must be the very same memory, or else disjoint.
        for source in sources:
            if source in busy and self._last[source] == first:
                slot, others = busy[source], [slot for each, slot in busy.items() if each is not source]
                if (slot.part, slot.size) == (part, size) and not _collide([slot], others):
                    yield slot
        for kind in (INPUTS, OUTPUTS, TEMPORARIES) if in_visit else (TEMPORARIES,):
            for area in (Area(kind, third) for third in range(len(THIRDS))):
                taken = [slot for slot in busy.values() if slot[:2] == (area, part)]
                slots = (Slot(area, part, start, size) for start in count(0, size))
                slot = next(slot for slot in slots if not _collide([slot], taken))
                if kind == TEMPORARIES or slot.start + size <= self._end(area, part):
                    yield from _skews([slot])

    def _choose(self, register: Register, slots: Iterable[Slot]) -> None:
        loads = [0.0] * len(THIRDS)
        for area, room in self.areas.items():
            loads[area.third] += room.per_lane_group * area.copies / _FLOATS

        def price(slot: Slot) -> tuple[float, float]:
            self._slots[register] = slot
            conflicts, third = sum(map(self._conflicts, self._ports[register])), slot.area.third
            added = max(slot.start + slot.size - self._end(slot.area, slot.part), 0) * slot.area.copies / _FLOATS
            if not added:
                return conflicts, 0
            if slot.part:  # It does not grow with the tile.
                return conflicts + _GROWTH, loads[third]
            fullness = (loads[third] + added) * THIRD / THIRDS[third]
            beyond = max(fullness - max(loads), 0)
            return conflicts + self._growth * added + _GROWTH_OF_THE_FULLEST * beyond, fullness

        slot = self._slots[register] = min(slots, key=price)
        ends = list(self.areas.get(slot.area, Room()))
        ends[slot.part] = max(ends[slot.part], slot.start + slot.size)
        self.areas[slot.area] = Room(*ends)

    def _conflicts(self, ports: _Ports) -> float:
        """The share of its repeats that would wait for a bank, judged by the registers that have a place so far."""
        sources = [self._slots[each] for each in ports.sources if each in self._slots]
        result = self._slots.get(ports.result) if ports.result else None
        if len(sources) == 2:
            if sources[0].is_skewed == sources[1].is_skewed:
                return 1
            if ports.result and sources[0].area.third == sources[1].area.third:
                return result.area.third == sources[0].area.third if result else 0.3
        elif sources and result and sources[0].size != result.size:  # The two overtake each other round the banks.
            return 0.5 * (sources[0].area.third == result.area.third)
        return 0

    def place(self, register: Register) -> tuple[Area, Room, bool]:
        """A register's area, the offset of its slot there, and whether it is skewed."""
        area, part, start, _, is_skewed = self._slots[register]
        offset = [*self.areas[area][:part], start]
        return area, Room(*offset), is_skewed

    def statements(self, code: Code) -> Iterator[str]:
        """The vector unit overlaps instructions, so a barrier parts any two that conflict, and ends the code."""
        written: list[Slot] = []
        used: list[Slot] = []
        indent = ""
        for call in code.calls:
            slots = [self._slots[register] for register in call.registers]
            if call.function == "copyLanes" and slots[0] == slots[1]:
                continue
            if call.function in (IF, END) or _collide(slots, written) or _collide(slots[: call.written], used):
                yield f"{indent}PipeBarrier<PIPE_V>();"
                written, used = [], []
            arguments = ", ".join(self._variable(each) if isinstance(each, Tensor) else each for each in call.arguments)
            if call.function in (IF, END):
                indent = "  " if call.function == IF else ""
                yield f"if ({IF}({arguments})) {{" if indent else END
                continue
            written += slots[: call.written]
            used += slots
            yield f"{indent}{call.function}({arguments});"
        if used:
            yield "PipeBarrier<PIPE_V>();"

    def _variable(self, tensor: Tensor) -> str:
        slot = self._slots[tensor.register]
        return f"{slot.area.kind[0]}{self._numbers[slot]}_{tensor.type.removesuffix('_t')}"


def _needless_copies(calls: list[VectorCall], placed: set[Register]) -> dict[Register, Register]:
    """An instruction that overwrites an operand is given a copy. A temporary that dies in one can be that copy."""
    last = {register: call for call in calls for register in call.registers}
    renamed: dict[Register, Register] = {}
    for call in reversed(calls):
        if call.function == "copyLanes" and call.in_place:
            copy, source = call.registers
            if last[source] is call and not source.kept and source not in placed and source.room == copy.room:
                renamed[source] = renamed.get(copy, copy)
    return renamed


def _skews(slots: Iterable[Slot]) -> Iterator[Slot]:
    for slot in slots:
        yield slot
        if slot.part == 0 and slot.size >= _FLOATS:
            yield slot._replace(is_skewed=True)


def _measure(room: Room) -> tuple[int, int]:
    """The one field of a register's room that is set, and its value."""
    return room.index(max(room)), max(room)


def _collide(these: Iterable[Slot], those: Iterable[Slot]) -> bool:
    return any(one.overlaps(other) for one in these for other in those)
