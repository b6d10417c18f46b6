"""How many kernels the common blocks and the optimizers take, on both backends."""

import copy

import pytest
import torch
from ops.oracle import fused
from torch.nn import functional

import npufuse


def rms_norm(x, weight):
    wide = x.float()
    return weight * (wide * torch.rsqrt(wide.pow(2).mean(-1, keepdim=True) + 1e-6)).to(x.dtype)


def rotary(x, cos, sin):
    first, second = x.chunk(2, dim=-1)
    return x * cos + torch.cat((-second, first), dim=-1) * sin


def test_rms_norm(op_parity):
    op_parity(rms_norm, torch.randn(2, 5, 48).bfloat16(), torch.randn(48).bfloat16(), launches=1)


def test_layer_norm_with_its_neighbours(op_parity):
    def block(x, residual, weight, bias):
        return functional.gelu(functional.layer_norm(x + residual, (48,), weight, bias))

    op_parity(block, torch.randn(2, 5, 48), torch.randn(2, 5, 48), torch.randn(48), torch.randn(48), launches=1)


@pytest.mark.parametrize("softmax", [torch.softmax, torch.log_softmax])
def test_masked_softmax(op_parity, softmax):
    def block(scores, future):
        return softmax((scores * 0.125).masked_fill(future, -torch.inf), dim=-1)

    op_parity(block, torch.randn(2, 3, 20, 20), torch.ones(20, 20, dtype=torch.bool).triu(1), launches=1)


def test_swiglu_as_people_write_it(op_parity):
    def block(x):
        gate, up = x.chunk(2, dim=-1)
        return functional.silu(gate) * up

    op_parity(block, torch.randn(2, 5, 48), launches=1)


def test_named_ops(op_parity):
    op_parity(npufuse.swiglu, torch.randn(2, 5, 48), launches=1)
    op_parity(npufuse.mul_add, torch.randn(2, 5, 48), torch.randn(2, 5, 48), torch.randn(2, 1, 48), launches=1)


def test_rotary_embedding(op_parity):
    x = torch.randn(2, 7, 3, 32).transpose(1, 2)
    for report in op_parity(rotary, x, torch.randn(7, 32), torch.randn(7, 32), exact=True).values():
        assert report.launches <= 2 and not report.fallbacks


OPTIMIZERS = {
    "SGD": {"lr": 0.1, "momentum": 0.9, "nesterov": True, "weight_decay": 0.01},
    "Adam": {"weight_decay": 0.01, "amsgrad": True},
    "AdamW": {},
    "RMSprop": {"momentum": 0.9, "centered": True},
}
SHAPES = [(6, 20), (50,), (3, 4, 5)]


def flat_parameters():
    pieces = torch.randn(230).split([120, 50, 60])
    return [torch.nn.Parameter(piece.view(shape)) for piece, shape in zip(pieces, SHAPES, strict=True)]


@pytest.mark.parametrize("foreach", [False, True], ids=["looped", "foreach"])
@pytest.mark.parametrize("flat", [False, True], ids=["apart", "flat"])
@pytest.mark.parametrize("name", OPTIMIZERS)
def test_an_optimizer_makes_one_pass_over_each_parameter(backend, name, foreach, flat):
    torch.manual_seed(0)
    ours = flat_parameters() if flat else [torch.nn.Parameter(torch.randn(shape)) for shape in SHAPES]
    theirs = copy.deepcopy(ours)
    optimizer, eager = (getattr(torch.optim, name)(p, foreach=foreach, **OPTIMIZERS[name]) for p in (ours, theirs))
    for mine, other in zip(ours, theirs, strict=True):
        mine.grad = other.grad = torch.randn_like(mine)
    optimizer.step()
    eager.step()

    # The step counters are below this size, so they run eagerly and add no launches.
    with npufuse.fusion(backend=backend, min_numel=2) as report:
        optimizer.step()
    eager.step()

    assert 0 < report.launches <= len(SHAPES)
    assert {reason for _, reason in report.fallbacks} <= {npufuse.Refusal.TOO_SMALL}
    torch.testing.assert_close(ours, theirs)
    torch.testing.assert_close(optimizer.state_dict()["state"], eager.state_dict()["state"])


def test_gradient_clipping_leaves_nothing_to_eager(backend):
    ours = [torch.nn.Parameter(torch.zeros(shape)) for shape in SHAPES]
    theirs = copy.deepcopy(ours)
    for mine, other in zip(ours, theirs, strict=True):
        mine.grad = torch.randn_like(mine)
        other.grad = mine.grad.clone()
    with fused(backend) as report:
        norm = torch.nn.utils.clip_grad_norm_(ours, 1.0, foreach=True)
    assert report.launches and not report.fallbacks
    torch.testing.assert_close(norm, torch.nn.utils.clip_grad_norm_(theirs, 1.0, foreach=True))
    torch.testing.assert_close([p.grad for p in ours], [p.grad for p in theirs])
