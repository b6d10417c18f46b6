"""The negative log likelihood, which with `log_softmax` makes cross-entropy.

Both directions compare each class with the target rather than index by it. So the forward joins the kernel that makes
the log-probabilities, and the backward, which is zero almost everywhere, joins the one that uses it.
"""

import math
from typing import Any

import torch

from npufuse import formula as f
from npufuse.ir.expr import Array, Value, const, spliced
from npufuse.ir.prims import I32, I64
from npufuse.ir.trace import Trace
from npufuse.lowering.indexing import is_at, pick
from npufuse.lowering.infer import is_contiguous, require, shared_float, strides_like
from npufuse.lowering.registry import declare
from npufuse.ops.loss import MEAN, NONE, SUM
from npufuse.ops.reduce import reduced_result
from npufuse.refusal import Refusal

aten = torch.ops.aten


class _Classes:
    """Scores whose axis 1 holds the classes, and the target of each row. A single row has only that axis."""

    def __init__(self, trace: Trace, x: Array, target: Array, weight: Array | None, ignored: int) -> None:
        self.dtype = shared_float([x, weight])
        self.axis = axis = min(1, len(x.shape) - 1)
        require(target.dtype is I64, Refusal.DTYPE)
        require(target.shape == spliced(x.shape, axis))
        require(weight is None or weight.shape == (x.shape[axis],))
        require(0 not in x.shape, Refusal.EMPTY)
        trace.check_indices(target, 0, x.shape[axis], ignored)
        label = target.reshape(spliced(x.shape, axis, 1)).to(I32)
        self.is_ignored = label == trace.size(ignored, I32)
        self.is_target = is_at(trace, f.where(self.is_ignored, -1, label), x, axis)
        vector = spliced((1,) * len(x.shape), axis, x.shape[axis])
        self.weight = None if weight is None else weight.reshape(vector).widen()

    def weighted(self, value: Value) -> Value:
        return value if self.weight is None else value * self.weight


def _forward(
    trace: Trace, x: Array, target: Array, weight: Array | None, reduction: int, ignored: int
) -> tuple[Array, Array]:
    """The loss and the sum of the targets' weights."""
    require(reduction in (NONE, MEAN, SUM))
    classes = _Classes(trace, x, target, weight, ignored)
    axis, dtype, every_axis = classes.axis, classes.dtype, range(len(x.shape))
    otherwise = f.where(classes.is_ignored, 0, const(-math.inf, dtype.wide))
    losses = pick(trace, classes.weighted(-x.widen()), classes.is_target, axis, otherwise)
    if reduction == NONE and target.shape:
        return reduced_result(trace, losses, dtype, [axis], False), trace.result(const(0, dtype.wide), dtype)

    if classes.weight is None:
        weights = (~classes.is_ignored).to(dtype.wide)
    else:
        weights = pick(trace, classes.weight, classes.is_target, axis, otherwise)
    loss, total = trace.sum(losses, every_axis), trace.sum(weights, every_axis)
    return (
        reduced_result(trace, loss / total if reduction == MEAN else loss, dtype, every_axis, False),
        reduced_result(trace, total, dtype, every_axis, False),
    )


def _backward(
    trace: Trace, grad: Array, x: Array, target: Array, weight: Array | None, reduction: int, ignored: int, total: Array
) -> Array:
    require(reduction in (NONE, MEAN, SUM) and not total.shape)
    require(grad.shape == (target.shape if reduction == NONE else ()))
    classes, dtype = _Classes(trace, x, target, weight, ignored), shared_float([grad, x, total])
    slope = -grad.reshape(classes.is_ignored.shape if grad.shape else ()).widen()
    if reduction == MEAN:
        slope = (slope / total.widen()).rounded(dtype)
    return trace.result(f.where(classes.is_target, classes.weighted(slope), 0), dtype)


def _declare(name: str, ranks: tuple[int, ...]) -> None:
    @declare(getattr(aten, f"{name}_forward").default, sweeps=lambda *_: True)
    def forward(trace: Trace, x: Array, *args: Any) -> tuple[Array, Array]:
        require(len(x.shape) in ranks)
        return _forward(trace, x, *args)

    @declare(getattr(aten, f"{name}_backward").default, fuses_out=False)
    def backward(trace: Trace, grad: Array, x: Array, *args: Any) -> Array:
        require(len(x.shape) in ranks)
        require(len(x.shape) < 4 or is_contiguous(x.shape, strides_like(x)))  # Eager raises for images in other orders.
        return _backward(trace, grad, x, *args)


_declare("nll_loss", (1, 2))
_declare("nll_loss2d", (4,))
