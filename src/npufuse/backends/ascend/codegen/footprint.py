"""How much of the unified buffer a kernel takes for a tile of a given size, and where its areas then lie.

The buffer has three thirds of 64 KiB, whose banks repeat every 512 bytes. An instruction with two sources runs at full
speed only if they are an odd multiple of 256 bytes apart, and not both in the third that it writes to. So each area
belongs to one third, and a register may be *skewed*: it starts 256 bytes into its slot.
"""

from collections.abc import Mapping
from typing import NamedTuple

from npufuse.backends.ascend.codegen.vector import Room
from npufuse.backends.sizes import round_up

CAPACITY = 184 << 10  # Select keeps the other 8 KiB of the unified buffer for itself.
THIRD = 64 << 10
THIRDS = (THIRD, THIRD, CAPACITY - 2 * THIRD)
BANK_PERIOD = 512
INPUTS, OUTPUTS, TEMPORARIES = "inputs", "outputs", "temporaries"


class Area(NamedTuple):
    kind: str
    third: int

    def __str__(self) -> str:
        return f"{self.kind}{self.third}"

    @property
    def copies(self) -> int:
        """An area that is read or written has two buffers in a queue."""
        return 1 if self.kind == TEMPORARIES else 2


class Spacing(NamedTuple):
    """The fields of `TileWalk` in prelude/walk.h that keep banks apart, as far as a tile leaves room for that."""

    skews: int = 0  # 1 if every slot has the room to skew its register.
    gap0: int = 0  # The unused bytes after the areas of the first third,
    gap1: int = 0  # and after those of the second.


class Footprint:
    def __init__(self, areas: Mapping[Area, Room]) -> None:
        self._areas = dict(areas)
        self._packed, self._padded = Room(), [Room()] * len(THIRDS)
        for area, room in areas.items():
            self._packed = self._packed.plus(room, area.copies)
            padded = room.plus(Room(fixed=BANK_PERIOD))
            self._padded[area.third] = self._padded[area.third].plus(padded, area.copies)

    def fits(self, rows: int, pitch: int) -> bool:
        return self._packed.bytes(rows, pitch) <= CAPACITY

    def fits_skewed(self, rows: int, pitch: int) -> bool:
        return sum(room.bytes(rows, pitch, 1) for room in self._padded) <= CAPACITY

    def fits_apart(self, rows: int, pitch: int) -> bool:
        """Whether it fits with every skew, and with every area inside its own third."""
        return all(room.bytes(rows, pitch, 1) <= size for room, size in zip(self._padded, THIRDS, strict=True))

    def spacing(self, rows: int, pitch: int) -> Spacing:
        sizes = [0] * len(THIRDS)
        for area, room in self._areas.items():
            sizes[area.third] += area.copies * round_up(room.bytes(rows, pitch, 1), BANK_PERIOD)
        spare = CAPACITY - sum(sizes)
        if spare < 0:
            return Spacing()
        first = min(max(THIRD - sizes[0], 0), spare)
        return Spacing(1, first, min(max(2 * THIRD - sizes[0] - first - sizes[1], 0), spare - first))
