"""Runs recorded calls in PyTorch's own kernels, one by one, as eager would have."""

from collections.abc import Callable, Iterator

import torch

from npufuse.backends.interpreter import TORCH_DTYPES, evaluate, store
from npufuse.graph.calls import Call
from npufuse.ir.axes import reduced_axes
from npufuse.ir.expr import Array
from npufuse.ir.stage import Stage
from npufuse.runtime.batch import Batch
from npufuse.runtime.failures import Failures
from npufuse.runtime.gemm import multiply
from npufuse.runtime.memory import Memory
from npufuse.runtime.unfused import real_argument
from npufuse.runtime.wiring import Places, place


def run_each(batch: Batch, failures: Failures) -> Iterator[Call]:
    """Yields each call when it has run. A result that nobody holds gets memory until its last reader has run."""
    memory = failures.memory
    kept = set(memory.storages)
    last_users = {batch.slots[buffer]: call for call in batch.calls for buffer in call.buffers}
    for call in batch.calls:
        places = batch.places(call)
        slots = {slot for slot, _ in places.values()}
        stored = [places[view.buffer][0] for view in call.signature.stores]
        try:
            if failures.prevent(slots):
                failures.lost.update(stored)
            else:
                for slot in slots.difference(memory.storages):
                    memory.provide(slot, batch.fresh[slot])
                run_eagerly(call, places, memory)
        except Exception as error:
            failures.add(error, stored)
        yield call
        for slot in slots - kept:
            if last_users[slot] is call:
                memory.storages.pop(slot, None)


def run_eagerly(call: Call, places: Places, memory: Memory) -> None:
    signature = call.signature
    if signature.recomputation or torch.get_default_dtype() is not signature.default_dtype:
        return _run_formula(call, places, memory)
    try:
        results = call_op(call, places, memory, lambda tensor: tensor)
    except NotImplementedError:  # The op has no kernel on this device.
        return _run_formula(call, places, memory)
    for output in signature.outputs:
        if output.nbytes:
            memory.tensor(place(output.view, places)).copy_(results[output.view.buffer])
    return None


def call_op(
    call: Call, places: Places, memory: Memory, convert: Callable[[torch.Tensor], torch.Tensor]
) -> dict[int, torch.Tensor]:
    """Calls the op on converted aliases of its operands. Returns those and its results, by the signature's buffers."""
    signature = call.signature
    tensors: dict[int, torch.Tensor] = {}
    for view in [array.view for array in signature.tensors if isinstance(array, Array)]:
        if view.buffer in places:
            tensors[view.buffer] = convert(memory.tensor(place(view, places)))
        else:  # Only its shape matters.
            tensors[view.buffer] = convert(
                memory.device.allocator(view.shape, view.strides, TORCH_DTYPES[view.dtype])()
            )
    args = [real_argument(arg, tensors, call.numbers) for arg in signature.args]
    kwargs = {name: real_argument(arg, tensors, call.numbers) for name, arg in signature.kwargs.items()}
    results = signature.op(*args, **kwargs)
    results = results if signature.returns_tuple else (results,)
    present = [result for position, result in enumerate(results) if position not in signature.absent]
    return tensors | {output.view.buffer: result for output, result in zip(signature.outputs, present, strict=False)}


def _run_formula(call: Call, places: Places, memory: Memory) -> None:
    trace = call.signature.trace
    numbers = [*call.numbers, *trace.scalars[len(call.numbers) :]]
    temporaries = {node.store.buffer: (-1 - node.store.buffer, 0) for node in trace.nodes}
    places = temporaries | places
    for node in trace.nodes:
        slot = places[node.store.buffer][0]
        if slot not in memory.storages:
            memory.provide(slot, trace.arrays[node.store.buffer].view.end)
        target, *loads = (memory.tensor(place(view, places)) for view in (node.store, *node.loads))
        scalars = [numbers[slot] for slot in node.scalars]
        if isinstance(node, Stage):
            store(target, evaluate(node.body, reduced_axes(node), [*loads, target], scalars)[-1])
        else:
            (node.run or multiply)(target, loads, scalars)
    for slot, _ in temporaries.values():
        memory.storages.pop(slot, None)
