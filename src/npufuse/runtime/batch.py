"""The calls of one flush, with their memory."""

from collections.abc import Hashable, Mapping
from time import perf_counter
from typing import Any

from npufuse.graph.calls import Buffer, Call
from npufuse.ir.stage import Graph
from npufuse.runtime.memory import Memory
from npufuse.runtime.plan import Plan
from npufuse.runtime.planning import build_graph
from npufuse.runtime.wiring import Places, Wired
from npufuse.torch_private import held


class Batch:
    __slots__ = (
        "calls",
        "context",
        "fresh",
        "key",
        "memory",
        "numbers",
        "plan",
        "planning_error",
        "shrunk",
        "slots",
        "start",
    )

    def __init__(self, calls: list[Call], overrides: Mapping[Buffer, Any] | None = None) -> None:
        """The calls share a context, oldest first. `overrides` gives some results another storage, or None."""
        self.start = perf_counter()
        self.calls, self.context = calls, calls[0].context
        self.plan: Plan | None = None  # `flush.prepare` sets this or the next.
        self.planning_error: Exception | None = None
        self.shrunk: list[int] = []  # The slots whose storages no longer hold what the calls use.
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
            storage = overrides[buffer] if overrides and buffer in overrides else held(buffer.storage)
            if buffer.held is None:
                self.fresh[slot] = buffer.nbytes
            if storage is not None:
                storages[slot], bases[slot] = storage, buffer.base
                if storage.nbytes() < buffer.nbytes:
                    self.shrunk.append(slot)
        self.memory = Memory(self.context.device, storages, bases)
        self.key = (*key, tuple(storages))

    def take_over(self) -> None:
        """Becomes the only holder of the inputs that no other call needs, so each can be freed after its last use."""
        for buffer in self.slots:
            if not buffer.calls:
                buffer.held = None

    def written(self) -> set[int]:
        """The slots of the calls' results and in-place targets."""
        slots = set(self.fresh)
        for call in self.calls:
            for index in call.signature.written:
                slots.add(self.slots[call.buffers[index]])
        return slots

    def wired(self, call: Call) -> Wired:
        return Wired(call.signature, tuple(map(self.slots.__getitem__, call.buffers)), call.offsets)

    def places(self, call: Call) -> Places:
        return self.wired(call).places()

    def graph(self) -> tuple[Graph, list[float]]:
        return build_graph(list(map(self.wired, self.calls)), self.memory.storages, self.fresh)
