"""The calls of one flush, with their memory."""

from collections.abc import Collection, Hashable
from typing import Any

import torch

from npufuse.backends.base import Device
from npufuse.backends.interpreter import TORCH_DTYPES
from npufuse.engine.calls import Buffer, Call
from npufuse.engine.planning import Places, Wired, build_graph, place
from npufuse.ir.stage import Graph
from npufuse.ir.view import IOTA, View
from npufuse.torch_private import address_of, storage_of

__all__ = ["Batch", "Memory", "place"]


class Memory:
    """Storages by slot. A view's buffer is a slot, and its offset counts from that slot's base."""

    __slots__ = ("bases", "device", "storages")

    def __init__(self, device: Device, storages: dict[int, Any], bases: dict[int, int]) -> None:
        self.device, self.storages, self.bases = device, storages, bases

    def provide(self, slot: int, nbytes: int) -> int:
        """Readies a buffer for its first write, with new memory if it has none, and returns its address."""
        storage = self.storages.get(slot)
        if storage is None:
            storage = self.storages[slot] = storage_of(self.device.allocator((nbytes,), (1,), torch.uint8)())
        address = address_of(storage)
        self.device.prepare_write(address, nbytes)
        return address

    def fork(self, slots: Collection[int] = ()) -> "Memory":
        """The same storages, except that these slots get copies."""
        storages = {slot: storage.clone() if slot in slots else storage for slot, storage in self.storages.items()}
        return Memory(self.device, storages, self.bases)

    def tensor(self, view: View) -> torch.Tensor:
        """A new alias, so that writing through it bumps no version counter of the user's."""
        offset = (self.bases.get(view.buffer, 0) + view.offset) // view.dtype.size
        blank = self.device.allocator((0,), (1,), TORCH_DTYPES[view.dtype])()
        if view.buffer == IOTA:
            values = torch.arange(offset, view.end // view.dtype.size, dtype=blank.dtype, device=blank.device)
            return values.as_strided(view.shape, view.strides)
        return blank.set_(self.storages[view.buffer], offset, view.shape, view.strides)


class Batch:
    """It takes over the buffers that no other call needs, so that each can be freed after its last use."""

    __slots__ = ("calls", "context", "fresh", "key", "memory", "numbers", "slots")

    def __init__(self, calls: list[Call]) -> None:
        self.calls, self.context = calls, calls[0].context
        self.slots: dict[Buffer, int] = {}
        self.numbers: list[Any] = []
        slots, numbers = self.slots, self.numbers
        key: list[Hashable] = []
        for call in calls:
            key.append(call.signature)
            for buffer in call.buffers:
                key.append(slots.setdefault(buffer, len(slots)))
            if call.offsets:
                key.append(call.offsets)
            numbers += call.numbers

        storages, bases = {}, {}
        self.fresh: dict[int, int] = {}  # The size of each slot that is a call's result.
        for buffer, slot in slots.items():
            storage = buffer.storage()
            if buffer.held is None:
                self.fresh[slot] = buffer.nbytes
            elif not buffer.calls:
                buffer.held = None
            if storage is not None:
                storages[slot], bases[slot] = storage, buffer.base
                if storage.nbytes() < buffer.nbytes:
                    raise RuntimeError(
                        "A storage was shrunk, unseen by npufuse, while calls on it were pending, and their results are"
                        " lost. Call npufuse.flush() before native code resizes a storage."
                    )
        self.memory = Memory(self.context.device, storages, bases)
        self.key = (*key, tuple(storages))

    def wired(self, call: Call) -> Wired:
        return Wired(call.signature, tuple(map(self.slots.__getitem__, call.buffers)), call.offsets)

    def places(self, call: Call) -> Places:
        return self.wired(call).places()

    def graph(self) -> tuple[Graph, list[float]]:
        return build_graph(list(map(self.wired, self.calls)), self.memory.storages, self.fresh)
