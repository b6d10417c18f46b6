"""Puts off the handlers of signals, which may raise or read tensors, while the queue or the mode is being changed."""

import _signal  # type: ignore[import-not-found]  # `signal` wraps these in enum conversions that cost microseconds.
import signal
from itertools import compress
from threading import get_ident, main_thread
from types import FrameType

from npufuse import forks

_SIGNALS = sorted(map(int, signal.valid_signals()))


class HeldSignals:
    """A context whose signals are handled at its end."""

    __slots__ = ("_arrived", "_handlers")

    def __enter__(self) -> None:
        if not _holders and get_ident() == main_thread().ident:  # Only the main thread runs Python's signal handlers.
            self._arrived: dict[int, FrameType | None] = {}
            handlers = list(map(_signal.getsignal, _SIGNALS))
            self._handlers = dict(compress(zip(_SIGNALS, handlers, strict=True), map(callable, handlers)))
            for number in self._handlers:
                _signal.signal(number, self._receive)
            _holders.append(self)

    def _receive(self, number: int, frame: FrameType | None) -> None:
        if self in _holders:
            self._arrived[number] = frame
        else:  # The handlers are being swapped, or a signal has cut that short.
            self._handlers[number](number, frame)

    def __exit__(self, *_: object) -> None:
        if self in _holders:
            _holders.clear()
            for number, handler in self._handlers.items():
                _signal.signal(number, handler)
            for number, frame in self._arrived.items():
                self._handlers[number](number, frame)


_holders: list[HeldSignals] = []  # The outermost one, if any.
forks.reset_in_child(_holders.clear)
