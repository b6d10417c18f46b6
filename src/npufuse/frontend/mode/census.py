"""A mode that runs every op eagerly, and adds up the time of those that have a formula."""

from collections.abc import Callable
from functools import cache
from time import perf_counter
from typing import Any

from npufuse import torch_private as private
from npufuse.lowering import foreach, registry


@cache
def _is_fusable(op: Any) -> bool:
    if not isinstance(op, private.OpOverload):
        return False
    form = registry.find(op)
    return not form.declaration.is_vendor if form else foreach.find(op) is not None


class Census(private.LightMode):
    def __init__(self, synchronize: Callable[[], None]) -> None:
        super().__init__()
        self._synchronize = synchronize
        self.fusable_seconds = 0.0
        self.overhead_seconds = 0.0  # What the counting itself took.

    def __torch_dispatch__(self, func: Any, types: Any, args: tuple = (), kwargs: Any = None) -> Any:
        entered = perf_counter()
        is_fusable = _is_fusable(func)
        start = perf_counter()
        result = func(*args, **kwargs or {})
        self._synchronize()
        self.fusable_seconds += is_fusable * (perf_counter() - start)
        self.overhead_seconds += start - entered
        return result


private.hide_from_dynamo(Census.__torch_dispatch__)
