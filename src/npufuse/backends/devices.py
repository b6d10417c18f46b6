"""Chooses the backend for a torch device."""

from collections.abc import Hashable, Sequence
from contextlib import AbstractContextManager, nullcontext
from functools import cache
from importlib import import_module

import torch

from npufuse.backends.base import Backend, Cube, Device
from npufuse.backends.cpu.backend import CpuBackend
from npufuse.refusal import Refusal, Refused

BACKENDS = ("auto", "ascend-sim")


class Host:
    """CPU memory, where every call has finished when it returns."""

    is_host = True

    def __init__(self, backend: Backend, cube: Cube | None = None) -> None:
        self.backend, self.cube = backend, cube

    def refuse(self, tensors: Sequence[torch.Tensor]) -> Refusal | None:
        return None

    def current_stream(self) -> Hashable:
        return None

    def using(self, stream: Hashable) -> AbstractContextManager[object]:
        return nullcontext()

    def synchronize(self) -> None:
        return None


@cache
def host(backend: str) -> Host:
    if backend == "auto":
        return Host(CpuBackend())
    # Imported here, to spare every CPU user the load time.
    from npufuse.backends.ascend.backend import AscendBackend
    from npufuse.backends.ascend.cube_backend import CubeBackend
    from npufuse.backends.ascend.simulated import SimulatedRuntime

    runtime = SimulatedRuntime()
    return Host(AscendBackend(runtime), CubeBackend(runtime))


def device_for(device: torch.device, backend: str) -> Device:
    """Raises `Refused` for a device that no backend serves."""
    if device.type == "cpu":
        return host(backend)
    if device.type == "npu" and device.index is not None:
        return import_module("npufuse.backends.ascend.device").open_device(device.index)
    raise Refused(Refusal.DEVICE)
