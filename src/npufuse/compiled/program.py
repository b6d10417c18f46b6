"""The record of one call of a graph, which later calls on inputs of the same layout replay.

Each tensor that owns memory has a slot in one table. A view is a way to see a slot, worked out beforehand.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from time import perf_counter
from typing import Any

import torch

from npufuse.compiled.memory import Allocation, TableMemory
from npufuse.engine.calls import Context
from npufuse.engine.plan import Plan
from npufuse.ir.view import Shape
from npufuse.report import Report
from npufuse.torch_private import below_autograd

Table = list[Any]
Getter = Callable[[Table], Any]  # Gives an argument or a result, with its tensors taken from the table.
Layout = tuple[Shape, Shape]  # A shape and its strides.


@dataclass(slots=True)
class Step:
    uses: list[int]  # The slots that it reads or writes.
    frees: list[int] = field(default_factory=list, init=False)  # Those that nothing needs after it.

    def run(self, table: Table, report: Report) -> None:
        raise NotImplementedError


@dataclass(slots=True)
class FusedStep(Step):
    """Calls that were flushed together. Their plan numbers its slots in its own way, and may serve other steps too."""

    plan: Plan
    context: Context
    numbers: list[Any]
    host_numbers: list[tuple[int, Getter]]  # The positions in `numbers` that are read from 0-dim host tensors.
    inputs: list[tuple[int, int]]  # The plan's slot and the table's.
    allocations: dict[int, Allocation]  # By the plan's slot.

    def run(self, table: Table, report: Report) -> None:
        recorded, numbers = self.context, self.numbers
        if self.host_numbers:
            numbers = numbers.copy()
            for position, get in self.host_numbers:
                numbers[position] = get(table).item()
        tensors = {own: table[slot] for own, slot in self.inputs}
        for slot in self.frees:  # The plan can then free each after its last use.
            table[slot] = None
        device = recorded.device
        memory = TableMemory(device, tensors, self.allocations, table)
        context = Context(recorded.options, report, device, recorded.stream)
        if device.has_streams:
            with device.using(recorded.stream):
                self.plan.run(memory, numbers, context)
        else:
            self.plan.run(memory, numbers, context)


@dataclass(slots=True)
class EagerStep(Step):
    """An op in PyTorch's own kernel."""

    call: Getter
    results: list[tuple[int, int, Layout | None]]  # The position among its flattened results, the slot and the layout.
    cause: tuple[Any, ...] | None  # Its entry in the report. An allocation has none.

    def run(self, table: Table, report: Report) -> None:
        start = perf_counter()
        results = leaves(self.call(table))
        for position, slot, layout in self.results:
            result = results[position]
            is_as_recorded = layout is None or (result.shape, result.stride()) == layout
            table[slot] = result if is_as_recorded else self._restrided(result, *layout)  # type: ignore[misc]
        if self.cause:
            report.charge(self.cause, perf_counter() - start)

    def _restrided(self, result: torch.Tensor, shape: Shape, strides: Shape) -> torch.Tensor:
        if result.shape != shape:
            raise RuntimeError(
                f"{self.cause and self.cause[0]} returned the shape {list(result.shape)}, and {list(shape)} on an"
                " earlier call with inputs of the same shapes. If its shape depends on the data, its fake"
                " implementation must say so with torch.library.get_ctx().new_dynamic_size()."
            )
        return result.new_empty_strided(shape, strides).copy_(result)


@dataclass(slots=True)
class CheckStep(Step):
    """Tests the indices of a fused call. For bad ones it calls the op itself, to raise as eager does."""

    name: str
    holds: Getter
    call: Getter

    def run(self, table: Table, report: Report) -> None:
        if not self.holds(table):
            self.call(table)
            raise IndexError(f"An index that was passed to {self.name} is out of range.")


class Program:
    def __init__(self, steps: list[Step], table: Table, outputs: Getter, returned: Sequence[int], counts: Report):
        """`table` holds the constants. `returned` are the slots that `outputs` reads, and `counts` is of one call."""
        self.steps, self.outputs, self.counts = steps, outputs, counts
        last_users = {slot: step for step in steps for slot in step.uses}
        for slot in last_users.keys() - returned:
            last_users[slot].frees.append(slot)
        needed = last_users.keys() | returned
        self.table = [constant if slot in needed else None for slot, constant in enumerate(table)]

    def run(self, inputs: list[Any], report: Report) -> Any:
        """Empties `inputs`, so that each saved activation is freed after its last use."""
        table = self.table.copy()
        table[: len(inputs)] = inputs
        inputs.clear()
        with below_autograd():
            for step in self.steps:
                step.run(table, report)
                for slot in step.frees:
                    table[slot] = None
        report.include(self.counts)
        return self.outputs(table)


def leaves(value: Any) -> Sequence[Any]:
    return [leaf for item in value for leaf in leaves(item)] if isinstance(value, list | tuple) else (value,)
