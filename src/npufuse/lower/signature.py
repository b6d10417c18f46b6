"""Lowers a call once for each distinct description of it, and remembers the result or the refusal."""

from collections.abc import Callable, Iterator
from functools import lru_cache
from math import prod
from typing import Any, NamedTuple

import torch

from npufuse.backends.devices import device_for
from npufuse.backends.interpreter import TORCH_DTYPES
from npufuse.ir.expr import Array, Scalar
from npufuse.ir.prims import I64
from npufuse.ir.trace import Trace
from npufuse.ir.view import View, may_overlap_itself
from npufuse.lower import gates, probe
from npufuse.lower.infer import from_torch, is_contiguous, require
from npufuse.lower.key import NumberClass
from npufuse.lower.options import Options
from npufuse.lower.registry import Form
from npufuse.refusal import Refusal, Refused
from npufuse.torch_private import name_of, parameters_of

MAX_SIGNATURES = 2048
MAX_INDICES = 4096  # PyTorch reads lengths and cut points straight from int64 vectors, and those are short.

_CPU = torch.device("cpu")


class Use(NamedTuple):
    """A tensor argument that the call reads or writes."""

    tensor: int  # Its position among the call's tensors.
    itemsize: int
    nbytes: int  # From its first element to its last.
    writes: bool
    view: View


class Output(NamedTuple):
    allocate: Callable[[], torch.Tensor]
    nbytes: int
    view: View


class Signature:
    """All that is known of a call without its memory and its numbers."""

    def __init__(
        self, form: Form, name: str, options: Options, keywords: tuple[str, ...], entries: tuple[Any, ...]
    ) -> None:
        self.op, self.name, self.is_pointwise = form.op, name_of(form.op), form.declaration.is_pointwise
        self.default_dtype = torch.get_default_dtype()
        require(options.allows(name), Refusal.DISABLED)
        require(options.level > 1 or self.is_pointwise, Refusal.LEVEL)
        positional = len(entries) - len(keywords)
        self.torch_device = _device(entries, dict(zip(keywords, entries[positional:], strict=True)).get("device"))
        self.device = device_for(self.torch_device, options.backend)
        backend = self.device.backend

        self.trace = trace = Trace(backend.limits.dtypes, self.device.conventions)
        self.tensors: list[Array | Scalar] = []
        self.host_numbers: list[int] = []  # The tensors that are 0-dim host tensors beside device operands.
        for entry in _flatten(entries):
            if isinstance(entry, NumberClass):
                trace.scalar(entry.sample)
        slots = iter(range(len(trace.scalars)))
        values = [self._argument(entry, slots) for entry in entries]
        self.args, self.kwargs = tuple(values[:positional]), dict(zip(keywords, values[positional:], strict=True))
        self.number_count = len(trace.scalars)  # The later ones follow from the shapes.
        arrays = list(trace.arrays)
        require(options.level > 1 or all(is_contiguous(a.shape, a.strides) for a in arrays), Refusal.NOT_CONTIGUOUS)

        results = self._lower(form)
        require(trace.nodes, Refusal.EMPTY)
        if reason := gates.refuse(trace.nodes, backend.limits):
            raise Refused(reason)
        self._find_memory(results, options.poison)
        numel = max(prod(node.store.shape) for node in trace.nodes)
        numel = max([numel, *(output.view.numel for output in self.outputs)])
        self.is_small = numel < (backend.min_numel if options.min_numel is None else options.min_numel)

    def _argument(self, entry: Any, slots: Iterator[int]) -> Any:
        if isinstance(entry, NumberClass):
            return Scalar(next(slots), entry.sample)
        if len(entry) == 2:
            return [self._argument(each, slots) for each in entry[1]] if entry[0] is list else entry[1]
        shape, strides, torch_dtype, device, is_negated = entry
        require(not is_negated, Refusal.TENSOR_KIND)
        dtype = from_torch(torch_dtype)
        if device == self.torch_device:
            self.tensors.append(self.trace.array(shape, dtype, strides))
        else:
            self.host_numbers.append(len(self.tensors))
            self.tensors.append(self.trace.scalar(1.0 if dtype.is_float else 1, dtype))
        return self.tensors[-1]

    def _lower(self, form: Form) -> tuple[Array | None, ...]:
        trace, declaration = self.trace, form.declaration
        require(self.is_pointwise or not self.host_numbers, Refusal.DEVICE)
        parameters = parameters_of(form.op)
        given = dict(zip([each.name for each in parameters], self.args, strict=False)) | self.kwargs
        if form.target:
            trace.target = given[form.target]
            require(isinstance(trace.target, Array), Refusal.DEVICE)
        expected = probe.result_dtype(form.op, self.args, self.kwargs) if declaration.is_probed else None
        require(expected or not declaration.is_probed)

        inputs = [(each, given.get(each.name, _default(each.default))) for each in parameters if not each.is_out]
        args = [value for each, value in inputs if not each.is_keyword]
        results = declaration.lower(trace, *args, **{each.name: value for each, value in inputs if each.is_keyword})
        self.returns_tuple = isinstance(results, tuple)
        if trace.target is not None and results is not trace.target:
            require(
                not self.returns_tuple and (results.shape, results.dtype) == (trace.target.shape, trace.target.dtype)
            )
            results = trace.write(trace.target, results)
        require(expected is None or results.dtype is expected)
        return results if self.returns_tuple else (results,)

    def _find_memory(self, results: tuple[Array | None, ...], poison: bool) -> None:
        nodes, target = self.trace.nodes, self.trace.target
        written = {node.store.buffer for node in nodes}
        read = {view.buffer for node in nodes for view in node.loads}
        self.uses = [
            Use(position, view.dtype.size, view.end, view.buffer in written, view)
            for position, array in enumerate(self.tensors)
            if isinstance(array, Array) and (view := array.view).buffer in read | written
        ]
        require(not any(use.writes and may_overlap_itself(*use.view[3:]) for use in self.uses), Refusal.OVERLAP)
        self.written = [index for index, use in enumerate(self.uses) if use.writes]
        self.target = next((position for position, array in enumerate(self.tensors) if array is target), None)
        fresh = [] if target is not None else [result.view for result in results if result is not None]
        self.outputs = [Output(self._allocator(view, poison), view.end * (0 not in view.shape), view) for view in fresh]
        self.absent = [position for position, result in enumerate(results) if result is None]
        # These are what a call's `buffers` stand for, in order.
        self.views = [use.view for use in self.uses] + [output.view for output in self.outputs if output.nbytes]
        self.stores = [view for view in self.views if view.buffer in written]
        self.traffic = sum(v.numel * v.dtype.size * ((v.buffer in read) + (v.buffer in written)) for v in self.views)
        self.holds_indices = any(view.dtype is I64 and is_short(view.shape) for view in fresh) or any(
            use.writes and use.view.dtype is I64 for use in self.uses
        )

    def _allocator(self, view: View, poison: bool) -> Callable[[], torch.Tensor]:
        allocate = self.device.allocator(view.shape, view.strides, TORCH_DTYPES[view.dtype])
        if poison and self.torch_device == _CPU:
            return lambda: allocate().fill_(float("nan") if view.dtype.is_float else 85)
        return allocate


def is_short(shape: tuple[int, ...]) -> bool:
    return len(shape) <= 1 and prod(shape) <= MAX_INDICES


def _default(value: Any) -> Any:
    return tuple(value) if isinstance(value, list) else value


def _flatten(entries: tuple[Any, ...]) -> Iterator[Any]:
    for entry in entries:
        yield from entry[1] if isinstance(entry, tuple) and entry[0] is list else [entry]


def _device(entries: tuple[Any, ...], requested: tuple[type, torch.device | None] | None) -> torch.device:
    """The one device of the call. As in eager, a 0-dim host tensor can join the tensors of any device."""
    tensors = [entry for entry in _flatten(entries) if isinstance(entry, tuple) and len(entry) > 2]
    if requested and requested[1] is not None:
        devices = {requested[1], *(entry[3] for entry in tensors)}
    else:
        devices = {entry[3] for entry in tensors if entry[0] or entry[3] != _CPU} or {_CPU}
    require(len(devices) == 1, Refusal.DEVICE)
    return devices.pop()


@lru_cache(maxsize=MAX_SIGNATURES)
def signature_of(
    route: Any, options: Options, _default_dtype: torch.dtype, keywords: tuple[str, ...], *entries: Any
) -> Signature | Refusal:
    """`route` has the op's `form` and the `name` that options know it by. `keywords` name the last entries."""
    try:
        return Signature(route.form, route.name, options, keywords, entries)
    except Refused as refused:
        return refused.reason
