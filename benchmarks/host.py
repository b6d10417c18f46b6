"""What a block costs on the host, and the size from which that pays."""

import functools
import itertools
from collections.abc import Iterator

import torch
from timing import Laps, PassThrough, Row, check, within

import npufuse

CHAINS = 50  # In one block.


def _chain(x: torch.Tensor, y: torch.Tensor, ops: int = 16) -> torch.Tensor:
    for _ in range(ops // 4):
        x = ((x + y) * 0.5 - y).abs()
    return x


def _flushed_chains(x: torch.Tensor, y: torch.Tensor, ops: int = 16) -> torch.Tensor:
    for _ in range(CHAINS):
        result = _chain(x, y, ops)
        npufuse.flush()
    return result


def per_op() -> Iterator[Row]:
    x, y = torch.randn(2, 576)
    for name, step in {"in an open block": _flushed_chains, "with a block of its own": _chain}.items():
        run = functools.partial(step, x, y)
        steps = {
            "pass-through": within(PassThrough, run),
            "captured": within(functools.partial(npufuse.fusion, min_numel=0), run),
            "bypassed": within(npufuse.fusion, run),
        }
        check(steps["captured"](), run())
        laps = Laps(steps, rounds=101)
        ops = 16 * (CHAINS if step is _flushed_chains else 1)
        for side in ("captured", "bypassed"):
            detail = f"{laps.median(side) / ops * 1e6:.1f} us against {laps.median('pass-through') / ops * 1e6:.1f} us"
            ratio = laps.speedup("pass-through", side)
            yield Row(f"{side} op, 16-op chain {name}", ratio, "x a pass-through mode's time", detail)


def break_even() -> Iterator[Row]:
    """Fusing against bypassing. The default `min_numel` lies between where the short and the long chain pass 1."""
    sides = {"fused": 0, "bypassed": 1 << 40}
    for ops, power in itertools.product((4, 16), range(14, 20)):
        run = functools.partial(_flushed_chains, *torch.randn(2, 1 << power), ops)
        laps = Laps({name: npufuse.fusion(min_numel=least)(run) for name, least in sides.items()}, rounds=21)
        yield Row(f"{ops} ops on {1 << power:,} floats", laps.speedup("fused", "bypassed"), "x bypassing them")
