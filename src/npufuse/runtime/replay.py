"""Runs recorded calls in PyTorch's own kernels, one by one, as eager would have."""

from collections.abc import Callable, Iterator

import torch

from npufuse.backends.interpreter import TORCH_DTYPES, evaluate, store
from npufuse.ir.axes import reduced_axes
from npufuse.ir.expr import Array
from npufuse.ir.stage import Stage
from npufuse.runtime.batch import Batch
from npufuse.runtime.calls import Call
from npufuse.runtime.gemm import multiply
from npufuse.runtime.losses import Losses
from npufuse.runtime.memory import Memory
from npufuse.runtime.unfused import real_argument
from npufuse.runtime.wiring import Places, place


def replay(batch: Batch, memory: Memory) -> Iterator[Call]:
    """Yields each call when it has run. A result that nobody holds gets memory until its last reader has run.

    If a call fails, all that do not depend on it still run, and then its error is raised.
    """
    kept, losses = set(memory.storages), Losses(memory, batch.fresh)
    last_users = {batch.slots[buffer]: call for call in batch.calls for buffer in call.buffers}
    for call in batch.calls:
        places, error = batch.places(call), None
        for slot, _ in places.values():
            if slot not in memory.storages:
                losses.provide(slot)
        is_lost = losses.failure and any(losses.include(place(view, places)) for view in call.signature.views)
        if not is_lost:
            try:
                run_eagerly(call, places, memory)
            except Exception as raised:
                error = raised
        if is_lost or error:
            losses.add([place(view, places) for view in call.signature.stores], error)
        yield call
        for slot, _ in places.values():
            if slot not in kept and last_users[slot] is call:
                memory.storages.pop(slot, None)
    losses.raise_failure()


def run_eagerly(call: Call, places: Places, memory: Memory) -> None:
    signature = call.signature
    if torch.get_default_dtype() is not signature.default_dtype:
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
