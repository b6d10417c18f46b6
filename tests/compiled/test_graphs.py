"""Compiled graphs give eager's values, gradients and random stream."""

import copy

import pytest
import torch
import torch.nn.functional as F
from compiled.harness import assert_as_eager, compiled, ops_left, outcome, random
from torch import nn
from torch.utils.checkpoint import checkpoint

import npufuse
from npufuse.frontend.fx import draws, new_sizes, recording, workspace
from npufuse.frontend.mode import fusable
from npufuse.runtime import planning


def mlp(x, weight, bias):
    hidden = F.gelu(F.linear(x, weight, bias))
    return F.layer_norm(hidden, hidden.shape[-1:]) @ weight + x


@pytest.mark.parametrize("grad", [False, True])
def test_training_and_inference(backend, grad):
    report = assert_as_eager(mlp, random((6, 8), (16, 8), (16,), grad=grad), backend=backend)
    assert report.gemms == (6 if grad else 2) and not report.fallbacks


def test_inference_mode():
    with torch.inference_mode():
        assert_as_eager(mlp, random((6, 8), (16, 8), (16,)))


def test_each_op_rounds_as_in_eager():
    inputs = random((64, 64), (64, 64), dtype=torch.bfloat16, grad=True)
    assert_as_eager(lambda x, y: (x * y + 0.3) * 1.7 - y, inputs, exact=True)


def test_scaled_updates_round_as_in_eager():
    def function(x, a, b):
        return x.addcmul_(a, b, value=0.3).addcdiv_(a, b, value=0.7) * 2

    assert_as_eager(function, random(*[(64, 64)] * 3, dtype=torch.bfloat16), exact=True)


def test_autocast():
    def function(x, weight):
        with torch.autocast("cpu", torch.bfloat16):
            return (F.linear(x, weight) * 2).relu()

    assert_as_eager(function, random((6, 8), (16, 8), grad=True), exact=True)
    with torch.autocast("cpu", torch.bfloat16):
        assert_as_eager(lambda x, weight: (x @ weight).cumprod(0) * 2 + 1, random((6, 8), (8, 4)), exact=True)


def test_an_unfused_op_runs_in_its_place():
    def function(x):
        values, order = (x * 2 + 1).sort(-1)
        return values.t().cumprod(0) * 3 - 1, order + 1

    assert ops_left(assert_as_eager(function, random((5, 7)))) == {"sort", "cumprod"}


def test_graph_breaks():
    def function(x):
        y = x.sin() * 2
        return y * 3 + 1 if y.sum() > 0 else y.cos() - 1

    assert_as_eager(function, random((5, 7), grad=True), fullgraph=False)


def test_shapes_and_numbers_that_depend_on_the_data():
    def function(x):
        y = x * 2 + 1
        return y[y > 0] * 3 - 1, y * (y > 0).sum().item()

    with torch._dynamo.config.patch(capture_dynamic_output_shape_ops=True, capture_scalar_outputs=True):
        assert_as_eager(function, random((5, 7)))


@pytest.mark.parametrize("select", [lambda y: y[y > 0], lambda y: y.masked_select(y > 0)], ids=["index", "select"])
@pytest.mark.parametrize("grad", [False, True])
def test_a_shape_that_depends_on_the_data_with_no_number_read(select, grad):
    with torch._dynamo.config.patch(capture_dynamic_output_shape_ops=True):
        assert_as_eager(lambda x: select(x * 2 + 1).sin() * 3, random((9, 7), grad=grad))


@pytest.mark.parametrize("grad", [False, True])
def test_ops_that_count_from_the_start_of_a_temporarys_storage(grad):
    def function(x):
        y = (x * 2) @ (x + 1)
        y.as_strided((4,), (9,), 0).mul_(3)
        return y.as_strided((4, 4), (8, 1), 2).sin()

    assert_as_eager(function, random((8, 8), grad=grad))


def test_control_flow_ops():
    def function(x):
        y = x * 2 + 1
        return torch.cond(x[0, 1] > 0, torch.sin, torch.cos, (y,)) * 3 + y

    assert_as_eager(function, random((5, 7)))


def test_views_that_are_more_than_strides():
    def function(x, z):
        y = x * 2 + 1
        bits, product = y.view(torch.int32) >> 3, torch.view_as_complex(y.view(-1, 2)) * z.conj()
        x.add_(1)
        return bits, product.conj().imag * 2 + 1

    assert_as_eager(function, lambda: (torch.randn(4, 6), torch.randn(12, dtype=torch.complex64)))


def test_empty_tensors_and_literals():
    def function(x, empty):
        return torch.cat([x * torch.tensor([1.0, 2.0, 3.0]), empty]) + 1, empty * 2, torch.arange(3) * 2

    assert_as_eager(function, random((2, 3), (0, 3)))


def test_inputs_that_share_memory_in_one_call_and_not_the_next():
    run, flat, other = compiled(lambda a, b: a * 2 + b), torch.randn(64), torch.randn(16)
    for a, b in [(flat[:16], flat[16:32]), (flat[8:24], other), (flat[40:56], flat[3:19])]:
        assert torch.equal(run(a, b), a * 2 + b)


def test_one_gradient_for_two_outputs():
    run = compiled(lambda x: (x.sin() * 2, x.cos() * 3))
    x, upstream = torch.randn(8, requires_grad=True), torch.randn(8)
    for second in (upstream, upstream, torch.randn(8)):
        (actual,) = torch.autograd.grad(run(x), x, (upstream, second))
        torch.testing.assert_close(actual, 2 * x.cos() * upstream - 3 * x.sin() * second)


def test_what_follows_from_the_sizes_is_computed_once_and_never_handed_out():
    def function(x):
        positions = torch.arange(x.shape[0]).cumprod(0)
        return x * (positions + 1)[:, None] + 1, positions * 2

    run, x = compiled(function), torch.randn(5, 7)
    for _ in range(3):
        y, positions = run(x)
        torch.testing.assert_close((y, positions), function(x))
        positions.add_(1)
    assert "cumprod" not in ops_left(npufuse.compiled_report())


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
@pytest.mark.parametrize("p", [0.1, 1.0])
def test_dropout_has_eagers_stream_and_rounding(dtype, p):
    def function(x, small):
        return F.dropout(x.t() * 2, p) + 1, F.dropout(small * 2, 0.3, inplace=True), F.dropout1d(small, 0.4)

    report = assert_as_eager(function, random((128, 96), (5, 7), dtype=dtype, grad=True), exact=True)
    left = [count for (op, _), count in report.fallbacks.items() if "bernoulli" in op]
    assert sum(left) == (2 if draws.are_native() or p == 1 else 3)


def test_dropout_under_checkpointing():
    def function(x):
        return checkpoint(lambda y: F.dropout(y * y, 0.1) * y, x, use_reentrant=False) * 2 + 1

    assert_as_eager(function, random((16, 16), dtype=torch.bfloat16, grad=True), exact=True)


def test_equal_and_unused_draws_are_all_made():
    def function(x):
        torch.rand(3)
        noise = torch.randn_like(x) - torch.randn_like(x) + torch.empty_like(x).uniform_()
        masks = x.t().detach().clone().bernoulli_(0.5), torch.bernoulli(x.t().detach(), 0.5)
        return x * noise * torch.empty_like(x).uniform_() + 1, masks

    assert_as_eager(function, random((5, 7), grad=True), exact=True)


def test_the_gradient_of_a_maximum_finds_it_when_only_one_direction_is_fused():
    """A forward pass in PyTorch's kernels, as during a background build, differs from ours in last bits."""
    x = torch.randn(256, 64, requires_grad=True)
    run = compiled(lambda x: x.tanh().exp().amax(-1))
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(fusable, "signature_of", lambda *_: npufuse.Refusal.STILL_BUILDING)
        y = run(x)
    expected = torch.autograd.grad(x.tanh().exp().amax(-1).sum(), x)
    torch.testing.assert_close(torch.autograd.grad(y.sum(), x), expected)
    assert npufuse.compiled_report().launches


@pytest.mark.parametrize("tracks", [True, False])
def test_batch_norm_updates_its_buffers(tracks):
    model = nn.Sequential(nn.Conv2d(3, 4, 3), nn.BatchNorm2d(4, track_running_stats=tracks), nn.ReLU())
    twin = copy.deepcopy(model)
    run = compiled(twin)
    for is_training in (True, True, True, False, False):
        x = torch.randn(2, 3, 6, 6)
        results = [each.train(is_training)(x) for each in (run, model)]
        gradients = [
            torch.autograd.grad(y.square().sum(), m[1].weight) for y, m in zip(results, (twin, model), strict=True)
        ]
        torch.testing.assert_close(
            (results[0], gradients[0], twin.state_dict()), (results[1], gradients[1], model.state_dict())
        )
    assert ops_left(npufuse.compiled_report()) == {"convolution", "convolution_backward"}


@pytest.mark.parametrize("mode", ["nearest", "bilinear"])
def test_upsampling_is_not_taken_apart(mode):
    inputs = random((2, 3, 5, 5), dtype=torch.bfloat16, grad=True)
    report = assert_as_eager(lambda x: F.interpolate(x * 2 + 1, scale_factor=2, mode=mode), inputs, exact=True)
    assert not any("index" in op for op in ops_left(report))


@pytest.mark.parametrize(
    "function",
    [
        lambda table, indices: F.embedding(indices, table) * 2,
        lambda table, indices: F.cross_entropy(table * 2, indices + 0),
        lambda table, indices: table[indices] * 2,
        lambda table, indices: (table * 2).gather(1, indices[:, None]),
    ],
)
def test_a_bad_index_raises_as_in_eager(function):
    run, table = compiled(function, min_numel=0), torch.randn(4, 4)
    good, bad = torch.tensor([0, 3, 1, 2]), torch.tensor([0, 4, 1, 2])
    with pytest.raises((IndexError, RuntimeError)) as expected:
        function(table, bad)
    for _ in range(2):  # While it records, and in a replay.
        with pytest.raises(expected.type) as actual:
            run(table, bad)
        assert str(actual.value) == str(expected.value)
        torch.testing.assert_close(run(table, good), function(table, good))
    assert npufuse.compiled_report().launches


@torch._dynamo.config.patch(error_on_recompile=True)
def test_a_new_size_neither_compiles_nor_schedules(monkeypatch):
    run, weight, bias = compiled(mlp, dynamic=True), *random((16, 8), (16,), grad=True)()
    for length in (11, 12, 37, 12, 50, 29):
        x = torch.randn(3, length, 8)
        actual, expected = run(x, weight, bias), mlp(x, weight, bias)
        gradients = [torch.autograd.grad(y.square().mean(), (weight, bias)) for y in (actual, expected)]
        torch.testing.assert_close((actual, gradients[0]), (expected, gradients[1]), rtol=1e-4, atol=1e-4)
        report = npufuse.compiled_report(reset=True)
        assert report.launches and (length == 11 or not report.compiles)
        if length == 12:  # The scheduler's second run is the one that it keeps for later sizes.
            monkeypatch.setattr(planning, "schedule", None)


def test_a_size_is_recorded_when_it_comes_again_or_is_large(monkeypatch):
    def function(x, total):
        total[1] += x.sum()
        return F.dropout(x * 2 + 1, 0.1).t().cumprod(0).tanh().reshape(-1)

    monkeypatch.setattr(new_sizes, "NEGLIGIBLE_SECONDS", 0)  # As for a graph of hundreds of ops.
    monkeypatch.setattr(new_sizes, "SIGNATURE", 0)
    monkeypatch.setattr(new_sizes, "PLAN", 0)
    run, fused = compiled(function, dynamic=True), []
    for rows in (5, 6, 7, 6, 6, 8, 400_000):
        inputs = random((rows, 4), (3,))
        torch.testing.assert_close(outcome(run, inputs, rows), outcome(function, inputs, rows), rtol=1e-4, atol=1e-4)
        report = npufuse.compiled_report(reset=True)
        fused.append(bool(report.launches))
        assert fused[-1] or report.fallbacks == {("a compiled graph", npufuse.Refusal.NEW_SIZES): 1}
    assert fused == [True, False, False, True, True, False, True]


def test_a_repeated_call_lowers_nothing_and_has_the_first_calls_bits(monkeypatch):
    run, inputs = compiled(mlp), random((6, 8), (16, 8), (16,))()
    first = run(*inputs)
    monkeypatch.setattr(recording.Recording, "record", None)
    assert torch.equal(run(*inputs), first)
    with workspace.lock:  # As when another thread is in a compiled function.
        assert torch.equal(run(*inputs), first)


def test_temporaries_are_freed_after_their_last_use():
    def chain(x, weight):
        for _ in range(12):
            x = (x @ weight).cumprod(0).tanh() * 2
        return x

    run, inputs = compiled(chain), random((4096, 32), (32, 32))()
    run(*inputs)
    with torch.profiler.profile(profile_memory=True) as profile:
        run(*inputs)
    events = sorted(profile.profiler.kineto_results.events(), key=lambda event: event.start_ns())
    changes = torch.tensor([event.nbytes() for event in events if event.name() == "[memory]"])
    assert inputs[0].nbytes <= changes.cumsum(0).max() <= 3 * inputs[0].nbytes


def test_a_custom_op_may_keep_its_argument_and_change_its_layout():
    kept = []

    @torch.library.custom_op("npufuse_test::keep", mutates_args=())
    def keep(x: torch.Tensor) -> torch.Tensor:
        kept.append(x)
        return (x + 1).t().contiguous().t() if len(kept) == 2 else x + 1

    keep.register_fake(torch.empty_like)
    run, inputs = compiled(lambda x: keep(x * 2 + 1) * 3 + x), [torch.randn(5, 7) for _ in range(3)]
    torch.testing.assert_close([run(x) for x in inputs], [(x * 2 + 2) * 3 + x for x in inputs])
    torch.testing.assert_close(kept, [x * 2 + 1 for x in inputs])


def test_a_draw_into_a_constant_is_made_in_every_call():
    def function(x):
        noise = torch.zeros(5, 7).uniform_() + torch.ones(5, 7).normal_() + torch.ones(5, 7).exponential_()
        return x * noise + F.dropout(torch.ones(5, 7), 0.5)

    assert_as_eager(function, random((5, 7), grad=True))


def test_a_constant_that_only_the_backward_pass_sees_is_computed_once():
    report = assert_as_eager(lambda x: x * torch.full((7,), 1.5).cumprod(0) + 1, random((5, 7), grad=True))
    assert not report.fallbacks
