"""One traced graph, with a program for each layout of its inputs."""

from collections import OrderedDict
from collections.abc import Callable, Hashable
from contextlib import suppress
from functools import partial
from operator import itemgetter
from time import perf_counter
from typing import Any, NamedTuple

import torch
from torch.fx import GraphModule

from npufuse.backends.base import Device
from npufuse.backends.devices import device_for
from npufuse.frontend.fx.new_sizes import NewSizes, run_unfused
from npufuse.frontend.fx.program import Program
from npufuse.frontend.fx.recording import Recording
from npufuse.frontend.fx.rewrite import is_write_back, reads_storage_layout, rewrite
from npufuse.frontend.fx.routes import Kind, tasks_of
from npufuse.frontend.mode.block import Block, open_blocks
from npufuse.frontend.mode.queue import queue
from npufuse.ir.view import extent
from npufuse.lowering.options import Options
from npufuse.refusal import Flush, Refusal, Refused
from npufuse.report import Report
from npufuse.torch_private import functions_unseen, in_backward, layout_check, lifted_modes, mode_count, pointer_of

MAX_SIZES = 256  # For each graph, how many sets of sizes keep their programs.
MAX_LAYOUTS = 4  # For each set of sizes.


class _OutsideBlocks:
    report = Report()


outside_blocks = _OutsideBlocks()


class Caller:
    """Shared by a forward graph and its backward one, which may run on a thread of the autograd engine's."""

    def __init__(self) -> None:
        self._blocks: list[Block] = []

    def block(self) -> Block | None:
        blocks = open_blocks.stack
        if not in_backward():
            self._blocks = blocks
        blocks = blocks or self._blocks
        return blocks[-1] if blocks else None


class _Entry(NamedTuple):
    fits: Callable[..., bool]
    spans: list[int]  # The bytes from each input tensor's first element to its last.
    program: Program | None


class CompiledGraph:
    def __init__(self, module: GraphModule, options: Options, on_host: Options, caller: Caller) -> None:
        """`on_host` replaces `options` if the graph uses no accelerator."""
        self._module, self._caller, self._accelerators = module, caller, _accelerators(module, options)
        self._options, self._fuses_all = options if self._accelerators else on_host, options.fuses_all
        self._tasks = tasks_of(rewrite(module.graph), options.source_lines or options.verify)
        self._entries: OrderedDict[Hashable, list[_Entry]] = OrderedDict()
        self._refusal: Refusal | None = None
        self._new_sizes = NewSizes()
        self._op_count = sum([bool(task.route and task.route.kind is Kind.OP) for task in self._tasks])

        inputs = {node: node.meta.get("val") for node in module.graph.find_nodes(op="placeholder")}
        tensors = {node: example for node, example in inputs.items() if isinstance(example, torch.Tensor)}
        self._tensor_positions = [at for at, node in enumerate(inputs) if node in tensors]
        self._tensors_of = _picker(self._tensor_positions)
        self._others_of = _picker([at for at, node in enumerate(inputs) if node not in tensors])
        mutated = {node.args[0] for node in module.graph.nodes if is_write_back(node)}
        self._is_mutated, self._mutates = [node in mutated for node in tensors], bool(mutated)
        self._needs_offsets = reads_storage_layout(module.graph)
        # Tracing binds a new symbol to each size that depends on the data, which a program would take as fixed.
        self._is_repeatable = not any(n.meta.get("unbacked_bindings") for n in module.graph.nodes if n not in inputs)

    def run(self, inputs: list[Any]) -> Any:
        """It may empty `inputs`."""
        start, block = perf_counter(), self._caller.block()
        queue.flush_all(Flush.OPAQUE)
        report = block.report if block else outside_blocks.report
        with functions_unseen():
            if mode_count():
                with lifted_modes():
                    outputs = self._run(inputs, report)
            else:
                outputs = self._run(inputs, report)
        if block:
            block.inner_seconds += perf_counter() - start
        else:
            report.seconds += perf_counter() - start
        return outputs

    def _run(self, inputs: list[Any], report: Report) -> Any:
        tensors = self._tensors_of(inputs)
        key = self._key(inputs, tensors)
        entry = self._find(key, tensors)
        if entry is None and len(set(map(id, tensors))) < len(tensors):  # Checks and recordings want each only once.
            last = {id(inputs[at]): at for at in self._tensor_positions}
            for at in set(self._tensor_positions).difference(last.values()):
                inputs[at] = inputs[at].detach()
            tensors = self._tensors_of(inputs)
            entry = self._find(key, tensors)
        entry = entry or _Entry(layout_check(tensors), list(map(_span, tensors)) if self._mutates else [], None)
        if self._mutates and _overlap(tensors, entry.spans, self._is_mutated):
            # As it was traced, the graph reads all before it writes any.
            return self._run_unfused(partial(self._module.forward, *inputs), Refusal.OVERLAP, report)
        del tensors
        return entry.program.run(inputs, report) if entry.program else self._record(key, entry, inputs, report)

    def _run_unfused(self, run: Callable[[], Any], reason: Refusal, report: Report) -> Any:
        start = perf_counter()
        outputs = run()
        report.ops_eager += self._op_count
        report.charge(("a compiled graph", reason, None), perf_counter() - start)
        return outputs

    def _key(self, inputs: list[Any], tensors: Any) -> Hashable:
        """All that a program depends on, beyond the inputs' layouts and what Dynamo guards."""
        key = tuple(self._others_of(inputs))
        if self._needs_offsets:
            key += tuple([tensor.storage_offset() for tensor in tensors])
        for device in self._accelerators:
            refusals = device.refuse(tensors) and tuple([device.refuse((tensor,)) for tensor in tensors])
            key += device.current_stream(), refusals
        return key

    def _find(self, key: Hashable, tensors: Any) -> _Entry | None:
        for entry in self._entries.get(key, ()):
            if entry.fits(*tensors):
                with suppress(KeyError):  # Another thread has just dropped it.
                    self._entries.move_to_end(key)
                return entry
        return None

    def _record(self, key: Hashable, entry: _Entry, inputs: list[Any], report: Report) -> Any:
        sizes = [size for size in self._others_of(inputs) if type(size) is int]
        # PyTorch's kernels differ from ours in last bits, which deterministic mode does not allow between two calls.
        must_record = self._fuses_all or torch.are_deterministic_algorithms_enabled()
        if not (must_record or self._new_sizes.should_record(sizes)):
            return self._run_unfused(partial(run_unfused, self._module, self._tasks, inputs), Refusal.NEW_SIZES, report)
        recording = Recording(self._options, self._fuses_all, self._refusal)
        try:
            outputs = recording.run(self._module, self._tasks, inputs)
        finally:
            report.include(recording.report)
        if recording.program and self._is_repeatable:
            self._new_sizes.note(sizes, recording.estimate(len(self._tasks)))
            self._entries[key] = [entry._replace(program=recording.program), *self._entries.get(key, ())][:MAX_LAYOUTS]
            if len(self._entries) > MAX_SIZES:
                self._entries.popitem(last=False)
        elif any(reason is Refusal.BUILD_FAILED for _, reason in recording.report.fallbacks):
            self._refusal = Refusal.BUILD_FAILED
        return outputs


def _picker(positions: list[int]) -> Callable[[list[Any]], Any]:
    return itemgetter(*positions) if len(positions) > 1 else lambda items: [items[at] for at in positions]


def _accelerators(module: GraphModule, options: Options) -> list[Device]:
    examples = [node.meta.get("val") for node in module.graph.nodes]
    found = []
    for device in dict.fromkeys(example.device for example in examples if isinstance(example, torch.Tensor)):
        with suppress(Refused):
            found.append(device_for(device, options.backend))
    return [device for device in found if device.has_streams]


def _span(tensor: torch.Tensor) -> int:
    return extent(tensor.shape, tensor.stride()) * tensor.element_size() if tensor.numel() else 0


def _overlap(tensors: Any, spans: list[int], is_mutated: list[bool]) -> bool:
    """Whether a mutated input may share memory with another. Dynamo does not always guard against that."""
    any_end = mutated_end = 0
    for start, span, mutated in sorted(zip(map(pointer_of, tensors), spans, is_mutated, strict=True)):
        if span and start < (any_end if mutated else mutated_end):
            return True
        any_end = max(any_end, start + span)
        if mutated:
            mutated_end = max(mutated_end, start + span)
    return False
