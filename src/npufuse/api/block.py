"""`fusion`, `eager` and `flush`."""

import inspect
import sys
import textwrap
from collections.abc import Callable, Hashable
from functools import partial
from typing import Any, ParamSpec, Protocol, TypeVar, overload

import torch

from npufuse.api import checkpoints, scope  # noqa: F401  # The first adds its wrappers.
from npufuse.api.boundaries import call_site
from npufuse.api.decorator import decorate
from npufuse.api.module import fuse_module
from npufuse.choices import environment_switch
from npufuse.frontend.mode.block import Block, open_blocks
from npufuse.frontend.mode.guard import guard
from npufuse.frontend.mode.mode import this_thread
from npufuse.frontend.mode.parts import Part
from npufuse.frontend.mode.queue import queue
from npufuse.lowering.options import Options, parse
from npufuse.refusal import Flush
from npufuse.report import Report
from npufuse.settings import OPTIONS
from npufuse.torch_private import hide_from_dynamo

Parameters = ParamSpec("Parameters")
Result = TypeVar("Result", covariant=True)
Module = TypeVar("Module", bound=torch.nn.Module)


class Fused(Protocol[Parameters, Result]):
    """A decorated function. Its `report` adds up over calls."""

    report: Report

    def __call__(self, *args: Parameters.args, **kwargs: Parameters.kwargs) -> Result: ...


class _Exit:
    """`Fusion.__exit__`. As a plain method, Ctrl-C could end it before its first line and leave the mode on."""

    def __get__(self, fusion: "Fusion | None", _owner: object = None) -> Callable[..., None]:
        if fusion is None:  # As `ExitStack` asks for it.
            return lambda fusion, *error: self.__get__(fusion)(*error)
        return partial(guard.retrying, fusion.close, [])


class Fusion:
    """A context manager and a decorator. One object may be entered again, also from several threads."""

    def __init__(self, options: Options) -> None:
        self._options = options
        self._blocks: list[Block] = []

    def __enter__(self) -> Report:
        block = self.new_block(scope.with_statements, (self._options, call_site(sys._getframe(1))))
        if block is None:
            return Report()
        try:
            self._blocks.append(block)
            scope.enter(block)
        except BaseException:
            guard.retrying(self.close, [block])
            raise
        return block.report

    __exit__ = _Exit()

    def new_block(self, home: Part, key: Hashable) -> Block | None:
        """None if it is switched off. Whether fusing pays in it is remembered in `home`, under `key`."""
        if environment_switch("NPUFUSE_DISABLE") or not self._options.enabled:
            return None
        return scope.new_block(self._options, home, key)

    def close(self, chosen: list[Block], *_: object) -> None:
        """Leaves the innermost block. It may be repeated with the same list, in which it notes that block."""
        if not chosen:  # This thread has none if a generator that another thread started ends here.
            chosen += ([block for block in open_blocks.stack if block in self._blocks] or self._blocks)[-1:]
        for block in chosen:
            if block in self._blocks:
                self._blocks.remove(block)
            scope.leave(block)

    @overload
    def __call__(self, function: Module) -> Module: ...  # type: ignore[overload-overlap]

    @overload
    def __call__(self, function: Callable[Parameters, Result]) -> Fused[Parameters, Result]: ...

    def __call__(self, function: Any) -> Any:
        return fuse_module(function, self) if isinstance(function, torch.nn.Module) else decorate(function, self)

    def __reduce__(self) -> tuple[Any, ...]:
        """Open blocks stay behind."""
        return type(self), (self._options,)


class _Eager(Fusion):
    def new_block(self, home: Part, key: Hashable) -> Block | None:
        return Block(open_blocks.stack[-1].options, this_thread.mode, None, False) if open_blocks.stack else None


@overload
def fusion(function: Module, /, **options: Any) -> Module: ...


@overload
def fusion(function: Callable[Parameters, Result], /, **options: Any) -> Fused[Parameters, Result]: ...


@overload
def fusion(**options: Any) -> Fusion: ...


def fusion(function: Any = None, /, **options: Any) -> Any:
    """Fuses the torch ops of a `with` block, or of each call of a decorated function or a module."""
    if function is None:
        return Fusion(parse(options))
    if not callable(function):
        raise TypeError(f"fusion() takes a function to decorate and keyword options, not {function!r}")
    return Fusion(parse(options))(function)


def _document(function: Any) -> None:
    """Shows the options to `help` and to editors."""
    entries = [textwrap.fill(f"{o.name}: {o.meaning}", 116, subsequent_indent="    ") for o in OPTIONS.values()]
    function.__doc__ = "\n".join([f"{function.__doc__}\n", *entries])
    keywords = [inspect.Parameter(o.name, inspect.Parameter.KEYWORD_ONLY, default=o.default) for o in OPTIONS.values()]
    function.__signature__ = inspect.Signature([inspect.signature(function).parameters["function"], *keywords])


@overload
def eager(function: Callable[Parameters, Result], /) -> Fused[Parameters, Result]: ...


@overload
def eager() -> Fusion: ...


def eager(function: Any = None, /) -> Any:
    """Runs a `with` block, or each call of a decorated function, with no mode on. Pending results are computed first.

    Outside a fusion block it does nothing, and a fusion block within it fuses again.
    """
    if function is not None and not callable(function):
        raise TypeError(f"eager() takes a function to decorate or nothing, not {function!r}")
    block = _Eager(parse({}))
    return block if function is None else block(function)


def flush() -> None:
    """Runs every pending call, as before a clock is read."""
    queue.flush_all(Flush.REQUESTED)


_document(fusion)
hide_from_dynamo(fusion, eager, flush, Fusion.__enter__, Fusion.new_block, _Eager.new_block, Fusion.close)
