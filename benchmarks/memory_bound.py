"""Memory-bound work: plain bandwidth, optimizers, how time grows with size, and ever-new shapes."""

import functools
from collections.abc import Iterator

import torch
from timing import Figure, Laps, check, figure, seeded

import npufuse


def _speed(name: str, laps: Laps, peer: str) -> Figure:
    return figure(name, f"{laps.speedup('npufuse', peer):.2f} x the speed of {peer}", laps.times("npufuse", peer))


def bandwidth() -> Iterator[Figure]:
    """Each kernel reads one buffer and writes another that has been written before, as the `copy_` does."""
    for dtype in (torch.float32, torch.bfloat16):
        x = torch.randn(1 << 25).to(dtype)
        copied, computed = torch.empty_like(x), torch.empty_like(x)
        fused = npufuse.fusion(lambda x=x, out=computed: torch.add(x * 2, 1, out=out))
        check(fused(), x * 2 + 1)
        laps = Laps({"`copy_`": functools.partial(copied.copy_, x), "npufuse": fused}, rounds=21)
        yield _speed(f"`x * 2 + 1` on 32M {str(dtype)[6:]}", laps, "`copy_`")


def adamw() -> Iterator[Figure]:
    def optimizer(**options: bool) -> torch.optim.AdamW:
        shapes = [shape for sides in ((768, 2304), (768, 768), (768, 3072), (3072, 768)) for shape in (sides, sides[1])]
        parameters = [torch.nn.Parameter(torch.randn(shape) / 50) for shape in shapes * 6]
        for parameter in parameters:
            parameter.grad = torch.randn_like(parameter)
        return torch.optim.AdamW(parameters, **options)

    for name, foreach in {"looped": False, "foreach": True}.items():
        native, ours = seeded(lambda: optimizer(fused=True)), seeded(functools.partial(optimizer, foreach=foreach))
        laps = Laps({"`fused=True`": native.step, "npufuse": npufuse.fusion(ours.step)}, rounds=21)
        check(ours.param_groups[0]["params"], native.param_groups[0]["params"])
        yield _speed(f"AdamW, {name}, on 43M parameters", laps, "`fused=True`")


def scaling() -> Iterator[Figure]:
    def chain(x: torch.Tensor, pairs: int) -> torch.Tensor:
        for _ in range(pairs):
            x = x * 0.999 + 0.5
        return x

    fused = npufuse.fusion(chain)
    x = torch.randn(160 << 20)
    check(fused(x[: 1 << 20], 40), chain(x[: 1 << 20], 40))
    cases = {"elements": ((16 << 20, 4), (160 << 20, 4)), "ops": ((16 << 20, 20), (16 << 20, 200))}
    for name, sizes in cases.items():
        once, tenfold = (functools.partial(fused, x[:numel], pairs) for numel, pairs in sizes)
        laps = Laps({"once": once, "ten times": tenfold}, rounds=7)
        ratio = f"{laps.speedup('once', 'ten times'):.1f} x the time"
        yield figure(f"Ten times the {name}", ratio, laps.times("ten times", "once"))


def new_shapes() -> Iterator[Figure]:
    """Every call has a shape and a rate never seen before."""

    def update(x: torch.Tensor, gradient: torch.Tensor, rate: float) -> torch.Tensor:
        scaled = gradient * torch.rsqrt(gradient.pow(2).mean(-1, keepdim=True) + 1e-6)
        return torch.tanh(x * (1 - rate / 10) - rate * scaled)

    fused, data = npufuse.fusion(update), torch.randn(2, 1 << 22)
    shapes = [(1000 + 7 * index, 1000 + index) for index in range(101)]
    calls = [(*data[:, : rows * width].view(2, rows, width), 0.99**rows) for rows, width in shapes]
    check(fused(*calls[0]), update(*calls[0]))
    compiles = fused.report.compiles
    ours, theirs = iter(calls[1:]), iter(calls[1:])
    laps = Laps({"eager": lambda: update(*next(theirs)), "npufuse": lambda: fused(*next(ours))}, 100, warm_ups=0)
    name = f"100 new shapes and rates on 1 to 2M elements, with {fused.report.compiles - compiles} compiles"
    yield _speed(name, laps, "eager")


FIGURES = (bandwidth, adamw, scaling, new_shapes)
