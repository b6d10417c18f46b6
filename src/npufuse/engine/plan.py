"""A graph's schedule with its launches prepared. A later batch with the same key runs it with no lowering."""

from time import perf_counter
from typing import Any

import torch

from npufuse.backends.base import Device, Launch
from npufuse.backends.interpreter import interpret
from npufuse.engine import builds, gemm
from npufuse.engine.batch import Memory
from npufuse.engine.calls import Context
from npufuse.ir.kernel import Kernel
from npufuse.ir.stage import Vendor
from npufuse.ir.view import IOTA
from npufuse.refusal import Refusal
from npufuse.schedule import KernelCall
from npufuse.schedule.steps import Schedule, Step, Work
from npufuse.torch_private import address_of, is_profiling, profiler_range


class ReadyStep:
    """A step of the schedule, with its kernel's build and launch."""

    __slots__ = (
        "backend",
        "build",
        "first_writes",
        "geometries",
        "kernel",
        "last_uses",
        "launch",
        "parts",
        "places",
        "scalars",
    )

    def __init__(self, step: Step, device: Device) -> None:
        self.parts, self.kernel, self.geometries, self.places, self.scalars, self.first_writes, self.last_uses = step
        self.backend: Any = device.backend if isinstance(step.kernel, Kernel) else device.cube
        self.build = builds.start(self.backend, step.kernel) if step.kernel else None
        self.launch: Launch | None = None


class Plan:
    def __init__(self, schedule: Schedule, context: Context) -> None:
        self.schedule, self.seconds = schedule, schedule.seconds
        self.fresh, self.constants, self._inputs = schedule.fresh, list(schedule.constants), schedule.inputs
        self.steps = [ReadyStep(step, context.device) for step in schedule.steps]
        self.gemms = sum(
            [
                isinstance(part, Vendor) and part.is_product
                for step in schedule.steps
                if not step.kernel
                for part in step.parts
            ]
        )
        self.is_ready = False

    def prepare(self, context: Context) -> Refusal | None:
        """Binds the kernels, or says why they cannot be had."""
        options, report = context.options, context.report
        needed = list(dict.fromkeys([step.build for step in self.steps if step.build]))
        # Eager's last bits can differ from a kernel's, so in deterministic mode timing must not choose between them.
        if options.compile == "blocking" or options.verify or torch.are_deterministic_algorithms_enabled():
            start = perf_counter()
            builds.finish(needed)
            report.compile_seconds += perf_counter() - start
        is_done = all(build.future.done() for build in needed)
        report.compiles += sum([build.count_compile() for build in needed])
        if not is_done:
            return Refusal.STILL_BUILDING
        for build in needed:
            if error := build.future.exception():
                builds.report_failure(context.device.backend, error)
                return Refusal.BUILD_FAILED
        for step in self.steps:
            if step.build:
                program, geometries = step.build.future.result(), step.geometries
                step.launch = program.bind(*geometries) if len(geometries) == 1 else program.bind_jobs(geometries)
        self.is_ready = True
        return None

    def run(self, memory: Memory, numbers: list[Any], context: Context) -> None:
        """If a launch fails, torch ops do the work that is left before the error is passed on."""
        storages, numbers = memory.storages, numbers + self.constants
        addresses = {slot: address_of(storages[slot]) + memory.bases[slot] for slot in self._inputs}
        addresses[IOTA] = 0
        is_watched = is_profiling() or context.options.synchronize
        failure: Exception | None = None
        for step in self.steps:
            for slot, nbytes in step.first_writes:
                addresses[slot] = memory.provide(slot, nbytes)
            launch = None if failure else step.launch
            if launch:
                pointers = [addresses[slot] + offset for slot, offset in step.places]
                scalars = [numbers[slot] for slot in step.scalars]
                try:
                    if is_watched:
                        _watch(launch, step.kernel.name, pointers, scalars, context)
                    else:
                        context.report.launches += launch(pointers, scalars)
                except Exception as error:
                    failure, launch = error, None
            for work in () if launch else step.parts:
                self._run_in_torch(work, memory, [numbers[slot] for slot in work.scalars])
            for slot in step.last_uses:
                del storages[slot]
        if failure:
            raise failure

    def _run_in_torch(self, work: Work, memory: Memory, scalars: list[Any]) -> None:
        if isinstance(work, KernelCall):
            interpret(work.kernel, list(map(memory.tensor, work.views)), scalars)
            return
        if work.store.buffer not in memory.storages:  # A mixed kernel would not have stored it.
            memory.provide(work.store.buffer, self.fresh[work.store.buffer])
        (work.run or gemm.multiply)(memory.tensor(work.store), list(map(memory.tensor, work.loads)), scalars)


def _watch(launch: Launch, name: str, pointers: list[int], scalars: list[Any], context: Context) -> None:
    with profiler_range(name):
        context.report.launches += launch(pointers, scalars)
        if context.options.synchronize:
            context.device.synchronize()
