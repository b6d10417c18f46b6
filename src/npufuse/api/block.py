"""`fusion` and `flush`."""

import os
from collections.abc import Callable, Iterable
from typing import Any, ParamSpec, Protocol, TypeVar, overload

from npufuse.api import scope
from npufuse.api.decorator import decorate
from npufuse.capture.block import Block, open_blocks
from npufuse.capture.queue import queue
from npufuse.choices import choose, environment_switch
from npufuse.lower.options import Options, parse
from npufuse.refusal import Flush
from npufuse.report import Report
from npufuse.torch_private import hide_from_dynamo

Parameters = ParamSpec("Parameters")
Result = TypeVar("Result", covariant=True)


class Fused(Protocol[Parameters, Result]):
    """A decorated function. Its `report` adds up over calls."""

    report: Report

    def __call__(self, *args: Parameters.args, **kwargs: Parameters.kwargs) -> Result: ...


class Fusion:
    """A context manager and a decorator. One object may be entered again, also from several threads."""

    def __init__(self, options: Options) -> None:
        self._options = options
        self._blocks: list[Block] = []

    def __enter__(self) -> Report:
        if environment_switch("NPUFUSE_DISABLE"):
            return Report()
        block = scope.enter(self._options)
        self._blocks.append(block)
        return block.report

    def __exit__(self, *_: object) -> None:
        if self._blocks:
            # This thread has none if a generator that another thread started ends here.
            own = [block for block in open_blocks.stack if block in self._blocks]
            block = (own or self._blocks)[-1]
            self._blocks.remove(block)
            scope.leave(block)

    def __call__(self, function: Callable[Parameters, Result]) -> Fused[Parameters, Result]:
        return decorate(function, self)


@overload
def fusion(function: Callable[Parameters, Result], /) -> Fused[Parameters, Result]: ...


@overload
def fusion(
    *,
    backend: str = ...,
    level: int = ...,
    min_numel: int | None = ...,
    disable_ops: Iterable[str] = ...,
    only_ops: Iterable[str] | None = ...,
    verify: bool = ...,
    dump_dir: str | os.PathLike[str] | None = ...,
    compile: str = ...,
    synchronize: bool = ...,
    source_lines: bool = ...,
    poison: bool = ...,
    cube: bool = ...,
) -> Fusion: ...


def fusion(function: Any = None, /, **options: Any) -> Any:
    """Fuses the torch ops of a `with` block, or of each call of a decorated function.

    backend: "auto" runs NPU tensors as Ascend C and CPU tensors as vector C. "ascend-sim" runs CPU tensors as Ascend C,
        on a simulator.
    level: 1 fuses only pointwise ops on contiguous tensors, and 2 everything.
    min_numel: a smaller op that touches nothing pending runs eagerly. None is the backend's default.
    disable_ops, only_ops: names of ops, such as "add".
    verify: checks every flush against eager, and raises `VerificationError` at the first difference.
    dump_dir: a folder for each distinct graph, its kernels' IR and their source.
    compile: "background" runs ops eagerly until their kernels are built, where "blocking" waits.
    synchronize: waits for the device after each launch.
    source_lines: adds the line of your program to each entry of the report.
    poison: fills each CPU result with NaN until it is computed, so that a read which npufuse cannot see shows.
    cube: on Ascend, runs a 16-bit matrix product and its epilogue as one kernel. It has never run on hardware.
    """
    given = _DEFAULTS | {"poison": environment_switch("NPUFUSE_POISON")}
    for name, value in options.items():
        given[name if name in given else choose("An option of fusion()", name, given)] = value
    if function is None:
        return Fusion(parse(given))
    if not callable(function):
        raise TypeError(f"fusion() takes a function to decorate and keyword options, not {function!r}")
    return Fusion(parse(given))(function)


_DEFAULTS: dict[str, Any] = {
    "backend": "auto",
    "level": 2,
    "min_numel": None,
    "disable_ops": (),
    "only_ops": None,
    "dump_dir": None,
    "compile": "blocking",
    **dict.fromkeys(("verify", "synchronize", "source_lines", "cube"), False),
}


def flush() -> None:
    """Computes every pending result, for native code that reads tensors unseen. Outside a block it does nothing."""
    queue.flush_all(Flush.REQUESTED)


hide_from_dynamo(fusion, flush, Fusion.__enter__, Fusion.__exit__)
