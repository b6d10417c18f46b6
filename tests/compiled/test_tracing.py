"""What tracing compilers are known to change, and this backend must not."""

import pytest
import torch
import torch.nn.functional as F
from compiled.harness import assert_as_eager, compiled, outcome, random
from torch.autograd import forward_ad
from torch.utils.checkpoint import checkpoint

import npufuse
from npufuse.frontend.fx import recording

library = torch.library.Library("npufuse_tracing", "DEF")
library.define("square(Tensor x) -> Tensor")
library.impl("square", lambda x: x * x, "CompositeExplicitAutograd")


class Reversed(torch.autograd.Function):
    @staticmethod
    def forward(context, x):
        return x.view_as(x)

    @staticmethod
    def backward(context, gradient):
        return -2 * gradient


def scatters_into_a_transposed_tensor(x, y):
    rows, x = torch.tensor([2, 0, 3, 1]), x.t() * 2
    return x.scatter(0, rows[None], y[:1]), x.scatter_add(1, rows[:, None], y[:, :1]), x.index_add(0, rows, y)


def stores_a_rounded_copy(x, y):
    rounded = torch.empty(2, 4, dtype=torch.float16).copy_(x[:2] * 1.001)
    return y.slice_scatter(rounded.float(), 0, 1, 3), y.select_scatter(torch.empty(4).half().copy_(x[0] * 3), 1, 2)


def updates_the_result_of_idle_ops(x, y):
    z = x * 2
    F.dropout(z, 0.0).mul_(y)
    F.dropout(z, 0.5, training=False).add_(1)
    F.dropout2d(z[None, None], 0.0).contiguous().float().sub_(3)
    return z + 1


def changes_a_layout_in_place(x, y):
    z = (x * y + 1).unsqueeze_(0)
    return z.transpose_(1, 2).squeeze_(0) * 2, z @ y[0]


def returns_views_of_one_result(x, y):
    z = x * y + 1
    return z[0], z.t(), *z.split(2), z.detach(), z, z


def returns_views_of_its_inputs(x, y):
    return x[1:], y.t()[0], y.detach(), x * y + 1


def returns_a_view_with_its_own_gradient(x, y):
    return Reversed.apply(x).t(), x * y + 1


def updates_what_an_earlier_call_read(x, y):
    z = x * y
    before = (z + 1).sin()
    z[1:].mul_(3)
    return before * z.relu_()


def leaves_an_input_without_a_gradient(x, y):
    return x * 2 + y.detach(), (y > 0) * 2


@pytest.mark.parametrize("grad", [False, True])
@pytest.mark.parametrize(
    "function",
    [
        scatters_into_a_transposed_tensor,
        stores_a_rounded_copy,
        updates_the_result_of_idle_ops,
        changes_a_layout_in_place,
        returns_views_of_one_result,
        returns_views_of_its_inputs,
        returns_a_view_with_its_own_gradient,
        updates_what_an_earlier_call_read,
        leaves_an_input_without_a_gradient,
    ],
)
def test_values_strides_and_aliases(function, grad):
    assert_as_eager(function, random((4, 4), (4, 4), grad=grad), dynamic=not grad)


def test_an_update_of_a_returned_view_reaches_the_gradient():
    def step(run, x):
        whole, row, alone, of_input = run(source := x * 1)
        row.mul_(3), alone.mul_(5), of_input.mul_(7)
        return whole * alone.t() + source

    def function(x):
        y = x * 2 + 1
        return y, y[0], (x + 2).t(), x[1]

    run, inputs = compiled(function), random((4, 4), grad=True)
    for seed in range(2):
        actual, expected = (outcome(lambda x, f=f: step(f, x), inputs, seed) for f in (run, function))
        torch.testing.assert_close(actual, expected)
    assert npufuse.compiled_report().launches and not npufuse.compiled_report().fallbacks


def test_an_output_without_a_gradient_adds_nothing():
    def function(x, y):
        z = x * 2
        return z + 1, (z * y).sqrt(), torch.cat([part.exp() for part in z.split(2)])[:1], z.split(2)[0] * 3

    run = compiled(function)
    for used in ([0], [0], [1], [2, 3]):
        x, y = torch.rand(4, requires_grad=True), torch.zeros(4, requires_grad=True)
        losses = [sum(results[at].sum() for at in used) for results in (run(x, y), function(x, y))]
        actual, expected = (torch.autograd.grad(loss, (x, y), allow_unused=True) for loss in losses)
        torch.testing.assert_close(actual, expected, equal_nan=True)
    assert npufuse.compiled_report().launches


def test_a_gradient_with_other_strides_than_its_output():
    def function(x):
        return F.group_norm(x * 2, 2).flatten(1) + 1

    run, x = compiled(function), torch.randn(3, 4, 5, requires_grad=True)
    for upstream in [torch.randn(20, 3).t(), torch.randn(20).expand(3, 20), torch.randn(3, 40)[:, ::2]] * 2:
        torch.testing.assert_close(*(torch.autograd.grad(f(x), x, upstream) for f in (run, function)))


@pytest.mark.parametrize("kind", [float, torch.tensor])
def test_a_changing_scale_rounds_once(kind):
    def function(x, top, bottom, scale):
        y = torch.addcdiv(x, top, bottom, value=scale)
        x.addcdiv_(top, bottom, value=-scale).addcmul_(top, top, value=scale)
        return y, x.add_(2, alpha=scale)

    run, top, bottom = (
        compiled(function, fullgraph=False),
        torch.full((9,), 800.0).half(),
        torch.full((9,), 0.01).half(),
    )
    for scale in (1e-5, 3e-5, 5e-5, 7e-5):
        torch.testing.assert_close(*(f(torch.ones(9).half(), top, bottom, kind(scale)) for f in (run, function)))
    assert npufuse.compiled_report().launches


@pytest.mark.skipif(torch.__version__ < "2.13", reason="Its Dynamo compiles again for each exponent")
@torch._dynamo.config.patch(error_on_recompile=True)
def test_a_changing_float_is_passed_at_launch(monkeypatch):
    def function(x, rate):
        return (x * (1 - rate)).sin() + x.detach().abs().pow(rate) + x.cumsum(0).clamp(max=rate) / rate

    run, inputs = compiled(function, dynamic=True), random((5, 7), grad=True)
    for rate in (2.0, 1.3, 3.0, 1.7, 1.9, 2.0):
        actual, expected = (outcome(lambda x, f=f, r=rate: f(x, r), inputs, 0) for f in (run, function))
        torch.testing.assert_close(actual, expected)
        if rate == 3.0:  # A whole exponent chooses the formula.
            monkeypatch.setattr(recording.Recording, "record", None)
    assert npufuse.compiled_report().launches


@pytest.mark.parametrize(("mode", "rank"), [("nearest", 2), ("nearest-exact", 1), ("bilinear", 2), ("trilinear", 3)])
@torch._dynamo.config.patch(error_on_recompile=True)
def test_a_fractional_resize_of_changing_sizes(mode, rank):
    def function(x):
        return F.interpolate(x * 2 + 1, scale_factor=1.15, mode=mode)

    run = compiled(function, dynamic=True, min_numel=0)
    for side in (7, 9, 23):
        inputs = random((2, 3, *range(side, side + rank)), grad=True)
        torch.testing.assert_close(outcome(run, inputs, side), outcome(function, inputs, side))
    assert npufuse.compiled_report().launches


def test_an_op_whose_result_has_other_strides_than_tracing_expects():
    @torch.library.custom_op("npufuse_tracing::last", mutates_args=())
    def last(x: torch.Tensor) -> torch.Tensor:
        return x.clone(memory_format=torch.channels_last)

    last.register_fake(torch.empty_like)
    last.register_autograd(lambda _, gradient: last(gradient))

    def function(x):
        return last(F.group_norm(x * 2, 2)) * x, last(x).contiguous()

    run, inputs = compiled(function, disable_ops="group_norm"), random((2, 4, 3, 3), grad=True)
    for seed in range(2):
        actual, expected = outcome(run, inputs, seed), outcome(function, inputs, seed)
        torch.testing.assert_close(actual, expected)
        assert actual[0][1].is_contiguous() and npufuse.compiled_report().launches


def test_a_graph_with_no_inputs():
    assert_as_eager(lambda: torch.rand(5, 7) * 2 + 1, list)


def test_a_class_out_of_range_raises():
    run = compiled(lambda classes: F.one_hot(classes, 3) * 2 + 1, min_numel=0)
    for bad in (3, -1):
        assert run(torch.tensor([2, 0])).tolist() == [[1, 1, 3], [3, 1, 1]]
        with pytest.raises(RuntimeError):
            run(torch.tensor([0, bad]))


def test_nothing_is_drawn_twice_under_a_memory_budget():
    with torch._functorch.config.patch(activation_memory_budget=0.0):
        assert_as_eager(lambda x: F.dropout(x.tanh(), 0.5) * torch.rand_like(x), random((16, 8), grad=True))


def has_no_formula(x):
    return torch.ops.npufuse_tracing.square(x * 2) + checkpoint(F.dropout, x, use_reentrant=False)


def updates_an_input_that_has_a_gradient(x):
    return x.mul_(3).sin() + 1


def transposes_its_input(x):
    return x.t_() * 2 + 1


def resizes_its_out_argument(x):
    return torch.add(x.detach(), 1, out=torch.empty(0)) * x


@pytest.mark.parametrize(
    "function", [has_no_formula, updates_an_input_that_has_a_gradient, transposes_its_input, resizes_its_out_argument]
)
@pytest.mark.filterwarnings("ignore:.*autograd kernel was not registered")
def test_what_one_node_cannot_stand_for_runs_op_by_op(function):
    def step(run, x):
        return run(y := x * 1), y

    run, inputs = compiled(function, fullgraph=False, min_numel=0), random((4, 6), grad=True)
    for seed in range(2):
        torch.testing.assert_close(*(outcome(lambda x, f=f: step(f, x), inputs, seed) for f in (run, function)))
    assert npufuse.compiled_report().launches


def test_forward_mode_tangents_pass_through():
    def function(x):
        return (x * 2).sin()

    run, x = compiled(function), torch.randn(5)
    run(x)
    with forward_ad.dual_level():
        dual = forward_ad.make_dual(x, torch.randn(5))
        torch.testing.assert_close(*(forward_ad.unpack_dual(f(dual)) for f in (run, function)))


def test_batched_gradients():
    def function(x):
        return (x * 2).sin().t().reshape(-1)

    run, x = compiled(function), torch.randn(2, 3)
    for _ in range(2):
        torch.testing.assert_close(*(torch.autograd.functional.jacobian(f, x, vectorize=True) for f in (run, function)))


def test_a_second_derivative_raises():
    x = torch.randn(5, requires_grad=True)
    with pytest.raises(RuntimeError, match="no second derivatives"):
        torch.autograd.grad(compiled(torch.sin)(x).sum(), x, create_graph=True)
