"""Norms, gates, losses and resampling as `torch.nn.functional` sends them, forward and backward."""

import pytest
import torch
from ops.oracle import fused
from torch.nn import functional

from npufuse import Refusal

SHAPE = (2, 6, 5, 16)

LAYERS = {
    "group_norm": lambda x, w, _: functional.silu(functional.group_norm(x, 2, w, w)),
    "instance_norm": lambda x, w, _: functional.instance_norm(x, weight=w, bias=w),
    "rms_norm": lambda x, _, y: functional.rms_norm(x, (16,), y[0, 0, 0]),
    "prelu": lambda x, w, _: functional.prelu(x, w),
    "glu": lambda x, *_: functional.glu(x, 1),
    "binary_cross_entropy": lambda x, _, y: functional.binary_cross_entropy(x.sigmoid(), y, y[0]),
    "with_logits": lambda x, _, y: functional.binary_cross_entropy_with_logits(x, y, y[0], pos_weight=y[1]),
    "smooth_l1": lambda x, _, y: functional.smooth_l1_loss(x, y, beta=0.5),
    "huber": lambda x, _, y: functional.huber_loss(x, y, "none", 0.5),
    "kl_div": lambda x, _, y: functional.kl_div(x.log_softmax(-1), y.round() * y, reduction="batchmean"),
    "roll": lambda x, *_: torch.roll(x * 2, (2, -3), (1, 2)),
    "repeat": lambda x, *_: (x * 2).repeat(2, 1, 3, 1),
    "upsample": lambda x, *_: functional.interpolate(x * 2, scale_factor=(3, 1)),
}
# These reverse an axis or step along the last one, which Ascend's transfers cannot.
ON_THE_CPU = {
    "flip": lambda x, *_: (x * 2).flip(1, 3),
    "reflection": lambda x, *_: functional.pad(x * 2, (3, 1, 2, 4), "reflect"),
    "doubling": lambda x, *_: functional.interpolate(x * 2, scale_factor=2),
}


def arguments(memory_format=torch.contiguous_format):
    x = torch.randn(SHAPE).contiguous(memory_format=memory_format)
    return x.requires_grad_(), torch.randn(6, requires_grad=True), torch.rand(SHAPE)


def left_to_pytorch(reports):
    """The parity check itself draws the upstream gradient."""
    return {op for report in reports.values() for op, _ in report.fallbacks} - {"aten.randn_like.default"}


@pytest.mark.parametrize("name", LAYERS)
def test_a_layer_is_fused_whole(op_parity, name):
    assert not left_to_pytorch(op_parity(LAYERS[name], *arguments()))


@pytest.mark.parametrize("name", ON_THE_CPU)
def test_a_layer_is_fused_whole_on_the_cpu(op_parity, name):
    assert not left_to_pytorch(op_parity(ON_THE_CPU[name], *arguments(), backends="cpu"))


@pytest.mark.parametrize("name", ["group_norm", "reflection", "doubling"])
def test_channels_last(op_parity, name):
    assert not left_to_pytorch(op_parity((LAYERS | ON_THE_CPU)[name], *arguments(torch.channels_last), backends="cpu"))


@pytest.mark.parametrize("name", ["group_norm", "rms_norm"])
def test_a_norm_is_one_kernel(op_parity, name):
    op_parity(LAYERS[name], *[each.detach() for each in arguments()], launches=1)


@pytest.mark.parametrize("memory_format", [torch.contiguous_format, torch.channels_last], ids=str)
def test_flat_groups_normalise_to_zero(backend, memory_format):
    x = (torch.rand(3, 2, 1) * 900).repeat(1, 1, 3 * 77).view(3, 6, 7, 11).contiguous(memory_format=memory_format)
    with fused(backend) as report:
        results = functional.group_norm(x, 2, eps=1e-12), functional.instance_norm(x, eps=1e-12)
    assert not report.fallbacks and not any(result.any() for result in results)


def test_binary_cross_entropy_clamps_at_certainty(op_parity):
    x = torch.tensor([0, 1, 0, 1, 1e-30], requires_grad=True)
    op_parity(functional.binary_cross_entropy, x, torch.tensor([0.0, 0, 1, 1, 1]), reduction="none")


def test_a_fractional_scale_is_left_to_pytorch(op_parity):
    for scale in (1.5, 2.1):  # The second gives twice the size, but from other places.
        op_parity(functional.interpolate, torch.randn(1, 2, 9), scale_factor=scale, refusal=Refusal.FRACTIONAL)
