"""Builds unmodified Ascend C with the host's C++ compiler, and launches it on the simulator's runtime library."""

import ctypes
import os
import threading
from array import array
from collections.abc import Sequence
from itertools import chain
from pathlib import Path
from typing import NamedTuple

from npufuse import forks
from npufuse.backends.ascend.rates import Chip
from npufuse.backends.ascend.simulator.timing import ModelledTime, Timing
from npufuse.backends.compiler import HostCompiler

INCLUDE = Path(__file__).with_name("include")

_COMMON_FLAGS = ("-std=c++17", "-ffp-contract=off", "-fno-strict-aliasing", "-pipe")
# A kernel only forwards to the runtime, so it gains nothing from optimisation, and linking the C++ library would take
# most of its build time. A broken rule unwinds through it.
KERNEL_FLAGS = (*_COMMON_FLAGS, "-O0", "-fno-exceptions", "-funwind-tables", "-nostdlib")
RUNTIME_FLAGS = (*_COMMON_FLAGS, "-O2", "-ftree-vectorize", "-fno-math-errno", "-fno-trapping-math")

_RUNTIME_SOURCE = '#include "runtime/runtime.cpp"\n'
_MAX_BLOCKS = 65535
_MESSAGE_BYTES = 512

_kernel_compiler = HostCompiler("CXX", "c++", KERNEL_FLAGS, INCLUDE)
_runtime_compiler = HostCompiler("CXX", "c++", RUNTIME_FLAGS, INCLUDE)
_runtime_lock = forks.unlocked_in_child(threading.Lock())
_runtime: ctypes.CDLL | None = None


class SimulationError(RuntimeError):
    """A kernel broke a rule of the hardware. The message reads "rule: Call on core N: detail"."""

    @property
    def rule(self) -> str:
        return str(self).partition(":")[0]


class Counts(NamedTuple):
    """What one launch did, over all its cores."""

    bytes_read: int
    bytes_written: int
    transfers: int  # Copies to or from global memory.
    vector_instructions: int
    scalar_accesses: int  # Single elements read or written by the scalar unit.
    peak_ub_bytes: int  # The most that any one core allocated in its unified buffer.
    work: tuple[int, ...]  # The bytes of global memory that each block moved.
    time: ModelledTime | None = None  # If the launch was given a chip.


class Simulated:
    """A kernel that is built and loaded. Several threads may launch it at once."""

    def __init__(self, library: ctypes.CDLL, compiled: bool) -> None:
        self.compiled = compiled
        self._entry = library.npufuse_sim_launch
        sized = (ctypes.c_void_p, ctypes.c_size_t)
        self._entry.argtypes = (ctypes.c_uint32, *sized, *sized, *sized, ctypes.c_void_p, ctypes.c_void_p, *sized)

    def launch(
        self,
        blocks: int,
        arguments: bytes,
        readable: Sequence[tuple[int, int]],
        writable: Sequence[tuple[int, int]],
        chip: Chip | None = None,
    ) -> Counts:
        """Runs the kernel, which may touch only the given (address, bytes) ranges, or raises `SimulationError`.

        Memory that is writable but not readable counts as uninitialised.
        """
        if not 1 <= blocks <= _MAX_BLOCKS:
            raise SimulationError(f"launch: {blocks} blocks is not from 1 to {_MAX_BLOCKS}")
        work = array("Q", [0]) * blocks
        counts = array("Q", [0] * Counts._fields.index("work") + [work.buffer_info()[0]])
        timing = Timing(chip, blocks) if chip else None
        message = ctypes.create_string_buffer(_MESSAGE_BYTES)
        failed = self._entry(
            blocks,
            *(arguments, len(arguments)),
            *(_pack(readable), len(readable)),
            *(_pack(writable), len(writable)),
            *(counts.buffer_info()[0], ctypes.byref(timing) if timing else None),
            *(message, len(message)),
        )
        if failed:
            raise SimulationError(message.value.decode())
        return Counts._make((*counts[:-1], tuple(work), timing.result(counts[0] + counts[1]) if timing else None))


def build(source: str, name: str) -> Simulated:
    """Compiles the kernel `name` in `source` or finds it on disk, or raises `BuildError`."""
    if not name.isidentifier():
        raise ValueError(f"a kernel's name must be an identifier, not {name!r}")
    load_runtime()
    return Simulated(*_kernel_compiler.library(f"{source}\nNPUFUSE_SIM_ENTRY({name})\n", ".cpp"))


def runtime_binary() -> bytes:
    return _runtime_compiler.binary(_RUNTIME_SOURCE, ".cpp")


def load_runtime() -> None:
    """Builds the runtime library if need be, and loads it where kernels find its symbols."""
    global _runtime
    with _runtime_lock:
        if _runtime is None:
            library, _ = _runtime_compiler.library(_RUNTIME_SOURCE, ".cpp")
            _runtime = ctypes.CDLL(library._name, os.RTLD_GLOBAL | os.RTLD_NOLOAD)


def _pack(ranges: Sequence[tuple[int, int]]) -> bytes:
    return array("Q", chain.from_iterable(ranges)).tobytes()
