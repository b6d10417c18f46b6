"""Loads and launches the binaries of one program on one NPU."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from functools import cache

import torch

from npufuse.backends.ascend.backend import AscendProgram, Ranges
from npufuse.backends.ascend.cube.program import CubeProgram
from npufuse.backends.ascend.device import acl
from npufuse.backends.ascend.device.torch_npu_private import drained_stream
from npufuse.ir.cube import CubeKernel
from npufuse.ir.kernel import Kernel


@dataclass(slots=True)
class DeviceBinary:
    source: str
    name: str
    device: int
    compiled: bool = False
    function: acl.Function = field(init=False)

    def launch(self, blocks: int, arguments: bytes, readable: Ranges, writable: Ranges, table: bytes = b"") -> None:
        self.function.launch(blocks, drained_stream(self.device), arguments, table)


class DeviceRuntime:
    """A program that is made on it only lists its sources. It can launch once `load` has been given their images."""

    name = "ascend"

    def __init__(self, device: int) -> None:
        self.vector_cores = acl.vector_cores(device)
        self.binaries: list[DeviceBinary] = []
        self._device = device
        self._magic = acl.ACL_RT_BINARY_MAGIC_ELF_VECTOR_CORE

    def program(self, kernel: Kernel | CubeKernel) -> AscendProgram | CubeProgram:
        if isinstance(kernel, Kernel):
            return AscendProgram(kernel, self)
        self._magic = acl.ACL_RT_BINARY_MAGIC_ELF_AICORE
        return CubeProgram(kernel, self)

    def build(self, source: str, name: str) -> DeviceBinary:
        self.binaries.append(DeviceBinary(source, name, self._device))
        return self.binaries[-1]

    def load(self, images: Sequence[bytes], compiled: bool) -> None:
        """The device must be current."""
        drained_stream(self._device)  # Gives a new thread the ACL context that the binaries will belong to.
        for binary, image in zip(self.binaries, images, strict=True):
            binary.function, binary.compiled = _loaded(self._device, image, binary.name, self._magic), compiled

    def workspace(self, nbytes: int) -> torch.Tensor:
        return torch.empty(nbytes, dtype=torch.uint8, device=torch.device("npu", self._device))


_every_function: list[acl.Function] = []  # Two threads can miss the cache at once, and CANN needs both images kept.


@cache
def _loaded(device: int, image: bytes, name: str, magic: int) -> acl.Function:
    """Nothing is unloaded: only a wait could tell that a kernel has stopped running, and a graph may hold it."""
    _every_function.append(function := acl.Function(image, name, magic))
    return function
