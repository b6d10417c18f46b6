"""The routes of the ops that PyTorch runs."""

import re
from functools import cache
from time import perf_counter
from typing import Any

import torch

from npufuse import torch_private as private
from npufuse.capture import foreign
from npufuse.capture.block import Block
from npufuse.capture.queue import queue
from npufuse.engine.source_line import user_line
from npufuse.lower.key import PLAIN
from npufuse.lower.signature import is_short
from npufuse.refusal import Flush, Refusal
from npufuse.torch_private import OpOverload

Kwargs = dict[str, Any]

_SHAPED_LIKE = re.compile(r"(zeros|ones|full|rand|randn)_like|new_(zeros|ones|full)")
_HIDDEN_WRITERS = re.compile(r"\w*(batch|instance)_norm\w*|record_stream")
_FUSED_OPTIMIZERS = re.compile(r"_fused_(adamw?|adagrad|sgd)_?")
_HOST_READS = frozenset({"_local_scalar_dense", "item", "is_nonzero", "equal"})
_FUSABLE_IN_PARTS = frozenset({"contiguous", "softmax", "isfinite"})  # The NPU has whole kernels for these.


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


class ViewRoute(Eager):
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
