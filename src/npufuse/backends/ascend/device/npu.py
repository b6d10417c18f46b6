"""One NPU, as capture and the flush see it."""

from collections.abc import Callable, Hashable, Iterator, Sequence
from contextlib import contextmanager
from functools import partial
from typing import cast

import torch
from torch_npu import npu

from npufuse.backends.ascend.device import acl, torch_npu_private
from npufuse.backends.ascend.device.checked import CheckedBackend, CheckedCube, Examiner
from npufuse.backends.ascend.device.conventions import TORCH_NPU
from npufuse.backends.ascend.device.runtime import DeviceRuntime
from npufuse.backends.ascend.device.torch_npu_private import (
    StreamKey,
    key_of,
    selected,
    stream_key,
    stream_of,
    takes_events,
)
from npufuse.backends.base import Backend, Cube
from npufuse.ir.view import Shape
from npufuse.refusal import Refusal
from npufuse.torch_private import in_backward

# Waiting for a stream or an event goes through `record` or `wait`, and so needs no entry of its own.
FLUSH_POINTS: list[tuple[object, str]] = [
    *torch_npu_private.FLUSH_POINTS,
    *((stream, name) for stream in (npu.Stream, npu.SyncLaunchStream) for name in ("query", "synchronize")),
    *((event, name) for event in (npu.Event, npu.ExternalEvent) for name in ("record", "wait")),
    *((npu.NPUGraph, name) for name in ("capture_begin", "replay")),
    *((torch.accelerator, name) for name in ("set_device_index", "set_stream", "synchronize")),
]

_STRIDED_FORMATS = frozenset({0, 1, 2, 30})  # NCHW, NHWC, ND and NCDHW.
_format_of = torch.ops.npu.get_npu_format.default


class Npu:
    conventions = TORCH_NPU
    has_streams = True

    def __init__(self, index: int, versions: str) -> None:
        self._index = index
        examiner = Examiner(index)
        vector = DeviceRuntime(index, versions, acl.ACL_RT_BINARY_MAGIC_ELF_VECTOR_CORE)
        mixed = DeviceRuntime(index, versions, acl.ACL_RT_BINARY_MAGIC_ELF_AICORE)
        self.backend: Backend = CheckedBackend(vector, examiner)
        self.cube: Cube | None = CheckedCube(mixed, examiner)
        with npu.device(index):
            self._known_streams = {key_of(npu.default_stream())}

    def allocator(self, shape: Shape, strides: Shape, dtype: torch.dtype) -> Callable[[], torch.Tensor]:
        return partial(torch.empty_strided, shape, strides, dtype=dtype, device=torch.device("npu", self._index))

    def prepare_write(self, storage: torch.UntypedStorage, nbytes: int) -> None:
        return None

    def refuse(self, tensors: Sequence[torch.Tensor]) -> Refusal | None:
        if npu.is_current_stream_capturing():
            return Refusal.GRAPH_CAPTURE
        for tensor in tensors:
            if not tensor.is_cpu and _format_of(tensor) not in _STRIDED_FORMATS:
                return Refusal.PRIVATE_FORMAT
        return None

    def is_capturing(self) -> bool:
        return bool(npu.is_current_stream_capturing())

    def current_stream(self) -> StreamKey:
        key = stream_key(self._index)
        self._known_streams.add(key)
        return key

    @contextmanager
    def using(self, stream: Hashable) -> Iterator[None]:
        """Also makes up for events that were recorded unseen, and so too early to cover these launches.

        Autograd records such events between streams, and so does `torch.Event`, which cannot be wrapped. The sign of
        the second is that the stream has changed without a flush.
        """
        key = cast(StreamKey, stream)
        with selected(key) as previous:
            self._known_streams.add(previous)
            yield
            if previous != key or in_backward():
                self._make_others_wait_for(key)

    def synchronize(self) -> None:
        npu.synchronize(self._index)

    def _make_others_wait_for(self, key: StreamKey) -> None:
        others = list(filter(takes_events, self._known_streams - {key}))
        if others and takes_events(key):
            launched = stream_of(key).record_event()
            for other in others:
                stream_of(other).wait_event(launched)
