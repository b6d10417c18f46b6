"""Puts off Ctrl-C and its kin until a flush has filled every result."""

import _signal  # type: ignore[import-not-found]  # `signal` wraps these in enum conversions that cost microseconds.
import os
import signal
from threading import get_ident, main_thread
from typing import Any

# Programs handle these by raising, or by saving a checkpoint. Neither may happen between two kernels.
_SIGNALS = [int(signal.Signals[f"SIG{name}"]) for name in ("INT", "TERM", "HUP", "ALRM", "USR1", "USR2")]


class HeldInterrupt:
    __slots__ = ("_arrived", "_handlers")

    def __enter__(self) -> None:
        # Only the main thread runs Python's signal handlers.
        if not _holders and get_ident() == main_thread().ident:
            self._arrived: dict[int, Any] = {}
            self._handlers: dict[int, Any] = {}
            for number in _SIGNALS:
                if callable(handler := _signal.getsignal(number)):
                    self._handlers[number] = handler
                    _signal.signal(number, self._receive)
            _holders.append(self)

    def _receive(self, number: int, frame: Any) -> None:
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


_holders: list[HeldInterrupt] = []  # The outermost one, if any.
os.register_at_fork(after_in_child=_holders.clear)
