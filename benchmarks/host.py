"""What npufuse costs on the host, and the size from which that pays."""

import functools
import itertools
from collections.abc import Iterator

import torch
from models import thin_llama
from timing import Figure, Laps, PassThrough, Step, check, figure, seeded, within

import npufuse


def training_step() -> Iterator[Figure]:
    """A 12-layer Llama so thin that its kernels take next to no time."""

    def trainer(lengths: Iterator[int]) -> Step:
        model = seeded(thin_llama, 12)
        optimizer = torch.optim.AdamW(model.parameters(), foreach=True)

        def step() -> torch.Tensor:
            tokens = torch.arange(next(lengths))[None]
            loss = model(tokens, labels=tokens, use_cache=False).loss
            loss.backward()
            optimizer.step()
            optimizer.zero_grad()
            return loss.detach()

        return step

    same = itertools.repeat(24)
    steps = {
        "eager": trainer(same),
        "Default options": npufuse.fusion(trainer(same)),
        "A mode that only calls each op": within(PassThrough, trainer(same)),
        "Everything captured": npufuse.fusion(trainer(same), min_numel=0),
        "Everything captured, on a new length": npufuse.fusion(trainer(itertools.count(17)), min_numel=0),
    }
    check(steps["Everything captured"](), steps["eager"]())
    laps = Laps(steps, rounds=11, warm_ups=3)
    for name in list(steps)[1:]:
        yield figure(name, f"{laps.speedup('eager', name):.2f} x eager's time", laps.times(name, "eager"))


def empty_block() -> Iterator[Figure]:
    steps = {
        "stepped aside": npufuse.fusion(lambda: None),
        "with the mode on": npufuse.fusion(lambda: None, min_numel=0),
    }
    for name, step in steps.items():
        yield figure(f"An empty block, {name}", f"{Laps({name: step}, rounds=301).median(name) * 1e6:.0f} µs")


def break_even() -> Iterator[Figure]:
    """Fusing against leaving each op to PyTorch, both with the mode on."""

    def chains(x: torch.Tensor, y: torch.Tensor, ops: int) -> None:
        for _ in range(25):
            result = x
            for _ in range(ops // 4):
                result = ((result + y) * 0.5 - y).abs()
            npufuse.flush()

    for ops, power in itertools.product((4, 16), (14, 16, 18)):
        run = functools.partial(chains, *torch.randn(2, 1 << power), ops)
        laps = Laps({"fused": npufuse.fusion(run, min_numel=0), "unfused": npufuse.fusion(run, min_numel=1 << 40)}, 11)
        yield figure(f"{ops} ops on {1 << power:,} floats", f"{laps.speedup('fused', 'unfused'):.2f} x unfused speed")


FIGURES = (training_step, empty_block, break_even)
