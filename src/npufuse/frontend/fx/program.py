"""The record of one call of a graph, which later calls on inputs of the same layout replay."""

from dataclasses import dataclass, field
from itertools import count
from typing import Any

from npufuse.frontend.fx import source, workspace
from npufuse.frontend.fx.steps import CallStep, Layout, PlanRun
from npufuse.graph.calls import Context
from npufuse.report import Report
from npufuse.torch_private import is_profiling


@dataclass
class Program:
    steps: list[CallStep | PlanRun]
    outputs: Any
    slot_count: int
    input_layouts: list[Layout | None]
    constants: dict[int, Any]  # By slot.
    counts: Report  # Of one call.
    accelerator: Context | None  # Where its kernels run, unless that is the host.
    synchronizes: bool
    _replays: dict[tuple[bool, bool], source.Replay] = field(default_factory=dict)

    def run(self, inputs: list[Any], report: Report) -> Any:
        """It empties `inputs`."""
        has_workspace = workspace.lock.acquire(blocking=False)
        try:
            variant = self.synchronizes or is_profiling(), has_workspace
            replay = self._replays.get(variant) or self._replays.setdefault(variant, self._write(*variant))
            if self.accelerator:
                with self.accelerator.device.using(self.accelerator.stream):
                    outputs = replay(inputs, report)
            else:
                outputs = replay(inputs, report)
        finally:
            if has_workspace:
                workspace.lock.release()
        report.include(self.counts)
        return outputs

    def _write(self, is_watched: bool, has_workspace: bool) -> source.Replay:
        """It waits for the first repeat, so that a size which never comes again does not pay for it."""
        steps: list[CallStep] = []
        new_slot = count(self.slot_count).__next__
        for step in self.steps:
            steps += step.steps(new_slot, is_watched) if isinstance(step, PlanRun) else [step]
        return source.write(steps, self.outputs, self.input_layouts, self.constants, has_workspace)
