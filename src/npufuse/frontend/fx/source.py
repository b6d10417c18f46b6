"""Writes a program's steps as one Python function with no loop in it.

The text holds only names made here, and integers. Every other value, the ops included, reaches it through its globals.
"""

from collections import Counter, defaultdict
from collections.abc import Callable, Hashable
from time import perf_counter
from typing import Any

import torch

from npufuse.frontend.fx import workspace
from npufuse.frontend.fx.steps import KERNELS, VENDOR, Address, Allocation, CallStep, Layout, Result, SlotView, found
from npufuse.report import Report
from npufuse.torch_private import below_autograd, pointer_of, reinterpret, storage_of

Replay = Callable[[list[Any], Report], Any]

_SLOTS = SlotView, Address


def write(
    steps: list[CallStep], outputs: Any, layouts: list[Layout | None], constants: dict[int, Any], uses_workspace: bool
) -> Replay:
    """`layouts` has that of each input. The function empties its list of inputs, to free each after its last use."""
    uses = [found((step.args, step.kwargs), _SLOTS) for step in steps]
    last_uses: dict[int, int] = dict.fromkeys(range(len(layouts)), -1)
    for position, step in enumerate(steps):
        last_uses.update({use.slot: position for use in (*uses[position], *step.allocations, *step.results)})
    kept = {operand.slot for operand in found(outputs, _SLOTS)}
    frees = defaultdict(list)
    for slot, position in last_uses.items():
        if slot not in kept:
            frees[position].append(slot)
    kept |= {use.slot for step, used in zip(steps, uses, strict=True) if step.may_keep_operands for use in used}

    writer = _Writer(layouts, constants)
    writer.free(frees[-1])
    for position, step in enumerate(steps):
        writer.charge_to(step.account)
        for allocation in step.allocations:
            writer.allocate(allocation, uses_workspace and allocation.slot not in kept)
        if step.function:
            writer.call(step)
        writer.free(frees[position])
    return writer.finish(outputs)


class _Writer:
    """Slot n is the variable `tn`, and its address `pn`, unless it is the same tensor in every call."""

    def __init__(self, layouts: list[Layout | None], constants: dict[int, Any]) -> None:
        self.lines: list[str] = []
        self.globals: dict[str, Any] = {
            "clock": perf_counter,
            "below_autograd": below_autograd,
            "pointer_of": pointer_of,
            "reinterpret": reinterpret,
            "restrided": _restrided,
            "storage_of": storage_of,
        }
        self.input_count = len(layouts)
        self.layouts = dict(enumerate(layouts))
        self.fixed = dict(constants)
        self.places = workspace.Places()
        self.addressed: set[int] = set()
        self.views: defaultdict[int, dict[Any, str]] = defaultdict(dict)  # By slot and placement, a variable.
        self.tracked: dict[int, str] = {}  # By a view's `id`, its variable. One that is returned twice is one tensor.
        self.accounts: dict[Hashable, str] = {}  # Each one's variable.
        self.counts: Counter[Hashable] = Counter()
        self.account: Hashable = None

    def name(self, value: Any) -> str:
        name = f"c{len(self.globals)}"
        self.globals[name] = value
        return name

    def charge_to(self, account: Hashable) -> None:
        """The clock is read only where the account changes."""
        self.counts[account] += 1
        if account and account != self.account:
            self.accounts.setdefault(account, f"s{len(self.accounts)}")
            self._close_account()
            self.account = account

    def allocate(self, allocation: Allocation, is_temporary: bool) -> None:
        slot, device, dtype, self.layouts[slot] = allocation
        if is_temporary and (tensor := self.places.take(allocation)) is not None:
            self.fixed[slot] = tensor
            return
        self.lines.append(f"t{slot} = {self.name(device.allocator(*allocation.layout, dtype))}()")
        if (nbytes := workspace.size_of(allocation)) >= workspace.MAX_TENSOR_BYTES:
            self.lines.append(f"{self.name(device.prepare_write)}(storage_of(t{slot}), {nbytes:d})")

    def call(self, step: CallStep) -> None:
        arguments = list(map(self.expression, step.args))
        if step.kwargs.keys() == {"out"}:
            arguments.append(f"out={self.expression(step.kwargs['out'])}")
        elif step.kwargs:
            arguments.append(f"**{self.expression(step.kwargs)}")
        call = f"{self.name(step.function)}({', '.join(arguments)})"
        self.lines.append(f"returned = {call}" if step.results else call)
        for result in step.results:
            self._take(result, step)
        if step.results:
            self.lines.append("del returned")

    def free(self, slots: list[int]) -> None:
        for slot in slots:
            self.places.give_back(slot)
            if slot not in self.fixed:
                self.lines.append(f"del {', '.join([f't{slot}', *self.views.pop(slot, {}).values()])}")

    def finish(self, outputs: Any) -> Replay:
        self._close_account()
        body, self.lines = self.lines, []
        returned = self.expression(outputs)
        for account, variable in self.accounts.items():
            is_total = account in (KERNELS, VENDOR)
            charge = f"report.charge({self.name(account)}, {variable}, {self.counts[account]:d})"
            self.lines.append(f"report.{account} += {variable}" if is_total else charge)
        lines = [
            "def replay(inputs, report):",
            f" [{', '.join(f't{slot}' for slot in range(self.input_count))}] = inputs",
            " inputs.clear()",
            *(f" {variable} = 0.0" for variable in self.accounts.values()),
            " with below_autograd():",
            *(f"  {line}" for line in body),
            *(f" {line}" for line in self.lines),
            f" return {returned}",
        ]
        exec(compile("\n".join(lines), "<npufuse program>", "exec"), self.globals)
        return self.globals.pop("replay")  # Left in its own globals, it would wait for the collector.

    def expression(self, value: Any) -> str:
        if isinstance(value, Address):
            return self._address(value.slot, value.offset)
        if isinstance(value, SlotView):
            return self._operand(value)
        if not found(value, _SLOTS):
            return self.name(value)
        if isinstance(value, dict):
            return f"{{{', '.join(f'{self.name(key)}: {self.expression(item)}' for key, item in value.items())}}}"
        items = "".join(f"{self.expression(item)}, " for item in value)
        return f"[{items}]" if isinstance(value, list) else f"({items})"

    def _address(self, slot: int, offset: int) -> str:
        if slot in self.fixed:
            self.name(self.fixed[slot])  # The function must keep the memory alive.
            return f"{pointer_of(self.fixed[slot]) + offset:d}"
        if slot not in self.addressed:
            self.addressed.add(slot)
            self.lines.append(f"p{slot} = pointer_of(t{slot})")
        return f"p{slot} + {offset:d}" if offset else f"p{slot}"

    def _operand(self, operand: SlotView) -> str:
        slot, placement = operand.slot, operand.placement
        owner = self.name(self.fixed[slot]) if slot in self.fixed else f"t{slot}"
        if placement is None:
            return owner
        shape, strides, offset = (self.name(part) for part in placement)
        if operand.is_tracked:
            if id(operand) not in self.tracked:
                self.tracked[id(operand)] = name = f"o{len(self.tracked)}"
                view = f"{owner}.as_strided({shape}, {strides}, {owner}.storage_offset() + {offset})"
                self.lines.append(f"{name} = {view}.detach()")
            return self.tracked[id(operand)]
        if placement == (*(self.layouts.get(slot) or ()), 0):
            return owner
        if slot in self.fixed:
            return self.name(reinterpret(self.fixed[slot], *placement))
        views = self.views[slot]
        if placement not in views:
            views[placement] = f"v{slot}_{len(views)}"
            self.lines.append(f"{views[placement]} = reinterpret({owner}, {shape}, {strides}, {offset})")
        return views[placement]

    def _take(self, result: Result, step: CallStep) -> None:
        tensor, self.layouts[result.slot] = f"t{result.slot}", result.layout
        self.lines.append(f"{tensor} = returned{''.join(f'[{index:d}]' for index in result.path)}")
        if result.layout:
            shape, strides = map(self.name, result.layout)
            mend = f"{tensor} = restrided({tensor}, {shape}, {strides}, {self.name(step.account)})"
            self.lines.append(f"if {tensor}.stride() != {strides} or {tensor}.shape != {shape}: {mend}")

    def _close_account(self) -> None:
        if self.account:
            self.lines.append(f"now = clock(); {self.accounts[self.account]} += now - start; start = now")
        else:
            self.lines.append("start = clock()")


def _restrided(result: torch.Tensor, shape: Any, strides: Any, cause: Any) -> torch.Tensor:
    """An op can lay out its result differently from one call to the next, as the branches of a `cond` may."""
    if result.shape != shape:
        raise RuntimeError(
            f"{cause[0] if cause else 'An op'} returned the shape {list(result.shape)}, and {list(shape)} on an earlier"
            " call with inputs of the same shapes. If its shape depends on the data, its fake implementation must say"
            " so with torch.library.get_ctx().new_dynamic_size()."
        )
    return result.new_empty_strided(shape, strides).copy_(result)
