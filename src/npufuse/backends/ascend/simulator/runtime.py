"""The runtime that runs Ascend C on the host's simulator, and the counts of what each launch did there."""

from array import array
from collections.abc import Iterator
from contextlib import contextmanager

import torch

from npufuse.backends.ascend.backend import Ranges
from npufuse.backends.ascend.rates import Chip
from npufuse.backends.ascend.simulator import host

_collectors: dict[object, list[host.Counts]] = {}


@contextmanager
def collect_counts() -> Iterator[list[host.Counts]]:
    """Gives a list that grows by the counts and modelled time of each launch, on any thread, for this block."""
    key = object()
    try:
        yield _collectors.setdefault(key, [])
    finally:
        del _collectors[key]


class SimulatedBinary:
    def __init__(self, kernel: host.Simulated, chip: Chip) -> None:
        self._kernel, self._chip = kernel, chip
        self.compiled = kernel.compiled

    def launch(self, blocks: int, arguments: bytes, readable: Ranges, writable: Ranges, table: bytes = b"") -> None:
        readable = list(readable)
        if table:
            words = array("Q", table)
            address = words.buffer_info()[0]
            arguments = arguments[:-8] + address.to_bytes(8, "little")
            readable.append((address, len(table)))
        counts = self._kernel.launch(blocks, arguments, readable, list(writable), self._chip if _collectors else None)
        for collector in list(_collectors.values()):
            collector.append(counts)


class SimulatedRuntime:
    name = "ascend-sim"
    checks_ranges = True

    def __init__(self, vector_cores: int = Chip().cores) -> None:
        if vector_cores < 1:
            raise ValueError(f"vector_cores must be at least 1, not {vector_cores}")
        self.vector_cores = vector_cores

    def build(self, source: str, name: str) -> SimulatedBinary:
        return SimulatedBinary(host.build(source, name), Chip(self.vector_cores))

    def workspace(self, nbytes: int) -> torch.Tensor:
        return torch.full((nbytes,), 0xFF, dtype=torch.uint8, device="cpu")  # A float that no launch wrote is a NaN.
