"""A batch's schedule with its launches prepared. A later batch with the same key runs it with no lowering."""

from collections.abc import Sequence
from typing import Any

from npufuse.backends.base import Launch
from npufuse.capture import builds, gemm
from npufuse.capture.batch import Batch, Memory
from npufuse.interpreter import interpret
from npufuse.ir.stage import Product
from npufuse.ir.view import View
from npufuse.schedule import KernelCall, schedule
from npufuse.torch_private import address_of, is_profiling, profiler_range


class Step:
    __slots__ = ("build", "first_writes", "last_uses", "launch", "places", "views", "work")

    def __init__(self, work: KernelCall | Product) -> None:
        self.work = work
        self.views: tuple[View, ...] = work.views if isinstance(work, KernelCall) else (work.store, *work.loads)
        self.places = [(view.buffer, view.offset) for view in self.views]
        self.first_writes: list[tuple[int, int]] = []  # The fresh slots that it is the first to use, and their sizes.
        self.last_uses: list[int] = []
        self.build: builds.Build | None = None
        self.launch: Launch | None = None

    def run_in_torch(self, memory: Memory, scalars: Sequence[Any]) -> None:
        tensors = [memory.tensor(view) for view in self.views]
        if isinstance(self.work, Product):
            gemm.multiply(tensors[0], tensors[1:], scalars)
        else:
            interpret(self.work.kernel, tensors, scalars)

    @property
    def traffic(self) -> int:
        views = self.views
        if isinstance(self.work, KernelCall):
            kernel = self.work.kernel
            loads = [instr.slot for instr in kernel.body if instr.prim == "load"]
            views = tuple(views[operand] for operand in (*loads, *(store.operand for store in kernel.stores)))
        return sum([view.numel * view.dtype.size for view in views])


class Plan:
    def __init__(self, batch: Batch) -> None:
        backend = batch.context.device.backend
        self.graph, self.constants = batch.graph()
        self.steps = [Step(work) for work in schedule(self.graph, backend.limits)]
        self.size = len(batch.calls)
        self.bytes_saved = sum([c.signature.traffic for c in batch.calls]) - sum([s.traffic for s in self.steps])
        self.products = [step.work.call for step in self.steps if isinstance(step.work, Product)]
        self.is_ready = False

        last_users: dict[int, Step] = {}
        for step in self.steps:
            for slot, _ in step.places:
                if slot not in last_users and slot in self.graph.fresh:
                    step.first_writes.append((slot, self.graph.fresh[slot]))
                last_users[slot] = step
            if isinstance(step.work, KernelCall):
                step.build = builds.start(backend, step.work.kernel)
        for slot, step in last_users.items():
            step.last_uses.append(slot)
        self.inputs = [slot for slot in last_users if slot not in self.graph.fresh]
        self.builds = list(dict.fromkeys([step.build for step in self.steps if step.build]))

    def bind(self) -> None:
        """Prepares the launches. Every build must have succeeded."""
        for step in self.steps:
            if step.build and isinstance(step.work, KernelCall):
                step.launch = step.build.future.result().bind(step.work.geometry)
        self.is_ready = True

    def run(self, batch: Batch) -> None:
        """If a launch fails, torch ops do the work that is left before the error is passed on."""
        memory, context = batch.memory, batch.context
        storages, numbers = memory.storages, batch.numbers + self.constants
        addresses = {slot: address_of(storages[slot]) + memory.bases[slot] for slot in self.inputs}
        is_watched = is_profiling() or context.options.synchronize
        failure: Exception | None = None
        for step in self.steps:
            for slot, nbytes in step.first_writes:
                addresses[slot] = memory.provide(slot, nbytes)
            scalars = [numbers[slot] for slot in step.work.scalars]
            launch = None if failure else step.launch
            if launch:
                pointers = [addresses[slot] + offset for slot, offset in step.places]
                try:
                    count = _watch(step, batch, pointers, scalars) if is_watched else launch(pointers, scalars)
                    context.report.launches += count
                except Exception as error:
                    failure, launch = error, None
            if not launch:
                step.run_in_torch(memory, scalars)
            for slot in step.last_uses:
                del storages[slot]
        if failure:
            raise failure


def _watch(step: Step, batch: Batch, pointers: list[int], scalars: list[Any]) -> int:
    assert step.launch and isinstance(step.work, KernelCall)
    with profiler_range(step.work.kernel.name):
        count = step.launch(pointers, scalars)
        if batch.context.options.synchronize:
            batch.context.device.synchronize()
    return count
