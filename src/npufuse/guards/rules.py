"""What a guard does. Each rule takes a function and returns it guarded."""

import sys
from collections.abc import Callable, Collection
from functools import partial
from time import perf_counter
from types import FrameType
from typing import Any

import torch
from torch.overrides import has_torch_function

from npufuse import torch_private as private
from npufuse.frontend.mode import foreign
from npufuse.frontend.mode.mode import this_thread
from npufuse.frontend.mode.queue import queue
from npufuse.guards import patches
from npufuse.guards.patches import Function, Guard
from npufuse.lowering.key import PLAIN
from npufuse.refusal import Flush, Refusal
from npufuse.runtime import builds, logs
from npufuse.runtime.source_line import package_of, user_line
from npufuse.torch_private import mode_count

# These take pointers to compare or to save tensors, and are done with them before any other op runs.
_BRIEF_READERS = frozenset({"torch", "safetensors", "transformers", "huggingface_hub", "accelerate", "npufuse"})
_GO_BETWEENS = frozenset({patches.__name__, torch.storage.__name__})
_EVERY = range(sys.maxsize)


def _name_of(function: Function) -> str | None:
    return getattr(function, "__name__", None)


def _touches(written: Collection[int], original: Function) -> Function:
    """It reads its arguments' memory, and may write that of those at the positions `written`."""
    name = _name_of(original)

    def guarded(*args: Any, **kwargs: Any) -> Any:
        if queue.buffers and not builds.on_worker():
            with private.functions_unseen():
                queue.settle((*args, *kwargs.values()), written, Flush.HOST_READ, name)
        return original(*args, **kwargs)

    return guarded


reads, writes = partial(_touches, ()), partial(_touches, _EVERY)


def reads_number(original: Function) -> Function:
    """Once the number is computed the mode has nothing to add, and an optimizer reads one for each parameter."""
    name, settled = _name_of(original), reads(original)

    def guarded(*args: Any, **kwargs: Any) -> Any:
        if len(args) != 1 or kwargs or type(args[0]) not in PLAIN or mode_count() != 1 or has_torch_function(args):
            return settled(*args, **kwargs)
        if queue.buffers:
            queue.settle(args, (), Flush.HOST_READ, name)
        return private.call_past_light_mode(original, args[0])

    return guarded


def makes_array(original: Function) -> Function:
    settled = writes(original)

    def guarded(tensor: torch.Tensor, /, *args: Any, **kwargs: Any) -> Any:
        array = settled(tensor, *args, **kwargs)
        foreign.note_array(tensor)
        return array

    return guarded


def gives_pointer(original: Function) -> Function:
    settled = writes(original)

    def guarded(holder: Any, /, *args: Any, **kwargs: Any) -> Any:
        pointer = settled(holder, *args, **kwargs)
        caller: FrameType | None = sys._getframe().f_back
        while caller and caller.f_globals.get("__name__") in _GO_BETWEENS:
            caller = caller.f_back
        if not caller or package_of(caller) not in _BRIEF_READERS:
            foreign.note_escape(holder)
        return pointer

    return guarded


def exports(original: Function) -> Function:
    hidden = opaque(original)  # It may make a copy, and export that.

    def guarded(*args: Any, **kwargs: Any) -> Any:
        capsule = hidden(*args, **kwargs)
        if args and not kwargs.get("copy"):
            foreign.note_escape(args[0])
        return capsule

    return guarded


def slices(original: Function) -> Function:
    """A storage's slice is a second storage on the same memory. Those of a mapped file are how weights are loaded."""
    settled = reads(original)

    def guarded(storage: torch.UntypedStorage, index: Any) -> Any:
        item = settled(storage, index)
        if isinstance(index, slice) and not (storage.device.type == "cpu" and storage.is_shared()):
            foreign.note_escape(storage)
            foreign.note_escape(item)
        return item

    return guarded


def flushes(reason: Flush, original: Function) -> Function:
    name = _name_of(original)

    def guarded(*args: Any, **kwargs: Any) -> Any:
        queue.flush_all(reason, name)
        return original(*args, **kwargs)

    return guarded


def opaque(original: Function) -> Function:
    """It touches any memory, even that of the results of its own ops, so those must not be deferred either."""
    name = getattr(original, "__qualname__", None)

    def guarded(*args: Any, **kwargs: Any) -> Any:
        queue.flush_all(Flush.OPAQUE, name)
        if not mode_count():
            return original(*args, **kwargs)
        with private.lifted_modes():
            return original(*args, **kwargs)

    return guarded


def unseen_op(original: Function) -> Function:
    """An op that is run with the mode off: it touches memory directly, or takes a worse branch under any mode."""
    label = f"aten.{_name_of(original)}"

    def guarded(*args: Any, **kwargs: Any) -> Any:
        return run_unseen(label, original, args, kwargs)

    return guarded


def run_unseen(label: str, function: Function, args: tuple, kwargs: dict[str, Any]) -> Any:
    if not mode_count():
        return function(*args, **kwargs)
    queue.flush_all(Flush.UNFUSED_OP, label)
    start = perf_counter()
    with private.lifted_modes():
        result = function(*args, **kwargs)
    if block := this_thread.mode.block:
        block.report.ops_eager += 1
        line = user_line() if block.tracks_lines else None
        block.report.charge((label, Refusal.UNSUPPORTED_OP, line), perf_counter() - start)
    return result


def _only_if(applies: Callable[..., bool], rule: Callable[[Function], Function], original: Function) -> Function:
    ruled = rule(original)

    def guarded(*args: Any, **kwargs: Any) -> Any:
        return (ruled if applies(*args, **kwargs) else original)(*args, **kwargs)

    return guarded


def _takes_singular_values(x: Any = None, ord: Any = None, dim: Any = None, *_: Any, **others: Any) -> bool:
    if not (isinstance(ord, str | int | float) and ord in ("nuc", 2, -2)):
        return False
    x = others.get("input", x)
    return len(dim) == 2 if isinstance(dim, list | tuple) else dim is None and getattr(x, "ndim", 0) > 1


# The other norms are sums, which fuse.
unseen_if_spectral = partial(_only_if, _takes_singular_values, unseen_op)

# Torch cannot give a subclass to a tensor that a mode has already seen as a plain one.
constructs = partial(_only_if, lambda kind=None, /, *_, **__: kind is not torch.Tensor, opaque)


def looks_up_by_identity(original: Function) -> Function:
    """TorchScript knows torch's functions by their `id`, which a guard cannot share."""

    def guarded(function: Any) -> Any:
        return original(function.__wrapped__ if type(function) is Guard else function)

    return guarded


def hands_over(original: Function) -> Function:
    """Only a thread with calls of its own flushes: any other may hold a lock of its caller's that a flush needs."""

    def guarded(*args: Any, **kwargs: Any) -> Any:
        mode = this_thread.mode
        if mode.has_dispatched and not logs.this_thread.is_awaited:  # A flush hands its builds to workers.
            queue.flush_all(Flush.THREAD)
            mode.has_dispatched = False
        return original(*args, **kwargs)

    return guarded
