"""A long list that is recognised by the native test is described as if it had been walked."""

import pytest
import torch

from npufuse.lowering import key
from npufuse.torch_private import plain_kernels

OTHERS = {
    "like": lambda: torch.ones(4, 1, 4),
    "shape": lambda: torch.ones(5, 1, 4),
    "rank": lambda: torch.ones(4, 4),
    "strides": lambda: torch.ones(4, 1, 4).transpose(0, 2),
    "stride of a unit axis": lambda: torch.empty_strided((4, 1, 4), (4, 9, 1)),
    "dtype": lambda: torch.ones(4, 1, 4, dtype=torch.int32),
    "device": lambda: torch.ones(4, 1, 4, device="meta"),
    "negated": lambda: torch._neg_view(torch.ones(4, 1, 4)),
    "sparse": lambda: torch.ones(4, 1, 4).to_sparse(),
}


@pytest.mark.parametrize("name", OTHERS)
def test_one_member_that_differs_is_seen(name):
    usual = [torch.ones(4, 1, 4) for _ in range(key.MIN_LONG_LIST)]
    other, tensors = [*usual[:-1], OTHERS[name]()], []
    with plain_kernels():  # As in the mode's handler, the keys of lazy signs are off.
        (first,), (second,) = (key.describe([each], None, tensors, [], True) for each in (usual, other))
        walked = key.describe(other, None, [], [])
    assert key.decode(second) == list(map(key.decode, walked))
    assert (first is second) == (name == "like")
    assert list(map(id, tensors)) == list(map(id, usual + other))
