"""torch_npu's own ops. They exist only once torch_npu is imported, so they are declared on request."""

import functools

import torch

from npufuse.ir.expr import Array
from npufuse.ir.prims import EVERY_DTYPE
from npufuse.ir.trace import Trace
from npufuse.lowering import registry
from npufuse.lowering.infer import from_torch, strides_like
from npufuse.ops.named import lower_swiglu


@functools.cache
def declare() -> None:
    """Call this only after torch_npu has been imported."""
    npu = torch.ops.npu
    registry.declare(npu.npu_swiglu.default)(lower_swiglu)
    casts = npu._npu_dtype_cast.default, npu._npu_dtype_cast_backward.default
    registry.declare(*casts, dtypes=EVERY_DTYPE, is_pointwise=True)(dtype_cast)


def dtype_cast(trace: Trace, x: Array, dtype: torch.dtype) -> Array:
    """A cast gives a contiguous tensor, and a cast to the same dtype is a clone."""
    target = from_torch(dtype)
    return trace.result(x, target, strides_like(x) if target is x.dtype else None)
