"""Puts off Ctrl-C and its kin until a flush has filled every result."""

import _signal  # type: ignore[import-not-found]  # `signal` wraps these in enum conversions that cost microseconds.
import signal
from collections.abc import Iterator
from contextlib import contextmanager
from threading import get_ident, main_thread
from typing import Any

from npufuse import forks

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
        else:  # Signals are let through, the handlers are being swapped, or a signal has cut that short.
            self._handlers[number](number, frame)

    def _deliver(self) -> None:
        while self._arrived:
            number = next(iter(self._arrived))
            self._handlers[number](number, self._arrived.pop(number))

    def __exit__(self, *_: object) -> None:
        if self in _holders:
            _holders.clear()
            for number, handler in self._handlers.items():
                if _signal.getsignal(number) == self._receive:  # A handler that was let through may have set another.
                    _signal.signal(number, handler)
            self._deliver()


@contextmanager
def let_through() -> Iterator[None]:
    """A context in which signals are handled at once, though a caller holds them. It is for a wait."""
    holders = _holders.copy() if get_ident() == main_thread().ident else []
    try:
        for holder in holders:
            _holders.clear()
            holder._deliver()
        yield
    finally:
        _holders.extend(holders)


_holders: list[HeldInterrupt] = []  # The outermost one, if any.
forks.reset_in_child(_holders.clear)
