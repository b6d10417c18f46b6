"""Gives each register a place on chip, and writes the instructions out with the barriers that they need."""

from collections.abc import Iterable, Iterator
from itertools import count
from typing import NamedTuple

from npufuse.backends.ascend.codegen.body import Body
from npufuse.backends.ascend.codegen.vector import Call, Code, Register, Room, Tensor

CAPACITY = 184 << 10  # Select keeps the other 8 KiB of the unified buffer for itself.
QUEUE_BUFFERS = 2
INPUTS, OUTPUTS, TEMPORARIES = "inputs", "outputs", "temporaries"


class Slot(NamedTuple):
    """A stretch of an area. Each area has one part for each field of `Room`, and a register lies in one of them."""

    area: str
    part: int
    start: int
    size: int

    def overlaps(self, other: "Slot") -> bool:
        return self[:2] == other[:2] and self.start < other.start + other.size and other.start < self.start + self.size


class Buffers:
    """A position has at most 8 queue buffers, so all streamed operands share one queue, and all results another.

    A temporary takes any memory that is idle for its whole life: that of a dead temporary, of an input that is used
    up, or of a result that is yet to come.
    """

    def __init__(self, body: Body) -> None:
        self.areas: dict[str, Room] = {}
        self._slots: dict[Register, Slot] = {}
        calls = [call for section in (body.prologue, *body.sections) for call in section.code.calls]
        self._first = {register: time for time, call in reversed(list(enumerate(calls))) for register in call.registers}
        self._last = {register: time for time, call in enumerate(calls) for register in call.registers}

        inputs = [access.register for access in body.streamed]
        outputs = [access.register for access in (*body.element_stores, *body.row_stores)]
        kept = [register for register in self._last if register.kept]
        self._first |= dict.fromkeys([*inputs, *kept], 0)
        self._last |= dict.fromkeys([*outputs, *kept], len(calls))
        for area, registers in ((INPUTS, inputs), (OUTPUTS, outputs), (TEMPORARIES, kept)):
            for register in sorted(registers, key=lambda register: register.room, reverse=True):
                part, size = _measure(register.room)
                self._assign(register, Slot(area, part, self.areas.get(area, Room())[part], size))
        for time, call in enumerate(calls):
            for register in call.registers:
                if register not in self._slots:
                    self._assign(register, self._find(register, call, time >= len(body.prologue.code.calls)))

        self._numbers = {slot: number for number, slot in enumerate(dict.fromkeys(self._slots.values()))}
        tensors = [each for call in calls for each in call.arguments if isinstance(each, Tensor)]
        self.variables = {self._variable(tensor): tensor for tensor in tensors}
        self.footprint = Room()
        for area, room in self.areas.items():
            self.footprint = self.footprint.plus(room, 1 if area == TEMPORARIES else QUEUE_BUFFERS)

    def _assign(self, register: Register, slot: Slot) -> None:
        self._slots[register] = slot
        room = list(self.areas.get(slot.area, Room()))
        room[slot.part] = max(room[slot.part], slot.start + slot.size)
        self.areas[slot.area] = Room(*room)

    def _find(self, register: Register, call: Call, in_visit: bool) -> Slot:
        first, last = self._first[register], self._last[register]
        busy = {
            each: slot for each, slot in self._slots.items() if self._first[each] <= last and self._last[each] >= first
        }
        part, size = _measure(register.room)

        # A source and a destination must be the very same memory, or else disjoint.
        for source in call.registers if call.in_place else ():
            if source in busy and self._last[source] == first:
                slot, others = busy[source], [slot for each, slot in busy.items() if each is not source]
                if (slot.part, slot.size) == (part, size) and not _collide([slot], others):
                    return slot

        def places() -> Iterator[Slot]:
            for area in (INPUTS, OUTPUTS) if in_visit else ():
                end = self.areas.get(area, Room())[part]
                yield from (Slot(area, part, start, size) for start in range(0, end - size + 1, size))
            yield from (Slot(TEMPORARIES, part, start, size) for start in count(0, size))

        return next(slot for slot in places() if not _collide([slot], busy.values()))

    def place(self, register: Register) -> tuple[str, Room]:
        """A register's area, and its offset there."""
        area, part, start, _ = self._slots[register]
        offset = [*self.areas[area][:part], start]
        return area, Room(*offset)

    def statements(self, code: Code) -> Iterator[str]:
        """The vector unit overlaps instructions, so a barrier parts any two that conflict, and ends the code."""
        written: list[Slot] = []
        used: list[Slot] = []
        for call in code.calls:
            slots = [self._slots[register] for register in call.registers]
            if call.function == "copyLanes" and slots[0] == slots[1]:
                continue
            if _collide(slots, written) or _collide(slots[: call.written], used):
                yield "PipeBarrier<PIPE_V>();"
                written, used = [], []
            written += slots[: call.written]
            used += slots
            arguments = (self._variable(each) if isinstance(each, Tensor) else each for each in call.arguments)
            yield f"{call.function}({', '.join(arguments)});"
        if used:
            yield "PipeBarrier<PIPE_V>();"

    def _variable(self, tensor: Tensor) -> str:
        slot = self._slots[tensor.register]
        return f"{slot.area[0]}{self._numbers[slot]}_{tensor.type.removesuffix('_t')}"


def _measure(room: Room) -> tuple[int, int]:
    """The one field of a register's room that is set, and its value."""
    return room.index(max(room)), max(room)


def _collide(these: Iterable[Slot], those: Iterable[Slot]) -> bool:
    return any(one.overlaps(other) for one in these for other in those)
