"""Builds kernels on worker threads, and remembers the outcome of each."""

import logging
import os
import threading
from collections.abc import Collection
from concurrent.futures import Future, ThreadPoolExecutor, wait
from functools import cache, lru_cache
from typing import Any

from npufuse.backends.base import Backend, BuildError, Program
from npufuse.ir.kernel import Kernel

logger = logging.getLogger("npufuse")

MAX_PROGRAMS = 2048
PATIENCE_SECONDS = 5.0  # A longer wait for compiles is announced.

_WORKER_NAME = "npufuse-build"


class Build:
    def __init__(self, backend: Backend, kernel: Kernel) -> None:
        self._is_counted = False
        self.future: Future[Program]
        try:
            self.future = _workers().submit(backend.build, kernel)
        except RuntimeError:  # The interpreter is shutting down, and starts no more threads.
            self.future = Future()
            try:
                self.future.set_result(backend.build(kernel))
            except BuildError as error:
                self.future.set_exception(error)

    def count_compile(self) -> int:
        """1 the first time that it is asked after a compiler has built the kernel."""
        if self._is_counted or not self.future.done() or self.future.exception():
            return 0
        self._is_counted = True
        return int(self.future.result().compiled)


start: Any = lru_cache(maxsize=MAX_PROGRAMS)(Build)


@cache
def _workers() -> ThreadPoolExecutor:
    return ThreadPoolExecutor(os.cpu_count(), _WORKER_NAME)


def on_worker() -> bool:
    """A build may run torch ops, and must not flush: the flush may be waiting for it."""
    return threading.current_thread().name.startswith(_WORKER_NAME)


def finish(builds: Collection[Build]) -> None:
    futures = [build.future for build in builds]
    if late := wait(futures, PATIENCE_SECONDS).not_done:
        logger.warning("npufuse is compiling %d more kernels. They are cached on disk for later runs.", len(late))
        wait(late)


_warned: set[tuple[str, type]] = set()


def report_failure(backend: Backend, error: BaseException) -> None:
    """Warns once for each kind of failure: a missing compiler fails every kernel alike."""
    kind = backend.name, type(error)
    level = logging.INFO if kind in _warned else logging.WARNING
    _warned.add(kind)
    logger.log(level, "npufuse could not build a kernel for %s, so its ops run eagerly: %s", backend.name, error)


def _forget_workers() -> None:
    """A forked child has none of its parent's threads, so a build in progress would never end."""
    _workers.cache_clear()
    start.cache_clear()


os.register_at_fork(after_in_child=_forget_workers)
