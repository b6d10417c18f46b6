"""torch_npu's own ops. They exist only once torch_npu is imported, so they are declared on request.

As in the vendor's kernels, each computes in float32 and rounds its results once.
"""

import functools
from collections.abc import Sequence

import torch

from npufuse import formula as f
from npufuse.ir.expr import Array, Scalar, Value, broadcast, number
from npufuse.ir.prims import EVERY_DTYPE, F32
from npufuse.ir.trace import Trace
from npufuse.lowering import registry
from npufuse.lowering.infer import from_torch, require, shared_float, strides_like
from npufuse.ops.gated import halves
from npufuse.ops.matmul import matmul, stacked
from npufuse.ops.named import lower_swiglu
from npufuse.ops.norm import parameter_dtype
from npufuse.refusal import Refusal

MAX_ROTARY_WIDTH = 895  # The vendor's kernel rejects more.


@functools.cache
def declare() -> None:
    """Call this only after torch_npu has been imported."""
    npu = torch.ops.npu
    casts = npu._npu_dtype_cast.default, npu._npu_dtype_cast_backward.default
    registry.declare(*casts, dtypes=EVERY_DTYPE, is_pointwise=True)(dtype_cast)
    registry.declare(torch.ops.aten.matmul_backward.default, is_vendor=True)(matmul_backward)
    registry.declare(npu.npu_swiglu.default)(lower_swiglu)
    # The vendor has fused these already, so by default they are taken only to join the call that makes their operand.
    for op, lower in (
        (npu.npu_swiglu_backward, swiglu_backward),
        (npu.npu_rms_norm, rms_norm),
        (npu.npu_rms_norm_backward, rms_norm_backward),
        (npu.npu_rotary_mul, rotary),
        (npu.npu_rotary_mul_backward, rotary_backward),
    ):
        registry.declare(op.default, sweeps=lambda *_: True)(lower)


def dtype_cast(trace: Trace, x: Array, dtype: torch.dtype) -> Array:
    """A cast gives a contiguous tensor, and a cast to the same dtype is a clone."""
    target = from_torch(dtype)
    return trace.result(x, target, strides_like(x) if target is x.dtype else None)


def matmul_backward(
    trace: Trace, grad: Array, left: Array, right: Array, wanted: Sequence[bool]
) -> tuple[Array | None, Array | None]:
    """Only an NPU calls this, where `matmul` is one op. As two products of the graph, it forces no flush."""
    is_linear = len(right.shape) == 2
    require(len(left.shape) >= 2 and (is_linear or left.shape[:-2] == right.shape[:-2]), Refusal.MATRIX_SHAPE)
    require(len(right.shape) >= 2 and grad.shape == (*left.shape[:-1], right.shape[-1]) and any(wanted))
    of_left = matmul(trace, grad, _transposed(right)) if wanted[0] else None
    if wanted[1] and is_linear:
        left, grad = _as_matrix(trace, left), _as_matrix(trace, grad)
    return of_left, matmul(trace, _transposed(left), grad) if wanted[1] else None


def _transposed(x: Array) -> Array:
    shape, strides = ((*each[:-2], each[-1], each[-2]) for each in (x.shape, x.strides))
    return Array(x.view._replace(shape=shape, strides=strides))


def _as_matrix(trace: Trace, x: Array) -> Array:
    """Its rows in one matrix, copied if they are not evenly spaced."""
    view = stacked(x.view)
    return Array(view) if view else _as_matrix(trace, trace.write(trace.array(x.shape, x.dtype), x))


def swiglu_backward(trace: Trace, grad: Array, x: Array, dim: int) -> Array:
    dtype, (gate, value) = shared_float([grad, x]), halves(x, dim)
    require(grad.shape == gate.shape)
    result, g, a = trace.array(x.shape, dtype), grad.widen(), gate.widen()
    of_gate, of_value = halves(result, dim)
    opening = f.sigmoid(a)
    trace.write(of_gate, (opening * (1 - opening) * a + opening) * g * value.widen())
    trace.write(of_value, opening * a * g)
    return result


def _normalised_axes(x: Array, weight: Array) -> range:
    parameter_dtype(x, [weight])
    start = len(x.shape) - len(weight.shape)
    require(weight.shape and start >= 0 and x.shape[start:] == weight.shape)
    return range(start, len(x.shape))


def rms_norm(trace: Trace, x: Array, weight: Array, eps: Scalar) -> tuple[Array, Array]:
    """Also gives each row's inverse root mean square, for the backward."""
    axes, value = _normalised_axes(x, weight), x.widen()
    scale = 1 / f.sqrt(trace.mean(value * value, axes) + number(eps, F32))
    return trace.result(value * scale * weight.widen(), x.dtype), trace.result(scale, F32)


def rms_norm_backward(trace: Trace, grad: Array, x: Array, weight: Array, scale: Array) -> tuple[Array, Array]:
    """The weight's gradient is always float32."""
    axes = _normalised_axes(x, weight)
    require(grad.dtype is x.dtype and scale.dtype is F32, Refusal.DTYPE)
    require(grad.shape == x.shape and scale.shape == x.shape[: axes.start] + (1,) * len(axes))
    normal, weighted = x.widen() * scale, grad.widen() * weight.widen()
    of_input = trace.result((weighted - normal * trace.mean(weighted * normal, axes)) * scale, x.dtype)
    of_weight = trace.array(weight.shape, F32)
    sums = trace.sum(grad.widen() * normal, range(axes.start))
    trace.write(of_weight.reshape(sums.shape), sums)
    return of_input, of_weight


def _rotary_halves(x: Array, operands: list[Array], mode: str) -> list[list[Value]]:
    """The two halves of each operand, after a cast to the dtype of `x`. The last two operands are the tables."""
    cos, sin = operands[-2:]
    require(mode == "half", Refusal.DEVICE_MEANING)  # Interleaved pairs have no dense axis.
    require(all(each.dtype.is_float for each in (x, *operands)), Refusal.DTYPE)
    require(len(x.shape) == len(cos.shape) == 4 and cos.shape == sin.shape and broadcast(cos.shape, x.shape) == x.shape)
    require(x.shape[-1] == cos.shape[-1] <= MAX_ROTARY_WIDTH)
    return [[half.to(x.dtype).widen() for half in halves(each, -1)] for each in operands]


def _joined(trace: Trace, like: Array, x: Array, first: Value, second: Value) -> Array:
    """A tensor with the shape of `like` and the dtype of `x`. Each half is summed to its size."""
    result = trace.array(like.shape, x.dtype)
    for target, value in zip(halves(result, -1), (first, second), strict=True):
        axes = [axis for axis, size in enumerate(value.shape) if size != target.shape[axis]]
        trace.write(target, trace.sum(value, axes) if axes else value)
    return result


def rotary(trace: Trace, x: Array, cos: Array, sin: Array, mode: str, rotate: Array | None = None) -> Array:
    require(rotate is None, Refusal.DEVICE_MEANING)
    (x1, x2), (cos1, cos2), (sin1, sin2) = _rotary_halves(x, [x, cos, sin], mode)
    return _joined(trace, x, x, x1 * cos1 - x2 * sin1, x2 * cos2 + x1 * sin2)


def rotary_backward(trace: Trace, grad: Array, x: Array, cos: Array, sin: Array, mode: str) -> tuple[Array, ...]:
    """The tables' gradients are seldom wanted. Autograd then drops them, and they are never computed."""
    require(grad.shape == x.shape)
    (g1, g2), (x1, x2), (cos1, cos2), (sin1, sin2) = _rotary_halves(x, [grad, x, cos, sin], mode)
    return (
        _joined(trace, x, x, g1 * cos1 + g2 * sin2, g2 * cos2 - g1 * sin1),
        _joined(trace, cos, x, g1 * x1, g2 * x2),
        _joined(trace, sin, x, -(g1 * x2), g2 * x1),
    )
