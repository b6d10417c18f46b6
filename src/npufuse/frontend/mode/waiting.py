"""Runs a flush so that its waits for a compiler hold nothing: not the queue's lock, and no signal."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from threading import get_ident
from time import perf_counter
from typing import Any

from npufuse import forks
from npufuse.frontend.mode.interrupts import HeldInterrupt, let_through
from npufuse.runtime import builds, logs
from npufuse.runtime.builds import Unbuilt, Waiting
from npufuse.runtime.calls import Context

_waiters: dict[int, Context] = {}  # By thread, the context whose kernels it waits for.
forks.reset_in_child(_waiters.clear)


def is_flushing() -> bool:
    """Whether this thread is in a flush, and not in one of its waits."""
    return logs.this_thread.is_awaited


def is_left_to_another(context: Context) -> bool:
    """Another thread is in the middle of flushing it. Whoever only flushes to be safe need not join that wait."""
    return bool(_waiters) and any(each is context and thread != get_ident() for thread, each in list(_waiters.items()))


def flush_patiently(lock: Any, flush: Callable[[], object], flush_all: Callable[[], object]) -> None:
    """Calls `flush` until it no longer raises `Unbuilt`. The caller holds `lock`, which others may take in between.

    If a signal's handler ends a wait by raising, `flush_all` runs every call with the kernels that there are, and
    eagerly without them, so that leaving the block does not wait again.
    """
    try:
        while unbuilt := _attempt(flush, Waiting.IN_CALLER):
            try:
                _wait(lock, *unbuilt)
            except BaseException:
                _attempt(flush_all, Waiting.NEVER)
                raise
    finally:
        if logs.held:
            with _released(lock):
                logs.release()


def _attempt(flush: Callable[[], object], waiting: Waiting) -> tuple[list[builds.Build], Context] | None:
    with HeldInterrupt():
        builds.this_thread.waiting, logs.this_thread.is_awaited = waiting, True
        try:
            flush()
        except Unbuilt as unbuilt:
            return unbuilt.builds, unbuilt.context
        finally:
            builds.this_thread.waiting, logs.this_thread.is_awaited = Waiting.HERE, False
    return None


def _wait(lock: Any, late: list[builds.Build], context: Context) -> None:
    start = perf_counter()
    try:
        _waiters[get_ident()] = context
        with _released(lock), let_through():
            builds.finish(late)
    finally:
        _waiters.pop(get_ident(), None)
        context.report.compile_seconds += perf_counter() - start


@contextmanager
def _released(lock: Any) -> Iterator[None]:
    """Lets go of an `RLock` however often this thread has taken it, as a `Condition` does while it waits."""
    with HeldInterrupt():
        state = lock._release_save()
        try:
            yield
        finally:
            lock._acquire_restore(state)
