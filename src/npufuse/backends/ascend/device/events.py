"""Runs pending calls before an event or a wait that PyTorch's C++ makes, where no Python wrapper would see it.

An event must cover every call that the program made before it. With that, a flush needs no wait of its own, and
streams depend on each other just as they do in eager.
"""

import atexit
import ctypes
from functools import cache

from npufuse.backends.ascend.device import shim, torch_npu_private
from npufuse.backends.base import BuildError

is_armed = ctypes.c_bool()  # Set when a call is captured. While it is clear, the hooks do not call Python.
_message = ctypes.create_string_buffer(4096)


def stream_event() -> None:
    """A flush point. It does nothing, but an open block wraps it with a flush."""


_unwrapped = stream_event


@ctypes.CFUNCTYPE(ctypes.c_void_p)
def _callback() -> int | None:
    """An exception cannot cross into C++, so the hook throws its message."""
    try:
        is_armed.value = stream_event is not _unwrapped
        stream_event()
    except BaseException as error:
        _message.value = f"{type(error).__name__}: {error}".encode()[: len(_message) - 1]
        return ctypes.addressof(_message)
    return None


@cache
def install() -> None:
    methods = shim.addresses_of(torch_npu_private.ordering_methods())
    owner = torch_npu_private.device_guard_address()
    if not shim.library().npufuse_hook(owner, methods, len(methods), ctypes.byref(is_armed), _callback):
        raise BuildError("this torch_npu does not record events where npufuse can see them")
    atexit.register(setattr, is_armed, "value", False)
