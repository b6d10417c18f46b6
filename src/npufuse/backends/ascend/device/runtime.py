"""Builds, loads and launches kernels on one NPU."""

from dataclasses import dataclass
from pathlib import Path

import torch

from npufuse.backends import cache
from npufuse.backends.ascend.backend import Ranges
from npufuse.backends.ascend.device import acl
from npufuse.backends.ascend.device.torch_npu_private import drained_stream
from npufuse.backends.base import BuildError

OPTIONS = ("--npu-arch=dav-2201",)


@dataclass(slots=True)
class DeviceBinary:
    function: acl.Function
    device: int
    compiled: bool

    def launch(self, blocks: int, arguments: bytes, readable: Ranges, writable: Ranges) -> None:
        self.function.launch(blocks, drained_stream(self.device), arguments)


class DeviceRuntime:
    """Its device must be current when it builds and when a binary launches."""

    name = "ascend"

    def __init__(self, device: int, versions: str, magic: int) -> None:
        self.vector_cores = acl.vector_cores(device)
        self._device, self._magic = device, magic
        self._fingerprint = repr((OPTIONS, versions))
        # Nothing is unloaded, because only a wait could tell that a kernel has stopped running.
        self._loaded: dict[str, acl.Function] = {}

    def build(self, source: str, name: str) -> DeviceBinary:
        def compile_to(path: Path) -> None:
            path.write_bytes(acl.compile_source(source, OPTIONS))

        compiled = False
        if source not in self._loaded:
            try:
                image, compiled = cache.fetch(source, self._fingerprint, ".o", compile_to, Path.read_bytes)
                drained_stream(self._device)  # Gives a new thread the ACL context that the binary will belong to.
                self._loaded.setdefault(source, acl.Function(image, name, self._magic))
            except acl.AclError as error:
                raise BuildError(f"CANN could not build {name}: {error}") from error
        return DeviceBinary(self._loaded[source], self._device, compiled)

    def workspace(self, nbytes: int) -> torch.Tensor:
        return torch.empty(nbytes, dtype=torch.uint8, device=torch.device("npu", self._device))
