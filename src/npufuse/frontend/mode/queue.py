"""The pending calls of the whole process, and which storages they read and write."""

import threading
from collections.abc import Callable, Collection, Iterable, Iterator
from contextlib import contextmanager
from functools import partial
from itertools import count
from typing import Any
from weakref import ref

import torch

from npufuse import forks
from npufuse.frontend.mode import aliases, foreign, parts
from npufuse.frontend.mode.interrupts import HeldInterrupt, let_through
from npufuse.lowering.key import PLAIN
from npufuse.lowering.signature import Use
from npufuse.refusal import Flush, Refusal, Refused
from npufuse.runtime import builds, flush, logs
from npufuse.runtime.batch import Batch
from npufuse.runtime.calls import Buffer, Call, Context, linked_calls
from npufuse.torch_private import has_memory, is_used_by_tensors, storage_of

MAX_NODES = 16384  # Room for a foreach optimizer step over a thousand parameters.
MAX_ORPHANED_BYTES = 32 << 20  # Of inputs that eager would have freed by now.

Late = tuple[list[builds.Build], Any] | None  # The builds that a flush needs, and the report that pays for the wait.


class _OtherContext(Exception):
    """The buffer that it carries has calls of another block or stream, which must run first."""


class Queue:
    def __init__(self) -> None:
        self.lock = threading.RLock()
        # An entry stays until its calls have run, so whoever finds none need not take the lock.
        self.buffers: dict[ref, Buffer] = {}
        self.calls: dict[Call, None] = {}
        self._orders = count()
        self._bytes_until_census = MAX_ORPHANED_BYTES
        self._nodes = 0  # Of all pending calls.
        # Set while calls are added or run: a finalizer or a signal handler can reach a guard in the middle of that.
        self._is_busy = False
        self._waiting: list[Any] = []  # The reports of the blocks whose kernels some thread waits for.

    def record(self, call: Call, tensors: list[torch.Tensor]) -> list[torch.Tensor]:
        """Queues the call and returns its unfilled results, or raises `Refused`."""
        with self.lock:
            if self._is_busy:
                raise Refused(Refusal.OTHER_MODE)
            if self._nodes >= MAX_NODES:
                self.flush_all(Flush.QUEUE_FULL)
            elif self._bytes_until_census < 0:
                self._bound_memory()
            while True:
                try:
                    self._is_busy = True
                    results = self._append(call, tensors)
                    break
                except _OtherContext as error:
                    contested = error.args[0]
                    self._drop_unused(call.buffers)
                except BaseException:
                    self._drop_unused(call.buffers)
                    raise
                finally:
                    self._is_busy = False
                call.buffers, call.offsets = [], ()
                self.flush([contested], Flush.THREAD)
            return results

    def _append(self, call: Call, tensors: list[torch.Tensor]) -> list[torch.Tensor]:
        signature, buffers, context, pending = call.signature, call.buffers, call.context, self.buffers
        offsets: dict[int, int] = {}
        for use in signature.uses:
            position, itemsize, nbytes, writes, _ = use
            tensor = tensors[position]
            try:
                storage = storage_of(tensor)
            except RuntimeError:
                raise Refused(Refusal.TENSOR_KIND) from None
            offset: Any = tensor.storage_offset() * itemsize
            buffer = pending.get(ref(storage))
            if buffer is None and not tensor.is_cpu:
                if (owned := aliases.owner_of(storage)) is None:
                    raise Refused(Refusal.SHARED_MEMORY)
                storage, offset = owned[0], offset + owned[1]
                buffer = pending.get(ref(storage))
            if buffer is None:
                buffer, offset = self._admit(tensor, storage, offset, use, context)
            elif writes or buffer.is_written:
                if buffer.context is not context:
                    raise _OtherContext(buffer)
            elif buffer.context is not context:
                buffer.context = None
            if offset != buffer.base:
                offsets[len(buffers)] = offset - buffer.base
            buffers.append(buffer)
            if offset + nbytes > buffer.nbytes:
                raise Refused(Refusal.TENSOR_KIND)

        if offsets:
            call.offsets = tuple(offsets.items())
        for written, other in signature.rivals:
            if buffers[written] is buffers[other]:
                signature.check_overlap(offsets, written, other)
        results = []
        for allocate, nbytes, _ in signature.outputs:
            results.append(result := allocate())
            if nbytes:
                key = ref(storage_of(result))
                pending[key] = buffer = Buffer(key, None, 0, nbytes, context)
                buffers.append(buffer)
        for index in signature.written:
            buffers[index].is_written = True
        call.order = next(self._orders)
        self._nodes += signature.node_count
        self.calls[call] = None
        if call.part:
            call.part.pending_seconds += signature.traffic_seconds
        for buffer in buffers:
            buffer.calls[call] = None
        return results

    def _admit(
        self, tensor: torch.Tensor, storage: torch.UntypedStorage, offset: int, use: Use, context: Context
    ) -> tuple[Buffer, int]:
        """A new buffer for an input, and the input's offset in it."""
        nbytes = storage.nbytes()
        if offset + use.nbytes > nbytes or not has_memory(storage):
            raise Refused(Refusal.TENSOR_KIND)
        if not foreign.is_private(tensor, storage):
            copy = None if use.writes else foreign.snapshot(storage, offset, use.nbytes)
            if copy is None:
                raise Refused(Refusal.SHARED_MEMORY)
            storage, offset, nbytes = copy, 0, use.nbytes
        self._bytes_until_census -= nbytes
        key = ref(storage)
        self.buffers[key] = buffer = Buffer(key, storage, offset, nbytes, context)
        return buffer, offset

    def _drop_unused(self, buffers: Iterable[Buffer]) -> None:
        for buffer in buffers:
            if not buffer.calls:
                self.buffers.pop(buffer.storage, None)

    def _bound_memory(self) -> None:
        inputs = [buffer for buffer in list(self.buffers.values()) if buffer.held is not None]
        orphans = [buffer for buffer in inputs if buffer.held is not None and not is_used_by_tensors(buffer.held)]
        # Counting ever less often keeps the cost linear.
        self._bytes_until_census = max(MAX_ORPHANED_BYTES // 2, sum([buffer.nbytes for buffer in inputs]) // 8)
        if sum([buffer.nbytes for buffer in orphans]) > MAX_ORPHANED_BYTES:
            self.flush(orphans, Flush.MEMORY)

    def conflicts(self, args: Iterable[Any], written: Collection[int] = ()) -> list[Buffer] | None:
        """The buffers that stand in the way of reading `args` and of writing those at the positions `written`.

        None means that any might, because a tensor keeps its data somewhere that cannot be seen from here.
        """
        found = []
        for position, arg in enumerate(args):
            kind = type(arg)
            if kind in PLAIN:
                try:
                    buffer = self.buffers.get(ref(storage := storage_of(arg)))
                except RuntimeError:
                    return None
                if buffer is None and not arg.is_cpu:
                    if (owned := aliases.owner_of(storage)) is None:
                        return None
                    buffer = self.buffers.get(ref(owned[0]))
                if buffer is not None and (buffer.is_written or position in written):
                    found.append(buffer)
            elif kind is list or kind is tuple:
                if arg and type(arg[0]) is not int:
                    inner = self.conflicts(arg, range(len(arg)) if position in written else ())
                    if inner is None:
                        return None
                    found += inner
            elif kind is torch.UntypedStorage:
                if (owned := (arg, 0) if arg.device.type == "cpu" else aliases.owner_of(arg)) is None:
                    return None
                if buffer := self.buffers.get(ref(owned[0])):
                    found.append(buffer)
            elif kind is not float and kind is not int and isinstance(arg, torch.Tensor):
                return None
        return found

    def settle(self, args: Iterable[Any], written: Collection[int], reason: Flush, op: str | None = None) -> None:
        """Runs the calls that stand in the way of reading `args` and of writing those at the positions `written`."""
        found = self.conflicts(args, written)
        if found is None:
            self.flush_all(Flush.OPAQUE if reason is Flush.UNFUSED_OP else reason, op)
        elif found:
            self.flush(found, reason, op)

    def flush(self, buffers: Iterable[Buffer] | None, reason: Flush, op: str | None = None) -> None:
        """Runs the calls on these buffers, and every call that written buffers link to them. None means all."""
        with self.lock:
            if self._is_busy:
                return
            self.attempt(partial(self._flush, buffers, reason, op), partial(self._flush, None, reason, op))

    def flush_all(self, reason: Flush, op: str | None = None) -> None:
        if self.buffers and not builds.on_worker():
            self.flush(None, reason, op)

    def attempt(self, run: Callable[[bool], Late], run_all: Callable[[bool], Late]) -> None:
        """Calls `run` until it returns no builds. The caller holds the lock, which others may take in between.

        If a signal's handler ends a wait by raising, `run_all` is told not to wait, and runs what it must eagerly.
        """
        try:
            while late := _undisturbed(run, True):
                self._waiting.append(waiter := (threading.get_ident(), late[1]))
                try:
                    with self._released(), let_through():
                        builds.wait(*late)
                except BaseException:
                    _undisturbed(run_all, False)
                    raise
                finally:
                    self._waiting = [each for each in self._waiting if each is not waiter]
        finally:
            if logs.held:
                with self._released():
                    logs.release()

    @contextmanager
    def _released(self) -> Iterator[None]:
        lock: Any = self.lock
        with HeldInterrupt():
            state = lock._release_save()
            try:
                yield
            finally:
                lock._acquire_restore(state)

    def _flush(self, buffers: Iterable[Buffer] | None, reason: Flush, op: str | None, may_wait: bool) -> Late:
        try:
            self._is_busy = True
            calls = list(self.calls) if buffers is None else linked_calls(buffers)
            contexts = dict.fromkeys([call.context for call in calls])
            if buffers is None and reason is Flush.BLOCK:  # Another thread is ending those blocks.
                others = [report for thread, report in self._waiting if thread != threading.get_ident()]
                contexts = {each: None for each in contexts if all(each.report is not report for report in others)}
            batches = [Batch([call for call in calls if call.context is context]) for context in contexts]
            for batch in batches:
                if (late := flush.prepare(batch)) and may_wait:
                    return late, batch.context.report
            error = None
            for batch in batches:
                self._take(batch.calls)
                outcome = flush.run(batch, reason, op)
                self._forget(batch.calls, outcome.saved_seconds)
                error = error or outcome.error
            if error:
                raise error
            return None
        finally:
            self._is_busy = False

    def _take(self, calls: list[Call]) -> None:
        if len(calls) == len(self.calls):
            self.calls.clear()
            self._nodes = 0
            for buffer in self.buffers.values():
                buffer.calls.clear()
            return
        for call in calls:
            self.calls.pop(call, None)
            self._nodes -= call.signature.node_count
            for buffer in call.buffers:
                buffer.calls.pop(call, None)

    def _forget(self, calls: list[Call], saved_seconds: float) -> None:
        if self.calls:
            self._drop_unused([buffer for call in calls for buffer in call.buffers])
        else:
            self.buffers.clear()
            self._bytes_until_census = MAX_ORPHANED_BYTES
        if not calls[0].context.options.fuses_all:
            parts.credit(calls, saved_seconds)


def _undisturbed(run: Callable[[bool], Late], may_wait: bool) -> Late:
    with HeldInterrupt():
        logs.this_thread.is_awaited = True
        try:
            return run(may_wait)
        finally:
            logs.this_thread.is_awaited = False


queue = Queue()
forks.hold_across(queue.lock, partial(queue.flush_all, Flush.THREAD))
