"""The one way in which a flush fails: a step loses its stores and whatever depends on them, and the rest is computed.

Nothing is tried twice. A device may report an error only once, and a step may have made a part of its update.
"""

from collections.abc import Iterable, Sequence
from dataclasses import replace
from typing import Any

import torch

from npufuse.backends.interpreter import TORCH_DTYPES, interpret
from npufuse.ir.kernel import READS, Instr, Kernel, Store
from npufuse.ir.view import View
from npufuse.runtime.memory import Memory
from npufuse.schedule.steps import KernelCall, Step, stores_of


class Failures:
    """What has gone wrong in one flush."""

    error: BaseException | None = None  # The first.
    is_device_broken = False  # Then nothing more is run, and nothing that was run is trusted.

    def __init__(self, memory: Memory) -> None:
        self.memory = memory
        self.lost: set[int] = set()  # The slots that do not hold what eager would have left in them.

    def add(self, error: BaseException, lost: Iterable[int] = ()) -> None:
        self.lost.update(lost)
        if self.error is None:
            self.error = error
        # A device with streams reports an op's failure at some later call, and drops the ops that follow that op.
        if self.memory.device.has_streams and isinstance(error, RuntimeError):
            self.is_device_broken |= not isinstance(error, torch.OutOfMemoryError | RecursionError)

    def prevent(self, slots: Iterable[int]) -> bool:
        """Whether work on these slots cannot be done."""
        return self.is_device_broken or not self.lost.isdisjoint(slots)

    def salvage(self, step: Step, numbers: Sequence[Any]) -> None:
        """Stands in for a step that is prevented. A kernel may hold unrelated ops, and torch ops compute those."""
        for work in step.parts:
            if isinstance(work, KernelCall) and isinstance(step.kernel, Kernel) and not self.is_device_broken:
                self._interpret_intact_stores(work, [numbers[slot] for slot in work.scalars])
            else:
                self.lost.update([view.buffer for view in stores_of(work)])

    def _interpret_intact_stores(self, work: KernelCall, scalars: list[Any]) -> None:
        kernel, views, lost = work.kernel, work.views, self.lost
        is_lost: list[bool] = []
        for instr in kernel.body:
            reads_lost = instr.prim in READS and views[instr.slot].buffer in lost
            is_lost.append(reads_lost or any(is_lost[arg] for arg in instr.args))
        intact = [out for out in kernel.outputs if not is_lost[out.value] and views[out.operand].buffer not in lost]
        if intact:
            interpret(_pruned(kernel, intact), list(map(self._operand, views)), scalars)
        lost.update([views[out.operand].buffer for out in kernel.outputs if out not in intact])

    def _operand(self, view: View) -> torch.Tensor:
        if view.buffer in self.lost:  # It may have no memory, and only its shape is looked at.
            return self.memory.device.allocator(view.shape, (0,) * len(view.shape), TORCH_DTYPES[view.dtype])()
        return self.memory.tensor(view)


def _pruned(kernel: Kernel, outputs: list[Store]) -> Kernel:
    """The kernel with only these outputs, and a constant in place of each value that they do not need."""
    needed = {output.value for output in outputs}
    for position in reversed(range(len(kernel.body))):
        if position in needed:
            needed.update(kernel.body[position].args)
    body = [instr if at in needed else Instr("const", instr.dtype, (), "0") for at, instr in enumerate(kernel.body)]
    return replace(
        kernel,
        body=tuple(body),
        stores=tuple(store for store in kernel.stores if store in outputs),
        column_sums=tuple(store for store in kernel.column_sums if store in outputs),
    )
