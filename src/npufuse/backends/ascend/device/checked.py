"""Backends that hand out only kernels that have given the host's answers on a device."""

import json
from base64 import b64decode, b64encode
from functools import cache
from pathlib import Path
from typing import Any, cast

from npufuse.backends import cache as disk
from npufuse.backends.ascend.backend import AscendBackend, AscendProgram
from npufuse.backends.ascend.cube.backend import CubeBackend
from npufuse.backends.ascend.cube.program import CubeProgram
from npufuse.backends.ascend.device import acl
from npufuse.backends.ascend.device.examiner import Examiner, Verdict
from npufuse.backends.ascend.device.installation import LIGHT_HEADER_CANN, Finding, release
from npufuse.backends.ascend.device.runtime import DeviceRuntime
from npufuse.backends.ascend.device.torch_npu_private import Selection, stream_key
from npufuse.backends.base import BuildError, ShortageError
from npufuse.ir.cube import CubeKernel
from npufuse.ir.kernel import Kernel

OPTIONS = ("--npu-arch=dav-2201", "-O3")  # aclrtc adds no -O of its own.

_HEADER = '#include "kernel_operator.h"'
_LIGHT_HEADER = '#include "kernel_basic_intf.h"'  # Without the high-level library, which is most of the parsing.

_examiner = cache(Examiner)


class Builder:
    """Finds a kernel's binaries and its verdict in the cache, or has them made, and loads those that passed."""

    def __init__(self, device: int, cann: str, compiler: Finding) -> None:
        self.device, self._compiler, self._examiner = device, compiler, _examiner(device)
        self._fingerprint = repr((OPTIONS, cann))
        self._header = _LIGHT_HEADER if release(cann) >= LIGHT_HEADER_CANN else _HEADER
        self._stream = stream_key(device)  # Any of the device's will do: nothing is launched on it.

    def build(self, kernel: Kernel | CubeKernel) -> Any:
        try:
            runtime = DeviceRuntime(self.device)
            program = runtime.program(kernel)
            sources = [binary.source.replace(_HEADER, self._header) for binary in runtime.binaries]
            verdict, compiled = disk.fetch(
                "\n".join(sources),
                self._fingerprint,
                ".json",
                lambda path: _write(self._examine(kernel, sources), path),
                _read,
                self._compiler.found or "",
            )
            if verdict.fault:
                raise BuildError(f"{verdict.fault}. The kernel cache keeps this verdict until it is cleared.")
            with Selection(self._stream), acl.outside_graph_capture():
                runtime.load(verdict.images, compiled)
            return program
        except acl.AclError as error:
            kind = ShortageError if isinstance(error, acl.AclMemoryError) else BuildError
            raise kind(f"{kernel.name} could not be loaded on npu:{self.device}: {error}") from error

    def _examine(self, kernel: Kernel | CubeKernel, sources: list[str]) -> Verdict:
        if not self._compiler.found:
            raise BuildError(f"{kernel.name} is not in the cache, and there is no compiler: {self._compiler.advice}")
        return self._examiner.examine(kernel, sources, OPTIONS)


def _write(verdict: Verdict, path: Path) -> None:
    path.write_text(
        json.dumps({"fault": verdict.fault, "images": [b64encode(each).decode() for each in verdict.images]})
    )


def _read(path: Path) -> Verdict:
    entry = json.loads(path.read_text())
    return Verdict(list(map(b64decode, entry["images"])), entry["fault"])


class CheckedBackend(AscendBackend):
    def __init__(self, builder: Builder) -> None:
        super().__init__(DeviceRuntime(builder.device))
        self._builder = builder

    def build(self, kernel: Kernel) -> AscendProgram:
        return cast(AscendProgram, self._builder.build(kernel))


class CheckedCube(CubeBackend):
    def __init__(self, builder: Builder) -> None:
        super().__init__(DeviceRuntime(builder.device))
        self._builder = builder

    def build(self, kernel: CubeKernel) -> CubeProgram:
        return cast(CubeProgram, self._builder.build(kernel))
