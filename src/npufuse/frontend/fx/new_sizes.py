"""Decides whether sizes that may never come again are worth a recording, and runs the graph without one if not.

A recording takes the host several times as long as eager does. That is repaid by the next call with the same sizes, or
at once if the tensors are large. But a text that is being generated has a new length for each small step.
"""

from operator import attrgetter
from typing import Any, NamedTuple

import torch
from torch.fx import GraphModule, Node

from npufuse.frontend.fx.routes import RESHAPES, Task
from npufuse.frontend.fx.steps import mapped
from npufuse.torch_private import below_autograd, tracking_views_and_versions

# The host's seconds in a recording, on the machine of `CpuBackend.costs`: for each node, and for each distinct
# signature and plan.
NODE, SIGNATURE, PLAN = 8e-6, 1.5e-4, 7e-4
NEGLIGIBLE_SECONDS = 6e-3
MAX_REMEMBERED = 4096


class Estimate(NamedTuple):
    """Of one recorded call. Both follow from counts and constants, so every run takes the same decisions."""

    recording_seconds: float
    saved_seconds: float
    traffic_seconds: float  # The part of the saving that grows with the sizes.


class NewSizes:
    def __init__(self) -> None:
        self._seen: set[tuple[int, ...]] = set()
        self._sizes: list[int] = []
        self._estimate = Estimate(0.0, 0.0, 0.0)

    def note(self, sizes: list[int], estimate: Estimate) -> None:
        self._sizes, self._estimate = sizes, estimate

    def should_record(self, sizes: list[int]) -> bool:
        """`sizes` are the graph's integer inputs. The traffic is taken to grow as the fastest of them."""
        growths = [size / max(old, 1) for size, old in zip(sizes, self._sizes, strict=False) if size != old]
        cost, saving, traffic = self._estimate
        if not growths or cost <= NEGLIGIBLE_SECONDS + saving + traffic * (max(growths) - 1):
            return True
        if tuple(sizes) in self._seen:
            self._seen.discard(tuple(sizes))  # If its program is dropped for lack of room, it starts afresh.
            return True
        if len(self._seen) >= MAX_REMEMBERED:
            self._seen.clear()
        self._seen.add(tuple(sizes))
        return False


def run_unfused(module: GraphModule, tasks: list[Task], inputs: list[Any]) -> Any:
    """It empties `inputs`."""
    values = {task.node: value for task, value in zip(tasks, inputs, strict=False)}
    value_of = values.__getitem__
    inputs.clear()
    with below_autograd(), tracking_views_and_versions():
        for node, route, _, _, last_uses in tasks[len(values) : -1]:
            if route is None:
                values[node] = attrgetter(str(node.target))(module)
            else:
                # A device may give a result other strides than tracing expected, so that it cannot be viewed.
                kernel = torch.reshape if route.kernel in RESHAPES else route.kernel
                args = [values[arg] if type(arg) is Node else mapped(arg, Node, value_of) for arg in node.args]
                values[node] = kernel(*args, **mapped(node.kwargs, Node, value_of)) if node.kwargs else kernel(*args)
                del args
            for dead in last_uses:
                del values[dead]
    return mapped(tasks[-1].node.args[0], Node, value_of)
