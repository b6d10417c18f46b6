"""One NPU, as capture and the flush see it."""

import logging
from collections.abc import Callable, Hashable, Iterator, Sequence
from contextlib import contextmanager
from functools import cached_property, partial
from typing import cast

import torch
from torch_npu import npu

from npufuse.backends.ascend.device import torch_npu_private
from npufuse.backends.ascend.device.checked import Builder, CheckedBackend, CheckedCube
from npufuse.backends.ascend.device.conventions import TORCH_NPU
from npufuse.backends.ascend.device.installation import Installation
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
from npufuse.torch_private import in_backward, kernel_of

logger = logging.getLogger("npufuse")

_GRAPHS = [npu.NPUGraph, *([torch.accelerator.Graph] if hasattr(torch.accelerator, "Graph") else [])]
# Waiting for a stream or an event goes through `record` or `wait`, and so needs no entry of its own.
FLUSH_POINTS: list[tuple[object, str]] = [
    *torch_npu_private.FLUSH_POINTS,
    *((stream, name) for stream in (npu.Stream, npu.SyncLaunchStream) for name in ("query", "synchronize")),
    *((event, name) for event in (npu.Event, npu.ExternalEvent) for name in ("record", "wait")),
    *((graph, name) for graph in _GRAPHS for name in ("capture_begin", "capture_end", "replay")),
    *((torch.accelerator, name) for name in ("set_device_index", "set_stream", "synchronize")),
]

_STRIDED_FORMATS = frozenset({0, 1, 2, 30})  # NCHW, NHWC, ND and NCDHW.
_format_of = kernel_of(torch.ops.npu.get_npu_format.default)


class Npu:
    conventions = TORCH_NPU
    has_streams = True

    def __init__(self, index: int, installation: Installation) -> None:
        self._index, self._installation = index, installation
        with npu.device(index):
            self._known_streams = {key_of(npu.default_stream())}
            self._builder = Builder(index, str(installation.cann.found), installation.compiler)
        self.backend: Backend = CheckedBackend(self._builder)

    @cached_property
    def cube(self) -> Cube | None:
        if self._installation.cube.found:
            return CheckedCube(self._builder)
        logger.warning("npufuse ignores cube=True: %s.", self._installation.cube.advice)
        return None

    def allocator(self, shape: Shape, strides: Shape, dtype: torch.dtype) -> Callable[[], torch.Tensor]:
        return partial(torch.empty_strided, shape, strides, dtype=dtype, device=torch.device("npu", self._index))

    def prepare_write(self, storage: torch.UntypedStorage, nbytes: int) -> None:
        return None

    def draw_mask(self, mask: torch.Tensor, p: float, generator: torch.Generator | None = None) -> bool:
        return False

    def refuse(self, tensors: Sequence[torch.Tensor]) -> Refusal | None:
        if len(self._known_streams) > 1 and in_backward() and self.is_capturing() and self._graph_has_branches():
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
                self._make_others_wait_for(key, previous)

    def synchronize(self) -> None:
        npu.synchronize(self._index)

    def _make_others_wait_for(self, key: StreamKey, previous: StreamKey) -> None:
        """An event must not cross the edge of a graph that is being captured, nor extend a branch that has ended."""
        is_captured = self.is_capturing()
        others = ({previous} if is_captured else self._known_streams) - {key}
        waiting = [other for other in others if takes_events(other) and _is_captured(other) == is_captured]
        if waiting and takes_events(key):
            launched = stream_of(key).record_event()
            for other in waiting:
                stream_of(other).wait_event(launched)

    def _graph_has_branches(self) -> bool:
        """Then autograd's unseen events between them cannot be made up for."""
        return sum(map(_is_captured, list(self._known_streams))) > 1


def _is_captured(key: StreamKey) -> bool:
    with selected(key):
        return bool(npu.is_current_stream_capturing())
