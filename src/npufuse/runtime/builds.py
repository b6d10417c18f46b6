"""Builds kernels on worker threads, and remembers the outcome of each."""

import logging
import os
import threading
from collections.abc import Iterable
from concurrent.futures import ThreadPoolExecutor
from functools import cache, lru_cache, partial
from time import perf_counter
from typing import Any

from npufuse import forks
from npufuse.backends.base import Backend, BuildError, LoadedKernel, ShortageError
from npufuse.ir.kernel import Kernel
from npufuse.report import Report
from npufuse.runtime import logs
from npufuse.runtime.logs import logger

MAX_PROGRAMS = 2048
MAX_RETRY_DELAY = 64  # In flushes that run without the kernel.
PATIENCE_SECONDS = 5.0  # Once a process has waited this long for compilers in all, it says so.
_SIGNAL_SECONDS = 0.1  # A signal that reaches another thread, or comes just before a wait, does not cut that short.


class _WorkerFlag(threading.local):
    is_worker = False


_this_thread = _WorkerFlag()


class Build:
    """One kernel on its way to being loaded. Once it `has_ended`, it has a `program` or an `error`.

    A `BuildError` is final, unless it is a `ShortageError`. After any other error the build starts again, at once the
    first time and then ever less often.
    """

    def __init__(self, backend: Backend, kernel: Kernel) -> None:
        self._backend, self._build = backend, partial(backend.build, kernel)
        self.program: LoadedKernel | None = None
        self.error: BaseException | None = None
        self._is_counted = False
        self._delay = 1
        self._start()

    def _start(self) -> None:
        running, unclaimed = threading.Lock(), threading.Lock()
        running.acquire()

        def build() -> None:
            if unclaimed.acquire(blocking=False):  # A pool that cannot start a thread still keeps the job.
                try:
                    self.program = self._build()
                except MemoryError:
                    self.error = ShortageError("the process is out of memory")
                except BaseException as error:
                    self.error = error
                self.has_ended = True
                running.release()

        self.error = None
        self.has_ended, self._running, self._misses = False, running, 0
        try:
            _workers().submit(build)
        except (RuntimeError, MemoryError):  # No thread can be had, as when the interpreter is shutting down.
            build()

    def retry_if_due(self) -> None:
        if self._misses >= self._delay:
            self._delay = min(2 * self._delay, MAX_RETRY_DELAY)
            self._start()

    def report_failure(self) -> BaseException | None:
        """Called by each flush that runs without the kernel. Returns an error that the program has yet to see."""
        error = self.error
        assert error is not None
        if isinstance(error, BuildError):
            self._misses += isinstance(error, ShortageError)
            warn_once(f"build a kernel for {self._backend.name}", error)
            return None
        self._misses += 1
        return error if self._misses == 1 else None

    def wait(self, seconds: float) -> None:
        if (running := self._running).acquire(timeout=seconds):
            running.release()

    def count_compile(self) -> int:
        """1 the first time that it is asked after a compiler has built the kernel."""
        if self._is_counted or self.program is None:
            return 0
        self._is_counted = True
        return int(self.program.compiled)


start: Any = lru_cache(maxsize=MAX_PROGRAMS)(Build)


@cache
def _workers() -> ThreadPoolExecutor:
    return ThreadPoolExecutor(os.cpu_count(), "npufuse-build", _become_worker)


def _become_worker() -> None:
    _this_thread.is_worker = logs.this_thread.is_awaited = True


def on_worker() -> bool:
    """A build may run torch ops, and must not flush: the flush may be waiting for it."""
    return _this_thread.is_worker


class _Progress:
    """A cold start waits many times, for a few kernels each. It gets one line."""

    seconds = 0.0
    is_announced = False


_progress = _Progress()


def wait(builds: Iterable[Build], report: Report | None = None) -> None:
    """Returns when the builds have ended, unless a signal's handler raises first. `report` is charged the time."""
    start = perf_counter()
    try:
        for build in builds:
            while not build.has_ended:
                if not _progress.is_announced and _progress.seconds + perf_counter() - start >= PATIENCE_SECONDS:
                    _progress.is_announced = True
                    logger.warning(
                        "npufuse is compiling kernels for this program. They are cached on disk for later runs."
                    )
                build.wait(_SIGNAL_SECONDS)
    finally:
        seconds = perf_counter() - start
        _progress.seconds += seconds
        if report is not None:
            report.compile_seconds += seconds
    logs.release()


_warned: set[tuple[str, type]] = set()


def warn_once(action: str, error: BaseException) -> None:
    """One warning for each kind of failure: a missing compiler fails every kernel alike."""
    kind = action, type(error)
    level = logging.INFO if kind in _warned else logging.WARNING
    _warned.add(kind)
    logger.log(level, "npufuse could not %s, so its ops run eagerly: %s", action, str(error) or repr(error))


@forks.reset_in_child
def _forget_workers() -> None:
    _workers.cache_clear()
    start.cache_clear()
