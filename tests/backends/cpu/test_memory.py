"""The advice to use huge pages."""

import ctypes
import mmap
import re
from pathlib import Path

import pytest

from npufuse.backends.cpu.memory import HUGE_PAGE_BYTES, advise_huge_pages


@pytest.mark.skipif(not Path("/sys/kernel/mm/transparent_hugepage").exists(), reason="Linux has no huge pages here")
def test_only_whole_huge_pages_inside_the_range_are_advised():
    memory = mmap.mmap(-1, 6 * HUGE_PAGE_BYTES, flags=mmap.MAP_PRIVATE)
    address = ctypes.addressof(ctypes.c_char.from_buffer(memory))
    boundary = address + -address % HUGE_PAGE_BYTES
    advise_huge_pages(boundary + 1, 4 * HUGE_PAGE_BYTES - 2)

    regions = re.findall(r"^(\w+)-(\w+) .*?^VmFlags:(.*?)$", Path("/proc/self/smaps").read_text(), re.M | re.S)
    advised = [(int(start, 16), int(end, 16)) for start, end, flags in regions if "hg" in flags.split()]
    assert (boundary + HUGE_PAGE_BYTES, boundary + 3 * HUGE_PAGE_BYTES) in advised
