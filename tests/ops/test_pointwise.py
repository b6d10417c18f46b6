"""Torch's own tags say which ops are pointwise. Each has a formula, or a reason here to have none."""

import math
import re

import pytest
import torch
import torch.nn.functional as F
from ops import calls
from ops.interpreted import interpreted
from ops.oracle import SLACK_ULP, assert_as_eager, distance, fused, leaves, same_bits, ulp

from npufuse import Refusal
from npufuse.lowering import registry
from npufuse.torch_private import has_kernel

aten = torch.ops.aten

WITHOUT_FORMULA = {
    r"_?conj_physical_?\..*": "only a complex tensor reaches these",
    r"equal\.default": "it returns one Python bool",
    r"(gcd|lcm|igammac?_?|special_zeta)\..*": "it loops for as long as each element's value requires",
    r"special_\w+_polynomial_\w+\..*": "it loops up to a degree that each element gives",
    r"mvlgamma_?\..*": "it is a sum of any number of lgammas, which is more than a kernel holds",
    r"(i0_?|special_(i0e|i1e?|\w*bessel_\w+|airy_ai))\..*": "Bessel and Airy functions are rarely used",
    r"special_(erfcx|ndtri|log_ndtr)\..*": "these forms of the normal distribution's tail are rarely used",
    r"frexp\.Tensor_out": "no out= form with two targets is fused; the plain form is",
    r"polygamma_\.default": "its arguments are in another order than those of the plain form, which is fused",
}


def test_every_pointwise_op_has_a_formula_or_a_reason():
    """A composite op reaches the mode as the ops that it calls."""
    names = {name.removeprefix("aten::").partition(".")[0] for name in torch._C._dispatch_get_all_op_names()}
    tagged = [op for name in names for op in registry.overloads("aten", name) if torch.Tag.pointwise in op.tags]
    left = [op.__name__ for op in tagged if not (registry.find(op) or has_kernel(op, "CompositeImplicitAutograd"))]
    assert len(tagged) > 400
    assert not [name for name in left if not any(re.fullmatch(pattern, name) for pattern in WITHOUT_FORMULA)]
    assert not [pattern for pattern in WITHOUT_FORMULA if not any(re.fullmatch(pattern, name) for name in left)]


def test_the_backward_of_every_pointwise_op_has_formulas_too():
    scene, left, count = calls.Scene((3, 8), [torch.float32], numbers=calls.plain_numbers(torch.float32)), set(), 0
    forms = [form for form in calls.fused_forms("auto", torch.float32) if form.declaration.is_pointwise]
    with interpreted():
        for call in calls.batch_of(forms, scene):
            call = calls.copied(call)
            inputs = [
                x.requires_grad_() for x in leaves(call.arguments) if torch.is_tensor(x) and x.is_floating_point()
            ]
            result = leaves(calls.attempt(call))[0]
            if result is None or not result.requires_grad:
                continue
            with fused() as report:
                gradients = calls.attempt(lambda y=result, x=inputs: torch.autograd.grad(y.sum(), x, allow_unused=True))
                count += gradients is not None
                del gradients
            left |= {(call.op.__name__, op) for op, reason in report.fallbacks if reason is Refusal.UNSUPPORTED_OP}
    assert count > 150 and left <= {("sgn.default", "aten._efficientzerotensor.default")}  # That computes nothing.


def test_a_preference_loss_fuses_forward_and_backward(op_parity):
    chosen, rejected = (torch.randn(7, 33).mul(30).requires_grad_() for _ in range(2))
    op_parity(lambda chosen, rejected: -F.logsigmoid(chosen - rejected), chosen, rejected)


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64], ids=str)
def test_powers_of_two_and_ten_are_exact(backend, dtype):
    """Programs take the floor of these logarithms."""
    if backend == "ascend-sim" and dtype is torch.float64:
        pytest.skip("Ascend has no float64")
    info = torch.finfo(dtype)
    twos = torch.arange(math.log2(info.tiny * info.eps), math.floor(math.log2(info.max / 3)) + 2, dtype=dtype)
    tens = torch.arange(0, 11 if dtype is torch.float32 else 23, dtype=dtype)
    of_two, of_ten = (torch.tensor([base**n for n in ns.tolist()], dtype=dtype) for base, ns in ((2, twos), (10, tens)))
    with fused(backend) as report:
        results = twos.exp2(), of_two.log2(), of_ten.log10()
    assert report.launches and not report.fallbacks
    assert all(map(torch.equal, results, (of_two, twos, tens)))


def any_floats(dtype, count=40_000):
    """Every pair of extreme values, then pairs of any bit patterns, then pairs of like size."""
    bits = torch.randint(256, (2, count * dtype.itemsize), dtype=torch.uint8)
    extremes = torch.cartesian_prod(*[calls.extremes(dtype)] * 2).T
    return torch.cat([extremes, bits.view(dtype), torch.randn(2, count).to(dtype)], 1).unbind()


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.float16], ids=str)
def test_ops_on_a_floats_bits_give_eagers_bits(backend, dtype):
    def function(x, y, n):
        scaled = [] if is_a_power and backend == "ascend-sim" else [x.ldexp(n)]
        return x.nextafter(y), *x.frexp(), *scaled, x.copysign(y.nan_to_num()), x.round(decimals=2)

    is_a_power = has_kernel(torch.ops.aten.ldexp.Tensor, "CompositeImplicitAutograd")  # In torch 2.9, it calls `pow`.
    x, y = any_floats(dtype)
    n = torch.randint(-300, 300, x.shape, dtype=torch.int32)
    with fused(backend) as report:
        results = function(x, y, n)
    assert report.launches and not report.fallbacks
    assert_as_eager(results, function(x, y, n), None, agree=same_bits, excuse=None)


@pytest.mark.parametrize("function", [torch.atan2, torch.hypot])
def test_binary_functions_are_within_the_bound_everywhere(backend, function):
    x, y = any_floats(torch.float32)
    with fused(backend) as report:
        result = function(x, y)
    exact = function(x.double(), y.double())
    assert report.launches and not report.fallbacks
    assert (distance(result, exact) / ulp(exact.nan_to_num(0), torch.float32)).max() <= SLACK_ULP
    assert torch.equal(result.signbit()[~exact.isnan()], exact.signbit()[~exact.isnan()])


@pytest.mark.parametrize("pads", [(12, 1), (0, 0, 2, 11), (1, 5, 4, 3), (1, 0, 0, 1, 0, 3)], ids=str)
def test_replicate_padding_and_its_backward(op_parity, pads):
    x = torch.randn((2, 3, 4, 3, 9)[-len(pads) // 2 - 2 :], requires_grad=True)
    single_columns = {"ascend-sim": "inner_stride" if any(pads[:2]) else None}
    op_parity(lambda x: F.pad(x * 2, pads, mode="replicate"), x, refusal=single_columns)
