"""Builds kernels on worker threads, and remembers the outcome of each."""

import logging
import os
import threading
from collections.abc import Collection, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import contextmanager, suppress
from enum import Enum, auto
from functools import cache, lru_cache
from queue import Empty, SimpleQueue
from time import perf_counter
from typing import Any

from npufuse import forks
from npufuse.backends.base import Backend, BuildError, Program
from npufuse.ir.kernel import Kernel
from npufuse.runtime import logs
from npufuse.runtime.logs import logger

MAX_PROGRAMS = 2048
PATIENCE_SECONDS = 5.0  # Once a process has waited this long for compilers in all, it says so.
_SIGNAL_SECONDS = 0.1  # A signal that reaches another thread, or comes just before a wait, does not cut that short.


class Waiting(Enum):
    """What `finish` does about a build that has not ended."""

    HERE = auto()
    IN_CALLER = auto()  # It raises `Unbuilt`, for a caller that has a lock to let go of first.
    NEVER = auto()


class Unbuilt(Exception):
    """These builds have to end first. Nothing has been changed, so the work can be tried again."""

    def __init__(self, builds: list["Build"]) -> None:
        self.builds = builds
        self.context: Any = None  # That of the calls which need them.


class _ThisThread(threading.local):
    is_worker = False
    waiting = Waiting.HERE


this_thread = _ThisThread()


class Build:
    def __init__(self, backend: Backend, kernel: Kernel) -> None:
        self._is_counted = self.has_ended = False
        self._waiters: list[SimpleQueue[None]] = []
        self.future: Future[Program]
        try:
            self.future = _workers().submit(backend.build, kernel)
        except RuntimeError:  # The interpreter is shutting down, and starts no more threads.
            self.future = Future()
            try:
                self.future.set_result(backend.build(kernel))
            except BuildError as error:
                self.future.set_exception(error)
        self.future.add_done_callback(self._wake)

    def _wake(self, _: object) -> None:
        self.has_ended = True
        while self._waiters:
            self._waiters.pop().put(None)

    def wait(self, seconds: float) -> None:
        """The future's own wait takes a `Condition`, which counts as handing tensors over."""
        woken: SimpleQueue[None] = SimpleQueue()
        self._waiters.append(woken)
        if not self.has_ended:
            with suppress(Empty):
                woken.get(timeout=seconds)

    def count_compile(self) -> int:
        """1 the first time that it is asked after a compiler has built the kernel."""
        if self._is_counted or not self.future.done() or self.future.exception():
            return 0
        self._is_counted = True
        return int(self.future.result().compiled)


start: Any = lru_cache(maxsize=MAX_PROGRAMS)(Build)


@cache
def _workers() -> ThreadPoolExecutor:
    return ThreadPoolExecutor(os.cpu_count(), "npufuse-build", _become_worker)


def _become_worker() -> None:
    this_thread.is_worker = logs.this_thread.is_awaited = True


def on_worker() -> bool:
    """A build may run torch ops, and must not flush: the flush may be waiting for it."""
    return this_thread.is_worker


class _Progress:
    """A cold start waits many times, for a few kernels each. It gets one line."""

    def __init__(self) -> None:
        self.seconds = 0.0
        self.is_announced = False

    def wait(self, build: Build) -> None:
        start = perf_counter()
        while not build.has_ended:
            if not self.is_announced and self.seconds + perf_counter() - start >= PATIENCE_SECONDS:
                self.is_announced = True
                logger.warning("npufuse is compiling kernels for this program. They are cached on disk for later runs.")
            build.wait(_SIGNAL_SECONDS)
        self.seconds += perf_counter() - start


_progress = _Progress()


def finish(builds: Collection[Build]) -> None:
    """Waits until the builds have ended, as far as `this_thread.waiting` allows."""
    late = [build for build in builds if not build.has_ended]
    if late and this_thread.waiting is Waiting.IN_CALLER:
        raise Unbuilt(late)
    if this_thread.waiting is Waiting.HERE:
        for build in late:
            _progress.wait(build)
    logs.release()


@contextmanager
def waiting_here() -> Iterator[None]:
    """A context for work that has begun to change things, and so cannot raise `Unbuilt` to be tried again."""
    before, this_thread.waiting = this_thread.waiting, Waiting.HERE
    try:
        yield
    finally:
        this_thread.waiting = before


_warned: set[tuple[str, type]] = set()


def report_failure(backend: Backend, error: BaseException) -> None:
    """Warns once for each kind of failure: a missing compiler fails every kernel alike."""
    kind = backend.name, type(error)
    level = logging.INFO if kind in _warned else logging.WARNING
    _warned.add(kind)
    logger.log(level, "npufuse could not build a kernel for %s, so its ops run eagerly: %s", backend.name, error)


@forks.reset_in_child
def _forget_workers() -> None:
    _workers.cache_clear()
    start.cache_clear()
