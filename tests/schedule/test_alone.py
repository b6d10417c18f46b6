"""With default options, an op that has nothing to fuse with runs in PyTorch's own kernel."""

from dataclasses import replace

import pytest
import torch
from torch.nn import functional

import npufuse
from npufuse import Refusal
from npufuse.backends.cpu.backend import CpuBackend
from npufuse.runtime import flush

LONE = {
    "number": lambda x, y: x * 2,
    "keyword": lambda x, y: torch.add(x, y, alpha=3),
    "broadcast": lambda x, y: x / y[0],
    "transposed": lambda x, y: x.t() - y.t(),
    "comparison": lambda x, y: x > y,
    "in place": lambda x, y: x.addcmul_(y, y, value=0.5),
    "out": lambda x, y: torch.maximum(x, y, out=y),
    "slice write": lambda x, y: x[1:].copy_(y[0]),
    "cast": lambda x, y: x.to(torch.bfloat16),
    "text": lambda x, y: functional.gelu(x, approximate="tanh"),
    "reduction": lambda x, y: x.amax(0, keepdim=True),
    "loss": lambda x, y: functional.mse_loss(x, y),
    "weighted loss": lambda x, y: functional.binary_cross_entropy(x, y, y, reduction="sum"),
    "stages": lambda x, y: x.softmax(-1),
    "pieces": lambda x, y: torch.cat([x, y], 1),
}


@pytest.fixture(autouse=True)
def costs(monkeypatch):
    """Sets the ops that are known to be faster alone. There are none at first."""

    def declare(*names):
        monkeypatch.setattr(CpuBackend, "costs", replace(CpuBackend.costs, faster_alone=frozenset(names)))
        flush.plans.clear()

    declare()
    yield declare
    flush.plans.clear()


@pytest.mark.parametrize("name", LONE)
def test_a_lone_op_has_eagers_bits_and_builds_nothing(name):
    ours = torch.rand(512, 512), torch.rand(512, 512)
    theirs = [tensor.clone() for tensor in ours]
    with npufuse.fusion() as report:
        result = LONE[name](*ours)
    expected = LONE[name](*theirs)
    torch.testing.assert_close([result, *ours], [expected, *theirs], rtol=0, atol=0, check_stride=True)
    assert (report.launches, report.ops_fused) == (0, 0)
    assert [reason for _, reason in report.fallbacks] == [Refusal.ALONE]


def test_it_is_ours_if_that_is_faster_or_asked_for(costs):
    x = torch.randn(512, 512)
    with npufuse.fusion(min_numel=0) as asked:
        result = x * 2
    costs("mul")
    with npufuse.fusion() as faster:
        other = x * 2
    assert (asked.launches, faster.launches) == (1, 1) and torch.equal(result, x * 2) and torch.equal(other, result)
