"""The pending calls of the whole process, and the marks on their storages.

The invariant: a storage is marked from before a call on it is committed until after that call has run, and the guard
has `serve` called before anyone reaches a marked storage. So no value depends on a block ending, or on who flushes.

One lock covers the graph. Calls run under it, with signals and collections put off. Nobody holds it while waiting for a
compiler.
"""

import gc
import sys
import threading
from collections.abc import Callable, Collection, Iterable
from functools import partial
from typing import Any
from weakref import ref

import torch

from npufuse import forks
from npufuse import torch_private as private
from npufuse.frontend.mode import foreign, mapped_files, parts, side_thread
from npufuse.frontend.mode.guard import guard
from npufuse.frontend.mode.interrupts import HeldSignals
from npufuse.graph.calls import Buffer, Call, Context
from npufuse.graph.pending import MAX_NODES, CallGraph
from npufuse.lowering.key import PLAIN
from npufuse.lowering.signature import Use
from npufuse.refusal import Flush, Refusal, Refused
from npufuse.runtime import builds, flush, logs
from npufuse.runtime.batch import Batch
from npufuse.torch_private import address_of, storage_of, storages
from npufuse.torch_private.storages import BEING_WRITTEN, CLEAR, READ, WRITTEN, Origin, Storage, mark

MAX_ORPHANED_BYTES = 32 << 20  # Of inputs that eager would have freed by now.


class _FlushFirst(Exception):
    """The calls on some buffers, or on all, must run before a new one can be recorded."""

    def __init__(self, buffers: list[Buffer] | None, reason: Flush) -> None:
        self.buffers, self.reason = buffers, reason


class Queue:
    def __init__(self) -> None:
        self.lock = threading.RLock()
        self.graph = CallGraph()
        # An entry stays until its calls have run, so whoever finds none need not take the lock.
        self.buffers: dict[ref[Storage], Buffer] = {}
        self._lost: dict[ref[Storage], str] = {}  # The storages that a failed flush left wrong, each with the cause.
        self._bytes_until_scan = MAX_ORPHANED_BYTES
        self._is_flushing = False  # Only the lock's holder can find it set, from a finalizer.

    def record(self, call: Call, tensors: list[torch.Tensor]) -> list[torch.Tensor]:
        """Queues the call and returns its unfilled results, or raises `Refused`."""
        graph = self.graph
        while True:
            with self.lock:
                try:
                    flushes = graph.flushes
                    if graph.nodes >= MAX_NODES or self._bytes_until_scan < 0 or self._is_flushing:
                        self._make_room()
                    results = self._link(call, tensors)
                    if graph.commit(call, flushes):
                        return results
                    buffers: list[Buffer] | None = []  # A signal's handler has flushed, so this only starts again.
                    reason = Flush.REQUESTED
                except _FlushFirst as first:
                    buffers, reason = first.buffers, first.reason
                finally:
                    if not call.order:
                        used = call.buffers
                        graph.unlink(call)
                        self._release(used)
            self.flush(buffers, reason)

    def _link(self, call: Call, tensors: list[torch.Tensor]) -> list[torch.Tensor]:
        buffers, context, pending, unguarded = call.buffers, call.context, self.buffers, guard.unguarded
        offsets: dict[int, int] = {}
        for use in call.signature.uses:
            position, itemsize, nbytes, writes, _ = use
            tensor = tensors[position]
            try:
                key = ref(unguarded(storage_of, tensor))
            except RuntimeError:
                raise Refused(Refusal.TENSOR_KIND) from None
            offset: Any = tensor.storage_offset() * itemsize
            buffer = pending.get(key)
            if buffer is None:
                buffer, offset = self._admit(tensor, key, offset, use, context)
            if buffer.context is not context:
                if writes or buffer.is_written:
                    raise _FlushFirst([buffer], Flush.THREAD)
                buffer.context = None
            if offset != buffer.base:
                offsets[len(buffers)] = offset - buffer.base
            buffers.append(buffer)
            if offset + nbytes > buffer.nbytes:
                raise Refused(Refusal.TENSOR_KIND)
            if writes:
                buffer.is_written = True
                mark(buffer.storage(), WRITTEN)
        inputs = len(buffers)
        results = self.graph.link(call, offsets)
        for buffer in buffers[inputs:]:
            pending[buffer.storage] = buffer
            mark(buffer.storage(), WRITTEN)
        return results

    def _admit(
        self, tensor: torch.Tensor, key: ref[Storage], offset: int, use: Use, context: Context
    ) -> tuple[Buffer, int]:
        """The buffer for an operand whose storage has none, and the operand's offset in it."""
        is_shown = storages.is_held_in_python(key)  # Its methods do not pass the guard.
        storage: Any = key()
        if not tensor.is_cpu:
            if not guard.covers(tensor.device) or (owned := foreign.owner_of(storage)) is None:
                raise Refused(Refusal.SHARED_MEMORY)
            storage, offset = owned[0], offset + owned[1]
            if buffer := self.buffers.get(key := ref(storage)):
                return buffer, offset
        try:
            address, nbytes = address_of(storage), storage.nbytes()
        except RuntimeError:  # It is lost, or a zero tensor's.
            raise Refused(Refusal.TENSOR_KIND) from None
        if offset + use.nbytes > nbytes or not address:
            raise Refused(Refusal.TENSOR_KIND)
        if is_shown or not foreign.is_private(tensor, storage, use.writes):
            if aliases := self._overlapping(storage):
                raise _FlushFirst(aliases, Flush.HOST_READ)
            if use.writes or (storage := foreign.snapshot(storage, offset, use.nbytes)) is None:
                raise Refused(Refusal.SHARED_MEMORY)
            key, address, offset, nbytes = ref(storage), 0, 0, use.nbytes
        self._bytes_until_scan -= nbytes
        self.buffers[key] = buffer = Buffer(key, storage, offset, nbytes, context, address)
        guard.state.has_inputs = True
        mark(storage, READ)
        return buffer, offset

    def _overlapping(self, storage: Storage) -> list[Buffer]:
        """The buffers of other storages on this one's memory. Only inputs can have such, and never their own."""
        origin = storages.origin_of(storage)
        if origin is Origin.ALLOCATED or origin is Origin.LOADED:
            return []
        known = mapped_files.possible_aliases(storage) if origin is Origin.SLICE else None
        buffers = list(self.buffers.values()) if known is None else [self.buffers.get(ref(each)) for each in known]
        extent = storages.extent_of(storage)
        return [
            b for b in buffers if b and b.address and extent.start < b.address + b.nbytes and b.address < extent.stop
        ]

    def _make_room(self) -> None:
        if self._is_flushing:
            raise Refused(Refusal.OTHER_MODE)
        if self.graph.nodes >= MAX_NODES:
            raise _FlushFirst(None, Flush.QUEUE_FULL)
        inputs = [buffer for buffer in list(self.buffers.values()) if buffer.held is not None]
        orphans = [buffer for buffer in inputs if buffer.held is not None and not private.tensors_using(buffer.held)]
        # Each scan visits every input, so wait for 1/8 more bytes before the next.
        self._bytes_until_scan = max(MAX_ORPHANED_BYTES // 2, sum([buffer.nbytes for buffer in inputs]) // 8)
        if sum([buffer.nbytes for buffer in orphans]) > MAX_ORPHANED_BYTES:
            raise _FlushFirst(orphans, Flush.MEMORY)

    def conflicts(self, args: Iterable[Any], written: Collection[int] = ()) -> list[Buffer] | None:
        """The buffers that stand in the way of reading `args` and of writing those at the positions `written`.

        None means that any might, because a written tensor keeps its data in other tensors. What such a tensor reads
        is left to the guard.
        """
        found = []
        for position, arg in enumerate(args):
            kind = type(arg)
            if kind in PLAIN:
                try:
                    buffer = self.buffers.get(ref(guard.unguarded(storage_of, arg)))
                except RuntimeError:
                    if position in written:
                        return None
                    continue
                if buffer is not None and (buffer.is_written or position in written):
                    found.append(buffer)
            elif kind is list or kind is tuple:
                if arg and type(arg[0]) is not int:
                    inner = self.conflicts(arg, range(len(arg)) if position in written else ())
                    if inner is None:
                        return None
                    found += inner
            elif position in written and isinstance(arg, torch.Tensor):
                return None
        return found

    def settle(self, args: Iterable[Any], written: Collection[int], reason: Flush, op: str | None = None) -> bool:
        """Runs the calls in the way of reading `args` and writing those at `written`. False if it cannot tell which."""
        if found := self.conflicts(args, written):
            self.flush(found, reason, op)
        return found is not None

    def serve(self, address: int) -> str:
        """The guard calls this before someone reads or writes the storage at `address`."""
        storage = storages.storage_at(address)
        key, caller = ref(storage), sys._getframe().f_back
        if private.is_mode_on():
            foreign.note_address_taken(storage, caller)
        buffers = self._overlapping(storage)
        if buffer := self.buffers.get(key):
            buffers.append(buffer)
        if buffers:
            self._flush(lambda: self.graph.linked_to(buffers), Flush.HOST_READ, from_guard=True)
        if storages.is_marked(storage):
            with self.lock:
                self._release(buffers)
                if key not in self.buffers and key not in self._lost:  # An interrupt can leave a needless mark.
                    mark(storage, CLEAR)
        return self._lost.get(key, "")

    def flush(self, buffers: list[Buffer] | None, reason: Flush, op: str | None = None) -> None:
        """Runs the calls on these buffers, and every call that written buffers link to them. None means all."""
        graph = self.graph
        self._flush(lambda: list(graph.calls) if buffers is None else graph.linked_to(buffers), reason, op)

    def flush_all(self, reason: Flush, op: str | None = None) -> None:
        if self.buffers and not builds.on_worker():
            self.flush(None, reason, op)

    def flush_contexts(self, contexts: Collection[Context], reason: Flush) -> None:
        """Other threads' calls stay pending, so that what they fuse does not depend on timing."""
        if self.buffers:
            self._flush(lambda: [call for call in self.graph.calls if call.context in contexts], reason)

    def _flush(
        self,
        select: Callable[[], list[Call]],
        reason: Flush,
        op: str | None = None,
        may_wait: bool = True,
        from_guard: bool = False,
    ) -> None:
        newest = self.graph.last_order  # Other threads may go on adding calls.

        def run_oldest_context() -> bool:
            calls = select()
            if not calls or calls[0].order > newest:
                self._release(list(self.buffers.values()) if not self.graph.calls else ())  # Left by an interrupt.
                return True
            context = calls[0].context
            batch = Batch([call for call in calls if call.context is context])
            if (late := flush.prepare(batch)) and may_wait:
                raise Unbuilt(late, context)
            self._run(batch, reason, op, from_guard)
            return len(batch.calls) == len(calls)

        while not self.exclusively(run_oldest_context):
            pass

    def exclusively(self, work: Callable[[], bool]) -> bool:
        """Calls `work` under the lock and unguarded. If that raises `Unbuilt`, this waits and returns False."""
        try:
            with HeldSignals(), self.lock:
                if self._is_flushing:
                    return True
                was_collecting, self._is_flushing, logs.this_thread.is_awaited = gc.isenabled(), True, True
                try:
                    gc.disable()
                    return guard.unguarded(work)
                except Unbuilt as unbuilt:
                    late, context = unbuilt.args
                finally:
                    self._is_flushing = logs.this_thread.is_awaited = False
                    if was_collecting:
                        gc.enable()
        finally:
            if logs.held:
                logs.release()
        try:
            builds.wait(late, context.report)
        except BaseException:  # After Ctrl-C, leaving the block must not wait again.
            self._flush(
                lambda: [call for call in self.graph.calls if call.context is context], Flush.BLOCK, may_wait=False
            )
            raise
        return False

    def _run(self, batch: Batch, reason: Flush, op: str | None, from_guard: bool) -> None:
        self.graph.remove(batch.calls)
        live = batch.memory.storages
        for buffer, slot in batch.slots.items():
            if buffer.is_written and slot in live:
                mark(live[slot], BEING_WRITTEN)
        if from_guard and batch.context.device.has_streams:  # This thread may be inside one of the vendor's ops.
            outcome = side_thread.call(guard.unguarded, flush.run, batch, reason, op)
        else:
            outcome = flush.run(batch, reason, op)
        if outcome.lost:
            cause = f"npufuse could not compute this tensor, since a deferred op failed: {outcome.error!r}"
            for buffer, slot in batch.slots.items():
                if slot in outcome.lost and (storage := buffer.storage()) is not None:
                    self._lost[ref(storage, self._lost.pop)] = cause
                    mark(storage, WRITTEN)
        self._release(batch.slots if self.graph.calls else list(self.buffers.values()))
        if not batch.context.options.fuses_all:
            parts.credit(batch.calls, outcome.plan)
        if outcome.error:
            raise outcome.error

    def _release(self, buffers: Iterable[Buffer]) -> None:
        """Unmarks and forgets those that have no calls left."""
        pending = self.buffers
        self.graph.flushes += 1  # This thread may be in the middle of `record`.
        for buffer in buffers:
            if not buffer.calls and pending.get(key := buffer.storage, buffer) is buffer:
                if (storage := key()) is not None and key not in self._lost:
                    mark(storage, CLEAR)
                pending.pop(key, None)
        if not pending:
            guard.state.has_inputs, self._bytes_until_scan = False, MAX_ORPHANED_BYTES


class Unbuilt(Exception):
    """It carries the builds that a batch needs, and the batch's context."""


queue = Queue()
forks.hold_across(queue.lock, partial(queue.flush_all, Flush.THREAD))
private.hide_from_dynamo(Queue.serve)
