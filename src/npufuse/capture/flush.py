"""Runs pending calls: finds or makes their plan, waits for its kernels, and launches them or else replays the calls."""

import os
from collections import OrderedDict
from collections.abc import Hashable
from time import perf_counter

import torch

from npufuse.capture import builds
from npufuse.capture.batch import Batch
from npufuse.capture.calls import Call
from npufuse.capture.origin import user_line
from npufuse.capture.plan import Plan
from npufuse.capture.replay import replay
from npufuse.refusal import Flush, Refusal
from npufuse.torch_private import plain_kernels

MAX_PLANS = 512
MAX_PLANNED_CALLS = 1 << 15  # In all plans together.


class _Plans:
    """The most recently used plans."""

    def __init__(self) -> None:
        self._plans: OrderedDict[Hashable, Plan] = OrderedDict()
        self._calls = 0

    def find(self, batch: Batch) -> Plan:
        plan = self._plans.get(batch.key)
        if plan is None:
            self._plans[batch.key] = plan = Plan(batch)
            self._calls += plan.size
            while len(self._plans) > MAX_PLANS or self._calls > MAX_PLANNED_CALLS:
                self._calls -= self._plans.popitem(last=False)[1].size
        else:
            self._plans.move_to_end(batch.key)
        return plan

    def clear(self) -> None:
        self._plans.clear()
        self._calls = 0


plans = _Plans()
os.register_at_fork(after_in_child=plans.clear)


def run_calls(calls: list[Call], reason: Flush) -> None:
    """The calls share a context, and are in the order in which they were made."""
    start = perf_counter()
    batch = Batch(calls)
    options, report, device, stream = (c := batch.context).options, c.report, c.device, c.stream
    waited = report.compile_seconds
    with plain_kernels():
        if device.is_host:
            _run(batch)
        else:
            with device.using(stream):
                _run(batch)
            if device.current_stream() != stream:  # The event that orders the two streams was recorded too early.
                device.synchronize()
    seconds = perf_counter() - start - (report.compile_seconds - waited)
    report.charge((None, reason, user_line() if options.source_lines else None), seconds)


def _run(batch: Batch) -> None:
    report = batch.context.report
    plan = plans.find(batch)
    if not plan.is_ready and (refusal := _prepare(plan, batch)):
        start = perf_counter()
        for call in replay(batch, batch.memory):
            report.ops_eager += call.weight
            report.charge((str(call.signature.op), refusal, call.line), perf_counter() - start, call.weight)
            start = perf_counter()
        return
    gemms = len(plan.products)
    report.ops_fused += sum([call.weight for call in batch.calls]) - gemms
    report.ops_eager += gemms
    report.gemms += gemms
    report.bytes_saved += plan.bytes_saved
    plan.run(batch)


def _prepare(plan: Plan, batch: Batch) -> Refusal | None:
    """Binds the plan's kernels, or says why they cannot be had."""
    options, report = batch.context.options, batch.context.report
    # Eager's last bits can differ from a kernel's, so which of them runs must not depend on timing.
    if options.compile == "blocking" or options.verify or torch.are_deterministic_algorithms_enabled():
        start = perf_counter()
        builds.finish(plan.builds)
        report.compile_seconds += perf_counter() - start
    is_done = all(build.future.done() for build in plan.builds)
    report.compiles += sum([build.count_compile() for build in plan.builds])
    if not is_done:
        return Refusal.STILL_BUILDING
    for build in plan.builds:
        if error := build.future.exception():
            builds.report_failure(batch.context.device.backend, error)
            return Refusal.BUILD_FAILED
    plan.bind()
    return None
