"""Runs pending calls: by their plan, made on first sight, or else one by one in PyTorch's own kernels."""

import os
from collections import OrderedDict
from collections.abc import Hashable
from time import perf_counter
from typing import NamedTuple

from npufuse.engine.batch import Batch
from npufuse.engine.calls import Call
from npufuse.engine.dump import dump
from npufuse.engine.plan import Plan
from npufuse.engine.planning import schedule_calls
from npufuse.engine.replay import replay
from npufuse.engine.source_line import user_line
from npufuse.engine.verify import run_verified
from npufuse.ir.costs import additions
from npufuse.refusal import Flush, Refusal
from npufuse.torch_private import dispatch_unseen, functions_unseen

MAX_PLANS = 512
MAX_PLANNED_CALLS = 1 << 15  # In all plans together.


class _Entry(NamedTuple):
    plan: Plan
    calls: int
    bytes_saved: int
    seconds_saved: float


class _Plans:
    """The most recently used plans."""

    def __init__(self) -> None:
        self._entries: OrderedDict[Hashable, _Entry] = OrderedDict()
        self._calls = 0

    def find(self, batch: Batch) -> _Entry:
        entry = self._entries.get(batch.key)
        if entry:
            self._entries.move_to_end(batch.key)
            return entry
        context, wired = batch.context, list(map(batch.wired, batch.calls))
        plan = Plan(schedule_calls(wired, batch.memory.storages, batch.fresh, context.device, context.options), context)
        if folder := batch.context.options.dump_dir:
            dump(folder, batch, plan)
        unfused = sum([call.signature.traffic for call in batch.calls])
        costs = context.device.backend.costs
        eager = sum(
            [
                costs.eager_op + costs.seconds(call.signature.traffic, additions(call.signature.trace.nodes))
                for call in batch.calls
            ]
        )
        entry = _Entry(plan, len(batch.calls), unfused - plan.schedule.traffic, eager - plan.seconds)
        self._entries[batch.key] = entry
        self._calls += entry.calls
        while len(self._entries) > MAX_PLANS or self._calls > MAX_PLANNED_CALLS:
            self._calls -= self._entries.popitem(last=False)[1].calls
        return entry

    def clear(self) -> None:
        self._entries.clear()
        self._calls = 0


plans = _Plans()
os.register_at_fork(after_in_child=plans.clear)


def run_calls(calls: list[Call], reason: Flush, op: str | None = None) -> float:
    """Returns an estimate of the seconds that fusing saved. `op` names what needed the flush.

    The calls share a context, and are in the order in which they were made.
    """
    context = calls[0].context
    report = context.report
    start = perf_counter() - report.run_seconds
    with functions_unseen(), dispatch_unseen():
        if context.device.has_streams:
            with context.device.using(context.stream):
                saved, charged = _run(Batch(calls))[1:]
        else:
            saved, charged = _run(Batch(calls))[1:]
    line = user_line() if context.options.source_lines else None
    report.charge((op, reason, line), perf_counter() - report.run_seconds - start - charged)
    return saved


def run_batch(batch: Batch) -> Plan | None:
    """Returns the plan that ran, or None if PyTorch's kernels had to."""
    return _run(batch)[0]


def _run(batch: Batch) -> tuple[Plan | None, float, float]:
    """Also returns the seconds that are estimated to be saved, and those that a fallback has charged to the report."""
    context, report = batch.context, batch.context.report
    plan, _, bytes_saved, seconds_saved = plans.find(batch)
    if not plan.is_ready and (refusal := plan.prepare(context)):
        start = perf_counter()
        _fall_back(batch, refusal)
        return None, 0.0, perf_counter() - start
    report.ops_fused += sum([call.weight for call in batch.calls]) - plan.gemms
    report.ops_eager += plan.gemms
    report.gemms += plan.gemms
    report.bytes_saved += bytes_saved
    if context.options.verify:
        run_verified(batch, plan)
    else:
        plan.run(batch.memory, batch.numbers, context)
    return plan, seconds_saved, 0.0


def _fall_back(batch: Batch, refusal: Refusal) -> None:
    report, start = batch.context.report, perf_counter()
    for call in replay(batch, batch.memory):
        report.ops_eager += call.weight
        report.charge((str(call.signature.op), refusal, call.line), perf_counter() - start)
        start = perf_counter()
