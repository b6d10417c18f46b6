"""Making a view contiguous, and views of pending results."""

import pytest
import torch
from ops.oracle import fused

from npufuse import Refusal


@pytest.mark.parametrize(
    "view",
    [
        torch.randn(3, 1).expand(3, 5),
        torch.randn(4).expand(2, 4),
        torch.randn(3).unsqueeze(1).expand(3, 5),
        torch.randn(4, 6)[:, 1:4].expand(2, 4, 3),
        torch.randn(2, 3, 4).transpose(0, 1).expand(2, 3, 2, 4),
    ],
    ids=["column", "row", "unsqueezed", "slice", "permutation"],
)
def test_a_broadcast_made_contiguous_is_only_a_load(op_parity, view):
    for report in op_parity(lambda x: x.contiguous() * 2, view, exact=True, launches=1).values():
        assert report.ops_fused == 2


def test_a_reshape_never_copies(backend):
    x = torch.randn(6, 8)
    with fused(backend) as report:
        pending = x * 2
        views = x[2:5].reshape(4, 6), x[2:5].contiguous(), pending[2:5].reshape(24)
    assert [view.data_ptr() for view in views] == [x[2].data_ptr(), x[2].data_ptr(), pending[2].data_ptr()]
    assert (report.ops_fused, report.ops_eager) == (1, 0)


def test_a_clone_never_aliases(backend):
    x = torch.randn(6, 8)
    before = x.clone()
    with fused(backend) as report:
        first, second = x[2:5].clone(), x[2:5].clone()
        first.add_(1)
        x.zero_()
    assert not report.fallbacks
    assert torch.equal(first, before[2:5] + 1) and torch.equal(second, before[2:5]) and not x.any()


def test_a_clone_outlives_its_source(op_parity):
    op_parity(lambda x: (x * 2)[2:5].clone(), torch.randn(6, 8), exact=True, launches=1)


@pytest.mark.parametrize(
    "view",
    [lambda x: x.view(-1), lambda x: x.detach(), lambda x: x[1:, :, 2:], lambda x: x.transpose(0, 1)],
    ids=["reshape", "detach", "slice", "permute"],
)
def test_a_view_of_a_pending_result_stays_in_the_kernel(op_parity, view):
    op_parity(lambda x: view(x * 2) + 1, torch.randn(3, 4, 8), exact=True, launches=1)


@pytest.mark.parametrize("view", [torch.randn(4, 6)[:, ::2], torch.randn(4, 6)[:, :1]], ids=["stepped", "column"])
def test_only_ascend_refuses_a_gap_between_lanes(op_parity, view):
    op_parity(torch.neg, view, exact=True, refusal={"ascend-sim": Refusal.INNER_STRIDE})
