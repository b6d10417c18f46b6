"""Keeps track, once something has failed in a flush, of the results that can no longer be computed."""

from collections import defaultdict
from collections.abc import Iterable

import torch

from npufuse.ir.view import View, may_overlap
from npufuse.runtime.memory import Memory

_NOTE = (
    "npufuse met this while it ran deferred ops. The results that depend on the failed op hold NaN, or zero if they"
    " are not floats, and the in-place updates that depend on it were not made. All other results are complete."
)


class Losses:
    def __init__(self, memory: Memory, fresh: dict[int, int]) -> None:
        """`fresh` has the size of each slot that held nothing before the flush."""
        self.memory, self.fresh = memory, fresh
        self.failure: Exception | None = None  # The first.
        self.missing: set[int] = set()  # The slots that got no memory.
        self.views: defaultdict[int, list[View]] = defaultdict(list)  # By slot, the stores that were not made.

    def provide(self, slot: int) -> int | None:
        """The slot's address, or None if no memory can be had for it."""
        if slot not in self.missing:
            try:
                return self.memory.provide(slot, self.fresh[slot])
            except Exception as error:
                self.failure = self.failure or error
                self.missing.add(slot)
        return None

    def include(self, view: View) -> bool:
        return view.buffer in self.missing or any(may_overlap(view, lost) for lost in self.views.get(view.buffer, ()))

    def add(self, stores: Iterable[View], error: Exception | None = None) -> None:
        """A result that was not computed must not pass for one that was."""
        self.failure = self.failure or error
        for view in stores:
            self.views[view.buffer].append(view)
            if view.buffer in self.fresh and view.buffer not in self.missing:
                self.memory.tensor(view).fill_(torch.nan if view.dtype.is_float else 0)

    def raise_failure(self) -> None:
        if self.failure:
            if self.views:
                self.failure.add_note(_NOTE)
            raise self.failure
