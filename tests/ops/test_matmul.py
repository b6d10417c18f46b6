"""Matrix products as graph nodes: their routes, their epilogues and their settings."""

import pytest
import torch
from ops.oracle import fused
from torch.nn import functional
from torch.utils.flop_counter import FlopCounterMode

from npufuse import Refusal
from npufuse.runtime import gemm


@pytest.fixture
def products(monkeypatch):
    """For each call of the vendor's GEMM: its destination, its operands and the precision then in force."""
    seen, multiply = [], gemm.multiply

    def record(out, operands, factors):
        seen.append((out, operands, torch.get_float32_matmul_precision()))
        multiply(out, operands, factors)

    monkeypatch.setattr(gemm, "multiply", record)
    return seen


def whole(*shape, dtype=torch.float32):
    """Small integers, whose products are exact in any order."""
    return torch.randint(-4, 5, shape).to(dtype)


def bmm_operands(backend, products, left, right):
    """Checks a batched product, and returns the shapes that reached the GEMM. They must be the caller's memory."""
    with fused(backend) as report:
        result = torch.bmm(left, right)
    torch.testing.assert_close(result, torch.bmm(left, right), rtol=0, atol=0, check_stride=True)
    assert report.gemms == 1 and not report.fallbacks
    ((_, operands, _),) = products
    assert [operand.data_ptr() for operand in operands] == [left.data_ptr(), right.data_ptr()]
    return [tuple(operand.shape) for operand in operands]


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.float16], ids=str)
class TestRoutes:
    @pytest.mark.parametrize("transposed", [False, True])
    def test_an_expanded_right_operand_folds_into_one_product(self, backend, products, dtype, transposed):
        right = whole(6, 5, dtype=dtype).t() if transposed else whole(5, 6, dtype=dtype)
        assert bmm_operands(backend, products, whole(3, 4, 5, dtype=dtype), right.expand(3, 5, 6)) == [(12, 5), (5, 6)]

    def test_an_expanded_left_operand_is_restored(self, backend, products, dtype):
        left, right = whole(4, 5, dtype=dtype).expand(3, 4, 5), whole(3, 5, 6, dtype=dtype)
        assert bmm_operands(backend, products, left, right) == [(1, 4, 5), (3, 5, 6)]

    def test_a_row_slice_is_not_copied(self, backend, products, dtype):
        left, right = whole(3, 10, 5, dtype=dtype)[:, 2:6], whole(5, 6, dtype=dtype).expand(3, 5, 6)
        assert bmm_operands(backend, products, left, right) == [(3, 4, 5), (1, 5, 6)]

    def test_both_expanded_multiply_once_and_keep_the_batch(self, backend, products, dtype):
        left, right = whole(4, 5, dtype=dtype).expand(3, 4, 5), whole(5, 6, dtype=dtype).expand(3, 5, 6)
        assert bmm_operands(backend, products, left, right) == [(4, 5), (5, 6)]


@pytest.mark.parametrize(
    "out", [torch.ones(3, 4, 6), torch.ones(3, 4, 9)[..., :6], torch.ones(4, 3, 6).transpose(0, 1)]
)
def test_out_keeps_its_strides(op_parity, out):
    left, right = whole(3, 4, 5), whole(5, 6).expand(3, 5, 6)
    op_parity(lambda a, b, out: torch.bmm(a, b, out=out), left, right, out, exact=True)


def test_an_empty_out_is_resized_by_eager(op_parity):
    arguments = whole(3, 4, 5), whole(3, 5, 6), torch.empty(0)
    op_parity(lambda a, b, out: torch.bmm(a, b, out=out), *arguments, refusal=Refusal.ARGUMENTS, exact=True)


def test_out_may_be_the_addend_but_not_a_factor(op_parity):
    op_parity(lambda c, a, b: c.addmm_(a, b, beta=2, alpha=3), whole(4, 6), whole(4, 5), whole(5, 6), exact=True)
    op_parity(lambda a, b: torch.mm(a, b, out=a), whole(1, 1), whole(1, 1), refusal=Refusal.OVERLAP)


def test_the_epilogue_is_one_kernel_in_the_products_own_memory(backend, products):
    x, weight, bias, residual = whole(8, 5), whole(6, 5), whole(6), whole(8, 6)
    with fused(backend) as report:
        result = functional.linear(x, weight, bias).relu() * 2 + residual
    assert torch.equal(result, functional.linear(x, weight, bias).relu() * 2 + residual)
    assert (report.gemms, report.launches) == (1, 1)
    assert products[0][0].data_ptr() == result.data_ptr()


def test_a_zero_beta_never_reads_the_addend(op_parity):
    addend = torch.full((4, 6), torch.nan)
    op_parity(lambda c, a, b: torch.addmm(c, a, b, beta=0).isnan().any(), addend, whole(4, 5), whole(5, 6))


def test_precision_is_as_it_stood_at_the_call(backend, products):
    a, b = whole(4, 5), whole(5, 6)
    try:
        with fused(backend):
            first = a @ b
            torch.set_float32_matmul_precision("medium")
            second = a @ b
            torch.set_float32_matmul_precision("highest")
    finally:
        torch.set_float32_matmul_precision("highest")
    assert [precision for _, _, precision in products] == ["highest", "medium"]
    assert torch.equal(first, a @ b) and torch.equal(second, a @ b)


@pytest.mark.parametrize("counter_inside", [True, False])
def test_a_flop_counter_counts_as_in_eager(counter_inside):
    x, weight = whole(3, 4, 5).requires_grad_(), whole(5, 6).requires_grad_()

    def step():
        result = torch.bmm(x, weight.expand(3, 5, 6)) + x @ weight
        return result, torch.autograd.grad(result, (x, weight), torch.ones(3, 4, 6))

    with FlopCounterMode(display=False) as eager:
        step()
    counter, block = FlopCounterMode(display=False), fused()
    outer, inner = (block, counter) if counter_inside else (counter, block)
    with outer as first, inner:
        _kept = step()
    assert counter.get_flop_counts() == eager.get_flop_counts() and eager.get_total_flops()
    assert not counter_inside or first.gemms == 6


def test_ascend_refuses_a_side_that_its_gemm_cannot_address(op_parity):
    reports = op_parity(torch.mm, whole(2, 65281), whole(65281, 2), refusal={"ascend-sim": Refusal.MATRIX_SHAPE})
    assert reports["cpu"].gemms == 1
