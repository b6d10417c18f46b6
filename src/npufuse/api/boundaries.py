"""Tells where the parts of a program begin and end, and switches the mode there.

The hooks stand in torch's own functions while a block needs them. Each wraps a whole call, so the mode changes in step
with scopes such as `inference_mode`, which put back the dispatcher's state as they found it.
"""

import os
import sys
from collections.abc import Callable, Hashable, Iterable
from functools import partial, wraps
from types import FrameType
from typing import Any

import torch
from torch.autograd.profiler import record_function

from npufuse import torch_private as private
from npufuse.backends.devices import is_capturing_graph
from npufuse.frontend.mode.block import Block
from npufuse.frontend.mode.mode import this_thread
from npufuse.frontend.mode.parts import FLUSH, Part
from npufuse.frontend.mode.patches import Patches
from npufuse.frontend.mode.queue import queue
from npufuse.lowering.key import PLAIN
from npufuse.refusal import Flush
from npufuse.torch_private.checkpoints import is_in_checkpoint

_DECORATED_CALL = torch.no_grad()(lambda: None).__code__  # Torch's wrapper, the same for every function.

# The profiler's ranges that are parts, by how their names begin.
_OPTIMIZER_STEP, _DATA_LOADING = "Optimizer.step#", "enumerate(DataLoader)#"


def size_class(args: Iterable[Any], depth: int = 2) -> int:
    """Grows by one when the largest tensor among `args` doubles. Each class of sizes is a part of its own."""
    largest = 0
    for arg in args:
        kind = type(arg)
        if kind in PLAIN:
            size = arg.numel().bit_length()
        elif depth and kind is dict:
            size = size_class(arg.values(), depth - 1)
        elif depth and (kind is tuple or kind is list):
            size = size_class(arg[:8], depth - 1)
        else:
            continue
        if size > largest:
            largest = size
    return largest


def call_site(frame: FrameType | None, depth: int = 6) -> Hashable:
    """Where a frame and its callers are. The frame alone may be that of a helper which serves many programs."""
    places: list[int] = []
    while frame and len(places) < 2 * depth:
        places += id(frame.f_code), frame.f_lasti
        frame = frame.f_back
    return tuple(places)


class Visit:
    """One call of a part."""

    __slots__ = ("block", "ops_before", "outer", "part", "was_on")

    def __init__(self, block: Block, part: Part, is_new_call: bool = True) -> None:
        assert block.root and block.part
        self.block, self.part, self.outer, self.was_on = block, part, block.part, block.is_on
        self.ops_before = block.report.seconds_by_op() if is_new_call and part.trials == 1 else None
        if not is_new_call or is_capturing_graph():
            is_on = True
        else:
            if block.is_on and not part.wants_mode(True):
                _flush(block)  # Its own pending calls are yet to be credited.
            is_on = part.wants_mode(block.is_on)
            if block.is_on:
                self.outer.bonus += min(max(part.gain(), -FLUSH), FLUSH)
            if part.trials or is_on != block.is_on:
                block.root.quiet_calls = 0
            part.count(is_on)
        block.has_parts = True
        self._switch(part, is_on, calls=0)

    def end(self) -> None:
        block = self.block
        try:
            if block.is_on and not self.was_on:
                _flush(block)
        finally:
            if self.ops_before is not None:
                ops = block.report.seconds_by_op() - self.ops_before
                self.part.slowest_op = next(iter(ops.most_common(1)), None)
            self._switch(self.outer, self.was_on, calls=1)

    def _switch(self, part: Part, is_on: bool, calls: int) -> None:
        block = self.block
        block.charge_part(calls)
        block.part = part
        if is_on != block.is_on:
            block.is_on = is_on
            block.mode.follow_blocks()


def _flush(block: Block) -> None:
    queue.flush_contexts(block.contexts.values(), Flush.ASIDE)


def _watching() -> tuple[Block, Part] | None:
    """This thread's innermost block and its account, if a part may begin just now."""
    blocks = this_thread.mode.blocks
    if not blocks or (block := blocks[-1]).part is None or block.part.is_leaf or block not in hooks.users:
        return None
    # The count is off within an op's own kernel, under another mode, and in code that runs with the mode lifted.
    if block.root is None or private.mode_count() != block.is_on or torch.jit.is_tracing():
        return None
    return None if is_in_checkpoint() else (block, block.root)  # It is recomputed with the mode as at its start.


def _visit_module(module: torch.nn.Module, args: tuple, kwargs: dict[str, Any]) -> Visit | None:
    if (watching := _watching()) is None:
        return None
    (block, root), kind, needs_grad = watching, type(module), torch.is_grad_enabled()
    owner = module if private.has_state(module) else None  # One with none, such as a loss, is often made for each call.
    key = id(kind), id(owner), needs_grad, size_class((*args, *kwargs.values()))
    part = root.child(key, f"{kind.__name__}.forward", True, owner)
    if needs_grad:
        block.forward_parts |= {part}
    return Visit(block, part)


def _visit_backward(caller: FrameType, keeps_graph: bool) -> Visit | None:
    """A loss says nothing of sizes, so a backward pass is known by the forward passes before it."""
    if (watching := _watching()) is None:
        return None
    block, root = watching
    part = block.last_backward = root.child((call_site(caller, 3), block.forward_parts), "backward", True)
    if block.is_on:
        if not part.wants_mode(True):
            _flush(block)  # That may drop results too.
        block.charge_part()
    dropping, block.forward_parts = block.dropping_part, frozenset()
    if not keeps_graph:
        block.dropping_part = None
    if dropping is None:
        return Visit(block, part)
    # Dropped results are recomputed in kernels, so the two passes have one account and step aside together.
    part.trials = min(part.trials, 1)
    return Visit(block, dropping, is_new_call=False)


def _visit_range(span: record_function, caller: FrameType) -> Visit | None:
    name = span.name
    if not name.startswith((_OPTIMIZER_STEP, _DATA_LOADING)) or (watching := _watching()) is None:
        return None
    block, root = watching
    if name.startswith(_DATA_LOADING):
        return Visit(block, root.child(name, "DataLoader", True))
    key = name, call_site(caller, 3), block.last_backward
    return Visit(block, root.child(key, name.removeprefix(_OPTIMIZER_STEP)))


def _visit_closure(_: object, caller: FrameType) -> Visit | None:
    """An optimizer calls its closure, which may hold the whole training step, under `enable_grad`."""
    if (watching := _watching()) is None or not (step := watching[0].part) or not step.name.endswith(".step"):
        return None
    return Visit(watching[0], watching[1].child(step, f"the closure of {step.name}"))


def _visit_inference(_: object, caller: FrameType) -> Visit | None:
    """A function under `@torch.no_grad()`, such as `generate`. A `with` statement may stay open across a `yield`."""
    if caller.f_code is not _DECORATED_CALL or (watching := _watching()) is None or not (site := caller.f_back):
        return None
    block, root = watching
    if block.part is not root or str(site.f_globals.get("__name__")).startswith("torch."):  # One of torch's helpers.
        return None
    name = f"the no_grad function called at {os.path.basename(site.f_code.co_filename)}:{site.f_lineno}"
    return Visit(block, root.child(call_site(site, 3), name))


def _hook_module_call(_: None) -> Callable[..., Any]:
    def call(module: torch.nn.Module, /, *args: Any, **kwargs: Any) -> Any:
        visit = None if torch.compiler.is_compiling() else _visit_module(module, args, kwargs)
        if visit is None:
            return private.plain_call_of(module)(*args, **kwargs)
        try:
            return private.plain_call_of(module)(*args, **kwargs)
        finally:
            visit.end()

    return call


def _hook_backward(original: Callable[..., Any]) -> Callable[..., Any]:
    @wraps(original)
    def run_backward(*args: Any, **kwargs: Any) -> Any:
        visit = _visit_backward(sys._getframe(1), keeps_graph=any(args[2:3]))
        try:
            return original(*args, **kwargs)
        finally:
            if visit:
                visit.end()

    return run_backward


_CONTEXTS: dict[type, Callable[[Any, FrameType], Visit | None]] = {
    record_function: _visit_range,
    torch.enable_grad: _visit_closure,
    torch.no_grad: _visit_inference,
    torch.inference_mode: _visit_inference,
}
_open_contexts: dict[int, Visit] = {}  # By the context manager's `id`.


def _hook_entry(find: Callable[[Any, FrameType], Visit | None], original: Callable[..., Any]) -> Callable[..., Any]:
    @wraps(original)
    def enter(context: Any) -> Any:
        result = original(context)
        try:
            if visit := find(context, sys._getframe(1)):
                _open_contexts[id(context)] = visit
        except BaseException:  # From the flush. The `with` statement will not close a context that failed to open.
            context.__exit__(None, None, None)
            raise
        return result

    return enter


def _hook_exit(original: Callable[..., Any]) -> Callable[..., Any]:
    @wraps(original)
    def leave(context: Any, *error: Any) -> Any:
        try:
            if visit := _open_contexts.pop(id(context), None):
                visit.end()
        finally:
            original(context, *error)

    return leave


def _hook(make: Callable[[Any], Callable[..., Any]], original: Any) -> Callable[..., Any]:
    """A hook is a plain function and no `Wrapper`, since Dynamo traces through some."""
    function = make(original)
    private.skip_frames(function, with_callees=False)
    return function


hooks = Patches(
    [
        (*private.MODULE_CALL_OVERRIDE, partial(_hook, _hook_module_call)),
        (*private.BACKWARD_ENTRY, partial(_hook, _hook_backward)),
        *[(context, "__enter__", partial(_hook, partial(_hook_entry, find))) for context, find in _CONTEXTS.items()],
        *[(context, "__exit__", partial(_hook, _hook_exit)) for context in _CONTEXTS],
    ]
)
private.hide_from_dynamo(
    _visit_module, _visit_backward, _visit_range, _visit_closure, _visit_inference, Visit.end, size_class, call_site
)
