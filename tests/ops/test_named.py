"""`npufuse.mul_add` and `npufuse.swiglu`."""

import pytest
import torch
from ops.oracle import fused
from torch.nn import functional

import npufuse


def operands(dtype=torch.float32, rows=5, width=40, **options):
    return [torch.randn(2, size, width, dtype=dtype, **options) for size in (rows, rows, 1)]


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16, torch.float32], ids=str)
def test_mul_add_rounds_once(backend, dtype):
    a, b, c = operands(dtype)
    expected = (a.float() + b.float() * c.float()).to(dtype)
    with fused(backend) as report:
        result = npufuse.mul_add(a, b, c)
    assert report.launches == 1
    assert torch.equal(result, expected) and torch.equal(npufuse.mul_add(a, b, c), expected)
    assert dtype is torch.float32 or not torch.equal(a + b * c, expected)


@pytest.mark.parametrize(
    ("shapes", "message"),
    [
        ([(3, 4), (3, 4), (1, 4)], "3-D"),
        ([(2, 3, 4), (2, 3, 4), (1, 1, 4)], "batch sizes"),
        ([(2, 3, 4), (2, 3, 4), (2, 1, 1)], "widths"),
        ([(2, 3, 4), (2, 1, 4), (2, 1, 4)], "row counts"),
        ([(2, 3, 4), (2, 3, 4), (2, 3, 4)], "one row"),
        ([(2, 3, 4), (1, 2, 5), (2, 3, 4)], "batch sizes"),
    ],
)
def test_mul_add_names_the_first_size_that_is_wrong(shapes, message):
    with pytest.raises(ValueError, match=message):
        npufuse.mul_add(*map(torch.ones, shapes))


def test_mul_add_needs_one_floating_dtype():
    a, b, c = operands()
    for arguments in [(a, b, c.half()), (a.int(), b.int(), c.int())]:
        with pytest.raises(TypeError, match="one floating dtype"):
            npufuse.mul_add(*arguments)


def test_an_empty_mul_add_launches_nothing(backend):
    a, b, c = operands(rows=0)
    with fused(backend) as report:
        result = npufuse.mul_add(a, b, c)
    assert result.shape == a.shape and not report.launches


def test_mul_add_splits_a_row_that_does_not_fit_on_chip(op_parity):
    op_parity(npufuse.mul_add, *operands(torch.bfloat16, rows=2, width=70001), exact=True, launches=1)


def test_mul_add_keeps_the_layout_of_a(op_parity):
    _, b, c = operands()
    op_parity(npufuse.mul_add, torch.randn(5, 2, 40).transpose(0, 1), b, c, exact=True, launches=1)


@pytest.mark.parametrize("dim", [-1, 0, 1])
def test_swiglu_rounds_once(backend, dim):
    x = torch.randn(4, 6, 40).bfloat16()
    gate, up = x.double().chunk(2, dim)
    with fused(backend) as report:
        result = npufuse.swiglu(x, dim)
    assert report.launches == 1
    for each in (result, npufuse.swiglu(x, dim)):
        assert torch.equal(each, (functional.silu(gate) * up).bfloat16())


@pytest.mark.parametrize(
    ("x", "dim", "error", "message"),
    [
        (torch.ones(2, 4), 2, IndexError, "dim=2"),
        (torch.ones(()), -1, IndexError, "0 dims"),
        (torch.ones(2, 3), -1, ValueError, "even size"),
        (torch.ones(2, 4, dtype=torch.int32), -1, TypeError, "floating dtype"),
    ],
)
def test_swiglu_says_what_is_wrong(x, dim, error, message):
    with pytest.raises(error, match=message):
        npufuse.swiglu(x, dim)


def test_gradients_match_finite_differences():
    x = torch.randn(4, 2, dtype=torch.float64, requires_grad=True)
    for check in (torch.autograd.gradcheck, torch.autograd.gradgradcheck):
        assert check(npufuse.mul_add, operands(torch.float64, rows=2, width=3, requires_grad=True))
        assert check(npufuse.swiglu, (x,)) and check(npufuse.swiglu, (x, 0))


def test_gradients_are_fused(op_parity):
    reports = [
        *op_parity(npufuse.mul_add, *operands(requires_grad=True)).values(),
        *op_parity(npufuse.swiglu, torch.randn(2, 5, 40, requires_grad=True)).values(),
    ]
    assert {op for report in reports for op, _ in report.fallbacks} == {"aten.randn_like.default"}
