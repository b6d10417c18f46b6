"""Whole computations inside `fusion()`, against the CPU. The vendor's ops only copy, so all else must fuse."""

import pytest
import torch
import torch.nn.functional as F
from torch.testing import assert_close

import npufuse
from npufuse.engine import builds
from npufuse.refusal import Refusal


def on_both(function, *tensors, device="npu"):
    """Asserts that the results and the gradients are the CPU's, and returns the report."""

    def run(inputs, seed):
        result = function(*inputs)
        return [result, *torch.autograd.grad(result, inputs, seed)]

    seed = torch.randn_like(function(*tensors))
    expected = run([tensor.clone().requires_grad_() for tensor in tensors], seed)
    inputs, seed = [tensor.to(device).requires_grad_() for tensor in tensors], seed.to(device)
    with npufuse.fusion(min_numel=0) as report:
        actual = run(inputs, seed)
    assert report.ops_eager == 0 < report.launches, report
    assert_close([tensor.cpu() for tensor in actual], expected)
    return report


def chain(x, y):
    return F.silu(x * y + 0.5).tanh() * x


@pytest.mark.parametrize("device", ["npu:0", "npu:1"])
def test_a_pointwise_chain_and_its_backward(device):
    report = on_both(chain, torch.randn(67, 301), torch.randn(67, 301), device=device)
    assert report.launches <= 2 and report.ops_fused >= 10
    assert torch.npu.current_device() == 0


def test_rms_norm_and_its_backward():
    report = on_both(lambda x, w: F.rms_norm(x, (200,), w, 1e-6), torch.randn(3, 11, 200), torch.randn(200))
    assert report.launches <= 4


@pytest.mark.parametrize("foreach", [False, True])
def test_adamw(foreach):
    shapes = (33, 70), (5,)
    start, gradients = [torch.randn(s) for s in shapes], [[torch.randn(s) for s in shapes] for _ in range(3)]

    def steps(device):
        weights = [torch.nn.Parameter(tensor.to(device, copy=True)) for tensor in start]
        optimizer = torch.optim.AdamW(weights, lr=0.1, foreach=foreach)
        for step in gradients:
            for weight, gradient in zip(weights, step, strict=True):
                weight.grad = gradient.to(device)
            yield optimizer

    *_, expected = (optimizer.step() or optimizer for optimizer in steps("cpu"))
    for actual in steps("npu"):
        with npufuse.fusion() as report:
            actual.step()
        assert report.launches == len(shapes), report
    for ours, theirs in zip(actual.state.items(), expected.state.items(), strict=True):
        assert_close(ours, theirs, check_device=False)


def test_a_split_reduction_uses_a_workspace_on_the_device():
    x = torch.randint(-8, 9, (1 << 20,)).float()
    there = x.npu()
    with npufuse.fusion() as report:
        total = there.sum().item()
    assert (total, report.launches) == (x.sum().item(), 2)


def test_freed_memory_is_not_reused_before_its_reader_has_been_launched():
    host = [torch.randn(1000) for _ in range(8)]
    with npufuse.fusion() as report:
        results = [tensor.npu() * 2 + 1 for tensor in host]  # Each input and each product dies at once.
        scribbles = [torch.randn(1000).npu() for _ in range(16)]
    scribbles += [torch.randn(1000).npu() for _ in range(16)]  # These get the inputs' blocks, after the launches.
    assert_close([result.cpu() for result in results], [tensor * 2 + 1 for tensor in host])
    assert report.ops_fused == 16 and report.launches > 0


def test_a_kernel_that_fails_its_test_is_set_aside(cann, empty_cache, vendor_op, caplog, monkeypatch):
    monkeypatch.setattr(builds, "_warned", set())
    x, y = torch.randn(2, 123)
    vendor_op(torch.ops.aten.maximum.default)
    cann.set(miscompile=r"\bMax\(", miscompile_as="Min(")
    operands = x.npu(), y.npu()
    for _ in range(2):
        with npufuse.fusion() as report:
            result = torch.maximum(*operands)
        assert torch.equal(result.cpu(), torch.maximum(x, y))
        assert (report.launches, report.ops_eager) == (0, 1)
    (warning,) = [record.getMessage() for record in caplog.records if record.levelname == "WARNING"]
    assert "failed its known-answer test on npu:0" in warning


def test_another_chip_runs_its_own_ops(cann, reopen, vendor_op):
    x = torch.randn(321)
    vendor_op(torch.ops.aten.exp.default)
    cann.set(chip="Ascend310P3")
    with npufuse.fusion() as report:
        result = x.npu().exp()
    assert torch.equal(result.cpu(), x.exp())
    assert report.launches == 0 and report.fallbacks["aten.exp.default", Refusal.CHIP] == 1


def test_a_failed_launch_raises_and_the_next_block_works(cann):
    x = torch.randn(1000)
    there = x.npu()
    with npufuse.fusion():
        result = there * 2 + 1
    cann.set(failing="aclrtLaunchKernelWithHostArgs")
    with pytest.raises(RuntimeError, match="EE9999"), npufuse.fusion():
        result = there * 3 + 1
    cann.reset()
    with npufuse.fusion():
        result = there * 4 + 1
    assert torch.equal(result.cpu(), x * 4 + 1)
