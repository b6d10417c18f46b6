"""The Ascend backend, over a runtime that is either a device or the simulator."""

from collections.abc import Sequence
from typing import Protocol

import torch

from npufuse.backends.ascend.codegen import column_sums, parameters
from npufuse.backends.ascend.codegen.body import Body
from npufuse.backends.ascend.codegen.buffers import Buffers
from npufuse.backends.ascend.codegen.render import render
from npufuse.backends.ascend.codegen.tiling import choose_tiling
from npufuse.backends.ascend.limits import COSTS, LIMITS
from npufuse.backends.base import Launch
from npufuse.ir.kernel import Geometry, Kernel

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


class AscendBackend:
    source_suffix = ".asc"
    limits = LIMITS
    costs = COSTS
    min_numel = 0  # On a device even the smallest op costs a launch, which is what fusing it saves.

    def __init__(self, runtime: Runtime) -> None:
        self.name = runtime.name
        self.runtime = runtime

    def render(self, kernel: Kernel) -> str:
        body = Body(kernel)
        return render(body, Buffers(body))

    def build(self, kernel: Kernel) -> "AscendProgram":
        return AscendProgram(kernel, self.runtime)


class AscendProgram:
    def __init__(self, kernel: Kernel, runtime: Runtime) -> None:
        self._body, self._runtime = Body(kernel), runtime
        buffers = Buffers(self._body)
        self._footprint = buffers.footprint
        self._binary = runtime.build(render(self._body, buffers), kernel.name)
        self._closing = (
            AscendProgram(column_sums.closing_kernel(len(kernel.column_sums)), runtime) if kernel.column_sums else None
        )
        self.compiled: bool = self._binary.compiled or bool(self._closing and self._closing.compiled)

    def bind(self, geometry: Geometry, *, cores: int | None = None, prefer_split: bool = False) -> Launch:
        """The keywords let a trial of the kernel reach, on little data, the paths that only large data takes."""
        body, runtime, binary = self._body, self._runtime, self._binary
        tiling = choose_tiling(body, self._footprint, geometry, cores or runtime.vector_cores, prefer_split)
        launches = parameters.launches(body, geometry, tiling)
        workspace_bytes = parameters.workspace_bytes(body, tiling)
        pack = parameters.per_call_layout(body.kernel).pack
        lengths = [
            dtype.size * (1 + sum((size - 1) * stride for size, stride in zip(geometry.sizes, strides, strict=True)))
            for (dtype, _), strides in zip(body.kernel.operands, geometry.strides, strict=True)
        ]
        partial_rows = column_sums.PartialRows(body.kernel.column_sums, tiling.runs, geometry.sizes[-1])
        for total in body.kernel.column_sums:
            lengths[total.operand] = partial_rows.nbytes
        loaded = [access.operand for access in (*body.streamed, *body.held)]
        stored = [store.operand for store in body.kernel.outputs]

        def launch(addresses: Sequence[int], scalars: Sequence[float]) -> int:
            workspace = runtime.workspace(workspace_bytes) if workspace_bytes else None
            shared = [] if workspace is None else [(workspace.data_ptr(), workspace_bytes)]
            readable = [(addresses[operand], lengths[operand]) for operand in loaded] + shared
            writable = [(addresses[operand], lengths[operand]) for operand in stored] + shared
            arguments = pack(*addresses, shared[0][0] if shared else 0, *scalars)
            for blocks, rest in launches:
                binary.launch(blocks, arguments + rest, readable, writable)
            return len(launches)

        if self._closing is None:
            return launch
        return partial_rows.around(launch, self._closing.bind(partial_rows.geometry, cores=cores), runtime.workspace)
