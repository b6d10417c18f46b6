"""Guards, while a block is open, the calls that reach tensors' memory without a dispatch.

Each rule takes a function and returns it guarded. One table says which functions get which rule.
"""

import sys
import threading
from collections.abc import Collection
from functools import partial, reduce
from importlib import import_module
from types import FrameType
from typing import Any

import torch

from npufuse import forks
from npufuse import torch_private as private
from npufuse.backends.devices import ACCELERATORS
from npufuse.capture import foreign, waiting
from npufuse.capture.mode import this_thread
from npufuse.capture.queue import queue
from npufuse.engine import builds
from npufuse.engine.source_line import package_of
from npufuse.guards import patches
from npufuse.guards.patches import Function, Patch, Rule
from npufuse.refusal import Flush

# These take pointers to compare or to save tensors, and are done with them before any other op runs.
_BRIEF_READERS = frozenset({"torch", "safetensors", "transformers", "huggingface_hub", "accelerate", "npufuse"})
_GO_BETWEENS = frozenset({patches.__name__, torch.storage.__name__})
_EVERY = range(sys.maxsize)


def _touches(written: Collection[int], original: Function) -> Function:
    """It reads its arguments' memory, and may write that of those at the positions `written`."""

    def guarded(*args: Any, **kwargs: Any) -> Any:
        if queue.buffers and not builds.on_worker():
            with private.functions_unseen():
                queue.settle((*args, *kwargs.values()), written, Flush.HOST_READ)
        return original(*args, **kwargs)

    return guarded


_reads, _writes = partial(_touches, ()), partial(_touches, _EVERY)


def _makes_array(original: Function) -> Function:
    settled = _writes(original)

    def guarded(tensor: torch.Tensor, /, *args: Any, **kwargs: Any) -> Any:
        array = settled(tensor, *args, **kwargs)
        foreign.note_array(tensor)
        return array

    return guarded


def _gives_pointer(original: Function) -> Function:
    settled = _writes(original)

    def guarded(holder: Any, /, *args: Any, **kwargs: Any) -> Any:
        pointer = settled(holder, *args, **kwargs)
        caller: FrameType | None = sys._getframe().f_back
        while caller and caller.f_globals.get("__name__") in _GO_BETWEENS:
            caller = caller.f_back
        if not caller or package_of(caller) not in _BRIEF_READERS:
            foreign.note_escape(holder)
        return pointer

    return guarded


def _exports(original: Function) -> Function:
    hidden = _opaque(original)  # It may make a copy, and export that.

    def guarded(*args: Any, **kwargs: Any) -> Any:
        capsule = hidden(*args, **kwargs)
        if args and not kwargs.get("copy"):
            foreign.note_escape(args[0])
        return capsule

    return guarded


def _slices(original: Function) -> Function:
    """A storage's slice is a second storage on the same memory. Those of a mapped file are how weights are loaded."""
    settled = _reads(original)

    def guarded(storage: torch.UntypedStorage, index: Any) -> Any:
        item = settled(storage, index)
        if isinstance(index, slice) and not (storage.device.type == "cpu" and storage.is_shared()):
            foreign.note_escape(storage)
            foreign.note_escape(item)
        return item

    return guarded


def _flushes(reason: Flush, original: Function) -> Function:
    def guarded(*args: Any, **kwargs: Any) -> Any:
        queue.flush_all(reason)
        return original(*args, **kwargs)

    return guarded


def _opaque(original: Function) -> Function:
    """It touches any memory, even that of the results of its own ops, so those must not be deferred either."""

    def guarded(*args: Any, **kwargs: Any) -> Any:
        queue.flush_all(Flush.OPAQUE)
        with private.lifted_modes():
            return original(*args, **kwargs)

    return guarded


def _hands_over(original: Function) -> Function:
    """Only a thread with calls of its own flushes: any other may hold a lock of its caller's that a flush needs."""

    def guarded(*args: Any, **kwargs: Any) -> Any:
        mode = this_thread.mode
        if mode.has_dispatched and not waiting.is_flushing():  # A flush hands its builds to workers.
            queue.flush_all(Flush.THREAD)
            mode.has_dispatched = False
        return original(*args, **kwargs)

    return guarded


def _imports(original: Function) -> Function:
    def guarded(loader: Any, module: Any) -> None:
        original(loader, module)
        if (name := getattr(module, "__name__", None)) in _awaited:
            _installation.extend(name)

    return guarded


_setting = partial(_flushes, Flush.SETTING)

# Each row is a rule, a module or a class in it, and names there. A name that this torch lacks is passed over.
_TABLE: list[tuple[Rule, str, str]] = [
    (_reads, "torch:Tensor", "tolist item __repr__ __float__ __int__ __index__ __bool__ __complex__"),
    (_reads, "torch:", "set_rng_state"),
    (_reads, "torch.random:", "set_rng_state"),
    (_writes, "torch:Tensor", "untyped_storage"),
    (_writes, "torch:UntypedStorage", f"resize_ {private.STORAGE_ACCESSES}"),
    (_makes_array, "torch:Tensor", "numpy"),
    (_gives_pointer, "torch:Tensor", "data_ptr const_data_ptr"),
    (_gives_pointer, "torch:UntypedStorage", "data_ptr"),
    (_slices, "torch:UntypedStorage", "__getitem__"),
    (_exports, "torch:Tensor", "__dlpack__"),
    (_exports, "torch:", "to_dlpack"),
    (_exports, "torch.utils.dlpack:", "to_dlpack"),
    (_opaque, "torch:Tensor", "apply_ map_ map2_"),
    (_opaque, "torch:ScriptFunction", "__call__ save save_to_buffer"),
    (_opaque, "torch.onnx:", "export"),
    *((_opaque, *row) for row in private.OPAQUE_CALLS),
    *((partial(_flushes, Flush.OPAQUE), *row) for row in private.FLUSHING_CALLS),
    *((_setting, *row) for row in private.NUMERIC_SETTINGS),
    (_setting, "torch:", "set_flush_denormal"),
    (_setting, "torch.backends:ContextProp", "__set__"),
    (_hands_over, "threading:Thread", "start"),
    (_hands_over, "threading:Condition", "__enter__ notify"),  # Queues, events, futures, semaphores and barriers.
    (_hands_over, "concurrent.futures.thread:ThreadPoolExecutor", "submit"),
    (_hands_over, "multiprocessing.pool:Pool", "apply_async map map_async starmap starmap_async imap imap_unordered"),
    (_hands_over, "asyncio.base_events:BaseEventLoop", "call_soon_threadsafe"),
    (_imports, "importlib.machinery:SourceFileLoader", "exec_module"),
]

_ACCELERATORS = {accelerator.package: accelerator for accelerator in ACCELERATORS.values()}
# A module is never imported just to be guarded: its rows wait until the program imports it.
_awaited = {*_ACCELERATORS, *(path.partition(":")[0] for _, path, _ in _TABLE)}


def _patches_in(module: str) -> list[Patch]:
    if sys.modules.get(module) is None:  # That is how a program forbids an import.
        return []
    imported = import_module(module)  # It waits if another thread is still running the module's body.
    if module in _ACCELERATORS:
        points = _ACCELERATORS[module].driver.flush_points()
        return [Patch(owner, name, partial(_flushes, Flush.STREAM)) for owner, name in points]
    found = []
    for rule, path, names in _TABLE:
        home, _, inner = path.partition(":")
        if home == module:
            owner = reduce(getattr, inner.split(), imported)
            found += [Patch(owner, name, rule) for name in names.split() if hasattr(owner, name)]
    return found


class _Installation:
    """The guards are in place while any thread has an open block."""

    def __init__(self) -> None:
        self.lock = forks.unlocked_in_child(threading.RLock())
        self.patches: list[Patch] = []
        self.users = 0

    def extend(self, module: str) -> None:
        added = _patches_in(module)  # It may wait for an import, so it is called without the lock.
        with self.lock:
            if module in _awaited:
                _awaited.remove(module)
                self.patches += added
                if self.users:
                    patches.apply(added)


_installation = _Installation()


def install() -> None:
    for module in sys.modules.keys() & _awaited:
        _installation.extend(module)
    with _installation.lock:
        if not _installation.users:
            patches.apply(_installation.patches)
        _installation.users += 1


def uninstall() -> None:
    with _installation.lock:
        _installation.users -= 1
        if not _installation.users:
            patches.revert(_installation.patches)
            foreign.forget_block()


@forks.reset_in_child
def _uninstall_in_child() -> None:
    _installation.users = 1
    uninstall()
