"""Puts off Ctrl-C and its kin until a flush has filled every result."""

import _signal  # type: ignore[import-not-found]  # `signal` wraps these in enum conversions that cost microseconds.
import signal
from threading import get_ident, main_thread
from typing import Any

# Programs handle these by raising, or by saving a checkpoint. Neither may happen between two kernels.
_SIGNALS = [int(signal.Signals[f"SIG{name}"]) for name in ("INT", "TERM", "HUP", "ALRM", "USR1", "USR2")]


class HeldInterrupt:
    __slots__ = ("_arrived", "_handlers")

    def __enter__(self) -> None:
        self._arrived: dict[int, Any] = {}
        self._handlers: dict[int, Any] = {}
        # Only the main thread runs Python's signal handlers.
        if not _holders and get_ident() == main_thread().ident:
            for number in _SIGNALS:
                if callable(_signal.getsignal(number)):
                    self._handlers[number] = _signal.signal(number, self._arrived.__setitem__)
            _holders.append(self)

    def __exit__(self, *_: object) -> None:
        if self in _holders:
            _holders.clear()
            for number, handler in self._handlers.items():
                _signal.signal(number, handler)
            for number, frame in self._arrived.items():
                self._handlers[number](number, frame)


_holders: list[HeldInterrupt] = []  # The outermost one, if any.
