"""Repeats work that was done for some sizes on other sizes, from a recording (see `ir.symbols`)."""

from collections.abc import Callable, Sequence
from typing import Any, Generic, NamedTuple, TypeVar

from npufuse.ir.symbols import Tape

MAX_RECORDINGS = 6
FIRST_CREDIT = 4  # Recording takes about twice as long as the plain work, so more must be earned, mostly by reuse.

Result = TypeVar("Result")


class _Recording(NamedTuple):
    """It holds for sizes that are as before where none has ever changed, and equal where they have always been."""

    evaluate: Callable[..., Any]
    sizes: list[int]
    groups: list[list[int]]  # For each of the tape's sizes, the positions that have it.

    def inputs(self, sizes: list[int]) -> list[int] | None:
        inputs, expected = [sizes[group[0]] for group in self.groups], self.sizes.copy()
        for size, group in zip(inputs, self.groups, strict=True):
            for position in group:
                expected[position] = size
        return inputs if expected == sizes else None


class SymbolicCache(Generic[Result]):
    """One pure function of a list of sizes. The first call runs it, and the next with other sizes records it."""

    def __init__(self) -> None:
        self._recordings: list[_Recording] = []
        self._credit: float = FIRST_CREDIT
        self._first: list[int] | None = None
        self._classes: list[int] = []  # Equal for the positions whose sizes have always been equal.
        self._changed: set[int] = set()

    def __call__(self, work: Callable[[list, Sequence], Result], sizes: list[int], others: Sequence[Any]) -> Result:
        """`work` takes the sizes and `others`, which it may pass on but not look at."""
        for recording in self._recordings:
            inputs = recording.inputs(sizes)
            if inputs is not None and (result := recording.evaluate(*inputs, *others)) is not None:
                self._credit += 1
                return result
        if self._first is None:
            self._first = self._classes = sizes
            return work(sizes, others)
        self._observe(self._first, sizes)
        if self._credit < 1:
            self._credit += 1 / 8
            return work(sizes, others)
        self._credit -= 1
        return self._record(work, sizes, others)

    def _observe(self, first: list[int], sizes: list[int]) -> None:
        classes: dict[tuple[int, int], int] = {}
        self._classes = [classes.setdefault(pair, len(classes)) for pair in zip(self._classes, sizes, strict=True)]
        self._changed.update([position for position, size in enumerate(sizes) if size != first[position]])

    def _record(self, work: Callable[[list, Sequence], Result], sizes: list[int], others: Sequence[Any]) -> Result:
        by_class: dict[int, list[int]] = {}
        for position in sorted(self._changed):
            by_class.setdefault(self._classes[position], []).append(position)
        groups = list(by_class.values())
        tape, symbolic = Tape([*[sizes[group[0]] for group in groups], *others]), sizes.copy()
        for symbol, group in zip(tape.inputs, groups, strict=False):
            for position in group:
                symbolic[position] = symbol
        result, evaluate = tape.finish(work(symbolic, tape.inputs[len(groups) :]))
        self._recordings = [_Recording(evaluate, sizes, groups), *self._recordings[: MAX_RECORDINGS - 1]]
        return result
