"""Checks a flush against eager, and finds the op that is to blame for a difference.

Rounding that is within bounds in each op can grow through later ones, as in a difference of near-equal sums. So when a
result differs, each op is run alone on the same inputs as eager, and float64 decides which of the two is off.
"""

import logging
from collections.abc import Iterator
from contextlib import suppress
from typing import NamedTuple

import torch

from npufuse.closeness import describe, is_close, largest, tolerance
from npufuse.graph.calls import Call, Context
from npufuse.ir.view import View
from npufuse.report import Report
from npufuse.runtime import builds
from npufuse.runtime.batch import Batch
from npufuse.runtime.eager import call_op, run_each, run_eagerly
from npufuse.runtime.failures import Failures
from npufuse.runtime.memory import Memory
from npufuse.runtime.plan import Plan
from npufuse.runtime.planning import schedule_graph
from npufuse.runtime.wiring import place

logger = logging.getLogger("npufuse")


class VerificationError(AssertionError):
    """A fused op departs from eager. The tensors of that flush hold eager's values."""


class _Difference(NamedTuple):
    call: Call
    detail: str

    def __str__(self) -> str:
        return f"{self.call.signature.op} at {self.call.line or 'an unknown line'} departs from eager: {self.detail}"


def run_verified(batch: Batch, plan: Plan, failures: Failures) -> None:
    """A failure of the check itself is passed on, and loses nothing."""
    fused = batch.memory.fork()
    try:
        reference, stepwise = Failures(fused.fork(batch.written())), fused.fork(batch.written())
        for _ in run_each(batch, reference):
            pass
        _raise_first(reference)
    except Exception as error:
        failures.add(error)
    plan.run(batch.numbers, batch.context, failures)
    if failures.error is None:
        try:
            _compare(batch, fused, reference.memory, stepwise)
        except Exception as error:
            failures.add(error)


def _raise_first(failures: Failures) -> None:
    if failures.error:
        raise failures.error


def _compare(batch: Batch, fused: Memory, eager: Memory, stepwise: Memory) -> None:
    stores = [(call, place(view, batch.places(call))) for call in batch.calls for view in call.signature.stores]
    stores = [(call, view) for call, view in stores if view.buffer in fused.storages]
    difference = next(_differences(stores, fused, eager), None)
    if difference is None:
        return
    fault = _first_faulty_op(batch, stepwise) or next(_differences(stores, fused, stepwise, fused_only=True), None)
    if fault is None:
        logger.info("Each op agrees with eager, but their rounding adds up: %s", difference)
        return
    for _, view in stores:
        fused.tensor(view).copy_(eager.tensor(view))
    raise VerificationError(str(fault))


def _differences(
    stores: list[tuple[Call, View]], actual: Memory, expected: Memory, fused_only: bool = False
) -> Iterator[_Difference]:
    """The newest store to differ comes first, since an older one may have been overwritten."""
    for call, view in reversed(stores):
        ours, theirs = actual.tensor(view).cpu(), expected.tensor(view).cpu()
        # Kernels that share a loop may sum in another order, which shows against the largest element only.
        slack = 8 * tolerance(theirs.dtype)[0] * largest(theirs) if fused_only else 0.0
        if detail := describe(ours, theirs, is_close(ours, theirs, slack)):
            yield _Difference(call, detail + ", though only when it is fused with the ops before it" * fused_only)


def _first_faulty_op(batch: Batch, memory: Memory) -> _Difference | None:
    """Runs each call on `memory` as a kernel of its own, until one departs from eager on the same inputs."""
    graph, constants = batch.graph()
    context = Context(batch.context.options, Report(), batch.context.device, batch.context.stream)
    for slot, nbytes in batch.fresh.items():
        memory.provide(slot, nbytes)
    for position, call in enumerate(batch.calls):
        places, stores = batch.places(call), call.signature.stores
        eager = memory.fork({places[view.buffer][0] for view in stores})
        run_eagerly(call, places, eager)
        exact: dict[int, torch.Tensor] = {}
        with suppress(RuntimeError):  # Not every op has a CPU kernel that takes float64.
            exact = call_op(call, places, memory, _widened)

        nodes = [node for node in graph.nodes if node.call == position]
        part = graph._replace(nodes=nodes, live=set(memory.storages))
        alone = Plan(schedule_graph(part, constants, context.device, context.options), context)
        builds.wait(alone.start_builds())
        failures = Failures(memory.fork())
        if not (refusal := alone.bind(context.report, failures)):
            alone.run(batch.numbers, context, failures)
        _raise_first(failures)
        if refusal:
            return None
        for view in stores:
            ours, theirs = (each.tensor(place(view, places)).cpu() for each in (memory, eager))
            is_right = is_close(ours, theirs)
            if view.buffer in exact and ours.is_floating_point():
                truth = exact[view.buffer].cpu()
                is_right |= is_close(ours, truth, 2 * largest(theirs.double() - truth))
            if detail := describe(ours, theirs, is_right):
                return _Difference(call, detail)
    return None


def _widened(tensor: torch.Tensor) -> torch.Tensor:
    return tensor.cpu().to(torch.float64 if tensor.is_floating_point() else tensor.dtype, copy=True)
