"""`fusion(module)`: a second handle on the same module, whose calls run in a block."""

import copy
from functools import wraps
from typing import Any

import torch

from npufuse.api.decorator import Reentrant, Runner
from npufuse.report import Report
from npufuse.torch_private import hide_from_dynamo


def fuse_module(module: torch.nn.Module, block: Reentrant) -> Any:
    """An instance of a subclass, which shares the module's `__dict__`. The module itself still runs unfused.

    A wrapper would put a prefix on every parameter's name, fail `isinstance`, and hand methods such as `generate` the
    unfused module as `self`.
    """
    base: Any = type(module)
    runner = Runner(block)

    def call(self: Any, /, *args: Any, **kwargs: Any) -> Any:
        return runner.call(base.__call__, self, *args, **kwargs)

    @wraps(base.__init__)
    def init(self: Any, /, *args: Any, **kwargs: Any) -> None:
        """A module made from the handle's class, as a slice of a `Sequential` is, is no handle on this one."""
        object.__setattr__(self, "__class__", base)
        base.__init__(self, *args, **kwargs)

    hide_from_dynamo(call, with_callees=False)
    members = {
        "__call__": call,
        "__init__": init,
        "__deepcopy__": lambda self, memo: fuse_module(copy.deepcopy(module, memo), block),
        "__reduce_ex__": lambda self, protocol: (fuse_module, (module, block)),
        "__module__": base.__module__,  # Libraries look a model's class up by its module and name.
        "__doc__": base.__doc__,
        "cls_to_become": None,  # A lazy module would otherwise change its class at the first call.
    }
    if not hasattr(module, "report") or isinstance(module.report, Report):  # Its own attribute must not be hidden.
        members["report"] = runner.total
    fused = object.__new__(type(base)(base.__name__, (base,), members))
    object.__setattr__(fused, "__dict__", vars(module))
    return fused
