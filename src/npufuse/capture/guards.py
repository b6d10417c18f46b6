"""Wraps, while a block is open, the calls that reach tensors' memory without a dispatch."""

import functools
import sys
import threading
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from importlib import import_module
from typing import Any

import torch
from torch.optim.optimizer import register_optimizer_step_pre_hook

from npufuse import torch_private as private
from npufuse.capture import foreign
from npufuse.capture.block import open_blocks
from npufuse.capture.origin import package_of
from npufuse.capture.queue import queue
from npufuse.refusal import Flush

Wrap = Callable[[Callable[..., Any]], Callable[..., Any]]

# These take pointers to compare or to save tensors, and are done with them at once.
_BRIEF_READERS = frozenset({"torch", "safetensors", "transformers", "huggingface_hub", "accelerate", "npufuse"})
_EVERY = range(sys.maxsize)


def _reads(original: Callable[..., Any]) -> Callable[..., Any]:
    def guarded(*args: Any, **kwargs: Any) -> Any:
        if queue.buffers:
            queue.settle(args, (), Flush.HOST_READ)
        return original(*args, **kwargs)

    return guarded


def _writes(original: Callable[..., Any]) -> Callable[..., Any]:
    def guarded(*args: Any, **kwargs: Any) -> Any:
        if queue.buffers:
            queue.settle(args, _EVERY, Flush.HOST_READ)
        return original(*args, **kwargs)

    return guarded


def _exposes(original: Callable[..., Any]) -> Callable[..., Any]:
    def guarded(*args: Any, **kwargs: Any) -> Any:
        if queue.buffers:
            queue.settle(args, _EVERY, Flush.HOST_READ)
        result = original(*args, **kwargs)
        if original.__name__ != "data_ptr" or package_of(sys._getframe(1)) not in _BRIEF_READERS:
            foreign.escaped.add(private.storage_of(args[0]) if isinstance(args[0], torch.Tensor) else args[0])
        return result

    return guarded


def _flushes(reason: Flush) -> Wrap:
    def wrap(original: Callable[..., Any]) -> Callable[..., Any]:
        def guarded(*args: Any, **kwargs: Any) -> Any:
            if queue.buffers and (reason is not Flush.THREAD or open_blocks.stack):
                queue.flush_all(reason)
            return original(*args, **kwargs)

        return guarded

    return wrap


def _hides(original: Callable[..., Any]) -> Callable[..., Any]:
    def guarded(*args: Any, **kwargs: Any) -> Any:
        queue.flush_all(Flush.OPAQUE)
        with private.modes_off():
            return original(*args, **kwargs)

    return guarded


_TABLE: list[tuple[Any, str, Wrap]] = [
    (torch.Tensor, "tolist __repr__ __float__ __int__ __index__ __bool__ __complex__", _reads),
    (torch.Tensor, "apply_ map_ map2_ untyped_storage", _writes),
    (torch.Tensor, "numpy data_ptr const_data_ptr __dlpack__", _exposes),
    (torch.UntypedStorage, "resize_ __getitem__ __setitem__ _write_file _share_fd_cpu_ _share_filename_cpu_", _writes),
    (torch.UntypedStorage, "data_ptr", _exposes),
    (torch.utils._python_dispatch, "_pop_mode", _flushes(Flush.OPAQUE)),
    (torch._C._DisableTorchDispatch, "__enter__", _flushes(Flush.OPAQUE)),
    (torch._C, "_set_float32_matmul_precision _set_fp32_precision_setter _set_mkldnn_enabled", _flushes(Flush.SETTING)),
    (torch, "set_flush_denormal", _flushes(Flush.SETTING)),
    (threading.Thread, "start", _flushes(Flush.THREAD)),
    (threading.Condition, "notify", _flushes(Flush.THREAD)),
    (ThreadPoolExecutor, "submit", _flushes(Flush.THREAD)),
    (torch._C.ScriptFunction, "__call__", _hides),
    (torch._C.ScriptMethod, "__call__", _hides),
]

_undo: list[Callable[[], None]] = []


def install() -> None:
    rows = [(owner, name, wrap) for owner, names, wrap in _TABLE for name in names.split() if hasattr(owner, name)]
    if "torch_npu" in sys.modules:
        points = import_module("npufuse.backends.ascend.device").flush_points()
        rows += [(owner, name, _flushes(Flush.STREAM)) for owner, name in points]
    for owner, name, wrap in rows:
        own = vars(owner).get(name)
        setattr(owner, name, wrap(getattr(owner, name)))
        _undo.append(
            functools.partial(delattr, owner, name) if own is None else functools.partial(setattr, owner, name, own)
        )
    _undo.append(register_optimizer_step_pre_hook(foreign.trust_optimizer_state).remove)


def uninstall() -> None:
    while _undo:
        _undo.pop()()
