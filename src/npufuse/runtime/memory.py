"""The memory that a plan runs on."""

from collections.abc import Collection, Iterable, Sequence
from typing import Any

import torch

from npufuse.backends.base import Device
from npufuse.backends.interpreter import TORCH_DTYPES
from npufuse.ir.view import IOTA, Shape, View, extent
from npufuse.torch_private import address_of, storage_of

# A view in torch's terms: its slot, dtype, shape, strides and offset in elements. A plain tuple unpacks fastest.
Window = tuple[int, torch.dtype, Shape, Shape, int]


def window_of(view: View) -> Window:
    return view.buffer, TORCH_DTYPES[view.dtype], view.shape, view.strides, view.offset // view.dtype.size


class Memory:
    """Storages by slot. A view's buffer is a slot, and its offset counts from that slot's base."""

    __slots__ = ("bases", "device", "storages")

    def __init__(self, device: Device, storages: dict[int, Any], bases: dict[int, int]) -> None:
        self.device, self.storages, self.bases = device, storages, bases

    def addresses(self, slots: Iterable[int]) -> dict[int, int]:
        storages, bases = self.storages, self.bases
        return {slot: address_of(storages[slot]) + bases[slot] for slot in slots}

    def provide(self, slot: int, nbytes: int) -> int:
        """Readies a buffer for its first write, with new memory if it has none, and returns its address."""
        storage = self.storages.get(slot)
        if storage is None:
            storage = self.storages[slot] = storage_of(self.device.allocator((nbytes,), (1,), torch.uint8)())
        self.device.prepare_write(storage, nbytes)
        return address_of(storage)

    def fork(self, slots: Collection[int] = ()) -> "Memory":
        """The same storages, except that these slots get copies."""
        storages = {slot: storage.clone() if slot in slots else storage for slot, storage in self.storages.items()}
        return Memory(self.device, storages, self.bases)

    def tensor(self, view: View) -> torch.Tensor:
        """A new alias, so that writing through it bumps no version counter of the user's."""
        return self._alias(*window_of(view))

    def tensors(self, windows: Sequence[Window]) -> list[torch.Tensor]:
        return [self._alias(*window) for window in windows]

    def _alias(self, slot: int, dtype: torch.dtype, shape: Shape, strides: Shape, offset: int) -> torch.Tensor:
        blank = self.device.allocator((0,), (1,), dtype)()
        if slot == IOTA:
            values = torch.arange(offset, offset + extent(shape, strides), dtype=dtype, device=blank.device)
            return values.as_strided(shape, strides)
        return blank.set_(self.storages[slot], self.bases.get(slot, 0) // dtype.itemsize + offset, shape, strides)
