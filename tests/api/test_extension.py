import pytest
import torch

import npufuse
from npufuse import Refusal, formula


@torch.library.custom_op("npufuse_tests::snake", mutates_args=())
def snake(x: torch.Tensor, gain: torch.Tensor, frequency: float = 2.0) -> torch.Tensor:
    return (x.float() + gain.float() * torch.sin(frequency * x.float()) ** 2).to(x.dtype)


snake.register_autograd(
    lambda ctx, grad: (grad * (1 + ctx.gain * ctx.frequency * torch.sin(2 * ctx.frequency * ctx.x)), None, None),
    setup_context=lambda ctx, inputs, output: vars(ctx).update(zip(("x", "gain", "frequency"), inputs, strict=True)),
)


@npufuse.pointwise(snake)
def _(x, gain, frequency):
    wave = formula.sin(x * frequency)
    return x + gain * wave * wave


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_a_custom_op_fuses_with_its_neighbours(op_parity, dtype):
    x, gain = torch.randn(5, 33, dtype=dtype), torch.rand(33, dtype=dtype)
    op_parity(lambda x, gain: snake(x * 2, gain) * snake(x, gain, 0.5), x, gain, launches=1)


def test_its_autograd_is_kept(op_parity):
    op_parity(snake, torch.randn(9, requires_grad=True), torch.rand(9))


def test_other_dtypes_run_its_own_kernel(op_parity):
    op_parity(snake, torch.arange(9), torch.arange(9), refusal=Refusal.DTYPE)


def test_an_op_can_be_declared_after_it_has_run(op_parity):
    @torch.library.custom_op("npufuse_tests::twice", mutates_args=())
    def twice(x: torch.Tensor) -> torch.Tensor:
        return x + x

    x = torch.arange(6, dtype=torch.int32)
    op_parity(twice, x, refusal="unsupported_op")
    npufuse.pointwise(torch.ops.npufuse_tests.twice, dtypes=[torch.int32])(lambda x: x * 2)
    op_parity(twice, x, exact=True)


@pytest.mark.parametrize(
    ("declare", "error", "words"),
    [
        (lambda: npufuse.pointwise(torch.sin), TypeError, "takes an op of torch.ops"),
        (lambda: npufuse.pointwise(torch.ops.aten.sin_), TypeError, "self is written"),
        (lambda: npufuse.pointwise(torch.ops.aten.flip), TypeError, "dims is written, or no tensor or number"),
        (lambda: npufuse.pointwise(snake, dtypes=[torch.complex64]), ValueError, "cannot hold torch.complex64"),
        (lambda: npufuse.pointwise(snake)(lambda x: x), TypeError, "must take the arguments of npufuse_tests.snake"),
    ],
)
def test_mistakes_are_named(declare, error, words):
    with pytest.raises(error, match=words):
        declare()
