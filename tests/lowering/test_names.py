"""The names that people write, and the declared ops that they stand for."""

import pytest
import torch
from ops.oracle import fused
from torch.nn import functional

import npufuse.ops  # noqa: F401  # Importing it declares the ops.
from npufuse import Refusal
from npufuse.lowering import registry

CALLS = {
    "softmax": lambda x: x.softmax(-1),
    "log_softmax": lambda x: x.log_softmax(-1),
    "layer_norm": lambda x: functional.layer_norm(x, (6,)),
    "batch_norm": lambda x: functional.batch_norm(x, None, None, training=True),
    "linear": lambda x: functional.linear(x, x),
    "half": lambda x: x.half(),
}


def test_each_name_stands_for_declared_ops():
    declared = registry.names()
    assert [name for name, ops in registry.by_name().items() if not ops or not ops <= declared] == []


@pytest.mark.parametrize("name", CALLS)
def test_a_name_covers_what_its_function_sends_forward_and_backward(name):
    x = torch.randn(4, 6, requires_grad=True)
    upstream = torch.ones_like(CALLS[name](x))
    with fused(disable_ops=[*registry.by_name()[name], "add"]) as report:
        torch.autograd.grad(CALLS[name](x), x, upstream)
    assert {reason for _, reason in report.fallbacks} == {Refusal.DISABLED}
    assert not report.ops_fused + report.gemms
