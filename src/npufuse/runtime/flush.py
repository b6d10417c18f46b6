"""Runs pending calls: by their plan, made on first sight, or else one by one in PyTorch's own kernels.

A flush has two halves. `prepare` changes nothing, so the caller can let go of its lock, wait for the builds, and begin
again with a new batch. `run` never waits for a compiler, and leaves every result either computed or listed as lost.
"""

from collections import OrderedDict
from collections.abc import Collection, Hashable
from time import perf_counter
from typing import NamedTuple

import torch

from npufuse import forks
from npufuse.refusal import Flush, Refusal
from npufuse.runtime import builds
from npufuse.runtime.batch import Batch
from npufuse.runtime.dump import dump
from npufuse.runtime.eager import run_each
from npufuse.runtime.failures import Failures
from npufuse.runtime.plan import Plan
from npufuse.runtime.planning import eager_seconds, forget, schedule_calls
from npufuse.runtime.source_line import user_line
from npufuse.runtime.verify import run_verified
from npufuse.torch_private import dispatch_unseen, functions_unseen

MAX_PLANS = 512
MAX_PLANNED_CALLS = 1 << 15  # In all plans together.
RUN_FRAMES = 24  # More of Python's stack than `run` takes.


class Outcome(NamedTuple):
    error: BaseException | None  # The first. The caller raises it, once it has marked what is lost.
    lost: Collection[int]  # The slots of results that were not computed, and of in-place targets that were not updated.
    plan: Plan | None = None  # None if PyTorch's kernels ran the calls.


def _plan(batch: Batch) -> Plan:
    context, calls = batch.context, list(map(batch.wired, batch.calls))
    schedule = schedule_calls(calls, batch.memory.storages, batch.fresh, context.device, context.options)
    plan = Plan(schedule, context)
    plan.calls = len(calls)
    plan.bytes_saved = sum([call.signature.traffic for call in calls]) - schedule.traffic
    plan.eager_seconds = eager_seconds(calls, schedule, context.device.backend.costs, context.options)
    if folder := context.options.dump_dir:
        dump(folder, batch, plan)
    return plan


class _Plans:
    """The most recently used plans."""

    def __init__(self) -> None:
        self._plans: OrderedDict[Hashable, Plan] = OrderedDict()
        self._calls = 0

    def find(self, batch: Batch) -> Plan:
        plan = self._plans.get(batch.key)
        if plan:
            self._plans.move_to_end(batch.key)
            return plan
        self._plans[batch.key] = plan = _plan(batch)
        self._calls += plan.calls
        while len(self._plans) > 1 and (len(self._plans) > MAX_PLANS or self._calls > MAX_PLANNED_CALLS):
            self._calls -= self._plans.popitem(last=False)[1].calls
        return plan

    def clear(self) -> None:
        self._plans.clear()
        self._calls = 0
        forget()


plans = _Plans()
forks.reset_in_child(plans.clear)


def prepare(batch: Batch) -> list[builds.Build]:
    """Finds or makes the batch's plan and starts its builds. Returns those that should end before `run` is called.

    It raises `RecursionError` if `run` would, and the calls can then stay pending.
    """
    _descend(RUN_FRAMES)
    try:
        batch.plan = plan = plans.find(batch)
    except RecursionError:
        raise
    except Exception as error:
        batch.planning_error = error
        return []
    if plan.is_bound:
        return []
    late, options = plan.start_builds(), batch.context.options
    # Eager's last bits can differ from a kernel's, so in deterministic mode timing must not choose between them.
    if late and (options.compile == "blocking" or options.verify or torch.are_deterministic_algorithms_enabled()):
        plan.uncharged_seconds += perf_counter() - batch.start
        return late
    return []


def _descend(frames: int) -> None:
    if frames:
        _descend(frames - 1)


def run(batch: Batch, reason: Flush | None, op: str | None = None) -> Outcome:
    """Runs a prepared batch whose calls have left the graph, eagerly if its kernels are not there. It does not raise.

    The flush is counted in the report if it has a `reason`. `op` names what needed it.
    """
    failures = None
    try:
        context, failures = batch.context, Failures(batch.memory)
        report = context.report
        start = batch.start - report.run_seconds
        batch.take_over()
        with functions_unseen(), dispatch_unseen():
            if context.device.has_streams:
                with context.device.using(context.stream):
                    plan, charged = _run(batch, failures)
            else:
                plan, charged = _run(batch, failures)
        if reason:
            line = user_line() if context.options.source_lines else None
            report.charge((op, reason, line), perf_counter() - report.run_seconds - start - charged)
        if failures.error is None:
            return Outcome(None, (), plan)
        written = batch.written()
        return Outcome(failures.error, written if failures.is_device_broken else written & failures.lost)
    except BaseException as error:  # It came from outside any step, so nothing says how far the work got.
        return Outcome((failures and failures.error) or error, batch.written())


def _run(batch: Batch, failures: Failures) -> tuple[Plan | None, float]:
    """Returns the plan if that ran, and the seconds that are not to be charged to the flush."""
    plan, context, report = batch.plan, batch.context, batch.context.report
    if batch.shrunk:
        failures.add(ValueError("Native code shrank a storage while npufuse had calls pending on it."), batch.shrunk)
    if plan is None or batch.shrunk:
        if error := batch.planning_error:
            builds.warn_once("plan a flush", error)
            if context.options.verify or context.options.poison:  # These options are there to find our faults.
                failures.add(error)
        return None, _run_eagerly(batch, failures, Refusal.PLAN_FAILED)
    if not plan.is_bound and (refusal := plan.bind(report, failures)):
        return None, _run_eagerly(batch, failures, refusal)

    unfused = plan.product_calls
    for position in plan.schedule.left:
        call = batch.calls[position]
        unfused += call.weight
        report.charge((str(call.signature.op), Refusal.ALONE, call.line), 0.0)  # Its time is among the vendor's.
    report.ops_fused += sum([call.weight for call in batch.calls]) - unfused
    report.ops_eager += unfused
    report.modelled_seconds += plan.eager_seconds
    report.bytes_moved += plan.bytes_moved
    report.gemms += plan.gemms
    report.bytes_saved += plan.bytes_saved
    if context.options.verify:
        run_verified(batch, plan, failures)
    else:
        plan.run(batch.numbers, context, failures)
    earlier, plan.uncharged_seconds = plan.uncharged_seconds, 0.0
    return plan, -earlier


def _run_eagerly(batch: Batch, failures: Failures, refusal: Refusal) -> float:
    report = batch.context.report
    first = start = perf_counter()
    for call in run_each(batch, failures):
        report.ops_eager += call.weight
        report.charge((str(call.signature.op), refusal, call.line), perf_counter() - start)
        start = perf_counter()
    return start - first
