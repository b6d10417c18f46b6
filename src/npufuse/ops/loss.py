"""The mean squared error and its backward."""

from math import prod

import torch

from npufuse.ir.expr import Array, Value
from npufuse.ir.trace import Trace
from npufuse.lower.infer import pointwise_strides, require, shared_float
from npufuse.lower.registry import declare

aten = torch.ops.aten
NONE, MEAN, SUM = range(3)  # How torch numbers a loss's `reduction`.


def _error(x: Array, target: Array, reduction: int) -> Value:
    require(x.shape == target.shape and 0 not in x.shape and reduction in (NONE, MEAN, SUM))
    return x.widen() - target.widen()


@declare(aten.mse_loss.default)
def mse_loss(trace: Trace, x: Array, target: Array, reduction: int) -> Array:
    dtype, error = shared_float([x, target]), _error(x, target, reduction)
    if reduction == NONE:
        strides = pointwise_strides(x.shape, ((x.shape, x.strides), (x.shape, target.strides)))
        return trace.result(error * error, dtype, None if trace.conventions.contiguous_results else strides)
    result, combine = trace.array((), dtype), trace.mean if reduction == MEAN else trace.sum
    trace.write(result.reshape((1,) * len(x.shape)), combine(error * error, range(len(x.shape))))
    return result


@declare(aten.mse_loss_backward.default)
def mse_loss_backward(trace: Trace, grad: Array, x: Array, target: Array, reduction: int) -> Array:
    dtype, error = shared_float([grad, x, target]), _error(x, target, reduction)
    scale = trace.size(2 / (prod(x.shape) if reduction == MEAN else 1), dtype)
    return trace.result((scale * error * grad.widen()).expand(x.shape), dtype)
