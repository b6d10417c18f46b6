"""Has kernels compiled and tested in another process.

A fault on a core stops every stream of its context for good, and a compiler can crash or hang. A second process has a
context of its own, and can be killed. It starts with the first kernel that is not in the cache, and leaves when idle.
"""

import os
import subprocess
import sys
import tempfile
import threading
from contextlib import suppress
from multiprocessing import Pipe
from typing import Any, NamedTuple

from npufuse import forks
from npufuse.backends.base import BuildError

COMPILE_SECONDS = 600.0  # This covers importing torch and opening the device.
TRIAL_SECONDS = 120.0


class Request(NamedTuple):
    kernel: Any
    sources: list[str]
    options: tuple[str, ...]
    trial_seconds: float


class Verdict(NamedTuple):
    images: list[bytes]  # One for each source.
    fault: str | None  # Why the kernel must not run.


class _Gone(Exception):
    """The process has ended."""


class _Process:
    def __init__(self, device: int) -> None:
        self._connection, theirs = Pipe()
        self._output = tempfile.TemporaryFile()  # noqa: SIM115
        with theirs:
            self._popen = subprocess.Popen(
                [sys.executable, "-P", "-m", f"{__package__}.trial_process", str(theirs.fileno()), str(device)],
                env=os.environ | {"PYTHONPATH": os.pathsep.join(map(os.path.abspath, sys.path))},
                stdin=subprocess.DEVNULL,
                stdout=self._output,
                stderr=self._output,
                pass_fds=[theirs.fileno()],
                start_new_session=True,  # Ctrl-C is for the user's process. This one leaves when that one does.
            )

    def accept(self, request: Request) -> None:
        with suppress(ConnectionError):  # Then the reply does not come either.
            self._connection.send(request)
        self.receive(COMPILE_SECONDS)

    def receive(self, seconds: float) -> Any:
        """Raises `TimeoutError`, `_Gone`, or the `BuildError` that was sent."""
        if not self._connection.poll(seconds):
            raise TimeoutError
        try:
            reply = self._connection.recv()
        except (EOFError, OSError):
            raise _Gone from None
        if isinstance(reply, BuildError):
            raise reply
        return reply

    def stop(self) -> str:
        """Returns its exit status and its last words."""
        self._connection.close()
        self._popen.kill()
        with suppress(subprocess.TimeoutExpired):  # A process can be stuck inside the driver.
            self._popen.wait(10)
        with self._output as output:
            output.seek(max(output.seek(0, os.SEEK_END) - 1000, 0))
            return f"status {self._popen.returncode}: {output.read().decode(errors='replace').strip()}"


class Examiner:
    """One for each device. It takes one kernel at a time, since the vendor's compiler may not be thread safe."""

    def __init__(self, device: int) -> None:
        self._device = device
        self._lock = forks.unlocked_in_child(threading.Lock())
        self._process: _Process | None = None

    def examine(self, kernel: Any, sources: list[str], options: tuple[str, ...]) -> Verdict:
        """Raises `BuildError` if no verdict was reached, for a reason that may pass."""
        request = Request(kernel, sources, options, TRIAL_SECONDS)
        with self._lock:
            try:
                return self._ask(request)
            except TimeoutError:
                self._stop()
                raise BuildError(f"{kernel.name} was not compiled within {COMPILE_SECONDS:g} s") from None
            except _Gone:
                raise BuildError(f"the process that was building {kernel.name} ended with {self._stop()}") from None
            except OSError as error:
                raise BuildError(f"no process could be started to build {kernel.name}: {error}") from error

    def _ask(self, request: Request) -> Verdict:
        process = self._hand_over(request)
        images = process.receive(COMPILE_SECONDS)
        try:
            return Verdict(images, process.receive(request.trial_seconds))
        except TimeoutError:
            self._stop()
            name, seconds = request.kernel.name, request.trial_seconds
            return Verdict(
                images, f"{name} did not finish its known-answer test on npu:{self._device} in {seconds:g} s"
            )

    def _hand_over(self, request: Request) -> _Process:
        if self._process:
            try:
                self._process.accept(request)
                return self._process
            except _Gone:  # It leaves when it is idle, and after a fault on a core.
                self._stop()
        self._process = _Process(self._device)
        self._process.accept(request)
        return self._process

    def _stop(self) -> str:
        process, self._process = self._process, None
        return process.stop() if process else ""
