"""Python's operators in a user's formula."""

import pytest
import torch

import npufuse
from npufuse import Refusal, formula


def declared(name, body, rule, dtype=torch.float32):
    op = torch.library.custom_op(f"npufuse_tests::{name}", body, mutates_args=(), schema="(Tensor x) -> Tensor")
    npufuse.pointwise(op, dtypes=[dtype])(rule)
    return op


def test_equal_and_unequal_compare_each_element(op_parity):
    def rule(x, where=formula.where):
        return where(x == 0, 7, x) + where(x != 1, x, 9) + where((x > 0) == (x < 2), x, 3) + where(2 != x, x, 5)  # noqa: SIM300

    op = declared("compares", lambda x: rule(x, torch.where), rule)
    op_parity(op, torch.tensor([0, -0.0, 1, 2, 3, torch.nan]), exact=True)


@pytest.mark.parametrize(
    ("name", "rule"),
    [("branches", lambda x: x if x else -x), ("tests", lambda x: x if x == 0 else -x), ("bounds", lambda x: max(x, 0))],
)
def test_a_branch_on_a_value_raises(name, rule):
    op = declared(name, lambda x: x + 1, rule)
    with npufuse.fusion(min_numel=0), pytest.raises(TypeError, match="use where"):
        op(torch.ones(4))


@pytest.mark.parametrize(
    ("name", "bound", "refusal"), [("half", 0.5, Refusal.FLOAT_FOR_INTEGER), ("huge", 2.0**40, Refusal.SCALAR)]
)
def test_a_number_is_never_cut_to_fit_an_integer(op_parity, name, bound, refusal):
    op = declared(f"below_{name}", lambda x: x < bound, lambda x: x < bound, torch.int32)
    op_parity(op, torch.arange(-2, 3, dtype=torch.int32), refusal=refusal)
