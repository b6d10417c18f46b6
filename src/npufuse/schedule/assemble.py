"""Writes a group of stages as one size-free kernel, and the sizes and memory that this use of it has."""

import re
from collections.abc import Sequence
from dataclasses import replace
from typing import NamedTuple

from npufuse.ir.axes import arrange
from npufuse.ir.kernel import Geometry, Instr, Kernel, Operand, Store, Stride
from npufuse.ir.prims import DType
from npufuse.ir.stage import Stage
from npufuse.ir.view import IOTA, View
from npufuse.schedule.group import Group, must_store

NAME_PARTS = 6
_STRIDES = {0: Stride.ZERO, 1: Stride.UNIT}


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
    builder = _Builder()
    stored: dict[View, bool] = {}  # Whether each is a total.
    for task in sorted(group.members, key=lambda task: task.position):
        stage, is_total = group.members[task], task in group.column_sums
        assert isinstance(stage, Stage)
        builder.add(replace(stage, body=stage.body[:-1]) if is_total else stage)  # A total takes the sum's terms.
        if must_store(task, group.members):
            stored[stage.store] = is_total

    operands = builder.operands
    outputs = {view: Store(operands.setdefault(view, len(operands)), builder.memory[view]) for view in stored}
    shape, axes = arrange([*stored, *operands], group.reduced)
    if shape:
        views = tuple(view.remap(shape, axes) for view in operands)
    else:
        views = tuple(view._replace(shape=(1,), strides=(1,)) for view in operands)
    calls = tuple(sorted({node.call for node in group.members.values()}))
    kernel = Kernel(
        reduced=tuple(group.reduced[axis] for axis, _ in axes) or (False,),
        operands=tuple(
            Operand(v.dtype, tuple(_STRIDES.get(stride, Stride.ANY) for stride in v.strides)) for v in views
        ),
        scalars=tuple(dtype for _, dtype in builder.scalars),
        body=tuple(builder.body),
        stores=tuple(store for view, store in outputs.items() if not stored[view]),
        column_sums=tuple(store for view, store in outputs.items() if stored[view]),
        name=_name([names[call] for call in calls if names]),
    )
    return KernelCall(kernel, views, tuple(slot for slot, _ in builder.scalars), calls)


class _Builder:
    """Joins bodies. A load of what an earlier stage stored becomes that value, and equal values are computed once."""

    def __init__(self) -> None:
        self.body: dict[Instr, int] = {}
        self.memory: dict[View, int] = {}
        self.operands: dict[View, int] = {}
        self.scalars: dict[tuple[int, DType], int] = {}

    def add(self, stage: Stage) -> None:
        body = self.body
        values: list[int] = []
        for instr in stage.body:
            prim, dtype, args, _ = instr
            if prim == "take":
                table = self.operands.setdefault(stage.loads[instr.slot], len(self.operands))
                instr = Instr(prim, dtype, (values[args[0]],), table)
            elif args:
                instr = Instr(prim, dtype, tuple([values[arg] for arg in args]))
            elif prim == "scalar":
                slot = self.scalars.setdefault((stage.scalars[instr.slot], dtype), len(self.scalars))
                instr = Instr(prim, dtype, (), slot)
            elif prim == "load":
                view = stage.loads[instr.slot]
                if view in self.memory:
                    values.append(self.memory[view])
                    continue
                prim = "iota" if view.buffer == IOTA else prim
                instr = Instr(prim, dtype, (), self.operands.setdefault(view, len(self.operands)))
            values.append(body.setdefault(instr, len(body)))
        self.memory[stage.store] = values[-1]


def _name(ops: list[str]) -> str:
    parts = list(dict.fromkeys(re.sub("[^A-Za-z0-9]+", "_", op).strip("_") for op in ops))
    return "_".join(["npufuse", *parts[:NAME_PARTS], *["etc"] * (len(parts) > NAME_PARTS)])
