"""Every private name of torch_npu that npufuse uses. The virtual NPU's tests pin what each one does."""

from collections.abc import Iterator
from contextlib import contextmanager

import torch
import torch_npu

StreamKey = tuple[int, int, int]  # A stream's id, its device's index and its device's type.

_EXTERNAL_STREAM = 1 << 30

# torch_npu's Python functions call these by name each time, so wrapping them also covers a function imported earlier.
FLUSH_POINTS: list[tuple[object, str]] = [
    *((torch_npu._C, name) for name in ("_npu_setDevice", "_npu_setStream", "_npu_synchronize", "_npu_setOption")),
    (torch_npu._C, "_weak_ref_tensor"),  # Users of graphs keep this alias of a result, and drop the result.
    *(
        (torch_npu.npu.graphs, f"_graph_task_{part}")
        for part in ("group_begin", "group_end", "update_begin", "update_end")
    ),
]
# Taken before capture can wrap them. A build thread that flushed would wait for the flush that is waiting for it.
_set_device, _set_stream = torch_npu._C._npu_setDevice, torch_npu._C._npu_setStream


def stream_key(device: int) -> StreamKey:
    """Identifies the current stream, at a fiftieth of the cost of `torch.npu.current_stream`."""
    key: StreamKey = torch_npu._C._npu_getCurrentStream(device)
    return key


@contextmanager
def selected(key: StreamKey) -> Iterator[StreamKey]:
    """Makes a stream and its device current without a flush, and yields the stream that was current on that device."""
    device, previous_device = key[1], torch_npu._C._npu_getDeviceWithoutSet()
    if previous_device != device:
        _set_device(device)
    previous = stream_key(device)
    try:
        _set_stream(*key)
        yield previous
    finally:
        _set_stream(*previous)
        if previous_device not in (device, -1):
            torch_npu._C._npu_maybeExchangeDevice(previous_device)  # It opens no context on a device that has none.


def key_of(stream: torch.Stream) -> StreamKey:
    return stream.stream_id, stream.device_index, stream.device_type


def stream_of(key: StreamKey) -> torch.Stream:
    stream: torch.Stream = torch_npu.npu.Stream(stream_id=key[0], device_index=key[1], device_type=key[2])
    return stream


def takes_events(key: StreamKey) -> bool:
    """torch_npu refuses to record or wait for an event on a stream that another library made."""
    return not key[0] & _EXTERNAL_STREAM


def drained_stream(device: int) -> int:
    """The current stream's ACL handle, once the current device's task queue has submitted all that it holds.

    torch_npu submits its ops from a second thread, so a launch on a handle from earlier would overtake them.
    """
    handle: int = torch_npu._C._npu_getCurrentRawStream(device)
    if not handle:  # ACL would take a null handle to mean its own default stream.
        raise RuntimeError("torch_npu's task queue has failed, so a kernel cannot be ordered after it")
    return handle
