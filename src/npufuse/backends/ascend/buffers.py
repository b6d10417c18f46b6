"""Gives each register a place on chip, and writes the instructions out with the barriers that they need."""

from collections import defaultdict
from collections.abc import Iterator
from typing import NamedTuple

from npufuse.backends.ascend.body import Body
from npufuse.backends.ascend.vector import Call, Code, Register, Room, Tensor

CAPACITY = 184 << 10  # Select keeps the other 8 KiB of the unified buffer for itself.
QUEUE_BUFFERS = 2
INPUTS, OUTPUTS, TEMPORARIES = "inputs", "outputs", "temporaries"


class Slot(NamedTuple):
    name: str
    area: str
    offset: Room
    room: Room


class Buffers:
    """A position has at most 8 queue buffers, so all streamed operands share one queue, and all results another.

    A register takes the slot of one that has died, be that a temporary or the tile of an input.
    """

    def __init__(self, body: Body) -> None:
        self.areas: dict[str, Room] = {}
        self.slots: dict[Register, Slot] = {}
        self._counts: defaultdict[str, int] = defaultdict(int)
        for access in body.streamed:
            self.slots[access.register] = self._new_slot(INPUTS, access.room)
        for access in (*body.element_stores, *body.row_stores):
            self.slots[access.register] = self._new_slot(OUTPUTS, access.room)
        self._allocate([call for section in (body.prologue, *body.sections) for call in section.code.calls])

        self.footprint = Room()
        for area, room in self.areas.items():
            self.footprint = self.footprint.plus(room, 1 if area == TEMPORARIES else QUEUE_BUFFERS)
        self.views: dict[str, tuple[Slot, str]] = {}  # The variables that the statements so far have named.

    def _new_slot(self, area: str, room: Room) -> Slot:
        offset = self.areas.get(area, Room())
        self.areas[area] = offset.plus(room)
        self._counts[area] += 1
        return Slot(f"{area[0]}{self._counts[area] - 1}", area, offset, room)

    def _allocate(self, calls: list[Call]) -> None:
        last_use = {register: index for index, call in enumerate(calls) for register in _registers(call)}
        free: defaultdict[Room, list[Slot]] = defaultdict(list)

        def release(registers: list[Register]) -> None:
            for register in registers:
                slot = self.slots[register]
                if not register.kept and slot.area != OUTPUTS:
                    free[slot.room].append(slot)

        for index, call in enumerate(calls):
            registers = _registers(call)
            dying = [register for register in registers if last_use[register] == index]
            early = [register for register in dying if call.in_place and register in self.slots]
            release(early)
            for register in registers:
                if register not in self.slots:
                    spare = [] if register.kept else free[register.room]
                    self.slots[register] = spare.pop() if spare else self._new_slot(TEMPORARIES, register.room)
            release([register for register in dying if register not in early])

    def variable(self, tensor: Tensor) -> str:
        slot = self.slots[tensor.register]
        name = f"{slot.name}_{tensor.type.removesuffix('_t')}"
        self.views[name] = slot, tensor.type
        return name

    def statements(self, code: Code) -> Iterator[str]:
        """The vector unit overlaps instructions, so a barrier parts any two that conflict, and ends the code."""
        written: set[Slot] = set()
        used: set[Slot] = set()
        for call in code.calls:
            slots = [self.slots[each.register] for each in call.arguments if isinstance(each, Tensor)]
            if call.function == "copyLanes" and slots[0] == slots[1]:
                continue
            if written.intersection(slots) or used.intersection(slots[: call.written]):
                yield "PipeBarrier<PIPE_V>();"
                written, used = set(), set()
            written.update(slots[: call.written])
            used.update(slots)
            arguments = (self.variable(each) if isinstance(each, Tensor) else each for each in call.arguments)
            yield f"{call.function}({', '.join(arguments)});"
        if used:
            yield "PipeBarrier<PIPE_V>();"


def _registers(call: Call) -> list[Register]:
    return list(dict.fromkeys(each.register for each in call.arguments if isinstance(each, Tensor)))
