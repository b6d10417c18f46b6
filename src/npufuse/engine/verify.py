"""Checks a flush against eager, and finds the op that is to blame for a difference.

Rounding that is within bounds in each op can grow through later ones, as in a difference of near-equal sums. So when a
result differs, each op is run alone on the same inputs as eager, and float64 decides which of the two is off.
"""

import logging
from collections.abc import Iterator
from contextlib import suppress
from typing import NamedTuple

import torch

from npufuse.engine.batch import Batch, Memory, place
from npufuse.engine.calls import Call, Context
from npufuse.engine.plan import Plan
from npufuse.engine.planning import schedule_graph
from npufuse.engine.replay import call_op, replay, run_eagerly
from npufuse.ir.view import View
from npufuse.report import Report

logger = logging.getLogger("npufuse")

# The relative and absolute tolerances of `torch.testing.assert_close`.
_TOLERANCES = {
    torch.float16: (1e-3, 1e-5),
    torch.bfloat16: (1.6e-2, 1e-5),
    torch.float32: (1.3e-6, 1e-5),
    torch.float64: (1e-7, 1e-7),
}


class VerificationError(AssertionError):
    """A fused op departs from eager. The tensors of that flush hold eager's values."""


class _Difference(NamedTuple):
    call: Call
    detail: str

    def __str__(self) -> str:
        return f"{self.call.signature.op} at {self.call.line or 'an unknown line'} departs from eager: {self.detail}"


def run_verified(batch: Batch, plan: Plan) -> None:
    stores = [(call, place(view, batch.places(call))) for call in batch.calls for view in call.signature.stores]
    written = {view.buffer for _, view in stores}
    fused = batch.memory.fork()
    stores = [(call, view) for call, view in stores if view.buffer in fused.storages]
    eager, stepwise = fused.fork(written), fused.fork(written)
    for _ in replay(batch, eager):
        pass
    plan.run(batch.memory, batch.numbers, batch.context)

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
        slack = 8 * _tolerance(theirs)[0] * _largest(theirs) if fused_only else 0.0
        if detail := _describe(ours, theirs, _is_close(ours, theirs, slack)):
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
        if alone.prepare(context):
            return None
        alone.run(memory.fork(), batch.numbers, context)
        for view in stores:
            ours, theirs = (each.tensor(place(view, places)).cpu() for each in (memory, eager))
            is_right = _is_close(ours, theirs)
            if view.buffer in exact and ours.is_floating_point():
                truth = exact[view.buffer].cpu()
                is_right |= _is_close(ours, truth, 2 * _largest(theirs.double() - truth))
            if detail := _describe(ours, theirs, is_right):
                return _Difference(call, detail)
    return None


def _widened(tensor: torch.Tensor) -> torch.Tensor:
    return tensor.cpu().to(torch.float64 if tensor.is_floating_point() else tensor.dtype, copy=True)


def _tolerance(tensor: torch.Tensor) -> tuple[float, float]:
    return _TOLERANCES.get(tensor.dtype, (0.0, 0.0))


def _largest(tensor: torch.Tensor) -> float:
    return tensor.double().nan_to_num(0, 0, 0).abs().max().item()


def _is_close(ours: torch.Tensor, theirs: torch.Tensor, slack: float = 0.0) -> torch.Tensor:
    if not ours.is_floating_point():
        return ours == theirs
    relative, absolute = _tolerance(ours)
    return torch.isclose(ours.double(), theirs.double(), relative, absolute + slack, equal_nan=True)


def _describe(ours: torch.Tensor, theirs: torch.Tensor, is_right: torch.Tensor) -> str | None:
    if is_right.all():
        return None
    errors = (ours.double() - theirs.double()).abs().nan_to_num(torch.inf).masked_fill(is_right, -1)
    index = tuple(int(position) for position in torch.unravel_index(errors.argmax(), errors.shape))
    return (
        f"{int((~is_right).sum())} of {ours.numel()} elements differ, and the worst, at index {list(index)},"
        f" is {ours[index].item()} where eager has {theirs[index].item()}"
    )
