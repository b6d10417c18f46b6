"""The part of the self-test that needs an NPU: a model's training step, and the time model's constants as measured."""

import statistics
from collections.abc import Callable
from time import perf_counter
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import nn

from npufuse.api import fusion
from npufuse.backends.ascend import rates
from npufuse.backends.devices import device_for
from npufuse.ir.kernel import Geometry, Instr, Kernel, Operand, Store, Stride
from npufuse.ir.prims import F32

LOSS_TOLERANCE = 0.02  # Of the first loss. A few steps in bfloat16 drift apart by their last digits.


class Sizes(NamedTuple):
    """The defaults need about 8 GB."""

    layers: int = 4
    width: int = 2048
    heads: int = 16
    tokens: int = 4096
    vocabulary: int = 32000
    steps: int = 12
    launches: int = 1000  # Fewer than torch_npu's task queue holds, so that the host does not wait for room.
    cached_bytes: int = 32 << 20
    uncached_bytes: int = 1 << 30


SIZES = Sizes()


class _Norm(nn.Module):
    """RMSNorm, written out as in `transformers`."""

    def __init__(self, width: int) -> None:
        super().__init__()
        self.weight = nn.Parameter(torch.ones(width))

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        wide = x.float()
        return self.weight * (wide * torch.rsqrt(wide.pow(2).mean(-1, keepdim=True) + 1e-6)).to(x.dtype)


class _Layer(nn.Module):
    def __init__(self, width: int, heads: int) -> None:
        super().__init__()
        self.heads, self.attention_norm, self.mlp_norm = heads, _Norm(width), _Norm(width)
        self.query, self.key, self.value, self.output = (nn.Linear(width, width, bias=False) for _ in range(4))
        self.gate, self.up = (nn.Linear(width, width * 11 // 4, bias=False) for _ in range(2))
        self.down = nn.Linear(width * 11 // 4, width, bias=False)

    def forward(self, x: torch.Tensor, cos: torch.Tensor, sin: torch.Tensor) -> torch.Tensor:
        def rotated(y: torch.Tensor) -> torch.Tensor:
            first, second = y.chunk(2, -1)
            return y * cos + torch.cat((-second, first), -1) * sin

        normal = self.attention_norm(x)
        query, key, value = (
            project(normal).unflatten(-1, (self.heads, -1)).transpose(1, 2)
            for project in (self.query, self.key, self.value)
        )
        attended = F.scaled_dot_product_attention(rotated(query), rotated(key), value, is_causal=True)
        x = x + self.output(attended.transpose(1, 2).flatten(2))
        normal = self.mlp_norm(x)
        return x + self.down(F.silu(self.gate(normal)) * self.up(normal))


class _Llama(nn.Module):
    def __init__(self, sizes: Sizes) -> None:
        super().__init__()
        self.embedding, self.norm = nn.Embedding(sizes.vocabulary, sizes.width), _Norm(sizes.width)
        self.layers = nn.ModuleList(_Layer(sizes.width, sizes.heads) for _ in range(sizes.layers))
        self.head = nn.Linear(sizes.width, sizes.vocabulary, bias=False)
        frequencies = torch.logspace(0, -4, sizes.width // sizes.heads // 2).repeat(2)
        angles = torch.arange(sizes.tokens)[:, None] * frequencies
        self.cos, self.sin = nn.Buffer(angles.cos()), nn.Buffer(angles.sin())

    def forward(self, ids: torch.Tensor, labels: torch.Tensor) -> torch.Tensor:
        x = self.embedding(ids)
        for layer in self.layers:
            x = layer(x, self.cos, self.sin)
        return F.cross_entropy(self.head(self.norm(x)).float().flatten(0, 1), labels)


class _Run(NamedTuple):
    losses: list[float]
    seconds: list[float]
    peak_bytes: int  # Of the last step, with the weights and the optimizer's state.


def run() -> bool:
    """Prints two tables in Markdown, and returns whether every way of training gave eager's losses."""
    sizes, device = SIZES, torch.device("npu", torch.accelerator.current_device_index())
    print(f"\nAdamW on a bfloat16 Llama: {sizes.layers} layers of width {sizes.width}, {sizes.tokens} tokens\n")
    print("| Run by | First loss | Last loss | As eager's | First step, s | Later steps, ms | Peak memory, MiB |")
    print("|---|--:|--:|---|--:|--:|--:|")
    expected: list[float] = []
    agrees = True
    for way in ("eager", "fusion()", "torch.compile"):
        losses, seconds, peak_bytes = _train(sizes, device, way)
        expected = expected or losses
        is_close = all(abs(a - b) <= LOSS_TOLERANCE * expected[0] for a, b in zip(losses, expected, strict=True))
        agrees &= is_close
        values = f"{losses[0]:.4f} | {losses[-1]:.4f} | {'yes' if is_close else 'NO'}"
        times = f"{seconds[0]:.1f} | {statistics.median(seconds[len(seconds) // 2 :]) * 1e3:.1f}"
        print(f"| {way} | {values} | {times} | {peak_bytes / 2**20:.1f} |", flush=True)
    print("\n| Constant | Measured | In the time model |\n|---|--:|--:|")
    for name, measured, modelled in _constants(sizes, device):
        print(f"| {name} | {measured:.3g} | {modelled:.3g} |")
    return agrees


def _train(sizes: Sizes, device: torch.device, way: str) -> _Run:
    with torch.random.fork_rng(devices=[]):
        torch.default_generator.manual_seed(0)
        model = _Llama(sizes).bfloat16().to(device)
        text = torch.randint(sizes.vocabulary, (sizes.tokens + 1,))
    ids, labels = text[None, :-1].to(device), text[1:].to(device)
    optimizer = torch.optim.AdamW(model.parameters(), 1e-4, foreach=True)
    forward = torch.compile(model, backend="npufuse") if way == "torch.compile" else model

    def step() -> torch.Tensor:
        loss: torch.Tensor = forward(ids, labels)
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()
        return loss.detach()

    chosen, memory = fusion(step) if way == "fusion()" else step, torch.get_device_module(device)
    losses, seconds = [], []
    for _ in range(sizes.steps):
        memory.reset_peak_memory_stats()
        seconds.append(_seconds(lambda: losses.append(chosen()), 1)[1])
    return _Run([loss.item() for loss in losses], seconds, memory.max_memory_allocated())


def _seconds(call: Callable[[], object], count: int) -> tuple[float, float]:
    """For one of `count` calls in a row: the host's time, and that until the device has finished."""
    torch.accelerator.synchronize()
    start = perf_counter()
    for _ in range(count):
        call()
    issued = perf_counter()
    torch.accelerator.synchronize()
    return (issued - start) / count, (perf_counter() - start) / count


def _constants(sizes: Sizes, device: torch.device) -> list[tuple[str, float, float]]:
    """Measured on a generated kernel that negates floats in place, launched with no block around it."""
    body = Instr("load", F32, (), 0), Instr("neg", F32, (0,))
    kernel = Kernel((False,), (Operand(F32, (Stride.UNIT,)),) * 2, (), body, (Store(1, 1),), name="npufuse_neg")
    program = device_for(device, "auto").backend.build(kernel)

    def negation(nbytes: int) -> Callable[[], object]:
        x = torch.zeros(nbytes // F32.size, device=device)
        launch = program.bind(Geometry(tuple(x.shape), ((1,), (1,))))
        launch(addresses := [x.data_ptr()] * 2, ())
        return lambda: (launch(addresses, ()), x)

    def bandwidth(nbytes: int) -> float:
        return 2 * nbytes / _seconds(negation(nbytes), max(sizes.launches // 20, 1))[1] / 1e12

    one = torch.zeros(1, device=device).neg_()
    op, (host, whole) = _seconds(one.neg, sizes.launches)[0], _seconds(negation(F32.size), sizes.launches)
    slower = max(rates.LAUNCH_SECONDS, rates.HOST_LAUNCH_SECONDS)
    return [
        ("The host's time for an op of torch_npu, us", op * 1e6, rates.HOST_OP_SECONDS * 1e6),
        ("The host's time for a launch, us", host * 1e6, rates.HOST_LAUNCH_SECONDS * 1e6),
        ("From one tiny launch to the next, us", whole * 1e6, slower * 1e6),
        ("Bandwidth in the L2 cache, TB/s", bandwidth(sizes.cached_bytes), rates.L2_BANDWIDTH / 1e12),
        ("Bandwidth of memory, TB/s", bandwidth(sizes.uncached_bytes), rates.Chip().bandwidth / 1e12),
    ]
