"""A graph's schedule with its launches prepared. A later batch with the same key runs it with no lowering."""

from collections.abc import Iterator, Sequence
from time import perf_counter
from typing import Any

import torch

from npufuse.backends.base import Backend, Cube, Launch
from npufuse.backends.interpreter import interpret
from npufuse.engine import builds, gemm
from npufuse.engine.batch import Memory
from npufuse.engine.calls import Context
from npufuse.ir.stage import Graph, Product
from npufuse.ir.view import View
from npufuse.refusal import Refusal
from npufuse.schedule import KernelCall, schedule
from npufuse.torch_private import address_of, is_profiling, profiler_range

Work = KernelCall | Product


def _views(work: Work) -> tuple[View, ...]:
    return work.views if isinstance(work, KernelCall) else (work.store, *work.loads)


def _traffic(work: Work) -> int:
    views: Sequence[View] = _views(work)
    if isinstance(work, KernelCall):
        loads = [instr.slot for instr in work.kernel.body if instr.prim == "load"]
        views = [views[operand] for operand in (*loads, *[store.operand for store in work.kernel.outputs])]
    return sum([view.numel * view.dtype.size for view in views])


class Step:
    """One launch of a generated kernel, which does the work of `parts`, or one product in the vendor's GEMM."""

    __slots__ = ("backend", "build", "call", "first_writes", "last_uses", "launch", "parts", "places", "scalars")

    def __init__(self, parts: list[Work], call: Any, backend: Backend | Cube) -> None:
        self.parts, self.call, self.backend = parts, call, backend
        self.build = builds.start(backend, call.kernel) if call else None
        self.launch: Launch | None = None
        self.places = [(view.buffer, view.offset) for view in (call.views if call else _views(parts[0]))]
        self.scalars = call.scalars if call else ()
        self.first_writes: list[tuple[int, int]] = []  # The fresh slots that it is the first to use, and their sizes.
        self.last_uses: list[int] = []


class Plan:
    def __init__(self, graph: Graph, constants: list[float], context: Context) -> None:
        self.fresh, self.constants = graph.fresh, constants
        works = schedule(graph, context.device.backend.limits)
        self.steps = list(_steps(works, graph, context))
        self.traffic = sum(map(_traffic, works))
        self.gemms = sum([step.call is None for step in self.steps])
        self.is_ready = False

        last_users: dict[int, Step] = {}
        for step in self.steps:
            for slot, _ in step.places:
                if slot not in last_users and slot in graph.fresh:
                    step.first_writes.append((slot, graph.fresh[slot]))
                last_users[slot] = step
        for slot, step in last_users.items():
            step.last_uses.append(slot)
        self._inputs = [slot for slot in last_users if slot not in graph.fresh]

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
                step.launch = step.build.future.result().bind(step.call.geometry)
        self.is_ready = True
        return None

    def run(self, memory: Memory, numbers: list[Any], context: Context) -> None:
        """If a launch fails, torch ops do the work that is left before the error is passed on."""
        storages, numbers = memory.storages, numbers + self.constants
        addresses = {slot: address_of(storages[slot]) + memory.bases[slot] for slot in self._inputs}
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
                        _watch(launch, step.call.kernel.name, pointers, scalars, context)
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
        gemm.multiply(memory.tensor(work.store), list(map(memory.tensor, work.loads)), scalars)


def _steps(works: list[Work], graph: Graph, context: Context) -> Iterator[Step]:
    backend, cube = context.device.backend, context.device.cube if context.options.cube else None
    last_uses = {view.buffer: position for position, work in enumerate(works) for view in _views(work)} if cube else {}
    position = 0
    while position < len(works):
        work, following = works[position], works[min(position + 1, len(works) - 1)]
        step = None
        if cube and isinstance(work, Product) and isinstance(following, KernelCall):
            keep = work.store.buffer in graph.live or last_uses[work.store.buffer] > position + 1
            if mixed := cube.pair(work, following.kernel, following.views, following.scalars, keep):
                step = Step([work, following], mixed, cube)
        step = step or Step([work], work if isinstance(work, KernelCall) else None, backend)
        position += len(step.parts)
        yield step


def _watch(launch: Launch, name: str, pointers: list[int], scalars: list[Any], context: Context) -> None:
    with profiler_range(name):
        context.report.launches += launch(pointers, scalars)
        if context.options.synchronize:
            context.device.synchronize()
