"""Tells where the parts of a program begin and end, and switches the mode there.

The hooks stand in torch's own functions while a block needs them. Each wraps a whole call, so the mode changes in step
with scopes such as `inference_mode`, which put back the dispatcher's state as they found it.
"""

import sys
from collections.abc import Callable, Hashable, Iterable
from functools import partial, wraps
from time import perf_counter
from types import FrameType
from typing import Any
from weakref import ref

import torch
from torch.autograd.profiler import record_function

from npufuse import torch_private as private
from npufuse.backends.devices import is_capturing_graph
from npufuse.frontend.mode.block import Block
from npufuse.frontend.mode.mode import this_thread
from npufuse.frontend.mode.parts import CUT, Part
from npufuse.frontend.mode.patches import Patches
from npufuse.frontend.mode.queue import queue
from npufuse.lowering.key import PLAIN
from npufuse.refusal import Aside, Flush
from npufuse.torch_private.checkpoints import is_in_checkpoint

SITE_DEPTH = 6
BACKWARD_DEPTH = 3  # Up to the caller of `Tensor.backward`. The block around it tells the rest.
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


def call_site(frame: FrameType | None, depth: int = SITE_DEPTH) -> Hashable:
    """Where a frame and its callers are. The frame alone may be that of a helper which serves many programs."""
    places: list[int] = []
    while frame and len(places) < 2 * depth:
        places += id(frame.f_code), frame.f_lasti
        frame = frame.f_back
    return tuple(places)


class Visit:
    """One call of a part. It keeps the state that the block returns to."""

    __slots__ = ("block", "inner_seconds", "outer", "part", "start", "was_on")

    def __init__(self, block: Block, part: Part | None, is_on: bool) -> None:
        if block.is_on and not is_on:
            queue.flush_contexts(block.contexts.values(), Flush.ASIDE)  # First, as it may raise.
        self.block, self.part, self.outer, self.was_on = block, part, block.part, block.is_on
        self._switch(None if part is None or (part.is_idle and not part.hides_sizes) else part, is_on)
        self.start, self.inner_seconds = perf_counter(), block.inner_seconds

    def end(self) -> None:
        block, part = self.block, self.part
        if part and not block.is_on:
            if block.part:  # Its children report their own time.
                block.report_aside(f"{part.name}, outside its parts", Aside.SMALL_OPS, 0.0, 0.0)
            else:
                inner_seconds = block.inner_seconds - self.inner_seconds
                block.report_aside(part.name, Aside.SMALL_OPS, perf_counter() - self.start, inner_seconds)
        try:
            if block.is_on and not self.was_on:
                queue.flush_contexts(block.contexts.values(), Flush.ASIDE)
        finally:
            self._switch(self.outer, self.was_on)

    def _switch(self, part: Part | None, is_on: bool) -> None:
        block = self.block
        block.enter_part(part)
        if is_on != block.is_on:
            block.is_on = is_on
            block.mode.follow_blocks()


def _watching_block() -> Block | None:
    """This thread's innermost block, if it tells parts apart just now."""
    blocks = this_thread.mode.blocks
    if not blocks or (block := blocks[-1]).part is None:
        return None
    # The count is off within an op's own kernel, under another mode, and in code that runs with the mode lifted.
    if private.mode_count() != block.is_on or torch.jit.is_tracing():
        return None
    return None if is_in_checkpoint() else block  # A checkpoint is recomputed with the mode as it was at its start.


def _find(block: Block, key: Hashable, name: str, owner: object = None) -> Part:
    outer = block.part
    assert outer is not None
    part = outer.children.get(key)
    if part is None or (owner is not None and part.owner() is not owner):
        part = outer.child(key, name)
        part.owner = None if owner is None else ref(owner)
        if not block.may_fuse:  # Nothing can fuse in this call of an idle block, so its next one is a trial.
            outer.wait = 0
    return part


def _visit(block: Block, part: Part) -> Visit | None:
    """None if the part's ops are to count as those of the part around it."""
    if not block.may_fuse:
        return Visit(block, None, False)
    if is_capturing_graph():
        return Visit(block, None, True)
    if part.wait and queue.graph.calls and block.is_on and part.advantage > -CUT:
        return None
    part.visits += block.is_on
    return Visit(block, part, part.begin())


def _visit_module(module: torch.nn.Module, args: tuple, kwargs: dict[str, Any]) -> Visit | None:
    block = _watching_block()
    if block is None or block.part is None:
        return None
    is_outermost, has_children = block.part is block.root or block.part.hides_sizes, private.has_submodules(module)
    if not (is_outermost or has_children):
        return None
    # A module with no state, such as a loss, is often made anew for each call.
    owner = module if has_children or private.has_parameters(module) else None
    kind, needs_grad = type(module), torch.is_grad_enabled()
    key = id(kind), id(owner), needs_grad, size_class((*args, *kwargs.values()))
    part = _find(block, key, f"{kind.__name__}.forward", owner)
    if is_outermost and needs_grad:
        block.forward_parts.add(part)
    return _visit(block, part)


def _visit_backward(caller: FrameType) -> Visit | None:
    """A loss says nothing of sizes, so a backward pass is known by the forward passes before it."""
    block = _watching_block()
    if block is None:
        return None
    key = call_site(caller, BACKWARD_DEPTH), frozenset(block.forward_parts)
    block.forward_parts.clear()
    return _visit(block, _find(block, key, "backward"))


def _visit_range(span: record_function, caller: FrameType) -> Visit | None:
    name = span.name
    if not name.startswith((_OPTIMIZER_STEP, _DATA_LOADING)) or (block := _watching_block()) is None:
        return None
    if name.startswith(_DATA_LOADING):
        return _visit(block, _find(block, name, "DataLoader"))
    optimizer = caller.f_locals.get("self")  # The range does not say whose step it is.
    return _visit(block, _find(block, id(optimizer), name.removeprefix(_OPTIMIZER_STEP), optimizer))


def _visit_inference(_: object, caller: FrameType) -> Visit | None:
    """A function under `@torch.no_grad()`, such as `generate`. A `with` statement may stay open across a `yield`."""
    if caller.f_code is not _DECORATED_CALL or (block := _watching_block()) is None or block.part is not block.root:
        return None
    function, args = private.decorated_call_in(caller)
    if str(getattr(function, "__module__", None)).startswith("torch."):  # A helper, such as one that sorts gradients.
        return None
    part = _find(block, (id(function), size_class(args)), getattr(function, "__qualname__", "a function"))
    part.hides_sizes = True
    return _visit(block, part)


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
        visit = _visit_backward(sys._getframe(1))
        try:
            return original(*args, **kwargs)
        finally:
            if visit:
                visit.end()

    return run_backward


_CONTEXTS: dict[type, Callable[[Any, FrameType], Visit | None]] = {
    record_function: _visit_range,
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
    _visit_module, _visit_backward, _visit_range, _visit_inference, Visit.end, size_class, call_site
)
