"""A checkpoint's recomputation saves what its forward pass saved, whichever of the two ran in a block."""

import contextlib

import pytest
import torch
from torch import nn
from torch.utils.checkpoint import checkpoint

import npufuse
from npufuse.torch_private import mode_count

PLACES = {
    "outside": contextlib.nullcontext,
    "default": npufuse.fusion,
    "all": lambda: npufuse.fusion(min_numel=0),
}


class Layer(nn.Module):
    """Under any mode, torch saves the operand with a batch of one in another shape."""

    def __init__(self, width):
        super().__init__()
        self.register_buffer("mix", torch.randn(1, width, width) / width)
        self.inner, self.modes = nn.Sequential(nn.Linear(width, width), nn.Tanh()), []

    def forward(self, x):
        self.modes.append(mode_count())
        return (self.inner(x @ self.mix) * 2 + 1).sin()


def start(rows, width):
    torch.manual_seed(0)
    layer, x = Layer(width), torch.randn(4, rows, width, requires_grad=True)
    (expected,) = torch.autograd.grad(layer(x).sum(), x)
    layer.modes.clear()
    return layer, x, expected


@pytest.mark.parametrize("backward", PLACES)
@pytest.mark.parametrize("forward", PLACES)
def test_the_recomputation_has_the_mode_if_the_forward_pass_had(forward, backward):
    layer, x, expected = start(512, 64)
    with PLACES[forward]() as report:
        loss = checkpoint(layer, x, use_reentrant=False).sum()
    with PLACES[backward]():
        loss.backward()
    torch.testing.assert_close(x.grad, expected)
    assert layer.modes == [int(forward != "outside")] * 2
    assert forward == "outside" or report.launches
    assert not mode_count() and "tolist" not in vars(torch.Tensor)


@pytest.mark.parametrize("aside", ["forward", "backward"])
def test_one_of_the_two_steps_aside_within_a_block(aside):
    layer, x, expected = start(8, 8)
    with npufuse.fusion(min_numel=0) as report:
        with npufuse.eager() if aside == "forward" else contextlib.nullcontext():
            loss = checkpoint(layer, x, use_reentrant=False).sum()
        with npufuse.eager() if aside == "backward" else contextlib.nullcontext():
            loss.backward()
    torch.testing.assert_close(x.grad, expected)
    assert layer.modes == [int(aside != "forward")] * 2 and report.launches


def test_the_two_agree_in_every_step_while_parts_are_judged():
    layer, x, expected = start(8, 8)
    large = torch.ones(1 << 22)
    with npufuse.fusion() as report:
        for _ in range(40):
            hidden = checkpoint(layer, x, use_reentrant=False)
            scale = (large * 2 - 1).mean()
            torch.testing.assert_close(torch.autograd.grad(hidden.sum() * scale, x)[0], expected)
    assert layer.modes[::2] == layer.modes[1::2] and report.launches


@pytest.mark.parametrize("backward", PLACES)
def test_a_block_within_a_checkpoint_stays_on(backward):
    layer, x, expected = start(8, 8)
    fused = npufuse.fusion(layer)
    for _ in range(10):
        fused(x)
    assert layer.modes[-1] == 0
    layer.modes.clear()
    for _ in range(10):
        loss = checkpoint(fused, x, use_reentrant=False).sum()
        with PLACES[backward]():
            torch.testing.assert_close(torch.autograd.grad(loss, x)[0], expected)
    assert layer.modes == [1] * 20
