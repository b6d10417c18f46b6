"""The process that examiner.py starts. It answers a request with a receipt, the images, and the fault or None."""

import os
import signal
import sys
from contextlib import suppress
from multiprocessing.connection import Connection

import torch
from torch_npu import npu

from npufuse.backends.ascend.device import acl, known_answer
from npufuse.backends.ascend.device.examiner import COMPILE_SECONDS, Request
from npufuse.backends.ascend.device.runtime import DeviceRuntime
from npufuse.backends.ascend.device.torch_npu_private import drained_stream
from npufuse.backends.base import BuildError, ShortageError

IDLE_SECONDS = 60  # Its context holds device memory.


class _CoreFault(Exception):
    pass


def serve(connection: Connection, device: int) -> None:
    while connection.poll(IDLE_SECONDS):
        request: Request = connection.recv()
        connection.send(None)
        signal.alarm(int(COMPILE_SECONDS + request.trial_seconds))  # In case nobody is left to end a hang.
        if not _answer(connection, request, device):
            return
        signal.alarm(0)


def _answer(connection: Connection, request: Request, device: int) -> bool:
    """Returns whether the device can still be used."""
    name = request.kernel.name
    try:
        images = [acl.compile_source(source, request.options) for source in request.sources]
    except acl.AclError as error:
        connection.send(BuildError(f"CANN could not build {name}: {error}"))
        return True
    connection.send(images)
    try:
        _test(request, images, device)
    except BuildError as error:
        connection.send(str(error))
    except _CoreFault as error:
        connection.send(f"{name} faulted in its known-answer test on npu:{device}: {error}")
        return False
    except RuntimeError as error:  # From ACL or from torch_npu.
        kind = ShortageError if isinstance(error, acl.AclMemoryError | torch.OutOfMemoryError) else BuildError
        connection.send(kind(f"{name} could not be tested on npu:{device}: {error}"))
        return False
    else:
        connection.send(None)
    return True


def _test(request: Request, images: list[bytes], device: int) -> None:
    def wait() -> None:
        try:
            acl.wait_for(drained_stream(device))
        except acl.AclError as error:
            raise _CoreFault(error) from error

    runtime = DeviceRuntime(device)
    program = runtime.program(request.kernel)
    runtime.load(images, compiled=True)
    known_answer.check(request.kernel, program, known_answer.Bench(torch.device("npu", device), wait))


if __name__ == "__main__":
    descriptor, index = map(int, sys.argv[1:])
    torch.set_num_threads(1)
    npu.set_device(index)
    with suppress(EOFError, ConnectionError):  # The user's process has ended.
        serve(Connection(descriptor), index)
    os._exit(0)  # torch_npu's exit handler would wait for a device that may have faulted.
