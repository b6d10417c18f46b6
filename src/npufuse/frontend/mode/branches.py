"""Runs with the mode off those composite ops whose kernels give other results under any mode.

Such a kernel runs before a mode is asked, so a kernel of ours is registered in front of it. That also catches C++
callers. It stays for good, since removing a kernel is not safe while other threads run. A plain call never reaches it.
"""

from collections.abc import Callable
from functools import cache
from time import perf_counter
from typing import Any

import torch

from npufuse import torch_private as private
from npufuse.frontend.mode.mode import FusionMode
from npufuse.lowering.registry import overloads
from npufuse.refusal import Refusal
from npufuse.runtime.source_line import user_line
from npufuse.torch_private import wrapped


def _adds_another_dtype(x: torch.Tensor, weight: torch.Tensor, bias: torch.Tensor | None = None) -> bool:
    """Under a mode, `linear` adds its bias out of place, which promotes."""
    return bias is not None and bias.dtype is not weight.dtype


def _always(*_: object, **__: object) -> bool:
    return True


# Each takes a slower branch, or one with other strides or fewer checks. The kernel inside `pinverse` could not tell
# that autocast is off for it.
_ALWAYS = """
    max_pool1d quantile nanquantile pinverse linalg_eigvals linalg_eigvalsh linalg_svdvals linalg_matrix_rank
"""


def _kernel_for(op: private.OpOverload, differs: Callable[..., bool]) -> Callable[..., Any]:
    original: Any = torch.library.get_kernel(op, wrapped.KEY_OF_MODES)
    call, label = private.kernel_of(op), str(op)

    def kernel(keys: Any, /, *args: Any, **kwargs: Any) -> Any:
        with private.functions_unseen():
            modes = differs(*args) and [mode for mode in private.active_modes() if isinstance(mode, FusionMode)]
            if not modes:
                return original.call_boxed(keys, *args, **kwargs)
            start = perf_counter()
            with private.lifted_modes():
                result = call(*args, **kwargs)
        if block := modes[-1].block:
            block.report.ops_eager += 1
            line = user_line() if block.tracks_lines else None
            block.report.charge((label, Refusal.UNSUPPORTED_OP, line), perf_counter() - start)
        return result

    private.hide_from_dynamo(kernel)
    return kernel


@cache  # It also keeps the library alive, and with that its kernels.
def register() -> torch.library.Library:
    library = torch.library.Library("aten", "IMPL")
    tests = {op: _always for name in _ALWAYS.split() for op in overloads("aten", name)}
    for op, differs in (tests | {torch.ops.aten.linear.default: _adds_another_dtype}).items():
        if private.has_kernel(op, "CompositeImplicitAutograd"):
            library.impl(op, _kernel_for(op, differs), wrapped.KEY_OF_MODES, with_keyset=True)
    return library
