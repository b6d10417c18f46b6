"""The constants of the time model, which the simulator, the tiling and the scheduler's estimates all use.

They are the vendor's published rates, or fitted to the vendor's measured examples (bank_conflict_ub and
add_high_performance in asc-devkit), which the tests replay. This project measured none on a device.
"""

from typing import NamedTuple

REPEAT_LANES = 64  # The floats that one repeat of a vector instruction covers.
INSTRUCTION_CYCLES = 24  # What an instruction takes besides its repeats.
# The cycles of one repeat of floats with no bank conflict. Any instruction that is not here takes one.
REPEAT_CYCLES = {
    **dict.fromkeys(("Exp", "Ln", "Sqrt", "Div", "MulAddDst"), 2.0),
    "GatherMask": 14.0,
    "TransDataTo5HD": 2.0,  # Its repeat covers twice as many lanes.
    **dict.fromkeys(("WholeReduceSum", "WholeReduceMax", "WholeReduceMin"), 7.0),
    "Gather": REPEAT_LANES / 5,
}

TRANSFER_SECONDS = 0.3e-6  # From a transfer's last byte being asked for to its arrival. Transfers overlap in this.
CORE_BYTES_PER_CYCLE = 128  # The most that one core reads, or writes, when the others leave it the bandwidth.
L2_BYTES, L2_BANDWIDTH = 192 << 20, 7e12  # All cores share this cache.

LAUNCH_SECONDS = 2.7e-6  # The device's time for a kernel that does nothing, as a third party measured it on a 910B3.
# The host runs beside the device. On a stand-in for CANN, which adds no time of its own, one of torch_npu's ops took
# about 18 us in a model, and a launch under 10. A third party measured 16 to 18 us for a launch on a 910B2.
HOST_OP_SECONDS = HOST_LAUNCH_SECONDS = 1.6e-5


class Chip(NamedTuple):
    """The defaults are those of a 910B3."""

    cores: int = 40
    hertz: float = 1.8e9
    bandwidth: float = 1.2e12  # Bytes in a second, read and written together.

    def core_bytes_per_cycle(self, blocks: int) -> float:
        """The share of the bandwidth that each core has while this many blocks run."""
        return min(self.bandwidth / self.hertz / min(blocks, self.cores), CORE_BYTES_PER_CYCLE)
