"""Batch norm. The ops from which SyncBatchNorm is built have no CPU kernel, so float64 formulas stand in for eager."""

import pytest
import torch
from ops.oracle import fused
from torch.nn import functional

EPS, MOMENTUM, AXES = 1e-5, 0.1, (0, 2, 3)

each_dtype = pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)


def spread(vector):
    return vector.double().view(1, -1, 1, 1)


def assert_rounds_to(actual, exact, dtype=torch.float32):
    torch.testing.assert_close(list(actual), [each.to(dtype) for each in exact])


def assert_all_fused(report):
    assert report.launches and not report.fallbacks


@each_dtype
def test_stats(backend, dtype):
    x = (torch.randn(3, 4, 5, 6) + 30).to(dtype)
    with fused(backend) as report:
        results = torch.batch_norm_stats(x, EPS)
    assert_all_fused(report)
    assert_rounds_to(results, [x.double().mean(AXES), (x.double().var(AXES, correction=0) + EPS).rsqrt()])


@each_dtype
def test_elemt(backend, dtype):
    x, (weight, bias, mean, scale) = torch.randn(3, 4, 5, 6).to(dtype), torch.randn(4, 4)
    with fused(backend) as report:
        results = [torch.batch_norm_elemt(x, *affine, mean, scale, EPS) for affine in [(weight, bias), (None, None)]]
    assert_all_fused(report)
    normal = (x - spread(mean)) * spread(scale)
    assert_rounds_to(results, [normal * spread(weight) + spread(bias), normal], dtype)


@each_dtype
def test_backward_elemt(backend, dtype):
    (grad, x), (weight, mean, scale, total, moment) = torch.randn(2, 3, 4, 5, 6).to(dtype), torch.randn(5, 4)
    counts = torch.tensor([90, 60], dtype=torch.int32)
    with fused(backend) as report:
        result = torch.batch_norm_backward_elemt(grad, x, mean, scale, weight, total, moment, counts)
    assert_all_fused(report)
    projected = grad - spread(total) / 150 - (x - spread(mean)) * spread(scale) ** 2 * spread(moment) / 150
    assert_rounds_to([result], [projected * spread(scale) * spread(weight)], dtype)


def gather(backend, means, scales, counts):
    """The mean, the inverse deviation, and the running statistics, which start as 0 and 1."""
    x, running = torch.empty(1, means.shape[1]), (torch.zeros_like(means[0]), torch.ones_like(means[0]))
    counts = torch.tensor(counts, dtype=torch.float32)
    with fused(backend) as report:
        results = torch.batch_norm_gather_stats_with_counts(x, means, scales, *running, MOMENTUM, EPS, counts)
    assert_all_fused(report)
    return *results, *running


def test_gather_stats_with_counts(backend):
    means, scales, counts = torch.randn(3, 4), torch.rand(3, 4) + 0.5, [30, 7, 12]
    weights = torch.tensor(counts).double()[:, None]
    mean = (means * weights).sum(0) / 49
    squares = (weights * (scales.double() ** -2 - EPS + (means - mean) ** 2)).sum(0)
    expected = [mean, (squares / 49 + EPS).rsqrt(), MOMENTUM * mean, 1 - MOMENTUM + MOMENTUM * squares / 48]
    assert_rounds_to(gather(backend, means, scales, counts), expected)


def test_an_empty_replica_counts_for_nothing(backend):
    means, scales = torch.randn(3, 4), torch.rand(3, 4) + 0.5
    expected = gather(backend, means[:2], scales[:2], [30, 7])
    means[2], scales[2] = torch.nan, 0
    torch.testing.assert_close(gather(backend, means, scales, [30, 7, 0]), expected)


def test_one_element_in_all_has_no_variance(backend):
    means, scales = torch.randn(2, 4), torch.full((2, 4), EPS**-0.5)
    expected = means[0], scales[0], MOMENTUM * means[0], torch.full((4,), 1 - MOMENTUM)
    torch.testing.assert_close(gather(backend, means, scales, [1, 0]), expected)


@pytest.mark.parametrize("memory_format", [torch.contiguous_format, torch.channels_last], ids=str)
def test_two_replicas_compose_into_batch_norm_of_the_whole_batch(backend, memory_format):
    x, grad = (torch.randn(5, 4, 3, 6).contiguous(memory_format=memory_format) * 2 + 1 for _ in range(2))
    weight, bias, mean, variance = torch.randn(4), torch.randn(4), torch.randn(4), torch.rand(4)
    wide = [each.double().requires_grad_() for each in (x, weight, bias)]
    running = mean.double(), variance.double()
    y = functional.batch_norm(wide[0], *running, *wide[1:], True, MOMENTUM, EPS)
    expected = y.detach(), *torch.autograd.grad(y, wide, grad.double()), *running

    xs, grads, counts = x.split([3, 2]), grad.split([3, 2]), torch.tensor([54, 36], dtype=torch.int32)
    with fused(backend) as report:
        local = map(torch.stack, zip(*[torch.batch_norm_stats(part, EPS) for part in xs], strict=True))
        shared = torch.batch_norm_gather_stats_with_counts(xs[0], *local, mean, variance, MOMENTUM, EPS, counts.float())
        ys = [torch.batch_norm_elemt(part, weight, bias, *shared, EPS) for part in xs]
        pairs = list(zip(grads, xs, strict=True))
        sums = [torch.batch_norm_backward_reduce(*pair, *shared, weight, True, True, True) for pair in pairs]
        total, moment, of_weight, of_bias = map(torch.add, *sums)
        of_xs = [torch.batch_norm_backward_elemt(*pair, *shared, weight, total, moment, counts) for pair in pairs]
    assert_all_fused(report)
    assert_rounds_to([torch.cat(ys), torch.cat(of_xs), of_weight, of_bias, mean, variance], expected)


@pytest.mark.parametrize("training", [False, True], ids=["eval", "training"])
def test_functional_batch_norm_with_gradients(op_parity, training):
    def block(x, weight, bias, mean, variance):
        return functional.batch_norm(x, mean, variance, weight, bias, training).relu()

    trained = [torch.randn(shape, requires_grad=True) for shape in [(3, 4, 5, 6), (4,), (4,)]]
    for report in op_parity(block, *trained, torch.randn(4), torch.rand(4) + 0.5).values():
        assert not any("batch_norm" in op for op, _ in report.fallbacks)
