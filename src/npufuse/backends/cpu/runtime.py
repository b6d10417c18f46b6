"""The native library that all kernels share: their launcher, the memory pool and the random draws."""

import ctypes
import os
from collections.abc import Callable
from pathlib import Path

import torch

from npufuse.backends.cpu.draws import Draws
from npufuse.torch_private import address_of, is_profiling, owner_of

SOURCE = '#include "launch.c"\n#include "pool.c"\n#include "draws.c"\n'

MIN_POOLED_BYTES = 256 << 10
_FORKED_WITHOUT_EXEC = 0x40  # Among the flags in /proc/self/stat.


class Pool:
    """Gives large results memory that is already mapped. They still resize through PyTorch's allocator."""

    def __init__(self, library: ctypes.CDLL) -> None:
        self._adopt = library.npufuse_adopt
        self._adopt.argtypes, self._adopt.restype = (ctypes.c_void_p, ctypes.c_void_p, ctypes.c_size_t), None
        self.pause = library.npufuse_pause
        self.idle_bytes = library.npufuse_idle_bytes
        self.idle_bytes.restype = ctypes.c_size_t

    def adopt(self, storage: torch.UntypedStorage) -> None:
        """The storage's address may change, and its contents are lost. The profiler would take that for a free."""
        if not is_profiling():
            self._adopt(owner_of(storage), address_of(storage), storage.nbytes())


class NativeLibrary:
    def __init__(self, library: ctypes.CDLL) -> None:
        flags = int(Path("/proc/self/stat").read_bytes().rpartition(b")")[2].split()[6])
        self.was_forked = bool(flags & _FORKED_WITHOUT_EXEC)  # Before it loaded this library.
        ctypes.c_int64.in_dll(library, "npufuse_loading_process").value = os.getpid()
        library.npufuse_launch.restype = None
        # It takes a launch record, and the addresses and scalars.
        self.launch: Callable[[bytes, bytes], None] = library.npufuse_launch
        self.pool, self.draws = Pool(library), Draws(library)
