"""Asks Linux to back large results with huge pages."""

import ctypes
import mmap

from npufuse.backends.sizes import round_up

HUGE_PAGE_BYTES = 2 << 20

_madvise = ctypes.CDLL(None).madvise
_madvise.argtypes = (ctypes.c_void_p, ctypes.c_size_t, ctypes.c_int)
_MADV_HUGEPAGE = getattr(mmap, "MADV_HUGEPAGE", None)


def advise_huge_pages(address: int, nbytes: int) -> None:
    """Lets the first write to fresh memory take one page fault where it would take 512.

    Only whole huge pages inside the range are named, so its neighbours are left alone. It is only advice: a kernel
    without transparent huge pages refuses it, and nothing changes.
    """
    start = round_up(address, HUGE_PAGE_BYTES)
    end = (address + nbytes) // HUGE_PAGE_BYTES * HUGE_PAGE_BYTES
    if start < end and _MADV_HUGEPAGE is not None:
        _madvise(start, end - start, _MADV_HUGEPAGE)
