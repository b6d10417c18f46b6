"""Code that reaches NPU memory without passing the mode: torch_npu's ops above it, extensions and collectives."""

import ctypes
import threading

import pytest
import torch
import torch.nn.functional as F
from torch_npu._C._distributed_c10d import ProcessGroupHCCL

import npufuse


@pytest.mark.parametrize("is_pending", [False, True])
def test_one_hot(vendor, is_pending):
    host = torch.randint(4, (50,))
    classes = host.npu()
    with npufuse.fusion(min_numel=0) as report:
        result = F.one_hot(classes + 1 if is_pending else classes, 5)
    assert torch.equal(result.cpu(), F.one_hot(host + is_pending, 5)) and report.launches >= is_pending


def test_what_fill_diagonal_overwrites_is_launched_first():
    x = torch.ones(64, 64).npu()
    with npufuse.fusion(min_numel=0) as report:
        (x * 2 + 1).fill_diagonal_(0)
        assert report.launches == 1


def test_a_flush_starts_no_vendor_op_inside_another(cann):
    x, opapi = torch.ones(72, 72).npu(), ctypes.CDLL("libopapi.so")
    x.t().contiguous()
    nested = cann.calls("an op inside another")
    with npufuse.fusion(min_numel=0) as report:
        product = x @ x
        opapi.InitHugeMemThreadLocal(None, False)  # As an extension does, before it takes its tensors' addresses.
        product.data_ptr()
        opapi.UnInitHugeMemThreadLocal(None, False)
        assert report.gemms == 1
    assert cann.calls("an op inside another") == nested


def test_a_look_at_a_format_and_a_result_saved_for_the_backward_flush_nothing(idle_device):
    x = torch.empty(37, 41, device="npu", requires_grad=True)
    with npufuse.fusion(min_numel=0) as report:
        (gradient,) = torch.autograd.grad((x * 2).softmax(-1).tanh(), x, x.detach())
        gradient.data.mul_(2)
        assert report.launches == 0
    assert report.launches == 1 and not report.fallbacks


def test_a_vendors_op_flushes_only_what_it_touches():
    x = torch.ones(1000).npu()
    with npufuse.fusion(min_numel=0) as report:
        touched, _other = x * 2 + 1, x * 2 + 1
        torch.ops.npu.npu_fast_gelu(touched)
        assert report.ops_fused == 2


def test_another_thread_reads_a_pending_result():
    host, found = torch.randn(1000), []
    x = host.npu()
    with npufuse.fusion(min_numel=0) as report:
        result = x * 2 + 1
        reader = threading.Thread(target=lambda: found.append(result.cpu()))
        reader.start(), reader.join()
    assert torch.equal(found[0], host * 2 + 1) and report.launches == 1


@pytest.mark.parametrize("name", ["batch_isend_irecv", "reduce_scatter_tensor_uneven", "all_gather_into_tensor_uneven"])
def test_a_collective_that_skips_the_dispatcher_comes_after_pending_calls(name):
    """There is no HCCL here, so the call gets no further than its arguments."""
    x = torch.ones(1000).npu()
    with npufuse.fusion(min_numel=0) as report:
        _result = x * 2 + 1
        with pytest.raises(TypeError, match="incompatible function arguments"):
            getattr(ProcessGroupHCCL, name)(None)
        assert report.launches == 1
