"""One open `with fusion()` block."""

import threading
from typing import Any

from npufuse.backends.base import Device
from npufuse.engine.calls import Context
from npufuse.lower.options import Options
from npufuse.report import Cost, Report


class Block:
    __slots__ = ("bypassed", "contexts", "min_numel", "mode", "options", "report", "tracks_lines")

    def __init__(self, options: Options, mode: Any) -> None:
        self.options, self.mode, self.report = options, mode, Report()
        self.min_numel = options.host_min_numel
        self.tracks_lines = options.source_lines or options.verify
        self.bypassed: dict[object, Cost] = {}  # The report's entries for small ops, by route, to find them fast.
        self.contexts: dict[object, Context] = {}  # By device, or by device and stream off the host.

    def context(self, device: Device) -> Context:
        stream = device.current_stream()
        key = (device, stream) if device.has_streams else device
        if key not in self.contexts:
            self.contexts[key] = Context(self.options, self.report, device, stream)
        return self.contexts[key]


class _OpenBlocks(threading.local):
    def __init__(self) -> None:
        self.stack: list[Block] = []  # The innermost comes last.


open_blocks = _OpenBlocks()
