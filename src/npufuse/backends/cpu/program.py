"""A loaded kernel, and the launch records with which include/launch.c runs it."""

import ctypes
import math
import struct
from array import array
from collections.abc import Callable, Sequence
from functools import lru_cache
from typing import Any, NamedTuple

import torch

from npufuse.backends.base import Launch
from npufuse.backends.cpu import hints
from npufuse.backends.cpu.passes import Passes
from npufuse.backends.cpu.runtime import NativeLibrary
from npufuse.backends.cpu.split import MAX_OPERANDS, PARALLEL_WORK, split
from npufuse.backends.cpu.staging import stage
from npufuse.ir.kernel import Geometry, Kernel, Stride

_RECENT_JOBS = 32  # A model's layers repeat a few geometries.
_PARALLEL_IN_EAGER = 1 << 16  # Elements.


class _JobRecord(NamedTuple):
    record: bytes  # The `job_t` of include/launch.c.
    is_shared: bool
    work: int


class CpuProgram:
    def __init__(self, kernel: Kernel, function: Any, runtime: NativeLibrary, compiled: bool) -> None:
        self.compiled = compiled
        self._runtime, self._passes = runtime, Passes(kernel)
        self._scalars = "".join("d" if dtype.is_float else "q" for dtype in kernel.scalars)
        self._is_strided = any(operand.strides[-1] is Stride.ANY for operand in kernel.operands)
        self._job = lru_cache(_RECENT_JOBS)(self._plan_job)
        sizes = [operand.dtype.size for operand in kernel.operands]
        address = ctypes.cast(function, ctypes.c_void_p).value or 0
        fields = [address, kernel.rank, len(sizes), len(kernel.scalars), *sizes, *[0] * (MAX_OPERANDS - len(sizes))]
        self._head = array("q", fields).tobytes()

    def bind(self, geometry: Geometry) -> Launch:
        return self.bind_jobs((geometry,))

    def bind_jobs(self, geometries: Sequence[Geometry]) -> Launch:
        """A job is cut up as it would be alone, so its bits do not depend on the others."""
        count = len(geometries)
        pack = _packer(count * len(self._passes.kernel.operands), self._scalars * count)
        runtime, get_num_threads = self._runtime.launch, torch.get_num_threads
        records: dict[int, bytes] = {}

        def launch(addresses: Sequence[int], scalars: Sequence[float]) -> int:
            threads = get_num_threads()
            record = records.get(threads) or records.setdefault(threads, self._record(geometries, threads))
            runtime(record, pack(*addresses, *scalars))
            return 1

        return launch

    def _record(self, geometries: Sequence[Geometry], threads: int) -> bytes:
        records, shared, work = zip(*[self._job(geometry, threads) for geometry in geometries], strict=True)
        is_parallel = any(shared) or sum(work) - max(work) >= PARALLEL_WORK // 2
        if self._runtime.was_forked:  # Its parent's OpenMP team may be gone, so wait for one only where eager would.
            is_parallel &= any(math.prod(geometry.sizes) >= _PARALLEL_IN_EAGER for geometry in geometries)
        return b"".join([self._head, struct.pack("2q", threads if is_parallel else 1, len(records)), *records])

    def _plan_job(self, geometry: Geometry, threads: int) -> _JobRecord:
        passes = self._passes
        threads, cuts, shared_axis = split(passes, geometry, threads)
        staged, seen_strides = stage(passes, geometry, cuts) if self._is_strided else ([], [])
        fields = [0, threads > 1, shared_axis, math.prod(cuts), len(staged), hints.streams(passes, geometry)]
        tables: list[Sequence[int]] = [geometry.sizes, cuts, hints.leads(passes, geometry, cuts), *geometry.strides]
        for table in [*tables, *seen_strides, *staged] if staged else tables:
            fields += table
        fields[0] = len(fields)
        return _JobRecord(array("q", fields).tobytes(), threads > 1, math.prod(geometry.sizes) * passes.element_cost)


@lru_cache(256)
def _packer(addresses: int, scalars: str) -> Callable[..., bytes]:
    return struct.Struct(f"{addresses}Q{scalars}").pack
