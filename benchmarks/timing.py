"""Times contenders in turn, so that a drift of the machine's speed hits all alike."""

import statistics
import time
from collections.abc import Callable, Mapping
from typing import Any

import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

Step = Callable[[], Any]
Wrap = Callable[[Callable[..., Any]], Callable[..., Any]]  # Such as `torch.compile`.
Row = dict[str, float | str]  # By column. A float is a ratio.
Figure = tuple[str, Row]

# Unless a number of rounds is asked for, contenders take turns for this long, but within these numbers of rounds.
SECONDS, FEWEST_ROUNDS, MOST_ROUNDS = 5.0, 5, 25


def figure(name: str, value: str, times: str = "") -> Figure:
    return name, {"Figure": value, "Median times": times}


class Laps:
    def __init__(self, steps: Mapping[str, Step], rounds: int | None, warm_ups: int = 2) -> None:
        names = list(steps)
        self.seconds: dict[str, list[float]] = {name: [] for name in names}
        for lap in range(-warm_ups, rounds or MOST_ROUNDS):
            if not rounds and lap >= FEWEST_ROUNDS and sum(map(sum, self.seconds.values())) > SECONDS:
                break
            for name in names[lap % len(names) :] + names[: lap % len(names)]:
                taken = seconds(steps[name])
                if lap >= 0:
                    self.seconds[name].append(taken)

    def median(self, name: str) -> float:
        return statistics.median(self.seconds[name])

    def speedup(self, name: str, over: str) -> float:
        """The median, over rounds, of how many times faster `name` was."""
        return statistics.median(slow / fast for slow, fast in zip(self.seconds[over], self.seconds[name], strict=True))

    def times(self, name: str, other: str) -> str:
        return f"{self.median(name) * 1e3:,.1f} ms against {self.median(other) * 1e3:,.1f} ms"


def seconds(step: Step) -> float:
    start = time.perf_counter()
    step()
    return time.perf_counter() - start


def check(actual: Any, expected: Any, tolerance: float = 1e-5) -> None:
    """A time means nothing if the result is wrong."""
    for ours, theirs in zip(tree_leaves(actual), tree_leaves(expected), strict=True):
        error = (ours.double() - theirs.double()).norm() / theirs.double().norm()
        if not error <= (tolerance if theirs.element_size() >= 4 else 1e-2):
            raise AssertionError(f"a result is {error:.1e} away from eager's")


class PassThrough(TorchDispatchMode):
    """The least that any dispatch mode, as people write them, costs."""

    def __torch_dispatch__(self, func: Any, types: Any, args: tuple = (), kwargs: Any = None) -> Any:
        return func(*args, **kwargs or {})


def within(context: Callable[[], Any], step: Step) -> Step:
    def run() -> Any:
        with context():
            return step()

    return run


def seeded(make: Callable[..., Any], *args: Any) -> Any:
    torch.manual_seed(0)
    return make(*args)


def unchanged(function: Callable[..., Any]) -> Callable[..., Any]:
    return function
