"""Puts off Ctrl-C until a flush has filled every result."""

import _signal  # type: ignore[import-not-found]  # `signal` wraps these in enum conversions that cost microseconds.
import threading
from typing import Any


class HeldInterrupt:
    __slots__ = ("_frames", "_handler")

    def __enter__(self) -> None:
        self._frames: list[Any] = []
        self._handler = None
        # Only the main thread runs Python's signal handlers, and only a Python handler can raise.
        if threading.current_thread() is threading.main_thread() and callable(_signal.getsignal(_signal.SIGINT)):
            self._handler = _signal.signal(_signal.SIGINT, self._hold)

    def _hold(self, _number: int, frame: Any) -> None:
        self._frames.append(frame)

    def __exit__(self, *_: object) -> None:
        if self._handler is not None:
            _signal.signal(_signal.SIGINT, self._handler)
            if self._frames:
                self._handler(_signal.SIGINT, self._frames.pop())
