"""Sizes that record what is done with them, so that work done once can be repeated quickly for other sizes.

A `Symbol` behaves as the number that it holds, and writes each operation on its `Tape`. A comparison gives a plain bool
and becomes a guard. For other inputs that pass every guard, the code would take the same path, so evaluating the tape
gives what running the code would. That holds if the code obeys one rule: a hash of sizes may serve a memo, and nothing
else, because symbols hash by identity. Every other way to leak a size, such as `range` or an index, raises TypeError.
"""

import operator
from collections.abc import Callable, Hashable, Iterable, Sequence
from dataclasses import fields, is_dataclass
from functools import cache, partial
from typing import Any, TypeVar

from npufuse.ir.kernel import Kernel

Result = TypeVar("Result")


def compute(function: Callable[..., Result], *args: Any) -> Result:
    """Calls a pure function that returns a number. If it is recorded, it is one operation, with no guard."""
    tape = _tape_of(args)
    return tape.apply(function, args) if tape else function(*args)


def decide(function: Callable[..., Result], *args: Any) -> Result:
    """Calls a pure function whose result holds no size. If it is recorded, only that result is guarded."""
    tape = _tape_of(args)
    return tape.apply(function, args, is_guard=True) if tape else function(*args)


def total(numbers: Iterable[Any]) -> Any:
    """A sum. If it is recorded, it is one operation rather than one for each term."""
    numbers = list(numbers)
    symbols = [number for number in numbers if type(number) is Symbol]
    if len(symbols) < 2:
        return sum([number for number in numbers if type(number) is not Symbol]) + sum(symbols)
    return symbols[0].tape.apply(_add_all, (sum([n for n in numbers if type(n) is not Symbol]), *symbols))


def _add_all(*numbers: int) -> int:
    return sum(numbers)


def _tape_of(items: tuple) -> "Tape | None":
    for item in items:
        if type(item) is Symbol:
            return item.tape
        if isinstance(item, tuple) and (tape := _tape_of(item)):
            return tape
    return None


def _arithmetic(function: Callable, identity: int | None = None, *, swapped: bool = False) -> Callable:
    def method(self: "Symbol", other: Any) -> Any:
        if type(other) is int:
            if other == identity:
                return self
            if not other and function is operator.mul:
                return 0
        return self.tape.apply(function, (other, self) if swapped else (self, other))

    return method


def _comparison(function: Callable) -> Callable:
    def method(self: "Symbol", other: Any) -> Any:
        if other is self:
            return function(0, 0)
        if type(other) not in (Symbol, int, float, bool):
            return NotImplemented
        return self.tape.apply(function, (self, other), is_guard=True)

    return method


class Symbol:
    __slots__ = ("slot", "tape")

    def __init__(self, tape: "Tape", slot: int) -> None:
        self.tape, self.slot = tape, slot

    __add__ = __radd__ = _arithmetic(operator.add, 0)
    __mul__ = __rmul__ = _arithmetic(operator.mul, 1)
    __sub__, __rsub__ = _arithmetic(operator.sub, 0), _arithmetic(operator.sub, swapped=True)
    __floordiv__, __rfloordiv__ = _arithmetic(operator.floordiv, 1), _arithmetic(operator.floordiv, swapped=True)
    __mod__, __rmod__ = _arithmetic(operator.mod), _arithmetic(operator.mod, swapped=True)
    __eq__, __ne__ = _comparison(operator.eq), _comparison(operator.ne)
    __lt__, __le__ = _comparison(operator.lt), _comparison(operator.le)
    __gt__, __ge__ = _comparison(operator.gt), _comparison(operator.ge)
    __hash__ = object.__hash__

    def __neg__(self) -> Any:
        return self.tape.apply(operator.neg, (self,))

    def __bool__(self) -> bool:
        return self.tape.apply(bool, (self,), is_guard=True)


class Tape:
    """A straight-line program. Each value has a slot, and equal operations share one."""

    def __init__(self, inputs: Sequence[Any]) -> None:
        self._values = list(inputs)
        self.inputs: list[Any] = [Symbol(self, slot) for slot in range(len(inputs))]
        self._symbols = dict(enumerate(self.inputs))
        self._slots: dict[Hashable, int] = {}
        self._constants: set[int] = set()
        self._steps: list[tuple[int, Callable, list[int], bool]] = []

    def apply(self, function: Callable, args: Sequence[Any], is_guard: bool = False) -> Any:
        slot = self._step(function, [arg.slot if type(arg) is Symbol else self._slot(arg) for arg in args], is_guard)
        if is_guard:
            return self._values[slot]
        if slot not in self._symbols:
            self._symbols[slot] = Symbol(self, slot)
        return self._symbols[slot]

    def finish(self, result: Any) -> tuple[Any, Callable[..., Any]]:
        """`result` with the numbers in place of the symbols, and a function from other inputs to their result.

        The function returns None for inputs that would have led the code another way. It is compiled, because it runs
        for every new size. Its source holds nothing but the numbers of slots.
        """
        last = self._slot(result)
        names: dict[str, Any] = {}
        lines, needed = [f"return v{last}"], {last}
        for slot, function, args, is_guard in reversed(self._steps):
            if is_guard or slot in needed:
                needed.update(args)
                names[f"f{id(function)}"] = function
                call = f"f{id(function)}({', '.join([f'v{arg}' for arg in args])})"
                lines.append(f"if {call} != v{slot}: return" if is_guard else f"v{slot} = {call}")
                if is_guard:
                    names[f"v{slot}"] = self._values[slot]
        names |= {f"v{slot}": self._values[slot] for slot in self._constants & needed}
        head = f"def evaluate({', '.join([f'v{slot}' for slot in range(len(self.inputs))])}):"
        exec("\n ".join([head, *reversed(lines)]), names)
        concrete = self._values[last]
        # Memos may keep symbols, and so the tape, alive.
        self._values, self._steps, self._slots, self._symbols, self.inputs = [], [], {}, {}, []
        return concrete, names.pop("evaluate")

    def _step(self, function: Callable, args: list[int], is_guard: bool = False) -> int:
        key = function, is_guard, *args
        slot = self._slots.get(key)
        if slot is None:
            self._values.append(function(*map(self._values.__getitem__, args)))
            slot = self._slots[key] = len(self._values) - 1
            self._steps.append((slot, function, args, is_guard))
        return slot

    def _slot(self, item: Any) -> int:
        """Where the program has `item`, which may hold symbols in tuples, in a dict's values and in dataclasses."""
        kind: Any = type(item)
        if kind is Symbol:
            return item.slot
        key: Hashable = (kind, item) if kind is int else id(item)
        if key in self._slots:
            return self._slots[key]
        if kind is not int and (parts := _take_apart(item)):
            slots = list(map(self._slot, parts[1]))
            if not self._constants.issuperset(slots):
                return self._step(parts[0], slots)
            key = kind, parts[0], *slots
        if key not in self._slots:
            self._slots[key] = len(self._values)
            self._constants.add(len(self._values))
            self._values.append(item)
        return self._slots[key]


def _take_apart(item: Any) -> tuple[Callable, Sequence[Any]] | None:
    """A function that makes such an item, and its arguments. A kernel holds no sizes."""
    kind: Any = type(item)
    if isinstance(item, tuple):
        return _tuple_maker(kind), item
    if kind is dict:
        return partial(_make_dict, tuple(item)), tuple(item.values())
    if is_dataclass(kind) and kind is not Kernel:
        return type(item), [getattr(item, field.name) for field in fields(kind)]
    return None


@cache
def _tuple_maker(kind: type) -> Callable[..., tuple]:
    new = tuple.__new__
    return (lambda *items: items) if kind is tuple else (lambda *items: new(kind, items))


def _make_dict(keys: tuple, *values: Any) -> dict:
    return dict(zip(keys, values, strict=True))
