"""Training in which fused ops and torch_npu's own meet, against the CPU."""

import copy
import subprocess
import sys
from contextlib import nullcontext
from functools import partial

import pytest
import torch
import torch.nn.functional as F
import torch_npu
from torch import nn
from torch.testing import assert_close

import npufuse
from npufuse.backends.ascend.device import conventions

pytestmark = pytest.mark.usefixtures("vendor")


def train(model, batch, optimizer, each_step=nullcontext, steps=4):
    device, losses = next(model.parameters()).device, []
    x, target = (tensor.to(device) for tensor in batch)
    for _ in range(steps):
        with each_step():
            optimizer.zero_grad()
            loss = F.mse_loss(model(x), target)
            loss.backward()
            optimizer.step()
        losses.append(loss.detach())
    return [loss.item() for loss in losses]


def assert_trained_alike(losses, expected):
    assert_close(torch.tensor(losses), torch.tensor(expected), rtol=1e-5, atol=0)
    assert expected[-1] < 0.95 * expected[0]


@pytest.mark.parametrize(
    "left_to_torch_npu", [(), ("native_batch_norm",), ("native_batch_norm_backward",), None], ids=str
)
def test_a_batch_norm_network(left_to_torch_npu):
    """With None, the default options choose."""
    options = {} if left_to_torch_npu is None else {"min_numel": 0, "disable_ops": left_to_torch_npu}
    model = nn.Sequential(nn.Conv2d(3, 8, 3), nn.BatchNorm2d(8), nn.ReLU(), nn.Conv2d(8, 2, 3))
    there, batch = copy.deepcopy(model).npu(), (10 * torch.randn(4, 3, 8, 8), torch.randn(4, 2, 4, 4))
    expected = train(model, batch, torch.optim.SGD(model.parameters(), 0.1))
    with npufuse.fusion(**options) as report:
        losses = train(there, batch, torch.optim.SGD(there.parameters(), 0.1))
    assert_trained_alike(losses, expected)
    assert_close(there.state_dict(), model.state_dict(), check_device=False)
    left = {op.split(".")[1] for op, _ in report.fallbacks if "batch_norm" in op}
    assert report.launches and (not options or left == set(left_to_torch_npu))


@pytest.mark.parametrize("blocks", ["one", "one for each step", "after a first step", "with default options"])
def test_a_fused_optimizer_of_torch_npu(blocks):
    model = nn.Sequential(nn.Linear(16, 24), nn.Tanh(), nn.Linear(24, 8))
    there, batch = copy.deepcopy(model).npu(), (torch.randn(12, 16), torch.randn(12, 8))
    expected = train(model, batch, torch.optim.AdamW(model.parameters(), 0.01), steps=5)
    run = partial(train, there, batch, torch_npu.optim.NpuFusedAdamW(there.parameters(), 0.01))
    block = npufuse.fusion if blocks == "with default options" else partial(npufuse.fusion, min_numel=0)
    losses = run(steps=1) if blocks == "after a first step" else []
    if blocks == "one for each step":
        losses = run(block, steps=5)
    else:
        with block() as report:
            losses += run(steps=5 - len(losses))
        assert report.launches
    assert_trained_alike(losses, expected)


def gelu_both_ways(x):
    y = F.gelu(x.requires_grad_())
    return [result.cpu() for result in (y, *torch.autograd.grad(y, x, torch.ones_like(y)))]


def test_gelu_has_torch_npus_form():
    x = torch.linspace(-4, 4, 1000)
    with npufuse.fusion(min_numel=0) as report:
        results = gelu_both_ways(x.npu())
    assert report.launches and not any("gelu" in op for op, _ in report.fallbacks)
    assert_close(results, gelu_both_ways(x.npu()))
    assert (results[0] - F.gelu(x)).abs().max() > 4e-4


def test_gelu_follows_the_switch_that_torch_npu_was_started_with(monkeypatch):
    script = """
import torch, npufuse
from virtual_npu.test_models import assert_close, gelu_both_ways
from virtual_npu.vendor import computing
x = torch.linspace(-4, 4, 1000)
with computing():
    with npufuse.fusion(min_numel=0) as report:
        results = gelu_both_ways(x.npu())
    assert_close(results, gelu_both_ways(x.npu()))
assert_close(results, gelu_both_ways(x))
assert report.launches and not any("gelu" in op for op, _ in report.fallbacks), report
"""
    monkeypatch.setenv("TORCH_NPU_USE_COMPATIBLE_IMPL", "1")
    subprocess.run([sys.executable, "-c", script], cwd="tests", check=True)


def test_gelu_is_left_to_torch_npu_once_the_program_has_moved_the_switch(monkeypatch):
    monkeypatch.setattr(conventions, "_gelu_is_always_tanh", conventions._gelu_is_always_tanh.__wrapped__)
    monkeypatch.setattr(torch.npu, "are_compatible_impl_enabled", lambda: True)
    x = torch.randn(77).npu()
    with npufuse.fusion(min_numel=0) as report:
        F.gelu(x)
    assert dict(report.fallbacks) == {("aten.gelu.default", npufuse.Refusal.DEVICE_MEANING): 1}
