"""The activations that take a second operand: a learnt slope, or a gate in the other half of the input."""

import torch

from npufuse import formula as f
from npufuse.ir.expr import Array, broadcast
from npufuse.ir.trace import Trace
from npufuse.ir.view import Shape
from npufuse.lowering.infer import pointwise_strides, require, shared_float, strides_like, wrap_axis
from npufuse.lowering.registry import declare

aten = torch.ops.aten


def _layout(*operands: Array) -> tuple[Shape, Shape]:
    """The shape and the strides of a pointwise result."""
    shape = broadcast(*[operand.shape for operand in operands])
    return shape, pointwise_strides(shape, tuple((operand.shape, operand.strides) for operand in operands))


@declare(aten._prelu_kernel.default)
def prelu(trace: Trace, x: Array, slope: Array) -> Array:
    dtype = shared_float([x, slope])
    value = x.widen()
    require(broadcast(x.shape, slope.shape) == x.shape)
    return trace.result(f.where(value > 0, value, value * slope.widen()), dtype, strides_like(x))


@declare(aten._prelu_kernel_backward.default)
def prelu_backward(trace: Trace, grad: Array, x: Array, slope: Array) -> tuple[Array, Array]:
    """The slope's gradient has the input's shape. Autograd sums it."""
    dtype, (shape, strides) = shared_float([grad, x, slope]), _layout(x, slope, grad)
    g, value = grad.widen(), x.widen()
    of_input, of_slope = f.where(value > 0, g, slope.widen() * g), f.where(value > 0, 0, value * g)
    return trace.result(of_input.expand(shape), dtype, strides), trace.result(of_slope.expand(shape), dtype, strides)


def halves(x: Array, dim: int) -> tuple[Array, Array]:
    axis = wrap_axis(dim, len(x.shape))
    require(x.shape and x.shape[axis] % 2 == 0)
    half = x.shape[axis] // 2
    return x.narrow(axis, 0, half), x.narrow(axis, half, half)


@declare(aten.glu.default)
def glu(trace: Trace, x: Array, dim: int) -> Array:
    dtype, (value, gate) = shared_float([x]), halves(x, dim)
    return trace.result(value.widen() * f.sigmoid(gate.widen()), dtype, _layout(value, gate)[1])


@declare(aten.glu_backward.default, fuses_out=False)
def glu_backward(trace: Trace, grad: Array, x: Array, dim: int) -> Array:
    dtype, (value, gate) = shared_float([grad, x]), halves(x, dim)
    require(grad.shape == value.shape)
    result = trace.array(x.shape, dtype)
    of_value, of_gate = halves(result, dim)
    opening = f.sigmoid(gate.widen()).rounded(dtype)
    trace.write(of_value, opening * grad.widen())
    trace.write(of_gate, (1 - opening) * opening * value.widen() * grad.widen())
    return result
