"""Runs a graph's calls by the routes that a block gives them, but with no mode, and records what ran."""

import re
from collections import Counter
from collections.abc import Callable
from functools import lru_cache
from math import prod
from operator import getitem
from time import perf_counter
from typing import Any

import torch
from torch.fx import Graph, GraphModule, Interpreter, Node

from npufuse.frontend.fx import draws, new_sizes
from npufuse.frontend.fx.checks import IndexCheck
from npufuse.frontend.fx.nodes import IS_SHAREABLE, KEEPS_ORDER, NOT_KEPT, example, is_number, is_tensor, is_view
from npufuse.frontend.fx.pending import Pending
from npufuse.frontend.fx.program import Program
from npufuse.frontend.fx.slots import Slots
from npufuse.frontend.fx.steps import CallStep, PlanRun, Result, found, mapped
from npufuse.frontend.mode import routes
from npufuse.frontend.mode.eager import Composite, Eager, Kwargs, ViewRoute
from npufuse.frontend.mode.fusable import Foreach, Fusable, returned_by
from npufuse.graph.calls import Call, Context
from npufuse.ir.stage import Vendor
from npufuse.lowering import registry
from npufuse.lowering.infer import is_dense, require
from npufuse.lowering.options import Options
from npufuse.lowering.signature import Signature
from npufuse.refusal import Refusal, Refused
from npufuse.report import Cost, Report
from npufuse.torch_private import OpOverload, base_of, below_autograd, shares_storage, tracking_views_and_versions
from npufuse.torch_private.tracing import typical

aten = torch.ops.aten

MAX_CONSTANT_BYTES = 64 << 10  # A result that follows from the sizes alone is kept, if it is no larger.
MAX_OVERTAKING_BYTES = 32 << 20  # Of results that PyTorch's ops make while earlier calls are pending.

_COUNTS = "ops_fused ops_eager gemms launches bytes_saved bytes_moved bytes_not_kept modelled_seconds times_kernels"
_FRAME = re.compile(r'File "(?![^"]*/torch/)(?:[^"]*/)?([^"/]*/[^"/]*)", line (\d+)')


@lru_cache(maxsize=2048)
def route_of(op: OpOverload) -> Eager:
    route = routes.route(op)
    return route.whole if isinstance(route, Composite) else route


registry.on_change.append(route_of.cache_clear)


class Recording(Interpreter):
    def __init__(self, module: GraphModule, graph: Graph, options: Options, fuses_all: bool, refusal: Refusal | None):
        """With a `refusal`, every op is left to PyTorch for that reason."""
        super().__init__(module, graph=graph)
        self.extra_traceback = False  # An error stays as eager's.
        self.options, self.fuses_all, self.refusal = options, fuses_all, refusal
        self.report = Report()
        self.program: Program | None = None  # It stays None if a later call cannot repeat this one.
        self._slots = Slots(options.backend)
        self._steps: list[CallStep | PlanRun] = []
        self._pending = Pending(self._slots, self._steps)
        self._contexts: dict[object, Context] = {}
        self._is_repeatable = not options.verify
        self._has_hidden_aliases = False  # Two slots share memory, so their accesses cannot be ordered by slot.
        self._overtaking_bytes = 0
        self._signatures: set[Signature] = set()
        self._may_fold = False  # Whether the node at hand is a constant if its tensors are.
        self._is_used = True  # Whether any node takes its result. None takes that of an update.
        self._line: str | None = None

    def estimate(self) -> new_sizes.Estimate:
        runs = [step for step in self._steps if isinstance(step, PlanRun)]
        plans = [run.plan for run in runs]
        byte = min([run.context.device.backend.costs.byte for run in runs], default=0.0)
        cost = len(self._signatures) * new_sizes.SIGNATURE + len(set(plans)) * new_sizes.PLAN
        saved = self.report.modelled_seconds - sum([plan.seconds for plan in plans])
        return new_sizes.Estimate(cost + len(self.graph.nodes) * new_sizes.NODE, saved, self.report.bytes_saved * byte)

    def record(self, inputs: list[Any]) -> list[Any]:
        """No tensor may be in `inputs` twice. It empties that list."""
        slots = self._slots
        inputs[:] = map(slots.add_input, inputs)
        input_ids = list(map(id, inputs))
        with below_autograd():
            inputs[:] = map(self._as_traced, self.graph.find_nodes(op="placeholder"), inputs)
            outputs = self.boxed_run(inputs)
            self.env.clear()
            self._pending.flush_all()
        draws.count_as_fused(self._steps, self.report)
        accelerators = [context for context in self._contexts.values() if context.device.has_streams]
        if self._is_repeatable and self._pending.ran_as_planned and len(accelerators) <= 1:
            self.program = Program(
                self._steps,
                slots.outputs(outputs, dict(enumerate(input_ids))),
                len(slots.owners),
                [owner.layout for owner in slots.owners[: len(input_ids)]],
                slots.constants | slots.attributes,
                self._counts(),
                accelerators[0] if accelerators else None,
                self.options.synchronize,
            )
        views = {id(x): x.detach() for x in found(outputs, torch.Tensor) if base_of(x) is not None}
        return [x if id(x) in input_ids else views.get(id(x), x) for x in outputs]

    def _counts(self) -> Report:
        """What every call adds to a report, beyond what its steps charge."""
        charged = Counter([step.account for step in self._steps if isinstance(step, CallStep)])
        costs = {cause: Cost(n) for cause, cost in self.report.costs.items() if (n := cost.count - charged[cause]) > 0}
        return Report(costs=costs, **{name: getattr(self.report, name) for name in _COUNTS.split()})

    def run_node(self, n: Node) -> Any:
        args, kwargs = mapped((n.args, n.kwargs), Node, self.env.__getitem__)
        if n.op == "output":
            return args[0]
        if n.op == "get_attr":
            return self._slots.add_attribute(self.fetch_attr(str(n.target)))
        self._may_fold, self._is_used = n.meta[IS_SHAREABLE], bool(n.users)
        if self.options.source_lines or self.options.verify:  # The innermost frame outside torch.
            self._line = ":".join(frames[-1]) if (frames := _FRAME.findall(n.stack_trace or "")) else None
        result = self._evaluate(n, n.target, args, kwargs)
        if not n.users:
            return None
        if weight := n.meta.get(NOT_KEPT):
            self.report.bytes_not_kept += weight * result.nbytes
        return self._as_traced(n, result)

    def _evaluate(self, node: Node, op: Any, args: tuple, kwargs: Kwargs) -> Any:
        if op is getitem or is_number(node) or op is aten._assert_tensor_metadata.default:
            self._is_repeatable &= not any(id(arg) in self._slots.variables for arg in args)
            return op(*args, **kwargs)
        if not isinstance(op, OpOverload):  # Such as `cond`, which runs a graph of its own.
            self._pending.flush_all()
            return self._run_step(op, args, kwargs, (op.__name__, Refusal.UNSUPPORTED_OP, self._line), is_opaque=True)
        if is_view(op):
            return self._view(op, args, kwargs)
        if isinstance(route := route_of(op), ViewRoute) and is_tensor(node):
            return self._allocate(route, args, kwargs)
        return self._call(route, args, kwargs)

    def _as_traced(self, node: Node, value: Any) -> Any:
        """See `KEEPS_ORDER`."""
        if not (node.meta.get(KEEPS_ORDER) and is_tensor(node) and self._slots.owners[self._slots.of(value)].layout):
            return value
        shape, strides = (tuple(map(typical, sizes)) for sizes in (example(node).shape, example(node).stride()))
        if value.stride() == strides or not is_dense(shape, strides):
            return value
        order = sorted(range(value.dim()), key=lambda axis: -strides[axis])
        if (ordered := self._view(aten.permute.default, (value, order), {})).is_contiguous():
            return value
        return self._view(aten.permute.default, (self._dense(ordered), list(map(order.index, sorted(order)))), {})

    def _dense(self, tensor: torch.Tensor) -> torch.Tensor:
        self._may_fold = False
        return self._call(route_of(aten.clone.default), (tensor,), {"memory_format": torch.contiguous_format})

    def _view(self, op: OpOverload, args: tuple, kwargs: Kwargs) -> Any:
        slots, slot, route = self._slots, self._slots.of(args[0]), route_of(op)
        if slots.owners[slot].layout:
            try:
                with tracking_views_and_versions():
                    result = route.kernel(*args, **kwargs)
            except RuntimeError:
                if op is not aten.view.default or args[0].is_contiguous():
                    raise
                # The device has given some result other strides than tracing expected.
                return self._view(op, (self._dense(args[0]), *args[1:]), kwargs)
            if all([slots.add_view(view, slot) for view in (result if type(result) is list else [result])]):  # noqa: C419  # Each must be added.
                return result
        self._has_hidden_aliases, self._may_fold = True, False
        return self._run_eagerly(route, args, kwargs, None)

    def _allocate(self, route: Eager, args: tuple, kwargs: Kwargs) -> torch.Tensor:
        """It reads no element of its argument, which therefore need not be computed."""
        result = route.kernel(*args, **kwargs)
        if not self._slots.is_plain(result) or kwargs.get("pin_memory"):
            return self._run_eagerly(route, args, kwargs, None)
        self._slots.add(result)
        self._steps.append(CallStep(None, allocations=[self._slots.allocation(result)]))
        return result

    def _call(self, route: Eager, args: tuple, kwargs: Kwargs) -> Any:
        reason = self.refusal or route.refusal
        if not self.refusal and draws.suits(route.op, args):
            self._pending.settle((), args[:1])
            return self._run_step(draws.draw, args, kwargs, (route.label, Refusal.RANDOM_STREAM, self._line))
        if isinstance(route, Fusable) and not self.refusal and not (route.written and self._has_hidden_aliases):
            try:
                return self._fuse(route, args, kwargs)
            except Refused as refused:
                reason = refused.reason
            if isinstance(route, Foreach) and reason not in (Refusal.TOO_SMALL, Refusal.DISABLED):  # noqa: SIM102
                if members := route.members.split(args, kwargs):
                    return [self._call(route.member, *arguments) for arguments in members]
        if not route.reads and self._pending.conflicts(args[:1]):  # As `rand_like`, it needs only the layout.
            args = self._allocate(route_of(aten.empty_like.default), args[:1], {}), *args[1:]
        return self._run_eagerly(route, args, kwargs, reason)

    def _fuse(self, route: Fusable, args: tuple, kwargs: Kwargs) -> Any:
        conflicts = None if self.fuses_all else self._pending.conflicts
        signature, tensors, numbers = route.lower(self.options, args, kwargs, conflicts)
        self._signatures.add(signature)
        require(not self._folds(tensors, sum([output.nbytes for output in signature.outputs])), Refusal.TOO_SMALL)
        require(self.options.min_numel is None or not signature.is_small, Refusal.TOO_SMALL)
        require(self.fuses_all or not _is_quicker_whole(signature), Refusal.TOO_SMALL)
        if reason := signature.device.refuse(tensors):
            raise Refused(reason)
        if indices := {check.tensor: tensors[check.tensor] for check in signature.index_checks}:
            self._pending.settle(indices.values())
            require(signature.indices_hold(tensors, numbers))
            if not all(self._slots.of(each) in self._slots.constants for each in indices.values()):
                check = IndexCheck(route, signature, indices, numbers, args, kwargs)
                self._steps.append(CallStep(check, (self._slots.operands(indices),)))
        for position in signature.host_numbers:  # A 0-dim host tensor among a device's tensors is passed at launch.
            self._pending.settle([tensor := tensors[position]])
            numbers.append(self._slots.add_variable(tensor.item()))
            result = Result(len(self._slots.owners) - 1, (), None)
            self._steps.append(CallStep(torch.Tensor.item, (self._slots.operand(tensor),), results=[result]))
        if (device := signature.device) not in self._contexts:
            self._contexts[device] = Context(self.options, self.report, device, device.current_stream())
        call = Call(signature, numbers, self._contexts[device], 1, self._line)
        return returned_by(signature, tensors, self._pending.add(call, tensors))

    def _run_eagerly(self, route: Eager, args: tuple, kwargs: Kwargs, reason: Refusal | None) -> Any:
        """An op with no `reason` does no work, and is not counted."""
        every, written = route.accesses(args, kwargs)
        if (written and self._has_hidden_aliases) or self._overtaking_bytes > MAX_OVERTAKING_BYTES:
            self._pending.flush_all()
        targets = [arg for position, arg in enumerate(every) if position in written]
        self._pending.settle(found(every, torch.Tensor), found(targets, torch.Tensor))
        cause = reason and (route.label, reason, self._line)
        return self._run_step(route.kernel, args, kwargs, cause, is_opaque=route.op.namespace != "aten")

    def _run_step(
        self, kernel: Callable[..., Any], args: tuple, kwargs: Kwargs, cause: Any, is_opaque: bool = False
    ) -> Any:
        slots, tensors = self._slots, found((args, kwargs), torch.Tensor)
        step = CallStep(kernel, slots.operands(args), slots.operands(kwargs), cause)
        start = perf_counter()
        returned = kernel(*args, **kwargs)
        seconds = perf_counter() - start

        made: dict[int, Any] = {}
        returned = self._enter(returned if self._is_used else None, (), tensors, step.results, made)
        self._is_repeatable &= all(isinstance(result, torch.Tensor) for result in made.values())
        results = found(made, torch.Tensor)
        nbytes = sum([result.numel() * result.element_size() for result in results])
        if self._folds(tensors, nbytes):
            slots.constants.update(made)
            return returned
        if cause:
            self.report.ops_eager += 1
            self.report.charge(cause, seconds)
        self._overtaking_bytes = self._overtaking_bytes + nbytes if self._pending.graph.calls else 0
        is_alias = any(shares_storage(result, tensor) for result in results for tensor in tensors)
        self._has_hidden_aliases |= is_alias
        step.may_keep_operands = is_alias or is_opaque
        self._steps.append(step)
        return returned

    def _enter(self, returned: Any, path: tuple[int, ...], known: list[Any], results: list[Result], made: dict) -> Any:
        """Gives a slot to each new thing that an op has returned, and notes it in `results` and `made`."""
        if isinstance(returned, list | tuple):
            return [self._enter(item, (*path, at), known, results, made) for at, item in enumerate(returned)]
        if returned is None:
            return None
        if isinstance(returned, torch.Tensor) and id(returned) in map(id, (*known, *made.values())):
            returned = returned.detach()  # One tensor object can stand for only one slot.
        made[slot := self._slots.add(returned)] = returned
        results.append(Result(slot, path, self._slots.owners[slot].layout))
        return returned

    def _folds(self, tensors: list[torch.Tensor], nbytes: int) -> bool:
        constants, of = self._slots.constants, self._slots.of
        return self._may_fold and nbytes <= MAX_CONSTANT_BYTES and all(of(tensor) in constants for tensor in tensors)


def _is_quicker_whole(signature: Signature) -> bool:
    """A small op that needs torch ops anyway, to test its indices or for a part of its work, is one call in PyTorch."""
    nodes = signature.trace.nodes
    needs_torch = signature.index_checks or any(isinstance(node, Vendor) and not node.is_product for node in nodes)
    limit = signature.device.backend.min_numel
    return bool(needs_torch) and all(prod(node.store.shape) < limit for node in nodes)
