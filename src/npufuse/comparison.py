"""Times a function eager against fused, and checks that the two agree."""

import copy
import statistics
from collections.abc import Callable
from dataclasses import dataclass, fields, is_dataclass
from time import perf_counter
from typing import Any

import numpy
import torch

from npufuse.api import fusion
from npufuse.capture.census import Census
from npufuse.report import Report
from npufuse.torch_private import flatten

# The largest relative error of a tensor, as a whole, that counts as agreeing: by the bytes of one real number.
_AGREEMENT = {2: 1e-2, 4: 1e-4, 8: 1e-9}


@dataclass(frozen=True)
class Comparison:
    eager_seconds: float  # The median call.
    fused_seconds: float
    speedup: float  # The median, over rounds, of eager's time divided by the fused time.
    fusable_share: float  # Of eager's time, what goes to ops that can be fused. Matrix products are not among them.
    error: float | None  # The largest relative error of a returned tensor. None if nothing could be compared.
    agrees: bool | None
    report: Report  # Of one fused call.

    @property
    def ceiling(self) -> float:
        """The speedup if every fusable op took no time at all."""
        return 1 / max(1 - self.fusable_share, 1e-3)

    def __str__(self) -> str:
        if self.error is None:
            verdict = "were not compared: the function returns no numbers, or other ones on each eager call"
        else:
            verdict = f"{'agree' if self.agrees else 'DIFFER'} (relative error {self.error:.1e})"
        return (
            f"eager {self.eager_seconds * 1e3:.2f} ms, fused {self.fused_seconds * 1e3:.2f} ms: {self.speedup:.2f}x\n"
            f"{self.fusable_share:.0%} of eager's time is fusable, so fusion can reach {self.ceiling:.2f}x at most\n"
            f"The results {verdict}.\n{self.report}"
        )


def compare(function: Callable[..., Any], *args: Any, rounds: int = 9, **options: Any) -> Comparison:
    """Calls `function(*args)` eagerly and in `fusion(**options)`, in turn.

    Each side works on its own deep copy of `args`, so pass a model and its optimizer as arguments and they are left
    as they were. State that the function reaches otherwise is shared, and changes with every call.
    """
    if isinstance(rounds, bool) or not isinstance(rounds, int) or rounds < 1:
        raise ValueError(f"rounds cannot be {rounds!r}. It is a whole number, 1 or more.")
    block = fusion(**options)

    def eager(arguments: tuple) -> Any:
        return function(*arguments)

    def fused(arguments: tuple) -> Any:
        with block:
            return function(*arguments)

    ours, theirs = _copy(args), _copy(args)
    expected, actual, again = _seeded(eager, theirs), _seeded(fused, ours), _seeded(eager, _copy(args))
    has_outcome = _worst(expected, _numbers(args))[0] > 0
    error, agrees = _worst(actual, expected) if has_outcome and _worst(again, expected)[1] else (None, None)

    sides = [(eager, theirs), (fused, ours)]
    laps: dict[Callable[..., Any], list[float]] = {eager: [], fused: []}
    for lap in range(rounds + 1):
        for side, arguments in sides[:: 1 if lap % 2 else -1]:
            seconds = _timed(side, arguments)
            if lap:  # The first warms up.
                laps[side].append(seconds)
    with block as report:
        _kept = function(*ours)  # A result that nothing holds would not be computed.
    with Census(_synchronize) as census:
        total = _timed(eager, theirs)
    eager_seconds = statistics.median(laps[eager])
    return Comparison(
        eager_seconds,
        statistics.median(laps[fused]),
        statistics.median(slow / fast for slow, fast in zip(laps[eager], laps[fused], strict=True)),
        min(census.fusable_seconds / max(total - census.overhead_seconds, 1e-9), 1.0),
        error,
        agrees,
        report,
    )


def _copy(args: tuple) -> tuple:
    """`deepcopy` refuses tensors that autograd computed, so those are cut from their history."""
    computed = [leaf for leaf in flatten(args)[0] if isinstance(leaf, torch.Tensor) and not leaf.is_leaf]
    return copy.deepcopy(args, {id(leaf): leaf.detach().clone().requires_grad_() for leaf in computed})


def _seeded(side: Callable[[tuple], Any], arguments: tuple) -> list[torch.Tensor]:
    """The numbers that two calls return and leave in their arguments. Every side sees the same random stream.

    A training step's second loss depends on its first backward pass and update.
    """
    with torch.random.fork_rng():
        return [*_numbers(side(arguments)), *_numbers(side(arguments)), *_numbers(arguments)]


def _numbers(tree: Any) -> list[torch.Tensor]:
    """Copies of the tensors, arrays and numbers in nested containers and dataclasses."""
    found = []
    for leaf in flatten(tree)[0]:
        if isinstance(leaf, torch.Tensor) and "sparse" in str(leaf.layout):
            found.append(leaf.detach().to_sparse_coo().coalesce().values().clone())
        elif isinstance(leaf, torch.Tensor | float | int | complex):
            found.append(torch.as_tensor(leaf).detach().clone())
        elif isinstance(leaf, numpy.ndarray | numpy.generic) and leaf.dtype.kind in "biufc":
            found.append(torch.from_numpy(numpy.array(leaf)))
        elif is_dataclass(leaf):
            found += _numbers([getattr(leaf, field.name, None) for field in fields(leaf)])
    return found


def _worst(actual: list[torch.Tensor], expected: list[torch.Tensor]) -> tuple[float, bool]:
    if [(a.shape, a.dtype) for a in actual] != [(e.shape, e.dtype) for e in expected]:
        return float("inf"), False
    errors = [(_relative_error(a.cpu(), e.cpu()), e.dtype.to_real()) for a, e in zip(actual, expected, strict=True)]
    agrees = all(error <= _AGREEMENT.get(dtype.itemsize, 0) * dtype.is_floating_point for error, dtype in errors)
    return max((error for error, _ in errors), default=0.0), agrees


def _relative_error(actual: torch.Tensor, expected: torch.Tensor) -> float:
    same = (actual == expected) | (actual.isnan() & expected.isnan())
    if same.all():
        return 0.0
    wide = torch.promote_types(expected.dtype, torch.float64)
    actual, expected = actual.to(wide), expected.to(wide)
    error = (actual - expected).masked_fill(same, 0).norm() / expected.nan_to_num(0, 0, 0).norm()
    return error.nan_to_num(float("inf"), float("inf")).item()


def _synchronize() -> None:
    if torch.accelerator.is_available():
        torch.accelerator.synchronize()


def _timed(side: Callable[[tuple], Any], arguments: tuple) -> float:
    _synchronize()
    start = perf_counter()
    side(arguments)
    _synchronize()
    return perf_counter() - start
