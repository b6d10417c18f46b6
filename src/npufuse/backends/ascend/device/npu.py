"""One NPU, as capture and the flush see it."""

import logging
from collections.abc import Callable, Hashable, Sequence
from functools import cached_property
from typing import cast

import torch
from torch_npu import npu

from npufuse.backends.ascend.device import events, torch_npu_private
from npufuse.backends.ascend.device.checked import Builder, CheckedBackend, CheckedCube
from npufuse.backends.ascend.device.conventions import TORCH_NPU
from npufuse.backends.ascend.device.installation import Installation
from npufuse.backends.ascend.device.torch_npu_private import Selection, StreamKey, stream_key
from npufuse.backends.base import Backend, Cube
from npufuse.ir.view import Shape
from npufuse.refusal import Refusal
from npufuse.torch_private import kernel_of

logger = logging.getLogger("npufuse")

_GRAPHS = [npu.NPUGraph, *([torch.accelerator.Graph] if hasattr(torch.accelerator, "Graph") else [])]
# Waiting for a stream or an event goes through `record` or `wait`, and so needs no entry of its own. Nor does a change
# of stream or device, since each call remembers its own.
FLUSH_POINTS: list[tuple[object, str]] = [
    *torch_npu_private.FLUSH_POINTS,
    (events, "stream_event"),
    *((stream, name) for stream in (npu.Stream, npu.SyncLaunchStream) for name in ("query", "synchronize")),
    *((event, name) for event in (npu.Event, npu.ExternalEvent) for name in ("record", "wait")),
    *((graph, name) for graph in _GRAPHS for name in ("capture_begin", "capture_end", "replay")),
]

_STRIDED_FORMATS = frozenset({0, 1, 2, 30})  # NCHW, NHWC, ND and NCDHW.
_format_of = kernel_of(torch.ops.npu.get_npu_format.default)


class Npu:
    conventions = TORCH_NPU
    has_streams = True

    def __init__(self, index: int, installation: Installation) -> None:
        self._index, self._installation = index, installation
        with npu.device(index):
            self._builder = Builder(index, str(installation.cann.found), installation.compiler)
        events.install()
        self.backend: Backend = CheckedBackend(self._builder)

    @cached_property
    def cube(self) -> Cube | None:
        if self._installation.cube.found:
            return CheckedCube(self._builder)
        logger.warning("npufuse ignores cube=True: %s.", self._installation.cube.advice)
        return None

    def allocator(self, shape: Shape, strides: Shape, dtype: torch.dtype) -> Callable[[], torch.Tensor]:
        return torch_npu_private.allocator(self._index, shape, strides, dtype)

    def prepare_write(self, storage: torch.UntypedStorage, nbytes: int) -> None:
        return None

    def draw_mask(self, mask: torch.Tensor, p: float, generator: torch.Generator | None = None) -> bool:
        return False

    def refuse(self, tensors: Sequence[torch.Tensor]) -> Refusal | None:
        for tensor in tensors:
            if not tensor.is_cpu and _format_of(tensor) not in _STRIDED_FORMATS:
                return Refusal.PRIVATE_FORMAT
        return None

    def is_capturing(self) -> bool:
        return bool(npu.is_current_stream_capturing())

    def current_stream(self) -> StreamKey:
        """Each captured call asks this, so it is also where the hooks on events are armed."""
        events.is_armed.value = True
        return stream_key(self._index)

    def using(self, stream: Hashable) -> Selection:
        return Selection(cast(StreamKey, stream))

    def synchronize(self) -> None:
        npu.synchronize(self._index)
