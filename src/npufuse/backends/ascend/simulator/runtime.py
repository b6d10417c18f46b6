"""The runtime that runs Ascend C on the host's simulator, and the counts of what each launch did there."""

from collections.abc import Iterator
from contextlib import contextmanager

import torch

from npufuse.backends.ascend.backend import Ranges
from npufuse.backends.ascend.simulator import host

_collectors: dict[object, list[host.Counts]] = {}


@contextmanager
def collect_counts() -> Iterator[list[host.Counts]]:
    """Gives a list that grows by the counts of each simulated launch, on any thread, until the block ends."""
    key = object()
    try:
        yield _collectors.setdefault(key, [])
    finally:
        del _collectors[key]


class SimulatedBinary:
    def __init__(self, kernel: host.Simulated) -> None:
        self._kernel = kernel
        self.compiled = kernel.compiled

    def launch(self, blocks: int, arguments: bytes, readable: Ranges, writable: Ranges) -> None:
        counts = self._kernel.launch(blocks, arguments, readable, writable)
        for collector in list(_collectors.values()):
            collector.append(counts)


class SimulatedRuntime:
    name = "ascend-sim"

    def __init__(self, vector_cores: int = 40) -> None:
        if vector_cores < 1:
            raise ValueError(f"vector_cores must be at least 1, not {vector_cores}")
        self.vector_cores = vector_cores

    def build(self, source: str, name: str) -> SimulatedBinary:
        return SimulatedBinary(host.build(source, name))

    def workspace(self, nbytes: int) -> torch.Tensor:
        return torch.full((nbytes,), 0xFF, dtype=torch.uint8, device="cpu")  # A float that no launch wrote is a NaN.
