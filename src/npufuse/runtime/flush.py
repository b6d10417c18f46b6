"""Runs pending calls: by their plan, made on first sight, or else one by one in PyTorch's own kernels."""

from collections import OrderedDict
from collections.abc import Callable, Hashable
from time import perf_counter
from typing import NamedTuple

from npufuse import forks
from npufuse.refusal import Flush, Refusal
from npufuse.runtime.batch import Batch, intact
from npufuse.runtime.builds import Unbuilt
from npufuse.runtime.calls import Call
from npufuse.runtime.dump import dump
from npufuse.runtime.plan import Plan
from npufuse.runtime.planning import eager_seconds, forget, schedule_calls
from npufuse.runtime.replay import replay
from npufuse.runtime.source_line import user_line
from npufuse.runtime.verify import run_verified
from npufuse.torch_private import dispatch_unseen, functions_unseen

CAUTION = 1.5  # A fused kernel walks more streams and shorter rows than eager's, and so runs further from the model.
MAX_PLANS = 512
MAX_PLANNED_CALLS = 1 << 15  # In all plans together.


class _Entry(NamedTuple):
    plan: Plan
    calls: int
    bytes_moved: int
    bytes_saved: int
    eager_seconds: float


def _plan(batch: Batch) -> _Entry:
    context, calls = batch.context, list(map(batch.wired, batch.calls))
    schedule = schedule_calls(calls, batch.memory.storages, batch.fresh, context.device, context.options)
    plan = Plan(schedule, context)
    if folder := context.options.dump_dir:
        dump(folder, batch, plan)
    return _Entry(
        plan,
        len(calls),
        bytes_moved=sum([nbytes for nbytes, _ in schedule.loads]),
        bytes_saved=sum([call.signature.traffic for call in calls]) - schedule.traffic,
        eager_seconds=eager_seconds(calls, schedule, context.device.backend.costs, context.options),
    )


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
        self._entries[batch.key] = entry = _plan(batch)
        self._calls += entry.calls
        while len(self._entries) > MAX_PLANS or self._calls > MAX_PLANNED_CALLS:
            self._calls -= self._entries.popitem(last=False)[1].calls
        return entry

    def clear(self) -> None:
        self._entries.clear()
        self._calls = 0
        forget()


plans = _Plans()
forks.reset_in_child(plans.clear)

Take = Callable[[list[Call]], object]


def run_calls(calls: list[Call], reason: Flush, op: str | None = None, take: Take = len) -> float:
    """Returns an estimate of the seconds that fusing saved. `op` names what needed the flush.

    The calls share a context, and are in the order in which they were made. `take` removes them from the queue. It is
    called unless this raises `Unbuilt`, which leaves them pending.
    """
    context = calls[0].context
    report = context.report
    start = perf_counter() - report.run_seconds
    with functions_unseen(), dispatch_unseen():
        if context.device.has_streams:
            with context.device.using(context.stream):
                saved, charged = _take_and_run(calls, take)
        else:
            saved, charged = _take_and_run(calls, take)
    line = user_line() if context.options.source_lines else None
    report.charge((op, reason, line), perf_counter() - report.run_seconds - start - charged)
    return saved


def run_batch(batch: Batch) -> Plan | None:
    """Returns the plan that ran, or None if PyTorch's kernels had to."""
    entry, refusal = _prepare(batch)
    _run(batch, entry, refusal)
    return None if refusal else entry.plan


def _take_and_run(calls: list[Call], take: Take) -> tuple[float, float]:
    try:
        batch = Batch(calls)
        entry, refusal = _prepare(batch)
    except Unbuilt:
        raise
    except BaseException:
        take(calls)
        if calls := intact(calls):
            _fall_back(Batch(calls), Refusal.PLAN_FAILED)
        raise
    take(calls)
    return _run(batch, entry, refusal)


def _prepare(batch: Batch) -> tuple[_Entry, Refusal | None]:
    entry = plans.find(batch)
    return entry, None if entry.plan.is_ready else entry.plan.prepare(batch.context)


def _run(batch: Batch, entry: _Entry, refusal: Refusal | None) -> tuple[float, float]:
    """Returns the seconds that are estimated to be saved, and those that a fallback has charged to the report."""
    batch.take_over()
    if refusal:
        return 0.0, _fall_back(batch, refusal)
    plan, context, report = entry.plan, batch.context, batch.context.report
    unfused = plan.gemms
    for position in plan.schedule.left:
        call = batch.calls[position]
        unfused += call.weight
        report.charge((str(call.signature.op), Refusal.ALONE, call.line), 0.0)  # Its time is among the vendor's.
    report.ops_fused += sum([call.weight for call in batch.calls]) - unfused
    report.ops_eager += unfused
    report.modelled_seconds += entry.eager_seconds
    report.bytes_moved += entry.bytes_moved
    report.gemms += plan.gemms
    report.bytes_saved += entry.bytes_saved
    if context.options.verify:
        run_verified(batch, plan)
    else:
        plan.run(batch.memory, batch.numbers, context)
    return entry.eager_seconds - CAUTION * plan.seconds, 0.0


def _fall_back(batch: Batch, refusal: Refusal) -> float:
    report = batch.context.report
    first = start = perf_counter()
    for call in replay(batch, batch.memory):
        report.ops_eager += call.weight
        report.charge((str(call.signature.op), refusal, call.line), perf_counter() - start)
        start = perf_counter()
    return start - first
