"""One open `with fusion()` or `with eager()` block."""

import threading
from time import perf_counter
from typing import Protocol

from npufuse.backends.base import Device
from npufuse.frontend.mode.parts import Part
from npufuse.frontend.mode.wrappers import wrap_accelerators
from npufuse.graph.calls import Context
from npufuse.lowering.options import Options
from npufuse.refusal import Aside
from npufuse.report import Cost, Report


class Mode(Protocol):
    """The dispatch mode of a block's thread."""

    blocks: list["Block"]

    def follow_blocks(self) -> None:
        """Turns the mode on or off, as the innermost block wants it."""


class Block:
    def __init__(self, options: Options, mode: Mode, root: Part | None, is_on: bool) -> None:
        self.options, self.mode, self.report, self.start = options, mode, Report(), perf_counter()
        self.min_numel = options.host_min_numel
        self.tracks_lines = options.source_lines or options.verify
        self.bypassed: dict[object, Cost] = {}  # The report's entries for small ops, by route, to find them fast.
        self.contexts: dict[object, Context] = {}  # By device, or by device and stream where there are streams.
        self.is_on = is_on  # Whether it wants the mode on just now.
        self.root = root  # The block as a part of the program. None if the options leave nothing to judge.
        self.part = root  # The innermost part that is running, or None where parts are not told apart.
        self.forward_parts: set[Part] = set()  # The module calls since the last backward pass.
        self.may_fuse = False  # It has the wrappers in place.
        self.has_ended = False
        self.ops = self.captured = 0  # The ops that the mode has seen, and those of them that it has put off.
        self._ops_charged = 0
        self.inner_seconds = 0.0  # Of the blocks and compiled graphs within it, which report their own time.

    def context(self, device: Device) -> Context:
        stream = device.current_stream()
        key = (device, stream) if device.has_streams else device
        if key not in self.contexts:
            wrap_accelerators()
            self.contexts[key] = Context(self.options, self.report, device, stream)
        return self.contexts[key]

    def report_aside(self, name: str, reason: Aside, seconds: float, inner_seconds: float) -> None:
        """Notes a stretch that ran with no mode on, unless most of it was fused after all by what was within it."""
        if reason is Aside.REQUESTED or 2 * inner_seconds <= seconds:
            self.report.charge((name, reason, None), seconds - inner_seconds)

    def enter_part(self, part: Part | None) -> None:
        """Charges the ops since the last change to the part that was running."""
        if self.part:
            self.part.ops += self.ops - self._ops_charged
        self.part, self._ops_charged = part, self.ops


class _OpenBlocks(threading.local):
    def __init__(self) -> None:
        self.stack: list[Block] = []  # The innermost comes last.


open_blocks = _OpenBlocks()
