"""Runs a graph op by op as a block would, but with no mode, and records what ran."""

from functools import partial
from operator import attrgetter
from time import perf_counter
from typing import Any

import torch
from torch.fx import GraphModule, Node

from npufuse.capture.queue import MAX_NODES, queue
from npufuse.capture.waiting import flush_patiently
from npufuse.compiled.memory import Allocation, temporaries_of
from npufuse.compiled.pending import Pending
from npufuse.compiled.program import CheckStep, EagerStep, FusedStep, Getter, Program, Step, leaves
from npufuse.compiled.routes import Kind, Route, Task, route_of
from npufuse.compiled.slots import Slots, caller, tensors_in
from npufuse.engine.batch import Batch
from npufuse.engine.calls import Call, Context
from npufuse.engine.flush import run_batch
from npufuse.lower.infer import require
from npufuse.lower.key import describe
from npufuse.lower.options import Options
from npufuse.lower.signature import Operator, Signature, signature_of
from npufuse.refusal import Refusal, Refused
from npufuse.report import Report
from npufuse.torch_private import below_autograd, dispatch_unseen, tracking_views_and_versions

aten = torch.ops.aten
Arguments = tuple[tuple, dict[str, Any]]

MAX_CONSTANT_BYTES = 64 << 10  # A result that follows from the sizes alone is kept, if it is no larger.
MAX_OVERTAKING_BYTES = 32 << 20  # Of results that PyTorch's ops make while earlier calls are pending.

_RESHAPES = (aten.view.default, aten._unsafe_view.default)  # type: ignore[attr-defined]


class Recording:
    def __init__(self, options: Options, refusal: Refusal | None) -> None:
        """With a `refusal`, every op is left to PyTorch for that reason."""
        self.options, self.refusal = options, refusal
        self.report = Report()
        self.program: Program | None = None  # It stays None if a later call cannot repeat this one.
        self._slots = Slots(options.backend)
        self._pending = Pending(self._slots)
        self._steps: list[Step] = []
        self._contexts: dict[object, Context] = {}
        self._host_numbers: dict[Call, list[tuple[int, int, Getter]]] = {}
        self._is_repeatable = not options.verify
        self._has_hidden_aliases = False  # Two slots share memory, so their accesses cannot be ordered by slot.
        self._overtaking_bytes = 0

    def run(self, module: GraphModule, tasks: list[Task], inputs: list[Any]) -> Any:
        """No tensor may be in `inputs` twice. It empties that list."""
        values = {task.node: value for task, value in zip(tasks, inputs, strict=False)}
        input_ids = {self._slots.add(value): id(value) for value in inputs}
        inputs.clear()
        with below_autograd(), tracking_views_and_versions():
            for task in tasks[len(input_ids) : -1]:
                values[task.node] = self._evaluate(module, task, values)
                for node in task.last_uses:
                    del values[node]
            outputs = _resolved(tasks[-1].node.args[0], values)
            values.clear()
            self._flush_all()
        if self._is_repeatable:
            slots = self._slots
            get_outputs, returned = slots.outputs_getter(outputs, input_ids), list(map(slots.of, tensors_in(outputs)))
            totals = ("ops_fused", "ops_eager", "gemms", "bytes_saved", "bytes_moved")
            counts = Report(**{name: getattr(self.report, name) for name in totals})
            self.program = Program(self._steps, slots.table(), get_outputs, returned, counts)
        return outputs

    def _evaluate(self, module: GraphModule, task: Task, values: dict[Node, Any]) -> Any:
        node, route = task.node, task.route
        if route is None:
            attribute = attrgetter(str(node.target))(module)
            if isinstance(attribute, torch.Tensor):
                attribute = attribute.detach()
                self._slots.attributes[self._slots.add(attribute)] = attribute
            return attribute
        args = tuple([_resolved(arg, values) for arg in node.args])
        kwargs = {name: _resolved(arg, values) for name, arg in node.kwargs.items()}
        if route.kind is Kind.PYTHON:
            return route.kernel(*args, **kwargs)
        if route.kind is Kind.VIEW:
            return self._view(task, route, args, kwargs)
        if route.kind is Kind.ALLOCATION:
            return self._allocate(task, route, args, kwargs)
        return self._call(task, route, args, kwargs)

    def _view(self, task: Task, route: Route, args: tuple, kwargs: dict[str, Any]) -> Any:
        slots, slot = self._slots, self._slots.of(args[0])
        if slots.owners[slot].layout:
            try:
                result = route.kernel(*args, **kwargs)
            except RuntimeError:
                if task.node.target not in _RESHAPES or args[0].is_contiguous():
                    raise
                # The device has given some result other strides than tracing expected.
                dense = {"memory_format": torch.contiguous_format}
                copy = self._call(task._replace(may_fold=False), route_of(aten.clone.default), args[:1], dense)
                return self._view(task, route, (copy, *args[1:]), kwargs)
            if all([slots.add_view(view, slot) for view in leaves(result)]):  # noqa: C419  # Each must be added.
                return result
        self._has_hidden_aliases = True
        return self._run_eagerly(task._replace(may_fold=False), route, args, kwargs, None)

    def _allocate(self, task: Task, route: Route, args: tuple, kwargs: dict[str, Any]) -> torch.Tensor:
        """It reads no element of its argument, which therefore need not be computed."""
        result = route.kernel(*args, **kwargs)
        if not self._slots.is_plain(result) or kwargs.get("pin_memory"):
            return self._run_eagerly(task, route, args, kwargs, None)
        self._record_allocation(self._slots.add(result), result)
        return result

    def _record_allocation(self, slot: int, result: torch.Tensor) -> None:
        self._steps.append(EagerStep([slot], _blank_like(result), [(0, slot, None)], None))

    def _call(self, task: Task, route: Route, args: tuple, kwargs: dict[str, Any]) -> Any:
        operator, reason = route.operator, self.refusal or Refusal.UNSUPPORTED_OP
        if operator and not self.refusal and not (route.written and self._has_hidden_aliases):
            try:
                return self._fuse(task, route, operator, args, kwargs)
            except Refused as refused:
                reason = refused.reason
            if operator.members and (members := operator.members.split(args, kwargs)) and not route.written:
                member = route_of(operator.members.member)
                if self.options.allows(operator.name):
                    return [self._call(task, member, *arguments) for arguments in members]
        return self._run_eagerly(task, route, args, kwargs, reason)

    def _fuse(self, task: Task, route: Route, operator: Operator, args: tuple, kwargs: dict[str, Any]) -> Any:
        tensors: list[torch.Tensor] = []
        numbers: list[Any] = []
        declaration, is_foreach = operator.form.declaration, operator.members is not None
        entries = describe((*args, *kwargs.values()), declaration, tensors, numbers, is_foreach)
        signature = signature_of(operator, self.options, torch.get_default_dtype(), tuple(kwargs), *entries)
        if isinstance(signature, Refusal):
            raise Refused(signature)
        sizes = [output.nbytes for output in signature.outputs]
        require(not self._folds(task, tensors, sum(sizes)), Refusal.TOO_SMALL)
        require(self.options.min_numel is None or not signature.is_small, Refusal.TOO_SMALL)
        if reason := signature.device.refuse(tensors):
            raise Refused(reason)
        if signature.index_checks:
            self._check(route, signature, tensors, numbers, (args, kwargs))

        call = Call(signature, numbers, self._context(signature), 1, task.line)
        for position in signature.host_numbers:
            self._flush(self._pending.take([self._slots.of(tensors[position])]))
            read = len(numbers), self._slots.of(tensors[position]), self._slots.view_getter(tensors[position])
            self._host_numbers.setdefault(call, []).append(read)
            numbers.append(tensors[position].item())
        if self._pending.nodes >= MAX_NODES:
            self._flush_all()
        results: list[Any] = self._pending.add(call, tensors)
        for result, nbytes in zip(results, sizes, strict=True):
            if not nbytes:  # No plan knows of it.
                self._record_allocation(self._slots.of(result), result)
        if signature.target is not None:
            return tensors[signature.target]
        for position in signature.absent:
            results.insert(position, None)
        return results if signature.returns_tuple else results[0] if results else None

    def _check(
        self, route: Route, signature: Signature, tensors: list[Any], numbers: list[Any], arguments: Arguments
    ) -> None:
        slots = self._slots
        checked: Any = {check.tensor: tensors[check.tensor] for check in signature.index_checks}
        used = list(map(slots.of, checked.values()))
        self._flush(self._pending.take(used))
        require(signature.indices_hold(checked, numbers))
        if all(slot in slots.constants for slot in used):
            return

        def stand_in(tensor: torch.Tensor) -> Getter:
            return slots.view_getter(tensor) if id(tensor) in map(id, checked.values()) else _blank_like(tensor)

        holds = caller(signature.indices_hold, (checked, numbers), {}, slots.view_getter)
        self._steps.append(CheckStep(used, route.label, holds, caller(route.kernel, *arguments, stand_in)))

    def _run_eagerly(
        self, task: Task, route: Route, args: tuple, kwargs: dict[str, Any], reason: Refusal | None
    ) -> Any:
        """An op with no `reason` does no work, and is not counted."""
        slots, tensors = self._slots, tensors_in((args, kwargs))
        written = tensors_in([args[at] if at < len(args) else kwargs.get(name) for at, name in route.written])
        used = list(map(slots.of, tensors))
        if (written and self._has_hidden_aliases) or self._overtaking_bytes > MAX_OVERTAKING_BYTES:
            self._flush_all()
        self._flush(self._pending.take(used, map(slots.of, written)))
        call = caller(route.kernel, args, kwargs, slots.view_getter)
        start = perf_counter()
        returned = route.kernel(*args, **kwargs)
        seconds = perf_counter() - start

        returned = _renewed(returned, set(map(id, tensors)) - set(map(id, written)))
        made = {
            position: result
            for position, result in enumerate(leaves(returned))
            if result is not None and not any(result is target for target in written)
        }
        results = [
            (position, slot := slots.add(result), slots.owners[slot].layout) for position, result in made.items()
        ]
        self._is_repeatable &= all(isinstance(result, torch.Tensor) for result in made.values())
        nbytes = sum([result.numel() * result.element_size() for result in tensors_in(made)])
        if self._folds(task, tensors, nbytes):
            slots.constants.update({slot: made[position] for position, slot, _ in results})
            return returned
        cause = reason and (route.label, reason, task.line)
        if cause:
            self.report.ops_eager += 1
            self.report.charge(cause, seconds)
        self._overtaking_bytes = self._overtaking_bytes + nbytes if self._pending.buffers else 0
        self._steps.append(EagerStep(used + [slot for _, slot, _ in results], call, results, cause))
        return returned

    def _folds(self, task: Task, tensors: list[torch.Tensor], nbytes: int) -> bool:
        constants, of = self._slots.constants, self._slots.of
        return task.may_fold and nbytes <= MAX_CONSTANT_BYTES and all(of(tensor) in constants for tensor in tensors)

    def _context(self, signature: Signature) -> Context:
        device = signature.device
        if device not in self._contexts:
            self._contexts[device] = Context(self.options, self.report, device, device.current_stream())
        return self._contexts[device]

    def _flush_all(self) -> None:
        self._flush(self._pending.take((), list(self._pending.buffers)))
        self._overtaking_bytes = 0

    def _flush(self, calls: list[Call]) -> None:
        for context in dict.fromkeys([call.context for call in calls]):
            self._run_batch(Batch([call for call in calls if call.context is context]))

    def _run_batch(self, batch: Batch) -> None:
        context, live, plans = batch.context, set(batch.memory.storages), []

        def run() -> None:
            with dispatch_unseen(), context.device.using(context.stream):
                plans.append(run_batch(batch))

        with queue.lock:  # It also guards the cache of plans.
            flush_patiently(queue.lock, run, run)
        if (plan := plans[-1]) is None:
            self._is_repeatable = False
            return
        slots = {own: self._pending.slot_of[buffer] for buffer, own in batch.slots.items() if own in live}
        inputs = [(own, slot) for own, slot in slots.items() if own not in batch.fresh]
        uses, host_numbers, first = list(slots.values()), [], 0
        allocations = temporaries_of(plan.schedule, context.device)
        for call in batch.calls:
            for position, slot, get in self._host_numbers.pop(call, ()):
                uses.append(slot)
                host_numbers.append((first + position, get))
            first += len(call.numbers)
            outputs = [output for output in call.signature.outputs if output.nbytes]
            for output, buffer in zip(outputs, call.buffers[len(call.signature.uses) :], strict=True):
                if (own := batch.slots[buffer]) in live:
                    allocations[own] = Allocation(output.allocate, slots[own])
        self._steps.append(FusedStep(uses, plan, context, batch.numbers, host_numbers, inputs, allocations))


def _resolved(arg: Any, values: dict[Node, Any]) -> Any:
    """With plain lists, where the graph has immutable ones."""
    if isinstance(arg, Node):
        return values[arg]
    if isinstance(arg, list):
        return [_resolved(item, values) for item in arg]
    if isinstance(arg, dict):
        return {name: _resolved(item, values) for name, item in arg.items()}
    return tuple([_resolved(item, values) for item in arg]) if type(arg) is tuple else arg


def _renewed(returned: Any, taken: set[int]) -> Any:
    """An op may return one of its arguments, or one tensor twice, but a tensor object can stand for only one slot."""
    if isinstance(returned, list | tuple):
        return [_renewed(item, taken) for item in returned]
    if isinstance(returned, torch.Tensor) and id(returned) in taken:
        return returned.detach()
    taken.add(id(returned))
    return returned


def _blank_like(tensor: torch.Tensor) -> Getter:
    allocate = partial(torch.empty_strided, tensor.shape, tensor.stride(), dtype=tensor.dtype, device=tensor.device)
    return lambda _: allocate()
