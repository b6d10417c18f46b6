"""Python's operators in a user's formula."""

import math

import pytest
import torch

import npufuse
from npufuse import Refusal, formula
from npufuse.lowering import registry


def declared(name, body, rule, dtype=torch.float32):
    op = torch.library.custom_op(f"npufuse_tests::{name}", body, mutates_args=(), schema="(Tensor x) -> Tensor")
    npufuse.pointwise(op, dtypes=[dtype])(rule)
    return op


def test_equal_and_unequal_compare_each_element(op_parity):
    def rule(x, where=formula.where):
        return where(x == 0, 7, x) + where(x != 1, x, 9) + where((x > 0) == (x < 2), x, 3) + where(2 != x, x, 5)  # noqa: SIM300

    op = declared("compares", lambda x: rule(x, torch.where), rule)
    op_parity(op, torch.tensor([0, -0.0, 1, 2, 3, torch.nan]), exact=True)


def test_powers_clamp_sign_and_rsqrt(op_parity):
    def rule(x, lib=formula):
        powers = x**2 + 2**x + abs(x) ** 1.5 + abs(x) ** x
        return powers + lib.clamp(x, -1, 0.5) + lib.clamp(x, max=x * x) + lib.sign(x) * lib.rsqrt(x**4 + 1)

    op_parity(declared("powers", lambda x: rule(x, torch), rule), torch.linspace(-2, 2, 41))


def test_a_number_left_to_its_default_is_a_value_too(op_parity):
    @torch.library.custom_op("npufuse_tests::phased", mutates_args=())
    def phased(x: torch.Tensor, phase: float = 0.5) -> torch.Tensor:
        return x * math.cos(phase)

    npufuse.pointwise(phased)(lambda x, phase: x * formula.cos(phase))
    op_parity(phased, torch.randn(9))


@pytest.mark.parametrize(
    ("rule", "words"),
    [
        (lambda x: x if x else -x, "use where"),
        (lambda x: x if x == 0 else -x, "use where"),
        (lambda x: max(x, 0), "use where"),
        (lambda x: torch.sin(x), "must be Tensor"),
        (lambda x: x.relu(), "no attribute 'relu'"),
        (lambda x: formula.exp(x, x), "exp was given 2 operands"),
        (lambda x: formula.where(x, x, 0), "must be a comparison"),
        (lambda x: formula.where(x > 0, 1, 0), "one operand must be a formula.Value"),
        (lambda x: (x > 0) * x, "cast the operands"),
        (lambda x: x & 1, "a type that lacks it"),
        (lambda x: 1.0, "returned 1.0"),
    ],
)
def test_a_mistake_raises_where_the_formula_is_declared_and_declares_nothing(rule, words):
    op = torch.library.custom_op(
        "npufuse_tests::mistaken", lambda x: x + 1, mutates_args=(), schema="(Tensor x) -> Tensor"
    )
    with pytest.raises(TypeError, match=f"the formula for npufuse_tests.mistaken.*{words}"):
        npufuse.pointwise(op)(rule)
    assert registry.find(torch.ops.npufuse_tests.mistaken.default) is None


@pytest.mark.parametrize(
    ("name", "bound", "refusal"), [("half", 0.5, Refusal.FLOAT_FOR_INTEGER), ("huge", 2.0**40, Refusal.SCALAR)]
)
def test_a_number_is_never_cut_to_fit_an_integer(op_parity, name, bound, refusal):
    op = declared(f"below_{name}", lambda x: x < bound, lambda x: x < bound, torch.int32)
    op_parity(op, torch.arange(-2, 3, dtype=torch.int32), refusal=refusal)
