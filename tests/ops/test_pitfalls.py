"""Cases that an op fuser easily gets wrong, each with eager's answer written out."""

import math
import threading

import pytest
import torch
from ops.oracle import fused, same_bits
from torch.nn import functional

import npufuse
from npufuse import Refusal

aten, inf, nan = torch.ops.aten, math.inf, math.nan


@pytest.fixture
def compute(backend):
    """Calls a function in a block, where all of it must be fused."""

    def run(function, *args, **kwargs):
        with fused(backend) as report:
            result = function(*args, **kwargs)
        assert (report.launches or report.gemms) and not report.fallbacks
        return result

    return run


def assert_bits(tensor, values):
    assert same_bits(tensor, torch.tensor(values, dtype=tensor.dtype)).all(), tensor


def test_gelu_backward_uses_the_formula_that_was_asked_for(compute):
    x = torch.linspace(-4, 4, 81)
    slope = torch.special.ndtr(x.double()) + x * torch.exp(-x.double().square() / 2) / math.sqrt(2 * math.pi)
    torch.testing.assert_close(compute(aten.gelu_backward, torch.ones(81), x), slope.float())


def test_floor_divide_follows_the_exact_remainder(compute):
    assert_bits(compute(torch.floor_divide, torch.tensor([1, -1, inf]), torch.tensor([0.1, inf, 2])), [9, -1, nan])


def test_int32_arithmetic_never_passes_through_float(compute):
    x = torch.tensor([16777217, 1], dtype=torch.int32)
    results = compute(lambda: (x + 2, x * 16777217, torch.add(x, x, alpha=16777217)))
    assert [each.tolist() for each in results] == [[16777219, 3], [33554433, 16777217], [50331650, 16777218]]


def test_a_scalar_is_rounded_before_a_16_bit_comparison(compute):
    assert compute(torch.eq, torch.full((3,), 0.1, dtype=torch.bfloat16), 0.1).all()


def test_a_scalar_is_rounded_before_an_add_but_not_before_a_mul(op_parity):
    op_parity(lambda x: (x + 0.1, x - 0.1, x * 0.1, x / 0.1), torch.randn(999).bfloat16(), exact=True)


def test_tanh_does_not_cancel_near_zero(compute):
    x = torch.tensor([1e-8, 1e-6, -0.0])
    result = compute(torch.tanh, x)
    torch.testing.assert_close(result, x, rtol=3e-7, atol=0)
    assert result[2].signbit()


def test_silu_backward_of_a_huge_input_passes_the_gradient(compute):
    assert_bits(compute(aten.silu_backward, torch.tensor([3.0, 5]), torch.tensor([2.0**24, 1e8])), [3, 5])


def test_nan_propagates(compute):
    x, y = torch.tensor([nan, nan]), torch.tensor([1.0, -1])
    binary = [(function, pair) for function in (torch.maximum, torch.minimum) for pair in [(x, y), (y, x)]]
    results = compute(lambda: [x.relu(), functional.leaky_relu(x), x.tanh(), *(f(*pair) for f, pair in binary)])
    assert torch.stack(results).isnan().all()


def test_leaky_relu_with_slope_zero_still_multiplies(compute):
    assert_bits(compute(functional.leaky_relu, torch.tensor([-inf, -1]), 0.0), [nan, -0.0])


def test_a_float16_op_rounds_once(compute):
    x, a, b = torch.full((3, 4), 300.0).half()
    x, y, z = -200 * x, -200 * x, -200 * x

    def update():
        torch._foreach_addcmul_([y], [a], [b])
        torch._foreach_addcdiv_([z], [a], [b], value=60000)
        return x.add(a, alpha=300), y, z

    assert_bits(torch.stack(compute(update)), [[30000] * 4, [30000] * 4, [0] * 4])


def test_foreach_add_rounds_its_scalar_as_eager_does(op_parity):
    op_parity(lambda x: torch._foreach_add_([x], 0.1), torch.randn(999).bfloat16(), exact=True)


def ones(*shape, dtype=torch.float32):
    return torch.ones(shape, dtype=dtype)


ERRORS = {
    "float_into_int": lambda: ones(3, dtype=torch.int32).mul_(0.5),
    "float_alpha_on_ints": lambda: ones(3, dtype=torch.int32).add(1, alpha=0.5),
    "result_larger_than_target": lambda: ones(3).add_(ones(2, 3)),
    "partial_overlap": lambda: (z := ones(5))[1:].mul_(z[:-1]),
    "target_overlaps_itself": lambda: ones(1).expand(3).mul_(2),
    "out_of_a_lower_category": lambda: torch.exp(ones(3), out=ones(3, dtype=torch.int32)),
    "out_of_a_lower_category_for_a_scalar_base": lambda: torch.pow(2, ones(3), out=ones(3, dtype=torch.int32)),
    "softmax_out_of_another_dtype": lambda: aten._softmax.out(ones(3), 0, False, out=ones(3, dtype=torch.float16)),
    "repeated_dim": lambda: ones(2, 3).sum((1, -1)),
    "dim_out_of_range": lambda: ones(2, 3).sum(2),
    "inner_sizes_differ": lambda: ones(2, 3) @ ones(4, 2),
    "mm_of_a_batch": lambda: torch.mm(ones(1, 2, 3), ones(3, 2)),
    "bmm_of_a_matrix": lambda: torch.bmm(ones(2, 3), ones(1, 3, 2)),
    "bmm_of_unequal_batches": lambda: torch.bmm(ones(2, 2, 3), ones(1, 3, 2)),
    "bmm_out_of_another_dtype": lambda: torch.bmm(ones(1, 2, 2), ones(1, 2, 2), out=ones(1, 2, 2).half()),
    "addend_of_another_dtype": lambda: torch.addmm(ones(2), ones(2, 2).half(), ones(2, 2).half()),
    "unread_addend_of_another_shape": lambda: torch.addmm(ones(3), ones(2, 2), ones(2, 2), beta=0),
    "eval_batch_norm_without_statistics": lambda: functional.batch_norm(ones(2, 3), None, None),
    "integer_division_by_zero": lambda: ones(3, dtype=torch.int32) // 0,
}


@pytest.mark.parametrize("case", ERRORS)
def test_eagers_error_is_raised_at_the_call(case):
    with pytest.raises(RuntimeError if case != "dim_out_of_range" else IndexError) as eager:
        ERRORS[case]()
    with fused(disable_ops=["ones", "cast"]), pytest.raises(eager.type) as ours:
        ERRORS[case]()
    assert str(ours.value) == str(eager.value)


def test_out_is_resized_or_keeps_its_strides(op_parity):
    x = torch.randn(4, 6)
    op_parity(lambda x, out: torch.neg(x, out=out), x, torch.empty(0), refusal=Refusal.ARGUMENTS)
    op_parity(lambda x, room: torch.neg(x, out=room[:, 1:7]), x, torch.zeros(4, 8), exact=True)
    op_parity(lambda x, room: torch.sum(x, 0, out=room[1]), x, torch.zeros(3, 6))


def test_sum_computes_in_the_dtype_of_out(op_parity):
    x, out = torch.full((1000,), 100.0).half(), torch.zeros(())
    op_parity(lambda x, out: torch.sum(x, 0, dtype=torch.float32, out=out), x, out, exact=True)
    op_parity(lambda x, out: torch.sum(x, 0, out=out), x, out, exact=True, refusal=Refusal.ARGUMENTS)


def test_an_addend_of_length_one_broadcasts(compute):
    assert_bits(compute(torch.addmm, ones(1), ones(2, 3), ones(3, 2)), [[4, 4], [4, 4]])


def test_addmm_scales_before_it_rounds(compute):
    zero, x = torch.zeros(2).half(), torch.full((2, 2), 300.0).half()
    assert_bits(compute(torch.addmm, zero, x, x, alpha=0.01), [[1800, 1800], [1800, 1800]])


def test_eval_batch_norm_saves_no_statistics(compute):
    results = compute(aten.native_batch_norm, ones(2, 3), None, None, ones(3), ones(3), False, 0.1, 1e-5)
    assert [result.shape for result in results] == [(2, 3), (0,), (0,)]


def test_a_result_keeps_its_inputs_dim_order(compute):
    assert compute(torch.neg, torch.randn(2, 3, 4).permute(2, 0, 1)).stride() == (1, 12, 4)


def test_swiglu_of_a_pending_result(op_parity):
    op_parity(lambda x: npufuse.swiglu(x * 2), torch.randn(4, 16), launches=1)


def test_a_write_waits_for_every_earlier_read(op_parity):
    op_parity(lambda a: (a[1:] * 2, a * 3, a.add_(1)), torch.randn(9), exact=True)


def test_foreach_in_place_over_views_of_one_buffer(op_parity):
    op_parity(lambda flat: torch._foreach_mul_(flat.split([5, 9, 2]), [2.0, 3.0, 4.0]), torch.randn(16), exact=True)


def test_the_last_write_to_out_wins(op_parity):
    def twice(x, out):
        torch.neg(x, out=out)
        return aten.gelu.out(x, approximate="tanh", out=out)

    op_parity(twice, torch.randn(9), torch.zeros(9), launches=1)


def test_another_thread_sees_finished_data(compute):
    x, seen = ones(3), []

    def hand_over():
        pending = -x
        thread = threading.Thread(target=lambda: seen.append(pending.sum().item()))
        thread.start()
        thread.join()

    compute(hand_over)
    assert seen == [-3]


def test_rank_above_eight(op_parity):
    x = torch.randn((2,) * 10)
    op_parity(torch.neg, x, exact=True)
    op_parity(torch.add, x, x.permute(*reversed(range(10))), refusal=Refusal.RANK)


def test_in_place_ops_and_sums_do_not_end_the_kernel(op_parity):
    op_parity(lambda x: x.div_(x.mul_(2).exp_().sum(1, keepdim=True)), torch.randn(4, 9), launches=1)


def test_common_neighbours_do_not_end_the_kernel(op_parity):
    def block(x, counts):
        y = (1 - (x - 1).erf()).clamp(0.1, 1.5).log().softmax(-1)
        return y * y.mean(-1, keepdim=True).rsqrt() * (counts > 2)

    op_parity(block, torch.randn(4, 9), torch.randint(5, (4, 9), dtype=torch.int32), launches=1)


def test_bmm_never_ignores_an_output_dtype():
    x = ones(1, 2, 2, dtype=torch.float16)
    with fused(), pytest.raises(NotImplementedError, match="CPU"):
        torch.bmm(x, x, out_dtype=torch.float32)
