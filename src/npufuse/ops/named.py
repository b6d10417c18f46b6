"""The ops that npufuse adds to torch. They have autograd, and outside a block they run as plain torch ops."""

from typing import Any

import torch

from npufuse.ir.expr import Array
from npufuse.ir.trace import Trace
from npufuse.lowering.infer import shared_float, strides_like
from npufuse.lowering.registry import declare
from npufuse.ops.activations import silu
from npufuse.ops.gated import halves

_library = torch.library.Library("npufuse", "FRAGMENT")
_library.define("mul_add(Tensor a, Tensor b, Tensor c) -> Tensor")
_library.define("swiglu(Tensor x, int dim=-1) -> Tensor")


def mul_add(a: torch.Tensor, b: torch.Tensor, c: torch.Tensor) -> torch.Tensor:
    """`a + b * c`, rounded once: a gated residual. `a` and `b` are [batch, rows, width], `c` is [batch, 1, width]."""
    shapes = f"a is {list(a.shape)}, b is {list(b.shape)} and c is {list(c.shape)}"
    if not a.dim() == b.dim() == c.dim() == 3:
        raise ValueError(f"mul_add needs 3-D tensors, but {shapes}")
    if not a.shape[0] == b.shape[0] == c.shape[0]:
        raise ValueError(f"mul_add needs equal batch sizes (dim 0), but {shapes}")
    if not a.shape[2] == b.shape[2] == c.shape[2]:
        raise ValueError(f"mul_add needs equal widths (dim 2), but {shapes}")
    if a.shape[1] != b.shape[1]:
        raise ValueError(f"mul_add needs equal row counts (dim 1) in a and b, but {shapes}")
    if c.shape[1] != 1:
        raise ValueError(f"mul_add needs c to have one row (dim 1), but {shapes}")
    if not (a.dtype == b.dtype == c.dtype and a.is_floating_point()):
        raise TypeError(f"mul_add needs one floating dtype, but a is {a.dtype}, b is {b.dtype} and c is {c.dtype}")
    return torch.ops.npufuse.mul_add.default(a, b, c)


def swiglu(x: torch.Tensor, dim: int = -1) -> torch.Tensor:
    """`silu(first) * second` of the two halves of `x` along `dim`, rounded once."""
    if not -x.dim() <= dim < x.dim():
        raise IndexError(f"swiglu got dim={dim} for a tensor with {x.dim()} dims")
    if x.shape[dim] % 2:
        raise ValueError(f"swiglu needs an even size along dim {dim}, but x is {list(x.shape)}")
    if not x.is_floating_point():
        raise TypeError(f"swiglu needs a floating dtype, but x is {x.dtype}")
    return torch.ops.npufuse.swiglu.default(x, dim)


@declare(torch.ops.npufuse.mul_add.default, is_pointwise=True)
def lower_mul_add(trace: Trace, a: Array, b: Array, c: Array) -> Array:
    dtype = shared_float([a, b, c])
    return trace.result((a.widen() + b.widen() * c.widen()).expand(a.shape), dtype, strides_like(a))


@declare(torch.ops.npufuse.swiglu.default)
def lower_swiglu(trace: Trace, x: Array, dim: int) -> Array:
    dtype, (gate, value) = shared_float([x]), halves(x, dim)
    return trace.result(silu(gate.widen()) * value.widen(), dtype)


def _widen(x: torch.Tensor) -> torch.Tensor:
    return x.to(torch.promote_types(x.dtype, torch.float32))


def _halves(x: torch.Tensor, dim: int) -> tuple[torch.Tensor, ...]:
    return _widen(x).tensor_split(2, dim)


def _eager_mul_add(a: torch.Tensor, b: torch.Tensor, c: torch.Tensor) -> torch.Tensor:
    return torch.empty_like(a).copy_(_widen(a) + _widen(b) * _widen(c))


def _eager_swiglu(x: torch.Tensor, dim: int = -1) -> torch.Tensor:
    gate, up = _halves(x, dim)
    return x.new_empty(gate.shape).copy_(torch.nn.functional.silu(gate) * up)


def _save_factors(ctx: Any, inputs: tuple, output: torch.Tensor) -> None:
    ctx.save_for_backward(*inputs[1:])


def _mul_add_backward(ctx: Any, grad: torch.Tensor) -> tuple[torch.Tensor, ...]:
    b, c = ctx.saved_tensors
    return grad, grad * c, (_widen(grad) * _widen(b)).sum(1, keepdim=True).to(c.dtype)


def _save_input(ctx: Any, inputs: tuple, output: torch.Tensor) -> None:
    x, ctx.dim = inputs
    ctx.save_for_backward(x)


def _swiglu_backward(ctx: Any, grad: torch.Tensor) -> tuple[torch.Tensor, None]:
    gate, up = _halves(ctx.saved_tensors[0], ctx.dim)
    opening = gate.sigmoid()
    opened = _widen(grad) * opening
    return torch.cat((opened * up * (1 + gate * (1 - opening)), opened * gate), ctx.dim).to(grad.dtype), None


_library.impl("mul_add", _eager_mul_add, "CompositeExplicitAutograd")
_library.impl("swiglu", _eager_swiglu, "CompositeExplicitAutograd")
torch.library.register_autograd("npufuse::mul_add", _mul_add_backward, setup_context=_save_factors, lib=_library)
torch.library.register_autograd("npufuse::swiglu", _swiglu_backward, setup_context=_save_input, lib=_library)
