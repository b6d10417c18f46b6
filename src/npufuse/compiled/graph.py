"""One traced graph, with a program for each layout of its inputs."""

from collections import OrderedDict
from collections.abc import Callable, Hashable
from contextlib import suppress
from operator import itemgetter
from time import perf_counter
from typing import Any, NamedTuple

import torch
from torch.fx import GraphModule

from npufuse.backends.base import Device
from npufuse.backends.devices import device_for
from npufuse.capture.block import Block, open_blocks
from npufuse.capture.queue import queue
from npufuse.compiled.program import Program
from npufuse.compiled.recording import Recording
from npufuse.compiled.rewrite import is_write_back, reads_storage_layout, rewrite
from npufuse.compiled.routes import tasks_of
from npufuse.ir.view import extent
from npufuse.lower.options import Options
from npufuse.refusal import Flush, Refusal, Refused
from npufuse.report import Report
from npufuse.torch_private import functions_unseen, in_backward, layout_check, lifted_modes, mode_count, storage_of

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
    program: Program


class CompiledGraph:
    def __init__(self, module: GraphModule, options: Options, caller: Caller) -> None:
        self._module, self._options, self._caller = module, options, caller
        self._tasks = tasks_of(rewrite(module.graph), options.source_lines or options.verify)
        self._entries: OrderedDict[Hashable, list[_Entry]] = OrderedDict()
        self._refusal: Refusal | None = None

        inputs = {node: node.meta.get("val") for node in module.graph.find_nodes(op="placeholder")}
        tensors = {node: example for node, example in inputs.items() if isinstance(example, torch.Tensor)}
        self._tensor_positions = [at for at, node in enumerate(inputs) if node in tensors]
        self._tensors_of = _picker(self._tensor_positions)
        self._others_of = _picker([at for at, node in enumerate(inputs) if node not in tensors])
        mutated = {node.args[0] for node in module.graph.nodes if is_write_back(node)}
        self._mutated = [at for at, node in enumerate(tensors) if node in mutated]
        self._needs_offsets = reads_storage_layout(module.graph)
        self._accelerators = _accelerators(module, options)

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
        if self._mutated and _overlap(tensors, self._mutated):  # As traced, it reads all before it writes any.
            report.ops_eager += 1
            report.charge(("a compiled graph", Refusal.OVERLAP, None), 0.0)
            return self._module.forward(*inputs)
        key = self._key(inputs, tensors)
        program = self._find(key, tensors)
        if program is None and len(set(map(id, tensors))) < len(tensors):  # Checks and recordings want each only once.
            last = {id(inputs[at]): at for at in self._tensor_positions}
            for at in set(self._tensor_positions).difference(last.values()):
                inputs[at] = inputs[at].detach()
            tensors = self._tensors_of(inputs)
            program = self._find(key, tensors)
        fits = None if program else layout_check(tensors)
        del tensors
        return program.run(inputs, report) if program else self._record(key, fits, inputs, report)

    def _key(self, inputs: list[Any], tensors: Any) -> Hashable:
        """All that a program depends on, beyond the inputs' layouts and what Dynamo guards."""
        key = tuple(self._others_of(inputs))
        if self._needs_offsets:
            key += tuple([tensor.storage_offset() for tensor in tensors])
        for device in self._accelerators:
            refusals = device.refuse(tensors) and tuple([device.refuse((tensor,)) for tensor in tensors])
            key += device.current_stream(), refusals
        return key

    def _find(self, key: Hashable, tensors: Any) -> Program | None:
        for fits, program in self._entries.get(key, ()):
            if fits(*tensors):
                with suppress(KeyError):  # Another thread has just dropped it.
                    self._entries.move_to_end(key)
                return program
        return None

    def _record(self, key: Hashable, fits: Any, inputs: list[Any], report: Report) -> Any:
        recording = Recording(self._options, self._refusal)
        try:
            outputs = recording.run(self._module, self._tasks, inputs)
        finally:
            report.include(recording.report)
        if recording.program:
            self._entries[key] = [_Entry(fits, recording.program), *self._entries.get(key, ())][:MAX_LAYOUTS]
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


def _overlap(tensors: Any, mutated: list[int]) -> bool:
    """Whether a mutated input may share elements with another. Dynamo does not always guard against that."""
    storages = list(map(storage_of, tensors))
    if len(set(storages)) == len(storages):
        return False
    spans: dict[Any, list[tuple[int, int, bool]]] = {}
    written = set(mutated)
    for at, (tensor, storage) in enumerate(zip(tensors, storages, strict=True)):
        if tensor.numel():
            start, size = tensor.storage_offset(), tensor.element_size()
            end = start + extent(tensor.shape, tensor.stride())
            spans.setdefault(storage, []).append((start * size, end * size, at in written))
    for sharers in spans.values():
        any_end = written_end = 0
        for start, end, is_written in sorted(sharers):
            if start < (any_end if is_written else written_end):
                return True
            any_end, written_end = max(any_end, end), max(written_end, end * is_written)
    return False
