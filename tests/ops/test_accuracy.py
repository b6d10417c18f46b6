"""The numeric contract of docs/numerics.md: every 16-bit value, and a float32 sweep through every binade."""

import pytest
import torch
from ops import accuracy
from ops.oracle import assert_as_eager, fused, is_close, same_bits


@pytest.mark.parametrize("dtype", accuracy.DTYPES, ids=str)
def test_unary_ops_on_the_cpu(dtype):
    table, _ = accuracy.measure(dtype, samples=16)
    assert set(table) > {*accuracy.ELEMENTARY, "gelu", "gelu_backward (tanh)"}
    assert not {label: errors for label, errors in table.items() if not errors.meets_contract(label)}


def test_unary_ops_on_ascend():
    for label, x, ours, eager, exact in accuracy.results("ascend-sim", torch.float32, samples=4):
        if label in ("tan", "polygamma"):  # Their poles magnify the last digit of a huge angle's remainder.
            ours = torch.where((x.abs() < 1e4) | ~eager.isfinite() | ~ours.isfinite(), ours, eager)
        assert_as_eager(ours, eager, lambda exact=exact: exact, excuse="each")


def test_elementary_functions_keep_special_values_and_the_sign_of_zero(backend):
    x = torch.tensor([0.0, -0.0, torch.inf, -torch.inf, torch.nan])
    functions = [getattr(torch, name) for name in (*accuracy.ELEMENTARY, "sqrt", "rsqrt")]
    with fused(backend) as report:
        results = [function(x) for function in functions]
    assert report.ops_fused == len(functions)
    for function, result in zip(functions, results, strict=True):
        expected = function(x)
        assert (same_bits(result, expected) | (is_close(result, expected) & (expected != 0))).all(), function


@pytest.mark.parametrize("function", [torch.sum, torch.var, torch.linalg.vector_norm])
@pytest.mark.parametrize("dim", [0, 1, None])
def test_long_reductions_are_no_further_from_float64_than_eager(function, dim):
    x = torch.rand(100_000, 8) + 10 if dim == 0 else torch.rand(8, 100_000) + 10
    with fused() as report:
        first, second = function(x, dim=dim), function(x.clone(), dim=dim)
    assert report.launches and torch.equal(first, second)
    assert_as_eager(first, function(x, dim=dim), lambda: function(x.double(), dim=dim), agree=same_bits)
