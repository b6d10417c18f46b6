"""Pins the private names of torch_npu, and the behaviour that the runtime relies on."""

import pytest
import torch
import torch_npu

from npufuse.backends.ascend.device import flush_points
from npufuse.backends.ascend.device import torch_npu_private as private


def test_a_key_names_the_current_stream_and_gives_it_back():
    side = torch.npu.Stream()
    assert private.stream_key(0) == private.key_of(torch.npu.default_stream())
    with torch.npu.stream(side):
        assert private.stream_of(private.stream_key(0)) == side
        assert private.drained_stream(0) == side.npu_stream


def test_the_drained_stream_waits_for_the_task_queue(cann):
    source, target = torch.ones(8).pin_memory(), torch.empty(8, device="npu")
    before = cann.calls("aclrtMemcpyAsync")
    cann.set(copy_milliseconds=100)
    target.copy_(source, non_blocking=True)
    private.drained_stream(0)
    assert cann.calls("aclrtMemcpyAsync") == before + 1


def test_a_failed_task_queue_is_an_error(monkeypatch):
    monkeypatch.setattr(torch_npu._C, "_npu_getCurrentRawStream", lambda device: 0)
    with pytest.raises(RuntimeError, match="task queue has failed"):
        private.drained_stream(0)


def test_only_external_streams_refuse_events(external_stream):
    assert not private.takes_events(private.key_of(external_stream))
    with pytest.raises(RuntimeError, match=r"[Ee]xternal"):
        external_stream.record_event()
    for stream in (torch.npu.default_stream(), torch.npu.Stream(priority=-1), torch.npu.SyncLaunchStream()):
        assert private.takes_events(private.key_of(stream))


def test_every_flush_point_can_be_wrapped(monkeypatch):
    for owner, name in flush_points():
        assert callable(getattr(owner, name))
        monkeypatch.setattr(owner, name, getattr(owner, name))
