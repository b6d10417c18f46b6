"""The steps that a recorded call lowers to. Run in order, each with its result written to memory, they are eager."""

from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

from npufuse.ir.kernel import Instr
from npufuse.ir.prims import REDUCTIONS
from npufuse.ir.view import AxisMap, Shape, View


@dataclass(slots=True, eq=False)
class Stage:
    """One loop nest with one store. Every view has the nest's shape, and the store's overlaps no load in part.

    The value stored is the last of `body`, where `load`, `take` and `scalar` count into this stage's own tuples. If
    it is a reduction, it combines over the axes on which the store does not move. An iota is a `load` from `IOTA`.
    """

    body: tuple[Instr, ...]
    loads: tuple[View, ...]
    store: View
    scalars: tuple[int, ...]  # Positions in the table of launch scalars.
    call: int = 0  # The position of the recorded call that this is part of.

    @property
    def shape(self) -> Shape:
        return self.store.shape

    @property
    def reduces(self) -> bool:
        return self.body[-1].prim in REDUCTIONS

    def over(self, loads: tuple[View, ...], store: View) -> "Stage":
        """The same computation on other memory."""
        return Stage(self.body, loads, store, self.scalars, self.call)

    def remap(self, shape: Shape, axes: AxisMap) -> "Stage":
        return self.over(tuple([load.remap(shape, axes) for load in self.loads]), self.store.remap(shape, axes))


# Takes the result, the operands (both as tensors) and the scalars' values. It is hashable, and equal for equal work.
Run = Callable[[Any, Sequence[Any], Sequence[float]], object]


@dataclass(slots=True, eq=False)
class Vendor:
    """An op that runs in the vendor's kernel, in the graph's order. One that updates its store also has it as a load.

    Without `run` it is a matrix product: `loads` is (left, right), or (addend, left, right) with the scalars (beta,
    alpha) as in `addmm`. An operand of a batch has a size of 1 on the batch axes where it is shared.
    """

    loads: tuple[View, ...]
    store: View
    scalars: tuple[int, ...]
    call: int = 0
    run: Run | None = None

    @property
    def is_product(self) -> bool:
        return self.run is None

    def over(self, loads: tuple[View, ...], store: View) -> "Vendor":
        return Vendor(loads, store, self.scalars, self.call, self.run)


Node = Stage | Vendor


class Graph(NamedTuple):
    nodes: list[Node]
    live: set[int]  # The buffers that someone can still read when the nodes have run.
    fresh: dict[int, int]  # The size in bytes of each buffer that held nothing before. Passes add their temporaries.
    names: list[str]  # The op of each recorded call.
    unfused: dict[
        int, Vendor
    ]  # For each call that may be left to PyTorch, a node that does the work of all of its own.
    unsplit: Collection[int] = ()  # The calls whose stages must not be cut into pieces.

    def temporary(self, nbytes: int) -> int:
        """A new buffer. These count down from -1, clear of the buffers that stand for storages."""
        buffer = -1 - len(self.fresh)
        self.fresh[buffer] = nbytes
        return buffer
