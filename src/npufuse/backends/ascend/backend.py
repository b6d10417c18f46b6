"""The Ascend backend, over a runtime that is either a device or the simulator."""

from collections.abc import Iterable, Sequence
from itertools import chain
from math import prod
from typing import Protocol, TypeVar

import torch

from npufuse.backends.ascend.codegen import column_sums, jobs, parameters
from npufuse.backends.ascend.codegen.body import Body
from npufuse.backends.ascend.codegen.buffers import Buffers
from npufuse.backends.ascend.codegen.render import render
from npufuse.backends.ascend.codegen.tiling import choose_tiling
from npufuse.backends.ascend.limits import COSTS, LIMITS
from npufuse.backends.base import BuildError, Launch
from npufuse.ir.kernel import Geometry, Kernel
from npufuse.ir.view import extent

Ranges = Iterable[tuple[int, int]]  # Each is an address and a length in bytes.
T = TypeVar("T")


class Binary(Protocol):
    """A kernel that is built and loaded."""

    @property
    def compiled(self) -> bool:
        """False if it came from the disk cache."""

    def launch(self, blocks: int, arguments: bytes, readable: Ranges, writable: Ranges, table: bytes = b"") -> None:
        """Runs `blocks` blocks of the kernel. The simulator enforces the ranges, and a device ignores them.

        A table goes to the device with the arguments, and its address there replaces the last of them.
        """


class Runtime(Protocol):
    name: str
    vector_cores: int
    checks_ranges: bool  # Whether its binaries look at the ranges that a launch is given.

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
        self._loaded = [access.operand for access in (*self._body.streamed, *self._body.held)]
        self._stored = [store.operand for store in kernel.outputs]
        if self._body.transposed_axis is not None and not self._footprint.fits(32, 32):
            raise BuildError(f"{kernel.name} keeps too many values on chip to transpose a tile beside them")
        self._binary = runtime.build(render(self._body, buffers), kernel.name)
        self._closing = (
            AscendProgram(column_sums.closing_kernel(len(kernel.column_sums)), runtime) if kernel.column_sums else None
        )

    @property
    def compiled(self) -> bool:
        return self._binary.compiled or bool(self._closing and self._closing.compiled)

    def bind(self, geometry: Geometry, *, cores: int | None = None, prefer_split: bool = False) -> Launch:
        """The keywords let a trial of the kernel reach, on little data, the paths that only large data takes."""
        body, runtime, binary = self._body, self._runtime, self._binary
        tiling = choose_tiling(body, self._footprint, geometry, cores or runtime.vector_cores, prefer_split)
        no_table = bytes(8 if parameters.takes_jobs(body.kernel) else 0)
        launches = [(blocks, rest + no_table) for blocks, rest in parameters.launches(body, geometry, tiling)]
        workspace_bytes = parameters.workspace_bytes(body, tiling)
        pack = parameters.per_call_layout(body.kernel).pack
        lengths = self._lengths(geometry)
        partial_rows = column_sums.PartialRows(body.kernel.column_sums, tiling.runs, geometry.sizes[-1])
        for store in body.kernel.column_sums:
            lengths[store.operand] = partial_rows.nbytes

        def launch(addresses: Sequence[int], scalars: Sequence[float]) -> int:
            workspace = runtime.workspace(workspace_bytes) if workspace_bytes else None
            shared = [] if workspace is None else [(workspace.data_ptr(), workspace_bytes)]
            arguments = pack(*addresses, shared[0][0] if shared else 0, *scalars)
            for blocks, rest in launches:
                readable, writable = self._ranges(addresses, lengths)
                binary.launch(blocks, arguments + rest, chain(readable, shared), chain(writable, shared))
            return len(launches)

        def launch_once(addresses: Sequence[int], scalars: Sequence[float]) -> int:
            """The usual case on a device, where the host's time for each launch counts."""
            binary.launch(only_blocks, pack(*addresses, 0, *scalars) + only_rest, (), ())
            return 1

        (only_blocks, only_rest), *more = launches
        chosen = launch if more or workspace_bytes or runtime.checks_ranges else launch_once
        if self._closing is None:
            return chosen
        return partial_rows.around(chosen, self._closing.bind(partial_rows.geometry, cores=cores), runtime.workspace)

    def bind_jobs(self, geometries: Sequence[Geometry], *, cores: int | None = None) -> Launch:
        planned = jobs.plan(self._body, self._footprint, geometries, cores or self._runtime.vector_cores)
        shared = [at for at, job in enumerate(planned) if job]
        launches = [([at], self.bind(geometries[at], cores=cores)) for at, job in enumerate(planned) if not job]
        if shared:
            launches.append((shared, self._bind_tables(list(filter(None, planned)), [geometries[at] for at in shared])))
        if len(launches) == 1:
            return launches[0][1]
        operands, numbers = len(self._body.kernel.operands), len(self._body.kernel.scalars)

        def launch(addresses: Sequence[int], scalars: Sequence[float]) -> int:
            return sum(run(_of(own, addresses, operands), _of(own, scalars, numbers)) for own, run in launches)

        return launch

    def _bind_tables(self, planned: Sequence[jobs.Job], geometries: Sequence[Geometry]) -> Launch:
        body, binary = self._body, self._binary
        tables = list(jobs.tables(body, planned, [prod(geometry.sizes) for geometry in geometries]))
        lengths = [length for geometry in geometries for length in self._lengths(geometry)]
        unused = bytes(8 * (sum(map(len, parameters.declarations(body.kernel))) + 1))

        def launch(addresses: Sequence[int], scalars: Sequence[float]) -> int:
            for table in tables:
                binary.launch(table.blocks, unused, *self._ranges(addresses, lengths), table.fill(addresses, scalars))
            return len(tables)

        return launch

    def _lengths(self, geometry: Geometry) -> list[int]:
        operands = zip(self._body.kernel.operands, geometry.strides, strict=True)
        return [dtype.size * extent(geometry.sizes, strides) for (dtype, _), strides in operands]

    def _ranges(self, addresses: Sequence[int], lengths: Sequence[int]) -> tuple[Ranges, Ranges]:
        """What one or more jobs may read and write. They are worked out only if the runtime looks at them."""

        def of(operands: list[int]) -> Ranges:
            for first in range(0, len(addresses), len(self._body.kernel.operands)):
                yield from ((addresses[first + operand], lengths[first + operand]) for operand in operands)

        return of(self._loaded), of(self._stored)


def _of(positions: list[int], values: Sequence[T], count: int) -> list[T]:
    """The values of the jobs at these positions, where each job has `count` of them."""
    return [value for at in positions for value in values[at * count : (at + 1) * count]]
