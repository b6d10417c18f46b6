"""A plan's memory in a replay. Its slots hold tensors, since views of those are quicker to make than of storages."""

from collections.abc import Callable, Iterable, Sequence
from typing import Any, NamedTuple

import torch

from npufuse.backends.base import Device
from npufuse.backends.interpreter import TORCH_DTYPES
from npufuse.engine.memory import Memory, Window
from npufuse.schedule import KernelCall
from npufuse.schedule.steps import Schedule
from npufuse.torch_private import pointer_of, reinterpret, storage_of


class Allocation(NamedTuple):
    allocate: Callable[[], torch.Tensor]
    slot: int | None = None  # Where the program's table keeps it, if it outlives the plan.


class TableMemory(Memory):
    __slots__ = ("allocations", "table")

    def __init__(
        self, device: Device, tensors: dict[int, torch.Tensor], allocations: dict[int, Allocation], table: list[Any]
    ) -> None:
        self.device, self.storages, self.allocations, self.table = device, tensors, allocations, table

    def addresses(self, slots: Iterable[int]) -> dict[int, int]:
        tensors = self.storages
        return {slot: pointer_of(tensors[slot]) for slot in slots}

    def provide(self, slot: int, nbytes: int) -> int:
        allocate, kept = self.allocations[slot]
        self.storages[slot] = tensor = allocate()
        if kept is not None:
            self.table[kept] = tensor
        address = pointer_of(tensor)
        self.device.prepare_write(address, nbytes)
        return address

    def tensors(self, windows: Sequence[Window]) -> list[torch.Tensor]:
        get = self.storages.get
        return [
            reinterpret(owner, shape, strides, offset)
            if (owner := get(slot)) is not None and owner.dtype is dtype
            else self._alias(slot, dtype, shape, strides, offset)
            for slot, dtype, shape, strides, offset in windows
        ]

    def _start_of(self, slot: int) -> tuple[torch.UntypedStorage, int]:
        owner = self.storages[slot]
        return storage_of(owner), owner.storage_offset() * owner.element_size()


def temporaries_of(schedule: Schedule, device: Device) -> dict[int, Allocation]:
    """Flat memory for each fresh slot, in the dtype in which it is used."""
    works = [work for step in schedule.steps for work in step.parts]
    views = [view for work in works for view in (work.views if isinstance(work, KernelCall) else [work.store])]
    dtypes = {view.buffer: view.dtype for view in views}
    return {
        slot: Allocation(device.allocator((-(-schedule.fresh[slot] // dtype.size),), (1,), TORCH_DTYPES[dtype]))
        for slot, dtype in dtypes.items()
        if slot in schedule.fresh
    }
