"""Runs a function just before a signal's default action ends the process, unnoticed by the program."""

import _signal  # type: ignore[import-not-found]  # `signal.signal` would turn the handler into a plain int.
import ctypes
import os
import signal
import threading
from _thread import start_new_thread
from collections.abc import Callable, Iterator
from contextlib import contextmanager

# What schedulers send to end a job. Ctrl-C needs nothing, since it raises.
_SIGNALS = signal.SIGTERM, signal.SIGHUP, signal.SIGUSR1, signal.SIGUSR2, signal.SIGXCPU

LastWords = Callable[[signal.Signals], None]


class _Default(int):
    """A handler that equals `SIG_DFL`, so `signal.getsignal` shows a program what it would see without npufuse."""

    last_words: LastWords
    _lock = threading.RLock()

    def __call__(self, number: int, _frame: object = None) -> None:
        with self._lock:
            try:
                self.last_words(signal.Signals(number))
            finally:
                ctypes.CDLL(None).signal(number, None)  # Python's own function works only on the main thread.
                os.kill(os.getpid(), number)


@contextmanager
def before_termination(last_words: LastWords) -> Iterator[None]:
    """A signal that the program ignores or handles itself is left to it."""
    handler = _Default()
    handler.last_words = last_words
    arrivals, wakeup = os.pipe()
    os.set_blocking(wakeup, False)
    is_installed = True

    def watch() -> None:
        """Python runs handlers on the main thread, which may be stuck in native code, as in a hung collective."""
        while arrived := os.read(arrivals, 1):
            if _signal.getsignal(arrived[0]) is handler:
                handler(arrived[0])
        os.close(arrivals)

    def uninstall() -> None:
        nonlocal is_installed
        if is_installed:
            is_installed = False
            for number in _SIGNALS:
                if _signal.getsignal(number) is handler:
                    signal.signal(number, signal.SIG_DFL)
            if (current := signal.set_wakeup_fd(-1)) != wakeup:
                signal.set_wakeup_fd(current)
            os.close(wakeup)

    for number in _SIGNALS:
        if signal.getsignal(number) is signal.SIG_DFL:
            _signal.signal(number, handler)
    signal.set_wakeup_fd(wakeup, warn_on_full_buffer=False)
    start_new_thread(watch, ())  # Unlike a `Thread`, it is not among those that a program lists and joins.
    os.register_at_fork(after_in_child=uninstall)
    try:
        yield
    finally:
        uninstall()
