"""Two storages on one memory, as `npu_change_data_ptr` makes them."""

import gc

import pytest
import torch
from torch_npu.utils import get_part_combined_tensor, npu_combine_tensors

import npufuse
from npufuse.refusal import Refusal


def ones():
    return torch.ones(64).npu()


def values(*tensors):
    return [set(tensor.cpu().tolist()) for tensor in tensors]


def test_an_alias_made_in_a_block_fuses_with_its_owner():
    g = ones()
    with npufuse.fusion(min_numel=0):
        flat = npu_combine_tensors([g])
    with npufuse.fusion() as report:
        g.add_(1)
        flat.mul_(10)
    assert values(g, flat) == [{20}, {20}] and (report.launches, report.ops_eager) == (1, 0)


@pytest.mark.parametrize("made_in_a_block", [False, True])
@pytest.mark.parametrize("read", [lambda x: x.cpu().tolist(), torch.Tensor.tolist, lambda x: (x + 0).tolist()])
def test_every_name_of_the_memory_sees_every_write(vendor, made_in_a_block, read):
    first, second = ones(), ones()
    with npufuse.fusion(min_numel=0, enabled=made_in_a_block):
        flat = npu_combine_tensors([first, second])
        part = get_part_combined_tensor(flat, 64, 64)
    with npufuse.fusion(min_numel=0) as report:
        second.add_(1)
        flat.mul_(10)
        assert set(read(part)) == {20} and set(read(first)) == {10}
        before = flat + 0
        part.add_(1)
        assert set(read(second)) == {21} and set(read(before)) == {10, 20}
    assert (Refusal.SHARED_MEMORY in {reason for _, reason in report.fallbacks}) != made_in_a_block


def test_a_pending_read_outlives_the_owner():
    g = ones()
    with npufuse.fusion(min_numel=0):
        flat = npu_combine_tensors([g])
        result = g + 1
        del flat, g
        gc.collect()
        scribbles = [torch.zeros(64).npu() for _ in range(8)]
    assert values(result, *scribbles) == [{2}] + [{0}] * 8


def test_a_pointer_to_an_alias_keeps_its_owner_from_being_deferred(vendor):
    g = ones()
    with npufuse.fusion(min_numel=0) as report:
        flat = npu_combine_tensors([g])
        g.data_ptr()
        flat.mul_(10)
    assert report.fallbacks["aten.mul_.Tensor", Refusal.SHARED_MEMORY] == 1
