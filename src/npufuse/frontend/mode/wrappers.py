"""The few functions of torch that are wrapped while a block is open, each for what the storage guard cannot know."""

import sys
from functools import cache, partial
from typing import Any

import torch
from torch.overrides import has_torch_function
from torch.utils import dlpack

from npufuse import torch_private as private
from npufuse.backends.devices import ACCELERATORS
from npufuse.frontend.mode import foreign
from npufuse.frontend.mode.patches import Function, Patches, wrapping
from npufuse.frontend.mode.queue import queue
from npufuse.lowering.key import PLAIN
from npufuse.refusal import Flush
from npufuse.torch_private import mode_count, wrapped
from npufuse.torch_private.storages import Storage


def _keeps_no_address(original: Function) -> Function:
    """The guard takes any other direct access by the program for one that keeps the address."""

    def wrapper(*args: Any, **kwargs: Any) -> Any:
        return original(*args, **kwargs)

    return wrapper


def _reads_number(original: Function) -> Function:
    """The mode has nothing to add, and an optimizer reads one for each parameter."""

    def wrapper(*args: Any, **kwargs: Any) -> Any:
        if len(args) != 1 or kwargs or type(args[0]) not in PLAIN or mode_count() != 1 or has_torch_function(args):
            return original(*args, **kwargs)
        if queue.buffers:
            queue.settle(args, (), Flush.HOST_READ, "item")
        return private.call_past_light_mode(original, args[0])

    return wrapper


def _makes_array(original: Function) -> Function:
    def wrapper(tensor: torch.Tensor, /, *args: Any, **kwargs: Any) -> Any:
        foreign.note_array(tensor)
        array = original(tensor, *args, **kwargs)
        foreign.note_array(tensor)  # Its own `detach` may have found that there was none.
        return array

    return wrapper


def _gives_address(original: Function) -> Function:
    """Where the mode is off, the guard cannot tell this from an op's own access."""

    def wrapper(holder: Any, /, *args: Any, **kwargs: Any) -> Any:
        address = original(holder, *args, **kwargs)
        if (storage := foreign.storage_behind(holder)) is not None:
            foreign.note_address_taken(storage, sys._getframe().f_back)
        return address

    return wrapper


def _exports(original: Function) -> Function:
    def wrapper(*args: Any, **kwargs: Any) -> Any:
        with private.lifted_modes():  # It may make a copy, and export that.
            capsule = original(*args, **kwargs)
        if args and not kwargs.get("copy"):
            foreign.note_escape(foreign.storage_behind(args[0]))
        return capsule

    return wrapper


def _flushes(reason: Flush, original: Function) -> Function:
    name = getattr(original, "__name__", None)

    def wrapper(*args: Any, **kwargs: Any) -> Any:
        queue.flush_all(reason, name)
        return original(*args, **kwargs)

    return wrapper


def _needs_no_mode(original: Function) -> Function:
    def wrapper(*args: Any, **kwargs: Any) -> Any:
        if not mode_count() or (args and args[0] is torch.Tensor):
            return original(*args, **kwargs)
        with private.lifted_modes():
            return original(*args, **kwargs)

    return wrapper


_changes_setting = partial(_flushes, Flush.SETTING)

wrappers = Patches(
    [
        *wrapping(_keeps_no_address, torch.Tensor, "tolist untyped_storage"),
        *wrapping(_reads_number, torch.Tensor, "item"),
        *wrapping(_makes_array, torch.Tensor, "numpy"),
        *wrapping(_gives_address, torch.Tensor, "data_ptr const_data_ptr"),
        *wrapping(_gives_address, Storage, "data_ptr"),
        *wrapping(_exports, torch.Tensor, "__dlpack__"),
        *wrapping(_exports, torch, "to_dlpack"),
        *wrapping(_exports, dlpack, "to_dlpack"),
        # Torch refuses a subclass's constructor and `jit.trace` under any mode.
        *wrapping(_needs_no_mode, torch.Tensor, "__new__"),
        *[each for row in wrapped.TRACERS for each in wrapping(_needs_no_mode, *row)],
        # A pending call must not see these change.
        *wrapping(_changes_setting, *wrapped.NUMERIC_SETTINGS),
        *wrapping(_changes_setting, torch, "set_flush_denormal"),
        *wrapping(_changes_setting, torch.backends.ContextProp, "__set__"),
    ]
)


def wrap_accelerators() -> None:
    """Adds the functions of the accelerators' packages that the program has imported."""
    for device_type, accelerator in ACCELERATORS.items():
        if sys.modules.get(accelerator.package) is not None:
            _wrap_accelerator(device_type)


@cache
def _wrap_accelerator(device_type: str) -> None:
    for owner, name in ACCELERATORS[device_type].driver.flush_points():
        wrappers.extend(wrapping(partial(_flushes, Flush.STREAM), owner, name))
