"""Holds back npufuse's log records on a thread that others may be waiting for.

A log handler formats its message under a lock, and formatting a pending tensor flushes. So whoever holds that lock may
be waiting for the queue, or for a build. Neither a flush nor a build may need it.
"""

import logging
import threading
from collections import deque

from npufuse import forks

logger = logging.getLogger("npufuse")

held: deque[logging.LogRecord] = deque(maxlen=1024)


class _AwaitedFlag(threading.local):
    is_awaited = False  # It is flushing, or it is a build worker.


this_thread = _AwaitedFlag()


def _passes(record: logging.LogRecord) -> bool:
    if this_thread.is_awaited:
        held.append(record)
    return not this_thread.is_awaited


def release() -> None:
    """Hands the held records to the handlers, unless this thread is one that must not."""
    while held and not this_thread.is_awaited:
        try:
            record = held.popleft()
        except IndexError:  # Another thread took the last one.
            return
        logger.handle(record)


logger.addFilter(_passes)
forks.reset_in_child(held.clear)
