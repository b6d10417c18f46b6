"""The native library that all kernels share: their launcher, the memory pool and the random draws."""

import ctypes
import os
from collections.abc import Callable
from pathlib import Path

from npufuse.backends.cpu.draws import Draws
from npufuse.backends.cpu.memory import Pool

SOURCE = '#include "launch.c"\n#include "pool.c"\n#include "draws.c"\n'

_FORKED_WITHOUT_EXEC = 0x40  # Among the flags in /proc/self/stat.


class Runtime:
    def __init__(self, library: ctypes.CDLL) -> None:
        flags = int(Path("/proc/self/stat").read_bytes().rpartition(b")")[2].split()[6])
        unforked = ctypes.c_int64.in_dll(library, "npufuse_unforked_process")
        unforked.value = 0 if flags & _FORKED_WITHOUT_EXEC else os.getpid()
        library.npufuse_launch.restype = None
        # It takes a launch record, and the addresses and scalars.
        self.launch: Callable[[bytes, bytes], None] = library.npufuse_launch
        self.pool, self.draws = Pool(library), Draws(library)
