"""Loads, launches and unloads the binaries of one program on one NPU."""

import threading
import weakref
from collections import defaultdict, deque
from collections.abc import Sequence

import torch

from npufuse import forks
from npufuse.backends.ascend.backend import AscendProgram, Ranges
from npufuse.backends.ascend.cube.program import CubeProgram
from npufuse.backends.ascend.device import acl, shim
from npufuse.backends.ascend.device.torch_npu_private import DEVICE_TYPE, allocator
from npufuse.ir.cube import CubeKernel
from npufuse.ir.kernel import Kernel

# For each device, the kernels whose program is gone, which it may still be running: the shim's handle, and the image.
_retired: defaultdict[int, deque[tuple[int, acl.LoadedImage]]] = defaultdict(deque)
_unloading = forks.unlocked_in_child(threading.Lock())


class DeviceBinary:
    def __init__(self, source: str, name: str) -> None:
        self.source, self.name, self.compiled = source, name, False

    def load(self, device: int, image: bytes, magic: int) -> None:
        self._enqueue = shim.library().npufuse_launch
        loaded = acl.LoadedImage(image, self.name, magic)
        self._handle = shim.library().npufuse_new_kernel(loaded.function, self.name.encode(), DEVICE_TYPE, device)
        weakref.finalize(self, _retired[device].append, (self._handle, loaded))

    def launch(self, blocks: int, arguments: bytes, readable: Ranges, writable: Ranges, table: bytes = b"") -> None:
        """The device must be current. As with torch_npu's own ops, an error may be that of an earlier op."""
        whole = arguments + table
        if error := self._enqueue(self._handle, blocks, whole, len(whole), len(arguments)):
            raise RuntimeError(error.decode(errors="replace"))


class DeviceRuntime:
    """A program that is made on it only lists its sources. It can launch once `load` has been given their images."""

    name = "ascend"
    checks_ranges = False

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
        self.binaries.append(DeviceBinary(source, name))
        return self.binaries[-1]

    def load(self, images: Sequence[bytes], compiled: bool) -> None:
        """The device must be current. This leaves the task queue alone, whose one report of a failure is the user's."""
        _unload_retired(self._device)
        for binary, image in zip(self.binaries, images, strict=True):
            binary.load(self._device, image, self._magic)
            binary.compiled = compiled

    def workspace(self, nbytes: int) -> torch.Tensor:
        return allocator(self._device, (nbytes,), (1,), torch.uint8)()


def _unload_retired(device: int) -> None:
    """Unloads those that the device is done with. Each load does this first, so loaded kernels stay bounded."""
    retired = _retired[device]
    with _unloading:
        for _ in range(len(retired)):
            handle, loaded = entry = retired.popleft()
            if shim.library().npufuse_release(handle):
                loaded.unload()
            else:
                retired.append(entry)
