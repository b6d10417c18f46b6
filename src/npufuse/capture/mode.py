"""The dispatch mode. Each thread with an open block has one, whatever the nesting."""

from collections.abc import Callable
from typing import Any

from npufuse import torch_private as private
from npufuse.capture.block import Block
from npufuse.capture.queue import queue
from npufuse.capture.routes import route
from npufuse.ops import registry
from npufuse.refusal import Flush, Refusal
from npufuse.torch_private import OpOverload, mode_count

# By the op's `id`, since its hash is a Python call. A route keeps its op alive.
_routes: dict[int, Callable[..., Any]] = {}
registry.on_change.append(_routes.clear)


class FusionMode(private.LightMode):
    block: Block  # The innermost open one. The autograd engine's threads get the mode, and so the block, from torch.

    def __torch_dispatch__(self, func: Any, types: Any, args: tuple = (), kwargs: Any = None) -> Any:
        run = _routes.get(id(func))
        if run is None or mode_count():
            return self._dispatch_slowly(func, args, kwargs or {})
        return run(self.block, args, kwargs or {})

    def _dispatch_slowly(self, func: Any, args: tuple, kwargs: dict[str, Any]) -> Any:
        is_op = isinstance(func, OpOverload)
        if is_op and not mode_count():
            run = _routes[id(func)] = route(func)
            return run(self.block, args, kwargs)
        # A higher-order op runs code unseen, and a mode underneath must see the op itself, not an allocation.
        queue.flush_all(Flush.OPAQUE)
        if not (is_op and func.is_view):
            self.block.report.ops_eager += 1
            self.block.report.charge((str(func), Refusal.OTHER_MODE if is_op else Refusal.UNSUPPORTED_OP, None), 0.0)
        return func(*args, **kwargs)


private.hide_from_dynamo(FusionMode.__torch_dispatch__)
