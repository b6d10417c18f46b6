"""Puts independent uses of one kernel into one launch, as an optimizer's step has one for each parameter."""

from collections.abc import Callable, Sequence
from itertools import chain

from npufuse.ir.kernel import Kernel, Limits
from npufuse.schedule.steps import Step


def join_jobs(
    steps: Sequence[Step], prerequisites: Sequence[set[int]], limits: Limits, may_move: Callable[[Step], bool]
) -> list[Step]:
    """A step moves up to the latest launch of its kernel, if all that it needs has run before that launch.

    `prerequisites` has, for each step, the steps that it must follow.
    """
    launches: list[list[Step]] = []
    homes: list[int] = []  # For each step, the launch that it is in.
    latest: dict[Kernel, int] = {}
    for step, earlier in zip(steps, prerequisites, strict=True):
        home = len(launches)
        if isinstance(step.kernel, Kernel) and not any(step.kernel.reduced):
            candidate = latest.get(step.kernel, -1)
            is_free = candidate > max([homes[at] for at in earlier], default=-1)
            if is_free and len(launches[candidate]) < limits.max_jobs and may_move(step):
                home = candidate
            latest[step.kernel] = home
        if home == len(launches):
            launches.append([])
        launches[home].append(step)
        homes.append(home)
    return [jobs[0] if len(jobs) == 1 else _joined(jobs) for jobs in launches]


def _joined(jobs: list[Step]) -> Step:
    parts, _, geometries, places, scalars, *_ = zip(*jobs, strict=True)
    return Step(tuple(chain(*parts)), jobs[0].kernel, *[tuple(chain(*each)) for each in (geometries, places, scalars)])
