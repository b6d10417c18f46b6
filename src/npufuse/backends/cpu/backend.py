"""Builds vector C with the host's compiler, and launches it on torch's OpenMP threads."""

import ctypes
import math
import platform
import struct
import threading
from collections.abc import Callable, Sequence
from pathlib import Path

import torch

from npufuse.backends.base import Launch
from npufuse.backends.compiler import HostCompiler
from npufuse.backends.cpu import hints
from npufuse.backends.cpu.passes import Passes
from npufuse.backends.cpu.render import render, symbol
from npufuse.backends.cpu.split import MAX_OPERANDS, MAX_RANK, holds_row, split
from npufuse.backends.cpu.staging import stage
from npufuse.ir.costs import Costs
from npufuse.ir.kernel import Geometry, Kernel, Limits
from npufuse.ir.prims import EVERY_DTYPE, PRIMS

INCLUDE = Path(__file__).with_name("include")

PORTABLE_FLAGS = (
    *("-O2", "-pipe", "-fno-math-errno", "-fno-trapping-math"),
    "-ffp-contract=off",  # Each op must round as eager does, so a product is never fused with the addition after it.
    "-fno-tree-ter",  # GCC would put interleaved vectors back one after the other.
    "-fno-tree-vectorize",  # It would rebuild strided loads on the stack, at six times the cost.
)
# The process has the C and math libraries loaded already, and linking them again takes a fifth of a kernel's build.
_QUICK_LINK = ("-nostdlib", "-fno-lto")
_NATIVE = "-march=native" if platform.machine() == "x86_64" else "-mcpu=native"
_MAX_STORES = 12

_Runtime = Callable[[bytes, bytes], None]


class CpuBackend:
    name = "cpu"
    source_suffix = ".c"
    min_numel = 65536
    costs = Costs(
        byte=2e-11, addition=1e-11, launch=4e-6, eager_op=2e-6, build=0.1, cache_bytes=16 << 20, cached_byte=8e-12
    )
    limits = Limits(
        dtypes=EVERY_DTYPE,
        prims={prim: dtypes for prim, (_, dtypes) in PRIMS.items()},
        max_rank=MAX_RANK,
        max_loads=MAX_OPERANDS - _MAX_STORES,
        max_stores=_MAX_STORES,
        max_scalars=48,
        max_cost=400,
        strided_lanes=True,
        max_column_sums=4,
        holds_row=holds_row,
    )

    def __init__(self) -> None:
        self._compiler = HostCompiler("CC", "cc", (*PORTABLE_FLAGS, _NATIVE, *_QUICK_LINK), INCLUDE)
        self._runtime: _Runtime | None = None
        self._runtime_lock = threading.Lock()

    def render(self, kernel: Kernel) -> str:
        return render(kernel)

    def build(self, kernel: Kernel) -> "CpuProgram":
        runtime = self._load_runtime()
        library, compiled = self._compiler.library(render(kernel), ".c")
        return CpuProgram(kernel, library, runtime, compiled)

    def _load_runtime(self) -> _Runtime:
        with self._runtime_lock:
            if self._runtime is None:
                compiler = HostCompiler("CC", "cc", ("-O1", "-pipe"), INCLUDE)
                library, _ = compiler.library('#include "runtime.c"\n', ".c")
                library.npufuse_launch.restype = None
                self._runtime = library.npufuse_launch
            return self._runtime


class CpuProgram:
    def __init__(self, kernel: Kernel, library: ctypes.CDLL, runtime: _Runtime, compiled: bool) -> None:
        self.compiled = compiled
        self._passes = Passes(kernel)
        self._function = ctypes.cast(library[symbol(kernel)], ctypes.c_void_p).value
        self._runtime = runtime
        scalars = "".join("d" if dtype.is_float else "q" for dtype in kernel.scalars)
        self._arguments = struct.Struct(f"{len(kernel.operands)}Q{scalars}")

    def bind(self, geometry: Geometry) -> Launch:
        runtime, pack, get_num_threads = self._runtime, self._arguments.pack, torch.get_num_threads
        plans: dict[int, bytes] = {}

        def launch(addresses: Sequence[int], scalars: Sequence[float]) -> int:
            threads = get_num_threads()
            plan = plans.get(threads) or plans.setdefault(threads, self._plan(geometry, threads))
            runtime(plan, pack(*addresses, *scalars))
            return 1

        return launch

    def _plan(self, geometry: Geometry, threads: int) -> bytes:
        """The `plan_t` of include/runtime.c."""
        kernel = self._passes.kernel
        threads, cuts, shared_axis = split(self._passes, geometry, threads)
        staged, seen_strides = stage(kernel, geometry, cuts)
        fields = [self._function, kernel.rank, len(kernel.operands), threads, shared_axis, math.prod(cuts), len(staged)]
        fields += [hints.streams(self._passes, geometry)]
        fields += _padded(geometry.sizes, MAX_RANK) + _padded(cuts, MAX_RANK)
        fields += _padded([operand.dtype.size for operand in kernel.operands], MAX_OPERANDS)
        fields += _padded(hints.leads(self._passes, geometry, cuts), MAX_OPERANDS)
        fields += [number for row in (*geometry.strides, *seen_strides, *staged) for number in row]
        return struct.pack(f"{len(fields)}q", *fields)


def _padded(numbers: Sequence[int], length: int) -> list[int]:
    return [*numbers, *[0] * (length - len(numbers))]
