"""Weights that are slices of a mapped checkpoint. The file can be rewritten at any time, and nothing would tell.

So an op that only reads such a weight does not wait. The first write would make Linux copy the weight's pages anyway.
They are then replaced by copies at the same addresses that belong to no file, and from there on the weight fuses.
"""

import ctypes
import mmap
from pathlib import Path
from weakref import WeakKeyDictionary

from npufuse.torch_private import storages
from npufuse.torch_private.storages import Storage

_MOVE_TO_FIXED_ADDRESS = 3  # MREMAP_MAYMOVE | MREMAP_FIXED

# For each private mapping of a file, its slices that have been detached. None for any other storage that has slices.
_detached: WeakKeyDictionary[Storage, WeakKeyDictionary[Storage, range] | None] = WeakKeyDictionary()


def is_detached(part: Storage, writes: bool) -> bool:
    """Whether this slice no longer depends on a file, and overlaps no other that may have calls pending."""
    others, extent = _detached_beside(part), storages.extent_of(part)
    if others is None or part in others:
        return others is not None
    if not writes or any(overlap(extent, other) for other in others.values()) or not _detach(extent):
        return False
    others[part] = extent
    return True


def possible_aliases(part: Storage) -> list[Storage] | None:
    """The only storages that can both overlap this slice and have calls pending. None if that is not known."""
    others = _detached_beside(part)
    return None if others is None else [] if part in others else list(others)


def overlap(one: range, other: range) -> bool:
    return one.start < other.stop and other.start < one.stop


def _detached_beside(part: Storage) -> WeakKeyDictionary[Storage, range] | None:
    whole = storages.whole_of(part)
    if whole not in _detached:
        _detached[whole] = WeakKeyDictionary() if _is_private_mapping(storages.extent_of(whole).start) else None
    return _detached[whole]


def _is_private_mapping(address: int) -> bool:
    for line in Path("/proc/self/maps").read_bytes().splitlines():
        span, permissions, _, _, inode, *_ = line.split()
        start, stop = (int(bound, 16) for bound in span.split(b"-"))
        if start <= address < stop:
            return permissions == b"rw-p" and inode != b"0"
    return False


def _detach(extent: range) -> bool:
    start = extent.start - extent.start % mmap.PAGESIZE
    nbytes = ctypes.c_size_t(extent.stop - start + -extent.stop % mmap.PAGESIZE)
    libc = ctypes.PyDLL(None)
    libc.mmap.restype = libc.mremap.restype = ctypes.c_ssize_t
    flags = mmap.MAP_PRIVATE | mmap.MAP_ANONYMOUS
    address = libc.mmap(None, nbytes, mmap.PROT_READ | mmap.PROT_WRITE, flags, -1, ctypes.c_long(0))
    if address == -1:
        return False
    copy, place = ctypes.c_void_p(address), ctypes.c_void_p(start)
    libc.memcpy(copy, place, nbytes)
    if libc.mremap(copy, nbytes, nbytes, _MOVE_TO_FIXED_ADDRESS, place) == -1:
        libc.munmap(copy, nbytes)
        return False
    return True
