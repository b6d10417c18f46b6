"""`torch.compile(backend="npufuse")` on NPU tensors."""

import copy
from functools import partial

import pytest
import torch
import torch.nn.functional as F
import torch_npu
from torch import nn
from torch.testing import assert_close
from virtual_npu.test_models import assert_trained_alike, train
from virtual_npu.test_ops import in_nz

import npufuse


@pytest.fixture(autouse=True)
def fresh():
    torch.compiler.reset()
    npufuse.compiled_report(reset=True)


def compiled(function, dynamic=None, **options):
    return torch.compile(
        function, backend="npufuse", fullgraph=True, dynamic=dynamic, options={"min_numel": 0, **options}
    )


def in_turn(layers, x):
    for layer in layers:
        x = layer(x)
    return x


def chain(x, y):
    return F.silu(x * y + 0.5).tanh() * x


@pytest.mark.parametrize("device", ["npu:0", "npu:1"])
def test_a_chain_and_its_backward_at_several_sizes(device):
    function = compiled(chain, dynamic=True)
    for rows in (67, 5, 67):
        host = [torch.randn(rows, 301, requires_grad=True) for _ in range(2)]
        there, seed = [x.detach().to(device).requires_grad_() for x in host], torch.randn(rows, 301)
        ours, theirs = function(*there), chain(*host)
        assert_close(ours.cpu(), theirs)
        gradients = torch.autograd.grad(ours, there, seed.to(device))
        assert_close(gradients, torch.autograd.grad(theirs, host, seed), check_device=False)
    report = npufuse.compiled_report()
    assert report.ops_eager == 0 < report.launches <= 6, report
    assert torch.npu.current_device() == 0


def test_each_call_runs_on_the_stream_that_is_current(cann):
    function, side = compiled(lambda x: x * 2 + 1), torch.npu.Stream()
    function(torch.randn(1000).npu())
    source = torch.randn(1000).pin_memory()
    with torch.npu.stream(side):
        cann.set(copy_milliseconds=100)
        result = function(source.to("npu", non_blocking=True)).cpu()
    assert torch.equal(result, source * 2 + 1)


def test_a_private_format_is_left_to_torch_npu():
    function = compiled(lambda x: x * 2 + 1)
    function(torch.ones(2, 32, 32).half().npu())
    npufuse.compiled_report(reset=True)
    function(in_nz(2, 32, 32))
    assert npufuse.compiled_report().fallbacks["aten.mul.Tensor", npufuse.Refusal.PRIVATE_FORMAT] == 1


def test_results_have_torch_npus_strides_and_gelu(vendor):
    def function(x):
        return F.gelu(x * 2), x + 1

    x = torch.randn(40, 24).npu().t()
    results, expected = compiled(function)(x), function(x)
    assert [y.stride() for y in results] == [y.stride() for y in expected]
    assert_close([y.cpu() for y in results], [y.cpu() for y in expected])
    assert npufuse.compiled_report().launches


@pytest.mark.parametrize("left_to_torch_npu", [(), ("native_batch_norm_backward",)], ids=str)
def test_a_batch_norm_network(vendor, left_to_torch_npu):
    model = nn.Sequential(nn.Conv2d(3, 8, 3), nn.BatchNorm2d(8), nn.ReLU(), nn.Conv2d(8, 2, 3))
    there, batch = copy.deepcopy(model).npu(), (10 * torch.randn(4, 3, 8, 8), torch.randn(4, 2, 4, 4))
    expected = train(model, batch, torch.optim.SGD(model.parameters(), 0.1))
    there.forward = compiled(partial(in_turn, there), disable_ops=left_to_torch_npu)
    assert_trained_alike(train(there, batch, torch.optim.SGD(there.parameters(), 0.1)), expected)
    assert_close(there.state_dict(), model.state_dict(), check_device=False)
    assert npufuse.compiled_report().launches


def test_a_compiled_model_beside_a_fused_optimizer_of_torch_npu(vendor):
    model = nn.Sequential(nn.Linear(16, 24), nn.Tanh(), nn.Linear(24, 8))
    there, batch = copy.deepcopy(model).npu(), (torch.randn(12, 16), torch.randn(12, 8))
    expected = train(model, batch, torch.optim.AdamW(model.parameters(), 0.01), steps=5)
    there.forward = compiled(partial(in_turn, there))
    with npufuse.fusion(min_numel=0):
        losses = train(there, batch, torch_npu.optim.NpuFusedAdamW(there.parameters(), 0.01), steps=5)
    assert_trained_alike(losses, expected)
