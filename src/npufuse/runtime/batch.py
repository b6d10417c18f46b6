"""The calls of one flush, with their memory."""

from collections.abc import Hashable
from typing import Any

from npufuse.ir.stage import Graph
from npufuse.runtime.calls import Buffer, Call
from npufuse.runtime.memory import Memory
from npufuse.runtime.planning import build_graph
from npufuse.runtime.wiring import Places, Wired


class Batch:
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
            if storage is not None:
                storages[slot], bases[slot] = storage, buffer.base
                if storage.nbytes() < buffer.nbytes:
                    raise RuntimeError(
                        "A storage was shrunk, unseen by npufuse, while calls on it were pending, and their results are"
                        " lost. Call npufuse.flush() before native code resizes a storage."
                    )
        self.memory = Memory(self.context.device, storages, bases)
        self.key = (*key, tuple(storages))

    def take_over(self) -> None:
        """Becomes the only holder of the inputs that no other call needs, so each can be freed after its last use."""
        for buffer in self.slots:
            if not buffer.calls:
                buffer.held = None

    def wired(self, call: Call) -> Wired:
        return Wired(call.signature, tuple(map(self.slots.__getitem__, call.buffers)), call.offsets)

    def places(self, call: Call) -> Places:
        return self.wired(call).places()

    def graph(self) -> tuple[Graph, list[float]]:
        return build_graph(list(map(self.wired, self.calls)), self.memory.storages, self.fresh)


def intact(calls: list[Call]) -> list[Call]:
    """The calls that depend on no storage that was shrunk."""
    storages = {buffer: buffer.storage() for call in calls for buffer in call.buffers}
    lost = {buffer for buffer, storage in storages.items() if storage is not None and storage.nbytes() < buffer.nbytes}
    kept = []
    for call in calls:
        if lost.isdisjoint(call.buffers):
            kept.append(call)
        else:
            stored = {view.buffer for view in call.signature.stores}
            lost.update(b for view, b in zip(call.signature.views, call.buffers, strict=True) if view.buffer in stored)
    return kept
