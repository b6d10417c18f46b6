"""The ops that reach the mode only on an NPU: torch_npu's own, and composites for which it has a kernel."""

import functools
import math

import torch

from npufuse.ir.expr import Array, Value
from npufuse.ir.prims import EVERY_DTYPE
from npufuse.ir.trace import Trace
from npufuse.ops import registry
from npufuse.ops.infer import from_torch, is_contiguous, require
from npufuse.ops.named import lower_swiglu
from npufuse.ops.norm import softmax
from npufuse.ops.pointwise import pointwise

aten = torch.ops.aten


@functools.cache
def declare() -> None:
    """Call this only after torch_npu has been imported."""
    npu = torch.ops.npu
    registry.declare(npu.npu_swiglu.default)(lower_swiglu)
    casts = npu._npu_dtype_cast.default, npu._npu_dtype_cast_backward.default
    registry.declare(*casts, dtypes=EVERY_DTYPE, is_pointwise=True)(dtype_cast)
    registry.declare(aten.contiguous.default, dtypes=EVERY_DTYPE, is_pointwise=True)(contiguous)
    registry.declare(aten.softmax.int)(whole_softmax)
    pointwise(aten.isfinite.default)(isfinite)


def dtype_cast(trace: Trace, x: Array, dtype: torch.dtype) -> Array:
    """Unlike `Tensor.to`, it always gives a new tensor."""
    return trace.result(x, from_torch(dtype))


def contiguous(trace: Trace, x: Array, *, memory_format: torch.memory_format | int) -> Array:
    """Only when it copies. The schema's default format arrives as the number 0."""
    require(memory_format in (0, torch.contiguous_format) and not is_contiguous(x.shape, x.strides))
    return trace.result(x, x.dtype)


def whole_softmax(trace: Trace, x: Array, dim: int, dtype: torch.dtype | None) -> Array:
    return softmax(trace, x if dtype is None else dtype_cast(trace, x, dtype), dim, False)


def isfinite(x: Value) -> Value:
    return abs(x) < math.inf
