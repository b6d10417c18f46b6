"""Runs one program under each contender, and gives its row of a table."""

from collections.abc import Callable, Collection
from functools import partial
from typing import Any

import torch
from timing import Laps, Row, Step, Wrap, check, seconds, seeded, unchanged

import npufuse
from npufuse.peak_memory import peak_bytes

BACKEND, INDUCTOR = "npufuse backend", "Inductor"
Program = Callable[[Wrap], Step]

_COMPILERS = {BACKEND: "npufuse", INDUCTOR: "inductor"}


def _steps(program: Program, peers: Collection[str]) -> dict[str, Any]:
    torch.compiler.reset()
    steps = {"eager": seeded(program, unchanged), "Block": npufuse.fusion(seeded(program, unchanged))}
    return steps | {name: seeded(program, partial(torch.compile, backend=_COMPILERS[name])) for name in peers}


def _first_calls(steps: dict[str, Step], tolerance: float) -> dict[str, tuple[float, int]]:
    """The seconds of each, and how far memory rose."""
    outputs, taken, figures = [], [], {}

    def call(step: Step) -> None:
        taken.append(seconds(lambda: outputs.append(step())))

    for name, step in steps.items():
        torch.manual_seed(1)
        peak = peak_bytes(partial(call, step))
        figures[name] = taken[-1], peak or 0
        if name != INDUCTOR:  # It has a random stream of its own.
            check(outputs[-1], outputs[0], tolerance)
    return figures


def _speeds(steps: dict[str, Step], laps: Laps) -> Row:
    row: Row = {"Eager, ms": f"{laps.median('eager') * 1e3:,.1f}"}
    return row | {f"{name}, x eager": laps.speedup(name, "eager") for name in list(steps)[1:]}


def whole(program: Program, rounds: int | None, peers: Collection[str] = ()) -> Row:
    """The row also has the first call, for which npufuse's cache should be empty."""
    seeded(program, unchanged)()  # Pays for what torch and its libraries set up on first use.
    steps = _steps(program, peers)
    first = _first_calls(steps, tolerance=1e-3)
    check(seeded(steps["Block"]), seeded(steps["eager"]), tolerance=1e-3)  # It shows whether an update was right.
    for name in peers:
        steps[name]()
    return _speeds(steps, Laps(steps, rounds, warm_ups=2)) | {
        "Wait, s": f"{max(first['Block'][0] - first['eager'][0], 0):.1f}",
        "Kernels": str(steps["Block"].report.compiles),
        "Peak MiB (eager's)": f"{first['Block'][1] >> 20:,} ({first['eager'][1] >> 20:,})",
    }


def block(program: Program, rounds: int | None, peers: Collection[str] = ()) -> Row:
    steps = _steps(program, peers)
    _first_calls(steps, tolerance=1e-5)
    laps = Laps(steps, rounds or 15, warm_ups=3)
    return _speeds(steps, laps) | {f"Block, x {name}": laps.speedup("Block", name) for name in peers}


def waits(program: Program, rounds: int | None, peers: Collection[str] = ()) -> Row:
    """How much longer than eager's each first call takes. Every cache should be empty."""
    seeded(program, unchanged)()
    first = _first_calls(_steps(program, peers), tolerance=1e-3)
    eager = first.pop("eager")[0]
    return {f"{name}, s": f"{max(taken - eager, 0):.1f}" for name, (taken, _) in first.items()}


def warm_inductor(program: Program) -> None:
    torch.compiler.reset()
    step = seeded(program, torch.compile)
    for _ in range(2):  # An optimizer's second step is another graph.
        step()
