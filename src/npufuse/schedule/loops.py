"""Finds unrolled loops, and cuts them into chunks of whole iterations.

Merging as much as fits would build a kernel for each phase and each remainder of a loop. With chunks of one fixed
length, and single iterations for the rest, every length of a loop is served by the same few kernels.
"""

from collections.abc import Hashable, Iterator

from npufuse.ir.kernel import Limits
from npufuse.ir.prims import cost
from npufuse.ir.stage import Stage
from npufuse.schedule.dependencies import Task

MAX_WHOLE_ITERATIONS = 8  # A loop this short is more likely a formula, such as a polynomial, than of varying length.
MAX_PERIOD = 48  # In stages.
CHUNK_STAGES = 16  # A longer chunk would save little more traffic.


def find_chunks(producers: dict[Task, list[Task]], limits: Limits) -> dict[Task, tuple[Task, int]]:
    """For each task on the chain of a loop, the loop's first task and the number of the chunk.

    `producers` has the stages in order, each with those that it could share a kernel with.
    """
    chunks = {}
    for chain in _chains(producers):
        bodies: dict[Hashable, int] = {}
        tokens = [bodies.setdefault(_body(task), len(bodies)) for task in chain]
        for start, period, stop in _repeats(tokens):
            # An iteration is taken to begin where the chain pauses longest for other work.
            gaps = [chain[at].position - chain[at - 1].position for at in range(start + period, start + 2 * period)]
            start += gaps.index(max(gaps))
            price = sum([cost(instr.prim) for task in chain[start : start + period] for instr in _body(task)])
            length = next((n for n in (8, 4, 2) if n * period <= CHUNK_STAGES and 2 * n * price <= limits.max_cost), 1)
            # The last iteration is always single, so that whatever follows the loop joins one kernel and not two.
            chunked = ((stop - start) // period - 1) // length * length
            for at in range(start, start + (stop - start) // period * period):
                iteration = (at - start) // period
                chunks[chain[at]] = chain[start], iteration - (iteration % length if iteration < chunked else 0)
    return chunks


def _body(task: Task) -> tuple:
    assert isinstance(task.node, Stage)
    return task.node.body


def _chains(producers: dict[Task, list[Task]]) -> Iterator[list[Task]]:
    """Disjoint paths from producer to consumer, the longest first."""
    depths: dict[Task, int] = {}
    previous: dict[Task, Task | None] = {}
    for task, sources in producers.items():
        previous[task] = source = max(sources, key=depths.__getitem__) if sources else None
        depths[task] = depths[source] + 1 if source else 1
    ends = [task for task, depth in depths.items() if depth > MAX_WHOLE_ITERATIONS]
    for end in sorted(ends, key=depths.__getitem__, reverse=True):
        chain, link = [], end or None
        while link and link in previous:
            chain.append(link)
            link = previous.pop(link)
        if len(chain) > MAX_WHOLE_ITERATIONS:
            yield chain[::-1]


def _repeats(tokens: list[int]) -> Iterator[tuple[int, int, int]]:
    """The start, period and stop of each run that repeats more than `MAX_WHOLE_ITERATIONS` times."""
    start = 0
    while longest := min((len(tokens) - start) // (MAX_WHOLE_ITERATIONS + 1), MAX_PERIOD):
        for period in range(1, longest + 1):
            stop = start + period
            while stop < len(tokens) and tokens[stop] == tokens[stop - period]:
                stop += 1
            if (stop - start) // period > MAX_WHOLE_ITERATIONS:
                yield start, period, stop
                start = stop
                break
        else:
            start += 1
