"""The calls of one flush, with their memory."""

from collections.abc import Collection, Hashable
from typing import Any

import torch

from npufuse.backends.base import Device
from npufuse.backends.interpreter import TORCH_DTYPES
from npufuse.engine.calls import Buffer, Call
from npufuse.ir.stage import Graph
from npufuse.ir.view import View
from npufuse.torch_private import address_of, storage_of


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

    def places(self, call: Call) -> dict[int, tuple[int, int]]:
        """For each buffer that the call's signature knows, its slot and the offset within that."""
        offsets = dict(call.offsets)
        pairs = enumerate(zip(call.signature.views, call.buffers, strict=True))
        return {view.buffer: (self.slots[buffer], offsets.get(index, 0)) for index, (view, buffer) in pairs}

    def graph(self) -> tuple[Graph, list[float]]:
        """The calls' nodes, and the scalars that follow `numbers` in the table of launch scalars."""
        graph = Graph([], set(self.memory.storages), dict(self.fresh), [call.signature.name for call in self.calls])
        constants: list[float] = []
        first_number = 0
        for position, call in enumerate(self.calls):
            trace, count = call.signature.trace, call.signature.number_count
            first_constant = len(self.numbers) + len(constants) - count
            places = self.places(call)
            for node in trace.nodes:
                if node.store.buffer not in places:
                    places[node.store.buffer] = graph.temporary(trace.arrays[node.store.buffer].view.end), 0
                placed = node.over(tuple([place(view, places) for view in node.loads]), place(node.store, places))
                placed.call = position
                placed.scalars = tuple([s + (first_number if s < count else first_constant) for s in node.scalars])
                graph.nodes.append(placed)
            first_number += count
            constants += trace.scalars[count:]
        return graph, constants


def place(view: View, places: dict[int, tuple[int, int]]) -> View:
    slot, offset = places[view.buffer]
    return View(slot, view.dtype, view.offset + offset, view.shape, view.strides)
