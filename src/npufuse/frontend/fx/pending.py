"""The fusable calls of a recording that have not run yet. It is a block's queue, with slots in place of storages."""

from collections.abc import Iterable
from itertools import count
from weakref import ref

import torch

from npufuse.frontend.fx.slots import Slots
from npufuse.graph.calls import Buffer, Call, linked_calls
from npufuse.lowering.infer import require
from npufuse.refusal import Refusal
from npufuse.torch_private import has_memory, storage_of


class Pending:
    def __init__(self, slots: Slots) -> None:
        self.slots = slots
        self.buffers: dict[int, Buffer] = {}  # By slot.
        self.slot_of: dict[Buffer, int] = {}
        self.nodes = 0  # Of all calls.
        self._orders = count()

    def add(self, call: Call, tensors: list[torch.Tensor]) -> list[torch.Tensor]:
        """Queues the call and returns its unfilled results, or raises `Refused`."""
        signature, offsets = call.signature, {}
        used = [self.slots.of(tensors[use.tensor]) for use in signature.uses]
        for index, (use, slot) in enumerate(zip(signature.uses, used, strict=True)):
            tensor, owner = tensors[use.tensor], self.slots.owners[slot]
            require(owner.layout, Refusal.TENSOR_KIND)
            storage, start = storage_of(tensor), int(tensor.storage_offset()) * use.itemsize
            require(has_memory(storage) and start + use.nbytes <= storage.nbytes(), Refusal.TENSOR_KIND)
            if offset := start - owner.offset * use.itemsize:
                offsets[index] = offset
        for written, other in signature.overlap_checks:
            if used[written] == used[other]:
                signature.check_overlap(offsets, written, other)

        for use, slot in zip(signature.uses, used, strict=True):
            if slot not in self.buffers:
                storage, base = storage_of(tensors[use.tensor]), self.slots.owners[slot].offset * use.itemsize
                self._enter(slot, Buffer(ref(storage), storage, base, storage.nbytes(), call.context))
            self.buffers[slot].is_written |= use.writes
        results = []
        for allocate, nbytes, _ in signature.outputs:
            results.append(result := allocate())
            slot = self.slots.add(result, is_plain=True)
            if nbytes:
                used.append(slot)
                self._enter(slot, Buffer(ref(storage_of(result)), None, 0, nbytes, call.context))
        call.buffers = [self.buffers[slot] for slot in used]
        call.offsets, call.order = tuple(offsets.items()), next(self._orders)
        for buffer in call.buffers:
            buffer.calls[call] = None
        self.nodes += signature.node_count
        return results

    def take(self, reads: Iterable[int], writes: Iterable[int] = ()) -> list[Call]:
        """Removes the calls that stand in the way of these accesses to slots, and those that are linked to them."""
        found = [self.buffers[slot] for slot in reads if slot in self.buffers and self.buffers[slot].is_written]
        calls = linked_calls(found + [self.buffers[slot] for slot in writes if slot in self.buffers])
        for call in calls:
            self.nodes -= call.signature.node_count
            for buffer in call.buffers:
                buffer.calls.pop(call, None)
                if not buffer.calls:
                    self.buffers.pop(self.slot_of[buffer], None)
        return calls

    def _enter(self, slot: int, buffer: Buffer) -> None:
        self.buffers[slot], self.slot_of[buffer] = buffer, slot
