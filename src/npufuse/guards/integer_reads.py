"""Computes lengths and cut points before the composite ops that read them with no dispatch.

This guard is a kernel in the dispatcher, so it also catches C++ callers and a function that was imported before the
block. It stays for good, since removing a kernel is not safe while other threads run. A plain call never reaches it.
"""

from functools import cache
from operator import attrgetter
from typing import Any

import torch

from npufuse import torch_private as private
from npufuse.frontend.mode.queue import queue
from npufuse.guards.patches import Function
from npufuse.refusal import Flush
from npufuse.torch_private import guarded as names


def _settling_kernel(op: private.OpOverload) -> Function:
    original: Any = torch.library.get_kernel(op, names.KEY_OF_MODES)
    name = private.name_of(op)

    def kernel(keys: Any, /, *args: Any, **kwargs: Any) -> Any:
        if queue.buffers:
            with private.functions_unseen():
                integers = [arg for arg in args if isinstance(arg, torch.Tensor) and arg.dtype is torch.int64]
                queue.settle(integers, (), Flush.INDICES, name)
        return original.call_boxed(keys, *args, **kwargs)

    private.hide_from_dynamo(kernel)
    return kernel


@cache  # It also keeps the library alive, and with that its kernels.
def register() -> torch.library.Library:
    library = torch.library.Library("aten", "IMPL")
    for op in attrgetter(*names.INTEGER_READERS.split())(torch.ops.aten):
        library.impl(op, _settling_kernel(op), names.KEY_OF_MODES, with_keyset=True)
    return library
