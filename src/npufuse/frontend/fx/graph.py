"""One traced graph, with a program for each layout of its inputs."""

import re
from collections import Counter, OrderedDict
from collections.abc import Callable, Hashable, Sequence
from contextlib import suppress
from operator import getitem, itemgetter
from time import perf_counter
from typing import Any, NamedTuple

import torch
from torch.fx import Graph, GraphModule

from npufuse.backends.base import Device
from npufuse.backends.devices import device_for
from npufuse.frontend.fx.new_sizes import NewSizes
from npufuse.frontend.fx.nodes import IS_ONLY_SAVED, IS_SHAREABLE, Aliases, draws, example, is_tensor, written
from npufuse.frontend.fx.program import Program
from npufuse.frontend.fx.recording import Recording, route_of
from npufuse.frontend.mode.block import Block, open_blocks
from npufuse.frontend.mode.fusable import Fusable
from npufuse.frontend.mode.queue import queue
from npufuse.ir.view import extent
from npufuse.lowering.infer import is_dense
from npufuse.lowering.key import describe
from npufuse.lowering.options import Options
from npufuse.refusal import Flush, Refusal, Refused
from npufuse.report import Report
from npufuse.torch_private import (
    OpOverload,
    functions_unseen,
    in_backward,
    layout_check,
    lifted_modes,
    mode_count,
    pointer_of,
)
from npufuse.torch_private.tracing import has_saved_tensor_hooks

MAX_SIZES = 256  # For each graph, how many sets of sizes keep their programs.
MAX_LAYOUTS = 4  # For each set of sizes.


class _OutsideBlocks:
    report = Report()


outside_blocks = _OutsideBlocks()


class Caller:
    """What the two passes of one of Dynamo's graphs share. The backward one may run on a thread of autograd's."""

    def __init__(self, module: GraphModule, options: Options, on_host: Options) -> None:
        """`on_host` replaces `options` in a pass that uses no accelerator."""
        self._module, self.options, self.on_host = module, options, on_host
        self._blocks: list[Block] = []

    def block(self) -> Block | None:
        blocks = open_blocks.stack
        if not in_backward():
            self._blocks = blocks
        blocks = blocks or self._blocks
        return blocks[-1] if blocks else None

    def run_op_by_op(self, inputs: Sequence[Any], reason: Refusal) -> Any:
        """Runs Dynamo's graph as the program that it came from, under autograd itself."""
        start, block = perf_counter(), self.block()
        outputs = self._module.forward(*inputs)
        seconds = 0.0 if block else perf_counter() - start
        report = block.report if block else outside_blocks.report
        report.charge(("a compiled graph", reason, None), seconds)
        report.seconds += seconds
        return outputs


class _Entry(NamedTuple):
    fits: Callable[..., bool]
    spans: list[int]  # The bytes from each input tensor's first element to its last.
    program: Program | None


class CompiledGraph:
    def __init__(self, module: GraphModule, graph: Graph, caller: Caller, is_backward: bool = False) -> None:
        """`module` has the graph's attributes."""
        self._module, self._graph, self._caller, self._is_backward = module, graph, caller, is_backward
        self._accelerators = _accelerators(graph, caller.options)
        self._options = caller.options if self._accelerators else caller.on_host
        self._entries: OrderedDict[Hashable, list[_Entry]] = OrderedDict()
        self._refusal: Refusal | None = None
        self._new_sizes = NewSizes()

        inputs, aliases = graph.find_nodes(op="placeholder"), Aliases(graph)
        floats = {node: at for at, node in enumerate(inputs) if isinstance(example(node), torch.SymFloat)}
        self._tensor_positions = [at for at, node in enumerate(inputs) if is_tensor(node)]
        self._tensors_of = _picker(self._tensor_positions)
        self._others_of = _picker([at for at, node in enumerate(inputs) if not (is_tensor(node) or node in floats)])
        # A float is passed at launch, so a program depends only on what the ops that take it must know of it.
        uses = [(at, user.target) for node, at in floats.items() for user in node.users]
        routes = [(at, route_of(op)) for at, op in uses if isinstance(op, OpOverload)]
        self._floats = list({(at, route.declaration): None for at, route in routes if isinstance(route, Fusable)})
        self._is_mutated = [bool(aliases.writers[inputs[at]]) for at in self._tensor_positions]
        self._mutates = any(self._is_mutated)
        self._twins = _possible_twins(graph, aliases) if is_backward else []
        self._needs_offsets = any(
            re.match(r"aten\.(as_strided|sym_storage_offset)", str(n.target)) for n in graph.nodes
        )
        changing = {aliases.owner[n] for n in graph.output_node().all_input_nodes if not n.meta.get(IS_ONLY_SAVED)}
        changing |= {owner for owner, calls in aliases.writers.items() if calls}
        changing |= {user for node in floats for user in node.users}
        changing |= {node.args[0] for node in changing if node.target is getitem}  # type: ignore[misc]
        for node in graph.nodes:
            is_pure = getattr(node.target, "namespace", None) == "aten" and not (written(node) or draws(node))
            node.meta[IS_SHAREABLE] = is_pure and aliases.owner[node] not in changing
        # Tracing binds a new symbol to each size that depends on the data, which a program would take as fixed.
        self._is_repeatable = not any(n.meta.get("unbacked_bindings") for n in graph.nodes if n.op != "placeholder")

    def run(self, inputs: list[Any]) -> Any:
        """It may empty `inputs`. A forward graph raises `Refused` for a call that should run op by op."""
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
            if not self._is_backward:
                raise Refused(Refusal.OVERLAP)
            return _set_apart(self._record(None, entry, inputs, report, Refusal.OVERLAP), self._twins)
        del tensors
        if entry.program:
            outputs = entry.program.run(inputs, report)
        else:
            outputs = self._record(key, entry, inputs, report, self._refusal)
        return _set_apart(outputs, self._twins) if len(self._twins) > 1 else outputs

    def _key(self, inputs: list[Any], tensors: Any) -> Hashable:
        """All that a program depends on, beyond the inputs' layouts and what Dynamo guards."""
        key = tuple(self._others_of(inputs))
        for at, declaration in self._floats:
            key += tuple(describe([inputs[at]], declaration, [], []))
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

    def _record(self, key: Hashable, entry: _Entry, inputs: list[Any], report: Report, refusal: Refusal | None) -> Any:
        sizes = [size for size in self._others_of(inputs) if type(size) is int]
        fuses_all = self._caller.options.fuses_all
        # PyTorch's kernels differ from ours in last bits, which deterministic mode does not allow between two calls.
        # A checkpoint, which sets hooks, wants the same tensors saved when it calls again.
        must_agree = torch.are_deterministic_algorithms_enabled() or has_saved_tensor_hooks()
        if not (must_agree or self._is_backward or fuses_all or self._new_sizes.should_record(sizes)):
            raise Refused(Refusal.NEW_SIZES)
        recording = Recording(self._module, self._graph, self._options, fuses_all, refusal)
        try:
            outputs = recording.record(inputs)
        finally:
            report.include(recording.report)
        if recording.program and self._is_repeatable and key is not None:
            self._new_sizes.note(sizes, recording.estimate())
            self._entries[key] = [entry._replace(program=recording.program), *self._entries.get(key, ())][:MAX_LAYOUTS]
            if len(self._entries) > MAX_SIZES:
                self._entries.popitem(last=False)
        elif any(reason is Refusal.BUILD_FAILED for _, reason in recording.report.fallbacks):
            self._refusal = Refusal.BUILD_FAILED
        return outputs


def _picker(positions: list[int]) -> Callable[[list[Any]], Any]:
    return itemgetter(*positions) if len(positions) > 1 else lambda items: [items[at] for at in positions]


def _accelerators(graph: Graph, options: Options) -> list[Device]:
    found = []
    for device in dict.fromkeys(example(node).device for node in graph.nodes if is_tensor(node)):
        with suppress(Refused):
            found.append(device_for(device, options.backend))
    return [device for device in found if device.has_streams]


def _possible_twins(graph: Graph, aliases: Aliases) -> list[int]:
    """The positions of the gradients that may share memory. Any two upstream gradients may be one tensor."""
    gradients: Any = graph.output_node().args[0]
    owners = {at: aliases.owner[x] for at, x in enumerate(gradients) if x}
    counts = Counter(owners.values())
    return [at for at, owner in owners.items() if counts[owner] > 1 or owner.op == "placeholder"]


def _set_apart(gradients: list[Any], positions: list[int]) -> list[Any]:
    """Copies a gradient that another tensor among them overlaps. Autograd takes a dense tensor that nothing else refers
    to as an input's `grad`, and later adds to it in place. It does see to one tensor that it gets twice."""
    twins = [gradients[at] for at in positions]
    dense = {id(x): x for x in twins if x.layout is torch.strided and is_dense(x.shape, x.stride())}
    if len(dense) < 2:
        return gradients
    copies, end = {}, 0
    for start, span, key in sorted([(pointer_of(x), _span(x), key) for key, x in dense.items()]):
        if start < end:
            copies[key] = dense[key].clone()
        else:
            end = start + span
    return [copies.get(id(x), x) for x in gradients]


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
