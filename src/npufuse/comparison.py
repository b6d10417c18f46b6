"""Times a function eager against fused, and checks that the two agree."""

import copy
import difflib
import inspect
import statistics
from collections.abc import Callable, Mapping
from dataclasses import dataclass, fields, is_dataclass
from functools import cache, partial
from time import perf_counter
from typing import Any

import numpy
import torch

from npufuse.api import fusion
from npufuse.closeness import agreement
from npufuse.lowering import foreach, registry
from npufuse.peak_memory import peak_bytes
from npufuse.report import Report
from npufuse.settings import OPTIONS
from npufuse.torch_private import LightMode, OpOverload, flatten, hide_from_dynamo

WARM_UPS = 2  # After the two calls that are checked. npufuse needs a few to settle where fusing pays.

Arguments = tuple[tuple, dict[str, Any]]


@dataclass(frozen=True)
class Comparison:
    eager_seconds: float  # The median call.
    fused_seconds: float
    speedup: float  # The median, over rounds, of eager's time divided by the fused time.
    fusable_share: float  # Of eager's time, what goes to ops that can be fused. Matrix products are not among them.
    error: float | None  # The largest relative error of a returned tensor. None if nothing could be compared.
    agrees: bool | None
    report: Report  # Of one fused call.
    eager_peak_bytes: int | None = None  # How far memory rose during one call. None where that cannot be measured.
    fused_peak_bytes: int | None = None

    @property
    def ceiling(self) -> float:
        """The speedup if every fusable op took no time at all."""
        return 1 / max(1 - self.fusable_share, 1e-3)

    def __str__(self) -> str:
        if self.error is None:
            verdict = "were not compared: the function returns no numbers, or other ones on each eager call"
        else:
            verdict = f"{'agree' if self.agrees else 'DIFFER'} (relative error {self.error:.1e})"
        memory = ""
        if self.eager_peak_bytes is not None and self.fused_peak_bytes is not None:
            eager, fused = self.eager_peak_bytes / 2**20, self.fused_peak_bytes / 2**20
            memory = f"Peak memory of a call: eager {eager:,.1f} MiB, fused {fused:,.1f} MiB\n"
        return (
            f"eager {self.eager_seconds * 1e3:.2f} ms, fused {self.fused_seconds * 1e3:.2f} ms: {self.speedup:.2f}x\n"
            f"{self.fusable_share:.0%} of eager's time went to ops that can fuse\n"
            f"{memory}The results {verdict}.\n{self.report}"
        )


def compare(
    function: Callable[..., Any], *args: Any, rounds: int = 9, kwargs: Mapping[str, Any] | None = None, **keywords: Any
) -> Comparison:
    """Calls `function(*args)` eagerly and in a `fusion` block, in turn.

    keywords: the options of `fusion` go to the block, and any others to the function.
    kwargs: keywords for the function, whatever their names.

    Each side works on its own deep copy of the arguments, so pass a model and its optimizer as arguments and they are
    left as they were. State that the function reaches otherwise is shared, and changes with every call.
    """
    if isinstance(rounds, bool) or not isinstance(rounds, int) or rounds < 1:
        raise ValueError(f"rounds cannot be {rounds!r}. It is a whole number, 1 or more.")
    if not isinstance(kwargs, Mapping | None):
        raise ValueError(f"kwargs cannot be {kwargs!r}. It is a dictionary of the function's keyword arguments.")
    options = {name: keywords.pop(name) for name in list(keywords) if _is_option(name, function)}
    given = args, {**keywords, **(kwargs or {})}

    def eager(arguments: Arguments) -> Any:
        return function(*arguments[0], **arguments[1])

    fused = fusion(**options)(eager)
    ours, theirs = _copy(given), _copy(given)
    expected, actual, again = _seeded(eager, theirs), _seeded(fused, ours), _seeded(eager, _copy(given))
    has_outcome = agreement(expected, _numbers(given))[0] > 0
    error, agrees = agreement(actual, expected) if has_outcome and agreement(again, expected)[1] else (None, None)

    sides: list[tuple[Callable[[Arguments], Any], Arguments]] = [(eager, theirs), (fused, ours)]
    laps: dict[Callable[..., Any], list[float]] = {eager: [], fused: []}
    for lap in range(-WARM_UPS, rounds):
        for side, arguments in sides[:: 1 if lap % 2 else -1]:
            seconds = _timed(side, arguments)
            if lap >= 0:
                laps[side].append(seconds)
    eager_peak, fused_peak = (peak_bytes(partial(side, arguments)) for side, arguments in sides)
    Report.__init__(fused.report)  # So that it holds one call.
    fused(ours)
    with _OpTimer() as timer:
        total = _timed(eager, theirs)
    eager_seconds = statistics.median(laps[eager])
    return Comparison(
        eager_seconds,
        statistics.median(laps[fused]),
        statistics.median(slow / fast for slow, fast in zip(laps[eager], laps[fused], strict=True)),
        min(timer.fusable_seconds / max(total - timer.overhead_seconds, 1e-9), 1.0),
        error,
        agrees,
        fused.report,
        eager_peak,
        fused_peak,
    )


def _is_option(name: str, function: Callable[..., Any]) -> bool:
    """A near miss counts, so that `fusion` names the typo and no `**kwargs` swallows it."""
    if name in OPTIONS or not difflib.get_close_matches(name.strip().lower(), OPTIONS, cutoff=0.8):
        return name in OPTIONS
    try:
        return name not in inspect.signature(getattr(function, "forward", function)).parameters
    except ValueError:  # Torch's own functions have no signature.
        return True


def _copy(args: Arguments) -> Arguments:
    """`deepcopy` refuses tensors that autograd computed, so those are cut from their history."""
    computed = [leaf for leaf in flatten(args)[0] if isinstance(leaf, torch.Tensor) and not leaf.is_leaf]
    return copy.deepcopy(args, {id(leaf): leaf.detach().clone().requires_grad_() for leaf in computed})


def _seeded(side: Callable[[Arguments], Any], arguments: Arguments) -> list[torch.Tensor]:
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


def _synchronize() -> None:
    if torch.accelerator.is_available():
        torch.accelerator.synchronize()


def _timed(side: Callable[[Arguments], Any], arguments: Arguments) -> float:
    _synchronize()
    start = perf_counter()
    side(arguments)
    _synchronize()
    return perf_counter() - start


@cache
def _is_fusable(op: object) -> bool:
    if not isinstance(op, OpOverload):
        return False
    form = registry.find(op)
    return not form.declaration.is_vendor if form else foreach.find(op) is not None


class _OpTimer(LightMode):
    """Runs every op eagerly, and adds up the time of those that have a formula."""

    def __init__(self) -> None:
        super().__init__()
        self.fusable_seconds = 0.0
        self.overhead_seconds = 0.0  # What the counting itself took.

    def __torch_dispatch__(self, func: Any, types: Any, args: tuple = (), kwargs: Any = None) -> Any:
        entered = perf_counter()
        is_fusable = _is_fusable(func)
        start = perf_counter()
        result = func(*args, **kwargs or {})
        _synchronize()
        self.fusable_seconds += is_fusable * (perf_counter() - start)
        self.overhead_seconds += start - entered
        return result


hide_from_dynamo(_OpTimer.__torch_dispatch__)
