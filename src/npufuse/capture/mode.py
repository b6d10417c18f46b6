"""The dispatch mode. Each thread has one, which is on while the thread has an open block, whatever the nesting."""

import threading
from collections.abc import Callable
from typing import Any

from npufuse import torch_private as private
from npufuse.capture.block import Block, open_blocks
from npufuse.capture.queue import queue
from npufuse.capture.routes import route
from npufuse.lower import registry
from npufuse.refusal import Flush, Refusal
from npufuse.torch_private import OpOverload, mode_count

# By the op's `id`, since its hash is a Python call. A route keeps its op alive.
_routes: dict[int, Callable[..., Any]] = {}
registry.on_change.append(_routes.clear)


class FusionMode(private.LightMode):
    """Torch hands it on to the autograd engine's threads and to callbacks, which may run after the last block."""

    def __init__(self, blocks: list[Block]) -> None:
        super().__init__()
        self.blocks = blocks
        self.block: Block | None = None  # The innermost open one.
        self.has_dispatched = False  # Since its thread last handed work to another.

    def __torch_dispatch__(self, func: Any, types: Any, args: tuple = (), kwargs: Any = None) -> Any:
        run, block = _routes.get(id(func)), self.block
        try:
            if block is None:
                return func(*args, **(kwargs or {}))
            if run is None or mode_count():
                return _dispatch_slowly(block, func, args, kwargs or {})
            return run(block, args, kwargs or {})
        except RuntimeError:
            if not (rewrapped := private.with_numbers_as_tensors(func, args)):
                raise
        finally:
            self.has_dispatched = True
        return self.__torch_dispatch__(func, types, rewrapped, kwargs)


def _dispatch_slowly(block: Block, func: Any, args: tuple, kwargs: dict[str, Any]) -> Any:
    is_op = isinstance(func, OpOverload)
    if is_op and not mode_count():
        run = _routes[id(func)] = route(func)
        return run(block, args, kwargs)
    # A higher-order op runs code unseen, and a mode underneath must see the op itself, not an allocation.
    queue.flush_all(Flush.OPAQUE)
    if not (is_op and func.is_view):
        block.report.ops_eager += 1
        block.report.charge((str(func), Refusal.OTHER_MODE if is_op else Refusal.UNSUPPORTED_OP, None), 0.0)
    return func(*args, **kwargs)


class _ThisThread(threading.local):
    def __init__(self) -> None:
        self.mode = FusionMode(open_blocks.stack)


this_thread = _ThisThread()
private.hide_from_dynamo(FusionMode.__torch_dispatch__)
