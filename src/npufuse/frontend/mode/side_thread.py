"""A thread for work that must not meet the state which native code keeps for the calling thread.

The guard can be reached in the middle of an accelerator's op. The vendor's library is then halfway through describing
that op, in variables of the thread, and another op there would spoil them.
"""

import threading
from collections.abc import Callable
from concurrent.futures import Future
from functools import cache
from queue import SimpleQueue
from typing import Any, TypeVar

from npufuse import forks
from npufuse.runtime import logs

T = TypeVar("T")


def call(function: Callable[..., T], *args: object) -> T:
    """Waits for the result. The caller keeps collections off, since a finalizer there could want the caller's locks."""
    result: Future[T] = Future()
    _jobs().put((result, function, args))
    return result.result()


@cache
def _jobs() -> SimpleQueue[Any]:
    jobs: SimpleQueue[Any] = SimpleQueue()
    threading.Thread(target=_serve, args=(jobs,), name="npufuse-side", daemon=True).start()
    return jobs


def _serve(jobs: SimpleQueue[Any]) -> None:
    logs.this_thread.is_awaited = True
    while True:
        _run(*jobs.get())


def _run(result: Future[T], function: Callable[..., T], args: tuple[object, ...]) -> None:
    try:
        result.set_result(function(*args))
    except BaseException as error:
        result.set_exception(error)


forks.reset_in_child(_jobs.cache_clear)
