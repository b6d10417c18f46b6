"""Writes a group of stages as one size-free kernel, and the sizes and memory that this use of it has."""

import re
from collections.abc import Iterable, Sequence
from functools import lru_cache
from typing import NamedTuple

from npufuse.ir.axes import arrange
from npufuse.ir.kernel import READS, Geometry, Instr, Kernel, Operand, Store, Stride
from npufuse.ir.prims import DType
from npufuse.ir.stage import Stage
from npufuse.ir.view import IOTA, View, ViewNumbers
from npufuse.schedule.group import Group, must_store

NAME_PARTS = 6


class KernelCall(NamedTuple):
    kernel: Kernel
    views: tuple[View, ...]  # One for each operand, in the kernel's axes.
    scalars: tuple[int, ...]  # Positions in the table of launch scalars.
    calls: tuple[int, ...]  # The recorded calls that have a part in it.

    @property
    def geometry(self) -> Geometry:
        reaches = tuple([view.reach for view in self.views])
        strides = tuple([view.strides for view in self.views])
        return Geometry(self.views[0].shape, strides, reaches if any(reaches) else ())


def assemble(group: Group, names: Sequence[str] = ()) -> KernelCall:
    """`names` has the op of each recorded call. Without it, the kernel gets a plain name."""
    builder = BodyBuilder()
    stored: list[View] = []
    summed: list[View] = []
    for task in sorted(group.members, key=lambda task: task.position):
        stage, is_column_sum = group.members[task], task in group.column_sums
        assert isinstance(stage, Stage)
        body = stage.body[:-1] if is_column_sum else stage.body  # A column sum takes the terms.
        builder.write(stage.store, builder.append(body, stage.loads, stage.scalars)[-1])
        if must_store(task, group.members):
            (summed if is_column_sum else stored).append(stage.store)

    stores, column_sums = builder.stores(stored), builder.stores(summed)
    shape, axes = arrange([*stored, *summed, *builder.operands], group.reduced)
    if shape:
        views = tuple([view.remap(shape, axes) for view in builder.operands])
    else:
        views = tuple([view._replace(shape=(1,), strides=(1,)) for view in builder.operands])
    calls = tuple(sorted({node.call for node in group.members.values()}))
    kernel = Kernel(
        reduced=tuple([group.reduced[axis] for axis, _ in axes]) or (False,),
        operands=tuple([Operand(view.dtype, tuple(map(Stride.of, view.strides))) for view in views]),
        scalars=tuple([dtype for _, dtype in builder.scalars]),
        body=tuple(builder.body),
        stores=stores,
        column_sums=column_sums,
        name=_name(tuple(dict.fromkeys([names[call] for call in calls if names]))),
    )
    return KernelCall(_interned(kernel, kernel.name), views, tuple([slot for slot, _ in builder.scalars]), calls)


class BodyBuilder:
    """Joins bodies. A load of what was written before becomes that value, and equal values are computed once."""

    def __init__(self) -> None:
        self.body: dict[Instr, int] = {}
        self.scalars: dict[tuple[int, DType], int] = {}
        self._operands, self._written = ViewNumbers(), ViewNumbers()
        self._values: dict[int, int] = {}  # For each written view, its latest value.

    @property
    def operands(self) -> list[View]:
        return self._operands.views

    def append(self, body: Iterable[Instr], views: Sequence[View], scalars: Sequence[int]) -> list[int]:
        """Returns where each of the body's values now is."""
        joined = self.body
        values: list[int] = []
        for instr in body:
            prim, dtype, args, attr = instr
            if prim in READS:
                view = views[instr.slot]
                if prim == "load" and (written := self._written.find(view)) is not None:
                    values.append(self._values[written])
                    continue
                prim, attr = "iota" if view.buffer == IOTA else prim, self._operands.add(view)
            elif prim == "scalar":
                attr = self.scalars.setdefault((scalars[instr.slot], dtype), len(self.scalars))
            instr = Instr(prim, dtype, tuple([values[arg] for arg in args]), attr)
            values.append(joined.setdefault(instr, len(joined)))
        return values

    def write(self, view: View, value: int) -> None:
        self._values[self._written.add(view)] = value

    def stores(self, views: Iterable[View]) -> tuple[Store, ...]:
        """One store of the latest value for each distinct view."""
        return tuple({Store(self._operands.add(v), self._values[self._written.add(v)]): None for v in views})


@lru_cache(maxsize=1024)
def _interned(kernel: Kernel, _name: str) -> Kernel:
    """Equal kernels become one object, which is analysed once and compared by identity."""
    return kernel


@lru_cache(maxsize=1024)
def _name(ops: tuple[str, ...]) -> str:
    parts = list(dict.fromkeys(re.sub("[^A-Za-z0-9]+", "_", op).strip("_") for op in ops))
    return "_".join(["npufuse", *parts[:NAME_PARTS], *(["etc"] if len(parts) > NAME_PARTS else [])])
