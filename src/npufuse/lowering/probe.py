"""Asks PyTorch's own kernel, on one element, whether a pointwise call would raise, and what dtype it gives."""

from functools import lru_cache
from typing import Any, NamedTuple

import torch

from npufuse.backends.interpreter import DTYPES, TORCH_DTYPES
from npufuse.ir.expr import Array, Scalar
from npufuse.ir.prims import DType
from npufuse.torch_private import OpOverload, plain_kernels


class _Element(NamedTuple):
    dtype: DType
    rank: int


def result_dtype(op: OpOverload, args: tuple, kwargs: dict[str, Any]) -> DType | None:
    """The dtype of the call's result, or None if eager objects to its dtypes, numbers or options."""
    return _probe(
        op, torch.get_default_dtype(), *map(_shrunk, args), **{name: _shrunk(a) for name, a in kwargs.items()}
    )


def _shrunk(arg: Any) -> Any:
    if isinstance(arg, Array):
        return _Element(arg.dtype, min(len(arg.shape), 1))
    if isinstance(arg, Scalar):
        return _Element(arg.dtype, 0) if arg.dtype else arg.sample
    return arg


@lru_cache(maxsize=4096, typed=True)
def _probe(op: OpOverload, _default_dtype: torch.dtype, /, *args: Any, **kwargs: Any) -> DType | None:
    def real(arg: Any) -> Any:
        if not isinstance(arg, _Element):
            return arg
        return torch.ones((1,) * arg.rank, dtype=TORCH_DTYPES[arg.dtype], device="cpu")

    with plain_kernels():
        try:
            return DTYPES.get(op(*map(real, args), **{name: real(arg) for name, arg in kwargs.items()}).dtype)
        except Exception:
            return None
