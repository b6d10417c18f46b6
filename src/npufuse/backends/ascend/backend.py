"""The Ascend backend, over a runtime that is either a device or the simulator."""

from collections.abc import Sequence
from typing import Protocol

import torch

Ranges = Sequence[tuple[int, int]]  # Each is an address and a length in bytes.


class Binary(Protocol):
    """A kernel that is built and loaded."""

    compiled: bool  # False if it came from the disk cache.

    def launch(self, blocks: int, arguments: bytes, readable: Ranges, writable: Ranges) -> None:
        """Runs the kernel on `blocks` cores. The simulator enforces the ranges, and a device ignores them."""


class Runtime(Protocol):
    name: str
    vector_cores: int

    def build(self, source: str, name: str) -> Binary:
        """Compiles the kernel `name` in `source` or finds it on disk, or raises `BuildError`."""

    def workspace(self, nbytes: int) -> torch.Tensor:
        """Uninitialised device memory. The caller holds it until the launches that use it return."""
