"""The pending calls of the whole process, and which storages they read and write."""

import os
import threading
from collections.abc import Collection, Iterable
from itertools import count
from operator import attrgetter
from typing import Any
from weakref import ref

import torch

from npufuse.capture import builds, foreign
from npufuse.capture.calls import Buffer, Call, Context
from npufuse.capture.flush import run_calls
from npufuse.capture.interrupts import HeldInterrupt
from npufuse.capture.key import PLAIN
from npufuse.capture.signature import Use
from npufuse.ir.view import may_overlap
from npufuse.refusal import Flush, Refusal, Refused
from npufuse.torch_private import address_of, is_used_by_tensors, storage_of

MAX_CALLS = 8192  # Room for a foreach optimizer step over several hundred parameters.
MAX_CALLS_PER_BUFFER = 2048  # Ordering the accesses to one written buffer takes quadratic time.
MAX_ORPHANED_BYTES = 32 << 20  # Of inputs that eager would have freed by now.


class Queue:
    def __init__(self) -> None:
        self.lock = threading.RLock()
        # An entry stays until its calls have run, so whoever finds none need not take the lock.
        self.buffers: dict[ref, Buffer] = {}
        self.calls: dict[Call, None] = {}
        self._orders = count()
        self._bytes_until_census = MAX_ORPHANED_BYTES
        self._is_flushing = False

    def record(self, call: Call, tensors: list[torch.Tensor]) -> list[torch.Tensor]:
        """Queues the call and returns its unfilled results, or raises `Refused`."""
        signature, buffers = call.signature, call.buffers
        with self.lock:
            if len(self.calls) >= MAX_CALLS:
                self.flush_all(Flush.QUEUE_FULL)
            elif self._bytes_until_census < 0:
                self._bound_memory()
            try:
                while crowded := self._find_inputs(call, tensors):
                    self._drop_unused(buffers)
                    self.flush([crowded], Flush.QUEUE_FULL if crowded.context is call.context else Flush.THREAD)
                if signature.writes and len(set(buffers)) < len(buffers):
                    _check_overlap(call)
                results = []
                for allocate, nbytes, _ in signature.outputs:
                    results.append(result := allocate())
                    if nbytes:
                        storage = ref(storage_of(result))
                        self.buffers[storage] = buffer = Buffer(storage, None, 0, nbytes, call.context)
                        buffers.append(buffer)
            except BaseException:
                self._drop_unused(buffers)
                raise

            if signature.writes:
                for use, buffer in zip(signature.uses, buffers, strict=False):
                    buffer.is_written |= use.writes
            call.order = next(self._orders)
            for buffer in buffers:
                buffer.calls[call] = None
            self.calls[call] = None
            if signature.holds_indices:
                self.flush([buffer for buffer in buffers if buffer.is_written], Flush.INDICES)
            return results

    def _find_inputs(self, call: Call, tensors: list[torch.Tensor]) -> Buffer | None:
        """Gives the call its inputs' buffers, or returns one whose calls must run first."""
        buffers, context = call.buffers, call.context
        buffers.clear()
        call.offsets = ()
        for use in call.signature.uses:
            position, itemsize, nbytes, writes, _ = use
            tensor = tensors[position]
            try:
                storage = storage_of(tensor)
            except RuntimeError:
                raise Refused(Refusal.TENSOR_KIND) from None
            offset: Any = tensor.storage_offset() * itemsize
            buffer = self.buffers.get(ref(storage))
            if buffer is None:
                buffer, offset = self._admit(tensor, storage, offset, use, context)
            elif buffer.context is not context:
                if writes or buffer.is_written:
                    return buffer
                buffer.context = None
            elif len(buffer.calls) >= MAX_CALLS_PER_BUFFER and (writes or buffer.is_written):
                return buffer
            if offset != buffer.base:
                call.offsets += ((len(buffers), offset - buffer.base),)
            buffers.append(buffer)
            if offset + nbytes > buffer.nbytes:
                raise Refused(Refusal.TENSOR_KIND)
        return None

    def _admit(
        self, tensor: torch.Tensor, storage: torch.UntypedStorage, offset: int, use: Use, context: Context
    ) -> tuple[Buffer, int]:
        """A new buffer for an input, and the input's offset in it."""
        nbytes = storage.nbytes()
        if offset + use.nbytes > nbytes or not address_of(storage):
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
        inputs = [buffer for buffer in self.buffers.values() if buffer.held is not None]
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
                    buffer = self.buffers.get(ref(storage_of(arg)))
                except RuntimeError:
                    return None
                if buffer is not None and (buffer.is_written or position in written):
                    found.append(buffer)
            elif kind is list or kind is tuple:
                if arg and type(arg[0]) is not int:
                    inner = self.conflicts(arg, range(len(arg)) if position in written else ())
                    if inner is None:
                        return None
                    found += inner
            elif kind is torch.UntypedStorage:
                if buffer := self.buffers.get(ref(arg)):
                    found.append(buffer)
            elif kind is not float and kind is not int and isinstance(arg, torch.Tensor):
                return None
        return found

    def settle(self, args: Iterable[Any], written: Collection[int], reason: Flush) -> None:
        """Runs the calls that stand in the way of reading `args` and of writing those at the positions `written`."""
        found = self.conflicts(args, written)
        if found is None:
            self.flush_all(Flush.OPAQUE if reason is Flush.UNFUSED_OP else reason)
        elif found:
            self.flush(found, reason)

    def flush(self, buffers: Iterable[Buffer], reason: Flush) -> None:
        """Runs the calls on these buffers, and every call that written buffers link to them."""
        with self.lock:
            seen = set(buffers)
            frontier, calls = list(seen), set()
            while frontier:
                for call in frontier.pop().calls:
                    if call not in calls:
                        calls.add(call)
                        for buffer in call.buffers:
                            if buffer.is_written and buffer not in seen:
                                seen.add(buffer)
                                frontier.append(buffer)
            self._run(sorted(calls, key=attrgetter("order")), reason)

    def flush_all(self, reason: Flush) -> None:
        if self.buffers and not builds.on_worker():
            with self.lock:
                self._run(list(self.calls), reason)

    def _run(self, calls: list[Call], reason: Flush) -> None:
        if self._is_flushing or not calls:
            return
        by_context: dict[Context, list[Call]] = {}
        for call in calls:
            by_context.setdefault(call.context, []).append(call)
        with HeldInterrupt():
            self._is_flushing = True
            try:
                self._run_each(list(by_context.values()), reason)
            finally:
                self._is_flushing = False

    def _run_each(self, batches: list[list[Call]], reason: Flush) -> None:
        """One context's failure does not leave another's results unfilled."""
        calls = batches.pop()
        try:
            for call in calls:
                self.calls.pop(call, None)
                for buffer in call.buffers:
                    buffer.calls.pop(call, None)
            run_calls(calls, reason)
        finally:
            if self.calls:
                for call in calls:
                    self._drop_unused(call.buffers)
            else:
                self.buffers.clear()
                self._bytes_until_census = MAX_ORPHANED_BYTES
            if batches:
                self._run_each(batches, reason)

    def _before_fork(self) -> None:
        self.lock.acquire()
        self.flush_all(Flush.THREAD)

    def _in_child(self) -> None:
        self.lock = threading.RLock()


def _check_overlap(call: Call) -> None:
    """A written argument may share elements with another only if an elementwise call sees both in the same way."""
    signature, offsets = call.signature, dict(call.offsets)
    views = [use.view._replace(buffer=0, offset=offsets.get(index, 0)) for index, use in enumerate(signature.uses)]
    for index, target in enumerate(views):
        for other, view in enumerate(views) if signature.uses[index].writes else ():
            is_shared = other != index and call.buffers[other] is call.buffers[index] and may_overlap(target, view)
            if is_shared and not (signature.is_pointwise and view == target):
                raise Refused(Refusal.OVERLAP)


queue = Queue()
os.register_at_fork(
    before=queue._before_fork, after_in_parent=lambda: queue.lock.release(), after_in_child=queue._in_child
)
