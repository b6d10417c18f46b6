"""A schedule with its launches prepared, and the loop that runs it."""

from collections.abc import Iterable, Sequence
from functools import lru_cache, partial
from operator import length_hint
from time import perf_counter
from typing import Any

import torch

from npufuse.backends.base import Launch
from npufuse.ir.kernel import Kernel
from npufuse.ir.view import IOTA
from npufuse.refusal import Refusal
from npufuse.runtime import builds, gemm
from npufuse.runtime.calls import Context
from npufuse.runtime.memory import Memory, window_of
from npufuse.runtime.recovery import Recovery
from npufuse.schedule.steps import Schedule, Step
from npufuse.torch_private import is_profiling, profiler_range

MAX_LAUNCHES = 4096

# A step as the loop unpacks it: its launch (None for a vendor's op), its operands, its scalars, the vendor's op, and
# its first writes and last uses.
ReadyStep = tuple[Launch | None, Sequence[Any], Sequence[int], Any, Sequence[tuple[int, int]], Sequence[int]]


class Plan:
    def __init__(self, schedule: Schedule, context: Context) -> None:
        self.schedule, self.seconds, self.constants = schedule, schedule.seconds, list(schedule.constants)
        self._builds: list[builds.Build | None] = [
            builds.start(backend_of(step, context), step.kernel) if step.kernel else None for step in schedule.steps
        ]
        vendors: list[Any] = [step.parts[0] for step in schedule.steps if not step.kernel]
        self.gemms = sum([vendor.is_product for vendor in vendors])
        self._steps: list[ReadyStep] = []
        self.is_ready = False

    def prepare(self, context: Context) -> Refusal | None:
        """Binds the kernels, or says why they cannot be had."""
        options, report = context.options, context.report
        needed = list(dict.fromkeys(filter(None, self._builds)))
        # Eager's last bits can differ from a kernel's, so in deterministic mode timing must not choose between them.
        if options.compile == "blocking" or options.verify or torch.are_deterministic_algorithms_enabled():
            start = perf_counter()
            try:
                builds.finish(needed)
            except builds.Unbuilt as unbuilt:
                unbuilt.context = context
                raise
            report.compile_seconds += perf_counter() - start
        is_done = all(build.future.done() for build in needed)
        report.compiles += sum([build.count_compile() for build in needed])
        if not is_done:
            return Refusal.STILL_BUILDING
        for build in needed:
            if error := build.future.exception():
                builds.report_failure(context.device.backend, error)
                return Refusal.BUILD_FAILED
        self._steps = list(map(_ready, self.schedule.steps, self._builds))
        self.is_ready = True
        return None

    def run(self, memory: Memory, numbers: list[Any], context: Context) -> None:
        """If a step fails, all the work that can still be done is done before an error is passed on."""
        numbers = numbers + self.constants
        addresses = memory.addresses(self.schedule.inputs)
        addresses[IOTA] = 0
        options = context.options
        if options.backend != "auto" or (context.device.has_streams and not options.synchronize):
            context.report.times_kernels = False
        steps = self.ready_steps(context, is_profiling() or options.synchronize)
        remaining = iter(steps)
        try:
            _run_steps(remaining, memory, addresses, numbers, context)
        except Exception as error:

            def run_alone(position: int) -> None:
                _run_steps([(*steps[position][:4], (), ())], memory, addresses, numbers, context)

            recovery = Recovery(self.schedule, memory, addresses, numbers, run_alone)
            recovery.finish(len(steps) - length_hint(remaining) - 1, error)

    def ready_steps(self, context: Context, is_watched: bool) -> list[ReadyStep]:
        """A watched launch shows in the profiler, and is waited for if the options say so."""
        if not is_watched:
            return self._steps
        watched: list[Any] = []
        for step, (launch, *rest) in zip(self.schedule.steps, self._steps, strict=True):
            watched.append((partial(_watch, launch, step.kernel.name, context) if step.kernel else None, *rest))
        return watched


def backend_of(step: Step, context: Context) -> Any:
    return context.device.backend if isinstance(step.kernel, Kernel) else context.device.cube


def _run_steps(
    steps: Iterable[ReadyStep], memory: Memory, addresses: dict[int, int], numbers: list[Any], context: Context
) -> None:
    storages, provide, tensors_of, number_at = memory.storages, memory.provide, memory.tensors, numbers.__getitem__
    launches, kernel_seconds, vendor_seconds = 0, 0.0, 0.0
    try:
        for launch, operands, scalars, run, first_writes, last_uses in steps:
            for slot, nbytes in first_writes:
                addresses[slot] = provide(slot, nbytes)
            values: Any = scalars and list(map(number_at, scalars))
            if launch:
                pointers = [addresses[slot] + offset for slot, offset in operands]
                start = perf_counter()
                launches += launch(pointers, values)
                kernel_seconds += perf_counter() - start
            else:
                tensors = tensors_of(operands)
                start = perf_counter()
                run(tensors.pop(), tensors, values)
                vendor_seconds += perf_counter() - start
                del tensors
            for slot in last_uses:
                del storages[slot]
    finally:
        report = context.report
        report.launches += launches
        report.kernel_seconds += kernel_seconds
        report.vendor_seconds += vendor_seconds


def _ready(step: Step, build: builds.Build | None) -> ReadyStep:
    if build:
        program: Any = build.future.result()
        launch = _bind(program, step.geometries)
        return launch, step.places, step.scalars, None, step.first_writes, step.last_uses
    vendor: Any = step.parts[0]
    windows = [window_of(view) for view in (*vendor.loads, vendor.store)]
    return None, windows, step.scalars, vendor.run or gemm.multiply, step.first_writes, step.last_uses


@lru_cache(maxsize=MAX_LAUNCHES)
def _bind(program: Any, geometries: tuple[Any, ...]) -> Launch:
    """A model's layers launch the same kernels on the same sizes."""
    return program.bind(*geometries) if len(geometries) == 1 else program.bind_jobs(geometries)


def _watch(launch: Any, name: str, context: Context, pointers: list[int], scalars: list[Any]) -> int:
    with profiler_range(name):
        launches = launch(pointers, scalars)
        if context.options.synchronize:
            context.device.synchronize()
    return launches
