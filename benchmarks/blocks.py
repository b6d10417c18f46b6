"""Memory-bound blocks of real models, in plain eager PyTorch.

Each block takes `wrap`, which it applies to the function that does the work, and returns a step: a function of no
arguments that gives the block's results. `shrink` divides the number of tokens, images or layers.
"""

import math
from collections.abc import Callable
from functools import partial
from typing import Any

import torch
import torch.nn.functional as F

Wrap = Callable[[Callable[..., Any]], Callable[..., Any]]
Step = Callable[[], Any]


def _gradients(function: Callable[..., torch.Tensor], *leaves: torch.Tensor) -> Step:
    """A step that runs `function` forward and backward. Its result has the shape of the first leaf."""
    seed = torch.randn_like(leaves[0])
    leaves = tuple(leaf.requires_grad_() for leaf in leaves)
    return lambda: torch.autograd.grad(function(*leaves), leaves, seed)


def _tanh_gelu(x: torch.Tensor) -> torch.Tensor:
    inner = math.sqrt(2 / math.pi) * (x + 0.044715 * x.pow(3.0))
    return 0.5 * x * (1 + inner.tanh())


def _rms_norm(hidden: torch.Tensor, gain: torch.Tensor) -> torch.Tensor:
    exact = hidden.float()
    variance = exact.pow(2).mean(-1, keepdim=True)
    return gain * (exact * (variance + 1e-6).rsqrt()).to(hidden.dtype)


def gelu_in_cache(wrap: Wrap, shrink: int = 1) -> Step:
    return partial(wrap(_tanh_gelu), torch.randn(256 // shrink, 1024))


def gelu(wrap: Wrap, shrink: int = 1) -> Step:
    return partial(wrap(_tanh_gelu), torch.randn(8, 512 // shrink, 3072))


def gelu_backward(wrap: Wrap, shrink: int = 1) -> Step:
    return _gradients(wrap(_tanh_gelu), torch.randn(4, 256 // shrink, 3072))


def rms_norm_bf16(wrap: Wrap, shrink: int = 1) -> Step:
    return partial(wrap(_rms_norm), torch.randn(4, 512 // shrink, 4096).bfloat16(), torch.randn(4096).bfloat16())


def rms_norm_backward(wrap: Wrap, shrink: int = 1) -> Step:
    return _gradients(wrap(_rms_norm), torch.randn(4, 512 // shrink, 2048), torch.randn(2048))


def rotary_bf16(wrap: Wrap, shrink: int = 1) -> Step:
    def rotate(projection: torch.Tensor, cosines: torch.Tensor, sines: torch.Tensor) -> torch.Tensor:
        heads = projection.unflatten(-1, (32, 128)).transpose(1, 2)
        low, high = heads.chunk(2, dim=-1)
        return heads * cosines + torch.cat((-high, low), dim=-1) * sines

    angles = torch.empty(1, 1, 512, 128).uniform_(0, math.tau)
    projection = torch.randn(max(4 // shrink, 1), 512, 4096).bfloat16()
    return partial(wrap(rotate), projection, angles.cos().bfloat16(), angles.sin().bfloat16())


def swiglu_bf16(wrap: Wrap, shrink: int = 1) -> Step:
    def gate(packed: torch.Tensor) -> torch.Tensor:
        switch, value = packed.chunk(2, dim=-1)
        return F.silu(switch) * value

    return partial(wrap(gate), torch.randn(2048 // shrink, 11008).bfloat16())


def gated_residual_and_modulate(wrap: Wrap, shrink: int = 1) -> Step:
    def modulate(stream: torch.Tensor, update: torch.Tensor, conditioning: torch.Tensor) -> tuple[torch.Tensor, ...]:
        gate, shift, scale = conditioning.chunk(3, dim=-1)
        stream = stream + update * gate
        return stream, F.layer_norm(stream, (3072,)) * (1 + scale) + shift

    shape = (2, 1024 // shrink, 3072)
    return partial(wrap(modulate), torch.randn(shape), torch.randn(shape), torch.randn(2, 1, 3 * 3072))


def masked_softmax(wrap: Wrap, shrink: int = 1) -> Step:
    def weights(logits: torch.Tensor, future: torch.Tensor) -> torch.Tensor:
        return F.softmax((logits / 8).masked_fill(future, -math.inf), dim=-1)

    positions = torch.arange(512)
    return partial(wrap(weights), torch.randn(max(4 // shrink, 1), 12, 512, 512), positions > positions[:, None])


def batch_norm_residual_channels_last(wrap: Wrap, shrink: int = 1) -> Step:
    def finish(features: torch.Tensor, identity: torch.Tensor, *statistics: torch.Tensor) -> torch.Tensor:
        return F.batch_norm(features, *statistics).add_(identity).relu_()

    images = [torch.randn(max(8 // shrink, 1), 56, 56, 256).permute(0, 3, 1, 2) for _ in range(2)]
    return partial(wrap(finish), *images, *(torch.empty(256).uniform_(0.5, 1.5) for _ in range(4)))


def head_norm_bf16(wrap: Wrap, shrink: int = 1) -> Step:
    """Short rows: the norm of each attention head's queries."""
    return partial(wrap(_rms_norm), torch.randn(4, 512 // shrink, 32, 128).bfloat16(), torch.randn(128).bfloat16())


def short_softmax(wrap: Wrap, shrink: int = 1) -> Step:
    def weights(logits: torch.Tensor, bias: torch.Tensor) -> torch.Tensor:
        return (logits * 0.125 + bias).softmax(-1)

    return partial(wrap(weights), torch.randn(32 // shrink, 12, 128, 128), torch.randn(12, 128, 128))


def softmax_bf16(wrap: Wrap, shrink: int = 1) -> Step:
    """Several passes over 16-bit rows, with a rounding after each op."""

    def weights(logits: torch.Tensor, mask: torch.Tensor) -> torch.Tensor:
        capped = (logits * 0.125 / 30).tanh() * 30
        return F.softmax(capped + mask, dim=-1, dtype=torch.float32).to(logits.dtype)

    mask = torch.full((512, 512), -1e9).triu(1).bfloat16()
    return partial(wrap(weights), torch.randn(max(2 // shrink, 1), 12, 512, 512).bfloat16(), mask)


def written_out_layer_norm_bf16(wrap: Wrap, shrink: int = 1) -> Step:
    def normalise(x: torch.Tensor, update: torch.Tensor, gain: torch.Tensor, shift: torch.Tensor) -> torch.Tensor:
        x = x + update
        centred = x - x.mean(-1, keepdim=True)
        return gain * (centred / (centred.pow(2).mean(-1, keepdim=True) + 1e-5).sqrt()) + shift

    return partial(wrap(normalise), *torch.randn(2, 4096 // shrink, 1024).bfloat16(), *torch.randn(2, 1024).bfloat16())


def layer_norm_backward_bf16(wrap: Wrap, shrink: int = 1) -> Step:
    def normalise(x: torch.Tensor, gain: torch.Tensor, shift: torch.Tensor) -> torch.Tensor:
        return F.layer_norm(x.float(), (1024,)).to(x.dtype) * (1 + gain) + shift

    return _gradients(wrap(normalise), torch.randn(4096 // shrink, 1024).bfloat16(), *torch.randn(2, 1024).bfloat16())


def interleaved_rotary(wrap: Wrap, shrink: int = 1) -> Step:
    """Loads and stores with stride 2."""

    def rotate(heads: torch.Tensor, cosines: torch.Tensor, sines: torch.Tensor) -> torch.Tensor:
        even, odd = heads[..., ::2], heads[..., 1::2]
        return torch.stack((even * cosines - odd * sines, odd * cosines + even * sines), dim=-1).flatten(-2)

    angles = torch.empty(512, 64).uniform_(0, math.tau)
    return partial(wrap(rotate), torch.randn(max(4 // shrink, 1), 16, 512, 128), angles.cos(), angles.sin())


def rotate_every_two_bf16(wrap: Wrap, shrink: int = 1) -> Step:
    def rotate(heads: torch.Tensor, cosines: torch.Tensor, sines: torch.Tensor) -> torch.Tensor:
        return heads * cosines + torch.stack((-heads[..., 1::2], heads[..., ::2]), dim=-1).flatten(-2) * sines

    angles = torch.empty(512, 1, 128).uniform_(0, math.tau)
    heads = torch.randn(max(4 // shrink, 1), 512, 32, 128).bfloat16()
    return partial(wrap(rotate), heads, angles.cos().bfloat16(), angles.sin().bfloat16())


def interleaved_swiglu_bf16(wrap: Wrap, shrink: int = 1) -> Step:
    def gate(packed: torch.Tensor) -> torch.Tensor:
        switch, value = packed[..., ::2].clamp(max=7), packed[..., 1::2].clamp(-7, 7)
        return (value + 1) * (switch * (switch * 1.702).sigmoid())

    return partial(wrap(gate), torch.randn(2048 // shrink, 5760).bfloat16())


def cross_entropy_backward(wrap: Wrap, shrink: int = 1) -> Step:
    """Long rows: the logits of a vocabulary."""
    logits, labels = torch.randn(192 // shrink, 50257, requires_grad=True), torch.randint(50257, (192 // shrink,))
    loss = wrap(F.cross_entropy)
    return lambda: torch.autograd.grad(loss(logits, labels), logits)


def pairwise_forces(wrap: Wrap, shrink: int = 1) -> Step:
    """A short inner axis."""

    def forces(places: torch.Tensor, masses: torch.Tensor) -> torch.Tensor:
        gaps = places[None] - places[:, None]
        return (gaps * (masses * (gaps.square().sum(-1) + 0.01).pow(-1.5)).unsqueeze(-1)).sum(1)

    return partial(wrap(forces), torch.randn(1024 // shrink, 3), torch.rand(1024 // shrink))


def _update(wrap: Wrap, shrink: int, optimizer: Callable[..., torch.optim.Optimizer], **settings: Any) -> Step:
    """One update of the linear layers in three blocks of GPT-2."""
    parameters = []
    for inputs, outputs in [(768, 2304), (768, 768), (768, 3072), (3072, 768)] * max(3 // shrink, 1):
        parameters += [torch.nn.Parameter(0.02 * torch.randn(shape)) for shape in ((inputs, outputs), (outputs,))]
    for parameter in parameters:
        parameter.grad = torch.randn_like(parameter)
    update = wrap(optimizer(parameters, **settings).step)

    def step() -> list[torch.nn.Parameter]:
        update()
        return parameters

    return step


def adamw_loop(wrap: Wrap, shrink: int = 1) -> Step:
    return _update(wrap, shrink, torch.optim.AdamW, foreach=False)


def adamw_foreach(wrap: Wrap, shrink: int = 1) -> Step:
    return _update(wrap, shrink, torch.optim.AdamW, foreach=True)


def sgd_momentum(wrap: Wrap, shrink: int = 1) -> Step:
    return _update(wrap, shrink, torch.optim.SGD, momentum=0.9, nesterov=True, weight_decay=1e-4)


def rmsprop(wrap: Wrap, shrink: int = 1) -> Step:
    return _update(wrap, shrink, torch.optim.RMSprop, momentum=0.9, centered=True)


def nadam(wrap: Wrap, shrink: int = 1) -> Step:
    return _update(wrap, shrink, torch.optim.NAdam, foreach=True)


def adafactor(wrap: Wrap, shrink: int = 1) -> Step:
    return _update(wrap, shrink, torch.optim.Adafactor)


BLOCKS: dict[str, Callable[..., Step]] = {
    block.__name__: block
    for block in (
        gelu_in_cache,
        gelu,
        gelu_backward,
        rms_norm_bf16,
        rms_norm_backward,
        rotary_bf16,
        swiglu_bf16,
        gated_residual_and_modulate,
        masked_softmax,
        batch_norm_residual_channels_last,
        adamw_loop,
        adamw_foreach,
    )
}

# The kinds of block that are hardest for the CPU's kernels.
HARD_BLOCKS: dict[str, Callable[..., Step]] = {
    block.__name__: block
    for block in (
        head_norm_bf16,
        short_softmax,
        softmax_bf16,
        written_out_layer_norm_bf16,
        layer_norm_backward_bf16,
        interleaved_rotary,
        rotate_every_two_bf16,
        interleaved_swiglu_bf16,
        cross_entropy_backward,
        pairwise_forces,
        sgd_momentum,
        rmsprop,
        nadam,
        adafactor,
    )
}
