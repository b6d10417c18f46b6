"""The scheduler's result: launches in their order, with the memory that each needs and frees. It is plain data."""

from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

from npufuse.ir.costs import Costs
from npufuse.ir.kernel import READS
from npufuse.ir.prims import cost
from npufuse.ir.stage import Graph, Vendor
from npufuse.ir.view import IOTA, View
from npufuse.schedule.assemble import KernelCall

Work = KernelCall | Vendor


class Step(NamedTuple):
    """One launch of a generated kernel, which does the work of `parts`, or one op in the vendor's kernel."""

    parts: tuple[Work, ...]
    kernel: Any  # None for the vendor's op.
    geometries: tuple[Any, ...]  # One for each job.
    places: tuple[tuple[int, int], ...]  # The buffer and the offset of each operand, job after job.
    scalars: tuple[int, ...]  # Positions in the table of launch scalars, job after job.
    first_writes: tuple[tuple[int, int], ...] = ()  # The fresh buffers that it is the first to use, and their sizes.
    last_uses: tuple[int, ...] = ()


class Schedule(NamedTuple):
    steps: tuple[Step, ...]
    fresh: dict[int, int]  # The size in bytes of each buffer that held nothing before.
    constants: tuple[float, ...]  # In the table of launch scalars, these follow the calls' own numbers.
    inputs: tuple[int, ...]  # The buffers that the steps expect to have memory.
    live: frozenset[int]  # Those that can be read afterwards.
    traffic: int  # The bytes that the steps read and write.
    seconds: float  # An estimate of how long the generated kernels run, and of starting the vendor's.


def finish(
    works: list[Work], graph: Graph, constants: Sequence[float], costs: Costs, pair: Callable | None
) -> Schedule:
    steps = list(_steps(works, graph, pair))
    first_users: dict[int, int] = {}
    last_users: dict[int, int] = {}
    for position, step in enumerate(steps):
        for buffer, _ in step.places:
            if buffer != IOTA:
                first_users.setdefault(buffer, position)
                last_users[buffer] = position
    first_writes: list[list[tuple[int, int]]] = [[] for _ in steps]
    last_uses: list[list[int]] = [[] for _ in steps]
    for buffer, position in last_users.items():
        last_uses[position].append(buffer)
        if buffer in graph.fresh:
            first_writes[first_users[buffer]].append((buffer, graph.fresh[buffer]))
    steps = [
        step._replace(first_writes=tuple(firsts), last_uses=tuple(lasts))
        for step, firsts, lasts in zip(steps, first_writes, last_uses, strict=True)
    ]
    inputs = tuple([buffer for buffer in last_users if buffer not in graph.fresh])
    seconds = sum([_seconds(work, costs) for work in works])
    traffic = sum(map(_traffic, works))
    return Schedule(tuple(steps), graph.fresh, tuple(constants), inputs, frozenset(graph.live), traffic, seconds)


def _views(work: Work) -> tuple[View, ...]:
    return work.views if isinstance(work, KernelCall) else (work.store, *work.loads)


def _traffic(work: Work) -> int:
    views: Sequence[View] = _views(work)
    if isinstance(work, KernelCall):
        loads = [instr.slot for instr in work.kernel.body if instr.prim in READS]
        views = [views[operand] for operand in (*loads, *[store.operand for store in work.kernel.outputs])]
    return sum([view.traffic for view in views])


def _seconds(work: Work, costs: Costs) -> float:
    if isinstance(work, Vendor):
        return costs.eager_op + costs.seconds(_traffic(work), 0)
    additions = sum([cost(instr.prim) for instr in work.kernel.body])
    for size in work.views[0].shape:
        additions *= size
    return costs.launch + costs.seconds(_traffic(work), additions)


def _step(parts: tuple[Work, ...], call: Any) -> Step:
    views = call.views if call else _views(parts[0])
    places = tuple([(view.buffer, view.offset) for view in views])
    if call is None:
        return Step(parts, None, (), places, parts[0].scalars)
    return Step(parts, call.kernel, (call.geometry,), places, call.scalars)


def _steps(works: list[Work], graph: Graph, pair: Callable | None) -> Iterator[Step]:
    last_uses = {view.buffer: position for position, work in enumerate(works) for view in _views(work)} if pair else {}
    position = 0
    while position < len(works):
        work, following = works[position], works[min(position + 1, len(works) - 1)]
        step = None
        if pair and isinstance(work, Vendor) and work.is_product and isinstance(following, KernelCall):
            keep = work.store.buffer in graph.live or last_uses[work.store.buffer] > position + 1
            if mixed := pair(work, following.kernel, following.views, following.scalars, keep):
                step = _step((work, following), mixed)
        step = step or _step((work,), work if isinstance(work, KernelCall) else None)
        position += len(step.parts)
        yield step
