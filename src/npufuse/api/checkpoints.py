"""Gives a checkpoint's recomputation the mode if, and only if, its forward pass had it.

`checkpoint(use_reentrant=False)` needs both to save the same tensors. But torch takes other branches under a mode, and
a sum's last bits, which can decide a top-k, depend on whether it is fused.
"""

from collections.abc import Callable
from contextlib import nullcontext
from typing import Any, NamedTuple, cast

from npufuse import torch_private as private
from npufuse.api import scope
from npufuse.frontend.mode.block import Block
from npufuse.frontend.mode.guard import guard
from npufuse.frontend.mode.mode import FusionMode, this_thread
from npufuse.frontend.mode.patches import Function, wrapping
from npufuse.frontend.mode.wrappers import wrappers
from npufuse.lowering.options import Options
from npufuse.torch_private import checkpoints


def _options_in_force() -> Options | None:
    """None if the mode is off. On a thread of the autograd engine's, it may be another thread's mode."""
    blocks = [mode.block for mode in private.active_modes() if isinstance(mode, FusionMode) and mode.block]
    return blocks[-1].options if blocks else None


class _Recomputation(NamedTuple):
    function: Callable[..., None]
    options: Options | None  # Of the forward pass.

    def __call__(self, *args: Any) -> None:
        wanted, in_force = self.options, _options_in_force()
        if wanted is in_force:
            return self.function(*args)
        block = Block(wanted or cast(Options, in_force), this_thread.mode, None, wanted is not None)
        try:
            scope.enter(block)
            with nullcontext() if wanted else private.lifted_modes():  # A block rules only its own thread's mode.
                return self.function(*args)
        finally:
            guard.retrying(scope.leave, block)


def _notes_forward(original: Function) -> Function:
    def wrapper(hooks: Any, frame: Any) -> None:
        frame.recompute_fn = _Recomputation(frame.recompute_fn, _options_in_force())
        original(hooks, frame)

    return wrapper


def _notes_recomputation(original: Function) -> Function:
    def wrapper(hooks: Any, frame_ref: Any, *args: Any) -> None:
        frame = frame_ref()
        if type(frame.recompute_fn) is not _Recomputation:  # No wrapper saw the forward pass, so no mode did.
            frame.recompute_fn = _Recomputation(frame.recompute_fn, None)
        original(hooks, frame_ref, *args)

    return wrapper


wrappers.extend(wrapping(_notes_forward, checkpoints.ForwardHooks, "__init__"))
wrappers.extend(wrapping(_notes_recomputation, checkpoints.RecomputationHooks, "__init__"))
