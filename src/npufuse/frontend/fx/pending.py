"""A recording's graph of pending calls. Its buffers stand for slots, where those of a block stand for storages."""

from collections.abc import Iterable
from time import perf_counter
from typing import Any
from weakref import ref

import torch

from npufuse.frontend.fx.slots import Slots
from npufuse.frontend.fx.steps import CallStep, PlanRun
from npufuse.frontend.mode.queue import Unbuilt, queue
from npufuse.graph.calls import Buffer, Call
from npufuse.graph.pending import MAX_NODES, CallGraph
from npufuse.ir.view import View
from npufuse.lowering.infer import require
from npufuse.refusal import Refusal
from npufuse.runtime import flush
from npufuse.runtime.batch import Batch
from npufuse.torch_private import has_memory, storage_of


class Pending:
    def __init__(self, slots: Slots, steps: list[CallStep | PlanRun]) -> None:
        """Each flush adds its plan to `steps`."""
        self.graph, self.ran_as_planned = CallGraph(), True
        self._slots, self._steps = slots, steps
        self._buffers: dict[int, Buffer] = {}

    def add(self, call: Call, tensors: list[torch.Tensor]) -> list[torch.Tensor]:
        """Returns the call's unfilled results, or raises `Refused`."""
        if self.graph.nodes >= MAX_NODES:
            self.flush_all()
        slots, offsets, buffers = self._slots, {}, {}
        for index, use in enumerate(call.signature.uses):
            owner = slots.owners[slot := slots.of(tensor := tensors[use.tensor])]
            require(owner.layout, Refusal.TENSOR_KIND)
            storage, start = storage_of(tensor), int(tensor.storage_offset()) * use.itemsize
            require(has_memory(storage) and start + use.nbytes <= storage.nbytes(), Refusal.TENSOR_KIND)
            base = owner.offset * use.itemsize
            if slot not in buffers:
                known = self._buffers.get(slot)
                buffers[slot] = known or Buffer(ref(storage), storage, base, storage.nbytes(), call.context)
            if start != base:
                offsets[index] = start - base
            call.buffers.append(buffers[slot])
        results = self.graph.link(call, offsets)
        self.graph.commit(call, self.graph.flushes)
        fresh = iter(call.buffers[len(call.signature.uses) :])
        for result, output in zip(results, call.signature.outputs, strict=True):
            slot = slots.add(result, is_plain=True)
            if output.nbytes:
                buffers[slot] = next(fresh)
            else:  # No plan knows of it.
                self._steps.append(CallStep(None, allocations=[slots.allocation(result)]))
        self._buffers |= buffers
        return results

    def conflicts(self, reads: Iterable[torch.Tensor], writes: Iterable[torch.Tensor] = ()) -> list[Buffer]:
        read, written = ([self._buffers.get(self._slots.of(x)) for x in tensors] for tensors in (reads, writes))
        return [buffer for buffer in read if buffer and buffer.is_written] + [buffer for buffer in written if buffer]

    def settle(self, reads: Iterable[torch.Tensor], writes: Iterable[torch.Tensor] = ()) -> None:
        """Runs the calls that stand in the way of these accesses."""
        self._flush(self.graph.linked_to(self.conflicts(reads, writes)))

    def flush_all(self) -> None:
        self._flush(list(self.graph.calls))

    def _flush(self, calls: list[Call]) -> None:
        if calls:
            slot_of = {buffer: slot for slot, buffer in self._buffers.items()}
            self.graph.remove(calls)
            self._buffers = {slot: buffer for slot, buffer in self._buffers.items() if buffer.calls}
            for context in dict.fromkeys([call.context for call in calls]):
                self._run(Batch([call for call in calls if call.context is context]), slot_of)

    def _run(self, batch: Batch, slot_of: dict[Buffer, int]) -> None:
        slots = {own: slot_of[buffer] for buffer, own in batch.slots.items() if own in batch.memory.storages}
        numbers: list[Any] = [self._slots.number(number) for call in batch.calls for number in call.numbers]
        views: dict[int, View] = {}  # How the first call to use each buffer sees it.
        for call in reversed(batch.calls):
            views |= reversed([*zip(map(batch.slots.__getitem__, call.buffers), call.signature.views, strict=True)])

        def run() -> bool:
            batch.start = perf_counter()
            if late := flush.prepare(batch):
                raise Unbuilt(late, batch.context)
            outcome = flush.run(batch, None)
            if outcome.error:
                raise outcome.error
            if outcome.plan:
                self._steps.append(PlanRun(outcome.plan, batch.context, numbers, slots, views))
            self.ran_as_planned &= bool(outcome.plan)
            return True

        while not queue.exclusively(run):  # The queue's lock also covers the cache of plans.
            pass
