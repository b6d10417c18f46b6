"""Runs a graph op by op as a block would, but with no mode, and records what ran."""

from math import prod
from time import perf_counter
from typing import Any, NamedTuple

import torch
from torch.fx import Graph, GraphModule, Interpreter, Node

from npufuse.frontend.fx import draws, new_sizes
from npufuse.frontend.fx.checks import IndexCheck
from npufuse.frontend.fx.nodes import KEEPS_ORDER, NOT_KEPT, example, is_tensor
from npufuse.frontend.fx.pending import Pending
from npufuse.frontend.fx.program import Program
from npufuse.frontend.fx.routes import Kind, Route, line_of, route_of
from npufuse.frontend.fx.slots import Slots
from npufuse.frontend.fx.steps import KERNELS, Operand, PlanRun, Result, Step, found, mapped
from npufuse.frontend.mode.queue import Unbuilt, queue
from npufuse.graph.calls import Call, Context
from npufuse.graph.pending import MAX_NODES
from npufuse.ir.stage import Vendor
from npufuse.ir.view import View
from npufuse.lowering.infer import is_dense, require
from npufuse.lowering.key import describe
from npufuse.lowering.options import Options
from npufuse.lowering.signature import Operator, Signature, signature_of
from npufuse.refusal import Refusal, Refused
from npufuse.report import Cost, Report
from npufuse.runtime import flush
from npufuse.runtime.batch import Batch
from npufuse.torch_private import base_of, below_autograd, shares_storage, tracking_views_and_versions
from npufuse.torch_private.tracing import typical

aten = torch.ops.aten

MAX_CONSTANT_BYTES = 64 << 10  # A result that follows from the sizes alone is kept, if it is no larger.
MAX_OVERTAKING_BYTES = 32 << 20  # Of results that PyTorch's ops make while earlier calls are pending.

_COUNTS = (
    "ops_fused",
    "ops_eager",
    "gemms",
    "launches",
    "bytes_saved",
    "bytes_moved",
    "bytes_not_kept",
    "modelled_seconds",
    "times_kernels",
)


class Task(NamedTuple):
    node: Node
    may_fold: bool  # If all its tensors are constants, one run can serve every call.
    line: str | None


class Recording(Interpreter):
    def __init__(
        self,
        module: GraphModule,
        graph: Graph,
        shareable: set[Node],
        options: Options,
        fuses_all: bool,
        refusal: Refusal | None,
    ) -> None:
        """With a `refusal`, every op is left to PyTorch for that reason."""
        super().__init__(module, graph=graph)
        self.extra_traceback = False  # An error stays as eager's.
        self._shareable, self._tracks_lines = shareable, options.source_lines or options.verify
        self.options, self.fuses_all, self.refusal = options, fuses_all, refusal
        self.report = Report()
        self.program: Program | None = None  # It stays None if a later call cannot repeat this one.
        self._slots = Slots(options.backend)
        self._pending = Pending(self._slots)
        self._steps: list[Step | PlanRun] = []
        self._contexts: dict[object, Context] = {}
        self._read_numbers: dict[tuple[Call, int], Operand] = {}  # By call, and position among its numbers.
        self._is_repeatable = not options.verify
        self._has_hidden_aliases = False  # Two slots share memory, so their accesses cannot be ordered by slot.
        self._overtaking_bytes = 0
        self._signatures: set[Signature] = set()

    def estimate(self, nodes: int) -> new_sizes.Estimate:
        runs = [step for step in self._steps if isinstance(step, PlanRun)]
        plans = [run.plan for run in runs]
        byte = min([run.context.device.backend.costs.byte for run in runs], default=0.0)
        cost = nodes * new_sizes.NODE + len(self._signatures) * new_sizes.SIGNATURE + len(set(plans)) * new_sizes.PLAN
        saved = self.report.modelled_seconds - sum([plan.seconds for plan in plans])
        return new_sizes.Estimate(cost, saved, self.report.bytes_saved * byte)

    def record(self, inputs: list[Any]) -> Any:
        """No tensor may be in `inputs` twice. It empties that list."""
        nodes = self.graph.find_nodes(op="placeholder")
        input_ids = {self._slots.add_input(value): id(value) for value in inputs}
        with below_autograd():
            inputs[:] = map(self._as_traced, nodes, inputs)
            outputs = self.boxed_run(inputs)
            self.env.clear()
            self._flush_all()
        self._count_native_draws()
        accelerators = [context for context in self._contexts.values() if context.device.has_streams]
        if self._is_repeatable and len(accelerators) <= 1:
            slots = self._slots
            self.program = Program(
                self._steps,
                slots.outputs(outputs, input_ids),
                len(slots.owners),
                [slots.owners[slot].layout for slot in input_ids],
                slots.constants | slots.attributes,
                self._counts(),
                accelerators[0] if accelerators else None,
                self.options.synchronize,
            )
        views = {id(x): x.detach() for x in found(outputs, torch.Tensor) if base_of(x) is not None}
        return [x if id(x) in input_ids.values() else views.get(id(x), x) for x in outputs]

    def _count_native_draws(self) -> None:
        """Which generator later calls will use is known only now."""
        steps = [step for step in self._steps if isinstance(step, Step) and step.function is draws.draw]
        if steps and draws.are_native():
            causes: set[Any] = {step.account for step in steps}
            self.report.kernel_seconds += sum([self.report.costs.pop(cause).seconds for cause in causes])
            self.report.ops_eager -= len(steps)
            self.report.ops_fused += len(steps)
            for step in steps:
                step.account = KERNELS

    def _counts(self) -> Report:
        """What every call adds to a report, beyond the times that it measures."""
        costs = {cause: Cost(cost.count) for cause, cost in self.report.costs.items() if cause[1] is Refusal.ALONE}
        return Report(costs=costs, **{name: getattr(self.report, name) for name in _COUNTS})

    def _as_traced(self, node: Node, value: Any) -> Any:
        if not (node.meta.get(KEEPS_ORDER) and is_tensor(node) and self._slots.owners[self._slots.of(value)].layout):
            return value
        shape, strides = (tuple(map(typical, sizes)) for sizes in (example(node).shape, example(node).stride()))
        if value.stride() == strides or not is_dense(shape, strides):
            return value
        order = sorted(range(value.dim()), key=lambda axis: -strides[axis])
        task, permute = Task(node, False, None), route_of(aten.permute.default)
        if (ordered := self._view(task, permute, (value, order), {})).is_contiguous():
            return value
        return self._view(task, permute, (self._dense(task, ordered), list(map(order.index, range(len(order))))), {})

    def _dense(self, task: Task, tensor: torch.Tensor) -> torch.Tensor:
        dense = {"memory_format": torch.contiguous_format}
        return self._call(task._replace(may_fold=False), route_of(aten.clone.default), (tensor,), dense)

    def run_node(self, n: Node) -> Any:
        args, kwargs = mapped((n.args, n.kwargs), Node, self.env.__getitem__)
        if n.op == "output":
            return args[0]
        if n.op == "get_attr":
            attribute: Any = self.fetch_attr(str(n.target))
            if isinstance(attribute, torch.Tensor):
                attribute = attribute.detach()
                self._slots.attributes[self._slots.add(attribute)] = attribute
            return attribute
        result = self._as_traced(n, self._evaluate(n, args, kwargs))
        if weight := n.meta.get(NOT_KEPT):
            self.report.bytes_not_kept += weight * result.nbytes
        return result if n.users else None

    def _evaluate(self, node: Node, args: tuple, kwargs: dict[str, Any]) -> Any:
        route = route_of(node.target)
        task = Task(node, route.is_pure and node in self._shareable, line_of(node) if self._tracks_lines else None)
        if route.kind is Kind.PYTHON:
            self._is_repeatable &= not any(id(arg) in self._slots.floats for arg in args)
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
                with tracking_views_and_versions():
                    result = route.kernel(*args, **kwargs)
            except RuntimeError:
                if task.node.target is not aten.view.default or args[0].is_contiguous():
                    raise
                # The device has given some result other strides than tracing expected.
                return self._view(task, route, (self._dense(task, args[0]), *args[1:]), kwargs)
            if all([slots.add_view(view, slot) for view in (result if type(result) is list else [result])]):  # noqa: C419  # Each must be added.
                return result
        self._has_hidden_aliases = True
        return self._run_eagerly(task._replace(may_fold=False), route, args, kwargs, None)

    def _allocate(self, task: Task, route: Route, args: tuple, kwargs: dict[str, Any]) -> torch.Tensor:
        """It reads no element of its argument, which therefore need not be computed."""
        result = route.kernel(*args, **kwargs)
        if not self._slots.is_plain(result) or kwargs.get("pin_memory"):
            return self._run_eagerly(task, route, args, kwargs, None)
        self._slots.add(result)
        self._steps.append(Step(None, allocations=[self._slots.allocation(result)]))
        return result

    def _call(self, task: Task, route: Route, args: tuple, kwargs: dict[str, Any]) -> Any:
        operator, reason = route.operator, self.refusal or Refusal.UNSUPPORTED_OP
        if not self.refusal and draws.suits(task.node.target, args):
            route, reason = route._replace(kernel=draws.draw), Refusal.RANDOM_STREAM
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
        self._signatures.add(signature)
        sizes = [output.nbytes for output in signature.outputs]
        require(not self._folds(task, tensors, sum(sizes)), Refusal.TOO_SMALL)
        require(self.options.min_numel is None or not signature.is_small, Refusal.TOO_SMALL)
        require(self.fuses_all or not _is_quicker_whole(signature), Refusal.TOO_SMALL)
        if reason := signature.device.refuse(tensors):
            raise Refused(reason)
        if signature.index_checks:
            self._check(route, signature, tensors, numbers, args, kwargs)

        call = Call(signature, numbers, self._context(signature), 1, task.line)
        for position in signature.host_numbers:
            self._read_number(call, tensors[position])
        if self._pending.nodes >= MAX_NODES:
            self._flush_all()
        results: list[Any] = self._pending.add(call, tensors)
        for result, nbytes in zip(results, sizes, strict=True):
            if not nbytes:  # No plan knows of it.
                self._steps.append(Step(None, allocations=[self._slots.allocation(result)]))
        if signature.target is not None:
            return tensors[signature.target]
        for position in signature.absent:
            results.insert(position, None)
        return results if signature.returns_tuple else results[0] if results else None

    def _check(self, route: Route, signature: Signature, tensors: list[Any], numbers: list[Any], *call: Any) -> None:
        indices: Any = {check.tensor: tensors[check.tensor] for check in signature.index_checks}
        used = list(map(self._slots.of, indices.values()))
        self._flush(self._pending.take(used))
        require(signature.indices_hold(indices, numbers))
        if not all(slot in self._slots.constants for slot in used):
            check = IndexCheck(route, signature, indices, numbers, *call)
            self._steps.append(Step(check, (self._slots.operands(indices),)))

    def _read_number(self, call: Call, tensor: torch.Tensor) -> None:
        """A 0-dim host tensor among the tensors of a device is passed at launch."""
        self._flush(self._pending.take([self._slots.of(tensor)]))
        slot = self._slots.add(None)
        self._steps.append(Step(torch.Tensor.item, (self._slots.operand(tensor),), results=[Result(slot, (), None)]))
        self._read_numbers[call, len(call.numbers)] = Operand(slot)
        call.numbers.append(tensor.item())

    def _run_eagerly(
        self, task: Task, route: Route, args: tuple, kwargs: dict[str, Any], reason: Refusal | None
    ) -> Any:
        """An op with no `reason` does no work, and is not counted."""
        slots, tensors = self._slots, found((args, kwargs), torch.Tensor)
        written = found([args[at] if at < len(args) else kwargs.get(name) for at, name in route.written], torch.Tensor)
        if (written and self._has_hidden_aliases) or self._overtaking_bytes > MAX_OVERTAKING_BYTES:
            self._flush_all()
        self._flush(self._pending.take(map(slots.of, tensors), map(slots.of, written)))
        cause = reason and (route.label, reason, task.line)
        step = Step(route.kernel, slots.operands(args), slots.operands(kwargs), cause)
        start = perf_counter()
        returned = route.kernel(*args, **kwargs)
        seconds = perf_counter() - start

        made: dict[int, Any] = {}
        returned = self._enter(returned, (), tensors, written, step.results, made)
        self._is_repeatable &= not route.changes_layouts and all(isinstance(r, torch.Tensor) for r in made.values())
        results = found(made, torch.Tensor)
        nbytes = sum([result.numel() * result.element_size() for result in results])
        if self._folds(task, tensors, nbytes):
            slots.constants.update(made)
            return returned
        if cause:
            self.report.ops_eager += 1
            self.report.charge(cause, seconds)
        self._overtaking_bytes = self._overtaking_bytes + nbytes if self._pending.buffers else 0
        is_alias = any(shares_storage(result, tensor) for result in results for tensor in tensors)
        self._has_hidden_aliases |= is_alias
        step.may_keep_operands = is_alias or not route.is_aten
        self._steps.append(step)
        return returned

    def _enter(
        self,
        returned: Any,
        path: tuple[int, ...],
        known: list[torch.Tensor],
        written: list[torch.Tensor],
        results: list[Result],
        made: dict[int, Any],
    ) -> Any:
        """Gives a slot to each new thing that an op has returned, and notes it in `results` and `made`."""
        if isinstance(returned, list | tuple):
            return [self._enter(item, (*path, at), known, written, results, made) for at, item in enumerate(returned)]
        if returned is None or any(returned is target for target in written):
            return returned
        if isinstance(returned, torch.Tensor) and any(returned is other for other in (*known, *made.values())):
            returned = returned.detach()  # One tensor object can stand for only one slot.
        slot = self._slots.add(returned)
        made[slot] = returned
        results.append(Result(slot, path, self._slots.owners[slot].layout))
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
        context, live, ran = batch.context, set(batch.memory.storages), []

        def run() -> bool:
            batch.start = perf_counter()
            if late := flush.prepare(batch):
                raise Unbuilt(late, context)
            outcome = flush.run(batch, None)
            if outcome.error:
                raise outcome.error
            ran.append(outcome.plan)
            return True

        while not queue.exclusively(run):  # The queue's lock also covers the cache of plans.
            pass
        if (plan := ran[-1]) is None:
            self._is_repeatable = False
            return
        slots = {own: self._pending.slot_of[buffer] for buffer, own in batch.slots.items() if own in live}
        numbers: list[Any] = []
        views: dict[int, View] = {}
        for call in batch.calls:
            numbers += [
                self._read_numbers.pop((call, at), self._slots.number(number)) for at, number in enumerate(call.numbers)
            ]
            for buffer, view in zip(call.buffers, call.signature.views, strict=True):
                views.setdefault(batch.slots[buffer], view)
        self._steps.append(PlanRun(plan, context, numbers, slots, views))


def _is_quicker_whole(signature: Signature) -> bool:
    """A small op that needs torch ops anyway, to test its indices or for a part of its work, is one call in PyTorch."""
    nodes = signature.trace.nodes
    needs_torch = signature.index_checks or any(isinstance(node, Vendor) and not node.is_product for node in nodes)
    limit = signature.device.backend.min_numel
    return bool(needs_torch) and all(prod(node.store.shape) < limit for node in nodes)
