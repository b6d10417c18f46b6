"""What happens to each op that the mode sees. An op's route is chosen once, from its schema."""

import re
from collections.abc import Callable, Sequence
from functools import cache
from importlib import import_module
from math import prod
from time import perf_counter
from typing import Any

import torch

from npufuse import torch_private as private
from npufuse.capture import foreign
from npufuse.capture.block import Block
from npufuse.capture.calls import Call
from npufuse.capture.key import PLAIN, describe
from npufuse.capture.origin import user_line
from npufuse.capture.queue import queue
from npufuse.capture.signature import Signature, is_short, signature_of
from npufuse.ir.expr import broadcast
from npufuse.ops import foreach, registry
from npufuse.refusal import Flush, Refusal, Refused
from npufuse.torch_private import OpOverload

Kwargs = dict[str, Any]

# These touch no element, though their schemas do not say so.
_METADATA = re.compile(
    r"(new_)?empty(_like|_strided|_permuted)?|_unsafe_view|unsafe_split\w*|sym_\w+|is_(same_size|pinned|set_to)"
    r"|_has_same_storage_numel|size|stride|numel|dim|storage_offset"
)
_SHAPED_LIKE = re.compile(r"(zeros|ones|full|rand|randn)_like|new_(zeros|ones|full)")
_REALLOCATING = re.compile(r"resize\w*|set_")
_HIDDEN_WRITERS = re.compile(r"\w*(batch|instance)_norm\w*|record_stream")
_FUSED_OPTIMIZERS = re.compile(r"_fused_(adamw?|adagrad|sgd)_?")
_HOST_READS = frozenset({"_local_scalar_dense", "item", "is_nonzero", "equal"})
_FUSABLE_IN_PARTS = frozenset({"contiguous", "softmax", "isfinite"})  # The NPU has whole kernels for these.
_SILENT_NAMESPACES = frozenset({"profiler", "prim"})

_TOO_SMALL = Refusal.TOO_SMALL


class Eager:
    """An op that PyTorch runs, after the pending calls that it conflicts with."""

    def __init__(self, op: OpOverload) -> None:
        self.op, self.label, self.kernel = op, str(op), private.kernel_of(op)
        self.name = name = private.name_of(op)
        parameters = private.parameters_of(op)
        self.reads = not _SHAPED_LIKE.fullmatch(name) or any(each.is_written for each in parameters)
        self.is_opaque = op.namespace != "aten"  # Its body may use tensors that it was not passed.
        self.refusal = Refusal.FUSED_OPTIMIZER if _FUSED_OPTIMIZERS.fullmatch(name) else Refusal.UNSUPPORTED_OP
        self.flush_reason = Flush.HOST_READ if name in _HOST_READS else Flush.UNFUSED_OP
        self.is_counted = name not in ("_local_scalar_dense", "set_", "resize_")
        writes_all = bool(_HIDDEN_WRITERS.fullmatch(name))
        self.written = frozenset(at for at, each in enumerate(parameters) if each.is_written or writes_all)
        # Such an op leaves it to the ops that it calls to bump the versions.
        self.bumps_inside = any(each.is_written for each in parameters) and not private.has_kernel(
            op, "ADInplaceOrView"
        )

    def run(self, block: Block, args: tuple, kwargs: Kwargs) -> Any:
        return self.fall_back(block, args, kwargs, self.refusal)

    def fall_back(self, block: Block, args: tuple, kwargs: Kwargs, reason: Refusal, weight: int = 1) -> Any:
        if queue.buffers:
            if self.is_opaque:
                queue.flush_all(Flush.OPAQUE)
            elif self.reads:
                queue.settle(*self.accesses(args, kwargs), self.flush_reason)
        private.resolve_lazy_signs()
        start = perf_counter()
        if self.bumps_inside:
            with private.tracking_views_and_versions():
                result = self.kernel(*args, **kwargs)
        else:
            result = self.kernel(*args, **kwargs)
        if self.is_counted:
            report = block.report
            report.ops_eager += weight
            line = user_line() if block.tracks_lines else None
            report.charge((self.label, reason, line), perf_counter() - start)
        return result

    def accesses(self, args: tuple, kwargs: Kwargs) -> tuple[tuple, Any]:
        """All arguments, and the positions of the written ones. Any keyword of a writing op counts as written."""
        if not kwargs:
            return args, self.written
        every = (*args, *kwargs.values())
        return every, self.written and {*self.written, *range(len(args), len(every))}


class View(Eager):
    """An op that only describes memory."""

    def run(self, block: Block, args: tuple, kwargs: Kwargs) -> Any:
        kind = type(args[0]) if args else None
        if kind is torch.nn.Parameter:
            foreign.trust(args[0])
        if not queue.buffers:
            return self.kernel(*args, **kwargs)
        if args[0].layout is not torch.strided if kind in PLAIN else kind and issubclass(kind, torch.Tensor):
            queue.flush_all(Flush.OPAQUE)
        result = self.kernel(*args, **kwargs)
        for view in result if type(result) is list else (result,):
            if type(view) is torch.Tensor and view.dtype is torch.int64 and view.dim() <= 1 and is_short(view.shape):
                queue.settle((view,), (), Flush.INDICES)
        return result


class Silent(Eager):
    """An op that has nothing to do with tensors' memory."""

    def run(self, block: Block, args: tuple, kwargs: Kwargs) -> Any:
        return self.kernel(*args, **kwargs)


class Fusable(Eager):
    def __init__(self, form: registry.Form) -> None:
        super().__init__(form.op)
        self.form, self.declaration = form, form.declaration
        self.size = form.declaration.size

    def run(self, block: Block, args: tuple, kwargs: Kwargs, weight: int = 1) -> Any:
        is_small = block.min_numel and self._is_small(args, block.min_numel)
        if is_small and not (queue.buffers and self._meets_pending(args, kwargs)):
            cost = block.bypassed.get(self)
            if cost is None:
                return self._first_bypass(block, args, kwargs, weight)
            start = perf_counter()
            result = self.kernel(*args, **kwargs)
            cost.seconds += perf_counter() - start
            cost.count += 1
            block.report.ops_eager += weight
            return result
        try:
            return self._capture(block, args, kwargs, weight, bool(is_small))
        except Refused as refused:
            reason = refused.reason
        return self.fall_back(block, args, kwargs, reason, weight)

    def _first_bypass(self, block: Block, args: tuple, kwargs: Kwargs, weight: int) -> Any:
        result = self.fall_back(block, args, kwargs, _TOO_SMALL, weight)
        if not (self.is_opaque or self.bumps_inside or block.tracks_lines):
            block.bypassed[self] = block.report.costs[self.label, _TOO_SMALL, None]
        return result

    def _is_small(self, args: tuple, min_numel: int) -> bool:
        """A quick test that spares small host ops a signature."""
        if self.size:
            return self.size(*args) < min_numel and not _is_off_host(args[0])
        previous, previous_numel = None, 0
        for arg in args:
            if type(arg) in PLAIN and (numel := arg.numel()) > 1:
                if numel >= min_numel:
                    return False
                if numel * previous_numel >= min_numel and _broadcast_numel(previous, arg) >= min_numel:
                    return False
                previous, previous_numel = arg, numel
        return not _is_off_host(args[0]) if previous is None else previous.is_cpu

    def _meets_pending(self, args: tuple, kwargs: Kwargs) -> bool:
        return queue.conflicts(*self.accesses(args, kwargs)) != []

    def _capture(self, block: Block, args: tuple, kwargs: Kwargs, weight: int, meets_pending: bool) -> Any:
        tensors: list[torch.Tensor] = []
        numbers: list[float] = []
        entries = describe((*args, *kwargs.values()) if kwargs else args, self.declaration, tensors, numbers)
        signature = signature_of(self, block.options, torch.get_default_dtype(), tuple(kwargs), *entries)
        if isinstance(signature, Refusal):
            raise Refused(signature)
        if signature.is_small and not meets_pending and not (queue.buffers and self._meets_pending(args, kwargs)):
            raise Refused(_TOO_SMALL)
        context = block.contexts.get(signature.device) or _context(block, signature, tensors, numbers)
        call = Call(signature, numbers, context, weight, user_line() if block.tracks_lines else None)
        results: list[Any] = queue.record(call, tensors)
        if signature.target is not None:
            return tensors[signature.target]
        if not signature.returns_tuple:
            return results[0]
        for position in signature.absent:
            results.insert(position, None)
        return tuple(results)


def _is_off_host(arg: Any) -> bool:
    first = arg[0] if type(arg) is list and arg else arg
    return isinstance(first, torch.Tensor) and not first.is_cpu


def _broadcast_numel(first: Any, second: torch.Tensor) -> int:
    """The size of an outer product of two small tensors, or 0 if they form none."""
    try:
        shape, other = first.shape, second.shape
        return 0 if shape == other else prod(broadcast(shape, other))
    except (Refused, RuntimeError):  # They do not broadcast, or one is nested.
        return 0


def _context(block: Block, signature: Signature, tensors: list[torch.Tensor], numbers: list[float]) -> Any:
    """Makes the checks that only an accelerator needs, and reads the call's 0-dim host tensors into `numbers`."""
    if reason := signature.device.refuse(tensors):
        raise Refused(reason)
    for position in signature.host_numbers:
        queue.settle((tensors[position],), (), Flush.HOST_READ)
        numbers.append(tensors[position].item())
    return block.context(signature.device)


class Foreach(Eager):
    """A foreach op, run as one call for each member."""

    def __init__(self, op: OpOverload, found: foreach.Foreach) -> None:
        super().__init__(op)
        self.found = found
        form = registry.find(found.member)
        assert form is not None
        self.member = Fusable(form)
        self.member.label, self.member.name = self.label, self.name

    def run(self, block: Block, args: tuple, kwargs: Kwargs) -> Any:
        members = self.found.split(args, kwargs)
        if members is None:
            return self.fall_back(block, args, kwargs, Refusal.ARGUMENTS)
        if reason := self._refuse(block, args, kwargs):
            return self.fall_back(block, args, kwargs, reason)
        # The call counts once, as fused or as eager, by what becomes of its largest member.
        sizes = [tensor.numel() for tensor in _members(args)]
        largest = sizes.index(max(sizes))
        results = []
        try:
            for index, (member_args, member_kwargs) in enumerate(members):
                results.append(self.member.run(block, member_args, member_kwargs, int(index == largest)))
        finally:
            if self.bumps_inside:
                private.bump_versions(results)
        return None if self.written else results

    def _refuse(self, block: Block, args: tuple, kwargs: Kwargs) -> Refusal | None:
        """Why the native op, with its one dispatch, should take the whole call."""
        tensors = _members(args)
        if not block.options.allows(self.name):
            return Refusal.DISABLED
        if not PLAIN.issuperset(map(type, tensors)):
            return Refusal.TENSOR_KIND
        if not tensors[0].is_cpu:
            return None if tensors[0].device.type == "npu" else Refusal.DEVICE
        is_small = all(tensor.numel() < block.min_numel for tensor in tensors)
        return _TOO_SMALL if is_small and queue.conflicts(*self.accesses(args, kwargs)) == [] else None


def _members(args: tuple) -> Sequence[torch.Tensor]:
    return args[0] if isinstance(args[0], list | tuple) else args[1]


class Composite:
    """An op that arrives whole, as in inference mode. Its parts come back to the mode, as they do outside that."""

    def __init__(self, op: OpOverload, whole: Eager) -> None:
        self.op, self.whole = op, whole
        self._stays_whole = cache(self._has_own_kernel)

    def _has_own_kernel(self, device: torch.device) -> bool:
        keys = "CompositeExplicitAutograd", private.dispatch_key_of(device)
        return self.whole.name not in _FUSABLE_IN_PARTS and any(private.has_kernel(self.op, key) for key in keys)

    def run(self, block: Block, args: tuple, kwargs: Kwargs) -> Any:
        tensors = [arg for arg in args if isinstance(arg, torch.Tensor)]
        is_plain = all(type(t) in PLAIN and t.layout is torch.strided and not t.is_nested for t in tensors)
        if not is_plain or self._stays_whole(tensors[0].device if tensors else torch.device("cpu")):
            return self.whole.run(block, args, kwargs)
        private.resolve_lazy_signs()
        private.push_mode(block.mode)
        try:
            with private.tracking_views_and_versions():
                return private.decompose(self.op, args, kwargs)
        finally:
            private.pop_mode(None)


def route(op: OpOverload) -> Callable[[Block, tuple, Kwargs], Any]:
    name = private.name_of(op)
    if op.namespace in _SILENT_NAMESPACES:
        return Silent(op).run
    if op.namespace == "npu":
        import_module("npufuse.ops.npu").declare()
    form = registry.find(op)
    if private.has_kernel(op, "CompositeImplicitAutograd") and not (form and op.namespace != "aten"):
        return Composite(op, Fusable(form) if form else Eager(op)).run
    if form:
        return Fusable(form).run
    if found := foreach.find(op):
        return Foreach(op, found).run
    is_view = op.is_view or (torch.Tag.inplace_view in op.tags and not _REALLOCATING.fullmatch(name))
    is_metadata = _METADATA.fullmatch(name) and not any(each.is_out for each in private.parameters_of(op))
    return (View if op.namespace == "aten" and (is_view or is_metadata) else Eager)(op).run
