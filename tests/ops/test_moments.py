"""Means and variances where rounding hurts most: equal values, tiny spreads and extreme scales."""

import pytest
import torch
from ops.oracle import fused
from torch.nn import functional


def flat_rows(width, dtype):
    return ((torch.rand(24, 1) + 0.1) * torch.logspace(-3, 4, 24)[:, None]).to(dtype).repeat(1, width)


@pytest.mark.parametrize(
    ("dtype", "width"),
    [(torch.float32, 768), (torch.float32, 50), (torch.bfloat16, 777), (torch.float16, 20011)],
    ids=str,
)
def test_equal_values_have_that_mean_and_no_spread(backend, dtype, width):
    x = flat_rows(width, dtype)
    with fused(backend) as report:
        normal, saved_mean, _ = torch.native_layer_norm(x, (width,), None, None, 1e-12)
        variance, mean = torch.var_mean(x, 1)
    assert report.launches and not report.fallbacks
    assert not normal.any() and not variance.any()
    assert torch.equal(mean, x[:, 0]) and torch.equal(saved_mean, x[:, :1])


def test_equal_float64_values_too():
    x = flat_rows(768, torch.float64)
    with fused() as report:
        normal, deviation = functional.layer_norm(x, (768,), eps=1e-30), x.std(1)
    assert report.launches and not report.fallbacks
    assert not normal.any() and not deviation.any()


def test_a_spread_of_a_few_ulp_is_measured(backend):
    x = 1000.1 + torch.randint(4, (8, 999)) * 2.0**-14
    with fused(backend) as report:
        variance = x.var(1)
    assert report.launches
    torch.testing.assert_close(variance, x.double().var(1).float(), rtol=1e-4, atol=0)


@pytest.mark.parametrize(
    ("dtype", "scale"),
    [(torch.bfloat16, 2.0**70), (torch.bfloat16, 2.0**-80), (torch.half, 2.0**13), (torch.half, 2.0**-20)],
)
def test_a_16_bit_deviation_has_the_range_of_its_dtype(op_parity, dtype, scale):
    x = (torch.randn(3, 500) * scale).to(dtype)
    op_parity(lambda x: x.std(1), x, backends="cpu", rtol=2**-7, atol=0)
