"""Real NPUs, through torch_npu and CANN. Importing this package imports neither."""

import functools
import logging
import threading

from npufuse import forks
from npufuse.backends.ascend.device import acl
from npufuse.backends.ascend.device.installation import describe
from npufuse.backends.base import BuildError, Device
from npufuse.refusal import Refusal, Refused

__all__ = ["ALIASING_OPS", "describe", "flush_points", "is_capturing", "open_device"]

logger = logging.getLogger("npufuse")

ALIASING_OPS = frozenset({"npu_change_data_ptr"})

_opening = forks.unlocked_in_child(threading.Lock())


def open_device(index: int) -> Device:
    """The NPU with this index. If it cannot run kernels, logs the cause once and raises `Refused`."""
    with _opening:
        device = _open(index)
    if device is None:
        raise Refused(Refusal.CHIP)
    return device


def flush_points() -> list[tuple[object, str]]:
    """The (owner, attribute) pairs of functions that must not run while calls are pending. Imports torch_npu."""
    from npufuse.backends.ascend.device.npu import FLUSH_POINTS

    return FLUSH_POINTS


def is_capturing() -> bool:
    """Whether this thread's work is being recorded into a graph. Imports torch_npu, but opens no device."""
    from torch_npu import npu

    return bool(npu.is_initialized() and npu.is_current_stream_capturing())


@functools.cache
def _open(index: int) -> Device | None:
    installation = describe()
    needed = installation.torch_npu, installation.cann, installation.chip
    cause = next((f"{name}: {advice}" for name, found, advice in needed if found is None), None)
    if cause is None:
        from npufuse.backends.ascend.device.npu import Npu

        try:
            return Npu(index, installation)
        except (acl.AclError, BuildError) as error:
            cause = str(error)
    logger.warning("npufuse leaves every op on npu:%d to torch_npu. %s", index, cause)
    return None
