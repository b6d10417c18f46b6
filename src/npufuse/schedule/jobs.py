"""Puts independent uses of one kernel into one launch, as an optimizer's step has one for each parameter."""

from collections.abc import Callable, Sequence
from itertools import chain

from npufuse.ir.kernel import Kernel, Limits
from npufuse.schedule.steps import Step, traffic

# A job that runs later keeps its inputs longer. That pays only if it takes about as long as a launch.
MAX_DELAYED_BYTES = 4 << 20


def join_jobs(
    steps: Sequence[Step], prerequisites: Sequence[set[int]], limits: Limits, may_move: Callable[[Step], bool]
) -> list[Step]:
    """A step moves up to the latest launch of its kernel, if all that it needs has run before that launch.

    Failing that, a launch of small reductions moves down to the step, if nothing has needed it yet.
    `prerequisites` has, for each step, the steps that it must follow.
    """
    launches: list[list[int]] = []  # The positions of each one's steps. One that has moved down leaves none.
    launch_of: list[int] = []  # For each step, the launch that it is in.
    latest: dict[Kernel, int] = {}
    needed: set[int] = set()  # The launches that some step must follow.
    for position, (step, earlier) in enumerate(zip(steps, prerequisites, strict=True)):
        launch, jobs, kernel = len(launches), [position], step.kernel
        needed.update(before := [launch_of[at] for at in earlier])
        if isinstance(kernel, Kernel) and _takes_jobs(kernel, limits):
            candidate = latest.get(kernel)
            if candidate is not None and len(launches[candidate]) < limits.max_jobs and may_move(step):
                if candidate > max(before, default=-1):
                    launch = candidate
                elif candidate not in needed and all(_may_wait(steps[at]) for at in launches[candidate]):
                    jobs, launches[candidate] = launches[candidate] + jobs, []
            latest[kernel] = launch
        if launch == len(launches):
            launches.append([])
        launches[launch] += jobs
        launch_of.append(launch)
        for job in jobs:
            launch_of[job] = launch
    return [_joined([steps[at] for at in jobs]) if jobs[1:] else steps[jobs[0]] for jobs in launches if jobs]


def _takes_jobs(kernel: Kernel, limits: Limits) -> bool:
    return not any(kernel.reduced) or (limits.reducing_jobs and not kernel.column_sums)


def _may_wait(step: Step) -> bool:
    return isinstance(step.kernel, Kernel) and any(step.kernel.reduced) and traffic(step.parts[0]) <= MAX_DELAYED_BYTES


def _joined(jobs: list[Step]) -> Step:
    parts, _, geometries, places, scalars, *_ = zip(*jobs, strict=True)
    return Step(tuple(chain(*parts)), jobs[0].kernel, *[tuple(chain(*each)) for each in (geometries, places, scalars)])
