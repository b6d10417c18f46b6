"""Runs one program under each contender, and gives its row of a table."""

from collections.abc import Callable, Collection
from functools import partial
from typing import Any

import torch
from timing import Laps, Row, Step, Wrap, check, seconds, seeded

import npufuse
from npufuse.peak_memory import peak_bytes

BACKEND, INDUCTOR = "npufuse backend", "Inductor"
SPEED = "Block, x eager"  # The column that the chart draws.

_COMPILERS = {BACKEND: "npufuse", INDUCTOR: "inductor"}


def _steps(program: Callable[[Wrap], Step], peers: Collection[str]) -> dict[str, Any]:
    steps = {name: seeded(program, lambda function: function) for name in ("eager", "block")}
    steps["block"] = npufuse.fusion(steps["block"])
    return steps | {name: seeded(program, partial(torch.compile, backend=_COMPILERS[name])) for name in peers}


def _first_call(step: Step) -> tuple[Any, float, int]:
    """Its result, its seconds, and how far memory rose."""
    results, taken = [], []
    torch.manual_seed(1)
    peak = peak_bytes(lambda: taken.append(seconds(lambda: results.append(step()))))
    return results[0], taken[0], peak or 0


def race(program: Callable[[Wrap], Step], peers: Collection[str], rounds: int, is_whole: bool) -> Row:
    """A whole program's row also has its first call, for which the caches should be empty."""
    seeded(program, lambda function: function)()  # Pays for what torch and its libraries set up on first use.
    steps = _steps(program, peers)
    first = {name: _first_call(step) for name, step in steps.items()}
    for name in steps.keys() - {"eager", INDUCTOR}:  # Inductor has a random stream of its own.
        check(first[name][0], first["eager"][0], tolerance=1e-3 if is_whole else 1e-5)
    if is_whole:  # A second loss shows whether the first update was right.
        check(seeded(steps["block"]), seeded(steps["eager"]), tolerance=1e-3)
        for name in peers:
            steps[name]()
    laps = Laps(steps, rounds, warm_ups=2)

    row: Row = {"Eager, ms": f"{laps.median('eager') * 1e3:,.1f}", SPEED: laps.speedup("block", "eager")}
    if is_whole:
        row |= {f"{name}, x eager": laps.speedup(name, "eager") for name in peers}
        row["Wait, s"] = " / ".join(f"{max(first[name][1] - first['eager'][1], 0):.1f}" for name in ("block", *peers))
        row["Kernels"] = str(steps["block"].report.compiles)
        row["Peak MiB (eager's)"] = f"{first['block'][2] >> 20:,} ({first['eager'][2] >> 20:,})"
    else:
        row |= {f"Block, x {name}": laps.speedup("block", name) for name in peers}
    return row
