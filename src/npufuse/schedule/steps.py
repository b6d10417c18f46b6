"""The scheduler's result: launches in their order, with the memory that each needs and frees. It is plain data."""

from collections.abc import Iterable, Mapping, Sequence
from math import prod
from typing import NamedTuple

from npufuse.ir.costs import Costs
from npufuse.ir.cube import CubeGeometry, CubeKernel
from npufuse.ir.kernel import READS, Geometry, Kernel
from npufuse.ir.prims import REDUCTIONS
from npufuse.ir.stage import Graph, Vendor
from npufuse.ir.symbols import total
from npufuse.ir.view import IOTA, View
from npufuse.schedule.assemble import KernelCall

Work = KernelCall | Vendor
_Numbering = Sequence[int] | Mapping[int, int]  # For each old number, the new one.


class Step(NamedTuple):
    """One launch of a generated kernel, which does the work of `parts`, or one op in the vendor's kernel."""

    parts: tuple[Work, ...]
    kernel: Kernel | CubeKernel | None  # None for the vendor's op.
    geometries: tuple[Geometry | CubeGeometry, ...]  # One for each job.
    places: tuple[tuple[int, int], ...]  # The buffer and the offset of each operand, job after job.
    scalars: tuple[int, ...]  # Positions in the table of launch scalars, job after job.
    first_writes: tuple[tuple[int, int], ...] = ()  # The fresh buffers that it is the first to use, and their sizes.
    last_uses: tuple[int, ...] = ()

    @classmethod
    def of(cls, work: Work) -> "Step":
        if isinstance(work, Vendor):
            return cls((work,), None, (), places_of(views_of(work)), work.scalars)
        return cls((work,), work.kernel, (work.geometry,), places_of(work.views), work.scalars)

    @property
    def calls(self) -> list[int]:
        """The recorded calls that have a part in it, in order."""
        return sorted(
            {call for work in self.parts for call in ([work.call] if isinstance(work, Vendor) else work.calls)}
        )

    def renumbered(self, buffers: Mapping[int, int], scalars: _Numbering, calls: _Numbering) -> "Step":
        """The same step on other buffers, scalars and calls."""

        def moved(views: Iterable[View]) -> tuple[View, ...]:
            return tuple([View(buffers[view.buffer], *view[1:]) for view in views])

        parts: list[Work] = []
        for work in self.parts:
            views, own = moved(views_of(work)), tuple([scalars[slot] for slot in work.scalars])
            if isinstance(work, Vendor):
                parts.append(Vendor(views[1:], views[0], own, calls[work.call], work.run))
            else:
                parts.append(KernelCall(work.kernel, views, own, tuple([calls[call] for call in work.calls])))
        places = tuple([(buffers[buffer], offset) for buffer, offset in self.places])
        return Step(tuple(parts), self.kernel, self.geometries, places, tuple([scalars[at] for at in self.scalars]))


class Schedule(NamedTuple):
    steps: tuple[Step, ...]
    fresh: dict[int, int]  # The size in bytes of each buffer that held nothing before.
    inputs: tuple[int, ...]  # The buffers that the steps expect to have memory.
    live: frozenset[int]  # Those that can be read afterwards.
    left: tuple[int, ...]  # The calls that were left to PyTorch's own kernels.
    loads: tuple[tuple[int, float], ...]  # The bytes and the additions of each generated kernel's work.
    traffic: int  # The bytes that all the steps read and write.
    constants: tuple[float, ...] = ()  # In the table of launch scalars, these follow the calls' own numbers.
    seconds: float = 0.0  # An estimate of how long the generated kernels run, and of starting the vendor's.


def finish(steps: Sequence[Step], graph: Graph, costs: Costs) -> Schedule:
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
    works = [work for step in steps for work in step.parts]
    vendors = [work for work in works if isinstance(work, Vendor)]
    loads = tuple([(traffic(work), additions(work, costs)) for work in works if isinstance(work, KernelCall)])
    return Schedule(
        steps=tuple(
            Step(*step[:5], tuple(firsts), tuple(lasts))
            for step, firsts, lasts in zip(steps, first_writes, last_uses, strict=True)
        ),
        fresh=graph.fresh,
        inputs=tuple([buffer for buffer in last_users if buffer not in graph.fresh]),
        live=frozenset(graph.live),
        left=tuple([work.call for work in vendors if graph.unfused.get(work.call) is work]),
        loads=loads,
        traffic=total([*[nbytes for nbytes, _ in loads], *map(traffic, vendors)]),
    )


def places_of(views: Sequence[View]) -> tuple[tuple[int, int], ...]:
    return tuple([(view.buffer, view.offset) for view in views])


def views_of(work: Work) -> tuple[View, ...]:
    return work.views if isinstance(work, KernelCall) else (work.store, *work.loads)


def stores_of(work: Work) -> list[View]:
    return [work.views[out.operand] for out in work.kernel.outputs] if isinstance(work, KernelCall) else [work.store]


def traffic(work: Work) -> int:
    views: Sequence[View] = views_of(work)
    if isinstance(work, KernelCall):
        loads = [instr.slot for instr in work.kernel.body if instr.prim in READS]
        views = [views[operand] for operand in (*loads, *[store.operand for store in work.kernel.outputs])]
    return total([view.traffic for view in views])


def additions(call: KernelCall, costs: Costs) -> float:
    """A value that does not vary along the last axis is computed once for a whole row, which is next to nothing."""
    kernel = call.kernel
    lanes = 1 << kernel.rank - 1
    body = [
        instr for instr, span in zip(kernel.body, kernel.spans, strict=True) if span & lanes or instr.prim in REDUCTIONS
    ]
    *outer, row = call.views[0].shape
    each = costs.additions(body) + costs.transposing([view.strides[-1] for view in call.views])
    return prod(outer) * (row * each + len(call.views) * costs.row_additions)
