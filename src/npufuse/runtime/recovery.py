"""Carries a plan past a step that has failed, so that every result which can still be computed is."""

from collections.abc import Callable
from dataclasses import replace
from typing import Any

import torch

from npufuse.backends.interpreter import TORCH_DTYPES, interpret
from npufuse.ir.kernel import READS, Instr, Kernel, Store
from npufuse.ir.stage import Vendor
from npufuse.ir.view import View, may_overlap
from npufuse.runtime import gemm
from npufuse.runtime.losses import Losses
from npufuse.runtime.memory import Memory
from npufuse.schedule import KernelCall
from npufuse.schedule.steps import Schedule, Step


class Recovery:
    """What has failed is tried once more, a kernel in torch ops. A second failure loses its result."""

    def __init__(
        self,
        schedule: Schedule,
        memory: Memory,
        addresses: dict[int, int],
        numbers: list[Any],
        run_alone: Callable[[int], None],
    ) -> None:
        """`run_alone` runs the step at a position as the plan would, but neither allocates nor frees."""
        self.steps, self.memory, self.addresses, self.numbers = schedule.steps, memory, addresses, numbers
        self.run_alone = run_alone
        self.losses = Losses(memory, schedule.fresh)
        self._trusts_launches = True

    def finish(self, failed: int, error: Exception) -> None:
        """Runs the steps from the one that has `failed`. It raises if a result is lost or a launch has failed."""
        if all(slot in self.addresses for slot, _ in self.steps[failed].first_writes):
            self._note_failure(self.steps[failed], error)
        for position, step in enumerate(self.steps[failed:], failed):
            for slot, _ in step.first_writes:
                self._provide(slot)
            if not self._try_alone(position, step):
                for work in step.parts:
                    run: Any = self._run_kernel if isinstance(work, KernelCall) else self._run_vendor
                    run(work, [self.numbers[slot] for slot in work.scalars])
            for slot in step.last_uses:
                self.memory.storages.pop(slot, None)
        self.losses.raise_failure()

    def _provide(self, slot: int) -> None:
        if slot not in self.addresses and (address := self.losses.provide(slot)) is not None:
            self.addresses[slot] = address

    def _try_alone(self, position: int, step: Step) -> bool:
        is_affected = any(slot in self.losses.missing or slot in self.losses.views for slot, _ in step.places)
        if is_affected or (step.kernel and not self._trusts_launches):
            return False
        try:
            self.run_alone(position)
        except Exception as error:
            self._note_failure(step, error)
            return False
        return True

    def _note_failure(self, step: Step, error: Exception) -> None:
        work: Any = step.parts[0]
        if step.kernel:  # The device may be at fault, so nothing more is launched, and the user is told.
            self._trusts_launches = False
            self.losses.add((), error)
        elif any(load.buffer == work.store.buffer and may_overlap(load, work.store) for load in work.loads):
            self.losses.add([work.store], error)  # It may have made a part of its update.

    def _run_vendor(self, work: Vendor, scalars: list[Any]) -> None:
        self._provide(work.store.buffer)  # A cube kernel would not have stored it.
        if work.store.buffer in self.losses.missing or any(map(self.losses.include, work.loads)):
            self.losses.add([work.store])
            return
        try:
            (work.run or gemm.multiply)(self._operand(work.store), list(map(self._operand, work.loads)), scalars)
        except Exception as error:
            self.losses.add([work.store], error)

    def _run_kernel(self, work: KernelCall, scalars: list[Any]) -> None:
        """One kernel may hold several ops that have nothing to do with each other, so each store is judged alone."""
        kernel, views, losses = work.kernel, work.views, self.losses
        is_lost: list[bool] = []
        for instr in kernel.body:
            reads_lost = instr.prim in READS and losses.include(views[instr.slot])
            is_lost.append(reads_lost or any(is_lost[arg] for arg in instr.args))
        kept = [out for out in kernel.outputs if not is_lost[out.value]]
        kept = [out for out in kept if views[out.operand].buffer not in losses.missing]
        error = None
        try:
            if kept:
                interpret(_pruned(kernel, kept), list(map(self._operand, views)), scalars)
        except Exception as raised:
            kept, error = [], raised
        losses.add([views[out.operand] for out in kernel.outputs if out not in kept], error)

    def _operand(self, view: View) -> torch.Tensor:
        if view.buffer in self.losses.missing:  # Only its shape is looked at.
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
