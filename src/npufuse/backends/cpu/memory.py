"""Gives large results memory that is already mapped, from the pool in include/pool.c."""

import ctypes

import torch

from npufuse.torch_private import address_of, is_profiling, owner_of

MIN_POOLED_BYTES = 256 << 10


class Pool:
    """PyTorch's allocator is left as it is. A storage that has the pool's memory still resizes through it."""

    def __init__(self, library: ctypes.CDLL) -> None:
        self._adopt = library.npufuse_adopt
        self._adopt.argtypes, self._adopt.restype = (ctypes.c_void_p, ctypes.c_void_p, ctypes.c_size_t), None
        self.idle_bytes = library.npufuse_idle_bytes
        self.idle_bytes.restype = ctypes.c_size_t

    def adopt(self, storage: torch.UntypedStorage) -> None:
        """The storage's address may change, and its contents are lost. The profiler would take that for a free."""
        if not is_profiling():
            self._adopt(owner_of(storage), address_of(storage), storage.nbytes())
