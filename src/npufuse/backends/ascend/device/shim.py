"""The native code between npufuse and torch_npu. It is built at first use, from the headers in native/."""

import ctypes
from ctypes import c_bool, c_char_p, c_int, c_size_t, c_uint32, c_void_p
from functools import cache
from pathlib import Path

from npufuse.backends.ascend.device import acl, torch_npu_private
from npufuse.backends.compiler import HostCompiler

_FLAGS = ("-std=c++17", "-O1", "-D_GLIBCXX_USE_CXX11_ABI=1")  # That is torch's `std::string`.
_COMPILER = HostCompiler("CXX", "c++", _FLAGS, Path(__file__).with_name("native"))
_ACL_FUNCTIONS = ("aclrtLaunchKernelWithHostArgs", "aclmdlRICaptureGetInfo", "aclrtStreamQuery")
_SIGNATURES = {
    "npufuse_new_kernel": (c_void_p, (c_void_p, c_char_p, c_int, c_int)),
    "npufuse_launch": (c_char_p, (c_void_p, c_uint32, c_char_p, c_size_t, c_uint32)),
    "npufuse_release": (c_bool, (c_void_p,)),
    "npufuse_hook": (c_bool, (c_void_p, c_void_p, c_int, c_void_p, c_void_p)),
}


@cache
def library() -> ctypes.CDLL:
    """Raises `BuildError` if it is not in the cache and cannot be built."""
    shim, _ = _COMPILER.library('#include "events.h"\n#include "task_queue.h"\n', ".cpp")
    for name, (result, parameters) in _SIGNATURES.items():
        function = getattr(shim, name)
        function.restype, function.argtypes = result, parameters
    functions = [*torch_npu_private.queue_functions(), *(getattr(acl.runtime(), name) for name in _ACL_FUNCTIONS)]
    shim.npufuse_connect(addresses_of(functions))
    return shim


def addresses_of(functions: list[object]) -> ctypes.Array[c_void_p]:
    return (c_void_p * len(functions))(*(ctypes.cast(each, c_void_p) for each in functions))  # type: ignore[arg-type]
