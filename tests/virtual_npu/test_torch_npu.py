"""Pins the private names of torch_npu, and the behaviour that the runtime relies on."""

import pytest
import torch
import torch_npu

from npufuse.backends.ascend.device import flush_points
from npufuse.backends.ascend.device import torch_npu_private as private


def test_a_key_names_the_current_stream_and_selects_it():
    side = torch.npu.Stream()
    with torch.npu.stream(side):
        key = private.stream_key(0)
    assert key == (side.stream_id, 0, private.DEVICE_TYPE)
    with private.Selection(key):
        assert private.drained_stream(0) == side.npu_stream


def test_the_drained_stream_waits_for_the_task_queue(cann):
    source, target = torch.ones(8).pin_memory(), torch.empty(8, device="npu")
    before = cann.calls("aclrtMemcpyAsync")
    cann.set(copy_milliseconds=100)
    target.copy_(source, non_blocking=True)
    private.drained_stream(0)
    assert cann.calls("aclrtMemcpyAsync") == before + 1


@pytest.mark.parametrize("index", [0, 1])
@pytest.mark.parametrize(("shape", "strides"), [((), ()), ((0, 3), (3, 1)), ((2, 3, 4, 5), (60, 1, 15, 3))])
def test_the_quick_allocation_gives_what_empty_strided_gives(index, shape, strides):
    def facts(x):
        return x.device, x.dtype, x.shape, x.stride(), x.untyped_storage().nbytes(), torch_npu.get_npu_format(x)

    expected = torch.empty_strided(shape, strides, dtype=torch.half, device=f"npu:{index}")
    assert facts(private.allocator(index, shape, strides, torch.half)()) == facts(expected)


def test_every_flush_point_can_be_wrapped(monkeypatch):
    for owner, name in flush_points():
        assert callable(getattr(owner, name))
        monkeypatch.setattr(owner, name, getattr(owner, name))
