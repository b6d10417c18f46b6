"""The time model: how long a simulated launch would take on a chip, by the constants of `rates`.

Each pipe of a core runs its instructions in order, and waits where the kernel's flags say so. The model leaves out the
L2 cache, the scalar unit's own work, the cube unit, and what short or unaligned rows cost in global memory.
"""

import ctypes
import heapq
from ctypes import POINTER, c_char_p, c_double, c_size_t, c_uint64
from typing import NamedTuple

from npufuse.backends.ascend import rates


class ModelledTime(NamedTuple):
    seconds: float  # The launch's own cost, and then the longer of the two times below.
    transfer_seconds: float  # All bytes at the chip's bandwidth.
    core_seconds: float  # Until the last core has finished, with its waits.
    vector_seconds: float  # How long the vector unit of the busiest core works.
    repeats: int
    conflicts: int  # The repeats that a bank conflict makes longer.


class _Rate(ctypes.Structure):
    _fields_ = (("name", c_char_p), ("cycles", c_double))


_RATES = (_Rate * len(rates.REPEAT_CYCLES))(*(_Rate(name.encode(), each) for name, each in rates.REPEAT_CYCLES.items()))


class Timing(ctypes.Structure):
    """`NpufuseTiming` in include/launch.h."""

    _fields_ = (
        *((name, c_double) for name in ("instruction_cycles", "transfer_cycles", "bytes_per_cycle")),
        ("rates", POINTER(_Rate)),
        ("rate_count", c_size_t),
        ("cycles", POINTER(c_double)),
        ("vector_cycles", POINTER(c_double)),
        ("repeats", c_uint64),
        ("conflicts", c_uint64),
    )

    def __init__(self, chip: rates.Chip, blocks: int) -> None:
        constants = rates.INSTRUCTION_CYCLES, rates.TRANSFER_SECONDS * chip.hertz, chip.core_bytes_per_cycle(blocks)
        super().__init__(*constants, _RATES, len(_RATES), (c_double * blocks)(), (c_double * blocks)())
        self._chip, self._blocks = chip, blocks

    def result(self, nbytes: int) -> ModelledTime:
        """Blocks start in order, each on the core that is free first."""
        chip = self._chip
        cores = [(0.0, 0.0)] * chip.cores  # The cycles of each so far, and those of its vector unit.
        for block in range(self._blocks):
            heapq.heapreplace(cores, (cores[0][0] + self.cycles[block], cores[0][1] + self.vector_cycles[block]))
        core, vector = (max(cycles) / chip.hertz for cycles in zip(*cores, strict=True))
        transfer = nbytes / chip.bandwidth
        seconds = rates.LAUNCH_SECONDS + max(transfer, core)
        return ModelledTime(seconds, transfer, core, vector, self.repeats, self.conflicts)
