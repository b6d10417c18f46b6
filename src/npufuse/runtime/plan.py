"""A schedule with its launches prepared, and the loop that runs it."""

from collections.abc import Sequence
from functools import lru_cache, partial
from time import perf_counter
from typing import Any

from npufuse.backends.base import Launch
from npufuse.graph.calls import Context
from npufuse.ir.kernel import Kernel
from npufuse.ir.view import IOTA
from npufuse.refusal import Refusal
from npufuse.report import Report
from npufuse.runtime import builds, gemm
from npufuse.runtime.failures import Failures
from npufuse.runtime.memory import window_of
from npufuse.schedule.steps import Schedule, Step, stores_of
from npufuse.torch_private import is_profiling, profiler_range

MAX_LAUNCHES = 4096

# A step as the loop unpacks it: its launch (None for a vendor's op), its operands, its scalars, the vendor's op, and
# its first writes and last uses.
ReadyStep = tuple[Launch | None, Sequence[Any], Sequence[int], Any, Sequence[tuple[int, int]], Sequence[int]]


class Plan:
    # What `flush` has estimated, for the report.
    calls = bytes_saved = 0
    eager_seconds = uncharged_seconds = 0.0

    def __init__(self, schedule: Schedule, context: Context) -> None:
        self.schedule, self.seconds, self.constants = schedule, schedule.seconds, list(schedule.constants)
        self._builds: list[builds.Build | None] = [
            builds.start(backend_of(step, context), step.kernel) if step.kernel else None for step in schedule.steps
        ]
        self._distinct_builds = list(dict.fromkeys(filter(None, self._builds)))
        vendors: list[Any] = [step.parts[0] for step in schedule.steps if not step.kernel]
        self.gemms = sum([vendor.is_product for vendor in vendors])
        self.product_calls = len({vendor.call for vendor in vendors if vendor.is_product})
        self.bytes_moved = sum([nbytes for nbytes, _ in schedule.loads])
        self._steps: list[ReadyStep] = []
        self._host_operands: list[gemm.HostOperands | None] = []  # For each step.
        self.is_bound = False

    def start_builds(self) -> list[builds.Build]:
        """Returns those that have not ended."""
        for build in self._distinct_builds:
            build.retry_if_due()
        return [build for build in self._distinct_builds if not build.has_ended]

    def bind(self, report: Report, failures: Failures) -> Refusal | None:
        """Readies the launches, or says why the kernels cannot be had."""
        needed = self._distinct_builds
        is_late = not all(build.has_ended for build in needed)
        report.compiles += sum([build.count_compile() for build in needed])
        failed = [build for build in needed if build.error]
        for build in failed:
            if error := build.report_failure():
                failures.add(error)
        if failed or is_late:
            return Refusal.BUILD_FAILED if failed else Refusal.STILL_BUILDING
        try:
            self._steps = list(map(_ready, self.schedule.steps, self._builds))
            is_host = not failures.memory.device.has_streams
            self._host_operands = [_host_operands(step) if is_host else None for step in self.schedule.steps]
        except Exception as error:
            failures.add(error)
            return Refusal.BUILD_FAILED
        self.is_bound = True
        return None

    def run(self, numbers: list[Any], context: Context, failures: Failures) -> None:
        """Runs the steps on `failures.memory`, and notes there what goes wrong."""
        memory, numbers, options, report = failures.memory, numbers + self.constants, context.options, context.report
        addresses = memory.addresses(self.schedule.inputs)
        addresses[IOTA] = 0
        if options.backend != "auto" or (context.device.has_streams and not options.synchronize):
            report.times_kernels = False
        storages, number_at = memory.storages, numbers.__getitem__
        ready = self.ready_steps(context, is_profiling() or options.synchronize)
        steps = zip(self.schedule.steps, ready, self._host_operands, strict=True)
        for step, (launch, operands, scalars, run, first_writes, last_uses), product in steps:
            for slot, nbytes in first_writes:
                try:
                    addresses[slot] = memory.provide(slot, nbytes)
                except Exception as error:
                    failures.add(error, [slot])
            try:
                values: Any = scalars and list(map(number_at, scalars))
                if failures.error and failures.prevent([slot for slot, _ in step.places]):
                    failures.salvage(step, numbers)
                elif launch:
                    pointers = [addresses[slot] + offset for slot, offset in operands]
                    start = perf_counter()
                    report.launches += launch(pointers, values)
                    report.kernel_seconds += perf_counter() - start
                elif product:
                    for word, slot, offset in product.places:
                        word.value = addresses[slot] + offset
                    start = perf_counter()
                    run(product.store, product.loads, values)
                    report.vendor_seconds += perf_counter() - start
                else:
                    tensors = memory.tensors(operands)
                    start = perf_counter()
                    run(tensors.pop(), tensors, values)
                    report.vendor_seconds += perf_counter() - start
                    del tensors
            except Exception as error:
                failures.add(error, [view.buffer for work in step.parts for view in stores_of(work)])
            for slot in last_uses:
                storages.pop(slot, None)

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


def _ready(step: Step, build: builds.Build | None) -> ReadyStep:
    if build:
        program: Any = build.program
        launch = _bind(program, step.geometries)
        return launch, step.places, step.scalars, None, step.first_writes, step.last_uses
    vendor: Any = step.parts[0]
    windows = [window_of(view) for view in (*vendor.loads, vendor.store)]
    return None, windows, step.scalars, vendor.run or gemm.multiply, step.first_writes, step.last_uses


def _host_operands(step: Step) -> gemm.HostOperands | None:
    vendor: Any = step.parts[0]
    return gemm.HostOperands(vendor) if not step.kernel and vendor.is_product else None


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
