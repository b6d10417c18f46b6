"""Whole computations inside `fusion()`, against the CPU. The vendor's ops only copy, so all else must fuse."""

import pytest
import torch
import torch.nn.functional as F
from torch.testing import assert_close

import npufuse
from npufuse.refusal import Refusal
from npufuse.runtime import builds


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
        assert 0 < report.launches <= len(shapes), report
    for ours, theirs in zip(actual.state.items(), expected.state.items(), strict=True):
        assert_close(ours, theirs, check_device=False)


@pytest.mark.parametrize("foreach", [False, True])
def test_adamw_over_96_tensors_takes_few_launches(foreach):
    shapes = [(8 + index % 5, 40) if index % 3 else (16 + index,) for index in range(96)]
    host = [torch.nn.Parameter(torch.randn(shape)) for shape in shapes]
    there = [torch.nn.Parameter(weight.detach().npu()) for weight in host]
    expected, actual = (torch.optim.AdamW(weights, lr=0.1, foreach=foreach) for weights in (host, there))
    for _ in range(2):
        for weight, twin in zip(host, there, strict=True):
            weight.grad = torch.randn_like(weight)
            twin.grad = weight.grad.npu()
        expected.step()
        with npufuse.fusion() as report:
            actual.step()
        assert 0 < report.launches <= 4, report
    assert_close(there, host, check_device=False)


def test_an_int64_mask_and_a_count_of_it():
    def masked_mean(loss, mask):
        return (loss * mask).sum() / (mask > 0).sum(), mask.float(), mask * 2**33 - 1

    loss, mask = torch.randn(7, 300), torch.randint(0, 2, (7, 300))
    operands = loss.npu(), mask.npu()
    with npufuse.fusion(min_numel=0) as report:
        results = masked_mean(*operands)
    assert_close(results, masked_mean(loss, mask), check_device=False)
    assert report.ops_eager == 0, report


def test_a_norm_and_a_residual_after_a_transpose():
    def tokens(image, residual, weight):
        return F.rms_norm(image.flatten(2).transpose(1, 2) + residual, (48,), weight, 1e-6)

    on_both(tokens, torch.randn(2, 48, 5, 7), torch.randn(2, 35, 48), torch.randn(48))


@pytest.mark.parametrize(
    ("name", "function"),
    [
        ("nll_loss_forward", lambda x, labels: F.cross_entropy(x, labels)),
        ("scatter", lambda x, labels: x.scatter(1, labels[:, None], 1.0)),
    ],
)
def test_an_index_that_may_be_out_of_range_is_torch_npus_to_judge(cann, name, function):
    logits, labels = torch.randn(3, 200).npu(), torch.tensor([3, 200, 0]).npu()
    waits = cann.calls("aclrtSynchronizeStream")
    with npufuse.fusion(min_numel=0) as report:
        function(logits * 2, labels)
    assert [(op.split(".")[1], reason) for op, reason in report.fallbacks] == [(name, Refusal.DEVICE_MEANING)]
    assert cann.calls("aclrtSynchronizeStream") == waits and report.launches == 1


@pytest.mark.parametrize("reader", ["the backward pass", "a copy after the block"])
def test_a_result_that_was_not_kept_is_computed_again(reader):
    host = torch.randn(1 << 14, requires_grad=True)
    x = host.detach().npu().requires_grad_()
    with npufuse.fusion(min_numel=0) as report:
        middle = x * 2
        y = middle * middle
        npufuse.flush()
        if reader == "the backward pass":
            assert_close(torch.autograd.grad(y, x, x.detach())[0].cpu(), 8 * host * host)
    assert report.bytes_not_kept and torch.equal(middle.cpu(), host * 2)


def test_a_split_reduction_uses_a_workspace_on_the_device():
    x = torch.randint(-8, 9, (1 << 20,)).float()
    there = x.npu()
    with npufuse.fusion(min_numel=0) as report:
        total = there.sum().item()
    assert (total, report.launches) == (x.sum().item(), 2)


def test_freed_memory_is_not_reused_before_its_reader_has_been_launched():
    host = [torch.randn(1000) for _ in range(8)]
    with npufuse.fusion(min_numel=0) as report:
        results = [tensor.npu() * 2 + 1 for tensor in host]  # Each input and each product dies at once.
        scribbles = [torch.randn(1000).npu() for _ in range(16)]
    scribbles += [torch.randn(1000).npu() for _ in range(16)]  # These get the inputs' blocks, after the launches.
    assert_close([result.cpu() for result in results], [tensor * 2 + 1 for tensor in host])
    assert report.ops_fused == 16 and report.launches > 0


def test_a_kernel_that_fails_its_test_is_set_aside(cann, empty_cache, vendor, caplog, monkeypatch):
    monkeypatch.setattr(builds, "_warned", set())
    x, y = torch.randn(2, 123)
    cann.set(miscompile=r"\bMax\(", miscompile_as="Min(")
    operands = x.npu(), y.npu()
    for _ in range(2):
        with npufuse.fusion(min_numel=0) as report:
            result = torch.maximum(*operands)
        assert torch.equal(result.cpu(), torch.maximum(x, y))
        assert (report.launches, report.ops_eager) == (0, 1)
    warnings = [record.getMessage() for record in caplog.records if record.levelname == "WARNING"]
    assert sum("failed its known-answer test on npu:0" in warning for warning in warnings) == 1


def test_another_chip_runs_its_own_ops(cann, reopen, vendor):
    x = torch.randn(321)
    cann.set(chip="Ascend310P3")
    with npufuse.fusion(min_numel=0) as report:
        result = x.npu().exp()
    assert torch.equal(result.cpu(), x.exp())
    assert report.launches == 0 and report.fallbacks["aten.exp.default", Refusal.CHIP] == 1
