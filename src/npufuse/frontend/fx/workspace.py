"""One piece of host memory in which every program keeps its small temporaries.

Allocating a small tensor, or making a view of it, costs about as much as the kernel that fills it. Here each has a
fixed address, so its views are made once.
"""

import ctypes
import threading
from collections import defaultdict
from functools import cache

import torch

from npufuse.backends.sizes import round_up
from npufuse.frontend.fx.steps import Allocation
from npufuse.ir.view import extent
from npufuse.torch_private import empty_strided_cpu, pointer_of, reinterpret

CAPACITY = 8 << 20
MAX_TENSOR_BYTES = 256 << 10
_ALIGNMENT = 64  # That of PyTorch's allocator. The vendor's kernels may round differently at another.

lock = threading.Lock()  # A call that finds it taken allocates its temporaries.


@cache
def _memory() -> torch.Tensor:
    return empty_strided_cpu((CAPACITY,), (1,), torch.uint8)


def size_of(allocation: Allocation) -> int:
    return 0 if 0 in allocation.layout[0] else extent(*allocation.layout) * allocation.dtype.itemsize


class Places:
    """Gives out places for one program, in the order of its steps."""

    def __init__(self) -> None:
        self._end = 0
        self._free: defaultdict[int, list[int]] = defaultdict(list)  # Starts, by size.
        self._taken: dict[int, tuple[int, int]] = {}  # By slot, a start and a size.

    def take(self, allocation: Allocation) -> torch.Tensor | None:
        """None if it does not fit, or belongs on another device."""
        size = round_up(size_of(allocation), _ALIGNMENT)
        if allocation.device.has_streams or not 0 < size < MAX_TENSOR_BYTES:
            return None
        if self._free[size]:
            start = self._free[size].pop()
        elif self._end + size <= CAPACITY:
            start, self._end = self._end, self._end + size
        else:
            return None
        self._taken[allocation.slot] = start, size
        # A storage of its own, since ops such as `as_strided_scatter` count from a storage's start, and copy all of it.
        place = (ctypes.c_char * size_of(allocation)).from_address(pointer_of(_memory()) + start)
        with torch.inference_mode(False):
            return reinterpret(torch.frombuffer(place, dtype=allocation.dtype), *allocation.layout, 0)

    def give_back(self, slot: int) -> None:
        if slot in self._taken:
            start, size = self._taken.pop(slot)
            self._free[size].append(start)
